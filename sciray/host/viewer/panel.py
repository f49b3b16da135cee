"""The base class of each instrument's controls in the viewer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from viser import ClientHandle, ViserServer

from sciray.visualization.camera import Camera
from sciray.visualization.figures import to_data_url
from sciray.visualization.visualizer import Visualizer
from sciray.xray.grid import Array

VISER_SCALE = 10.0
"""Viser units per unit of Nerfstudio's scene."""
ACCENT_COLOR = (255, 190, 60)


class ControlWatcher(Protocol):
    """Registers `actions` to run, followed by a redraw, whenever `control` changes. Returns `control`."""

    def __call__(self, control: Any, /, *actions: Callable[[], None]) -> Any: ...


class Panel[VisualizerT: Visualizer[Any], MetadataT](ABC):
    """The controls, scene objects and background image of one instrument.

    The viewer holds a lock while it calls a method or an action. Positions are in Nerfstudio's scene units.
    `MetadataT` is the type of the model's `metadata`.
    """

    click_hint: str
    """The sentence that tells the user what a click measures."""

    def __init__(
        self, server: ViserServer, metadata: MetadataT, visualizer: VisualizerT, watch_control: ControlWatcher
    ) -> None:
        self.gui = server.gui
        self.scene = server.scene
        self.get_clients = server.get_clients
        self.metadata = metadata
        self.visualizer = visualizer
        self.watch_control = watch_control

    @abstractmethod
    def get_initial_view(self) -> tuple[Array, Array]:
        """Return the (3,) position and look-at point of a new client's camera."""

    @abstractmethod
    def set_visualizer(self, visualizer: VisualizerT) -> None:
        """Show a later state of the run."""

    @abstractmethod
    def render_image(self, camera: Camera) -> NDArray[np.uint8]:
        """Return the (rows, columns, 3) image that is shown behind the scene's objects."""

    @abstractmethod
    def handle_click(self, ray: Camera) -> str:
        """Return Markdown that describes what `ray`, a camera with one pixel, hits."""

    def add_line(self, name: str, points: Array, *, closed: bool = False, color: tuple[int, ...] = ACCENT_COLOR) -> Any:
        """Add a polyline through the (N, 3) `points`, and return its handle."""
        # Viser 0.2.7 has no polyline. A spline with one segment per pair of points is equivalent.
        return self.scene.add_spline_catmull_rom(
            name,
            points * VISER_SCALE,
            curve_type="catmullrom",
            tension=0,
            closed=closed,
            line_width=3,
            color=color,
            segments=len(points) if closed else len(points) - 1,
        )

    def add_points(self, name: str, points: Array, size: float) -> Any:
        """Add round markers at the (N, 3) `points`, and return their handle."""
        return self.scene.add_point_cloud(name, points * VISER_SCALE, ACCENT_COLOR, size * VISER_SCALE, "circle")


def aim_camera(client: ClientHandle, position: Array, target: Array) -> None:
    """Move the camera of `client` to `position`, facing `target`. Both are in scene units."""
    client.camera.position = position * VISER_SCALE
    client.camera.look_at = target * VISER_SCALE


def format_image_tag(png: bytes, description: str) -> str:
    """Return a full-width HTML image for `add_markdown`. Viser limits the width of Markdown images."""
    return f'<img alt="{description}" src="{to_data_url(png)}" width="100%" />'
