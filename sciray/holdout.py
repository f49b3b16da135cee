"""The held-out pixels: those that a method does not fit, so that it can be scored on them."""

import math

import numpy as np

_HELD_OUT_FRACTION = 0.02
_PATCH_SIDES = (1, 2, 4, 6, 12, 24)
_MIN_PATCHES_PER_SIDE = 20


def select_held_out_patches(shape: tuple[int, ...]) -> np.ndarray:
    """Return a (views, rows, columns) mask of a fixed, pseudo-random 2% of each view.

    The pixels form square patches, since a single pixel can be interpolated from its neighbours.
    """
    view_count, row_count, column_count = shape
    max_side = max(min(row_count, column_count) / _MIN_PATCHES_PER_SIDE, 1)
    side = max(candidate for candidate in _PATCH_SIDES if candidate <= max_side)
    patch_rows, patch_columns = math.ceil(row_count / side), math.ceil(column_count / side)
    permutations = np.random.default_rng(0).random((view_count, patch_rows * patch_columns)).argsort(1)
    held_out_count = max(round(_HELD_OUT_FRACTION * patch_rows * patch_columns), 1)
    patch_mask = (permutations < held_out_count).reshape(view_count, patch_rows, patch_columns)
    return patch_mask.repeat(side, 1).repeat(side, 2)[:, :row_count, :column_count]
