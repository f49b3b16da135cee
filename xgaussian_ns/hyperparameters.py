"""The constants that affect the results of `xgaussian` and `xgaussian-paper`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class XGaussianHyperparameters:
    """Constants that are saved with a run and have no command-line flag.

    Each value is empirical, unless it is derived or marked "3DGS", for the 3D Gaussian Splatting that the paper
    builds on. "Relative" attenuations are in units of the reference attenuation.
    """

    # The number of Gaussians, and the grids that follow from it.
    max_cpu_gaussian_count: int = 150_000
    """Upper limit of the default `max_gaussians` on a CPU. It limits the run time."""
    max_gpu_gaussian_count: int = 1_000_000
    """The same on a GPU."""
    pixel_volumes_per_gaussian: float = 4
    """The default `max_gaussians` is the object's volume, in pixel-sized voxels, divided by this."""
    initial_count_fraction: float = 0.3
    """The default initial count, as a fraction of the maximum count."""
    tv_voxels_per_gaussian: float = 24
    """Voxels of the initial TV reconstruction, per Gaussian of the maximum count."""
    grid_voxels_per_gaussian: float = 10
    """Voxels of the regulariser's grid, per Gaussian of the maximum count."""

    # The separation of the object from air.
    air_threshold: float = 0.01
    """Relative attenuation below which no Gaussian is created, except in faint parts."""
    dense_threshold: float = 0.05
    """Relative attenuation above which a part belongs to the object without a statistical test."""
    faint_threshold_fraction: float = 0.25
    """The threshold inside faint parts, as a fraction of their attenuation."""
    volume_threshold_factor: float = 2
    """A voxel counts towards the object's volume if it exceeds this multiple of its threshold."""
    fdk_voxels_per_gaussian: float = 16
    """With `start.kind` "fdk": voxels of the reconstruction, per initial Gaussian."""
    fdk_threshold: float = 0.1
    """With `start.kind` "fdk": relative attenuation above which a voxel may get a Gaussian."""
    fdk_faint_threshold_fraction: float = 0.5
    """Upper limit of that threshold, as a fraction of the attenuation of the faint parts."""

    # The initial additive Gaussians.
    initial_scale: float = 0.6
    """Standard deviation over spacing. Derived: a regular grid of such Gaussians sums to a constant within 1%."""
    initial_log_scale_noise: float = 0.05
    """Standard deviation of the noise on their log-scales."""

    # The fit to the TV reconstruction.
    fit_position_learning_rate: float = 0.08
    """In the frame's unit."""
    fit_shape_learning_rate: float = 0.04
    """For the log-scales and the quaternions."""
    fit_intensity_learning_rate: float = 0.02
    """For the intensity's logit."""
    fit_betas: tuple[float, float] = (0.9, 0.99)
    """Decay rates of Adam's moments."""
    fit_warm_up_steps: int = 10
    """Steps of linear warm-up."""
    fit_densification_range: tuple[float, float] = (0.06, 0.45)
    """The first and the last round of densification, as fractions of the fit's steps."""
    fit_count_fraction: float = 0.85
    """The count after the fit, as a fraction of the maximum. Training adds the rest where its gradients are largest."""

    # Densification of additive Gaussians.
    prune_threshold_fraction: float = 0.3
    """Peak attenuation below which a Gaussian is pruned, as a fraction of the air threshold. Derived: one Gaussian of
    a regular grid contributes about this fraction of the attenuation at its mean."""
    split_scale_pixels: float = 0.7
    """The default `density.split_above`, in training pixels."""
    split_offset: float = 0.6
    """The distance by which each half of a split Gaussian moves, in standard deviations."""
    min_scale_pixels: float = 0.2
    """Lower limit of a standard deviation, in training pixels."""
    max_scale: float = 3.0
    """Upper limit of a standard deviation, in the frame's unit, which is the spacing of the initial Gaussians."""

    # Alpha-composited Gaussians.
    initial_opacity: float = 0.1
    """3DGS."""
    min_opacity: float = 0.005
    """A Gaussian with a lower opacity is pruned. 3DGS."""
    reset_opacity: float = 0.01
    """Upper limit of the opacities after their reset. 3DGS."""
    max_radius_pixels: float = 20
    """After that reset, a Gaussian is pruned if three standard deviations exceed this. 3DGS."""
    camera_extent_factor: float = 1.1
    """The frame's unit, over the largest distance of a source from the orbit's centre. 3DGS."""
    parallel_camera_extent: float = 6
    """The frame's unit for a parallel beam, in radii of the field of view. It approximates that of a cone beam."""
    intensity_headroom: float = 1.2
    """The line integral that an intensity of 1 represents, over the scan's peak."""

    # The losses.
    ssim_window_size: int = 11
    """In pixels. 3DGS."""
    ssim_window_sigma: float = 1.5
    """In pixels. 3DGS."""
    voxel_blur: float = 0.15
    """Variance of the low-pass filter in voxelisation, in voxels squared. It exceeds a voxel's own 1/12, or thin
    Gaussians between the voxel centres would escape the regulariser."""
    slab_count: int = 2
    """Each step regularises one of this many slabs of the grid. It limits the run time."""
    metric_update_interval: int = 20
    """Steps between updates of the directional TV metric."""


DEFAULT_HYPERPARAMETERS = XGaussianHyperparameters()
