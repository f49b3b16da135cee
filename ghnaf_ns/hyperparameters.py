"""The constants that affect the results of `ghnaf` and `ghnaf-paper`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GhnafHyperparameters:
    """Constants that are saved with a run and have no command-line flag.

    The paper publishes none of its values, so each one is empirical unless its description derives it. Those of
    `ghnaf-paper` are not tuned. "Relative" attenuations are in units of the reference attenuation.
    """

    # Both variants.
    initial_beta2: float = 0.1
    """beta^2 of the untrained network: a voxel's variance over its squared contrast, or its squared attenuation."""
    attention_bandwidth: float = 0.12
    """Standard deviation of the attention loss's Gaussian target, as a fraction of the range of hash levels."""
    min_attention_beta2: float = 0.1
    """Lower limit of the beta^2 factor that divides the attention loss."""
    coarse_point_count: int = 80_000
    """Approximate upper limit on the points of the coarse grid."""
    min_coarse_stride: float = 2.0
    """Lower limit of the coarse grid's spacing, in voxels."""

    # ghnaf.
    hybrid_output_scales: tuple[float, float, float] = (0.01, 0.03, 1.0)
    """Factors on the logits of mu, sigma and beta^2. The first two are small because a ray sums hundreds of voxels,
    so the noise of Adam's steps would exceed the photon noise."""
    metric_update_interval: int = 25
    """Steps between updates of the directional TV metric. The ray weights follow every second update."""
    edge_contrast: float = 0.15
    """Relative contrast between adjacent voxels at which the attention's target is the finest hash level."""
    min_contrast_fraction: float = 0.03
    """Lower limit of a voxel's contrast, as a fraction of its attenuation. It keeps the variance of uniform material
    positive."""
    attention_tv_range: float = 0.4
    """Difference in the TV weight between the coarsest and the finest attention, as a fraction of that weight."""
    network_loss_weight: float = 0.01
    """Weight of the network's losses, per voxel, relative to a TV term of weight 1."""

    # ghnaf-paper.
    initial_mu: float = 0.3
    """Relative attenuation of the untrained network."""
    initial_sigma: float = 0.02
    """Relative discrepancy density of the untrained network. The hardening term has no gradient at 0."""
    peak_optical_depth: float = 2.0
    """Optical depth that the peak line integral is mapped to, so that opacities do not depend on the data's scale."""
    min_relative_deviation: float = 0.003
    """Lower limit of a ray's standard deviation, as a fraction of the peak line integral. Without it the negative
    log-likelihood of a ray through air has no minimum."""
    sparsity_slope: float = 10.0
    """The paper's s in log(1 + s mu), for a relative attenuation mu."""
    occlusion_decay_length: float = 0.05
    """The paper's tau, as a fraction of a ray's length inside the grid."""


DEFAULT_HYPERPARAMETERS = GhnafHyperparameters()
