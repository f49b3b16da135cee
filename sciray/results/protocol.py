"""What the exports, `ns-eval`, the viewer and `sciray.load` need of a run's result."""

from pathlib import Path
from typing import Any, ClassVar, Protocol

from sciray.exports.dem import Dem
from sciray.exports.surfaces import Surface
from sciray.exports.volumes import VolumeSource
from sciray.instruments import Instrument
from sciray.nlos.capture import Hidden
from sciray.xray.grid import Volume

type Reconstruction = Volume | Hidden | Dem


class Result[RecordT](Protocol):
    """An adapter around a record. The records lie below the file formats, so they cannot implement it themselves.

    An argument that has no effect on the kind of result raises UserError unless it is None.
    """

    instrument: ClassVar[Instrument[Any, Any]]
    surface_file_names: ClassVar[tuple[str, ...]]

    @property
    def record(self) -> RecordT: ...

    def write_default_files(self, directory: Path) -> None:
        """Write what the method's main export writes with no options."""

    def compute_errors(self, truth_path: Path) -> dict[str, float]:
        """Return the metrics against the ground truth at `truth_path`, by their keys in the output of `ns-eval`."""

    def to_reconstruction(self, grid: Any, quantity: str | None) -> Reconstruction:
        """Return what `sciray.load` returns, on `grid`, which has the instrument's grid type, or on the default."""

    def get_volume_source(self) -> VolumeSource:
        """Raise UserError if the result has no volume."""

    def create_surface(self, level: float | None, cell_count: int | None) -> Surface:
        """Return a mesh of the isosurface at `level`, with `cell_count` cells along its longest side."""
