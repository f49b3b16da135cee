"""Three-bounce light transport: a differentiable Dr.Jit kernel that renders surfels into transient histograms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import drjit as dr
import torch
from torch import Tensor

from sciray.kernels import bridge
from sciray.kernels.array_namespace import dot
from sciray.kernels.bridge import JitArray
from sciray.nlos.capture import Wall
from sciray.nlos.surfels import VIEWPOINT_COUNT, VIEWPOINTS_PER_SIDE, Surfels

_MAX_PAIRS_PER_CHUNK = 2**30


class Material(NamedTuple):
    """The throughput of one segment between the wall and a surfel: cos_surface^a * cos_wall^b / length^c."""

    surface_cosine_exponent: float
    wall_cosine_exponent: float
    distance_exponent: float


LAMBERTIAN = Material(1, 1, 2)
RETROREFLECTIVE = Material(0, 0, 1)


class _Segments(NamedTuple):
    """Segments between a wall point and a surfel."""

    length: JitArray
    throughput: JitArray
    wall_cosine: JitArray
    """It equals the derivative of `length` with respect to the surfel's depth."""


class _Paths(NamedTuple):
    """One wall-surfel-wall path for each pair of a wall point and a surfel."""

    surfel_index: JitArray
    lower_bin: JitArray
    """The flat index of the earlier of the two bins that receive the path. Each histogram has a guard bin in front."""
    upper_fraction: JitArray
    """The weight of the later bin."""
    throughput: JitArray
    bins_per_depth: JitArray
    """The derivative of the arrival time in bins with respect to the surfel's depth in metres."""


@dataclass(frozen=True)
class TransientRenderer:
    """The forward model of an ideal detector. `start` and `bin_width` are path lengths in metres."""

    wall: Wall
    start: float
    bin_width: float
    bin_count: int
    material: Material = LAMBERTIAN

    def render_transients(self, surfels: Surfels, visibility: Tensor | None = None) -> Tensor:
        """Return the (rows, columns, bins) histograms. They are differentiable in depth, area and albedo.

        `visibility` is from `compute_visibility`. Without it nothing is occluded.
        """
        weights = surfels.areas * surfels.albedo
        geometry = torch.cat([surfels.points, surfels.normals], 1).detach()
        if visibility is None:
            visibility = weights.new_ones(VIEWPOINT_COUNT, len(weights))
        chunk_size = _MAX_PAIRS_PER_CHUNK // (self.wall.shape[0] * self.wall.shape[1])
        chunks = zip(
            surfels.points[:, 2].split(chunk_size),
            weights.split(chunk_size),
            geometry.split(chunk_size),
            visibility.split(chunk_size, 1),
            strict=True,
        )
        return torch.stack([_RenderTransients.apply(*chunk, self) for chunk in chunks]).sum(0)

    def trace_paths(self, geometry: Tensor, visibility: Tensor) -> _Paths:
        """Trace the paths of the surfels whose positions and normals are the (N, 6) `geometry`."""
        jit, wall = bridge.get_backend(geometry.device), self.wall

        def to_opaque_floats(*values: float) -> list[JitArray]:
            return bridge.create_opaque_scalars(jit.Float, map(float, values))

        def to_float(integers: JitArray) -> JitArray:
            return jit.Float(jit.Int(integers))

        row, column, surfel = bridge.unravel_indices(jit, (*wall.shape, len(geometry)))
        surfel_count, column_count, padded_bin_count = bridge.create_opaque_scalars(
            jit.UInt, (len(geometry), wall.shape[1], self.bin_count + 1)
        )
        left, top, row_pitch, column_pitch = to_opaque_floats(wall.x[0], wall.y[0], *wall.pitch)
        viewpoints_per_row, viewpoints_per_column = to_opaque_floats(
            *((VIEWPOINTS_PER_SIDE - 1) / (count - 1) for count in wall.shape)
        )
        start, bin_width = to_opaque_floats(self.start, self.bin_width)
        surface_exponent, wall_exponent, distance_exponent = to_opaque_floats(*self.material)
        x, y, z, *normal = (dr.gather(jit.Float, bridge.to_jit_array(values), surfel) for values in geometry.T)

        def trace_segments(wall_x: JitArray, wall_y: JitArray, viewpoint: JitArray) -> _Segments:
            offset = [wall_x - x, wall_y - y, -z]
            squared_length = dot(offset, offset)
            inverse_length = dr.rsqrt(squared_length)
            surface_cosine = dot(offset, normal) * inverse_length
            log_throughput = (
                surface_exponent * dr.log2(dr.fmax(surface_cosine, 1e-6))
                + wall_exponent * dr.log2(z)
                + (wall_exponent + distance_exponent) * dr.log2(inverse_length)
            )
            is_visible = dr.gather(jit.Float, bridge.to_jit_array(visibility), viewpoint * surfel_count + surfel)
            throughput = dr.select(surface_cosine > 0, dr.exp2(log_throughput) * is_visible, 0)
            return _Segments(squared_length * inverse_length, throughput, z * inverse_length)

        # Dithering the choice of viewpoint by a hash of the surfel's index softens the edges of shadows.
        row_dither, column_dither = (to_float(surfel * multiplier & 1023) / 1024 for multiplier in (773, 583))
        viewpoint_row = jit.Int(to_float(row) * viewpoints_per_row + row_dither)
        viewpoint_column = jit.Int(to_float(column) * viewpoints_per_column + column_dither)
        viewpoint = jit.UInt(viewpoint_row * VIEWPOINTS_PER_SIDE + viewpoint_column)
        outgoing = trace_segments(left + column_pitch * to_float(column), top - row_pitch * to_float(row), viewpoint)
        if wall.spot is None:
            incoming = outgoing
        else:
            spot_x, spot_y = to_opaque_floats(*wall.spot)
            incoming = trace_segments(spot_x, spot_y, VIEWPOINT_COUNT - 1)

        # In units of bins, from the centre of the guard bin.
        arrival = (outgoing.length + incoming.length - start) / bin_width + 0.5
        is_recorded = (arrival >= 0) & (arrival < to_float(padded_bin_count) - 1)
        histogram_offset = (row * column_count + column) * padded_bin_count
        return _Paths(
            surfel_index=surfel,
            lower_bin=histogram_offset + jit.UInt(jit.Int(dr.select(is_recorded, arrival, 0))),
            upper_fraction=arrival - dr.floor(arrival),
            throughput=dr.select(is_recorded, outgoing.throughput * incoming.throughput, 0),
            bins_per_depth=(outgoing.wall_cosine + incoming.wall_cosine) / bin_width,
        )


