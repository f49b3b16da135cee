"""Compares a reprojection's residual with the measured noise and the allowed model error."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.distance import cdist

from sciray.xray.consistency_config import MismatchConfig
from sciray.xray.grid import Array
from sciray.xray.reprojection import Reprojection, compute_rms, reproject_scan


class Mismatch(NamedTuple):
    ratio: float
    """The held-out residual, less the noise, over the allowed model error."""
    net_ratio: float
    """`ratio` less the undersampling error: few views cannot predict all of the object's detail."""
    unexplained_variation: float
    """The fraction, in amplitude, of the differences between views that the reconstruction does not explain."""
    variation_ratio: float
    """Those differences over the allowed model error. It is near 0 for an object that is symmetric about the axis."""
    severity: float
    """The larger of `net_ratio` and `unexplained_variation`, each over its limit. Above 1, the geometry is wrong."""


class MotionCompensation(NamedTuple):
    fit: Reprojection
    """The fit of the shifted views."""
    rms_shift: float
    """In the scan's own pixels."""


def _compute_allowed_errors(images: Array, config: MismatchConfig) -> Array:
    """Return the (views,) RMS model error that is allowed for (views, rows, columns) coarse line integrals."""
    edge_energies = sum(np.square(gradient).mean((1, 2)) for gradient in _compute_gradients(images))
    return np.sqrt(config.edge_error**2 * edge_energies + config.signal_error**2 * np.square(images).mean((1, 2)))


def _compute_view_allowances(images: Array, config: MismatchConfig) -> Array:
    """Return the allowed errors, raised to their RMS: a view of little material has the reconstruction's errors too."""
    allowed_errors = _compute_allowed_errors(images, config)
    return allowed_errors.clip(compute_rms(allowed_errors))


def _compute_gradients(images: Array) -> list[Array]:
    return [np.nan_to_num(np.gradient(images, axis=axis)) for axis in (1, 2) if images.shape[axis] > 1]


def _fill_missing_pixels(fit: Reprojection) -> Array:
    """Return the measured views, with the prediction in place of the pixels that are not finite."""
    return np.where(np.isfinite(fit.scan.measured), fit.scan.measured, fit.predicted)


def measure_mismatch(fit: Reprojection) -> Mismatch:
    scan, config, measured = fit.scan, fit.config.mismatch, _fill_missing_pixels(fit)
    allowed_error = max(compute_rms(_compute_allowed_errors(measured, config)), 1e-30)

    def compute_excess(differences: Array, noise_factor: float) -> float:
        return math.sqrt(max(compute_rms(differences) ** 2 - noise_factor**2 * scan.noise_variance, 0))

    variation = compute_excess(measured - measured.mean(0), 1)
    excess = compute_excess(fit.differences[scan.is_held_out], config.noise_factor)
    varying_excess = compute_excess((fit.differences - fit.differences.mean(0))[scan.is_held_out], config.noise_factor)
    net_ratio = math.sqrt(max(excess**2 - (config.undersampling_error * variation) ** 2, 0)) / allowed_error
    unexplained_variation = varying_excess / max(variation, config.min_variation_ratio * allowed_error)
    return Mismatch(
        ratio=excess / allowed_error,
        net_ratio=net_ratio,
        unexplained_variation=unexplained_variation,
        variation_ratio=variation / allowed_error,
        severity=max(net_ratio / config.max_net_ratio, unexplained_variation / config.max_unexplained_variation),
    )


