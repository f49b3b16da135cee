"""Ray casting of a volume for the viewer: orthogonal slices, an isosurface, and maximum intensity projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import drjit as dr
from torch import Tensor
from torch.nn import functional

from sciray.kernels import bridge
from sciray.kernels.bridge import JitArray
from sciray.xray.projector import Rays
from sciray.xray.resample import sample_trilinear

_BLOCK_SIZE = 4
"""Side, in voxels, of the blocks for empty-space skipping."""


class RayHits(NamedTuple):
    """What N rays hit."""

    values: Tensor
    """(N,)"""
    distances: Tensor
    """(N,) the ray parameter t of the hit, or 0 if there is none."""


class _JitRays(NamedTuple):
    """Rays as one array per coordinate, with the interval of t that lies inside the volume's box."""

    origins: list[JitArray]
    directions: list[JitArray]
    t_near: JitArray
    t_far: JitArray

    def compute_points(self, t: JitArray) -> list[JitArray]:
        return [dr.fma(direction, t, origin) for origin, direction in zip(self.origins, self.directions, strict=True)]


@dataclass(frozen=True)
class RayCaster:
    """Casts rays, in the voxel indices of `volume`, through its trilinear interpolant."""

    volume: Tensor

    def intersect_slices(self, rays: Rays, slice_fractions: Sequence[float]) -> RayHits:
        """Return the value on the nearest of three slices. `slice_fractions` position one on each axis, from 0 to 1."""
        jit, jit_rays = self._backend, self._load_rays(rays)
        slice_indices = [
            fraction * (size - 1) for fraction, size in zip(slice_fractions, self.volume.shape, strict=True)
        ]
        planes = bridge.create_opaque_scalars(jit.Float, slice_indices)
        nearest_t = jit.Float(dr.inf)
        for plane, origin, direction in zip(planes, jit_rays.origins, jit_rays.directions, strict=True):
            t = (plane - origin) / direction
            nearest_t = dr.select((t > jit_rays.t_near) & (t < jit_rays.t_far) & (t < nearest_t), t, nearest_t)
        t = dr.select(dr.isfinite(nearest_t), nearest_t, 0)
        return _to_ray_hits(self._sample_volume(jit_rays.compute_points(t)), t)

    def find_maximum(self, rays: Rays) -> RayHits:
        """Return the maximum along each ray."""
        return _to_ray_hits(*self._march_rays(self._load_rays(rays), isovalue=None))

    def intersect_isosurface(self, rays: Rays, isovalue: float) -> RayHits:
        """Return the absolute cosine between each ray and the surface normal, where it first exceeds `isovalue`."""
        jit_rays = self._load_rays(rays)
        _, t = self._march_rays(jit_rays, isovalue)
        gradient = bridge.to_vector(self._compute_central_differences(jit_rays.compute_points(t)))
        direction = bridge.to_vector(jit_rays.directions)
        cosines = dr.abs(dr.dot(gradient, direction)) / dr.fmax(dr.norm(gradient) * dr.norm(direction), 1e-30)
        return _to_ray_hits(cosines, t)

    @property
    def _backend(self) -> bridge.Backend:
        return bridge.get_backend(self.volume.device)

    @cached_property
    def _voxels(self) -> tuple[JitArray, list[JitArray]]:
        """The flattened volume and its shape."""
        return bridge.to_jit_array(self.volume), bridge.create_opaque_scalars(self._backend.UInt, self.volume.shape)

    @cached_property
    def _block_maxima(self) -> Tensor:
        """For each block, an upper bound of the values that a step from inside it can reach."""
        margin = _BLOCK_SIZE // 2 + 1
        maxima = functional.pad(self.volume, (margin, margin + _BLOCK_SIZE) * 3)
        for axis in range(3):
            maxima = maxima.unfold(axis, _BLOCK_SIZE + 2 * margin, _BLOCK_SIZE).amax(-1)
        return maxima

    def _load_rays(self, rays: Rays) -> _JitRays:
        jit = self._backend
        origins = bridge.split_columns(bridge.to_jit_array(rays.origins), 3)
        directions = bridge.split_columns(bridge.to_jit_array(rays.directions), 3)
        sizes = bridge.create_opaque_scalars(jit.Float, self.volume.shape)
        t_near, t_far = jit.Float(0), jit.Float(dr.inf)
        for origin, direction, size in zip(origins, directions, sizes, strict=True):
            t_lower, t_upper = (-0.5 - origin) / direction, (size - 0.5 - origin) / direction
            t_near = dr.fmax(t_near, dr.fmin(t_lower, t_upper))
            t_far = dr.fmin(t_far, dr.fmax(t_lower, t_upper))
        return _JitRays(origins, directions, t_near, t_far)

    def _sample_volume(self, point: Sequence[JitArray]) -> JitArray:
        voxels, shape = self._voxels
        return sample_trilinear(self._backend, voxels, shape, list(point))

    def _compute_central_differences(self, point: list[JitArray]) -> list[JitArray]:
        differences = []
        for axis in range(3):
            after, before = list(point), list(point)
            after[axis], before[axis] = point[axis] + 1, point[axis] - 1
            differences.append(self._sample_volume(after) - self._sample_volume(before))
        return differences

    def _march_rays(self, rays: _JitRays, isovalue: float | None) -> tuple[JitArray, JitArray]:
        """Return the value and the t of each ray's first crossing of `isovalue`, or of its maximum if that is None."""
        jit = self._backend
        _ = self._voxels  # Loaded here, since an array that is created inside the loop cannot outlive it.
        voxel_step = 1 / dr.norm(bridge.to_vector(rays.directions))
        block_maxima = bridge.to_jit_array(self._block_maxima)
        block_counts = bridge.create_opaque_scalars(jit.UInt, self._block_maxima.shape)
        (initial_threshold,) = bridge.create_opaque_scalars(jit.Float, [isovalue or 0])

        def advance_ray(
            t: JitArray, threshold: JitArray, hit_t: JitArray, previous_value: JitArray
        ) -> tuple[JitArray, ...]:
            point, block_index = rays.compute_points(t), jit.UInt(0)
            for coordinate, block_count in zip(point, block_counts, strict=True):
                block_index = block_index * block_count + jit.UInt(jit.Int(dr.fmax(coordinate + 0.5, 0) / _BLOCK_SIZE))
            is_occupied = dr.gather(jit.Float, block_maxima, block_index) > threshold
            value = dr.if_stmt(
                tuple(point),
                is_occupied,
                lambda *coordinates: self._sample_volume(coordinates),
                lambda *_: jit.Float(0),
            )
            is_hit = value > threshold
            next_t = t + dr.select(is_occupied, 1, _BLOCK_SIZE / 2) * voxel_step
            if isovalue is None:
                return next_t, dr.fmax(threshold, value), dr.select(is_hit, t, hit_t), value
            crossing_t = t - voxel_step * (value - threshold) / (value - previous_value)
            return dr.select(is_hit, dr.inf, next_t), threshold, dr.select(is_hit, crossing_t, hit_t), value

        # The products with 0 give each loop variable one entry per ray.
        state = jit.Float(rays.t_near), initial_threshold + 0 * voxel_step, 0 * voxel_step, 0 * voxel_step
        _, values, hit_t, _ = dr.while_loop(state, lambda t, *_: t < rays.t_far, advance_ray)
        return values, hit_t


def _to_ray_hits(values: JitArray, t: JitArray) -> RayHits:
    dr.eval(values, t)
    return RayHits(values.torch(), t.torch())
