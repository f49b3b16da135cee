"""Additive splatting of Gaussians onto images or voxel grids, with its gradient.

One thread handles one Gaussian. It visits the elements within the cutoff radius, in packets of adjacent elements. The
function that maps a Gaussian's parameters to its footprint in an array is traced into the same kernel.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import drjit as dr
import torch
from torch import Tensor

from sciray.kernels import bridge
from sciray.kernels.bridge import Backend, JitArray

CUTOFF_RADIUS = 3.0
"""In standard deviations. Truncation loses 0.27% of the mass along each axis but the last."""
_PACKET_SIZES = {2: 8, 3: 4}
"""Elements per vector load or store, by the number of axes. Scalar accesses take twice as long on a CPU."""
_MAX_ELEMENTS = 2**32

type _Moments = dict[tuple[int, ...], JitArray]
"""Weighted sums of products of whitened offsets, keyed by their axes: (), (i,) and (i, j) with i <= j."""


class Footprint(NamedTuple):
    """Gaussians in the indices of an array with D axes."""

    mean: list[JitArray]
    covariance: list[list[JitArray]]
    """The D rows of the lower triangle."""
    mass: JitArray
    """The sum over all elements. A Gaussian of zero mass is skipped."""
    channel: JitArray = 0
    """Index of the array, within a view, that receives the Gaussian."""


@dataclass(frozen=True)
class SplatTarget:
    """The shape of the output arrays, and the mapping of Gaussians into them."""

    shape: tuple[int, ...]
    compute_footprint: Callable[[list[list[JitArray]], list[JitArray], float], Footprint]
    """Takes the columns of each parameter, one row of the view table, and `blur`."""
    blur: float
    """Variance of the low-pass filter, in elements squared."""
    cutoff_radius: float = CUTOFF_RADIUS
    channel_count: int = 1
    """Arrays per view."""

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """`shape` with the last axis rounded up to whole packets."""
        packet_size = _PACKET_SIZES[len(self.shape)]
        return (*self.shape[:-1], math.ceil(self.shape[-1] / packet_size) * packet_size)


def splat_gaussians(target: SplatTarget, view_table: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the sum of N Gaussians, (views * channel_count, *target.shape). Differentiable in `parameters`.

    Args:
        target: the output arrays.
        view_table: (views, C) the constants of each view, such as its projection matrix.
        parameters: tensors of shape (N, columns).
    """
    assert len(view_table) * target.channel_count * math.prod(target.padded_shape) < _MAX_ELEMENTS
    return _Splat.apply(target, view_table, *parameters)[..., : target.shape[-1]]


