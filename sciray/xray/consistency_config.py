"""The thresholds of the geometric calibration and of the consistency check.

Origin: a field is tuned unless its docstring says otherwise, on the seeded scans of
examples/benchmarks/random_scans.py (seeds below 5000) and on measured scans. examples/benchmarks/consistency.py scores
a change on other seeds.

Units: a ratio, a factor and a fraction have none. Three terms recur:

- A *coarse pixel* is a pixel of the subsampled projections in `reprojection.CoarseScan`.
- A *gain* is the fraction of the squared held-out residual, less the noise variance, that a change removes.
- A *mismatch ratio* is the held-out residual, less the noise, over the allowed model error.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReprojectionConfig:
    """The coarse reconstruction that scores a geometry."""

    coarse_side: int = 20
    """Coarse pixels across a square detector."""
    blur_sigma: float = 0.9
    """Standard deviation of the anti-aliasing filter, in coarse pixels."""
    min_finite_weight: float = 0.7
    """Fraction of a coarse pixel's filter weight that must fall on finite pixels."""
    max_view_count: int = 48
    max_voxel_count: int = 2**18
    max_relative_radius: float = 2.0
    """Radius of the grid for a truncated object, over that of the field of view."""
    held_out_fraction: float = 0.2
    """Fraction of the rays that are scored and not fitted."""
    held_out_block_side: int = 2
    """Coarse pixels. Derived: a block must be wider than the blur, or its neighbours reveal it."""
    max_subset_count: int = 4
    """Ordered subsets of views."""
    initial_step_count_range: tuple[int, int] = (24, 96)
    """Subset updates on the half-resolution grid."""
    initial_smoothing: float = 0.003
    """Weight of the roughness penalty on that grid, over the data term's largest curvature."""
    step_count: int = 24
    """Subset updates on the full grid."""
    min_curvature: float = 0.1
    """Fraction of the largest curvature. Voxels that few rays cross would otherwise absorb those rays' errors."""


@dataclass(frozen=True)
class ConjugateRayConfig:
    """The estimate of the offset and the roll from conjugate rays. Pixels are those after its binning."""

    min_view_count: int = 12
    """With fewer views, none is near a view's conjugate angle, and a wrong geometry can fit by chance."""
    max_view_count: int = 96
    max_pixel_count: int = 2**23
    """In all selected views. Larger images are binned."""
    min_detector_side: int = 16
    """Pixels. The offset needs them on the longer side, and the roll on both."""
    max_tilt_sine: float = 0.2
    """Sine of the beam's angle to the plane of rotation. A tilted beam has no conjugate rays."""
    pair_count: int = 24_000
    min_pair_count: int = 200
    band_count: int = 6
    """Bands along the axis. Errors in one band of one view are correlated, and count as one in the standard error."""
    min_correlation: float = 0.4
    """Concordance between the two measurements of the lines."""
    min_offset: float = 0.15
    """Pixels. The method's own error reaches half of it."""
    min_roll: float = 0.35
    """Pixels at the detector's corner. The method's own error reaches half of it."""
    min_significance: float = 4.0
    """Standard errors by which an offset or a roll must differ from 0."""
    interpolation_error: float = 0.012
    """Error on a short scan, over the product of the view spacing in radians and the detector's side in pixels."""
    preview_search_width: float = 0.35
    """Half-width of the search in a preview, which has no coarse estimate, in detector widths."""


