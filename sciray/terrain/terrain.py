"""The result of a terrain reconstruction: heights, albedo, uncertainty and photometry, and their rendering."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sciray.kernels.bridge import upload_async
from sciray.terrain.descent import Frames
from sciray.terrain.height_map import HeightMap
from sciray.terrain.lens import Lens
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import Array, Site

MIN_VIEW_COUNT = 2
"""A cell that is visible in fewer frames has no measured height."""
_SUBPIXEL_OFFSETS = [[0.25, 0.25, 0.75, 0.75], [0.25, 0.75, 0.25, 0.75]]
"""Rows and columns of the 2x2 rays through a pixel."""


class Rays(NamedTuple):
    """Each field is (3, N)."""

    origins: Tensor
    directions: Tensor
    """Unit vectors. NaN for a pixel that is outside the lens's domain."""
    suns: Tensor | None
    """Unit vectors towards the Sun in each ray's frame."""


class RayIntersections(NamedTuple):
    points: Tensor
    """(3, N) metres from the grid's centre."""
    distances: Tensor
    """(N,) metres, or 0 for a ray that does not intersect the surface."""


class RenderedPixels(NamedTuple):
    radiance: Tensor
    """(N, 1 or 3) relative to the white level."""
    intersections: RayIntersections


@dataclass(frozen=True)
class Terrain:
    """All (n, n) maps are on the cells of `height_map.grid`, and points are in metres from its centre."""

    height_map: HeightMap
    site: Site
    albedo: Tensor
    """(1 or 3, n, n) relative to the site's median. It includes the cast shadows that the frames show."""
    view_counts: Tensor
    """(n, n) the number of frames in which a cell is visible."""
    uncertainty: Tensor | None
    """(n, n) the standard deviation of the height, metres."""
    photometry: Photometry
    """It predicts pixel values relative to `white_level`."""
    sun: Array | None
    """(3,) the mean direction towards the Sun. None if shading is not modelled."""
    white_level: float
    """The pixel value of the input images that corresponds to a radiance of 1."""

    @cached_property
    def shadow_free_albedo(self) -> Tensor:
        """(1 or 3, n, n) the albedo, with shadowed cells inpainted from their surroundings."""
        if self.sun is None:
            return self.albedo
        shadow_mask = 1 - self.height_map.compute_sunlit_mask(self.sun, min_incidence_cosine=0.1)
        dilated_mask = functional.max_pool2d(shadow_mask[None], kernel_size=3, stride=1, padding=1)
        return fill_holes(self.albedo.where(dilated_mask == 0, torch.nan))

    @cached_property
    def observed_mask(self) -> Tensor:
        """(n, n) whether a cell has a measured height."""
        return (self.view_counts >= MIN_VIEW_COUNT) & self.height_map.interior_mask

    def is_observed(self, x: Tensor, y: Tensor) -> Tensor:
        grid = self.height_map.grid
        view_counts = grid.sample_values(self.view_counts[None], x, y, "nearest")[0]
        return (view_counts >= MIN_VIEW_COUNT) & (torch.hypot(x, y) < grid.radius)

    def is_observed_hit(self, intersections: RayIntersections) -> Tensor:
        """Return (N,) whether each ray intersects the surface where it has a measured height."""
        x, y, _ = intersections.points
        return (intersections.distances > 0) & self.is_observed(x, y)

    def compute_elevations(self, points: Tensor) -> Tensor:
        """Return the heights of (3, ...) points above the body's sphere. A second-order approximation, for display."""
        center, (x, y, z) = self.height_map.grid.center, points
        up_x, up_y, up_z = self.site.compute_vertical(center).tolist()
        center_elevation = float(self.site.compute_heights(center))
        return center_elevation + up_x * x + up_y * y + up_z * z + self.site.curvature / 2 * (x * x + y * y)

    @cached_property
    def elevation_range(self) -> tuple[float, float]:
        """The range of the observed elevations without outliers, for a colour scale. It is never empty."""
        elevations = self.compute_elevations(self.height_map.points)[self.observed_mask][::7].cpu().numpy()
        low, high = np.quantile(elevations, [0.002, 0.998]) if len(elevations) else (0, 0)
        return float(low), float(high) + 1e-3

    def compute_radiance(
        self, points: Tensor, view: Tensor, sun: Tensor | None, *, cast_shadows: bool = False
    ) -> Tensor:
        """Return the (1 or 3, N) product of albedo and I/F at (3, N) surface points.

        `view` and `sun` are unit vectors towards the camera and the Sun. `cast_shadows` is for simulated terrain,
        whose albedo does not include the shadows.
        """
        x, y, _ = points
        sun_visibility: Tensor | float = 1.0
        if cast_shadows and sun is not None:
            sun_visibility = self.height_map.compute_sun_visibility(points, sun)
        shading = self.photometry.compute_shading(self.height_map.sample_normals(x, y), sun, view, sun_visibility)
        return self.height_map.grid.sample_values(self.albedo, x, y) * shading

    def compute_nominal_radiance(self, points: Tensor, view: Tensor) -> Tensor:
        """Return `compute_radiance` for the mean Sun direction, times the median gain."""
        sun = None if self.sun is None else points.new_tensor(self.sun)[:, None]
        return self.compute_radiance(points, view, sun) * self.photometry.gains.median()

    @cached_property
    def nadir_radiance(self) -> Tensor:
        """(1 or 3, n, n) the nominal radiance of each cell, viewed from directly above."""
        points = self.height_map.points.flatten(1)
        return self.compute_nominal_radiance(points, points.new_tensor([[0], [0], [1]])).view(self.albedo.shape)

    def intersect_rays(self, origins: Tensor, directions: Tensor) -> RayIntersections:
        """Intersect (3, N) rays with the surface. A ray whose direction is NaN has no intersection."""
        distances = self.height_map.compute_ray_distances(origins, directions.nan_to_num(1))
        distances = distances.nan_to_num(nan=0, posinf=0) * directions[0].isfinite()
        return RayIntersections(origins + distances * directions.nan_to_num(), distances)

    def render_pixels(self, frames: Frames, pixels: Tensor, *, cast_shadows: bool = False) -> RenderedPixels:
        """Render the pixels whose (frame, row, column) indices are the (3, N) `pixels`, with 2x2 supersampling."""
        frame_index, ray_count = pixels[0], len(_SUBPIXEL_OFFSETS[0])
        row, column = (pixels[1:, None] + upload_async(_SUBPIXEL_OFFSETS, self.albedo)[..., None]).flatten(1)
        rays = generate_rays(frames, self.height_map.grid.center, frame_index.repeat(ray_count), column, row)
        points, distances = self.intersect_rays(rays.origins, rays.directions)
        radiance = self.compute_radiance(points, -rays.directions.nan_to_num(), rays.suns, cast_shadows=cast_shadows)

        mean_radiance = radiance.unflatten(1, (ray_count, -1)).mean(1) * self.photometry.gains[frame_index]
        mean_points = points.unflatten(1, (ray_count, -1)).mean(1)
        return RenderedPixels(mean_radiance.T, RayIntersections(mean_points, distances.view(ray_count, -1).amin(0)))


