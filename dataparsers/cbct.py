"""The DataParser for CT scans in any format that sciray reads."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataParserConfig
from nerfstudio.plugins.registry_dataparser import DataParserSpecification

from sciray.holdout import select_held_out_patches
from sciray.host.xray.dataset import ScanMetadata, ScanOutputs
from sciray.reading.scans import ScanOptions, read_scan
from sciray.xray import tv
from sciray.xray.scan import Scan


@dataclass
class CbctDataParserConfig(ScanOptions, DataParserConfig):
    """The scan's path, its read options, and the evaluation data."""

    _target: type = field(default_factory=lambda: CbctDataParser)
    eval_data: Path | None = None
    """A second scan of the same object, for ns-eval. The default is the file's own test views, else held-out pixels."""


class CbctDataParser(DataParser):
    """Reads a scan once, and holds out patches of every view from training."""

    config: CbctDataParserConfig

    def load_scan(self) -> Scan:
        return read_scan(self.config.data, self.config, tv.MAX_PIXELS)

    @cached_property
    def _scan(self) -> Scan:
        scan = self.load_scan()
        # The reader's default binning respects the limit, so only an explicit one can exceed it.
        binning = tv.compute_min_binning(scan)
        if binning == 1:
            return scan
        note = f"the given binning leaves too many pixels to train on, so it was multiplied by {binning}."
        return replace(scan.bin_pixels(binning), notes=(*scan.notes, note))

    @cached_property
    def _metadata(self) -> ScanMetadata:
        scan = self._scan
        return ScanMetadata(scan.geometry, scan.peak, scan.unit, self.config.mm_per_unit)

    def _generate_dataparser_outputs(self, split: str = "train", **kwargs: Any) -> ScanOutputs:
        scan, metadata = self._scan, self._metadata
        is_held_out = select_held_out_patches(scan.projections.shape)
        if split == "train":
            return ScanOutputs.from_scan(scan, ~is_held_out, metadata)
        if self.config.eval_data is not None:
            # The indices in `exclude_views` refer to the training scan.
            eval_scan = read_scan(self.config.eval_data, replace(self.config, exclude_views=None), tv.MAX_PIXELS)
            return ScanOutputs.from_scan(eval_scan, None, metadata)
        if scan.held_out:
            return ScanOutputs.from_scan(scan.held_out, None, metadata)
        return ScanOutputs.from_scan(scan, is_held_out, metadata)


specification = DataParserSpecification(CbctDataParserConfig(), "A cone-beam or parallel-beam CT scan.")
