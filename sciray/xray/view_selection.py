"""Finds a scan's outlier views, and detects a stack in lexicographic order."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sciray.xray.geometry import Geometry
from sciray.xray.mismatch import find_outlier_views
from sciray.xray.reprojection import CoarseScan, Reprojection, reproject_scan
from sciray.xray.scan import Scan


def find_extreme_views(scan: CoarseScan) -> NDArray[np.bool_]:
    """Return (views,) whether a view is empty or has an extreme mean line integral, which would dominate a fit."""
    config = scan.config.view_selection
    means = np.nan_to_num(scan.projections).mean((1, 2))
    median = float(np.median(means))
    deviations = np.abs(means - median)
    max_deviation = max(
        config.extreme_deviation_ratio * float(np.median(deviations)),
        config.extreme_level_ratio * abs(median),
        config.min_extreme_deviation,
    )
    is_extreme = (deviations > max_deviation) | np.isnan(scan.projections).all((1, 2))
    return is_extreme & (is_extreme.mean() <= config.max_excluded_fraction)


def fit_without_outliers(scan: CoarseScan, geometry: Geometry) -> Reprojection:
    """Return the fit whose scan excludes the outlier views. `scan.is_excluded` is the initial guess."""
    config = scan.config.view_selection
    fit = reproject_scan(scan, geometry)
    for _ in range(config.max_round_count):
        is_outlier = find_outlier_views(fit)
        is_outlier &= is_outlier.mean() <= config.max_excluded_fraction
        if np.array_equal(is_outlier, fit.scan.is_excluded):
            break
        fit = reproject_scan(scan.exclude_views(is_outlier), geometry)
    return fit


def find_numerical_order(scan: CoarseScan, geometry: Geometry) -> NDArray[np.integer] | None:
    """Return the permutation that undoes a lexicographic order, with 10 before 2, or None if the views have another."""
    max_ratio = scan.config.view_selection.max_reordered_ratio

    def sum_squared_steps(order: NDArray[np.integer]) -> float:
        return float(np.nansum(np.square(np.diff(scan.projections[order], axis=0))))

    view_count = len(geometry)
    orders = [np.argsort(sorted(range(first_number, first_number + view_count), key=str)) for first_number in (0, 1)]
    order = min(orders, key=sum_squared_steps)
    if sum_squared_steps(order) >= max_ratio * sum_squared_steps(np.arange(view_count)):
        return None
    reordered = replace(scan, projections=scan.projections[order], noise=scan.noise[order])
    is_better = reproject_scan(reordered, geometry).residual < max_ratio * reproject_scan(scan, geometry).residual
    return order if is_better else None


def keep_views(scan: Scan, views: NDArray[np.integer]) -> Scan:
    """Return `scan` with only the ascending indices `views`. Memory-mapped projections are compacted in place."""
    if not isinstance(scan.projections, np.memmap):
        return scan[views]
    for target, source in enumerate(views):
        scan.projections[target] = scan.projections[source]
    return replace(scan, projections=scan.projections[: len(views)], geometry=scan.geometry[views])
