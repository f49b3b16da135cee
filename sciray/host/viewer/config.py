"""The viewer's settings and its address."""

import socket
from dataclasses import dataclass

from nerfstudio.configs.base_config import ViewerConfig
from tyro.conf import Suppress

from sciray.errors import UserError

LOOPBACK = "127.0.0.1"


@dataclass
class ScirayViewerConfig(ViewerConfig):
    """Configuration of the viewer."""

    websocket_host: str = LOOPBACK
    """The address that the server listens on."""
    quit_on_train_completion: bool = True
    """Exit when training has finished. Otherwise the viewer stays open."""
    jpeg_quality: int = 90
    """JPEG quality of the image while the camera is still, from 1 to 100."""
    # The panels draw their own images and cameras.
    relative_log_filename: Suppress[str] = "viewer_log_filename.txt"
    num_rays_per_chunk: Suppress[int] = 32768
    max_num_display_images: Suppress[int] = 512
    camera_frustum_scale: Suppress[float] = 0.1
    default_composite_depth: Suppress[bool] = True


def set_default_host_to_loopback() -> None:
    """Change Nerfstudio's default of all interfaces, with which ns-viewer overwrites a run's viewer settings."""
    ViewerConfig.__dataclass_fields__["websocket_host"].default = LOOPBACK


def find_free_port(default_port: int | None = None) -> int:
    """Return `default_port` if it is free, else any free port. Nerfstudio's search binds every interface."""
    try:
        return _bind_port(LOOPBACK, default_port or 0)
    except OSError:
        return _bind_port(LOOPBACK, 0)


def check_viewer_port(config: ViewerConfig) -> None:
    """Raise a `UserError` if the explicit `websocket_port` cannot be bound: viser would take the next port."""
    try:
        _bind_port(config.websocket_host, config.websocket_port or 0)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"the viewer cannot listen on --viewer.websocket-host {config.websocket_host} with "
            f"--viewer.websocket-port {config.websocket_port}: {error}. Omit the port to use a free one."
        ) from None


def _bind_port(host: str, port: int) -> int:
    """Bind and release `port`, or any free one for 0, and return its number."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))
        return probe.getsockname()[1]
