"""`export depth`."""

from dataclasses import dataclass

import numpy as np

from sciray.cli.export import ExportCommand
from sciray.cli.output import OutputCommand
from sciray.formats.nlos import hidden_scene
from sciray.instruments import NLOS
from sciray.nlos.capture import Hidden


@dataclass(kw_only=True)
class ExportDepth(ExportCommand):
    """Export a trinlos run's intensity.tif, depth.tif and points.ply, in metres."""

    def execute_command(self) -> None:
        self.check_output_paths(*hidden_scene.FILE_NAMES)
        write_hidden_scene(self, self.read_result(NLOS).record)


def write_hidden_scene(command: OutputCommand, scene: Hidden) -> None:
    """Write `scene` as the result of `command`, and print the depth range of its central 96% of points."""
    with command.stage_results() as directory:
        hidden_scene.write_scene(directory, scene)
    positions, _ = scene.points()
    summary = f"{len(positions)} points"
    if len(positions):
        near, far = np.quantile(positions[:, 2], [0.02, 0.98])
        summary += f" from {near:.3f} to {far:.3f} m"
    print(f"{command.output_dir}: {', '.join(hidden_scene.FILE_NAMES)}; {summary}")
