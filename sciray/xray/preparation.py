"""Converts a raw scan to calibrated line integrals that have been checked against their geometry.

`consistency` imports torch, which `preview_scan` does not need, so it is imported inside the functions that use it.
"""

import math
from dataclasses import replace

from sciray.errors import UserError, check_ranges
from sciray.sampling import select_evenly
from sciray.xray import diagnostics, rings
from sciray.xray.conjugate_rays import estimate_from_conjugate_rays
from sciray.xray.consistency_config import DEFAULT_CONSISTENCY_CONFIG, ConsistencyConfig
from sciray.xray.correction import Correction
from sciray.xray.image_type import ImageType
from sciray.xray.preparation_options import PreparationOptions
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan

MAX_PIXEL_COUNT = 2**28


def prepare_scan(
    raw_scan: RawScan,
    options: PreparationOptions,
    max_pixel_count: float = MAX_PIXEL_COUNT,
    rows: range | None = None,
    config: ConsistencyConfig = DEFAULT_CONSISTENCY_CONFIG,
) -> Scan:
    """Return line integrals in a calibrated geometry, with notes and a manifest. A gross mismatch raises UserError.

    Args:
        raw_scan: a reader's result.
        options: what the user has stated or disabled.
        max_pixel_count: in all views. It sets the binning, unless `options` does.
        rows: the only detector rows that the caller needs. All are read if the axis is horizontal.
        config: the thresholds of the calibration and the check.
    """
    from sciray.xray.consistency import check_scan

    if unknown_views := set(options.exclude_views or ()) - set(raw_scan.get_view_numbers().tolist()):
        raise UserError(f"`exclude_views` names view {min(unknown_views)}, which is not among the views that are read.")
    configured = _apply_options(raw_scan, options)
    if configured.image_type is None:
        configured = _decide_image_type(configured, options, config)
    scan = check_scan(
        _load_scan(configured, options, max_pixel_count, rows if configured.geometry.is_upright else None),
        calibrates=options.calibrate,
        fixed_parameters=options.list_stated_corrections(),
        excludes_views=options.exclude_views is None,
        allows_mismatch=options.allow_mismatch,
        view_numbers=configured.get_view_numbers(),
        config=config,
    )
    if rows is not None and configured.geometry.is_upright and not scan.geometry.is_upright:
        # Calibration transposed the images, so `rows` selected the wrong pixels.
        return prepare_scan(raw_scan, options, max_pixel_count, config=config)
    return rings.suppress_rings(scan) if options.suppress_rings and configured.image_type != "line-integral" else scan


def preview_scan(
    raw_scan: RawScan,
    options: PreparationOptions,
    max_pixel_count: float,
    config: ConsistencyConfig = DEFAULT_CONSISTENCY_CONFIG,
) -> Scan:
    """Return line integrals in the stated geometry, with a note if conjugate rays contradict its centre of rotation."""
    raw_scan = _apply_options(raw_scan, options)
    if raw_scan.image_type is None:
        guess = raw_scan.guess_image_type()
        raw_scan = _record_image_type(raw_scan, guess.image_type, guess.evidence)
    scan = _load_scan(raw_scan, options, max_pixel_count, None)
    if not options.calibrate:
        return scan
    estimate = estimate_from_conjugate_rays(scan, config.conjugate_rays.preview_search_width, config.conjugate_rays)
    if estimate is None or abs(estimate.offset) <= estimate.offset_tolerance:
        return scan
    geometry = raw_scan.geometry
    position = diagnostics.compute_axis_position(Correction(estimate.offset).correct_geometry(geometry))
    note = (
        f"conjugate rays suggest that the centre of rotation is at {'column' if geometry.is_upright else 'row'} "
        f"{position:.2f}, not {diagnostics.compute_axis_position(geometry):.2f}. The consistency check will decide."
    )
    return replace(scan, notes=(*scan.notes, note))


