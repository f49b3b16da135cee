"""Captures as a Nerfstudio data set. DataParsers import this, so it must not import a data manager or a trainer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras, CameraType
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.data.scene_box import SceneBox

from sciray.formats.nlos import hidden_scene
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import Array, Capture, Wall
from sciray.reading.captures import read_capture


def get_scene_unit(wall: Wall) -> float:
    """Return the metres in one unit of Nerfstudio's scene, in which the wall spans -1 to 1."""
    return wall.size / 2


@dataclass(frozen=True)
class Example:
    """A capture that is read on demand."""

    path: Path
    options: CaptureOptions
    has_truth: bool
    capture: Capture | None = field(default=None, repr=False)
    """The capture, if it has been read already."""

    def load_capture(self) -> Capture:
        return self.capture or read_capture(self.path, self.options)

    def load_truth(self, wall: Wall) -> tuple[Array, Array]:
        """Return the true intensity and the true depth in metres."""
        return hidden_scene.read_truth(self.path, wall)


@dataclass
class TransientOutputs(DataparserOutputs):
    """In Nerfstudio's scene, x is the wall's x, y is the depth, and z is the wall's y."""

    examples: list[Example] = field(kw_only=True)

    @classmethod
    def from_examples(cls, examples: list[Example], wall: Wall) -> Self:
        """Give each capture an orthographic camera along the wall's normal, with one pixel for each wall point."""
        rows, columns = wall.shape
        unit = get_scene_unit(wall)
        pose = torch.tensor([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0]])
        cameras = Cameras(
            camera_to_worlds=pose.repeat(len(examples), 1, 1),
            fx=unit / wall.pitch[1],
            fy=unit / wall.pitch[0],
            cx=columns / 2,
            cy=rows / 2,
            width=columns,
            height=rows,
            camera_type=CameraType.ORTHOPHOTO,
        )
        return cls(
            image_filenames=[Path("captures", f"{index:05d}") for index in range(len(examples))],
            cameras=cameras,
            scene_box=SceneBox(torch.tensor([[-1.0, 0, -1], [1, 4, 1]])),
            metadata={"wall": wall},
            dataparser_transform=torch.tensor([[1, 0, 0, -wall.centre[0]], [0, 0, 1, 0], [0, 1, 0, -wall.centre[1]]]),
            dataparser_scale=1 / unit,
            examples=examples,
        )


class TransientDataset(InputDataset):
    """Each item's image is the total count at each wall point, scaled to a maximum of 1."""

    _dataparser_outputs: TransientOutputs

    @property
    def examples(self) -> list[Example]:
        return self._dataparser_outputs.examples

    def get_data(self, image_idx: int, image_type: str = "float32") -> dict[str, Any]:
        example = self.examples[image_idx]
        totals = example.load_capture().counts.sum(2).clip(0)
        image = torch.from_numpy(np.repeat(totals[..., None] / max(totals.max(), 1e-30), 3, 2))
        return {"image_idx": image_idx, "image": image, "example": example}
