"""The classical solvers, from a capture to a hidden scene.

Each returns the scene and the notes on its capture. They share the preparation and the surface extraction.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from sciray.errors import UserError
from sciray.nlos import fk, lct, rsd
from sciray.nlos.capture import Array, Capture, Hidden, Slices, Wall
from sciray.nlos.layers import add_missing_layers
from sciray.nlos.preparation import PreparedCapture, crop_to_slices, prepare_capture
from sciray.nlos.solver_config import (
    DEFAULT_FK_CONFIG,
    DEFAULT_LCT_CONFIG,
    DEFAULT_RSD_CONFIG,
    ClassicalSolverConfig,
    FkConfig,
    LctConfig,
    RsdConfig,
)

type VolumeSolver = Callable[[Capture, Tensor, Slices], Tensor]
"""Maps a geometry, its counts and some slices to the non-negative (slices, rows, columns) brightness, in any unit."""


def reconstruct_lct(
    capture: Capture, device: torch.device, config: LctConfig = DEFAULT_LCT_CONFIG
) -> tuple[Hidden, tuple[str, ...]]:
    """Reconstruct a confocal capture by the light-cone transform with a Wiener filter."""
    _require_confocal(capture.wall, "lct")
    return _reconstruct_scene(capture, partial(lct.compute_lct_volume, config=config), config, device)


def reconstruct_fk(
    capture: Capture, device: torch.device, config: FkConfig = DEFAULT_FK_CONFIG
) -> tuple[Hidden, tuple[str, ...]]:
    """Reconstruct a confocal capture by f-k migration."""
    _require_confocal(capture.wall, "fk")
    return _reconstruct_scene(capture, fk.migrate_fk, config, device)


def reconstruct_rsd(
    capture: Capture, device: torch.device, config: RsdConfig = DEFAULT_RSD_CONFIG
) -> tuple[Hidden, tuple[str, ...]]:
    """Reconstruct a confocal or non-confocal capture by phasor-field Rayleigh-Sommerfeld diffraction."""
    return _reconstruct_scene(capture, partial(rsd.compute_phasor_field, config=config), config, device)


def _require_confocal(wall: Wall, method: str) -> None:
    if wall.spot is not None:
        raise UserError(
            f"{method} needs a confocal capture, but this one has a fixed spot at x {wall.spot[0]:g}, "
            f"y {wall.spot[1]:g} m. Use `method='rsd'` or `method='trinlos'`."
        )


def _reconstruct_scene(
    capture: Capture, solve_volume: VolumeSolver, config: ClassicalSolverConfig, device: torch.device
) -> tuple[Hidden, tuple[str, ...]]:
    prepared = prepare_capture(capture, config.preparation, device)

    @cache
    def compute_volume_and_thresholds(slices: Slices) -> tuple[Array, Array]:
        cropped = crop_to_slices(prepared.capture, slices)
        volume = solve_volume(cropped, torch.as_tensor(cropped.counts, device=device), slices).cpu().numpy()
        return volume, _estimate_noise_thresholds(volume, slices, prepared, config)

    def solve_layer(slices: Slices, window: Array | float = 1.0) -> Hidden:
        volume, thresholds = compute_volume_and_thresholds(slices)
        return _extract_surface(prepared.capture.wall, slices, volume * window, volume > thresholds, config)

    scene = add_missing_layers(solve_layer(prepared.slices), prepared, solve_layer, config.min_coverage)
    return scene, prepared.capture.notes


def _estimate_noise_thresholds(
    volume: Array, slices: Slices, prepared: PreparedCapture, config: ClassicalSolverConfig
) -> Array:
    """Return the (slices, rows, columns) brightness that noise does not reach.

    The 90th percentile of the voxels outside all detected objects is each slice's noise level. Inside an object the
    detection has already rejected pure noise, so the threshold is lower, unless the signal has no fine detail.
    """
    field = prepared.detection_field
    regions = np.zeros(field.amplitudes.shape, bool)
    if prepared.has_detail:
        for detection in {*field.detections, *(layer.detection for layer in prepared.layers)}:
            regions |= detection.region
    is_object = field.resample_values(regions, prepared.capture.wall, slices) > 0.5
    indices = np.flatnonzero(is_object.mean((1, 2)) < 0.5)
    if not len(indices):
        return np.zeros_like(volume)
    backgrounds = (np.sort(volume[index][~is_object[index]]) for index in indices)
    levels = np.interp(np.arange(slices.count), indices, [values[int(0.9 * len(values))] for values in backgrounds])
    # Noise varies slowly with depth. A brighter object's blur does not, and must not mask a detected one beside it.
    object_thresholds = config.object_noise_factor * ndimage.grey_opening(levels, config.opening_slice_count)
    background_thresholds = config.background_noise_factor * levels
    return np.where(
        is_object,
        object_thresholds.astype(np.float32)[:, None, None],
        background_thresholds.astype(np.float32)[:, None, None],
    )


def _extract_surface(
    wall: Wall, slices: Slices, volume: Array, is_above_noise: Array, config: ClassicalSolverConfig
) -> Hidden:
    """Assign each pixel the depth of its brightest voxel above the noise, refined by parabolic interpolation."""
    volume = volume / max(float(volume.max()), 1e-30)
    signal = volume * is_above_noise
    peak_indices = signal.argmax(0, keepdims=True).clip(1, slices.count - 2)
    before, peak, after = (np.take_along_axis(volume, peak_indices + offset, 0)[0] for offset in (-1, 0, 1))
    shifts = ((after - before) / np.maximum(2 * (2 * peak - before - after), 1e-9)).clip(-1, 1)
    depth = (slices.first + slices.step * (peak_indices[0] + shifts)).astype(np.float32)
    has_depth = signal.max(0) > config.min_relative_brightness
    return Hidden(wall, slices, volume.max(0), np.where(has_depth, depth, np.nan), volume)
