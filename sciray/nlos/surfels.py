"""Surfels (oriented surface elements): sampling from a mesh, visibility from the wall, and ground-truth images."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sciray.nlos.capture import Wall
from sciray.nlos.shapes import Mesh

VIEWPOINTS_PER_SIDE = 5
"""Occlusion is tested from this many points along each side of the wall."""
VIEWPOINT_COUNT = VIEWPOINTS_PER_SIDE**2 + 1
"""The grid of viewpoints in row-major order, followed by the fixed spot."""
_MAX_SURFEL_COUNT = 4_000_000
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Surfels:
    points: Tensor
    """(N, 3) positions in metres."""
    normals: Tensor
    """(N, 3) unit vectors."""
    areas: Tensor
    """(N,) in square metres."""
    albedo: Tensor
    """(N,)"""

    def __getitem__(self, indices: Tensor) -> "Surfels":
        return Surfels(self.points[indices], self.normals[indices], self.areas[indices], self.albedo[indices])


class GroundTruth(NamedTuple):
    """Orthographic (..., rows, columns) images of the scene, seen along the wall's normal."""

    intensity: Tensor
    """Albedo times the cosine to the wall's normal, scaled to a maximum of 1."""
    foreground: Tensor
    """The fraction of each pixel that the scene fills."""
    depth: Tensor
    """The distance from the wall in metres, or in slices for the losses. It is undefined where `foreground` is 0."""


def sample_surfels(mesh: Mesh, spacing: float, device: torch.device) -> Surfels:
    """Return surfels of equal area, about `spacing` metres apart, on the triangles that may face the wall.

    The samples are stratified by cumulative area, and follow a golden-ratio sequence within each triangle.
    """
    vertices = torch.as_tensor(mesh.triangles.astype(np.float32), device=device)
    first_edges, second_edges = vertices[:, 1] - vertices[:, 0], vertices[:, 2] - vertices[:, 0]
    cross_products = torch.linalg.cross(first_edges, second_edges)
    normals = functional.normalize(cross_products, dim=1, eps=1e-30)
    areas = cross_products.norm(dim=1).double() / 2 * (normals[:, 2] < 0.6)
    cumulative_areas, total_area = areas.cumsum(0), float(areas.sum())
    count = min(math.ceil(total_area / spacing**2), _MAX_SURFEL_COUNT)
    surfel_area = total_area / max(count, 1)

    strata = torch.arange(count, device=device, dtype=torch.float64) + 0.5
    indices = torch.searchsorted(cumulative_areas, strata * surfel_area)
    area_fractions = ((cumulative_areas[indices] - strata * surfel_area) / areas[indices]).clamp(0, 1)
    radial = area_fractions.sqrt().float()[:, None]
    lateral = (strata * _GOLDEN_RATIO_CONJUGATE).frac().float()[:, None]
    # One gather of a packed table is faster than five.
    table = torch.cat(
        [vertices[:, 0], first_edges, second_edges, normals, vertices.new_tensor(mesh.albedo)[:, None]], 1
    )
    origins, first_edges, second_edges, normals, albedo = table.index_select(0, indices).split(3, 1)
    points = origins + radial * torch.lerp(first_edges, second_edges, lateral)
    return Surfels(points, normals, torch.full_like(albedo[:, 0], surfel_area), albedo[:, 0])


def merge_surfels(surfels: Surfels, spacing: float) -> Surfels:
    """Return the area-weighted mean of the surfels in each cube of side `spacing` metres.

    Surfels that face the wall are merged separately from the others.
    """
    x, y, z = ((surfels.points - surfels.points.amin(0)) / spacing).long().T
    cube_keys = (x << 40) + (y << 20) + z
    groups = (2 * cube_keys + (surfels.normals[:, 2] < -0.3)).unique(return_inverse=True)[1]
    ones = torch.ones_like(surfels.areas)
    table = torch.cat([surfels.points, surfels.normals, ones[:, None], surfels.albedo[:, None]], 1)
    sums = table.new_zeros(int(groups.max()) + 1, table.shape[1]).index_add_(0, groups, table * surfels.areas[:, None])
    point_sums, normal_sums, areas, albedo_sums = sums.split([3, 3, 1, 1], 1)
    normals = functional.normalize(normal_sums, dim=1, eps=1e-30)
    return Surfels(point_sums / areas, normals, areas[:, 0], (albedo_sums / areas)[:, 0])


