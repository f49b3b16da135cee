"""Patches that apply to any of Nerfstudio's console scripts. It imports no trainer, to keep ns-process-data fast."""

import functools
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Union

import tyro

from sciray.console import show_log_records
from sciray.errors import UserError, exit_on_user_error
from sciray.host import scope


def wrap_entrypoint(script: Any) -> None:
    """Show sciray's log records, and report errors without a traceback. For other methods, only a `UserError`."""
    stock_entrypoint = script.entrypoint

    @functools.wraps(stock_entrypoint)
    def entrypoint() -> Any:
        if scope.is_sciray_command(sys.argv[1:]):
            with exit_on_user_error(), show_log_records(), scope.suppress_nerfstudio_warnings():
                return stock_entrypoint()
        try:
            return stock_entrypoint()
        except UserError:
            with exit_on_user_error():
                raise

    script.entrypoint = entrypoint


def add_commands(script: Any, commands: Mapping[str, type]) -> None:
    """Add `commands`, by their names, to the union of subcommands that `script` parses."""
    subcommands = (Annotated[command, tyro.conf.subcommand(name=name)] for name, command in commands.items())
    script.Commands = Union[(script.Commands, *subcommands)]
