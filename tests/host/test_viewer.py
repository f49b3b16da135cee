"""Each method's viewer in a browser. Every page is also checked for requests to other hosts."""

import http.client
import shutil
from unittest import mock

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.browser import find_free_port, open_page, serve_viewer, wait_until
from tests.support.commands import SMALL_GHNAF_OPTIONS

RUN_NAME = "run {1+1} <b>"
"""It is shown in Markdown, where it must not be evaluated."""
RESIDUAL_FIGURE = "Measured, predicted and residual"


def serve_run(config_path, tmp_path):
    """Start ns-viewer on a copy of the run, because it writes into the run's directory."""
    directory = shutil.copytree(config_path.parent, tmp_path / RUN_NAME)
    return serve_viewer("ns-viewer", "--load-config", directory / "config.yml")


def test_the_ghnaf_panel_updates_during_training(scan_dir, tmp_path):
    options = "--data", scan_dir, "--output-dir", tmp_path, *SMALL_GHNAF_OPTIONS, "--max-num-iterations", 100_000
    with serve_viewer("ns-train", "ghnaf", *options) as addresses, open_page(addresses[0].port) as page:
        assert [address.ip for address in addresses] == ["127.0.0.1"]
        initial_figure = page.get_image_source(RESIDUAL_FIGURE)
        wait_until(lambda: page.get_image_source(RESIDUAL_FIGURE) != initial_figure)
        page.page.get_by_text("Pause Training").click()
        for label, option in (("Show", "Slices"), ("Quantity", "Uncertainty"), ("Quantity", "Attention level")):
            with page.assert_image_changes():
                page.select_option(label, option)
        assert page.page.locator(".tabler-icon-share").count() == 0


def test_the_xgaussian_panel_renders_measures_and_exports(gaussian_run, tmp_path):
    with serve_run(gaussian_run, tmp_path) as addresses, open_page(addresses[0].port) as page:
        assert [address.ip for address in addresses] == ["127.0.0.1"]
        for mode in ("Maximum intensity", "Surface", "Slices"):
            with page.assert_image_changes():
                page.select_option("Show", mode)
        for label, value in (("Slice height, %", 75), ("Window, %", 40)):
            with page.assert_image_changes():
                page.set_slider(label, value)
        initial_figure = page.get_image_source(RESIDUAL_FIGURE)
        page.set_slider("View", 7)
        wait_until(lambda: page.get_image_source(RESIDUAL_FIGURE) != initial_figure)
        page.toggle_checkbox("Click to measure")
        page.wait_for_text("Reads the position")
        page.click_canvas(300, 330)
        page.wait_for_text("At x, y, z")
        with page.assert_image_changes():
            page.toggle_checkbox("FDK beside ours")
        page.page.get_by_role("tab", name="Export").click()
        page.page.get_by_text("Export the result").click()
        page.wait_for_text(RUN_NAME)
        assert len(list(tmp_path.glob("*/export-*/volume.nii.gz"))) == 1


def test_the_trinlos_panel_shows_the_transient_of_a_wall_point(hidden_run, tmp_path):
    with serve_run(hidden_run, tmp_path) as addresses, open_page(addresses[0].port) as page:
        with page.assert_image_changes():
            page.select_option("Show", "Side by side")
        with page.assert_image_changes(0.2):
            page.set_slider("Time, ns", 5.5)
        initial_figure = page.get_image_source("Transient")
        page.toggle_checkbox("Click to measure")
        page.wait_for_text("On the wall, shows")
        page.click_canvas(220, 300)
        page.wait_for_text("On the wall at")
        assert page.get_image_source("Transient") != initial_figure


def test_the_planetary_panel_relights_the_terrain_and_plots_a_profile(terrain_run, tmp_path):
    with serve_run(terrain_run, tmp_path) as addresses, open_page(addresses[0].port) as page:
        for label, value in (("Sun elevation", 8), ("Exaggeration", 4)):
            with page.assert_image_changes():
                page.set_slider(label, value)
        with page.assert_image_changes():
            page.select_option("Show", "Height")
        assert page.get_image_source("Colour bar")
        page.toggle_checkbox("Click to measure")
        page.wait_for_text("Two clicks")
        page.click_canvas(250, 380)
        page.wait_for_text("Click again")
        page.click_canvas(380, 340)
        assert page.get_image_source("Profile")


def test_the_server_accepts_only_local_same_origin_requests(run, tmp_path):
    from nerfstudio.configs.base_config import ViewerConfig
    from viser import _messages

    from sciray.host.runs import open_run
    from sciray.host.viewer.server import Viewer

    (tmp_path / "private.txt").write_text("private")
    port = find_free_port()
    config = ViewerConfig(websocket_host="127.0.0.1", websocket_port=port)
    with mock.patch("viser.GuiApi.configure_theme") as configure_theme:
        viewer = Viewer(config, tmp_path / "log.txt", tmp_path, open_run(run)[1])
    # A page that is already open goes blank if a second theme removes its title bar.
    configure_theme.assert_called_once()
    # A client may connect before the panel exists.
    viewer.handle_new_client(mock.Mock())
    server = viewer.viser_server

    def get_status(path, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status

    try:
        assert get_status("/") == get_status("/logo.svg") == 200
        assert get_status("/.." * 20 + f"{tmp_path}/private.txt") == 403
        assert get_status("/", Host="other.example") == 403
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws://127.0.0.1:{port}", origin="http://other.example", proxy=None)
        with mock.patch("viser._viser.ViserTunnel") as tunnel:
            server._websock_server._handle_incoming_message(0, _messages.ShareUrlRequest())
        assert not tunnel.called
    finally:
        server.stop()
