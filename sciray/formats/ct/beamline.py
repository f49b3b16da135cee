"""Builds a `RawScan` from the HDF5 data sets of NXtomo, other NeXus files and Data Exchange."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError, check_ranges
from sciray.formats import hdf5
from sciray.formats.ct import beamline_fields, hdf5_frames
from sciray.formats.ct.acquisition_options import AcquisitionOptions
from sciray.formats.ct.field_roles import ROLE_NAMES
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray import sweeps
from sciray.xray.frame_content import FieldRole
from sciray.xray.geometry import Geometry, normalize_vectors
from sciray.xray.grid import Array
from sciray.xray.raw_scan import Frames, RawScan, select_frames

OPTIONS = (
    "source_to_axis",
    "source_to_detector",
    "pixel_size",
    "axis_column",
    "beam_row",
    "air_level",
    "flats",
    "darks",
    "arc",
    "step",
    "angle_unit",
    "rotation_direction",
    "sweep",
    "sweep_views",
)
TO_NEXUS = np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]], float)
"""From a turntable's frame to that of NeXus: z along the beam at 0 degrees, and y up."""
_MAX_PARALLEL_ERROR = 0.1
"""Pixels by which a diverging beam may displace a point of the sample, and still be treated as parallel."""
_MAX_RADIAN_SPAN = 7
"""One revolution in radians, rounded up. Angles that name no unit and span less are radians."""


@dataclass(kw_only=True)
class BeamlineScan:
    """The contents of a beamline file. A field is None if the file does not state it."""

    path: Path
    frames: Frames
    """The projections."""
    shape: tuple[int, int]
    """Their rows and columns."""
    angles: Array | None = None
    """(views,) in `angle_unit`."""
    angle_unit: str = ""
    flats: Frames = ()
    darks: Frames = ()
    air_level: float | None = None
    pixel_size: tuple[float, float] | None = None
    """Height and width on the detector, mm."""
    distances: tuple[float, float] | None = None
    """From the source to the axis and to the detector, mm."""
    axis_column: float | None = None
    """The centre of rotation in the stored images."""
    flips: tuple[bool, bool] = (False, False)
    """Whether the stored images are mirrored up-down, and left-right."""
    translations: Array | None = None
    """(views, 3) positions of the sample in the laboratory, mm: to the left as seen from the source, up, downstream."""
    manifest: Manifest = field(default_factory=Manifest)


def build_raw_scan(scan: BeamlineScan, options: VendorOptions) -> RawScan:
    """Return the scan in a turntable's frame. The options override the file, and supply what it lacks."""
    if not len(scan.frames):
        raise UserError("it holds no projections. Name the file of the scan, not that of its flat or dark fields.")
    if scan.angles is not None and np.ptp(scan.angles) == 0:
        manifest = scan.manifest.with_unused_files("a constant placeholder", [f"{scan.path} (angles)"])
        scan = replace(scan, angles=None, manifest=manifest)
    scan = _add_external_fields(scan, options)
    views, manifest = _select_sweep(scan, options)
    frames = select_frames(scan.frames, views)
    if scan.angles is None:
        degrees, manifest = _generate_angles(frames, options, manifest)
    else:
        degrees, manifest = _convert_angles(scan.angles[views], scan.angle_unit, options, manifest)
    geometry, manifest = _build_geometry(scan, degrees, options, manifest)
    if scan.translations is not None:
        geometry = _translate_sample(geometry, scan.translations[views] - scan.translations[views[0]])
    row_sign, column_sign = (-1 if is_flipped else 1 for is_flipped in scan.flips)
    geometry = replace(
        geometry, row_steps=row_sign * geometry.row_steps, column_steps=column_sign * geometry.column_steps
    )
    air_level = options.air_level or scan.air_level
    return RawScan(
        frames,
        geometry,
        "mm" if scan.pixel_size or options.pixel_size else "input unit",
        scan.flats,
        scan.darks,
        air_level,
        image_type="counts" if len(scan.flats) or air_level else None,
        manifest=manifest,
    )


