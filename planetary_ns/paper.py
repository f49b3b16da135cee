"""The Model of `planetary-paper`: de Almeida et al. (arXiv:2604.13235).

A radiance field and a neural height field are volume-rendered with Hapke shading, and trained together by Adam. The
loss is the sum of each branch's photometric MSE, the radiance field's angle-aware distortion loss, the L1 difference
between the branches' heights, and the annealed L1 difference from multi-view stereo (MVS) heights.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.field_components.field_heads import FieldHeadNames
from nerfstudio.field_components.mlp import MLP
from nerfstudio.fields.base_field import Field
from nerfstudio.model_components.ray_samplers import PDFSampler, UniformSampler
from torch import Tensor, nn
from tyro.conf import Suppress

from planetary_ns.base import TerrainModel, TerrainModelConfig
from planetary_ns.datamanager import DescentDataManager
from planetary_ns.field import HeightField, RadianceField, SceneBounds
from planetary_ns.losses import anneal_weight, compute_distortion_loss
from planetary_ns.solver.fit import Observations
from planetary_ns.solver.image_sampling import Scene
from planetary_ns.solver.photometric_residual import estimate_sharpest_albedo
from sciray.errors import UserError
from sciray.host.lazy_module import LazilyInitialized, require_initialized
from sciray.kernels.bridge import upload_async
from sciray.kernels.tcnn import Implementation
from sciray.terrain import hapke
from sciray.terrain.descent import MIN_EMISSION_COSINE
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.height_map import compute_normals
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import Array, Site
from sciray.terrain.terrain import Terrain, generate_rays

_NADIR = [[0], [0], [-1]]
_MIN_SIZE = 4
"""Of the layer count, the layer width and the sample counts."""


@dataclass
class PaperModelConfig(TerrainModelConfig):
    """The published method: a radiance field and a neural height field, with Hapke shading."""

    _target: type = field(default_factory=lambda: PaperModel)
    max_cells: int | None = 512
    """Maximum number of cells along a side of the grid on which the height field is exported."""
    lighting: Literal["hapke", "learned"] = "hapke"
    """"learned" replaces the reflectance model by an MLP of the view direction."""
    teacher: bool = True
    """Train the radiance-field branch too, and align the height field with it."""
    angle_aware: bool = True
    """Weight each ray's distortion loss by the cosine of its angle from the optical axis."""
    distortion_weight: float = 0.01
    """Weight of the radiance field's distortion loss."""
    alignment_weight: float = 0.1
    """Weight of the L1 difference between the heights of the two branches."""
    mvs_weight: float = 0.5
    """Initial weight of the L1 difference from the heights of the plane sweep and the prior. It is annealed to 0."""
    samples: tuple[int, int] = (128, 64)
    """Uniform and importance samples on each ray of the radiance field. The height field takes a quarter as many."""
    layers: int = 8
    """Number of layers in the height field's MLP."""
    width: int = 256
    """Width of those layers."""
    implementation: Implementation = "torch"
    """"tcnn" trains the hash grid and the small networks with tinycudann, on a GPU."""
    shadow_update_interval: Suppress[int] = 100
    """Steps between updates of the cast shadows. Chosen for speed."""
    height_sample_divisor: Suppress[int] = 4
    """Ratio of `samples` to the height field's samples. Chosen for speed."""
    height_loss_batch_divisor: Suppress[int] = 4
    """Ratio of the rays in a batch to the points in each height loss. Heuristic."""

    def check_values(self) -> None:
        super().check_values()
        for name, value in (("layers", self.layers), ("width", self.width), ("samples", min(self.samples))):
            if value < _MIN_SIZE:
                raise UserError(f"`{name}` must be at least {_MIN_SIZE}, not {value}.")


@dataclass(frozen=True)
class PaperSceneSpec:
    """What is derived from the data before the first step. Lengths are in metres from the grid's centre."""

    grid: GroundGrid
    min_z: float
    max_z: float
    mvs_points: Array
    """(N, 3) the targets of the MVS loss."""

    @property
    def bounds(self) -> SceneBounds:
        return SceneBounds(self.grid, self.min_z, self.max_z)


class PaperScene(LazilyInitialized[PaperSceneSpec]):
    """All trainable state: the two fields and the photometric parameters."""

    spec_type = PaperSceneSpec

    def __init__(self, config: PaperModelConfig, frame_count: int, channel_count: int) -> None:
        super().__init__()
        self.radiance_field = RadianceField(channel_count, config.implementation) if config.teacher else None
        self.height_field = HeightField(channel_count, config.layers, config.width, config.implementation)
        self.lighting_mlp = MLP(3, 3, 64, 1, implementation="torch") if config.lighting == "learned" else None
        self.log_gains = nn.Parameter(torch.zeros(frame_count))
        self.normalized_hapke_parameters = nn.Parameter(torch.zeros(len(hapke.PRIOR_SIGMAS)), config.learn_soil)
        """In units of hapke.PRIOR_SIGMAS, so that one learning rate suits them all."""

    def allocate_state(self, spec: PaperSceneSpec) -> None:
        super().allocate_state(spec)
        self.height_field.bounds = spec.bounds
        if self.radiance_field is not None:
            self.radiance_field.bounds = spec.bounds

    def get_photometry(self, *, has_hapke_parameters: bool) -> Photometry:
        if not has_hapke_parameters:
            return Photometry(self.log_gains.exp(), None)
        normalized = self.normalized_hapke_parameters
        parameters = normalized * upload_async(hapke.PRIOR_SIGMAS, normalized)
        lower, upper = upload_async(hapke.LOWER_BOUNDS, normalized), upload_async(hapke.UPPER_BOUNDS, normalized)
        return Photometry(self.log_gains.exp(), parameters.clamp(lower, upper))


