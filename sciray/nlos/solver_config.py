"""The constants that affect the results of the classical NLOS solvers.

A pitch is the mean distance between neighbouring wall points. Lengths in pitches make a result independent of the
scale of the setup. A value with no stated origin is empirical.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreprocessingConfig:
    """Removal of the direct return, the ambient level and outliers."""

    max_direct_return_path: float = 0.2
    """Path length in metres before which the wall's direct return peaks."""
    onset_ratio: float = 1.6
    """The signal begins where the mean histogram exceeds the tail of the direct return by this factor."""
    settling_tolerance: float = 0.1
    """The direct return ends where its tail is within this fraction of its minimum."""
    negligible_level: float = 2e-3
    """Fraction of the mean histogram's peak below which the ambient level is taken to be zero."""
    taper_pitches: float = 6
    """Path length of the taper at the end of the histograms. A step there would focus as a false surface."""
    outlier_ratio: float = 2
    """Counts are an outlier if they exceed the neighbours' maximum plus the median peak by this factor."""


@dataclass(frozen=True)
class DetectionConfig:
    """Object detection in a coarse phasor field."""

    min_significance: float = 5.0
    """Peak threshold in standard deviations of the noise. Derived: Rayleigh noise exceeds 4 in one voxel of 1e7,
    and the margin allows for the error of the noise estimate."""
    side_lobe_level: float = 2e-3
    """Peak threshold relative to the strongest peak. The side lobes of a noise-free plate have no peak above 5e-4."""
    max_saddle_level: float = 0.7
    """Relative to a peak. A peak with a higher saddle towards a stronger one is part of that object."""
    region_levels: tuple[float, ...] = (0.5, 0.35, 0.25, 0.18, 0.12)
    """Thresholds relative to a peak. Its region extends to the last one at which it holds no stronger voxel."""
    focus_slice_count: int = 3
    """Thickness of a surface that faces the wall, above `max_saddle_level`."""
    max_detection_count: int = 16
    max_slice_count: int = 256
    confocal_wavelength_pitches: float = 6
    """Carrier wavelength. Derived: twice its wavenumber is the highest that the wall samples at any angle in use."""
    nonconfocal_wavelength_pitches: float = 4.5
    """The same for a capture with a fixed spot."""
    apodization_pitches: float = 5
    """Length of the Tukey window's ramp at each edge of the wall."""
    trend_wavelengths: float = 0.8
    """Standard deviation of the window over which a histogram's background is estimated, in carrier wavelengths."""
    noise_sample_counts: tuple[int, ...] = (1, 8)
    """Noise realisations in successive passes. One can misjudge the level by a third, so a marginal peak is tested
    again with more."""
    noise_slice_stride: int = 3
    """The noise level is evaluated in every n-th slice. This is the field's correlation length in depth."""


@dataclass(frozen=True)
class PreparationConfig:
    """Binning, preprocessing, and the selection of objects and slices."""

    max_point_count: int = 256
    """Wall points along a side. A larger scan is binned."""
    coarse_point_counts: tuple[int, ...] = (32, 16)
    """Wall points along a side in successive detection passes. A later pass runs only if nothing was detected."""
    slice_thickness_pitches: float = 0.6
    min_slice_count: int = 32
    max_slice_count: int = 96
    """A deeper range gets thicker slices."""
    near_margin_pitches: float = 4
    """Depth that is reconstructed in front of the strongest objects."""
    far_margin_pitches: float = 7
    """Depth behind them. It is the larger margin, since an object's sides lie there and return little light."""
    main_level: float = 0.3
    """Relative to the strongest peak. All depths that reach this amplitude are solved together."""
    flank_level: float = 2 / 3
    """Relative to the nearest maximum in depth. Voxels below it hold only the blur of that surface."""
    max_occluded_fraction: float = 0.8
    """A peak is rejected if more of its footprint lies behind stronger objects."""
    extended_fraction: float = 0.25
    """Fraction of the wall's area above which a peak is extended: a large object, or light that does not focus."""
    extended_significance: float = 12.0
    """Standard deviations of the noise that an extended peak needs to count as an object."""
    residual_level: float = 0.1
    """Relative to the strongest peak. A stronger signal outside the solved depths is reported. The arcs that a finite
    aperture produces around an object reach about 0.04."""
    preprocessing: PreprocessingConfig = PreprocessingConfig()
    detection: DetectionConfig = DetectionConfig()


@dataclass(frozen=True, kw_only=True)
class ClassicalSolverConfig:
    """Surface extraction from the volume of LCT, f-k or RSD."""

    object_noise_factor: float
    """Threshold inside detected objects, over the noise's 90th percentile. Derived: a tail probability of 1e-3."""
    background_noise_factor: float
    """The same outside detected objects, for a tail probability of 1e-6."""
    min_relative_brightness: float = 0.25
    """Fraction of an object's brightest voxel that a pixel needs to get a depth. Side lobes stay below it."""
    min_coverage: float = 0.9
    """An object is solved again on its own if less of its core has a depth. The value is high because a threshold
    relative to a brighter object erodes a darker one, and the second solution can reuse the volume."""
    opening_slice_count: int = 11
    """Length of the morphological opening that removes a bright object's blur from the noise levels."""
    preparation: PreparationConfig = PreparationConfig()


@dataclass(frozen=True, kw_only=True)
class LctConfig(ClassicalSolverConfig):
    """The light-cone transform. The noise factors are those of a normal distribution."""

    object_noise_factor: float = 2.4
    background_noise_factor: float = 3.7
    falloff_exponent: float = 3
    """The counts are multiplied by this power of the distance."""
    noise_to_signal: float = 3.0
    """Power ratio in the Wiener filter, whose transfer function has a mean square of 1."""


@dataclass(frozen=True, kw_only=True)
class FkConfig(ClassicalSolverConfig):
    """f-k migration. The noise factors are those of an exponential distribution."""

    object_noise_factor: float = 3.0
    background_noise_factor: float = 6.0


@dataclass(frozen=True, kw_only=True)
class RsdConfig(ClassicalSolverConfig):
    """The phasor field. The noise factors are those of a Rayleigh distribution."""

    object_noise_factor: float = 1.73
    background_noise_factor: float = 2.45
    confocal_wavelength_pitches: float = 4
    """Carrier wavelength. Derived: the shortest that the wall samples without aliasing at any angle."""
    nonconfocal_wavelength_pitches: float = 3
    """Carrier wavelength for a capture with a fixed spot, whose phase changes half as fast over the wall."""
    min_wavelength_bins: float = 4
    """Lower limit of the carrier wavelength, in bin widths."""
    relative_bandwidth: float = 0.35
    """Standard deviation of the virtual pulse's Gaussian spectrum, over the carrier wavenumber."""
    band_limits: tuple[float, float] = (0.2, 1.8)
    """The lowest and the highest wavenumber, over the carrier's."""


DEFAULT_PREPROCESSING_CONFIG = PreprocessingConfig()
DEFAULT_LCT_CONFIG = LctConfig()
DEFAULT_FK_CONFIG = FkConfig()
DEFAULT_RSD_CONFIG = RsdConfig()
