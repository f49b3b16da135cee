"""The constants that affect the terrain solver's results. They are saved with each run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SolverConfig:
    """Each field gives its unit and its origin. No field is in metres, so the same values suit any altitude.

    "Tuned" values were selected on simulated descents to the Moon and Mars. "Heuristic" values are design choices
    that were not tuned systematically.
    """

    # Plane sweep
    sweep_search_size: int = 80
    """Pixels along the longer side of the binned images in the full search. Heuristic."""
    sweep_refinement_size: int = 160
    """Pixels along that side in the refinement. Heuristic."""
    sweep_search_step: float = 0.05
    """Spacing of the planes in the full search, in log depth. Heuristic."""
    sweep_refinement_range: float = 0.12
    """Half-width of the refinement, in log depth. Heuristic."""
    sweep_refinement_count: int = 13
    """Planes in the refinement. Heuristic."""
    sweep_source_count: int = 6
    """Maximum number of source frames for each reference frame. Heuristic."""
    sweep_block_size: int = 2
    """Binned pixels along the side of a block that shares one depth. Heuristic."""
    sweep_reference_spacing: float = 0.25
    """Minimum baseline between reference frames, as a fraction of the altitude. Heuristic."""
    sweep_min_correlation: float = 0.6
    """Minimum mean normalised cross-correlation of an accepted depth. Heuristic."""
    sweep_max_sigma: float = 0.1
    """Maximum standard deviation of an accepted depth, relative to the depth. Heuristic."""
    sweep_min_point_count: int = 30
    """A sweep with fewer points has failed. Heuristic."""

    # Initial surface
    max_datum_offset: float = 0.2
    """Vertical offset from the sweep beyond which known heights have another datum, as a fraction of the lowest
    camera's altitude. Heuristic."""
    max_assumed_datum_offset: float = 0.02
    """The same limit if their file states no datum: the offset that pose errors can explain. Heuristic."""
    initial_curvature_weight: float = 6.0
    """Curvature weight of the surface through the initial points. Dimensionless; tuned."""
    initial_reweighting_count: int = 6
    """Iterations of reweighted least squares for that surface. Heuristic."""
    initial_pcg_iterations: int = 40
    """Conjugate-gradient iterations in each of them. Heuristic."""

    # Coarse-to-fine schedule
    fine_level_fraction: float = 0.2
    """Fraction of the steps, counted from the last, on the finest grid. Heuristic."""
    middle_level_fraction: float = 0.62
    """Fraction of the steps, counted from the last, on the two finest grids. Heuristic."""
    fixed_pose_step_count: int = 2
    """Final steps without pose updates, in which the heights converge for the final poses. Heuristic."""
    momentum: float = 0.7
    """Extrapolation factor on the low-pass filtered height update. Dimensionless; heuristic."""

    # Image sampling
    albedo_offset: float = 0.01
    """Added to the relative albedo under the square root, so that shadows have a finite gradient. Heuristic."""
    pixel_variance: float = 0.1
    """Variance of the blur that an image has already, pixels^2. Heuristic, near the 1/12 of a box filter."""
    min_filter_sigma: float = 0.55
    """Minimum width of the sampling filter, pixels. A narrower one biases matches to pixel centres. Heuristic."""
    max_filter_sigma: float = 2.0
    """Maximum width of the sampling filter, pixels. It bounds the cost of a sample. Heuristic."""
    cell_variance: float = 0.2
    """Variance of the anti-aliasing filter of a cell, cells^2. Heuristic."""
    common_blur_variance: float = 0.28
    """Variance at which the frames are compared, in their mean pixel footprint squared. Heuristic."""
    min_shading_cosine: float = 0.05
    """Lower limit on the cosines of incidence and emission, which keeps log I/F finite. Heuristic."""

    # Data term
    outlier_threshold: float = 2.5
    """Residual at which the Cauchy weight of a sample is 1/2, standard deviations. Heuristic."""
    global_variance_weight: float = 0.3
    """Weight of the median noise variance relative to a local estimate. Dimensionless; heuristic."""
    data_weight: float = 0.5
    """Factor on the photometric term, whose errors are correlated between frames. Dimensionless; tuned."""
    photometric_stereo_weight: float = 0.6
    """Further factor on the derivatives of the residual by the slopes. Dimensionless; tuned."""

    # Regularisation
    curvature_weight: float = 0.4
    """Factor on the curvature regulariser. Dimensionless; tuned."""
    min_curvature: float = 0.09
    """Floor of the local curvature that normalises that weight, as an RMS change of slope per cell. Tuned."""
    max_curvature: float = 0.2
    """Its upper limit, without which rough terrain would become rougher in every step. Same unit; tuned."""
    albedo_smoothness_weight: float = 0.15
    """Factor on the albedo regulariser, which is the shape-from-shading term. Dimensionless; tuned."""
    min_albedo_variance: float = 0.6
    """Floor of the local albedo variance that normalises that weight, relative to the image contrast. Tuned."""
    shadow_albedo_threshold: float = 0.3
    """Relative albedo below which a cell counts as shadow, and is excluded from shape from shading. Tuned."""
    min_pixels_for_shading: int = 100_000
    """Pixels in all frames below which shape from shading is off by default. With fewer, parallax does not outweigh
    its bias, which tilted simulated descents by up to 20 standard deviations."""

    # Height update
    pcg_iterations: int = 25
    """Conjugate-gradient iterations in each Gauss-Newton step. Tuned."""
    max_height_step: float = 2.0
    """Limit on a height update, cells. The residual is linear in the height only within about a pixel. Tuned."""
    uncertainty_scale: float = 1.7
    """Calibration factor of the uncertainty: the median ratio of actual to formal error on simulated descents."""

    # Pose update
    min_pose_error: float = 0.05
    """Estimated pose error below which the input poses are kept, pixels. Model error could move them as far.
    Heuristic."""
    pose_variance_inflation: float = 10
    """Factor on the variance of patch displacements, which are correlated between patches and frames. Heuristic."""
    pose_outlier_scale: float = 5
    """Chi-square at which the Cauchy weight of a patch displacement is 1/2, relative to the median. Heuristic."""
    initial_pose_sigma: float = 0.01
    """Initial width of the pose prior, radians. Translations count relative to the altitude. Heuristic."""
    max_pose_sigma: float = 0.05
    """Upper limit of that width, radians. Heuristic."""
    pose_prior_iterations: int = 8
    """Iterations of evidence maximisation for that width. Heuristic."""

    # Photometry update
    min_frame_residual_sigma: float = 0.002
    """Floor of the standard deviation of a patch's log albedo between frames. Heuristic."""
    max_frame_residual_count: int = 300
    """Effective number of independent residuals of that kind. Model error is shared by many. Heuristic."""
    min_neighbor_residual_sigma: float = 0.01
    """Floor of the standard deviation of the log albedo between adjacent patches. Heuristic."""
    max_neighbor_residual_count: int = 1000
    """Effective number of independent residuals of that kind. Heuristic."""
