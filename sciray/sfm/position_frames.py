"""Infers the frame of measured positions, and converts them to local or body-fixed metres."""

import math
from typing import Any, NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.formats.table import METERS_PER_UNIT
from sciray.formats.terrain import projections
from sciray.formats.terrain.altimetry import convert_radii_to_heights
from sciray.formats.terrain.options import DescentOptions
from sciray.formats.terrain.telemetry import Telemetry
from sciray.manifest import Manifest
from sciray.options import reject_options
from sciray.sfm.config import RegistrationConfig
from sciray.terrain import georeference
from sciray.terrain.site import BODIES, Array, Site

_MAX_LOCAL_HEIGHT = 1e6
"""Metres."""


class ConvertedPositions(NamedTuple):
    values: Array
    """(F, 3) metres."""
    body: str | None
    """The body in whose body-fixed frame they are. None if they are east, north and up."""
    manifest: Manifest


class _InferredFrame(NamedTuple):
    name: str
    """Either "local" or "body-fixed"."""
    evidence: str
    meters_per_unit: float = 1.0


def convert_positions(
    telemetry: Telemetry,
    cameras: Array,
    up: Array,
    options: DescentOptions,
    manifest: Manifest,
    config: RegistrationConfig,
) -> ConvertedPositions:
    """Return the positions of `telemetry` in local or body-fixed metres, and `manifest` with every inference.

    Args:
        telemetry: a finite position for each of F frames.
        cameras: the (F, 3) positions of the same frames in the model.
        up: the unit vector that points away from the ground, in the model.
    """
    assert telemetry.horizontal is not None
    source, body = telemetry.source, options.body or telemetry.body
    frame = options.position_frame or telemetry.frame
    crs = projections.parse_crs(options.position_crs, keep_vertical=True) if options.position_crs else None
    if crs is not None:
        frame, body = _check_crs(crs, frame, body, options, source)

    default_units = np.ones(3) if crs is None else projections.get_axis_units(crs)
    units = np.full(3, METERS_PER_UNIT[options.position_unit]) if options.position_unit else default_units
    is_length = np.array([frame != "geodetic", frame != "geodetic", True])
    lacks_unit = is_length & ~np.array(telemetry.has_units)
    values = np.column_stack([telemetry.horizontal, telemetry.heights]) * np.where(lacks_unit, units, 1)
    unit_name = "m" if units[2] == 1 else f"{units[2]:.9g} m"
    unit_evidence = f"{source} states no unit"
    if frame is None:
        has_unit = bool(options.position_unit) or not lacks_unit.all()
        inferred = _infer_frame(values, cameras, up, body, source, config, has_unit=has_unit)
        frame, values = inferred.name, inferred.meters_per_unit * values
        manifest = manifest.with_inference("position_frame", frame, inferred.evidence)
        if inferred.meters_per_unit != 1:
            unit_name, unit_evidence = "km", "in kilometres, the positions are at the body's radius"
    if lacks_unit.any() and not options.position_unit:
        manifest = manifest.with_inference("position_unit", unit_name, unit_evidence)

    if frame in ("local", "body-fixed"):
        reject_options(options, ("height_reference", "ground_height"), f"on {frame} positions")
    if frame == "local":
        return ConvertedPositions(values, None, manifest)
    if frame == "body-fixed":
        detected_body = _identify_body(values, body, source)
        if body is None:
            manifest = manifest.with_inference("body", detected_body, "the positions' distance from their origin")
        return ConvertedPositions(values, detected_body, manifest)

    assert body is not None
    if telemetry.body and not (options.body or crs):
        manifest = manifest.with_inference("body", body, "the images have GPS tags")
    if crs is not None:
        values[:, :2] /= default_units[:2]
        values = _convert_to_geodetic(values, crs, body, source)
    longitudes, latitudes, heights = values.T
    if crs is None and (np.abs(values[:, :2]) > (360, 90)).any():
        raise UserError(
            f"{source} has latitudes up to {np.abs(latitudes).max():.10g} and longitudes up to "
            f"{np.abs(longitudes).max():.10g} degrees. The limits are 90 and 360, and x is the longitude."
        )
    if telemetry.height_kind == "radius" or np.median(heights) > BODIES[body].radius / 2:
        heights = convert_radii_to_heights(heights, BODIES[body].radius)
    heights = heights + (options.ground_height or 0)
    return ConvertedPositions(georeference.convert_to_body_fixed(longitudes, latitudes, heights, body), body, manifest)


def _check_crs(crs: Any, frame: str | None, body: str | None, options: DescentOptions, source: str) -> tuple[str, str]:
    """Return the frame and the body of a pyproj CRS, or raise UserError if they contradict `frame` or `body`."""
    if crs.is_geocentric:
        crs_frame = "body-fixed"
    elif crs.is_geographic:
        crs_frame = "geodetic"
    else:
        crs_frame = "projected"
    # Headers such as east, north and up imply a local frame only in the absence of a CRS.
    if frame not in (None, crs_frame) and (options.position_frame or frame != "local"):
        raise UserError(f"`position_crs` {crs.name} is {crs_frame}, but the positions of {source} are {frame}.")
    if (crs_body := projections.find_body(crs)) is None:
        raise UserError(f"`position_crs` {crs.name} is on none of the known bodies: {', '.join(BODIES)}.")
    if body not in (None, crs_body):
        raise UserError(f"`position_crs` {crs.name} is on {crs_body}, but the descent is on {body}.")
    return crs_frame, crs_body


