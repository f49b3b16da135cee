"""The local frame of a descent and its position on a body. All values are float64, in metres and radians."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError

type Array = NDArray[Any]


class Body(NamedTuple):
    iau_code: int
    """The IAU 2015 code of the body's sphere."""
    radius: float
    """Metres."""


BODIES = {
    "mercury": Body(19900, 2440530.0),
    "earth": Body(39900, 6378136.6),
    "moon": Body(30100, 1737400.0),
    "mars": Body(49900, 3396190.0),
}
_MIN_SUN_ELEVATION_DEGREES = -10


@dataclass(frozen=True)
class Site:
    """An east-north-up frame at an origin on a spherical body. Without a radius, the ground is a plane."""

    body: str | None = None
    radius: float | None = None
    latitude: float | None = None
    """The origin's latitude. None if the frame is local, with no position on the body."""
    longitude: float = 0.0
    height: float = 0.0
    """The origin's height above the sphere."""
    height_datum: str = "sphere"
    """The value is "ground" if the ground's elevation is unknown: the sphere then represents its mean level."""

    @property
    def curvature(self) -> float:
        """The curvature in 1/m of the sphere through the origin."""
        return 1 / (self.radius + self.height) if self.radius else 0.0

    def compute_vertical(self, points: Array) -> Array:
        """Return the (..., 3) unit vectors along the local vertical at (..., 3) `points`."""
        outward = points * self.curvature + (0, 0, 1)
        return outward / np.linalg.norm(outward, axis=-1, keepdims=True)

    def compute_heights(self, points: Array) -> Array:
        """Return the (...) heights above the sphere of (..., 3) `points`."""
        # This is |p - centre| - R, rearranged to avoid cancellation and to hold for a curvature of 0.
        numerator = 2 * points[..., 2] + self.curvature * np.square(points).sum(-1)
        return self.height + numerator / (1 + np.sqrt(1 + self.curvature * numerator))

    def from_map(self, x: Array, y: Array) -> Array:
        """Return the (..., 3) points on the sphere at `x` and `y` of the stereographic map centred on the origin."""
        inverse_radius = 1 / self.radius if self.radius else 0.0
        squared_distance = x * x + y * y
        scale = 1 / (1 + squared_distance * inverse_radius**2 / 4)
        return np.stack([x * scale, y * scale, -squared_distance * scale * inverse_radius / 2 - self.height], -1)

    def compute_points(self, x: Array, y: Array, heights: Array) -> Array:
        """Return the (..., 3) points at map coordinates `x` and `y`, at `heights` above the sphere."""
        sphere_points = self.from_map(x, y)
        return sphere_points + heights[..., None] * self.compute_vertical(sphere_points)

    def to_map(self, points: Array) -> tuple[Array, Array]:
        """Return the map coordinates x and y of (..., 3) `points` at any height."""
        if self.radius is None:
            return points[..., 0], points[..., 1]
        east, north, up = np.moveaxis(self.compute_vertical(points), -1, 0)
        return 2 * self.radius * east / (1 + up), 2 * self.radius * north / (1 + up)


def compute_direction(azimuth: float, elevation: float) -> Array:
    """Return the east-north-up unit vector at an `azimuth` clockwise from north and an `elevation`, in radians."""
    horizontal = math.cos(elevation)
    return np.array([horizontal * math.sin(azimuth), horizontal * math.cos(azimuth), math.sin(elevation)])


def compute_sun_direction(azimuth: float, elevation: float) -> Array:
    """Return the unit vector towards the Sun from angles in degrees, which are validated."""
    if not (math.isfinite(azimuth) and _MIN_SUN_ELEVATION_DEGREES <= elevation <= 90):
        raise UserError(
            f"a Sun at azimuth {azimuth:g} and elevation {elevation:g} degrees cannot light the ground. The azimuth "
            f"must be finite, and the elevation from {_MIN_SUN_ELEVATION_DEGREES} to 90."
        )
    return compute_direction(math.radians(azimuth), math.radians(elevation))


def compute_azimuth_elevation(direction: Array) -> tuple[float, float]:
    """Return the azimuth and the elevation, in radians, of an east-north-up unit vector."""
    return math.atan2(direction[0], direction[1]) % math.tau, math.asin(min(direction[2], 1))


@dataclass(frozen=True)
class GroundPoints:
    """Points on the ground with measured heights."""

    positions: Array
    """(N, 3) in the site's frame."""
    sigmas: Array
    """(N,) standard deviations of the heights."""
    is_datum_assumed: bool = False
    """The file states no vertical datum, on a body whose maps may refer to the geoid or the areoid."""
    description: str = ""
    """A note for the user on how the file was interpreted."""
