"""The trainer of all methods. It resumes exactly, and saves when it is interrupted."""

import copy
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal
from unittest import mock

import torch
from nerfstudio.engine.trainer import Trainer
from nerfstudio.utils import writer

from sciray import distributed
from sciray.console import show_log_records
from sciray.errors import exit_on_user_error
from sciray.host.model import StepResult
from sciray.host.optimizers import DecaySchedulerConfig, DistributedOptimizers
from sciray.host.pipeline import ScirayPipeline
from sciray.host.run_config import RunConfig
from sciray.host.signals import INTERRUPTED_EXIT_STATUS, intercept_stop_signals
from sciray.host.training_state import TrainingState
from sciray.host.viewer.config import set_default_host_to_loopback
from sciray.host.viewer.server import Viewer
from sciray.kernels.bridge import get_default_device

_HISTORY_LENGTH = 200
"""The approximate number of training scores that a run records."""
_STOP_POLL_SECONDS = 0.1

set_default_host_to_loopback()


@dataclass
class ScirayTrainerConfig(RunConfig):
    """Training settings that every sciray method shares."""

    _target: type = field(default_factory=lambda: ScirayTrainer)


class ScirayTrainer(Trainer):
    """Trains a `ScirayPipeline`. Unlike in Nerfstudio, `max_num_iterations` includes the steps before a resumption."""

    config: ScirayTrainerConfig
    pipeline: ScirayPipeline

    def __init__(self, config: ScirayTrainerConfig, local_rank: int = 0, world_size: int = 1) -> None:
        if config.machine.device_type != "cpu":
            config.machine.device_type = get_default_device().type
        super().__init__(config, local_rank, world_size)
        self.total_step_count = config.max_num_iterations
        self.last_completed_step = -1
        self.stop_training = False
        self.is_stop_requested = False
        self.is_interrupted = False

    def setup(self, test_mode: Literal["test", "val", "inference"] = "val") -> None:
        try:
            with self._report_to_terminal(), mock.patch("nerfstudio.engine.trainer.ViewerState", Viewer):
                super().setup(test_mode)
                self._report_inputs()
                viewer_addresses = self.viewer_state.viewer_info if self.viewer_state else ()
                print(f"Training on {self.device}.", *viewer_addresses)
                self.pipeline.start_training()
                if self._start_step > 0 and distributed.get_rank() == 0:
                    self.config.write_config()
        except BaseException:
            self._release_resources()
            raise

    def setup_optimizers(self) -> DistributedOptimizers:
        for group in self.config.optimizers.values():
            if isinstance(group["scheduler"], DecaySchedulerConfig):
                group["scheduler"].step_count = self.total_step_count
        return DistributedOptimizers(self.config.optimizers.copy(), self.pipeline.get_param_groups())

    def train(self) -> None:
        remaining_step_count = max(self.total_step_count - self._start_step, 0)
        if remaining_step_count == 0:
            print(f"No step remains after {self._start_step}. A larger --max-num-iterations trains further.")
        # The stock loop runs this many steps after the loaded one.
        self.config.max_num_iterations = remaining_step_count
        # The progress table reads this entry, which the stock loop sets only if a step remains.
        writer.GLOBAL_BUFFER["step"] = max(self.last_completed_step, 0)
        try:
            with self._report_to_terminal(), intercept_stop_signals(self._request_stop):
                super().train()
        finally:
            self.config.max_num_iterations = self.total_step_count
            self._release_resources()
        if self.is_interrupted:
            raise SystemExit(INTERRUPTED_EXIT_STATUS)

    def train_iteration(self, step: int) -> StepResult:
        result = self.pipeline.model.run_training_step(
            step, partial(self._run_gradient_step, step), partial(self._run_forward_pass, step)
        )
        # All ranks must stop after the same step.
        self.stop_training = self.is_interrupted = distributed.is_true_on_any_rank(self.is_stop_requested)
        self.last_completed_step = step
        if step % max(self.total_step_count // _HISTORY_LENGTH, 1) == 0:
            # It stays a tensor, because reading it would synchronise with the GPU.
            self.pipeline.training_scores.append((step, result.metrics["psnr"].detach()))
        return result

    def save_checkpoint(self, step: int) -> None:
        if step >= 0:  # A run can be interrupted before its first step.
            self._get_training_state().save_checkpoint(step)

    def _run_gradient_step(self, step: int) -> StepResult:
        return StepResult(*super().train_iteration(step))

    def _run_forward_pass(self, step: int) -> StepResult:
        _, losses, metrics = self.pipeline.get_train_loss_dict(step)
        return StepResult(torch.stack(list(losses.values())).sum(), losses, metrics)

    def _load_checkpoint(self) -> None:
        if (path := self.config.find_source_checkpoint()) is None:
            return
        self.last_completed_step = self._get_training_state().load_checkpoint(path)
        self._start_step = self.last_completed_step + 1
        print(f"Resuming after step {self.last_completed_step} from {path}")

    def _get_training_state(self) -> TrainingState:
        config = copy.copy(self.config)
        config.max_num_iterations = self.total_step_count  # `train` overwrites it with the remaining count.
        return TrainingState(config, self.pipeline, self.optimizers, self.grad_scaler)

    def _request_stop(self) -> None:
        """Stop after the current step. With several ranks, `train_iteration` passes the request to all of them."""
        self.is_stop_requested = True
        if distributed.get_world_size() == 1 or self.training_state == "completed":
            self.stop_training = self.is_interrupted = True
        if self.training_state == "paused":
            self.training_state = "training"

    def _after_train(self) -> None:
        self.training_state = "completed"
        if self.is_interrupted:
            self.save_checkpoint(self.last_completed_step)
            self._print_resume_command()
            return
        _, _, metrics = self.pipeline.get_eval_loss_dict(self.last_completed_step)
        self.save_checkpoint(self.last_completed_step)
        writer.write_out_storage()
        self._print_summary(float(metrics["psnr"]))
        if self.viewer_state is not None and not self.config.viewer.quit_on_train_completion:
            self._serve_viewer_until_stopped()

    def _serve_viewer_until_stopped(self) -> None:
        self.viewer_state.training_complete()
        print("The viewer stays open until Ctrl-C.", flush=True)
        while not self.stop_training:
            time.sleep(_STOP_POLL_SECONDS)
        self.is_interrupted = False

    def _release_resources(self) -> None:
        """Stop the viewer and close the logs. Nerfstudio's writers are global, so a later run would inherit them."""
        self.shutdown()
        for event_writer in writer.EVENT_WRITERS:
            if isinstance(event_writer, writer.TensorboardWriter):
                event_writer.tb_writer.close()
        writer.EVENT_WRITERS.clear()
        writer.EVENT_STORAGE.clear()

    @contextmanager
    def _report_to_terminal(self) -> Iterator[None]:
        """Show log records, and exit with a message or a status instead of a traceback.

        Worker processes and Python callers do not pass through the entry point of ns-train. Nerfstudio exits with
        status 0 on Ctrl-C.
        """
        try:
            with exit_on_user_error(), show_log_records(), self.config.pipeline.name_flags_in_errors():
                yield
        except KeyboardInterrupt:
            raise SystemExit(INTERRUPTED_EXIT_STATUS) from None

    def _report_inputs(self) -> None:
        datamanager = self.pipeline.datamanager
        for line in self.pipeline.describe_inputs():
            print(line)
        self.pipeline.model.report_notes(datamanager.get_notes())
        self.config.reject_inactive_settings(self.config.find_inactive_settings_for_data(datamanager))

    def _print_resume_command(self) -> None:
        print(f"\nStopped and saved after {self.last_completed_step + 1} of {self.total_step_count} steps. To resume:")
        print(f"  ns-train {self.config.method_name} --load-config {self._quote_path('config.yml')}")

    def _print_summary(self, held_out_psnr: float) -> None:
        model, config_path = self.pipeline.model, self._quote_path("config.yml")
        print(f"\nFinished. Held-out data: {held_out_psnr:.2f} dB PSNR.", *model.get_summary(), "Next:")
        print(f"  ns-viewer --load-config {config_path}")
        for name in (*model.export_names, "report"):
            print(f"  ns-export {name} --load-config {config_path} --output-dir {self._quote_path('export')}")

    def _quote_path(self, name: str) -> str:
        """Return the path of `name` in the run's directory, quoted for a shell."""
        return shlex.quote(str(self.base_dir / name))
