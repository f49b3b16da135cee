"""The base class of the X-ray methods' Models: what the viewer, ns-eval, ns-render and ns-export need of them."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor, nn
from tyro.conf import Suppress

from sciray.host.model import ScirayModel, ScirayModelConfig
from sciray.host.xray import scene
from sciray.host.xray.datamanager import XrayDataManager
from sciray.host.xray.dataset import METADATA_KEY, ScanMetadata, to_display_image
from sciray.host.xray.field import AttenuationField
from sciray.host.xray.panel import VolumePanel
from sciray.visualization.xray import ATTENUATION, DISCREPANCY, UNCERTAINTY, XrayVisualizer
from sciray.xray.discrepancy import DiscrepancyMode
from sciray.xray.result import XrayField, XrayResult
from sciray.xray.solver_config import DEFAULT_SOLVER_CONFIG, CtSolverConfig
from sciray.xray.voxel_field import VoxelField

_BACKGROUND_DEPTH = 100
"""The depth, in scene units, of a ray that does not intersect the object."""
_RESIDUAL_GAIN = 10
"""The factor by which evaluation images amplify the residual."""


@dataclass
class XrayModelConfig(ScirayModelConfig):
    """Options of all X-ray models."""

    discrepancy: DiscrepancyMode = "auto"
    """Model beam hardening and scatter. "auto" does so if they explain over 30% of the views' inconsistency."""
    solver: Suppress[CtSolverConfig] = DEFAULT_SOLVER_CONFIG
    """The constants of the initialisation and of the regulariser."""


class XrayModel[Batch, DataSpec, DataManagerT: XrayDataManager[Any, Any]](
    ScirayModel[Batch, XrayResult, DataSpec, DataManagerT]
):
    """Derives the result, the visualiser and camera images from `field`.

    Cameras are rendered from the voxelised field, which is cached until the next training step. That is as fast as
    the projector, whatever the field's representation.
    """

    export_names: tuple[str, ...] = ("volume", "projections")
    panel_type = VolumePanel
    field: AttenuationField[Any]
    metadata: ScanMetadata
    _voxel_field: VoxelField | None = None

    @abstractmethod
    def create_field(self) -> AttenuationField[Any]:
        """Return the Field, before its state is allocated."""

    def populate_modules(self) -> None:
        self.metadata = self.kwargs["metadata"][METADATA_KEY]
        self.field = self.create_field()

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        return self.field.get_param_groups()

    def forward(self, inputs: Batch) -> dict[str, Any]:
        if self.training:
            self.clear_cache()
        return super().forward(inputs)

    def clear_cache(self) -> None:
        """Discard what was derived from the field's parameters."""
        self._voxel_field = None

    @torch.no_grad()
    def get_voxel_field(self) -> VoxelField:
        if self._voxel_field is None:
            self._voxel_field = self.field.to_voxel_field()
        return self._voxel_field

    def get_result_field(self) -> XrayField:
        """Return the representation that is exported."""
        return self.get_voxel_field()

    def get_result(self) -> XrayResult:
        metadata = self.metadata
        return XrayResult(
            self.get_result_field(),
            self.field.spec.discrepancy,
            metadata.geometry,
            metadata.unit,
            metadata.mm_per_unit,
            metadata.peak,
        )

    def get_volumes(self) -> dict[str, Tensor]:
        """Return the volumes that the viewer offers, by label. They are on the grid of the field's spec."""
        if not self.field.has_volume:
            return {}
        voxel_field = self.get_voxel_field()
        volumes = {
            ATTENUATION: voxel_field.attenuation,
            UNCERTAINTY: voxel_field.uncertainty,
            DISCREPANCY: voxel_field.discrepancy,
        }
        return {label: volume for label, volume in volumes.items() if volume is not None}

    @torch.no_grad()
    def create_visualizer(self, datamanager: DataManagerT) -> XrayVisualizer:
        return XrayVisualizer(
            result=self.get_result(),
            scan=datamanager.full_scan,
            held_out_scan=datamanager.held_out_scan,
            grid=self.field.spec.grid,
            volumes=self.get_volumes(),
            device=self.device,
        )

    @torch.no_grad()
    def get_outputs_for_camera_ray_bundle(self, camera_ray_bundle: RayBundle) -> dict[str, Tensor]:
        voxel_field, scene_frame = self.get_voxel_field(), self.metadata.scene_frame
        rays = scene.to_grid_rays(camera_ray_bundle.to(self.device), scene_frame, voxel_field.grid)
        t_near, _ = rays.intersect_box(voxel_field.grid.shape)
        distances = t_near / scene_frame.spacing[0]
        outputs = self.create_camera_outputs(voxel_field.project_rays(rays)[:, None], distances[:, None])
        return {name: image.view(*camera_ray_bundle.shape, -1) for name, image in outputs.items()}

    def create_camera_outputs(self, projection: Tensor, distances: Tensor) -> dict[str, Tensor]:
        """Return a camera's output images.

        Args:
            projection: (..., 1) line integrals.
            distances: (..., 1) distances to the object in scene units, or 0 for a ray that does not intersect it.
        """
        return {
            "rgb": to_display_image(projection, self.metadata.peak),
            "projection": projection,
            "accumulation": 1 - torch.exp(-projection),
            "depth": torch.where(distances > 0, distances, _BACKGROUND_DEPTH),
        }

    def compute_projection_metrics(self, predicted: Tensor, measured: Tensor) -> dict[str, Tensor]:
        """Return the RMS error of the line integrals that are not NaN, and the PSNR for the training scan's peak."""
        rmse = (predicted.detach() - measured).square().nanmean().sqrt()
        return {"rmse": rmse, "psnr": 20 * torch.log10(self.metadata.peak / rmse)}

    def get_image_metrics_and_images(
        self, outputs: dict[str, Tensor], batch: dict[str, Tensor]
    ) -> tuple[dict[str, float], dict[str, Tensor]]:
        predicted, measured, pixel_mask = outputs["projection"], batch["projection"], batch["pixel_mask"]
        if discrepancy := self.field.spec.discrepancy:
            predicted = discrepancy.apply_scatter(predicted[None, ..., 0])[0, ..., None]
        metrics = self.compute_projection_metrics(predicted[pixel_mask], measured[pixel_mask])
        peak = self.metadata.peak
        amplified_residual = peak / 2 + _RESIDUAL_GAIN * (predicted - measured)
        images = [to_display_image(image, peak) for image in (measured, predicted, amplified_residual)]
        scores = {name: float(value) for name, value in metrics.items()}
        return scores, {"measured_predicted_residual": torch.cat(images, 1)}


def describe_binning(binning: int) -> str:
    """Return the clause that ends a model's start-up message. It is empty if the pixels are not binned."""
    return f", from pixels binned {binning}x{binning}" if binning > 1 else ""
