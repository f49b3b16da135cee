"""The Nerfstudio Model of `xgaussian` and `xgaussian-paper`."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackAttributes, TrainingCallbackLocation
from torch import Tensor

from sciray.host.datamanager import Targets
from sciray.host.xray import scene
from sciray.host.xray.model import XrayModel, describe_binning
from sciray.kernels.bridge import use_one_torch_thread
from sciray.xray.geometry import Geometry
from sciray.xray.result import XrayField
from xgaussian_ns.datamanager import ViewDataManager, ViewDataSpec
from xgaussian_ns.densification import Densifier
from xgaussian_ns.field import GaussianField
from xgaussian_ns.initialization import initialize_field
from xgaussian_ns.losses import VolumeRegularizer, compute_image_losses
from xgaussian_ns.options import XGaussianOptions
from xgaussian_ns.rasterize import check_gsplat, composite_with_gsplat

logger = logging.getLogger(__name__)

_FOREGROUND_PEAK_FRACTION = 0.02
"""In a camera's depth image, a pixel shows the object if it exceeds this fraction of the peak line integral."""


@dataclass
class XGaussianModelConfig(XGaussianOptions):
    """X-Gaussian model options."""

    _target: type = field(default_factory=lambda: XGaussianModel)


class XGaussianModel(XrayModel[Geometry, ViewDataSpec, ViewDataManager]):
    """Connects a `GaussianField` to Nerfstudio. The objective is the image loss plus the `VolumeRegularizer`."""

    config: XGaussianModelConfig
    field: GaussianField
    regularizer: VolumeRegularizer | None = None
    """None if training has none: for alpha compositing, or with `smoothing` 0."""
    _result_field: XrayField | None = None

    def create_field(self) -> GaussianField:
        return GaussianField(self.config.blending, self.config.features, self.config.hyperparameters)

    def populate_modules(self) -> None:
        super().populate_modules()
        self.export_names = ("projections", "gaussians")
        if self.field.has_volume:
            self.export_names = ("volume", *self.export_names)

    def initialize_scene(self, datamanager: ViewDataManager) -> None:
        initialize_field(self.field, datamanager, self.config)

    def derive_data_spec(self, datamanager: ViewDataManager) -> ViewDataSpec:
        return ViewDataSpec(self.field.spec.binning, self.field.spec.discrepancy)

    def prepare_training(self, datamanager: ViewDataManager) -> None:
        spec = self.field.spec
        if self._is_using_gsplat():
            check_gsplat()
        if self.field.has_volume and self.config.smoothing > 0:
            self.regularizer = VolumeRegularizer(spec, datamanager.batches.binned_scan, self.metadata.peak, self.config)
        logger.info(
            "%d Gaussians, of at most %d%s.", len(self.field), spec.max_gaussian_count, describe_binning(spec.binning)
        )

    def _is_using_gsplat(self) -> bool:
        return self.config.implementation == "gsplat" and self.device.type == "cuda"

    def get_training_callbacks(
        self, training_callback_attributes: TrainingCallbackAttributes
    ) -> list[TrainingCallback]:
        callbacks = super().get_training_callbacks(training_callback_attributes)
        optimizers = training_callback_attributes.optimizers
        densifier = Densifier(self.config.density, self.field, optimizers.optimizers, self.total_step_count)

        def update_gaussians(step: int) -> None:
            spec = self.field.spec
            detector_half_width = self.metadata.geometry.shape[1] / spec.binning / 2 * spec.pixel_size
            densifier.update_gaussians(step, spec.max_gaussian_count, detector_half_width)
            # Densification replaces the parameters.
            optimizers.parameters = self.get_param_groups()
            self.clear_cache()

        return [*callbacks, TrainingCallback([TrainingCallbackLocation.AFTER_TRAIN_ITERATION], update_gaussians)]

    def get_outputs(self, geometry: Geometry, /) -> dict[str, Any]:
        if self._is_using_gsplat():
            return {"projection": self.field.to_composited_gaussians().render_views(geometry, composite_with_gsplat)}
        gaussians = self.field.to_gaussians()
        return {"projection": gaussians.render_views(geometry), "gaussians": gaussians}

    def get_metrics_dict(self, outputs: dict[str, Any], batch: Targets) -> dict[str, Any]:
        metrics = self.compute_projection_metrics(outputs["projection"], batch["projection"])
        return {**metrics, "gaussians": len(self.field)}

    def get_loss_dict(self, outputs: dict[str, Any], batch: Targets, metrics_dict: Any = None) -> dict[str, Tensor]:
        config = self.config
        terms = compute_image_losses(
            outputs["projection"], batch["projection"], self.metadata.peak, config.ssim_share, config.hyperparameters
        )
        if self.training and self.regularizer is not None:
            terms["regularization"] = self.regularizer.compute_loss(outputs["gaussians"], self.step)
        return terms

    def clear_cache(self) -> None:
        super().clear_cache()
        self._result_field = None

    @torch.no_grad()
    def get_result_field(self) -> XrayField:
        if self._result_field is None:
            self._result_field = self.field.to_gaussians()
        return self._result_field

    @torch.no_grad()
    def get_outputs_for_camera(self, camera: Cameras, obb_box: Any = None) -> dict[str, Tensor]:
        """Rasterise the Gaussians. A camera that has no flat detector, such as a fisheye, uses the voxelised field."""
        geometry = scene.to_geometry(camera, self.metadata.scene_frame)
        if geometry is None:
            return super().get_outputs_for_camera(camera, obb_box)
        gaussians, discrepancy = self.get_result_field(), self.field.spec.discrepancy
        with use_one_torch_thread():
            projection = gaussians.render_preview(geometry)[0, ..., None]
            is_foreground = projection > _FOREGROUND_PEAK_FRACTION * self.metadata.peak
            distances = float(camera.camera_to_worlds[..., 3].norm()) * is_foreground
            if discrepancy:
                projection = discrepancy.apply_hardening(projection)
            return self.create_camera_outputs(projection, distances)
