"""Phasor-field imaging by Rayleigh-Sommerfeld diffraction (RSD; Liu, Bauer and Velten 2020)."""

import math

import numpy as np
import torch
from torch import Tensor

from sciray.kernels.bridge import upload_async
from sciray.nlos import fourier
from sciray.nlos.capture import Array, Capture, Slices
from sciray.nlos.solver_config import RsdConfig


def compute_phasor_field(capture: Capture, counts: Tensor, slices: Slices, config: RsdConfig) -> Tensor:
    """Return the (slices, rows, columns) magnitude of the phasor field of a Gaussian virtual pulse."""
    wall = capture.wall
    pitches = config.confocal_wavelength_pitches if wall.is_confocal else config.nonconfocal_wavelength_pitches
    carrier = math.tau / max(pitches * max(wall.pitch), config.min_wavelength_bins * capture.bin)
    lower_limit, upper_limit = config.band_limits
    wavenumbers = compute_wavenumbers(capture, slices, upper_limit * carrier)
    wavenumbers = wavenumbers[wavenumbers > lower_limit * carrier]
    band = np.exp(-0.5 * ((wavenumbers / carrier - 1) / config.relative_bandwidth) ** 2)
    return propagate_rsd(capture, counts, slices, wavenumbers, band[None])[0].abs()


def compute_wavenumbers(capture: Capture, slices: Slices, max_wavenumber: float) -> Array:
    """Return wavenumbers in radians per metre of path, spaced so that no transient of `slices` wraps around."""
    step = math.tau / (1.1 * (fourier.compute_max_path_length(capture.wall, slices) - 2 * slices.first))
    return np.arange(0.5, max(max_wavenumber / step, 2)) * step


def propagate_rsd(capture: Capture, counts: Tensor, slices: Slices, wavenumbers: Array, bands: Array) -> Tensor:
    """Propagate each temporal frequency of `counts` to each slice, and sum over the frequencies.

    For a wavenumber k and a distance R, the propagator's phase is 2kR for a confocal capture. With a fixed spot it is
    kR, and the path from the spot to each voxel adds its own phase.

    Args:
        capture: The geometry of `counts`.
        counts: (rows, columns, bins) histograms.
        slices: The depths to focus on.
        wavenumbers: (K,) in radians per metre of path.
        bands: (B, K) weights of the wavenumbers.

    Returns:
        (B, slices, rows, columns) complex fields.
    """
    wall, path_lengths = capture.wall, capture.path_lengths
    rows, columns = wall.shape
    aperture_radius = fourier.compute_aperture_radius(wall, slices)
    padded_shape = fourier.compute_padded_shape(wall, aperture_radius)
    taper = (4 - 4 * path_lengths / fourier.compute_max_path_length(wall, slices)).clip(0, 0.5)
    weights = path_lengths.clip(0) * taper * (path_lengths > 2 * slices.first - 4 * slices.step)
    spectrum = fourier.compute_nonuniform_dft(counts, wavenumbers, path_lengths, upload_async(weights, counts))
    spectrum = torch.fft.fft2(spectrum, padded_shape)

    # The propagator is even in x and y, so one quadrant determines its Fourier transform.
    squared_offsets = fourier.compute_squared_offsets(wall, padded_shape, counts.device)
    squared_offsets = squared_offsets[: padded_shape[0] // 2 + 1, : padded_shape[1] // 2 + 1]
    row_basis, column_basis = (upload_async(_make_cosine_basis(length), counts) for length in padded_shape)
    aperture = fourier.compute_aperture_window(squared_offsets, aperture_radius)
    k = upload_async(wavenumbers, counts)[:, None, None]
    band_weights = upload_async(bands, spectrum)
    path_factor = 2 if wall.is_confocal else 1

    planes = []
    for depth in slices.depths.tolist():
        distances = (squared_offsets + depth**2).sqrt()
        # Rays whose phase changes too fast between neighbouring wall points would only add aliasing.
        path_variances = path_factor**2 * wall.mean_pitch**2 / 12 * squared_offsets / distances**2
        antialiasing = (-(k**2) * path_variances).clamp(min=-30).exp()
        amplitudes = aperture * depth / distances**2 * antialiasing
        phases = path_factor * k * distances
        quadrant = amplitudes * torch.stack([phases.cos(), phases.sin()])
        real, imaginary = row_basis @ (quadrant @ column_basis.T)
        field = spectrum * torch.complex(real, imaginary)
        if wall.spot is None:
            band_spectra = (band_weights @ field.flatten(1)).unflatten(1, padded_shape)
            planes.append(torch.fft.ifft2(band_spectra)[:, :rows, :columns])
        else:
            spot_distances = np.sqrt((wall.y[:, None] - wall.spot[1]) ** 2 + (wall.x - wall.spot[0]) ** 2 + depth**2)
            spot_phasors = fourier.make_phasors(1.0, k * upload_async(spot_distances, counts))
            field = torch.fft.ifft2(field)[:, :rows, :columns] * spot_phasors
            planes.append((band_weights @ field.flatten(1)).unflatten(1, wall.shape))
    return torch.stack(planes, 1)


def _make_cosine_basis(length: int) -> Array:
    """Return the (length, length // 2 + 1) matrix that gives the DFT of an even sequence from its first half."""
    indices = np.arange(length // 2 + 1)
    multiplicity = np.where(2 * indices % length == 0, 1, 2)
    return multiplicity * np.cos(math.tau / length * np.outer(np.arange(length), indices))
