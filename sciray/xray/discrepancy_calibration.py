"""Self-calibration of beam hardening and scatter from the scan alone.

The scatter weights are a non-negative least-squares fit to the intensity in the air around the object. Beam hardening
makes the views inconsistent, whereas ideal line integrals are all projections of one non-negative volume. So the
calibration minimises, over a coarse volume x >= 0 and the spectral variance v,

    sum_i w_i ([A x]_i - c_i(v))^2 / 2,

where c(v) are the projections after the correction for v, low-pass filtered and rescaled to the measured ones. The
correction is linearised in v, and the coefficient of that term is solved for in closed form at every gradient step.
"""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn import functional

from sciray.xray import diagnostics, images, tv
from sciray.xray.discrepancy import SCATTER_WIDTHS, Discrepancy, DiscrepancyMode, compute_scatter_basis
from sciray.xray.grid import Grid
from sciray.xray.projector import backproject_rays, compute_detector_rays, project_rays, project_views
from sciray.xray.pwls import ProjectedMomentum, compute_data_curvature, compute_data_term
from sciray.xray.resample import interpolate_volume
from sciray.xray.scan import Scan
from sciray.xray.solver_config import DEFAULT_SOLVER_CONFIG, CtSolverConfig, DiscrepancyConfig

logger = logging.getLogger(__name__)


class DiscrepancyFit(NamedTuple):
    discrepancy: Discrepancy
    explained_fraction: float
    """The relative decrease of the data term that its correction gives, from 0 to 1."""


def select_discrepancy(
    scan: Scan, coarse_estimate: tv.Estimate, mode: DiscrepancyMode, config: CtSolverConfig = DEFAULT_SOLVER_CONFIG
) -> Discrepancy | None:
    """Return the discrepancy to model, or None, and log the evidence for the decision."""
    if mode == "off":
        return None
    thresholds = config.discrepancy
    if mode == "auto":
        extent_pixels = _measure_dense_extent(coarse_estimate, thresholds) / scan.geometry.resolution
        if extent_pixels < thresholds.min_extent_pixels:
            logger.info(
                "The object covers too few pixels (%d, under %d) to distinguish beam hardening from discretisation "
                "error: not modelled.",
                extent_pixels,
                thresholds.min_extent_pixels,
            )
            return None
    fit = calibrate_discrepancy(scan, coarse_estimate, config)
    is_modeled = mode == "on" or fit.explained_fraction > thresholds.min_explained_fraction
    logger.info(
        "Beam hardening and scatter explain %.0f%% of the views' inconsistency: %s.",
        100 * fit.explained_fraction,
        "modelled" if is_modeled else "not modelled",
    )
    return fit.discrepancy if is_modeled else None


def _measure_dense_extent(estimate: tv.Estimate, config: DiscrepancyConfig) -> float:
    """Return the largest extent, in mm, of the parts that attenuate enough to harden the beam.

    A faint surrounding enlarges the box, but it does not help to distinguish hardening from discretisation error.
    """
    extents = [0.0]
    for axis in range(3):
        silhouette = estimate.attenuation.sum(axis)
        if len(indices := (silhouette > config.min_dense_fraction * silhouette.max()).nonzero()):
            extents.append(float((indices.amax(0) - indices.amin(0)).max() + 1))
    return max(extents) * float(estimate.grid.spacing[0])


