"""Simulates a descent: cratered terrain, a lander's trajectory, and its images. Lengths are in metres."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from sciray.errors import UserError
from sciray.terrain import hapke
from sciray.terrain.descent import Frames
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.height_map import HeightMap, create_level_height_map
from sciray.terrain.lens import Lens
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import Array, Site
from sciray.terrain.terrain import Terrain, fill_holes

_NOISE_TABLE_SIZE = 128
"""Side of the table of random numbers that an octave tiles."""
_PIXEL_CHUNK_SIZE = 2**16
_MAX_CELL_COUNT = 4096
_CELL_SIZE_IN_PIXELS = 0.7


class _Octave(NamedTuple):
    """One scale of the procedural terrain."""

    feature_size: float
    window: tuple[slice, slice]
    """The part of the grid whose cells can resolve `feature_size`."""
    coordinates: Tensor
    """(2, rows, columns) positions of that part in the random tables."""
    weight: Tensor
    """(rows, columns) falls from 1 to 0 as the cell size approaches `feature_size`, against aliasing."""
    noise_table: Tensor
    """(size, size) uniform in [-1, 1]."""
    crater_table: Tensor
    """(4, size, size) uniform in [-1, 1], one value for each random property of a crater."""


def plan_simulation_grid(radius: float, lowest_altitude: float, lens: Lens) -> GroundGrid:
    """Return a grid whose cells are smaller than the pixel footprints of every frame."""
    cell_count = 2 * math.asinh(radius / lowest_altitude) * lens.fx / _CELL_SIZE_IN_PIXELS
    return GroundGrid(np.zeros(3), radius, lowest_altitude, min(2 * math.ceil(cell_count / 2), _MAX_CELL_COUNT))


def create_height_map_from_dem(
    grid: GroundGrid, site: Site, sample_dem: Callable[[Array, Array], Array], device: torch.device
) -> HeightMap:
    """Resample a DEM to `grid`, and inpaint its holes.

    `sample_dem(x, y)` returns the heights above the body's sphere at coordinates of the site's map projection.
    """
    level_heights = create_level_height_map(grid, site, device).heights
    points = torch.cat([grid.get_positions(device, corners=True), level_heights[None]])
    point_array = points.movedim(0, -1).double().cpu().numpy()
    for _ in range(2):  # A change of z also changes the map coordinates, since the body is curved.
        residuals = sample_dem(*site.to_map(point_array)) - site.compute_heights(point_array)
        point_array[..., 2] += fill_holes(torch.as_tensor(residuals)[None])[0].numpy()
    return HeightMap(grid, level_heights.new_tensor(point_array[..., 2]))


def generate_cratered_height_map(
    grid: GroundGrid, site: Site, max_feature_size: float, seed: int, device: torch.device
) -> HeightMap:
    """Return fractal hills and bowl-shaped craters of every size up to `max_feature_size`, through the origin."""
    heights = torch.zeros(grid.cell_count + 1, grid.cell_count + 1, device=device)
    for octave in _iterate_octaves(grid, max_feature_size, seed, device, corners=True):
        relief = 0.04 * _sample_noise(octave)
        if octave.feature_size < max_feature_size / 2:
            relief += _compute_crater_relief(octave)
        heights[octave.window] += octave.feature_size * octave.weight * relief
    origin_height = heights[grid.cell_count // 2, grid.cell_count // 2]
    return HeightMap(grid, create_level_height_map(grid, site, device).heights + heights - origin_height)


def _compute_crater_relief(octave: _Octave) -> Tensor:
    """Return heights in units of the feature size, with one crater in each 2x2 block of table coordinates."""
    column, row = (octave.coordinates / 2).floor().long() % _NOISE_TABLE_SIZE
    size, east, north, freshness = octave.crater_table[:, row, column] / 2 + 0.5
    radius = 0.15 + 0.35 * size
    offset = octave.coordinates % 2 - 1 - (torch.stack([east, north]) - 0.5) * (2 - 4 * radius)
    distance = torch.hypot(*offset) / radius
    bowl, ejecta = distance**2 - 0.8, 0.2 * (2 - distance).clamp(min=0) ** 3
    return 0.3 * radius * freshness**3 * torch.where(distance < 1, bowl, ejecta)


def create_textured_terrain(
    height_map: HeightMap, site: Site, sun: Array, gains: Array, max_feature_size: float, seed: int
) -> Terrain:
    """Return the terrain with these heights, a fractal albedo and the Hapke preset of the site's body."""
    albedo = _generate_albedo(height_map.grid, max_feature_size, seed, height_map.heights.device)
    return Terrain(
        height_map=height_map,
        site=site,
        albedo=albedo[None],
        view_counts=torch.full_like(albedo, len(gains)),
        uncertainty=None,
        photometry=Photometry(albedo.new_tensor(gains), albedo.new_tensor(hapke.get_preset(site.body))),
        sun=sun,
        white_level=1.0,
    )


