"""NeXus files with an NXtomo entry. The frame is NeXus's: z along the beam at 0 degrees, and y up.

Flips, pixel sizes and translations are interpreted as by ESRF's tomoscan 2.5.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.formats import hdf5, text
from sciray.formats.ct import beamline, hdf5_frames
from sciray.formats.ct.beamline import BeamlineScan
from sciray.formats.ct.hdf5_frames import DARK_KEY, FLAT_KEY, PROJECTION_KEY
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.raw_scan import RawScan, select_frames

NAME = "NXtomo"
OPTIONS = (*beamline.OPTIONS, "entry", "view_shifts")
_MIN_TRANSLATION = 0.05
"""Pixels. A smaller range of the sample's position is encoder noise."""


def is_recognized(path: Path) -> bool:
    """A file whose image keys mark only flat or dark fields is not a scan."""
    if path.suffix.lower() not in hdf5.SUFFIXES:
        return False
    return any(_has_projections(entry) for entry in list_entries(hdf5.open_file(path)))


def list_entries(group: Any, depth: int = 3) -> list[Any]:
    """Return the groups whose definition is NXtomo, down to `depth` levels below `group`."""
    import h5py

    if not isinstance(group, h5py.Group):
        return []
    if hdf5.read_string(group.get("definition", group.attrs.get("definition", ""))).lower() == "nxtomo":
        return [group]
    if not depth:
        return []
    entries = (entry for name in group for entry in list_entries(group.get(name), depth - 1))
    return list(dict.fromkeys(entries))


def _read_keys(entry: Any) -> NDArray[np.integer] | None:
    return hdf5_frames.read_image_keys(hdf5.list_data_sets(entry.get("instrument/detector", {}), max_depth=0))


def _has_projections(entry: Any) -> bool:
    keys = _read_keys(entry)
    return keys is None or bool((keys == PROJECTION_KEY).any())


def read_record(path: Path, options: VendorOptions) -> RawScan:
    entry, manifest = _select_entry(path, options)
    frames, shape, manifest = beamline.open_frames(entry["instrument/detector"], "data", "projections", manifest)
    keys = _read_keys(entry)
    keys = np.zeros(len(frames), int) if keys is None else keys
    scan = BeamlineScan(path=path, frames=frames, shape=shape, flips=_read_flips(entry), manifest=manifest)
    scan = _add_scale(split_frames(scan, keys, entry.get("sample/rotation_angle")), entry)
    scan = _add_translations(scan, entry, keys == PROJECTION_KEY, options)
    raw_scan = beamline.build_raw_scan(_add_axis(scan, entry) if options.axis_column is None else scan, options)
    return replace(raw_scan, geometry=raw_scan.geometry.apply_transform(beamline.TO_NEXUS))


def _select_entry(path: Path, options: VendorOptions) -> tuple[Any, Manifest]:
    entries = {entry.name: entry for entry in list_entries(hdf5.open_file(path))}
    names = [
        name
        for name, entry in entries.items()
        if hdf5_frames.is_in_entry(name, options.entry) and _has_projections(entry)
    ]
    if not names:
        raise UserError(
            f"`entry={options.entry!r}` names no NXtomo entry with projections. It has {', '.join(entries)}."
        )
    others = [f"{path}:{name}" for name in entries if name != names[0]]
    manifest = Manifest().with_unused_files("another NXtomo entry", others)
    if len(names) > 1:
        manifest = manifest.with_inference("entry", names[0], f"the first of {len(names)} NXtomo entries")
    return entries[names[0]], manifest


