"""Detects the objects in a capture, by coherent summation over its wall points.

A coarse phasor field covers every depth that the histograms span. Its band is free of aliasing and its aperture is
apodised, so its side lobes lie far below those of the solvers. The same field of a noise-only copy of the capture
gives the standard deviation against which each peak is tested.
"""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import torch
from scipy import ndimage

from sciray.nlos import rsd
from sciray.nlos.capture import Array, Capture, Slices, Wall
from sciray.nlos.preprocessing import compute_raised_cosine
from sciray.nlos.solver_config import DetectionConfig


@dataclass(frozen=True, eq=False)
class Detection:
    """A peak of the field that is neither noise nor a side lobe, and the voxels that are connected to it."""

    depth: float
    """The depth of the peak in metres."""
    amplitude: float
    significance: float
    """The amplitude over the standard deviation of the noise."""
    core: Array
    """(slices, rows, columns) True above half the amplitude, or above the saddle if that is higher."""
    region: Array
    """(slices, rows, columns) True in the core and its flanks."""

    @property
    def albedo(self) -> float:
        """The albedo in arbitrary units. The field of a Lambertian surface falls with the square of its depth."""
        return self.amplitude * self.depth**2


@dataclass(frozen=True, eq=False)
class DetectionField:
    """The coarse phasor field over the whole depth range of a capture."""

    wall: Wall
    slices: Slices
    amplitudes: Array
    """(slices, rows, columns)"""
    noise_levels: Array
    """(slices, rows, columns) root-mean-square amplitude of the noise."""
    config: DetectionConfig
    detections: tuple[Detection, ...] = ()
    """In order of decreasing amplitude."""

    @property
    def is_significant(self) -> Array:
        """(slices, rows, columns) True above the noise and the side lobes."""
        noise_thresholds = self.config.min_significance * self.noise_levels
        return self.amplitudes > np.maximum(noise_thresholds, self.config.side_lobe_level * self.amplitudes.max())

    def resample_values(self, values: Array, wall: Wall, slices: Slices) -> Array:
        """Interpolate `values` of the coarse grid linearly at the voxels of `wall` and `slices`, as float32."""
        values = values.astype(np.float32)
        axes = (self.slices.depths, slices.depths), (-self.wall.y, -wall.y), (self.wall.x, wall.x)
        for source, target in axes:
            weights = np.array([np.interp(target, source, impulse) for impulse in np.eye(len(source))], np.float32)
            values = np.tensordot(values, weights, (0, 0))
        return values


def detect_objects(
    capture: Capture, max_point_count: int, taper_start: float, config: DetectionConfig, device: torch.device
) -> DetectionField:
    """Search all depths of a preprocessed capture.

    Args:
        capture: The output of `preprocess_capture`.
        max_point_count: The wall is binned to at most this many points along a side.
        taper_start: The path length in metres at which the preprocessing's taper begins.
        config: The thresholds and the band.
        device: Where the field is computed.
    """
    binning = math.ceil(max(capture.wall.shape) / max_point_count)
    coarse = capture.bin_histograms(binning, int(binning * capture.wall.mean_pitch / 2 / capture.bin))
    spacing = max(coarse.wall.mean_pitch, coarse.bin)
    near = max(coarse.path_lengths[0] / 2 - spacing, 2 * spacing)
    far = max(coarse.path_lengths[-1] / 2, near + spacing)
    slice_count = min(max(math.ceil((far - near) / spacing), 4), config.max_slice_count)
    slices = Slices(near, (far - near) / (slice_count - 1), slice_count)
    pitches = config.confocal_wavelength_pitches if coarse.wall.is_confocal else config.nonconfocal_wavelength_pitches
    wavelength = max(pitches * max(coarse.wall.pitch), 6 * coarse.bin)
    coarse = _remove_trend(coarse, taper_start, wavelength, config)
    amplitudes = _compute_amplitudes(coarse, slices, wavelength, config, device)
    for sample_count in config.noise_sample_counts:
        noise_levels = _estimate_noise_levels(coarse, slices, wavelength, sample_count, config, device)
        field = DetectionField(coarse.wall, slices, amplitudes, noise_levels, config)
        detections = find_peaks(field)
        if all(detection.significance > 2 * config.min_significance for detection in detections):
            break
    return replace(field, detections=detections)


def _remove_trend(coarse: Capture, end_path_length: float, wavelength: float, config: DetectionConfig) -> Capture:
    """Subtract each histogram's slow trend, and taper the histogram to zero at `end_path_length`.

    The band rejects such a trend, but not its steps at the two ends of a histogram, which would focus as false
    surfaces. The trend is a local linear regression, which is unbiased at the ends.
    """
    path_lengths = coarse.path_lengths
    lags = (path_lengths - path_lengths[:, None]) / (config.trend_wavelengths * wavelength)
    weights = np.exp(-0.5 * lags**2) * (path_lengths < max(end_path_length, path_lengths[2]))
    first_moments, second_moments = ((weights * lags**power).sum(1, keepdims=True) for power in (1, 2))
    smoother = weights * (second_moments - first_moments * lags)
    smoother /= smoother.sum(1, keepdims=True).clip(1e-300)
    taper = compute_raised_cosine(end_path_length - path_lengths, min(1.5 * wavelength, np.ptp(path_lengths) / 4))
    high_pass = (np.eye(len(path_lengths)) - smoother).T * taper
    return replace(coarse, counts=coarse.counts @ high_pass.astype(np.float32))


