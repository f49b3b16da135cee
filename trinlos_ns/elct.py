"""From a capture to the network's initial volume: the denoising stem and the enhanced light-cone transform (ELCT).

A non-confocal capture uses Rayleigh-Sommerfeld diffraction instead. The constants here are part of the architecture:
trained weights depend on them.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from sciray.kernels.bridge import upload_async
from sciray.nlos import rsd
from sciray.nlos.capture import Array, Capture, Slices
from sciray.nlos.lct import LightConeTransform
from trinlos_ns.blocks import make_residual_3d

CHANNEL_COUNT = 4
_LOG_SIGMA = 0.64
"""The standard deviation of the Laplacian of Gaussian, in voxels."""
_WIENER_FALLOFF_EXPONENT = 3.0
_SHARP_NOISE_TO_SIGNAL = 1.5
_SMOOTH_NOISE_TO_SIGNAL = 25.0


class DenoisingStem(nn.Module):
    """A learned separable 3x3x3 filter of the transients, and `extra_channel_count` channels from a small CNN."""

    def __init__(self, extra_channel_count: int) -> None:
        super().__init__()
        # Two rows of spatial taps, which are averaged, and one row of temporal taps.
        self.taps = nn.Parameter(torch.tensor([[0.0, 1, 0], [0, 1, 0], [0.2, 0.6, 0.2]]))
        self.network: nn.Sequential | None = None
        if extra_channel_count:
            self.network = nn.Sequential(
                nn.Conv3d(1, extra_channel_count, 3, padding=1),
                make_residual_3d(extra_channel_count),
                make_residual_3d(extra_channel_count),
            )

    def forward(self, counts: Tensor) -> list[Tensor]:
        """Return the channels, each with the shape (rows, columns, bins) of `counts`."""
        # The spatial filter is symmetric, so that it cannot shift the image.
        spatial_taps = (self.taps[:2] + self.taps[:2].flip(1)).mean(0) / 2
        filtered = counts
        for axis, taps in enumerate((spatial_taps, spatial_taps, self.taps[2])):
            padded = nn.functional.pad(filtered, (0, 0) * (2 - axis) + (1, 1))
            before, center, after = (padded.narrow(axis, shift, counts.shape[axis]) for shift in range(3))
            filtered = taps[0] * before + taps[1] * center + taps[2] * after
        if self.network is None:
            return [filtered]
        return [filtered, *self.network(counts[None, None])[0]]


class Elct(nn.Module):
    """Light-cone back-projection with a Laplacian-of-Gaussian filter, a learned fall-off and a learned depth gate.

    The gate is the paper's gamma(z) = 1 / (1 + (z / s)^p). It weights the cone-masked volume, and 1 - gamma weights the
    unmasked one.
    """

    def __init__(self, *, has_cone_mask: bool) -> None:
        super().__init__()
        self.has_cone_mask = has_cone_mask
        self.falloff_exponent = nn.Parameter(torch.tensor(2.0))
        self.log_gate_depth = nn.Parameter(torch.tensor(math.log(0.25)))
        self.gate_exponent = nn.Parameter(torch.tensor(2.0))

    def forward(self, counts: Tensor, transform: LightConeTransform) -> Tensor:
        """Return the (slices, rows, columns) volume of the (rows, columns, bins) `counts`."""
        slices, pitch = transform.slices, transform.capture.wall.mean_pitch
        ky, kx = (math.tau * torch.fft.fftfreq(count, device=counts.device) for count in transform.padded_shape)
        kz = upload_async(transform.frequencies * slices.center * pitch, counts)[:, None, None]
        k_squared = kz**2 + (ky[:, None] ** 2 + kx**2)
        sharpening = k_squared * (-(_LOG_SIGMA**2) / 2 * k_squared).exp()
        spectrum = transform.compute_spectrum(counts, self.falloff_exponent) * sharpening
        relative_depths = upload_async(slices.depths / slices.last, counts)[:, None, None]
        gate = torch.sigmoid(self.gate_exponent * (self.log_gate_depth - relative_depths.log()))
        volume = (1 - gate) * transform.compute_volume(spectrum).real
        if self.has_cone_mask:
            cone_mask = torch.sigmoid((kz / k_squared.sqrt() - 0.99) / 0.02)
            volume = volume + gate * transform.compute_volume(spectrum * cone_mask).real
        return volume


class PhysicsInitializer(nn.Module):
    """With `is_published`, every channel is an ELCT. Otherwise one is, and three are Wiener deconvolutions."""

    def __init__(self, *, is_published: bool) -> None:
        super().__init__()
        elct_count = CHANNEL_COUNT if is_published else 1
        self.stem = DenoisingStem(elct_count - 1)
        self.transforms = nn.ModuleList(Elct(has_cone_mask=is_published) for _ in range(elct_count))

    def forward(self, capture: Capture, slices: Slices, window: Array | None = None) -> Tensor:
        """Return the (CHANNEL_COUNT, slices, rows, columns) initial volume.

        Each channel is multiplied by `window`, and then divided by the mean peak of its brightest 1% of pixels.
        """
        counts = torch.as_tensor(np.ascontiguousarray(capture.counts), device=self.stem.taps.device)
        counts = counts / counts.abs().max().clamp(min=1e-30)
        if capture.wall.is_confocal:
            volume = torch.stack(self._compute_confocal_channels(counts, capture, slices))
        else:
            volume = torch.stack(_compute_rsd_channels(counts, capture, slices))
        if window is not None:
            volume = volume * upload_async(window, volume)
        peaks = volume.abs().amax(1).flatten(1)
        scales = peaks.topk(peaks.shape[1] // 100 + 1).values.mean(1).clamp(min=1e-30)
        return volume / scales[:, None, None, None]

    def _compute_confocal_channels(self, counts: Tensor, capture: Capture, slices: Slices) -> list[Tensor]:
        transform = LightConeTransform(capture, slices, counts.device)
        filtered_counts = self.stem(counts)
        channels = [elct(filtered, transform) for elct, filtered in zip(self.transforms, filtered_counts, strict=True)]
        if len(channels) < CHANNEL_COUNT:
            spectrum = transform.compute_spectrum(counts, _WIENER_FALLOFF_EXPONENT)
            sharp = transform.apply_wiener_filter(spectrum, _SHARP_NOISE_TO_SIGNAL)
            smooth = transform.apply_wiener_filter(spectrum, _SMOOTH_NOISE_TO_SIGNAL)
            channels += [sharp.real, sharp.abs(), smooth.real]
        return channels


def _compute_rsd_channels(counts: Tensor, capture: Capture, slices: Slices) -> list[Tensor]:
    """Return bands of the phasor field that resemble the confocal channels."""
    wavenumbers = rsd.compute_wavenumbers(capture, slices, math.pi / max(1.2 * slices.step, capture.bin))
    radians_per_pitch = wavenumbers * capture.wall.mean_pitch

    def make_band(exponent: float, sigma: float) -> Array:
        return radians_per_pitch**exponent * np.exp(-0.5 * (radians_per_pitch / sigma) ** 2)

    bands = np.array([make_band(2, 1.6), make_band(1.5, 3), make_band(1, 1.2)])
    laplacian, sharp, smooth = rsd.propagate_rsd(capture, counts, slices, wavenumbers, bands)
    return [laplacian.real, sharp.real, sharp.abs(), smooth.real]
