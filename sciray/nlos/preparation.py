"""Prepares a capture for a solver: bins it, preprocesses it, and selects the depths to reconstruct."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage

from sciray.errors import UserError
from sciray.nlos.capture import Array, Capture, Slices
from sciray.nlos.detection import Detection, DetectionField, detect_objects, find_peaks
from sciray.nlos.fourier import compute_max_path_length
from sciray.nlos.preprocessing import compute_taper_length, preprocess_capture
from sciray.nlos.solver_config import PreparationConfig

SLICE_COUNT_MULTIPLE = 4
"""The TriNLOS network needs a multiple of this many slices."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A detected object, and the slices on which to solve for it. They are aligned with the main slices."""

    detection: Detection
    slices: Slices


@dataclass(frozen=True, eq=False)
class PreparedCapture:
    capture: Capture
    """The binned and preprocessed capture, with the notes for the user."""
    slices: Slices
    """The main slices, around the strongest objects."""
    detection_field: DetectionField
    layers: tuple[Layer, ...]
    """Every object to reconstruct, the strongest first. Empty if the capture holds only noise."""
    has_detail: bool
    """Whether a signal was detected near the scan's own resolution, and not only after further binning."""

    @property
    def main_capture(self) -> Capture:
        """The capture, cropped to the bins that the main slices need."""
        return crop_to_slices(self.capture, self.slices)


def prepare_capture(capture: Capture, config: PreparationConfig, device: torch.device) -> PreparedCapture:
    """Bin and preprocess `capture`, detect its objects, and select their slices."""
    binning = math.ceil(max(capture.wall.shape) / config.max_point_count)
    temporal_binning = int(binning * capture.wall.mean_pitch * config.slice_thickness_pitches / 2 / capture.bin)
    capture = preprocess_capture(capture.bin_histograms(binning, temporal_binning), config.preprocessing)
    notes = [f"the wall points were binned {binning}x{binning}."] if binning > 1 else []

    taper_length = compute_taper_length(capture, capture.bin_count, config.preprocessing)
    taper_start = capture.path_lengths[-1] - taper_length * capture.bin
    for point_count in config.coarse_point_counts:
        field = detect_objects(capture, point_count, taper_start, config.detection, device)
        detections = _select_detections(field, capture, config)
        if detections or max(capture.wall.shape) <= config.coarse_point_counts[-1]:
            break
    has_detail = point_count == config.coarse_point_counts[0]
    if detections and not has_detail:
        notes.append(
            f"the signal exceeds the noise only when the wall is binned to {point_count} points a side. "
            "Noise or timing jitter masks finer detail, so the shape of the result is unreliable."
        )

    if capture.depth_range is None:
        depths = _find_main_depths(field, detections, config) if detections else field.slices.depths
        slices = _make_slices_around(capture, depths, config)
        layers = tuple(
            Layer(detection, _select_layer_slices(detection, field, slices, config)) for detection in detections
        )
    else:
        near, far = capture.depth_range
        slices = _make_slices(capture, near, far, config)
        layers = tuple(Layer(detection, slices) for detection in detections)
    notes.append(_describe_depth_range(field, capture, slices, layers, config))
    return PreparedCapture(replace(capture, notes=(*capture.notes, *notes)), slices, field, layers, has_detail)


def crop_to_slices(capture: Capture, slices: Slices) -> Capture:
    """Return the bins that hold the transients of `slices`."""
    return capture.crop_histograms(2 * slices.first - 4 * slices.step, compute_max_path_length(capture.wall, slices))


def merge_slices(main: Slices, others: list[Slices]) -> Slices:
    """Return the slices that span `main` and `others`, which are aligned with it."""
    first = min(slices.first for slices in (main, *others))
    last = max(slices.last for slices in (main, *others))
    return Slices(first, main.step, round((last - first) / main.step) + 1)


def round_up_slice_count(count: float) -> int:
    return SLICE_COUNT_MULTIPLE * math.ceil(count / SLICE_COUNT_MULTIPLE)


def _select_detections(field: DetectionField, capture: Capture, config: PreparationConfig) -> list[Detection]:
    if capture.depth_range is None:
        return [detection for detection in field.detections if _is_surface(detection, field, capture, config)]
    near, far = capture.depth_range
    max_depth = capture.path_lengths[-1] / 2
    if near >= max_depth:
        raise UserError(
            f"`depth_range=({near:g}, {far:g})` lies beyond the histograms, which end at a depth of {max_depth:.2f} m."
        )
    return list(find_peaks(field, near, far))


def _find_main_depths(field: DetectionField, detections: list[Detection], config: PreparationConfig) -> Array:
    amplitudes, strongest = field.amplitudes, detections[0]
    is_strong = field.is_significant & (amplitudes >= config.main_level * strongest.amplitude)
    for rejected in set(field.detections) - set(detections):
        is_strong &= ~rejected.region | strongest.core
    is_flank = amplitudes < config.flank_level * ndimage.maximum_filter1d(amplitudes, 5, 0)
    return field.slices.depths[(is_strong & ~is_flank).any((1, 2))]