def generate_rays(frames: Frames, center: Array, frame_index: Tensor, column: Tensor, row: Tensor) -> Rays:
    """Return the rays through (N,) image coordinates, with origins relative to the (3,) `center`."""

    def gather_per_ray(frame_values: Array) -> Tensor:
        return upload_async(np.ascontiguousarray(frame_values.T), column).index_select(-1, frame_index)

    camera_directions = torch.stack(Lens(*gather_per_ray(frames.lenses)).compute_rays(column, row))
    rotations = gather_per_ray(frames.rotations.reshape(-1, 9)).view(3, 3, -1)
    return Rays(
        origins=gather_per_ray(frames.positions - center),
        directions=(rotations * camera_directions).sum(1),
        suns=None if frames.suns is None else gather_per_ray(frames.suns),
    )


def fill_holes(values: Tensor) -> Tensor:
    """Inpaint the NaNs of (C, n, n) values by push-pull interpolation. If all are NaN, the result is 1."""
    is_known = values.isfinite()
    if is_known.all() or values.shape[-1] == 1:
        return values.nan_to_num(1)
    sums = functional.avg_pool2d(values.nan_to_num(), 2, ceil_mode=True)
    counts = functional.avg_pool2d(is_known.float(), 2, ceil_mode=True)
    coarse = fill_holes(sums / counts)
    return values.where(is_known, functional.interpolate(coarse[None], values.shape[1:], mode="bilinear")[0])
