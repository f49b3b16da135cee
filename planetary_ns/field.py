"""The Fields: the gridded terrain, and planetary-paper's two neural fields.

Positions are in metres from the ground grid's centre, and densities are extinction coefficients in 1/m.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from nerfstudio.cameras.rays import RaySamples
from nerfstudio.field_components.activations import trunc_exp
from nerfstudio.field_components.field_heads import FieldHeadNames
from nerfstudio.field_components.mlp import MLP
from nerfstudio.fields.base_field import Field
from torch import Tensor, nn

from sciray.host.lazy_module import LazilyInitialized, require_initialized
from sciray.kernels import tcnn
from sciray.kernels.hashgrid import HashGrid
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.hapke import HapkeParameters
from sciray.terrain.height_map import HeightMap
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import Array, Site
from sciray.terrain.terrain import Terrain

_EMBEDDING_SIZE = 15
_OCTAVE_COUNT = 10
_POSITION_CHUNK_SIZE = 2**15


def compute_sigmoid_density(depth: Tensor, k1: Tensor | float, k2: Tensor | float) -> Tensor:
    """Return the paper's density k2 * sigmoid(k1 * (h - z)), where `depth` is h - z. k1 and k2 are in 1/m."""
    return k2 * torch.sigmoid(k1 * depth)


@dataclass(frozen=True)
class TerrainSpec:
    """The parts of a Terrain that are not tensors, and the sizes of those that are."""

    grid: GroundGrid
    site: Site
    sun: Array | None
    white_level: float
    channel_count: int
    frame_count: int
    has_uncertainty: bool
    has_hapke_parameters: bool


class TerrainField(LazilyInitialized[TerrainSpec], Field):
    """Holds a terrain in its buffers. The result, the exports and the viewer of both methods are read from it."""

    spec_type = TerrainSpec
    heights: Tensor
    albedo: Tensor
    view_counts: Tensor
    uncertainty: Tensor | None
    gains: Tensor
    hapke_parameters: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        for name in ("heights", "albedo", "view_counts", "uncertainty", "gains", "hapke_parameters"):
            self.register_buffer(name, torch.empty(0))
        self._terrain: Terrain | None = None

    def allocate_state(self, spec: TerrainSpec) -> None:
        super().allocate_state(spec)
        n, create_buffer = spec.grid.cell_count, self.heights.new_zeros
        self.heights = create_buffer(n + 1, n + 1)
        self.albedo = create_buffer(spec.channel_count, n, n)
        self.view_counts = create_buffer(n, n)
        self.uncertainty = create_buffer(n, n) if spec.has_uncertainty else None
        self.gains = create_buffer(spec.frame_count)
        self.hapke_parameters = create_buffer(len(HapkeParameters._fields)) if spec.has_hapke_parameters else None
        self._rebuild_terrain()

    def get_terrain(self) -> Terrain:
        """Return a view of the buffers. They are replaced, never modified, so it remains valid as a snapshot."""
        return require_initialized(self._terrain, "TerrainField")

    def set_terrain(self, terrain: Terrain) -> None:
        """Take the tensors of `terrain` as the buffers, without copying them."""
        self.spec = TerrainSpec(
            grid=terrain.height_map.grid,
            site=terrain.site,
            sun=terrain.sun,
            white_level=terrain.white_level,
            channel_count=len(terrain.albedo),
            frame_count=len(terrain.photometry.gains),
            has_uncertainty=terrain.uncertainty is not None,
            has_hapke_parameters=terrain.photometry.hapke_parameters is not None,
        )
        self.heights = terrain.height_map.heights
        self.albedo = terrain.albedo
        self.view_counts = terrain.view_counts
        self.uncertainty = terrain.uncertainty
        self.gains = terrain.photometry.gains
        self.hapke_parameters = terrain.photometry.hapke_parameters
        self._rebuild_terrain()

    def get_density(self, ray_samples: RaySamples) -> tuple[Tensor, Tensor]:
        """Return the (..., 1) density in 1/m, and the (..., channels) albedo.

        The transition from empty to opaque is as thick as the smallest cell. With k1 = k2, a vertical ray's
        transmittance is 1/2 exactly at the surface.
        """
        x, y, z = ray_samples.frustums.get_positions().unbind(-1)
        depth = self.get_terrain().height_map.sample_heights(x, y) - z
        k = 4 / self.spec.grid.min_cell_size
        albedo = self.spec.grid.sample_values(self.albedo, x, y).movedim(0, -1)
        return compute_sigmoid_density(depth[..., None], k, k), albedo

    def get_outputs(self, ray_samples: RaySamples, density_embedding: Tensor | None = None) -> dict[Any, Any]:
        return {FieldHeadNames.RGB: density_embedding}

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """torch replaces the buffers here when the module moves to another device."""
        super()._apply(*arguments, **options)
        if self.is_initialized:
            self._rebuild_terrain()
        return self

    def _rebuild_terrain(self) -> None:
        """The view is kept between calls because it caches derived maps, such as the slopes."""
        self._terrain = Terrain(
            height_map=HeightMap(self.spec.grid, self.heights),
            site=self.spec.site,
            albedo=self.albedo,
            view_counts=self.view_counts,
            uncertainty=self.uncertainty,
            photometry=Photometry(self.gains, self.hapke_parameters),
            sun=self.spec.sun,
            white_level=self.spec.white_level,
        )


