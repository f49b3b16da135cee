"""Training of `ghnaf-paper`: stratified samples of the network along random rays, as in the GH-NAF paper.

A ray's prediction is  sum(mu * delta) - ln(sinh(S) / S),  with S = sum(sigma * delta) and the segment length delta.
Its variance is  sum(w^2 * beta^2),  with the volume rendering weights w. The objective is the Gaussian negative
log-likelihood of the measurements, plus the attention, sparsity and occlusion losses.
"""

from typing import Any

import torch
from torch import Tensor

from ghnaf_ns import losses
from ghnaf_ns.datamanager import RayDataManager
from ghnaf_ns.field import NeuralField
from ghnaf_ns.options import GhnafOptions
from sciray.host.datamanager import Targets
from sciray.xray import diagnostics
from sciray.xray.discrepancy import compute_hardening_deficit
from sciray.xray.projector import Rays


class RayRenderer:
    """The `Renderer` of a `NeuralField`."""

    def __init__(self, field: NeuralField, datamanager: RayDataManager, options: GhnafOptions) -> None:
        self.field = field
        self.options = options
        scan = datamanager.batches.binned_scan
        self.peak = scan.peak
        min_deviation = options.hyperparameters.min_relative_deviation * self.peak
        self.min_variance = diagnostics.estimate_air_noise(scan) ** 2 + min_deviation**2

    def render_rays(self, rays: Rays, step: int) -> dict[str, Any]:
        spec, hyperparameters, sample_count = self.field.spec, self.options.hyperparameters, self.options.rays.samples
        t_near, t_far = rays.intersect_box(spec.grid.shape)
        offsets = torch.rand(len(rays), sample_count, device=t_near.device) if self.field.training else 0.5
        depths = (torch.arange(sample_count, device=t_near.device) + offsets) / sample_count
        t = torch.lerp(t_near[:, None], t_far[:, None], depths)
        outputs = self.field.evaluate_network(rays.origins.T[..., None] + rays.directions.T[..., None] * t)
        mu, sigma, beta2 = (factor.view(-1, sample_count) for factor in (outputs.mu, outputs.sigma, outputs.beta2))

        # The line integral of one segment at the reference attenuation.
        reference_integrals = spec.reference_attenuation * (t_far - t_near)[:, None] / sample_count
        segment_integrals = hyperparameters.initial_mu * mu * reference_integrals
        projection = segment_integrals.sum(1)
        if spec.discrepancy:
            discrepancy_integrals = spec.discrepancy.hardening * (sigma * reference_integrals).sum(1)
            projection = projection - compute_hardening_deficit(discrepancy_integrals)

        optical_depths = segment_integrals * (hyperparameters.peak_optical_depth / self.peak)
        opacities = -torch.expm1(-optical_depths)
        transmittances = torch.exp(optical_depths - optical_depths.cumsum(1))
        # The weights are detached, or the optimiser would add attenuation to raise the variance.
        weights = (opacities * transmittances).detach() * (self.peak / hyperparameters.peak_optical_depth)
        return {
            "projection": projection,
            "variance": self.min_variance + hyperparameters.initial_beta2 * (weights.square() * beta2).sum(1),
            "relative_attenuation": hyperparameters.initial_mu * mu,
            "beta2": beta2,
            "log_attention": outputs.log_attention.view(-1, len(rays), sample_count),
            "opacities": opacities,
            "depths": depths,
        }

    def predict_measurements(self, outputs: dict[str, Any], targets: Targets) -> Tensor:
        return outputs["projection"]

    def compute_losses(self, outputs: dict[str, Any], targets: Targets, step: int) -> dict[str, Tensor]:
        config, hyperparameters = self.options.rays, self.options.hyperparameters
        variances = outputs["variance"]
        if not self.options.likelihood or step < config.warm_up_steps:
            variances = variances.detach().mean()
        terms = {"projection": losses.compute_gaussian_nll(outputs["projection"] - targets["projection"], variances)}
        terms["sparsity"] = config.sparsity_weight * losses.compute_sparsity_loss(
            outputs["relative_attenuation"], hyperparameters.sparsity_slope
        )
        terms["occlusion"] = config.occlusion_weight * losses.compute_occlusion_loss(
            outputs["opacities"], outputs["depths"], hyperparameters.occlusion_decay_length
        )
        if self.field.network.has_attention:
            terms["attention"] = config.attention_weight * self._compute_attention_loss(outputs)
        return terms

    def _compute_attention_loss(self, outputs: dict[str, Any]) -> Tensor:
        """Return the loss at the interior samples, whose targets are mu's central differences scaled to [0, 1]."""
        attenuation = outputs["relative_attenuation"].detach()
        differences = (attenuation[:, 2:] - attenuation[:, :-2]).abs().flatten()
        edge_magnitudes = (differences - differences.min()) / (differences.max() - differences.min()).clamp(min=1e-12)
        return losses.compute_attention_loss(
            outputs["log_attention"][..., 1:-1].flatten(1),
            edge_magnitudes,
            outputs["beta2"][:, 1:-1].flatten(),
            self.options.hyperparameters,
        )
