"""The supervised losses."""

import torch
from torch import Tensor
from torch.nn import functional

from sciray.nlos.surfels import GroundTruth
from trinlos_ns.network import Prediction
from trinlos_ns.solver_config import LossConfig


def compute_supervised_losses(prediction: Prediction, truth: GroundTruth, config: LossConfig) -> dict[str, Tensor]:
    """Return the weighted loss terms by name. `truth` is a batch, with its depths as fractional slice indices."""
    slice_count = prediction.depth_log_probabilities.shape[1]
    is_in_volume = (truth.depth >= 0) & (truth.depth <= slice_count - 1)
    depth_mask = ((truth.foreground > config.min_foreground_fraction) & is_in_volume).float()
    depth_weights = depth_mask / depth_mask.sum().clamp(min=1)
    # The target distribution is split linearly between the two slices around the true depth.
    lower_slices = truth.depth.floor().clamp(0, slice_count - 2)
    slice_indices = torch.stack([lower_slices, lower_slices + 1], 1).long()
    lower, upper = prediction.depth_log_probabilities.gather(1, slice_indices).unbind(1)
    log_likelihoods = torch.lerp(lower, upper, (truth.depth - lower_slices).clamp(0, 1))
    residuals = prediction.intensity - truth.intensity
    foreground_loss = functional.binary_cross_entropy_with_logits(
        prediction.foreground_logits, truth.foreground.clamp(0, 1)
    )
    return {
        "intensity_l1": config.intensity_l1_weight * residuals.abs().mean(),
        "intensity_l2": config.intensity_l2_weight * residuals.square().mean(),
        "depth_l1": config.depth_l1_weight * (depth_weights * (prediction.depth - truth.depth).abs()).sum(),
        "depth_cross_entropy": -config.depth_cross_entropy_weight * (depth_weights * log_likelihoods).sum(),
        "foreground": config.foreground_weight * foreground_loss,
    }
