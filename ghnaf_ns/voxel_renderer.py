"""Training of `ghnaf`: penalised weighted least squares (PWLS) on a voxel grid, through the projector.

The objective for one ordered subset is

    sum(residual^2 / (2 * deviation)) + weight * directional_tv(voxels) + network losses,

where a ray's variance, deviation^2, is its photon noise plus the line integral of the voxels' variance.

The network is evaluated once per step on a coarse grid, and that evaluation serves every ray:

- mu scales the voxels, and sigma the beam hardening;
- beta^2 scales the local contrast to give the voxels' variance, and is fitted to the held-out rays;
- the attention is fitted to the local contrast, and lowers the TV weight near edges.
"""

from typing import Any

import torch
from torch import Tensor

from ghnaf_ns import losses
from ghnaf_ns.datamanager import RayDataManager
from ghnaf_ns.field import HybridField
from ghnaf_ns.network import NetworkOutputs
from ghnaf_ns.options import GhnafOptions
from sciray.host.datamanager import Targets
from sciray.xray import tv
from sciray.xray.discrepancy import add_scatter
from sciray.xray.measurements import Measurements
from sciray.xray.projector import Rays, project_rays
from sciray.xray.pwls import PwlsProblem, compute_data_term, compute_tv_epsilon
from sciray.xray.regularization import DirectionalTv
from sciray.xray.voxel_field import VoxelField


