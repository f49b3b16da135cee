"""Transient captures in the MAT files of several research groups.

A layout is identified by its full set of variables, since groups use the same name for different arrays.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.formats import hdf5
from sciray.formats.mat_files import read_variables
from sciray.formats.nlos import count_arrays
from sciray.formats.nlos.inferences import (
    add_bin_width_inference,
    add_inference,
    add_scale_inferences,
    add_time_zero_inference,
    add_variables,
)
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import METERS_PER_PICOSECOND, Array, Capture
from sciray.nlos.timing import shift_histograms_circularly
from sciray.nlos.wall_points import FacingHints, build_capture_from_points

type Variables = dict[str, Any]

NAME = "MAT"
_STANFORD_BIN_PS = 32
_STANFORD_WALL_SIZE = 2.0
_STANFORD_BIN_COUNT = 512
_NLOST_SHAPE = (128, 128, 512)
_MAX_BIN_SECONDS = 1e-7
"""A bin width above this is in metres."""


@dataclass(frozen=True)
class _MatFormat:
    """The layout of one group's files."""

    author: str
    build_capture: Callable[[Variables, Path, CaptureOptions], Capture]
    required_variables: tuple[str, ...]
    """The first holds the counts."""
    optional_variables: tuple[str, ...] = ()


class _CcsocrSignature(NamedTuple):
    is_confocal: bool
    bin_count: int
    max_laser_index: int


class _CcsocrSetup(NamedTuple):
    bin_ps: float
    meters_per_index: float
    author: str


_CCSOCR_SETUPS = {
    _CcsocrSignature(True, 512, 63): _CcsocrSetup(32, 2 / 63, "Lindell et al. 2019"),
    _CcsocrSignature(False, 1024, 126): _CcsocrSetup(16, 0.01, "Liu et al. 2020"),
}
"""CC-SOCR's files hold grid indices and no scale. These are the setups of its 64x64 scans."""
_UNKNOWN_CCSOCR_SETUP = _CcsocrSetup(_STANFORD_BIN_PS, 0.01, "")
"""A placeholder scale, which `bin_ps` and `wall_size` replace."""


def is_recognized(path: Path) -> bool:
    if path.suffix.lower() != ".mat":
        return False
    shapes = _read_shapes(path)
    return _find_format(shapes, CaptureOptions()) is not None or any(map(count_arrays.is_counts_shape, shapes.values()))


def has_known_format(path: Path) -> bool:
    """Return whether the file has one group's layout, as opposed to a bare array."""
    return _find_format(_read_shapes(path), CaptureOptions()) is not None


def read_record(path: Path, options: CaptureOptions) -> Capture:
    shapes = _read_shapes(path)
    mat_format = _find_format(shapes, options)
    if mat_format:
        names = [name for name in (*mat_format.required_variables, *mat_format.optional_variables) if name in shapes]
    else:
        names = [count_arrays.select_counts_variable(shapes, options)]
    counts_name = names[0]
    count_arrays.check_variable_size(counts_name, shapes[counts_name])
    variables = read_variables(path, names)
    if mat_format:
        capture = mat_format.build_capture(variables, path, options)
        evidence = f"the layout of {mat_format.author}"
    else:
        capture = count_arrays.build_bare_capture(np.asarray(variables[counts_name]), options)
        evidence = count_arrays.ONLY_CANDIDATE_EVIDENCE
    return add_variables(capture, path, counts_name, evidence, [name for name in shapes if name not in names])


