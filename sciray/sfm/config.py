"""The constants that affect estimated poses.

The origin of a value is given in brackets. [tuned] values are settings that were chosen while looking at the four
cases under "Poses" in docs/benchmarks.md. [empirical] values have no published source and no derivation.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LanderMaskConfig:
    """Detection of the lander's parts from the temporal variance of the high-pass filtered frames."""

    working_side: int = 384
    """Pixels along the longer side, to which the frames are reduced. [empirical]"""
    filter_sigma: float = 1.5
    """Pixels, of the Gaussian in the high-pass filter and in the local means. [empirical]"""
    reference_quantile: float = 0.6
    """The quantile of the variances that represents moving ground. [empirical]"""
    max_relative_variance: float = 0.08
    """A pixel is static below this fraction of the variance of moving ground. [empirical]"""
    max_variance_to_energy: float = 0.25
    """A pixel is also static below this ratio of its variance to its mean square. [empirical]"""
    closing_radius: int = 4
    """Pixels, of the morphological closing. [empirical]"""
    dilation_radius: int = 2
    """Pixels by which the mask is extended. [empirical]"""
    min_part_fraction: float = 0.002
    """The smallest static region, as a fraction of the frame's area. [empirical]"""
    max_hole_fraction: float = 0.02
    """Unmasked regions below this fraction of the frame's area are filled. [empirical]"""
    max_mask_fraction: float = 0.7
    """A mask above this fraction of the frame's area indicates a static camera, and is discarded. [empirical]"""


@dataclass(frozen=True)
class FeatureConfig:
    """SIFT detection and matching."""

    contrast_threshold: float = 0.008
    """Relative to the white level. [a fifth of OpenCV's default, since bare ground has little contrast]"""
    pixels_per_feature: int = 360
    """A search at a side of n pixels keeps at most n^2 / pixels_per_feature features. [tuned]"""
    cell_count: int = 8
    """Grid cells along the longer side, over which the features are distributed evenly. [tuned]"""
    max_distance_ratio: float = 0.8
    """Between the descriptor distances of the nearest and the second-nearest neighbour. [Lowe, 2004]"""


@dataclass(frozen=True)
class MappingConfig:
    """The selection and verification of image pairs, and COLMAP's incremental mapper."""

    first_pass_pixel_count: float = 6e6
    """Pixels that the first pass searches for features, in all frames together. [tuned]"""
    min_side: int = 500
    """Pixels along the longer side of a frame in the first pass, at least. [tuned]"""
    max_side: int = 1200
    """Pixels along the longer side in the second pass, and at most in the first. [tuned]"""
    pair_offsets: tuple[int, ...] = (1, 2, 4, 8, 16)
    """Differences between the frame indices of the pairs in sequential matching. [tuned]"""
    max_exhaustive_frame_count: int = 24
    """Frames up to which all pairs may be matched. [empirical; bounds the run time]"""
    min_match_count: int = 15
    """Inlier matches that a pair needs. [COLMAP's default]"""
    ransac_max_error: float = 4.0
    """Pixels. [COLMAP's default]"""
    ransac_min_inlier_ratio: float = 0.25
    """Fraction of the matches. [COLMAP's default]"""
    ransac_confidence: float = 0.999
    """Probability. [COLMAP's default]"""
    ransac_trial_counts: tuple[int, int] = (10, 2000)
    """The minimum and the maximum. [tuned]"""
    initial_angles: tuple[float, ...] = (2.0, 16.0)
    """Degrees. The mapper runs once for each of these minimum triangulation angles of the initial pair. [tuned]"""
    initial_min_inlier_count: int = 50
    """Matches of the initial pair. [tuned]"""
    initial_max_forward_motion: float = 1.0
    """The cosine between the initial pair's baseline and the optical axis. [1 admits a vertical descent]"""
    local_min_angle: float = 2.0
    """Degrees. The triangulation angle of the images in a local bundle adjustment, at least. [tuned]"""
    min_triangulation_angle: float = 0.5
    """Degrees, of a tie point. [tuned]"""
    max_two_view_frame_count: int = 6
    """Frames up to which tracks of only two views are triangulated. [tuned]"""
    global_growth_ratio: float = 1.5
    """The factor by which the model grows between global bundle adjustments. [tuned]"""
    global_refinement_count: int = 2
    """Repetitions of a global bundle adjustment, at most. [tuned]"""
    local_refinement_count: int = 1
    """Repetitions of a local bundle adjustment, at most. [tuned]"""
    global_tolerance: float = 1e-5
    """The relative decrease of the cost that ends a global bundle adjustment. [tuned]"""
    local_tolerance: float = 1e-3
    """The same for a local bundle adjustment. [tuned]"""


