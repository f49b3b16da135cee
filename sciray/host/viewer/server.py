"""Nerfstudio's viewer, with an instrument's panel instead of the controls for radiance fields."""

import re
import tarfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from typing import Any
from unittest import mock

import numpy as np
import torch
import viser
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.viewer import viewer as stock
from nerfstudio.viewer.control_panel import ControlPanel
from nerfstudio.viewer.render_state_machine import RenderStateMachine
from nerfstudio.viewer.utils import CameraState
from numpy.typing import NDArray
from viser._icons import ICONS_DIR

from sciray.errors import UserError
from sciray.files import stage_files
from sciray.host.lazy_module import require_initialized
from sciray.host.viewer.config import LOOPBACK, check_viewer_port, find_free_port
from sciray.host.viewer.panel import VISER_SCALE, Panel, aim_camera
from sciray.host.viewer.privacy import restrict_server
from sciray.results import wrap_result
from sciray.visualization.camera import Camera
from sciray.visualization.visualizer import Visualizer

_MOVING_RESOLUTION = 512
_STILL_RESOLUTION = 1280
"""Pixels along the longer side of the image, while the camera moves and while it is still."""
_MOVING_JPEG_QUALITY = 75
_OPENGL_TO_OPENCV_AXES = (1, -1, -1)
_MAX_REFRESH_TIME_FRACTION = 0.15
"""Of the training time, while a client is connected."""
_MIN_REFRESH_INTERVAL_SECONDS = 2.0
_RENDER_SECONDS = 0.3
"""The estimated cost of the image that follows a refresh. Another thread renders it."""


@contextmanager
def _cache_icon_archive() -> Iterator[None]:
    """Keep viser's icon archive open. It is otherwise indexed again for each button, which takes a second in all."""
    with (
        tarfile.open(ICONS_DIR / "tabler-icons.tar") as archive,
        mock.patch("viser._icons.tarfile", open=lambda _: nullcontext(archive)),
    ):
        yield


def _escape_markdown(text: str) -> str:
    """Escape `text` for viser's client, which evaluates Markdown as MDX, where braces are code."""
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};", text)


class _PanelRenderer(RenderStateMachine):
    """Renders the panel's image for one client. The stock adaptive resolution drops to a few pixels on a CPU."""

    viewer: "Viewer"

    def _render_img(self, camera_state: CameraState) -> NDArray[np.uint8]:
        resolution = _STILL_RESOLUTION if self.state == "high" else _MOVING_RESOLUTION
        shape = round(resolution / max(camera_state.aspect, 1)), round(resolution * min(camera_state.aspect, 1))
        pose = camera_state.c2w.numpy()
        camera = Camera(pose[:, 3], pose[:, :3] * _OPENGL_TO_OPENCV_AXES, camera_state.fov, shape)
        with self.viewer.lock_panel():
            return self.viewer.panel.render_image(camera)

    def _send_output_to_viewer(self, outputs: NDArray[np.uint8], static_render: bool = True) -> None:
        config = self.viewer.config
        jpeg_quality = config.jpeg_quality if static_render else _MOVING_JPEG_QUALITY
        self.client.scene.set_background_image(outputs, format=config.image_format, jpeg_quality=jpeg_quality)


