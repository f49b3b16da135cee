"""`export surface`."""

import os
from dataclasses import dataclass

from sciray.cli.export import ExportCommand
from sciray.errors import check_ranges


@dataclass(kw_only=True)
class ExportSurface(ExportCommand):
    """Export a mesh in physical units: STL and PLY of a CT volume or a hidden scene, or a textured OBJ of a terrain."""

    level: float | None = None
    """For CT: the attenuation of the isosurface, in 1/mm. The default is Otsu's threshold between air and object."""
    cells: int | None = None
    """Number of cells along the longest side. The default is up to 320 voxels for CT, and up to 512 for a terrain."""

    def execute_command(self) -> None:
        check_ranges(cells=(self.cells, 8, 8192))
        result = self.read_result()
        self.check_output_paths(*result.surface_file_names)
        surface = result.create_surface(self.level, self.cells)
        with self.stage_results() as directory:
            summary = surface.write_files(directory)
        print(f"{self.output_dir}{os.sep}{summary}")
