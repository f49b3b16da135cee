"""Detects the parts of the lander that are in view. They are static in the frame while the ground moves."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sciray.sfm.config import DEFAULT_SFM_CONFIG, LanderMaskConfig
from sciray.terrain.site import Array


def detect_lander_mask(
    images: Sequence[Array], config: LanderMaskConfig = DEFAULT_SFM_CONFIG.lander_mask
) -> NDArray[np.bool_]:
    """Return the (rows, columns) mask of the static regions that touch the border of greyscale `images`."""
    import cv2
    from scipy import ndimage

    is_static = _find_static_pixels(images, config)
    # Half of the padding protects the border from erosion. The other half joins regions that meet at the border.
    radius = config.closing_radius
    interior = np.s_[radius:-radius, radius:-radius]
    is_static = ndimage.binary_closing(np.pad(is_static, 2 * radius, "edge"), iterations=radius)[interior]
    labels = ndimage.label(is_static)[0][interior]
    border_labels = np.setdiff1d(np.concatenate([labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()]), 0)
    is_large = np.bincount(labels.ravel())[border_labels] > config.min_part_fraction * labels.size
    mask = np.isin(labels, border_labels[is_large])
    unmasked_labels = ndimage.label(~mask)[0]
    mask |= np.bincount(unmasked_labels.ravel())[unmasked_labels] < config.max_hole_fraction * mask.size
    if mask.mean() >= config.max_mask_fraction:
        return np.zeros(images[0].shape, bool)
    mask = ndimage.binary_dilation(mask, iterations=config.dilation_radius)
    return cv2.resize(mask.astype(np.uint8), images[0].shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0


def _find_static_pixels(images: Sequence[Array], config: LanderMaskConfig) -> NDArray[np.bool_]:
    """Return the mask, at the working resolution, of the pixels whose fine detail does not vary between frames."""
    import cv2
    from scipy import ndimage

    scale, sigma = min(config.working_side / max(images[0].shape), 1), config.filter_sigma
    stack = np.array(
        [
            cv2.resize(np.nan_to_num(image).astype(np.float32), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            for image in images
        ]
    )
    stack /= np.median(stack, (1, 2), keepdims=True).clip(1e-9)
    detail = stack - ndimage.gaussian_filter(stack, (0, sigma, sigma))
    variance = ndimage.gaussian_filter(detail.var(0), sigma)
    energy = ndimage.gaussian_filter((detail**2).mean(0), sigma)
    # Diffuse parts have a low variance. Specular parts vary in brightness, but their edges persist.
    is_diffuse_part = variance < config.max_relative_variance * np.quantile(variance, config.reference_quantile)
    return is_diffuse_part | (variance < config.max_variance_to_energy * energy)
