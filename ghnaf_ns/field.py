"""The Nerfstudio Fields of `ghnaf` and `ghnaf-paper`, which hold the reconstructed attenuation."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ghnaf_ns.coarse_grid import CoarseGrid
from ghnaf_ns.network import GhnafNetwork, NetworkOutputs, to_unit_cube
from ghnaf_ns.options import GhnafOptions
from sciray.host.lazy_module import require_initialized
from sciray.host.xray.field import AttenuationField, FieldSamples, XraySpec
from sciray.xray import regularization
from sciray.xray.resample import sample_points
from sciray.xray.voxel_field import VoxelField

_LAYERS_PER_CHUNK = 8


@dataclass(frozen=True)
class GhnafSpec(XraySpec):
    """What the initialisation derives from the scan."""

    noise_floor: float = 0.0
    """Standard deviation of the attenuation of air, in 1/mm."""


class GhnafField(AttenuationField[GhnafSpec]):
    """An attenuation field with its uncertainty, in which a `GhnafNetwork` covers the box of `spec.grid`."""

    spec_type = GhnafSpec

    def __init__(self, options: GhnafOptions, output_scales: tuple[float, float, float]) -> None:
        super().__init__()
        self.hyperparameters = options.hyperparameters
        self.network = GhnafNetwork(options.network, output_scales, options.implementation)

    @property
    def device(self) -> torch.device:
        return self.network.output_scales.device

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"field": list(self.network.parameters())}

    def compute_attention_levels(self) -> Tensor:
        """Return the attention-weighted mean index of the hash levels, on `spec.grid`."""
        coarse_grid = CoarseGrid(self.spec.grid, self.hyperparameters, self.device)
        attention = self.network.evaluate_points(coarse_grid.points).log_attention.exp()
        return coarse_grid.upsample_values(torch.arange(len(attention)).to(attention) @ attention)


class HybridField(GhnafField):
    """The field of `ghnaf`: a voxel grid, modulated by a network that is evaluated on a coarser grid.

    With the network's factors mu, sigma and beta^2 interpolated to the voxels:

        attenuation = reference_attenuation * voxels * mu
        discrepancy density = attenuation * hardening * sigma
        variance = initial_beta2 * beta^2 * (reference_attenuation * contrast)^2 + noise_floor^2
    """

    def __init__(self, options: GhnafOptions) -> None:
        super().__init__(options, options.hyperparameters.hybrid_output_scales)
        self.voxels = nn.Parameter(torch.empty(0))
        """Attenuation on `spec.grid`, relative to the reference attenuation."""
        self._coarse_grid: CoarseGrid | None = None

    @property
    def coarse_grid(self) -> CoarseGrid:
        return require_initialized(self._coarse_grid, "coarse_grid")

    def allocate_state(self, spec: GhnafSpec) -> None:
        super().allocate_state(spec)
        # In place, because the optimiser already holds the parameter.
        self.voxels.data = self.voxels.new_zeros(spec.grid.shape)
        self._coarse_grid = CoarseGrid(spec.grid, self.hyperparameters, self.device)

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        return super().get_param_groups() | {"lattice": [self.voxels]}

    def evaluate_network(self) -> NetworkOutputs:
        """Return the network's outputs at the points of `coarse_grid`."""
        return self.network.evaluate_points(self.coarse_grid.points)

    def modulate_voxels(self, outputs: NetworkOutputs) -> VoxelField:
        """Return the attenuation and the discrepancy density for the `outputs` of `evaluate_network`.

        The attenuation is not clamped: the optimiser's extrapolated iterate can be slightly negative.
        """
        spec = self.spec
        attenuation = self.voxels * self.coarse_grid.upsample_values(spec.reference_attenuation * outputs.mu)
        if spec.discrepancy is None:
            return VoxelField(spec.grid, attenuation)
        hardening = self.coarse_grid.upsample_values(spec.discrepancy.hardening * outputs.sigma)
        return VoxelField(spec.grid, attenuation, discrepancy=attenuation * hardening)

    def compute_squared_contrast(self, structure_tensor: Tensor) -> Tensor:
        """Return the squared relative difference between adjacent voxels, from the structure tensor of `voxels`."""
        min_contrast = self.hyperparameters.min_contrast_fraction * self.voxels
        return regularization.compute_trace(structure_tensor) + min_contrast**2

    def to_voxel_field(self) -> VoxelField:
        spec, outputs = self.spec, self.evaluate_network()
        voxel_field = self.modulate_voxels(outputs)
        beta2 = self.hyperparameters.initial_beta2 * self.coarse_grid.upsample_values(outputs.beta2)
        relative_variance = beta2 * self.compute_squared_contrast(regularization.compute_structure_tensor(self.voxels))
        variance = spec.reference_attenuation**2 * relative_variance + spec.noise_floor**2
        return replace(voxel_field, attenuation=voxel_field.attenuation.clamp(min=0), uncertainty=variance.sqrt())

    def sample_positions(self, positions: Tensor) -> FieldSamples:
        voxel_field = self.to_voxel_field()
        assert voxel_field.uncertainty is not None
        uncertainty = sample_points(voxel_field.uncertainty, voxel_field.grid, positions)
        return FieldSamples(
            sample_points(voxel_field.attenuation, voxel_field.grid, positions),
            uncertainty.clamp(min=self.spec.noise_floor),
        )