class VoxelRenderer:
    """The `Renderer` of a `HybridField`. It also preconditions the gradient of the field's voxels."""

    def __init__(self, field: HybridField, datamanager: RayDataManager, options: GhnafOptions) -> None:
        self.field = field
        self.options = options
        spec, batches, tv_config = field.spec, datamanager.batches, options.solver.tv
        self.held_out = batches.held_out
        self.problem = PwlsProblem(
            batches.binned_scan,
            spec.grid,
            spec.reference_attenuation,
            batches.subsets,
            is_finest_level=True,
            config=tv_config,
        )
        self.regularization_weight = tv_config.regularization_scale * tv.compute_directional_tv_weight(
            batches.binned_scan, spec.reference_attenuation, options.lattice.smoothing, tv_config
        )
        self.regularizer = DirectionalTv(
            self.problem.regularization_unit * self.regularization_weight,
            compute_tv_epsilon(self.regularization_weight, tv_config),
            tv_config,
            is_directional=options.lattice.steering,
        )
        self.scatter: Tensor | None = None
        """Scatter as a fraction of the flat field, for each pixel of the flattened, binned scan."""
        if spec.discrepancy:
            projections = datamanager.full_scan.bin_pixels(batches.spec.binning).projections
            self.scatter = spec.discrepancy.compute_scatter(torch.as_tensor(projections, device=field.device)).flatten()

        # These are constant between updates. The first call of `render_rays` computes them.
        self.ray_weights = torch.zeros(batches.binned_scan.projections.size, device=field.device)
        self.step_sizes = torch.empty(0)
        self.squared_contrast = torch.empty(0)
        """On the coarse grid."""
        field.voxels.register_hook(lambda gradient: gradient * self.step_sizes)

    def render_rays(self, rays: Rays, step: int) -> dict[str, Any]:
        network_outputs = self.field.evaluate_network()
        interval = self.options.hyperparameters.metric_update_interval
        is_first_call = self.regularizer.metric is None
        if is_first_call or (self.field.training and step % interval == 0):
            self._update_regularizer(network_outputs)
            if is_first_call or step % (2 * interval) == interval:
                self._update_ray_weights(network_outputs)
        voxel_field = self.field.modulate_voxels(network_outputs)
        return {"projection": voxel_field.project_rays(rays), "network": network_outputs, "voxel_field": voxel_field}

    def predict_measurements(self, outputs: dict[str, Any], targets: Targets) -> Tensor:
        return self._add_scatter(outputs["projection"], targets["pixels"])

    def compute_losses(self, outputs: dict[str, Any], targets: Targets, step: int) -> dict[str, Tensor]:
        network_outputs: NetworkOutputs = outputs["network"]
        hyperparameters = self.options.hyperparameters
        network_losses = {"held_out_likelihood": self._compute_held_out_nll(outputs["voxel_field"], network_outputs)}
        if not self.field.training:
            return network_losses
        if self.field.network.has_attention:
            edge_magnitudes = (self.squared_contrast.sqrt() / hyperparameters.edge_contrast).clamp(max=1).flatten()
            network_losses["attention"] = losses.compute_attention_loss(
                network_outputs.log_attention, edge_magnitudes, network_outputs.beta2, hyperparameters
            )
        # The network's losses are means and the PWLS terms are sums. This weight gives every scan the same balance.
        weight = self.problem.regularization_unit * self.field.voxels.numel() * hyperparameters.network_loss_weight
        residuals = self.predict_measurements(outputs, targets) - targets["projection"]
        return {name: weight * loss for name, loss in network_losses.items()} | {
            "projection": compute_data_term(residuals, self.ray_weights[targets["pixels"]]),
            "regularization": self.regularizer.compute_loss(self.field.voxels),
        }

    def _compute_held_out_nll(self, voxel_field: VoxelField, network_outputs: NetworkOutputs) -> Tensor:
        """Return the loss that trains beta^2. The residuals are detached, so that the rays remain held out."""
        with torch.no_grad():
            residuals = self._predict_subset(voxel_field, self.held_out) - self.held_out.values
        noise_variances = self.problem.compute_variance(self.held_out)
        model_variances = self._compute_model_variances(network_outputs, self.held_out.rays)
        return losses.compute_gaussian_nll(residuals, noise_variances + model_variances)

    def _predict_subset(self, voxel_field: VoxelField, subset: Measurements) -> Tensor:
        return self._add_scatter(voxel_field.project_rays(subset.rays), subset.pixels)

    def _add_scatter(self, primary: Tensor, pixel_indices: Tensor) -> Tensor:
        return primary if self.scatter is None else add_scatter(primary, self.scatter[pixel_indices])

    def _compute_model_variances(self, network_outputs: NetworkOutputs, rays: Rays) -> Tensor:
        """Return (N,) the variance of each ray from independent errors in the voxels that it crosses."""
        spec = self.field.spec
        scale = self.options.hyperparameters.initial_beta2 * spec.reference_attenuation**2 * spec.grid.spacing[0]
        variance_density = network_outputs.beta2.view_as(self.squared_contrast) * self.squared_contrast * scale
        return project_rays(variance_density, rays.convert_to_grid(spec.grid, self.field.coarse_grid.grid))

    @torch.no_grad()
    def _update_regularizer(self, network_outputs: NetworkOutputs) -> None:
        """Update the directional TV metric and the local contrast from the current voxels and attention."""
        field = self.field
        local_weights = None
        if field.network.has_attention:
            attention = network_outputs.log_attention.exp()
            mean_levels = torch.linspace(0, 1, len(attention), device=field.device) @ attention
            tv_factors = 1 + self.options.hyperparameters.attention_tv_range * (0.5 - mean_levels)
            # The metric is under TV's square root.
            local_weights = field.coarse_grid.upsample_values(tv_factors**2)
        structure_tensor = self.regularizer.update_metric(field.voxels, local_weights)
        self.squared_contrast = field.coarse_grid.pool_voxels(field.compute_squared_contrast(structure_tensor))

    @torch.no_grad()
    def _update_ray_weights(self, network_outputs: NetworkOutputs) -> None:
        """Update the PWLS weights, and the step sizes that depend on them."""
        voxel_field = self.field.modulate_voxels(network_outputs)
        for subset in self.problem.subsets:
            model_variances = None
            if self.options.likelihood:
                model_variances = self._compute_model_variances(network_outputs, subset.rays)
            predicted = self._predict_subset(voxel_field, subset)
            self.ray_weights[subset.pixels] = self.problem.compute_ray_weights(subset, predicted, model_variances)
        self.step_sizes = self.problem.compute_step_sizes(
            lambda subset: self.ray_weights[subset.pixels], self.regularization_weight
        )
