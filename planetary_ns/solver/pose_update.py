"""One Gauss-Newton step of photometric bundle adjustment.

The points are the patches, each free to move in three dimensions. The measurements are the horizontal displacements
of each frame's image of each patch, with Cauchy weights. The points are eliminated by the Schur complement. The input
poses are the mean of a Gaussian prior, whose variances are estimated by MacKay's evidence maximisation.

Each camera has six unknowns: a rotation vector, then a translation divided by its altitude. So all are angles.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.gauss_newton import ControlPointTerm
from planetary_ns.solver.image_sampling import Scene
from planetary_ns.solver.patches import compute_patch_means, to_patches
from planetary_ns.solver.photometric_residual import PatchObservations
from sciray.terrain.descent import MIN_EMISSION_COSINE
from sciray.terrain.site import Array

_MIN_POSE_SIGMA = 1e-6
"""Radians. It keeps the prior's precision finite."""


class _Jacobians(NamedTuple):
    """The derivatives of each pair's displacement."""

    pose: Tensor
    """(K, 2, 6)"""
    point: Tensor
    """(K, 2, 3)"""


class _PoseSystem(NamedTuple):
    hessian: Tensor
    """(6F, 6F)"""
    gradient: Tensor
    """(6F,)"""


class _PoseSolution(NamedTuple):
    total: Tensor
    """(6F,)"""
    common_offset: Tensor
    """(6F,) the part of `total` along the direction that the prior does not constrain."""
    prior_sigma: float
    """The estimated RMS error of the input poses, radians."""


def update_poses(
    scene: Scene,
    observations: PatchObservations,
    corrections: Array,
    control_point_term: ControlPointTerm | None,
    config: SolverConfig,
) -> Array:
    """Return the updated (F, 6) corrections to the input poses, as `Frames.apply_corrections` takes them.

    The images do not determine a similarity transform of the whole scene (the gauge). The prior alone fixes it, so
    the result stays in the input's frame. With control points, all cameras may also share a free vertical offset.
    """
    frame_count = len(scene.frames)
    points = compute_patch_means(scene.height_map.points).T.double()
    slopes = compute_patch_means(scene.height_map.slopes).T.double()
    camera_positions = points.new_tensor(scene.camera_positions)
    offsets = points[observations.patch_index] - camera_positions[observations.frame_index]
    altitudes = _estimate_altitudes(offsets, observations, frame_count, scene.height_map.grid.warp_radius)

    jacobians = _compute_jacobians(offsets, slopes[observations.patch_index], altitudes[observations.frame_index])
    hessian, gradient = _compute_schur_complement(
        jacobians, observations, frame_count, len(points), control_point_term, config
    )
    units = torch.cat([torch.ones_like(camera_positions), altitudes[:, None].expand(-1, 3)], 1).flatten()
    free_direction = torch.zeros_like(units)
    if control_point_term is None:
        projector = _compute_gauge_projector(camera_positions, altitudes)
        hessian, gradient = projector @ hessian @ projector, projector @ gradient
    else:
        vertical_translation = free_direction.view(frame_count, 6)[:, 5]
        vertical_translation.copy_(altitudes.min() / altitudes)

    # The prior is on the total correction, so the step is solved for that, not for its change.
    right_side = hessian @ (hessian.new_tensor(corrections).flatten() / units) - gradient
    solution = _solve_with_prior(hessian, right_side, free_direction, config)
    median_focal_length = np.median([scene.frames.get_lens(index).fx for index in range(frame_count)])
    are_poses_consistent = solution.prior_sigma * median_focal_length < config.min_pose_error
    accepted = solution.common_offset if are_poses_consistent else solution.total
    return (accepted * units).view(frame_count, 6).cpu().numpy()


def _estimate_altitudes(offsets: Tensor, observations: PatchObservations, frame_count: int, default: float) -> Tensor:
    """Return each camera's (F,) mean height above the patches that it sees, or `default` if it sees none."""
    frame_index, coverage = observations.frame_index, observations.coverage.double()
    altitudes = offsets.new_zeros(frame_count).index_add_(0, frame_index, -offsets[:, 2] * coverage)
    altitudes /= offsets.new_zeros(frame_count).index_add_(0, frame_index, coverage)
    return altitudes.where(altitudes > 0, default)


def _compute_jacobians(offsets: Tensor, slopes: Tensor, altitudes: Tensor) -> _Jacobians:
    """`offsets` is (K, 3) from each pair's camera to its patch, `slopes` (K, 2) and `altitudes` (K,)."""
    identity = torch.eye(3).to(offsets).expand(len(offsets), 3, 3)
    normals = torch.cat([-slopes, torch.ones_like(slopes[:, :1])], 1)
    # The parallax must be exact at the patch's centre. A vertical descent barely constrains the surface's tilt, and
    # any inconsistency here would hold the tilt at its value after the first steps.
    offset_dot_normal = (normals * offsets).sum(1).minimum(-MIN_EMISSION_COSINE * offsets.norm(dim=1))
    parallax = -(offsets[:, :2] / offset_dot_normal[:, None])[..., None]
    projection_onto_surface = identity[:, :2] + parallax * normals[:, None]
    by_rotation = torch.linalg.cross(identity, offsets[:, None])
    by_translation = -identity * altitudes[:, None, None]
    return _Jacobians(
        pose=projection_onto_surface @ torch.cat([by_rotation, by_translation], 2),
        point=torch.cat([identity[:, :2, :2], parallax], 2),
    )


