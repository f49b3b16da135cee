"""Flat and dark fields that a beamline stored in their own HDF5 files, beside the scan."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from sciray.errors import UserError, wrap_read_errors
from sciray.formats import hdf5
from sciray.formats.ct import hdf5_frames, series
from sciray.formats.ct.field_roles import ROLE_NAMES, classify_name
from sciray.manifest import Manifest
from sciray.xray.frame_content import FieldRole
from sciray.xray.grid import Array
from sciray.xray.raw_scan import Frames, concatenate_frames, select_frames

_IMAGE_KEYS = {"flats": hdf5_frames.FLAT_KEY, "darks": hdf5_frames.DARK_KEY}
_MAX_FILE_DISTANCE = 4
"""Files before and after the scan's that are searched for image keys. A visit's directory may hold thousands."""
_MAX_NORMALIZED_VALUE = 30
"""Transmissions and line integrals lie below it, and detector counts above."""


def list_hdf5_files(directory: Path) -> list[Path]:
    import h5py

    return [
        path for path in series.list_directory(directory) if path.suffix.lower() in hdf5.SUFFIXES and h5py.is_hdf5(path)
    ]


def read_fields(
    scan_path: Path, projection: Array, role: FieldRole, pattern: str | None, manifest: Manifest
) -> tuple[Frames, Manifest]:
    """Return the "flats" or "darks" of the HDF5 files that match `pattern`, or else whose name or keys say so.

    `projection` is any image of the scan.
    """
    files = list_hdf5_files(scan_path.parent)
    if pattern is None:
        stacks = _find_by_name(scan_path, files, role) or _find_by_keys(scan_path, files, role)
    else:
        stacks = {
            path: _open_fields(path, role) for path in files if path.match(pattern) and path.name != scan_path.name
        }
    usable = {}
    for path, frames in stacks.items():
        if not len(frames) or frames[0].shape != projection.shape:
            manifest = manifest.with_unused_files(f"no {ROLE_NAMES[role]} of shape {projection.shape}", [path])
        elif pattern is None and np.nanmax(projection) < _MAX_NORMALIZED_VALUE < np.median(frames[0]):
            manifest = manifest.with_unused_files("the projections are normalised already", [path])
        else:
            usable[path] = frames
    if pattern is not None and not usable:
        raise UserError(
            f"`{role}={pattern!r}` matches no HDF5 file with images of {projection.shape} in {scan_path.parent}."
        )
    if pattern is None and usable:
        evidence = "the scan has none of its own, and the file names or image keys mark these"
        manifest = manifest.with_inference(role, ", ".join(path.name for path in usable), evidence)
    return concatenate_frames(usable.values()), manifest.with_used_files(ROLE_NAMES[role], usable)


def _find_by_name(scan_path: Path, files: list[Path], role: FieldRole) -> dict[Path, Frames]:
    """Return the fields whose file name states `role`. Files with the scan's name, as scan2_flat.h5, come first."""
    named_files = [path for path in files if classify_name(path.stem) == role and path.name != scan_path.name]
    own_files = [path for path in named_files if re.search(rf"(?<!\d){re.escape(scan_path.stem)}(?!\d)", path.stem)]
    return {path: _open_fields(path, role) for path in own_files or named_files if not _is_scan(path)}


def _find_by_keys(scan_path: Path, files: list[Path], role: FieldRole) -> dict[Path, Frames]:
    """Return the fields of the nearest file whose image keys mark no projections. Beamlines number their files."""
    index = next((index for index, path in enumerate(files) if path.name == scan_path.name), 0)
    for distance in range(1, _MAX_FILE_DISTANCE + 1):
        for path in (files[other] for other in (index - distance, index + distance) if 0 <= other < len(files)):
            # A damaged file of another scan must not block this one.
            with suppress(UserError):
                keys = hdf5_frames.read_image_keys(hdf5.list_data_sets(hdf5.open_file(path)))
                if keys is not None and _IMAGE_KEYS[role] in keys and hdf5_frames.PROJECTION_KEY not in keys:
                    return {path: _open_fields(path, role)}
    return {}


def _is_scan(path: Path) -> bool:
    """Return whether the file lists angles that vary, as that of a sample called "dark chocolate" would."""
    angles = hdf5_frames.find_data_set(hdf5.list_data_sets(hdf5.open_file(path)), hdf5_frames.ANGLE_NAMES)
    return angles is not None and angles.size > 1 and bool(np.ptp(angles[()]) > 1)


def _open_fields(path: Path, role: FieldRole) -> Frames:
    """Return the file's largest stack, or those of its frames that have the image key of `role`."""
    with wrap_read_errors(path, "HDF5"):
        data_sets = hdf5.list_data_sets(hdf5.open_file(path))
        stacks = hdf5_frames.list_stacks(data_sets) or hdf5_frames.list_stacks(data_sets, 2)
        if not stacks:
            return ()
        data_set = next(iter(stacks.values()))
        frames, _ = hdf5_frames.to_frames(hdf5_frames.open_images(data_set.file, data_set.name))
        keys = hdf5_frames.read_image_keys(data_sets, len(frames))
    if keys is None or not keys.any():
        return frames
    return select_frames(frames, np.flatnonzero(keys == _IMAGE_KEYS[role]))