def _identify_body(positions: Array, expected_body: str | None, source: str) -> str:
    """Return the body whose radius matches (F, 3) body-fixed `positions`, or raise UserError."""
    center = np.median(positions, 0)
    body = georeference.find_body_at(center[None])
    if body is None or expected_body not in (None, body):
        raise UserError(
            f"the positions of {source} are {np.linalg.norm(center):.7g} m from their origin, which is not near the "
            f"radius of {expected_body or 'a known body'}. Check `body`, `position_frame` and `position_unit`."
        )
    return body


def _infer_frame(
    positions: Array,
    cameras: Array,
    up: Array,
    body: str | None,
    source: str,
    config: RegistrationConfig,
    *,
    has_unit: bool,
) -> _InferredFrame:
    """Return the frame of (F, 3) Cartesian `positions`, or raise UserError if it is ambiguous."""
    center = np.median(positions, 0)
    finding = f"{source} gives positions near ({center[0]:.7g}, {center[1]:.7g}, {center[2]:.7g})"

    def is_clearly_vertical(tilt: float, other_tilt: float) -> bool:
        return tilt < min(config.max_vertical_tilt, other_tilt - config.min_tilt_difference)

    for meters_per_unit in (1.0,) if has_unit or body is None else (1.0, 1000.0):
        if (detected_body := georeference.find_body_at(meters_per_unit * center[None])) is None:
            continue
        evidence = f"the positions lie near the surface of {detected_body}, measured from its centre"
        if meters_per_unit == 1 and abs(center[2]) > 0.1 * BODIES[detected_body].radius:
            return _InferredFrame("body-fixed", evidence)
        if body not in (None, detected_body):
            continue
        # A map's northing may also be as large as a body's radius. Only the direction of the vertical differs.
        radial_tilt = _measure_tilt(positions, cameras, up, center / np.linalg.norm(center))
        z_tilt = _measure_tilt(positions, cameras, up, np.array([0.0, 0, 1]))
        if is_clearly_vertical(radial_tilt, z_tilt):
            return _InferredFrame("body-fixed", evidence, meters_per_unit)
        if not is_clearly_vertical(z_tilt, radial_tilt):
            raise UserError(
                f"{finding}, which may be local or be measured from the centre of {detected_body}. Give "
                "`position_frame`, and `position_unit` if they are not in metres."
            )

    extent = np.quantile(positions, 0.9, 0) - np.quantile(positions, 0.1, 0)
    if not has_unit and _is_in_degrees(center, extent, cameras, up):
        raise UserError(
            f"{finding}, which may be longitudes and latitudes. Give `position_frame='geodetic'` or "
            "`position_frame='local'`."
        )
    if abs(center[2]) > _MAX_LOCAL_HEIGHT:
        raise UserError(f"{finding}, far above any ground. Give `position_frame`, and check `position_unit`.")
    distance, size = np.hypot(*positions[:, :2].T).min(), np.linalg.norm(extent)
    if body and distance > max(config.max_curvature_angle * BODIES[body].radius, 3 * size, 3 * center[2]):
        raise UserError(
            f"{finding}, so far from their origin on {body} that they are probably projected coordinates, such as "
            "UTM. Give their CRS with `position_crs`, or `position_frame='local'` if they are on a tangent plane. "
            "Without a body they are kept as they are, over flat ground."
        )
    return _InferredFrame("local", "the positions are not measured from a body's centre, and have no CRS")


def _measure_tilt(positions: Array, cameras: Array, up: Array, vertical: Array) -> float:
    """Return the angle in degrees between `vertical` and `up`, after `cameras` are aligned with `positions`."""
    from scipy.spatial.transform import Rotation

    def normalize_offsets(points: Array) -> Array:
        """Unit vectors limit the influence of an outlier."""
        offsets = points - np.median(points, 0)
        offsets = offsets / np.linalg.norm(offsets, axis=1, keepdims=True).clip(1e-300)
        return offsets - offsets.mean(0)

    # The last pair, which has a low weight, fixes the roll about a straight path.
    targets, sources = np.vstack([normalize_offsets(positions), vertical]), np.vstack([normalize_offsets(cameras), up])
    weights = np.append(np.ones(len(positions)), 0.01 * len(positions))
    rotation = Rotation.align_vectors(targets, sources, weights)[0]
    return math.degrees(math.acos(np.clip(rotation.apply(up) @ vertical, -1, 1)))


def _is_in_degrees(center: Array, extent: Array, cameras: Array, up: Array) -> bool:
    """Return whether x and y are in the range of angles and barely change, though the cameras move horizontally."""
    offsets = cameras - cameras.mean(0)
    moves_horizontally = np.linalg.norm(np.cross(offsets, up)) > 0.05 * np.linalg.norm(offsets)
    is_in_range = abs(center[0]) <= 360 and abs(center[1]) <= 90
    return bool(is_in_range and moves_horizontally and extent[:2].max() < min(0.5, 0.1 * np.abs(center[:2]).max()))


def _convert_to_geodetic(positions: Array, crs: Any, body: str, source: str) -> Array:
    """Return (F, 3) longitudes, latitudes and heights above the body's sphere, from x and y in `crs` and metres."""
    import pyproj

    site = Site(body, BODIES[body].radius, 0.0)
    projections.create_conversions(crs, site, "`position_crs`")  # Rejects a CRS that is unrelated to the body's.
    geodetic_crs = projections.create_site_crs(site).geodetic_crs
    transformer = pyproj.Transformer.from_crs(crs.to_2d(), geodetic_crs, always_xy=True)
    longitudes, latitudes = transformer.transform(positions[:, 0], positions[:, 1])
    if not (np.abs(latitudes) <= 90).all():
        raise UserError(f"{source} has positions outside `position_crs` {crs.name}. Check the order of x and y.")
    return np.column_stack([longitudes, latitudes, positions[:, 2] + projections.get_sphere_offset(crs, site)])
