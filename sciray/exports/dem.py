"""Exports a terrain's layers on a map grid: in memory, or as GeoTIFFs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats.terrain import geotiff, projections
from sciray.formats.terrain.geotiff import MapGrid
from sciray.progress import track_progress
from sciray.terrain import maps
from sciray.terrain.site import Array, Site
from sciray.terrain.terrain import Terrain

_DEFAULT_SIDE_PIXELS = 2048
_PREFERRED_PIXEL_SIZES = np.array([1, 1.25, 1.6, 2, 2.5, 3, 4, 5, 6, 8, 10])
_MAX_PROJECTION_STRETCH = 20
"""A projected extent this many times the true one has wrapped round an edge or a pole of the CRS."""


@dataclass(frozen=True)
class Dem:
    """A digital elevation model and its companion layers. They are NaN where the surface was not observed."""

    layers: dict[str, Array]
    """By the stems of their file names. Each is (rows, columns), or (3, rows, columns) in colour."""
    grid: MapGrid
    site: Site

    @property
    def heights(self) -> Array:
        """Metres above the body's sphere."""
        return self.layers["dem"]

    def write_layers(self, output_directory: Path) -> None:
        layers = {name: values.reshape(-1, *self.grid.shape) for name, values in self.layers.items()}
        paths = {name: output_directory / f"{name}.tif" for name in layers}
        band_counts = {name: len(bands) for name, bands in layers.items()}
        _write_geotiffs(self.site, self.grid, paths, band_counts, [layers])


def plan_map_grid(
    terrain: Terrain, radius: float | None = None, resolution: float | None = None, crs: Any = None
) -> MapGrid:
    """Return the map grid of an export.

    Args:
        terrain: the terrain to cover.
        radius: metres round the landing site. The default covers all that was observed.
        resolution: the pixel size in metres. The default gives at most 2048 pixels a side.
        crs: anything that pyproj accepts. The default is the site's stereographic projection.
    """
    if not terrain.observed_mask.any():
        raise UserError("this run has no cell that is visible in two frames, so there is nothing to map.")
    site, ground_grid = terrain.site, terrain.height_map.grid
    if radius is None:
        x, y = site.to_map(maps.get_observed_points(terrain)[::3])
    else:
        center_x, center_y = site.to_map(ground_grid.center)
        half_side = min(radius, ground_grid.radius)
        offsets = np.linspace(-half_side, half_side, 21)
        x, y = map(np.ravel, np.meshgrid(center_x + offsets, center_y + offsets))
    extent = max(np.ptp(x), np.ptp(y))
    pixel_size = resolution or _round_up_pixel_size(max(extent / _DEFAULT_SIDE_PIXELS, ground_grid.min_cell_size))
    if crs is None:
        return MapGrid.from_points(x, y, pixel_size, projections.create_site_crs(site))

    target_crs = projections.parse_crs(crs)
    x, y = projections.create_conversions(target_crs, site, "`crs`").from_site_map(x, y)
    if target_crs.is_geographic:
        x = (x - x[0] + 180) % 360 + x[0] - 180  # Keep the longitudes contiguous across the antimeridian.
    probe_grid = MapGrid((1, 1), (1e-3, 0, 0, 0, 1e-3, 0), target_crs)
    units_per_meter = 1 / _compute_pixel_sides(terrain, probe_grid).max() / 1e3
    if not max(np.ptp(x), np.ptp(y)) < _MAX_PROJECTION_STRETCH * extent * units_per_meter:
        raise UserError(
            f"the terrain crosses an edge or a pole of the CRS {target_crs.name!r}. Choose another `crs`, or omit it."
        )
    return MapGrid.from_points(x, y, pixel_size * units_per_meter, target_crs)


def sample_dem(terrain: Terrain, grid: MapGrid) -> Dem:
    strips = list(_sample_strips(terrain, grid))
    layers = {}
    for name in strips[0]:
        bands = np.concatenate([strip[name] for strip in strips], 1)
        layers[name] = bands[0] if len(bands) == 1 else bands
    return Dem(layers, grid, terrain.site)


def write_terrain_layers(terrain: Terrain, grid: MapGrid, paths: dict[str, Path]) -> None:
    """Write the layers that are the keys of `paths`. Only one strip of rows is in memory at a time."""
    _write_geotiffs(terrain.site, grid, paths, maps.count_layer_bands(terrain), _sample_strips(terrain, grid))


def compute_pixel_size(terrain: Terrain, grid: MapGrid) -> float:
    """Return the geometric mean of a pixel's sides at the landing site, in metres."""
    return math.sqrt(_compute_pixel_sides(terrain, grid).prod())


def _write_geotiffs(
    site: Site, grid: MapGrid, paths: dict[str, Path], band_counts: dict[str, int], strips: Iterable[dict[str, Array]]
) -> None:
    files = {name: (path, band_counts[name], maps.LAYER_UNITS[name]) for name, path in paths.items()}
    geotiff.write_layers(grid, files, strips, {geotiff.DATUM_TAG: _describe_datum(site)})


def _describe_datum(site: Site) -> str:
    if site.height_datum == "ground":
        return "the ground of the telemetry's altitudes"
    if site.body == "earth":
        return "that of the origin's height"
    if site.latitude is None:
        return "the origin of the poses"
    return f"sphere of radius {site.radius:.10g} m"


def _sample_strips(terrain: Terrain, grid: MapGrid) -> Iterator[dict[str, Array]]:
    """Return an iterator over the layers of each strip. The grid is validated before the iteration starts."""
    row_count, column_count = grid.shape
    if row_count * column_count > geotiff.MAX_PIXELS:
        raise UserError(
            f"the grid has {column_count}x{row_count} pixels, which is over 2^30. "
            "Increase `resolution` or reduce `radius`."
        )
    sampler = maps.MapSampler(terrain, compute_pixel_size(terrain, grid))
    to_map = projections.create_conversions(grid.crs, terrain.site, "the grid").to_site_map

    def iterate_strips() -> Iterator[dict[str, Array]]:
        has_data = False
        for x, y in track_progress(grid.iterate_strips(), math.ceil(row_count / grid.strip_row_count), "Mapping"):
            layers = sampler.sample_layers(*to_map(x, y))
            has_data |= bool(np.isfinite(layers["dem"]).any())
            yield layers
        if not has_data:
            raise UserError(f"the grid of {column_count}x{row_count} pixels holds none of the observed terrain.")

    return iterate_strips()


def _compute_pixel_sides(terrain: Terrain, grid: MapGrid) -> Array:
    """Return the (2,) sides of a pixel at the landing site in metres, by finite differences."""
    conversions = projections.create_conversions(grid.crs, terrain.site, "the grid")
    x, y = conversions.from_site_map(*terrain.site.to_map(terrain.height_map.grid.center))
    a, b, _, d, e, _ = grid.transform
    step = -1e-2 if y * e > 0 else 1e-2  # Towards the equator, since a latitude beyond a pole is invalid.
    east, north = conversions.to_site_map(x + step * np.array([0, a, b]), y + step * np.array([0, d, e]))
    sides = np.hypot(east[1:] - east[0], north[1:] - north[0]) / abs(step)
    if not np.isfinite(sides).all():
        raise UserError(f"the landing site is outside the domain of the CRS: it projects to ({x:g}, {y:g}).")
    return sides


def _round_up_pixel_size(size: float) -> float:
    sizes = _PREFERRED_PIXEL_SIZES * 10.0 ** math.floor(math.log10(size))
    return float(sizes[sizes >= size][0])
