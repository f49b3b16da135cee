"""Queries of a Field through Nerfstudio's interface."""

import numpy as np
import torch
from nerfstudio.cameras.rays import Frustums, RaySamples


def query_field(field, positions):
    """Return the outputs of an X-ray field at (..., 3) positions in mm, as (...) arrays by `FieldHeadNames`."""
    points = torch.tensor(np.asarray(positions), dtype=torch.float32, device=field.device)
    zeros = torch.zeros_like(points[..., :1])
    with torch.no_grad():
        outputs = field(RaySamples(Frustums(points, torch.zeros_like(points), zeros, zeros, zeros)))
    return {name: values[..., 0].cpu().numpy() for name, values in outputs.items()}


def compute_voxel_centers(grid):
    """Return (*grid.shape, 3) positions in mm."""
    return grid.positions(np.moveaxis(np.indices(grid.shape), 0, -1))
