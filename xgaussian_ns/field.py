"""The Nerfstudio Field of `xgaussian` and `xgaussian-paper`, which holds the radiative Gaussians."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sciray.errors import UserError
from sciray.host.xray.field import AttenuationField, FieldSamples, XraySpec
from sciray.xray.compositing import CompositedGaussians
from sciray.xray.gaussians import Ellipsoids, Gaussians
from sciray.xray.grid import Grid
from sciray.xray.resample import sample_points
from sciray.xray.result import NO_VOLUME_MESSAGE
from sciray.xray.voxel_field import VoxelField
from xgaussian_ns.hyperparameters import DEFAULT_HYPERPARAMETERS, XGaussianHyperparameters

Blending = Literal["additive", "depth"]

MAX_FEATURE_COUNT = 256
_HARMONIC_SQUARES = (1, 3, 3, 3, 15, 15, 5 / 4, 15, 15 / 4, 35 / 8, 105, 21 / 8, 7 / 4, 21 / 8, 105 / 4, 35 / 8)
"""4 pi times the squared constants of the real spherical harmonics, which are the published feature weights."""


@dataclass(frozen=True)
class GaussianSpec(XraySpec):
    """What the initialisation derives from the scan. The regulariser and the viewer use `grid`."""

    frame: Grid
    """The Gaussians' coordinate system. Its voxel size is the unit of their sizes and learning rates."""
    intensity_scale: float
    """The value of an intensity of 1: the whole object's mass, or with alpha compositing a line integral."""
    pixel_size: float
    """The size of a training pixel at the object, in the frame's unit."""
    binning: int
    """Detector binning factor in training."""
    max_gaussian_count: int
    air_threshold: float = DEFAULT_HYPERPARAMETERS.air_threshold
    """The lowest attenuation that counts as part of the object, relative to the reference attenuation."""


class GaussianField(AttenuationField[GaussianSpec]):
    """Gaussians with an isotropic intensity, sigmoid(lambda . f): the paper's radiation intensity response function.

    Additive Gaussians sum to the attenuation, and the intensity is a fraction of the object's mass. Alpha-composited
    ones also have an opacity, and define no attenuation.
    """

    spec_type = GaussianSpec
    feature_weights: Tensor
    """(features,) the paper's constant lambda."""
    gradient_norm_sums: Tensor
    """(N,) the norm of each mean's gradient, summed since the last round of densification."""

    def __init__(
        self,
        blending: Blending,
        feature_count: int,
        hyperparameters: XGaussianHyperparameters = DEFAULT_HYPERPARAMETERS,
    ) -> None:
        super().__init__()
        self.is_additive = blending == "additive"
        self.hyperparameters = hyperparameters
        # The keys are those that gsplat's operations expect. Scales are logarithms, and opacities are logits.
        widths = {"means": 3, "scales": 3, "quats": 4, "features": feature_count}
        if not self.is_additive:
            widths["opacities"] = 1
        self.gaussians = nn.ParameterDict({name: torch.empty(0, width) for name, width in widths.items()})
        squares = torch.tensor(_HARMONIC_SQUARES)[torch.arange(feature_count) % len(_HARMONIC_SQUARES)]
        self.register_buffer("feature_weights", (squares / (4 * math.pi)).sqrt(), persistent=False)
        self.register_buffer("gradient_norm_sums", torch.empty(0))

    def __len__(self) -> int:
        return len(self.gaussians["means"])

    @property
    def device(self) -> torch.device:
        return self.feature_weights.device

    @property
    def has_volume(self) -> bool:
        return self.is_additive

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        return {name: [parameter] for name, parameter in self.gaussians.items()}

    def resize_parameters(self, count: int) -> None:
        """Reset the field to `count` zeroed Gaussians. In place, because the optimisers hold the parameters."""
        for parameter in self.gaussians.values():
            parameter.data = parameter.new_zeros(count, parameter.shape[1])
        self.gradient_norm_sums = self.gradient_norm_sums.new_zeros(count)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self.resize_parameters(len(state_dict.get(f"{prefix}gaussians.means", ())))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def compute_intensities(self) -> Tensor:
        """Return (N,) intensities from 0 to 1."""
        return torch.sigmoid(self.gaussians["features"] @ self.feature_weights)

    def set_intensities(self, selection: Tensor | slice, intensities: Tensor) -> None:
        """Give the selected Gaussians `intensities`, by the minimum-norm change of their features."""
        features, weights = self.gaussians["features"].data, self.feature_weights
        logit_changes = torch.logit(intensities.clamp(1e-30, 1 - 1e-6)) - features[selection] @ weights
        features[selection] += logit_changes[:, None] * weights / weights.square().sum()

    def to_ellipsoids(self) -> Ellipsoids:
        return Ellipsoids(self.spec.frame, self.gaussians["means"], self.gaussians["scales"], self.gaussians["quats"])

    def to_additive_gaussians(self) -> Gaussians:
        if not self.is_additive:
            raise UserError(NO_VOLUME_MESSAGE)
        return Gaussians(self.to_ellipsoids(), self.spec.intensity_scale * self.compute_intensities())

    def to_composited_gaussians(self) -> CompositedGaussians:
        opacities = self.gaussians["opacities"][:, 0].sigmoid()
        intensities = self.spec.intensity_scale * self.compute_intensities()
        return CompositedGaussians(self.to_ellipsoids(), opacities, intensities)

    def to_gaussians(self) -> Gaussians | CompositedGaussians:
        return self.to_additive_gaussians() if self.is_additive else self.to_composited_gaussians()

    def to_voxel_field(self) -> VoxelField:
        grid, discrepancy = self.spec.grid, self.spec.discrepancy
        attenuation = self.to_additive_gaussians().compute_cell_means(grid)
        return VoxelField(grid, attenuation, discrepancy=discrepancy.hardening * attenuation if discrepancy else None)

    def sample_positions(self, positions: Tensor) -> FieldSamples:
        """The Gaussians are voxelised on `spec.grid` and interpolated, so finer detail is averaged out."""
        attenuation = self.to_additive_gaussians().to_voxels(self.spec.grid)
        return FieldSamples(sample_points(attenuation, self.spec.grid, positions), uncertainty=None)
