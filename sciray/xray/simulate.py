"""Simulation of measured projections from ideal line integrals: beam hardening, scatter and Poisson noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sciray.errors import UserError
from sciray.xray import images

_ENERGY_BIN_COUNT = 8
_SCATTER_WIDTH = 0.1
"""Standard deviation of the scatter kernel, as a fraction of the detector's longer side."""


@dataclass(frozen=True)
class Exposure:
    """The beam and the detector."""

    photons: float = 1e5
    """Mean photon count of a pixel in air. 0 disables the noise."""
    hardening: float = 0.0
    """Beam hardening: standard deviation of the attenuation over the spectrum, relative to its mean. 0.3 is usual for
    an X-ray tube."""
    scatter: float = 0.0
    """Fraction of the attenuated photons that arrive at the detector as scatter. 0.02 is mild."""
    seed: int = 0
    """Seed of the noise."""

    def __post_init__(self) -> None:
        limits = {"photons": (self.photons, 1e15), "hardening": (self.hardening, 1), "scatter": (self.scatter, 1)}
        for name, (value, max_value) in limits.items():
            if not 0 <= value <= max_value:
                raise UserError(f"`{name}` must be from 0 to {max_value:g}, not {value:g}.")

    def simulate_measurement(self, ideal: Tensor) -> Tensor:
        """Return (views, rows, columns) measured line integrals, on the CPU.

        The attenuation is log-normal over the spectrum, with a mean factor of 1, so a thin object keeps its value.
        """
        quantiles = torch.special.ndtri((torch.arange(_ENERGY_BIN_COUNT) + 0.5) / _ENERGY_BIN_COUNT)
        attenuation_factors = torch.exp(self.hardening * quantiles / quantiles.std(correction=0))
        attenuation_factors /= attenuation_factors.mean()
        generator = torch.Generator().manual_seed(self.seed)
        sigma = _SCATTER_WIDTH * max(ideal.shape[1:])
        measured = []
        for view in ideal.cpu():
            transmission = torch.exp(-view.double()[..., None] * attenuation_factors).mean(-1)
            if self.scatter:
                transmission += self.scatter * images.blur_images(1 - transmission.float(), sigma, sigma)
            if self.photons:
                # A count of zero has no logarithm. Half a photon is the usual substitute.
                transmission = torch.poisson(transmission * self.photons, generator).clamp(min=0.5) / self.photons
            measured.append(-transmission.log().float())
        return torch.stack(measured)
