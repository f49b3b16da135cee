"""Error metrics of a DEM against a ground truth on the same grid."""

import numpy as np

from sciray.terrain.site import Array

_MEDIAN_ABSOLUTE_NORMAL = 0.6745
"""The median of |x| for a standard normal x."""


def compute_dem_errors(
    estimate: Array, truth: Array, tolerance: float, uncertainty: Array | None = None
) -> dict[str, float]:
    """Return the error metrics by name. Errors are in metres, over the cells where both DEMs have a value.

    `filled` is the fraction of the truth's cells that have an estimate, and `coverage` the fraction whose error is
    within `tolerance` metres; holes count against both. `site_error` is over the central disc whose diameter is a
    tenth of the grid's side. With an `uncertainty`, `rank_correlation` is Spearman's between it and the absolute
    error, and `error_over_uncertainty` is 1 if it is calibrated.
    """
    errors = estimate - truth
    has_truth, has_error = np.isfinite(truth), np.isfinite(errors)
    center = (np.array(truth.shape)[:, None, None] - 1) / 2
    is_at_site = np.hypot(*(np.indices(truth.shape) - center)) < len(truth) / 20
    valid_errors = errors[has_error]
    metrics = {
        "mean_error": np.abs(valid_errors).mean(),
        "bias": valid_errors.mean(),
        "mean_error_without_bias": np.abs(valid_errors - valid_errors.mean()).mean(),
        "site_error": np.abs(errors[has_error & is_at_site]).mean(),
        "filled": has_error[has_truth].mean(),
        "coverage": (np.abs(errors[has_truth]) <= tolerance).mean(),
    }
    if uncertainty is not None:
        from scipy.stats import spearmanr

        sigmas = uncertainty[has_error]
        metrics["rank_correlation"] = spearmanr(sigmas, np.abs(valid_errors)).statistic
        metrics["error_over_uncertainty"] = np.median(np.abs(valid_errors) / sigmas) / _MEDIAN_ABSOLUTE_NORMAL
    return {name: float(value) for name, value in metrics.items()}
