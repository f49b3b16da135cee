"""The Data Exchange format of HDF5 files, from synchrotrons."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats import hdf5
from sciray.formats.ct import beamline
from sciray.formats.ct.beamline import BeamlineScan
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.raw_scan import Frames, LazyFrames, RawScan, select_frames

NAME = "Data Exchange"
OPTIONS = beamline.OPTIONS
_PIXEL_SIZE_PATHS = ("detector/actual_pixel_size_x", "detection_system/objective/resolution", "objective/resolution")


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() in hdf5.SUFFIXES and "exchange" in hdf5.open_file(path)


def read_record(path: Path, options: VendorOptions) -> RawScan:
    file = hdf5.open_file(path)
    frames, shape, manifest = beamline.open_frames(file["exchange"], "data", "projections", Manifest())
    flats, manifest = _open_fields(path, file, "data_white", "flat fields", manifest)
    darks, manifest = _open_fields(path, file, "data_dark", "dark fields", manifest)
    if not len(darks) and (dark_level := _read_level(file, "dark")):
        darks = LazyFrames(lambda _: np.full(shape, dark_level, np.float32), 1)
    sizes = (hdf5.read_length(file.get(f"measurement/instrument/{name}")) for name in _PIXEL_SIZE_PATHS)
    pitch = next(filter(None, sizes), None)
    scan = BeamlineScan(
        path=path,
        frames=frames,
        shape=shape,
        flats=flats,
        darks=darks,
        air_level=None if len(flats) else _read_level(file, "flat"),
        pixel_size=(pitch, pitch) if pitch else None,
        manifest=manifest,
    )
    return beamline.build_raw_scan(_add_angles(scan, file), options)


def _open_fields(path: Path, file: Any, name: str, role: str, manifest: Manifest) -> tuple[Frames, Manifest]:
    """Return the measured frames. APS's tomoscan writes a frame of zeros if no flat or dark field was taken."""
    import h5py

    data_set = file["exchange"].get(name)
    if name not in file["exchange"] or (isinstance(data_set, h5py.Dataset) and data_set.size == 0):
        return (), manifest
    frames, _, manifest_with_fields = beamline.open_frames(file["exchange"], name, role, manifest)
    if frames[0].any() and frames[len(frames) - 1].any():
        return frames, manifest_with_fields
    measured_indices = np.flatnonzero([frames[index].any() for index in range(len(frames))])
    manifest = manifest_with_fields if len(measured_indices) else manifest
    placeholders = [f"{path}:/exchange/{name} ({len(frames) - len(measured_indices)} of {len(frames)} frames)"]
    return select_frames(frames, measured_indices), manifest.with_unused_files("a placeholder of zeros", placeholders)


def _read_number(file: Any, *names: str) -> float | None:
    """Return the first non-zero value among the data sets of those names."""
    return next((value for name in names if name in file and (value := float(np.ravel(file[name])[0]))), None)


def _read_level(file: Any, kind: str) -> float | None:
    """Return the constant count that replaces the "flat" or "dark" fields."""
    groups = (f"process/acquisition/{kind}_fields", "measurement/instrument/detector")
    return _read_number(file, *(f"{group}/{kind}_field_value" for group in groups))


def _add_angles(scan: BeamlineScan, file: Any) -> BeamlineScan:
    """Return `scan` with the angles of `theta`. An aborted scan has none, but still has the programmed step."""
    if (theta := file.get("exchange/theta")) is not None:
        if theta.size != len(scan.frames):
            raise UserError(f"it has {len(scan.frames)} images and {theta.size} angles.")
        return replace(scan, angles=np.ravel(theta).astype(float), angle_unit=hdf5.read_unit(theta))
    start, step = (
        _read_number(file, f"process/acquisition/rotation/{name}", f"process/acquisition/rotation/rotation_{name}")
        for name in ("start", "step")
    )
    if step is None:
        return scan
    return replace(scan, angles=(start or 0) + step * np.arange(len(scan.frames)), angle_unit="degrees")
