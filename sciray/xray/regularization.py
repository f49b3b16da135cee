"""Total variation (TV) of a volume: isotropic, or directional (weighted by the structure tensor).

Each 2x2x2 block of voxels has a gradient g and four mixed differences t. These are its remaining Haar coefficients,
without which a chequerboard pattern would have no cost. The block's cost is

    sqrt(g^T M g + c |t|^2 + epsilon^2) - epsilon,

with c = `TvConfig.mixed_difference_weight`. M = I gives smoothed isotropic TV. The directional M is small across an
edge and large along it, so an edge keeps its contrast and loses its roughness.

A field of symmetric 3x3 matrices has the shape (6, *volume.shape), with the entries 00, 11, 22, 01, 02, 12. A block is
indexed by its first corner.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import drjit as dr
import torch
from torch import Tensor

from sciray.kernels import bridge
from sciray.kernels.bridge import Backend, JitArray
from sciray.xray.solver_config import DEFAULT_TV_CONFIG, TvConfig

_MATRIX_ENTRIES = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))
_GRADIENT_INDICES = (4, 2, 1)
"""The Haar coefficients that are differences along one axis."""


class DirectionalTv:
    """The regulariser of the trained methods: weight * TV, with a metric M that is fixed between its updates.

    Volumes are relative to the reference attenuation.

    Args:
        weight: the factor on the sum of the blocks' costs.
        epsilon: the difference between voxels below which the cost is quadratic.
        config: the solver's constants.
        is_directional: if False, M does not depend on the volume.
    """

    def __init__(self, weight: float, epsilon: float, config: TvConfig, *, is_directional: bool) -> None:
        self.weight, self.epsilon, self.config = weight, epsilon, config
        self.edge_threshold = config.edge_threshold if is_directional else math.inf
        self.metric: Tensor | None = None

    @torch.no_grad()
    def update_metric(self, volume: Tensor, local_weights: Tensor | None = None) -> Tensor:
        """Recompute M from `volume`, multiply it by per-voxel `local_weights`, and return the structure tensor."""
        structure = compute_structure_tensor(volume)
        self.metric = normalize_metric(compute_directional_metric(structure, self.edge_threshold), self.config)
        if local_weights is not None:
            self.metric *= local_weights
        return structure

    def compute_loss(self, volume: Tensor, first_layer: int = 0) -> Tensor:
        """Return weight * TV of `volume`, which may be a slab that starts at `first_layer` of the metric's grid."""
        assert self.metric is not None, "update_metric must be called first"
        metric = self.metric[:, first_layer : first_layer + len(volume)]
        return self.weight * compute_total_variation(volume, self.epsilon, metric, self.config)


def compute_total_variation(
    volume: Tensor, epsilon: float, metric: Tensor | None = None, config: TvConfig = DEFAULT_TV_CONFIG
) -> Tensor:
    """Return the sum of the blocks' costs. `metric` is M, or None for the identity. Differentiable in `volume`."""
    return _TotalVariation.apply(volume, epsilon, config.mixed_difference_weight, metric)


class _TotalVariation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, volume: Tensor, epsilon: float, mixed_weight: float, metric: Tensor | None) -> Tensor:
        metric_entries = () if metric is None else metric.unbind()
        costs, gradient = _compute_costs(volume, tuple(volume.shape), epsilon, mixed_weight, *metric_entries)
        ctx.save_for_backward(gradient.torch().view(volume.shape))
        return costs.torch().sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return upstream * ctx.saved_tensors[0], None, None, None


@bridge.freeze_kernel
def _compute_costs(
    jit: Backend, voxels: JitArray, shape: tuple[int, ...], epsilon: float, mixed_weight: float, *metric: JitArray
) -> list[JitArray]:
    """Return each block's cost, and the gradient of their sum at each voxel."""
    blocks = _Blocks(jit, voxels, shape)
    # The squared norm is h^T Q h for the Haar coefficients h. This is Q h; the block's mean has no cost.
    weighted = [jit.Float(0), *(mixed_weight * coefficient for coefficient in blocks.haar[1:])]
    gradient = [blocks.haar[index] for index in _GRADIENT_INDICES]
    weighted_gradient = _multiply_symmetric(metric, gradient) if metric else gradient
    for index, component in zip(_GRADIENT_INDICES, weighted_gradient, strict=True):
        weighted[index] = component
    (min_norm,) = bridge.create_opaque_scalars(jit.Float, [epsilon])
    squared_norm = sum(a * b for a, b in zip(weighted, blocks.haar, strict=True))
    norm = dr.sqrt(dr.fmax(squared_norm, 0) + min_norm * min_norm)
    scale = dr.select(blocks.is_complete, 0.25 / norm, 0)
    corner_gradients = _apply_haar_transform([component * scale for component in weighted], transposed=True)
    costs = dr.select(blocks.is_complete, norm - min_norm, 0)
    dr.eval(corner_gradients, costs)
    from_other_blocks = sum(
        dr.gather(jit.Float, corner_gradient, blocks.first_voxel - offset, blocks.first_voxel >= offset)
        for corner_gradient, offset in zip(corner_gradients[1:], blocks.corner_offsets[1:], strict=True)
    )
    return [costs, from_other_blocks + corner_gradients[0]]


