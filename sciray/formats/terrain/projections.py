"""Coordinate reference systems (CRS), and conversions between a CRS and the stereographic map of a site."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.terrain.site import BODIES, Array, Site

type Conversion = Callable[[Array, Array], tuple[Array, Array]]

GEOID_BODIES = ("earth", "mars")
"""The bodies whose heights usually refer to a geoid or an areoid, and not to the figure of their CRS."""
_RADIUS_TOLERANCE = 0.007
"""Relative. It covers a body's polar radius, and the spheres of different missions."""


class Conversions(NamedTuple):
    to_site_map: Conversion
    from_site_map: Conversion


def parse_crs(crs: Any, *, keep_vertical: bool = False) -> Any:
    """Return a pyproj CRS from an authority code, a PROJ string or WKT."""
    import pyproj

    try:
        return pyproj.CRS(crs) if keep_vertical else pyproj.CRS(crs).to_2d()
    except pyproj.exceptions.CRSError:
        raise UserError(
            f"{crs} is not a known CRS. Give a code such as IAU_2015:30110, a PROJ string or WKT."
        ) from None


def find_body(crs: Any) -> str | None:
    """Return the body whose radius is that of a pyproj CRS."""
    radius = crs.ellipsoid.semi_major_metre if crs.ellipsoid else 0
    return next((name for name, body in BODIES.items() if abs(radius / body.radius - 1) < _RADIUS_TOLERANCE), None)


def get_axis_units(crs: Any) -> Array:
    """Return the (3,) metres per unit of x, y and height, or 1 for angles. A map's heights default to its own unit."""
    horizontal = 1.0 if crs.is_geographic else crs.axis_info[0].unit_conversion_factor
    vertical = crs.axis_info[2].unit_conversion_factor if len(crs.axis_info) > 2 else horizontal
    return np.array([horizontal, horizontal, vertical])


def get_sphere_offset(crs: Any, site: Site) -> float:
    """Return the metres that convert a height above the sphere of a pyproj CRS to one above the site's sphere.

    On Earth and Mars the figure of a CRS is no vertical datum: HiRISE's maps have a local radius and areoid heights.
    """
    if site.body in GEOID_BODIES or site.radius is None or crs.ellipsoid is None:
        return 0.0
    return crs.ellipsoid.semi_major_metre - site.radius


def create_site_crs(site: Site) -> Any:
    """Return the stereographic CRS that is centred on the site's origin, or None for a site with no latitude."""
    if site.latitude is None:
        return None
    from pyproj.crs import ProjectedCRS
    from pyproj.crs.coordinate_operation import StereographicConversion

    body = BODIES.get(site.body or "")
    if site.body == "earth":
        geodetic_crs = "EPSG:4326"  # Latitudes on Earth refer to WGS 84.
    elif body and site.radius == body.radius:
        geodetic_crs = f"IAU_2015:{body.iau_code}"
    else:
        geodetic_crs = f"+proj=longlat +R={site.radius}"
    conversion = StereographicConversion(math.degrees(site.latitude), math.degrees(site.longitude))
    return ProjectedCRS(conversion, name="Site-centred stereographic", geodetic_crs=parse_crs(geodetic_crs))


def create_conversions(crs: Any, site: Site, source: object) -> Conversions:
    """Return the conversions of x and y between `crs` and the site's map.

    A `crs` of None is the site's map itself. `source` names the origin of `crs` in messages.
    """
    if crs is None:
        return Conversions(lambda x, y: (x, y), lambda x, y: (x, y))
    import pyproj

    source_crs, site_crs = parse_crs(crs), create_site_crs(site)
    if site_crs is None:
        raise UserError(f"{source} has a CRS, but the descent has no position on a body. Give it a body and an origin.")
    if source_crs.ellipsoid is None:
        raise UserError(f"the CRS of {source}, {source_crs.name}, is not tied to a body.")
    major_radius, minor_radius = source_crs.ellipsoid.semi_major_metre, source_crs.ellipsoid.semi_minor_metre
    if abs(major_radius / site.radius - 1) > _RADIUS_TOLERANCE:
        raise UserError(
            f"{source} is on a body of radius {major_radius:.0f} m, and the descent on one of {site.radius:.0f} m."
        )
    if major_radius != minor_radius and site.body != "earth":
        # PROJ would treat planetographic latitudes as planetocentric. On Mars they differ by up to 20 km.
        raise UserError(
            f"{source} is on an ellipsoid, with radii of {major_radius:.0f} and {minor_radius:.0f} m. Use a CRS on the "
            "body's sphere."
        )
    try:
        to_site_map = pyproj.Transformer.from_crs(source_crs, site_crs, always_xy=True)
        from_site_map = pyproj.Transformer.from_crs(site_crs, source_crs, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise UserError(f"the CRS of {source} cannot be related to the descent's: {error}") from None
    return Conversions(to_site_map.transform, from_site_map.transform)
