"""Voxel grids and volumes in the scan's frame."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.progress import track_progress

type Array = NDArray[np.floating]

MAX_VOXELS = 2**33
_SLAB_VOXELS = 2**24


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel grid of any orientation. Voxel [i, j, k] is centred at `origin + (i, j, k) @ steps`."""

    shape: tuple[int, ...]
    origin: Array
    """(3,) centre of the first voxel, mm."""
    steps: Array
    """(3, 3) one row per array axis: the displacement to the next voxel, mm."""

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or self.size > MAX_VOXELS:
            raise UserError(f"a grid needs 1 to 2048^3 voxels, not shape {self.shape}. Choose another `voxel_size`.")
        if not (np.isfinite(self.origin).all() and 0 < abs(np.linalg.det(self.steps)) < np.inf):
            raise UserError(
                "a grid needs a finite origin and finite, linearly independent steps, "
                f"not origin {np.asarray(self.origin).tolist()} and steps {np.asarray(self.steps).tolist()}."
            )

    @classmethod
    def from_points(cls, points: Array, voxel_size: float, axes: Array | None = None) -> Self:
        """Return the smallest grid of cubic voxels that contains (N, 3) `points`.

        `axes` has one unit row per array axis. The default is z, y, x.
        """
        axes = np.eye(3)[::-1] if axes is None else axes
        coordinates = points @ axes.T
        low, high = coordinates.min(0), coordinates.max(0)
        shape = np.maximum(np.ceil((high - low) / voxel_size - 1e-6), 1)
        origin = ((low + high) / 2 - (shape - 1) / 2 * voxel_size) @ axes
        return cls(tuple(int(size) for size in shape), origin, axes * voxel_size)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spacing(self) -> Array:
        """(3,) voxel size along each array axis, mm."""
        return np.linalg.norm(self.steps, axis=1)

    @property
    def axes(self) -> Array:
        """(3, 3) unit direction of each array axis."""
        return self.steps / self.spacing[:, None]

    @property
    def centre(self) -> Array:
        """(3,) mm."""
        return self.positions((np.array(self.shape) - 1) / 2)

    @property
    def corners(self) -> Array:
        """(8, 3) outer corners, mm."""
        return self.positions(np.array(list(itertools.product(*((-0.5, size - 0.5) for size in self.shape)))))

    @property
    def affine(self) -> Array:
        """(4, 4) the matrix from homogeneous voxel indices to homogeneous mm."""
        return np.vstack([np.column_stack([self.steps.T, self.origin]), [0, 0, 0, 1]])

    def positions(self, indices: NDArray) -> Array:
        """Convert (..., 3) voxel indices to mm."""
        return self.origin + indices @ self.steps

    def to_indices(self, positions: Array) -> Array:
        """Convert (..., 3) mm to fractional voxel indices."""
        return (positions - self.origin) @ np.linalg.inv(self.steps)

    def to_subgrid(self, bounds: NDArray[np.integer]) -> Self:
        """Return the voxels from index `bounds[0]` up to, but not including, `bounds[1]`."""
        return type(self)(tuple((bounds[1] - bounds[0]).tolist()), self.positions(bounds[0]), self.steps)

    def with_voxel_size(self, voxel_size: float) -> Self:
        """Return a grid of cubic voxels that covers the same box."""
        return self.from_points(self.corners, voxel_size, self.axes)


@dataclass(frozen=True, eq=False)
class Volume:
    """Values on a grid. Attenuation is per `unit` of length."""

    values: Array
    grid: Grid
    unit: str = "mm"

    def iterate_slabs(self) -> Iterator[Array]:
        """Yield contiguous float32 slabs along the first axis."""
        return (np.ascontiguousarray(self.values[layers], np.float32) for layers in _split_into_slabs(self.grid))


@dataclass(frozen=True, eq=False)
class LazyVolume:
    """A volume that is computed slab by slab as it is written, so that its size is not limited by memory."""

    compute_values: Callable[[Grid], Array]
    grid: Grid
    unit: str = "mm"

    def iterate_slabs(self) -> Iterator[Array]:
        grid, slabs = self.grid, _split_into_slabs(self.grid)
        for layers in track_progress(slabs, len(slabs), "Writing the volume"):
            shape = (layers.stop - layers.start, *grid.shape[1:])
            yield self.compute_values(Grid(shape, grid.origin + layers.start * grid.steps[0], grid.steps))


type AnyVolume = Volume | LazyVolume


def _split_into_slabs(grid: Grid) -> list[slice]:
    layer_count, thickness = grid.shape[0], max(_SLAB_VOXELS // math.prod(grid.shape[1:]), 1)
    return [slice(start, min(start + thickness, layer_count)) for start in range(0, layer_count, thickness)]
