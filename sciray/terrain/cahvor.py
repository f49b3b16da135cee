"""JPL's CAHV, CAHVOR and CAHVORE camera models."""

from dataclasses import dataclass

import numpy as np

from sciray.terrain.lens import Lens, fit_lens
from sciray.terrain.site import Array

_MAX_FISHEYE_LINEARITY = 0.9


@dataclass(frozen=True)
class Cahvor:
    """The (3,) vectors C, A, H, V, O and R. E is omitted: it moves the entrance pupil by millimetres."""

    center: Array
    axis: Array
    horizontal: Array
    vertical: Array
    optical: Array
    radial: Array
    linearity: float = 1.0
    """CAHVORE's linearity L: 1 for a pinhole, and 0 for an equidistant fisheye."""

    def project_rays(self, rays: Array) -> Array:
        """Return the (2, N) columns and rows of (N, 3) directions, with the centre of the first pixel at 0.5."""
        optical = self.optical / np.linalg.norm(self.optical)
        axial_components = rays @ optical
        radial_vectors = rays - axial_components[:, None] * optical
        radial_lengths = np.linalg.norm(radial_vectors, axis=1)
        angles = np.arctan2(radial_lengths, axial_components)
        if self.linearity > 0:
            radii = np.tan(self.linearity * angles) / self.linearity
        elif self.linearity < 0:
            radii = np.sin(self.linearity * angles) / self.linearity
        else:
            radii = angles
        radii = radii * (1 + np.polyval(self.radial[::-1], radii**2))
        distorted_rays = optical + radial_vectors * (radii / radial_lengths.clip(1e-300))[:, None]
        pixels = np.array([distorted_rays @ self.horizontal, distorted_rays @ self.vertical])
        # In JPL's convention, the centre of the first pixel is at 0.
        return pixels / (distorted_rays @ self.axis) + 0.5

    def to_opencv(self, shape: tuple[int, ...]) -> tuple[Array, Lens]:
        """Return the (3, 3) rotation from the camera's axes, and the lens for images of (rows, columns) `shape`."""
        forward = self.optical / np.linalg.norm(self.optical)
        right, down = (vector - (vector @ self.axis) * self.axis for vector in (self.horizontal, self.vertical))
        right, down = right / np.linalg.norm(right), down / np.linalg.norm(down)
        # H and V may be slightly skew, so the roll is the mean of those that they imply.
        right = right - (right @ forward) * forward + np.cross(down, forward)
        right /= np.linalg.norm(right)
        rotation = np.column_stack([right, np.cross(forward, right), forward])
        is_fisheye = self.linearity < _MAX_FISHEYE_LINEARITY
        return rotation, fit_lens(lambda rays: self.project_rays(rays @ rotation.T), shape, fisheye=is_fisheye)
