"""Renders a report as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from sciray.metadata import format_value
from sciray.visualization.figures import to_data_url


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    figures: Sequence[bytes] = ()
    """PNG files."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """It is shown as a table of names and values."""
    notes: Sequence[str] = ()
    is_collapsed: bool = False


def render_page(title: str, sections: Sequence[Section]) -> str:
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf8"), autoescape=True)
    return template.render(title=title, sections=sections, to_data_url=to_data_url, format_value=format_value)
