"""The pipeline of all methods: the start-up sequence, and checkpoint loading that verifies the data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from nerfstudio.pipelines.base_pipeline import VanillaPipeline, VanillaPipelineConfig
from nerfstudio.utils import writer
from torch import Tensor

from sciray import checkpoint, distributed, options, summary
from sciray.errors import UserError
from sciray.host.checksums import compute_input_checksums
from sciray.host.datamanager import ScirayDataManager
from sciray.host.model import ScirayModel

_GPU_LOSS_CHECK_INTERVAL = 25
"""Steps between checks for a non-finite loss on a GPU, where each check synchronises with the host."""
_SIGNATURE_TOLERANCE = 1e-4
"""Relative to the largest absolute value in a signature."""
_RECENT_SCORE_COUNT = 5
"""How many of the last training scores define the PSNR that a stored run reached."""


@dataclass
class ScirayPipelineConfig(VanillaPipelineConfig):
    """The data manager and the model."""

    _target: type = field(default_factory=lambda: ScirayPipeline)

    def name_flags(self, text: str) -> str:
        """Replace the parameter names in `text` by the flags of ns-train that set them."""
        for flag_prefix, config in self._get_configs_by_flag_prefix().items():
            text = options.name_flags(text, config, flag_prefix)
        return text

    @contextmanager
    def name_flags_in_errors(self) -> Iterator[None]:
        """Apply `name_flags` to the errors and the log records of the block."""
        with ExitStack() as stack:
            for flag_prefix, config in self._get_configs_by_flag_prefix().items():
                stack.enter_context(options.name_flags_in_errors(config, flag_prefix))
            yield

    def _get_configs_by_flag_prefix(self) -> dict[str, Any]:
        return {
            "--pipeline.model.": self.model,
            "--pipeline.datamanager.": self.datamanager,
            summary.TRAINING_FLAG_PREFIX: self.datamanager.dataparser,
        }


class ScirayPipeline(VanillaPipeline):
    """A `ScirayModel` with its data manager, and the PSNR history of its training as (step, dB) pairs."""

    config: ScirayPipelineConfig
    model: ScirayModel[Any, Any, Any, Any]
    datamanager: ScirayDataManager[Any, Any]

    def __init__(self, config: ScirayPipelineConfig, *arguments: Any, **keywords: Any) -> None:
        # DistributedDataParallel cannot wrap a model whose parameters are allocated later. The optimisers average
        # the gradients instead.
        with config.name_flags_in_errors():
            super().__init__(config, *arguments, **keywords | {"world_size": 1})
        self.training_scores: list[tuple[int, Tensor | float]] = []
        self.held_out_scores: list[tuple[int, float]] = []

    def start_training(self) -> None:
        """Run the start-up sequence, for a new run or after a checkpoint was loaded. Every rank must call it."""
        # Rounding could make the ranks' initial scenes differ, even in size, so only rank 0 initialises one.
        if distributed.get_rank() == 0:
            self._run_startup_sequence()
        self.model.synchronize_ranks()
        if distributed.get_rank() != 0:
            self._run_startup_sequence()

    def _run_startup_sequence(self) -> None:
        model, datamanager = self.model, self.datamanager
        if not model.is_initialized:
            model.initialize_scene(datamanager)
            model.is_initialized = True
        datamanager.configure_batches(model.derive_data_spec(datamanager))
        datamanager.is_configured = True
        model.prepare_training(datamanager)

    def describe_inputs(self) -> list[str]:
        """Return the lines that state what was read, inferred and left unused."""
        lines = summary.format_inputs(self.datamanager.get_manifest(), (), summary.TRAINING_FLAG_PREFIX)
        return [self.config.name_flags(line) for line in lines]

    def get_train_loss_dict(self, step: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        outputs, losses, metrics = super().get_train_loss_dict(step)
        if self.device.type == "cpu" or step % _GPU_LOSS_CHECK_INTERVAL == 0:
            _check_losses(losses, step)
        return outputs, losses, metrics

    def get_eval_loss_dict(self, step: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        outputs, losses, metrics = super().get_eval_loss_dict(step)
        psnr = float(metrics["psnr"])
        self.held_out_scores.append((step, psnr))
        writer.put_scalar(writer.EventName.CURR_TEST_PSNR, psnr, step)
        return outputs, losses, metrics

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "data": self._signature, "checksums": self._checksums}

    def load_checkpoint(self, saved: dict[str, Any], *, allow_other_data: bool = False) -> None:
        """Load the weights of the checkpoint `saved`, after verifying that they belong to this pipeline's data."""
        if not allow_other_data and not self._has_signature(saved["pipeline"]["data"]):
            self._restore_run_geometry(saved)
        self._load_weights(saved["pipeline"], saved["step"])

    def load_pipeline(self, loaded_state: dict[str, Any], step: int) -> None:
        """Load weights for Nerfstudio's own loader, which does not pass the stored result."""
        if not self._has_signature(loaded_state["data"]):
            raise self._create_changed_data_error()
        self._load_weights(loaded_state, step)

    @cached_property
    def _signature(self) -> list[Tensor]:
        return [torch.tensor(array.copy(), dtype=torch.float64) for array in self.datamanager.compute_signature()]

    @cached_property
    def _checksums(self) -> list[int]:
        return compute_input_checksums(self.datamanager.get_training_manifest())

    def _has_signature(self, signature: list[Tensor]) -> bool:
        return all(map(_are_close, self._signature, signature))

    def _restore_run_geometry(self, saved: dict[str, Any]) -> None:
        """Accept unchanged files that are prepared differently now, as after a change to the calibration.

        A checkpoint without checksums cannot show that the files are unchanged, so its measurements alone decide.
        """
        state, datamanager = saved["pipeline"], self.datamanager
        if "checksums" in state and (not self._checksums or state["checksums"] != self._checksums):
            raise self._create_changed_data_error()
        result = checkpoint.unpack_record(saved["sciray"]["result"], self.device)
        recent_scores = saved["sciray"]["history"]["Training"][-_RECENT_SCORE_COUNT:]
        training_psnr = min((psnr for _, psnr in recent_scores), default=None)
        has_same_measurements = _are_close(self._signature[0], state["data"][0])
        if not has_same_measurements and not datamanager.is_consistent_with(result, training_psnr):
            raise self._create_changed_data_error()
        note = f"{datamanager.config.data} is calibrated or corrected differently than when this run was trained."
        metadata = datamanager.restore_geometry(result, [tensor.numpy() for tensor in state["data"]])
        if metadata is not None:
            self.model.metadata = metadata
            note += " The run keeps its stored geometry; train a new run to use the current one."
        self.model.report_notes([note])
        del self._signature

    def _create_changed_data_error(self) -> UserError:
        return UserError(
            f"{self.config.datamanager.data} has changed since this run was trained on it, or is read with other "
            "options. Restore the data, or train a new run. `ns-export` needs no data, except for its report."
        )

    def _load_weights(self, loaded_state: dict[str, Any], step: int) -> None:
        """Load strictly. The stock method silently keeps the initial values of weights that do not match."""
        try:
            self.model.load_state_dict(loaded_state["model"])
        except RuntimeError as error:
            raise UserError(f"the checkpoint was trained with other settings or data. {error}") from None
        self.model.update_to_step(step)


def _check_losses(losses: dict[str, Tensor], step: int) -> None:
    for name, loss in losses.items():
        if not loss.isfinite():
            raise UserError(
                f"the loss '{name}' is not a finite number at step {step}: {loss.item()}. Earlier checkpoints are "
                "kept. Lower any learning rate or weight that you raised, and check the data with `sciray inspect`."
            )


def _are_close(current: Tensor, stored: Tensor) -> bool:
    if current.shape != stored.shape:
        return False
    return bool((current - stored).abs().max() <= _SIGNATURE_TOLERANCE * current.abs().max())