def _compute_schur_complement(
    jacobians: _Jacobians,
    observations: PatchObservations,
    frame_count: int,
    patch_count: int,
    control_point_term: ControlPointTerm | None,
    config: SolverConfig,
) -> _PoseSystem:
    """Return the reduced camera system: the normal equations after the points are eliminated."""
    patch_index, frame_index = observations.patch_index, observations.frame_index
    hessian, gradient = observations.hessian.double(), observations.gradient.double()[..., None]
    chi_square = (gradient.mT @ torch.linalg.solve(_add_ridge(hessian, 1e-3), gradient))[:, 0, 0]
    median_chi_square = chi_square[chi_square > 0].median().nan_to_num(1).clamp(min=1)
    weight = 1 / (config.pose_variance_inflation * (1 + chi_square / (config.pose_outlier_scale * median_chi_square)))
    hessian, gradient = weight[:, None, None] * hessian, weight[:, None, None] * gradient

    def sum_by_index(blocks: Tensor, index: Tensor, count: int) -> Tensor:
        return blocks.new_zeros(count, *blocks.shape[1:]).index_add_(0, index, blocks)

    weighted_pose_jacobian = hessian @ jacobians.pose
    pose_hessians = sum_by_index(jacobians.pose.mT @ weighted_pose_jacobian, frame_index, frame_count)
    pose_gradients = sum_by_index(jacobians.pose.mT @ gradient, frame_index, frame_count)
    point_hessians = sum_by_index(jacobians.point.mT @ hessian @ jacobians.point, patch_index, patch_count)
    point_gradients = sum_by_index(jacobians.point.mT @ gradient, patch_index, patch_count)
    if control_point_term is not None:
        point_hessians[:, 2, 2] += to_patches(control_point_term.hessian).sum(1)
        point_gradients[:, 2, 0] += to_patches(control_point_term.gradient).sum(1)
    coupling = hessian.new_zeros(patch_count, 3, frame_count, 6)
    coupling[patch_index, :, frame_index] = jacobians.point.mT @ weighted_pose_jacobian
    coupling = coupling.flatten(2)

    elimination = (torch.linalg.inv(_add_ridge(point_hessians, 1e-9)) @ coupling).flatten(0, 1).T
    return _PoseSystem(
        hessian=torch.block_diag(*pose_hessians) - elimination @ coupling.flatten(0, 1),
        gradient=pose_gradients.flatten() - elimination @ point_gradients.flatten(),
    )


def _add_ridge(matrices: Tensor, fraction: float) -> Tensor:
    """Add that fraction of its trace to the diagonal of each of the (K, n, n) matrices."""
    traces = matrices.diagonal(dim1=1, dim2=2).sum(1)
    return matrices + (fraction * traces + 1e-30)[:, None, None] * torch.eye(matrices.shape[1]).to(matrices)


def _compute_gauge_projector(camera_positions: Tensor, altitudes: Tensor) -> Tensor:
    """Return the (6F, 6F) projector that removes the seven modes of a similarity transform of the scene.

    In those modes, rounding errors of the Hessian would outweigh the prior.
    """
    identity = torch.eye(3).to(camera_positions).expand(len(camera_positions), 3, 3)
    lever_arms = camera_positions / altitudes[:, None]
    rotation_modes = torch.cat([identity, torch.linalg.cross(identity, lever_arms[:, None]).mT], 1)
    translation_modes = identity * (altitudes.min() / altitudes)[:, None, None]
    scale_mode = lever_arms[..., None]
    # Translation and scale do not rotate the cameras, hence three rows of zeros.
    other_modes = functional.pad(torch.cat([translation_modes, scale_mode], 2), (0, 0, 3, 0))
    basis = torch.linalg.qr(torch.cat([rotation_modes, other_modes], 2).flatten(0, 1)).Q
    return torch.eye(len(basis)).to(basis) - basis @ basis.T


def _solve_with_prior(
    hessian: Tensor, right_side: Tensor, free_direction: Tensor, config: SolverConfig
) -> _PoseSolution:
    """Solve under a zero-mean prior with one variance for the rotations and one for the translations.

    The coefficient of `free_direction` is one further unknown, whose variance of 1 is in effect no constraint.
    """
    frame_count = len(right_side) // 6
    basis = torch.cat([torch.eye(len(right_side)).to(right_side), free_direction[:, None]], 1)
    hessian, right_side = basis.T @ hessian @ basis, basis.T @ right_side

    def sum_rotations_and_translations(values: Tensor) -> Tensor:
        return values[:-1].view(frame_count, 2, 3).sum((0, 2))

    variances = right_side.new_full((2,), config.initial_pose_sigma**2)
    for _ in range(config.pose_prior_iterations):
        prior_variances = torch.cat([variances.repeat_interleave(3).repeat(frame_count), variances.new_ones(1)])
        covariance = torch.linalg.inv(hessian + torch.diag(1 / prior_variances))
        solution = covariance @ right_side
        determined_count = sum_rotations_and_translations(1 - covariance.diagonal() / prior_variances)
        variances = sum_rotations_and_translations(solution**2) / determined_count.clamp(min=1)
        variances = variances.clamp(_MIN_POSE_SIGMA**2, config.max_pose_sigma**2)
    return _PoseSolution(basis @ solution, free_direction * solution[-1], float(variances.mean().sqrt()))
