"""The linear problem of one Gauss-Newton step on the heights, solved by preconditioned conjugate gradients (PCG).

The Hessian is applied matrix-free. The preconditioner is additive and multilevel, of the BPX type: it sums Jacobi
steps in cubic B-spline bases whose spacing doubles from level to level.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sciray.terrain.finite_differences import (
    BlockDifferences,
    SymmetricMatrix,
    apply_difference_adjoint,
    compose_symmetric_matrix,
    compute_block_differences,
    compute_block_means,
    compute_slope_matrix,
)
from sciray.terrain.height_map import HeightMap

_MIXED_DIFFERENCE_WEIGHT = 0.25
"""With this weight the block differences sum to the five-point Laplacian, which has no checkerboard null space."""
_COARSEST_LEVEL_SIZE = 8


def compute_dirichlet_energy(height_map: HeightMap, values: Tensor) -> Tensor:
    """Return the (..., n - 1, n - 1) squared gradient of (..., n, n) values times area. It is scale-invariant."""
    differences = compute_block_differences(values)
    flux_x, flux_y = _compute_metric(height_map).multiply_vector(differences.x, differences.y)
    return flux_x * differences.x + flux_y * differences.y + _MIXED_DIFFERENCE_WEIGHT * differences.mixed**2


def _compute_metric(height_map: HeightMap) -> SymmetricMatrix:
    """Return the quadratic form that converts differences per cell into the Dirichlet energy, at the inner corners."""
    geometry = height_map.grid.get_cell_geometry(height_map.heights.device, corners=True)
    radial, tangential, direction = (values[..., 1:-1, 1:-1] for values in geometry)
    return compose_symmetric_matrix(tangential / radial, radial / tangential, direction)


class _SmoothnessTerm(NamedTuple):
    """A Dirichlet energy with a weight for each 2x2 block of cells."""

    weighted_metric: SymmetricMatrix
    mixed_weight: Tensor

    @classmethod
    def from_weight(cls, metric: SymmetricMatrix, weight: Tensor) -> "_SmoothnessTerm":
        return cls(metric.scale_by(weight), _MIXED_DIFFERENCE_WEIGHT * weight)

    def compute_gradient(self, values: Tensor) -> Tensor:
        """Return half the gradient of the energy of (n, n) values."""
        differences = compute_block_differences(values)
        flux_x, flux_y = self.weighted_metric.multiply_vector(differences.x, differences.y)
        return apply_difference_adjoint(BlockDifferences(flux_x, flux_y, differences.mixed.mul_(self.mixed_weight)))


@dataclass(frozen=True)
class HeightProblem:
    """A quadratic objective in the change of the heights:

        sum over cells of (u^T hessian u + 2 gradient^T u)
        + curvature_weight * D(slopes + du)
        + albedo_smoothness_weight * D(log_albedo - shading_jacobian^T du)

    u holds the changes of a cell's height and of its two slopes, du the latter two, and D is the Dirichlet energy.
    The second line is a thin-plate regulariser. The third is shape from shading: a change of slope that explains
    brightness by shading makes the albedo smoother.
    """

    height_map: HeightMap
    hessian: Tensor
    """(3, 3, n, n)"""
    gradient: Tensor
    """(3, n, n)"""
    curvature_weight: Tensor
    """(n - 1, n - 1)"""
    albedo_smoothness_weight: Tensor
    """(n - 1, n - 1)"""
    log_albedo: Tensor
    """(n, n)"""
    shading_jacobian: Tensor
    """(2, n, n) the derivatives of log I/F by the slopes."""

    def solve_pcg(self, iteration_count: int) -> Tensor:
        """Return the (n + 1, n + 1) change of the heights, in metres, that minimises the objective."""
        slope_x, slope_y = self.height_map.slopes
        mixed = compute_block_differences(self.height_map.heights).mixed
        residual = -self._assemble_gradient(self.gradient.clone(), slope_x, slope_y, self.log_albedo, mixed)
        solution, direction = torch.zeros_like(residual), torch.zeros_like(residual)
        previous_rho = residual.new_ones(())
        for _ in range(iteration_count):
            preconditioned = self._apply_preconditioner(residual)
            rho = torch.vdot(residual.flatten(), preconditioned.flatten()) + 1e-30
            direction = preconditioned.addcmul_(direction, rho / previous_rho)
            product = self.apply_hessian(direction)
            alpha = rho / (torch.vdot(direction.flatten(), product.flatten()) + 1e-30)
            solution.addcmul_(direction, alpha)
            residual.addcmul_(product, -alpha)
            previous_rho = rho
        return solution

    def apply_hessian(self, change: Tensor) -> Tensor:
        """Return half the objective's Hessian times an (n + 1, n + 1) change of the heights."""
        differences = compute_block_differences(change)
        slope_x, slope_y = self._slope_matrix.multiply_vector(differences.x, differences.y)
        cell_gradient = self.hessian[:, 0] * compute_block_means(change)
        cell_gradient.addcmul_(self.hessian[:, 1], slope_x).addcmul_(self.hessian[:, 2], slope_y)
        log_albedo = (self.shading_jacobian[0] * slope_x).addcmul_(self.shading_jacobian[1], slope_y).neg_()
        return self._assemble_gradient(cell_gradient, slope_x, slope_y, log_albedo, differences.mixed)

    def estimate_variance(self) -> Tensor:
        """Return the (n, n) approximate diagonal of the inverse Hessian, in m^2: the sum over the levels."""
        finest, *coarser = self._inverse_diagonals
        total = torch.zeros_like(self._inverse_diagonals[-1])
        for inverse_diagonal in reversed(coarser):
            total = _interpolate_to_fine(total + inverse_diagonal)
        return 0.1 * compute_block_means(total + finest)

    def _assemble_gradient(
        self, cell_gradient: Tensor, slope_x: Tensor, slope_y: Tensor, log_albedo: Tensor, mixed_difference: Tensor
    ) -> Tensor:
        """Add the regularisers to the (3, n, n) gradient by u, in place, and return the gradient by the heights."""
        by_height, by_slope_x, by_slope_y = cell_gradient
        by_log_albedo = self._albedo_term.compute_gradient(log_albedo)
        # One component at a time, so that the intermediates stay in a CPU's cache.
        for by_slope, slope, shading_derivative in zip(
            (by_slope_x, by_slope_y), (slope_x, slope_y), self.shading_jacobian, strict=True
        ):
            by_slope.add_(self._curvature_term.compute_gradient(slope))
            by_slope.addcmul_(shading_derivative, by_log_albedo, value=-1)
        by_x, by_y = self._slope_matrix.multiply_vector(by_slope_x, by_slope_y)
        by_mixed = mixed_difference * self.checkerboard_weight
        return apply_difference_adjoint(BlockDifferences(by_x, by_y, by_mixed), by_height)

    @cached_property
    def _metric(self) -> SymmetricMatrix:
        return _compute_metric(self.height_map)

    @cached_property
    def _curvature_term(self) -> _SmoothnessTerm:
        return _SmoothnessTerm.from_weight(self._metric, self.curvature_weight)

    @cached_property
    def _albedo_term(self) -> _SmoothnessTerm:
        return _SmoothnessTerm.from_weight(self._metric, self.albedo_smoothness_weight)

    @cached_property
    def _slope_matrix(self) -> SymmetricMatrix:
        return compute_slope_matrix(self.height_map.grid.get_cell_geometry(self.gradient.device))

    @cached_property
    def checkerboard_weight(self) -> Tensor:
        """(n, n) the weight of one further term, the squared mixed difference of the heights.

        A checkerboard of heights has no slope at any cell centre, so the other terms do not constrain it.
        """
        return _MIXED_DIFFERENCE_WEIGHT * _average_to_dual_grid(self.curvature_weight) * self._slope_matrix.determinant

    @cached_property
    def _inverse_diagonals(self) -> list[Tensor]:
        """For each level from fine to coarse, the approximate reciprocal of the Hessian's diagonal in its basis."""
        radial, tangential, _ = self.height_map.grid.get_cell_geometry(self.gradient.device)
        inverse_size_squared = (radial**-2 + tangential**-2) / 2
        shading_weight = (
            _average_to_dual_grid(self.albedo_smoothness_weight) * self.shading_jacobian.square().sum(0) / 2
        )
        smoothness_weight = _average_to_dual_grid(self.curvature_weight) + shading_weight
        smoothness_weight = smoothness_weight * (radial / tangential + tangential / radial) / 2

        # The terms in the height and in its first and second derivatives scale differently with the spacing.
        height_term = _average_to_dual_grid(self.hessian[0, 0])
        slope_term = _average_to_dual_grid((self.hessian[1, 1] + self.hessian[2, 2]) * inverse_size_squared)
        curvature_term = _average_to_dual_grid(smoothness_weight * inverse_size_squared)
        inverse_diagonals = [1 / (0.25 * height_term + slope_term + 8 * curvature_term)]
        while len(height_term) > _COARSEST_LEVEL_SIZE and len(height_term) % 2:
            height_term = _restrict_to_coarse(height_term)
            slope_term = _restrict_to_coarse(slope_term) / 4
            curvature_term = _restrict_to_coarse(curvature_term) / 16
            inverse_diagonals.append(1 / (0.25 * height_term + 0.35 * slope_term + 3 * curvature_term))
        return inverse_diagonals

    def _apply_preconditioner(self, residual: Tensor, level: int = 0) -> Tensor:
        result = residual * self._inverse_diagonals[level]
        if level + 1 < len(self._inverse_diagonals):
            result += _interpolate_to_fine(self._apply_preconditioner(_restrict_to_coarse(residual), level + 1))
        return result


