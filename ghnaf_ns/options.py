"""The model options of `ghnaf` and `ghnaf-paper`."""

from dataclasses import dataclass, field
from typing import Literal

from tyro.conf import Suppress

from ghnaf_ns.hyperparameters import DEFAULT_HYPERPARAMETERS, GhnafHyperparameters
from ghnaf_ns.network import GhnafNetworkConfig
from sciray.errors import UserError
from sciray.host.xray.model import XrayModelConfig
from sciray.kernels.tcnn import Implementation

RendererName = Literal["lattice", "rays"]


@dataclass
class VoxelRendererConfig:
    """Initialisation and regularisation of the voxel grid."""

    warm_start: bool = True
    """Initialise from a TV reconstruction with a fifth of the voxels. Otherwise initialise to zero."""
    smoothing: float = 1.0
    """Factor on the regularisation weight, which is derived from the data."""
    steering: bool = True
    """Use directional TV, which smooths along edges and not across them. Otherwise use isotropic TV."""


@dataclass
class RayRendererConfig:
    """Ray sampling and loss weights."""

    samples: int = 96
    """Number of samples per ray."""
    warm_up_steps: int = 200
    """Number of steps of unweighted least squares before rays are weighted by their variance."""
    attention_weight: float = 0.003
    """Weight of the gradient-guided attention loss."""
    sparsity_weight: float = 0.1
    """Weight of the sparsity loss."""
    occlusion_weight: float = 1.0
    """Weight of the occlusion loss."""


@dataclass
class GhnafOptions(XrayModelConfig):
    """The fields of `GhnafModelConfig`. They are separate from the Model, so that its parts can import them."""

    lattice: VoxelRendererConfig = field(default_factory=VoxelRendererConfig)
    """Initialisation and regularisation of the voxel grid."""
    rays: RayRendererConfig = field(default_factory=RayRendererConfig)
    """Ray sampling and loss weights."""
    network: GhnafNetworkConfig = field(default_factory=GhnafNetworkConfig)
    renderer: RendererName = "lattice"
    """The variant: "lattice" for `ghnaf`, "rays" for `ghnaf-paper`."""
    implementation: Implementation = "torch"
    """"tcnn" trains the hash grid and the MLPs with tinycudann, on a GPU."""
    likelihood: bool = True
    """Weight each ray by its learnt variance."""
    max_voxels: int | None = None
    """Maximum voxel count of the grid around the object. The default is 6.5 million on a CPU, 40 million on a GPU."""
    hyperparameters: Suppress[GhnafHyperparameters] = DEFAULT_HYPERPARAMETERS

    def check_values(self) -> None:
        super().check_values()
        if self.max_voxels is not None and self.max_voxels < 1:
            raise UserError(f"--pipeline.model.max-voxels must be at least 1, not {self.max_voxels}.")
        if not self.lattice.smoothing > 0:
            raise UserError(f"--pipeline.model.lattice.smoothing must be positive, not {self.lattice.smoothing:g}.")