def split_frames(scan: BeamlineScan, keys: NDArray[np.integer], angles: Any) -> BeamlineScan:
    """Divide `scan.frames` by their image keys, and keep the projections' values of the data set `angles`, or None."""
    values = None if angles is None else np.ravel(hdf5.read_values(angles)).astype(float)
    is_projection = keys == PROJECTION_KEY
    if len(keys) != len(scan.frames) or (values is not None and len(values) not in (len(keys), is_projection.sum())):
        angle_count = 0 if values is None else len(values)
        raise UserError(f"it has {len(scan.frames)} images, {len(keys)} image keys and {angle_count} angles.")
    if values is not None:
        values = values[is_projection] if len(values) == len(keys) else values
        scan = replace(scan, angles=values, angle_unit=hdf5.read_unit(angles))
    projections, flats, darks = (
        select_frames(scan.frames, np.flatnonzero(keys == key)) for key in (PROJECTION_KEY, FLAT_KEY, DARK_KEY)
    )
    manifest = scan.manifest
    for role, frames in (("flat fields", flats), ("dark fields", darks)):
        manifest = manifest.with_used_files(role, manifest.used_files["projections"] if len(frames) else ())
    if skipped_count := len(keys) - len(projections) - len(flats) - len(darks):
        reason = "the image key marks an invalid frame or an alignment view"
        manifest = manifest.with_unused_files(reason, [f"{scan.path} ({skipped_count} of {len(keys)} frames)"])
    return replace(scan, frames=projections, flats=flats, darks=darks, manifest=manifest)


def read_pixel_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Return height and width in mm from two data sets or None. Either is the default of the other."""
    sizes = [size for data_set in (height, width) if (size := hdf5.read_length(data_set))]
    return (sizes[0], sizes[-1]) if sizes else None


def _add_scale(scan: BeamlineScan, entry: Any) -> BeamlineScan:
    """Return `scan` with its pixel size and distances.

    From version 1.5, the detector's pixel size excludes its optics, and the sample's is the voxel size.
    """
    sample_pixel_size, detector_pixel_size = (
        read_pixel_size(entry.get(f"{group}/y_pixel_size"), entry.get(f"{group}/x_pixel_size"))
        for group in ("sample", "instrument/detector")
    )
    source_to_axis, axis_to_detector = (
        hdf5.read_length(entry.get(f"instrument/{name}/distance")) for name in ("source", "detector")
    )
    distances = (
        (source_to_axis, source_to_axis + (axis_to_detector or 0))
        if source_to_axis and (sample_pixel_size or detector_pixel_size)
        else None
    )
    magnification = distances[1] / distances[0] if distances else 1
    pixel_size = (
        (sample_pixel_size[0] * magnification, sample_pixel_size[1] * magnification)
        if sample_pixel_size
        else detector_pixel_size
    )
    return replace(scan, pixel_size=pixel_size, distances=distances)


def _get_axis_names(entry: Any) -> str:
    """Return the file's names for the axes that point left as seen from the source, up, and downstream."""
    system = hdf5.read_string(entry.attrs.get("NeXus_Coordinate_System", "")).lower()
    is_esrf = system == "esrf" if system else text.parse_number(hdf5.read_string(entry.attrs.get("version", ""))) < 2
    return "yzx" if is_esrf else "xyz"


def _read_flips(entry: Any) -> tuple[bool, bool]:
    """Return whether the images are mirrored up-down, and left-right."""
    detector = entry["instrument/detector"]
    if "transformations" not in detector:
        up_down, left_right = (
            hdf5.read_string(detector.get(f"{axis}_flipped", False)).lower() in ("true", "1") for axis in "yx"
        )
        return up_down, left_right
    is_rotated_180 = dict.fromkeys("xyz", False)
    for path, rotation in hdf5.list_data_sets(detector["transformations"], max_depth=0).items():
        if hdf5.read_string(rotation.attrs.get("transformation_type", "rotation")).lower() == "rotation":
            pi_angle = np.pi if hdf5.read_unit(rotation).lower().startswith("rad") else 180
            axis = "xyz"[np.abs(rotation.attrs["vector"]).argmax()] if "vector" in rotation.attrs else path[-1]
            if axis in is_rotated_180 and np.allclose(np.abs(rotation[()]), pi_angle, rtol=1e-3):
                is_rotated_180[axis] ^= True
    about_left, about_up, about_beam = (is_rotated_180[axis] for axis in _get_axis_names(entry))
    return about_left ^ about_beam, about_up ^ about_beam


