"""Starts and opens runs from Python, without importing Nerfstudio's other methods.

Nerfstudio is imported inside the functions, where the warnings of its import are suppressed.
"""

import copy
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sciray.errors import UserError, exit_on_user_error
from sciray.host.scope import suppress_nerfstudio_warnings
from sciray.host.settings import list_settings
from sciray.kernels.bridge import get_default_device
from sciray.options import convert_option

if TYPE_CHECKING:
    from sciray.host.pipeline import ScirayPipeline
    from sciray.host.run_config import RunConfig


@suppress_nerfstudio_warnings()
def open_run(config_path: Path) -> tuple["RunConfig", "ScirayPipeline", Path]:
    """Return a run's config, its pipeline with the data and the latest weights, and the checkpoint's path."""
    from sciray.host.compatibility import check_host_versions
    from sciray.host.resuming import read_run_config

    check_host_versions()
    config = read_run_config(config_path / "config.yml" if config_path.is_dir() else config_path)
    pipeline = config.pipeline.setup(device=get_default_device(), test_mode="test").eval()
    checkpoint_path, _ = config.load_latest_checkpoint(pipeline)
    return config, pipeline, checkpoint_path


def run_trainer(config: "RunConfig", rank: int = 0) -> None:
    """Train in this process, as the given `rank`. Each rank has its own random seed."""
    torch.manual_seed(config.machine.seed + rank)
    trainer = config.setup(world_size=config.machine.num_devices * config.machine.num_machines)
    trainer.setup()
    trainer.train()


@suppress_nerfstudio_warnings()
def train_method(method: str, data: Path, output_dir: Path, steps: int | None, settings: dict[str, Any]) -> Path:
    """Train `method` on `data` without the viewer, and return the path of the run's config.yml.

    `steps` of None keeps the method's default. `settings` holds options of ns-train by their dotted names.
    """
    from sciray.host.launch import prepare_run

    default_config = entry_points(group="nerfstudio.method_configs")[method].load().config
    config = copy.deepcopy(default_config)
    config.vis = "tensorboard"
    config.logging.local_writer.enable = False
    arguments: dict[str, Any] = {"data": data, "output-dir": output_dir}
    if steps is not None:
        arguments["max-num-iterations"] = steps
    option_names = _apply_settings(config, [*arguments.items(), *settings.items()])
    if config.machine.num_devices != 1 or config.machine.num_machines != 1:
        raise UserError(
            f"machine.num-devices and machine.num-machines must be 1 in Python, not {config.machine.num_devices} and "
            f"{config.machine.num_machines}. Use ns-train for more."
        )
    try:
        with exit_on_user_error(), prepare_run(config, default_config, option_names):
            config.save_config()
            run_trainer(config)
    except SystemExit as error:
        # The trainer exits with a message for an error, and with a status when it is interrupted.
        if isinstance(error.code, str):
            raise UserError(error.code.removeprefix("error: ")) from None
        raise KeyboardInterrupt from None
    return config.get_base_dir() / "config.yml"


def _apply_settings(config: "RunConfig", named_values: list[tuple[str, Any]]) -> list[str]:
    """Assign each value after checking it against its field's type, and return the normalised names."""
    settings, names = list_settings(config), []
    for raw_name, value in named_values:
        name = str(raw_name).removeprefix("--").replace("_", "-")
        if name not in settings or settings[name].is_hidden:
            method = config.method_name
            raise UserError(f"{method} has no setting {raw_name}. `ns-train {method} --help` lists them.")
        if name in names:
            raise UserError(f"the setting {raw_name} is given twice, or also as an argument.")
        settings[name].set_value(convert_option(name, value, settings[name].annotation))
        names.append(name)
    return names
