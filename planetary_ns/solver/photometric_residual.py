"""Linearises the photometric residual: the data term of the Gauss-Newton solver.

For each cell, the term is sum_f w_f (s_f - mean(s))^2, where s_f is the square root of the albedo that frame f implies.
The albedo is the weighted mean, so it is eliminated in closed form (variable projection). The weights w_f combine the
inverse noise variance with one iteration of Cauchy reweighting. The noise variance is estimated from the residuals.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.image_sampling import CellCoverage, ImageSamples, PatchFramePairs, Scene, sample_images
from planetary_ns.solver.patches import PATCH_CELL_COUNT, PATCH_SIZE, from_patches, to_patches
from sciray import distributed
from sciray.terrain.site import Array

_PAIR_CHUNK_SIZES = {"cpu": 2**12, "cuda": 2**17}
_UPPER_TRIANGLE = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))
_FULL_FROM_UPPER = [0, 1, 2, 1, 3, 4, 2, 4, 5]
"""For each entry of a symmetric 3x3 matrix, its index in _UPPER_TRIANGLE."""
_PROBE_CELLS = [0, PATCH_SIZE - 1, PATCH_SIZE * (PATCH_SIZE + 1) // 2, -PATCH_SIZE, -1]
"""The four corners and the centre of a patch."""


class PatchObservations(NamedTuple):
    """The measurements of the pose and photometry updates, for each of K pairs of a patch and a frame."""

    patch_index: Tensor
    frame_index: Tensor
    log_albedo: Tensor
    """(K,) the logarithm of the patch's mean albedo according to the frame."""
    coverage: Tensor
    """(K,) the fraction of the patch that is sunlit and visible in the frame."""
    hessian: Tensor
    """(K, 2, 2) of the data term, by the horizontal displacement of the frame's image of the patch, 1/m^2."""
    gradient: Tensor
    """(K, 2) the corresponding gradient, 1/m."""


class AlbedoEstimate(NamedTuple):
    albedo: Tensor
    """(n, n) including cast shadows. NaN where no frame was sampled."""
    view_counts: Tensor
    """(n, n)"""


@dataclass(frozen=True)
class Linearization:
    """The data term to second order in each cell's unknowns u: the changes of its height and of its two slopes."""

    albedo: Tensor
    """(n, n) including cast shadows. NaN where no frame was sampled."""
    view_counts: Tensor
    """(n, n)"""
    shading_jacobian: Tensor
    """(2, n, n) the derivatives of log I/F by the slopes."""
    contrast: Tensor
    """(n, n) the squared gradient of the log radiance, 1/m^2."""
    hessian: Tensor
    """(3, 3, n, n) J^T W J, where W is the inverse variance of the residuals."""
    gradient: Tensor
    """(3, n, n) J^T W r."""
    patch_observations: PatchObservations


class _CellSums(NamedTuple):
    """Reductions over the frames. Each field is (..., patches, PATCH_CELL_COUNT), or (..., n, n) once assembled."""

    view_counts: Tensor
    independent_fraction: Tensor
    total_weight: Tensor
    mean_sqrt_albedo: Tensor
    contrast: Tensor
    squared_residual: Tensor
    degrees_of_freedom: Tensor
    shading_jacobian: Tensor
    """(2, ...)"""
    gradient: Tensor
    """(3, ...)"""
    upper_hessian: Tensor
    """(6, ...) in the order of _UPPER_TRIANGLE."""


@dataclass(frozen=True)
class _SampleChunk:
    """The samples of a contiguous range of patches."""

    first_patch: int
    pairs: PatchFramePairs
    """Its patch indices are relative to `first_patch`."""
    samples: ImageSamples
    coverage: CellCoverage

    def sum_over_frames(self, values: Tensor) -> Tensor:
        """Reduce (K, PATCH_CELL_COUNT) values to (patches, PATCH_CELL_COUNT)."""
        return values.new_zeros(self.coverage.view_counts.shape).index_add_(0, self.pairs.patch_index, values)

    def expand_to_pairs(self, values: Tensor) -> Tensor:
        """Repeat (patches, ...) values as (K, ...)."""
        return values.index_select(0, self.pairs.patch_index)


