"""`export volume`."""

from dataclasses import dataclass

from sciray.cli.export import ExportCommand
from sciray.cli.output import VolumeCommand


@dataclass(kw_only=True)
class ExportVolume(VolumeCommand, ExportCommand):
    """Export a CT run's attenuation and uncertainty, or a hidden scene's brightness, in the input's own frame."""

    def execute_command(self) -> None:
        source = self.read_result().get_volume_source()
        grid = self.select_grid(source.default_grid, source.quantities, source.native_voxel_size)
        self.write_volumes({quantity: source.sample_volume(quantity, grid) for quantity in source.quantities})
