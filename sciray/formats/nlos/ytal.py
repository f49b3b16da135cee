"""The HDF5 format of y-tal, in which mitransient's captures are saved."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats import hdf5
from sciray.formats.nlos.inferences import add_time_zero_inference
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import Array, Capture
from sciray.nlos.wall_points import FacingHints, build_capture_from_points

NAME = "y-tal"
_TIME_DOMAIN_FORMATS = range(5)
"""Values of `H_format`. 0 is y-tal's UNKNOWN."""
_FREQUENCY_DOMAIN_FORMATS = range(10, 14)


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() in hdf5.SUFFIXES and "H" in hdf5.open_file(path)


def read_record(path: Path, options: CaptureOptions) -> Capture:
    file = hdf5.open_file(path)
    counts, notes = _read_histograms(file)
    laser_points = hdf5.read_values(file["laser_grid_xyz"]).reshape(-1, 3)
    detector_points = hdf5.read_values(file["sensor_grid_xyz"]).reshape(-1, 3)
    if len(counts) != max(len(laser_points), len(detector_points)):
        raise UserError(
            f"H has the shape {file['H'].shape} for {len(laser_points)} laser and {len(detector_points)} detector "
            "points. The solvers need one histogram for each scanned point, not every pair of points or several "
            "channels."
        )
    has_device_paths = np.any(_read_optional(file, "t_accounts_first_and_last_bounces"))
    normals_name = "laser_grid_normals" if len(laser_points) > len(detector_points) else "sensor_grid_normals"
    start = _read_optional(file, "t_start")
    capture = build_capture_from_points(
        counts,
        laser_points,
        detector_points,
        bin_width=np.asarray(file["delta_t"][()], float).item(),
        start=0.0 if start is None else start.item(),
        device_positions=(file["laser_xyz"][()], file["sensor_xyz"][()]) if has_device_paths else None,
        hints=FacingHints(options.facing, _read_optional(file, normals_name), _read_optional(file, "laser_xyz")),
    )
    if start is None:
        capture = add_time_zero_inference(capture)
    return replace(capture, notes=notes)


def _read_optional(file: Any, name: str) -> Array | None:
    """Return None for a data set that is absent or empty, which is how y-tal stores a missing value."""
    return np.asarray(hdf5.read_values(file[name]), float) if name in file and file[name].size else None


def _read_histograms(file: Any) -> tuple[Array, tuple[str, ...]]:
    """Return the (points, bins) counts, and a note if they were stored as spectra."""
    values = hdf5.read_values(file["H"])
    values = values.reshape(len(values), -1).T
    stored_format = _read_optional(file, "H_format")
    h_format = 0 if stored_format is None else int(stored_format.item())
    if h_format in _TIME_DOMAIN_FORMATS:
        if np.iscomplexobj(values):
            raise UserError(f"H is {values.dtype}, as after a phasor-field filter. Give the unfiltered histograms.")
        return values, ()
    if h_format not in _FREQUENCY_DOMAIN_FORMATS:
        raise UserError(f"H_format is {h_format}. The known values are 0 to 4, and 10 to 13.")
    note = f"H holds whole spectra (H_format {h_format}), which were transformed back to histograms."
    return _decode_spectra(values, h_format), (note,)


def _decode_spectra(spectra: Array, h_format: int) -> Array:
    """Return the histograms of which y-tal stored the (points, frequencies) DFT."""
    from scipy.fft import ifft

    histograms = ifft(spectra)
    # Only the whole spectrum of real histograms is conjugate-symmetric.
    if not np.iscomplexobj(spectra) or np.linalg.norm(histograms.imag) > 1e-3 * np.linalg.norm(histograms.real):
        raise UserError(
            f"H_format is {h_format}: H holds a band of {spectra.shape[1]} frequencies, from which the histograms "
            "cannot be recovered. Save or render the capture in the time domain (H_format 1 to 4)."
        )
    counts = histograms.real
    # Rounding errors would make empty bins look like measurements.
    counts[np.abs(counts) < 8 * np.finfo(spectra.dtype).eps * counts.max(1, keepdims=True)] = 0
    return counts


def write_capture(path: Path, capture: Capture) -> None:
    """Write H with the axes (time, x, y), where y increases, and with path lengths from the wall."""
    import h5py

    wall = capture.wall
    x, y = np.meshgrid(wall.x, wall.y[::-1], indexing="ij")
    detector_points = np.stack([x, y, np.zeros_like(x)], -1)
    laser_points = detector_points if wall.spot is None else np.array([[[*wall.spot, 0]]])
    with h5py.File(path, "w") as file:
        file.create_dataset("H", data=capture.counts[::-1].T, compression="gzip", compression_opts=1)
        file.update({"H_format": [1], "delta_t": capture.bin, "t_start": capture.start})
        file["t_accounts_first_and_last_bounces"] = False
        for name, points in (("sensor", detector_points), ("laser", laser_points)):
            file[f"{name}_grid_xyz"] = points
            file[f"{name}_grid_normals"] = np.full_like(points, (0, 0, 1))
            file[f"{name}_grid_format"] = [2]
            file[f"{name}_xyz"] = [0.0, 0.0, 1.0]
