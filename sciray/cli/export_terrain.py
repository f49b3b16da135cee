"""`export dem`."""

import math
from dataclasses import dataclass
from pathlib import Path

from sciray.cli.export import ExportCommand
from sciray.errors import UserError
from sciray.formats.terrain import geotiff
from sciray.instruments import TERRAIN
from sciray.options import reject_options


@dataclass(kw_only=True)
class ExportDem(ExportCommand):
    """Export a terrain run as GeoTIFFs: height, albedo, orthoimage, hillshade, slope, uncertainty and view count."""

    like: Path | None = None
    """A raster whose grid and CRS to use."""
    resolution: float | None = None
    """Side of a pixel in metres. The default gives up to 2048 pixels a side."""
    radius: float | None = None
    """Half the side in metres of a square about the landing site. The default is all the observed ground."""
    crs: str | None = None
    """A code, a PROJ string or WKT. The default is stereographic, centred on the descent's origin."""

    @property
    def reference_path(self) -> Path | None:
        return self.like

    def execute_command(self) -> None:
        from sciray.exports import dem
        from sciray.results.terrain import write_all_layers
        from sciray.terrain import maps

        self._check_options()
        self.check_output_paths(*(f"{name}.tif" for name in maps.LAYER_UNITS))
        terrain = self.read_result(TERRAIN).record
        if self.like is None:
            grid = dem.plan_map_grid(terrain, self.radius, self.resolution, self.crs)
        else:
            grid = geotiff.read_grid(self.like)
        with self.stage_results() as directory:
            file_names = write_all_layers(directory, terrain, grid)

        pixel_size = dem.compute_pixel_size(terrain, grid)
        frame = "in local metres" if grid.crs is None else "georeferenced"
        print(f"{self.output_dir}: {grid.shape[1]}x{grid.shape[0]} pixels of {pixel_size:.4g} m, {frame}")
        print("  " + ", ".join(file_names))
        solved_grid = terrain.height_map.grid
        if self.like is None and self.resolution is None and pixel_size > 2 * solved_grid.min_cell_size:
            print(
                f"The landing site is resolved to {solved_grid.min_cell_size:.2g} m. "
                f"To keep that: --radius {2 * solved_grid.warp_radius:.0f}"
            )

    def _check_options(self) -> None:
        if self.like is not None:
            reject_options(self, ["resolution", "radius", "crs"], "with --like, which sets the whole grid")
        for flag, value in (("--resolution", self.resolution), ("--radius", self.radius)):
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"{flag} must be a positive number of metres, not {value}.")
