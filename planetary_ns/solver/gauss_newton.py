"""Builds the Gauss-Newton problem of the heights from the data term, the control points and the regularisers.

The regularisers are adaptive: each weight is the reciprocal of a local variance, estimated from the current surface.
This is iteratively reweighted least squares (IRLS) for a heavy-tailed prior, so plains are smoothed more than ridges,
and uniform albedo more than varied albedo.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.height_update import HeightProblem, compute_dirichlet_energy
from planetary_ns.solver.image_sampling import Scene
from planetary_ns.solver.photometric_residual import Linearization, apply_box_filter
from sciray.terrain.finite_differences import compute_block_means
from sciray.terrain.height_map import HeightMap
from sciray.terrain.site import GroundPoints


class ControlPointTerm(NamedTuple):
    """The normal equations that measured points contribute to the height of each of the (n, n) cells."""

    hessian: Tensor
    """1/m^2."""
    gradient: Tensor
    """1/m."""


def linearize_control_points(height_map: HeightMap, points: GroundPoints) -> ControlPointTerm:
    """Return the Cauchy-weighted least-squares term of the points that lie inside the grid's circle."""
    grid, cell_count = height_map.grid, height_map.grid.cell_count
    x, y, z = height_map.heights.new_tensor(points.positions - grid.center).T
    residuals = height_map.sample_heights(x, y) - z
    variances = residuals.new_tensor(points.sigmas**2)
    # The outlier threshold grows with the median residual, so that a common offset makes no point an outlier.
    variance_scale = (residuals**2 / variances).median().clamp(min=1)
    weights = (torch.hypot(x, y) < grid.radius) / (variances + residuals**2 / (4 * variance_scale))
    column, row = (
        ((coordinate + 1) / 2 * cell_count).long().clamp(0, cell_count - 1) for coordinate in grid.to_normalized(x, y)
    )

    def sum_per_cell(values: Tensor) -> Tensor:
        return values.new_zeros(cell_count**2).index_add_(0, row * cell_count + column, values).view(cell_count, -1)

    return ControlPointTerm(hessian=sum_per_cell(weights), gradient=sum_per_cell(weights * residuals))


def fit_surface_to_points(points: GroundPoints, height_map: HeightMap, config: SolverConfig) -> HeightMap:
    """Fit a thin-plate surface to points that include outliers, by IRLS that starts from `height_map`."""
    n, create_zeros = height_map.grid.cell_count, height_map.heights.new_zeros
    for _ in range(config.initial_reweighting_count):
        term = linearize_control_points(height_map, points)
        hessian, gradient = create_zeros(3, 3, n, n), create_zeros(3, n, n)
        hessian[0, 0], gradient[0] = term.hessian + _compute_damping(height_map), term.gradient
        problem = HeightProblem(
            height_map,
            hessian,
            gradient,
            curvature_weight=height_map.heights.new_full((n - 1, n - 1), config.initial_curvature_weight),
            albedo_smoothness_weight=create_zeros(n - 1, n - 1),
            log_albedo=create_zeros(n, n),
            shading_jacobian=create_zeros(2, n, n),
        )
        height_map = replace(height_map, heights=height_map.heights + problem.solve_pcg(config.initial_pcg_iterations))
    return height_map


def build_height_problem(
    scene: Scene,
    linearization: Linearization,
    control_point_term: ControlPointTerm | None,
    shading_weight: float,
    config: SolverConfig,
) -> HeightProblem:
    """`shading_weight` is a factor on the shape-from-shading term."""
    height_map, slope_scale = scene.height_map, config.photometric_stereo_weight
    jacobian_scale = height_map.heights.new_tensor([1, slope_scale, slope_scale])[:, None, None]
    hessian = config.data_weight * linearization.hessian * jacobian_scale * jacobian_scale[:, None]
    gradient = config.data_weight * linearization.gradient * jacobian_scale
    hessian[0, 0] += _compute_damping(height_map)
    if control_point_term is not None:
        hessian[0, 0] += control_point_term.hessian
        gradient[0] += control_point_term.gradient

    is_sunlit = _find_sunlit_cells(scene, linearization.albedo, config)
    log_albedo = linearization.albedo.log().where(is_sunlit, 0)
    albedo_smoothness_weight = _compute_albedo_smoothness_weight(
        height_map, log_albedo, is_sunlit, linearization.contrast, shading_weight, config
    )
    return HeightProblem(
        height_map,
        hessian,
        gradient,
        curvature_weight=_compute_curvature_weight(height_map, config),
        albedo_smoothness_weight=albedo_smoothness_weight,
        log_albedo=log_albedo,
        shading_jacobian=linearization.shading_jacobian,
    )


def update_heights(problem: HeightProblem, config: SolverConfig) -> HeightMap:
    """Solve `problem`, and apply the step within its trust region."""
    height_map = problem.height_map
    cell_sizes = height_map.grid.get_cell_geometry(height_map.heights.device, corners=True).area.sqrt()
    max_step = cell_sizes * config.max_height_step
    step = problem.solve_pcg(config.pcg_iterations).clamp(-max_step, max_step)
    return replace(height_map, heights=height_map.heights + step)


def _compute_damping(height_map: HeightMap) -> Tensor:
    """Return the (n, n) Levenberg damping of the heights in 1/m^2, which bounds the step in unobserved cells."""
    grid, (x, y, _) = height_map.grid, height_map.points
    return (torch.hypot(x, y) + grid.warp_radius) ** -2 * (256 / grid.cell_count) ** 2


def _compute_curvature_weight(height_map: HeightMap, config: SolverConfig) -> Tensor:
    squared_curvature = apply_box_filter(compute_dirichlet_energy(height_map, height_map.slopes).sum(0), 4)
    return config.curvature_weight / (squared_curvature.clamp(max=config.max_curvature**2) + config.min_curvature**2)


def _find_sunlit_cells(scene: Scene, albedo: Tensor, config: SolverConfig) -> Tensor:
    """Return (n, n) whether a cell is neither dark in the images nor in a shadow that the surface predicts."""
    if scene.sun is None:
        return torch.zeros_like(albedo, dtype=torch.bool)
    return (albedo > config.shadow_albedo_threshold) & (scene.height_map.compute_sunlit_mask(scene.sun) > 0)


def _compute_albedo_smoothness_weight(
    height_map: HeightMap,
    log_albedo: Tensor,
    is_sunlit: Tensor,
    contrast: Tensor,
    shading_weight: float,
    config: SolverConfig,
) -> Tensor:
    """Return the (n - 1, n - 1) weight of shape from shading. It is 0 in and next to shadows."""
    is_usable = apply_box_filter(is_sunlit.float(), 1) > 0.99
    block_mask = (compute_block_means(is_usable.float()) > 0.99).float()
    geometry = height_map.grid.get_cell_geometry(log_albedo.device)
    median_contrast = (contrast * geometry.radial_size * geometry.tangential_size)[is_usable].median().nan_to_num(1)
    local_energy = apply_box_filter(compute_dirichlet_energy(height_map, log_albedo) * block_mask, 6)
    albedo_variance = local_energy / apply_box_filter(block_mask, 6).clamp(min=0.1)
    regularized_variance = albedo_variance + config.min_albedo_variance * median_contrast + 1e-8
    return shading_weight * config.albedo_smoothness_weight * block_mask / regularized_variance
