"""The interface between the Model and the training procedure of each variant."""

from typing import Any, Protocol

from torch import Tensor

from sciray.host.datamanager import Targets
from sciray.xray.projector import Rays


class Renderer(Protocol):
    """Predicts line integrals from a Field and computes its losses. It holds no state that a checkpoint needs."""

    def render_rays(self, rays: Rays, step: int) -> dict[str, Any]:
        """Return the Model's outputs for N rays in the voxel indices of the Field's grid.

        "projection" holds the (N,) line integrals of the primary beam. The other entries serve `compute_losses`.
        """

    def predict_measurements(self, outputs: dict[str, Any], targets: Targets) -> Tensor:
        """Return the (N,) line integrals that the detector should read, including scatter."""

    def compute_losses(self, outputs: dict[str, Any], targets: Targets, step: int) -> dict[str, Tensor]:
        """Return the weighted loss terms by name."""