class _Splat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: SplatTarget, view_table: Tensor, *parameters: Tensor) -> Tensor:
        ctx.target = target
        ctx.save_for_backward(view_table, *parameters)
        output = _scatter_gaussians(target, len(view_table), len(parameters[0]), view_table, *parameters)
        return output.torch().view(-1, *target.padded_shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        view_table, *parameters = ctx.saved_tensors
        tables = _gather_gradients(ctx.target, len(view_table), len(parameters[0]), upstream, view_table, *parameters)
        gradients = [table.torch().view_as(parameter) for table, parameter in zip(tables, parameters, strict=True)]
        return None, None, *gradients


@bridge.freeze_kernel
def _scatter_gaussians(
    jit: Backend, target: SplatTarget, view_count: int, gaussian_count: int, view_table: JitArray, *parameters: JitArray
) -> JitArray:
    columns = [bridge.split_columns(parameter, len(parameter) // gaussian_count) for parameter in parameters]
    output = dr.zeros(jit.Float, view_count * target.channel_count * math.prod(target.padded_shape))
    mode, sizes = bridge.select_scatter_mode(output), bridge.create_opaque_scalars(jit.Float, target.shape)

    def scatter_view(view: JitArray, constants: list[JitArray], totals: list[JitArray]) -> list[JitArray]:
        footprint = target.compute_footprint(columns, constants, target.blur)
        traversal = _FootprintTraversal(jit, footprint, sizes, target.cutoff_radius)

        def scatter_packet(packet: JitArray, values: list[JitArray], _: list[JitArray]) -> list[JitArray]:
            dr.scatter_add(output, jit.ArrayXf(*(traversal.peak * value for value in values)), packet, mode=mode)
            return []

        traversal.iterate_packets(view * target.channel_count, scatter_packet, with_moments=False)
        return totals

    _reduce_views(jit, view_table, view_count, scatter_view, gaussian_count, total_count=0)
    return output


@bridge.freeze_kernel
def _gather_gradients(
    jit: Backend,
    target: SplatTarget,
    view_count: int,
    gaussian_count: int,
    upstream: JitArray,
    view_table: JitArray,
    *parameters: JitArray,
) -> list[JitArray]:
    """Return the gradient of each parameter, as a flat table."""
    columns = [bridge.split_columns(parameter, len(parameter) // gaussian_count) for parameter in parameters]
    sizes = bridge.create_opaque_scalars(jit.Float, target.shape)

    def compute_packet_moments(packet: JitArray, values: list[JitArray], offsets: list[JitArray]) -> list[JitArray]:
        weights = dr.gather(jit.ArrayXf, upstream, packet, shape=(len(values), dr.width(packet)))
        terms = [value * weight for value, weight in zip(values, weights, strict=True)]
        first_order_terms = [term * offset for term, offset in zip(terms, offsets, strict=True)]
        return [_sum_terms(terms), _sum_terms(first_order_terms), _sum_products(first_order_terms, offsets)]

    def gather_view(view: JitArray, constants: list[JitArray], totals: list[JitArray]) -> list[JitArray]:
        def compute_footprint(parameter_columns: list[list[JitArray]]) -> Footprint:
            return target.compute_footprint(parameter_columns, constants, target.blur)

        traversal = _FootprintTraversal(jit, compute_footprint(columns), sizes, target.cutoff_radius)
        moments = traversal.iterate_packets(view * target.channel_count, compute_packet_moments, with_moments=True)
        gradients = bridge.compute_gradients(
            lambda tracked: traversal.compute_surrogate(compute_footprint(tracked), moments), columns
        )
        return [total + gradient for total, gradient in zip(totals, gradients, strict=True)]

    totals = _reduce_views(jit, view_table, view_count, gather_view, gaussian_count, total_count=sum(map(len, columns)))
    return bridge.pack_tables(totals, map(len, columns))


def _reduce_views(
    jit: Backend,
    view_table: JitArray,
    view_count: int,
    visit_view: Callable[[JitArray, list[JitArray], list[JitArray]], list[JitArray]],
    gaussian_count: int,
    total_count: int,
) -> list[JitArray]:
    """Fold `visit_view(view, constants, totals)` over the views, in the kernel, starting from `total_count` zeros."""
    (end,) = bridge.create_opaque_scalars(jit.UInt, [view_count])

    def advance_view(view: JitArray, totals: list[JitArray]) -> tuple[JitArray, list[JitArray]]:
        constants = dr.gather(jit.ArrayXf, view_table, view, shape=(len(view_table) // view_count, gaussian_count))
        return view + 1, visit_view(view, list(constants), totals)

    state = (dr.zeros(jit.UInt, gaussian_count), [dr.zeros(jit.Float, gaussian_count) for _ in range(total_count)])
    return dr.while_loop(state, lambda view, _: view < end, advance_view)[1]


class _FootprintTraversal:
    """The loop over the elements of each Gaussian's footprint.

    With the Cholesky factor L of the covariance, the element at mean + L u has the whitened offset u and the value
    peak * exp(-|u|^2 / 2).
    """

    def __init__(self, jit: Backend, footprint: Footprint, sizes: list[JitArray], cutoff_radius: float) -> None:
        self.jit, self.footprint, self.sizes, self.cutoff_radius = jit, footprint, sizes, cutoff_radius
        self.cholesky = _compute_cholesky(footprint.covariance)
        self.inverse_diagonal = [1 / row[-1] for row in self.cholesky]
        self.peak = _compute_peak(footprint.mass, self.cholesky)

    def iterate_packets(
        self,
        first_array: JitArray,
        visit_packet: Callable[[JitArray, list[JitArray], list[JitArray]], list[JitArray]],
        *,
        with_moments: bool,
    ) -> _Moments:
        """Call `visit_packet(index, values, offsets)` for every packet, and return the moments up to second order.

        Args:
            first_array: index of the view's first channel among the output arrays.
            visit_packet: takes the packet's index, and each element's exp(-|u|^2 / 2) and last component of u. With
                moments, it returns the packet's weighted sums of that component to the powers 0, 1 and 2.
            with_moments: if False, `visit_packet` returns an empty list, and the result is empty.
        """
        jit, last_axis = self.jit, len(self.sizes) - 1
        packet_size = _PACKET_SIZES[len(self.sizes)]
        active = self.footprint.mass > 0

        def iterate_axis(
            axis: int, outer_index: JitArray, outer_offsets: list[JitArray], outer_square: JitArray
        ) -> _Moments:
            *shears, sigma = self.cholesky[axis]
            center = self.footprint.mean[axis] + _sum_products(shears, outer_offsets)
            inverse_sigma = self.inverse_diagonal[axis]
            first = dr.fmax(dr.ceil(center - self.cutoff_radius * sigma), 0)
            last = dr.fmin(center + self.cutoff_radius * sigma, self.sizes[axis] - 1)
            stride = packet_size if axis == last_axis else 1
            start_index = outer_index * jit.UInt(dr.ceil(self.sizes[axis] / stride))
            keys = _list_moment_keys(range(axis, last_axis + 1)) if with_moments else []

            def advance_cell(cell: JitArray, totals: list[JitArray]) -> tuple[JitArray, list[JitArray]]:
                index, u = start_index + jit.UInt(jit.Int(cell)), (cell * stride - center) * inverse_sigma
                if axis == last_axis:
                    offsets = [dr.fma(inverse_sigma, element, u) for element in range(packet_size)]
                    values = [_evaluate_gaussian(dr.fma(offset, offset, outer_square)) for offset in offsets]
                    terms = visit_packet(index, values, offsets)
                else:
                    inner_moments = iterate_axis(axis + 1, index, [*outer_offsets, u], dr.fma(u, u, outer_square))
                    terms = [inner_moments[key[key.count(axis) :]] * u ** key.count(axis) for key in keys]
                return cell + 1, [total + term for total, term in zip(totals, terms, strict=True)]

            has_elements = active & (first <= last)
            state = (dr.floor(first / stride), [dr.zeros(jit.Float, dr.width(active)) for _ in keys])
            totals = dr.while_loop(state, lambda cell, _: has_elements & (cell * stride <= last), advance_cell)[1]
            return dict(zip(keys, totals, strict=True))

        return iterate_axis(0, first_array + self.footprint.channel, [], jit.Float(0))

    def compute_surrogate(self, tracked: Footprint, moments: _Moments) -> JitArray:
        """Return a function of `tracked` that has the same gradient as the weighted sum with these `moments`.

        A change of the mean and of L changes the logarithm of an element by u . L^-1 (d mean + dL u).
        """
        cholesky, axes = _compute_cholesky(tracked.covariance), range(len(self.sizes))
        total = _sum_products(self._solve_transposed([moments[i,] for i in axes]), tracked.mean)
        for j in axes:
            column_gradient = self._solve_transposed([moments[min(i, j), max(i, j)] for i in axes])
            total += _sum_products(column_gradient[j:], [row[j] for row in cholesky[j:]])
        return self.peak * total + _compute_peak(tracked.mass, cholesky) * moments[()]

    def _solve_transposed(self, vector: list[JitArray]) -> list[JitArray]:
        """Return L^-T vector, by back substitution."""
        solution: list[JitArray] = []
        for axis in reversed(range(len(vector))):
            known_terms = _sum_products([row[axis] for row in self.cholesky[axis + 1 :]], solution)
            solution.insert(0, (vector[axis] - known_terms) * self.inverse_diagonal[axis])
        return solution


def _list_moment_keys(axes: range) -> list[tuple[int, ...]]:
    return [key for order in range(3) for key in itertools.combinations_with_replacement(axes, order)]


def _compute_cholesky(covariance: list[list[JitArray]]) -> list[list[JitArray]]:
    """Return the rows of the lower-triangular Cholesky factor."""
    factor: list[list[JitArray]] = []
    for entries in covariance:
        row: list[JitArray] = []
        for entry, previous_row in zip(entries[:-1], factor, strict=True):
            row.append((entry - _sum_products(row, previous_row[:-1])) / previous_row[-1])
        # Rounding can make the pivot of a very elongated Gaussian negative.
        pivot = dr.fmax(entries[-1] - _sum_products(row, row), 1e-6 * entries[-1])
        factor.append([*row, dr.sqrt(pivot)])
    return factor


def _compute_peak(mass: JitArray, cholesky: list[list[JitArray]]) -> JitArray:
    return mass / math.prod((row[-1] for row in cholesky), start=(2 * math.pi) ** (len(cholesky) / 2))


def _evaluate_gaussian(squared_distance: JitArray) -> JitArray:
    """Return exp(-squared_distance / 2) to within 6e-5, as the 16th power of a cubic polynomial.

    The exact exponential would take half of the kernel's time on a CPU.
    """
    x = dr.fmin(squared_distance, 32)
    value = dr.fma(dr.fma(dr.fma(x, -(32**-3) / 6, 32**-2 / 2), x, -1 / 32), x, 1)
    for _ in range(4):
        value = value * value
    return value


def _sum_terms(terms: list[JitArray]) -> JitArray:
    return sum(terms[1:], terms[0])


def _sum_products(first: Sequence[JitArray], second: Sequence[JitArray]) -> JitArray:
    """Return the dot product by fused multiply-adds, or 0 for empty sequences."""
    total = first[0] * second[0] if first else 0
    for a, b in zip(first[1:], second[1:], strict=True):
        total = dr.fma(a, b, total)
    return total
