"""Resamples a terrain from its warped grid to the pixels of a map."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sciray.terrain.ground_grid import interpolate_catmull_rom
from sciray.terrain.site import Array, compute_direction
from sciray.terrain.terrain import Terrain

LAYER_UNITS = {
    "dem": "metre",
    "albedo": "relative to the site's median",
    "ortho": "the frames' linear counts",
    "hillshade": "0 to 1",
    "slope": "degree",
    "uncertainty": "metre",
    "views": "frames",
}
HILLSHADE_LIGHT = compute_direction(math.radians(315), math.radians(45))
"""The cartographic convention: from the north-west, at an elevation of 45 degrees."""


def count_layer_bands(terrain: Terrain) -> dict[str, int]:
    """Return the number of bands in each layer that `terrain` has."""
    band_counts = dict.fromkeys(LAYER_UNITS, 1)
    band_counts["albedo"] = band_counts["ortho"] = len(terrain.albedo)
    if terrain.uncertainty is None:
        del band_counts["uncertainty"]
    return band_counts


def get_observed_points(terrain: Terrain) -> Array:
    """Return the (N, 3) centres of the cells that have a measured height, in the descent's frame."""
    points = terrain.height_map.points[:, terrain.observed_mask]
    return points.T.double().cpu().numpy() + terrain.height_map.grid.center


class _VerticalIntersections(NamedTuple):
    points: Tensor
    """(3, ...) metres from the grid's centre."""
    verticals: Tensor
    """(3, ...) unit vectors."""
    elevations: Tensor
    """Metres above the body's sphere."""


@dataclass(frozen=True)
class MapSampler:
    """Samples a terrain's layers, low-pass filtered for map pixels of one size."""

    terrain: Terrain
    pixel_size: float
    """Metres."""

    def sample_layers(self, x: Array, y: Array) -> dict[str, Array]:
        """Return (bands, rows, columns) float32 layers by name, with NaN where the surface was not observed.

        `x` and `y` are the (rows + 2, columns + 2) pixel centres in the site's stereographic projection. The margin
        of one pixel is for the central differences that give the slope.
        """
        terrain, grid = self.terrain, self.terrain.height_map.grid
        points, verticals, elevations = self._intersect_verticals(x, y)
        row_tangent = points[:, 1:-1, 2:] - points[:, 1:-1, :-2]
        column_tangent = points[:, 2:, 1:-1] - points[:, :-2, 1:-1]
        normal = torch.linalg.cross(row_tangent, column_tangent, dim=0)
        normal *= normal[2].sign() * _compute_dot_product(normal, normal).rsqrt()

        interior = (..., slice(1, -1), slice(1, -1))
        east, north, _ = points[interior]
        tilt = torch.linalg.cross(normal, verticals[interior], dim=0)
        slope = torch.atan2(_compute_dot_product(tilt, tilt).sqrt(), _compute_dot_product(normal, verticals[interior]))
        hillshade = _compute_dot_product(normal, normal.new_tensor(HILLSHADE_LIGHT)[:, None, None]).clamp(min=0)
        layers = {
            "dem": elevations[interior][None],
            "hillshade": hillshade[None],
            "slope": slope.rad2deg()[None],
            "views": grid.sample_values(terrain.view_counts[None], east, north, "nearest"),
        }
        for name, values in self._filtered_layers.items():
            layers[name] = grid.sample_values(values, east, north)
        is_observed = terrain.is_observed(east, north)
        return {name: values.where(is_observed, torch.nan).cpu().numpy() for name, values in layers.items()}

    def _intersect_verticals(self, x: Array, y: Array) -> _VerticalIntersections:
        """Intersect the surface with the vertical through each map position, by fixed-point iteration."""
        site, grid, heights = self.terrain.site, self.terrain.height_map.grid, self._filtered_heights
        center_elevation = float(site.compute_heights(grid.center))
        sphere_points = site.from_map(x, y)
        sphere_normals = site.compute_vertical(sphere_points)

        def to_tensor(vectors: Array) -> Tensor:
            # Positions outside the projection's domain are moved far outside the grid.
            return heights.new_tensor(np.moveaxis(vectors, -1, 0)).contiguous().nan_to_num(1e9, 1e9, 1e9)

        origins = to_tensor(sphere_points + center_elevation * sphere_normals - grid.center)
        verticals = to_tensor(sphere_normals)
        distances = torch.zeros_like(verticals[0])
        for is_last_iteration in (False, False, True):
            east, north, z = origins + distances * verticals
            if is_last_iteration:
                surface_z = interpolate_catmull_rom(heights[0], *grid.to_normalized(east, north))
            else:
                surface_z = grid.sample_values(heights, east, north)[0]
            distances += (surface_z - z) / verticals[2].clamp(min=0.1)
        return _VerticalIntersections(origins + distances * verticals, verticals, distances + center_elevation)

    @cached_property
    def _filtered_heights(self) -> Tensor:
        return self._filter_to_pixel_size(self.terrain.height_map.heights[None])

    @cached_property
    def _filtered_layers(self) -> dict[str, Tensor]:
        terrain = self.terrain
        layers = {
            "albedo": self._filter_to_pixel_size(terrain.shadow_free_albedo),
            "ortho": self._filter_to_pixel_size(terrain.nadir_radiance * terrain.white_level),
        }
        if terrain.uncertainty is not None:
            layers["uncertainty"] = terrain.uncertainty[None]
        return layers

    def _filter_to_pixel_size(self, values: Tensor) -> Tensor:
        """Blur (C, n, n) values to the variance of a pixel's box filter, wherever the cells are smaller than a pixel.

        Each pass applies a [1, 2, 1] / 4 kernel with twice the dilation of the previous one (an a trous cascade).
        """
        grid, size = self.terrain.height_map.grid, values.shape[-1]
        cell_areas = grid.get_cell_geometry(values.device, corners=size > grid.cell_count).area
        remaining_variance = (self.pixel_size**2 / cell_areas - 1) / 12
        dilation = 1
        while remaining_variance.max() > 0 and dilation < size:
            blurred = values
            for _ in range(2):
                padded = functional.pad(blurred, (dilation, dilation, 0, 0), "replicate")
                blurred = ((padded[..., :size] + 2 * blurred + padded[..., -size:]) / 4).mT
            kernel_variance = dilation**2 / 2
            values = torch.lerp(values, blurred, (remaining_variance / kernel_variance).clamp(0, 1))
            remaining_variance = remaining_variance - kernel_variance
            dilation *= 2
        return values


def _compute_dot_product(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(0)
