"""`sciray.save`, and the reconstructions that carry their provenance to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from sciray.errors import UserError
from sciray.exports.dem import Dem
from sciray.files import check_overwrite
from sciray.formats import volumes
from sciray.formats.ct import converted as converted_scan
from sciray.formats.nlos import converted as converted_capture
from sciray.formats.nlos import hidden_scene
from sciray.formats.terrain import transforms
from sciray.instruments import Measurement
from sciray.nlos.capture import Capture, Hidden
from sciray.provenance import Provenance, stage_with_provenance
from sciray.results.protocol import Reconstruction
from sciray.terrain.descent import Descent
from sciray.xray.grid import Volume
from sciray.xray.scan import Scan

_COMMAND = "sciray.save"


@dataclass(frozen=True, eq=False)
class _WithProvenance:
    provenance: Provenance = field(kw_only=True, repr=False)


@dataclass(frozen=True, eq=False)
class VolumeWithProvenance(_WithProvenance, Volume):
    pass


@dataclass(frozen=True, eq=False)
class HiddenWithProvenance(_WithProvenance, Hidden):
    pass


@dataclass(frozen=True, eq=False)
class DemWithProvenance(_WithProvenance, Dem):
    pass


_SUBCLASSES: dict[type, Any] = {Volume: VolumeWithProvenance, Hidden: HiddenWithProvenance, Dem: DemWithProvenance}


def attach_provenance(reconstruction: Reconstruction, provenance: Provenance) -> Reconstruction:
    """Return a copy with the attribute `provenance`, which `dataclasses.replace` keeps and `save` records."""
    values = {member.name: getattr(reconstruction, member.name) for member in fields(reconstruction)}
    return _SUBCLASSES[type(reconstruction)](**values, provenance=provenance)


def save(
    value: Measurement | Reconstruction, path: str | Path, *, overwrite: bool = False, meaning: str | None = None
) -> None:
    """Write `value`, and record it in the provenance.json of its directory.

    Args:
        value: a measurement or a reconstruction.
        path: for a volume, a file whose suffix selects the format; for a scan or a capture, an .h5 file; else a
            directory.
        overwrite: replace files that exist.
        meaning: for the header of a volume whose values are not in 1/mm, such as "Hounsfield units".
    """
    writer_type = next((_WRITERS[base] for base in type(value).__mro__ if base in _WRITERS), None)
    if writer_type is None:
        type_names = ", ".join(value_type.__name__ for value_type in _WRITERS)
        raise UserError(f"`value` must be one of {type_names}, not {type(value).__name__}.")
    if meaning is not None and not writer_type.accepts_meaning:
        raise UserError(f"`meaning={meaning!r}` has no effect on anything but a Volume. Leave it out.")
    writer = writer_type(value, Path(path), meaning)
    writer.check_arguments()
    check_overwrite([writer.output_directory / name for name in writer.list_file_names()], overwrite=overwrite)
    with stage_with_provenance(writer.output_directory, writer.get_provenance()) as staging_directory:
        writer.write_files(staging_directory)


@dataclass(frozen=True)
class _Writer[Value]:
    """Saves one type. By default `path` is its only file."""

    is_directory: ClassVar[bool] = False
    accepts_meaning: ClassVar[bool] = False

    value: Value
    path: Path
    meaning: str | None

    @property
    def output_directory(self) -> Path:
        return self.path if self.is_directory else self.path.parent

    def check_arguments(self) -> None:
        """Raise UserError if `value` cannot be written to `path`."""

    def list_file_names(self) -> list[str]:
        return [self.path.name]

    def get_provenance(self) -> Provenance:
        return self.value.provenance if isinstance(self.value, _WithProvenance) else Provenance(_COMMAND)

    def write_files(self, directory: Path) -> None:
        raise NotImplementedError


class _MeasurementWriter[Value: (Scan, Capture, Descent)](_Writer[Value]):
    def check_arguments(self) -> None:
        if not self.is_directory and self.path.suffix != ".h5":
            raise UserError(f"a scan or a capture is saved as .h5, not as {self.path.name}.")

    def get_provenance(self) -> Provenance:
        return Provenance(_COMMAND, self.value.manifest, self.value.notes)


class _ScanWriter(_MeasurementWriter[Scan]):
    def write_files(self, directory: Path) -> None:
        converted_scan.write_scan(directory / self.path.name, self.value)


class _CaptureWriter(_MeasurementWriter[Capture]):
    def write_files(self, directory: Path) -> None:
        converted_capture.write_capture(directory / self.path.name, self.value)


class _DescentWriter(_MeasurementWriter[Descent]):
    is_directory = True

    @property
    def _image_names(self) -> tuple[str, ...]:
        return tuple(f"frame-{index:03d}.tif" for index in range(len(self.value.names)))

    def list_file_names(self) -> list[str]:
        return [transforms.NAME, *self._image_names]

    def write_files(self, directory: Path) -> None:
        transforms.write_descent(directory, replace(self.value, names=self._image_names), np.float32)


class _VolumeWriter(_Writer[Volume]):
    accepts_meaning = True

    def check_arguments(self) -> None:
        _check_shapes({"values": np.shape(self.value.values)}, "grid", self.value.grid.shape)

    def write_files(self, directory: Path) -> None:
        description = self.meaning or volumes.describe_values("values", self.value)
        volumes.write_volume(directory / self.path.name, self.value, description)


class _HiddenSceneWriter(_Writer[Hidden]):
    is_directory = True

    def check_arguments(self) -> None:
        shapes = {"intensity": np.shape(self.value.intensity), "depth": np.shape(self.value.depth)}
        _check_shapes(shapes, "wall", self.value.wall.shape)

    def list_file_names(self) -> list[str]:
        return list(hidden_scene.FILE_NAMES)

    def write_files(self, directory: Path) -> None:
        hidden_scene.write_scene(directory, self.value)


class _DemWriter(_Writer[Dem]):
    is_directory = True

    def check_arguments(self) -> None:
        shapes = {f"layers[{name!r}]": np.shape(layer)[-2:] for name, layer in self.value.layers.items()}
        _check_shapes(shapes, "grid", self.value.grid.shape)

    def list_file_names(self) -> list[str]:
        return [f"{name}.tif" for name in self.value.layers]

    def write_files(self, directory: Path) -> None:
        self.value.write_layers(directory)


_WRITERS: dict[type, type[_Writer[Any]]] = {
    Scan: _ScanWriter,
    Capture: _CaptureWriter,
    Descent: _DescentWriter,
    Volume: _VolumeWriter,
    Hidden: _HiddenSceneWriter,
    Dem: _DemWriter,
}


def _check_shapes(shapes: Mapping[str, tuple[int, ...]], grid_name: str, grid_shape: tuple[int, ...]) -> None:
    """A file's header comes from the grid and its contents from the arrays, so a mismatch would corrupt it."""
    for name, shape in shapes.items():
        if shape != tuple(grid_shape):
            raise UserError(f"{name}.shape is {shape}, but {grid_name}.shape is {tuple(grid_shape)}. They must match.")
