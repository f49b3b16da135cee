"""The viewer's camera."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sciray.xray.geometry import Geometry, normalize_vectors
from sciray.xray.grid import Array

_UP = (1e-6, 0, 1)
"""+z, perturbed so that a vertical view direction has a non-zero cross product with it."""


@dataclass(frozen=True)
class Camera:
    """A pinhole camera with square pixels, in scene units."""

    position: Array
    rotation: Array
    """(3, 3) camera-to-world rotation, whose columns are right, down and forward."""
    field_of_view: float
    """Vertical, in radians."""
    shape: tuple[int, int]
    """Rows and columns."""

    @classmethod
    def from_look_at(cls, position: Array, target: Array, shape: tuple[int, int], field_of_view: float = 1e-3) -> Self:
        """Return the camera at `position` that faces `target` with +z up. With one pixel it represents a ray."""
        forward = normalize_vectors(target - position)
        right = normalize_vectors(np.cross(forward, _UP))
        return cls(position, np.column_stack([right, np.cross(forward, right), forward]), field_of_view, shape)

    def halve_width(self) -> Self:
        """Return the camera for one of two images side by side. It is zoomed out, so that the object still fits."""
        row_count, column_count = self.shape
        return replace(self, shape=(row_count, column_count // 2), field_of_view=1.25 * self.field_of_view)

    @property
    def _pixel_pitch(self) -> float:
        """In the image plane at unit distance."""
        return 2 * math.tan(self.field_of_view / 2) / self.shape[0]

    def to_geometry(self) -> Geometry:
        """Return the equivalent cone-beam geometry, with one view."""
        right, down, forward = self.rotation.T[:, None]
        pitch = self._pixel_pitch
        return Geometry(self.position[None], self.position + forward, pitch * right, pitch * down, self.shape)

    def compute_ray_directions(self, device: torch.device) -> Tensor:
        """Return (3, rows * columns) directions, whose component along the optical axis is 1."""
        row_offsets, column_offsets = (
            (torch.arange(count, device=device) - (count - 1) / 2) * self._pixel_pitch for count in self.shape
        )
        right, down, forward = row_offsets.new_tensor(self.rotation.T)[..., None, None]
        return (right * column_offsets + (down * row_offsets[:, None] + forward)).flatten(1)