def calibrate_discrepancy(
    scan: Scan, coarse_estimate: tv.Estimate, config: CtSolverConfig = DEFAULT_SOLVER_CONFIG
) -> DiscrepancyFit:
    """Estimate the scatter and then the beam hardening of `scan`, starting from a reconstruction of it."""
    calibration = config.discrepancy
    grid = tv.fit_grid(scan, coarse_estimate.grid, calibration.voxel_count, config.tv)
    # The correction is not linear, so it is applied to smaller pixels than the volume is fitted to.
    scan = diagnostics.sample_views(scan).bin_pixels(max(tv.select_binning(scan, grid, config.tv) // 2, 1))
    measured = images.fill_invalid_pixels(torch.as_tensor(scan.projections, device=coarse_estimate.attenuation.device))
    reprojected = project_views(coarse_estimate.attenuation, coarse_estimate.grid, scan.geometry)
    scatter = _fit_scatter_weights(measured, reprojected < calibration.air_peak_fraction * scan.peak, calibration)
    primary = Discrepancy(0, scatter).remove_scatter(measured)

    initial_attenuation = interpolate_volume(coarse_estimate.attenuation, coarse_estimate.grid, grid)
    problem = _ConsistencyProblem(scan, measured, grid, initial_attenuation, config)
    uncorrected = problem.compute_target(measured)
    problem.fit_volume(uncorrected, calibration.initial_step_count)

    def create_discrepancy(variance: float) -> Discrepancy:
        # A uniform distribution of half-width h has the variance h^2 / 3.
        return Discrepancy(math.sqrt(3 * variance), scatter)

    def compute_corrected_target(variance: float) -> Tensor:
        return problem.compute_target(create_discrepancy(variance).remove_hardening(primary))

    variance, variance_step = 0.0, calibration.variance_step
    for step_count in calibration.linearization_step_counts:
        target = compute_corrected_target(variance)
        direction = compute_corrected_target(variance + variance_step) - target
        corrected_fit = problem.fit_volume(target, step_count, direction)
        variance = min(max(variance + corrected_fit.coefficient * variance_step, 0), calibration.max_variance)
    # The baseline is fitted last, so that the gain from further steps is not attributed to the correction.
    baseline_fit = problem.fit_volume(uncorrected, calibration.baseline_step_count)
    floor = problem.data_term_floor
    explained_fraction = max(1 - (corrected_fit.data_term + floor) / (baseline_fit.data_term + floor), 0)
    return DiscrepancyFit(create_discrepancy(variance), explained_fraction)


def _fit_scatter_weights(measured: Tensor, is_air: Tensor, config: DiscrepancyConfig) -> tuple[float, ...]:
    """Return the kernel weights that best explain the intensity in air. Each view has a free constant air level."""
    is_air = functional.max_pool2d(1 - is_air.float(), 5, 1, 2) == 0
    if is_air.float().mean() < config.min_air_fraction:
        return (0.0,) * len(SCATTER_WIDTHS)
    terms = torch.cat([compute_scatter_basis(measured), torch.exp(-measured)[None]]) * is_air
    terms -= terms.sum((2, 3), keepdim=True) / is_air.sum((1, 2), keepdim=True).clamp(min=1)
    *basis, intensity = terms[:, is_air].double().cpu().numpy()
    return tuple(nnls(np.transpose(basis), intensity)[0].tolist())


class _VolumeFit(NamedTuple):
    data_term: float
    coefficient: float
    """Of the direction that was added to the target."""


class _ConsistencyProblem:
    """Weighted least squares over a non-negative volume that is too coarse to fit inconsistent views."""

    def __init__(self, scan: Scan, measured: Tensor, grid: Grid, attenuation: Tensor, config: CtSolverConfig) -> None:
        margin = config.discrepancy.margin
        self.volume = functional.pad(attenuation, (margin,) * 6)
        self.shape = tuple(self.volume.shape)
        padded_grid = Grid(self.shape, grid.positions(np.full(3, -margin)), grid.steps)
        self.binning = tv.select_binning(scan, grid, config.tv)
        geometry = scan.geometry.bin_pixels(self.binning)
        self.blur_pixels = config.discrepancy.blur * float(grid.spacing[0]) / geometry.resolution

        # The blur is one-sided near the detector's border, which would appear as inconsistency.
        rows, columns = geometry.shape
        row_border, column_border = (min(math.ceil(1.5 * self.blur_pixels), size // 4) for size in geometry.shape)
        is_interior = torch.zeros(len(geometry), rows, columns, dtype=torch.bool, device=measured.device)
        is_interior[:, row_border : rows - row_border, column_border : columns - column_border] = True
        rays = compute_detector_rays(geometry, padded_grid, measured.device)
        t_near, t_far = rays.intersect_box(self.shape)
        self.ray_indices = ((t_far > t_near) & is_interior.mT.flatten()).nonzero()[:, 0]
        self.rays = rays[self.ray_indices]

        self.measured = self._filter_projections(measured)
        self.weights = torch.exp(-diagnostics.estimate_photon_scale(scan) * self.measured / 2)
        negligible_residuals = config.discrepancy.negligible_inconsistency * self.measured
        self.data_term_floor = float(compute_data_term(negligible_residuals, self.weights))
        curvature = compute_data_curvature(self.rays, self.weights, self.shape)
        self.step_sizes = torch.where(curvature > 0, 1 / curvature, 0)
        self.optimizer = ProjectedMomentum([self.volume], momentum=config.tv.momentum)

    def _filter_projections(self, projections: Tensor) -> Tensor:
        binned = functional.avg_pool2d(projections, self.binning)
        return images.blur_images(binned, self.blur_pixels, self.blur_pixels).mT.flatten()[self.ray_indices]

    def compute_target(self, projections: Tensor) -> Tensor:
        """Return (rays,) filtered `projections`, scaled to the measured ones so that a smaller scale gains nothing."""
        filtered, weighted = self._filter_projections(projections), self.weights * self.measured
        return filtered * (weighted @ self.measured) / (weighted @ filtered)

    def fit_volume(self, target: Tensor, step_count: int, direction: Tensor | None = None) -> _VolumeFit:
        """Continue to fit the volume, to `target` plus the best multiple of `direction`, both (rays,)."""
        coefficient = target.new_zeros(())
        for _ in range(step_count):
            residuals = project_rays(self.volume, self.rays) - target
            if direction is not None:
                coefficient = (self.weights * direction) @ residuals / (self.weights @ direction.square())
                residuals -= coefficient * direction
            self.volume.grad = self.step_sizes * backproject_rays(self.weights * residuals, self.rays, self.shape)
            self.optimizer.step()
        return _VolumeFit(float(compute_data_term(residuals, self.weights)), float(coefficient))