def open_frames(group: Any, name: str, role: str, manifest: Manifest) -> tuple[Frames, tuple[int, int], Manifest]:
    """Return the images of a data set, their shape, and the manifest with their files listed under `role`."""
    data_set = hdf5_frames.open_images(group, name)
    frames, shape = hdf5_frames.to_frames(data_set)
    return frames, shape, manifest.with_used_files(role, hdf5.list_source_files(data_set))


def _add_external_fields(scan: BeamlineScan, options: VendorOptions) -> BeamlineScan:
    """Take flat and dark fields from files beside the scan, if it lacks its own or an option replaces them."""
    fields: dict[FieldRole, Frames] = {"flats": scan.flats, "darks": scan.darks}
    manifest = scan.manifest
    for role, role_name in ROLE_NAMES.items():
        pattern = options.get_field_pattern(role)
        is_stated = len(fields[role]) or (role == "flats" and (options.air_level or scan.air_level))
        if is_stated:
            if pattern is None:
                continue
            manifest = manifest.with_unused_files(f"`{role}={pattern!r}` is set", [f"{scan.path} ({role})"])
        used_files = {name: paths for name, paths in manifest.used_files.items() if name != role_name}
        manifest, fields[role] = replace(manifest, used_files=used_files), ()
        if (pattern or "").lower() != "none":
            fields[role], manifest = beamline_fields.read_fields(scan.path, scan.frames[0], role, pattern, manifest)
    return replace(scan, flats=fields["flats"], darks=fields["darks"], manifest=manifest)


def _select_sweep(scan: BeamlineScan, options: VendorOptions) -> tuple[NDArray[np.integer], Manifest]:
    """Return the indices of the views to read. A file that lists its angles is read whole, unless a sweep is named."""
    view_count, manifest = len(scan.frames), scan.manifest
    if options.sweep_views is not None:
        check_ranges(sweep_views=(options.sweep_views, 2, view_count))
        sweep_length = options.sweep_views
    else:
        if scan.angles is None:
            sweep_length, evidence = sweeps.find_sweep_length(scan.frames), "the images repeat with that period"
        elif options.sweep is None:
            sweep_length, evidence = view_count, ""
        else:
            sweep_length, evidence = _find_angle_period(scan.angles), "the listed angles repeat with that period"
        if sweep_length < view_count:
            manifest = manifest.with_inference("sweep_views", str(sweep_length), evidence)
    sweep_count, sweep = view_count // sweep_length, options.sweep or 0
    check_ranges(sweep=(sweep, 0, sweep_count - 1))
    if sweep_count > 1 and options.sweep is None:
        evidence = f"the first of {sweep_count} sweeps, between which the sample may have changed"
        manifest = manifest.with_inference("sweep", "0", evidence)
    first, stop = sweep * sweep_length, (sweep + 1) * sweep_length
    other_sweeps = [
        f"{scan.path} (views {start} to {end - 1})" for start, end in ((0, first), (stop, view_count)) if start < end
    ]
    return np.arange(first, stop), manifest.with_unused_files("another sweep", other_sweeps)


def _find_angle_period(angles: Array) -> int:
    """Return the number of views after which the angles jump back and repeat, or the view count."""
    if len(angles) < 2 * sweeps.MIN_SWEEP_VIEWS:
        return len(angles)
    steps = np.diff(angles)
    step = np.median(steps)
    sweep_length = int(np.argmax(steps * step < 0)) + 1
    is_periodic = sweep_length >= sweeps.MIN_SWEEP_VIEWS and np.abs(
        angles[sweep_length:] - angles[:-sweep_length]
    ).max() < 0.1 * abs(step)
    return sweep_length if is_periodic and len(angles) >= 2 * sweep_length else len(angles)


def _convert_angles(
    angles: Array, stated_unit: str, options: VendorOptions, manifest: Manifest
) -> tuple[Array, Manifest]:
    """Return the listed angles in degrees."""
    if options.arc is not None or options.step is not None:
        name = "step" if options.arc is None else "arc"
        raise UserError(
            f"it lists its angles, from {angles[0]:g} to {angles[-1]:g}, so `{name}` "
            "has no effect. Use `angle_unit` or `rotation_direction` to reinterpret them."
        )
    angle_unit = (options.angle_unit or stated_unit).lower()
    if not angle_unit.startswith(("deg", "rad", "\N{DEGREE SIGN}")):
        angle_unit = "radians" if np.ptp(angles) < _MAX_RADIAN_SPAN else "degrees"
        evidence = f"the angles name no unit, and span {np.ptp(angles):.4g}"
        manifest = manifest.with_inference("angle_unit", angle_unit, evidence)
    return (np.degrees(angles) if angle_unit.startswith("rad") else angles), manifest