def _make_slices_around(capture: Capture, depths: Array, config: PreparationConfig) -> Slices:
    pitch = capture.wall.mean_pitch
    near = max(depths[0] - config.near_margin_pitches * pitch, depths[0] / 2)
    return _make_slices(capture, near, depths[-1] + config.far_margin_pitches * pitch, config)


def _make_slices(capture: Capture, near: float, far: float, config: PreparationConfig) -> Slices:
    """Return slices that are centred on the depths from `near` to `far` metres, and span at least those."""
    thickness = far - near
    step = max(
        config.slice_thickness_pitches * capture.wall.mean_pitch, thickness / config.max_slice_count, capture.bin / 4
    )
    count = _count_slices(thickness, step, config)
    return Slices(max(near - (count * step - thickness) / 2, near / 2), step, count)


def _count_slices(thickness: float, step: float, config: PreparationConfig) -> int:
    return max(round_up_slice_count(thickness / step), config.min_slice_count)


def _is_surface(detection: Detection, field: DetectionField, capture: Capture, config: PreparationConfig) -> bool:
    """Return False for what is more likely a gate's edge, clutter or a multiple reflection than an object."""
    footprint = detection.core.any(0)
    stronger = field.detections[: field.detections.index(detection)]
    is_extended = footprint.mean() > config.extended_fraction
    is_weak = detection.significance < config.extended_significance
    is_at_edge = _is_at_histogram_edge(np.array(detection.depth), field, capture)
    if is_extended and _is_plateau(capture):
        return False
    if not stronger:
        return not (is_extended and is_at_edge and is_weak)
    # Light that travels twice between the wall and an object focuses at twice its depth, spread over the wall.
    is_double_depth = any(abs(detection.depth - 2 * other.depth) < 4 * field.slices.step for other in stronger)
    if is_extended and (is_weak or is_at_edge or is_double_depth):
        return False
    is_occluded = np.any([other.region.any(0) & (other.depth < detection.depth) for other in stronger], 0)
    return bool(is_occluded[footprint].mean() <= config.max_occluded_fraction)


def _is_plateau(capture: Capture) -> bool:
    """Return whether the mean histogram has the shape of a gate: it falls below its median and has no peak above it."""
    window_length = math.ceil(4 * capture.wall.mean_pitch / capture.bin)
    histogram = ndimage.uniform_filter1d(capture.counts.mean((0, 1)), window_length)
    median = np.median(histogram)
    return bool(histogram.max() - median < 0.25 * (median - histogram.min()))


def _is_at_histogram_edge(depths: Array, field: DetectionField, capture: Capture) -> Array:
    margin = 3 * field.slices.step
    return (depths < capture.path_lengths[0] / 2 + margin) | (depths > capture.path_lengths[-1] / 2 - margin)


def _select_layer_slices(
    detection: Detection, field: DetectionField, main: Slices, config: PreparationConfig
) -> Slices:
    """Return `main` if it contains the detection's core, and otherwise slices around the core that align with it."""
    near, far = field.slices.depths[detection.core.any((1, 2))][[0, -1]]
    if main.first <= near and far <= main.last:
        return main
    count = _count_slices(far - near + 8 * main.step, main.step, config)
    first = max((near + far - count * main.step) / 2, near / 2)
    return Slices(main.first + main.step * math.ceil((first - main.first) / main.step), main.step, count)


def _describe_depth_range(
    field: DetectionField, capture: Capture, main: Slices, layers: tuple[Layer, ...], config: PreparationConfig
) -> str:
    """Return the note on the solved depths, with the result of testing whether all others hold only noise."""
    amplitudes, depths = field.amplitudes, field.slices.depths
    layer_slices = [layer.slices for layer in layers]
    is_solved = np.zeros(len(depths), bool)
    for slices in (main, *layer_slices):
        is_solved |= (depths >= slices.first) & (depths <= slices.last)
    is_residual = field.is_significant & (amplitudes == ndimage.maximum_filter1d(amplitudes, 3, 0))
    is_residual &= amplitudes > config.residual_level * amplitudes.max()
    is_residual[_is_at_histogram_edge(depths, field, capture)] = False
    for detection in field.detections:
        is_residual |= detection.core & (amplitudes == detection.amplitude)
    is_residual[is_solved] = False

    span = merge_slices(main, layer_slices)
    description = f"depths from {span.first:.2f} to {span.last:.2f} m were solved"
    if not layers:
        description += (
            f", and no signal in them is {config.detection.min_significance:g} standard deviations above the noise, "
            "so no pixel has a depth"
        )
    if not is_residual.any():
        return f"{description}. The other depths hold only noise."
    index = np.unravel_index((amplitudes * is_residual).argmax(), amplitudes.shape)
    return (
        f"{description}. A peak at {depths[index[0]]:.2f} m, with {amplitudes[index] / amplitudes.max():.1%} of the "
        f"strongest amplitude and {amplitudes[index] / field.noise_levels[index]:.0f} standard deviations above the "
        "noise, was excluded. It may be clutter, a gate's edge or a multiple reflection; `depth_range` includes it."
    )
