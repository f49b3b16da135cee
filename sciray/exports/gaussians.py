"""Gaussians in the PLY format of 3D Gaussian Splatting, which splat viewers open."""

import math
from functools import singledispatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import logit
from torch import Tensor

from sciray.formats.vertices import write_vertices
from sciray.xray.compositing import CompositedGaussians
from sciray.xray.gaussians import Gaussians
from sciray.xray.grid import Array

_CONSTANT_HARMONIC = 0.5 / math.sqrt(math.pi)
"""The spherical harmonic of degree 0."""
_PEAK_OPTICAL_DEPTH = 2.0
"""The optical depth that a splat viewer shows for the scan's peak line integral."""


class _Appearance(NamedTuple):
    """How a splat viewer draws N Gaussians."""

    opacities: Array
    gray_levels: Array
    extra_properties: dict[str, Array]


def write_gaussians(path: Path, gaussians: Gaussians | CompositedGaussians, peak: float) -> None:
    """Write a PLY file in the scan's frame and unit. The line integral `peak` appears nearly white."""
    frame = gaussians.ellipsoids.frame
    means, log_scales, quaternions = (_to_array(tensor.double()) for tensor in gaussians.ellipsoids.tensors)
    # SciPy puts a quaternion's real part last.
    rotations = Rotation.from_matrix(frame.axes.T) * Rotation.from_quat(np.roll(quaternions, -1, 1))
    appearance = _compute_appearance(gaussians, peak)
    properties = {
        **dict(zip(("x", "y", "z"), frame.positions(means).T, strict=True)),
        **dict.fromkeys(("nx", "ny", "nz"), np.zeros_like(appearance.gray_levels)),
        **dict.fromkeys(("f_dc_0", "f_dc_1", "f_dc_2"), (appearance.gray_levels - 0.5) / _CONSTANT_HARMONIC),
        "opacity": logit(appearance.opacities.clip(1e-7, 1 - 1e-7)),
        **_name_columns("scale", log_scales + math.log(frame.spacing[0])),
        **_name_columns("rot", np.roll(rotations.as_quat(), 1, 1)),
        **appearance.extra_properties,
    }
    write_vertices(path, properties)


@singledispatch
def _compute_appearance(gaussians: object, peak: float) -> _Appearance:
    raise TypeError(f"gaussians must be Gaussians or CompositedGaussians, not {type(gaussians).__name__}.")


@_compute_appearance.register
def _compute_additive_appearance(gaussians: Gaussians, peak: float) -> _Appearance:
    """Make them white, with an opacity from their line integral: any compositing order then gives a radiograph."""
    attenuations = _to_array(gaussians.compute_peak_attenuations())
    mean_scales = np.exp(_to_array(gaussians.ellipsoids.log_scales.double()).mean(1))
    path_lengths = math.sqrt(2 * math.pi) * gaussians.ellipsoids.frame.spacing[0] * mean_scales
    opacities = -np.expm1(-attenuations * path_lengths * _PEAK_OPTICAL_DEPTH / peak)
    return _Appearance(opacities, np.ones_like(opacities), {"attenuation": attenuations})


@_compute_appearance.register
def _compute_composited_appearance(gaussians: CompositedGaussians, peak: float) -> _Appearance:
    return _Appearance(_to_array(gaussians.opacities), _to_array(gaussians.intensities / peak), {})


def _name_columns(prefix: str, table: Array) -> dict[str, Array]:
    return {f"{prefix}_{index}": column for index, column in enumerate(table.T)}


def _to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()
