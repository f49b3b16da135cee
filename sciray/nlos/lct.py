"""The light-cone transform (LCT; O'Toole, Lindell and Wetzstein 2018).

With u = z^2 for depth and v = r^2 for distance, a confocal capture is the 3-D convolution of the scene's albedo with
the cone delta(x^2 + y^2 - u). Non-uniform DFTs along u and v replace the paper's resampling.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sciray.kernels.bridge import upload_async
from sciray.nlos import fourier
from sciray.nlos.capture import Array, Capture, Slices
from sciray.nlos.solver_config import LctConfig


@dataclass(frozen=True)
class LightConeTransform:
    """The transform between the bins of `capture` and `slices`. Spectra are (F, padded rows, padded columns)."""

    capture: Capture
    slices: Slices
    device: torch.device

    @cached_property
    def frequencies(self) -> Array:
        """The (F,) frequencies along v, in radians per square metre. They resolve one slice at the central depth."""
        slices = self.slices
        period = 1.1 * (fourier.compute_max_path_length(self.capture.wall, slices) ** 2 / 4 - slices.first**2)
        max_frequency = 1.5 * math.pi / (2 * slices.center * max(slices.step, self.capture.bin / 2))
        return np.arange(0.5, max(max_frequency * period / math.tau, 8)) * math.tau / period

    @cached_property
    def padded_shape(self) -> tuple[int, int]:
        wall = self.capture.wall
        return fourier.compute_padded_shape(wall, fourier.compute_aperture_radius(wall, self.slices))

    @cached_property
    def transfer_function(self) -> Tensor:
        """The spectrum of one pixel's transient response, scaled to a mean square of 1."""
        wall = self.capture.wall
        squared_offsets = fourier.compute_squared_offsets(wall, self.padded_shape, self.device)
        window = fourier.compute_aperture_window(squared_offsets, fourier.compute_aperture_radius(wall, self.slices))
        amplitudes = (1 + squared_offsets / self.slices.center**2) ** -1.5 * window
        omega = upload_async(self.frequencies, squared_offsets)[:, None, None]
        # An obliquely viewed pixel spans a range of distances, which attenuates the high frequencies.
        attenuation = (-(omega**2) * (squared_offsets * wall.mean_pitch**2 / 6)).clamp(min=-30).exp()
        kernel = fourier.make_phasors(amplitudes * attenuation, -omega * squared_offsets)
        return torch.fft.fft2(kernel * (len(kernel) / torch.view_as_real(kernel).square().sum()).sqrt())

    @cached_property
    def power_spectrum(self) -> Tensor:
        return self.transfer_function.real**2 + self.transfer_function.imag**2

    def compute_spectrum(self, counts: Tensor, falloff_exponent: Tensor | float) -> Tensor:
        """Return the spectrum of the back-projection of `counts`.

        Args:
            counts: (rows, columns, bins) histograms with the geometry of `capture`.
            falloff_exponent: The counts are multiplied by this power of the distance.
        """
        slices = self.slices
        distances = self.capture.path_lengths.clip(1e-6) / 2
        taper = (4 - 8 * distances / fourier.compute_max_path_length(self.capture.wall, slices)).clip(0, 0.5)
        window = taper * (distances > slices.first - 2 * slices.step)
        weights = upload_async(distances / slices.center, counts) ** falloff_exponent * upload_async(window, counts)
        temporal_spectrum = fourier.compute_nonuniform_dft(counts, self.frequencies, distances**2, weights)
        return torch.fft.fft2(temporal_spectrum, self.padded_shape) * self.transfer_function.conj()

    def compute_volume(self, spectrum: Tensor) -> Tensor:
        """Return the complex (slices, rows, columns) volume. Its real part is the scene, its magnitude the envelope."""
        rows, columns = self.capture.wall.shape
        depths = self.slices.depths
        # The sinc averages each slice over its thickness.
        slice_response = np.sinc(np.outer(depths * self.slices.step, self.frequencies) / math.pi)
        basis = upload_async(slice_response * np.exp(1j * np.outer(depths**2, self.frequencies)), spectrum)
        return torch.fft.ifft2((basis @ spectrum.flatten(1)).unflatten(1, self.padded_shape))[:, :rows, :columns]

    def apply_wiener_filter(self, spectrum: Tensor, noise_to_signal: float) -> Tensor:
        """Return the complex volume that minimises |H volume - counts|^2 + `noise_to_signal` |volume|^2.

        `spectrum` is from `compute_spectrum`, and H is the transfer function.
        """
        return self.compute_volume(spectrum * (1 / (self.power_spectrum + noise_to_signal)))


def compute_lct_volume(capture: Capture, counts: Tensor, slices: Slices, config: LctConfig) -> Tensor:
    """Return the non-negative (slices, rows, columns) Wiener deconvolution of the confocal `counts`."""
    transform = LightConeTransform(capture, slices, counts.device)
    spectrum = transform.compute_spectrum(counts, config.falloff_exponent)
    return transform.apply_wiener_filter(spectrum, config.noise_to_signal).real.clamp(min=0)
