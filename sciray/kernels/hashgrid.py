"""Multi-resolution hash encoding (Müller et al. 2022), with the parameter order of tiny-cuda-nn."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import drjit as dr
import torch
from torch import Tensor, nn

from sciray.kernels import bridge
from sciray.kernels.bridge import Backend, JitArray

_PRIMES = (1, 2654435761, 805459861)
FEATURES_PER_LEVEL = 2


@dataclass(frozen=True)
class HashLevel:
    """One resolution of the encoding, and its rows in the feature table."""

    scale: float
    """Cells across the unit cube."""
    first_row: int
    row_count: int

    @property
    def vertices_per_axis(self) -> int:
        return math.ceil(self.scale) + 1

    @property
    def is_hashed(self) -> bool:
        return self.vertices_per_axis**3 > self.row_count


class HashGrid(nn.Module):
    """Trilinear features at geometrically spaced resolutions. A level with more vertices than rows is hashed.

    Args:
        levels: number of resolutions.
        coarsest: vertices per axis of the first level.
        finest: vertices per axis of the last level.
        log2_table_size: a level has at most 2^log2_table_size rows.
    """

    def __init__(self, *, levels: int, coarsest: int, finest: int, log2_table_size: int) -> None:
        super().__init__()
        self.base_resolution, self.log2_table_size = coarsest, log2_table_size
        self.growth_factor = (finest / coarsest) ** (1 / max(levels - 1, 1))
        self.levels: list[HashLevel] = []
        total_row_count = 0
        for index in range(levels):
            scale = round(coarsest * self.growth_factor**index - 1, 6)
            row_count = min(math.ceil((math.ceil(scale) + 1) ** 3 / 8) * 8, 2**log2_table_size)
            self.levels.append(HashLevel(scale, total_row_count, row_count))
            total_row_count += row_count
        self.table = nn.Parameter(torch.empty(total_row_count, FEATURES_PER_LEVEL).uniform_(-1e-4, 1e-4))

    def forward(self, positions: Tensor) -> Tensor:
        """Return (levels, 2, N) features of (3, N) positions in the unit cube. Differentiable in the table only."""
        return _Encode.apply(self.table, positions.clamp(0, 1), tuple(self.levels))


class _Encode(torch.autograd.Function):
    """The kernels launch once per level, which keeps that level's rows in the CPU cache."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, positions: Tensor, levels: tuple[HashLevel, ...]) -> Tensor:
        ctx.save_for_backward(positions)
        ctx.levels = levels
        features = _gather_features(levels, table, *positions)
        return bridge.concatenate_arrays(features).view(len(levels), FEATURES_PER_LEVEL, -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (positions,) = ctx.saved_tensors
        gradients = _scatter_gradients(ctx.levels, upstream, *positions)
        return bridge.concatenate_arrays(gradients).view(-1, FEATURES_PER_LEVEL), None, None


@bridge.freeze_kernel
def _gather_features(jit: Backend, levels: tuple[HashLevel, ...], table: JitArray, *point: JitArray) -> list[JitArray]:
    features = []
    for level in levels:
        total = jit.Array2f(0)
        (first_row,) = bridge.create_opaque_scalars(jit.UInt, [level.first_row])
        for row, weight in _iterate_corners(jit, point, level):
            total = dr.fma(dr.gather(jit.Array2f, table, first_row + row), weight, total)
        dr.eval(total)
        features += list(total)
    return features


@bridge.freeze_kernel
def _scatter_gradients(
    jit: Backend, levels: tuple[HashLevel, ...], upstream: JitArray, *point: JitArray
) -> list[JitArray]:
    """Return the gradient of each level's rows."""
    gradients, point_count = [], len(point[0])
    for index, level in enumerate(levels):
        gradient = dr.zeros(jit.Float, FEATURES_PER_LEVEL * level.row_count)
        features = range(FEATURES_PER_LEVEL * index, FEATURES_PER_LEVEL * (index + 1))
        offsets = bridge.create_opaque_scalars(jit.UInt, [feature * point_count for feature in features])
        level_upstream = jit.Array2f(
            *(dr.gather(jit.Float, upstream, dr.arange(jit.UInt, point_count) + offset) for offset in offsets)
        )
        for row, weight in _iterate_corners(jit, point, level):
            dr.scatter_add(gradient, level_upstream * weight, row, mode=bridge.select_scatter_mode(gradient))
        dr.eval(gradient)
        gradients.append(gradient)
    return gradients


def _iterate_corners(jit: Backend, point: Sequence[JitArray], level: HashLevel) -> Iterator[tuple[JitArray, JitArray]]:
    """Yield the row within the level and the trilinear weight of each of the eight vertices around `point`."""
    (scale,) = bridge.create_opaque_scalars(jit.Float, [level.scale])
    row_count, side = bridge.create_opaque_scalars(jit.UInt, [level.row_count, level.vertices_per_axis])
    strides = _PRIMES if level.is_hashed else (1, side, side * side)
    neighbors = []
    for coordinate, stride in zip(point, strides, strict=True):
        position = dr.fma(coordinate, scale, 0.5)
        cell = jit.UInt(position)
        fraction = position - jit.Float(cell)
        neighbors.append(((cell * stride, 1 - fraction), ((cell + 1) * stride, fraction)))
    for (z, z_weight), (y, y_weight), (x, x_weight) in itertools.product(*reversed(neighbors)):
        if level.is_hashed:
            row = (x ^ y ^ z) & (row_count - 1)
        else:
            row = x + y + z
            row = dr.select(row < row_count, row, row - row_count)
        yield row, z_weight * y_weight * x_weight