@dataclass(frozen=True)
class TiePointConfig:
    """The refinement of tie points by patch alignment."""

    total_observation_count: int = 24_000
    """Observations to refine, divided evenly among the frames. [empirical; bounds the run time]"""
    min_frame_observation_count: int = 200
    """Observations to refine in a frame, at least. [tuned]"""
    max_added_view_count: int = 32
    """Frames beyond its track in which a point is searched for. [empirical; the cost is quadratic in the track]"""
    blur_sigma: float = 0.7
    """Pixels, of the 5x5 Gaussian that smooths the frames. [tuned]"""
    patch_radius: int = 7
    """Pixels. A patch has a side of 2 * patch_radius + 1. [tuned]"""
    step_count: int = 4
    """Gauss-Newton steps. [tuned]"""
    translation_damping: float = 1e-5
    """Added to the Hessian's diagonal for the translation, for patches of unit norm. [tuned]"""
    deformation_damping: float = 1e-3
    """The same for the linear part of the affine warp. [tuned]"""
    max_scale_ratio: float = 2.0
    """Between the sizes of a patch in its reference frame and in another, along any direction. [tuned]"""
    min_correlation: float = 0.9
    """The zero-mean normalised cross-correlation of an accepted patch. [tuned]"""
    max_shift: float = 2.0
    """Pixels from the position that the poses predict. [tuned]"""
    max_final_step: float = 0.05
    """Pixels. A larger last step means that the alignment has not converged. [tuned]"""


@dataclass(frozen=True)
class BundleAdjustmentConfig:
    """The final bundle adjustment, and the selection of the distortion model."""

    cauchy_scale: float = 0.1
    """Pixels, of the robust loss. [tuned]"""
    tolerance: float = 1e-5
    """The relative decrease of the cost that ends the solver. [tuned]"""
    max_reprojection_error: float = 4.0
    """Pixels. Observations beyond it are removed. [COLMAP's default]"""
    min_triangulation_angle: float = 0.5
    """Degrees. Points below it are removed. [tuned]"""
    min_relative_distance: float = 1e-3
    """From a point to the nearest camera, relative to the median. Nearer points are removed. [empirical]"""
    min_relative_gain: float = 1e-3
    """The fraction of the cost that a distortion coefficient must save, for the bias of the tie points. [tuned]"""
    min_residual_gain: float = 8.0
    """Mean squared residuals that a coefficient must save in addition, for what it gains by chance. [tuned]"""


@dataclass(frozen=True)
class SfmConfig:
    """The constants of structure from motion."""

    max_side: int = 1600
    """Pixels along the longer side, beyond which the frames are binned. [empirical; bounds the memory]"""
    white_quantile: float = 0.998
    """The quantile of a frame's values that is mapped to white. [empirical]"""
    min_convergence_angle: float = 1.5
    """Degrees. Below it, heights are noise. [Ames Stereo Pipeline's Chang'e 3 example is unreliable below it]"""
    min_self_calibration_angle: float = 5.0
    """Degrees of convergence. Below it, distortion cannot be separated from relief. [empirical]"""
    lander_mask: LanderMaskConfig = LanderMaskConfig()
    features: FeatureConfig = FeatureConfig()
    mapping: MappingConfig = MappingConfig()
    tie_points: TiePointConfig = TiePointConfig()
    bundle_adjustment: BundleAdjustmentConfig = BundleAdjustmentConfig()


