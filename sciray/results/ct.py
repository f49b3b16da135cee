"""The result of an X-ray run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sciray import evaluation
from sciray.errors import UserError
from sciray.exports import gaussians, surfaces
from sciray.exports.volumes import VolumeSource, write_default_volumes
from sciray.instruments import CT, Instrument
from sciray.xray import diagnostics
from sciray.xray.compositing import CompositedGaussians
from sciray.xray.gaussians import Gaussians
from sciray.xray.grid import Grid, Volume
from sciray.xray.result import XrayResult

GAUSSIANS_FILE_NAME = "gaussians.ply"


@dataclass(frozen=True)
class CtResult:
    instrument: ClassVar[Instrument[Any, Any]] = CT
    surface_file_names: ClassVar[tuple[str, ...]] = surfaces.MESH_FILE_NAMES

    record: XrayResult

    def write_default_files(self, directory: Path) -> None:
        if self.record.has_volume:
            write_default_volumes(directory, self.get_volume_source())
        else:
            gaussians.write_gaussians(directory / GAUSSIANS_FILE_NAME, get_gaussians(self.record), self.record.peak)

    def compute_errors(self, truth_path: Path) -> dict[str, float]:
        return evaluation.score_volume(self.record, truth_path)

    def to_reconstruction(self, grid: Grid | None, quantity: str | None) -> Volume:
        quantity, quantities = quantity or "attenuation", self.record.quantities
        if quantity not in quantities:
            raise UserError(f"this run has {' and '.join(quantities)}, not {quantity}.")
        return self.record.compute_volume(quantity, grid or diagnostics.create_default_grid(self.record.geometry))

    def get_volume_source(self) -> VolumeSource:
        geometry = self.record.geometry
        default_grid = diagnostics.create_default_grid(geometry)
        return VolumeSource(self.record.quantities, default_grid, self.record.create_lazy_volume, geometry.resolution)

    def create_surface(self, level: float | None, cell_count: int | None) -> surfaces.Surface:
        return surfaces.extract_isosurface(self.record, level, cell_count)


def get_gaussians(record: XrayResult) -> Gaussians | CompositedGaussians:
    """Raise UserError for a run that has a voxel grid instead."""
    if not isinstance(record.field, Gaussians | CompositedGaussians):
        raise UserError("this run has no Gaussians. Train `xgaussian`, or use `ns-export volume`.")
    return record.field
