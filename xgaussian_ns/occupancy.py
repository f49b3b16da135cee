"""Segmentation of a reconstruction into air and the object, which is where Gaussians are created."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sciray.xray import tv
from sciray.xray.grid import Grid
from sciray.xray.initialization import ScanAnalysis
from sciray.xray.pwls import compute_reference_attenuation
from sciray.xray.resample import interpolate_volume
from sciray.xray.support import dilate_mask, find_faint_voxels
from xgaussian_ns.hyperparameters import XGaussianHyperparameters


@dataclass(frozen=True)
class Occupancy:
    """Thresholds between air and object, relative to the reference attenuation. They are lower in faint parts."""

    is_faint: Tensor
    """Mask on `grid` of the low-contrast parts that are statistically significant in the projections."""
    grid: Grid
    faint_level: float
    """Their relative attenuation, or infinity if there are none."""
    hyperparameters: XGaussianHyperparameters

    @classmethod
    def from_analysis(cls, analysis: ScanAnalysis, hyperparameters: XGaussianHyperparameters) -> Self:
        attenuation, grid = analysis.coarse_estimate
        reference_attenuation = compute_reference_attenuation(attenuation)
        is_dense = attenuation > hyperparameters.dense_threshold * reference_attenuation
        is_faint = find_faint_voxels(is_dense, grid, analysis.scan, analysis.config.tv.support)
        faint_attenuation = compute_reference_attenuation(attenuation[is_faint & ~dilate_mask(is_dense)])
        return cls(is_faint, grid, faint_attenuation / reference_attenuation or math.inf, hyperparameters)

    @property
    def min_threshold(self) -> float:
        hyperparameters = self.hyperparameters
        return min(hyperparameters.air_threshold, hyperparameters.faint_threshold_fraction * self.faint_level)

    def compute_thresholds(self, grid: Grid) -> Tensor:
        """Return the threshold of each voxel of `grid`."""
        is_faint = interpolate_volume(self.is_faint.float(), self.grid, grid) > 0
        return torch.where(is_faint, self.min_threshold, self.hyperparameters.air_threshold)

    def compute_object_volume(self, estimate: tv.Estimate) -> float:
        """Return the volume of the object in `estimate`, in mm^3."""
        thresholds = self.hyperparameters.volume_threshold_factor * self.compute_thresholds(estimate.grid)
        is_object = estimate.attenuation > thresholds * compute_reference_attenuation(estimate.attenuation)
        return int(is_object.sum()) * float(np.prod(estimate.grid.spacing))
