"""The DataParser for novel view synthesis: a CT scan, of which whole views can be held out."""

from dataclasses import dataclass, field, replace

import numpy as np
from nerfstudio.plugins.registry_dataparser import DataParserSpecification

from dataparsers.cbct import CbctDataParser, CbctDataParserConfig
from sciray.errors import UserError
from sciray.sampling import select_evenly
from sciray.xray.scan import Scan


@dataclass
class XrayDataParserConfig(CbctDataParserConfig):
    """The scan's path, its read options, and its split into training and evaluation views."""

    _target: type = field(default_factory=lambda: XrayDataParser)
    train_views: int | None = None
    """Train on this many views, evenly spaced over the arc, and evaluate on the others. The default trains on all."""


class XrayDataParser(CbctDataParser):
    config: XrayDataParserConfig

    def load_scan(self) -> Scan:
        scan = super().load_scan()
        view_count, train_count = len(scan.geometry), self.config.train_views
        if train_count is None or train_count == view_count:
            return scan
        if not 2 <= train_count <= view_count:
            raise UserError(f"`train_views` must be from 2 to the scan's {view_count} views, not {train_count}.")
        angular_order = np.argsort(scan.geometry.orbit.arc.angles)
        train_indices = angular_order[select_evenly(view_count, train_count, mode="periodic")]
        held_out_indices = np.setdiff1d(np.arange(view_count), train_indices)
        return replace(scan[train_indices], held_out=scan[held_out_indices])


specification = DataParserSpecification(XrayDataParserConfig(), "X-ray projections, for novel view synthesis.")