def compute_visibility(surfels: Surfels, wall: Wall, cell_size: float) -> Tensor:
    """Return the (VIEWPOINT_COUNT, N) visibility, 1 or 0, from shadow maps with cells of `cell_size` metres."""
    x, y = np.meshgrid(*(np.linspace(axis[0], axis[-1], VIEWPOINTS_PER_SIDE) for axis in (wall.x, wall.y)))
    viewpoints = np.zeros((VIEWPOINT_COUNT, 3))
    viewpoints[:-1, :2] = np.column_stack([x.ravel(), y.ravel()])
    viewpoints[-1, :2] = wall.spot or wall.centre
    depths = surfels.points[:, 2]
    offsets = surfels.points.T[:, None] - surfels.points.new_tensor(viewpoints.T)[..., None]

    # Project onto a plane near the front of the scene.
    projections = (offsets[:2] * (depths.quantile(0.1) / cell_size / depths)).clamp(-500, 500)
    columns, rows = (projections - projections.amin(2, keepdim=True)).long()
    cells = rows * (int(columns.max()) + 1) + columns
    shadow_maps = depths.new_full((VIEWPOINT_COUNT, int(cells.max()) + 1), math.inf)
    shadow_maps.scatter_reduce_(1, cells, depths.expand_as(cells), "amin")
    # A slope-scaled bias prevents a slanted surface from shadowing itself.
    cosines = -(offsets * surfels.normals.T[:, None]).sum(0) / depths
    bias = cell_size * (0.7 + 1.4 * surfels.normals[:, :2].norm(dim=1) / cosines.abs().clamp(min=0.2))
    return (depths <= shadow_maps.gather(1, cells) + bias).float()


def render_ground_truth(surfels: Surfels, wall: Wall) -> GroundTruth:
    """Rasterise surfels that are much smaller than a pixel, with a z-buffer and 2x2 supersampling."""
    row_count, column_count = 2 * wall.shape[0], 2 * wall.shape[1]
    x, y, z = surfels.points.T
    cosines = -surfels.normals[:, 2]
    columns = (2 * (x - wall.centre[0]) / wall.pitch[1] + wall.shape[1]).floor().long()
    rows = (2 * (wall.centre[1] - y) / wall.pitch[0] + wall.shape[0]).floor().long()
    is_in_view = (cosines > 0) & (columns >= 0) & (columns < column_count) & (rows >= 0) & (rows < row_count)
    subpixels = (rows * column_count + columns) * is_in_view
    z_buffer = z.new_full((row_count * column_count,), math.inf)
    z_buffer.scatter_reduce_(0, subpixels, z.where(is_in_view, math.inf), "amin")
    is_visible = is_in_view & (z <= z_buffer[subpixels] + wall.mean_pitch * (0.1 + 0.5 / cosines.clamp(min=0.2)))

    fractions = is_visible * surfels.areas * cosines * (4 / wall.mean_pitch**2)
    contributions = torch.stack([fractions * surfels.albedo * cosines, fractions, fractions * z])
    sums = z.new_zeros(3, len(z_buffer)).index_add_(1, subpixels, contributions).view(3, row_count, column_count)
    coverage = sums[1]
    # Away from the silhouette a subpixel is full, however few samples fell in it.
    is_interior = functional.avg_pool2d((coverage[None] > 0).float(), 3, 1, 1)[0] > 0.99
    normalized = sums / torch.where(is_interior, coverage, coverage.clamp(min=1))
    intensity, foreground, weighted_depth = functional.avg_pool2d(normalized, 2)
    return GroundTruth(
        intensity / intensity.max().clamp(min=1e-30), foreground, weighted_depth / foreground.clamp(min=1e-30)
    )
