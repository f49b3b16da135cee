"""The settings of a training run: their validation, the run's directory, and its config.yml."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import yaml
from nerfstudio.configs.base_config import LocalWriterConfig, LoggingConfig
from nerfstudio.engine.trainer import TrainerConfig
from nerfstudio.utils.writer import EventName
from tyro.conf import Suppress

from sciray import checkpoint
from sciray.errors import UserError, exit_on_user_error
from sciray.files import stage_files
from sciray.host import run_directory
from sciray.host.optimizers import DecaySchedulerConfig
from sciray.host.pipeline import ScirayPipeline
from sciray.host.settings import InactiveSettings, select_names
from sciray.host.viewer.config import ScirayViewerConfig

_DEFAULT_TIMESTAMP = "{timestamp}"


def create_logging_config(steps_per_log: int) -> LoggingConfig:
    """Return a config whose progress table shows the step time, the remaining time and the held-out PSNR."""
    columns = (EventName.ITER_TRAIN_TIME, EventName.ETA, EventName.CURR_TEST_PSNR)
    local_writer = LocalWriterConfig(enable=True, stats_to_track=columns)
    return LoggingConfig(steps_per_log=steps_per_log, local_writer=local_writer, profiler="none")


@dataclass
class RunConfig(TrainerConfig):
    """The settings that all methods share. Methods subclass `ScirayTrainerConfig`, which adds the trainer."""

    initialization_settings: ClassVar[tuple[str, ...]] = ()
    """Patterns of the settings that are read only before the first step, and so cannot change when resuming."""

    vis: Literal["viewer", "wandb", "tensorboard", "comet", "viewer+wandb", "viewer+tensorboard", "viewer+comet"] = (
        "viewer+tensorboard"
    )
    """Which visualiser and log writer to use."""
    viewer: ScirayViewerConfig = field(default_factory=ScirayViewerConfig)
    """Viewer configuration"""
    logging: LoggingConfig = field(default_factory=lambda: create_logging_config(10))
    """Logging configuration"""
    load_config: Path | None = None
    """Resume the run with this config.yml. Other options override its settings."""
    method_name: Suppress[str | None] = None
    prompt: Suppress[str | None] = None
    format_version: Suppress[int] = checkpoint.FORMAT_VERSION
    """The format of this file, which selects the migrations on loading."""
    run_dir: Suppress[Path | None] = None
    """The run's directory when this config was last saved or opened."""
    changed_names: Suppress[tuple[str, ...]] = ()
    """The settings that the command changed from the method's defaults."""

    def get_base_dir(self) -> Path:
        return self.run_dir or super().get_base_dir()

    def set_experiment_name(self) -> None:
        if self.experiment_name is None and self.pipeline.datamanager.data is not None:
            self.experiment_name = run_directory.derive_experiment_name(self.pipeline.datamanager.data)
        super().set_experiment_name()

    def set_timestamp(self) -> None:
        """Set the default timestamp, with a suffix if another run has started in the same second."""
        is_default = self.timestamp == _DEFAULT_TIMESTAMP
        super().set_timestamp()
        if is_default and self.machine.machine_rank == 0:
            self.timestamp = run_directory.create_unique_directory(self.get_base_dir()).name

    def print_to_terminal(self) -> None:
        """Print nothing: the settings are in config.yml, and would scroll the notes about the data off the screen."""

    def find_inactive_settings(self) -> Iterator[InactiveSettings]:
        """Yield the settings that the other settings, or the machine, leave without effect."""
        yield from self._find_inactive_output_settings()
        for group_name, group in self.optimizers.items():
            if isinstance(group["scheduler"], DecaySchedulerConfig) and group["scheduler"].decay == 1:
                yield InactiveSettings("with decay 1", (f"optimizers.{group_name.replace('_', '-')}.scheduler.cosine",))
        if self.load_dir is not None:
            yield InactiveSettings("with --load-dir", ("load-checkpoint",))
        else:
            yield InactiveSettings("without --load-dir", ("load-step",))
            if self.load_checkpoint is None:
                yield InactiveSettings("unless a checkpoint is loaded", ("load-scheduler",))
        if self.machine.num_machines == 1:
            yield InactiveSettings("with --machine.num-machines 1", ("machine.machine-rank",))
            if self.machine.num_devices == 1:
                yield InactiveSettings("with one process", ("machine.dist-url",))
        if self.machine.device_type == "cpu" or not torch.cuda.is_available():
            yield InactiveSettings("on a CPU", ("mixed-precision", "use-grad-scaler", "pipeline.model.implementation"))

    def _find_inactive_output_settings(self) -> Iterator[InactiveSettings]:
        """Yield the inactive settings of the viewer and of the logs."""
        is_uploading = self.is_wandb_enabled() or self.is_comet_enabled()
        if not self.is_viewer_enabled():
            yield InactiveSettings(f"with --vis {self.vis}, which has no viewer", ("viewer.*", "start-paused"))
        if not is_uploading:
            yield InactiveSettings("without wandb or comet in --vis", ("project-name",))
        if not is_uploading and not self.is_tensorboard_enabled():
            yield InactiveSettings(f"with --vis {self.vis}, which does not evaluate", ("steps-per-eval-*",))
            if self.logging.profiler != "pytorch":
                yield InactiveSettings(f"with --vis {self.vis}, which writes no log", ("logging.relative-log-dir",))
        if self.viewer.websocket_port is not None:
            yield InactiveSettings("with --viewer.websocket-port", ("viewer.websocket-port-default",))
        if self.viewer.image_format != "jpeg":
            yield InactiveSettings(f"with --viewer.image-format {self.viewer.image_format}", ("viewer.jpeg-quality",))
        if not self.logging.local_writer.enable:
            patterns = ("logging.local-writer.stats-to-track", "logging.local-writer.max-log-size")
            yield InactiveSettings("with --logging.local-writer.enable False", patterns)

    def find_inactive_settings_for_data(self, datamanager: Any) -> Iterator[InactiveSettings]:
        """Yield the settings that have no effect on the data that `datamanager` has read."""
        yield from ()

    def reject_inactive_settings(self, groups: Iterable[InactiveSettings]) -> None:
        """Raise a `UserError` if the command changed a setting in one of `groups`."""
        for group in groups:
            if names := select_names(self.changed_names, group.patterns):
                raise UserError(f"--{names[0]} has no effect {group.condition}. Omit the option.")

    def check_values(self) -> None:
        """Raise a `UserError` if a setting has an invalid value."""
        if self.max_num_iterations < 1:
            raise UserError(f"--max-num-iterations must be at least 1, not {self.max_num_iterations}.")
        if self.pipeline.datamanager.data is None:
            raise UserError("no input is given. Set --data to the file or directory of the measurements.")
        # Any other directory could be shared with another run, and exports would not find it.
        if len(self.relative_model_dir.parts) != 1 or str(self.relative_model_dir)[0] in "./":
            raise UserError(f"--relative-model-dir must be one visible directory name, not {self.relative_model_dir}.")
        for group_name, step_count in self.gradient_accumulation_steps.items():
            if group_name not in self.optimizers or step_count < 1:
                raise UserError(
                    f"--gradient-accumulation-steps takes one of the groups {', '.join(self.optimizers)} and a "
                    f"positive count, not {group_name} {step_count}."
                )
        with self.pipeline.name_flags_in_errors():
            self.pipeline.datamanager.check_values()
            self.pipeline.model.check_values()

    def find_source_checkpoint(self) -> Path | None:
        """Return the checkpoint that training resumes from, or None for a new run."""
        if self.load_dir is None:
            return self.load_checkpoint
        pattern = "step-*.ckpt" if self.load_step is None else run_directory.format_checkpoint_name(self.load_step)
        return checkpoint.find_latest_checkpoint(self.load_dir, pattern)

    def save_config(self) -> None:
        """Make the paths absolute, so that the run opens from any directory, and write config.yml for a new run.

        A run that resumes in its own directory keeps its config.yml until the trainer has accepted the checkpoint.
        """
        with exit_on_user_error():
            self.check_values()
            self._resolve_paths()
            if self.machine.machine_rank != 0:
                return
            if checkpoint_paths := run_directory.list_checkpoints(self.get_base_dir()):
                self._check_resumes_from(checkpoint_paths[-1])
            else:
                self.write_config()

    def _resolve_paths(self) -> None:
        self.data = None  # The data manager's config holds it.
        self.pipeline.datamanager.resolve_paths()
        self.run_dir = self.get_base_dir().resolve()
        if self.load_dir is not None:
            self.load_dir = self.load_dir.resolve()
        if self.load_checkpoint is not None:
            self.load_checkpoint = self.load_checkpoint.resolve()

    def _check_resumes_from(self, latest_path: Path) -> None:
        """Reject any other starting state, which would overwrite or delete the checkpoints in this directory."""
        source_path = self.find_source_checkpoint()
        own_path = self.get_checkpoint_dir() / latest_path.name
        if source_path is None or not source_path.resolve() == latest_path.resolve() == own_path.resolve():
            raise UserError(
                f"{self.run_dir} holds a run, whose latest checkpoint is {latest_path}. "
                "Choose another --timestamp, or resume from that checkpoint with --load-config."
            )

    def write_config(self) -> None:
        with stage_files(self.get_base_dir()) as staging_directory:
            (staging_directory / "config.yml").write_text(yaml.dump(self), "utf8")

    def attach_to_directory(self, directory: Path) -> None:
        """Point a loaded config at the `directory` that its run is in now, and at data that has moved with it."""
        previous_directory, self.run_dir = self.get_base_dir(), directory
        self.load_step = self.load_checkpoint = None

        def relocate_path(path: Path) -> Path:
            moved_path = Path(os.path.normpath(directory / os.path.relpath(path, previous_directory)))
            return moved_path if not path.exists() and moved_path.exists() else path

        self.pipeline.datamanager.map_paths(relocate_path)

    def load_latest_checkpoint(self, pipeline: ScirayPipeline) -> tuple[Path, int]:
        """Load the run's weights into `pipeline`, and return the checkpoint's path and step.

        The stock loader fails on any other file among the checkpoints, and does not check their format version.
        """
        path = checkpoint.find_latest_checkpoint(self.get_checkpoint_dir())
        saved = checkpoint.load_checkpoint(path)
        pipeline.load_checkpoint(saved)
        return path, saved["step"]
