"""The constants that affect the results of TriNLOS, beyond the network itself. A run saves them in its config.yml.

A pitch is the mean distance between neighbouring wall points. A value with no stated origin is empirical.
"""

from dataclasses import dataclass

from sciray.nlos.solver_config import PreparationConfig


@dataclass(frozen=True)
class InferenceConfig:
    """Test-time augmentation, and the conversion of a prediction to a hidden scene.

    The logit thresholds were tuned on the cases of docs/benchmarks.md and on measured captures.
    """

    max_augmented_cpu_point_count: int = 96
    """Wall points along a side. On a CPU, a larger capture gets no test-time augmentation."""
    max_averaged_depth_difference: float = 2
    """In slices. Two predictions that differ by more have found different surfaces, and are not averaged."""
    confident_logit: float = 1.5
    """A foreground pixel needs this foreground logit (a fraction of about 0.8) in its 5x5 neighbourhood."""
    interior_logit: float = 0.7
    """It also needs this logit (about two thirds) in its 3x3 neighbourhood."""
    min_depth_logit: float = -1.0
    """It gets a depth if its own logit exceeds this (about a quarter)."""
    min_coverage: float = 0.25
    """An object is solved again on its own if less of its core has a depth. The value is low because the network
    finds an object whole or not at all, and a small one covers only a part of its blurred core."""


@dataclass(frozen=True)
class DataConsistencyConfig:
    """The self-supervised loss, and the calibration of its forward model.

    The adaptation was tuned on the cases of docs/benchmarks.md and on measured captures.
    """

    jitter_candidates: tuple[float, ...] = (0.2, 0.3, 0.45, 0.7, 1.0, 1.5, 2.2, 3.2)
    """The standard deviations of the timing jitter that are tried, in pitches of path."""
    min_explained_fraction: float = 0.95
    """Fraction of the signal's variance that an accurate forward model explains. Most measured captures are below
    0.9."""
    high_pass_pitches: float = 40.0
    """Standard deviation of the temporal high-pass filter, in pitches of path. It removes ambient light and the light
    from the room and from unseen sides."""
    noise_smoothing_pitches: float = 3
    """Standard deviation of the filter that estimates the expected counts for the Poisson weights, likewise."""
    noise_floor: float = 0.1
    """Added to the expected counts in those weights, as a fraction of the histograms' mean peak."""
    min_relative_intensity: float = 0.02
    """Pixels below this fraction of the brightest are not rendered."""


@dataclass(frozen=True)
class LossConfig:
    """Weights of the supervised losses. The paper has the two L1 terms; the others shorten the training."""

    intensity_l1_weight: float = 0.5
    intensity_l2_weight: float = 4
    """The published network omits this term."""
    depth_l1_weight: float = 0.025
    """Per slice of depth error."""
    depth_cross_entropy_weight: float = 0.03
    foreground_weight: float = 0.45
    min_foreground_fraction: float = 0.3
    """The depth terms use the pixels of which the scene fills more than this."""


@dataclass(frozen=True)
class TrinlosSolverConfig:
    preparation: PreparationConfig = PreparationConfig(max_point_count=128)  # noqa: RUF009 (it is frozen)
    inference: InferenceConfig = InferenceConfig()
    data_consistency: DataConsistencyConfig = DataConsistencyConfig()
    losses: LossConfig = LossConfig()


DEFAULT_SOLVER_CONFIG = TrinlosSolverConfig()
