"""Square patches of grid cells: the unit of visibility culling, and the points of the bundle adjustment."""

import math

from torch import Tensor

PATCH_SIZE = 16
"""Cells along the side of a patch. The solver's grids are a whole number of patches wide."""
PATCH_CELL_COUNT = PATCH_SIZE**2


def to_patches(values: Tensor) -> Tensor:
    """Rearrange (..., n, n) values as (..., patches, PATCH_CELL_COUNT)."""
    tiles = values.unflatten(-1, (-1, PATCH_SIZE)).unflatten(-3, (-1, PATCH_SIZE)).transpose(-3, -2)
    return tiles.flatten(-2).flatten(-3, -2)


def from_patches(values: Tensor) -> Tensor:
    """Invert `to_patches`."""
    patches_per_side = math.isqrt(values.shape[-2])
    tiles = values.unflatten(-1, (PATCH_SIZE, PATCH_SIZE)).unflatten(-3, (patches_per_side, patches_per_side))
    return tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def compute_patch_means(values: Tensor) -> Tensor:
    """Return the (..., patches) means of (..., n, n) values."""
    return to_patches(values).mean(-1)
