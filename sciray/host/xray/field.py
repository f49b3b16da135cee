"""The base class of the X-ray methods' Fields."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from nerfstudio.cameras.rays import RaySamples
from nerfstudio.field_components.field_heads import FieldHeadNames
from nerfstudio.fields.base_field import Field
from torch import Tensor, nn

from sciray.host.lazy_module import LazilyInitialized
from sciray.xray.discrepancy import Discrepancy
from sciray.xray.grid import Grid
from sciray.xray.voxel_field import VoxelField


@dataclass(frozen=True)
class XraySpec:
    """What the initialisation derives from the scan. It is saved, so that a run opens the same on any device."""

    grid: Grid
    """The voxel grid around the object."""
    reference_attenuation: float
    """sum(mu^2) / sum(mu) of the initial reconstruction, in 1/mm."""
    discrepancy: Discrepancy | None
    """Beam hardening and scatter, or None if they are not modelled."""


class FieldSamples(NamedTuple):
    """A Field's values at a set of positions."""

    attenuation: Tensor
    """Linear attenuation coefficient, in 1/mm."""
    uncertainty: Tensor | None
    """Its standard deviation in 1/mm, if the method estimates one."""


class AttenuationField[Spec: XraySpec](LazilyInitialized[Spec], Field):
    """Holds all state of an X-ray reconstruction. The result, the exports and the viewer are derived from it.

    Positions are in the scan's own frame, in mm, and not in Nerfstudio's scene coordinates.
    """

    @property
    def has_volume(self) -> bool:
        """Whether the field defines an attenuation. If not, it can only render views."""
        return True

    @abstractmethod
    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return the parameters by the name of their optimiser."""

    @abstractmethod
    def sample_positions(self, positions: Tensor) -> FieldSamples:
        """Return (N,) values at (N, 3) positions. The attenuation is 0 outside `spec.grid`."""

    @abstractmethod
    def to_voxel_field(self) -> VoxelField:
        """Return the field on the voxels of `spec.grid`."""

    def get_density(self, ray_samples: RaySamples) -> tuple[Tensor, Tensor | None]:
        """Return (..., 1) the attenuation in 1/mm, and as the embedding its uncertainty, if there is one."""
        positions = ray_samples.frustums.get_positions()
        shape = (*positions.shape[:-1], 1)
        attenuation, uncertainty = self.sample_positions(positions.reshape(-1, 3))
        return attenuation.view(shape), None if uncertainty is None else uncertainty.view(shape)

    def get_outputs(
        self, ray_samples: RaySamples, density_embedding: Tensor | None = None
    ) -> dict[FieldHeadNames, Tensor]:
        """Return the uncertainty, if there is one. An X-ray field has no colour."""
        return {} if density_embedding is None else {FieldHeadNames.UNCERTAINTY: density_embedding}
