"""The entry point and the table of subcommands. Each imports torch only when it runs, so that --help is quick."""

import sys
from collections.abc import Sequence

from sciray.cli.command import Command
from sciray.cli.demo import Demo
from sciray.cli.doctor import Doctor
from sciray.cli.export_nlos import ExportDepth
from sciray.cli.export_report import ExportReport
from sciray.cli.export_surface import ExportSurface
from sciray.cli.export_terrain import ExportDem
from sciray.cli.export_volume import ExportVolume
from sciray.cli.export_xray import ExportGaussians, ExportProjections
from sciray.cli.inspect import Inspect
from sciray.cli.process import ProcessCt, ProcessNlos
from sciray.cli.process_descent import ProcessDescent
from sciray.cli.reconstruct import Reconstruct
from sciray.cli.simulate_ct import SimulateCt
from sciray.cli.simulate_descent import SimulateDescent
from sciray.cli.simulate_nlos import SimulateNlos

_COMMANDS: dict[str, type[Command]] = {"demo": Demo, "inspect": Inspect, "reconstruct": Reconstruct, "doctor": Doctor}
GROUPS: dict[str, dict[str, type[Command]]] = {
    "simulate": {"ct": SimulateCt, "nlos": SimulateNlos, "descent": SimulateDescent},
    "export": {
        "volume": ExportVolume,
        "projections": ExportProjections,
        "gaussians": ExportGaussians,
        "depth": ExportDepth,
        "dem": ExportDem,
        "surface": ExportSurface,
        "report": ExportReport,
    },
    "process": {"ct": ProcessCt, "nlos": ProcessNlos, "descent": ProcessDescent},
}
"""The import hook adds the group "export" to ns-export, and "process" to ns-process-data."""


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    commands = dict(_COMMANDS)
    for group, members in GROUPS.items():
        commands |= {f"{group} {name}": command for name, command in members.items()}
    for name, command in commands.items():
        words = name.split()
        if arguments[: len(words)] == words:
            return command.from_arguments(f"sciray {name}", arguments[len(words) :]).main()

    lines = [f"  {name:<20}{str(command.__doc__).splitlines()[0]}" for name, command in commands.items()]
    usage = "\n".join(["usage: sciray COMMAND [--help]", "", *lines])
    if not {"-h", "--help"} & set(arguments):
        raise SystemExit(usage)
    print(usage)
