"""The base class of the methods' Models."""

import io
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackAttributes, TrainingCallbackLocation
from nerfstudio.models.base_model import Model, ModelConfig
from torch import Tensor
from tyro.conf import Suppress

from sciray import distributed
from sciray.host.datamanager import ScirayDataManager
from sciray.host.viewer.panel import Panel
from sciray.visualization.visualizer import Visualizer

logger = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """What a training step reports to the log."""

    loss: Tensor
    """The sum of `losses`."""
    losses: dict[str, Tensor]
    metrics: dict[str, Tensor]
    """It includes "psnr"."""


type StepFunction = Callable[[], StepResult]


@dataclass
class ScirayModelConfig(ModelConfig):
    """Base config of the models. It hides the stock options that have no effect on them."""

    enable_collider: Suppress[bool] = False
    collider_params: Suppress[dict[str, float] | None] = None
    loss_coefficients: Suppress[dict[str, float]] = field(default_factory=dict)
    eval_num_rays_per_chunk: Suppress[int] = 4096
    prompt: Suppress[str | None] = None

    def check_values(self) -> None:
        """Raise a `UserError` if an option has an invalid value. It is called before any data is read."""


class ScirayModel[Batch, ResultT, DataSpec, DataManagerT: ScirayDataManager[Any, Any]](Model, ABC):
    """The adapter between a method's Field and Nerfstudio. `ScirayPipeline.start_training` is its start-up sequence.

    `Batch` and `DataSpec` are those of its data manager, `DataManagerT`. `ResultT` is the record that is stored in
    checkpoints and exported.
    """

    export_names: tuple[str, ...]
    """The subcommands of ns-export that are suggested after training."""
    panel_type: type[Panel[Any, Any]]
    """Its controls in the viewer."""
    psnr_description = "Both curves compare the predicted measurements with the actual ones."
    """The sentence in the report that defines the logged PSNR."""
    is_transferable = False
    """Whether its weights may initialise a run on other data."""

    metadata: Any = None
    """The data parser's description of the geometry. The pipeline replaces it if it restores a stored geometry."""
    is_initialized = False
    """Whether the scene has a state, from `initialize_scene` or from a checkpoint."""
    step = 0
    total_step_count = 1
    """The planned length of the run, including the steps before a resumption."""
    notes: tuple[str, ...] = ()
    """The corrections and warnings that were logged. They are saved in the run's provenance."""

    @abstractmethod
    def initialize_scene(self, datamanager: DataManagerT) -> None:
        """Create the first state of a new run from the data. Only rank 0 calls it."""

    @abstractmethod
    def derive_data_spec(self, datamanager: DataManagerT) -> DataSpec:
        """Return what the initialised scene requires of the batches."""

    def prepare_training(self, datamanager: DataManagerT) -> None:
        """Build the training state that checkpoints omit, such as step sizes. The batches are configured."""

    def run_training_step(
        self, step: int, run_gradient_step: StepFunction, run_forward_pass: StepFunction
    ) -> StepResult:
        """Update the scene once. A method with its own solver overrides this, and calls `synchronize_ranks`.

        Args:
            step: the index of the step, from 0.
            run_gradient_step: runs the forward pass, the backward pass and the optimisers on the step's batch.
            run_forward_pass: only computes the losses and metrics of the step's batch.
        """
        return run_gradient_step()

    @abstractmethod
    def get_outputs(self, inputs: Batch, /) -> dict[str, Any]:
        """Return the predictions for a batch."""

    @abstractmethod
    def get_result(self) -> ResultT:
        """Return the record that exports are made from. It is called before the state dict is saved or broadcast."""

    @abstractmethod
    def create_visualizer(self, datamanager: DataManagerT) -> Visualizer[ResultT]:
        """Return the current result with its measurements. A loaded run calls this without configured batches."""

    def get_summary(self) -> list[str]:
        """Return the sentences to print when training has finished."""
        return []

    def report_notes(self, notes: Iterable[str]) -> None:
        """Log and record the `notes` that have not been reported yet."""
        for note in notes:
            if note not in self.notes:
                logger.info("Note: %s", note)
                self.notes = (*self.notes, note)

    def synchronize_ranks(self) -> None:
        """Load the state of rank 0 on all other ranks. Every rank must call it."""
        if distributed.get_world_size() == 1:
            return
        buffer = io.BytesIO()
        if distributed.get_rank() == 0:
            self.get_result()  # A model may cache its result in its state dict.
            torch.save(self.state_dict(), buffer)
        content = distributed.broadcast_value(buffer.getvalue())
        if distributed.get_rank() != 0:
            self.load_state_dict(torch.load(io.BytesIO(content), "cpu", weights_only=True))

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        incompatible_keys = super().load_state_dict(state_dict, *arguments, **options)
        self.is_initialized = True
        return incompatible_keys

    def update_to_step(self, step: int) -> None:
        self.step = step

    def get_training_callbacks(
        self, training_callback_attributes: TrainingCallbackAttributes
    ) -> list[TrainingCallback]:
        self.total_step_count = training_callback_attributes.trainer.total_step_count
        return [TrainingCallback([TrainingCallbackLocation.BEFORE_TRAIN_ITERATION], self.update_to_step)]

    def forward(self, inputs: Batch) -> dict[str, Any]:
        with torch.set_grad_enabled(self.training):
            return self.get_outputs(inputs)

    def get_rgba_image(self, outputs: dict[str, Tensor], output_name: str = "rgb") -> Tensor:
        return torch.cat([outputs[output_name], outputs["accumulation"].clamp(0, 1)], -1)
