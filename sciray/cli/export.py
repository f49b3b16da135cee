"""The base class of the subcommands of `sciray export`, which are also added to `ns-export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sciray.cli.output import OutputCommand
from sciray.errors import UserError
from sciray.instruments import Instrument

if TYPE_CHECKING:
    from sciray.results.protocol import Result


@dataclass(kw_only=True)
class ExportCommand(OutputCommand):
    load_config: Path
    """The run's config.yml."""

    def read_result(self, instrument: Instrument[Any, Any] | None = None) -> "Result[Any]":
        """Read the run's latest result, and report its inputs. With `instrument`, reject a run on other data."""
        from sciray.checkpoint import read_run
        from sciray.kernels.bridge import get_default_device
        from sciray.results import wrap_result

        run = read_run(self.load_config, get_default_device())
        result = wrap_result(run.result)
        if instrument is not None and instrument is not result.instrument:
            raise UserError(
                f"this export is for runs on a {instrument.name}, and {self.load_config} is a run on a "
                f"{result.instrument.name}."
            )
        self.provenance = run.provenance.derive_for_command(self.command_name, self)
        self.report_inputs(run.provenance.manifest, run.provenance.notes)
        return result
