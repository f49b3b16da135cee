"""Finite differences on a ground grid, and the symmetric 2x2 matrices that convert them to metres."""

from typing import NamedTuple

import torch
from torch import Tensor

from sciray.kernels.array_namespace import AnyArray
from sciray.terrain.ground_grid import CellGeometry


class BlockDifferences(NamedTuple):
    """Differences over every 2x2 block of (..., n, n) values. Each field is (..., n - 1, n - 1)."""

    x: Tensor
    y: Tensor
    mixed: Tensor


class SymmetricMatrix(NamedTuple):
    """An array of symmetric 2x2 matrices, as torch tensors or Dr.Jit arrays."""

    xx: AnyArray
    xy: AnyArray
    yy: AnyArray

    @property
    def determinant(self) -> AnyArray:
        return self.xx * self.yy - self.xy * self.xy

    def scale_by(self, factor: AnyArray) -> "SymmetricMatrix":
        return SymmetricMatrix(self.xx * factor, self.xy * factor, self.yy * factor)

    def multiply_vector(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the product with the vector (x, y). For torch tensors only."""
        return (self.xx * x).addcmul_(self.xy, y), (self.xy * x).addcmul_(self.yy, y)


def compose_symmetric_matrix(radial: Tensor, tangential: Tensor, radial_direction: Tensor) -> SymmetricMatrix:
    """Return the matrices with the eigenvalue `radial` along `radial_direction`, and `tangential` across it."""
    x, y = radial_direction
    excess = radial - tangential
    return SymmetricMatrix(tangential + excess * x * x, excess * x * y, tangential + excess * y * y)


def compute_slope_matrix(geometry: CellGeometry) -> SymmetricMatrix:
    """Return the matrices that convert differences per cell into derivatives per metre."""
    return compose_symmetric_matrix(1 / geometry.radial_size, 1 / geometry.tangential_size, geometry.radial_direction)


def compute_block_differences(values: Tensor) -> BlockDifferences:
    x_differences = values[..., 1:] - values[..., :-1]
    y_differences = values[..., 1:, :] - values[..., :-1, :]
    first_row, second_row = x_differences[..., :-1, :], x_differences[..., 1:, :]
    return BlockDifferences(
        x=torch.lerp(first_row, second_row, 0.5),
        y=torch.lerp(y_differences[..., :-1], y_differences[..., 1:], 0.5),
        mixed=second_row - first_row,
    )


def compute_block_means(values: Tensor) -> Tensor:
    """Return the (..., n - 1, n - 1) means over every 2x2 block of (..., n, n) values."""
    row_means = torch.lerp(values[..., :-1, :], values[..., 1:, :], 0.5)
    return torch.lerp(row_means[..., :-1], row_means[..., 1:], 0.5)


def apply_difference_adjoint(differences: BlockDifferences, means: Tensor | None = None) -> Tensor:
    """Return the adjoint of `compute_block_differences`, plus that of `compute_block_means` applied to `means`."""
    *batch_shape, row_count, column_count = differences.mixed.shape
    result = differences.mixed.new_zeros(*batch_shape, row_count + 1, column_count + 1)
    for sign, rows in ((-1, slice(None, -1)), (1, slice(1, None))):
        odd_in_x = torch.add(differences.x, differences.mixed, alpha=2 * sign)
        even_in_x = sign * differences.y
        if means is not None:
            even_in_x = torch.add(even_in_x, means, alpha=0.5)
        result[..., rows, 1:].add_(even_in_x + odd_in_x, alpha=0.5)
        result[..., rows, :-1].add_(even_in_x - odd_in_x, alpha=0.5)
    return result
