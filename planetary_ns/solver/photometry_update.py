"""One Gauss-Newton step on the frames' gains and the Hapke parameters.

The model of a patch's log albedo in a frame is a patch effect plus a frame effect, which is the log gain. The Hapke
parameters minimise the Cauchy loss of two kinds of residual, under a Gaussian prior at the preset and within bounds:
what those effects leave unexplained, which measures the dependence on the view direction; and the differences between
adjacent patches, which measure how strongly slopes shade.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.image_sampling import Scene
from planetary_ns.solver.patches import PATCH_SIZE, compute_patch_means
from planetary_ns.solver.photometric_residual import PatchObservations
from sciray.kernels.bridge import upload_async
from sciray.terrain import hapke
from sciray.terrain.hapke import HapkeParameters
from sciray.terrain.height_map import compute_normals
from sciray.terrain.photometry import Photometry

_PARAMETER_STEP = 0.2
"""Step of the finite differences by the Hapke parameters, in units of hapke.PRIOR_SIGMAS."""
_BACKFITTING_ITERATIONS = 10
_COVERAGE_EXPONENT = 8
"""A pair's weight is its coverage to this power, since the mean over part of a patch is biased."""


class _TwoWayEffects(NamedTuple):
    """A decomposition of (K, ...) values, one for each pair: frame effect + patch effect + residual."""

    frame: Tensor
    """(F, ...)"""
    patch: Tensor
    """(patches, ...)"""
    residual: Tensor
    """(K, ...)"""


class _NormalEquations(NamedTuple):
    matrix: Tensor
    right_side: Tensor