def _apply_options(raw_scan: RawScan, options: PreparationOptions) -> RawScan:
    """Return `raw_scan` with the image type, the orientation, the roll and the views that the user has stated."""
    image_type = options.image_type or raw_scan.image_type
    if image_type == "line-integral" and raw_scan.has_references:
        raise UserError("`image_type` is line-integral, but there are flat fields, dark fields or an air level.")
    check_ranges(detector_roll=(options.detector_roll or 0, -180, 180))
    stored_orientation = "vertical" if raw_scan.geometry.is_upright else "horizontal"
    correction = Correction(
        roll=math.radians(options.detector_roll or 0),
        transposes=options.axis_orientation not in (None, stored_orientation),
    )
    if correction != Correction():
        held_out = raw_scan.held_out
        if held_out is not None:
            held_out = replace(held_out, geometry=correction.correct_geometry(held_out.geometry, raw_scan.geometry))
        raw_scan = replace(raw_scan, geometry=correction.correct_geometry(raw_scan.geometry), held_out=held_out)
    if options.exclude_views:
        raw_scan = raw_scan.exclude_views(options.exclude_views)
    return replace(raw_scan, image_type=image_type)


def _load_scan(raw_scan: RawScan, options: PreparationOptions, max_pixel_count: float, rows: range | None) -> Scan:
    row_count, column_count = raw_scan.geometry.shape
    binning = raw_scan.compute_min_binning(max_pixel_count) if options.binning is None else options.binning
    check_ranges(binning=(binning, 1, min(len(rows) if rows else row_count, column_count)))
    scan = raw_scan.load_scan(binning, rows, normalizes_flux=options.normalize_flux)
    diagnostics.check_line_integrals(scan)
    return scan


def _record_image_type(raw_scan: RawScan, image_type: ImageType, evidence: str) -> RawScan:
    manifest = raw_scan.manifest.with_inference("image_type", image_type, evidence)
    return replace(raw_scan, image_type=image_type, manifest=manifest)


def _decide_image_type(raw_scan: RawScan, options: PreparationOptions, config: ConsistencyConfig) -> RawScan:
    """Infer the image type. If the values allow two, reconstruct a few views as each and compare the residuals."""
    from sciray.xray import consistency

    image_type, evidence, alternative = raw_scan.guess_image_type()
    if alternative is None:
        return _record_image_type(raw_scan, image_type, evidence)
    thresholds = config.image_type
    subset = raw_scan.select_views(select_evenly(len(raw_scan.frames), thresholds.trial_view_count))
    binning = subset.compute_min_binning(thresholds.trial_pixel_count)
    trial = replace(subset, image_type=image_type).load_scan(binning)
    alternative_trial = replace(subset, image_type=alternative).load_scan(binning)
    is_inverted = image_type == "inverted-counts"
    residual_ratio = 1.0
    if consistency.can_check(trial.geometry, config):
        if options.calibrate and is_inverted:
            geometry = consistency.check_scan(trial, excludes_views=False, allows_mismatch=True, config=config).geometry
            trial, alternative_trial = replace(trial, geometry=geometry), replace(alternative_trial, geometry=geometry)
        residual = consistency.compute_relative_residual(trial, config)
        residual_ratio = consistency.compute_relative_residual(alternative_trial, config) / max(residual, 1e-30)
    if residual_ratio < thresholds.decisive_residual_ratio:
        evidence = f"its reprojection residual is {residual_ratio:.2f} times that of {image_type}"
        image_type = alternative
    is_undecided = (
        image_type == "inverted-counts"
        and residual_ratio < thresholds.undecided_residual_ratio
        and trial.peak > thresholds.max_linear_peak
    )
    has_unknown_scale = is_inverted and image_type == "line-integral"
    if (is_undecided or has_unknown_scale) and not options.allow_mismatch:
        raise UserError(
            "the images show a bright object on a dark background, and their values have no known scale. Set "
            "`image_type='inverted-counts'` if they are counts subtracted from the full scale, or "
            "`image_type='line-integral'` if they are proportional to the line integrals. The attenuation then has "
            "that unknown factor too."
        )
    return _record_image_type(raw_scan, image_type, evidence)
