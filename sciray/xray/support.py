"""The support of the object: the voxels outside which the measured rays contain only noise.

Per-pixel thresholds give a first mask, which contains everything of high contrast. The rays that do not intersect it
should measure zero. They are averaged over neighbouring pixels and over all views, by back-projection at several voxel
sizes, and the mask grows wherever that mean is significant, until none is.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sciray.errors import UserError
from sciray.xray import diagnostics
from sciray.xray.fdk import backproject_weighted
from sciray.xray.grid import Grid
from sciray.xray.measurements import Measurements
from sciray.xray.projector import backproject_rays, project_rays
from sciray.xray.scan import Scan
from sciray.xray.solver_config import DEFAULT_SUPPORT_CONFIG, SupportConfig

type Bounds = NDArray[np.integer]
"""(2, 3) the first voxel index of a box and one past its last, for each axis."""


def find_support(
    attenuation: Tensor, grid: Grid, fitted_scan: Scan, full_scan: Scan, config: SupportConfig = DEFAULT_SUPPORT_CONFIG
) -> Bounds:
    """Return the box within `grid` that contains the object, with a margin.

    Args:
        attenuation: a reconstruction on `grid`, 1/mm.
        grid: cubic voxels.
        fitted_scan: the views that it was fitted to, with pixels about as large as the voxels.
        full_scan: all views, at any binning.
        config: the thresholds.
    """
    is_in_hull, is_in_box = _find_high_contrast_voxels(attenuation, grid, fitted_scan, config)
    is_faint = find_faint_voxels(is_in_hull & is_in_box, grid, full_scan, config)
    bounds = _compute_bounds(is_in_box | is_faint)
    if bounds is None:
        raise UserError(
            "the coarse reconstruction is empty: no voxel's rays have a mean line integral above the noise "
            f"(peak line integral {full_scan.peak:.3g}, noise {diagnostics.estimate_air_noise(full_scan):.3g}, "
            f"`axis_column={diagnostics.compute_axis_pixel(full_scan.geometry)[1]:.1f}`). "
            "Check the image type, the flat field and the geometry."
        )
    return bounds


def _find_high_contrast_voxels(
    attenuation: Tensor, grid: Grid, scan: Scan, config: SupportConfig
) -> tuple[Tensor, Tensor]:
    """Return masks of the visual hull, by a per-pixel threshold, and of the box around the attenuation within it."""
    pixels = torch.as_tensor(scan.projections, device=attenuation.device)
    noise = diagnostics.estimate_air_noise(scan)
    threshold = max(config.air_noise_factor * noise, config.air_peak_fraction * scan.peak)
    # Mask voxels that project onto air in many views: the solver accumulates model error there.
    is_air = functional.max_pool2d(pixels.nan_to_num(0, 0, 0), 3, 1, 1) <= threshold
    air_votes = torch.where(pixels.isfinite(), is_air.float() - config.max_air_view_fraction, 0)
    is_in_hull = backproject_weighted(air_votes, scan.geometry, grid) < 0
    masked, is_in_box = attenuation * is_in_hull, torch.zeros_like(is_in_hull)
    silhouettes = [masked.sum(axis, keepdim=True) * float(grid.spacing[0]) > 2 * threshold for axis in range(3)]
    ranges = []
    for axis in range(3):
        first, second = (silhouettes[other].movedim(axis, 0).flatten(1).any(1) for other in range(3) if other != axis)
        layers = (first | second).nonzero()
        ranges.append(slice(max(int(layers.min()) - 1, 0), int(layers.max()) + 2) if len(layers) else slice(0))
    is_in_box[tuple(ranges)] = True
    return is_in_hull, is_in_box


def _compute_bounds(mask: Tensor) -> Bounds | None:
    if not mask.any():
        return None
    layers = [mask.movedim(axis, 0).flatten(1).any(1).nonzero() for axis in range(3)]
    return np.transpose([(int(indices.min()), int(indices.max()) + 1) for indices in layers])


def find_faint_voxels(
    is_known: Tensor, grid: Grid, scan: Scan, config: SupportConfig = DEFAULT_SUPPORT_CONFIG
) -> Tensor:
    """Return the voxels to add to the mask `is_known` on `grid`, so that the rays outside both contain only noise.

    The result includes a margin, which may overlap `is_known`.
    """
    cell_size = math.ceil(max(max(grid.shape) / config.max_cells_per_axis, scan.geometry.resolution / grid.spacing[0]))
    cells, is_known = _coarsen_grid(grid, cell_size), _pool_mask(is_known, cell_size)
    binning = min(max(int(cells.spacing[0] / scan.geometry.resolution), 1), *scan.geometry.shape)
    scan = diagnostics.sample_views(scan, config.max_view_count).bin_pixels(binning)
    test, outside = _SignalTest(scan, cells, config), Measurements.from_scan(scan, cells, is_known.device)

    is_faint, is_new = torch.zeros_like(is_known), is_known
    while True:
        outside = outside[(project_rays(is_new.float(), outside.rays) == 0).nonzero()[:, 0]]
        if len(outside) == 0:
            break
        is_new = dilate_mask(test.locate_signal(outside, is_known | is_faint))
        if not is_new.any():
            break
        is_faint |= is_new
    # The projector interpolates, so the rays that pass within one cell of the mask were not tested.
    # If much of the object is faint, its ends fall below the noise over a longer distance.
    margin = 3 if 4 * is_faint.sum() > is_known.sum() else 1
    for _ in range(margin):
        is_faint = dilate_mask(is_faint)
    return _upsample_mask(is_faint, cell_size, grid.shape)


class _SignalTest:
    """Tests the hypothesis that a set of rays through `grid` passes only through air."""

    def __init__(self, scan: Scan, grid: Grid, config: SupportConfig) -> None:
        self.grid, self.config, peak = grid, config, abs(scan.peak)
        self.noise = max(diagnostics.estimate_air_noise(scan), 1e-5 * peak, 1e-30)
        self.air_error = min(2 * _estimate_air_error(scan, config.row_band_count), config.max_air_error * peak)

    def locate_signal(self, measurements: Measurements, is_excluded: Tensor) -> Tensor:
        """Return a mask of the strongest signal outside the mask `is_excluded`. It is empty if there is only noise."""
        config = self.config
        limit = config.max_pixel_z_score * self.noise + 2 * self.air_error
        values = measurements.values.clamp(-limit, limit)
        for factor in config.pooling_factors:
            pooled = _coarsen_grid(self.grid, factor)
            rays = measurements.rays.convert_to_grid(self.grid, pooled)
            ray_weight = config.mean_ray_weight * float(pooled.spacing[0])
            total = backproject_rays(values, rays, pooled.shape)
            weight = backproject_rays(torch.ones_like(values), rays, pooled.shape).clamp(min=ray_weight)
            mean, standard_error = total / weight, self.noise * (ray_weight / weight).sqrt()
            # Attenuation is never negative, so negative means reveal noise that is correlated between pixels or views.
            lowest_z_score = float(((mean + self.air_error) / standard_error).min())
            z_score = max(config.min_z_score, -config.negative_z_score_factor * lowest_z_score)
            excess = (mean - z_score * standard_error - self.air_error) * _pool_mask(~is_excluded, factor)
            if excess.max() > 0:
                # Back-projection smears a signal along its rays, but with a lower mean than at its source.
                return _upsample_mask(excess > excess.max() / 2, factor, self.grid.shape) & ~is_excluded
        return torch.zeros_like(is_excluded)


def _estimate_air_error(scan: Scan, row_band_count: int) -> float:
    """Return the upper quartile of the mean line integrals, in magnitude, of patches at the field of view's rim.

    An imperfect flat field leaves such an error, which no number of views averages out.
    """
    geometry, images = scan.geometry, scan.projections
    if not geometry.is_upright:
        geometry = replace(
            geometry, row_steps=geometry.column_steps, column_steps=geometry.row_steps, shape=geometry.shape[::-1]
        )
        images = images.swapaxes(1, 2)
    rows, columns = geometry.shape
    edge_rays = geometry.lines([(rows - 1) / 2] * 2, [0, columns - 1])
    distances = np.abs(scan.geometry.orbit.compute_axis_distances(*edge_rays))
    # The short side of a displaced detector passes through the object.
    is_at_rim = distances > 0.8 * distances.max()
    width, means = math.ceil(columns / 20), [0.0]
    for strip in (images[is_at_rim[:, 0], :, :width], images[is_at_rim[:, 1], :, -width:]):
        for band in np.array_split(strip, row_band_count, axis=1):
            if len(values := band[np.isfinite(band)]):
                means.append(abs(float(values.mean())))
    return float(np.quantile(means, 0.75))


def _coarsen_grid(grid: Grid, factor: int) -> Grid:
    """Return the grid whose voxels are blocks of `factor`^3 voxels of `grid`, partial blocks included."""
    shape = tuple(math.ceil(size / factor) for size in grid.shape)
    return Grid(shape, grid.positions(np.full(3, (factor - 1) / 2)), grid.steps * factor)


def _pool_mask(mask: Tensor, factor: int) -> Tensor:
    """Return, for each voxel of `_coarsen_grid`, whether any voxel of its block is set."""
    padding = [width for size in reversed(mask.shape) for width in (0, -size % factor)]
    return functional.max_pool3d(functional.pad(mask.float(), padding)[None], factor)[0] > 0


def dilate_mask(mask: Tensor) -> Tensor:
    """Return a 3-D mask grown by one voxel in every direction."""
    return functional.max_pool3d(functional.pad(mask.float(), (1,) * 6)[None], 3, 1)[0] > 0


def _upsample_mask(mask: Tensor, factor: int, shape: tuple[int, ...]) -> Tensor:
    for axis, size in enumerate(shape):
        mask = mask.index_select(axis, torch.arange(size, device=mask.device) // factor)
    return mask
