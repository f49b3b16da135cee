"""Lower bounds on a reconstruction's uncertainty, which hold in air and outside the solved box too."""

import math

import numpy as np
import torch
from torch import Tensor

from sciray.xray import diagnostics
from sciray.xray.fdk import backproject_weighted
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.pwls import compute_reference_attenuation
from sciray.xray.resample import compute_cell_means, interpolate_volume
from sciray.xray.scan import Scan

_FEATURE_RADIUS_PIXELS = 2
_MAX_VIEW_COUNT = 128
_COVERAGE_CELLS_PER_AXIS = 24


def compute_noise_floor(scan: Scan, reference_attenuation: float) -> float:
    """Return the standard deviation, in 1/mm, of a voxel of air that every view sees.

    It is the contrast that total variation removes from a small sphere: noise / (radius^2 * sqrt(rays per area)).
    `reference_attenuation`, in 1/mm, bounds it from below for noise-free data.
    """
    geometry = scan.geometry
    effective_length = _FEATURE_RADIUS_PIXELS**2 * geometry.resolution * math.sqrt(len(geometry))
    return max(diagnostics.estimate_air_noise(scan) / effective_length, 1e-4 * reference_attenuation)


def resample_uncertainty(
    uncertainty: Tensor, attenuation: Tensor, grid: Grid, target: Grid, geometry: Geometry
) -> Tensor:
    """Return the standard deviation in 1/mm on `target`, which may extend beyond the solved `grid`.

    The lower bound is the uncertainty of air, divided by the square root of the fraction of the views of `geometry`
    that see a voxel. Where no view does, it is the object's reference attenuation.
    """
    view_fraction = _compute_view_fraction(geometry, target, uncertainty.device)
    lower_bound = uncertainty.min().clamp(min=1e-12) / view_fraction.sqrt()
    return torch.maximum(
        compute_cell_means(uncertainty, grid, target), lower_bound.clamp(max=compute_reference_attenuation(attenuation))
    )


def _compute_view_fraction(geometry: Geometry, target: Grid, device: torch.device) -> Tensor:
    """Return the approximate fraction of the views whose detector each voxel of `target` projects onto."""
    field_of_view = min(geometry.shape) * geometry.resolution
    cell_size = max(field_of_view / _COVERAGE_CELLS_PER_AXIS, float(target.spacing.min()))
    cells = target.with_voxel_size(cell_size)
    cells = cells.to_subgrid(np.array([(-1, -1, -1), np.add(cells.shape, 1)]))
    binning = max(min(geometry.shape) // (2 * _COVERAGE_CELLS_PER_AXIS), 1)
    sampled = geometry[:: math.ceil(len(geometry) / _MAX_VIEW_COUNT)].bin_pixels(binning)
    total = backproject_weighted(torch.ones(len(sampled), *sampled.shape, device=device), sampled, cells)
    return interpolate_volume((total / float(np.square(sampled.magnification).sum())).clamp(max=1), cells, target)