def _average_to_dual_grid(values: Tensor) -> Tensor:
    """Interpolate (m, m) values to the (m + 1, m + 1) nodes between and around them."""
    return compute_block_means(functional.pad(values[None], (1, 1, 1, 1), "replicate")[0])


def _interpolate_to_fine(values: Tensor) -> Tensor:
    """Subdivide the (m, m) coefficients of a cubic B-spline into (2m - 1, 2m - 1)."""
    for _ in range(2):
        padded = functional.pad(values, (0, 0, 1, 1))
        fine = values.new_empty(2 * values.shape[0] - 1, values.shape[1])
        fine[::2] = torch.add(padded[:-2] + padded[2:], values, alpha=6) / 8
        fine[1::2] = torch.lerp(values[:-1], values[1:], 0.5)
        values = fine.T
    return values


def _restrict_to_coarse(values: Tensor) -> Tensor:
    """Apply the adjoint of `_interpolate_to_fine`."""
    for _ in range(2):
        even, odd = functional.pad(values[::2], (0, 0, 1, 1)), functional.pad(values[1::2], (0, 0, 1, 1))
        coarse = torch.add(even[:-2] + even[2:], even[1:-1], alpha=6)
        values = coarse.add_(odd[:-1] + odd[1:], alpha=4).div_(8).T
    return values
