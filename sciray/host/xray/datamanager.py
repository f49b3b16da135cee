"""The base class of the X-ray methods' data managers."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sciray.errors import UserError
from sciray.host.datamanager import ScirayDataManager, ScirayDataManagerConfig, compute_image_signature
from sciray.host.xray.dataset import METADATA_KEY, ScanDataset, ScanMetadata, ScanOutputs
from sciray.manifest import Manifest
from sciray.xray import diagnostics
from sciray.xray.result import XrayResult
from sciray.xray.scan import Scan, compute_block_means

_COMPARED_VIEW_COUNT = 8
_COMPARED_BLOCK_COUNT = 32
"""Blocks along the detector's shorter side. Training may bin the pixels too, which lowers its residual."""
_PSNR_TOLERANCE_DB = 3.0


@dataclass
class XrayDataManagerConfig(ScirayDataManagerConfig):
    """Base config of the X-ray data managers."""


class XrayDataManager[Batch, DataSpec](ScirayDataManager[Batch, DataSpec]):
    """Splits a scan into training and held-out pixels. Subclasses form the batches."""

    dataset_type = ScanDataset
    train_dataparser_outputs: ScanOutputs
    unsupported_export_message = (
        "X-rays do not stop at a surface, so this export has no meaning. Use `ns-export volume`."
    )

    @property
    def scan_metadata(self) -> ScanMetadata:
        return self.train_dataparser_outputs.metadata[METADATA_KEY]

    @property
    def full_scan(self) -> Scan:
        """The training views including their held-out pixels, for filters that need complete images."""
        return self.train_dataparser_outputs.scan

    @cached_property
    def training_scan(self) -> Scan:
        """The training views, with NaN for the held-out pixels."""
        return self.select_pixels(self.full_scan, held_out=False)

    @cached_property
    def held_out_scan(self) -> Scan:
        """The evaluation data: separate views, or the training views with NaN for the training pixels."""
        if self._eval_outputs.pixel_mask is None:
            return self._eval_outputs.scan
        return self.select_pixels(self.full_scan, held_out=True)

    @property
    def _eval_outputs(self) -> ScanOutputs:
        return self.eval_dataset._dataparser_outputs

    def select_pixels(self, scan: Scan, *, held_out: bool) -> Scan:
        """Return the training or the held-out pixels of `scan`, which has the shape of `full_scan`. Others are NaN."""
        is_selected = self.train_dataparser_outputs.pixel_mask != held_out
        return replace(scan, projections=np.where(is_selected, scan.projections, np.float32("nan")))

    def compute_signature(self) -> list[np.ndarray]:
        scan = self.full_scan
        return [compute_image_signature(scan.projections), scan.geometry.compute_projection_matrices()]

    def get_training_manifest(self) -> Manifest:
        return self.full_scan.manifest

    def get_manifest(self) -> Manifest:
        eval_path = self.config.dataparser.eval_data
        return self.get_training_manifest().with_used_files("evaluation scan", [eval_path] if eval_path else [])

    def get_notes(self) -> list[str]:
        return diagnostics.list_warnings(self.full_scan)

    def is_consistent_with(self, result: XrayResult, training_psnr: float | None) -> bool:
        """Each view's mean residual is ignored, because the air level and the flux correction shift it."""
        scan, geometry = self.full_scan, result.geometry
        if training_psnr is None or scan.projections.shape != (len(geometry), *geometry.shape):
            return False
        sampled_scan = diagnostics.sample_views(replace(scan, geometry=geometry), _COMPARED_VIEW_COUNT)
        residuals = result.render_scan(sampled_scan.geometry).projections - sampled_scan.projections
        block_size = max(min(geometry.shape) // _COMPARED_BLOCK_COUNT, 1)
        binned_views = (compute_block_means(view, block_size) for view in residuals)
        deviations = [view[np.isfinite(view)].std() for view in binned_views if np.isfinite(view).any()]
        max_deviation = result.peak * 10 ** ((_PSNR_TOLERANCE_DB - training_psnr) / 20)
        return bool(np.median(deviations) <= max_deviation)

    def restore_geometry(self, result: XrayResult, signature: list[np.ndarray]) -> ScanMetadata:
        train_outputs, eval_outputs = self.train_dataparser_outputs, self._eval_outputs
        # The notes and the residuals describe the calibration that is being discarded.
        manifest = replace(train_outputs.scan.manifest, residuals={})
        scan = replace(train_outputs.scan, geometry=result.geometry, notes=(), manifest=manifest)
        metadata = ScanMetadata(result.geometry, result.peak, result.unit, result.mm_per_unit)
        eval_scan = eval_outputs.scan if eval_outputs.pixel_mask is None else scan
        self.replace_outputs(
            ScanOutputs.from_scan(scan, train_outputs.pixel_mask, metadata),
            ScanOutputs.from_scan(eval_scan, eval_outputs.pixel_mask, metadata),
        )
        return metadata


def create_too_few_pixels_error(binned_scan: Scan, binning: int) -> UserError:
    """Return the error for a scan that has no usable held-out pixel after binning."""
    row_count, column_count = binned_scan.geometry.shape
    return UserError(
        f"the object covers too few pixels to train on: with binning {binning}, none of the held-out pixels of the "
        f"{row_count}x{column_count} detector measures it. Use `sciray reconstruct`."
    )
