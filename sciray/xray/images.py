"""Filters for stacks of projections, (views, rows, columns)."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def blur_images(images: Tensor, sigma_rows: float, sigma_columns: float) -> Tensor:
    """Return a Gaussian blur, with standard deviations in pixels. The kernel is renormalised at the borders."""
    rows, columns = images.shape[-2:]
    vertical = _compute_blur_matrix(rows, sigma_rows, images.device)
    horizontal = _compute_blur_matrix(columns, sigma_columns, images.device)
    return vertical @ images @ horizontal.T


def _compute_blur_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    indices = torch.arange(size, device=device)
    squared_distances = ((indices[:, None] - indices) / max(sigma, 1e-3)) ** 2
    # The kernel is truncated at 6 sigma, because denormal numbers slow a CPU a hundredfold.
    weights = torch.where(squared_distances < 36, torch.exp(-squared_distances.clamp(max=36) / 2), 0)
    return functional.normalize(weights, p=1)


def fill_invalid_pixels(images: Tensor) -> Tensor:
    """Replace each non-finite pixel by the mean of the nearest finite ones, for filters that cannot skip it."""
    if not (is_valid := images.isfinite()).all():
        # Isolated pixels are the usual case, and the wide blurs below would be slow for them.
        sums = functional.avg_pool2d(images.where(is_valid, 0), 3, 1, 1)
        counts = functional.avg_pool2d(is_valid.float(), 3, 1, 1)
        images = images.where(is_valid, sums / counts)
    sigma = 1.5
    while not (is_valid := images.isfinite()).all() and sigma < 2 * max(images.shape[-2:]):
        local_means = blur_images(images.where(is_valid, 0), sigma, sigma) / blur_images(is_valid.float(), sigma, sigma)
        images, sigma = images.where(is_valid, local_means), sigma * 3
    return images.nan_to_num(0, 0, 0)


def apply_box_filter(images: Tensor, width: float, dim: int) -> Tensor:
    """Return the moving average over a fractional `width` in pixels along `dim`. The border pixels are replicated."""
    radius, size = math.ceil((width - 1) / 2), images.shape[dim]
    padded = images.index_select(dim, torch.arange(-radius, size + radius, device=images.device).clamp(0, size - 1))
    filtered = torch.zeros_like(images)
    for shift in range(-radius, radius + 1):
        weight = min(width / 2 - abs(shift) + 0.5, 1, width) / width
        filtered.add_(padded.narrow(dim, radius + shift, size), alpha=weight)
    return filtered
