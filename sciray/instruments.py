"""The table of instruments: how each kind of measurement is read, inspected and handed to a training run."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from sciray.errors import UserError
from sciray.formats import volumes
from sciray.formats.nlos.options import CaptureOptions
from sciray.formats.terrain import geotiff
from sciray.formats.terrain.geotiff import MapGrid
from sciray.inspection import Inspection, inspect_capture, inspect_descent, inspect_scan
from sciray.nlos.capture import Capture
from sciray.options import reject_options
from sciray.reading.captures import read_capture
from sciray.reading.descents import DescentOptions, read_descent
from sciray.reading.inputs import InputKind, InputOptions, identify_input_kind
from sciray.reading.scans import ScanOptions, read_scan
from sciray.terrain.descent import Descent
from sciray.xray import diagnostics
from sciray.xray.grid import Grid
from sciray.xray.scan import Scan

type Measurement = Scan | Capture | Descent


@dataclass(frozen=True, eq=False, kw_only=True)
class Instrument[MeasurementT, OptionsT]:
    name: str
    """Of its input in messages and help texts, such as "CT scan"."""
    measurement_type: type[MeasurementT]
    options_type: type[OptionsT]
    """The dataclass of its read options."""
    read_measurement: Callable[[Path, OptionsT], MeasurementT]
    inspect_input: Callable[[Path, OptionsT], Inspection]
    check_input: Callable[[Path, OptionsT], Inspection] | None = None
    """The inspection of `sciray inspect --check`, where there is one."""
    validate_measurement: Callable[[MeasurementT], list[str]] = lambda _: []
    """Checks a measurement that may have been built from arrays, and returns the warnings that no solver adds."""
    grid_type: type | None = None
    """Of its reconstructions. None if the measurement fixes the grid."""
    read_grid: Callable[[Path], Any] | None = None
    saved_name: str
    """The name under which a measurement is saved for training."""
    get_training_options: Callable[[MeasurementT], dict[str, Any]] = lambda _: {}
    """Returns the read options with which a training run reads that copy unchanged."""

    def reject_inapplicable_options(self, options: Any, path: Path) -> None:
        """Raise UserError if `options` sets a read option that only other instruments have."""
        own_names = {field.name for field in fields(self.options_type)}  # type: ignore[arg-type]
        other_names = [field.name for field in fields(InputOptions) if field.name not in own_names]
        reject_options(options, other_names, f"on {path}, which is a {self.name}")

    def resolve_grid(self, like: object) -> Any:
        """Return the grid of the reconstruction that `like` is or names. None selects the default."""
        if like is None:
            return None
        if self.grid_type is None or self.read_grid is None:
            raise UserError(f"`like` has no effect on the result of a {self.name}, whose grid is fixed. Leave it out.")
        if isinstance(like, str | Path):
            return self.read_grid(Path(like))
        if not isinstance(like, self.grid_type):
            raise UserError(
                f"`like` must be a {self.grid_type.__name__} or a file that has one, not a {type(like).__name__}."
            )
        return like


def _validate_scan(scan: Scan) -> list[str]:
    diagnostics.check_line_integrals(scan)
    return diagnostics.list_warnings(scan)


def _get_scan_training_options(scan: Scan) -> dict[str, Any]:
    """A scan was corrected when it was read, or was built from arrays and is meant as it is."""
    options: dict[str, Any] = {"calibrate": False, "normalize_flux": False}
    if scan.manifest.residuals:  # The consistency check has run on it.
        options |= {"allow_mismatch": True, "exclude_views": ()}
    return options


CT = Instrument(
    name="CT scan",
    measurement_type=Scan,
    options_type=ScanOptions,
    read_measurement=read_scan,
    inspect_input=inspect_scan,
    check_input=partial(inspect_scan, check_consistency=True),
    validate_measurement=_validate_scan,
    grid_type=Grid,
    read_grid=volumes.read_grid,
    saved_name="scan.h5",
    get_training_options=_get_scan_training_options,
)
NLOS = Instrument(
    name="transient capture",
    measurement_type=Capture,
    options_type=CaptureOptions,
    read_measurement=read_capture,
    inspect_input=inspect_capture,
    saved_name="capture.h5",
)
TERRAIN = Instrument(
    name="descent",
    measurement_type=Descent,
    options_type=DescentOptions,
    read_measurement=read_descent,
    inspect_input=inspect_descent,
    grid_type=MapGrid,
    read_grid=geotiff.read_grid,
    saved_name="descent",
)
INSTRUMENTS: dict[InputKind, Instrument[Any, Any]] = {"scan": CT, "capture": NLOS, "descent": TERRAIN}


def identify_instrument(path: Path, options: Any) -> Instrument[Any, Any]:
    """Return the instrument that wrote the file or directory `path`."""
    return INSTRUMENTS[identify_input_kind(path, options)]


def get_instrument(measurement: object) -> Instrument[Any, Any]:
    """Return the instrument of `measurement`, or raise UserError for any other object."""
    for instrument in INSTRUMENTS.values():
        if isinstance(measurement, instrument.measurement_type):
            return instrument
    raise UserError(f"a {type(measurement).__name__} is not a measurement. `sciray.read` returns one.")
