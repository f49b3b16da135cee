"""The aperture, padding and Fourier transforms that the frequency-domain solvers share."""

import math

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from sciray.kernels.bridge import upload_async
from sciray.nlos.capture import Array, Slices, Wall

_MAX_RAY_TANGENT = 1.4
"""Tangent of the most oblique ray in use. Beyond it a Lambertian surface returns almost no light.

It defines the support of every solver's kernel, and thereby the input on which the shipped network was trained.
"""


def compute_aperture_radius(wall: Wall, slices: Slices) -> float:
    """Return the largest lateral distance in metres between a hidden point and a wall point that observes it."""
    return min(_MAX_RAY_TANGENT * slices.center, wall.size)


def compute_max_path_length(wall: Wall, slices: Slices) -> float:
    """Return the length in metres of the round trip from the aperture's edge to the last slice."""
    return 2 * math.hypot(slices.last, compute_aperture_radius(wall, slices))


def compute_aperture_window(squared_offsets: Tensor, radius: float) -> Tensor:
    """Return a window that is 1 within 87% of `radius` and falls to 0 at `radius`."""
    return (4 - 4 * squared_offsets / radius**2).clamp(0, 1)


def compute_padded_shape(wall: Wall, kernel_radius: float) -> tuple[int, int]:
    """Return an FFT shape on which a convolution with a kernel of `kernel_radius` metres does not wrap around."""
    rows, columns = (
        next_fast_len(count + min(math.ceil(kernel_radius / pitch), count), real=True)
        for count, pitch in zip(wall.shape, wall.pitch, strict=True)
    )
    return rows, columns


def compute_squared_offsets(wall: Wall, padded_shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return x^2 + y^2 in square metres on the padded wall, in FFT order."""
    y, x = (
        torch.fft.fftfreq(count, 1 / (count * pitch), device=device)
        for count, pitch in zip(padded_shape, wall.pitch, strict=True)
    )
    return y[:, None] ** 2 + x**2


def compute_nonuniform_dft(counts: Tensor, frequencies: Array, positions: Array, weights: Tensor) -> Tensor:
    """Return sum_t weights[t] counts[..., t] exp(-i frequency positions[t]), of shape (F, rows, columns).

    Args:
        counts: (rows, columns, T) histograms.
        frequencies: (F,) angular frequencies, in radians per unit of `positions`.
        positions: (T,) coordinates of the bins. They may be unevenly spaced, so no resampling is needed.
        weights: (T,) factors on the bins.
    """
    phases = upload_async(-np.outer(frequencies, positions) % math.tau, counts)
    basis = torch.cat([phases.cos(), phases.sin()]) * weights
    real, imaginary = (basis @ counts.flatten(0, 1).T).unflatten(1, counts.shape[:2]).chunk(2)
    return torch.complex(real, imaginary)


def make_phasors(amplitudes: Tensor | float, phases: Tensor) -> Tensor:
    """Return amplitudes * exp(i phases). torch.polar is slower, since it is not vectorised."""
    return torch.complex(amplitudes * phases.cos(), amplitudes * phases.sin())