class _RenderedRays(NamedTuple):
    albedo: Tensor
    """(N, channels)"""
    points: Tensor
    """(3, N) at the expected termination depth."""
    distortion: Tensor
    """(N,) the distortion loss."""


class _TrainingData(NamedTuple):
    observations: Observations
    mvs_points: Tensor
    """(3, N)"""


class PaperModel(TerrainModel):
    """`scene` is trained. `field` is its height field sampled on the grid, which `get_result` keeps up to date."""

    config: PaperModelConfig

    def populate_modules(self) -> None:
        super().populate_modules()
        self.scene = PaperScene(self.config, len(self.metadata.frames), self.metadata.image_shape[2])
        self.uniform_sampler = UniformSampler()
        self.pdf_sampler = PDFSampler(include_original=False)
        self._is_terrain_current = True
        self._sunlit_mask: Tensor | None = None
        self._training_data: _TrainingData | None = None

    @property
    def training_data(self) -> _TrainingData:
        return require_initialized(self._training_data, "the training data")

    def get_hapke_preset(self, site: Site) -> hapke.HapkeParameters | None:
        return super().get_hapke_preset(site) if self.config.lighting == "hapke" else None

    @torch.no_grad()
    def initialize_scene(self, datamanager: DescentDataManager) -> None:
        if datamanager.config.altimetry is not None:
            raise UserError("planetary-paper takes no altimetry. Give the points as its `prior`, or use planetary.")
        grid, initial_points, _ = self.initialize_terrain(datamanager)
        terrain = self.field.get_terrain()
        lowest, highest = map(float, terrain.height_map.points[2][terrain.view_counts > 0].aminmax())
        margin = (highest - lowest) / 2 + 0.02 * grid.warp_radius
        spec = PaperSceneSpec(
            grid,
            min_z=min(lowest, 0) - margin,
            max_z=max(highest, 0) + margin,
            mvs_points=initial_points.positions - grid.center,
        )
        self.scene.allocate_state(spec)
        self.scene.log_gains.copy_(terrain.photometry.gains.log())
        if (preset := self.get_hapke_preset(terrain.site)) is not None:
            self.scene.normalized_hapke_parameters.copy_(torch.tensor(np.divide(preset, hapke.PRIOR_SIGMAS)))

    def prepare_training(self, datamanager: DescentDataManager) -> None:
        mvs_points = self.scene.log_gains.new_tensor(self.scene.spec.mvs_points).T
        self._training_data = _TrainingData(datamanager.observations, mvs_points)

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in self.scene.named_parameters():
            groups.setdefault("hash_grid" if ".hash_grid." in name else "networks", []).append(parameter)
        return groups

    def get_outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        config, scene, frames = self.config, self.scene, self.metadata.frames
        if self.training:
            self._is_terrain_current = False
        frame_index, row, column = pixels
        origins, directions, suns = generate_rays(frames, scene.spec.grid.center, frame_index, column + 0.5, row + 0.5)
        # A ray near or above the horizon is replaced by a valid one and masked, which avoids synchronising a GPU.
        is_downward = directions[2] < -MIN_EMISSION_COSINE
        directions = directions.where(is_downward, upload_async(_NADIR, directions))

        sample_counts = tuple(count // config.height_sample_divisor for count in config.samples)
        surface = self._render_rays(scene.height_field, origins, directions, sample_counts)
        photometry = self._get_photometry()
        if scene.lighting_mlp is not None:
            shading = scene.lighting_mlp(directions.T)[:, 0].exp()
        else:
            x, y, _ = surface.points.detach()
            normals = compute_normals(scene.height_field.compute_slopes(x, y))
            shading = photometry.compute_shading(normals, suns, -directions, self._sample_sunlit_mask(x, y))
        radiance_per_albedo = (shading * photometry.gains[frame_index])[:, None]
        outputs = {"radiance": surface.albedo * radiance_per_albedo, "accumulation": is_downward[:, None].float()}

        if scene.radiance_field is not None:
            volume = self._render_rays(scene.radiance_field, origins, directions, config.samples)
            outputs["volume_radiance"] = volume.albedo * radiance_per_albedo.detach()
            outputs["distortion"] = volume.distortion
            if config.angle_aware:
                optical_axes = upload_async(frames.rotations[:, :, 2].T, directions)[:, frame_index]
                outputs["distortion"] = volume.distortion * (directions * optical_axes).sum(0).clamp(min=0)
        return outputs

    def get_loss_dict(
        self, outputs: dict[str, Tensor], batch: dict[str, Tensor], metrics_dict: Any = None
    ) -> dict[str, Tensor]:
        config, scene, mask = self.config, self.scene, outputs["accumulation"]
        point_count = len(batch["radiance"]) // config.height_loss_batch_divisor + 1

        def compute_photometric_loss(radiance: Tensor) -> Tensor:
            return (mask * (radiance - batch["radiance"]) ** 2).mean()

        def compute_height_loss(weight: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
            """The L1 difference, relative to the slab's thickness so that the weights suit any scale."""
            mean_error = (scene.height_field.compute_heights(x, y).heights - z).abs().mean()
            return weight * mean_error / scene.spec.bounds.thickness

        losses = {"colour": compute_photometric_loss(outputs["radiance"])}
        if mvs_weight := anneal_weight(config.mvs_weight, self.step, self.total_step_count):
            mvs_points = self.training_data.mvs_points
            indices = torch.randint(mvs_points.shape[1], (point_count,), device=self.device)
            losses["mvs"] = compute_height_loss(mvs_weight, *mvs_points[:, indices])
        if scene.radiance_field is not None:
            losses["teacher_colour"] = compute_photometric_loss(outputs["volume_radiance"])
            losses["distortion"] = config.distortion_weight * (mask[:, 0] * outputs["distortion"]).mean()
            x, y = scene.spec.grid.draw_random_positions(point_count, self.device)
            origins = torch.stack([x, y, torch.full_like(x, scene.spec.max_z)])
            directions = upload_async(_NADIR, origins).expand_as(origins)
            _, _, z = self._render_rays(scene.radiance_field, origins, directions, config.samples).points
            losses["alignment"] = compute_height_loss(config.alignment_weight, x, y, z)
        return losses

    def get_result(self) -> Terrain:
        if not self._is_terrain_current:
            self.field.set_terrain(self._sample_terrain())
            self._is_terrain_current = True
        return super().get_result()

    @torch.no_grad()
    def _sample_terrain(self) -> Terrain:
        """Return the height field on the grid. A Terrain's albedo includes the cast shadows."""
        grid, height_field, observations = (
            self.scene.spec.grid,
            self.scene.height_field,
            self.training_data.observations,
        )
        height_map, albedo = height_field.create_height_map(grid), height_field.create_albedo_map(grid)
        scene = Scene(observations.gray, self.metadata.frames, height_map, self._get_photometry())
        if scene.sun is not None:
            albedo = albedo * height_map.compute_sunlit_mask(scene.sun)
        view_counts = estimate_sharpest_albedo(scene, self.config.solver).view_counts
        return observations.create_terrain(scene, albedo, view_counts)

    def _get_photometry(self) -> Photometry:
        return self.scene.get_photometry(has_hapke_parameters=self.field.spec.has_hapke_parameters)

    def _render_rays(
        self, neural_field: Field, origins: Tensor, directions: Tensor, sample_counts: tuple[int, ...]
    ) -> _RenderedRays:
        """Volume-render (3, N) downward rays, with `sample_counts` uniform and then importance samples."""
        (uniform_count, importance_count), spec = sample_counts, self.scene.spec
        near, far = (((z - origins[2]) / directions[2]).clamp(min=0)[:, None] for z in (spec.max_z, spec.min_z))
        bundle = RayBundle(origins.T, directions.T, torch.ones_like(near), nears=near, fars=far)
        with torch.no_grad():
            uniform_samples = self.uniform_sampler(bundle, uniform_count)
            uniform_weights = uniform_samples.get_weights(neural_field.get_density(uniform_samples)[0])
            samples = self.pdf_sampler(bundle, uniform_samples, uniform_weights, importance_count)
        outputs = neural_field(samples)
        weights = samples.get_weights(outputs[FieldHeadNames.DENSITY])[:, :-1]
        # The last sample is opaque, so every ray terminates inside the slab.
        weights = torch.cat([weights, 1 - weights.sum(1, keepdim=True)], 1)
        edges = torch.cat([samples.spacing_starts[..., 0], samples.spacing_ends[:, -1]], 1)
        return _RenderedRays(
            albedo=(weights * outputs[FieldHeadNames.RGB]).sum(1),
            points=(weights * samples.frustums.get_positions()).sum(1).T,
            distortion=compute_distortion_loss(edges, weights[..., 0]),
        )

    def _sample_sunlit_mask(self, x: Tensor, y: Tensor) -> Tensor | float:
        """Return the Sun's visibility at (x, y), from a periodically updated shadow map at half resolution."""
        sun, full_grid = self.field.spec.sun, self.scene.spec.grid
        if sun is None:
            return 1.0
        grid = full_grid.with_cell_count(full_grid.cell_count // 2)
        if self._sunlit_mask is None or (self.training and self.step % self.config.shadow_update_interval == 0):
            self._sunlit_mask = self.scene.height_field.create_height_map(grid).compute_sunlit_mask(sun)
        return grid.sample_values(self._sunlit_mask[None], x, y)[0]
