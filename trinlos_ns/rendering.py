"""Emission-only volume rendering of the Field, for Nerfstudio's cameras."""

from typing import NamedTuple

import torch
from nerfstudio.cameras.rays import Frustums, RayBundle, RaySamples
from nerfstudio.utils.colormaps import apply_float_colormap
from torch import Tensor

from dataparsers.transient_dataset import get_scene_unit
from trinlos_ns.field import TriplaneField

_RAY_CHUNK_SIZE = 2**14
_MIN_FOREGROUND_BRIGHTNESS = 0.1
_BACKGROUND_DISTANCE = 100
"""In Nerfstudio's scene units."""


class _RayIntegrals(NamedTuple):
    """Each is (rays, 1). The means are weighted by brightness."""

    brightness: Tensor
    mean_distance: Tensor
    """From the ray's origin, in Nerfstudio's scene units."""
    mean_depth: Tensor
    """From the wall, in metres."""


def render_rays(field: TriplaneField, ray_bundle: RayBundle) -> dict[str, Tensor]:
    """Return Nerfstudio's output images. A pixel is the integral of the density over depth along its ray."""
    origins = ray_bundle.origins.reshape(-1, 1, 3).split(_RAY_CHUNK_SIZE)
    directions = ray_bundle.directions.reshape(-1, 1, 3).split(_RAY_CHUNK_SIZE)
    chunks = [_integrate_rays(field, *chunk) for chunk in zip(origins, directions, strict=True)]
    integrals = _RayIntegrals._make(torch.cat(parts).view(*ray_bundle.shape, 1) for parts in zip(*chunks, strict=True))
    slices = field.spec.slices
    relative_depth = ((integrals.mean_depth - slices.first) / (slices.last - slices.first)).clamp(0, 1)
    colors = apply_float_colormap(relative_depth, "turbo")
    brightness = integrals.brightness.clamp(0, 1)
    return {
        "rgb": brightness.expand_as(colors),
        "coloured_by_depth": colors * brightness,
        "accumulation": brightness,
        "depth": integrals.mean_distance.where(brightness > _MIN_FOREGROUND_BRIGHTNESS, _BACKGROUND_DISTANCE),
    }


def _integrate_rays(field: TriplaneField, origins: Tensor, directions: Tensor) -> _RayIntegrals:
    """Take one sample in each slice along rays with (rays, 1, 3) `origins` and `directions`."""
    slices = field.spec.slices
    depths = origins.new_tensor(slices.depths)[:, None]
    scene_depths = depths / get_scene_unit(field.spec.wall)
    distances = ((scene_depths - origins[..., 1:2]) / directions[..., 1:2]).nan_to_num(0, 0, 0)
    frustums = Frustums(origins, directions, starts=distances, ends=distances, pixel_area=distances)
    emission = field.get_density(RaySamples(frustums))[0] * slices.step * (distances > 0)
    brightness = emission.sum(1)
    normalizer = brightness.clamp(min=1e-9)
    return _RayIntegrals(
        brightness, (emission * distances).sum(1) / normalizer, (emission * depths).sum(1) / normalizer
    )
