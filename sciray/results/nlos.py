"""The result of a transient run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sciray import evaluation
from sciray.exports import surfaces
from sciray.exports.volumes import VolumeSource, convert_to_volume, resample_volume
from sciray.formats.nlos import hidden_scene
from sciray.instruments import NLOS, Instrument
from sciray.nlos.capture import Hidden
from sciray.options import reject_arguments


@dataclass(frozen=True)
class NlosResult:
    instrument: ClassVar[Instrument[Any, Any]] = NLOS
    surface_file_names: ClassVar[tuple[str, ...]] = surfaces.MESH_FILE_NAMES

    record: Hidden

    def write_default_files(self, directory: Path) -> None:
        hidden_scene.write_scene(directory, self.record)

    def compute_errors(self, truth_path: Path) -> dict[str, float]:
        return evaluation.score_hidden_scene(self.record, truth_path)

    def to_reconstruction(self, grid: None, quantity: str | None) -> Hidden:
        reject_arguments("on a hidden scene", quantity=quantity)
        return self.record

    def get_volume_source(self) -> VolumeSource:
        volume = convert_to_volume(self.record)
        return VolumeSource(["brightness"], volume.grid, lambda _, grid: resample_volume(volume, grid))

    def create_surface(self, level: float | None, cell_count: int | None) -> surfaces.Surface:
        reject_arguments("on a hidden scene", level=level, cells=cell_count)
        return surfaces.triangulate_depth_map(self.record)
