"""A radially warped square grid whose cells grow with distance from the landing site, as the pixel footprints do."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sciray.kernels.array_namespace import AnyArray, get_namespace
from sciray.terrain.site import Array


class CellGeometry(NamedTuple):
    """The size and orientation of every cell of a grid. The tensors are cached: do not modify them in place."""

    radial_size: Tensor
    """(n, n) metres."""
    tangential_size: Tensor
    """(n, n) metres."""
    radial_direction: Tensor
    """(2, n, n) unit vectors away from the grid's centre."""

    @property
    def area(self) -> Tensor:
        return self.radial_size * self.tangential_size


@dataclass(frozen=True)
class GroundGrid:
    """A point rho cells from `center` lies warp_radius * sinh(rho * min_cell_size / warp_radius) metres from it.

    Arrays are indexed (..., y, x). Heights are stored at the (cell_count + 1)^2 corners, and all other quantities at
    the cell centres. Tensors hold positions relative to `center`, so that float32 is precise enough.
    """

    center: Array
    """(3,) a point on the surface, in the descent's frame."""
    radius: float
    """Radius of the inscribed circle, metres."""
    warp_radius: float
    """Metres. Cells are nearly uniform within this distance, and grow in proportion to the distance beyond it."""
    cell_count: int
    """Number of cells along a side."""

    @property
    def min_cell_size(self) -> float:
        """Side of the central cell, metres."""
        return 2 * self.warp_radius * math.asinh(self.radius / self.warp_radius) / self.cell_count

    def with_cell_count(self, cell_count: int) -> "GroundGrid":
        return replace(self, cell_count=cell_count)

    def to_normalized(self, x: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Convert metres from the centre to grid coordinates in which the edges are at -1 and 1."""
        return warp_coordinates(x, y, self.warp_radius, 1 / math.asinh(self.radius / self.warp_radius))

    def get_positions(self, device: torch.device, *, corners: bool = False) -> Tensor:
        """Return the (2, n, n) x and y of the cell centres or corners. The tensor is cached: do not modify it."""
        positions, _ = _compute_grid_geometry(self.min_cell_size, self.warp_radius, self.cell_count + corners, device)
        return positions

    def get_cell_geometry(self, device: torch.device, *, corners: bool = False) -> CellGeometry:
        """Return the local cell size and orientation at the cell centres or corners."""
        _, geometry = _compute_grid_geometry(self.min_cell_size, self.warp_radius, self.cell_count + corners, device)
        return geometry

    def draw_random_positions(self, count: int, device: torch.device) -> Tensor:
        """Return (2, count) x and y, uniformly distributed over the cells inside the inscribed circle."""
        area_fraction, angle_fraction = torch.rand(2, count, device=device)
        distances = self.warp_radius * (area_fraction.sqrt() * math.asinh(self.radius / self.warp_radius)).sinh()
        angles = math.tau * angle_fraction
        return distances * torch.stack([angles.cos(), angles.sin()])

    def sample_values(self, values: Tensor, x: Tensor, y: Tensor, mode: str = "bilinear") -> Tensor:
        """Interpolate (C, n, n) `values`, given at the corners or the cell centres, and return (C, *x.shape)."""
        coordinates = torch.stack(self.to_normalized(x, y), -1).to(values.dtype).view(1, 1, -1, 2)
        is_at_corners = values.shape[-1] > self.cell_count
        sampled = functional.grid_sample(values[None], coordinates, mode, "border", align_corners=is_at_corners)
        return sampled.view(len(values), *x.shape)


@lru_cache(maxsize=2)
def _compute_grid_geometry(
    min_cell_size: float, warp_radius: float, node_count: int, device: torch.device
) -> tuple[Tensor, CellGeometry]:
    """Return the positions and the cell geometry at `node_count` x `node_count` nodes."""
    steps = (torch.arange(node_count, device=device) - (node_count - 1) / 2) * min_cell_size
    unwarped = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
    relative_radius = (torch.hypot(*unwarped) / warp_radius).clamp(min=1e-6)
    magnification = relative_radius.sinh() / relative_radius
    geometry = CellGeometry(
        radial_size=min_cell_size * relative_radius.cosh(),
        tangential_size=min_cell_size * magnification,
        radial_direction=unwarped / (relative_radius * warp_radius),
    )
    return unwarped * magnification, geometry


def warp_coordinates(x: AnyArray, y: AnyArray, warp_radius: AnyArray, scale: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Move each point along its radius, from the distance r to scale * asinh(r / warp_radius)."""
    xp = get_namespace(x)
    distance = xp.sqrt(x * x + y * y + 1e-8 * warp_radius * warp_radius)
    factor = scale * xp.asinh(distance / warp_radius) / distance
    return x * factor, y * factor


def interpolate_catmull_rom(corner_values: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Interpolate (n + 1, n + 1) values at the normalised coordinates `u` (along x) and `v` (along y).

    The Catmull-Rom spline reproduces a linear ramp exactly, whereas torch's bicubic kernel adds ripple to it.
    """
    cell_count = len(corner_values) - 1
    padded = corner_values
    for _ in range(2):  # Extrapolate linearly along each axis.
        padded = torch.cat([2 * padded[:1] - padded[1:2], padded, 2 * padded[-1:] - padded[-2:-1]]).T
    x, y = (((coordinate.nan_to_num() + 1) * (cell_count / 2)).clamp(0, cell_count) for coordinate in (u, v))
    column, row = x.floor().clamp(max=cell_count - 1), y.floor().clamp(max=cell_count - 1)
    row_stride, flat_values = cell_count + 3, padded.flatten()
    first_index = row.long() * row_stride + column.long()

    def evaluate_spline(knots: list[Tensor], t: Tensor) -> Tensor:
        a, b, c, d = knots
        return b + t / 2 * (c - a + t * (2 * (a - b) + 3 * (c - b) + (c - d) + t * (3 * (b - c) + d - a)))

    x_fraction = x - column
    row_values = []
    for j in range(4):
        knots = [flat_values[j * row_stride + i :].take(first_index) for i in range(4)]
        row_values.append(evaluate_spline(knots, x_fraction))
    return evaluate_spline(row_values, y - row)