def compensate_motion(fit: Reprojection) -> MotionCompensation:
    """Fit a small shift and a line-integral offset to each view, by projection matching.

    Stage jitter and an unsteady source blur a result, but they do not contradict the geometry.
    """
    scan, config, measured = fit.scan, fit.config.mismatch, _fill_missing_pixels(fit)
    view_count = len(measured)
    axes = [axis for axis in (0, 1) if measured.shape[axis + 1] > 1]
    shifts, offsets = np.zeros((view_count, 2)), np.zeros(view_count)
    for _ in range(config.motion_iteration_count):
        basis = np.stack([*_compute_gradients(fit.predicted), np.ones_like(measured)], -1)
        basis = basis.reshape(view_count, -1, len(axes) + 1)
        changes = (np.linalg.pinv(basis, rcond=1e-3) @ fit.differences.reshape(view_count, -1, 1))[..., 0]
        # A change that is common to all views is an error of the geometry.
        changes -= changes.mean(0)
        shift_changes, offset_changes = changes[:, :-1], changes[:, -1]
        shifts[:, axes] = (shifts[:, axes] - shift_changes).clip(-config.max_jitter, config.max_jitter)
        offsets += offset_changes
        projections = scan.projections.copy()
        for view, image, shift, offset in zip(scan.fitted_views, measured, shifts, offsets, strict=True):
            projections[view] += ndimage.shift(image, shift, mode="nearest") + offset - image
        fit = reproject_scan(replace(scan, projections=projections), fit.geometry, fit.grid)
    return MotionCompensation(fit, compute_rms(np.linalg.norm(shifts * scan.binning_factors, axis=1)))


def find_outlier_views(fit: Reprojection) -> NDArray[np.bool_]:
    """Return (views,) whether each view contradicts the others, or has no finite pixel."""
    config, predicted = fit.config.mismatch, fit.predict_all_views()
    differences = predicted - fit.scan.projections
    pixel_counts = np.isfinite(differences).sum((1, 2))
    residuals = np.sqrt(np.nansum(np.square(differences), (1, 2)) / pixel_counts.clip(1))
    median_residual = np.median(residuals[pixel_counts > 0])
    limits = np.maximum(config.outlier_ratio * median_residual, _compute_view_allowances(predicted, config))
    is_outlier = (residuals > limits) & ~_is_undersampled(fit, predicted, residuals)
    # Model error, as of a plate that is seen edge-on, rises gradually from view to view. A bad view differs abruptly.
    for (run,) in ndimage.find_objects(ndimage.label(is_outlier)[0]):
        window = residuals[max(run.start - 1, 0) : run.stop + 1]
        is_outlier[run] = any(max(pair) > config.min_outlier_step * min(pair) for pair in pairwise(window))
    return is_outlier | (pixel_counts == 0)


def _is_undersampled(fit: Reprojection, predicted: Array, residuals: Array) -> NDArray[np.bool_]:
    """Return (views,) whether a view resembles its prediction, but changes too fast with the angle to match it.

    The other views cannot predict a plate that is seen edge-on, and that view is the one that resolves the plate.
    """
    config = fit.config.mismatch
    steps = np.pad(np.sqrt(np.square(np.diff(predicted, axis=0)).mean((1, 2))), 1)
    own_errors, min_errors = _compute_matching_errors(fit, predicted)
    return (
        (residuals < config.max_undersampled_step_ratio * np.maximum(steps[:-1], steps[1:]))
        & (residuals < config.undersampling_error * np.sqrt(np.square(predicted).mean((1, 2))))
        & (own_errors < config.misplacement_ratio**2 * min_errors)
    )


def _compute_matching_errors(fit: Reprojection, predicted: Array) -> tuple[Array, Array]:
    """Return each view's mean squared difference from the reprojection at its own angle, and at the best angle."""
    measured = np.where(np.isfinite(fit.scan.projections), fit.scan.projections, predicted)
    distances = cdist(measured.reshape(len(measured), -1), fit.predicted.reshape(len(fit.predicted), -1), "sqeuclidean")
    return np.square(predicted - measured).mean((1, 2)), distances.min(1) / measured[0].size


def count_misplaced_views(fit: Reprojection) -> int:
    """Return how many views match the reprojection at another angle much better than that at their own."""
    config, predicted = fit.config.mismatch, fit.predict_all_views()
    own_errors, min_errors = _compute_matching_errors(fit, predicted)
    floors = (
        np.square(config.misplacement_floor * _compute_view_allowances(predicted, config)) + fit.scan.noise_variance
    )
    return int(np.count_nonzero(own_errors > config.misplacement_ratio**2 * min_errors + floors))
