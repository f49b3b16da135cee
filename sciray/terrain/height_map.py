"""A height field on a ground grid, with ray intersection and cast shadows."""

import math
from dataclasses import dataclass
from functools import cached_property

import drjit as dr
import torch
from torch import Tensor

from sciray.kernels import bridge
from sciray.kernels.bridge import JitArray
from sciray.terrain.finite_differences import compute_block_differences, compute_block_means, compute_slope_matrix
from sciray.terrain.ground_grid import GroundGrid, interpolate_catmull_rom, warp_coordinates
from sciray.terrain.site import Array, Site

_ASSUMED_MAX_SLOPE = 0.7
"""Bounds the step length of ray marching. A steeper surface is still found, unless a step passes right through it."""
_MAX_MARCH_STEPS = 2000
_SHADOW_RAY_BIAS = 0.05
"""Cells. A ray that leaves the surface starts this far above it, to avoid self-intersection."""


@dataclass(frozen=True)
class HeightMap:
    """A single-valued surface. All positions are in metres from the grid's centre."""

    grid: GroundGrid
    heights: Tensor
    """(n + 1, n + 1) z at the cell corners. It includes the curvature of the body."""

    @cached_property
    def points(self) -> Tensor:
        """(3, n, n) the surface points at the cell centres."""
        return torch.cat([self.grid.get_positions(self.heights.device), compute_block_means(self.heights)[None]])

    @cached_property
    def slopes(self) -> Tensor:
        """(2, n, n) dz/dx and dz/dy at the cell centres."""
        differences = compute_block_differences(self.heights)
        slope_matrix = compute_slope_matrix(self.grid.get_cell_geometry(self.heights.device))
        return torch.stack(slope_matrix.multiply_vector(differences.x, differences.y))

    @cached_property
    def interior_mask(self) -> Tensor:
        """(n, n) whether a cell lies inside the grid's inscribed circle."""
        x, y, _ = self.points
        return torch.hypot(x, y) < self.grid.radius

    def resample_heights(self, cell_count: int) -> "HeightMap":
        steps = torch.linspace(-1, 1, cell_count + 1, device=self.heights.device)
        u, v = torch.meshgrid(steps, steps, indexing="xy")
        return HeightMap(self.grid.with_cell_count(cell_count), interpolate_catmull_rom(self.heights, u, v))

    def sample_heights(self, x: Tensor, y: Tensor) -> Tensor:
        """Return z at (x, y), by bilinear interpolation."""
        return self.grid.sample_values(self.heights[None], x, y)[0]

    def sample_normals(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the (3, *x.shape) unit normals at (x, y)."""
        return compute_normals(self.grid.sample_values(self.slopes, x, y))

    def compute_ray_distances(self, origins: Tensor, directions: Tensor) -> Tensor:
        """Return the (N,) distances to the surface along (3, N) unit rays, or infinity for no intersection."""
        return self.march_rays(*_to_jit_rays(origins, directions), math.inf).torch()

    def compute_sun_visibility(self, points: Tensor, sun: Tensor) -> Tensor:
        """Return (N,) 0 for the (3, N) surface points in cast shadow, and 1 for the others. `sun` is (3, N or 1)."""
        return dr.select(self.is_unoccluded(*_to_jit_rays(points, sun), math.inf), 1.0, 0.0).torch().float()

    def compute_sunlit_mask(self, sun: Array, min_incidence_cosine: float = 0.0) -> Tensor:
        """Return (n, n) 1 for the cells that face the (3,) `sun` and are not in cast shadow, and 0 for the others."""
        sun_direction = self.heights.new_tensor(sun)[:, None]
        faces_sun = (compute_normals(self.slopes).flatten(1) * sun_direction).sum(0) > min_incidence_cosine
        return (self.compute_sun_visibility(self.points.flatten(1), sun_direction) * faces_sun).view_as(self.points[0])

    def is_unoccluded(self, point: list[JitArray], direction: list[JitArray], length: JitArray) -> JitArray:
        """Return whether a ray that leaves the surface at `point` travels `length` without intersecting it."""
        x, y, z = point
        origin = [x, y, z + _SHADOW_RAY_BIAS * self._estimate_cell_size(x, y)]
        return ~dr.isfinite(self.march_rays(origin, direction, length))

    def _estimate_cell_size(self, x: JitArray, y: JitArray) -> JitArray:
        min_size, warp_radius = bridge.create_opaque_scalars(type(x), [self.grid.min_cell_size, self.grid.warp_radius])
        return min_size * dr.sqrt(1 + 0.25 * (x * x + y * y) / (warp_radius * warp_radius))

    @cached_property
    def _max_height(self) -> float:
        return float(self.points[2][self.interior_mask].max())

    def march_rays(self, origin: list[JitArray], direction: list[JitArray], length: JitArray) -> JitArray:
        """Return the distance to the first intersection inside the grid's circle and within `length`, or infinity.

        Each step is the longest that cannot cross a surface of _ASSUMED_MAX_SLOPE, and at least half a cell. One
        secant step locates the intersection between the last two samples.
        """
        grid, jit, heights = self.grid, bridge.get_backend(self.heights.device), bridge.to_jit_array(self.heights)
        warp_radius, warp_scale, cell_count, radius, max_height = bridge.create_opaque_scalars(
            jit.Float,
            [grid.warp_radius, grid.warp_radius / grid.min_cell_size, grid.cell_count, grid.radius, self._max_height],
        )
        (x, y, z), (dx, dy, dz) = origin, direction

        def compute_clearance(t: JitArray) -> JitArray:
            """Return the ray's height above the surface at the distance `t`."""
            warped = warp_coordinates(x + t * dx, y + t * dy, warp_radius, warp_scale)
            u, v = (dr.fmin(dr.fmax(coordinate + cell_count / 2, 0), cell_count) for coordinate in warped)
            column, row = dr.fmin(dr.floor(u), cell_count - 1), dr.fmin(dr.floor(v), cell_count - 1)
            row_stride = jit.UInt(cell_count) + 1
            first_index = jit.UInt(jit.Int(row)) * row_stride + jit.UInt(jit.Int(column))
            first_row, second_row = (
                dr.lerp(dr.gather(jit.Float, heights, index), dr.gather(jit.Float, heights, index + 1), u - column)
                for index in (first_index, first_index + row_stride)
            )
            return z + t * dz - dr.lerp(first_row, second_row, v - row)

        # Clip the ray to the cylinder that bounds the surface.
        horizontal_squared = dr.fmax(dx * dx + dy * dy, 1e-12)
        t_nearest = -(x * dx + y * dy) / horizontal_squared
        half_chord = dr.sqrt(dr.fmax(t_nearest * t_nearest + (radius * radius - x * x - y * y) / horizontal_squared, 0))
        t_enter, t_exit = dr.fmax(t_nearest - half_chord, 0), dr.fmin(t_nearest + half_chord, length)
        t_exit = dr.select(dz > 0, dr.fmin(t_exit, (max_height - z) / dz), t_exit)
        max_closing_rate = _ASSUMED_MAX_SLOPE * dr.sqrt(horizontal_squared) - dz

        def should_continue(
            _previous_t: JitArray, _previous_clearance: JitArray, t: JitArray, clearance: JitArray, step: JitArray
        ) -> JitArray:
            return (clearance > 0) & (t < t_exit) & (max_closing_rate > 0) & (step < _MAX_MARCH_STEPS)

        def advance_ray(
            _previous_t: JitArray, _previous_clearance: JitArray, t: JitArray, clearance: JitArray, step: JitArray
        ) -> tuple[JitArray, ...]:
            min_step_length = 0.5 * self._estimate_cell_size(x + t * dx, y + t * dy)
            next_t = dr.fmin(t + dr.fmax(clearance / max_closing_rate, min_step_length), t_exit)
            return jit.Float(t), jit.Float(clearance), next_t, compute_clearance(next_t), step + 1

        first_clearance = compute_clearance(t_enter)
        # The loop needs a separate variable for each entry of its state, hence the copies.
        state = (
            jit.Float(t_enter),
            jit.Float(first_clearance),
            jit.Float(t_enter),
            jit.Float(first_clearance),
            dr.zeros(jit.UInt, dr.width(t_enter)),
        )
        previous_t, previous_clearance, t, clearance, _ = dr.while_loop(state, should_continue, advance_ray)
        t_intersection = dr.lerp(previous_t, t, previous_clearance / (previous_clearance - clearance))
        return dr.select((clearance <= 0) & (previous_clearance > 0), t_intersection, dr.inf)


def _to_jit_rays(origins: Tensor, directions: Tensor) -> tuple[list[JitArray], list[JitArray]]:
    return list(map(bridge.to_jit_array, origins)), list(map(bridge.to_jit_array, directions.expand_as(origins)))


def create_level_height_map(grid: GroundGrid, site: Site, device: torch.device) -> HeightMap:
    """Return the surface of constant elevation through the grid's centre, to second order in the body's curvature."""
    x, y = grid.get_positions(device, corners=True)
    up_x, up_y, up_z = site.compute_vertical(grid.center).tolist()
    squared_distance = (x * x + y * y).clamp(max=4 * grid.radius**2)
    return HeightMap(grid, -(x * up_x + y * up_y) / up_z - squared_distance * site.curvature / 2)


def compute_normals(slopes: Tensor) -> Tensor:
    """Return the (3, ...) upward unit normals for (2, ...) slopes."""
    normal_z = torch.rsqrt(1 + slopes[0] ** 2 + slopes[1] ** 2)
    return torch.cat([-slopes * normal_z, normal_z[None]])
