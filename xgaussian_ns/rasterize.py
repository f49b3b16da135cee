"""Alpha compositing with gsplat's CUDA rasteriser, for `xgaussian-paper`."""

import math

import gsplat
import torch
from torch import Tensor

from sciray.errors import UserError
from sciray.xray.compositing import MAX_ALPHA, Gaussians2d, compute_half_extents

_TILE_SIZE = 16
_MAX_RADIUS_PIXELS = 2**20


def check_gsplat() -> None:
    """Raise `UserError` unless gsplat's kernels load. The first call compiles them, which takes minutes."""
    try:
        from gsplat.cuda._backend import _C as kernels
    except (ImportError, OSError, RuntimeError):
        kernels = None
    if kernels is None:
        raise UserError(
            "gsplat's kernels cannot be built here. Install a CUDA toolkit that matches torch, "
            "or use --pipeline.model.implementation drjit."
        )


def composite_with_gsplat(table: Tensor, depths: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the same view as `sciray.xray.compositing.composite_gaussians`, for the same arguments."""
    gaussians = Gaussians2d(*table.T)
    height, width = shape
    # gsplat puts x first, has the first pixel's centre at 0.5, and expects a leading camera axis.
    means = torch.stack([gaussians.column, gaussians.row], 1)[None] + 0.5
    conics = torch.stack([gaussians.precision_xx, gaussians.precision_xy, gaussians.precision_yy], 1)[None]
    opacities, intensities = gaussians.opacity.clamp(max=MAX_ALPHA)[None], gaussians.intensity[None, :, None]
    tile_row_count, tile_column_count = math.ceil(height / _TILE_SIZE), math.ceil(width / _TILE_SIZE)
    with torch.no_grad():
        radii = torch.maximum(*compute_half_extents(table)).nan_to_num(0, 0).ceil().clamp(max=_MAX_RADIUS_PIXELS).int()
        # It sorts by the bits of the depths, so they must be positive.
        positive_depths = depths - depths.min() + 1
        _, sort_keys, gaussian_indices = gsplat.isect_tiles(
            means, radii[None], positive_depths[None], _TILE_SIZE, tile_column_count, tile_row_count
        )
        tile_offsets = gsplat.isect_offset_encode(sort_keys, 1, tile_column_count, tile_row_count)
    image, _ = gsplat.rasterize_to_pixels(
        means, conics, intensities, opacities, width, height, _TILE_SIZE, tile_offsets, gaussian_indices
    )
    return image[0, ..., 0]