def _read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the variables' shapes in MATLAB's axis order, without axes of length 1, from their headers alone."""
    import h5py
    from scipy.io.matlab import MatReadError, whosmat

    path.stat()  # A missing file raises here, and is not reported as a damaged one.
    if h5py.is_hdf5(path):
        shapes = {
            name: (item.shape or ())[::-1] if isinstance(item, h5py.Dataset) else ()
            for name, item in hdf5.open_file(path).items()
            if not name.startswith("#")
        }
    else:
        try:
            shapes = {name: shape for name, shape, _ in whosmat(path) if not name.startswith("__")}
        except (MatReadError, NotImplementedError, OSError, ValueError, zlib.error):
            raise UserError(f"{path} is damaged or truncated, or is not a MAT file.") from None
    return {name: tuple(length for length in shape if length != 1) for name, shape in shapes.items()}


def _find_format(shapes: Mapping[str, tuple[int, ...]], options: CaptureOptions) -> _MatFormat | None:
    candidates = list(_MAT_FORMATS)
    # Any array may be called "data". That name alone means NLOST only at its size, and if no other scale is given.
    if shapes == {"data": _NLOST_SHAPE} and not (options.bin_ps and options.wall_size):
        candidates.append(_NLOST_FORMAT)
    for candidate in candidates:
        required = candidate.required_variables
        if set(required) <= set(shapes) and options.counts_variable in (None, required[0]):
            return candidate
    return None


def _find_companion(path: Path, stem: str) -> Path:
    """Return the MAT file beside `path` whose stem is `stem`, in any letter case."""
    for candidate in path.parent.iterdir():
        if candidate.name.lower() == f"{stem.lower()}.mat":
            return candidate
    raise UserError(f"it needs the {stem}.mat that came with it. Put that in {path.parent}.")


def _add_companions(capture: Capture, role: str, paths: list[Path]) -> Capture:
    return replace(capture, manifest=capture.manifest.with_used_files(role, paths))


def _convert_seconds_to_path(seconds: Any) -> float:
    return float(seconds) * 1e12 * METERS_PER_PICOSECOND


def _build_half_width_capture(counts: Array, half_width: Any, bin_width: float, axes: str, author: str) -> Capture:
    wall_size = 2 * float(half_width)
    capture = count_arrays.build_confocal_capture(counts, wall_size, bin_width, axes, f"the layout of {author}")
    return add_inference(capture, "wall_size", f"{wall_size:g} m", f'"width" is half the wall for {author}')


def _build_stanford_capture(counts: Array, axes: str, author: str) -> Capture:
    bin_width = _STANFORD_BIN_PS * METERS_PER_PICOSECOND
    evidence = f"the layout of {author}"
    capture = count_arrays.build_confocal_capture(counts, _STANFORD_WALL_SIZE, bin_width, axes, evidence)
    return add_scale_inferences(capture, author)


def _read_otoole(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    author = "O'Toole et al. 2018"
    counts = variables["rect_data"] if options.axes else variables["rect_data"][::-1]
    bin_width = 4 * METERS_PER_PICOSECOND
    capture = _build_half_width_capture(counts, variables["width"], bin_width, options.axes or "xyt", author)
    capture = add_inference(capture, "axes", "xyt, with x reversed", f"the layout of {author}")
    return add_bin_width_inference(capture, f"the file has no bin width, and its layout is that of {author}")


def _read_wu(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    bin_width = _convert_seconds_to_path(variables["timeRes"])
    return _build_half_width_capture(
        variables["sig_in"], variables["width"], bin_width, options.axes or "yxt", "Wu et al. 2021"
    )


def _read_lindell(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    """Each histogram is delayed by its own time of flight to the wall, and wraps around at the next laser pulse."""
    companions = []
    if "tofgrid" not in variables:
        companions.append(_find_companion(path, "tof"))
        variables = variables | read_variables(companions[0])
    counts, flight_times_ps = variables["meas"], variables["tofgrid"]
    if "pos" in variables:
        raise UserError('its variable "pos" describes a non-planar wall. The solvers need a flat wall.')
    if flight_times_ps.shape != counts.shape[:2]:
        raise UserError(f"meas has {counts.shape[:2]} wall points, but tofgrid has {flight_times_ps.shape}.")
    if options.axes and options.axes[2] != "t":
        raise UserError(f"`axes` must be yxt or xyt, not {options.axes}: tofgrid shows that time is the last axis.")
    bin_ps = options.bin_ps or _STANFORD_BIN_PS
    # The authors keep 512 bins. A deeper range needs the paths from the far side of the wall to its end.
    duration_ps: float = _STANFORD_BIN_COUNT * _STANFORD_BIN_PS
    if options.depth_range:
        max_path_length = 2 * np.hypot(options.depth_range[1], _STANFORD_WALL_SIZE)
        duration_ps = max(duration_ps, max_path_length / METERS_PER_PICOSECOND)
    bin_count = min(round(duration_ps / bin_ps), counts.shape[2])
    aligned = shift_histograms_circularly(counts, np.floor(flight_times_ps / bin_ps).astype(int), bin_count)
    capture = _build_stanford_capture(aligned, options.axes or "yxt", "Lindell et al. 2019")
    capture = add_inference(capture, "time_zero", "0 ps after each point's tofgrid", "tofgrid is taken to be in ps")
    if bin_count < counts.shape[2]:
        value = f"at most {capture.path_lengths[-1] / 2:.2f} m"
        capture = add_inference(capture, "depth_range", value, f"{bin_count} of {counts.shape[2]} bins are kept")
    return _add_companions(capture, "times of flight", companions)


def _read_nlost_copy(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    """NLOST distributes Lindell's captures with time zero at the wall."""
    return _build_stanford_capture(variables["final_meas"], options.axes or "yxt", "Lindell et al. 2019")


