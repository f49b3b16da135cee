"""Limits process-wide changes to sciray's own commands and runs. It imports nothing of Nerfstudio's."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

_TRAINER_TAG = b"!!python/name:sciray.host.trainer.ScirayTrainer"


def parse_option_values(arguments: Sequence[str]) -> dict[str, str]:
    """Return the first value of each option in `arguments`, by its name with hyphens and without the `--`."""
    values = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("--"):
            name, separator, value = argument[2:].partition("=")
            values[name.replace("_", "-")] = value if separator else following
    return values


def is_sciray_command(arguments: Sequence[str]) -> bool:
    """Return whether the `arguments` of an ns-* command name a sciray method, a sciray run or an unreadable run."""
    method_names = distribution("sciray").entry_points.select(group="nerfstudio.method_configs").names
    if arguments and arguments[0] in method_names:
        return True
    config_path = parse_option_values(arguments).get("load-config")
    try:
        return config_path is not None and _TRAINER_TAG in Path(config_path).read_bytes()
    except OSError:
        return True


def add_warning_filters() -> None:
    """Ignore the warnings about Nerfstudio's deprecated torch calls, which users cannot act on."""
    warnings.filterwarnings("ignore", module="nerfstudio")
    warnings.filterwarnings("ignore", "`torch.jit.script` is")


@contextmanager
def suppress_nerfstudio_warnings() -> Iterator[None]:
    """Apply `add_warning_filters` for the duration of the block."""
    with warnings.catch_warnings():
        add_warning_filters()
        yield
