"""Reads known heights near a descent, from a DEM, a point cloud or an altimetry table."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.formats import table
from sciray.formats.terrain import altimetry, geotiff, las, projections
from sciray.formats.terrain.geotiff import VerticalReference
from sciray.formats.vertices import read_vertices
from sciray.terrain.site import Array, GroundPoints, Site

_MAX_POINTS = 200_000
_DEM_SAMPLE_COUNT = 400
"""Along a side of the square in which a DEM is sampled."""
_MAX_DATUM_HEIGHT = 1e5
"""Metres."""
_LOCAL_REFERENCE = VerticalReference(meters_per_unit=1.0, datum_height=0.0, is_datum_assumed=False)


class _Overrides(NamedTuple):
    meters_per_unit: float | None
    datum_height: float | None

    def apply_to(self, reference: VerticalReference) -> VerticalReference:
        if self.meters_per_unit is not None:
            reference = reference._replace(meters_per_unit=self.meters_per_unit)
        if self.datum_height is not None:
            reference = reference._replace(datum_height=self.datum_height, is_datum_assumed=False)
        return reference


def read_ground_points(
    path: Path, site: Site, cameras: Array, sigma: float, unit: str | None = None, datum_height: float | None = None
) -> GroundPoints:
    """Return the points of a file that lie below the cameras, or a random subset if there are over 200,000.

    Args:
        cameras: (F, 3) positions in the site's frame.
        sigma: the standard deviation of a height in metres, unless the file has its own.
        unit: the unit of the heights. It overrides the file's.
        datum_height: the metres above the sphere of the heights' zero, such as an areoid. It overrides the file's.
    """
    path.stat()
    if datum_height is not None and not abs(datum_height) < _MAX_DATUM_HEIGHT:
        raise UserError(f"the datum height of {path} must be within 100 km of the sphere, not {datum_height:g} m.")
    overrides = _Overrides(table.METERS_PER_UNIT[unit] if unit else None, datum_height)
    suffix, file_sigmas = path.suffix.lower(), None
    reference = overrides.apply_to(_LOCAL_REFERENCE)
    if suffix in table.SUFFIXES:
        positions, file_sigmas = altimetry.read_points(path, site, overrides.meters_per_unit, datum_height)
    elif suffix in las.SUFFIXES:
        positions, reference = _read_las(path, site, overrides)
    elif suffix == ".ply":
        positions = _convert_local_points(read_vertices(path), reference)
    else:
        reference = overrides.apply_to(geotiff.read_vertical_reference(path, site))
        positions = _sample_dem(path, site, cameras, reference)
    sigmas = np.full(len(positions), sigma) if file_sigmas is None else np.where(file_sigmas > 0, file_sigmas, sigma)

    highest_camera = cameras[cameras[:, 2].argmax()]
    altitudes = highest_camera[2] - positions[:, 2]
    distances = np.hypot(*(positions - highest_camera)[:, :2].T)
    indices = np.flatnonzero((altitudes > 0) & (distances < _compute_search_radius(cameras, altitudes)))
    if not len(indices):
        raise UserError(f"{path} has no heights under the cameras. Check its coordinates and units.")
    indices = np.random.default_rng(0).permutation(indices)[:_MAX_POINTS]
    description = _describe_points(path, len(indices), reference)
    return GroundPoints(positions[indices], sigmas[indices], reference.is_datum_assumed, description)


def _describe_points(path: Path, point_count: int, reference: VerticalReference) -> str:
    description = f"{point_count} points of {path} are used."
    if reference.meters_per_unit != 1:
        description += f" Its unit of height is {reference.meters_per_unit:.9g} m."
    if reference.datum_height:
        description += f" Its datum lies {reference.datum_height:+.6g} m above the sphere."
    if reference.is_datum_assumed:
        description += " Its vertical datum is assumed to be that of the poses."
    return description


def _compute_search_radius(cameras: Array, altitude: Array) -> Array:
    """Return the horizontal distance in metres from one camera within which any may see ground `altitude` below it."""
    return 4 * altitude + np.ptp(cameras[:, :2], axis=0).max()


def _convert_local_points(points: Array, reference: VerticalReference) -> Array:
    return points * reference.meters_per_unit + (0, 0, reference.datum_height)


def _sample_dem(path: Path, site: Site, cameras: Array, reference: VerticalReference) -> Array:
    """Return (N, 3) points on a DEM. They are densest under the lowest camera, whose resolution is the finest."""
    camera_x, camera_y = site.to_map(cameras)
    nadir_heights = geotiff.sample_heights(path, site, camera_x, camera_y, reference)
    if not np.isfinite(nadir_heights).any():
        return np.empty((0, 3))
    radius = _compute_search_radius(cameras, site.compute_heights(cameras).max() - np.nanmin(nadir_heights))
    offsets = radius * np.sinh(np.linspace(-3, 3, _DEM_SAMPLE_COUNT)) / np.sinh(3)
    lowest_index = cameras[:, 2].argmin()
    x, y = np.reshape(np.meshgrid(camera_x[lowest_index] + offsets, camera_y[lowest_index] + offsets), (2, -1))
    return site.compute_points(x, y, geotiff.sample_heights(path, site, x, y, reference))


def _read_las(path: Path, site: Site, overrides: _Overrides) -> tuple[Array, VerticalReference]:
    """Return (N, 3) points in the site's frame, and the vertical reference that was applied."""
    points, crs = las.read_points(path, 10 * _MAX_POINTS)
    if crs is None:
        reference = overrides.apply_to(_LOCAL_REFERENCE)
        return _convert_local_points(points, reference), reference
    reference = VerticalReference(
        meters_per_unit=float(projections.get_axis_units(crs)[2]),
        datum_height=projections.get_sphere_offset(crs, site),
        is_datum_assumed=site.body in projections.GEOID_BODIES,
    )
    reference = overrides.apply_to(reference)
    x, y = projections.create_conversions(crs, site, path).to_site_map(points[:, 0], points[:, 1])
    return site.compute_points(x, y, reference.meters_per_unit * points[:, 2] + reference.datum_height), reference
