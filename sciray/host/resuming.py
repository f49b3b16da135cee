"""Combines the settings of a stored run with those that are given when it is resumed."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from sciray import checkpoint
from sciray.errors import UserError
from sciray.host import safe_config
from sciray.host.run_config import RunConfig
from sciray.host.run_directory import list_checkpoints
from sciray.host.settings import find_changed_settings, get_visible_values, list_settings, select_names

_INVOCATION_SETTINGS = ("viewer.*", "machine.*", "load-*", "vis", "start-paused", "data", "run-dir", "changed-names")
"""They are never inherited, so that someone else's config.yml cannot open a port or upload logs."""
_LOCAL_VISUALIZERS = ("viewer", "tensorboard")
_TRAINING_SETTINGS = ("pipeline.model.*", "optimizers.*")
_MUTABLE_READ_OPTIONS = ("*.data", "*.eval-data", "*.allow-mismatch")


def read_run_config(config_path: Path) -> RunConfig:
    """Read the config.yml of a sciray run, with its paths updated to where the run is now."""
    config = safe_config.read_config(config_path)
    if not isinstance(config, RunConfig):
        raise UserError(f"{config_path} is not a run of a sciray method.")
    config.attach_to_directory(config_path.resolve().parent)
    return config


def apply_loaded_config(config: RunConfig, config_path: Path, explicit_names: Collection[str]) -> None:
    """Fill `config` from the run of `config_path`, except for the settings in `explicit_names`.

    The run continues in its own directory, unless the given settings name another.
    """
    stored = read_run_config(config_path)
    if stored.method_name != config.method_name:
        raise UserError(
            f"{config_path} is a run of {stored.method_name}, not of {config.method_name}. "
            f"Use `ns-train {stored.method_name} --load-config`."
        )
    names = list_settings(config).keys()
    inherited_names = names - select_names(names, (*_INVOCATION_SETTINGS, "output-dir", "timestamp", "format-version"))
    _copy_settings(stored, config, (inherited_names | {"machine.seed"}) - set(explicit_names))
    if "vis" not in explicit_names and stored.vis in _LOCAL_VISUALIZERS:
        config.vis = stored.vis
    if _is_same_location(config, stored, explicit_names):
        config.output_dir, config.timestamp, config.run_dir = stored.output_dir, stored.timestamp, stored.run_dir
    if not (config.load_dir or config.load_checkpoint) and list_checkpoints(stored.get_base_dir()):
        config.load_dir = stored.get_checkpoint_dir()
    config.load_config = None


def apply_source_checkpoint(config: RunConfig, path: Path, explicit_names: Collection[str]) -> None:
    """Inherit the settings that the checkpoint at `path` was trained with, and reject changes without effect."""
    saved = checkpoint.load_checkpoint(path)
    completed_step_count = saved["step"] + 1
    if "max-num-iterations" in explicit_names and config.max_num_iterations < completed_step_count:
        raise UserError(
            f"--max-num-iterations {config.max_num_iterations} is below the {completed_step_count} steps of {path}. "
            "It is the total, including those."
        )
    previous = _read_checkpoint_config(path, saved)
    if previous is None or previous.method_name != config.method_name:
        return
    patterns = list(_TRAINING_SETTINGS)
    # Read options describe one data set, so they do not carry over to another.
    if "data" not in explicit_names or not config.pipeline.model._target.is_transferable:
        patterns.append("pipeline.datamanager.*")
    _copy_settings(previous, config, set(select_names(list_settings(config), patterns)) - set(explicit_names))

    values, previous_values = get_visible_values(config), find_changed_settings(config, previous)
    mutable_names = select_names(previous_values, _MUTABLE_READ_OPTIONS)
    for name in select_names(previous_values, config.initialization_settings):
        if name not in mutable_names and not _is_moved_file(previous_values[name], values[name]):
            raise UserError(
                f"--{name} cannot change from {previous_values[name]} to {values[name]} when a run is resumed: "
                f"{path} was initialised with it. Omit the option, or start a new run."
            )
    changed_names = select_names(previous_values, _TRAINING_SETTINGS)
    if changed_names and config.max_num_iterations <= completed_step_count:
        raise UserError(
            f"--{changed_names[0]} has no effect, because no step remains. "
            f"Set --max-num-iterations above the {completed_step_count} steps of {path}."
        )


def _read_checkpoint_config(path: Path, saved: dict[str, Any]) -> RunConfig | None:
    """Return the config inside the checkpoint, else the config.yml of its run, else None."""
    config_path = path.resolve().parents[1] / "config.yml"
    if "config" not in saved:
        return read_run_config(config_path) if config_path.is_file() else None
    config = safe_config.load_config(saved["config"], path)
    config.attach_to_directory(config_path.parent)
    return config


def _copy_settings(source: Any, destination: Any, names: Iterable[str]) -> None:
    source_settings, destination_settings = list_settings(source), list_settings(destination)
    for name in source_settings.keys() & names:
        destination_settings[name].set_value(source_settings[name].value)


def _is_same_location(config: RunConfig, stored: RunConfig, explicit_names: Collection[str]) -> bool:
    """Return whether every explicit setting of the output path matches the directory of `stored`."""
    stored_directory = config.output_dir / stored.experiment_name / stored.method_name / stored.timestamp
    matches = {
        "output-dir": stored_directory.resolve() == stored.run_dir,
        "experiment-name": config.experiment_name == stored.experiment_name,
        "timestamp": config.timestamp == stored.timestamp,
    }
    return all(is_match for name, is_match in matches.items() if name in explicit_names)


def _is_moved_file(previous: Any, current: Any) -> bool:
    are_paths = isinstance(previous, Path) and isinstance(current, Path)
    return are_paths and previous.name == current.name and not previous.exists()
