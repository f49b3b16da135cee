"""Small scans of the built-in phantom, in every supported geometry."""

from dataclasses import replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from sciray.xray import phantom
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.scan import Scan

CPU = torch.device("cpu")
GRID = Grid.from_points(np.array([[-50.0] * 3, [50.0] * 3]), 2.5)
_DEFAULT_SETTINGS = {"shape": (64, 64), "pitch": (2.6, 2.6), "source_distance": 300, "detector_distance": 150}


def create_orbit(view_count=90, degrees=360, **overrides):
    """Return evenly spaced views over `degrees`. `overrides` are arguments of `Geometry.circular`."""
    angles = np.radians(degrees) * np.arange(view_count) / view_count
    return Geometry.circular(angles, **_DEFAULT_SETTINGS | overrides)


def tilt_detector(geometry, roll, yaw=0, pitch=0):
    """Rotate each view's detector about its own centre, by angles in degrees."""
    normals, horizontal = geometry.normals, geometry.column_steps / np.linalg.norm(geometry.column_steps[0])
    rotation = Rotation.from_rotvec(
        roll * normals + yaw * np.cross(normals, horizontal) + pitch * horizontal, degrees=True
    )
    return replace(
        geometry, column_steps=rotation.apply(geometry.column_steps), row_steps=rotation.apply(geometry.row_steps)
    )


def create_uneven_orbit(view_count):
    """Return a full circle with varying angular steps, in random order."""
    even_angles = 2 * np.pi * np.arange(view_count) / view_count
    angles = np.random.default_rng(0).permutation(even_angles + 0.3 * np.sin(2 * even_angles))
    return Geometry.circular(angles, **_DEFAULT_SETTINGS)


def create_geometries(view_count):
    return {
        "plain": create_orbit(view_count),
        "clockwise": create_orbit(view_count, -360),
        "offset": create_orbit(view_count, offset=(6, -9), shape=(72, 72)),
        "half-fan": create_orbit(2 * view_count, shape=(64, 42), offset=(0, 30)),
        "tilted": tilt_detector(create_orbit(view_count, shape=(72, 72)), 5, 3, 2),
        "on-its-side": tilt_detector(create_orbit(view_count, shape=(64, 80), pitch=(2.6, 2.1)), 90),
        "non-square": create_orbit(view_count, shape=(50, 84), pitch=(3.3, 2.0)),
        "uneven": create_uneven_orbit(view_count),
        "short": create_orbit(view_count, 204, offset=(0, 0.8)),
        "parallel": create_orbit(view_count, 180, source_distance=None, pitch=(1.7, 1.7)),
    }


def simulate_scan(geometry):
    """Return the noise-free scan of the phantom."""
    return Scan(phantom.compute_line_integrals(geometry, CPU).numpy(), geometry)


def locate_marker(values, grid):
    """Return the centroid of the densest part, in mm."""
    return grid.positions(np.argwhere(values > 0.85 * values.max()).mean(0))
