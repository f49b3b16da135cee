"""The viewer's controls for a CT run."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from viser import ViserServer

from sciray.host.viewer.panel import VISER_SCALE, ControlWatcher, Panel, format_image_tag
from sciray.host.xray.dataset import ScanMetadata
from sciray.metadata import format_value
from sciray.visualization import figures
from sciray.visualization.camera import Camera
from sciray.visualization.figures import ColorScale
from sciray.visualization.xray import ATTENUATION, FDK, DisplayMode, DisplaySettings, XrayVisualizer
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array

_PARALLEL_SOURCE_DISTANCE = 2.5
"""From the detector's centre to where a parallel beam's source and detector are drawn, in scene units."""
_INITIAL_CAMERA_OFFSET = (0.62, 0.74, 0.42)
"""From the grid's centre, in units of its longest side."""
_MAXIMUM_INTENSITY_HEADROOM = 1.3
"""Factor on the colour scale's upper limit, since a ray's maximum exceeds most voxels."""
_BEAM_EDGE_COLOR = (110, 95, 60)
_FDK_LABEL = "FDK beside ours"


class VolumePanel(Panel[XrayVisualizer, ScanMetadata]):
    """Shows projections, slices or an isosurface, the scanner's trajectory, and one view's residual."""

    click_hint = "Reads the position and the value on a slice, on the surface, or at the ray's maximum."

    def __init__(
        self, server: ViserServer, metadata: ScanMetadata, visualizer: XrayVisualizer, watch_control: ControlWatcher
    ) -> None:
        super().__init__(server, metadata, visualizer, watch_control)
        gui = self.gui
        modes = get_args(DisplayMode) if visualizer.volumes else ("X-ray",)
        quantities = list(visualizer.volumes) or [ATTENUATION]
        self.mode = watch_control(gui.add_dropdown("Show", modes), self._update_legend)
        self.quantity = watch_control(gui.add_dropdown("Quantity", quantities), self._update_legend)
        self.level = watch_control(
            gui.add_slider("Level, %", 0, 150, 1, 50, hint="The centre of the window, and the isosurface's value"),
            self._update_legend,
        )
        self.window = watch_control(gui.add_slider("Window, %", 2, 200, 1, 100), self._update_legend)
        self.slices = [
            watch_control(gui.add_slider(f"Slice {axis}, %", 0, 100, 0.2, 50)) for axis in ("x", "y", "height")
        ]
        self.shows_fdk = watch_control(
            gui.add_checkbox(_FDK_LABEL, False, disabled=not visualizer.has_fdk), self._update_scanner
        )
        self.legend = gui.add_markdown("")
        self.shows_scanner = watch_control(gui.add_checkbox("Orbit and detector", True), self._update_scanner)
        self.view = watch_control(
            gui.add_slider("View", 0, len(visualizer.scan.geometry) - 1, 1, 0),
            self._update_scanner,
            self._update_residual_figure,
        )
        self.residual = gui.add_markdown("")
        self.scanner_handles: list[Any] = []
        self._update_legend()
        self._update_scanner()
        self._update_residual_figure()

    def get_initial_view(self) -> tuple[Array, Array]:
        corners = self.metadata.scene_frame.to_indices(self.visualizer.grid.corners)
        center, longest_side = corners.mean(0), np.ptp(corners, axis=0).max()
        return center + longest_side * np.array(_INITIAL_CAMERA_OFFSET), center

    def set_visualizer(self, visualizer: XrayVisualizer) -> None:
        self.visualizer = visualizer.with_cached_fdk(self.visualizer)
        self._update_legend()
        self._update_residual_figure()

    def render_image(self, camera: Camera) -> NDArray[np.uint8]:
        visualizer, settings = self.visualizer, self._get_display_settings()
        if not self.shows_fdk.value:
            return visualizer.render_image(self._to_scan_geometry(camera), settings)
        view = self._to_scan_geometry(camera.halve_width())
        fdk_settings = replace(settings, quantity=FDK)
        if settings.mode != "X-ray" and settings.quantity != ATTENUATION:
            fdk_settings = replace(fdk_settings, color_scale=visualizer.color_scales[FDK])
        fdk_image = figures.add_caption(visualizer.render_image(view, fdk_settings), FDK)
        result_image = figures.add_caption(visualizer.render_image(view, settings), "Ours")
        return np.hstack([fdk_image, result_image])

    def handle_click(self, ray: Camera) -> str:
        if self.shows_fdk.value:
            return f"Turn off *{_FDK_LABEL}* to measure."
        visualizer, settings, view = self.visualizer, self._get_display_settings(), self._to_scan_geometry(ray)
        label, unit = settings.color_scale.label, visualizer.scan.unit
        if settings.mode == "X-ray":
            lines = [f"{label}: **{float(visualizer.render_projection(view)):.4g}**"]
            if not visualizer.volumes:
                return lines[0]
            hit = visualizer.pick_point(view, replace(settings, mode="Maximum intensity", quantity=ATTENUATION))
            if hit is not None:
                lines.append(f"Maximum along the ray: **{hit.value:.4g}** 1/{unit}")
        else:
            hit = visualizer.pick_point(view, settings)
            lines = [] if hit is None else [f"{label}: **{hit.value:.4g}**"]
        if hit is None:
            return "The ray hits nothing."
        self.add_points("/clicked", self.metadata.scene_frame.to_indices(hit.position[None]), 0.025)
        return "  \n".join([*lines, f"At x, y, z = {format_value(hit.position, 4)} {unit}"])

    def _to_scan_geometry(self, camera: Camera) -> Geometry:
        scene_frame = self.metadata.scene_frame
        return camera.to_geometry().apply_transform(scene_frame.steps.T, scene_frame.origin)

    def _get_display_settings(self) -> DisplaySettings:
        slice_fractions = tuple(slider.value / 100 for slider in self.slices)
        return DisplaySettings(self.mode.value, self.quantity.value, self._compute_color_scale(), slice_fractions)

    def _compute_color_scale(self) -> ColorScale:
        """Return the part of the full scale that the window and level sliders select."""
        if self.mode.value == "X-ray":
            full_scale = self.visualizer.line_integral_scale
        else:
            full_scale = self.visualizer.color_scales[self.quantity.value]
        if self.mode.value == "Maximum intensity":
            full_scale = replace(full_scale, high=_MAXIMUM_INTENSITY_HEADROOM * full_scale.high)
        one_percent = (full_scale.high - full_scale.low) / 100
        center, half_width = full_scale.low + self.level.value * one_percent, self.window.value / 2 * one_percent
        return replace(full_scale, low=center - half_width, high=center + half_width)

    def _update_legend(self) -> None:
        """Show the controls and the legend that apply to the display mode."""
        settings = self._get_display_settings()
        self.quantity.visible = settings.mode != "X-ray"
        self.window.visible = settings.mode != "Surface"
        for slider in self.slices:
            slider.visible = settings.mode == "Slices"
        if settings.mode == "Surface":
            self.legend.content = f"{settings.color_scale.label}: the surface is at **{settings.isovalue:.4g}**"
        else:
            self.legend.content = format_image_tag(figures.plot_color_bar(settings.color_scale), "Colour bar")

    def _update_residual_figure(self) -> None:
        figure = self.visualizer.create_view_figure(self.view.value, inches=1.7)
        self.residual.content = format_image_tag(figure, "Measured, predicted and residual")

    def _update_scanner(self) -> None:
        for handle in self.scanner_handles:
            handle.remove()
        is_visible = self.shows_scanner.value and not self.shows_fdk.value
        self.scanner_handles = self._draw_scanner(self.view.value) if is_visible else []

    def _draw_scanner(self, view_index: int) -> list[Any]:
        """Add the source trajectory, and the detector and the beam's edges of one view. Return their handles."""
        scene_frame, geometry = self.metadata.scene_frame, self.visualizer.scan.geometry
        sources, centers = scene_frame.to_indices(geometry.sources), scene_frame.to_indices(geometry.centres)
        if geometry.parallel:
            source_offsets = _PARALLEL_SOURCE_DISTANCE * geometry.sources @ scene_frame.axes.T
            sources, centers = centers + source_offsets, centers - source_offsets
        pixel_steps = np.array([geometry.row_steps[view_index], geometry.column_steps[view_index]])
        corner_pixels = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]]) * geometry.shape / 2
        corner_offsets = corner_pixels @ pixel_steps @ np.linalg.inv(scene_frame.steps)
        corners = centers[view_index] + corner_offsets
        orbit = geometry.orbit
        handles = [
            self.add_line("/scanner/orbit", sources[np.argsort(orbit.arc.angles)], closed=orbit.is_full_circle),
            self.add_points("/scanner/sources", sources, 0.05),
            self.add_line("/scanner/detector", corners, closed=True),
        ]
        for index, (corner, offset) in enumerate(zip(corners, corner_offsets, strict=True)):
            origin = sources[view_index] + offset if geometry.parallel else sources[view_index]
            handles.append(self.add_line(f"/scanner/ray{index}", np.array([origin, corner]), color=_BEAM_EDGE_COLOR))
        label_position = corners[np.argmax(corners[:, 2])] * VISER_SCALE
        handles.append(self.scene.add_label("/scanner/label", f"Detector, view {view_index}", position=label_position))
        return handles
