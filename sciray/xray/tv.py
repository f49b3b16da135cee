"""Coarse-to-fine PWLS reconstruction with total variation, on a grid that is cropped to the object's support.

`sciray.xray.pwls` states the objective. Each level starts from the interpolated solution of the previous one.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sciray.xray import diagnostics
from sciray.xray.grid import Grid, Volume
from sciray.xray.pwls import PwlsProblem, compute_reference_attenuation
from sciray.xray.resample import compute_cell_means, interpolate_volume
from sciray.xray.scan import Scan
from sciray.xray.solver_config import DEFAULT_TV_CONFIG, TvConfig
from sciray.xray.support import find_support

MAX_PIXELS = 2**25
"""Rays that fit in memory. A larger scan is binned."""


class Estimate(NamedTuple):
    """A reconstruction of the box that contains the object, on the compute device."""

    attenuation: Tensor
    """1/mm."""
    grid: Grid


def reconstruct_tv(
    scan: Scan, grid: Grid, device: torch.device, *, smoothing: float = 1.0, config: TvConfig = DEFAULT_TV_CONFIG
) -> Volume:
    """Return the attenuation on `grid`. `smoothing` is a factor on the regularisation weight."""
    max_voxels = config.max_voxel_fraction * get_default_max_voxels(device)
    weight = config.regularization_weight * smoothing
    warm_start = compute_warm_start(scan, reconstruct_coarse(scan, device, config), max_voxels, weight, config)
    problem = _create_level(scan, warm_start, max_voxels, config, is_finest_level=True)
    attenuation = _solve_level(problem, warm_start, config.level_step_count, weight)
    return Volume(compute_cell_means(attenuation, problem.grid, grid).cpu().numpy(), grid, scan.unit)


def reconstruct_coarse(scan: Scan, device: torch.device, config: TvConfig = DEFAULT_TV_CONFIG) -> Estimate:
    """Return a low-resolution reconstruction from a subset of the views, cropped to the object's support."""
    sampled_scan, box = diagnostics.sample_views(scan), diagnostics.estimate_search_box(scan)
    estimate = Estimate(torch.zeros(box.shape, device=device), box)
    # The second pass has smaller voxels, since it covers only the support from the first.
    for _ in range(2):
        grid = fit_grid(scan, estimate.grid, config.coarse_voxel_count, config)
        reference_attenuation = compute_reference_attenuation(estimate.attenuation)
        if not reference_attenuation:
            # Assume that the longest chord through the object is half as long as the box.
            reference_attenuation = 2 * scan.peak / float(np.max(grid.spacing * grid.shape))
        binned_scan = sampled_scan.bin_pixels(select_binning(sampled_scan, grid, config))
        problem = PwlsProblem.from_scan(binned_scan, grid, reference_attenuation, device, config=config)
        attenuation = _solve_level(problem, estimate, config.coarse_step_count, config.regularization_weight)
        estimate = _crop_to_support(attenuation, problem, scan)
    return estimate


def compute_warm_start(
    scan: Scan,
    coarse_estimate: Estimate,
    max_voxels: float,
    regularization_weight: float,
    config: TvConfig = DEFAULT_TV_CONFIG,
) -> Estimate:
    """Return the solution on the level that precedes a finest level of at most `max_voxels`."""
    voxel_count = fit_grid(scan, coarse_estimate.grid, max_voxels, config).size / config.warm_start_voxel_ratio
    return refine_estimate(
        scan, coarse_estimate, voxel_count, config.level_step_count, regularization_weight, config=config
    )


def refine_estimate(
    scan: Scan,
    estimate: Estimate,
    max_voxels: float,
    step_count: int,
    regularization_weight: float,
    *,
    is_finest_level: bool = False,
    config: TvConfig = DEFAULT_TV_CONFIG,
) -> Estimate:
    """Return the solution on a finer grid in the box of `estimate`, cropped so that the next level can be finer."""
    problem = _create_level(scan, estimate, max_voxels, config, is_finest_level=is_finest_level)
    return _crop_to_support(_solve_level(problem, estimate, step_count, regularization_weight), problem, scan)