def _generate_albedo(grid: GroundGrid, max_feature_size: float, seed: int, device: torch.device) -> Tensor:
    """Return an (n, n) albedo near 1, with a few percent of contrast in every octave."""
    log_albedo = torch.zeros(grid.cell_count, grid.cell_count, device=device)
    for octave in _iterate_octaves(grid, max_feature_size, seed + 1, device, corners=False):
        log_albedo[octave.window] += 0.07 * octave.weight * _sample_noise(octave)
    return log_albedo.exp()


def _iterate_octaves(
    grid: GroundGrid, max_feature_size: float, seed: int, device: torch.device, *, corners: bool
) -> Iterator[_Octave]:
    """Yield the octaves from `max_feature_size` down to the smallest cell, each randomly rotated and shifted."""
    positions = grid.get_positions(device, corners=corners)
    cell_sizes = grid.get_cell_geometry(device, corners=corners).radial_size
    rng, feature_size = np.random.default_rng(seed), max_feature_size
    while feature_size > 1.2 * grid.min_cell_size:
        margin = int((cell_sizes[len(cell_sizes) // 2] > feature_size).sum()) // 2
        resolved = slice(margin, len(cell_sizes) - margin)
        window = (resolved, resolved)
        rotation = positions.new_tensor(Rotation.from_euler("z", rng.uniform(0, math.tau)).as_matrix()[:2, :2])
        coordinates = torch.einsum("ij,jyx->iyx", rotation / feature_size, positions[:, *window])
        coordinates = coordinates + rng.uniform(0, _NOISE_TABLE_SIZE)
        weight = (feature_size / cell_sizes[window] - 1).clamp(0, 1)
        noise_table = positions.new_tensor(rng.uniform(-1, 1, (_NOISE_TABLE_SIZE, _NOISE_TABLE_SIZE)))
        crater_table = positions.new_tensor(rng.uniform(-1, 1, (4, _NOISE_TABLE_SIZE, _NOISE_TABLE_SIZE)))
        yield _Octave(feature_size, window, coordinates, weight, noise_table, crater_table)
        feature_size /= 2


def _sample_noise(octave: _Octave) -> Tensor:
    normalized = octave.coordinates.movedim(0, -1)[None] * (2 / _NOISE_TABLE_SIZE)
    table = octave.noise_table[None, None]
    return functional.grid_sample(table, normalized, "bicubic", "reflection", align_corners=False)[0, 0]


def create_ideal_lens(image_size: int, field_of_view: float, *, fisheye: bool) -> Lens:
    """Return a centred lens without distortion. `field_of_view` is from edge to edge, in radians."""
    edge_radius = field_of_view / 2 if fisheye else math.tan(field_of_view / 2)
    focal_length = image_size / 2 / edge_radius
    return Lens(focal_length, focal_length, image_size / 2, image_size / 2, fisheye=float(fisheye)).with_max_radius()


def generate_trajectory(altitudes: Array, lens: Lens, sun: Array, drift: float, wobble: float, seed: int) -> Frames:
    """Return nadir-pointing frames that start `drift` west of the origin and end above it.

    `wobble` is the standard deviation of the attitude about each axis, in radians.
    """
    frame_count = len(altitudes)
    remaining_fraction = np.linspace(1, 0, frame_count)
    positions = np.column_stack([-drift * remaining_fraction**2, np.zeros(frame_count), altitudes])
    perturbations = Rotation.from_rotvec(np.random.default_rng(seed).normal(0, wobble, (frame_count, 3))).as_matrix()
    rotations = perturbations @ np.diag([1.0, -1, -1])
    return Frames(positions, rotations, np.tile(lens, (frame_count, 1)), np.tile(sun, (frame_count, 1)))


def render_images(terrain: Terrain, frames: Frames, image_size: int, photons: float, seed: int) -> Array:
    """Return (F, image_size, image_size, 1) images with a median of 1, and NaN outside the terrain or image circle.

    The Poisson noise is that of `photons` counts at the median value. With 0 there is no noise.
    """
    height_map = terrain.height_map
    x, y, z = height_map.heights.new_tensor(frames.positions.T)
    clearances = z - height_map.sample_heights(x, y)
    if (clearances <= 0).any():
        raise UserError(
            f"the trajectory runs into the ground: frame {int(clearances.argmin())} is "
            f"{-float(clearances.min()):.4g} m below the surface. Raise its altitude."
        )
    shape = (len(frames), image_size, image_size)
    indices = torch.as_tensor(np.indices(shape, np.int32).reshape(3, -1), device=z.device)
    chunks = []
    for pixels in indices.split(_PIXEL_CHUNK_SIZE, 1):
        radiance, intersections = terrain.render_pixels(frames, pixels.long(), cast_shadows=True)
        chunks.append(radiance.where(intersections.distances[:, None] > 0, torch.nan).cpu())
    images = torch.cat(chunks).view(*shape, -1)
    if frames.get_lens(0).fisheye:
        radii = np.hypot(*(np.indices((image_size, image_size)) - (image_size - 1) / 2))
        images[:, radii > image_size / 2] = torch.nan
    images /= images.nanmedian().clamp(min=1e-9)
    if photons:
        counts = torch.poisson(photons * images.nan_to_num(), torch.Generator().manual_seed(seed))
        images = counts.where(images.isfinite(), torch.nan) / photons
    return images.numpy()
