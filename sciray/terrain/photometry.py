"""The photometric model: from albedo and viewing geometry to a pixel value."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sciray.terrain import hapke
from sciray.terrain.hapke import HapkeParameters


@dataclass(frozen=True)
class Photometry:
    """A pixel's value is gain * albedo * I/F."""

    gains: Tensor
    """(F,) one for each frame."""
    hapke_parameters: Tensor | None
    """(7,) the fields of HapkeParameters, as the vector that is optimised. If None, I/F is 1."""

    def compute_shading(
        self, normal: Tensor, sun: Tensor | None, view: Tensor, sun_visibility: Tensor | float = 1.0
    ) -> Tensor:
        """Return I/F from (3, ...) unit vectors that point away from the surface."""
        if self.hapke_parameters is None:
            return torch.ones_like(normal[0])
        return hapke.compute_shading(HapkeParameters(*self.hapke_parameters), normal, sun, view, sun_visibility)