def _create_level(
    scan: Scan, estimate: Estimate, max_voxels: float, config: TvConfig, *, is_finest_level: bool
) -> PwlsProblem:
    grid = fit_grid(scan, estimate.grid, max_voxels, config)
    return PwlsProblem.from_scan(
        scan.bin_pixels(select_binning(scan, grid, config)),
        grid,
        compute_reference_attenuation(estimate.attenuation),
        estimate.attenuation.device,
        is_finest_level=is_finest_level,
        config=config,
    )


def _solve_level(problem: PwlsProblem, estimate: Estimate, step_count: int, regularization_weight: float) -> Tensor:
    initial_attenuation = interpolate_volume(estimate.attenuation, estimate.grid, problem.grid)
    return problem.solve_volume(initial_attenuation, step_count, regularization_weight)


def _crop_to_support(attenuation: Tensor, problem: PwlsProblem, scan: Scan) -> Estimate:
    bounds = find_support(attenuation, problem.grid, problem.scan, scan, problem.config.support)
    slices = tuple(slice(start, stop) for start, stop in bounds.T)
    return Estimate(attenuation[slices].contiguous(), problem.grid.to_subgrid(bounds))


def compute_directional_tv_weight(
    scan: Scan, reference_attenuation: float, smoothing: float, config: TvConfig = DEFAULT_TV_CONFIG
) -> float:
    """Return the regularisation weight for directional TV, before `config.regularization_scale`.

    It exceeds that of isotropic TV at a low dose, where the directional metric mistakes noise for edges.

    Args:
        scan: binned as it is fitted.
        reference_attenuation: 1/mm.
        smoothing: the user's factor on the weight.
        config: the solver's constants.
    """
    line_integrals = torch.as_tensor(diagnostics.sample_views(scan, 8).projections).nan_to_num(0, 0, 0).clamp(min=0)
    exponent = diagnostics.estimate_photon_scale(scan) * compute_reference_attenuation(line_integrals) / 2
    ray_noise = diagnostics.estimate_air_noise(scan) * math.exp(exponent)
    voxel_noise = ray_noise / (reference_attenuation * scan.geometry.resolution * math.sqrt(len(scan.geometry)))
    low_dose_factor = max(voxel_noise / config.low_dose_noise, 1) ** config.low_dose_exponent
    return config.regularization_weight * smoothing * low_dose_factor


def get_default_max_voxels(device: torch.device) -> int:
    return 40_000_000 if device.type == "cuda" else 6_500_000


def fit_grid(scan: Scan, box: Grid, max_voxels: float, config: TvConfig = DEFAULT_TV_CONFIG) -> Grid:
    """Return the grid over `box` with the smallest voxels that the detector resolves and `max_voxels` allows."""
    extent = np.sort(box.spacing * box.shape)[::-1]
    # An axis that is shorter than a voxel still has one layer, so the limit must also hold for the 1 or 2 longest axes.
    size_limit = max(float(np.prod(extent[:count]) / max_voxels) ** (1 / count) for count in (1, 2, 3))
    return box.with_voxel_size(max(size_limit, config.min_voxel_size * scan.geometry.resolution))


def compute_min_binning(scan: Scan) -> int:
    """Return the smallest binning factor at which the scan has about `MAX_PIXELS` or fewer."""
    return min(math.ceil(math.sqrt(scan.projections.size / MAX_PIXELS)), *scan.geometry.shape)


def select_binning(scan: Scan, grid: Grid, config: TvConfig = DEFAULT_TV_CONFIG) -> int:
    """Return the binning factor that matches the pixels to the voxels of `grid`, or a larger one if memory requires."""
    matching_factor = int(config.max_binned_pixel_size * grid.spacing[0] / scan.geometry.resolution)
    return min(max(matching_factor, compute_min_binning(scan)), *scan.geometry.shape)
