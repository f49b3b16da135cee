"""Removes from a capture what is not the hidden scene's signal: direct return, ambient light, gate edges, outliers."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from sciray.errors import UserError
from sciray.nlos.capture import Array, Capture, estimate_ambient_level
from sciray.nlos.solver_config import DEFAULT_PREPROCESSING_CONFIG, PreprocessingConfig


@dataclass(frozen=True)
class Background:
    first_bin: int
    end_bin: int
    """The bins from `first_bin` up to, but excluding, `end_bin` are used."""
    ambient_level: float
    """Counts per bin."""
    has_direct_return: bool
    is_scanned: Array
    """(rows, columns, 1) True at the wall points that receive the ambient light."""


def preprocess_capture(capture: Capture, config: PreprocessingConfig = DEFAULT_PREPROCESSING_CONFIG) -> Capture:
    """Return the hidden scene's signal alone, with a note on each correction. Noise leaves some counts negative."""
    background = estimate_background(capture, config)
    bins = np.arange(capture.bin_count)
    taper_length = compute_taper_length(capture, background.end_bin - background.first_bin, config)
    window = compute_raised_cosine(background.end_bin - bins, taper_length) * (bins >= background.first_bin)
    counts = (capture.counts - np.float32(background.ambient_level) * background.is_scanned) * window.astype(np.float32)
    start, end = capture.start + capture.bin * np.array([background.first_bin, background.end_bin])
    notes = list(capture.notes)
    if background.has_direct_return:
        notes.append(
            f"the wall's direct return was removed, up to a depth of {start / 2:.2f} m. `gate_depth` overrides this."
        )
    if background.ambient_level > 0:
        notes.append(f"an ambient level of {background.ambient_level:.3g} counts per bin was removed.")
    signal = replace(capture, counts=counts, notes=tuple(notes)).crop_histograms(max(start, 0), end)
    return _suppress_outliers(signal, config)


def estimate_background(capture: Capture, config: PreprocessingConfig = DEFAULT_PREPROCESSING_CONFIG) -> Background:
    """Estimate the ambient level and the range of usable bins from the mean histogram."""
    is_scanned = _find_scanned_points(capture)
    mean_histogram = capture.counts.sum((0, 1), np.float64) / max(is_scanned.sum(), 1)
    if not np.isfinite(mean_histogram).all():
        invalid_count = np.count_nonzero(~np.isfinite(capture.counts))
        raise UserError(f"{invalid_count} of the capture's {capture.counts.size} counts are not finite.")
    if np.ptp(mean_histogram) == 0:
        raise UserError(f"the capture holds no signal: every bin has a mean count of {mean_histogram[0]:g}.")
    smoothed = _compute_moving_average(mean_histogram, max(round(capture.wall.mean_pitch / capture.bin), 1))
    nonzero_bins = np.flatnonzero(mean_histogram)
    first_bin, end_bin = int(nonzero_bins[0]), int(nonzero_bins[-1]) + 1
    if capture.gate_depth is None:
        gate_bin = _find_direct_return_end(capture, smoothed, first_bin, end_bin, config)
    else:
        gate_bin = int(np.searchsorted(capture.path_lengths, 2 * capture.gate_depth))
        if gate_bin >= end_bin:
            raise UserError(
                f"`gate_depth={capture.gate_depth:g}` removes all counts: they end at a depth of "
                f"{capture.path_lengths[end_bin - 1] / 2:.2f} m."
            )
    first_bin = max(first_bin, gate_bin)

    levels = smoothed[first_bin:end_bin]
    negligible_level = config.negligible_level * levels.max()
    ambient_level = min(max(estimate_ambient_level(levels), 0), float(levels.max()))
    # A capture that is zero outside its signal has no ambient light, only the signal's own tail.
    if ambient_level <= negligible_level:
        ambient_level = 0.0
    # A gate opens and closes gradually.
    open_bins = first_bin + np.flatnonzero(levels >= min(0.9 * ambient_level, levels.max()))
    first_bin, end_bin = int(open_bins[0]), int(open_bins[-1]) + 1
    # Zeros beside the signal are measurements, not a closed gate. They separate it from the tapers at the ends.
    margin = round(capture.wall.size / 2 / capture.bin)
    if smoothed[first_bin] > 2 * ambient_level:
        first_bin = max(first_bin - margin, gate_bin)
    if ambient_level == 0 and mean_histogram[end_bin - 1] < negligible_level:
        end_bin = min(end_bin + margin, capture.bin_count)
    has_direct_return = gate_bin > 0 and capture.gate_depth is None
    return Background(first_bin, end_bin, ambient_level, has_direct_return, is_scanned)


