"""Tables of ground points, such as a laser altimeter's. Columns are found by their names."""

from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import table
from sciray.formats.table import Column, Quantity
from sciray.formats.terrain import projections
from sciray.terrain.site import Array, Site

COORDINATES = {
    "longitude": Quantity(r"(pt|gps|x)?(longitude|long|lon|lng)(deg|degrees)?(e|east|w|west)?", "angle"),
    "latitude": Quantity(r"(pt|gps|y)?(latitude|lat)(deg|degrees)?(n|north|s|south)?", "angle"),
    "radius": Quantity(r"(pt|planet|planetary)?(radius|rad)", "length"),
    "x": Quantity(r"(ecef|utm|local)?(x|east|easting|xeasting)(ecef|utm)?", "length"),
    "y": Quantity(r"(ecef|utm|local)?(y|north|northing|ynorthing)(ecef|utm)?", "length"),
    "z": Quantity(r"(ecef|utm|local)?(z|up)(ecef|utm)?", "length"),
}
_QUANTITIES = COORDINATES | {
    "above the sphere": Quantity(r"heightabovesphere", "length"),
    "height": Quantity(r"height|elevation|elev", "length"),
    "sigma": Quantity(r"sigma|uncertainty", "length"),
}
_COLUMN_SETS = (
    *(("longitude", "latitude", height_name) for height_name in ("radius", "above the sphere", "height")),
    *(("x", "y", height_name) for height_name in ("z", "height")),
)
_WEST_ENDINGS = ("w", "west", "wdeg", "westdeg")
_SOUTH_ENDINGS = ("lats", "latitudes", "degs", "degreess", "south", "southdeg")


def read_points(
    path: Path, site: Site, meters_per_unit: float | None = None, datum_height: float | None = None
) -> tuple[Array, Array | None]:
    """Return (N, 3) points in the descent's frame, and their (N,) sigmas in metres if the table has them.

    `meters_per_unit` applies to lengths whose header has no unit. `datum_height` is added to the heights.
    """
    if (contents := table.read_table(path, _QUANTITIES, _COLUMN_SETS)) is None:
        raise UserError(
            f"{path} needs a header line that names longitude, latitude and radius or height; or x, y and z."
        )
    columns = contents.columns
    lengths = {
        name: column.values * (1 if column.has_unit else meters_per_unit or 1) for name, column in columns.items()
    }
    first_name, _, height_name = next(names for names in _COLUMN_SETS if set(names) <= set(columns))
    heights, sigmas = lengths[height_name], lengths.get("sigma")
    if first_name == "x":
        return np.column_stack([lengths["x"], lengths["y"], heights + (datum_height or 0)]), sigmas
    if site.latitude is None or site.radius is None:
        raise UserError(
            f"{path} has longitudes, but the descent has no position on a body. Give it a body and an origin."
        )
    longitudes, latitudes = get_signed_degrees(columns["longitude"], columns["latitude"], path)
    if height_name == "height" and site.body == "mars" and datum_height is None:
        raise UserError(
            f"the heights in {path} may be above the areoid or the sphere, which differ by up to 20 km. "
            "Give a radius column, or name this one height_above_sphere."
        )
    if height_name == "radius":
        heights = convert_radii_to_heights(heights, site.radius)
    conversions = projections.create_conversions(projections.create_site_crs(site).geodetic_crs, site, path)
    x, y = conversions.to_site_map(longitudes, latitudes)
    return site.compute_points(x, y, heights + (datum_height or 0)), sigmas


def get_signed_degrees(longitude: Column, latitude: Column, path: Path) -> tuple[Array, Array]:
    """Return degrees east and north. A header may define west or south as positive."""
    is_west = table.get_letters(longitude.header).endswith(_WEST_ENDINGS)
    is_south = table.get_letters(latitude.header).endswith(_SOUTH_ENDINGS)
    longitudes = -longitude.values if is_west else longitude.values
    latitudes = -latitude.values if is_south else latitude.values
    if (np.abs(latitudes) > 90).any() or (np.abs(longitudes) > 360).any():
        raise UserError(
            f"{path} has latitudes up to {np.nanmax(np.abs(latitudes)):.10g} and longitudes up to "
            f"{np.nanmax(np.abs(longitudes)):.10g} degrees. The limits are 90 and 360."
        )
    return longitudes, latitudes


def convert_radii_to_heights(radii: Array, sphere_radius: float) -> Array:
    """Return metres above the sphere, from distances to its centre in metres or kilometres."""
    return np.where(radii < sphere_radius / 100, 1000 * radii, radii) - sphere_radius
