"""Classifies detector images by content: views of an object, flat fields and dark fields.

The tests run on thumbnails of (2, rows, columns): the block means of the two colours of a checkerboard. The two have
independent noise, so their product estimates a signal's energy without the noise's.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sciray.xray.grid import Array

FieldRole = Literal["flats", "darks"]

_THUMBNAIL_SIDE = 64
_FLAT_LEVELS = (0.1, 1.3)
"""The range of the views' greatest transmission relative to a flat field. The source may drift between them."""
_MAX_DRIFT = math.log(_FLAT_LEVELS[1])
"""The line integral in air that a drift of the source can cause."""
_SHADOW_RANGE = (-0.25, 0.15)
"""The range of `_has_shadow`'s coefficient for a flat field."""
_MIN_SHADOW_CORRELATION = 0.15
"""Below it, the gain resembles the object by chance."""
_COARSE_SIDE = 12


def compute_thumbnail(image: Array) -> Array:
    """Return (2, rows, columns) float64 block means, with at most 64 blocks along the width."""
    if image.shape[1] < 2:
        image = np.repeat(image, 2, 1)
    width = 2 * math.ceil(image.shape[1] / (2 * _THUMBNAIL_SIDE))
    height = min(width, image.shape[0])
    row_count, column_count = image.shape[0] // height, image.shape[1] // width
    strips = image[: row_count * height, : column_count * width].reshape(row_count, height, -1)
    with np.errstate(invalid="ignore", over="ignore"):
        even, odd = (
            strips[:, parity::2].sum(1, np.float32).reshape(row_count, column_count, -1, 2).sum(2, np.float64)
            for parity in (0, 1)
        )
        thumbnail = np.stack([even[..., 0] + odd[..., 1], even[..., 1] + odd[..., 0]]) / (height * width / 2)
    is_finite = np.isfinite(thumbnail)
    return np.where(is_finite, thumbnail, np.median(thumbnail[is_finite]) if is_finite.any() else 0)


def is_static(thumbnails: Sequence[Array]) -> bool:
    """Return whether the frames differ only by their noise and their brightness, to within 0.3%."""
    frames = np.array(thumbnails)
    frames /= np.maximum(np.abs(frames).mean((1, 2, 3), keepdims=True), 1e-30)
    deviations = frames - frames.mean(0)
    return bool(deviations.prod(1).mean() <= max(0.003**2, 0.5 * np.mean(deviations**2)))


def is_repeated_view(first: Array, second: Array, penultimate: Array, last: Array) -> bool:
    """Return whether the last thumbnail is much closer to the first than neighbouring views are to each other."""

    def compute_difference(left: Array, right: Array) -> float:
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(np.mean((left.mean(0) / left.mean() - right.mean(0) / right.mean()) ** 2))

    neighbor_difference = min(compute_difference(first, second), compute_difference(penultimate, last))
    return compute_difference(first, last) < 0.5 * neighbor_difference


def classify_field(candidate: Array, views: Sequence[Array], dark: Array | float = 0.0) -> FieldRole | None:
    """Return the role of the thumbnail `candidate`, or None if it shows an object or the `views` are not counts.

    Args:
        candidate: a (2, rows, columns) thumbnail.
        views: thumbnails of the same shape, from several angles.
        dark: the thumbnail of a dark field, if one is known.
    """
    stack = np.array(views)
    bright_level = float(np.quantile(stack, 0.99))
    # Line integrals and inverted images are darkest at the detector's sides.
    if not np.quantile(stack[..., [0, -1]], 0.75) > 0.3 * bright_level > 0:
        return None
    if _is_dark_field(candidate, stack, bright_level):
        return "darks"
    floor = 1e-3 * bright_level
    return "flats" if _is_flat_field(np.maximum(candidate - dark, floor), np.maximum(stack - dark, floor)) else None


def _is_dark_field(candidate: Array, views: Array, bright_level: float) -> bool:
    level, image = candidate.mean(), candidate.mean(0)
    if level > 0.5 * bright_level or np.quantile(image - views.mean(1).min(0), 0.99) > 0.02 * bright_level:
        return False
    deviations = candidate - level
    structure = math.sqrt(max(np.mean(deviations[0] * deviations[1]), 0))
    if structure**2 <= 0.5 * deviations.var():
        return True
    # A reconstructed slice varies by about its mean, and an underexposed view follows the views' silhouette.
    silhouette = views.mean((0, 1)) - views.mean()
    return bool(
        structure < 0.25 * level and abs(np.mean(deviations * silhouette)) <= 0.8 * structure * silhouette.std()
    )