@dataclass(frozen=True)
class SceneBounds:
    """The domain of the neural fields: a horizontal slab. The grid's warp serves as the scene contraction."""

    grid: GroundGrid
    min_z: float
    max_z: float

    @property
    def thickness(self) -> float:
        return self.max_z - self.min_z


class _NeuralField(Field):
    """Its colour output is a relative albedo: independent of the view direction, and near 1."""

    def __init__(self, channel_count: int, implementation: tcnn.Implementation) -> None:
        super().__init__()
        self.implementation = implementation
        self.albedo_mlp = MLP(_EMBEDDING_SIZE, 3, 64, channel_count, implementation="torch")
        self._bounds: SceneBounds | None = None

    @property
    def bounds(self) -> SceneBounds:
        return require_initialized(self._bounds, f"{type(self).__name__}.bounds")

    @bounds.setter
    def bounds(self, bounds: SceneBounds) -> None:
        self._bounds = bounds

    def decode_albedo(self, embedding: Tensor) -> Tensor:
        return trunc_exp(self._run_mlp(self.albedo_mlp, embedding))

    def get_outputs(self, ray_samples: RaySamples, density_embedding: Tensor | None = None) -> dict[Any, Tensor]:
        assert density_embedding is not None
        return {FieldHeadNames.RGB: self.decode_albedo(density_embedding)}

    def _run_mlp(self, mlp: MLP, inputs: Tensor) -> Tensor:
        if tcnn.is_enabled(self.implementation, self, inputs):
            return tcnn.run_mlp(list(mlp.layers), inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])
        return mlp(inputs)


class RadianceField(_NeuralField):
    """The paper's radiance-field branch: an unconstrained density on a multiresolution hash grid, as in nerfacto."""

    def __init__(self, channel_count: int, implementation: tcnn.Implementation) -> None:
        super().__init__(channel_count, implementation)
        self.hash_grid = HashGrid(levels=16, coarsest=16, finest=2048, log2_table_size=19)
        self.mlp = MLP(32, 2, 64, 1 + _EMBEDDING_SIZE, implementation="torch")

    def get_density(self, ray_samples: RaySamples) -> tuple[Tensor, Tensor]:
        """Return the (..., 1) density in 1/m, and the embedding of the albedo."""
        bounds, (x, y, z) = self.bounds, ray_samples.frustums.get_positions().unbind(-1)
        u, v = bounds.grid.to_normalized(x, y)
        # The slab is much wider than it is thick, so it takes only a quarter of the unit cube's height.
        positions = torch.stack([(u + 1) / 2, (v + 1) / 2, (z - bounds.min_z) / bounds.thickness / 4]).flatten(1)
        if tcnn.is_enabled(self.implementation, self, positions):
            features = tcnn.encode_positions(self.hash_grid, positions)
        else:
            features = self.hash_grid(positions)
        outputs = self._run_mlp(self.mlp, features.flatten(0, 1).T).unflatten(0, x.shape)
        log_density, embedding = outputs[..., :1], outputs[..., 1:]
        return trunc_exp(log_density) / bounds.thickness, embedding


