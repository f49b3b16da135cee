"""The HDF5 files of the Zaragoza NLOS data set. Their path lengths include the laser's and the detector's paths."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats import hdf5
from sciray.formats.nlos.count_arrays import check_variable_size
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import Array, Capture
from sciray.nlos.wall_points import FacingHints, build_capture_from_points

NAME = "Zaragoza"


def is_recognized(path: Path) -> bool:
    import h5py

    return (
        path.suffix.lower() in (*hdf5.SUFFIXES, ".mat")
        and h5py.is_hdf5(path)
        and {"cameraGridPositions", "laserPosition"} <= set(hdf5.open_file(path))
    )


def read_record(path: Path, options: CaptureOptions) -> Capture:
    file = hdf5.open_file(path)
    laser_points = _read_vectors(file["laserGridPositions"])
    detector_points = _read_vectors(file["cameraGridPositions"])
    counts = _read_histograms(file["data"], max(len(laser_points), len(detector_points)))
    laser_position = file["laserPosition"][()]
    normals_name = "laserGridNormals" if len(detector_points) == 1 else "cameraGridNormals"
    normals = _read_vectors(file[normals_name]) if normals_name in file else None
    return build_capture_from_points(
        counts,
        laser_points,
        detector_points,
        bin_width=np.asarray(file["deltaT"][()], float).item(),
        start=np.asarray(file["t0"][()], float).item(),
        device_positions=(laser_position, file["cameraPosition"][()]),
        hints=FacingHints(options.facing, normals, laser_position),
    )


def _read_histograms(data_set: Any, point_count: int) -> Array:
    """Return the (points, bins) sum over colours and bounces.

    The axes of `data_set` are (colours, bins, bounces, wall axes...), or the reverse.
    """
    is_reversed = math.prod(data_set.shape[3:]) != point_count
    shape = data_set.shape[::-1] if is_reversed else data_set.shape
    if data_set.ndim not in (5, 7) or math.prod(shape[3:]) != point_count:
        raise UserError(
            f"its data have the shape {data_set.shape} for {point_count} wall points. The solvers need one histogram "
            "for each scanned point, not every laser point paired with every detector point."
        )
    color_count, bin_count, bounce_count = shape[:3]
    check_variable_size("data", (bin_count, point_count))
    counts = np.zeros((bin_count, point_count), np.float32)
    for color, bounce in np.ndindex(color_count, bounce_count):
        values = data_set[..., bounce, :, color].T if is_reversed else data_set[color, :, bounce]
        counts += values.reshape(counts.shape)
    return counts.T


def _read_vectors(data_set: Any) -> Array:
    """Return (N, 3) vectors from a data set whose first or last axis holds their components."""
    values = hdf5.read_values(data_set)
    return (values if len(values) == 3 else values.T).reshape(3, -1).T
