"""Alpha compositing of Gaussians in depth order, as published for X-Gaussian.

This is the tile rasteriser of 3-D Gaussian splatting (Kerbl et al. 2023), with its constants. A pixel is
sum_i c_i alpha_i prod_{j<i} (1 - alpha_j), which is not a line integral, so the Gaussians define no volume.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import drjit as dr
import torch
from torch import Tensor

from sciray.errors import UserError
from sciray.kernels import bridge
from sciray.kernels.array_namespace import AnyArray, dot
from sciray.kernels.bridge import Backend, JitArray
from sciray.xray.discrepancy import Discrepancy
from sciray.xray.gaussians import Ellipsoids, project_ellipsoids
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.result import NO_VOLUME_MESSAGE

_DILATION = 0.3
"""Variance of the low-pass filter, in pixels squared."""
_MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.99
_MIN_TRANSMITTANCE = 1e-4
_TILE_SIZE = 8


class Gaussians2d(NamedTuple):
    """The columns of a table of Gaussians on the detector. `Gaussians2d(*table.T)` names those of a tensor."""

    row: AnyArray
    column: AnyArray
    precision_yy: AnyArray
    """The inverse covariance, with y along the rows' index and x along the columns'."""
    precision_xy: AnyArray
    precision_xx: AnyArray
    opacity: AnyArray
    intensity: AnyArray
    padding: AnyArray
    """Zero. It makes a row one vector load."""


_COLUMN_COUNT = len(Gaussians2d._fields)


def composite_gaussians(table: Tensor, depths: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return one (rows, columns) view, from an (N, 8) table of `Gaussians2d` and their (N,) depths."""
    return _Composite.apply(table, _TileLists.from_table(table.detach(), depths, shape))


def compute_half_extents(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N,) half-height and half-width, in pixels, of the region where alpha counts. NaN if there is none."""
    gaussians = Gaussians2d(*table.T)
    determinant = gaussians.precision_yy * gaussians.precision_xx - gaussians.precision_xy * gaussians.precision_xy
    scale = 2 * (gaussians.opacity / _MIN_ALPHA).log() / determinant
    return (scale * gaussians.precision_xx).sqrt(), (scale * gaussians.precision_yy).sqrt()


@dataclass(frozen=True)
class CompositedGaussians:
    """Alpha-composited Gaussians. It implements `result.XrayField`."""

    ellipsoids: Ellipsoids
    opacities: Tensor
    """(N,) 0 to 1."""
    intensities: Tensor
    """(N,) the pixel value, as a line integral, behind an opaque Gaussian."""

    @property
    def quantities(self) -> tuple[str, ...]:
        return ()

    def render_views(self, geometry: Geometry, rasterize: Callable[..., Tensor] = composite_gaussians) -> Tensor:
        """Return (views, rows, columns), composited from the source towards the detector."""
        ellipsoids, views = self.ellipsoids, []
        parameters = (*ellipsoids.tensors, self.opacities[:, None], self.intensities[:, None])
        normals = bridge.upload_async(geometry.normals @ ellipsoids.frame.steps.T, ellipsoids.means)
        for matrix, normal in zip(ellipsoids.compute_projection_matrices(geometry), normals, strict=True):
            table = _Project.apply(matrix, *parameters)
            views.append(rasterize(table, ellipsoids.means.detach() @ normal, geometry.shape))
        return torch.stack(views)

    def render_preview(self, geometry: Geometry) -> Tensor:
        return self.render_views(geometry)

    def render_hardened_views(self, geometry: Geometry, discrepancy: Discrepancy) -> Tensor:
        return discrepancy.apply_hardening(self.render_views(geometry))

    def compute_quantity(self, quantity: str, grid: Grid, geometry: Geometry) -> Tensor:
        raise UserError(NO_VOLUME_MESSAGE)


def _project_gaussians(jit: Backend, columns: list[list[JitArray]], matrix: JitArray) -> Gaussians2d:
    *ellipsoid_columns, (opacity,), (intensity,) = columns
    matrix_entries = [dr.gather(jit.Float, matrix, index) for index in range(12)]
    projected = project_ellipsoids(ellipsoid_columns, matrix_entries, _DILATION)
    (yy,), (xy, xx) = projected.covariance
    inverse_determinant = 1 / dr.fmax(yy * xx - xy * xy, _DILATION**2)
    return Gaussians2d(
        row=projected.mean[0],
        column=projected.mean[1],
        precision_yy=xx * inverse_determinant,
        precision_xy=-xy * inverse_determinant,
        precision_xx=yy * inverse_determinant,
        opacity=dr.select(projected.depth > 0, opacity, 0),
        intensity=intensity,
        padding=0 * intensity,
    )


def _split_parameters(parameters: tuple[JitArray, ...]) -> list[list[JitArray]]:
    gaussian_count = len(parameters[-1])
    return [bridge.split_columns(parameter, len(parameter) // gaussian_count) for parameter in parameters]


@bridge.freeze_kernel
def _compute_table(jit: Backend, matrix: JitArray, *parameters: JitArray) -> JitArray:
    gaussians = _project_gaussians(jit, _split_parameters(parameters), matrix)
    return bridge.pack_tables(list(gaussians), [_COLUMN_COUNT])[0]


@bridge.freeze_kernel
def _compute_parameter_gradients(
    jit: Backend, matrix: JitArray, upstream: JitArray, *parameters: JitArray
) -> list[JitArray]:
    columns, weights = _split_parameters(parameters), bridge.split_columns(upstream, _COLUMN_COUNT)
    gradients = bridge.compute_gradients(
        lambda tracked: dot(_project_gaussians(jit, tracked, matrix), weights), columns
    )
    return bridge.pack_tables(gradients, map(len, columns))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(matrix, *parameters)
        return _compute_table(matrix, *parameters).torch().view(-1, _COLUMN_COUNT)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matrix, *parameters = ctx.saved_tensors
        tables = _compute_parameter_gradients(matrix, upstream, *parameters)
        gradients = [table.torch().view_as(parameter) for table, parameter in zip(tables, parameters, strict=True)]
        return None, *gradients


@dataclass(frozen=True)
class _TileLists:
    """For each square tile of pixels, the Gaussians that overlap it, in order of increasing depth."""

    image_shape: tuple[int, int]
    gaussian_indices: Tensor
    """The lists of all tiles, concatenated."""
    offsets: Tensor
    """(tiles + 1,) the start of each tile's list."""

    @classmethod
    def from_table(cls, table: Tensor, depths: Tensor, image_shape: tuple[int, int]) -> Self:
        depth_order = depths.argsort()
        table = table[depth_order]
        gaussians, (half_heights, half_widths) = Gaussians2d(*table.T), compute_half_extents(table)
        tile_rows, tile_columns = (math.ceil(size / _TILE_SIZE) for size in image_shape)
        top, height = _compute_tile_range(gaussians.row, half_heights, tile_rows)
        left, width = _compute_tile_range(gaussians.column, half_widths, tile_columns)

        # One entry for each pair of a Gaussian and a tile of its bounding box.
        areas = height * width
        owners = torch.repeat_interleave(areas)
        box_indices = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
        box_indices -= (areas.cumsum(0, dtype=torch.int32) - areas)[owners]
        widths = width[owners]
        tiles = (top * tile_columns + left)[owners] + box_indices + box_indices // widths * (tile_columns - widths)
        tiles, tile_order = tiles.sort(stable=True)
        all_tiles = torch.arange(tile_rows * tile_columns + 1, device=tiles.device)
        offsets = torch.searchsorted(tiles, all_tiles, out_int32=True)
        # A trailing dummy entry keeps the array from being empty.
        return cls(image_shape, torch.cat([depth_order.int()[owners[tile_order]], offsets[:1]]), offsets)


