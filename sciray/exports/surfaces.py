"""Surface meshes: the isosurface of a CT volume, a hidden scene's depth map, and a textured terrain."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil
import torch

from sciray.errors import UserError
from sciray.formats.terrain import wavefront
from sciray.nlos.capture import Hidden
from sciray.terrain.terrain import Terrain
from sciray.xray import diagnostics
from sciray.xray.result import XrayResult

logger = logging.getLogger(__name__)

MESH_FILE_NAMES = ("surface.stl", "surface.ply")
_DEFAULT_VOXEL_COUNT = 320**3
_DEFAULT_TERRAIN_CELL_COUNT = 512
_MAX_VOXEL_COUNT = 2**30
"""Marching cubes needs the whole volume in memory, and scikit-image indexes it with 32-bit integers."""
_BYTES_PER_VOXEL = 20
"""The volume, its padded copy, and the temporary arrays of the threshold."""
_MAX_DEPTH_STEP = 3.0
"""Between neighbouring pixels, in wall pitches. A larger step is a gap between two surfaces."""


class Surface(Protocol):
    def write_files(self, directory: Path) -> str:
        """Write the mesh, and return its main file's name with a summary, such as "surface.obj: 80 triangles"."""


@dataclass(frozen=True)
class _TriangleMesh:
    mesh: Any
    """A `trimesh.Trimesh`."""
    unit_description: str

    def write_files(self, directory: Path) -> str:
        for name in MESH_FILE_NAMES:
            self.mesh.export(directory / name)
        return f"{MESH_FILE_NAMES[0]} and .ply: {len(self.mesh.faces)} triangles, in {self.unit_description}"


@dataclass(frozen=True)
class _TexturedHeightMesh:
    vertices: np.ndarray
    """(n + 1, n + 1, 3) in metres."""
    cell_mask: np.ndarray
    """(n, n) the cells to keep."""
    texture: np.ndarray

    def write_files(self, directory: Path) -> str:
        triangle_count = wavefront.write_mesh(directory, self.vertices, self.cell_mask, self.texture)
        return f"{wavefront.FILE_NAMES[0]}: {triangle_count} triangles, in metres east, north and up"


def extract_isosurface(result: XrayResult, level: float | None, cell_count: int | None) -> Surface:
    """Return a closed marching-cubes mesh in the scan's frame and unit, with outward normals.

    Args:
        result: of a CT run.
        level: the attenuation at the surface. The default is Otsu's threshold.
        cell_count: voxels along the longest side.
    """
    import trimesh
    from skimage.measure import marching_cubes

    grid = diagnostics.create_default_grid(result.geometry, _DEFAULT_VOXEL_COUNT)
    if cell_count:
        grid = grid.with_voxel_size(float((grid.spacing * grid.shape).max()) / cell_count)
    _check_volume_size(grid.shape)
    values = result.compute_volume(result.quantities[0], grid).values
    if level is None:
        level = _compute_otsu_threshold(values)
    if not 0 < level < values.max():
        raise UserError(f"`level` must lie between 0 and the volume's maximum, {values.max():.4g}, not {level:g}.")
    padded_indices, faces, *_ = marching_cubes(np.pad(values, 1), level)  # The padding closes the surface.
    if np.linalg.det(grid.steps) > 0:
        faces = faces[:, ::-1]
    mesh = trimesh.Trimesh(grid.positions(padded_indices - 1), faces, process=False)
    return _TriangleMesh(mesh, f"{result.unit}, at {level:.4g} 1/{result.unit}")


def _compute_otsu_threshold(values: np.ndarray) -> float:
    """The densest 1% are clipped, so that the threshold separates air from the object, not from an inclusion."""
    from skimage.filters import threshold_otsu

    return float(threshold_otsu(values.clip(0, np.quantile(values[values > 0], 0.99))))


def _check_volume_size(shape: tuple[int, ...]) -> None:
    """Raise UserError, with the largest cell count that fits, if a volume of `shape` cannot be meshed in memory."""
    voxel_count = math.prod(shape)
    max_voxel_count = min(_MAX_VOXEL_COUNT, psutil.virtual_memory().available // _BYTES_PER_VOXEL)
    if voxel_count > max_voxel_count:
        max_cell_count = int(max(shape) * (max_voxel_count / voxel_count) ** (1 / 3))
        raise UserError(
            f"a mesh from {'x'.join(map(str, shape))} voxels needs about {voxel_count * _BYTES_PER_VOXEL / 1e9:.0f} GB "
            f"of memory. Give `cells={max_cell_count}` or less."
        )


def triangulate_depth_map(scene: Hidden) -> Surface:
    """Return an open mesh in metres that faces the wall, with the intensity as its vertex colour."""
    import trimesh

    wall = scene.wall
    points = np.stack(np.broadcast_arrays(wall.x, wall.y[:, None], scene.depth), -1).reshape(-1, 3)
    indices = np.arange(scene.depth.size).reshape(scene.depth.shape)
    top_left, top_right = indices[:-1, :-1], indices[:-1, 1:]
    bottom_left, bottom_right = indices[1:, :-1], indices[1:, 1:]
    faces = np.stack([top_left, top_right, bottom_right, top_left, bottom_right, bottom_left], -1).reshape(-1, 3)
    faces = faces[np.ptp(points[faces, 2], axis=1) < _MAX_DEPTH_STEP * wall.mean_pitch]
    if not len(faces):
        raise UserError("the run found no surface: no three neighbouring pixels have a depth.")
    vertex_indices, faces = np.unique(faces, return_inverse=True)
    colors = np.repeat(np.uint8(255 * scene.intensity.ravel()[vertex_indices, None]), 3, 1)
    mesh = trimesh.Trimesh(points[vertex_indices], faces.reshape(-1, 3), vertex_colors=colors, process=False)
    return _TriangleMesh(mesh, "metres")


def triangulate_terrain(terrain: Terrain, cell_count: int | None) -> Surface:
    """Return the observed ground in the poses' frame, with `cell_count` cells a side, textured by its nadir view."""
    if not terrain.observed_mask.any():
        raise UserError("this run has no ground that two frames see.")
    solved_cell_count = terrain.height_map.grid.cell_count
    if cell_count and cell_count > solved_cell_count:
        logger.info("Note: the run was solved on %d cells a side, so the mesh has no more.", solved_cell_count)
    height_map = terrain.height_map.resample_heights(min(cell_count or _DEFAULT_TERRAIN_CELL_COUNT, solved_cell_count))
    positions = height_map.grid.get_positions(height_map.heights.device, corners=True)
    vertices = torch.cat([positions, height_map.heights[None]]).movedim(0, -1).cpu().numpy()
    cell_mask = terrain.is_observed(*height_map.points[:2]).cpu().numpy()
    texture = terrain.nadir_radiance.movedim(0, -1).cpu().numpy()
    return _TexturedHeightMesh(vertices + height_map.grid.center, cell_mask, texture)