def compute_structure_tensor(volume: Tensor) -> Tensor:
    """Return (6, *shape) the outer product of each block's gradient, smoothed by a 3x3x3 binomial filter."""
    blocks = _Blocks(bridge.get_backend(volume.device), bridge.to_jit_array(volume), tuple(volume.shape))
    gradient = [dr.select(blocks.is_complete, blocks.haar[index], 0) for index in _GRADIENT_INDICES]
    dr.eval(gradient)
    products = ((gradient[row] * gradient[column]).torch().view(volume.shape) for row, column in _MATRIX_ENTRIES)
    return torch.stack([_apply_binomial_filter(product) for product in products])


def compute_trace(matrices: Tensor) -> Tensor:
    """Return the trace of (6, *shape) matrices. That of the structure tensor is the mean squared gradient."""
    return matrices[:3].sum(0)


def compute_directional_metric(structure: Tensor, edge_threshold: float) -> Tensor:
    """Return (6, *shape) M = (I + structure / edge_threshold^2)^-1, which is I where the volume is constant."""
    jit = bridge.get_backend(structure.device)
    (scale,) = bridge.create_opaque_scalars(jit.Float, [edge_threshold**-2])
    a, b, c, ab, ac, bc = (
        bridge.to_jit_array(entry) * scale + float(row == column)
        for entry, (row, column) in zip(structure, _MATRIX_ENTRIES, strict=True)
    )
    cofactors = [
        b * c - bc * bc,
        a * c - ac * ac,
        a * b - ab * ab,
        ac * bc - ab * c,
        ab * bc - ac * b,
        ab * ac - a * bc,
    ]
    determinant = dr.fmax(a * cofactors[0] + ab * cofactors[3] + ac * cofactors[4], 1)
    metric = [cofactor / determinant for cofactor in cofactors]
    dr.eval(metric)
    return torch.stack([entry.torch() for entry in metric]).view(structure.shape)


def normalize_metric(metric: Tensor, config: TvConfig = DEFAULT_TV_CONFIG) -> Tensor:
    """Divide M in place by a power of its mean eigenvalue, since thin sheets and corners make all three small."""
    return metric.div_(metric[:3].mean(0).clamp(min=1e-6) ** config.metric_normalization_exponent)


class _Blocks:
    """The Haar coefficients of the 2x2x2 block that starts at each voxel. Those at the far faces are incomplete."""

    def __init__(self, jit: Backend, voxels: JitArray, shape: tuple[int, ...]) -> None:
        self.first_voxel = dr.arange(jit.UInt, len(voxels))
        indices = bridge.unravel_indices(jit, shape)
        last_indices = bridge.create_opaque_scalars(jit.UInt, (size - 1 for size in shape))
        has_next = [index < last for index, last in zip(indices, last_indices, strict=True)]
        self.is_complete = has_next[0] & has_next[1] & has_next[2]
        corners = itertools.product((0, shape[1] * shape[2]), (0, shape[2]), (0, 1))
        self.corner_offsets = bridge.create_opaque_scalars(jit.UInt, map(sum, corners))
        values = [
            dr.gather(jit.Float, voxels, self.first_voxel + offset, self.is_complete) for offset in self.corner_offsets
        ]
        self.haar = [0.25 * coefficient for coefficient in _apply_haar_transform(values)]


def _apply_haar_transform(values: list[JitArray], *, transposed: bool = False) -> list[JitArray]:
    """Return the sums and differences of eight corners. A set bit in an index marks a difference along that axis."""
    values = list(values)
    for bit in _GRADIENT_INDICES:
        for low in (index for index in range(8) if not index & bit):
            a, b = values[low], values[low | bit]
            values[low], values[low | bit] = (a - b, a + b) if transposed else (a + b, b - a)
    return values


def _multiply_symmetric(matrix: Sequence[JitArray], vector: list[JitArray]) -> list[JitArray]:
    a, b, c, ab, ac, bc = matrix
    x, y, z = vector
    return [a * x + ab * y + ac * z, ab * x + b * y + bc * z, ac * x + bc * y + c * z]


def _apply_binomial_filter(values: Tensor) -> Tensor:
    """Convolve with [1, 2, 1] / 4 along each axis, with zero padding."""
    for dim in range(3):
        length, filtered = values.shape[dim] - 1, values * 0.5
        filtered.narrow(dim, 1, length).add_(values.narrow(dim, 0, length), alpha=0.25)
        filtered.narrow(dim, 0, length).add_(values.narrow(dim, 1, length), alpha=0.25)
        values = filtered
    return values
