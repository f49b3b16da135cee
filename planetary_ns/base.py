"""The base of both planetary Models: the initial terrain, and rendering for the viewer, ns-render and ns-eval."""

import logging
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor
from tyro.conf import Suppress

from dataparsers.descent_dataset import DescentMetadata, to_display_rgb
from planetary_ns.datamanager import DescentDataManager
from planetary_ns.field import TerrainField
from planetary_ns.panel import TerrainPanel
from planetary_ns.solver import initialization
from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.fit import Observations, create_initial_terrain
from sciray.errors import UserError, check_ranges
from sciray.host.model import ScirayModel, ScirayModelConfig
from sciray.terrain import hapke
from sciray.terrain.descent import Frames
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.height_map import HeightMap
from sciray.terrain.maps import HILLSHADE_LIGHT
from sciray.terrain.site import GroundPoints, Site
from sciray.terrain.terrain import RenderedPixels, Terrain
from sciray.visualization.figures import ColorScale
from sciray.visualization.terrain import TerrainVisualizer

logger = logging.getLogger(__name__)

_PIXEL_CHUNK_SIZE = 2**17
_BACKGROUND_DEPTH = 100
"""Scene units."""


@dataclass
class TerrainModelConfig(ScirayModelConfig):
    """Options of both planetary methods."""

    max_cells: int | None = None
    """Maximum number of cells along a side of the ground grid. The default is 1280 on a CPU and 2048 on a GPU."""
    sweep: bool = True
    """Initialise the surface by plane-sweep stereo. Without it, only the data manager's prior is used."""
    soil: Literal["auto", "moon", "mars", "none"] = "auto"
    """Preset of the Hapke parameters. "auto" is "mars" on Mars and Earth, else "moon". "none" disables shading."""
    learn_soil: bool = True
    """Fit the Hapke parameters, starting from the preset."""
    solver: Suppress[SolverConfig] = SolverConfig()  # noqa: RUF009 (it is frozen)

    def check_values(self) -> None:
        super().check_values()
        check_ranges(max_cells=(self.max_cells, initialization.MIN_CELL_COUNT, initialization.MAX_CELL_COUNT))


class TerrainInitialization(NamedTuple):
    grid: GroundGrid
    """At the final resolution. The initial terrain is on a coarser level."""
    initial_points: GroundPoints
    """From the plane sweep and the prior."""
    control_points: GroundPoints | None


