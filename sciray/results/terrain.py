"""The result of a terrain run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sciray import evaluation
from sciray.errors import UserError
from sciray.exports import dem, surfaces
from sciray.exports.volumes import VolumeSource
from sciray.formats.terrain import wavefront
from sciray.formats.terrain.geotiff import MapGrid
from sciray.instruments import TERRAIN, Instrument
from sciray.options import reject_arguments
from sciray.terrain import maps
from sciray.terrain.terrain import Terrain


@dataclass(frozen=True)
class TerrainResult:
    instrument: ClassVar[Instrument[Any, Any]] = TERRAIN
    surface_file_names: ClassVar[tuple[str, ...]] = wavefront.FILE_NAMES

    record: Terrain

    def write_default_files(self, directory: Path) -> None:
        write_all_layers(directory, self.record, dem.plan_map_grid(self.record))

    def compute_errors(self, truth_path: Path) -> dict[str, float]:
        return evaluation.score_terrain(self.record, truth_path)

    def to_reconstruction(self, grid: MapGrid | None, quantity: str | None) -> dem.Dem:
        reject_arguments("on a terrain", quantity=quantity)
        return dem.sample_dem(self.record, grid or dem.plan_map_grid(self.record))

    def get_volume_source(self) -> VolumeSource:
        raise UserError("a terrain has no volume. Use `ns-export dem`.")

    def create_surface(self, level: float | None, cell_count: int | None) -> surfaces.Surface:
        reject_arguments("on a terrain", level=level)
        return surfaces.triangulate_terrain(self.record, cell_count)


def write_all_layers(directory: Path, terrain: Terrain, grid: MapGrid) -> list[str]:
    """Write one GeoTIFF for each layer that `terrain` has, and return their names."""
    paths = {name: directory / f"{name}.tif" for name in maps.count_layer_bands(terrain)}
    dem.write_terrain_layers(terrain, grid, paths)
    return [path.name for path in paths.values()]