@dataclass(frozen=True)
class SearchConfig:
    """The comparison of two geometries, and the Gauss-Newton refinement of one."""

    min_gain: float = 0.3
    """Gain of a change that nothing else confirms."""
    min_decisive_gain: float = 0.5
    """Gain of a change that contradicts the header's angles or orientation, or the conjugate rays."""
    min_significance: float = 3.0
    """Standard errors by which the mean squared held-out residual must change."""
    significant_ratio: float = 3.0
    """Ratio of two mean squared residuals that counts even if a few large errors inflate the standard error."""
    correlated_ray_count: int = 4
    """Neighbouring coarse pixels whose errors count as one."""
    min_excess_fraction: float = 0.2
    """Fraction of a mean squared residual that is never attributed to noise, whose estimate has an error too."""
    consistent_training_ratio: float = 0.95
    """Ratio of two training residuals that confirms a fall of the held-out residual that is not significant."""
    min_line_count: int = 8
    """Rows or columns that the detector needs to show its roll and its orientation."""
    alignment_difference: float = 0.25
    """Finite difference of the offset, and of the roll at the detector's corner, in coarse pixels."""
    arc_difference: float = 0.07
    """Finite difference of the arc, in radians."""
    cone_slope_difference: float = 0.04
    """Finite difference of the tangent of the half fan angle."""
    min_predicted_gain: float = 0.08
    """Gauss-Newton stops when it predicts a smaller gain."""
    max_iteration_count: int = 8
    max_step: float = 6.0
    """Gauss-Newton step, in finite differences. The linearisation holds for about that far."""
    offset_spacing: float = 1.8
    """Coarse pixels between the axis positions that the global search starts from."""
    start_rolls: tuple[float, ...] = (-20, -12, -6, 6, 12, 20)
    """Degrees."""
    start_arcs: tuple[float, ...] = (180, 360, 210, 240, 270, 300, 330, 90, 135, 720)
    """Degrees."""
    start_cone_slope_changes: tuple[float, ...] = (-0.4, -0.2, 0.2, 0.4)
    """Changes of the tangent of the half fan angle."""


@dataclass(frozen=True)
class CalibrationConfig:
    """Which geometries are tried, and which one is kept."""

    clean_ratio: float = 0.15
    """Mismatch ratio up to which no other orientation is tried."""
    suspect_ratio: float = 0.7
    """Mismatch ratio above which the global search runs. Measured scans in their true geometry have 0.1 to 0.5."""
    convincing_ratio: float = 0.4
    """Mismatch ratio below which the global search ends."""
    min_explained_ratio: float = 0.1
    """Mismatch ratio that other angles or distances must explain. The discretisation error varies by less."""
    min_variation_ratio: float = 0.5
    """`Mismatch.variation_ratio` below which the views constrain neither their angles nor the source distance."""
    motion_residual_ratio: float = 0.55
    """Residual with motion compensation over that of another geometry. Motion has parameters for each view."""
    min_large_offset: float = 1.5
    """Coarse pixels."""
    improved_training_ratio: float = 0.68
    """Training residual with other angles or another distance, over that without."""
    improved_held_out_ratio: float = 0.9
    """The same ratio of the held-out residuals."""
    improved_mismatch_ratio: float = 0.55
    """The same ratio of the held-out residuals above the noise, which suffices alone."""
    max_start_count: int = 2
    """Starting points of each kind that are refined."""
    max_start_residual_ratio: float = 2.0
    """Residual of a starting point that is refined, over that of the best hypothesis."""
    max_short_scan_offset: float = 0.35
    """Distance of the axis from the detector's middle that is tried on a short scan, in detector widths."""
    max_full_circle_offset: float = 0.48
    """The same on a full circle."""
    off_detector_offset_range: tuple[float, float] = (0.52, 0.7)
    """The distances beyond the detector's edge that are tried last, on a full circle."""
    arc_precision: float = 0.1
    """An arc is rounded to 180 or 360 degrees only if the data determine it to within this fraction."""


@dataclass(frozen=True)
class AlignmentConfig:
    """The refinement and the verification of the offset and the roll."""

    search_width: float = 0.03
    """Half-width of the conjugate rays' search about the coarse estimate, in detector widths."""
    min_tested_roll: float = 0.5
    """Coarse pixels at the detector's corner. A larger roll must fit better than none."""
    edge_zone: float = 0.15
    """Detector widths. With the axis nearer to the edge, too few coarse pixels overlap to locate it."""
    edge_starts: tuple[float, ...] = (0.12, 0.04)
    """Distances from the edge about which the conjugate rays then search, in detector widths."""
    edge_search_fraction: float = 0.7
    """Half-width of that search, over the distance from the edge."""
    min_edge_correlation: float = 0.7
    """Concordance of the conjugate rays at the position that it finds."""
    max_edge_loss: float = 0.7
    """Gain that this position may lose. Less overlap constrains less, so it always fits somewhat better."""
    max_short_scan_residual_ratio: float = 1.05
    """Residual with the conjugate rays' value, over that with the reprojection's."""
    max_extension_count: int = 6
    """Coarse pixels by which the line search may extend an offset on a short scan."""
    min_resolved_shift: float = 0.1
    """Coarse pixels. The reprojection does not resolve a smaller shift."""
    min_large_binning: int = 8
    """Pixels per coarse pixel, from which the conjugate rays resolve shifts that the reprojection cannot."""
    fine_side: int = 40
    """Coarse pixels across the detector, to refine a value that the conjugate rays do not confirm."""
    fine_min_predicted_gain: float = 0.01
    """That refinement stops when it predicts a smaller gain."""


