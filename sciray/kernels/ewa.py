"""Elliptical weighted average (EWA) sampling of images, with a Gaussian filter."""

from typing import NamedTuple

import drjit as dr
from torch import Tensor

from sciray.kernels import bridge
from sciray.kernels.bridge import JitArray

_CUTOFF_RADIUS = 3.3
"""In standard deviations. A smaller window would shift the sample by a hundredth of a pixel."""


class _Sums(NamedTuple):
    """Sums over a window of the weights and of the weighted values, with their first moments along x and y."""

    weight: JitArray
    weight_x: JitArray
    weight_y: JitArray
    value: JitArray
    value_x: JitArray
    value_y: JitArray


def sample_images(
    images: Tensor, frame: JitArray, position: list[JitArray], covariance: list[JitArray], active: JitArray
) -> tuple[JitArray, list[JitArray]]:
    """Return the Gaussian-weighted mean of the pixels around each position, and its derivatives along x and y.

    The mean is NaN where `active` is False, and where the window leaves the image or contains a NaN.

    Args:
        images: (frames, rows, columns).
        frame: index into `images`.
        position: (x, y) in pixels, with the first pixel's centre at 0.5.
        covariance: (xx, xy, yy) of the filter, in pixels squared.
        active: mask of the samples to compute.
    """
    jit, pixels = bridge.get_backend(images.device), bridge.to_jit_array(images)
    row_count, column_count = bridge.create_opaque_scalars(jit.Float, images.shape[1:])
    x, y = (coordinate - 0.5 for coordinate in position)
    xx, xy, yy = covariance
    determinant = xx * yy - xy * xy
    # The inverse covariance is [[a, b], [b, c]].
    a, b, c = yy / determinant, -xy / determinant, xx / determinant
    left, right = dr.ceil(x - _CUTOFF_RADIUS * dr.sqrt(xx)), x + _CUTOFF_RADIUS * dr.sqrt(xx)
    top, bottom = dr.ceil(y - _CUTOFF_RADIUS * dr.sqrt(yy)), y + _CUTOFF_RADIUS * dr.sqrt(yy)
    active = active & (left >= 0) & (top >= 0) & (right < column_count) & (bottom < row_count)

    def accumulate_pixel(
        column: JitArray, row: JitArray, totals: list[JitArray]
    ) -> tuple[JitArray, JitArray, list[JitArray]]:
        flat_row = frame * jit.UInt(row_count) + jit.UInt(jit.Int(row))
        index = flat_row * jit.UInt(column_count) + jit.UInt(jit.Int(column))
        dx, dy = column - x, row - y
        weight = dr.exp(-0.5 * dr.fmin(dx * (a * dx + 2 * b * dy) + c * dy * dy, 60))
        value = weight * dr.gather(jit.Float, pixels, index)
        terms = _Sums(weight, weight * dx, weight * dy, value, value * dx, value * dy)
        is_row_end = column + 1 > right
        totals = [total + term for total, term in zip(totals, terms, strict=True)]
        return dr.select(is_row_end, left, column + 1), dr.select(is_row_end, row + 1, row), totals

    state = (jit.Float(left), jit.Float(top), [dr.zeros(jit.Float, dr.width(x)) for _ in _Sums._fields])
    _, _, totals = dr.while_loop(state, lambda column, row, totals: active & (row <= bottom), accumulate_pixel)
    sums = _Sums(*totals)
    mean = dr.select(active, sums.value / sums.weight, dr.nan)
    moment_x = (sums.value_x - mean * sums.weight_x) / sums.weight
    moment_y = (sums.value_y - mean * sums.weight_y) / sums.weight
    return mean, [a * moment_x + b * moment_y, b * moment_x + c * moment_y]
