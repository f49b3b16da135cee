"""A coarse reconstruction, reprojected and compared with held-out rays.

The projections are blurred and subsampled until a grid of a few dozen voxels across can represent them. One
non-negative least-squares fit then takes a fraction of a second, so that many geometries can be compared.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import drjit as dr
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sciray.kernels import bridge
from sciray.sampling import select_evenly
from sciray.xray import diagnostics
from sciray.xray.consistency_config import ConsistencyConfig
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array, Grid
from sciray.xray.projector import Rays, backproject_rays, compute_detector_rays, project_rays, project_views
from sciray.xray.scan import Scan


@dataclass(frozen=True, eq=False)
class CoarseScan:
    """Blurred, subsampled projections. They are independent of the geometry that they are tested against."""

    projections: Array
    """(views, rows, columns) line integrals of every view. NaN where too few pixels were finite."""
    binning_factors: tuple[float, float]
    """Height and width of a coarse pixel, in the scan's pixels."""
    noise: Array
    """(views, rows, columns) standard deviation of the photon noise."""
    is_excluded: NDArray[np.bool_]
    """(views,) whether a view is an outlier, which is not fitted."""
    config: ConsistencyConfig
    """The thresholds of every fit and decision that is derived from this scan."""

    @classmethod
    def from_scan(cls, scan: Scan, config: ConsistencyConfig, side: int | None = None) -> Self:
        """`side` is the number of coarse pixels across a square detector. The default is that of `config`."""
        side = side or config.reprojection.coarse_side
        shape = scan.geometry.shape
        extent = _compute_pixel_pitch(scan.geometry) * shape
        pixel_size = max(math.sqrt(extent.prod()) / side, extent.max() / (1.5 * side))
        min_counts = np.minimum(np.array(shape) // 8, 3).clip(1)
        max_counts = np.maximum(np.array(shape) - 1, 1)
        row_count, column_count = np.clip(np.rint(extent / pixel_size) - 1, min_counts, max_counts).astype(int)
        row_filter = _compute_filter(shape[0], row_count, config.reprojection.blur_sigma)
        column_filter = _compute_filter(shape[1], column_count, config.reprojection.blur_sigma)
        min_weight = config.reprojection.min_finite_weight
        projections = np.array([_filter_view(view, row_filter, column_filter, min_weight) for view in scan.projections])

        noise_gain = np.outer(np.linalg.norm(row_filter, axis=1), np.linalg.norm(column_filter, axis=1))
        # Air that was clipped to 0, or simulated, has no noise.
        noisy_fraction = np.mean(diagnostics.sample_views(scan, 8).projections != 0)
        air_noise = diagnostics.estimate_air_noise(scan) * math.sqrt(noisy_fraction)
        exponent = diagnostics.estimate_photon_scale(scan) * np.nan_to_num(projections).clip(0) / 2
        noise = air_noise * noise_gain * np.exp(exponent.clip(max=10))
        binning_factors = (shape[0] / (row_count + 1), shape[1] / (column_count + 1))
        return cls(projections, binning_factors, noise, np.zeros(len(projections), bool), config)

    def exclude_views(self, is_excluded: NDArray[np.bool_]) -> Self:
        return replace(self, is_excluded=is_excluded)

    @cached_property
    def fitted_views(self) -> NDArray[np.integer]:
        """Indices of an evenly spaced subset of the views that are not excluded."""
        views = np.flatnonzero(~self.is_excluded)
        return views[select_evenly(len(views), self.config.reprojection.max_view_count)]

    def convert_geometry(self, geometry: Geometry) -> Geometry:
        """Return the scan's `geometry` with coarse pixels."""
        return replace(
            geometry,
            row_steps=geometry.row_steps * self.binning_factors[0],
            column_steps=geometry.column_steps * self.binning_factors[1],
            shape=self.projections.shape[1:],
        )

    @cached_property
    def measured(self) -> Array:
        """(fitted views, rows, columns) line integrals."""
        return self.projections[self.fitted_views]

    @cached_property
    def noise_variance(self) -> float:
        """The mean over the fitted views."""
        return compute_rms(self.noise[self.fitted_views]) ** 2

    @cached_property
    def is_held_out(self) -> NDArray[np.bool_]:
        """(fitted views, rows, columns) random square blocks of finite pixels, on a grid that shifts between views."""
        config = self.config.reprojection
        is_block_held_out = np.random.default_rng(0).random(self.measured.shape) < config.held_out_fraction
        views = np.arange(len(self.measured))[:, None, None]
        shifts = views % config.held_out_block_side
        block_rows, block_columns = (
            (indices + shifts) // config.held_out_block_side for indices in np.indices(self.measured.shape[1:])
        )
        return is_block_held_out[views, block_rows, block_columns] & np.isfinite(self.measured)

    @cached_property
    def is_training(self) -> NDArray[np.bool_]:
        return ~self.is_held_out & np.isfinite(self.measured)


@dataclass(frozen=True, eq=False)
class Reprojection:
    """The fit of a coarse scan in one geometry."""

    scan: CoarseScan
    geometry: Geometry
    """All views, with the scan's own pixels."""
    grid: Grid
    attenuation: Tensor
    predicted: Array
    """(fitted views, rows, columns) line integrals."""

    @property
    def config(self) -> ConsistencyConfig:
        return self.scan.config

    @cached_property
    def differences(self) -> Array:
        """(fitted views, rows, columns) predicted minus measured line integrals; 0 where nothing was measured."""
        return np.nan_to_num(self.predicted - self.scan.measured)

    @cached_property
    def residual(self) -> float:
        """RMS of the differences on the held-out rays."""
        return compute_rms(self.differences[self.scan.is_held_out])

    @cached_property
    def training_residual(self) -> float:
        return compute_rms(self.differences[self.scan.is_training])

    def predict_all_views(self) -> Array:
        """Return (views, rows, columns) line integrals, also of the views that were not fitted."""
        if len(self.predicted) == len(self.geometry):
            return self.predicted
        return project_views(self.attenuation, self.grid, self.scan.convert_geometry(self.geometry)).cpu().numpy()


def compute_rms(values: Array) -> float:
    return math.sqrt(float(np.square(values, dtype=float).sum()) / max(values.size, 1))


def _compute_pixel_pitch(geometry: Geometry) -> Array:
    """Return a pixel's height and width in the first view, mm."""
    return np.linalg.norm([geometry.row_steps[0], geometry.column_steps[0]], axis=1)


def _filter_view(view: Array, row_filter: Array, column_filter: Array, min_weight: float) -> Array:
    """Return the weighted means of the finite pixels, or NaN where their weights sum to `min_weight` or less."""
    with np.errstate(invalid="ignore"):
        if np.isfinite(means := row_filter @ view @ column_filter.T).all():
            return means
    is_finite = np.isfinite(view)
    weights = row_filter @ is_finite.astype(np.float32) @ column_filter.T
    sums = row_filter @ np.where(is_finite, view, 0) @ column_filter.T
    return sums / np.where(weights > min_weight, weights, np.nan)


def _compute_filter(pixel_count: int, coarse_count: int, sigma: float) -> Array:
    """Return (coarse_count, pixel_count) Gaussian weights. Those that the border truncates keep their centroid."""
    positions = (np.arange(pixel_count) + 0.5) * (coarse_count + 1) / pixel_count
    offsets = positions - (np.arange(coarse_count)[:, None] + 1)
    weights = np.exp(-((offsets / sigma) ** 2) / 2) * (np.abs(offsets) < 4 * sigma)
    if pixel_count > 1:
        first_moment, second_moment = ((weights * offsets**power).sum(1, keepdims=True) for power in (1, 2))
        weights *= 1 - offsets * first_moment / second_moment
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _create_grid(scan: CoarseScan, geometry: Geometry) -> Grid:
    """Return a grid with voxels of a coarse pixel's size, which covers all that may attenuate the fitted rays."""
    config, magnification = scan.config.reprojection, geometry.magnification.mean()
    noise = math.sqrt(scan.noise_variance)
    relative_radius = diagnostics.estimate_relative_radius(Scan(scan.measured, geometry), noise)
    box = diagnostics.compute_search_box(geometry, min(relative_radius, config.max_relative_radius))
    pitch = _compute_pixel_pitch(geometry) / magnification
    extent, spacing = box.spacing * box.shape, pitch[[1, 1, 0] if geometry.is_upright else [0, 0, 1]]
    # The corners of a rolled detector extend beyond the midpoints of its edges.
    axial_extents = np.abs(np.array([geometry.row_steps[0], geometry.column_steps[0]]) @ box.axes[2]) * geometry.shape
    extent[2] += axial_extents.min() / magnification
    spacing *= max(np.prod(extent / spacing) / config.max_voxel_count, 1) ** (1 / 3)
    # Multiples of 4 give few distinct shapes, so the kernels are not traced again for each geometry.
    shape = np.ceil((extent / spacing + 1) / 4).astype(int) * 4
    steps = box.axes * spacing[:, None]
    return Grid(tuple(shape.tolist()), box.centre - (shape - 1) / 2 @ steps, steps)


def _halve_grid(grid: Grid) -> Grid:
    return Grid(tuple(size // 2 for size in grid.shape), grid.positions(np.full(3, 0.5)), 2 * grid.steps)


@contextmanager
def use_one_kernel_thread() -> Iterator[None]:
    """Run Dr.Jit on one thread. These launches are too small to divide, and one thread makes the sums reproducible."""
    thread_count = dr.thread_count()
    dr.sync_thread()
    dr.set_thread_count(1)
    try:
        yield
    finally:
        dr.sync_thread()
        dr.set_thread_count(thread_count)


def reproject_scan(scan: CoarseScan, geometry: Geometry, grid: Grid | None = None) -> Reprojection:
    """Minimise |A x - p|^2 over x >= 0 on the training rays, by ordered subsets with Nesterov momentum.

    Reference: Kim, Ramani and Fessler, IEEE Transactions on Medical Imaging 34(1), 2015.

    Args:
        scan: the line integrals p.
        geometry: all views, with the scan's own pixels.
        grid: that of x. Similar geometries are best compared on one grid. The default covers the field of view.
    """
    config = scan.config.reprojection
    # These launches are too small to gain from a GPU, whose atomic sums would let two processes decide differently.
    device = torch.device("cpu") if dr.has_backend(dr.JitBackend.LLVM) else bridge.get_default_device()
    coarse_geometry = scan.convert_geometry(geometry[scan.fitted_views])
    grid = grid or _create_grid(scan, coarse_geometry)
    view_count, row_count, column_count = scan.measured.shape
    subset_count = min(config.max_subset_count, max(view_count // 10, 1))
    interleaved = np.arange(math.ceil(view_count / subset_count) * subset_count).reshape(-1, subset_count).T
    subset_views = np.argsort(coarse_geometry.orbit.angles)[interleaved % view_count]

    def upload_subsets(stack: NDArray) -> Tensor:
        return torch.as_tensor(stack[subset_views].swapaxes(2, 3).reshape(subset_count, -1), device=device).float()

    with bridge.use_one_torch_thread():
        problem = _LeastSquaresProblem(
            upload_subsets(np.nan_to_num(scan.measured)), upload_subsets(scan.is_training), config.min_curvature
        )
        rays = compute_detector_rays(coarse_geometry[subset_views.ravel()], grid, device)
        # A first level of large voxels fills the regions that few rays cross smoothly, without streaks.
        initial_grid = _halve_grid(grid)
        # The wide grid of a truncated or half-fan scan converges more slowly.
        step_count = int(np.clip(3 * max(grid.shape) - 64, *config.initial_step_count_range))
        volume = torch.zeros(initial_grid.shape, device=device)
        volume = problem.solve_volume(
            volume, rays.convert_to_grid(grid, initial_grid), step_count, config.initial_smoothing
        )
        volume = functional.interpolate(volume[None, None], grid.shape, mode="trilinear")[0, 0]
        volume = problem.solve_volume(volume, rays, config.step_count)
        line_integrals = torch.stack([project_rays(volume, subset) for subset in _split_rays(rays, subset_count)]).cpu()

    predicted = np.empty_like(scan.measured)
    predicted[subset_views] = (
        line_integrals.numpy().reshape(*subset_views.shape, column_count, row_count).swapaxes(2, 3)
    )
    return Reprojection(scan, geometry, grid, volume, predicted)


@dataclass(frozen=True, eq=False)
class _LeastSquaresProblem:
    measured: Tensor
    """(subsets, rays in a subset) line integrals."""
    weights: Tensor
    """The same shape: 1 for a training ray, else 0."""
    min_curvature: float

    def solve_volume(self, volume: Tensor, rays: Rays, step_count: int, smoothing: float = 0.0) -> Tensor:
        """Return `volume` after `step_count` subset updates with a separable quadratic surrogate.

        `smoothing` weights a quadratic roughness penalty, relative to the largest curvature of the data term.
        """
        subset_count = len(self.measured)
        subsets = _split_rays(rays, subset_count)
        near, far = rays.intersect_box(volume.shape)
        lengths = (far - near).view_as(self.measured)
        curvatures = [backproject_rays(lengths[index], subset, volume.shape) for index, subset in enumerate(subsets)]
        curvature = torch.stack(curvatures).amax(0)
        penalty_weight = smoothing * curvature.max()
        step_sizes = 1 / (curvature.clamp(min=self.min_curvature * curvature.max()) + penalty_weight)
        extrapolated = volume
        for step in range(step_count):
            # The bit-reversed order keeps consecutive subsets far apart in angle.
            index = (0, 2, 1, 3)[step % 4] if subset_count == 4 else step % subset_count
            residuals = (project_rays(extrapolated, subsets[index]) - self.measured[index]) * self.weights[index]
            gradient = backproject_rays(residuals, subsets[index], volume.shape)
            if smoothing:
                local_mean = functional.avg_pool3d(functional.pad(extrapolated[None], (1,) * 6, "replicate"), 3, 1)[0]
                gradient = gradient + penalty_weight * (extrapolated - local_mean)
            previous, volume = volume, torch.addcmul(extrapolated, gradient, step_sizes, value=-1).clamp_(min=0)
            extrapolated = torch.lerp(previous, volume, 1 + step / (step + 3))
        return volume


def _split_rays(rays: Rays, subset_count: int) -> list[Rays]:
    chunks = zip(rays.origins.chunk(subset_count), rays.directions.chunk(subset_count), strict=True)
    return [Rays(origins, directions) for origins, directions in chunks]
