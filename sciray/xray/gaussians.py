"""An attenuation field that is a sum of 3-D Gaussians, with its projections and its voxelisation.

A pixel is the sum of the Gaussians' line integrals, as in R2-Gaussian (Zha et al., NeurIPS 2024).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import drjit as dr
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sciray.kernels.bridge import JitArray, to_vector, upload_async
from sciray.kernels.splat import CUTOFF_RADIUS, Footprint, SplatTarget, splat_gaussians
from sciray.xray.discrepancy import Discrepancy
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid

CELL_VARIANCE = 1 / 12
"""The variance of a box filter of width 1. A Gaussian blur by it approximates the mean over a pixel or voxel."""
_HALF_RESOLUTION_VARIANCE = 2.8
"""In pixels squared. A preview samples a Gaussian with a larger variance at every second pixel."""
_MAX_SUBVOXELS = 2**28
_SUBVOXELS_PER_SLAB = 2**24


@dataclass(frozen=True)
class Ellipsoids:
    """The means and covariances of N Gaussians, in a frame near the object, where float32 is precise enough."""

    frame: Grid
    """A grid of cubic voxels. Its indices are the coordinates, and its voxel size the unit, of the other fields."""
    means: Tensor
    """(N, 3)"""
    log_scales: Tensor
    """(N, 3) logarithms of the standard deviations along the principal axes."""
    quaternions: Tensor
    """(N, 4) w, x, y, z, not normalised. They rotate the principal axes into the frame."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.means, self.log_scales, self.quaternions

    def compute_projection_matrices(self, geometry: Geometry) -> Tensor:
        """Return (views, 12) row-major 3x4 matrices from the frame to homogeneous (row, column)."""
        matrices = geometry.compute_projection_matrices() @ self.frame.affine
        return upload_async(matrices.reshape(-1, 12), self.means)


