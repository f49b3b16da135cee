"""Refines a coarse estimate of the centre of rotation and the detector roll, and verifies it by reprojection."""

from dataclasses import replace

import numpy as np

from sciray.xray import coverage
from sciray.xray.conjugate_rays import ConjugateEstimate, estimate_from_conjugate_rays
from sciray.xray.correction import ContinuousParameter, Correction
from sciray.xray.hypotheses import (
    ALIGNMENT_PARAMETERS,
    GeometrySearch,
    Hypothesis,
    compute_gain,
    is_consistently_better,
)
from sciray.xray.reprojection import CoarseScan, reproject_scan
from sciray.xray.scan import Scan


def verify_alignment(search: GeometrySearch, best: Hypothesis, scan: Scan) -> Hypothesis:
    """Return `best` with its offset and its roll at full precision, or at 0 if they do not lower the residual."""
    best = _extend_offset(search, _drop_unconstrained_roll(search, best))
    confirmed_names: set[ContinuousParameter] = set()
    if (near_edge := _search_near_edge(search, best, scan)) is not None:
        best = near_edge
        confirmed_names.add("offset")
    names = search.list_free_parameters(ALIGNMENT_PARAMETERS)
    if (estimate := _estimate_change(search, scan, best.correction, search.config.alignment.search_width)) is not None:
        for name in names:
            if (proposal := _try_conjugate_estimate(search, best, estimate, name)) is not None:
                best = proposal
                confirmed_names.add(name)
    if unconfirmed_names := [name for name in names if name not in confirmed_names and best.correction.get_value(name)]:
        best = _refine_on_finer_grid(search, best, scan, unconfirmed_names)
    for name in reversed(names):
        is_confirmed = name in confirmed_names
        if best.correction.get_value(name) and not _is_verified(search, best, name, is_confirmed=is_confirmed):
            best = search.vary_hypothesis(best, {name: 0.0})
    return best


def _try_conjugate_estimate(
    search: GeometrySearch, best: Hypothesis, estimate: ConjugateEstimate, name: ContinuousParameter
) -> Hypothesis | None:
    """Return `best` with the conjugate rays' value of `name`, or None if the reprojection contradicts that value."""
    config = search.config
    change, tolerance = estimate.get_change(name)
    value, max_loss = best.correction.get_value(name) + change, config.search.min_gain
    if not abs(value) > tolerance:
        value, max_loss = 0.0, config.search.min_decisive_gain
    proposal = search.vary_hypothesis(best, {name: value})
    # On a short scan the conjugate rays are extrapolated between views, so they may be the less precise method.
    is_worse = proposal.fit.residual > config.alignment.max_short_scan_residual_ratio * best.fit.residual
    if is_worse and value and not search.geometry.orbit.is_full_circle:
        return None
    return proposal if compute_gain(best, proposal) < max_loss else None


def _drop_unconstrained_roll(search: GeometrySearch, best: Hypothesis) -> Hypothesis:
    """Return `best` without a roll that has no gain. Such a roll can drift far, and then biases the offset."""
    if abs(best.correction.roll) < search.config.alignment.min_tested_roll * search.coarse_pixel_steps["roll"]:
        return best
    unrolled = search.refine_hypothesis(search.vary_hypothesis(best, {"roll": 0.0}), ["offset"])
    return best if compute_gain(best, unrolled) > 0 else unrolled


def _extend_offset(search: GeometrySearch, best: Hypothesis) -> Hypothesis:
    """Continue a large offset on a short scan by a line search. Gauss-Newton stalls there, on a small gradient."""
    step = np.sign(best.correction.offset) * search.coarse_pixel_size
    if search.geometry.orbit.is_full_circle or abs(best.correction.offset) < abs(step) or not step:
        return best
    for _ in range(search.config.alignment.max_extension_count):
        extended = search.vary_hypothesis(best, {"offset": best.correction.offset + float(step)})
        if extended.fit.residual >= best.fit.residual:
            break
        best = extended
    return best


