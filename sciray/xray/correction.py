"""The changes to a scan's geometry that calibration estimates."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sciray.xray import coverage
from sciray.xray.geometry import Geometry, compute_rotation_matrices, dot, normalize_vectors

type ContinuousParameter = Literal["offset", "roll", "angle_change", "convergence"]

_MIN_CONVERGENCE = 1e-9
"""1/mm. A beam that converges less is parallel."""


@dataclass(frozen=True)
class Correction:
    """A change of every view's geometry. The default changes nothing."""

    offset: float = 0.0
    """Shift of the detector across the axis, in the scan's unit. It moves the centre of rotation in the images."""
    roll: float = 0.0
    """Rotation of the detector about its normal, in radians."""
    reverses: bool = False
    """Whether the direction of rotation is reversed."""
    transposes: bool = False
    """Whether the images' rows and columns are swapped, which makes a vertical axis horizontal."""
    angle_change: float = 0.0
    """Relative change of each view's angle from the first view."""
    convergence: float = 0.0
    """Change of the inverse source-to-axis distance at constant magnification, in 1/mm."""

    def get_value(self, name: ContinuousParameter) -> float:
        return getattr(self, name)

    def correct_geometry(self, geometry: Geometry, reference: Geometry | None = None) -> Geometry:
        """Return the corrected `geometry`. `reference` is the one that the correction was estimated for, if another."""
        reference = reference or geometry
        orbit, axis = reference.orbit, reference.orbit.axes[2]
        if self.reverses or self.angle_change:
            plane = orbit.axes[0] + 1j * orbit.axes[1]
            angles = np.unwrap(np.angle(geometry.normals @ plane / (reference.normals[0] @ plane)))
            angle_scale = (1 + self.angle_change) * (-1 if self.reverses else 1)
            rotations = compute_rotation_matrices(axis, (angle_scale - 1) * angles)
            geometry = geometry.apply_transform(rotations, orbit.center - rotations @ orbit.center)
        steps, normals = np.stack([geometry.column_steps, geometry.row_steps]), geometry.normals
        if self.transposes:
            steps = normalize_vectors(steps[::-1]) * np.linalg.norm(steps, axis=-1, keepdims=True)
        column_steps, row_steps = dot(compute_rotation_matrices(normals, self.roll), steps[:, :, None])
        centers = geometry.centres + self.offset * normalize_vectors(np.cross(normals, axis))
        geometry = replace(geometry, centres=centers, column_steps=column_steps, row_steps=row_steps)
        return _change_convergence(geometry, self.convergence) if self.convergence else geometry


def _change_convergence(geometry: Geometry, change: float) -> Geometry:
    """Return `geometry` with `change` added to its inverse source-to-axis distance.

    The detector is moved into the plane of the axis, so that the source can pass through infinity to the far side.
    """
    normals, scales = geometry.normals, 1 / geometry.magnification[:, None]
    depths = dot(geometry.orbit.center - geometry.centres, normals) / dot(geometry.beams, normals)
    centers = geometry.centres + depths[:, None] * geometry.beams
    origins = geometry.orbit.center if geometry.parallel else geometry.sources
    principal_points = origins + dot(centers - origins, normals)[:, None] * normals
    convergence = 1 / coverage.compute_source_distance(geometry) + change
    is_parallel = abs(convergence) < _MIN_CONVERGENCE
    return replace(
        geometry,
        sources=-normals if is_parallel else principal_points - normals / convergence,
        centres=centers,
        column_steps=geometry.column_steps * scales,
        row_steps=geometry.row_steps * scales,
        parallel=is_parallel,
    )
