"""Geometric self-calibration of a scan: centre of rotation, detector roll, direction of rotation and orientation.

The objective is the reprojection residual of held-out rays in a coarse reconstruction, which every correction must
lower. A local Gauss-Newton search runs first. If its residual is suspect, a global multi-start search follows.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from sciray.xray.alignment import verify_alignment
from sciray.xray.correction import ContinuousParameter, Correction
from sciray.xray.hypotheses import (
    ALIGNMENT_PARAMETERS,
    ALL_PARAMETERS,
    GeometrySearch,
    Hypothesis,
    compute_gain,
    compute_total_rotation,
    is_decisively_better,
)
from sciray.xray.mismatch import compensate_motion, measure_mismatch
from sciray.xray.reprojection import Reprojection
from sciray.xray.scan import Scan

_ARC_PARAMETERS: tuple[ContinuousParameter, ...] = (*ALIGNMENT_PARAMETERS, "angle_change")
_CONE_PARAMETERS: tuple[ContinuousParameter, ...] = (*ALIGNMENT_PARAMETERS, "convergence")


class Calibration(NamedTuple):
    best: Hypothesis
    """It changes only parameters that the data determine precisely."""
    contradiction: Hypothesis | None
    """A much better fit that is imprecise: other angles, another source distance, or an axis off the detector."""


def calibrate_geometry(search: GeometrySearch, scan: Scan, initial_correction: Correction | None = None) -> Calibration:
    """Return the correction of `scan`'s geometry that its projections support.

    Args:
        search: holds the coarse form of `scan`.
        scan: line integrals at full resolution, for the conjugate rays.
        initial_correction: an earlier result to start from.
    """
    config = search.config.calibration
    large_offset = config.min_large_offset * search.coarse_pixel_size
    initial = search.evaluate_correction(initial_correction or Correction())
    aligned = search.refine_with_direction(initial, ALIGNMENT_PARAMETERS)
    # A wrong geometry can explain part of the residual of stage jitter, but motion compensation explains more.
    compensated_fit = compensate_motion(aligned.fit).fit if _is_suspect_fit(aligned.fit) else aligned.fit
    best = transposed = _try_transposed(search, aligned)
    # A transposed geometry with a large offset measures few lines twice, so it can fit the data of another geometry.
    is_centered = abs(transposed.correction.offset) < large_offset
    if _is_suspect_fit(aligned.fit) and not (is_centered and _is_convincing_fit(transposed.fit)):
        distant = _search_distant_geometries(search, aligned, is_aligned=not _is_suspect_fit(compensated_fit))
        best = _select_hypothesis(transposed, distant)
    elif _is_suspect_fit(initial.fit) and not _is_convincing_fit(best.fit):
        # An offset can explain most of the residual of a wrong arc.
        best = _refine_best(search, search.list_common_arcs(), _ARC_PARAMETERS, best)
    best = _search_angles_and_distance(search, best)
    if compensated_fit.residual < config.motion_residual_ratio * best.fit.residual and not best.correction.convergence:
        best = aligned
    if best.correction.convergence or best.correction.angle_change:
        if (rounded := _round_to_common_arc(search, best, scan)) is None:
            return Calibration(search.evaluate_correction(Correction()), best)
        best = rounded
    verified = verify_alignment(search, best, scan)
    has_offset_changed = abs(best.correction.offset - verified.correction.offset) > large_offset
    is_suspect = _is_suspect_fit(verified.fit) or search.scan.is_excluded.any()
    is_unresolved = has_offset_changed and is_suspect and is_decisively_better(best, verified)
    return Calibration(verified, best if is_unresolved else None)


def _is_suspect_fit(fit: Reprojection) -> bool:
    mismatch = measure_mismatch(fit)
    return mismatch.ratio > fit.config.calibration.suspect_ratio and mismatch.net_ratio > 0


def _is_convincing_fit(fit: Reprojection) -> bool:
    return measure_mismatch(fit).ratio < fit.config.calibration.convincing_ratio


def _select_hypothesis(candidate: Hypothesis, incumbent: Hypothesis) -> Hypothesis:
    return candidate if is_decisively_better(candidate, incumbent) else incumbent


def _refine_best(
    search: GeometrySearch,
    corrections: Iterable[Correction],
    parameters: Iterable[ContinuousParameter],
    incumbent: Hypothesis,
) -> Hypothesis:
    """Return `incumbent`, or a decisively better refinement of one of the best `corrections`."""
    config = search.config.calibration
    candidates = sorted(map(search.evaluate_correction, corrections), key=lambda hypothesis: hypothesis.fit.residual)
    for candidate in candidates[: config.max_start_count]:
        is_promising = candidate.fit.residual < config.max_start_residual_ratio * incumbent.fit.residual
        if is_promising and not _is_convincing_fit(incumbent.fit):
            incumbent = _select_hypothesis(search.refine_with_direction(candidate, parameters), incumbent)
    return incumbent


def _try_transposed(search: GeometrySearch, best: Hypothesis) -> Hypothesis:
    config = search.config.calibration
    if "transposes" in search.fixed_parameters or measure_mismatch(best.fit).ratio <= config.clean_ratio:
        return best
    transposed = search.evaluate_correction(Correction(transposes=True))
    if transposed.fit.residual > config.max_start_residual_ratio * best.fit.residual:
        return best
    return _select_hypothesis(search.refine_with_direction(transposed, ALIGNMENT_PARAMETERS), best)


def _search_distant_geometries(search: GeometrySearch, best: Hypothesis, *, is_aligned: bool) -> Hypothesis:
    """Start from geometries that a local search cannot reach, until one explains the residual.

    The fewer lines a geometry measures twice, the more data it can fit, so those with the least overlap come last.
    """
    config = search.config.calibration
    stated, transposed = Correction(), Correction(transposes=True)
    # Only a full circle is scanned with the axis near the detector's edge, or beyond it.
    is_full_circle = search.geometry.orbit.is_full_circle
    max_offset = config.max_full_circle_offset if is_full_circle else config.max_short_scan_offset
    can_roll = not is_aligned and "roll" not in search.fixed_parameters
    can_transpose = not is_aligned and "transposes" not in search.fixed_parameters
    can_leave_detector = not is_aligned and is_full_circle
    for is_allowed, corrections, parameters in (
        (not is_aligned, search.list_offsets(stated, 0, max_offset), ALIGNMENT_PARAMETERS),
        (can_roll, search.list_rolls(), ALIGNMENT_PARAMETERS),
        (True, search.list_common_arcs(), _ARC_PARAMETERS),
        (not is_aligned, search.list_cone_angles(), _CONE_PARAMETERS),
        (can_transpose, search.list_offsets(transposed, 0, max_offset), ALIGNMENT_PARAMETERS),
        (can_leave_detector, search.list_offsets(stated, *config.off_detector_offset_range), ALIGNMENT_PARAMETERS),
    ):
        if is_allowed and not _is_convincing_fit(best.fit):
            best = _refine_best(search, corrections, parameters, best)
    return best


def _search_angles_and_distance(search: GeometrySearch, best: Hypothesis) -> Hypothesis:
    """Return `best`, or a much better fit that changes either the angles or the source distance."""
    config = search.config.calibration
    if measure_mismatch(best.fit).variation_ratio < config.min_variation_ratio:
        return best
    joint = search.refine_hypothesis(best, ALL_PARAMETERS)
    if joint.fit.residual > config.improved_held_out_ratio * best.fit.residual:
        return best
    # Each search starts from the joint solution, since one parameter alone can stall in a local minimum.
    candidates = [
        search.refine_with_direction(search.vary_hypothesis(joint, {"convergence": 0.0}), _ARC_PARAMETERS),
        search.refine_with_direction(search.vary_hypothesis(joint, {"angle_change": 0.0}), _CONE_PARAMETERS),
    ]
    candidate = min(candidates, key=lambda hypothesis: hypothesis.fit.residual)
    before, after = measure_mismatch(best.fit), measure_mismatch(candidate.fit)
    is_explained = (
        after.net_ratio <= config.suspect_ratio and before.ratio**2 - after.ratio**2 > config.min_explained_ratio**2
    )
    # Where noise dominates the residual, only the part above the noise can fall by a large factor.
    is_excess_halved = after.ratio < config.improved_mismatch_ratio * before.ratio and compute_gain(candidate, best) > 0
    return candidate if is_explained and (is_excess_halved or _is_much_better(candidate, best)) else best


def _is_much_better(new: Hypothesis, old: Hypothesis) -> bool:
    """Compare the training residuals too: with few views, the held-out residual has a floor that hides a gain."""
    config = old.fit.config.calibration
    return is_decisively_better(new, old) or (
        new.fit.training_residual < config.improved_training_ratio * old.fit.training_residual
        and new.fit.residual < config.improved_held_out_ratio * old.fit.residual
    )


def _round_to_common_arc(search: GeometrySearch, best: Hypothesis, scan: Scan) -> Hypothesis | None:
    """Return `best` with an arc of 180 or 360 degrees, or with the stated one, if that fits as well. Otherwise None."""
    if best.correction.convergence:
        return None
    angle_changes = [0.0]
    if scan.held_out is None:
        stated_arc, view_count = compute_total_rotation(scan.geometry), len(scan.geometry)
        # A scanner may or may not take its last view at the end of the arc.
        end_factors = (1, view_count / (view_count - 1))
        angle_changes += [arc * factor / stated_arc - 1 for arc in (math.pi, math.tau) for factor in end_factors]
    angle_change = min(angle_changes, key=lambda change: abs(change - best.correction.angle_change))
    rounded = search.vary_hypothesis(best, {"angle_change": angle_change})
    rounded = search.refine_hypothesis(rounded, ALIGNMENT_PARAMETERS)
    if compute_gain(best, rounded) >= search.config.search.min_gain:
        return None
    if not angle_change:
        return rounded
    for sign in (-1, 1):
        perturbed_change = (1 + angle_change) * (1 + sign * search.config.calibration.arc_precision) - 1
        if not compute_gain(rounded, search.vary_hypothesis(rounded, {"angle_change": perturbed_change})) > 0:
            return None
    return rounded
