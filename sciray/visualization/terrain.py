"""Images and report sections of a terrain and its descent."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sciray.formats.images import encode_srgb
from sciray.image_metrics import compute_psnr
from sciray.metadata import describe_frames
from sciray.sampling import select_evenly
from sciray.terrain import maps
from sciray.terrain.descent import Descent, Frames
from sciray.terrain.height_map import HeightMap, compute_normals
from sciray.terrain.site import Array
from sciray.terrain.terrain import RayIntersections, Terrain
from sciray.visualization import figures
from sciray.visualization.camera import Camera
from sciray.visualization.figures import ColorScale, Tile
from sciray.visualization.report import Section

LIT_LAYER = "Lit surface"
_AMBIENT_LIGHT = 0.04
_MAP_PIXELS = 500
_MAX_FRAME_PIXELS = 320
_MAX_SCORED_PIXELS = 100_000
_PROFILE_POINT_COUNT = 400


class Layer(NamedTuple):
    values: Tensor
    """(n, n) on the ground grid."""
    color_scale: ColorScale


class Texture(NamedTuple):
    """The maps that `render_view` samples, as the channels of one tensor so that one lookup reads them all."""

    channels: Tensor
    """(6, ...)"""

    @classmethod
    def from_maps(cls, slopes: Tensor, observed_mask: Tensor, colors: Tensor) -> "Texture":
        return cls(torch.cat([slopes, observed_mask[None], colors]))

    @property
    def slopes(self) -> Tensor:
        return self.channels[:2]

    @property
    def observed_mask(self) -> Tensor:
        return self.channels[2] > 0.5

    @property
    def colors(self) -> Tensor:
        return self.channels[3:]


class Profile(NamedTuple):
    distances: Array
    """(N,) horizontal metres from the start."""
    elevations: Array
    """(N,) metres above the body's sphere. NaN where the surface was not observed."""
    points: Array
    """(N, 3) metres from the grid's centre."""