class NeuralField(GhnafField):
    """The field of `ghnaf-paper`: the network alone.

    With its factors mu, sigma and beta^2:

        attenuation = reference_attenuation * initial_mu * mu
        discrepancy density = reference_attenuation * hardening * sigma
        variance = initial_beta2 * beta^2 * attenuation^2 + noise_floor^2
    """

    def __init__(self, options: GhnafOptions) -> None:
        super().__init__(options, output_scales=(1.0, 1.0, 1.0))

    def evaluate_network(self, indices: Tensor) -> NetworkOutputs:
        """Return the network's outputs at (3, ...) fractional voxel indices of `spec.grid`, flattened."""
        return self.network.evaluate_points(to_unit_cube(indices, self.spec.grid))

    def to_voxel_field(self) -> VoxelField:
        spec = self.spec
        layers, rows, columns = (torch.arange(size, device=self.device) for size in spec.grid.shape)
        chunks = []
        for chunk_layers in layers.split(_LAYERS_PER_CHUNK):
            outputs = self.evaluate_network(torch.stack(torch.meshgrid(chunk_layers, rows, columns, indexing="ij")))
            chunks.append((outputs.mu, outputs.sigma, outputs.beta2))
        mu, sigma, beta2 = (torch.cat(parts).view(spec.grid.shape) for parts in zip(*chunks, strict=True))
        samples = self._to_physical_units(mu, beta2)
        discrepancy = spec.reference_attenuation * spec.discrepancy.hardening * sigma if spec.discrepancy else None
        return VoxelField(spec.grid, samples.attenuation, samples.uncertainty, discrepancy)

    def sample_positions(self, positions: Tensor) -> FieldSamples:
        grid = self.spec.grid
        indices = (positions - positions.new_tensor(grid.origin)) @ positions.new_tensor(np.linalg.inv(grid.steps))
        is_inside = ((indices >= -0.5) & (indices <= indices.new_tensor(grid.shape) - 0.5)).all(1)
        outputs = self.evaluate_network((indices * is_inside[:, None]).T)
        return self._to_physical_units(outputs.mu * is_inside, outputs.beta2)

    def _to_physical_units(self, mu: Tensor, beta2: Tensor) -> FieldSamples:
        attenuation = self.spec.reference_attenuation * self.hyperparameters.initial_mu * mu
        variance = self.hyperparameters.initial_beta2 * beta2 * attenuation.square() + self.spec.noise_floor**2
        return FieldSamples(attenuation, variance.sqrt())