def _estimate_change(
    search: GeometrySearch, scan: Scan, correction: Correction, search_width: float
) -> ConjugateEstimate | None:
    """Return the conjugate rays' estimate of what `correction` leaves uncorrected, without the excluded views."""
    corrected = replace(scan, geometry=correction.correct_geometry(scan.geometry))
    if search.scan.is_excluded.any():
        corrected = corrected[np.flatnonzero(~search.scan.is_excluded)]
    return estimate_from_conjugate_rays(corrected, search_width, search.config.conjugate_rays)


def _search_near_edge(search: GeometrySearch, best: Hypothesis, scan: Scan) -> Hypothesis | None:
    """Return the axis position at which the conjugate rays in a half-fan scan's narrow overlap match, if any."""
    config, geometry = search.config.alignment, best.fit.geometry
    low, high = np.sort(coverage.compute_edge_distances(geometry)).mean(0)
    overlap = min(-low, high) / (high - low)
    if not (best.correction.offset and geometry.orbit.is_full_circle and overlap < config.edge_zone):
        return None
    # The effect of an offset on the overlap depends on the magnification, and on which side of the detector is short.
    shifted_geometry = Correction(offset=1.0).correct_geometry(geometry)
    shifted_low, shifted_high = np.sort(coverage.compute_edge_distances(shifted_geometry)).mean(0)
    overlap_per_offset = min(-shifted_low, shifted_high) / (high - low) - overlap
    candidates = []
    for start_overlap in config.edge_starts:
        offset = best.correction.offset + float((start_overlap - overlap) / overlap_per_offset)
        search_width = config.edge_search_fraction * start_overlap
        estimate = _estimate_change(search, scan, replace(best.correction, offset=offset), search_width)
        if estimate is not None and estimate.correlation > config.min_edge_correlation:
            candidates.append((estimate.correlation, offset + estimate.offset))
    if not candidates:
        return None
    _, offset = max(candidates)
    proposal = search.vary_hypothesis(best, {"offset": offset})
    return proposal if compute_gain(best, proposal) < config.max_edge_loss else None


def _refine_on_finer_grid(
    search: GeometrySearch, best: Hypothesis, scan: Scan, names: list[ContinuousParameter]
) -> Hypothesis:
    config = search.config.alignment
    fine_scan = CoarseScan.from_scan(scan, search.config, config.fine_side).exclude_views(search.scan.is_excluded)
    fine_search = GeometrySearch(reproject_scan(fine_scan, best.fit.geometry))
    initial = fine_search.evaluate_correction(Correction())
    change = fine_search.refine_hypothesis(initial, names, config.fine_min_predicted_gain).correction
    values = {name: best.correction.get_value(name) + change.get_value(name) for name in names}
    return search.vary_hypothesis(best, values)


def _is_verified(search: GeometrySearch, best: Hypothesis, name: ContinuousParameter, *, is_confirmed: bool) -> bool:
    """Return whether `best`'s value of `name` fits the held-out rays better than the stated value.

    `is_confirmed` is whether the conjugate rays gave the value.
    """
    config = search.config
    value, step = best.correction.get_value(name), search.coarse_pixel_steps[name]
    stated = search.vary_hypothesis(best, {name: 0.0})
    gain = compute_gain(best, stated)
    if is_confirmed:
        is_unresolved = (
            abs(value) < config.alignment.min_resolved_shift * step
            and max(search.scan.binning_factors) >= config.alignment.min_large_binning
        )
        # On a short scan, an object with sharp edges along the rows biases both methods alike.
        is_better = is_consistently_better(best, stated) if search.geometry.orbit.is_full_circle else gain > 0
        return is_better or (gain == 0 and is_unresolved)
    if not gain > config.search.min_gain:
        return False
    # The residual must rise again beyond the value, or the data give only a bound.
    return compute_gain(best, search.vary_hypothesis(best, {name: value + np.sign(value) * step})) > 0
