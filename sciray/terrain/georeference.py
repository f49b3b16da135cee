"""Similarity transforms, and conversions between geodetic, body-fixed and site coordinates."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sciray.terrain.descent import Frames
from sciray.terrain.site import BODIES, Array, Site

_WGS84_GEODETIC, _WGS84_GEOCENTRIC = 4979, 4978
"""EPSG codes."""
_RADIUS_TOLERANCE = 0.06
"""The largest altitude, as a fraction of the radius, at which a position is attributed to a body."""


@dataclass(frozen=True)
class Similarity:
    """The transform x -> scale * rotation @ (x - origin)."""

    rotation: Array
    origin: Array
    scale: float = 1.0

    def transform_points(self, points: Array) -> Array:
        return self.scale * (points - self.origin) @ self.rotation.T

    def transform_frames(self, frames: Frames) -> Frames:
        return replace(
            frames,
            positions=self.transform_points(frames.positions),
            rotations=self.rotation @ frames.rotations,
            suns=None if frames.suns is None else frames.suns @ self.rotation.T,
        )

    def compute_inverse(self) -> "Similarity":
        return Similarity(self.rotation.T, self.transform_points(np.zeros(3)), 1 / self.scale)

    def compose_with(self, first: "Similarity") -> "Similarity":
        """Return the transform that applies `first`, and then this one."""
        origin = first.compute_inverse().transform_points(self.origin)
        return Similarity(self.rotation @ first.rotation, origin, self.scale * first.scale)


def find_body_at(positions: Array) -> str | None:
    """Return the body near whose surface (N, 3) `positions` lie if they are body-fixed, or None."""
    min_radius = float(np.linalg.norm(positions, axis=1).min())
    return next((name for name, body in BODIES.items() if abs(min_radius / body.radius - 1) < _RADIUS_TOLERANCE), None)


def convert_to_body_fixed(longitudes: Array, latitudes: Array, heights: Array, body: str) -> Array:
    """Return (N, 3) body-fixed metres from degrees, and from metres above the sphere or, on Earth, above WGS 84."""
    if body == "earth":
        import pyproj

        transformer = pyproj.Transformer.from_crs(_WGS84_GEODETIC, _WGS84_GEOCENTRIC, always_xy=True)
        return np.column_stack(transformer.transform(longitudes, latitudes, heights))
    longitudes, latitudes = np.radians(longitudes), np.radians(latitudes)
    verticals = [np.cos(latitudes) * np.cos(longitudes), np.cos(latitudes) * np.sin(longitudes), np.sin(latitudes)]
    return ((BODIES[body].radius + heights) * verticals).T


def create_site(positions: Array, body: str | None, sphere_radius: float | None = None) -> tuple[Site, Similarity]:
    """Return a site at the lowest of (N, 3) body-fixed `positions`, and the transform into its frame.

    `sphere_radius`, in metres, is for a body that is not one of `BODIES`.
    """
    sphere_radius = BODIES[body].radius if body else sphere_radius
    assert sphere_radius is not None
    origin = positions[np.linalg.norm(positions, axis=1).argmin()]
    radius, longitude = float(np.linalg.norm(origin)), math.atan2(origin[1], origin[0])
    latitude, height = math.asin(origin[2] / radius), radius - sphere_radius
    if body == "earth":
        import pyproj

        transformer = pyproj.Transformer.from_crs(_WGS84_GEOCENTRIC, _WGS84_GEODETIC)
        latitude_degrees, _, height = transformer.transform(*origin)
        latitude = math.radians(latitude_degrees)
    up = np.array(
        [math.cos(latitude) * math.cos(longitude), math.cos(latitude) * math.sin(longitude), math.sin(latitude)]
    )
    east = np.array([-math.sin(longitude), math.cos(longitude), 0])
    rotation = np.array([east, np.cross(up, east), up])
    return Site(body, sphere_radius, latitude, longitude, height), Similarity(rotation, origin)