class TerrainModel(ScirayModel[Tensor, Terrain, None, DescentDataManager]):
    config: TerrainModelConfig
    metadata: DescentMetadata
    export_names = ("dem", "surface")
    panel_type = TerrainPanel

    def populate_modules(self) -> None:
        self.metadata = self.kwargs["metadata"]["descent"]
        self.field = TerrainField()

    def get_hapke_preset(self, site: Site) -> hapke.HapkeParameters | None:
        """Return the initial Hapke parameters, or None if shading is not modelled."""
        if self.metadata.frames.suns is None or self.config.soil == "none":
            return None
        return hapke.get_preset(site.body if self.config.soil == "auto" else self.config.soil)

    def initialize_terrain(self, datamanager: DescentDataManager) -> TerrainInitialization:
        """Set the field to a coarse terrain through the points of the plane sweep and the prior."""
        config, observations, descent = self.config, datamanager.observations, datamanager.descent
        prior, control_points = datamanager.read_prior(), datamanager.read_altimetry()
        self.report_notes(points.description for points in (prior, control_points) if points is not None)
        logger.info("Estimating the initial surface...")
        if config.sweep:
            points = initialization.find_initial_points(
                observations, prior, config.solver, lambda note: self.report_notes([note])
            )
        elif prior is not None:
            points = prior
        else:
            raise UserError("`sweep=False` needs a `prior` for the initial surface.")
        if control_points is not None:
            initialization.check_control_point_datum(descent, control_points, points, config.solver)

        max_cell_count = config.max_cells or initialization.get_default_cell_count(self.device)
        grid = initialization.plan_ground_grid(descent, points, max_cell_count)
        height_map = initialization.create_initial_height_map(observations, points, grid, config.solver)
        hapke_preset = self.get_hapke_preset(descent.site)
        self.field.set_terrain(create_initial_terrain(observations, height_map, hapke_preset, config.solver))
        logger.info(
            f"The ground grid has a radius of {grid.radius:.5g} m and {grid.cell_count}x{grid.cell_count} cells, "
            f"of {grid.min_cell_size:.3g} m at the landing site."
        )
        return TerrainInitialization(grid, points, control_points)

    def derive_data_spec(self, datamanager: DescentDataManager) -> None:
        """Every terrain takes the same batches."""

    def get_result(self) -> Terrain:
        return self.field.get_terrain()

    def get_frames(self) -> Frames:
        """Return the cameras with which the terrain is consistent."""
        return self.metadata.frames

    def create_visualizer(self, datamanager: DescentDataManager) -> TerrainVisualizer:
        terrain, solver_config = self.get_result(), self.config.solver

        def compute_stereo_baseline() -> HeightMap:
            observations = Observations.from_descent(datamanager.descent, None, self.device)
            points = initialization.find_initial_points(observations, datamanager.read_prior(), solver_config)
            return initialization.create_initial_height_map(
                observations, points, terrain.height_map.grid, solver_config
            )

        return TerrainVisualizer(
            terrain, datamanager.descent, self.get_frames(), datamanager.held_out_mask, compute_stereo_baseline
        )

    def get_metrics_dict(self, outputs: dict[str, Tensor], batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the RMSE and PSNR of the pixels whose rays intersect the surface, with the white level as the peak."""
        mask = outputs["accumulation"]
        squared_errors = (outputs["radiance"].detach() - batch["radiance"]).square().mean(-1, keepdim=True)
        rmse = ((squared_errors.nan_to_num() * mask).sum() / mask.sum()).sqrt()
        return {"rmse": rmse, "psnr": -20 * rmse.log10()}

    def get_image_metrics_and_images(
        self, outputs: dict[str, Tensor], batch: dict[str, Tensor]
    ) -> tuple[dict[str, float], dict[str, Tensor]]:
        predicted, measured = outputs["radiance"], batch["radiance"]
        scored_outputs = {"radiance": predicted, "accumulation": outputs["accumulation"] * batch["is_scored"]}
        metrics = {name: float(value) for name, value in self.get_metrics_dict(scored_outputs, batch).items()}
        residual = (0.5 + 5 * (predicted - measured).nan_to_num()).clamp(0, 1).expand(-1, -1, 3)
        comparison = torch.cat([to_display_rgb(measured), to_display_rgb(predicted), residual], 1)
        return metrics, {"measured_predicted_residual": comparison}

    @torch.no_grad()
    def get_outputs_for_camera(self, camera: Cameras, obb_box: Any = None) -> dict[str, Tensor]:
        """Render any camera. One of the descent's frames is rendered with its refined pose, its gain and its Sun."""
        image_shape = int(camera.height), int(camera.width)
        if "frame" in (camera.metadata or {}) and image_shape == self.metadata.image_shape[:2]:
            return self._render_frame(int(camera.metadata["frame"]))
        bundle = camera.generate_rays(0, keep_shape=True)
        # Nerfstudio's fisheye model gives a NaN ray for a pixel that is centred exactly on the principal point.
        optical_axis = -camera.camera_to_worlds.view(3, 4)[:, 2].to(bundle.directions)
        bundle.directions = bundle.directions.where(bundle.directions.isfinite(), optical_axis)
        return self.get_outputs_for_camera_ray_bundle(bundle)

    @torch.no_grad()
    def get_outputs_for_camera_ray_bundle(self, camera_ray_bundle: RayBundle) -> dict[str, Tensor]:
        terrain, bundle = self.get_result(), camera_ray_bundle.to(self.device)
        origins, directions = (vectors.reshape(-1, 3).T.contiguous() for vectors in (bundle.origins, bundle.directions))
        scene_origin = origins.new_tensor(self.metadata.scene_origin - terrain.height_map.grid.center)
        intersections = terrain.intersect_rays(origins * self.metadata.scene_unit + scene_origin[:, None], directions)
        radiance = terrain.compute_nominal_radiance(intersections.points, -directions).T
        outputs = self._compose_outputs(terrain, RenderedPixels(radiance, intersections))
        return {name: values.view(*bundle.shape, -1) for name, values in outputs.items()}

    def _render_frame(self, frame_index: int) -> dict[str, Tensor]:
        terrain, frames, image_shape = self.get_result(), self.get_frames(), self.metadata.image_shape[:2]
        pixels = torch.as_tensor(np.indices((1, *image_shape)).reshape(3, -1), device=self.device)
        pixels[0] = frame_index
        chunks = [
            self._compose_outputs(terrain, terrain.render_pixels(frames, chunk))
            for chunk in pixels.split(_PIXEL_CHUNK_SIZE, 1)
        ]
        return {name: torch.cat([chunk[name] for chunk in chunks]).view(*image_shape, -1) for name in chunks[0]}

    def _compose_outputs(self, terrain: Terrain, rendered: RenderedPixels) -> dict[str, Tensor]:
        """Return the (N, channels) outputs by name. The first is the one that Nerfstudio shows by default."""
        points, distances = rendered.intersections
        is_observed = terrain.is_observed_hit(rendered.intersections)[:, None]
        normals = terrain.height_map.sample_normals(points[0], points[1])
        hillshade = (points.new_tensor(HILLSHADE_LIGHT) @ normals).clamp(min=0)[:, None]
        elevation_scale = ColorScale("", *terrain.elevation_range, "turbo")
        elevation_colors = elevation_scale.apply_colormap(terrain.compute_elevations(points))
        return {
            "rgb": to_display_rgb(rendered.radiance) * is_observed,
            "height": elevation_colors * (0.3 + 0.7 * hillshade) * is_observed,
            "shading": hillshade.expand(-1, 3) * is_observed,
            "radiance": rendered.radiance,
            "depth": torch.where(is_observed, distances[:, None] / self.metadata.scene_unit, _BACKGROUND_DEPTH),
            "accumulation": is_observed.float(),
        }
