"""The loss terms of the GH-NAF paper."""

import torch
from torch import Tensor

from ghnaf_ns.hyperparameters import GhnafHyperparameters


def compute_gaussian_nll(residuals: Tensor, variances: Tensor) -> Tensor:
    """Return L_proj, the mean Gaussian negative log-likelihood without its constant."""
    return (residuals.square() / variances + variances.log()).mean() / 2


def compute_attention_loss(
    log_attention: Tensor, edge_magnitudes: Tensor, beta2: Tensor, hyperparameters: GhnafHyperparameters
) -> Tensor:
    """Return L_attn, the mean of KL(target || attention) / (2 beta^2), for a Gaussian target over the hash levels.

    Neither the target nor beta^2 receives a gradient: the loss would be reduced by flattening mu or inflating beta^2.

    Args:
        log_attention: (levels, N) log-probabilities.
        edge_magnitudes: (N,) from 0, which centres the target on the coarsest level, to 1 for the finest.
        beta2: (N,) the network's variance factors.
        hyperparameters: the target's bandwidth and the lower limit of `beta2`.
    """
    levels = torch.linspace(0, 1, len(log_attention), device=edge_magnitudes.device)[:, None]
    offsets = (levels - edge_magnitudes.detach()) / hyperparameters.attention_bandwidth
    log_target = (-offsets.square() / 2).log_softmax(0)
    divergence = (log_target.exp() * (log_target - log_attention)).sum(0)
    return (divergence / (2 * beta2.detach().clamp(min=hyperparameters.min_attention_beta2))).mean()


def compute_sparsity_loss(relative_attenuation: Tensor, slope: float) -> Tensor:
    """Return L_dens, the mean of log(1 + slope * mu). It is concave, so it suppresses low values and keeps edges."""
    return torch.log1p(slope * relative_attenuation).mean()


def compute_occlusion_loss(opacities: Tensor, depths: Tensor, decay_length: float) -> Tensor:
    """Return L_occ, the mean of alpha * exp(-depth / decay_length). `depths` run from 0 to 1 along each ray."""
    return (opacities * torch.exp(-depths / decay_length)).mean()
