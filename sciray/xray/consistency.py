"""The consistency check: calibrates a scan, excludes outlier views, and rejects a geometry that the data contradict."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.xray import coverage, diagnostics
from sciray.xray.calibration import Calibration, calibrate_geometry
from sciray.xray.consistency_config import DEFAULT_CONSISTENCY_CONFIG, ConsistencyConfig
from sciray.xray.correction import Correction
from sciray.xray.geometry import Geometry
from sciray.xray.hypotheses import GeometrySearch, Hypothesis, compute_total_rotation, is_decisively_better
from sciray.xray.mismatch import compensate_motion, count_misplaced_views, measure_mismatch
from sciray.xray.reprojection import CoarseScan, compute_rms, reproject_scan, use_one_kernel_thread
from sciray.xray.scan import Scan
from sciray.xray.view_selection import find_extreme_views, find_numerical_order, fit_without_outliers, keep_views

_MAX_LISTED_VIEW_COUNT = 12
_RESIDUAL_EVIDENCE = "the reprojection residual"
_WRONG_ANGLES = "The angles are wrong (arc, step or unit), or the images are not in the order of the angles."
_WRONG_GEOMETRY = (
    "The geometry is not as stated: the source distance, the pixel size, the centre of rotation (`axis_column`), the "
    "detector roll, the direction of rotation, a horizontal axis, or a tilted or helical trajectory."
)
_WRONG_IMAGES = (
    "The sample moved during the scan, some views are bad (`exclude_views`), or the images are of another type "
    "(`image_type`, flat fields)."
)


def can_check(geometry: Geometry, config: ConsistencyConfig) -> bool:
    return len(geometry) >= config.min_view_count and max(geometry.shape) >= config.min_detector_side


@use_one_kernel_thread()
def check_scan(
    scan: Scan,
    *,
    calibrates: bool = True,
    fixed_parameters: Collection[str] = (),
    excludes_views: bool = True,
    allows_mismatch: bool = False,
    view_numbers: NDArray[np.integer] | None = None,
    config: ConsistencyConfig = DEFAULT_CONSISTENCY_CONFIG,
) -> Scan:
    """Return `scan` with its corrections, which its notes and its manifest record.

    Args:
        scan: line integrals in the geometry that the files state.
        calibrates: whether the geometry may be changed.
        fixed_parameters: the fields of a Correction that the user has stated.
        excludes_views: whether outlier views are excluded.
        allows_mismatch: whether a gross mismatch gives a note instead of a UserError.
        view_numbers: (views,) the index by which messages name each view. The default counts from 0.
        config: the thresholds.
    """
    if not can_check(scan.geometry, config):
        return _add_note(
            scan,
            f"the geometry could not be checked, which needs {config.min_view_count} views and "
            f"{config.min_detector_side} pixels across. It is used as stated.",
        )
    if view_numbers is None:
        view_numbers = np.arange(len(scan.geometry))
    coarse_scan = CoarseScan.from_scan(scan, config)
    if calibrates and (order := find_numerical_order(coarse_scan, scan.geometry)) is not None:
        scan = _add_note(
            replace(scan, projections=scan.projections[order]),
            "the images were stacked in lexicographic order, with 10 before 2, so they were reordered.",
        )
        view_numbers, coarse_scan = view_numbers[order], CoarseScan.from_scan(scan, config)
    if excludes_views:
        stated_fit = fit_without_outliers(coarse_scan.exclude_views(find_extreme_views(coarse_scan)), scan.geometry)
    else:
        stated_fit = reproject_scan(coarse_scan, scan.geometry)
    calibration = Calibration(Hypothesis(Correction(), stated_fit), None)
    if calibrates:
        calibration = calibrate_geometry(GeometrySearch(stated_fit, fixed_parameters), scan)
    if excludes_views and calibration.best.correction != Correction():
        # A wrong geometry can hide an outlier, or make a good view appear to be one.
        coarse_scan = fit_without_outliers(stated_fit.scan, calibration.best.fit.geometry).scan
        if not np.array_equal(coarse_scan.is_excluded, stated_fit.scan.is_excluded):
            stated_fit = reproject_scan(coarse_scan, scan.geometry)
            search = GeometrySearch(stated_fit, fixed_parameters)
            calibration = calibrate_geometry(search, scan, calibration.best.correction)
    correction, fit = calibration.best

    mismatch, note = measure_mismatch(fit), None
    if mismatch.severity > 1 and calibration.contradiction is None:
        compensation = compensate_motion(fit)
        mismatch, note = measure_mismatch(compensation.fit), _describe_jitter(compensation.rms_shift)
    if (
        calibration.contradiction
        or mismatch.severity > 1
        or count_misplaced_views(fit) > config.mismatch.max_misplaced_view_count
    ):
        message = _describe_mismatch(scan, calibration, suggests_calibration=not (calibrates or allows_mismatch))
        if not allows_mismatch:
            raise UserError(f"{message}\nTo reconstruct it regardless, set `allow_mismatch`.")
        # A correction that leaves a gross mismatch is no more likely to be right than the stated geometry.
        correction, fit = Correction(), stated_fit
        note = f"`allow_mismatch` is set, and the result is probably wrong: {' '.join(message.split())}"

    scan = _apply_correction(scan, correction)
    if note is not None:
        scan = _add_note(scan, note)
    manifest = scan.manifest.with_residuals(
        held_out_line_integral_rms_as_stated=stated_fit.residual,
        held_out_line_integral_rms=fit.residual,
        noise_line_integral_rms=math.sqrt(fit.scan.noise_variance),
        mismatch_to_limit_ratio=mismatch.severity,
    )
    return _drop_outlier_views(replace(scan, manifest=manifest), stated_fit.scan.is_excluded, view_numbers)


def _add_note(scan: Scan, note: str) -> Scan:
    return replace(scan, notes=(*scan.notes, note))


def _drop_outlier_views(scan: Scan, is_outlier: NDArray[np.bool_], view_numbers: NDArray[np.integer]) -> Scan:
    if not is_outlier.any():
        return scan
    numbers = [str(number) for number in view_numbers[is_outlier]]
    listing = ", ".join(numbers[:_MAX_LISTED_VIEW_COUNT])
    if len(numbers) > _MAX_LISTED_VIEW_COUNT:
        listing += " and others"
    note = f"{len(numbers)} of {len(is_outlier)} views contradict the others, and are excluded: {listing}."
    manifest = scan.manifest.with_inference("exclude_views", " ".join(numbers), "their reprojection residuals")
    return keep_views(_add_note(replace(scan, manifest=manifest), note), np.flatnonzero(~is_outlier))


@use_one_kernel_thread()
def compute_relative_residual(scan: Scan, config: ConsistencyConfig) -> float:
    """Return the held-out residual over the standard deviation of the line integrals, so that their scale cancels."""
    coarse_scan = CoarseScan.from_scan(scan, config)
    standard_deviation = float(np.nanstd(coarse_scan.measured))
    if not standard_deviation > 0:
        return math.inf
    return reproject_scan(coarse_scan, scan.geometry).residual / standard_deviation


def _compute_arc_degrees(geometry: Geometry) -> float:
    return math.degrees(compute_total_rotation(geometry))


def _apply_correction(scan: Scan, correction: Correction) -> Scan:
    """Return `scan` and its held-out views in the corrected geometry, with a note for each change."""
    if correction == Correction():
        return scan
    geometry, notes, manifest = correction.correct_geometry(scan.geometry), [], scan.manifest
    if correction.transposes:
        orientation = "vertical" if geometry.is_upright else "horizontal"
        manifest = manifest.with_inference("axis_orientation", orientation, _RESIDUAL_EVIDENCE)
        notes.append(
            f"the rotation axis is {orientation} in the images. They are assumed to be transposed; if the camera was "
            "rotated instead, the result may be upside down."
        )
    if correction.angle_change:
        notes.append(
            f"the data show that the views span {_compute_arc_degrees(geometry):.1f} degrees, not "
            f"{_compute_arc_degrees(scan.geometry):.1f}, so the angles were scaled."
        )
        geometry = replace(geometry, view_angles=None)
    if correction.reverses:
        for inference in manifest.inferences:
            if inference.parameter == "rotation_direction":
                direction = "anticlockwise" if inference.value == "clockwise" else "clockwise"
                manifest = manifest.with_inference(inference.parameter, direction, _RESIDUAL_EVIDENCE)
        notes.append(
            "the data contradict the stated direction of rotation, so it was reversed. If the images were mirrored "
            "instead, the result is mirrored too."
        )
    if correction.offset:
        unshifted = replace(correction, offset=0.0).correct_geometry(scan.geometry)
        notes.append(
            f"the centre of rotation was moved from {'column' if geometry.is_upright else 'row'} "
            f"{diagnostics.compute_axis_position(unshifted):.2f} to {diagnostics.compute_axis_position(geometry):.2f}."
        )
    if correction.roll:
        roll_degrees = f"{math.degrees(correction.roll):.3f}"
        manifest = manifest.with_inference("detector_roll", roll_degrees, _RESIDUAL_EVIDENCE)
        notes.append(f"the detector was rolled by {roll_degrees} degrees.")
    held_out = scan.held_out
    if held_out is not None:
        held_out = replace(held_out, geometry=correction.correct_geometry(held_out.geometry, scan.geometry))
    return replace(scan, geometry=geometry, held_out=held_out, notes=(*scan.notes, *notes), manifest=manifest)


def _describe_jitter(rms_shift: float) -> str:
    return (
        f"the views are consistent only if each is shifted, by {rms_shift:.1f} pixels RMS, and has its own flux. The "
        "stage, the sample or the source was unsteady, and the result will be blurred."
    )


def _describe_mismatch(scan: Scan, calibration: Calibration, *, suggests_calibration: bool) -> str:
    fit = calibration.best.fit
    causes = _list_causes(scan, calibration, suggests_calibration=suggests_calibration)
    return (
        "the projections contradict their geometry: a coarse reconstruction has a residual of "
        f"{fit.residual:.3g} RMS on held-out rays, where the noise is {math.sqrt(fit.scan.noise_variance):.2g} and the "
        f"line integrals are {compute_rms(np.nan_to_num(fit.scan.measured)):.3g}. Likely causes:"
        + "".join(f"\n  {number}. {cause}" for number, cause in enumerate(causes, 1))
    )


def _list_causes(scan: Scan, calibration: Calibration, *, suggests_calibration: bool) -> list[str]:
    """Return the likely causes of a mismatch. `suggests_calibration` runs the calibration that the user disabled."""
    if suggests_calibration:
        stated = calibration.best
        calibration = calibrate_geometry(GeometrySearch(stated.fit), scan)
        if calibration.contradiction is None and is_decisively_better(calibration.best, stated):
            changes = _apply_correction(replace(scan, notes=()), calibration.best.correction).notes
            return [f"The geometry needs calibration, but `calibrate=False` is set. Without it, {' '.join(changes)}"]
    if calibration.contradiction is None:
        return [_WRONG_ANGLES, _WRONG_GEOMETRY, _WRONG_IMAGES]
    correction, geometry = calibration.contradiction.correction, calibration.contradiction.fit.geometry
    if correction.convergence:
        stated_distance = coverage.compute_source_distance(scan.geometry)
        stated_source = "a parallel beam" if scan.geometry.parallel else f"{stated_distance:.4g}"
        return [
            "The source distance or the pixel size is wrong. At the stated resolution, the data fit a source about "
            f"{coverage.compute_source_distance(geometry):.3g} {scan.unit} from the axis, not {stated_source}. Check "
            "`source_to_axis`, `source_to_detector` and `pixel_size`.",
            _WRONG_ANGLES,
        ]
    if not correction.angle_change:
        return [
            f"The centre of rotation is near column {diagnostics.compute_axis_position(geometry):.0f}, where too few "
            "lines are measured twice to locate it. Set `axis_column`.",
            _WRONG_ANGLES,
        ]
    return [
        f"The angles are wrong: the data fit an arc of about {_compute_arc_degrees(geometry):.0f} degrees, not "
        f"{_compute_arc_degrees(scan.geometry):.0f}. Check `arc` or `step`.",
        "The images are not in the order of the angles.",
        _WRONG_GEOMETRY,
    ]