def compute_taper_length(capture: Capture, bin_count: int, config: PreprocessingConfig) -> float:
    """Return the number of bins over which `preprocess_capture` tapers histograms of `bin_count` usable bins."""
    return min(config.taper_pitches * capture.wall.mean_pitch / capture.bin, bin_count / 4)


def compute_raised_cosine(positions: Array, length: float) -> Array:
    """Return a ramp that rises from 0 at position 0 to 1 at `length`."""
    return np.sin(np.pi / 2 * (positions / length).clip(0, 1)) ** 2


def _find_direct_return_end(
    capture: Capture, histogram: Array, first_bin: int, end_bin: int, config: PreprocessingConfig
) -> int:
    """Return the first bin after the wall's direct return in the mean `histogram`, or 0 if there is none."""
    search_end = int(np.searchsorted(capture.path_lengths, config.max_direct_return_path))
    if search_end <= first_bin:
        return 0
    peak_bin = int(histogram[:search_end].argmax())
    tail = histogram[peak_bin:end_bin]
    running_minimum = np.maximum(np.minimum.accumulate(tail), 0)
    tolerance = 1e-4 * np.median(histogram[first_bin:end_bin])
    onsets = np.flatnonzero(tail > config.onset_ratio * running_minimum + tolerance)
    has_onset = len(onsets) > 0
    minimum = float((tail[: onsets[0] + 1] if has_onset else tail).min())
    # With no signal after it, an early pulse is the wall's only if it is too near to be an object.
    is_wall = has_onset or capture.path_lengths[peak_bin] < 3 * capture.wall.mean_pitch
    if not is_wall or histogram[peak_bin] <= 3 * max(minimum, 0) + 0.05 * np.ptp(histogram):
        return 0
    # A faint object may lie before the minimum, so the usable bins start as soon as the tail has settled.
    return peak_bin + int(np.argmax(tail <= minimum + config.settling_tolerance * abs(minimum)))


def _suppress_outliers(capture: Capture, config: PreprocessingConfig) -> Capture:
    """Reduce counts that one wall point has and its neighbours lack. They would focus as a shell around that point."""
    # A true signal arrives at most two pitches of path later at a neighbouring point.
    block_length = max(round(2 * capture.wall.mean_pitch / capture.bin), 1)
    sums = np.add.reduceat(capture.counts, np.arange(0, capture.bin_count, block_length), 2)
    peaks = sums.max(2)
    if not (peaks > 0).any():
        return capture
    neighborhood = np.ones((3, 3, 1), bool)
    neighborhood[1, 1] = False
    neighbor_maxima = ndimage.maximum_filter(
        ndimage.maximum_filter1d(sums, 3), footprint=neighborhood, mode="mirror"
    ).clip(0)
    # The median peak serves as the noise level, so that the counts may have any scale.
    is_outlier = sums > config.outlier_ratio * (neighbor_maxima + np.median(peaks[peaks > 0]))
    if not is_outlier.any():
        return capture
    is_reduced = ndimage.maximum_filter1d(is_outlier, 3) & (sums > neighbor_maxima)
    gains = np.divide(neighbor_maxima, sums, out=np.ones_like(sums), where=is_reduced)
    counts = capture.counts * gains.repeat(block_length, 2)[..., : capture.bin_count]
    note = f"outlier counts were suppressed at {is_outlier.any(2).sum()} of the wall points."
    return replace(capture, counts=counts, notes=(*capture.notes, note))


def _find_scanned_points(capture: Capture) -> Array:
    """Return a (rows, columns, 1) mask that is False in the border of zeros with which some files are padded."""
    has_counts = np.asarray(capture.counts.any(2))
    return np.outer(has_counts.any(1), has_counts.any(0))[..., None]


def _compute_moving_average(values: Array, radius: int) -> Array:
    length = 2 * radius + 1
    return np.convolve(np.pad(values, radius, "edge"), np.full(length, 1 / length), "valid")
