"""The Nerfstudio Model of `ghnaf` and `ghnaf-paper`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nerfstudio.cameras.rays import RayBundle
from torch import Tensor

from ghnaf_ns.datamanager import RayDataManager, RayDataSpec
from ghnaf_ns.field import GhnafField, HybridField, NeuralField
from ghnaf_ns.initialization import initialize_hybrid_field, initialize_neural_field
from ghnaf_ns.options import GhnafOptions, RendererName
from ghnaf_ns.ray_renderer import RayRenderer
from ghnaf_ns.renderer import Renderer
from ghnaf_ns.voxel_renderer import VoxelRenderer
from sciray.host.datamanager import Targets
from sciray.host.lazy_module import require_initialized
from sciray.host.xray import scene
from sciray.host.xray.model import XrayModel, describe_binning
from sciray.visualization.xray import ATTENTION_LEVEL
from sciray.xray import tv

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Variant[FieldT: GhnafField]:
    """The parts in which `ghnaf` and `ghnaf-paper` differ."""

    create_field: Callable[[GhnafOptions], FieldT]
    initialize_field: Callable[[FieldT, RayDataManager, GhnafOptions], None]
    create_renderer: Callable[[FieldT, RayDataManager, GhnafOptions], Renderer]


_VARIANTS: dict[RendererName, _Variant[Any]] = {
    "lattice": _Variant[HybridField](HybridField, initialize_hybrid_field, VoxelRenderer),
    "rays": _Variant[NeuralField](NeuralField, initialize_neural_field, RayRenderer),
}


@dataclass
class GhnafModelConfig(GhnafOptions):
    """GH-NAF model options."""

    _target: type = field(default_factory=lambda: GhnafModel)


class GhnafModel(XrayModel[RayBundle, RayDataSpec, RayDataManager]):
    """Connects a `GhnafField` and its `Renderer` to Nerfstudio."""

    config: GhnafModelConfig
    field: GhnafField
    _renderer: Renderer | None = None

    @property
    def renderer(self) -> Renderer:
        return require_initialized(self._renderer, "renderer")

    def create_field(self) -> GhnafField:
        return _VARIANTS[self.config.renderer].create_field(self.config)

    def initialize_scene(self, datamanager: RayDataManager) -> None:
        _VARIANTS[self.config.renderer].initialize_field(self.field, datamanager, self.config)

    def derive_data_spec(self, datamanager: RayDataManager) -> RayDataSpec:
        grid = self.field.spec.grid
        return RayDataSpec(grid, tv.select_binning(datamanager.training_scan, grid, self.config.solver.tv))

    def prepare_training(self, datamanager: RayDataManager) -> None:
        self._renderer = _VARIANTS[self.config.renderer].create_renderer(self.field, datamanager, self.config)
        grid = self.field.spec.grid
        logger.info(
            "Grid: %s voxels of %.4g %s%s.",
            "x".join(map(str, grid.shape)),
            grid.spacing[0],
            self.metadata.unit,
            describe_binning(datamanager.batches.spec.binning),
        )

    def get_outputs(self, ray_bundle: RayBundle, /) -> dict[str, Any]:
        rays = scene.to_grid_rays(ray_bundle, self.metadata.scene_frame, self.field.spec.grid)
        return self.renderer.render_rays(rays, self.step)

    def get_metrics_dict(self, outputs: dict[str, Any], batch: Targets) -> dict[str, Tensor]:
        return self.compute_projection_metrics(self.renderer.predict_measurements(outputs, batch), batch["projection"])

    def get_loss_dict(self, outputs: dict[str, Any], batch: Targets, metrics_dict: Any = None) -> dict[str, Tensor]:
        return self.renderer.compute_losses(outputs, batch, self.step)

    def get_volumes(self) -> dict[str, Tensor]:
        volumes = super().get_volumes()
        if self.field.network.has_attention:
            volumes[ATTENTION_LEVEL] = self.field.compute_attention_levels()
        return volumes
