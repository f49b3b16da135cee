"""Reference implementations of the voxel and hash-grid kernels, in plain torch."""

import itertools

import torch
from torch.nn import functional


def sample_trilinear(volume, points):
    """Return the values at (..., 3) voxel indices. The volume is zero outside."""
    coordinates = ((2 * points + 1) / points.new_tensor(volume.shape) - 1).flip(-1)
    values = functional.grid_sample(volume[None, None], coordinates.reshape(1, 1, 1, -1, 3), align_corners=False)
    return values.view(points.shape[:-1])


def project_rays(volume, origins, directions):
    integrals = []
    for origin, direction in zip(origins, directions, strict=True):
        axis = int(direction.abs().argmax())
        t = (torch.arange(volume.shape[axis], device=origin.device) - origin[axis]) / direction[axis]
        integrals.append(sample_trilinear(volume, origin + t[t >= 0, None] * direction).sum() / direction[axis].abs())
    return torch.stack(integrals)


def encode_positions(table, positions, levels):
    features = []
    for level in levels:
        scaled = positions.T * level.scale + 0.5
        total = 0
        for corner in itertools.product((0, 1), repeat=3):
            vertex = scaled.floor().long() + scaled.new_tensor(corner).long()
            x, y, z = vertex.T
            if level.is_hashed:
                index = x ^ y * 2654435761 ^ z * 805459861
            else:
                index = x + level.vertices_per_axis * (y + level.vertices_per_axis * z)
            total = total + (1 - (scaled - vertex).abs()).prod(1) * table[level.first_row + index % level.row_count].T
        features.append(total)
    return torch.stack(features)


def compute_haar_coefficient(volume, difference_axes):
    """Return, for each 2x2x2 block, a quarter of the difference along `difference_axes` and the sum along the rest."""
    for axis in range(3):
        low, high = (volume.narrow(axis, start, volume.shape[axis] - 1) for start in (0, 1))
        volume = high - low if axis in difference_axes else high + low
    return volume / 4


def to_matrices(entries):
    """Convert (6, ...) entries of symmetric matrices to (..., 3, 3)."""
    return entries[[0, 3, 4, 3, 1, 5, 4, 5, 2]].movedim(0, -1).unflatten(-1, (3, 3))


def compute_total_variation(volume, epsilon, metric, mixed_difference_weight):
    gradient = torch.stack([compute_haar_coefficient(volume, {axis}) for axis in range(3)], -1)
    mixed_squares = sum(compute_haar_coefficient(volume, axes) ** 2 for axes in ({0, 1}, {0, 2}, {1, 2}, {0, 1, 2}))
    weighted = gradient if metric is None else (to_matrices(metric)[:-1, :-1, :-1] @ gradient[..., None])[..., 0]
    squared_norms = (gradient * weighted).sum(-1) + mixed_difference_weight * mixed_squares
    return ((squared_norms + epsilon**2).sqrt() - epsilon).sum()


def backproject_weighted(pixels, matrices, points):
    total = 0
    for image, matrix in zip(pixels, matrices, strict=True):
        row, column, depth = matrix[:, :3] @ points.T + matrix[:, 3:]
        indices = torch.stack([0 * row, row / depth, column / depth], -1)
        total = total + sample_trilinear(image[None], indices) / depth**2
    return total
