"""The method specifications: `ns-train trinlos` and `ns-train trinlos-paper`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from nerfstudio.plugins.types import MethodSpecification

from dataparsers.transient import TransientDataParserConfig
from sciray.host.optimizers import DecaySchedulerConfig, FusedAdamConfig
from sciray.host.pipeline import ScirayPipelineConfig
from sciray.host.settings import InactiveSettings
from sciray.host.trainer import ScirayTrainerConfig
from trinlos_ns.datamanager import TransientDataManager, TransientDataManagerConfig
from trinlos_ns.model import TrinlosModelConfig
from trinlos_ns.network import NetworkConfig


@dataclass
class TrinlosDataManagerConfig(TransientDataManagerConfig):
    """The transient captures."""

    # With its concrete type, the data parser's options get dotted flags instead of a subcommand.
    dataparser: TransientDataParserConfig = field(default_factory=TransientDataParserConfig)


@dataclass
class TrinlosTrainerConfig(ScirayTrainerConfig):
    """Training settings of TriNLOS."""

    initialization_settings = ("pipeline.model.sizes.*", "pipeline.model.pretrained")

    def find_inactive_settings_for_data(self, datamanager: TransientDataManager) -> Iterator[InactiveSettings]:
        if datamanager.is_supervised:
            yield InactiveSettings("on captures with ground truth", ("pipeline.model.agreement",))


def _make_optimizers(learning_rate: float, warm_up_steps: int) -> dict[str, Any]:
    """Return the paper's AdamW with cosine decay to 1%, and no weight decay on biases."""
    return {
        group: {
            "optimizer": FusedAdamConfig(
                _target=torch.optim.AdamW, lr=learning_rate, weight_decay=weight_decay, max_norm=0.3
            ),
            "scheduler": DecaySchedulerConfig(decay=0.01, cosine=True, warm_up=warm_up_steps, cool_down=False),
        }
        for group, weight_decay in (("weights", 1e-4), ("biases", 0.0))
    }


trinlos = MethodSpecification(
    TrinlosTrainerConfig(
        method_name="trinlos",
        max_num_iterations=50,
        steps_per_save=50,
        steps_per_eval_batch=10,
        steps_per_eval_image=100,
        pipeline=ScirayPipelineConfig(datamanager=TrinlosDataManagerConfig(), model=TrinlosModelConfig()),
        optimizers=_make_optimizers(learning_rate=2.5e-4, warm_up_steps=10),
    ),
    description="NLOS imaging: a compact pretrained TriNLOS network, fine-tuned to the acquisition setup.",
)

trinlos_paper = MethodSpecification(
    TrinlosTrainerConfig(
        method_name="trinlos-paper",
        max_num_iterations=25_000,
        steps_per_save=1000,
        steps_per_eval_batch=100,
        steps_per_eval_image=1000,
        pipeline=ScirayPipelineConfig(
            datamanager=TrinlosDataManagerConfig(),
            model=TrinlosModelConfig(
                sizes=NetworkConfig(published=True, volume=32, plane=128, head=16),
                pretrained=False,
                batch=4,
                agreement=0,
            ),
        ),
        optimizers=_make_optimizers(learning_rate=1e-4, warm_up_steps=0),
    ),
    description="TriNLOS at its published widths, trained from scratch.",
)
