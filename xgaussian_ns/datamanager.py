"""The data manager of `xgaussian` and `xgaussian-paper`, whose batches are whole views."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from tyro.conf import Suppress

from sciray.errors import UserError
from sciray.host.datamanager import Targets
from sciray.host.lazy_module import require_initialized
from sciray.host.xray.datamanager import XrayDataManager, XrayDataManagerConfig, create_too_few_pixels_error
from sciray.xray import diagnostics
from sciray.xray.discrepancy import Discrepancy
from sciray.xray.geometry import Geometry
from sciray.xray.measurements import create_ordered_subsets
from sciray.xray.scan import Scan

_EVAL_VIEW_COUNT = 16


@dataclass
class ViewDataManagerConfig(XrayDataManagerConfig):
    """Batch sizes."""

    _target: type = field(default_factory=lambda: ViewDataManager)
    views_per_step: int = 5
    """Number of views per step. They are evenly spaced over the arc."""
    train_num_rays_per_batch: Suppress[int] = 0
    eval_num_rays_per_batch: Suppress[int] = 0

    def check_values(self) -> None:
        super().check_values()
        if self.views_per_step < 1:
            raise UserError(f"--pipeline.datamanager.views-per-step must be at least 1, not {self.views_per_step}.")


@dataclass(frozen=True)
class ViewDataSpec:
    """The views that a Model needs."""

    binning: int
    """Detector binning factor."""
    discrepancy: Discrepancy | None
    """The beam hardening and scatter to correct the views for."""


@dataclass(frozen=True)
class ViewBatches:
    """The corrected and binned views from which batches are drawn."""

    binned_scan: Scan
    """The training scan, with NaN for the held-out pixels."""
    subsets: list[np.ndarray]
    """The view indices of its ordered subsets."""
    subset_projections: list[Tensor]
    held_out_geometry: Geometry
    held_out_projections: Tensor


class ViewDataManager(XrayDataManager[Geometry, ViewDataSpec]):
    """A batch's target is "projection": (views, rows, columns) line integrals, with NaN for the unused pixels."""

    config: ViewDataManagerConfig
    _batches: ViewBatches | None = None

    @property
    def batches(self) -> ViewBatches:
        return require_initialized(self._batches, "batches")

    def configure_batches(self, spec: ViewDataSpec) -> None:
        device = torch.device(self.device)
        scan = spec.discrepancy.correct_scan(self.full_scan, device) if spec.discrepancy else self.full_scan
        binned_scan = self.select_pixels(scan, held_out=False).bin_pixels(spec.binning)
        subsets = create_ordered_subsets(binned_scan, math.ceil(len(scan.geometry) / self.config.views_per_step))
        held_out_views = diagnostics.sample_views(self.select_pixels(scan, held_out=True), _EVAL_VIEW_COUNT)
        held_out_scan = held_out_views.bin_pixels(spec.binning)
        if not np.isfinite(held_out_scan.projections).any():
            raise create_too_few_pixels_error(held_out_scan, spec.binning)
        self._batches = ViewBatches(
            binned_scan=binned_scan,
            subsets=subsets,
            subset_projections=[torch.as_tensor(binned_scan.projections[views], device=device) for views in subsets],
            held_out_geometry=held_out_scan.geometry,
            held_out_projections=torch.as_tensor(held_out_scan.projections, device=device),
        )

    def get_train_batch(self, index: int) -> tuple[Geometry, Targets]:
        batches = self.batches
        subset_index = index % len(batches.subsets)
        geometry = batches.binned_scan.geometry[batches.subsets[subset_index]]
        return geometry, {"projection": batches.subset_projections[subset_index]}

    def next_eval(self, step: int) -> tuple[Geometry, Targets]:
        return self.batches.held_out_geometry, {"projection": self.batches.held_out_projections}

    def get_train_rays_per_batch(self) -> int:
        return self.batches.subset_projections[0].numel()

    def get_eval_rays_per_batch(self) -> int:
        return self.batches.held_out_projections.numel()
