"""Metrics of a hidden scene against its ground truth. Their keys are those of ns-eval's JSON file."""

import numpy as np

from sciray.image_metrics import compute_psnr, compute_ssim
from sciray.nlos.capture import Array, Hidden


def compute_metrics(scene: Hidden, true_intensity: Array, true_depth: Array) -> dict[str, float]:
    """Return the PSNR in dB and the SSIM of the gain-matched intensity, followed by the depth metrics."""
    intensity = match_gain(scene.intensity, true_intensity)
    return {
        "psnr": compute_psnr(intensity, true_intensity),
        "ssim": compute_ssim(intensity, true_intensity),
        **compute_depth_metrics(scene.depth, true_depth),
    }


def compute_depth_metrics(depth: Array, true_depth: Array) -> dict[str, float]:
    """Compare two depth maps in metres, in which NaN marks the background.

    The RMSE and the mean absolute error are over the pixels where both have a depth. `within_2cm` is a fraction of the
    true foreground, so a missing pixel counts against it. `outline_iou` is the IoU of the two foreground masks.
    """
    is_foreground, is_true_foreground = np.isfinite(depth), np.isfinite(true_depth)
    intersection, union = is_foreground & is_true_foreground, is_foreground | is_true_foreground
    errors = np.abs(depth - true_depth)
    common_errors = errors[intersection] if intersection.any() else np.array([np.nan])
    return {
        "depth_rmse": float(np.sqrt(np.mean(common_errors**2))),
        "depth_mean_error": float(common_errors.mean()),
        "within_2cm": float(np.mean(errors[is_true_foreground] <= 0.02)),
        "outline_iou": float(intersection.sum() / union.sum()),
    }


def match_gain(intensity: Array, true_intensity: Array) -> Array:
    """Return `intensity`, which has no unit, times the non-negative least-squares gain to `true_intensity`."""
    return intensity * max(float((intensity * true_intensity).sum()), 0) / max(float((intensity**2).sum()), 1e-30)