class Viewer(stock.Viewer):
    """The viewer of a sciray run. The server starts before the model has a scene; `init_scene` adds the panel."""

    def __init__(self, config: ViewerConfig, *arguments: Any, share: bool = False, **options: Any) -> None:
        self._panel: Panel[Any, Any] | None = None
        self._panel_lock = threading.RLock()
        self._next_refresh_time = 0.0
        check_viewer_port(config)
        with (
            mock.patch.object(stock.viewer_utils, "get_free_port", find_free_port),
            restrict_server(is_local=config.websocket_host == LOOPBACK and not share),
            _cache_icon_archive(),
            mock.patch.multiple(stock, ControlPanel=self._add_control_tab, populate_export_tab=self._add_export_tab),
            # The search for custom controls evaluates every property, including those that need an initialised scene.
            mock.patch.object(stock, "parse_object", return_value=[]),
            # A client that has received the stock theme's title bar goes blank when it is removed.
            mock.patch("viser.GuiApi.configure_theme"),
        ):
            super().__init__(config, *arguments, share=share, **options)
        server = self.viser_server
        # Viser takes the next port if another process has bound this one since it was checked.
        self.viewer_info = [re.sub(r"(?<=:)\d+(?= |$)", str(server.get_port()), line) for line in self.viewer_info]
        if not share:
            server.request_share_url = lambda *_, **__: None
        server.gui.configure_theme(
            control_layout="collapsible",
            control_width="large",
            dark_mode=True,
            show_logo=False,
            show_share_button=share,
            brand_color=(255, 211, 105),
        )
        for handle in (self.hide_images, self.control_panel._crop_handle, server.scene.world_axes):
            handle.visible = False
        self.pause_train.visible = self.trainer is not None

    @property
    def panel(self) -> Panel[Any, Any]:
        return require_initialized(self._panel, "Viewer.panel")

    @contextmanager
    def lock_panel(self) -> Iterator[None]:
        """Give the calling thread exclusive use of the panel, with gradients disabled."""
        with self._panel_lock, torch.no_grad():
            yield

    def init_scene(self, *_: Any, **__: Any) -> None:
        """Create the panel. Nerfstudio calls this after the model has been initialised or loaded."""
        server, model = self.viser_server, self.pipeline.model
        with self._panel_container, self.lock_panel():
            hint = f"{model.panel_type.click_hint} The camera is locked while this is enabled."
            checkbox = server.gui.add_checkbox("Click to measure", False, hint=hint)
            readout = server.gui.add_markdown("")
            self._watch_control(checkbox, lambda: self._set_measuring(checkbox.value, readout))
            self._panel = model.panel_type(server, model.metadata, self._create_visualizer(), self._watch_control)
        self._export_button.disabled = False
        server.on_client_connect(self._initialize_client)

    def update_scene(self, step: int, num_rays_per_batch: int | None = None) -> None:
        """Refresh the panel between steps, at a limited rate. It renders from a snapshot, so no step blocks it."""
        self.step = step
        self.update_step(step + 1)
        start_time = time.monotonic()
        if self.trainer is None or not self.render_statemachines or start_time <= self._next_refresh_time:
            return
        self._refresh_panel()
        end_time = time.monotonic()
        interval = (end_time - start_time + _RENDER_SECONDS) / _MAX_REFRESH_TIME_FRACTION
        self._next_refresh_time = end_time + max(interval, _MIN_REFRESH_INTERVAL_SECONDS)

    def training_complete(self) -> None:
        self._refresh_panel()

    def handle_new_client(self, client: viser.ClientHandle) -> None:
        """Do nothing, since a page that is already open connects before the panel exists. See `init_scene`."""

    def handle_disconnect(self, client: viser.ClientHandle) -> None:
        if renderer := self.render_statemachines.pop(client.client_id, None):
            renderer.running = False

    def make_stats_markdown(self, step: int | None, res: str | None) -> str:
        return f"Step {step}"

    def _trigger_rerender(self) -> None:
        # The stock method fails on a client that has no renderer yet.
        if self.render_statemachines and set(self.viser_server.get_clients()) <= set(self.render_statemachines):
            super()._trigger_rerender()

    def _add_control_tab(self, server: viser.ViserServer, *arguments: Any, **options: Any) -> ControlPanel:
        """Add the panel's container. The stock controls are hidden, not omitted, because the Render tab reads them."""
        self._panel_container = server.gui.add_folder("Result")
        with server.gui.add_folder("", visible=False):
            return ControlPanel(server, *arguments, **options)

    def _add_export_tab(self, server: viser.ViserServer, *_: Any) -> None:
        self._export_button = server.gui.add_button("Export the result", disabled=True)
        self._export_status = server.gui.add_markdown(
            "It is written to the run's directory. `ns-export` has more formats and options."
        )
        self._watch_control(self._export_button, self._export_result)

    def _initialize_client(self, client: viser.ClientHandle) -> None:
        aim_camera(client, *self.panel.get_initial_view())
        with mock.patch.object(stock, "RenderStateMachine", _PanelRenderer):
            super().handle_new_client(client)

    def _create_visualizer(self) -> Visualizer[Any]:
        return self.pipeline.model.create_visualizer(self.pipeline.datamanager)

    def _refresh_panel(self) -> None:
        with self.lock_panel():
            self.panel.set_visualizer(self._create_visualizer())
        self._trigger_rerender()

    def _watch_control(self, control: Any, /, *actions: Callable[[], None]) -> Any:
        """Implement `ControlWatcher`."""
        latest_event = None

        def handle_event(event: viser.GuiEvent) -> None:
            nonlocal latest_event
            latest_event = event
            with self.lock_panel():
                # A dragged slider sends events faster than they are handled, so superseded ones are skipped.
                if event is latest_event:
                    for action in actions:
                        action()
            self._trigger_rerender()

        if isinstance(control, viser.GuiButtonHandle | viser.GuiButtonGroupHandle):
            control.on_click(handle_event)
        else:
            control.on_update(handle_event)
        return control

    def _set_measuring(self, is_enabled: bool, readout: viser.GuiMarkdownHandle) -> None:
        """Enable or disable clicks on the scene. `readout` shows their measurements."""
        scene = self.viser_server.scene
        if not is_enabled:
            readout.content = ""
            scene.remove_pointer_callback()
            return

        @scene.on_pointer_event("click")
        def handle_click(event: viser.ScenePointerEvent) -> None:
            origin = np.array(event.ray_origin) / VISER_SCALE
            ray = Camera.from_look_at(origin, origin + event.ray_direction, (1, 1))
            with self.lock_panel():
                readout.content = self.panel.handle_click(ray)

        # The hint invites a click, so it is sent after the message that enables clicks.
        readout.content = self.panel.click_hint

    def _export_result(self) -> None:
        directory = self.log_filename.parent / f"export-{datetime.now():%Y-%m-%d-%H%M%S}"
        self._export_status.content = "Exporting..."
        try:
            with stage_files(directory) as staging_directory:
                wrap_result(self.panel.visualizer.result).write_default_files(staging_directory)
            message = f"Wrote {', '.join(sorted(path.name for path in directory.iterdir()))} to {directory}"
        except (UserError, OSError) as error:
            message = f"The export failed: {error}"
        self._export_status.content = _escape_markdown(message)
