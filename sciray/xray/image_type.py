"""Infers whether a scan's images hold counts, transmission or line integrals, if neither file nor option states it."""

from typing import Literal, NamedTuple

import numpy as np

from sciray.xray.air import find_air, subsample_frame
from sciray.xray.grid import Array

ImageType = Literal["counts", "transmission", "line-integral", "inverted-counts"]

_MAX_TRANSMISSION = 1.5
"""Floating-point intensities above it are counts."""
_MAX_LINE_INTEGRAL = 1000
"""Floating-point values above it are counts. Simulations in arbitrary units have line integrals of hundreds."""


class ImageTypeGuess(NamedTuple):
    image_type: ImageType
    evidence: str
    alternative: ImageType | None = None
    """Another type that the values allow. The reprojection residual decides between the two."""


def infer_image_type(frames: list[Array]) -> ImageTypeGuess:
    """Return the type of a few views. Air is a plateau at one end of their values, in a corner of the detector."""
    values = np.array([subsample_frame(frame) for frame in frames], np.float32)
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, [0.001, 0.999]) if len(finite) else (0, 0)
    is_unitless = frames[0].dtype.kind == "f" and high <= _MAX_LINE_INTEGRAL
    intensity_type: ImageType = "transmission" if is_unitless and high <= _MAX_TRANSMISSION else "counts"
    if not high > low:
        return ImageTypeGuess("line-integral" if is_unitless else "counts", "the images are constant")

    values = (values - low) / (high - low)
    is_air_dark, is_air_bright = (_has_air_at_minimum(stack) for stack in (values, 1 - values))
    is_certain = is_air_dark != is_air_bright
    if not is_certain:
        is_air_bright = _compute_border_contrast(values) > 0
    polarity = "dark on a bright" if is_air_bright else "bright on a dark"
    evidence = f"{frames[0].dtype} values from {low:.4g} to {high:.4g}; the object is {polarity} background"
    if not is_unitless:
        if is_air_bright:
            return ImageTypeGuess("counts", evidence)
        return ImageTypeGuess("inverted-counts", evidence, "line-integral" if is_certain else "counts")
    if is_air_bright:
        return ImageTypeGuess(intensity_type, evidence, None if is_certain else "line-integral")
    return ImageTypeGuess("line-integral", evidence, None if is_certain or low <= 0 else intensity_type)


def _has_air_at_minimum(values: Array) -> bool:
    """Return whether the minimum of (views, rows, columns) `values`, which are scaled from 0 to 1, is air."""
    air = find_air(list(values), (0.02,))
    rows, columns = np.divmod(air.pixels, values.shape[2])
    # The shadow of an opaque object is a plateau too, but it does not extend to the corners.
    is_corner = _select_border(values.shape[1])[rows] & _select_border(values.shape[2])[columns]
    return air.is_plateau and bool(is_corner.any())


def _select_border(size: int) -> np.ndarray:
    """Return (size,) whether an index is within a sixteenth of either end."""
    distances = np.minimum(np.arange(size), np.arange(size)[::-1])
    return distances <= size // 16


def _compute_border_contrast(values: Array) -> float:
    """Return how much brighter the corners are than the whole image. Most objects are thinnest there."""
    corners = values[:, _select_border(values.shape[1])][:, :, _select_border(values.shape[2])]
    return float(np.nanmean(corners) - np.nanmean(values))
