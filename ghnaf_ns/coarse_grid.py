"""The coarse grid on which `ghnaf` evaluates its network."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ghnaf_ns.hyperparameters import GhnafHyperparameters
from ghnaf_ns.network import to_unit_cube
from sciray.xray.grid import Grid


class CoarseGrid:
    """A coarser subdivision of the box of `fine_grid`, with linear resampling between the two.

    Attributes:
        grid: its voxels.
        points: (3, N) their centres in the network's unit cube.
    """

    def __init__(self, fine_grid: Grid, hyperparameters: GhnafHyperparameters, device: torch.device) -> None:
        stride = max(
            (fine_grid.size / hyperparameters.coarse_point_count) ** (1 / 3), hyperparameters.min_coarse_stride
        )
        shape = tuple(math.ceil(size / stride) for size in fine_grid.shape)
        strides = np.array(fine_grid.shape) / shape
        self.grid = Grid(shape, fine_grid.positions((strides - 1) / 2), fine_grid.steps * strides[:, None])
        fine_indices = (np.indices(shape) + 0.5) * strides[:, None, None, None] - 0.5
        self.points = to_unit_cube(torch.tensor(fine_indices, dtype=torch.float32, device=device), fine_grid)
        # On a CPU, one matrix product per axis is much faster than trilinear `interpolate`, especially its gradient.
        self._upsampling_matrices = [
            functional.interpolate(torch.eye(coarse_size, device=device)[None], fine_size, mode="linear")[0]
            for coarse_size, fine_size in zip(shape, fine_grid.shape, strict=True)
        ]

    def upsample_values(self, values: Tensor) -> Tensor:
        """Interpolate (N,) values at `points` to the fine grid."""
        return _apply_per_axis(values.view(self.grid.shape), self._upsampling_matrices)

    def pool_voxels(self, volume: Tensor) -> Tensor:
        """Return the local means on `grid` of a volume on the fine grid."""
        pooling_matrices = [functional.normalize(matrix, p=1).T for matrix in self._upsampling_matrices]
        return _apply_per_axis(volume, pooling_matrices)


def _apply_per_axis(volume: Tensor, matrices: list[Tensor]) -> Tensor:
    # Each product moves the first axis to the end, so three of them restore the order.
    for matrix in matrices:
        volume = torch.tensordot(volume, matrix, ([0], [0]))
    return volume
