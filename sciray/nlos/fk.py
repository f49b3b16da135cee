"""Frequency-wavenumber (f-k) migration of a confocal capture (Lindell, Wetzstein and O'Toole 2019)."""

import math

import numpy as np
import torch
from torch import Tensor

from sciray.kernels.bridge import upload_async
from sciray.nlos import fourier
from sciray.nlos.capture import Capture, Slices


def migrate_fk(capture: Capture, counts: Tensor, slices: Slices) -> Tensor:
    """Return the (slices, rows, columns) squared magnitude of the wave field at time zero.

    The field at the wall is r sqrt(counts), for the distance r. Stolt interpolation reads its spectrum at
    k = sqrt(kx^2 + ky^2 + kz^2) for each kz > 0, and weights it by the Jacobian kz / k.

    Args:
        capture: The geometry of `counts`. It must be confocal.
        counts: (rows, columns, bins) histograms.
        slices: The depths to reconstruct.
    """
    wall = capture.wall
    rows, columns = wall.shape
    padded_shape = fourier.compute_padded_shape(wall, fourier.compute_aperture_radius(wall, slices))
    distances = capture.path_lengths.clip(0) / 2
    wavenumber_step = math.pi / (max(distances[-1], slices.last) - min(distances[0], slices.first))
    max_wavenumber = math.pi / max(slices.step, capture.bin / 2)
    wavenumbers = np.arange(0, max_wavenumber + 2 * wavenumber_step, wavenumber_step)

    # Centring the histograms on their mean distance makes the spectrum smooth enough for linear interpolation.
    mean_distance = float(distances.mean())
    amplitudes, weights = counts.clamp(min=0).sqrt(), upload_async(distances, counts)
    spectrum = fourier.compute_nonuniform_dft(amplitudes, wavenumbers, distances - mean_distance, weights)
    spectrum = torch.fft.fft2(spectrum, padded_shape)

    ky, kx = (
        math.tau * torch.fft.fftfreq(count, pitch, device=counts.device)
        for count, pitch in zip(padded_shape, wall.pitch, strict=True)
    )
    kz = upload_async(wavenumbers[1:], counts)[:, None, None]
    k = (kz**2 + (ky[:, None] ** 2 + kx**2)).sqrt()
    lower_indices = (k / wavenumber_step).floor().clamp(max=len(wavenumbers) - 2)
    fractions = k / wavenumber_step - lower_indices
    lower, upper = spectrum.gather(0, lower_indices.long()), spectrum.gather(0, lower_indices.long() + 1)
    # A fraction above 1 lies beyond the sampled band. The phase undoes the centring.
    migrated = (lower + (upper - lower) * fractions) * fourier.make_phasors(
        kz / k * (fractions <= 1), -k * mean_distance
    )

    basis = upload_async(np.exp(1j * np.outer(slices.depths, wavenumbers[1:])), migrated)
    field = torch.fft.ifft2((basis @ migrated.flatten(1)).unflatten(1, padded_shape))[:, :rows, :columns]
    return field.real**2 + field.imag**2