@dataclass(frozen=True)
class RegistrationConfig:
    """The constants of the fit of poses to telemetry. A path's radius is its positions' distance from their centre."""

    # The ground plane.
    min_tie_point_count: int = 10
    """Tie points that the plane needs. [empirical]"""
    plane_point_quantile: float = 0.95
    """The fraction of the tie points, nearest to their median, that the plane is fitted to. [empirical]"""
    plane_outlier_threshold: float = 4.0
    """Median absolute distances from the plane, beyond which a point is excluded. [empirical]"""
    plane_iteration_count: int = 4
    """Alternations between fitting the plane and excluding points. [empirical]"""
    ground_tilt_sigma: float = 0.1
    """Radians. The prior on the ground's mean slope, which fixes the roll about a straight path. [empirical]"""
    notable_ground_tilt: float = 5.0
    """Degrees of mean slope, beyond which it is reported. [empirical]"""
    max_ground_tilt: float = 60.0
    """Degrees of mean slope, beyond which the telemetry's axes are taken to be wrong. [empirical]"""

    # Outliers.
    min_robust_count: int = 5
    """Positions. Fewer have too little redundancy to identify an outlier. [empirical]"""
    hypothesis_count: int = 64
    """Random minimal samples, and candidate change points. [with half outliers, all samples fail in 0.02% of fits]"""
    trimming_thresholds: tuple[float, ...] = (1.5, 1.5, 2.5)
    """Standard deviations, in the iterations that precede two at `outlier_threshold`. [empirical]"""
    outlier_threshold: float = 5.0
    """Standard deviations. [empirical]"""
    initial_relative_sigma: float = 0.02
    """The initial position error, relative to the path's radius. It also bounds `gps_sigma`. [empirical]"""
    min_relative_sigma: float = 1e-3
    """Relative to the path's radius. Smaller residuals do not affect the result, and are no outliers. [empirical]"""
    gps_sigma: float = 0.4
    """Metres. Errors of this size, such as a lag along each strip, are normal in GPS positions. [empirical]"""

    # Offsets between flights.
    min_flight_length: int = 3
    """Frames. [empirical]"""
    max_flight_count: int = 6
    """Flights in one descent. [empirical]"""
    min_flight_offset: float = 4.0
    """Standard deviations. Smaller steps also appear in drifting GPS positions and in a domed model. [empirical]"""
    min_flight_gain: float = 12.0
    """The decrease of the negative log-likelihood that an additional flight must give. [empirical]"""
    min_flight_gain_per_frame: float = 0.3
    """The same for each frame. The larger requirement applies. [empirical]"""
    max_step_reversal: float = 0.65
    """The fraction of an offset that the residuals may cancel at its change point, as in a drift. [empirical]"""
    min_relative_width: float = 0.1
    """Positions are collinear below this width, relative to their length or to the whole path's width. [empirical]"""

    # Acceptance of a fit to positions.
    max_relative_residual: float = 0.3
    """The RMS residual, relative to the path's radius. [empirical]"""
    min_relative_residual: float = 1e-4
    """The floor of the RMS residual, relative to the root sum of squares of the centred positions. [empirical]"""
    min_roll_signal: float = 20.0
    """RMS residuals. Without tie points, the root sum of squares across the path must exceed it. [empirical]"""
    min_heading_signal: float = 15.0
    """RMS residuals. North is determined if the horizontal root sum of squares exceeds it. [empirical]"""
    max_projection_residual: float = 0.005
    """Relative to the path's extent: the deviation of a map projection from a similarity transform. [empirical]"""

    # Altitudes.
    min_relative_height_range: float = 0.2
    """The range of the cameras' heights, relative to the largest, beyond which the path descends. [empirical]"""
    min_relative_altitude_range: float = 0.3
    """The same for altitudes above the ground, beyond which their differences give the scale. [empirical]"""
    max_relative_relief: float = 0.1
    """Relative to the median altitude. Smaller residuals may be relief, and are no outliers. [empirical]"""
    max_relative_altitude_residual: float = 0.25
    """The largest residual, relative to the largest fitted altitude. [empirical]"""
    max_relative_ground_height: float = 0.05
    """Relative to the flying height. Ground this near to zero means that altitudes are above it. [empirical]"""

    # Inference of the positions' frame.
    max_vertical_tilt: float = 45.0
    """Degrees between the ground's normal and the vertical of a candidate frame. [empirical]"""
    min_tilt_difference: float = 10.0
    """Degrees by which one candidate's tilt must be smaller than the other's. [empirical]"""
    max_curvature_angle: float = 5e-4
    """Radians from the origin. [derived: within it, a map and a tangent plane agree to about a metre]"""


DEFAULT_SFM_CONFIG = SfmConfig()
DEFAULT_REGISTRATION_CONFIG = RegistrationConfig()
