"""Validates a request to train, from ns-train or from Python, and claims the run's directory."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch

from sciray.errors import UserError
from sciray.host import resuming
from sciray.host.compatibility import check_host_versions
from sciray.host.run_config import RunConfig
from sciray.host.run_directory import lock_run_directory
from sciray.host.settings import find_changed_settings, list_settings
from sciray.host.viewer.config import check_viewer_port

_DATA_ALIASES = ("data", "pipeline.datamanager.data", "pipeline.datamanager.dataparser.data")


@contextmanager
def prepare_run(config: RunConfig, default_config: RunConfig, option_names: Collection[str] = ()) -> Iterator[None]:
    """Complete `config` in place, and hold the lock of its directory for the duration of the block.

    Args:
        config: the method's config with the user's options applied.
        default_config: the method's config without them.
        option_names: options that the user gave, which may have their default values.
    """
    check_host_versions()
    config.changed_names = tuple(find_changed_settings(config, default_config))
    explicit_names = {*config.changed_names, *option_names}
    explicit_names |= _merge_data_aliases(config, explicit_names)
    _check_device_type(config, explicit_names)
    configured_names = explicit_names
    if config.load_config is not None:
        resuming.apply_loaded_config(config, config.load_config, explicit_names)
        configured_names = explicit_names | (list_settings(config).keys() - {"max-num-iterations"})
    config.pipeline.datamanager.resolve_paths()
    if (checkpoint_path := config.find_source_checkpoint()) is not None:
        resuming.apply_source_checkpoint(config, checkpoint_path, configured_names)
    config.reject_inactive_settings(config.find_inactive_settings())
    config.check_values()
    if config.is_viewer_enabled():
        check_viewer_port(config.viewer)
    config.set_timestamp()
    # Only the first machine writes checkpoints, and the others may share its file system.
    is_first_machine = config.machine.machine_rank == 0
    with lock_run_directory(config.get_base_dir().resolve()) if is_first_machine else nullcontext():
        yield


def _merge_data_aliases(config: RunConfig, explicit_names: set[str]) -> set[str]:
    """Store the data path in the data manager's config. Return the aliases' names if the user gave one."""
    settings = list_settings(config)
    paths = {name: settings[name].value for name in _DATA_ALIASES if name in explicit_names and settings[name].value}
    if len({path.resolve() for path in paths.values()}) > 1:
        arguments = " and ".join(f"--{name} {path}" for name, path in paths.items())
        raise UserError(f"give the data once, not as {arguments}.")
    if not paths:
        return set()
    config.data, config.pipeline.datamanager.data = None, next(iter(paths.values()))
    return set(_DATA_ALIASES)


def _check_device_type(config: RunConfig, explicit_names: set[str]) -> None:
    """Reject an explicit device type that is unavailable. The default, "cuda", falls back to the CPU."""
    device_type = config.machine.device_type
    available_types = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if "machine.device-type" in explicit_names and device_type not in available_types:
        raise UserError(
            f"--machine.device-type {device_type} is not available to sciray on this machine. "
            f"Use {' or '.join(available_types)}."
        )
