"""Finds the detector pixels that measure air in every view, and the open-beam intensity on them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sciray.sampling import select_evenly
from sciray.xray.grid import Array

_MAX_PIXEL_COUNT = 4096
_MIN_PLATEAU_FRACTION = 0.01
"""Fraction of the pixels that must lie within the tolerance of the minimum."""
_MIN_PLATEAU_CONTRAST = 3.0
"""Pixels within the tolerance of the minimum, over those in the next interval. A ramp gives 1 and a parabola 2.4."""


class AirRegion(NamedTuple):
    pixels: NDArray[np.integer]
    """Flat indices of the least attenuated pixels."""
    is_plateau: bool
    """Whether their values are constant, as those of air are and those at the edge of a truncated object are not."""


class RobustLevel(NamedTuple):
    mean: float
    standard_deviation: float


def subsample_frame(frame: NDArray[Any]) -> NDArray[Any]:
    """Return a strided view of `frame` with fewer than 512 pixels along each side."""
    return frame[:: max(frame.shape[0] // 256, 1), :: max(frame.shape[1] // 256, 1)]


def find_air(line_integrals: list[Array], tolerances: tuple[float, ...]) -> AirRegion:
    """Return the air region of a few (rows, columns) views, each of which may have its own offset.

    `tolerances` are the plateau heights to try, in order, in line integrals. Each is raised to six times the noise.
    """
    import cv2

    indices = subsample_frame(np.arange(line_integrals[0].size).reshape(line_integrals[0].shape))
    views = np.array([subsample_frame(view) for view in line_integrals], np.float32)
    is_finite = np.isfinite(views)
    mean = cv2.medianBlur(np.where(is_finite, views, views[is_finite].max(initial=0)).mean(0), 3)
    blurred = cv2.blur(mean, (3, 3))
    heights = blurred - np.quantile(blurred, 0.005)
    # The median filter leaves neighbours correlated, so the blur removes about as much noise as it leaves.
    noise = 1.5 * float(np.median(np.abs(mean - blurred)[heights <= np.quantile(heights, 0.25)]))

    def is_plateau(tolerance: float) -> bool:
        fraction = np.mean(heights <= tolerance)
        next_fraction = np.mean((tolerance < heights) & (heights <= 2 * tolerance))
        return bool(fraction >= max(_MIN_PLATEAU_FRACTION, _MIN_PLATEAU_CONTRAST * next_fraction))

    candidates = [max(tolerance, 6 * noise) for tolerance in tolerances]
    tolerance = next(filter(is_plateau, candidates), None)
    pixels = indices[heights <= (candidates[-1] if tolerance is None else tolerance)]
    return AirRegion(pixels[select_evenly(len(pixels), _MAX_PIXEL_COUNT, mode="stride")], tolerance is not None)


def measure_robust_level(values: Array) -> RobustLevel:
    """Return the mean and the standard deviation of `values` without their outliers; NaN if none is finite.

    The median of a few photon counts would be biased by up to half a count.
    """
    values = values[np.isfinite(values)]
    if not len(values):
        return RobustLevel(np.nan, np.nan)
    deviations = np.abs(values - np.median(values))
    inliers = values[deviations <= 4 * np.quantile(deviations, 0.68)]
    return RobustLevel(float(inliers.mean()), float(inliers.std()))
