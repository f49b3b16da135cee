"""The viewer's panel without a server or a browser, for timing and checking its images."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

from sciray.host.viewer.panel import Panel


def _create_mock_control(label: str, *arguments: Any, **_: Any) -> Any:
    """The last argument is a slider's or a checkbox's initial value, or a dropdown's options."""
    options = arguments[-1] if isinstance(arguments[-1], tuple | list) else arguments[-1:]
    return mock.Mock(label=label, options=options, value=options[0])


def create_headless_panel(pipeline: Any) -> Panel:
    server, model = mock.Mock(), pipeline.model
    server.gui.add_slider = server.gui.add_checkbox = server.gui.add_dropdown = _create_mock_control
    visualizer = model.create_visualizer(pipeline.datamanager)
    return model.panel_type(server, model.metadata, visualizer, lambda control, *_: control)


def iterate_display_modes(panel: Panel) -> Iterator[str]:
    """Select each option of the panel's "Show" dropdown in turn, and yield its name."""
    dropdown = next(control for control in vars(panel).values() if getattr(control, "label", None) == "Show")
    for name in dropdown.options:
        dropdown.value = name
        panel.set_visualizer(panel.visualizer)
        yield name
