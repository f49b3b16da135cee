"""Trilinear resampling of a volume. The volume is zero outside its grid."""

import itertools

import drjit as dr
import numpy as np
from torch import Tensor
from torch.nn import functional

from sciray.kernels import bridge
from sciray.kernels.bridge import Backend, JitArray
from sciray.xray.grid import Grid

_MAX_SAMPLES_PER_AXIS = 128


def compute_cell_means(volume: Tensor, grid: Grid, target: Grid) -> Tensor:
    """Return the mean over each voxel of `target` of the trilinear interpolant of `volume` on `grid`."""
    relative_sizes = np.linalg.norm(target.steps @ np.linalg.inv(grid.steps), axis=1)
    sample_counts = np.clip(np.ceil(3 * relative_sizes - 1e-6), 1, _MAX_SAMPLES_PER_AXIS)
    return _average_samples(volume, grid, target, [int(count) for count in sample_counts])


def interpolate_volume(volume: Tensor, grid: Grid, target: Grid) -> Tensor:
    """Return `volume` on `grid`, interpolated at the voxel centres of `target`."""
    return _average_samples(volume, grid, target, [1, 1, 1])


def sample_points(volume: Tensor, grid: Grid, positions: Tensor) -> Tensor:
    """Return (...) values of `volume` on `grid` at (..., 3) `positions` in mm. Differentiable in both tensors."""
    to_normalized = bridge.upload_async(np.linalg.inv(grid.steps) * 2 / grid.shape, positions)
    normalized = (positions.reshape(-1, 3) - bridge.upload_async(grid.centre, positions)) @ to_normalized
    values = functional.grid_sample(volume[None, None], normalized.flip(1)[None, None, None], align_corners=False)
    return values.view(positions.shape[:-1])


def _average_samples(volume: Tensor, grid: Grid, target: Grid, sample_counts: list[int]) -> Tensor:
    """Return the mean of a regular array of `sample_counts` samples in each voxel of `target`."""
    jit, voxels = bridge.get_backend(volume.device), bridge.to_jit_array(volume)
    # All positions are in the indices of `grid`: a sample of the first voxel, plus the displacement of a voxel.
    steps = target.steps @ np.linalg.inv(grid.steps)
    offsets = (np.indices(sample_counts).reshape(3, -1).T + 0.5) / sample_counts - 0.5
    first_samples = grid.to_indices(target.origin) + offsets @ steps
    sample_table = bridge.to_jit_array(volume.new_tensor(first_samples))
    i, j, k = (jit.Float(index) for index in bridge.unravel_indices(jit, target.shape))
    step_components = (bridge.create_opaque_scalars(jit.Float, components) for components in steps.T.tolist())
    displacement = [i * a + j * b + k * c for a, b, c in step_components]
    sizes = bridge.create_opaque_scalars(jit.UInt, grid.shape)
    (sample_count,) = bridge.create_opaque_scalars(jit.UInt, [len(offsets)])

    def accumulate_sample(sample: JitArray, total: JitArray) -> tuple[JitArray, JitArray]:
        position = [displacement[axis] + dr.gather(jit.Float, sample_table, 3 * sample + axis) for axis in range(3)]
        return sample + 1, total + sample_trilinear(jit, voxels, sizes, position)

    # A voxel whose samples are all outside `grid` skips the loop.
    lows = bridge.create_opaque_scalars(jit.Float, (-1 - first_samples.max(0)).tolist())
    highs = bridge.create_opaque_scalars(jit.Float, (grid.shape - first_samples.min(0)).tolist())
    overlaps = [(low < value) & (value < high) for low, value, high in zip(lows, displacement, highs, strict=True)]
    state = (dr.select(overlaps[0] & overlaps[1] & overlaps[2], 0, sample_count), dr.zeros(jit.Float, target.size))
    total = dr.while_loop(state, lambda sample, _: sample < sample_count, accumulate_sample)[1]
    return (total / jit.Float(sample_count)).torch().view(target.shape)


def sample_trilinear(jit: Backend, voxels: JitArray, sizes: list[JitArray], position: list[JitArray]) -> JitArray:
    """Return the value of a flat volume of shape `sizes` at a `position` in its indices, inside a kernel."""
    floors = [dr.floor(coordinate) for coordinate in position]
    value = jit.Float(0)
    for corner in itertools.product((0, 1), repeat=3):
        index, weight, is_inside = jit.UInt(0), jit.Float(1), jit.Bool(True)
        for offset, coordinate, floor, size in zip(corner, position, floors, sizes, strict=True):
            cell, fraction = jit.UInt(jit.Int(floor) + offset), coordinate - floor
            index, is_inside = index * size + cell, is_inside & (cell < size)
            weight = weight * (fraction if offset else 1 - fraction)
        value = dr.fma(dr.gather(jit.Float, voxels, index, is_inside), weight, value)
    return value
