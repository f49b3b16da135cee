"""Saves the state of a training run with its provenance, and restores it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from sciray import checkpoint, distributed
from sciray.errors import UserError
from sciray.files import stage_files
from sciray.host.optimizers import DistributedOptimizers
from sciray.host.pipeline import ScirayPipeline
from sciray.host.run_config import RunConfig
from sciray.host.run_directory import format_checkpoint_name
from sciray.host.settings import get_visible_values, select_names
from sciray.provenance import Provenance, record_provenance

_PROVENANCE_SETTINGS = ("pipeline.*", "optimizers.*", "max-num-iterations", "machine.seed", "machine.num-*", "load-*")
"""The settings that affect the result."""


@dataclass(frozen=True)
class TrainingState:
    """The objects whose state a checkpoint holds."""

    config: RunConfig
    pipeline: ScirayPipeline
    optimizers: DistributedOptimizers
    grad_scaler: torch.amp.GradScaler

    def save_checkpoint(self, step: int) -> None:
        """Write the checkpoint of `step` atomically, and the run's provenance. Every rank must call it."""
        self._check_weights_match_across_ranks(step)
        if distributed.get_rank() != 0:
            return
        config, pipeline = self.config, self.pipeline
        # A model may cache its result in its state dict, so the result comes first.
        result = pipeline.model.get_result()
        self._check_finite(result, step)
        state = {
            "step": step,
            "config": yaml.dump(config),
            "pipeline": pipeline.get_checkpoint_state(),
            **self.optimizers.get_checkpoint_state(),
            "scalers": self.grad_scaler.state_dict(),
        }
        history = {
            "Training": [(score_step, float(psnr)) for score_step, psnr in pipeline.training_scores],
            "Held out": pipeline.held_out_scores,
        }
        provenance = self._create_provenance(step)
        directory, file_name = config.get_checkpoint_dir(), format_checkpoint_name(step)
        # Nerfstudio's loaders fail on any other entry among the checkpoints, so the staging directory is a sibling.
        with stage_files(directory, beside=True) as staging_directory:
            checkpoint.save_checkpoint(staging_directory / file_name, state, result, history, provenance)
        record_provenance(config.get_base_dir(), ["config.yml", directory.name], provenance)
        if config.save_only_latest_checkpoint:
            for path in directory.glob("step-*.ckpt"):
                if path.name != file_name:
                    path.unlink()

    def load_checkpoint(self, path: Path) -> int:
        """Restore the state from the checkpoint at `path`, and return its step."""
        saved, pipeline = checkpoint.load_checkpoint(path), self.pipeline
        is_new_run = not path.resolve().is_relative_to(self.config.get_base_dir())
        allow_other_data = is_new_run and pipeline.model.is_transferable
        pipeline.load_checkpoint(saved, allow_other_data=allow_other_data)
        if not allow_other_data:  # The notes of the initialisation still apply.
            pipeline.model.report_notes(saved["sciray"].get("provenance", {}).get("corrections", ()))
        history = saved["sciray"]["history"]
        pipeline.training_scores, pipeline.held_out_scores = history["Training"], history["Held out"]
        self.optimizers.load_checkpoint(saved, load_schedulers=self.config.load_scheduler)
        # A disabled scaler saves an empty state, which an enabled one rejects.
        if saved["scalers"]:
            self.grad_scaler.load_state_dict(saved["scalers"])
        return saved["step"]

    def _check_weights_match_across_ranks(self, step: int) -> None:
        parameters = self.pipeline.parameters()
        squared_norms = torch.tensor([float(parameter.detach().double().square().sum()) for parameter in parameters])
        is_different = not torch.equal(squared_norms, distributed.broadcast_value(squared_norms))
        if distributed.is_true_on_any_rank(is_different):
            raise UserError(
                f"the weights differ between the training processes at step {step}. Earlier checkpoints are kept. "
                "Resume with --machine.num-devices 1."
            )

    def _check_finite(self, result: Any, step: int) -> None:
        if not all(map(checkpoint.is_finite, (checkpoint.pack_record(result), *self.pipeline.parameters()))):
            raise UserError(
                f"training diverged by step {step}: the result or a parameter is not finite. Earlier checkpoints are "
                "kept. Check the data with `sciray inspect`."
            )

    def _create_provenance(self, step: int) -> Provenance:
        pipeline = self.pipeline
        manifest = pipeline.datamanager.get_manifest()
        if pipeline.held_out_scores:
            _, held_out_psnr = pipeline.held_out_scores[-1]
            manifest = manifest.with_residuals(held_out_psnr_db=held_out_psnr)
        values = get_visible_values(self.config)
        settings = {name: values[name] for name in select_names(values, _PROVENANCE_SETTINGS)}
        settings["completed-steps"] = step + 1
        return Provenance(f"ns-train {self.config.method_name}", manifest, pipeline.model.notes, settings)
