"""Time-zero correction: shifts histograms so that path lengths are measured from the wall."""

from typing import NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.nlos.capture import METERS_PER_PICOSECOND, Array, Capture, estimate_ambient_level
from sciray.sampling import select_evenly

_PULSE_HALF_WIDTH = 0.09
"""Path length in metres that the direct return occupies on each side of its peak."""
_MAX_DIRECT_RETURN_PATH = 0.2
"""Path length in metres. A pulse before it is consistent with a time zero at the wall."""
_CHECKED_HISTOGRAM_COUNT = 1000


class DirectReturns(NamedTuple):
    peak_bins: Array
    """(N,) fractional bin index of each histogram's highest pulse."""
    energy_fraction: float
    """The median fraction of the signal that this pulse holds. 0 if there are too few photons to tell."""


def shift_histograms(counts: Array, delays: Array) -> Array:
    """Return the (N, bins) `counts` as float32, each moved earlier by its entry of `delays`, in fractional bins."""
    bins = np.arange(counts.shape[1])
    shifted = np.empty(counts.shape, np.float32)
    for target, histogram, delay in zip(shifted, counts, delays, strict=True):
        target[:] = np.interp(bins + delay, bins, histogram, left=0, right=0)
    return shifted


def shift_histograms_circularly(counts: Array, delays: Array, bin_count: int) -> Array:
    """Return `bin_count` bins of each (rows, columns, bins) histogram, from its integer entry of `delays` onwards.

    The histograms wrap around, as they do when they span one period of the laser.
    """
    bins = np.arange(bin_count)
    # Row by row, since an index array for all counts would be several times their size.
    return np.array(
        [
            np.take_along_axis(row_counts, (row_delays[:, None] + bins) % counts.shape[2], 1)
            for row_counts, row_delays in zip(counts, delays, strict=True)
        ]
    )


def subtract_device_paths(counts: Array, device_paths: Array, bin_width: float, start: float) -> tuple[Array, float]:
    """Remove the laser-to-wall and wall-to-detector paths from the time axis. Lengths are in metres.

    Args:
        counts: (N, bins) histograms.
        device_paths: (N,) sums of the two paths.
        bin_width: The path length of a bin.
        start: The path length at the lower edge of the first bin, including the device paths.

    Returns:
        The shifted counts, and their start measured from the wall.
    """
    min_path = device_paths.min()
    return shift_histograms(counts, (device_paths - min_path) / bin_width), float(start - min_path)


def locate_direct_returns(counts: Array, bin_width: float) -> DirectReturns:
    """Locate the highest pulse of each (N, bins) histogram, by the centroid of its upper two thirds."""
    bin_count = counts.shape[1]
    half_width = max(round(_PULSE_HALF_WIDTH / bin_width), 1)
    pulse_bins = (counts.argmax(1)[:, None] + np.arange(-half_width, half_width + 1)).clip(0, bin_count - 1)
    ambient_level = estimate_ambient_level(counts.mean(0))
    pulses = np.take_along_axis(counts, pulse_bins, 1) - ambient_level
    weights = (pulses - pulses.max(1, keepdims=True) / 3).clip(1e-20)
    peak_bins = (weights * pulse_bins).sum(1) / weights.sum(1)
    fractions = pulses.sum(1) / (counts.sum(1) - ambient_level * bin_count).clip(1e-20)
    # A histogram of very few photons has a narrow pulse by chance.
    has_enough_photons = np.median((counts > ambient_level).sum(1)) > 8 or np.median(pulses.max(1)) > 20
    return DirectReturns(peak_bins, float(np.median(fractions)) if has_enough_photons else 0.0)


def align_to_direct_return(counts: Array, bin_width: float) -> tuple[Array, float]:
    """Return the (N, bins) `counts` with their direct returns aligned, and the start that puts those at path 0."""
    returns = locate_direct_returns(counts, bin_width)
    if returns.energy_fraction < 0.2:
        raise UserError(
            f"the histograms show no sharp direct return: their highest pulse holds {returns.energy_fraction:.0%} of "
            "the signal, and 20% is needed. Give `time_zero` in picoseconds."
        )
    return subtract_device_paths(counts, (returns.peak_bins + 0.5) * bin_width, bin_width, 0)


def check_time_zero(capture: Capture) -> None:
    """Raise UserError if one late, sharp pulse dominates. It may be the wall, so time zero cannot be assumed."""
    histograms = capture.counts.reshape(-1, capture.bin_count)
    returns = locate_direct_returns(histograms[select_evenly(len(histograms), _CHECKED_HISTOGRAM_COUNT)], capture.bin)
    path_length = np.median(returns.peak_bins) * capture.bin
    if returns.energy_fraction > 0.7 and path_length > _MAX_DIRECT_RETURN_PATH:
        raise UserError(
            f"{returns.energy_fraction:.0%} of the signal is one sharp pulse, near "
            f"{path_length / METERS_PER_PICOSECOND:.0f} ps. If that is the wall's direct return, give "
            "`time_zero='direct'`. If it is a small hidden object, give `time_zero=0`."
        )
