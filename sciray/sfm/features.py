"""SIFT features (Lowe, 2004) with RootSIFT descriptors (Arandjelović and Zisserman, 2012), and their matching."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sciray.sfm.config import DEFAULT_SFM_CONFIG, FeatureConfig
from sciray.terrain.site import Array


class Features(NamedTuple):
    pixels: Array
    """(N, 2) columns and rows. The centre of the first pixel is at 0.5."""
    descriptors: Array
    """(N, 128) unit vectors."""


def detect_features(image: Array, max_side: float, config: FeatureConfig = DEFAULT_SFM_CONFIG.features) -> Features:
    """Return the strongest features, distributed evenly over the image.

    Args:
        image: (rows, columns) from 0 to 255, and NaN where masked.
        max_side: the pixels along the longer side to which the image is reduced. It also bounds the feature count.
    """
    import cv2

    scale = min(max_side / max(image.shape), 1)
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    sift = cv2.SIFT_create(contrastThreshold=config.contrast_threshold, enable_precise_upscale=True)
    mask = np.isfinite(image).astype(np.uint8)
    keypoints, histograms = sift.detectAndCompute(np.nan_to_num(image).astype(np.uint8), mask)
    if not keypoints:
        histograms = np.empty((0, 128), np.float32)
    pixels = np.array([keypoint.pt for keypoint in keypoints]).reshape(-1, 2)
    responses = np.array([keypoint.response for keypoint in keypoints])
    max_count = round(max_side**2 / config.pixels_per_feature)
    indices = _rank_by_grid_cell(pixels / max(image.shape), responses, config.cell_count)[:max_count]
    histograms = histograms[indices]
    return Features((pixels[indices] + 0.5) / scale, np.sqrt(histograms / histograms.sum(1, keepdims=True).clip(1)))


def _rank_by_grid_cell(positions: Array, responses: Array, cell_count: int) -> NDArray[np.intp]:
    """Return the indices of the strongest feature of every cell, then of the second strongest, and so on.

    `positions` is (N, 2) from 0 to 1. Ranked by response alone, the features would all lie on trees or shadows.
    """
    cell_indices = (positions * cell_count).astype(int) @ (1, cell_count)
    order = np.lexsort((-responses, cell_indices))
    ranks_in_cell = np.arange(len(order)) - np.searchsorted(cell_indices[order], cell_indices[order])
    return order[ranks_in_cell.argsort(kind="stable")]


def match_features(
    first: Features, second: Features, config: FeatureConfig = DEFAULT_SFM_CONFIG.features
) -> NDArray[np.uint32]:
    """Return the (M, 2) indices of the mutual nearest neighbours that pass the ratio test."""
    cosines = first.descriptors @ second.descriptors.T
    if not cosines.size:
        return np.empty((0, 2), np.uint32)
    first_indices, second_indices = np.arange(len(cosines)), cosines.argmax(1)
    best_cosines = cosines[first_indices, second_indices]
    is_mutual = best_cosines == cosines.max(0)[second_indices]
    cosines[first_indices, second_indices] = 0
    # The squared distance between unit vectors is 2 (1 - cosine).
    is_distinct = 1 - best_cosines < config.max_distance_ratio**2 * (1 - cosines.max(1))
    return np.column_stack([first_indices, second_indices])[is_mutual & is_distinct].astype(np.uint32)