def _make_tukey_window(count: int, ramp_length: float) -> Array:
    edge_distances = count / 2 - np.abs(np.arange(count) - (count - 1) / 2)
    return compute_raised_cosine(edge_distances, min(ramp_length, count / 4))


def _compute_amplitudes(
    coarse: Capture, slices: Slices, wavelength: float, config: DetectionConfig, device: torch.device
) -> Array:
    """Return the (slices, rows, columns) magnitude of the phasor field, with a Tukey window over the wall."""
    row_window, column_window = (_make_tukey_window(count, config.apodization_pitches) for count in coarse.wall.shape)
    counts = coarse.counts * np.outer(row_window, column_window)[..., None]
    wavenumbers = rsd.compute_wavenumbers(coarse, slices, 2 * math.tau / wavelength)
    band = np.sin(wavenumbers * wavelength / 4) ** 4
    is_in_band = band > config.side_lobe_level
    counts_tensor = torch.as_tensor(counts, dtype=torch.float32, device=device)
    field = rsd.propagate_rsd(coarse, counts_tensor, slices, wavenumbers[is_in_band], band[is_in_band][None])
    return field[0].abs().cpu().numpy()


def _estimate_noise_levels(
    coarse: Capture, slices: Slices, wavelength: float, sample_count: int, config: DetectionConfig, device: torch.device
) -> Array:
    """Return the (slices, rows, columns) root-mean-square amplitude of the field's noise.

    Noise is independent between wall points, whatever its distribution and its correlation in time. Second differences
    along both axes of the wall keep its variance and cancel the signal. Each of `sample_count` sets of random signs
    then makes it white again.
    """
    noise = coarse.counts
    for axis in (0, 1):
        noise = ndimage.correlate1d(noise, np.array([1, -2, 1]) / math.sqrt(6), axis, mode="mirror")
    sparse_count = math.ceil(slices.count / config.noise_slice_stride)
    sparse_slices = Slices(slices.first, (slices.last - slices.first) / (sparse_count - 1), sparse_count)
    samples = [
        _compute_amplitudes(replace(coarse, counts=noise * signs), sparse_slices, wavelength, config, device)
        for signs in np.random.default_rng(0).choice([-1, 1], (sample_count, *coarse.wall.shape, 1))
    ]
    variances = np.square(samples, dtype=float).mean(0)
    rows, columns = coarse.wall.shape
    # A local mean has few independent samples, so it may only raise the mean of the slice's unapodised centre.
    center = variances[:, rows // 4 : -(rows // 4), columns // 4 : -(columns // 4)].mean((1, 2), keepdims=True)
    variances = np.maximum(
        ndimage.gaussian_filter(variances, (2, rows / 6, columns / 6)), ndimage.gaussian_filter1d(center, 1.5, 0)
    )
    return np.sqrt(ndimage.zoom(variances, (slices.count / sparse_count, 1, 1), order=1, mode="nearest")).clip(1e-300)


def find_peaks(field: DetectionField, near: float = 0.0, far: float = math.inf) -> tuple[Detection, ...]:
    """Return the significant peaks from `near` to `far` metres that a saddle separates from all stronger ones there."""
    config, depths = field.config, field.slices.depths
    amplitudes = field.amplitudes * ((depths >= near) & (depths <= far))[:, None, None]
    # The flank of an object outside the range is no peak, although it rises towards the range's end.
    maxima = np.maximum(ndimage.maximum_filter(amplitudes, 3), ndimage.maximum_filter1d(field.amplitudes, 3, 0))
    indices = np.argwhere(field.is_significant & (amplitudes == maxima))
    is_assigned = np.zeros(amplitudes.shape, bool)
    detections: list[Detection] = []
    for index in sorted(map(tuple, indices.tolist()), key=lambda index: -amplitudes[index]):
        if is_assigned[index] or len(detections) == config.max_detection_count:
            continue
        peak, noise_level = float(amplitudes[index]), float(field.noise_levels[index])
        saddle = min(config.max_saddle_level * peak, peak - 3 * noise_level)
        peak_voxels = _find_connected_voxels(amplitudes > saddle, index)
        is_assigned |= peak_voxels
        if amplitudes[peak_voxels].max() > peak:
            continue
        thresholds = [level * peak for level in config.region_levels if 2 * noise_level <= level * peak < saddle]
        regions = _grow_regions(amplitudes, index, thresholds)
        is_saddle_high = saddle > config.region_levels[0] * peak
        # A ridge of clutter has high saddles too, but it extends through many depths.
        if is_saddle_high and not regions and peak_voxels.any((1, 2)).sum() > config.focus_slice_count:
            continue
        core = regions[0] if is_saddle_high and regions else peak_voxels
        region = regions[-1] if regions else peak_voxels
        detections.append(Detection(float(depths[index[0]]), peak, peak / noise_level, core, region))
    return tuple(detections)


def _grow_regions(amplitudes: Array, index: tuple[int, ...], thresholds: list[float]) -> list[Array]:
    """Return the voxels connected to `index` above each decreasing threshold, until they would hold a stronger one."""
    regions = (_find_connected_voxels(amplitudes > threshold, index) for threshold in thresholds)
    return list(takewhile(lambda region: amplitudes[region].max() <= amplitudes[index], regions))


def _find_connected_voxels(mask: Array, index: tuple[int, ...]) -> Array:
    labels = ndimage.label(mask, np.ones((3, 3, 3)))[0]
    return labels == labels[index]
