"""The data manager of `ghnaf` and `ghnaf-paper`, whose batches are rays."""

from dataclasses import dataclass, field

import torch
from nerfstudio.cameras.rays import RayBundle

from sciray.host.datamanager import Targets
from sciray.host.lazy_module import require_initialized
from sciray.host.xray import scene
from sciray.host.xray.datamanager import XrayDataManager, XrayDataManagerConfig, create_too_few_pixels_error
from sciray.xray.grid import Grid
from sciray.xray.measurements import Measurements, create_ordered_subsets
from sciray.xray.scan import Scan


@dataclass
class RayDataManagerConfig(XrayDataManagerConfig):
    """Batch sizes."""

    _target: type = field(default_factory=lambda: RayDataManager)
    train_num_rays_per_batch: int = 0
    """Number of random rays per step. 0 uses all rays of one ordered subset of the views."""
    eval_num_rays_per_batch: int = 0
    """Number of random held-out rays per evaluation. 0 uses all of them."""


@dataclass(frozen=True)
class RayDataSpec:
    """The rays that a Model needs."""

    grid: Grid
    """Only rays that intersect its box are used."""
    binning: int
    """Detector binning factor."""


@dataclass(frozen=True)
class RayBatches:
    """The measurements from which batches are drawn. Their rays are in the voxel indices of `spec.grid`."""

    spec: RayDataSpec
    binned_scan: Scan
    """The training scan, with NaN for the held-out pixels."""
    subsets: list[Measurements]
    """Its ordered subsets."""
    held_out: Measurements


class RayDataManager(XrayDataManager[RayBundle, RayDataSpec]):
    """A batch's targets are "projection", the (N,) line integrals, and "pixels", their flat indices in the scan."""

    config: RayDataManagerConfig
    _batches: RayBatches | None = None

    @property
    def batches(self) -> RayBatches:
        return require_initialized(self._batches, "batches")

    def configure_batches(self, spec: RayDataSpec) -> None:
        device = torch.device(self.device)
        binned_scan = self.training_scan.bin_pixels(spec.binning)
        subsets = [
            Measurements.from_scan(binned_scan, spec.grid, device, view_indices)
            for view_indices in create_ordered_subsets(binned_scan)
        ]
        held_out_scan = self.select_pixels(self.full_scan, held_out=True).bin_pixels(spec.binning)
        held_out = Measurements.from_scan(held_out_scan, spec.grid, device)
        if len(held_out) == 0:
            raise create_too_few_pixels_error(held_out_scan, spec.binning)
        self._batches = RayBatches(spec, binned_scan, subsets, held_out)

    def get_train_batch(self, index: int) -> tuple[RayBundle, Targets]:
        subsets = self.batches.subsets
        return self._sample_batch(subsets[index % len(subsets)], self.config.train_num_rays_per_batch)

    def next_eval(self, step: int) -> tuple[RayBundle, Targets]:
        return self._sample_batch(self.batches.held_out, self.config.eval_num_rays_per_batch)

    def _sample_batch(self, measurements: Measurements, ray_count: int) -> tuple[RayBundle, Targets]:
        """Draw `ray_count` rays with replacement, or take all if it is 0."""
        if ray_count:
            indices = torch.randint(len(measurements), (ray_count,), device=measurements.values.device)
            measurements = measurements[indices]
        bundle = scene.to_ray_bundle(measurements.rays, self.batches.spec.grid, self.scan_metadata.scene_frame)
        return bundle, {"projection": measurements.values, "pixels": measurements.pixels}

    def get_train_rays_per_batch(self) -> int:
        return self.config.train_num_rays_per_batch or len(self.batches.subsets[0])

    def get_eval_rays_per_batch(self) -> int:
        return self.config.eval_num_rays_per_batch or len(self.batches.held_out)
