"""The constants that determine the results of the CT solvers. A trained run stores them in its config.yml.

Each field gives its unit and its origin. "Empirical" marks a value that was chosen by experiment, as one setting for
all scans. Relative attenuations are in units of the reference attenuation, `pwls.compute_reference_attenuation`.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SupportConfig:
    """The search for the object's support: see `sciray.xray.support`."""

    air_noise_factor: float = 3.0
    """The threshold between air and object is at least this many standard deviations of a pixel. Empirical."""
    air_peak_fraction: float = 0.002
    """It is also at least this fraction of the peak line integral. Empirical."""
    max_air_view_fraction: float = 0.1
    """A voxel that projects onto air in a larger fraction of the views is outside the visual hull. Empirical."""
    min_z_score: float = 5.5
    """Significance of a voxel's mean ray, in standard errors. Derived: Gaussian noise exceeds it in 1 of 50 million."""
    negative_z_score_factor: float = 1.3
    """The significance level is at least this multiple of the most negative z-score. Empirical."""
    max_pixel_z_score: float = 8.0
    """Pixels are clipped to this many standard deviations, so that one outlier is not significant. Empirical."""
    max_air_error: float = 0.015
    """The largest systematic error that is attributed to air, as a fraction of the peak line integral. Empirical."""
    row_band_count: int = 8
    """Bands of detector rows in which that error is estimated. Empirical."""
    mean_ray_weight: float = 0.6
    """sum(a^2) / sum(a) over a voxel's coefficients a, in voxel sizes. Derived from the projector, approximately."""
    pooling_factors: tuple[int, ...] = (1, 2, 4)
    """Voxel sizes at which the test is repeated, in cells. Empirical."""
    max_cells_per_axis: int = 80
    """Resolution of the test's grid. It limits the run time."""
    max_view_count: int = 384
    """Views that the test uses. It limits the run time."""


@dataclass(frozen=True)
class TvConfig:
    """PWLS reconstruction with total variation: see `sciray.xray.pwls`, `regularization` and `tv`."""

    regularization_weight: float = 0.5
    """Weight of isotropic TV, in units of `pwls.compute_regularization_unit`. Empirical."""
    regularization_scale: float = 0.9
    """Weight of the directional TV term in training, relative to isotropic TV. Empirical."""
    low_dose_noise: float = 0.12
    """Relative noise of a pixel-sized voxel above which directional TV gains weight. Empirical."""
    low_dose_exponent: float = 0.75
    """That weight grows as this power of the noise. Empirical."""
    tv_epsilon: float = 0.007
    """Relative difference between voxels below which TV is quadratic, at a weight of 1. Empirical."""
    mixed_difference_weight: float = 0.02
    """Weight of a block's squared mixed differences, relative to its squared gradient. Empirical."""
    edge_threshold: float = 0.035
    """Relative difference between voxels above which directional TV stops smoothing across an edge. Empirical."""
    metric_normalization_exponent: float = 0.3
    """The directional metric is divided by this power of its mean eigenvalue. Empirical."""

    model_error: float = 0.15
    """Discretisation error of a line integral, in voxels of reference attenuation. Empirical."""
    min_model_error_to_noise: float = 4.0
    """Lower bound of a ray's own discretisation error, in standard deviations of air. Empirical."""
    max_model_error_ratio: float = 16.0
    """Largest ratio of two rays' discretisation errors. A wider range of weights converges slower. Empirical."""

    momentum: float = 0.95
    """Upper limit of Nesterov's momentum. Empirical."""
    curvature_subset_count: int = 5
    """Subsets from which the step sizes are estimated. It limits the run time."""
    max_curvature_factor: float = 4.0
    """With more subsets than that, the curvature is raised in proportion, by at most this factor. Empirical."""

    coarse_voxel_count: int = 150_000
    """Voxels of the coarse reconstruction that locates the object. It limits the run time."""
    coarse_step_count: int = 50
    """Subset updates in each of its two passes. Empirical."""
    level_step_count: int = 100
    """Subset updates on each finer level. Empirical."""
    warm_start_voxel_ratio: float = 5.0
    """Voxel count of the finest level over that of the warm start. Empirical."""
    max_voxel_fraction: float = 0.8
    """Voxels of a complete TV reconstruction, as a fraction of `tv.get_default_max_voxels`. It limits the memory."""
    min_voxel_size: float = 0.7
    """In detector pixels at the axis. Voxels somewhat smaller than the pixels model edges better. Empirical."""
    max_binned_pixel_size: float = 1.1
    """In voxels. The detector is binned up to this size. Empirical."""

    support: SupportConfig = SupportConfig()
    """Each level is cropped to the support."""