def _compute_tile_range(centers: Tensor, half_extents: Tensor, tile_count: int) -> tuple[Tensor, Tensor]:
    """Return (N,) the first tile that each interval overlaps along one axis, and the number of such tiles."""
    start = ((centers - half_extents) / _TILE_SIZE).floor().clamp(0, tile_count)
    stop = ((centers + half_extents) / _TILE_SIZE).floor().add(1).clamp(0, tile_count)
    return start.nan_to_num(0).int(), (stop - start).nan_to_num(0).int()


class _Fragment(NamedTuple):
    """The contribution of one Gaussian to each pixel."""

    gaussian_index: JitArray
    gaussian: Gaussians2d
    y: JitArray
    """The pixel's offset from the Gaussian's mean."""
    x: JitArray
    alpha: JitArray
    transmittance: JitArray
    """Of the Gaussians in front of this one."""
    accumulated: JitArray
    """The pixel's value up to and including this Gaussian."""


class _PixelTraversal:
    """One thread per pixel, ordered by tile, so that adjacent threads read the same Gaussians."""

    def __init__(self, table: Tensor, tile_lists: _TileLists) -> None:
        self.jit = jit = bridge.get_backend(table.device)
        self.table = bridge.to_jit_array(table)
        self.gaussian_indices = jit.UInt(jit.Int(tile_lists.gaussian_indices))
        tile_counts = [math.ceil(size / _TILE_SIZE) for size in tile_lists.image_shape]
        tile_row, tile_column, local_index = bridge.unravel_indices(jit, (*tile_counts, _TILE_SIZE**2))
        row_count, column_count, tiles_per_row = bridge.create_opaque_scalars(
            jit.UInt, (*tile_lists.image_shape, tile_counts[1])
        )
        row = tile_row * _TILE_SIZE + local_index // _TILE_SIZE
        column = tile_column * _TILE_SIZE + local_index % _TILE_SIZE
        self.row, self.column, self.pixel_index = jit.Float(row), jit.Float(column), row * column_count + column
        self.is_inside = (row < row_count) & (column < column_count)
        offsets, tile = jit.UInt(jit.Int(tile_lists.offsets)), tile_row * tiles_per_row + tile_column
        self.list_start = dr.gather(jit.UInt, offsets, tile, self.is_inside)
        self.list_end = dr.gather(jit.UInt, offsets, tile + 1, self.is_inside)

    def gather_pixels(self, image: Tensor) -> JitArray:
        return dr.gather(self.jit.Float, bridge.to_jit_array(image), self.pixel_index, self.is_inside)

    def composite_pixels(self, visit_fragment: Callable[[_Fragment], None] | None = None) -> JitArray:
        """Return the pixels' values. `visit_fragment` is traced into the loop over each pixel's Gaussians."""
        jit = self.jit

        def composite_next(
            position: JitArray, transmittance: JitArray, accumulated: JitArray
        ) -> tuple[JitArray, JitArray, JitArray]:
            index = dr.gather(jit.UInt, self.gaussian_indices, position)
            gaussian = Gaussians2d(*dr.gather(jit.ArrayXf, self.table, index, shape=(_COLUMN_COUNT, dr.width(index))))
            y, x = self.row - gaussian.row, self.column - gaussian.column
            diagonal_terms = gaussian.precision_yy * y * y + gaussian.precision_xx * x * x
            alpha = gaussian.opacity * dr.exp(-0.5 * diagonal_terms - gaussian.precision_xy * x * y)
            alpha = dr.select(alpha < _MIN_ALPHA, 0, dr.fmin(alpha, MAX_ALPHA))
            accumulated = accumulated + gaussian.intensity * alpha * transmittance
            if visit_fragment is not None:
                visit_fragment(_Fragment(index, gaussian, y, x, alpha, transmittance, accumulated))
            return position + 1, transmittance * (1 - alpha), accumulated

        def is_unfinished(position: JitArray, transmittance: JitArray, accumulated: JitArray) -> JitArray:
            return (position < self.list_end) & (transmittance > _MIN_TRANSMITTANCE)

        state = (jit.UInt(self.list_start), dr.ones(jit.Float, dr.width(self.list_start)), 0 * self.row)
        return dr.while_loop(state, is_unfinished, composite_next)[2]


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, tile_lists: _TileLists) -> Tensor:
        traversal = _PixelTraversal(table, tile_lists)
        pixels = dr.empty(traversal.jit.Float, math.prod(tile_lists.image_shape))
        dr.scatter(pixels, traversal.composite_pixels(), traversal.pixel_index, traversal.is_inside)
        image = pixels.torch().view(tile_lists.image_shape)
        ctx.tile_lists = tile_lists
        ctx.save_for_backward(table, image)
        return image

    @staticmethod
    def backward(ctx: Any, image_gradient: Tensor) -> tuple[Tensor, None]:
        table, image = ctx.saved_tensors
        traversal = _PixelTraversal(table, ctx.tile_lists)
        jit = traversal.jit
        upstream, final_value = traversal.gather_pixels(image_gradient), traversal.gather_pixels(image)
        table_gradient = dr.zeros(jit.Float, table.numel())
        # All threads of a warp add to the same Gaussian, so a local reduction saves atomics.
        mode = bridge.select_scatter_mode(table_gradient, fallback=dr.ReduceMode.Local)

        def scatter_gradient(fragment: _Fragment) -> None:
            gaussian, y, x, alpha = fragment.gaussian, fragment.y, fragment.x, fragment.alpha
            value_behind = final_value - fragment.accumulated
            alpha_gradient = upstream * (gaussian.intensity * fragment.transmittance - value_behind / (1 - alpha))
            log_alpha_gradient = dr.select(alpha < MAX_ALPHA, alpha_gradient * alpha, 0)
            gradient = Gaussians2d(
                row=log_alpha_gradient * (gaussian.precision_yy * y + gaussian.precision_xy * x),
                column=log_alpha_gradient * (gaussian.precision_xy * y + gaussian.precision_xx * x),
                precision_yy=log_alpha_gradient * (-0.5 * y * y),
                precision_xy=log_alpha_gradient * (-x * y),
                precision_xx=log_alpha_gradient * (-0.5 * x * x),
                opacity=log_alpha_gradient * (1 / gaussian.opacity),
                intensity=upstream * alpha * fragment.transmittance,
                padding=0,
            )
            dr.scatter_add(table_gradient, jit.ArrayXf(*gradient), fragment.gaussian_index, alpha > 0, mode)

        traversal.composite_pixels(scatter_gradient)
        return table_gradient.torch().view(table.shape), None
