"""The interface between an instrument's figures and the viewer and the report."""

from typing import Protocol

from sciray.visualization.report import Section


class Visualizer[ResultT](Protocol):
    """A snapshot of a run's result, with the measurements that it was fitted to. Further training leaves it valid."""

    @property
    def result(self) -> ResultT: ...

    def create_sections(self) -> list[Section]:
        """Return the instrument's sections of the report. The first describes the input data."""
