"""The model options of `xgaussian` and `xgaussian-paper`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from tyro.conf import Suppress

from sciray.errors import UserError
from sciray.host.xray.model import XrayModelConfig
from xgaussian_ns.densification import DensificationConfig
from xgaussian_ns.field import MAX_FEATURE_COUNT, Blending
from xgaussian_ns.hyperparameters import DEFAULT_HYPERPARAMETERS, XGaussianHyperparameters

MIN_GAUSSIAN_COUNT = 100
_MAX_GAUSSIAN_COUNT = 20_000_000


@dataclass
class InitializationConfig:
    """Initialisation of the Gaussians."""

    kind: Literal["tv", "cuboid", "random", "spherical", "fdk"] = "tv"
    """"tv" fits a regular grid of Gaussians to a TV reconstruction. The others are the paper's strategies."""
    count: int | None = None
    """Initial number of Gaussians. The default is 30% of the maximum."""
    fit_steps: int = 80
    """Number of steps of the fit to the TV reconstruction."""
    growth_rounds: int = 7
    """Number of densification rounds in the first half of that fit."""


@dataclass
class XGaussianOptions(XrayModelConfig):
    """The fields of `XGaussianModelConfig`. They are separate from the Model, so that its parts can import them."""

    start: InitializationConfig = field(default_factory=InitializationConfig)
    density: DensificationConfig = field(default_factory=DensificationConfig)
    blending: Blending = "additive"
    """"additive" renders line integrals. "depth" is the paper's alpha compositing, which defines no volume."""
    implementation: Literal["drjit", "gsplat"] = "drjit"
    """The rasteriser for alpha compositing in training on a GPU."""
    max_gaussians: int | None = None
    """Maximum number of Gaussians. The default follows the object's size, up to 150,000 on a CPU and a million
    on a GPU."""
    features: int = 16
    """Length of the feature vector that determines a Gaussian's intensity."""
    ssim_share: float = 0.2
    """Weight of D-SSIM in the image loss. The weight of L1 is 1 minus this."""
    smoothing: float = 1.0
    """Factor on the regularisation weight, which is derived from the data. 0 disables the regulariser."""
    steering: bool = True
    """Use directional TV, which smooths along edges and not across them. Otherwise use isotropic TV."""
    hyperparameters: Suppress[XGaussianHyperparameters] = DEFAULT_HYPERPARAMETERS

    def check_values(self) -> None:
        super().check_values()
        if not 0 <= self.smoothing < math.inf:
            raise UserError(f"--pipeline.model.smoothing must be finite and at least 0, not {self.smoothing:g}.")
        _check_range("ssim-share", self.ssim_share, 0, 1)
        _check_range("features", self.features, 1, MAX_FEATURE_COUNT)
        _check_range("max-gaussians", self.max_gaussians, MIN_GAUSSIAN_COUNT, _MAX_GAUSSIAN_COUNT)
        _check_range("start.count", self.start.count, MIN_GAUSSIAN_COUNT, _MAX_GAUSSIAN_COUNT)
        if self.blending == "additive" and self.implementation == "gsplat":
            raise UserError(
                "--pipeline.model.implementation gsplat does alpha compositing, so it serves only xgaussian-paper."
            )
        if self.blending == "depth" and self.start.kind == "tv":
            raise UserError("--pipeline.model.start.kind tv fits a volume, which alpha compositing does not define.")


def _check_range(name: str, value: float | None, minimum: int, maximum: int) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise UserError(f"--pipeline.model.{name} must be from {minimum} to {maximum}, not {value}.")
