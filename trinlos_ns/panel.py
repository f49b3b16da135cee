"""The viewer's panel for a hidden scene. The browser draws it as a point cloud, so the background image is black."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from viser import ViserServer

from dataparsers.transient_dataset import get_scene_unit
from sciray.host.viewer.panel import VISER_SCALE, ControlWatcher, Panel, aim_camera, format_image_tag
from sciray.nlos.capture import Array
from sciray.visualization import figures
from sciray.visualization.camera import Camera
from sciray.visualization.figures import ColorScale
from sciray.visualization.nlos import NETWORK_LABEL, NlosVisualizer

_SIDE_BY_SIDE = "Side by side"
_UPRIGHT_QUATERNION = (0.5**0.5, -(0.5**0.5), 0, 0)
"""Rotates an image into the wall's plane, with row 0 at the top."""
_SCENE_OFFSETS = (0, -1.3, 1.3)
"""The x offsets of the scenes that are shown side by side, in scene units. The wall is 2 wide."""


class NlosPanel(Panel[NlosVisualizer, None]):
    click_hint = "On the wall, shows the transient of that point."

    def __init__(
        self, server: ViserServer, metadata: None, visualizer: NlosVisualizer, watch_control: ControlWatcher
    ) -> None:
        super().__init__(server, metadata, visualizer, watch_control)
        self.wall = visualizer.preprocessed_capture.wall
        self.unit = get_scene_unit(self.wall)
        self.selected_point = self.wall.shape[0] // 2, self.wall.shape[1] // 2
        self.scene_handles: list[Any] = []

        solver_dropdown = self.gui.add_dropdown("Show", [*visualizer.solver_labels[::-1], _SIDE_BY_SIDE])
        self.solver_dropdown = watch_control(solver_dropdown, self._update_point_clouds, self._fit_camera)
        color_dropdown = self.gui.add_dropdown("Colour by", ["Depth", "Brightness"])
        self.color_dropdown = watch_control(color_dropdown, self._update_point_clouds)
        self.color_bar = self.gui.add_markdown("")
        self.comparison_plot = self.gui.add_markdown("")
        self.time_slider = watch_control(self._add_time_slider(), self._update_wall_image, self._plot_histogram)
        self.histogram_plot = self.gui.add_markdown("")

        self._add_wall_frame()
        self._update_wall_image()
        self._plot_histogram()
        self.set_visualizer(visualizer)

    def get_initial_view(self) -> tuple[Array, Array]:
        return np.array([1.25, -1.55, 0.5]), np.array([0.1, 0.5 * self._center_depth, 0])

    def set_visualizer(self, visualizer: NlosVisualizer) -> None:
        self.visualizer = visualizer.with_cache_from(self.visualizer)
        comparison = self.visualizer.plot_comparison(inches=1.7)
        self.comparison_plot.content = format_image_tag(comparison, "The solvers side by side")
        self._update_point_clouds()

    def render_image(self, camera: Camera) -> NDArray[np.uint8]:
        return np.zeros((*camera.shape, 3), np.uint8)

    def handle_click(self, ray: Camera) -> str:
        direction = ray.rotation[:, 2]
        intersection = (ray.position - direction * ray.position[1] / direction[1]) * self.unit
        x, y = self.wall.centre[0] + intersection[0], self.wall.centre[1] + intersection[2]
        row_distances, column_distances = np.abs(self.wall.y - y), np.abs(self.wall.x - x)
        is_behind_camera = direction[1] * ray.position[1] > 0
        if is_behind_camera or max(row_distances.min(), column_distances.min()) > self.wall.mean_pitch:
            return "That is not on the wall."
        self.selected_point = int(row_distances.argmin()), int(column_distances.argmin())
        self._plot_histogram()
        depth = self.visualizer.result.depth[self.selected_point]
        description = f"The depth there is **{depth:.3f} m**." if np.isfinite(depth) else "No surface was found there."
        return f"On the wall at x {x:.3f}, y {y:.3f} m.  \n{description}"

    @property
    def _center_depth(self) -> float:
        """The depth of the result's central slice, in scene units."""
        return self.visualizer.result.slices.center / self.unit

    @property
    def _wall_extent(self) -> Array:
        """The wall's height and width, in scene units."""
        return np.multiply(self.wall.shape, self.wall.pitch) / self.unit

    def _to_scene_frame(self, points: Array) -> Array:
        """Convert (N, 3) points in metres to Nerfstudio's scene."""
        return (points - (*self.wall.centre, 0))[:, [0, 2, 1]] / self.unit

    def _add_time_slider(self) -> Any:
        times = self.visualizer.bin_times_ns
        peak_bin = self.visualizer.preprocessed_capture.counts.sum((0, 1)).argmax()
        start, end, peak = (round(float(times[index]), 2) for index in (0, -1, peak_bin))
        return self.gui.add_slider("Time, ns", start, end, 0.01, peak, hint="The wall shows the counts at this time")

    def _add_wall_frame(self) -> None:
        half_height, half_width = self._wall_extent / 2
        corners = np.array([[-1.0, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1]]) * (half_width, 0, half_height)
        self.add_line("/wall/frame", corners, closed=True)
        self.scene.add_label("/wall/label", f"Wall, {self.wall.size:.2f} m", position=(0, 0, half_height * VISER_SCALE))

    def _fit_camera(self) -> None:
        """Move every client's camera back, so that all side-by-side scenes are in view."""
        if self.solver_dropdown.value == _SIDE_BY_SIDE:
            depth = self._center_depth
            for client in self.get_clients().values():
                aim_camera(client, np.array([0.3, depth - 3.6, 0.8]), np.array([0, depth, 0]))

    def _update_point_clouds(self) -> None:
        for handle in self.scene_handles:
            handle.remove()
        self.scene_handles = []
        depth_scale = self.visualizer.depth_scale if self.color_dropdown.value == "Depth" else None
        if depth_scale is None:
            self.color_bar.content = ""
        else:
            self.color_bar.content = format_image_tag(figures.plot_color_bar(depth_scale), "Colour bar")
        selection = self.solver_dropdown.value
        labels = self.visualizer.solver_labels[::-1] if selection == _SIDE_BY_SIDE else [selection]
        for index, label in enumerate(labels):
            self._add_point_cloud(index, label, depth_scale, has_label=selection != NETWORK_LABEL)

    def _add_point_cloud(self, index: int, label: str, depth_scale: ColorScale | None, *, has_label: bool) -> None:
        scene = self.visualizer.get_scene(label)
        points, brightness = scene.points()
        hues = np.ones(3) if depth_scale is None else depth_scale.apply_colormap(torch.as_tensor(points[:, 2])).numpy()
        colors = (255 * hues * (0.15 + 0.85 * brightness[:, None])).astype(np.uint8)
        offset = np.array([_SCENE_OFFSETS[index], 0, 0])
        positions = (self._to_scene_frame(points) + offset) * VISER_SCALE
        point_size = 1.1 * scene.wall.mean_pitch / self.unit * VISER_SCALE
        self.scene_handles.append(self.scene.add_point_cloud(f"/hidden/{index}", positions, colors, point_size))
        if has_label:
            position = (np.array([0, scene.slices.center / self.unit, -0.65]) + offset) * VISER_SCALE
            self.scene_handles.append(self.scene.add_label(f"/hidden/label{index}", label, position=position))

    def _update_wall_image(self) -> None:
        counts = self.visualizer.preprocessed_capture.counts
        bin_index = int(np.abs(self.visualizer.bin_times_ns - self.time_slider.value).argmin())
        frame = torch.as_tensor(counts[..., max(bin_index - 1, 0) : bin_index + 2].mean(2))
        scale = ColorScale.from_values("", counts, "magma")
        # The wall is translucent, so that the hidden scene stays visible.
        alpha = (0.15 + 0.5 * frame[..., None] / scale.high).clamp(0.15, 0.65)
        image = (255 * torch.cat([scale.apply_colormap(frame), alpha], 2)).byte().numpy()
        height, width = self._wall_extent * VISER_SCALE
        self.scene.add_image(
            "/wall/counts", image.repeat(4, 0).repeat(4, 1), width, height, "png", wxyz=_UPRIGHT_QUATERNION
        )

    def _plot_histogram(self) -> None:
        row, column = self.selected_point
        x, y = self.wall.x[column], self.wall.y[row]
        curves = {"": (self.visualizer.bin_times_ns, self.visualizer.preprocessed_capture.counts[row, column])}
        plot = figures.plot_curves(
            curves, f"Time, ns, at x {x:.2f}, y {y:.2f} m", "Counts", inches=3.8, marker_x=self.time_slider.value
        )
        self.histogram_plot.content = format_image_tag(plot, "Transient")
        # One marker on each side of the wall's image.
        markers = np.array([[x, y, -0.01 * self.unit], [x, y, 0.01 * self.unit]])
        self.add_points("/wall/point", self._to_scene_frame(markers), 0.05)
