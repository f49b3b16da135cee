"""A model of beam hardening and scatter, which make measured line integrals differ from ideal ones.

Beam hardening follows GH-NAF: if the ideal line integral p is uniform on p +- x over the spectrum, the primary beam
measures p - ln(sinh(x) / x). Scatter is the attenuated fraction of the beam, convolved with a sum of Gaussians.
`sciray.xray.discrepancy_calibration` estimates the parameters.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sciray.xray import images
from sciray.xray.scan import Scan

DiscrepancyMode = Literal["auto", "on", "off"]

SCATTER_WIDTHS = (0.04, 0.1, 0.25)
"""Standard deviations of the scatter kernels, as fractions of the detector's longer side.

They define the stored weights `Discrepancy.scatter`, and so are part of the checkpoint format.
"""


def compute_hardening_deficit(half_width: Tensor) -> Tensor:
    """Return ln(sinh(x) / x) for x = `half_width`, in a form that is stable near 0 and for large x."""
    small, large = half_width.clamp(-0.3, 0.3), half_width.abs().clamp(min=0.3)
    series = small**2 / 6 - small**4 / 180 + small**6 / 2835
    is_small = half_width.abs() < 0.3
    return torch.where(is_small, series, large + torch.log1p(-torch.exp(-2 * large)) - torch.log(2 * large))


def compute_scatter_basis(projections: Tensor) -> Tensor:
    """Return (kernels, views, rows, columns): 1 - exp(-projections), convolved with each scatter kernel."""
    attenuated_fraction = 1 - torch.exp(-images.fill_invalid_pixels(projections))
    sigmas = [width * max(projections.shape[1:]) for width in SCATTER_WIDTHS]
    return torch.stack([images.blur_images(attenuated_fraction, sigma, sigma) for sigma in sigmas])


def add_scatter(primary: Tensor, scatter: Tensor) -> Tensor:
    """Return -ln(exp(-primary) + scatter), for line integrals `primary` and `scatter` relative to the flat field."""
    return -torch.logaddexp(-primary, scatter.clamp(min=1e-30).log())


@dataclass(frozen=True)
class Discrepancy:
    """The parameters of beam hardening and scatter. Projections are (views, rows, columns) line integrals."""

    hardening: float
    """Half-width of the attenuation's distribution over the spectrum, relative to its mean."""
    scatter: tuple[float, ...]
    """The weight of each kernel of `compute_scatter_basis`."""

    def compute_scatter(self, projections: Tensor) -> Tensor:
        """Return the scatter intensity, relative to the flat field."""
        return torch.tensordot(projections.new_tensor(self.scatter), compute_scatter_basis(projections), 1)

    def apply_hardening(self, ideal: Tensor) -> Tensor:
        """Return the line integrals of the polychromatic primary beam."""
        return ideal - compute_hardening_deficit(self.hardening * ideal.clamp(min=0))

    def apply_scatter(self, primary: Tensor) -> Tensor:
        """Return the projections that the detector measures."""
        # The scatter is a function of the measured view, which includes it: two fixed-point iterations.
        first_iterate = add_scatter(primary, self.compute_scatter(primary))
        return add_scatter(primary, self.compute_scatter(first_iterate))

    def remove_scatter(self, measured: Tensor) -> Tensor:
        """Return the projections of the primary beam."""
        scatter_fraction = self.compute_scatter(measured) * measured.clamp(max=50).exp()
        # With noise, a pixel's intensity can be lower than the scatter alone.
        return measured - torch.log1p(-scatter_fraction.clamp(max=0.9))

    def remove_hardening(self, primary: Tensor) -> Tensor:
        """Return the ideal line integrals, by inverting a lookup table of `apply_hardening`."""
        ideal_table = torch.cat([torch.linspace(-20, 0, 2), torch.logspace(-2, 3, 1000)]).double()
        primary_table = self.apply_hardening(ideal_table)
        return primary.new_tensor(np.interp(primary.cpu().numpy(), primary_table.numpy(), ideal_table.numpy()))

    def correct_scan(self, scan: Scan, device: torch.device) -> Scan:
        """Return the scan without scatter and beam hardening. Non-finite pixels are unchanged."""
        measured = torch.as_tensor(scan.projections, device=device)
        ideal = self.remove_hardening(self.remove_scatter(measured))
        return replace(scan, projections=torch.where(measured.isfinite(), ideal, measured).cpu().numpy())
