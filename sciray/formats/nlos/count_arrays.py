"""Captures from arrays of counts that have no wall positions."""

import math
from collections.abc import Mapping

import numpy as np

from sciray.errors import UserError
from sciray.formats.nlos.inferences import add_inference, add_time_zero_inference
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import MAX_VALUE_COUNT, MIN_BIN_COUNT, MIN_POINT_COUNT, Array, Capture, Wall
from sciray.nlos.timing import check_time_zero

ONLY_CANDIDATE_EVIDENCE = "the only array with three axes"
"""Why `select_counts_variable` chose a variable that no option named."""


def is_counts_shape(shape: tuple[int, ...]) -> bool:
    """Return whether an array of `shape` has enough wall points and bins for a capture, in any axis order."""
    return len(shape) == 3 and min(shape) >= MIN_POINT_COUNT and max(shape) >= MIN_BIN_COUNT


def check_variable_size(name: str, shape: tuple[int, ...]) -> None:
    """Raise UserError for an array that is too large, so that it need not be loaded."""
    if math.prod(shape) > MAX_VALUE_COUNT:
        raise UserError(f"{name} has the shape {shape}, which is over 2^30 values. Bin it first.")


def select_counts_variable(shapes: Mapping[str, tuple[int, ...]], options: CaptureOptions) -> str:
    """Return the name of the array that `options` names, or of the only one that can be a capture."""
    listing = ", ".join(f"{name} ({'x'.join(map(str, shape))})" for name, shape in shapes.items())
    if options.counts_variable is not None:
        if options.counts_variable not in shapes:
            raise UserError(f"`counts_variable={options.counts_variable!r}` is not among its variables: {listing}.")
        return options.counts_variable
    candidates = [name for name, shape in shapes.items() if is_counts_shape(shape)]
    if not candidates:
        raise UserError(f"none of its variables has the three axes of a capture: {listing}.")
    if len(candidates) > 1:
        raise UserError(f"{' and '.join(candidates)} can each be a capture. Choose one with `counts_variable`.")
    return candidates[0]


def build_confocal_capture(counts: Array, wall_size: float, bin_width: float, axes: str, evidence: str) -> Capture:
    """Return the capture of a grid of wall points with equal pitches.

    Args:
        counts: Histograms with three axes.
        wall_size: The distance between the outer columns in metres.
        bin_width: The path length of a bin in metres.
        axes: The axis order of `counts`, such as "tyx". y runs down.
        evidence: What that order was inferred from.
    """
    if counts.ndim != 3 or counts.size > MAX_VALUE_COUNT or counts.dtype.kind not in "iuf":
        raise UserError(
            f"a capture needs three axes and up to 2^30 real numbers, not {counts.shape} of {counts.dtype}."
        )
    counts = np.ascontiguousarray(counts.transpose([axes.index(axis) for axis in "yxt"]), np.float32)
    rows, columns, _ = counts.shape
    pitch = wall_size / max(columns - 1, 1)
    capture = Capture(counts, Wall((rows, columns), (pitch, pitch)), bin_width)
    capture = add_inference(capture, "axes", axes, evidence)
    capture = add_inference(capture, "spot", "none, a confocal scan", "the file has no wall positions")
    return add_time_zero_inference(capture)


def build_bare_capture(counts: Array, options: CaptureOptions) -> Capture:
    """Return the capture of an array of no known layout, whose geometry is in `options`."""
    bin_width, wall_size = options.require_scale()
    axes = options.axes or _infer_axes(counts.shape)
    evidence = f"the longest axis of {counts.shape} is taken for time, and rows come before columns"
    capture = build_confocal_capture(counts, wall_size, bin_width, axes, evidence)
    if options.time_zero is None:
        check_time_zero(capture)
    return capture


def _infer_axes(shape: tuple[int, ...]) -> str:
    if len(shape) != 3 or shape[2] > max(shape[:2]):
        return "yxt"
    if shape[0] > max(shape[1:]):
        return "tyx"
    raise UserError(f"the time axis of an array of shape {shape} is ambiguous. Give `axes`.")
