"""The data-consistency loss: how well a prediction explains a measured capture. It needs no ground truth."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sciray.nlos.capture import Capture, Slices
from sciray.nlos.simulate import Detector
from sciray.nlos.surfels import VIEWPOINT_COUNT, Surfels, compute_visibility
from sciray.nlos.transport import LAMBERTIAN, RETROREFLECTIVE, Material, TransientRenderer
from trinlos_ns.network import Prediction
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG, DataConsistencyConfig


class PhotonCounts(NamedTuple):
    """Totals over the capture."""

    signal: float
    ambient: float


@dataclass(frozen=True)
class DataConsistency:
    """A differentiable forward model of `capture`.

    The loss is 1 minus the normalised correlation between the rendered and the measured transients, after both are
    high-pass filtered in time and divided by the standard deviation of the Poisson noise.
    """

    capture: Capture
    slices: Slices
    device: torch.device
    config: DataConsistencyConfig = DEFAULT_SOLVER_CONFIG.data_consistency
    material: Material = LAMBERTIAN
    jitter: float = 0.0
    """The standard deviation of the timing jitter, in metres of path."""
    is_model_accurate: bool = False
    """Whether this ideal forward model explains the capture, apart from its noise."""

    @property
    def renderer(self) -> TransientRenderer:
        capture = self.capture
        return TransientRenderer(capture.wall, capture.start, capture.bin, capture.bin_count, self.material)

    def render_transients(self, prediction: Prediction) -> Tensor:
        """Return the ideal transients of the first prediction of the batch, with 2x2 surfels in each pixel."""
        wall = self.capture.wall
        logits = prediction.foreground_logits[0]
        is_foreground = logits > 0
        # A free brightness would absorb every error of the forward model, so it gets no gradient. So would the
        # foreground mask, unless the model is accurate. A fixed spot leaves much of an object unlit, and the mask would
        # shrink to the rest.
        foreground = logits.sigmoid()
        if not (self.is_model_accurate and wall.is_confocal):
            foreground = foreground.detach()
        intensity = foreground * (prediction.intensity[0] / foreground.clamp(min=1e-6)).detach()
        depth = self.slices.first + self.slices.step * prediction.depth[0]

        rows, columns = (intensity >= self.config.min_relative_intensity * intensity.max()).nonzero().T
        dz_dx = _compute_depth_gradient(depth.detach(), is_foreground, 1)[rows, columns] / wall.pitch[1]
        dz_dy = -_compute_depth_gradient(depth.detach(), is_foreground, 0)[rows, columns] / wall.pitch[0]
        normals = functional.normalize(torch.stack([dz_dx, dz_dy, -torch.ones_like(dz_dx)], 1), dim=1)
        x, y = depth.new_tensor(wall.x)[columns], depth.new_tensor(wall.y)[rows]
        centers = torch.stack([x, y, depth[rows, columns]], 1)
        # One cosine converts a pixel's area to the surface's. The other converts its intensity to albedo.
        pixels = Surfels(centers, normals, areas=normals[:, 2] ** -2, albedo=intensity[rows, columns])

        visibility = centers.new_ones(VIEWPOINT_COUNT, len(centers))
        is_occluder = is_foreground[rows, columns]
        if is_occluder.any():
            occluders = replace(pixels, points=centers.detach())[is_occluder]
            visibility[:, is_occluder] = compute_visibility(occluders, wall, 1.5 * wall.mean_pitch)

        dx, dy = depth.new_tensor([[-1, 1, -1, 1], [-1, -1, 1, 1]])[..., None] * wall.mean_pitch / 4
        offsets = torch.stack(torch.broadcast_tensors(dx, dy, dx * dz_dx + dy * dz_dy), -1)
        subpixels = pixels[torch.arange(len(centers), device=self.device).repeat(4)]
        subpixels = replace(subpixels, points=subpixels.points + offsets.flatten(0, 1))
        return self.renderer.render_transients(subpixels, visibility.repeat(1, 4))

    def compute_correlation(self, transients: Tensor) -> Tensor:
        """Return the correlation of ideal `transients` with the measured ones. Noise keeps it below 1."""
        return self._correlate_with_jitter(transients, self.jitter)

    def predict_counts(self, prediction: Prediction) -> Tensor:
        """Return the (rows, columns, bins) expected counts, with the least-squares gain to the measured ones."""
        counts = self._blur_in_time(self.render_transients(prediction), self.jitter)
        return counts * (counts * self._counts).sum() / counts.square().sum().clamp(min=1e-30)

    @torch.no_grad()
    def calibrate_forward_model(self, prediction: Prediction) -> "DataConsistency":
        """Return the model with the material and the jitter that maximise the correlation for `prediction`."""
        transients = {
            material: replace(self, material=material).render_transients(prediction)
            for material in (LAMBERTIAN, RETROREFLECTIVE)
        }
        jitters = [pitches * self.capture.wall.mean_pitch for pitches in self.config.jitter_candidates]
        correlation, material, jitter = max(
            (float(self._correlate_with_jitter(transients[material], jitter)), material, jitter)
            for material, jitter in itertools.product(transients, jitters)
        )
        # Neighbouring bins share the signal but not the noise, so their covariance is the signal's variance.
        features = self._measured_features.view_as(self._counts)
        signal_variance = (features[..., 1:] * features[..., :-1]).sum()
        is_accurate = bool(correlation**2 > self.config.min_explained_fraction * signal_variance)
        return replace(self, material=material, jitter=jitter, is_model_accurate=is_accurate)

    def estimate_photon_counts(self) -> PhotonCounts:
        """Estimate the photon counts from the Poisson noise, so that the capture's counts may have any gain."""
        counts = self._counts.double()
        # Second differences in time cancel the signal, and multiply the noise's variance by 6.
        variances = counts.diff(2, 2).square().mean((0, 1)) / 6
        ambient_variance, total_variance = float(variances.quantile(0.1)), float(variances.mean())
        signal_variance = max(total_variance - ambient_variance, 0.05 * total_variance, 1e-30)
        gain = signal_variance / max(float(counts.mean()), 1e-30)
        return PhotonCounts(float(counts.sum().clamp(min=1e-30)) / gain, ambient_variance * counts.numel() / gain**2)

    @cached_property
    def _counts(self) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(self.capture.counts), device=self.device)

    @cached_property
    def _noise_weights(self) -> Tensor:
        """The approximate reciprocal of the noise's standard deviation."""
        sigma = self.config.noise_smoothing_pitches * self.capture.wall.mean_pitch
        expected_counts = self._blur_in_time(self._counts, sigma).clamp(min=0)
        return (expected_counts + self.config.noise_floor * expected_counts.amax(2).mean() + 1e-30).rsqrt()

    @cached_property
    def _measured_features(self) -> Tensor:
        return self._compute_features(self._counts)

    def _blur_in_time(self, transients: Tensor, sigma: float) -> Tensor:
        """Convolve with a Gaussian of `sigma` metres of path."""
        return Detector(photon_count=0, jitter=sigma).apply_response(transients, self.renderer)

    def _compute_features(self, transients: Tensor) -> Tensor:
        """Return the high-pass filtered and noise-weighted `transients`, as a unit vector."""
        trend = self._blur_in_time(transients, self.config.high_pass_pitches * self.capture.wall.mean_pitch)
        features = ((transients - trend) * self._noise_weights).flatten()
        return features / features.norm().clamp(min=1e-30)

    def _correlate_with_jitter(self, transients: Tensor, jitter: float) -> Tensor:
        return self._compute_features(self._blur_in_time(transients, jitter)) @ self._measured_features


def _compute_depth_gradient(depth: Tensor, is_foreground: Tensor, axis: int) -> Tensor:
    """Return the change of `depth` per pixel along `axis`, from the neighbours that lie on the same surface."""
    differences = depth.diff(dim=axis)
    count = differences.shape[axis]
    starts_in_foreground, ends_in_foreground = (
        is_foreground.narrow(axis, 0, count),
        is_foreground.narrow(axis, 1, count),
    )
    median_difference = differences.abs()[starts_in_foreground].median().nan_to_num(0)
    is_continuous = starts_in_foreground & ends_in_foreground & (differences.abs() <= 8 * median_difference)
    pad_before, pad_after = ((0, 0, 1, 0), (0, 0, 0, 1)) if axis == 0 else ((1, 0), (0, 1))

    def sum_both_sides(values: Tensor) -> Tensor:
        return functional.pad(values, pad_before) + functional.pad(values, pad_after)

    return sum_both_sides(differences * is_continuous) / sum_both_sides(is_continuous.float()).clamp(min=1)