def update_photometry(
    scene: Scene, observations: PatchObservations, hapke_preset: HapkeParameters | None, config: SolverConfig
) -> Photometry:
    """Return the updated photometry, with gains that make the median albedo 1.

    `hapke_preset` is the mean of the prior. If it is None, only the gains are updated.
    """
    gains, parameters = scene.photometry.gains, scene.photometry.hapke_parameters
    patch_count = (scene.height_map.grid.cell_count // PATCH_SIZE) ** 2
    weight = (observations.coverage**_COVERAGE_EXPONENT).double()
    is_covered = weight.new_zeros(patch_count).index_add_(0, observations.patch_index, weight) > 1

    def separate_effects(values: Tensor) -> _TwoWayEffects:
        return _fit_two_way_effects(values.double(), weight, observations, len(gains), patch_count)

    log_albedo = separate_effects(observations.log_albedo[:, None])
    frame_effects, patch_effects = log_albedo.frame[:, 0], log_albedo.patch[:, 0]
    if hapke_preset is not None and parameters is not None:
        jacobian = separate_effects(_compute_hapke_jacobian(scene, observations, parameters))
        equations = _build_hapke_equations(log_albedo, jacobian, weight, is_covered, config)
        updated = _solve_bounded_step(equations, parameters, hapke_preset)
        step = ((updated - parameters) / upload_async(hapke.PRIOR_SIGMAS, parameters)).double()
        frame_effects, patch_effects = frame_effects - jacobian.frame @ step, patch_effects - jacobian.patch @ step
        parameters = updated
    median_log_albedo = patch_effects[is_covered].median().nan_to_num(0)
    return Photometry(gains * (frame_effects + median_log_albedo).exp().float(), parameters)


def _compute_hapke_jacobian(scene: Scene, observations: PatchObservations, parameters: Tensor) -> Tensor:
    """Return the (K, 7) derivatives of log I/F by the Hapke parameters, in units of hapke.PRIOR_SIGMAS."""
    points = compute_patch_means(scene.height_map.points)[:, observations.patch_index]
    normals = compute_normals(compute_patch_means(scene.height_map.slopes)[:, observations.patch_index])
    suns = points.new_tensor(scene.sun_directions)[observations.frame_index].T
    camera_positions = points.new_tensor(scene.camera_positions)[observations.frame_index].T
    views = functional.normalize(camera_positions - points, dim=0)
    perturbed = parameters + _PARAMETER_STEP * torch.diag(parameters.new_tensor(hapke.PRIOR_SIGMAS))
    # One evaluation for all eight sets of parameters, so that the terms in the angles alone are shared.
    parameter_sets = HapkeParameters(*torch.cat([parameters[None], perturbed]).T[..., None])
    log_shading = (hapke.compute_shading(parameter_sets, normals, suns, views) + 1e-3).log()
    return (log_shading[1:] - log_shading[0]).T / _PARAMETER_STEP


def _fit_two_way_effects(
    values: Tensor, weight: Tensor, observations: PatchObservations, frame_count: int, patch_count: int
) -> _TwoWayEffects:
    """Decompose each column of (K, C) values by weighted least squares, alternating between patches and frames."""
    effects = _TwoWayEffects(
        frame=values.new_zeros(frame_count, values.shape[1]),
        patch=values.new_zeros(patch_count, values.shape[1]),
        residual=values.clone(),
    )
    factors = [
        (effect, index, weight.new_zeros(len(effect)).index_add_(0, index, weight).clamp(min=1e-9))
        for effect, index in ((effects.patch, observations.patch_index), (effects.frame, observations.frame_index))
    ]
    for _ in range(_BACKFITTING_ITERATIONS):
        for effect, index, total_weight in factors:
            sums = torch.zeros_like(effect).index_add_(0, index, effects.residual * weight[:, None])
            means = sums / total_weight[:, None]
            effect.add_(means)
            effects.residual.sub_(means[index])
    return effects


def _build_hapke_equations(
    log_albedo: _TwoWayEffects, jacobian: _TwoWayEffects, weight: Tensor, is_covered: Tensor, config: SolverConfig
) -> _NormalEquations:
    side = math.isqrt(len(is_covered))

    def subtract_neighbors(patch_values: Tensor) -> Tensor:
        patch_grid = patch_values.where(is_covered[:, None], torch.nan).view(side, side, -1)
        return torch.cat([patch_grid.diff(dim=dim).flatten(0, 1) for dim in (0, 1)])

    between_frames = _build_robust_equations(
        jacobian.residual,
        log_albedo.residual[:, 0],
        weight,
        config.min_frame_residual_sigma,
        config.max_frame_residual_count,
    )
    differences = subtract_neighbors(log_albedo.patch)[:, 0]
    (valid_index,) = differences.isfinite().nonzero(as_tuple=True)
    between_neighbors = _build_robust_equations(
        subtract_neighbors(jacobian.patch)[valid_index],
        differences[valid_index],
        differences.new_ones(len(valid_index)),
        config.min_neighbor_residual_sigma,
        config.max_neighbor_residual_count,
    )
    return _NormalEquations(
        between_frames.matrix + between_neighbors.matrix, between_frames.right_side + between_neighbors.right_side
    )


def _build_robust_equations(
    jacobian: Tensor, residuals: Tensor, weight: Tensor, min_sigma: float, max_effective_count: int
) -> _NormalEquations:
    """Return Cauchy-weighted normal equations. The noise scale is from the median absolute residual."""
    variance = (1.5 * residuals[weight > 0.5].abs().median().nan_to_num(1)) ** 2 + min_sigma**2
    independent_fraction = max_effective_count / weight.sum().clamp(min=max_effective_count)
    weighted_jacobian = jacobian * (weight / (variance + residuals**2 / 5) * independent_fraction)[:, None]
    return _NormalEquations(weighted_jacobian.T @ jacobian, weighted_jacobian.T @ residuals)


def _solve_bounded_step(equations: _NormalEquations, parameters: Tensor, preset: HapkeParameters) -> Tensor:
    """Add the prior, and return the parameters after an active-set step of at most one prior sigma in each."""
    mean, sigmas = parameters.new_tensor(preset), parameters.new_tensor(hapke.PRIOR_SIGMAS)
    lower, upper = parameters.new_tensor(hapke.LOWER_BOUNDS), parameters.new_tensor(hapke.UPPER_BOUNDS)
    right_side = equations.right_side - (parameters - mean) / sigmas
    is_free = ~(((parameters <= lower) & (right_side < 0)) | ((parameters >= upper) & (right_side > 0)))
    matrix = equations.matrix * is_free * is_free[:, None] + torch.eye(len(parameters), device=parameters.device)
    step = torch.linalg.solve(matrix, right_side * is_free).float()
    return (parameters + sigmas * step / step.abs().max().clamp(min=1)).clamp(lower, upper)