def linearize_residual(scene: Scene, config: SolverConfig, *, is_distributed: bool = False) -> Linearization:
    """With `is_distributed`, each rank samples a part of the grid, and every rank must make the call."""

    def concatenate_fields(records: Sequence[tuple[Tensor, ...]], dim: int) -> Iterator[Tensor]:
        for parts in zip(*records, strict=True):
            values = torch.cat(parts, dim)
            yield distributed.gather_tensor(values, dim) if is_distributed else values

    chunks = _iterate_sample_chunks(scene, config, sharp=False, is_distributed=is_distributed)
    chunk_sums, chunk_observations = zip(*(_reduce_samples(chunk, config) for chunk in chunks), strict=True)
    sums = _CellSums(*map(from_patches, concatenate_fields(chunk_sums, -2)))

    # The noise variance is a local estimate, shrunk towards the median, so that a region which the model fits badly
    # has less weight.
    local_squares = apply_box_filter(sums.squared_residual, 2)
    local_freedom = apply_box_filter(sums.degrees_of_freedom, 2)
    median_variance = (local_squares / local_freedom)[local_freedom > 0.5].median().nan_to_num(1)
    median_variance = median_variance + 1e-12 * sums.total_weight.max()
    shrunk_squares = local_squares + median_variance * (1 + config.global_variance_weight * local_freedom)
    precision = sums.independent_fraction * (local_freedom + 1) / shrunk_squares * (1 + config.global_variance_weight)
    return Linearization(
        albedo=_convert_to_albedo(sums.mean_sqrt_albedo, config).where(sums.total_weight > 0, torch.nan),
        view_counts=sums.view_counts,
        shading_jacobian=sums.shading_jacobian,
        contrast=sums.contrast,
        hessian=sums.upper_hessian[_FULL_FROM_UPPER].unflatten(0, (3, 3)) * precision,
        gradient=sums.gradient * precision,
        patch_observations=PatchObservations(*concatenate_fields(chunk_observations, 0)),
    )


def estimate_sharpest_albedo(scene: Scene, config: SolverConfig) -> AlbedoEstimate:
    """Return the albedo from the frames that resolve each cell best."""
    albedos, view_counts = [], []
    for chunk in _iterate_sample_chunks(scene, config, sharp=True):
        sqrt_albedo, weight = chunk.samples.sqrt_albedo / _estimate_patch_gains(chunk), chunk.samples.weight
        mean_sqrt_albedo = chunk.sum_over_frames(weight * sqrt_albedo) / chunk.sum_over_frames(weight)
        albedos.append(_convert_to_albedo(mean_sqrt_albedo, config))
        view_counts.append(chunk.coverage.view_counts)
    return AlbedoEstimate(from_patches(torch.cat(albedos)), from_patches(torch.cat(view_counts)))


def apply_box_filter(values: Tensor, radius: int) -> Tensor:
    """Return the means of (n, n) values over squares of side 2 * `radius` + 1, with the edges replicated."""
    size, width = len(values), 2 * radius + 1
    sums = functional.pad(values[None], (radius,) * 4, "replicate")[0]
    for dim in (1, 0):
        first, *others = (sums.narrow(dim, shift, size) for shift in range(width))
        sums = sum(others, first)
    return sums / width**2


def _convert_to_albedo(sqrt_albedo: Tensor, config: SolverConfig) -> Tensor:
    return (sqrt_albedo**2 - config.albedo_offset).clamp(min=0)


