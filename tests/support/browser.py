"""Runs the viewer in a subprocess, and drives its page in headless Chromium."""

import io
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

_VIEWPORT = {"width": 1000, "height": 640}
_CANVAS_REGION = {"x": 0, "y": 0, "width": 600, "height": 640}
"""The part of the viewport that the controls do not cover."""
_CHROMIUM_FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.2)
    return result


def find_script(name):
    """Return the path of a console script, preferring that of this interpreter's environment."""
    return shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve_viewer(command, *options):
    """Run `command`, and yield the addresses that it listens on."""
    arguments = [find_script(command), *options, "--viewer.websocket-port-default", find_free_port()]
    process = psutil.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL)

    def list_addresses():
        assert process.poll() is None, f"{command} exited with status {process.returncode}"
        return [connection.laddr for connection in process.net_connections() if connection.status == "LISTEN"]

    try:
        yield wait_until(list_addresses)
    finally:
        process.kill()
        process.wait()


class Page:
    """The viewer's page. It records the URLs that it requests, and violations of its content security policy."""

    def __init__(self, page, port):
        self.page = page
        self.requested_urls = []
        self.policy_violations = []
        page.on("request", lambda request: self.requested_urls.append(request.url))
        page.on("websocket", lambda connection: self.requested_urls.append(connection.url))
        page.on("console", self._record_policy_violation)
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_text("Click to measure").wait_for(timeout=120_000)

    def take_screenshot(self):
        """Return the canvas as (rows, columns, 3) values from 0 to 255."""
        return np.asarray(Image.open(io.BytesIO(self.page.screenshot(clip=_CANVAS_REGION))).convert("RGB"), float)

    def wait_for_stable_image(self):
        """Return the first screenshot that is not blank and that matches the previous one."""
        previous = self.take_screenshot()
        while True:
            current = self.take_screenshot()
            is_blank = (current > 60).mean() < 0.01
            if not is_blank and np.abs(current - previous).mean() <= 0.05:
                return current
            previous = current

    @contextmanager
    def assert_image_changes(self, min_mean_difference=0.5):
        before = self.wait_for_stable_image()
        yield
        wait_until(lambda: np.abs(self.take_screenshot() - before).mean() > min_mean_difference, 40)

    def select_option(self, label, option):
        self._locate_inputs(label).first.click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def set_slider(self, label, value):
        self._locate_inputs(label, "input:visible").last.fill(str(value))

    def toggle_checkbox(self, label):
        self._locate_inputs(label).click()

    def click_canvas(self, x, y):
        self.page.mouse.click(x, y)

    def get_image_source(self, description):
        return self.page.get_by_alt_text(description).get_attribute("src")

    def wait_for_text(self, text):
        self.page.get_by_text(text).first.wait_for(timeout=60_000)

    def _locate_inputs(self, label, selector="input"):
        return self.page.locator(f"xpath=//label[text()='{label}']/ancestor::div[.//input][1]").locator(selector)

    def _record_policy_violation(self, message):
        if "Content Security" in message.text:
            self.policy_violations.append(message.text)


@contextmanager
def open_page(port):
    """Yield the viewer's `Page`, and afterwards assert that it requested nothing from another host."""
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)
        page = Page(browser.new_page(viewport=_VIEWPORT), port)
        yield page
        local_prefixes = (f"http://127.0.0.1:{port}/", f"ws://127.0.0.1:{port}", "data:", "blob:")
        assert [url for url in page.requested_urls if not url.startswith(local_prefixes)] == []
        assert page.policy_violations == []
