"""The method specifications: `ns-train ghnaf` and `ns-train ghnaf-paper`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nerfstudio.plugins.types import MethodSpecification
from tyro.conf import Suppress

from dataparsers.cbct import CbctDataParserConfig
from ghnaf_ns.datamanager import RayDataManagerConfig
from ghnaf_ns.model import GhnafModelConfig
from ghnaf_ns.network import GhnafNetworkConfig
from ghnaf_ns.options import RayRendererConfig, RendererName, VoxelRendererConfig
from sciray.host.optimizers import DecaySchedulerConfig, FusedAdamConfig, ProjectedMomentumConfig
from sciray.host.pipeline import ScirayPipelineConfig
from sciray.host.run_config import create_logging_config
from sciray.host.settings import InactiveSettings
from sciray.host.trainer import ScirayTrainerConfig


@dataclass
class GhnafDataManagerConfig(RayDataManagerConfig):
    """Batch sizes."""

    # The concrete type makes the data parser's options ordinary flags, not a subcommand.
    dataparser: CbctDataParserConfig = field(default_factory=CbctDataParserConfig)


@dataclass
class VoxelModelConfig(GhnafModelConfig):
    """A voxel grid with directional TV, modulated by a GH-NAF network."""

    renderer: Suppress[RendererName] = "lattice"
    rays: Suppress[RayRendererConfig] = field(default_factory=RayRendererConfig)


@dataclass
class RayModelConfig(GhnafModelConfig):
    """GH-NAF as published: the network alone, sampled along rays."""

    renderer: Suppress[RendererName] = "rays"
    lattice: Suppress[VoxelRendererConfig] = field(default_factory=VoxelRendererConfig)


@dataclass
class GhnafTrainerConfig(ScirayTrainerConfig):
    """Training settings of GH-NAF."""

    initialization_settings = (
        "pipeline.datamanager.dataparser.*",
        *(f"pipeline.model.{name}" for name in ("max-voxels", "discrepancy", "lattice.warm-start", "network.*")),
    )

    def find_inactive_settings(self) -> Iterator[InactiveSettings]:
        yield from super().find_inactive_settings()
        if not self.pipeline.model.network.attention:
            yield InactiveSettings("without network.attention", ("pipeline.model.rays.attention-weight",))
        if not self.pipeline.model.likelihood:
            yield InactiveSettings("without likelihood", ("pipeline.model.rays.warm-up-steps",))


ghnaf = MethodSpecification(
    GhnafTrainerConfig(
        method_name="ghnaf",
        max_num_iterations=150,
        steps_per_save=50,
        steps_per_eval_batch=10,
        steps_per_eval_image=50,
        pipeline=ScirayPipelineConfig(datamanager=GhnafDataManagerConfig(), model=VoxelModelConfig()),
        optimizers={
            "lattice": {"optimizer": ProjectedMomentumConfig(), "scheduler": DecaySchedulerConfig()},
            "field": {"optimizer": FusedAdamConfig(lr=2e-2, eps=1e-15), "scheduler": DecaySchedulerConfig(decay=0.2)},
        },
    ),
    description="Sparse-view cone-beam CT by PWLS with directional TV and a GH-NAF network, with uncertainty.",
)

ghnaf_paper = MethodSpecification(
    GhnafTrainerConfig(
        method_name="ghnaf-paper",
        max_num_iterations=3000,
        steps_per_save=1000,
        steps_per_eval_batch=100,
        logging=create_logging_config(100),
        steps_per_eval_image=1000,
        pipeline=ScirayPipelineConfig(
            datamanager=GhnafDataManagerConfig(train_num_rays_per_batch=512, eval_num_rays_per_batch=4096),
            model=RayModelConfig(
                discrepancy="on",
                network=GhnafNetworkConfig(levels=12, coarsest=16, finest=192, log2_table_size=19, width=32),
            ),
        ),
        optimizers={
            "field": {
                "optimizer": FusedAdamConfig(lr=1e-2, eps=1e-15, max_norm=10.0),
                "scheduler": DecaySchedulerConfig(decay=0.1),
            }
        },
    ),
    description="GH-NAF as published: a hash-encoded attenuation field, trained from scratch on random rays.",
)