class SurfaceSamples(NamedTuple):
    heights: Tensor
    """(...) z in metres."""
    embedding: Tensor
    """(..., features) the input of `decode_albedo`."""


class HeightField(_NeuralField):
    """The paper's height-field branch: an MLP from (x, y) to a height and an albedo, which is opaque below that."""

    def __init__(self, channel_count: int, layer_count: int, width: int, implementation: tcnn.Implementation) -> None:
        super().__init__(channel_count, implementation)
        # Half precision is too coarse for heights, so this network never runs on tinycudann.
        self.mlp = MLP(
            in_dim=2 + 4 * _OCTAVE_COUNT,
            num_layers=layer_count,
            layer_width=width,
            out_dim=1 + _EMBEDDING_SIZE,
            skip_connections=(layer_count // 2,),
            implementation="torch",
        )
        self.log_density_constants = nn.Parameter(torch.tensor([100.0, 200.0]).log())
        """The logarithms of k1 and k2 times the slab's thickness."""

    def compute_heights(self, x: Tensor, y: Tensor) -> SurfaceSamples:
        bounds = self.bounds
        coordinates = torch.stack(bounds.grid.to_normalized(x, y), -1)
        frequencies = 2 ** torch.arange(_OCTAVE_COUNT, device=x.device)
        phases = (coordinates[..., None] * frequencies * (math.pi / 2)).flatten(-2)
        outputs = self.mlp(torch.cat([coordinates, phases.sin(), phases.cos()], -1))
        logit, embedding = outputs[..., 0], outputs[..., 1:]
        # The bias maps an output of 0 to z = 0, so that training starts near the surface.
        fraction = torch.sigmoid(2 * logit + math.log(-bounds.min_z / bounds.max_z))
        return SurfaceSamples(bounds.min_z + bounds.thickness * fraction, embedding)

    def compute_slopes(self, x: Tensor, y: Tensor) -> Tensor:
        """Return (2, N) dz/dx and dz/dy, by central differences over about one cell of the grid."""
        grid = self.bounds.grid
        step = grid.min_cell_size * (1 + (x * x + y * y) / grid.warp_radius**2).sqrt() / 2
        stencil_x, stencil_y = torch.stack([x + step, x - step, x, x]), torch.stack([y, y, y + step, y - step])
        east, west, north, south = self.compute_heights(stencil_x, stencil_y).heights
        return torch.stack([east - west, north - south]) / (2 * step)

    def get_density(self, ray_samples: RaySamples) -> tuple[Tensor, Tensor]:
        """Return the (..., 1) density in 1/m, and the embedding of the albedo."""
        x, y, z = ray_samples.frustums.get_positions().unbind(-1)
        heights, embedding = self.compute_heights(x, y)
        k1, k2 = self.log_density_constants.exp() / self.bounds.thickness
        return compute_sigmoid_density((heights - z)[..., None], k1, k2), embedding

    @torch.no_grad()
    def create_height_map(self, grid: GroundGrid) -> HeightMap:
        """Return the heights at the corners of `grid`."""
        heights = self._evaluate_on_grid(grid, corners=True).heights
        return HeightMap(grid, heights.view(grid.cell_count + 1, -1))

    @torch.no_grad()
    def create_albedo_map(self, grid: GroundGrid) -> Tensor:
        """Return the (channels, n, n) albedo at the cell centres of `grid`."""
        albedo = self.decode_albedo(self._evaluate_on_grid(grid, corners=False).embedding)
        return albedo.T.unflatten(1, (grid.cell_count, -1))

    def _evaluate_on_grid(self, grid: GroundGrid, *, corners: bool) -> SurfaceSamples:
        positions = grid.get_positions(self.log_density_constants.device, corners=corners).flatten(1)
        chunks = [self.compute_heights(x, y) for x, y in positions.split(_POSITION_CHUNK_SIZE, 1)]
        return SurfaceSamples(*map(torch.cat, zip(*chunks, strict=True)))