@dataclass(frozen=True)
class TerrainVisualizer:
    """Cameras and points are in metres from the grid's centre."""

    result: Terrain
    descent: Descent
    frames: Frames
    """The descent's frames, with refined poses."""
    held_out_mask: Array
    """(F, rows, columns) the pixels that were not trained on."""
    compute_stereo_baseline: Callable[[], HeightMap]
    """Returns the surface from plane-sweep stereo alone."""

    @cached_property
    def layers(self) -> dict[str, Layer]:
        terrain, height_map = self.result, self.result.height_map

        def create_layer(values: Tensor, label: str, colormap: str, low: float | None) -> Layer:
            return Layer(values, ColorScale.from_values(label, values[terrain.observed_mask], colormap, low))

        layers = {
            "Height": create_layer(terrain.compute_elevations(height_map.points), "Height, m", "turbo", None),
            "Slope": create_layer(torch.hypot(*height_map.slopes).atan().rad2deg(), "Slope, degrees", "viridis", 0),
            "Albedo": create_layer(terrain.shadow_free_albedo.mean(0), "Albedo, relative to the median", "gray", None),
        }
        if terrain.uncertainty is not None:
            layers["Uncertainty"] = create_layer(terrain.uncertainty, "Standard deviation of the height, m", "magma", 0)
        return layers

    def create_texture(self, layer_name: str) -> Texture:
        terrain = self.result
        if layer_name == LIT_LAYER:
            albedo = terrain.shadow_free_albedo
            colors = (albedo / ColorScale.from_values("", albedo).high).expand(3, -1, -1)
        else:
            layer = self.layers[layer_name]
            colors = layer.color_scale.apply_colormap(layer.values).movedim(-1, 0)
        return Texture.from_maps(terrain.height_map.slopes, terrain.observed_mask, colors)

    def intersect_camera_rays(self, camera: Camera, exaggeration: float) -> RayIntersections:
        """Intersect the camera's rays with the vertically exaggerated surface. The points are not exaggerated."""
        directions = camera.compute_ray_directions(self.result.albedo.device)
        directions[2] /= exaggeration
        directions *= directions.square().sum(0).rsqrt()
        origin = directions.new_tensor(camera.position / (1, 1, exaggeration))[:, None]
        return self.result.intersect_rays(origin.expand_as(directions), directions)

    def render_view(
        self, camera: Camera, texture: Texture, sun: Array, exaggeration: float, *, is_lit: bool
    ) -> NDArray[np.uint8]:
        """Return a (rows, columns, 3) image: with `is_lit` Lambertian with cast shadows, else lightly hillshaded."""
        height_map = self.result.height_map
        points, distances = self.intersect_camera_rays(camera, exaggeration)
        sampled = Texture(height_map.grid.sample_values(texture.channels, points[0], points[1]))
        irradiance = (points.new_tensor(sun) @ compute_normals(sampled.slopes * exaggeration)).clamp(min=0)
        if is_lit:
            unexaggerated_sun = sun / (1, 1, exaggeration)
            sun_direction = points.new_tensor(unexaggerated_sun / np.linalg.norm(unexaggerated_sun))[:, None]
            irradiance *= height_map.compute_sun_visibility(points, sun_direction)
            colors = (sampled.colors * (_AMBIENT_LIGHT + irradiance / max(1.6 * sun[2], 0.8))).clamp(max=1) ** 0.8
        else:
            colors = sampled.colors * (0.55 + 0.45 * (irradiance / max(sun[2], 0.3)).clamp(max=1))
        image = (colors * (255 * ((distances > 0) & sampled.observed_mask))).byte()
        return np.ascontiguousarray(image.T.view(*camera.shape, 3).cpu())

    def compute_profile(self, start: Array, end: Array) -> Profile:
        terrain = self.result
        x, y = terrain.height_map.heights.new_tensor(np.linspace(start[:2], end[:2], _PROFILE_POINT_COUNT).T)
        points = torch.stack([x, y, terrain.height_map.sample_heights(x, y)])
        elevations = terrain.compute_elevations(points).where(terrain.is_observed(x, y), torch.nan)
        distances = np.linspace(0, np.linalg.norm((end - start)[:2]), _PROFILE_POINT_COUNT)
        return Profile(distances, elevations.cpu().numpy(), points.T.cpu().numpy())

    def create_sections(self) -> list[Section]:
        grid = self.result.height_map.grid
        radii = np.linalg.norm((maps.get_observed_points(self.result)[::7] - grid.center)[:, :2], axis=1)
        site_radius, map_radius = np.quantile(radii, [0.15, 0.9]).tolist()
        return [
            self._create_input_section(),
            Section(
                "The result",
                "North, or the poses' y axis, is up. Grey areas are visible in fewer than two frames.",
                self._plot_maps(map_radius),
            ),
            Section(
                "The landing site, beside the classical result",
                "The baseline is a smooth surface through the points of a plane sweep on the same frames.",
                [self._plot_comparison(site_radius)],
            ),
            self._create_residual_section(),
        ]

    def _create_input_section(self) -> Section:
        descent = self.descent
        translations = self.frames.positions - descent.frames.positions
        metadata = describe_frames(descent.frames, descent.site)
        metadata["image_pixels"] = descent.images.shape[1:3]
        metadata["RMS position correction, m"] = np.sqrt(np.square(translations).sum(1).mean())
        return Section(
            "What was read and corrected",
            "Lengths are in metres, and angles in degrees.",
            metadata=metadata,
            notes=descent.list_warnings(),
        )

    def _plot_maps(self, radius: float) -> list[bytes]:
        layers = _sample_layers(self.result, radius)
        hillshade_scale = ColorScale.from_values("Lit from the north-west", layers["hillshade"], low=None)
        shape_tiles = [
            Tile("Height", layers["dem"], self.layers["Height"].color_scale),
            Tile("Hillshade", layers["hillshade"], hillshade_scale),
            Tile("Slope", layers["slope"], self.layers["Slope"].color_scale),
        ]
        other_tiles = [Tile("Albedo", layers["albedo"], self.layers["Albedo"].color_scale)]
        if "uncertainty" in layers:
            other_tiles.append(Tile("Uncertainty", layers["uncertainty"], self.layers["Uncertainty"].color_scale))
        other_tiles.append(
            Tile("Views", layers["views"], ColorScale("Number of frames", 0, len(self.frames), "cividis"))
        )
        return [_plot_map_tiles(shape_tiles, radius), _plot_map_tiles(other_tiles, radius)]

    def _plot_comparison(self, radius: float) -> bytes:
        baseline_heights = self.compute_stereo_baseline().resample_heights(self.result.height_map.grid.cell_count)
        result = _sample_layers(self.result, radius)
        baseline = _sample_layers(replace(self.result, height_map=baseline_heights), radius)
        hillshade_scale = ColorScale.from_values("Hillshade", result["hillshade"], low=None)
        difference = result["dem"] - baseline["dem"]
        tiles = [
            Tile("Result", result["hillshade"], hillshade_scale),
            Tile("Plane sweep", baseline["hillshade"], hillshade_scale),
            Tile("Difference", difference, ColorScale.from_signed_values("Height, m", difference)),
        ]
        return _plot_map_tiles(tiles, radius)

    def _compare_pixels(self, pixels: Array) -> tuple[Array, Array]:
        """Return the measured and the predicted grey value at (3, N) frame, row and column indices. White is 1."""
        terrain = self.result
        rendered = terrain.render_pixels(self.frames, torch.as_tensor(pixels, device=terrain.albedo.device))
        predicted = rendered.radiance.mean(1).where(terrain.is_observed_hit(rendered.intersections), torch.nan)
        return self.descent.images[*pixels].mean(1) / self.descent.white_level, predicted.cpu().numpy()

    def _create_residual_section(self) -> Section:
        pixels = np.argwhere(self.held_out_mask & np.isfinite(self.descent.images[..., 0]))
        pixels = pixels[select_evenly(len(pixels), _MAX_SCORED_PIXELS, mode="stride")].T
        measured, predicted = self._compare_pixels(pixels)
        is_valid = np.isfinite(predicted)
        frame_index, measured, predicted = pixels[0][is_valid], measured[is_valid], predicted[is_valid]
        squared_errors = (measured - predicted) ** 2
        frame_errors = np.sqrt(np.bincount(frame_index, squared_errors) / np.bincount(frame_index).clip(1))
        worst_frame = int(frame_errors.argmax())
        error_curve = {"": (np.arange(len(frame_errors)), frame_errors)}
        return Section(
            "Residuals on held-out measurements",
            "The errors are of the patches in each frame that were not trained on. "
            f"The images show all of frame {worst_frame}, which has the largest error.",
            [self._plot_frame(worst_frame), figures.plot_curves(error_curve, "Frame", "RMS error, fraction of white")],
            {"RMS error": np.sqrt(squared_errors.mean()), "PSNR, dB": compute_psnr(predicted, measured, peak=1)},
        )

    def _plot_frame(self, frame_index: int) -> bytes:
        row_count, column_count = self.descent.images.shape[1:3]
        stride = max(row_count, column_count) // _MAX_FRAME_PIXELS + 1
        pixels = np.mgrid[frame_index : frame_index + 1, :row_count:stride, :column_count:stride]
        measured, predicted = (
            values.reshape(pixels.shape[2:]) for values in self._compare_pixels(pixels.reshape(3, -1))
        )
        gray_scale, residual = ColorScale("Brightness, sRGB", 0, 1), measured - predicted
        tiles = [
            Tile("Measured", encode_srgb(measured), gray_scale),
            Tile("Predicted", encode_srgb(predicted), gray_scale),
            Tile("Residual", residual, ColorScale.from_signed_values("Fraction of white", residual)),
        ]
        return figures.plot_tiles(tiles, (stride, stride), "pixels")


def _sample_layers(terrain: Terrain, radius: float) -> dict[str, Array]:
    """Return the (rows, columns) grey map layers of the square within `radius` metres of the grid's centre."""
    center_x, center_y = terrain.site.to_map(terrain.height_map.grid.center)
    offsets = np.linspace(-radius, radius, _MAP_PIXELS)
    sampler = maps.MapSampler(terrain, 2 * radius / _MAP_PIXELS)
    layers = sampler.sample_layers(*np.meshgrid(center_x + offsets, center_y - offsets))
    return {name: bands.mean(0) for name, bands in layers.items()}


def _plot_map_tiles(tiles: list[Tile], radius: float) -> bytes:
    pixel_size = 2 * radius / _MAP_PIXELS
    return figures.plot_tiles(tiles, (pixel_size, pixel_size), "m")
