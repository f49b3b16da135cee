"""The image loss of the X-Gaussian paper, and a regulariser on the volume."""

import numpy as np
import torch
from pytorch_msssim import ssim
from torch import Tensor

from sciray.xray import tv
from sciray.xray.gaussians import Gaussians
from sciray.xray.grid import Grid
from sciray.xray.pwls import compute_regularization_unit
from sciray.xray.regularization import DirectionalTv
from sciray.xray.scan import Scan
from xgaussian_ns.field import GaussianSpec
from xgaussian_ns.hyperparameters import DEFAULT_HYPERPARAMETERS, XGaussianHyperparameters
from xgaussian_ns.options import XGaussianOptions


def compute_image_losses(
    predicted: Tensor,
    measured: Tensor,
    peak: float,
    ssim_weight: float,
    hyperparameters: XGaussianHyperparameters = DEFAULT_HYPERPARAMETERS,
) -> dict[str, Tensor]:
    """Return the terms of (1 - gamma) * L1 + gamma * (1 - SSIM), by name.

    Args:
        predicted: (views, rows, columns) line integrals.
        measured: the same shape. A pixel that is not finite is replaced by its prediction, and so has no error.
        peak: the line integral that normalises all views.
        ssim_weight: the paper's gamma.
        hyperparameters: the SSIM window.
    """
    measured = torch.where(measured.isfinite(), measured, predicted.detach()) / peak
    predicted = predicted / peak
    terms = {"l1": (1 - ssim_weight) * (predicted - measured).abs().mean()}
    if ssim_weight:
        terms["d_ssim"] = ssim_weight * (1 - _compute_ssim(predicted, measured, hyperparameters))
    return terms


def _compute_ssim(predicted: Tensor, measured: Tensor, hyperparameters: XGaussianHyperparameters) -> Tensor:
    """Return the differentiable mean SSIM of (views, rows, columns) images with a data range of 1."""
    # Replicating a single row or column gives the 1-D SSIM along the other axis.
    image_shape = [hyperparameters.ssim_window_size if size == 1 else size for size in measured.shape[1:]]
    predicted, measured = predicted.expand(-1, *image_shape), measured.expand(-1, *image_shape)
    largest_odd_size = (min(image_shape) - 1) | 1
    window_size = min(hyperparameters.ssim_window_size, largest_odd_size)
    offsets = torch.arange(window_size, device=measured.device) - window_size // 2
    window = (-((offsets / hyperparameters.ssim_window_sigma) ** 2) / 2).softmax(0)
    # The views are passed as channels, for which a CPU has a fast convolution.
    return ssim(predicted[None], measured[None], data_range=1, win=window.repeat(len(measured), 1, 1, 1))


class VolumeRegularizer:
    """Directional total variation of the voxelised Gaussians, weighted to match the image loss.

    Args:
        spec: the grid and the reference attenuation.
        binned_scan: the training scan, whose noise and sampling determine the weight.
        peak: the line integral that normalises the image loss.
        options: the user's factor on the weight, and the constants.
    """

    def __init__(self, spec: GaussianSpec, binned_scan: Scan, peak: float, options: XGaussianOptions) -> None:
        self.spec = spec
        self.hyperparameters = options.hyperparameters
        tv_config, reference_attenuation = options.solver.tv, spec.reference_attenuation
        relative_weight = tv_config.regularization_scale * tv.compute_directional_tv_weight(
            binned_scan, reference_attenuation, options.smoothing, tv_config
        )
        # The unit refers to the sum of all absolute errors, and the image loss is their mean over the peak.
        unit = compute_regularization_unit(binned_scan.geometry, spec.grid, reference_attenuation)
        weight = relative_weight * unit / (binned_scan.projections.size * peak)
        self.directional_tv = DirectionalTv(
            self.hyperparameters.slab_count * weight, tv_config.tv_epsilon, tv_config, is_directional=options.steering
        )

    def compute_loss(self, gaussians: Gaussians, step: int) -> Tensor:
        """Return a stochastic estimate of the weighted TV of the whole grid, from one slab of it."""
        grid, slab_count = self.spec.grid, self.hyperparameters.slab_count
        if self.directional_tv.metric is None or step % self.hyperparameters.metric_update_interval == 0:
            with torch.no_grad():
                self.directional_tv.update_metric(self._compute_relative_attenuation(gaussians, grid))
        slab_index = step % slab_count
        first_layer, last_layer = (index * (grid.shape[0] - 1) // slab_count for index in (slab_index, slab_index + 1))
        # Without jitter, the Gaussians would adapt to the grid.
        jitter = np.random.default_rng(step).uniform(-0.5, 0.5, 3)
        origin = grid.positions(np.array([first_layer, 0, 0]) + jitter)
        slab = Grid((last_layer - first_layer + 1, *grid.shape[1:]), origin, grid.steps)
        return self.directional_tv.compute_loss(self._compute_relative_attenuation(gaussians, slab), first_layer)

    def _compute_relative_attenuation(self, gaussians: Gaussians, grid: Grid) -> Tensor:
        return gaussians.to_voxels(grid, blur=self.hyperparameters.voxel_blur) / self.spec.reference_attenuation