class _RenderTransients(torch.autograd.Function):
    """The depth gradient accounts for the shift in arrival time, and omits the change in throughput."""

    @staticmethod
    def forward(
        ctx: Any, depths: Tensor, weights: Tensor, geometry: Tensor, visibility: Tensor, renderer: TransientRenderer
    ) -> Tensor:
        ctx.save_for_backward(weights, geometry, visibility)
        ctx.renderer = renderer
        jit = bridge.get_backend(geometry.device)
        rows, columns = renderer.wall.shape
        paths = renderer.trace_paths(geometry, visibility)
        radiance = paths.throughput * dr.gather(jit.Float, bridge.to_jit_array(weights), paths.surfel_index)
        # One packet scatter adds a path's two contributions side by side. They are summed into their bins below.
        contributions = jit.ArrayXf(radiance * (1 - paths.upper_fraction), radiance * paths.upper_fraction)
        sums = dr.zeros(jit.Float, 2 * rows * columns * (renderer.bin_count + 1))
        dr.scatter_add(sums, contributions, paths.lower_bin, radiance > 0, bridge.select_scatter_mode(sums))
        lower_sums, upper_sums = sums.torch().view(rows, columns, -1, 2).unbind(-1)
        return lower_sums[..., 1:] + upper_sums[..., :-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, geometry, visibility = ctx.saved_tensors
        jit = bridge.get_backend(geometry.device)
        padded_gradient = bridge.to_jit_array(torch.nn.functional.pad(gradient, (1, 0)))
        paths = ctx.renderer.trace_paths(geometry, visibility)
        lower, upper = (dr.gather(jit.Float, padded_gradient, paths.lower_bin + offset) for offset in (0, 1))
        contributions = jit.ArrayXf(
            paths.throughput * paths.bins_per_depth * (upper - lower),
            paths.throughput * dr.lerp(lower, upper, paths.upper_fraction),
        )
        sums = dr.zeros(jit.Float, 2 * len(weights))
        dr.scatter_add(sums, contributions, paths.surfel_index, paths.throughput > 0, bridge.select_scatter_mode(sums))
        depth_gradient, weight_gradient = sums.torch().view(-1, 2).T
        return depth_gradient * weights, weight_gradient, None, None, None