def _read_nlost(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    return _build_stanford_capture(variables["data"], options.axes or "xyt", "NLOST")


def _read_netf(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    """`data` is (bins, M, N), and the wall point of `data[:, m, n]` has the index `m * N + n`."""
    counts, detector_points = variables["data"], variables["cameraGridPositions"]
    laser_points: Any = variables.get("laserGridPositions", detector_points)
    if counts.ndim != 3:
        raise UserError(f'NeTF\'s "data" has the axes (bins, rows, columns), but its shape here is {counts.shape}.')
    stored_width = float(variables["deltaT"])
    is_in_seconds = stored_width < _MAX_BIN_SECONDS
    is_confocal = np.array_equal(laser_points, detector_points)
    bin_width = _convert_seconds_to_path(stored_width) if is_in_seconds else stored_width
    if is_confocal:
        bin_width *= 2
    hints = FacingHints(options.facing, point=variables.get("hiddenVolumePosition"))
    histograms = counts.reshape(len(counts), -1).T
    capture = build_capture_from_points(histograms, laser_points, detector_points, bin_width, hints=hints)
    unit = "seconds" if is_in_seconds else "metres"
    convention = "one way for a confocal scan" if is_confocal else "the whole path for a fixed spot"
    capture = add_bin_width_inference(capture, f"deltaT is in {unit}, and NeTF counts {convention}")
    return add_time_zero_inference(capture)


def _read_ahn(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    data = variables["NLOSDATA"]
    counts = data["transient"].reshape(-1, data["transient"].shape[-1])
    bin_width, start = float(data["delta"]), float(data["times"][0])
    return build_capture_from_points(counts, data["l"], data["s"], bin_width, start, hints=FacingHints(options.facing))


def _read_ccsocr(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    counts = variables["sub_Sig"]
    companions = {name: _find_companion(path, name) for name in ("C_i", "C_d")}
    laser_indices, detector_indices = (read_variables(file)[name].astype(float) for name, file in companions.items())
    is_confocal = bool(np.array_equal(laser_indices, detector_indices))
    signature = _CcsocrSignature(is_confocal, counts.shape[1], int(laser_indices.max()))
    is_known = len(counts) == 64 * 64 and signature in _CCSOCR_SETUPS
    setup = _CCSOCR_SETUPS[signature] if is_known else _UNKNOWN_CCSOCR_SETUP
    laser_points, detector_points = (
        setup.meters_per_index * np.roll(indices, -1, 1) for indices in (laser_indices, detector_indices)
    )
    bin_width = setup.bin_ps * METERS_PER_PICOSECOND
    capture = build_capture_from_points(
        counts, laser_points, detector_points, bin_width, hints=FacingHints(options.facing)
    )
    # The scale is requested last, since it is of no use to the user unless the points form a grid.
    if not is_known:
        options.require_scale()
    capture = add_time_zero_inference(add_scale_inferences(capture, setup.author))
    return _add_companions(capture, "wall points", list(companions.values()))


def _read_wisconsin_2019(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    data = variables["dataset"]
    return build_capture_from_points(
        data["data"],
        data["laserPos"],
        data["cameraPos"],
        float(data["deltat"]),
        float(data["t0"]),
        device_positions=(data["laserOrigin"], data["cameraOrigin"]),
        hints=FacingHints(options.facing, point=data["laserOrigin"]),
    )


def _read_wisconsin_2020(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    counts, pitch = variables["rect_data"], float(variables["sampling_spacing"])
    laser_indices = np.indices((*counts.shape[:2], 1)).reshape(3, -1).T
    # MATLAB's indices start at 1.
    detector_index = np.append(np.ravel(variables["SPAD_index"]) - 1.0, 0)
    center = laser_indices.mean(0)
    capture = build_capture_from_points(
        counts.reshape(-1, counts.shape[2]),
        pitch * (laser_indices - center),
        pitch * (detector_index - center),
        _convert_seconds_to_path(variables["ts"]),
        hints=FacingHints(options.facing),
    )
    return add_time_zero_inference(capture)


def _read_wisconsin_rsd(variables: Variables, path: Path, options: CaptureOptions) -> Capture:
    capture = build_capture_from_points(
        variables["total_rect_data"],
        variables["laser_pos"],
        variables["camera_pos"],
        _convert_seconds_to_path(variables["ts"]),
        hints=FacingHints(options.facing),
    )
    return add_time_zero_inference(capture)


_NLOST_FORMAT = _MatFormat("NLOST", _read_nlost, ("data",))
_MAT_FORMATS = (
    _MatFormat("O'Toole et al. 2018", _read_otoole, ("rect_data", "width")),
    _MatFormat("Wu et al. 2021", _read_wu, ("sig_in", "timeRes", "width")),
    _MatFormat("Liu et al. 2020", _read_wisconsin_2020, ("rect_data", "ts", "sampling_spacing", "SPAD_index")),
    _MatFormat("Wisconsin's 3-D RSD", _read_wisconsin_rsd, ("total_rect_data", "ts", "camera_pos", "laser_pos")),
    _MatFormat("Liu et al. 2019", _read_wisconsin_2019, ("dataset",)),
    _MatFormat("Ahn et al. 2019", _read_ahn, ("NLOSDATA",)),
    _MatFormat("CC-SOCR", _read_ccsocr, ("sub_Sig",)),
    _MatFormat("Lindell et al. 2019", _read_lindell, ("meas",), ("tofgrid", "pos")),
    _MatFormat("NLOST", _read_nlost_copy, ("final_meas",)),
    _MatFormat(
        "NeTF", _read_netf, ("data", "deltaT", "cameraGridPositions"), ("laserGridPositions", "hiddenVolumePosition")
    ),
)
