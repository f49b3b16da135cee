"""Patches that `sciray.hooks` applies to Nerfstudio's modules.

Other methods are affected only by the restricted config loader and by the viewer's default address.
"""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import tyro

from sciray.errors import UserError, exit_on_user_error
from sciray.host import safe_config, scope, workers
from sciray.host.commands import add_commands
from sciray.host.compatibility import check_host_versions
from sciray.host.launch import prepare_run
from sciray.host.settings import find_changed_settings, list_settings
from sciray.host.trainer import ScirayTrainerConfig
from sciray.host.viewer.config import ScirayViewerConfig, find_free_port
from sciray.host.viewer.server import Viewer


def add_orbit_command(render: Any) -> None:
    """Add `orbit` to ns-render. Its class extends one in `render`, so it cannot be imported earlier."""
    from sciray.host.xray.orbit import RenderOrbit

    add_commands(render, {"orbit": tyro.conf.FlagConversionOff[RenderOrbit]})


def patch_viewer_script(run_viewer: Any) -> None:
    """Show sciray's runs in sciray's viewer, and reject the options of ns-viewer that it does not have."""
    stock_start_viewer = run_viewer._start_viewer

    def start_viewer(config: Any, pipeline: Any, step: int) -> None:
        if not isinstance(config, ScirayTrainerConfig):
            return stock_start_viewer(config, pipeline, step)
        if config.vis != "viewer":
            raise UserError(f"{config.method_name} does not support --vis {config.vis}. Omit the option.")
        defaults = run_viewer.ViewerConfigWithoutNumRays(num_rays_per_chunk=config.viewer.num_rays_per_chunk)
        settings = list_settings(ScirayViewerConfig())
        for name in find_changed_settings(config.viewer, defaults):
            if settings[name].is_hidden or name == "quit-on-train-completion":
                raise UserError(f"--viewer.{name} has no effect on a run of {config.method_name}. Omit the option.")
        with mock.patch.object(run_viewer, "ViewerState", Viewer):
            return stock_start_viewer(config, pipeline, step)

    run_viewer._start_viewer = start_viewer


def add_truth_option(script: Any) -> None:
    """Add --truth to ns-eval."""

    @dataclass
    class ComputePSNR(script.ComputePSNR):
        """Load a checkpoint, compute its metrics, and save them to a JSON file."""

        truth: Path | None = None
        """For sciray's methods: the ground-truth volume or DEM, or the directory of a hidden scene's truth images."""

        def main(self) -> None:
            if self.truth is None:
                return super().main()
            from sciray import checkpoint
            from sciray.kernels.bridge import get_default_device
            from sciray.results import wrap_result

            result = wrap_result(checkpoint.read_result(self.load_config, get_default_device()))
            errors = result.compute_errors(self.truth)
            super().main()
            scores = json.loads(self.output_path.read_text("utf8"))
            scores["results"] |= errors
            self.output_path.write_text(json.dumps(scores, indent=2), "utf8")
            print(*(f"{name}: {value:.5g}" for name, value in errors.items()), sep="\n")

    script.ComputePSNR = ComputePSNR


def patch_run_loading(eval_utils: Any) -> None:
    """Patch the loader of ns-eval, ns-viewer, ns-render and ns-export.

    The stock one executes code from config.yml, and reads the checkpoints of a moved run from its old directory.
    """
    eval_utils.yaml = SimpleNamespace(Loader=None, load=lambda text, **_: safe_config.load_config(text))
    stock_setup, stock_load = eval_utils.eval_setup, eval_utils.eval_load_checkpoint

    @functools.wraps(stock_setup)
    def eval_setup(
        config_path: Path,
        eval_num_rays_per_chunk: int | None = None,
        test_mode: str = "test",
        update_config_callback: Callable[[Any], Any] | None = None,
    ) -> Any:
        def update_config(config: Any) -> Any:
            if isinstance(config, ScirayTrainerConfig):
                check_host_versions()
                if eval_num_rays_per_chunk:
                    raise UserError(f"--eval-num-rays-per-chunk has no effect on {config.method_name}. Omit it.")
                config.attach_to_directory(config_path.resolve().parent)
            return update_config_callback(config) if update_config_callback else config

        return stock_setup(config_path, eval_num_rays_per_chunk, test_mode, update_config)

    def eval_load_checkpoint(config: Any, pipeline: Any) -> tuple[Path, int]:
        if not isinstance(config, ScirayTrainerConfig):
            return stock_load(config, pipeline)
        with config.pipeline.name_flags_in_errors():
            return config.load_latest_checkpoint(pipeline)

    eval_utils.eval_setup, eval_utils.eval_load_checkpoint = eval_setup, eval_load_checkpoint


def patch_training_script(train: Any) -> None:
    """Start sciray's runs through `prepare_run`. Nerfstudio's --load-config would restart over their checkpoints."""
    stock_main, stock_entrypoint = train.main, train.entrypoint
    # A parsed config cannot tell an omitted option from one that was given its default value.
    option_names: list[str] = []

    def load_other_config(text: str, **_: Any) -> Any:
        if isinstance(config := safe_config.load_config(text), ScirayTrainerConfig):
            raise UserError(
                f"this is a run of {config.method_name}. Use `ns-train {config.method_name} --load-config`."
            )
        return config

    @functools.wraps(stock_main)
    def main(config: Any) -> None:
        if not isinstance(config, ScirayTrainerConfig):
            return stock_main(config)
        from nerfstudio.configs.method_configs import all_methods

        with (
            exit_on_user_error(),
            workers.patch_process_launcher(config.machine),
            prepare_run(config, all_methods[config.method_name], option_names),
            mock.patch.object(train, "_find_free_port", find_free_port),
        ):
            return stock_main(config)

    @functools.wraps(stock_entrypoint)
    def entrypoint() -> None:
        option_names[:] = scope.parse_option_values(sys.argv[1:])
        try:
            return stock_entrypoint()
        finally:
            option_names.clear()

    train.yaml = SimpleNamespace(Loader=None, load=load_other_config)
    train.main, train.entrypoint = main, entrypoint
