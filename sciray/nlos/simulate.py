"""Simulates the capture that a single-photon avalanche diode (SPAD) records of a hidden mesh."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from sciray.errors import UserError
from sciray.nlos import surfels
from sciray.nlos.capture import Capture
from sciray.nlos.shapes import Mesh
from sciray.nlos.surfels import GroundTruth
from sciray.nlos.transport import TransientRenderer


@dataclass(frozen=True)
class Detector:
    """The instrument response, the noise, and the imperfections of a setup."""

    photon_count: float
    """The total number of signal photons. 0 disables the Poisson noise."""
    ambient_ratio: float = 0.0
    """Ambient counts over signal counts."""
    jitter: float = 0.0
    """The standard deviation of the timing jitter, in metres of path."""
    tail_fraction: float = 0.0
    """The fraction of the counts in an exponential tail, whose mean delay is four times `jitter`."""
    spot_sigma: tuple[float, float] = (0.0, 0.0)
    """The standard deviations of the spot on the wall along y and x, in metres."""
    time_zero_error: float = 0.0
    """The RMS error of time zero, in metres of path. It varies slowly over the wall, as if that were not flat."""
    wall_albedo_sigma: float = 0.0
    """The relative standard deviation of the wall's albedo."""
    clutter_ratio: float = 0.0
    """Counts from the rest of the room over signal counts. They vary slowly in time and over the wall."""

    def apply_response(self, transients: Tensor, renderer: TransientRenderer) -> Tensor:
        """Convolve the (rows, columns, bins) `transients` with the temporal response and with the spot."""
        delays = _compute_index_differences(transients, 2) * renderer.bin_width
        response = _normalize_response(_evaluate_gaussian(delays, self.jitter))
        if self.tail_fraction and self.jitter:
            tail = _normalize_response((delays >= 0) * (-delays.abs() / (4 * self.jitter)).clamp(min=-30).exp())
            response = torch.lerp(response, response @ tail, self.tail_fraction)
        transients = transients @ response
        if any(self.spot_sigma):
            for axis, (pitch, sigma) in enumerate(zip(renderer.wall.pitch, self.spot_sigma, strict=True)):
                kernel = _evaluate_gaussian(_compute_index_differences(transients, axis) * pitch, sigma)
                transients = (transients.movedim(axis, -1) @ (kernel / kernel.sum(0))).movedim(-1, axis)
        return transients

    def record_capture(self, transients: Tensor, renderer: TransientRenderer, rng: Generator) -> Capture:
        """Return the capture of the ideal `transients`, which `renderer` rendered."""
        transients = self.apply_response(transients, renderer)
        if not transients.sum() > 0:
            max_depth = (renderer.start + renderer.bin_count * renderer.bin_width) / 2
            raise UserError(
                f"no signal arrives within the {renderer.bin_count} bins, which end at a depth of {max_depth:.2f} m. "
                "Move the object nearer, or record more bins."
            )
        if self.time_zero_error:
            transients = self._perturb_time_zero(transients, renderer, rng)
        rates = transients / transients.sum()
        if self.clutter_ratio:
            clutter = _sample_smooth_gain(transients, (3, 3, int(rng.integers(3, 12))), rng, 0.4)
            clutter = clutter * _sample_smooth_gain(transients[:1, :1], (1, 1, 8), rng, 0.5)
            rates += self.clutter_ratio / clutter.sum() * clutter
        if self.wall_albedo_sigma:
            point_gains = rates.new_tensor(rng.lognormal(0, self.wall_albedo_sigma / 3, (*rates.shape[:2], 1)))
            rates *= point_gains * _sample_smooth_gain(point_gains, (3, 3, 1), rng, self.wall_albedo_sigma)
        rates += self.ambient_ratio / rates.numel()
        counts = rates
        if self.photon_count:
            generator = torch.Generator(rates.device).manual_seed(int(rng.integers(2**31)))
            counts = torch.poisson(self.photon_count * rates, generator)
        return Capture(counts.contiguous().cpu().numpy(), renderer.wall, renderer.bin_width, renderer.start)

    def _perturb_time_zero(self, transients: Tensor, renderer: TransientRenderer, rng: Generator) -> Tensor:
        delays = _sample_smooth_gain(transients[..., :1], (4, 4, 1), rng, 1).log()
        delays = delays * (2 * self.time_zero_error / renderer.bin_width)
        bins = torch.arange(renderer.bin_count).to(transients)
        source_bins = (bins - delays + delays.mean()).clamp(0, renderer.bin_count - 1.001)
        lower_bins = source_bins.long()
        return torch.lerp(transients.gather(2, lower_bins), transients.gather(2, lower_bins + 1), source_bins.frac())


def render_mesh(
    mesh: Mesh, renderer: TransientRenderer, device: torch.device, detail: float = 1.0
) -> tuple[Tensor, GroundTruth]:
    """Return the ideal (rows, columns, bins) transients and the ground truth. `detail` divides the surfel size."""
    cell_size = renderer.wall.mean_pitch / detail
    dense = surfels.sample_surfels(mesh, cell_size / 4.5, device)
    if not len(dense.areas):
        raise UserError(f"none of the mesh's {len(mesh.triangles)} triangles faces the wall.")
    coarse = surfels.merge_surfels(dense, 0.6 * cell_size)
    visibility = surfels.compute_visibility(coarse, renderer.wall, cell_size)
    is_visible = visibility.amax(0) > 0
    transients = renderer.render_transients(coarse[is_visible], visibility[:, is_visible])
    return transients, surfels.render_ground_truth(dense, renderer.wall)


def _compute_index_differences(like: Tensor, axis: int) -> Tensor:
    """Return the square matrix whose entry (i, j) is j - i, for the indices along `axis` of `like`."""
    indices = torch.arange(like.shape[axis]).to(like)
    return indices - indices[:, None]


def _evaluate_gaussian(offsets: Tensor, sigma: float) -> Tensor:
    """Return an unnormalised Gaussian whose tails are exactly zero, since denormal numbers are slow."""
    exponents = (-0.5 * (offsets / max(sigma, 1e-9)) ** 2).clamp(min=-20)
    return (exponents.exp() - 1.001 * math.exp(-20)).clamp(min=0)


def _normalize_response(response: Tensor) -> Tensor:
    return response / response.sum(1).max()


def _sample_smooth_gain(like: Tensor, knot_counts: tuple[int, int, int], rng: Generator, sigma: float) -> Tensor:
    """Return a smooth random field about 1, of the shape of `like`. Its logarithm interpolates N(0, `sigma`) knots."""
    values = like.new_tensor(rng.normal(0, sigma, knot_counts))
    for knot_count, size in zip(knot_counts, like.shape, strict=True):
        offsets = np.arange(knot_count)[:, None] - np.linspace(0, knot_count - 1, size)
        weights = _evaluate_gaussian(like.new_tensor(offsets), 0.6)
        values = values.movedim(0, -1) @ (weights / weights.sum(0))
    return values.exp()
