"""Forward projection of a voxel volume by Joseph's method, and its exact adjoint.

A ray crosses the volume plane by plane along its dominant axis, and samples each plane bilinearly. The volume is zero
outside. The kernels are fastest when the last array axis is the rotation axis and consecutive rays differ along it.

Reference: Joseph, IEEE Transactions on Medical Imaging 1(3), 1982.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import drjit as dr
import numpy as np
import torch
from torch import Tensor

from sciray.kernels import bridge
from sciray.kernels.bridge import Backend, JitArray
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid

_RAYS_PER_LAUNCH = 2**21


@dataclass(frozen=True)
class Rays:
    """Half-lines in voxel indices: `origins + t * directions` for t >= 0, with t in the integral's unit of length."""

    origins: Tensor
    """(N, 3)"""
    directions: Tensor
    """(N, 3)"""

    def __getitem__(self, selection: Tensor | slice) -> "Rays":
        return Rays(self.origins[selection], self.directions[selection])

    def __len__(self) -> int:
        return len(self.origins)

    def convert_to_grid(self, grid: Grid, target: Grid) -> "Rays":
        """Convert the rays from the indices of `grid` to those of `target`."""
        matrix = bridge.upload_async(grid.steps @ np.linalg.inv(target.steps), self.origins)
        shift = bridge.upload_async(target.to_indices(grid.origin), matrix)
        return Rays(torch.addmm(shift, self.origins, matrix), self.directions @ matrix)

    def intersect_box(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return (N,) t_near and t_far in a volume of `shape`. Both are 0 for a ray that does not intersect it."""
        directions = torch.where(self.directions == 0, 1e-20, self.directions)
        t_low = (-0.5 - self.origins) / directions
        t_high = t_low + bridge.upload_async(shape, t_low) / directions
        t_near = torch.minimum(t_low, t_high).amax(1).clamp(min=0)
        t_far = torch.maximum(t_low, t_high).amin(1)
        is_hit = t_far > t_near
        return torch.where(is_hit, t_near, 0), torch.where(is_hit, t_far, 0)


def compute_detector_rays(geometry: Geometry, grid: Grid, device: torch.device) -> Rays:
    """Return the ray of every pixel in the indices of `grid`, with t in mm, in the order (view, column, row).

    A ray starts before the grid's bounding sphere, or at the source if that is nearer.
    """
    radius = float(np.linalg.norm(grid.corners - grid.centre, axis=1).max() + grid.spacing.max())

    def upload_per_view(vectors: np.ndarray) -> Tensor:
        return torch.tensor(vectors, dtype=torch.float32, device=device)[:, None, None]

    rows, columns = (torch.arange(size, device=device) - (size - 1) / 2 for size in geometry.shape)
    row_steps, column_steps = upload_per_view(geometry.row_steps), upload_per_view(geometry.column_steps)
    pixel_offsets = rows[:, None] * row_steps + columns[:, None, None] * column_steps
    # The central ray is intersected in float64 with the plane through the grid's centre that is parallel to the
    # detector. The rays are defined by their points on that plane, so a distant source costs no precision.
    normals = geometry.normals
    t_plane = ((grid.centre - geometry.centres) * normals).sum(1) / (geometry.beams * normals).sum(1)
    central_points = upload_per_view(geometry.centres + t_plane[:, None] * geometry.beams - grid.centre)
    if geometry.parallel:
        points, directions = central_points + pixel_offsets, upload_per_view(geometry.beams).expand_as(pixel_offsets)
        start_distances = (points * directions).sum(-1, keepdim=True) + radius
    else:
        inverse_magnification = upload_per_view(1 + t_plane[:, None])
        beams = upload_per_view(geometry.beams) + pixel_offsets
        lengths = beams.norm(dim=-1, keepdim=True)
        points, directions = central_points + inverse_magnification * pixel_offsets, beams / lengths
        source_distances = inverse_magnification * lengths
        start_distances = torch.minimum((points * directions).sum(-1, keepdim=True) + radius, source_distances)
    to_indices = directions.new_tensor(np.linalg.inv(grid.steps))
    origins = (points - start_distances * directions) @ to_indices + directions.new_tensor(grid.to_indices(grid.centre))
    return Rays(origins.reshape(-1, 3), (directions @ to_indices).reshape(-1, 3))


def project_rays(volume: Tensor, rays: Rays) -> Tensor:
    """Return (N,) line integrals of a 3-D `volume`. Differentiable in the volume."""
    return _Project.apply(volume, rays)


def project_views(volume: Tensor, grid: Grid, geometry: Geometry) -> Tensor:
    """Return (views, rows, columns) line integrals of the attenuation `volume`, in 1/mm on `grid`."""
    return evaluate_detector_rays(partial(project_rays, volume), grid, geometry, volume.device)


def evaluate_detector_rays(
    evaluate_rays: Callable[[Rays], Tensor], grid: Grid, geometry: Geometry, device: torch.device
) -> Tensor:
    """Return (views, rows, columns) values of `evaluate_rays`, which is called on batches of the pixels' rays."""
    rows, columns = geometry.shape
    batch_size = max(_RAYS_PER_LAUNCH // (rows * columns), 1)
    batches = [
        evaluate_rays(compute_detector_rays(geometry[start : start + batch_size], grid, device))
        for start in range(0, len(geometry), batch_size)
    ]
    return torch.cat(batches).view(-1, columns, rows).transpose(1, 2).contiguous()


def backproject_rays(values: Tensor, rays: Rays, shape: tuple[int, ...]) -> Tensor:
    """Return the adjoint of `project_rays` applied to (N,) `values`: a volume of `shape`."""
    pairs = _scatter_rays(values, rays.origins, rays.directions, tuple(shape)).torch().view(-1, 2)
    return (pairs[1:, 0] + pairs[:-1, 1]).view(shape)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, volume: Tensor, rays: Rays) -> Tensor:
        ctx.rays, ctx.shape = rays, tuple(volume.shape)
        return _integrate_rays(volume, rays.origins, rays.directions, ctx.shape).torch()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return backproject_rays(upstream, ctx.rays, ctx.shape), None


@bridge.freeze_kernel
def _integrate_rays(
    jit: Backend, voxels: JitArray, origins: JitArray, directions: JitArray, shape: tuple[int, ...]
) -> JitArray:
    traversal = _RayTraversal(jit, origins, directions, shape)

    def accumulate_plane(corners: list[_Corner], total: JitArray) -> JitArray:
        for corner in corners:
            total = dr.fma(dr.gather(jit.Float, voxels, corner.index, corner.is_inside), corner.weight, total)
        return total

    return traversal.reduce_planes(accumulate_plane, True) * traversal.step_length


@bridge.freeze_kernel
def _scatter_rays(
    jit: Backend, values: JitArray, origins: JitArray, directions: JitArray, shape: tuple[int, ...]
) -> JitArray:
    """Return a flat (voxels + 1, 2) table, whose row i + 1 holds contributions to the voxels i and i + 1.

    Adding two neighbours along the last axis in one operation is three times faster than adding them separately.
    """
    voxel_count = shape[0] * shape[1] * shape[2]
    pairs = dr.zeros(jit.Float, 2 * (voxel_count + 1))
    mode = bridge.select_scatter_mode(pairs)
    traversal = _RayTraversal(jit, origins, directions, shape)
    value_per_plane = values * traversal.step_length

    def scatter_pairs(corners: list[_Corner], total: JitArray) -> JitArray:
        for low, high in (corners[:2], corners[2:]):
            terms = (dr.select(corner.is_inside, corner.weight * value_per_plane, 0) for corner in (low, high))
            dr.scatter_add(pairs, jit.Array2f(*terms), low.index + 1, low.is_inside | high.is_inside, mode)
        return total

    def scatter_corners(corners: list[_Corner], total: JitArray) -> JitArray:
        for corner in corners:
            pair = jit.Array2f(corner.weight * value_per_plane, 0)
            dr.scatter_add(pairs, pair, corner.index + 1, corner.is_inside, mode)
        return total

    traversal.reduce_planes(scatter_pairs, ~traversal.is_along_last_axis)
    traversal.reduce_planes(scatter_corners, traversal.is_along_last_axis)
    return pairs


@dataclass
class _Corner:
    """A voxel of a bilinear interpolation, by its flat index."""

    index: JitArray
    weight: JitArray
    is_inside: JitArray


class _RayTraversal:
    """The loop over the voxel planes that are perpendicular to each ray's dominant axis.

    In plane k, the ray's two other coordinates are `intercepts + k * slopes`.
    """

    def __init__(self, jit: Backend, origins: JitArray, directions: JitArray, shape: tuple[int, ...]) -> None:
        self.jit = jit
        components = bridge.split_columns(directions, 3)
        magnitudes = [abs(component) for component in components]
        self.is_along_last_axis = magnitudes[2] > dr.fmax(magnitudes[0], magnitudes[1])
        is_along_first_axis = ~self.is_along_last_axis & (magnitudes[0] >= magnitudes[1])

        def reorder_axes(per_axis: list[JitArray]) -> list[JitArray]:
            """Move the dominant axis to the front."""
            first, middle, last = per_axis
            return [
                dr.select(self.is_along_last_axis, last, dr.select(is_along_first_axis, first, middle)),
                dr.select(is_along_first_axis, middle, first),
                dr.select(self.is_along_last_axis, middle, last),
            ]

        origin, direction = reorder_axes(bridge.split_columns(origins, 3)), reorder_axes(components)
        self.sizes = reorder_axes(bridge.create_opaque_scalars(jit.UInt, shape))
        self.strides = reorder_axes(bridge.create_opaque_scalars(jit.UInt, (shape[1] * shape[2], shape[2], 1)))
        self.step_length = 1 / abs(direction[0])
        self.slopes = [component / direction[0] for component in direction[1:]]
        self.intercepts = [start - origin[0] * slope for start, slope in zip(origin[1:], self.slopes, strict=True)]

        first = dr.fmax(dr.select(direction[0] > 0, origin[0], 0), 0)
        last = dr.fmin(dr.select(direction[0] > 0, dr.inf, origin[0]), jit.Float(self.sizes[0]) - 1)
        for intercept, slope, size in zip(self.intercepts, self.slopes, self.sizes[1:], strict=True):
            inverse_slope = 1 / dr.select(slope == 0, 1e-20, slope)
            low, high = (-1 - intercept) * inverse_slope, (jit.Float(size) - intercept) * inverse_slope
            first, last = dr.fmax(first, dr.fmin(low, high)), dr.fmin(last, dr.fmax(low, high))
        self.first_plane, self.last_plane = dr.ceil(first), last

    def reduce_planes(self, visit_plane: Callable[[list[_Corner], JitArray], JitArray], active: JitArray) -> JitArray:
        """Fold `visit_plane(corners, total)` over the planes. In its four corners, the last axis varies fastest."""
        jit = self.jit

        def advance_plane(plane: JitArray, total: JitArray) -> tuple[JitArray, JitArray]:
            neighbors = []
            for axis in range(2):
                position = dr.fma(plane, self.slopes[axis], self.intercepts[axis])
                floor = dr.floor(position)
                # Index -1 wraps round to the largest unsigned integer, so one comparison tests both bounds.
                cell, size, stride = jit.UInt(jit.Int(floor)), self.sizes[axis + 1], self.strides[axis + 1]
                offset, fraction = cell * stride, position - floor
                neighbors.append(
                    (_Corner(offset, 1 - fraction, cell < size), _Corner(offset + stride, fraction, cell + 1 < size))
                )
            plane_offset = jit.UInt(plane) * self.strides[0]
            corners = [
                _Corner(plane_offset + a.index + b.index, a.weight * b.weight, a.is_inside & b.is_inside)
                for a in neighbors[0]
                for b in neighbors[1]
            ]
            return plane + 1, visit_plane(corners, total)

        state = (jit.Float(self.first_plane), dr.zeros(jit.Float, dr.width(self.first_plane)))
        return dr.while_loop(state, lambda plane, _: active & (plane <= self.last_plane), advance_plane)[1]