def _iterate_sample_chunks(
    scene: Scene, config: SolverConfig, *, sharp: bool, is_distributed: bool = False
) -> Iterator[_SampleChunk]:
    cells, cameras, device = scene.create_cell_table(), scene.create_camera_table(), scene.images.device
    is_visible = _find_visible_patches(scene)
    patches = np.arange(len(is_visible))
    if is_distributed:
        patches = np.array_split(patches, distributed.get_world_size())[distributed.get_rank()]
    chunk_index = np.cumsum(is_visible[patches].sum(1)) // _PAIR_CHUNK_SIZES[device.type]
    inner_bounds = patches[np.flatnonzero(np.diff(chunk_index)) + 1].tolist()
    for start, stop in itertools.pairwise([int(patches[0]), *inner_bounds, int(patches[-1]) + 1]):
        is_visible[start, 0] = True  # A kernel cannot be launched on zero pairs.
        pairs = PatchFramePairs(*torch.as_tensor(np.array(np.nonzero(is_visible[start:stop])), device=device))
        chunk_cells = cells.select_patches(slice(start, stop))
        yield _SampleChunk(start, pairs, *sample_images(scene, chunk_cells, cameras, pairs, config, sharp=sharp))


def _find_visible_patches(scene: Scene) -> Array:
    """Return (patches, F) whether a corner or the centre of a patch projects onto an unmasked pixel of a frame."""
    images = scene.images
    frame_count, row_count, column_count = images.shape
    probes = to_patches(scene.height_map.points)[..., _PROBE_CELLS].flatten(1)
    column, row = scene.frames.project_points(probes.T.double().cpu().numpy() + scene.height_map.grid.center)
    is_visible = (column >= 0) & (column < column_count) & (row >= 0) & (row < row_count)
    frame_index = np.indices(row.shape)[0]
    indices = (frame_index, (row * is_visible).astype(int), (column * is_visible).astype(int))
    is_masked = images[tuple(torch.as_tensor(index, device=images.device) for index in indices)].isnan()
    is_visible &= ~is_masked.cpu().numpy()
    return np.array(is_visible.reshape(frame_count, -1, len(_PROBE_CELLS)).any(2).T, order="C")


def _estimate_patch_gains(chunk: _SampleChunk) -> Tensor:
    """Return the (K, 1) least-squares factor of each pair's sqrt albedo, relative to the mean of all frames.

    It absorbs the error of the reflectance model, which is not accurate to a percent.
    """
    sqrt_albedo, weight = chunk.samples.sqrt_albedo, chunk.samples.weight
    total_weight = chunk.sum_over_frames(weight).clamp(min=1e-30)
    mean = chunk.expand_to_pairs(chunk.sum_over_frames(weight * sqrt_albedo) / total_weight)
    weighted_mean = weight * mean
    gains = (weighted_mean * sqrt_albedo).sum(1, keepdim=True) / (weighted_mean * mean).sum(1, keepdim=True)
    return gains.nan_to_num(nan=1, posinf=1)


def _compute_robust_weights(
    chunk: _SampleChunk, sqrt_albedo: Tensor, degrees_of_freedom: Tensor, config: SolverConfig
) -> tuple[Tensor, Tensor]:
    """Return the samples' weights after Cauchy reweighting, and the (patches, 1) variance of unit weight."""
    weight = chunk.samples.weight
    mean = chunk.sum_over_frames(weight * sqrt_albedo) / chunk.sum_over_frames(weight).clamp(min=1e-30)
    squares = (sqrt_albedo - chunk.expand_to_pairs(mean)).square_().mul_(weight)
    patch_squares = chunk.sum_over_frames(squares).sum(1, keepdim=True)
    patch_freedom = degrees_of_freedom.sum(1, keepdim=True)
    # The few samples of a barely visible patch may agree by chance, so each variance is shrunk towards the median.
    median_variance = (patch_squares / patch_freedom).nanmedian().nan_to_num(1, 1) + 1e-12 * weight.max() + 1e-30
    shrunk_squares = patch_squares + median_variance * (
        PATCH_CELL_COUNT + config.global_variance_weight * patch_freedom
    )
    variance = shrunk_squares / (PATCH_CELL_COUNT + (1 + config.global_variance_weight) * patch_freedom)
    return weight / (squares / chunk.expand_to_pairs(config.outlier_threshold**2 * variance)).add_(1), variance


