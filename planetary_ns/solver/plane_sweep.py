"""Plane-sweep multi-view stereo, which needs no initial surface.

For each of a few reference frames, horizontal planes are swept through the scene. Each block of pixels takes the
plane that maximises the sum of its normalised cross-correlations (NCC) with the source frames. A second pass at twice
the resolution refines that surface. "Depth" is the vertical distance below the reference camera, in metres.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planetary_ns.solver.config import SolverConfig
from sciray.terrain.descent import MIN_EMISSION_COSINE, Frames
from sciray.terrain.site import Array, GroundPoints

_MAX_BASELINE_RATIO = 30
"""Between the longest baseline and the shortest that may set the minimum depth."""
_MAX_DEPTH_IN_BASELINES = 40


class _PyramidLevel(NamedTuple):
    images: Tensor
    """(F, rows, columns) the square root of the binned radiance. NaN is masked or held out."""
    frames: Frames


class _CostVolume(NamedTuple):
    """Each field is (planes, block rows, block columns)."""

    correlations: Tensor
    """The sum of the NCC over the source frames."""
    view_counts: Tensor
    """The number of source frames in which the block is visible."""


def run_plane_sweep(images: Tensor, frames: Frames, config: SolverConfig) -> GroundPoints:
    """Return surface points, possibly none, from (F, rows, columns) radiances."""
    levels = [_create_level(images, frames, size) for size in (config.sweep_search_size, config.sweep_refinement_size)]
    baselines = np.linalg.norm(frames.positions[:, None] - frames.positions, axis=-1)
    is_candidate = np.ones(len(frames), bool)
    point_sets = []
    surface_z = -math.inf
    for reference in np.argsort(-frames.positions[:, 2], kind="stable"):
        if not is_candidate[reference]:
            continue
        camera_z = frames.positions[reference, 2]
        expected_depth = camera_z - surface_z if camera_z > surface_z else math.inf
        points = _sweep_reference_frame(reference, levels, baselines[reference], expected_depth, config)
        point_sets.append(points)
        if len(points.positions):
            surface_z = float(np.median(points.positions[:, 2]))
            is_candidate &= baselines[reference] > config.sweep_reference_spacing * (camera_z - surface_z)
    return merge_points(point_sets)


def merge_points(point_sets: list[GroundPoints]) -> GroundPoints:
    positions = np.concatenate([points.positions for points in point_sets])
    return GroundPoints(positions, np.concatenate([points.sigmas for points in point_sets]))


def _create_level(images: Tensor, frames: Frames, size: int) -> _PyramidLevel:
    """Bin the images to about `size` pixels along their longer side."""
    factor = max(round(max(images.shape[1:]) / size), 1)
    sqrt_radiance = _bin_pixels(images, factor).clamp(min=0).sqrt()
    return _PyramidLevel(sqrt_radiance.nan_to_num(nan=math.nan, posinf=math.nan), frames.bin_pixels(factor))


def _bin_pixels(images: Tensor, factor: int) -> Tensor:
    """Average (F, rows, columns) images over squares. A square that contains a NaN is NaN."""
    return functional.avg_pool2d(images, factor) if factor > 1 else images


def _select_sources(baselines: Array, max_count: int) -> Array:
    """Return frame indices whose ranks by baseline grow geometrically from 1.

    Near frames are certain to overlap the reference, and far frames measure depth best.
    """
    candidates = np.argsort(baselines, kind="stable")[np.count_nonzero(baselines == 0) :]
    max_rank = min(max(len(candidates) // 2, max_count), len(candidates))
    ranks = np.maximum(np.geomspace(1, max_rank, max_count).round().astype(int), np.arange(1, max_count + 1))
    return candidates[np.unique(ranks.clip(max=len(candidates))) - 1]


def _plan_log_depths(source_baselines: Array, expected_depth: float, step: float) -> Tensor:
    short_baseline = max(source_baselines.min(), source_baselines.max() / _MAX_BASELINE_RATIO)
    # The lowest of a few frames may be nearer to the surface than to any other frame. A search range that excludes the
    # surface yields only false matches.
    min_depth = 0.5 * max(min(short_baseline, expected_depth), short_baseline / _MAX_BASELINE_RATIO)
    return torch.arange(math.log(min_depth), math.log(_MAX_DEPTH_IN_BASELINES * source_baselines.max()), step)


def _sweep_reference_frame(
    reference: int, levels: list[_PyramidLevel], baselines: Array, expected_depth: float, config: SolverConfig
) -> GroundPoints:
    sources, block_size = _select_sources(baselines, config.sweep_source_count), config.sweep_block_size
    search_offsets = _plan_log_depths(baselines[sources], expected_depth, config.sweep_search_step)
    refinement_offsets = torch.linspace(
        -config.sweep_refinement_range, config.sweep_refinement_range, config.sweep_refinement_count
    )
    previous_log_depths = levels[0].images.new_zeros(1, 1)
    for level, offsets in zip(levels, (search_offsets, refinement_offsets), strict=True):
        offsets, image_shape = offsets.to(level.images.device), tuple(level.images.shape[1:])
        base = functional.interpolate(previous_log_depths[None, None], image_shape, mode="bilinear")[0]
        cost_volume = _compute_cost_volume(level, reference, sources, base + offsets[:, None, None], block_size)
        best_offsets, relative_sigmas = _find_peaks(cost_volume, offsets, config)
        log_depths = _bin_pixels(base, block_size)[0] + best_offsets
        if not log_depths.isfinite().any():
            return GroundPoints(np.empty((0, 3)), np.empty(0))
        previous_log_depths = _apply_median_filter(log_depths)

    frames = levels[-1].frames
    row, column = log_depths.isfinite().nonzero().cpu().numpy().T
    rays = frames.compute_rays(np.full(len(row), reference), (column + 0.5) * block_size, (row + 0.5) * block_size)
    depths = log_depths.exp().cpu().numpy()[row, column]
    positions = frames.positions[reference] - rays * (depths / rays[:, 2])[:, None]
    sigmas = depths * relative_sigmas.cpu().numpy()[row, column]
    is_downward = rays[:, 2] < -MIN_EMISSION_COSINE
    return GroundPoints(positions[is_downward], sigmas[is_downward])


def _compute_cost_volume(
    level: _PyramidLevel, reference: int, sources: Array, log_depths: Tensor, block_size: int
) -> _CostVolume:
    """Score the (planes, rows, columns) hypotheses `log_depths` for the pixels of the frame `reference`."""
    images, frames = level
    row_count, column_count = images.shape[1:]
    row, column = np.indices((row_count, column_count)).reshape(2, -1) + 0.5
    rays = images.new_tensor(frames.compute_rays(np.full(len(row), reference), column, row))
    rays = rays.view(row_count, column_count, 3)
    is_usable = images[reference].isfinite() & (rays[..., 2] < -MIN_EMISSION_COSINE)
    reference_image = images[reference].where(is_usable, 0)
    rays_per_depth = (rays / -rays[..., 2:]).where(is_usable[..., None], 1)
    inverse_depths = (-log_depths).exp()

    correlations, view_counts = torch.tensor(0.0), torch.tensor(0.0)
    for source in sources:
        # A point in the source camera's axes, divided by its depth, is rotated_ray + translation / depth.
        rotation = frames.rotations[source]
        translation = ((frames.positions[reference] - frames.positions[source]) @ rotation).tolist()
        rotated_rays = (rays_per_depth @ images.new_tensor(rotation)).permute(2, 0, 1).contiguous()
        directions = (
            torch.add(ray, inverse_depths, alpha=shift) for ray, shift in zip(rotated_rays, translation, strict=True)
        )
        warped = _sample_image(images[source], *frames.get_lens(source).project_points(*directions))
        is_valid = warped.isfinite() & is_usable
        costs = _compute_ncc(reference_image * is_valid, warped.where(is_valid, 0), is_valid, block_size)
        correlations, view_counts = correlations + costs.correlations, view_counts + costs.view_counts
    return _CostVolume(_average_3x3(correlations), _average_3x3(view_counts))


def _sample_image(image: Tensor, column: Tensor, row: Tensor) -> Tensor:
    """Interpolate `image` at (planes, rows, columns) coordinates. The result is NaN outside the image."""
    padded = functional.pad(image, (1, 1, 1, 1), value=math.nan)
    height, width = padded.shape
    coordinates = torch.stack([(column + 1) * (2 / width) - 1, (row + 1) * (2 / height) - 1], -1)
    batch = padded.expand(len(coordinates), 1, -1, -1)
    return functional.grid_sample(batch, coordinates, padding_mode="border", align_corners=False)[:, 0]


def _compute_ncc(a: Tensor, b: Tensor, is_valid: Tensor, block_size: int) -> _CostVolume:
    """Return the NCC over windows of 3x3 blocks, weighted by their valid fraction. `a` and `b` are 0 if invalid."""
    valid_fraction = _average_3x3(_bin_pixels(is_valid.float(), block_size))

    def average_valid(values: Tensor) -> Tensor:
        return _average_3x3(_bin_pixels(values, block_size)) / valid_fraction.clamp(min=1e-3)

    mean_a, mean_b = average_valid(a), average_valid(b)
    variance_a = (average_valid(a * a) - mean_a * mean_a).clamp(min=0)
    variance_b = (average_valid(b * b) - mean_b * mean_b).clamp(min=0)
    covariance = average_valid(a * b) - mean_a * mean_b
    normalizer = (variance_a * variance_b).sqrt() + 1e-5 * mean_a * mean_b + 1e-30
    weight = valid_fraction * (valid_fraction > 0.5)
    return _CostVolume(weight * covariance / normalizer, weight)


def _average_3x3(values: Tensor) -> Tensor:
    padded = functional.pad(values, (1, 1, 1, 1))
    row_sums = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (row_sums[..., :-2] + row_sums[..., 1:-1] + row_sums[..., 2:]) / 9


def _find_peaks(cost_volume: _CostVolume, offsets: Tensor, config: SolverConfig) -> tuple[Tensor, Tensor]:
    """Return each block's best offset by parabolic interpolation, NaN if it is unreliable, and its sigma."""
    best_index = cost_volume.correlations.argmax(0, keepdim=True)
    peak_index = best_index.clamp(1, len(offsets) - 2)
    before, peak, after = (cost_volume.correlations.gather(0, peak_index + shift)[0] for shift in (-1, 0, 1))
    view_counts, step = cost_volume.view_counts.gather(0, peak_index)[0], float(offsets[1] - offsets[0])
    curvature = (2 * peak - before - after).clamp(min=1e-9)
    sigmas = step * (0.1 * (view_counts - peak).clamp(min=0.02) / curvature).sqrt()
    is_reliable = (
        (best_index == peak_index)[0]
        & (view_counts > 0.5)
        & (peak > config.sweep_min_correlation * view_counts)
        & (sigmas < config.sweep_max_sigma)
    )
    best_offsets = offsets[peak_index[0]] + step * (after - before) / (2 * curvature)
    return best_offsets.where(is_reliable, math.nan), sigmas


def _apply_median_filter(values: Tensor) -> Tensor:
    """Return the 5x5 median, ignoring NaN, or the global median where a window has fewer than 5 values."""
    windows = functional.pad(values, (2, 2, 2, 2), value=math.nan).unfold(0, 5, 1).unfold(1, 5, 1).flatten(2)
    return windows.nanmedian(2).values.where(windows.isfinite().sum(2) >= 5, values.nanmedian())
