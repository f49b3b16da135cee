"""Map grids, DEMs in any format that GDAL reads, and Cloud-Optimised GeoTIFFs."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.formats.table import METERS_PER_UNIT, get_letters
from sciray.formats.terrain import projections
from sciray.progress import track_progress
from sciray.terrain.rasters import interpolate_raster
from sciray.terrain.site import BODIES, Array, Site

MAX_PIXELS = 2**30
DATUM_TAG = "VERTICAL_DATUM"
_STRIP_PIXEL_COUNT = 2**19
_MIN_STRIP_ROW_COUNT = 16
_MAX_WINDOW_SIDE = 4096
"""Pixels. A larger window is decimated as it is read."""
_WINDOW_MARGIN = 8
"""Pixels beyond the outermost sample, in which the spline's boundary effect decays."""
_COG_OPTIONS = {"compress": "deflate", "level": 1, "predictor": "yes", "bigtiff": "if_safer"}


@dataclass(frozen=True)
class MapGrid:
    """The pixels of a map, as an affine transform in a CRS."""

    shape: tuple[int, int]
    """Rows and columns."""
    transform: tuple[float, ...]
    """(a, b, c, d, e, f): x = a column + b row + c and y = d column + e row + f, from the first pixel's corner."""
    crs: Any
    """None for the site's local metres."""

    @classmethod
    def from_points(cls, x: Array, y: Array, pixel_size: float, crs: Any) -> "MapGrid":
        """Return the north-up grid that covers the points, with pixel edges at multiples of `pixel_size`."""
        left, right = math.floor(x.min() / pixel_size), x.max() / pixel_size
        bottom, top = y.min() / pixel_size, math.ceil(y.max() / pixel_size)
        shape = max(math.ceil(top - bottom), 1), max(math.ceil(right - left), 1)
        return cls(shape, (pixel_size, 0, left * pixel_size, 0, -pixel_size, top * pixel_size), crs)

    def coordinates(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """Return x and y of the centres of the pixels with those indices."""
        a, b, c, d, e, f = self.transform
        return a * (columns + 0.5) + b * (rows + 0.5) + c, d * (columns + 0.5) + e * (rows + 0.5) + f

    @property
    def strip_row_count(self) -> int:
        return max(_STRIP_PIXEL_COUNT // self.shape[1], _MIN_STRIP_ROW_COUNT)

    def iterate_strips(self) -> Iterator[tuple[Array, Array]]:
        """Yield x and y of `strip_row_count` rows at a time, with a margin of one pixel on every side."""
        row_count, column_count = self.shape
        for start in range(0, row_count, self.strip_row_count):
            stop = min(start + self.strip_row_count, row_count)
            yield self.coordinates(np.arange(start - 1, stop + 1)[:, None], np.arange(-1, column_count + 1))


class VerticalReference(NamedTuple):
    """A DEM's height above the site's sphere is its value times `meters_per_unit`, plus `datum_height`."""

    meters_per_unit: float
    datum_height: float
    is_datum_assumed: bool


@contextmanager
def _open_raster(path: Path) -> Iterator[Any]:
    import rasterio

    path.stat()
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        raster = rasterio.open(path)
    with raster:
        if raster.transform.is_identity:
            raise UserError(f"{path} has no georeferencing, so its pixels have no position or size.")
        yield raster


def _get_wkt(raster: Any) -> str | None:
    return raster.crs.to_wkt() if raster.crs else None


def read_grid(path: Path) -> MapGrid:
    with _open_raster(path) as raster:
        return MapGrid(raster.shape, raster.transform[:6], _get_wkt(raster))


def read_band(path: Path) -> Array:
    """Return the first band as stored value x scale + offset, with NaN for nodata."""
    with _open_raster(path) as raster:
        return _read_values(raster).astype(np.float32)


def read_heights(path: Path, site: Site) -> Array:
    """Return a DEM's (rows, columns) metres above the site's sphere, with NaN for nodata."""
    with _open_raster(path) as raster:
        return _convert_to_heights(_read_values(raster), _get_vertical_reference(raster, site), site)


def read_vertical_reference(path: Path, site: Site) -> VerticalReference:
    with _open_raster(path) as raster:
        return _get_vertical_reference(raster, site)


def _read_values(raster: Any, **window_options: Any) -> Array:
    stored = raster.read(1, masked=True, out_dtype="float64", **window_options).filled(np.nan)
    return stored * raster.scales[0] + raster.offsets[0]


def _convert_to_heights(values: Array, reference: VerticalReference, site: Site) -> Array:
    meters = values * reference.meters_per_unit
    # Some archives hold the distance from the body's centre, which no datum affects.
    radius = site.radius or math.inf
    return np.where(meters > radius / 2, meters - radius, meters + reference.datum_height)


def _get_vertical_reference(raster: Any, site: Site) -> VerticalReference:
    crs = projections.parse_crs(_get_wkt(raster), keep_vertical=True) if raster.crs else None
    meters_per_unit = _get_height_unit(raster, crs, site)
    datum = raster.tags().get(DATUM_TAG, "")
    if site.radius and (match := re.fullmatch(r"sphere of radius ([\d.]+) m", datum)):
        return VerticalReference(meters_per_unit, float(match[1]) - site.radius, is_datum_assumed=False)
    holds_radii = raster.offsets[0] * meters_per_unit > (site.radius or math.inf) / 2
    if crs is None or holds_radii:
        return VerticalReference(meters_per_unit, 0.0, is_datum_assumed=False)
    is_assumed = site.body in projections.GEOID_BODIES or bool(re.search("geoid|areoid", datum, re.IGNORECASE))
    return VerticalReference(meters_per_unit, projections.get_sphere_offset(crs, site), is_assumed)


def _get_height_unit(raster: Any, crs: Any, site: Site) -> float:
    """Return the metres per unit of the first band."""
    if meters_per_unit := METERS_PER_UNIT.get(get_letters(raster.units[0] or _read_label_unit(raster))):
        return meters_per_unit
    # A converted floating-point DEM from LOLA has lost its unit, but its offset is the radius in km.
    if site.radius and abs(1000 * raster.offsets[0] / site.radius - 1) < 0.01:
        return 1000.0
    return 1.0 if crs is None else float(projections.get_axis_units(crs)[2])


def _read_label_unit(raster: Any) -> str:
    """Return the UNIT of a PDS3 label's image, which GDAL does not report."""
    if raster.driver not in ("PDS", "ISIS2"):
        return ""
    with Path(raster.name).open(encoding="ascii", errors="replace") as file:
        label = file.read(2**16)
    image = re.search(r"^\s*OBJECT\s*=\s*IMAGE\s(.*?)^\s*END_OBJECT", label, re.MULTILINE | re.DOTALL)
    unit = re.search(r"^\s*UNIT\s*=\s*\"?(\w+)", image[1] if image else "", re.MULTILINE)
    return unit[1] if unit else ""


def read_center_site(path: Path) -> tuple[Site, float]:
    """Return the site at a DEM's centre, with a height of 0, and its distance in metres from the nearest edge."""
    import pyproj

    grid = read_grid(path)
    if grid.crs is None or (crs := projections.parse_crs(grid.crs)).ellipsoid is None:
        raise UserError(f"{path} has no CRS, so its body and its unit are unknown.")
    last_row, last_column = np.array(grid.shape) - 1
    x, y = grid.coordinates(last_row / 2, last_column / 2)
    longitude, latitude = pyproj.Proj(crs)(x, y, inverse=True) if crs.is_projected else (x, y)
    body = projections.find_body(crs)
    radius = BODIES[body].radius if body else crs.ellipsoid.semi_major_metre
    site = Site(body, radius, math.radians(latitude), math.radians(longitude))
    edge_midpoints = grid.coordinates(last_row * np.array([0, 1, 0.5, 0.5]), last_column * np.array([0.5, 0.5, 0, 1]))
    edge_x, edge_y = projections.create_conversions(crs, site, path).to_site_map(*edge_midpoints)
    return site, float(np.hypot(edge_x, edge_y).min())


def sample_heights(path: Path, site: Site, x: Array, y: Array, reference: VerticalReference | None = None) -> Array:
    """Return a DEM's heights above the sphere at `x` and `y` of the site's map, with NaN where it has none.

    Only the window that contains the points is read. `reference` overrides the file's unit and datum.
    """
    with _open_raster(path) as raster:
        x, y = projections.create_conversions(_get_wkt(raster), site, path).from_site_map(x, y)
        if raster.crs and raster.crs.is_geographic:
            x = (x - raster.bounds.left) % 360 + raster.bounds.left
        a, b, c, d, e, f = (~raster.transform)[:6]
        rows, columns = d * x + e * y + f, a * x + b * y + c
        is_inside = np.asarray((rows >= 0) & (rows <= raster.height) & (columns >= 0) & (columns <= raster.width))
        heights = np.full(is_inside.shape, np.nan)
        if not is_inside.any():
            return heights
        pixels = np.array([rows, columns])[:, is_inside]
        start = np.maximum(pixels.min(1).astype(int) - _WINDOW_MARGIN, 0)
        stop = np.minimum(pixels.max(1).astype(int) + _WINDOW_MARGIN + 1, raster.shape)
        shape = np.minimum(stop - start, _MAX_WINDOW_SIDE)
        window = tuple(zip(start.tolist(), stop.tolist(), strict=True))
        values = _read_values(raster, window=window, out_shape=tuple(shape))
        values = _convert_to_heights(values, reference or _get_vertical_reference(raster, site), site)
    heights[is_inside] = interpolate_raster(values, (pixels - start[:, None]) * (shape / (stop - start))[:, None] - 0.5)
    return heights


def write_layers(
    grid: MapGrid,
    files: Mapping[str, tuple[Path, int, str]],
    strips: Iterable[Mapping[str, Array]],
    tags: Mapping[str, str],
) -> None:
    """Write one float32 Cloud-Optimised GeoTIFF for each layer.

    Args:
        files: the path, the band count and the unit of each layer, by its name.
        strips: consecutive (bands, rows, columns) values of every layer, from the first row down.
        tags: GDAL metadata for every file.
    """
    import rasterio
    import rasterio.shutil

    row_count, column_count = grid.shape
    crs = None if grid.crs is None else projections.parse_crs(grid.crs).to_wkt()
    profile = {
        "height": row_count,
        "width": column_count,
        "crs": crs,
        "transform": rasterio.Affine(*grid.transform),
        "dtype": "float32",
        "nodata": np.nan,
    }
    # GDAL's COG driver only copies a complete raster, so the strips go into a plain GeoTIFF first.
    draft_paths = {name: path.with_suffix(".draft") for name, (path, _, _) in files.items()}
    with rasterio.Env(GDAL_PAM_ENABLED="NO", GDAL_NUM_THREADS="ALL_CPUS", GDAL_CACHEMAX=2**28):
        with ExitStack() as stack:
            rasters = {}
            for name, (_, band_count, unit) in files.items():
                raster = stack.enter_context(
                    rasterio.open(draft_paths[name], "w", "GTiff", count=band_count, **profile)
                )
                raster.units, raster.descriptions = (unit,) * band_count, (name,) * band_count
                raster.update_tags(**tags)
                rasters[name] = raster
            start = 0
            for strip in strips:
                for name, raster in rasters.items():
                    stop = start + strip[name].shape[1]
                    raster.write(strip[name], window=((start, stop), (0, column_count)))
                start = stop
        for name, (path, _, _) in track_progress(files.items(), len(files), "Compressing"):
            resampling = "nearest" if name == "views" else "average"
            rasterio.shutil.copy(draft_paths[name], path, "COG", resampling=resampling, **_COG_OPTIONS)
            draft_paths[name].unlink()
            with rasterio.open(path) as raster:
                if crs and not raster.crs:
                    crs_name = projections.parse_crs(crs).name
                    raise UserError(f'a GeoTIFF cannot hold the CRS "{crs_name}". Choose another.')