def _reduce_samples(chunk: _SampleChunk, config: SolverConfig) -> tuple[_CellSums, PatchObservations]:
    """Accumulate the normal equations of each cell over the frames, and those of each pair over the cells."""
    samples, sum_over_frames, expand_to_pairs = chunk.samples, chunk.sum_over_frames, chunk.expand_to_pairs
    patch_gains = _estimate_patch_gains(chunk)
    sqrt_albedo, valid_mask = samples.sqrt_albedo / patch_gains, samples.weight.sign()
    degrees_of_freedom = (sum_over_frames(valid_mask) - 1).clamp(min=0)
    weight, variance = _compute_robust_weights(chunk, sqrt_albedo, degrees_of_freedom, config)
    total_weight = sum_over_frames(weight)

    def average_over_frames(values: Tensor) -> Tensor:
        return sum_over_frames(weight * values) / total_weight.clamp(min=1e-30)

    mean_sqrt_albedo = average_over_frames(sqrt_albedo)
    mean_gradient = list(map(average_over_frames, samples.gradient))
    mean_shading_jacobian = list(map(average_over_frames, samples.shading_jacobian))
    gradient_x, gradient_y = map(expand_to_pairs, mean_gradient)
    prediction = expand_to_pairs(mean_sqrt_albedo)
    residual = sqrt_albedo - prediction

    # The albedo absorbs whatever changes all frames alike, so each derivative is relative to its mean.
    height_derivative = (gradient_x * samples.parallax[0]).addcmul_(gradient_y, samples.parallax[1])
    jacobian = [height_derivative - expand_to_pairs(average_over_frames(height_derivative))]
    for mean, shading_derivative in zip(mean_shading_jacobian, samples.shading_jacobian, strict=True):
        jacobian.append((expand_to_pairs(mean) - shading_derivative).mul_(prediction).mul_(0.5))
    weighted_jacobian = [weight * derivative for derivative in jacobian]
    cell_sums = _CellSums(
        view_counts=chunk.coverage.view_counts,
        independent_fraction=chunk.coverage.independent_fraction,
        total_weight=total_weight,
        mean_sqrt_albedo=mean_sqrt_albedo,
        contrast=4 * (mean_gradient[0] ** 2 + mean_gradient[1] ** 2) / (mean_sqrt_albedo**2 + config.albedo_offset),
        squared_residual=sum_over_frames(weight * residual.square()),
        degrees_of_freedom=degrees_of_freedom,
        shading_jacobian=torch.stack(mean_shading_jacobian),
        gradient=torch.stack([sum_over_frames(derivative * residual) for derivative in weighted_jacobian]),
        upper_hessian=torch.stack([sum_over_frames(weighted_jacobian[i] * jacobian[j]) for i, j in _UPPER_TRIANGLE]),
    )

    precision = weight * expand_to_pairs(chunk.coverage.independent_fraction * (degrees_of_freedom > 0) / variance)
    weighted_x, weighted_y = precision * gradient_x, precision * gradient_y
    vecdot = torch.linalg.vecdot
    xx, xy, yy = vecdot(weighted_x, gradient_x), vecdot(weighted_x, gradient_y), vecdot(weighted_y, gradient_y)
    patch_albedo = mean_sqrt_albedo.square().sum(1) / total_weight.sign().sum(1).clamp(min=1)
    is_sunlit = mean_sqrt_albedo > 0.5 * patch_albedo.sqrt()[:, None]
    observations = PatchObservations(
        patch_index=chunk.pairs.patch_index + chunk.first_patch,
        frame_index=chunk.pairs.frame_index,
        log_albedo=(expand_to_pairs(patch_albedo) * patch_gains[:, 0] ** 2 + 1e-9).log(),
        coverage=vecdot(valid_mask, expand_to_pairs(is_sunlit.float())) / PATCH_CELL_COUNT,
        hessian=torch.stack([xx, xy, xy, yy], 1).view(-1, 2, 2),
        gradient=torch.stack([vecdot(weighted_x, residual), vecdot(weighted_y, residual)], 1),
    )
    return cell_sums, observations