@dataclass(frozen=True)
class Gaussians:
    """Additive Gaussians. It implements `result.XrayField`."""

    ellipsoids: Ellipsoids
    masses: Tensor
    """(N,) the volume integral of each Gaussian's attenuation, in the frame's unit squared."""

    @property
    def quantities(self) -> tuple[str, ...]:
        return ("attenuation",)

    def render_views(
        self, geometry: Geometry, *, blur: float = CELL_VARIANCE, cutoff_radius: float = CUTOFF_RADIUS
    ) -> Tensor:
        """Return (views, rows, columns) line integrals. `blur` is a variance in pixels squared."""
        target = SplatTarget(geometry.shape, _compute_detector_footprint, blur, cutoff_radius)
        return self._splat_views(target, geometry)

    def render_preview(self, geometry: Geometry) -> Tensor:
        """Return `render_views` to within about 0.03% of the peak, with wide Gaussians drawn at half resolution."""
        rows, columns = geometry.shape
        shape = max(rows, rows // 2 + 3), max(columns, columns // 2 + 3)
        target = SplatTarget(shape, _compute_preview_footprint, CELL_VARIANCE, channel_count=2)
        channels = self._splat_views(target, geometry)
        narrow, wide = channels[::2, :rows, :columns], channels[1::2]
        # Upsample by cubic B-spline subdivision along each axis, at half weight per axis to preserve the mass.
        for size in geometry.shape:
            previous, current, following = (wide[:, start : start + size // 2 + 1] for start in range(3))
            even, odd = (previous + 6 * current + following) / 16, (current + following) / 4
            wide = torch.stack([even, odd], 2).flatten(1, 2)[:, :size].mT
        return narrow + wide

    def render_hardened_views(self, geometry: Geometry, discrepancy: Discrepancy) -> Tensor:
        return discrepancy.apply_hardening(self.render_views(geometry))

    def _splat_views(self, target: SplatTarget, geometry: Geometry) -> Tensor:
        matrices = self.ellipsoids.compute_projection_matrices(geometry)
        return splat_gaussians(target, matrices, (*self.ellipsoids.tensors, self.masses[:, None]))

    def to_voxels(self, grid: Grid, *, blur: float = CELL_VARIANCE, cutoff_radius: float = CUTOFF_RADIUS) -> Tensor:
        """Return the attenuation in 1/mm at the voxel centres of `grid`. `blur` is a variance in voxels squared."""
        frame = self.ellipsoids.frame
        to_grid = np.column_stack([(frame.steps @ np.linalg.inv(grid.steps)).T, grid.to_indices(frame.origin)])
        mass_to_attenuation = float(frame.spacing[0] ** 2 / abs(np.linalg.det(grid.steps)))
        target = SplatTarget(grid.shape, _compute_volume_footprint, blur, cutoff_radius)
        parameters = (*self.ellipsoids.tensors, mass_to_attenuation * self.masses[:, None])
        return splat_gaussians(target, upload_async(to_grid.reshape(1, 12), self.masses), parameters)[0]

    def compute_cell_means(self, grid: Grid) -> Tensor:
        """Return the mean attenuation in 1/mm over each voxel, supersampled so that thin Gaussians do not alias."""
        factors = self._select_supersampling(grid)
        layers_per_slab = max(_SUBVOXELS_PER_SLAB // (int(factors.prod()) * math.prod(grid.shape[1:])), 1)
        means = self.masses.new_empty(grid.shape)
        for start in range(0, grid.shape[0], layers_per_slab):
            layer_count = min(layers_per_slab, grid.shape[0] - start)
            shape = tuple((factors * (layer_count, *grid.shape[1:])).tolist())
            origin = grid.positions(np.array([start, 0, 0]) + (0.5 / factors - 0.5))
            subvoxels = self.to_voxels(Grid(shape, origin, grid.steps / factors[:, None]))
            means[start : start + layer_count] = functional.avg_pool3d(subvoxels[None], factors.tolist())[0]
        return means

    def _select_supersampling(self, grid: Grid) -> np.ndarray:
        """Return (3,) subvoxels per voxel, for a spacing of twice the 10th percentile of the smallest scales."""
        min_log_scales = self.ellipsoids.log_scales.amin(1)
        thin_scale = min_log_scales.kthvalue(len(self.masses) // 10 + 1).values.exp().item()
        factors = np.ceil(grid.spacing / (2 * thin_scale * self.ellipsoids.frame.spacing[0]))
        excess = max(np.prod(factors) * grid.size / _MAX_SUBVOXELS, 1) ** (1 / 3)
        return np.maximum(factors // excess, 1).astype(int)

    def compute_quantity(self, quantity: str, grid: Grid, geometry: Geometry) -> Tensor:
        return self.compute_cell_means(grid)

    def compute_peak_attenuations(self) -> Tensor:
        """Return (N,) the attenuation of each Gaussian at its mean, in 1/mm."""
        volumes = (2 * math.pi) ** 1.5 * self.ellipsoids.log_scales.sum(1).exp()
        return self.masses / volumes / self.ellipsoids.frame.spacing[0]


class ProjectedEllipsoids(NamedTuple):
    """Gaussians on the detector, in pixels."""

    mean: list[JitArray]
    """Row and column."""
    covariance: list[list[JitArray]]
    """The rows of the lower triangle."""
    jacobian: list[JitArray]
    """The gradients of the row and of the column with respect to the position in the frame."""
    depth: JitArray
    """1 on the detector. It is 0 for a Gaussian behind the source or within its cutoff radius of the source's plane."""


def project_ellipsoids(columns: list[list[JitArray]], matrix: list[JitArray], blur: float) -> ProjectedEllipsoids:
    """Project the columns of `Ellipsoids.tensors` by a row-major 3x4 `matrix`, and add the variance `blur`.

    The projection is linearised at each mean. Its relative error is about the Gaussian's size over its distance from
    the source.
    """
    mean, log_scales, quaternion = columns
    matrix_rows, (scaled_row, scaled_column, depth) = _transform_point(mean, matrix)
    pixel = [scaled_row / depth, scaled_column / depth]
    depth_gradient = matrix_rows[2]
    jacobian = [(row - index * depth_gradient) / depth for row, index in zip(matrix_rows[:2], pixel, strict=True)]
    max_scale = dr.exp(dr.fmax(dr.fmax(log_scales[0], log_scales[1]), log_scales[2]))
    is_in_front = depth > CUTOFF_RADIUS * max_scale * dr.norm(depth_gradient)
    covariance = _transform_covariance(log_scales, quaternion, jacobian, blur)
    return ProjectedEllipsoids(pixel, covariance, jacobian, dr.select(is_in_front, depth, 0))


def _compute_detector_footprint(columns: list[list[JitArray]], matrix: list[JitArray], blur: float) -> Footprint:
    *ellipsoid_columns, (mass,) = columns
    projected = project_ellipsoids(ellipsoid_columns, matrix, blur)
    # The line integrals of a Gaussian sum to its mass over the cross-section of one pixel's rays at its position.
    pixels_per_area = dr.norm(dr.cross(*projected.jacobian))
    return Footprint(projected.mean, projected.covariance, dr.select(projected.depth > 0, mass * pixels_per_area, 0))


def _compute_preview_footprint(columns: list[list[JitArray]], matrix: list[JitArray], blur: float) -> Footprint:
    """Channel 1 has half the resolution and a margin of one pixel. It omits the variance of 1 that upsampling adds."""
    footprint = _compute_detector_footprint(columns, matrix, blur)
    (row_variance,), (cross_term, column_variance) = footprint.covariance
    limit = _HALF_RESOLUTION_VARIANCE
    is_wide = dr.fmin(row_variance, column_variance) > limit
    is_wide &= (row_variance - limit / 2) * (column_variance - limit / 2) > cross_term * cross_term
    scale = dr.select(is_wide, 0.5, 1.0)
    margin = upsampling_variance = dr.select(is_wide, 1.0, 0.0)
    covariance = [
        [(row_variance - upsampling_variance) * scale**2],
        [cross_term * scale**2, (column_variance - upsampling_variance) * scale**2],
    ]
    mean = [index * scale + margin for index in footprint.mean]
    return Footprint(mean, covariance, footprint.mass, dr.select(is_wide, 1, 0))


def _compute_volume_footprint(columns: list[list[JitArray]], matrix: list[JitArray], blur: float) -> Footprint:
    mean, log_scales, quaternion, (mass,) = columns
    matrix_rows, indices = _transform_point(mean, matrix)
    return Footprint(indices, _transform_covariance(log_scales, quaternion, matrix_rows, blur), mass)


def _transform_point(point: list[JitArray], matrix: list[JitArray]) -> tuple[list[JitArray], list[JitArray]]:
    """Return the rows of the linear part of a row-major 3x4 `matrix`, and its product with the homogeneous `point`."""
    array_type = type(point[0])
    rows = [to_vector([array_type(entry) for entry in matrix[start : start + 3]]) for start in (0, 4, 8)]
    return rows, [dr.dot(row, to_vector(point)) + shift for row, shift in zip(rows, matrix[3::4], strict=True)]


def _transform_covariance(
    log_scales: list[JitArray], quaternion: list[JitArray], jacobian: list[JitArray], blur: float
) -> list[list[JitArray]]:
    """Return the lower triangle of J R S^2 R^T J^T + blur I, for the rows `jacobian` of J."""
    real, axis = quaternion[0], to_vector(quaternion[1:])
    scales = dr.exp(to_vector(log_scales))
    normalization = 2 / dr.fma(real, real, dr.squared_norm(axis))
    # The rows of J R S: each row of J is rotated by the inverse quaternion, and scaled.
    cross_terms = [dr.cross(row, axis) * normalization for row in jacobian]
    factor = [
        (row + real * term + dr.cross(term, axis)) * scales for row, term in zip(jacobian, cross_terms, strict=True)
    ]
    return [
        [dr.dot(factor[i], factor[j]) + (blur if i == j else 0.0) for j in range(i + 1)] for i in range(len(factor))
    ]
