"""A phantom of ellipsoids with no mirror symmetry, whose line integrals have a closed form."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array, Grid, Volume


@dataclass(frozen=True)
class Ellipsoid:
    """A region that adds `attenuation`, in 1/mm. Lengths are (x, y, z) in mm."""

    center: tuple[float, float, float]
    radii: tuple[float, float, float]
    attenuation: float
    rotation_degrees: tuple[float, float, float] = (0, 0, 0)
    """A rotation vector."""

    @property
    def unit_ball_matrix(self) -> Array:
        """(3, 3) such that `(points - center) @ matrix` maps the ellipsoid onto the unit ball."""
        return Rotation.from_rotvec(self.rotation_degrees, degrees=True).as_matrix() / self.radii


DIAMETER = 100.0
"""Of a ball about the origin that contains the phantom, mm."""

MARKER = Ellipsoid((20, 15, 9), (4, 4, 4), 0.05)
"""The densest part. No reflection or permutation of the axes maps it onto itself."""

ELLIPSOIDS = (
    Ellipsoid((0, 0, 0), (44, 46, 36), 0.040),  # shell
    Ellipsoid((0.5, 0, 0.5), (41, 43, 33), -0.020),  # soft interior
    MARKER,
    Ellipsoid((-17, 6, 4), (11, 22, 14), -0.017, (10, 20, -15)),  # cavity
    Ellipsoid((-17, 8, 4), (1.5, 14, 1.5), 0.017, (10, 20, -25)),  # strut in the cavity
    Ellipsoid((14, -14, -6), (13, 9, 10), 0.005, (0, 30, 20)),  # low-contrast inclusions
    Ellipsoid((6, 24, -12), (7, 6, 8), -0.004),
    Ellipsoid((9, -2, 20), (14, 16, 1.5), 0.015, (15, 25, 0)),  # thin plate
    *(Ellipsoid((-18 + 8 * i, -27, 6 - i), (3 - i / 2,) * 3, 0.025) for i in range(5)),  # beads of decreasing size
)


def compute_line_integrals(
    geometry: Geometry, device: torch.device, parts: tuple[Ellipsoid, ...] = ELLIPSOIDS
) -> Tensor:
    """Return (views, rows, columns) exact integrals along the ray through each pixel's centre."""
    rows, columns = np.indices(geometry.shape).reshape(2, -1)
    integrals = torch.zeros(len(geometry), len(rows), device=device)
    for view, view_integrals in enumerate(integrals):
        lines = geometry[[view]].lines(rows, columns)
        points, directions = (torch.tensor(vectors[0].T, device=device) for vectors in lines)
        # The point of a ray that is nearest to the origin loses no precision in float32.
        points, directions = (points - (points * directions).sum(0) * directions).float(), directions.float()
        for part in parts:
            matrix = points.new_tensor(part.unit_ball_matrix.T)
            local_points = matrix @ (points - points.new_tensor(part.center)[:, None])
            local_directions = matrix @ directions
            squared_norms = local_directions.square().sum(0)
            squared_projections = (local_points * local_directions).sum(0).square() / squared_norms
            squared_distances = local_points.square().sum(0) - squared_projections
            view_integrals += 2 * part.attenuation * ((1 - squared_distances).clamp(min=0) / squared_norms).sqrt()
    return integrals.view(len(geometry), *geometry.shape)


def voxelize_phantom(grid: Grid, device: torch.device, parts: tuple[Ellipsoid, ...] = ELLIPSOIDS) -> Volume:
    """Return the mean attenuation of each voxel. Voxels that a surface may cross are supersampled 4x4x4."""
    values = torch.zeros(grid.size, device=device)
    centers = values.new_tensor(grid.positions(np.indices(grid.shape).reshape(3, -1).T))
    offsets = ((np.indices((4, 4, 4)).reshape(3, -1).T + 0.5) / 4 - 0.5) @ grid.steps
    for part in parts:
        local_centers = (centers - values.new_tensor(part.center)) @ values.new_tensor(part.unit_ball_matrix)
        local_offsets, radii = values.new_tensor(offsets @ part.unit_ball_matrix), local_centers.norm(dim=1)
        fractions = (radii < 1).float()
        is_boundary = (radii - 1).abs() < local_offsets.norm(dim=1).max()
        fractions[is_boundary] = (torch.cdist(local_centers[is_boundary], local_offsets) < 1).float().mean(1)
        values += part.attenuation * fractions
    return Volume(values.view(grid.shape).cpu().numpy(), grid)
