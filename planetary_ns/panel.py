"""The viewer's controls for a terrain."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataparsers.descent_dataset import DescentMetadata
from sciray.host.viewer.panel import Panel, format_image_tag
from sciray.terrain.maps import HILLSHADE_LIGHT
from sciray.terrain.site import Array, compute_azimuth_elevation, compute_sun_direction
from sciray.visualization import figures
from sciray.visualization.camera import Camera
from sciray.visualization.terrain import LIT_LAYER, TerrainVisualizer

_PROFILE_COLOR = (255, 0, 255)


class TerrainPanel(Panel[TerrainVisualizer, DescentMetadata]):
    click_hint = "Reads the height. Two clicks give the profile between them."

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        gui, visualizer, watch_control = self.gui, self.visualizer, self.watch_control
        sun = HILLSHADE_LIGHT if visualizer.result.sun is None else visualizer.result.sun
        azimuth, elevation = (round(math.degrees(angle)) for angle in compute_azimuth_elevation(sun))
        self.layer = watch_control(gui.add_dropdown("Show", [LIT_LAYER, *visualizer.layers]), self._update_texture)
        self.legend = gui.add_markdown("")
        self.azimuth = watch_control(
            gui.add_slider("Sun azimuth", 0, 360, 1, azimuth, hint="Degrees clockwise from north")
        )
        self.elevation = watch_control(gui.add_slider("Sun elevation", 1, 90, 1, max(elevation, 1), hint="Degrees"))
        self.exaggeration = watch_control(
            gui.add_slider("Exaggeration", 1, 10, 0.1, 1, hint="Vertical scale of the terrain"), self._update_lines
        )
        self.show_trajectory = watch_control(gui.add_checkbox("Trajectory", True), self._update_lines)
        self.profile_endpoints: list[Array] = []
        self.line_handles: list[Any] = []
        self.set_visualizer(visualizer)

    @property
    def _grid_center(self) -> Array:
        return self.visualizer.result.height_map.grid.center

    def get_initial_view(self) -> tuple[Array, Array]:
        site = self.metadata.to_scene_coordinates(self._grid_center)
        altitude = self.metadata.to_scene_coordinates(self.visualizer.frames.positions)[:, 2].max() - site[2]
        return site + altitude * np.array([0, -2.0, 1.5]), site + altitude * np.array([0, 0, 0.1])

    def set_visualizer(self, visualizer: TerrainVisualizer) -> None:
        self.visualizer = visualizer
        self._update_texture()
        self._update_lines()

    def render_image(self, camera: Camera) -> NDArray[np.uint8]:
        sun = compute_sun_direction(self.azimuth.value, self.elevation.value)
        is_lit = self.layer.value == LIT_LAYER
        return self.visualizer.render_view(
            self._to_terrain_frame(camera), self.texture, sun, self.exaggeration.value, is_lit=is_lit
        )

    def handle_click(self, ray: Camera) -> str:
        terrain = self.visualizer.result
        intersections = self.visualizer.intersect_camera_rays(self._to_terrain_frame(ray), self.exaggeration.value)
        if not terrain.is_observed_hit(intersections):
            return "The terrain was not observed there."
        point = intersections.points[:, 0].cpu().numpy()
        if len(self.profile_endpoints) == 2:
            self.profile_endpoints = []
        self.profile_endpoints.append(point)
        self._update_lines()

        position = point + self._grid_center
        elevation = terrain.site.compute_heights(position)
        reading = f"Height **{elevation:.6g} m**, at {position[0]:.6g} m east and {position[1]:.6g} m north."
        if len(self.profile_endpoints) == 1:
            return f"{reading} Click again for a profile."
        profile = self.visualizer.compute_profile(*self.profile_endpoints)
        plot = figures.plot_curves(
            {"": (profile.distances, profile.elevations)}, "Distance, m", "Height, m", inches=3.8
        )
        return f"{reading}\n\n{format_image_tag(plot, 'Profile')}"

    def _update_texture(self) -> None:
        layer_name = self.layer.value
        self.texture = self.visualizer.create_texture(layer_name)
        if layer_name == LIT_LAYER:
            self.legend.content = ""
        else:
            color_bar = figures.plot_color_bar(self.visualizer.layers[layer_name].color_scale)
            self.legend.content = format_image_tag(color_bar, "Colour bar")

    def _update_lines(self) -> None:
        for handle in self.line_handles:
            handle.remove()
        self.line_handles = []
        if self.show_trajectory.value:
            positions = self.metadata.to_scene_coordinates(self.visualizer.frames.positions)
            self.line_handles.append(self.add_line("/trajectory/path", positions))
            self.line_handles.append(self.add_points("/trajectory/frames", positions, 0.015))
        if self.profile_endpoints:
            endpoints = self._to_scene_coordinates(np.array(self.profile_endpoints))
            self.line_handles.append(self.add_points("/profile/ends", endpoints, 0.03))
        if len(self.profile_endpoints) == 2:
            points = self._to_scene_coordinates(self.visualizer.compute_profile(*self.profile_endpoints).points)
            self.line_handles.append(self.add_line("/profile/line", points, color=_PROFILE_COLOR))

    def _to_scene_coordinates(self, points: Array) -> Array:
        """Convert (N, 3) surface points from metres relative to the grid's centre, and exaggerate their heights."""
        return self.metadata.to_scene_coordinates(points * (1, 1, self.exaggeration.value) + self._grid_center)

    def _to_terrain_frame(self, camera: Camera) -> Camera:
        position = camera.position * self.metadata.scene_unit + self.metadata.scene_origin - self._grid_center
        return replace(camera, position=position)