@dataclass(frozen=True)
class MismatchConfig:
    """The allowed model error, and the limits above which the projections contradict the geometry."""

    edge_error: float = 0.15
    """Fraction of the difference between neighbouring coarse pixels: discretisation, and beam hardening at edges."""
    signal_error: float = 0.03
    """Fraction of the line integrals: beam hardening, scatter and an uneven flat field."""
    undersampling_error: float = 0.35
    """Fraction of the differences between views. Sparse scans of beads reach 0.2 to 0.5."""
    noise_factor: float = 1.3
    """Noise in a held-out ray's residual, over that of the ray. It includes the noise of the fit."""
    max_net_ratio: float = 1.5
    """Limit of `Mismatch.net_ratio`."""
    max_unexplained_variation: float = 0.7
    """Limit of `Mismatch.unexplained_variation`. Views in a random order give 0.9 or more."""
    min_variation_ratio: float = 0.8
    """Floor of the differences between views, over the allowed error. A symmetric object's views differ by less."""
    motion_iteration_count: int = 3
    max_jitter: float = 1.0
    """Coarse pixels by which a view may be displaced without contradicting the geometry."""
    misplacement_ratio: float = 2.0
    """A misplaced view's residual at its own angle, over that at the best angle."""
    misplacement_floor: float = 0.5
    """Fraction of the allowed error that a misplaced view's residual must exceed too."""
    max_misplaced_view_count: int = 4
    """More misplaced views indicate a wrong order, which displaces the other views slightly too."""
    outlier_ratio: float = 3.5
    """An outlier view's residual, over the median view's."""
    min_outlier_step: float = 2.0
    """Ratio of two adjacent views' residuals that a run of outliers must contain."""
    max_undersampled_step_ratio: float = 5.0
    """A good view's residual, over the predicted change to an adjacent view. Plates reach 3.5; bad views exceed 8."""


@dataclass(frozen=True)
class ViewSelectionConfig:
    """The exclusion of outlier views, and the test for a stack in lexicographic order."""

    max_excluded_fraction: float = 0.25
    """Fraction of the views. If more are outliers, none is excluded."""
    max_round_count: int = 6
    """Rounds of fitting and excluding."""
    min_extreme_deviation: float = 1.0
    """Difference of an extreme view's mean line integral from the median. With the beam off it is several times 1."""
    extreme_deviation_ratio: float = 10.0
    """That difference, over its median."""
    extreme_level_ratio: float = 2.0
    """That difference, over the median view's mean line integral."""
    max_reordered_ratio: float = 0.6
    """The squared steps between views, and the residual, in numerical order over those in the stored order."""


@dataclass(frozen=True)
class ImageTypeConfig:
    """The choice between two image types that the pixel values both allow."""

    trial_view_count: int = 48
    trial_pixel_count: int = 2**20
    """In all trial views."""
    decisive_residual_ratio: float = 0.5
    """The alternative type's residual over the inferred type's, below which the alternative is taken."""
    undecided_residual_ratio: float = 1.2
    """The same ratio, below which inverted counts are not confirmed."""
    max_linear_peak: float = 0.7
    """Line integral up to which inverted counts are nearly proportional to it, so that both types agree up to scale."""


@dataclass(frozen=True)
class ConsistencyConfig:
    """Every threshold of `preparation.prepare_scan`'s calibration and consistency check."""

    min_view_count: int = 8
    """A scan with fewer views is not checked."""
    min_detector_side: int = 12
    """Pixels on the longer side. A smaller detector is not checked."""
    reprojection: ReprojectionConfig = ReprojectionConfig()
    conjugate_rays: ConjugateRayConfig = ConjugateRayConfig()
    search: SearchConfig = SearchConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    alignment: AlignmentConfig = AlignmentConfig()
    mismatch: MismatchConfig = MismatchConfig()
    view_selection: ViewSelectionConfig = ViewSelectionConfig()
    image_type: ImageTypeConfig = ImageTypeConfig()


DEFAULT_CONSISTENCY_CONFIG = ConsistencyConfig()