def _is_flat_field(candidate: Array, views: Array) -> bool:
    min_level, max_level = _FLAT_LEVELS
    if not min_level < np.quantile(views.mean(1) / candidate.mean(0), 0.99) < max_level:
        return False
    images = np.log([candidate, *views])
    coarse = _pool_blocks(images)
    return _is_attenuating(coarse[0] - coarse[1:]) and not (_has_object_silhouette(coarse) or _has_shadow(images))


def has_persistent_shadow(flat: Array, views: Sequence[Array]) -> bool:
    """Return whether a part of the detector is shaded in all `views`, so that the object never leaves the beam."""
    with np.errstate(invalid="ignore", divide="ignore"):
        line_integrals = _pool_blocks(np.log(flat / np.array(views))).mean(1)
    line_integrals -= np.minimum(np.quantile(line_integrals, 0.05, (1, 2), keepdims=True), _MAX_DRIFT)
    return bool(line_integrals.min(0).max() > 0.3 * np.median(line_integrals.max((1, 2))))


def is_abrupt_step(flat: Array, view: Array, next_view: Array) -> bool:
    """Return whether `view` differs far more from `flat` than from `next_view`. A wide plate seen face on does not."""
    with np.errstate(invalid="ignore", divide="ignore"):
        steps = np.abs(np.diff(np.log(_pool_blocks(np.array([flat, view, next_view])).mean(1)), axis=0)).mean((1, 2))
    return bool(steps[0] > 2 * steps[1])


def _pool_blocks(images: Array) -> Array:
    """Average the last two axes down to between 12 and 24 blocks."""
    height, width = (max(size // _COARSE_SIDE, 1) for size in images.shape[-2:])
    row_count, column_count = images.shape[-2] // height, images.shape[-1] // width
    blocks = images[..., : row_count * height, : column_count * width]
    return blocks.reshape(*images.shape[:-2], row_count, height, column_count, width).mean((-3, -1))


def _is_attenuating(line_integrals: Array) -> bool:
    """Return whether (views, 2, rows, columns) line integrals hold a signal that is positive relative to air.

    Relative to a flat field, an object only attenuates. Relative to one of its views, it is as often negative.
    """
    side_levels = np.median(line_integrals[..., [0, -1]], (1, 2, 3), keepdims=True)
    line_integrals = line_integrals - np.minimum(side_levels, _MAX_DRIFT)
    energies, is_positive = line_integrals.prod(1), line_integrals.sum(1) > 0
    positive_energy, negative_energy = energies[is_positive].sum(), energies[~is_positive].sum()
    noise_energy = np.square(np.diff(line_integrals, axis=1)).sum() / 2
    return bool(positive_energy > max(10 * negative_energy, noise_energy, 1e-9))


def _has_object_silhouette(images: Array) -> bool:
    """Return whether the first of (1 + views, 2, rows, columns) logarithmic images darkens where the views do."""
    images = images.mean(1) - images.mean((1, 2, 3))[:, None, None]
    candidate, log_ratio = images[0], images[1:].mean(0) - images[0]
    covariance = np.mean(candidate * log_ratio)
    return bool(covariance > max(0.6 * candidate.std() * log_ratio.std(), 0.25 * log_ratio.var()))


def _has_shadow(images: Array) -> bool:
    """Return whether the first of (1 + views, 2, rows, columns) logarithmic images shows an object.

    Its edges are regressed on those of its ratios to the views. The detector's gain cancels in a ratio, so a flat
    field gives a coefficient of 0. An object's edges do not cancel: another object gives about -0.5, and a fraction s
    of the same attenuation gives s / (1 - s). Edges are second differences, which suppress the beam's smooth profile.
    """
    edges = np.concatenate([np.diff(images, 2, axis).reshape(len(images), 2, -1) for axis in (2, 3)], 2)
    candidate_edges, ratio_edges = edges[0], edges[1:] - edges[0]
    energy = (ratio_edges * ratio_edges[:, ::-1]).mean((0, 1)).sum()
    mean_ratio_edges = ratio_edges.mean(0)
    covariance, candidate_energy = (
        (candidate_edges * mean_ratio_edges[::-1]).mean(0).sum(),
        candidate_edges.prod(0).sum(),
    )
    # Half the difference between the two colours is a sample of the noise in their mean.
    errors = [
        (noisy[0] - noisy[1]) / 2 * other.mean(0)
        for noisy, other in ((candidate_edges, mean_ratio_edges), (mean_ratio_edges, candidate_edges))
    ]
    standard_error = math.sqrt(2 * np.square(errors).sum())
    if abs(covariance) <= max(3 * standard_error, _MIN_SHADOW_CORRELATION * math.sqrt(abs(energy * candidate_energy))):
        return False
    return not _SHADOW_RANGE[0] * energy <= covariance <= _SHADOW_RANGE[1] * energy
