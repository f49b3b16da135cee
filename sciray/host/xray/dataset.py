"""A CT scan as a Nerfstudio dataset. DataParsers import this module, so it imports no data manager or trainer."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.data.scene_box import SceneBox
from torch import Tensor

from sciray.host.xray import scene
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.scan import Scan

METADATA_KEY = "scan"
"""The key of the `ScanMetadata` in Nerfstudio's metadata dictionary."""


@dataclass(frozen=True)
class ScanMetadata:
    """The properties of the training scan that a Model needs, in training and outside it."""

    geometry: Geometry
    peak: float
    """A line integral near the scan's maximum. It normalises images, losses and the PSNR."""
    unit: str
    """The unit of length."""
    mm_per_unit: float | None
    """The scale that the user gave for the scan's file."""

    @cached_property
    def scene_frame(self) -> Grid:
        """The grid whose voxel indices are Nerfstudio's scene coordinates."""
        return scene.compute_scene_frame(self.geometry)


@dataclass
class ScanOutputs(DataparserOutputs):
    """Data parser outputs with the scan as a field. In `metadata` it would be copied for every dataset."""

    scan: Scan = field(kw_only=True)
    pixel_mask: np.ndarray | None = field(kw_only=True)
    """(views, rows, columns) True for the pixels of this split, or None for all pixels."""

    @classmethod
    def from_scan(cls, scan: Scan, pixel_mask: np.ndarray | None, metadata: ScanMetadata) -> Self:
        """`metadata` describes the training scan, even if `scan` is the evaluation scan."""
        frame = metadata.scene_frame
        transform = np.column_stack([frame.axes, -frame.axes @ frame.origin])
        return cls(
            image_filenames=[Path("views", f"{view_index:05d}") for view_index in range(len(scan.geometry))],
            cameras=scene.to_cameras(scan.geometry, frame),
            scene_box=SceneBox(torch.tensor([[-1.0] * 3, [1.0] * 3])),
            metadata={METADATA_KEY: metadata},
            dataparser_transform=torch.tensor(transform, dtype=torch.float32),
            dataparser_scale=1 / float(frame.spacing[0]),
            scan=scan,
            pixel_mask=pixel_mask,
        )


def to_display_image(line_integrals: Tensor, peak: float) -> Tensor:
    """Return (..., 3) grey levels for (..., 1) line integrals: 0 is black, and `peak` is white."""
    gray_levels = (line_integrals.nan_to_num(0, 0, 0) / peak).clamp(0, 1)
    return gray_levels.expand(*line_integrals.shape[:-1], 3).contiguous()


class ScanDataset(InputDataset):
    """An item has "projection", the line integrals; "pixel_mask", the pixels to score; and "image", for display."""

    _dataparser_outputs: ScanOutputs

    def get_data(self, image_idx: int, image_type: str = "float32") -> dict[str, Any]:
        outputs = self._dataparser_outputs

        def extract_view(images: np.ndarray) -> Tensor:
            view = scene.to_camera_orientation(images[image_idx], outputs.scan.geometry)
            return torch.from_numpy(view.copy())[..., None]

        projection = extract_view(outputs.scan.projections)
        pixel_mask = projection.isfinite()
        if outputs.pixel_mask is not None:
            pixel_mask &= extract_view(outputs.pixel_mask)
        image = to_display_image(projection, self.metadata[METADATA_KEY].peak)
        return {"image_idx": image_idx, "image": image, "projection": projection, "pixel_mask": pixel_mask}
