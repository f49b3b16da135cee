"""The method specifications: `ns-train planetary` and `ns-train planetary-paper`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nerfstudio.plugins.types import MethodSpecification
from tyro.conf import Suppress

from dataparsers.descent import DescentDataParserConfig
from planetary_ns.datamanager import DescentDataManager, DescentDataManagerConfig, HeightUnit
from planetary_ns.model import PlanetaryModelConfig
from planetary_ns.paper import PaperModelConfig
from sciray.host.optimizers import DecaySchedulerConfig, FusedAdamConfig
from sciray.host.pipeline import ScirayPipelineConfig
from sciray.host.run_config import create_logging_config
from sciray.host.settings import InactiveSettings
from sciray.host.trainer import ScirayTrainerConfig

_SHADING_SETTINGS = ("pipeline.model.learn-soil", "pipeline.model.shape-from-shading")


@dataclass
class PlanetaryDataManagerConfig(DescentDataManagerConfig):
    """The descent, its batches and its known heights."""

    # A concrete type makes tyro show the parser's options as dotted flags, not as a subcommand.
    dataparser: DescentDataParserConfig = field(default_factory=DescentDataParserConfig)


@dataclass
class PaperDataManagerConfig(PlanetaryDataManagerConfig):
    """The published method takes a prior, but no altimetry."""

    altimetry: Suppress[Path | None] = None
    altimetry_sigma: Suppress[float] = 1.0
    altimetry_unit: Suppress[HeightUnit | None] = None
    altimetry_datum_height: Suppress[float | None] = None


@dataclass
class TerrainTrainerConfig(ScirayTrainerConfig):
    """Training settings that both planetary methods share."""

    initialization_settings = (
        *(f"pipeline.datamanager.{name}" for name in ("dataparser.*", "prior*", "altimetry*")),
        *(f"pipeline.model.{name}" for name in ("max-cells", "sweep", "soil")),
        *(f"pipeline.model.{name}" for name in ("lighting", "teacher", "layers", "width")),
    )

    def find_inactive_settings(self) -> Iterator[InactiveSettings]:
        yield from super().find_inactive_settings()
        if self.pipeline.datamanager.prior is None:
            yield InactiveSettings("without a prior", ("pipeline.datamanager.prior-*",))
        if self.pipeline.datamanager.altimetry is None:
            yield InactiveSettings("without altimetry", ("pipeline.datamanager.altimetry-*",))
        if self.pipeline.model.soil == "none":
            yield InactiveSettings("with soil none", _SHADING_SETTINGS)

    def find_inactive_settings_for_data(self, datamanager: DescentDataManager) -> Iterator[InactiveSettings]:
        if datamanager.descent.frames.suns is None:
            soil_setting = () if self.pipeline.model.soil == "none" else ("pipeline.model.soil",)
            yield InactiveSettings("without the Sun's direction", (*_SHADING_SETTINGS, *soil_setting))


@dataclass
class GaussNewtonTrainerConfig(TerrainTrainerConfig):
    """Training settings of `planetary`, which has no gradient-based optimiser."""

    mixed_precision: Suppress[bool] = False
    use_grad_scaler: Suppress[bool] = False
    log_gradients: Suppress[bool] = False
    load_scheduler: Suppress[bool] = True
    gradient_accumulation_steps: Suppress[dict[str, int]] = field(default_factory=dict)
    optimizers: Suppress[dict[str, Any]] = field(default_factory=dict)


@dataclass
class PaperTrainerConfig(TerrainTrainerConfig):
    """Training settings of `planetary-paper`."""

    def find_inactive_settings(self) -> Iterator[InactiveSettings]:
        yield from super().find_inactive_settings()
        model = self.pipeline.model
        if not model.teacher:
            names = ("angle-aware", "distortion-weight", "alignment-weight")
            patterns = ("optimizers.hash-grid.*", *(f"pipeline.model.{name}" for name in names))
            yield InactiveSettings("with teacher False", patterns)
        if model.distortion_weight == 0:
            yield InactiveSettings("with distortion-weight 0", ("pipeline.model.angle-aware",))
        if model.lighting == "learned":
            yield InactiveSettings("with lighting learned", ("pipeline.model.soil", *_SHADING_SETTINGS))


def _create_adam_group(learning_rate: float) -> dict[str, Any]:
    return {
        "optimizer": FusedAdamConfig(lr=learning_rate, eps=1e-15),
        "scheduler": DecaySchedulerConfig(decay=0.1, cool_down=False),
    }


planetary = MethodSpecification(
    GaussNewtonTrainerConfig(
        method_name="planetary",
        max_num_iterations=32,
        steps_per_save=10,
        steps_per_eval_batch=1,
        steps_per_eval_image=1000,
        logging=create_logging_config(1),
        pipeline=ScirayPipelineConfig(datamanager=PlanetaryDataManagerConfig(), model=PlanetaryModelConfig()),
        optimizers={},
    ),
    description="A georeferenced DEM and albedo from descent images.",
)

planetary_paper = MethodSpecification(
    PaperTrainerConfig(
        method_name="planetary-paper",
        max_num_iterations=30_000,
        steps_per_save=2000,
        steps_per_eval_batch=100,
        steps_per_eval_image=2000,
        pipeline=ScirayPipelineConfig(datamanager=PaperDataManagerConfig(), model=PaperModelConfig()),
        optimizers={"networks": _create_adam_group(5e-4), "hash_grid": _create_adam_group(1e-2)},
    ),
    description="Descent terrain as published: a radiance field and a neural height field.",
)
