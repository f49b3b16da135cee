"""Georeferencing: transforms a descent's poses to metres east, north and up of a site on a body."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from sciray.errors import UserError
from sciray.formats.table import METERS_PER_UNIT
from sciray.formats.terrain import image_files, projections
from sciray.formats.terrain.options import DescentOptions
from sciray.formats.terrain.posed_images import PosedImages, format_names
from sciray.formats.terrain.telemetry import Telemetry
from sciray.manifest import Manifest
from sciray.options import reject_options
from sciray.sfm import registration, scale_source
from sciray.sfm.config import DEFAULT_REGISTRATION_CONFIG, RegistrationConfig
from sciray.sfm.position_frames import convert_positions
from sciray.terrain.georeference import Similarity, create_site
from sciray.terrain.site import BODIES, Array, Site, compute_sun_direction


def georeference_poses(
    posed: PosedImages, options: DescentOptions, path: Path, config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG
) -> PosedImages:
    """Return `posed` in metres with z up, with the body and the Sun of `options`. `path` is the input as named."""
    file_site = posed.site or Site()
    if options.body and file_site.body not in (None, options.body):
        raise UserError(f"the descent is on {file_site.body}, not on {options.body}. Leave out `body`.")
    if file_site.body in BODIES:
        options = replace(options, body=cast(Any, file_site.body))
    # An azimuth in a file refers to north, so it is not transformed with the arbitrary axes of a model.
    file_suns = None if posed.is_metric else posed.frames.suns
    posed, has_north = _register_poses(posed, options, path, config)

    site = posed.site or Site()
    if options.body and not site.body:
        site = replace(site, body=options.body, radius=BODIES[options.body].radius)
    elif site.radius is None:
        site = replace(site, body=file_site.body, radius=file_site.radius)
    suns = posed.frames.suns
    if options.sun is not None:
        if not has_north:
            raise UserError(
                f"the telemetry does not fix north, so the Sun's azimuth of {options.sun[0]:g} degrees cannot be "
                "used. Leave out `sun`."
            )
        suns = np.tile(compute_sun_direction(*options.sun), (len(posed.frames), 1))
    elif file_suns is not None:
        suns = file_suns if has_north else None
    return replace(posed, site=site, frames=replace(posed.frames, suns=suns), is_metric=True)


def _register_poses(
    posed: PosedImages, options: DescentOptions, path: Path, config: RegistrationConfig
) -> tuple[PosedImages, bool]:
    """Return the poses in metres with z up, and whether north is determined."""
    if posed.is_metric and all(getattr(options, name) is None for name in scale_source.SCALE_OPTIONS):
        condition = "without `telemetry`, on poses that are in metres already"
        reject_options(options, scale_source.TELEMETRY_OPTIONS, condition)
        return _georeference_metric_poses(posed, options, config), True
    telemetry = scale_source.select_telemetry(options, path, posed.names, posed.files, is_metric=posed.is_metric)
    if telemetry is None:
        scaling = Similarity(np.eye(3), np.zeros(3), options.metres_per_unit or 1)
        posed = posed.apply_transform(scaling).with_notes("the model's own axes are kept.")
        return _georeference_metric_poses(posed, options, config), True
    if telemetry.path:
        posed = replace(posed, manifest=posed.manifest.with_used_files("telemetry", [telemetry.path]))
    if telemetry.horizontal is None:
        return _fit_to_altitudes(posed, telemetry, options, config), False
    return _fit_to_positions(posed, telemetry, options, config)


def _estimate_ground_normal(posed: PosedImages, config: RegistrationConfig) -> Array | None:
    """Return the upward normal of the plane through the tie points, or None if there are too few."""
    if posed.tie_points is None or len(posed.tie_points) < config.min_tie_point_count:
        return None
    return registration.estimate_leveling_transform(posed.frames, posed.tie_points, config).rotation[2]


def _estimate_up(posed: PosedImages, ground_normal: Array | None) -> Array:
    """Return `ground_normal`, or without one the reverse of the mean viewing direction."""
    up = -posed.frames.rotations[:, :, 2].mean(0) if ground_normal is None else ground_normal
    return up / max(np.linalg.norm(up), 1e-300)


def _georeference_metric_poses(posed: PosedImages, options: DescentOptions, config: RegistrationConfig) -> PosedImages:
    """Transform poses that are in metres, but may be body-fixed or projected, to the frame of a site."""
    if posed.is_frame_declared or (posed.site and posed.site.latitude is not None):
        reject_options(options, scale_source.FRAME_OPTIONS, "on poses whose frame is stated in their file")
        return posed
    has_geographic_crs = options.position_crs and projections.parse_crs(options.position_crs).is_geographic
    if options.position_frame == "geodetic" or has_geographic_crs:
        raise UserError(
            "poses cannot be in degrees. `position_frame='geodetic'` or a geographic `position_crs` is for telemetry."
        )
    cameras, source = posed.frames.positions, Path(posed.manifest.path).name or "the model"
    telemetry = Telemetry(source, cameras[:, 2], cameras[:, :2], height_kind="z")
    scale_source.check_telemetry_options(telemetry, options)
    up = _estimate_up(posed, _estimate_ground_normal(posed, config))
    positions = convert_positions(telemetry, cameras, up, options, posed.manifest, config)
    posed = replace(posed, manifest=positions.manifest)
    if positions.body is None:
        return posed
    site, to_site = create_site(positions.values, positions.body)
    if options.position_crs:
        # Across one site, a conformal map differs from a tangent plane by a rotation and a scale.
        extent = np.ptp(cameras, axis=0).max()
        control_points = cameras.mean(0) + extent * np.array([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])
        telemetry = replace(telemetry, heights=control_points[:, 2], horizontal=control_points[:, :2])
        body_fixed = convert_positions(telemetry, control_points, up, options, posed.manifest, config).values
        site_points = to_site.transform_points(body_fixed)
        fit = registration.fit_positions(control_points, site_points, np.array([0, 0, 1.0]), config)
        if fit.rms_residual > config.max_projection_residual * extent:
            raise UserError(
                f"`position_crs={options.position_crs!r}` is not conformal, so poses in it are not rigid: it deviates "
                f"from a similarity transform by {fit.rms_residual:.3g} m RMS."
            )
        to_site = fit.similarity
    return replace(posed.apply_transform(to_site), site=site)


def _fit_to_altitudes(
    posed: PosedImages, telemetry: Telemetry, options: DescentOptions, config: RegistrationConfig
) -> PosedImages:
    """Level the poses by the ground plane, and scale them to the altitudes."""
    manifest, is_above_ground = posed.manifest, _is_above_ground(telemetry, options)
    if telemetry.path and options.height_reference is None:
        manifest = _record_height_reference(manifest, telemetry, is_above_ground)
    altitudes = telemetry.heights
    if not telemetry.has_units[2]:
        altitudes = altitudes * METERS_PER_UNIT[options.position_unit or "m"]
        if options.position_unit is None:
            manifest = manifest.with_inference("position_unit", "m", f"{telemetry.source} states no unit")
    tie_points = np.empty((0, 3)) if posed.tie_points is None else posed.tie_points
    leveling = registration.estimate_leveling_transform(posed.frames, tie_points, config)
    heights = leveling.transform_points(posed.frames.positions)[:, 2]
    fit = registration.fit_altitudes(heights, altitudes, is_above_ground=is_above_ground, config=config)
    notes = [
        f"the scale is from {telemetry.source}. The ground is assumed to be level on average, and north is unknown."
    ]
    if outliers := [f"{posed.names[index]} ({altitudes[index]:.6g} m)" for index in fit.outlier_indices]:
        notes.append(f"these altitudes are outliers, and were left out of the fit: {format_names(outliers)}.")
    posed = posed.apply_transform(replace(leveling, scale=fit.scale))
    return replace(posed, site=Site(), manifest=manifest).with_notes(*notes)


def _is_above_ground(telemetry: Telemetry, options: DescentOptions) -> bool:
    return options.height_reference == "ground" if options.height_reference else telemetry.is_above_ground


def _record_height_reference(manifest: Manifest, telemetry: Telemetry, is_above_ground: bool) -> Manifest:
    evidence = f'the header "{telemetry.height_header}"'
    return manifest.with_inference("height_reference", "ground" if is_above_ground else "datum", evidence)


def _fit_to_positions(
    posed: PosedImages, telemetry: Telemetry, options: DescentOptions, config: RegistrationConfig
) -> tuple[PosedImages, bool]:
    """Return the poses after a similarity transform to the measured positions, and whether they determine north."""
    assert telemetry.horizontal is not None
    order, source = np.array(image_files.get_capture_order(posed.names)), telemetry.source
    has_position = np.isfinite(telemetry.horizontal).all(1) & np.isfinite(telemetry.heights)
    indices, missing_indices = order[has_position[order]], order[~has_position[order]]
    if len(indices) < 2:
        raise UserError(f"{source} must give the positions of two frames or more, and gives {len(indices)}.")
    telemetry = replace(telemetry, heights=telemetry.heights[indices], horizontal=telemetry.horizontal[indices])
    cameras, normal = posed.frames.positions[indices], _estimate_ground_normal(posed, config)
    positions = convert_positions(telemetry, cameras, _estimate_up(posed, normal), options, posed.manifest, config)

    if positions.body is None:
        site, fit = Site(), registration.fit_positions(cameras, positions.values, normal, config)
    else:
        site, fit = _fit_to_body_fixed_positions(cameras, positions.values, normal, positions.body, config)
    notes = _describe_fit(fit, [posed.names[index] for index in indices], source)
    if missing_names := [posed.names[index] for index in missing_indices]:
        notes.append(f"there is no position in {source} for {format_names(missing_names)}.")
    if normal is not None:
        notes += _check_ground_tilt(fit.similarity.rotation @ normal, source, config)
    if not fit.has_north:
        site = replace(site, latitude=None, longitude=0.0)
    manifest = positions.manifest.with_residuals(telemetry_rms_m=fit.rms_residual)
    posed = replace(posed.apply_transform(fit.similarity), site=site, manifest=manifest)
    if positions.body is not None:
        posed = _set_height_datum(posed, telemetry, options, config)
    return posed.with_notes(*notes), fit.has_north


def _fit_to_body_fixed_positions(
    cameras: Array, positions: Array, normal: Array | None, body: str, config: RegistrationConfig
) -> tuple[Site, registration.PositionFit]:
    """Return the site at the lowest inlier of the longest flight, and the fit whose transform leads to that site."""
    central_index = np.linalg.norm(positions - np.median(positions, 0), axis=1).argmin()
    _, to_provisional_site = create_site(positions[[central_index]], body)
    fit = registration.fit_positions(cameras, to_provisional_site.transform_points(positions), normal, config)
    is_valid = fit.is_inlier.copy()
    for flight in fit.flight_offsets:
        is_valid[flight.indices] = False
    site, to_site = create_site(positions[is_valid], body)
    similarity = to_site.compose_with(to_provisional_site.compute_inverse()).compose_with(fit.similarity)
    return site, replace(fit, similarity=similarity)


def _describe_fit(fit: registration.PositionFit, names: Sequence[str], source: str) -> list[str]:
    summary = f"the poses were fitted to {source}, to {fit.rms_residual:.3g} m RMS."
    notes = [summary if fit.has_north else f"{summary} The path is too near vertical to fix north."]
    outlier_indices = np.flatnonzero(~fit.is_inlier).tolist()
    if outliers := [f"{names[index]} ({fit.residuals[index]:.3g} m)" for index in outlier_indices]:
        notes.append(f"these positions are outliers, and were left out of the fit: {format_names(outliers)}.")
    for indices, (east, north, up) in fit.flight_offsets:
        notes.append(
            f"the positions of {names[indices[0]]} to {names[indices[-1]]} are offset by {east:+.1f} m east, "
            f"{north:+.1f} m north and {up:+.1f} m up, as between two flights. The offset was removed, so the "
            "longest flight sets the position."
        )
    return notes


def _check_ground_tilt(normal: Array, source: str, config: RegistrationConfig) -> list[str]:
    """Raise UserError if the fitted ground is too steep for terrain, and return a note if it slopes."""
    tilt = math.degrees(math.acos(np.clip(normal[2], -1, 1)))
    if tilt > config.max_ground_tilt:
        raise UserError(
            f"fitted to {source}, the ground is tilted by {tilt:.0f} degrees. Its x, y and z must be east, north and "
            "up, in that order; for other positions give `position_frame`, `position_crs` or `position_unit`."
        )
    note = f"the fitted ground slopes by {tilt:.0f} degrees on average. If it is level, the heights in {source} drift."
    return [note] if tilt > config.notable_ground_tilt else []


def _set_height_datum(
    posed: PosedImages, telemetry: Telemetry, options: DescentOptions, config: RegistrationConfig
) -> PosedImages:
    """Record whether the site's heights are above the sphere or only above the ground."""
    assert posed.site is not None
    site, manifest, is_above_ground = posed.site, posed.manifest, _is_above_ground(telemetry, options)
    if options.height_reference is None and telemetry.height_kind not in ("z", "radius"):
        manifest = _record_height_reference(manifest, telemetry, is_above_ground)
        if telemetry.height_kind == "altitude" and site.body != "earth" and posed.tie_points is not None:
            ground_height = np.median(site.compute_heights(posed.tie_points))
            flying_height = np.median(site.compute_heights(posed.frames.positions)) - ground_height
            if abs(ground_height - (options.ground_height or 0)) < config.max_relative_ground_height * flying_height:
                is_above_ground = True
                manifest = manifest.with_inference("height_reference", "ground", "the ground is at altitude 0")
    posed = replace(posed, manifest=manifest)
    if not is_above_ground:
        reject_options(options, ["ground_height"], "on heights above a datum, without `height_reference='ground'`")
        return posed
    if telemetry.height_kind != "relative":
        posed = posed.with_notes("the heights are above the ground, which is therefore assumed to be level on average.")
    return posed if options.ground_height is not None else replace(posed, site=replace(site, height_datum="ground"))
