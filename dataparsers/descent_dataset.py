"""A descent as a Nerfstudio dataset. DataParsers import this, so it must not import a data manager or a trainer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras, CameraType
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.data.scene_box import SceneBox
from torch import Tensor

from sciray.formats.images import encode_srgb
from sciray.terrain.descent import Descent, Frames
from sciray.terrain.lens import Lens
from sciray.terrain.site import Array

_OPENCV_TO_OPENGL = (1, -1, -1)
"""Factors on a camera's axes."""
_SCENE_HALF_SIDE = 4.0


@dataclass(frozen=True)
class DescentMetadata:
    """The geometry that a model needs, also outside training.

    Nerfstudio's scene has the descent's axes. Its origin is the lowest camera, and its unit the trajectory's extent.
    """

    frames: Frames
    image_shape: tuple[int, ...]
    """Rows, columns and channels."""

    @property
    def scene_origin(self) -> Array:
        """(3,) metres in the descent's frame."""
        return self.frames.positions[self.frames.positions[:, 2].argmin()]

    @property
    def scene_unit(self) -> float:
        """Metres."""
        return float(np.ptp(self.frames.positions, axis=0).max())

    def to_scene_coordinates(self, points: Array) -> Array:
        return (points - self.scene_origin) / self.scene_unit

    def create_cameras(self) -> Cameras:
        frames, (row_count, column_count, _) = self.frames, self.image_shape
        translations = self.to_scene_coordinates(frames.positions)[..., None]
        poses = np.concatenate([frames.rotations * _OPENCV_TO_OPENGL, translations], 2)
        lens = Lens(*torch.tensor(frames.lenses.T, dtype=torch.float32))
        return Cameras(
            torch.tensor(poses, dtype=torch.float32),
            fx=lens.fx,
            fy=lens.fy,
            cx=lens.cx,
            cy=lens.cy,
            width=column_count,
            height=row_count,
            distortion_params=torch.stack([lens.k1, lens.k2, lens.k3, lens.k4, lens.p1, lens.p2], 1),
            camera_type=[CameraType.FISHEYE if is_fisheye else CameraType.PERSPECTIVE for is_fisheye in lens.fisheye],
            metadata={"frame": torch.arange(len(frames))[:, None]},
        )


@dataclass
class DescentOutputs(DataparserOutputs):
    """The descent is a field of its own because every dataset deep-copies the stock `metadata`."""

    descent: Descent = field(kw_only=True)
    split_mask: Array = field(kw_only=True)
    """(F, rows, columns) the pixels that belong to this split."""

    @classmethod
    def from_descent(cls, descent: Descent, split_mask: Array) -> Self:
        metadata = DescentMetadata(descent.frames, descent.images.shape[1:])
        transform = np.column_stack([np.eye(3), -metadata.scene_origin])
        return cls(
            image_filenames=[Path("frames", f"{index:05d}") for index in range(len(descent.frames))],
            cameras=metadata.create_cameras(),
            scene_box=SceneBox(_SCENE_HALF_SIDE * torch.tensor([[-1, -1, -1], [1, 1, 1]])),
            metadata={"descent": metadata},
            dataparser_transform=torch.tensor(transform, dtype=torch.float32),
            dataparser_scale=1 / metadata.scene_unit,
            descent=descent,
            split_mask=split_mask,
        )


def to_display_rgb(radiance: Tensor) -> Tensor:
    """Convert (..., 1 or 3) linear values, whose white level is 1, to (..., 3) sRGB."""
    srgb = encode_srgb(radiance.nan_to_num(nan=0, posinf=0, neginf=0))
    return srgb.expand(*radiance.shape[:-1], 3).contiguous()


class DescentDataset(InputDataset):
    """An item has `image` in sRGB for display, the linear `radiance`, and the mask `is_scored` of this split."""

    _dataparser_outputs: DescentOutputs

    def get_data(self, image_idx: int, image_type: str = "float32") -> dict[str, Any]:
        descent, split_mask = self._dataparser_outputs.descent, self._dataparser_outputs.split_mask
        radiance = torch.from_numpy(descent.images[image_idx] / descent.white_level)
        is_scored = radiance[..., :1].isfinite() & torch.from_numpy(split_mask[image_idx, ..., None])
        return {"image_idx": image_idx, "image": to_display_rgb(radiance), "radiance": radiance, "is_scored": is_scored}
