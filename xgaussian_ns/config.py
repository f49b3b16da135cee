"""The method specifications: `ns-train xgaussian` and `ns-train xgaussian-paper`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from nerfstudio.plugins.types import MethodSpecification
from tyro.conf import Suppress

from dataparsers.xray import XrayDataParserConfig
from sciray.host.optimizers import DecaySchedulerConfig, FusedAdamConfig
from sciray.host.pipeline import ScirayPipelineConfig
from sciray.host.run_config import create_logging_config
from sciray.host.settings import InactiveSettings
from sciray.host.trainer import ScirayTrainerConfig
from xgaussian_ns.datamanager import ViewDataManagerConfig
from xgaussian_ns.densification import DensificationConfig
from xgaussian_ns.field import Blending
from xgaussian_ns.model import XGaussianModelConfig
from xgaussian_ns.options import InitializationConfig


@dataclass
class XGaussianDataManagerConfig(ViewDataManagerConfig):
    """Batch sizes."""

    # The concrete type makes the data parser's options ordinary flags, not a subcommand.
    dataparser: XrayDataParserConfig = field(default_factory=XrayDataParserConfig)


@dataclass
class AdditiveDensificationConfig(DensificationConfig):
    """Schedule and criteria of densification."""

    reset_at: Suppress[float | None] = None


@dataclass
class AdditiveModelConfig(XGaussianModelConfig):
    """Additive Gaussians, which render line integrals and define a volume."""

    density: AdditiveDensificationConfig = field(default_factory=AdditiveDensificationConfig)
    blending: Suppress[Blending] = "additive"


@dataclass
class PaperInitializationConfig(InitializationConfig):
    """Initialisation of the Gaussians."""

    kind: Literal["cuboid", "random", "spherical", "fdk"] = "cuboid"
    """Sampling pattern of the initial means. "cuboid" is the paper's ACUI."""
    fit_steps: Suppress[int] = 0
    growth_rounds: Suppress[int] = 0


@dataclass
class CompositingModelConfig(XGaussianModelConfig):
    """X-Gaussian as published: alpha compositing in depth order."""

    start: PaperInitializationConfig = field(default_factory=PaperInitializationConfig)
    blending: Suppress[Blending] = "depth"
    smoothing: Suppress[float] = 1.0
    steering: Suppress[bool] = True


@dataclass
class XGaussianTrainerConfig(ScirayTrainerConfig):
    """Training settings of X-Gaussian."""

    initialization_settings = (
        "pipeline.datamanager.dataparser.*",
        *(f"pipeline.model.{name}" for name in ("max-gaussians", "discrepancy", "features", "start.*")),
    )

    def find_inactive_settings(self) -> Iterator[InactiveSettings]:
        yield from super().find_inactive_settings()
        model = self.pipeline.model
        if model.smoothing == 0:
            yield InactiveSettings("with smoothing 0", ("pipeline.model.steering",))
        if model.start.kind != "tv":
            patterns = ("pipeline.model.start.fit-steps", "pipeline.model.start.growth-rounds")
            yield InactiveSettings(f"with start.kind {model.start.kind}", patterns)
        if model.density.rounds == 0:
            names = ("first", "last", "least-gap", "threshold", "split-above")
            yield InactiveSettings("with density.rounds 0", tuple(f"pipeline.model.density.{name}" for name in names))


def _create_default_optimizer(learning_rate: float) -> dict[str, Any]:
    return {
        "optimizer": FusedAdamConfig(lr=learning_rate, eps=1e-15),
        "scheduler": DecaySchedulerConfig(decay=0.3, warm_up=10),
    }


def _create_paper_optimizer(learning_rate: float, decay: float = 1.0) -> dict[str, Any]:
    return {
        "optimizer": FusedAdamConfig(lr=learning_rate, eps=1e-15, betas=(0.9, 0.999)),
        "scheduler": DecaySchedulerConfig(decay=decay, cool_down=False),
    }


xgaussian = MethodSpecification(
    XGaussianTrainerConfig(
        method_name="xgaussian",
        max_num_iterations=150,
        steps_per_save=100,
        steps_per_eval_batch=25,
        steps_per_eval_image=100,
        pipeline=ScirayPipelineConfig(datamanager=XGaussianDataManagerConfig(), model=AdditiveModelConfig()),
        optimizers={
            "means": _create_default_optimizer(0.02),
            "scales": _create_default_optimizer(0.01),
            "quats": _create_default_optimizer(0.01),
            "features": _create_default_optimizer(4e-4),
        },
    ),
    description="Additive Gaussians from a TV reconstruction: real-time X-ray views, and an attenuation volume.",
)

xgaussian_paper = MethodSpecification(
    XGaussianTrainerConfig(
        method_name="xgaussian-paper",
        max_num_iterations=20_000,
        steps_per_save=2000,
        steps_per_eval_batch=500,
        steps_per_eval_image=2000,
        logging=create_logging_config(100),
        pipeline=ScirayPipelineConfig(
            datamanager=XGaussianDataManagerConfig(views_per_step=1),
            model=CompositingModelConfig(
                discrepancy="off",
                start=PaperInitializationConfig(count=4096),
                density=DensificationConfig(
                    rounds=38, first=0.025, last=0.395, least_gap=200, threshold=2.6e-5, split_above=0.01, reset_at=0.2
                ),
            ),
        ),
        optimizers={
            "means": _create_paper_optimizer(1.9e-4, decay=0.01),
            "scales": _create_paper_optimizer(5e-3),
            "quats": _create_paper_optimizer(1e-3),
            "features": _create_paper_optimizer(2e-3),
            "opacities": _create_paper_optimizer(8e-3),
        },
    ),
    description="X-Gaussian as published: alpha-composited Gaussians. Novel views only, and no volume.",
)