def _generate_angles(frames: Frames, options: VendorOptions, manifest: Manifest) -> tuple[Array, Manifest]:
    """Return evenly spaced angles in degrees, from the options or else from the images."""
    if options.angle_unit is not None:
        raise UserError("it lists no angles, so `angle_unit` has no effect. `arc` and `step` are in degrees.")
    if options.step is not None or options.arc is not None:
        step = options.compute_step(len(frames))
    elif estimate := sweeps.estimate_step(frames):
        step = estimate.degrees
        evidence = f"no angles are listed, and view {estimate.conjugate_view} is the mirror image of view 0"
        manifest = manifest.with_inference("step", f"{step:.6g}", evidence)
        if options.rotation_direction is None:
            evidence = "no angles are listed; the other direction would mirror the volume"
            manifest = manifest.with_inference("rotation_direction", "anticlockwise", evidence)
    else:
        raise UserError(
            f"it lists no angles, and none of its {len(frames)} views is clearly conjugate to the first. "
            "Set `arc` or `step`, and `sweep_views` if the scan repeats its angles."
        )
    return step * np.arange(len(frames)), manifest


def _build_geometry(
    scan: BeamlineScan, degrees: Array, options: VendorOptions, manifest: Manifest
) -> tuple[Geometry, Manifest]:
    """Return the geometry of the images after their flips are undone."""
    pitch = scan.pixel_size or (1.0, 1.0)
    if options.pixel_size is not None:
        pitch = options.pixel_size, options.pixel_size
    source_to_axis, source_to_detector = scan.distances or (0.0, None)
    if options.source_to_axis is None and options.source_to_detector is None:
        evidence = None if source_to_detector else "the file gives no source distance"
        # A point at the edge of the sample, half its width from the axis, is magnified by 1 + width / (2 * distance).
        if source_to_detector and max(scan.shape) ** 2 * pitch[1] / (4 * source_to_detector) < _MAX_PARALLEL_ERROR:
            evidence = (
                f"from {source_to_axis:g} mm, the beam's divergence moves no point by {_MAX_PARALLEL_ERROR} pixels"
            )
        if evidence:
            source_to_axis, source_to_detector = 0.0, None
            manifest = manifest.with_inference("source_to_axis", "0", f"a parallel beam: {evidence}")
    else:
        source_to_axis = source_to_axis if options.source_to_axis is None else options.source_to_axis
        if not source_to_axis and options.source_to_detector is not None:
            raise UserError("`source_to_detector` has no effect on a parallel beam. Set `source_to_axis` above 0.")
        source_to_detector = (options.source_to_detector or source_to_detector) if source_to_axis else None
    if scan.distances and not source_to_axis and options.pixel_size is None:
        magnification = scan.distances[1] / scan.distances[0]
        pitch = pitch[0] / magnification, pitch[1] / magnification
    stored_position = options.beam_row, scan.axis_column if options.axis_column is None else options.axis_column
    beam_row, axis_column = (
        count - 1 - index if is_flipped and index is not None else index
        for index, count, is_flipped in zip(stored_position, scan.shape, scan.flips, strict=True)
    )
    acquisition = AcquisitionOptions(
        source_to_axis=source_to_axis, source_to_detector=source_to_detector, beam_row=beam_row, axis_column=axis_column
    )
    sign = -1 if options.rotation_direction == "clockwise" else 1
    return acquisition.build_geometry(sign * degrees, scan.shape, pitch).with_view_angles(degrees), manifest


def _translate_sample(geometry: Geometry, translations: Array) -> Geometry:
    """Return `geometry` in the frame of a sample that moves by (views, 3) `translations` in the laboratory."""
    left, up = -normalize_vectors(geometry.column_steps), -normalize_vectors(geometry.row_steps)
    axes = np.stack([left, up, geometry.normals], 1)
    return geometry.apply_transform(np.eye(3), -np.einsum("vi,vij->vj", translations, axes))