def _add_axis(scan: BeamlineScan, entry: Any) -> BeamlineScan:
    """Return `scan` with the stated centre of rotation.

    NeXus counts it from the first column, but ESRF's nxtomomill and nabu from the middle one.
    """
    detector, column_count = entry["instrument/detector"], scan.shape[1]
    name = next(
        (name for name in ("x_rotation_axis_pixel_position", "estimated_cor_from_motor") if name in detector), None
    )
    if name is None:
        return scan
    position, middle = float(np.ravel(detector[name])[0]), (column_count - 1) / 2
    columns_by_origin = {"middle": middle + position}
    if position:
        columns_by_origin["first"] = position
    columns_by_origin = {
        origin: column for origin, column in columns_by_origin.items() if -0.5 <= column <= column_count - 0.5
    }
    if not columns_by_origin:
        reason = f"position {position:g} is outside the detector's {column_count} columns"
        return replace(scan, manifest=scan.manifest.with_unused_files(reason, [f"{scan.path}:{detector[name].name}"]))
    markers = (hdf5.read_string(detector.get(marker, "")).lower() for marker in ("field_of_view", "half_acquisition"))
    is_half_acquisition = not {"half", "true"}.isdisjoint(markers)
    distances = {origin: abs(column - middle) for origin, column in columns_by_origin.items()}
    select_extreme = max if is_half_acquisition else min
    origin = select_extreme(distances, key=distances.__getitem__)
    evidence = f"{name} is {position:g}, counted from the {origin} column"
    manifest = scan.manifest.with_inference("axis_column", f"{columns_by_origin[origin]:.2f}", evidence)
    return replace(scan, axis_column=columns_by_origin[origin], manifest=manifest)


def _add_translations(
    scan: BeamlineScan, entry: Any, is_projection: NDArray[np.bool_], options: VendorOptions
) -> BeamlineScan:
    """Return `scan` with the sample's motion between projections.

    A constant position only centres the sample, and flat fields are taken with the sample moved away.
    """
    translations, manifest = np.zeros((len(scan.frames), 3)), scan.manifest
    pixel_size = options.pixel_size or (scan.pixel_size and min(scan.pixel_size))
    magnification = scan.distances[1] / scan.distances[0] if scan.distances else 1
    for index, axis in enumerate(_get_axis_names(entry)):
        data_set = entry.get(f"sample/{axis}_translation")
        if data_set is None or data_set.size != len(is_projection):
            continue
        positions = np.ravel(data_set)[is_projection].astype(float)
        if not np.ptp(positions) > 0:
            continue
        if options.view_shifts == "ignore":
            manifest = manifest.with_unused_files("`view_shifts='ignore'` is set", [f"{scan.path}:{data_set.name}"])
        elif not pixel_size or not (scale := hdf5.read_length_unit(data_set)):
            raise UserError(
                f"{data_set.name} varies by {np.ptp(positions):g}, but it has no unit or the file has no pixel size. "
                "Set `pixel_size`, or `view_shifts='ignore'`."
            )
        elif np.ptp(positions) * scale * magnification > _MIN_TRANSLATION * pixel_size:
            translations[:, index] = positions * scale
    if options.view_shifts is not None and manifest is scan.manifest and not translations.any():
        raise UserError("the sample's translations are constant, so `view_shifts` has no effect.")
    if translations.any() and options.view_shifts is None:
        evidence = f"the sample's translations vary by up to {np.ptp(translations, axis=0).max():.3g} mm"
        manifest = manifest.with_inference("view_shifts", "apply", evidence)
    return replace(scan, translations=translations if translations.any() else None, manifest=manifest)
