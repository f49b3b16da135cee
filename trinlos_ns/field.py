"""The Field of TriNLOS: the network, and the hidden scene that it predicts."""

from dataclasses import dataclass
from typing import Any

import torch
from nerfstudio.cameras.rays import RaySamples
from nerfstudio.fields.base_field import Field
from torch import Tensor
from torch.nn import functional

from dataparsers.transient_dataset import get_scene_unit
from sciray.host.lazy_module import LazilyInitialized
from sciray.nlos.capture import Hidden, Slices, Wall
from sciray.nlos.preparation import PreparedCapture
from trinlos_ns.inference import predict_scene
from trinlos_ns.network import NetworkConfig, TriplaneNetwork
from trinlos_ns.solver_config import InferenceConfig


@dataclass(frozen=True)
class TriplaneSpec:
    """The voxel grid of the scene."""

    wall: Wall
    slices: Slices


class TriplaneField(LazilyInitialized[TriplaneSpec], Field):
    """Its parameters are the network's. Its buffers are the scene of the last `update_scene`."""

    spec_type = TriplaneSpec

    volume: Tensor
    """(slices, rows, columns) relative brightness of each voxel."""
    intensity: Tensor
    """(rows, columns) relative brightness, from 0 to 1."""
    depth: Tensor
    """(rows, columns) distance from the wall in metres, or 0 where `has_depth` is False."""
    has_depth: Tensor
    """(rows, columns) foreground mask."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.network = TriplaneNetwork(config)

    def allocate_state(self, spec: TriplaneSpec) -> None:
        """Allocate an empty scene on the grid `spec`."""
        super().allocate_state(spec)
        shape, device = spec.wall.shape, self.network.position_encodings.device
        self.register_buffer("volume", torch.zeros(spec.slices.count, *shape, device=device))
        self.register_buffer("intensity", torch.zeros(shape, device=device))
        self.register_buffer("depth", torch.zeros(shape, device=device))
        self.register_buffer("has_depth", torch.zeros(shape, dtype=torch.bool, device=device))

    def update_scene(self, prepared: PreparedCapture, config: InferenceConfig) -> None:
        """Replace the scene by the network's prediction for `prepared`. The number of slices may change."""
        scene = predict_scene(self.network, prepared, config)
        self.allocate_state(TriplaneSpec(scene.wall, scene.slices))
        depth = torch.from_numpy(scene.depth)
        self.volume.copy_(torch.from_numpy(scene.volume))
        self.intensity.copy_(torch.from_numpy(scene.intensity))
        self.depth.copy_(depth.nan_to_num(0))
        self.has_depth.copy_(depth.isfinite())

    def to_hidden(self) -> Hidden:
        """Return the scene as the record that exports and the viewer read."""
        return Hidden(
            self.spec.wall,
            self.spec.slices,
            intensity=self.intensity.cpu().numpy(),
            depth=self.depth.where(self.has_depth, torch.nan).cpu().numpy(),
            volume=self.volume.cpu().numpy(),
        )

    def get_density(self, ray_samples: RaySamples) -> tuple[Tensor, None]:
        """Return the (..., 1) relative brightness per metre of depth, interpolated trilinearly.

        Its integral along the wall's normal is the pixel's intensity. The samples are in Nerfstudio's scene.
        """
        wall, slices = self.spec.wall, self.spec.slices
        x, depth, y = (ray_samples.frustums.get_positions() * get_scene_unit(wall)).unbind(-1)
        # The extent in y is negative, since row 0 has the largest y.
        extents = wall.shape[1] * wall.pitch[1], -wall.shape[0] * wall.pitch[0], slices.count * slices.step
        coordinates = 2 * torch.stack([x, y, depth - slices.center], -1) / x.new_tensor(extents)
        values = functional.grid_sample(self.volume[None, None], coordinates.view(1, 1, 1, -1, 3), align_corners=False)
        return values.view(*x.shape, 1) / slices.step, None

    def get_outputs(self, ray_samples: RaySamples, density_embedding: Tensor | None = None) -> dict[Any, Tensor]:
        """Return no outputs: a transient capture has no colour."""
        return {}
