"""The paper's four strategies for the initial means, none of which needs structure from motion.

"cuboid" is its angle-pose cuboid uniform initialisation (ACUI).
"""

from typing import Literal

import numpy as np
import torch
from scipy.spatial import KDTree

from sciray.xray.fdk import reconstruct_fdk
from sciray.xray.grid import Array, Grid
from sciray.xray.initialization import ScanAnalysis
from sciray.xray.pwls import compute_reference_attenuation
from xgaussian_ns.occupancy import Occupancy

SamplingPattern = Literal["cuboid", "random", "spherical", "fdk"]


def sample_positions(pattern: SamplingPattern, count: int, analysis: ScanAnalysis, occupancy: Occupancy) -> Array:
    """Return approximately `count` positions (N, 3), in mm, for the object in the box of the coarse estimate."""
    box, generator = analysis.coarse_estimate.grid, np.random.default_rng(0)
    if pattern == "cuboid":
        return _compute_voxel_centers(subdivide_box(box, count))
    if pattern == "random":
        return box.positions(generator.random((count, 3)) * box.shape - 0.5)
    if pattern == "spherical":
        return _sample_bounding_sphere(box, count)
    return _sample_fdk_volume(count, analysis, occupancy, generator)


def subdivide_box(box: Grid, voxel_count: float) -> Grid:
    """Return a grid of approximately `voxel_count` cubic voxels over `box`."""
    return box.with_voxel_size(float(np.prod(box.spacing) * box.size / voxel_count) ** (1 / 3))


def compute_neighbor_distances(points: Array) -> Array:
    """Return (N,) the RMS distance from each of (N, 3) points to its three nearest neighbours."""
    distances, _ = KDTree(points).query(points, 4)
    return np.sqrt(np.square(distances[:, 1:]).mean(1))


def _sample_bounding_sphere(box: Grid, count: int) -> Array:
    radius = float(np.linalg.norm(box.corners[0] - box.centre))
    cube = Grid((1, 1, 1), box.centre, 2 * radius * box.axes)
    # A sphere has pi / 6 of its bounding cube's volume.
    points = _compute_voxel_centers(subdivide_box(cube, count * 6 / np.pi))
    return points[np.linalg.norm(points - box.centre, axis=1) <= radius]


def _sample_fdk_volume(
    count: int, analysis: ScanAnalysis, occupancy: Occupancy, generator: np.random.Generator
) -> Array:
    """Return the centres of up to `count` random voxels that exceed a threshold in an FDK reconstruction."""
    estimate, hyperparameters = analysis.coarse_estimate, occupancy.hyperparameters
    grid = subdivide_box(estimate.grid, hyperparameters.fdk_voxels_per_gaussian * count)
    volume = reconstruct_fdk(analysis.scan, grid, estimate.attenuation.device, analysis.config.fdk)
    attenuation = volume.values.clip(0)
    threshold = min(hyperparameters.fdk_threshold, hyperparameters.fdk_faint_threshold_fraction * occupancy.faint_level)
    object_indices = np.argwhere(attenuation > threshold * compute_reference_attenuation(torch.as_tensor(attenuation)))
    return grid.positions(generator.permutation(object_indices)[:count])


def _compute_voxel_centers(grid: Grid) -> Array:
    return grid.positions(np.indices(grid.shape).reshape(3, -1).T)