@dataclass(frozen=True)
class DiscrepancyConfig:
    """Self-calibration of beam hardening and scatter: see `sciray.xray.discrepancy_calibration`."""

    min_explained_fraction: float = 0.3
    """Mode "auto" models the discrepancy if it explains a larger fraction of the inconsistency. Empirical."""
    negligible_inconsistency: float = 0.003
    """RMS residual over RMS signal that counts as consistent: few views can be fitted almost exactly. Empirical."""
    min_extent_pixels: float = 30
    """Mode "auto" skips an object whose dense parts span fewer detector pixels. Empirical."""
    min_dense_fraction: float = 0.1
    """Threshold of those parts, as a fraction of the largest line integral. Empirical."""

    air_peak_fraction: float = 0.005
    """A pixel whose reprojection is under this fraction of the peak line integral is air. Empirical."""
    min_air_fraction: float = 0.02
    """Scatter is estimated only if at least this fraction of the pixels is air. Empirical."""

    voxel_count: int = 60_000
    """Voxels of the fitted volume, which must be too coarse to fit inconsistent views. Empirical."""
    blur: float = 0.8
    """Standard deviation of the low-pass filter on the projections, in voxels. Empirical."""
    margin: int = 2
    """Voxels of padding around the volume. Derived: it covers the blur."""
    variance_step: float = 0.005
    """Finite-difference step in the relative variance of the attenuation over the spectrum. Empirical."""
    max_variance: float = 0.3
    """Upper bound of that variance. Empirical."""
    initial_step_count: int = 30
    """Gradient steps on the uncorrected projections, before the calibration. Empirical."""
    linearization_step_counts: tuple[int, ...] = (30, 30, 40)
    """Gradient steps after each linearisation of the correction. Empirical."""
    baseline_step_count: int = 60
    """Gradient steps of the final fit to the uncorrected projections. Empirical."""


@dataclass(frozen=True)
class FdkConfig:
    """Filtered back-projection: see `sciray.xray.fdk`, `redundancy` and `overlap`."""

    max_axis_tilt: float = math.radians(5)
    """Largest angle of a tilted detector's beam to the orbit's plane, radians. Empirical."""
    max_cone_angle: float = math.radians(25)
    """The same for a detector that is parallel to the axis but displaced along it, radians. Empirical."""
    max_ignored_roll: float = math.radians(1)
    """A detector with a larger roll is resampled before filtering, radians. Empirical."""
    truncation_padding: float = 0.6
    """Padding per side, in detector widths per field-of-view radius by which the object overhangs. Empirical."""

    min_gap: float = math.radians(10)
    """An angular interval between views is a gap only if it exceeds this, radians. Empirical."""
    min_gap_ratio: float = 2.5
    """It must also exceed this multiple of the regular interval. Empirical."""
    max_interpolated_gap: float = math.radians(60)
    """A shorter gap is filled from the adjacent views, radians. Empirical."""
    interpolated_window: float = 1e-3
    """The window inside such a gap. Derived: any measured conjugate ray must outweigh it."""
    edge_tolerance_pixels: float = 2
    """A detector edge is tapered if other rays extend this many pixels beyond it. Empirical."""
    offset_tolerance: float = 0.05
    """Detector offsets that differ by less than this fraction of the detector's width are equivalent. Empirical."""
    min_overlap_columns: int = 6
    """A half-fan detector is extended to this many columns from the axis to its nearer edge. Empirical."""


DEFAULT_SUPPORT_CONFIG = SupportConfig()
DEFAULT_TV_CONFIG = TvConfig()
DEFAULT_FDK_CONFIG = FdkConfig()


@dataclass(frozen=True)
class CtSolverConfig:
    """The solvers that a trained X-ray method uses."""

    tv: TvConfig = DEFAULT_TV_CONFIG
    discrepancy: DiscrepancyConfig = DiscrepancyConfig()
    fdk: FdkConfig = DEFAULT_FDK_CONFIG


DEFAULT_SOLVER_CONFIG = CtSolverConfig()
