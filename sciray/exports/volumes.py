"""The volumes that a result can export, and their conversions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sciray.formats import volumes
from sciray.nlos.capture import Hidden
from sciray.xray.grid import AnyVolume, Grid, LazyVolume, Volume


@dataclass(frozen=True)
class VolumeSource:
    """The volumes of one result, on any grid."""

    quantities: Sequence[str]
    """Such as "attenuation" and "uncertainty"."""
    default_grid: Grid
    sample_volume: Callable[[str, Grid], AnyVolume]
    """Returns a quantity's mean over each cell of a grid."""
    native_voxel_size: float | None = None
    """The measurement's resolution, if the default grid may be coarser."""


def write_default_volumes(directory: Path, source: VolumeSource) -> None:
    """Write every quantity on the default grid, as NIfTI."""
    for quantity in source.quantities:
        volume = source.sample_volume(quantity, source.default_grid)
        path = directory / volumes.get_file_name(quantity, "nifti")
        volumes.write_volume(path, volume, volumes.describe_values(quantity, volume))


def convert_to_hounsfield(volume: AnyVolume, quantity: str, water_attenuation: float) -> AnyVolume:
    """Return `volume` in Hounsfield units. An uncertainty is a difference of values, so it is only scaled."""
    scale = 1000 / water_attenuation
    offset = -1000 if quantity == "attenuation" else 0
    if isinstance(volume, LazyVolume):
        return replace(volume, compute_values=lambda slab: volume.compute_values(slab) * scale + offset)
    return replace(volume, values=volume.values * scale + offset)


def convert_to_volume(scene: Hidden) -> Volume:
    """Return a hidden scene's brightness on a grid in mm, with y increasing along its axis, as viewers expect."""
    wall, slices = scene.wall, scene.slices
    origin = np.array([wall.x[0], wall.y[-1], slices.first])
    steps = np.diag([*wall.pitch[::-1], slices.step])[::-1]
    return Volume(scene.volume[:, ::-1].copy(), Grid(scene.volume.shape, 1e3 * origin, 1e3 * steps))


def resample_volume(volume: Volume, grid: Grid) -> AnyVolume:
    """Return the cell means of `volume` on `grid`. They are computed slab by slab, so memory does not limit `grid`."""
    if grid is volume.grid:
        return volume
    import torch

    from sciray.xray.resample import compute_cell_means

    values = torch.as_tensor(volume.values)
    return LazyVolume(lambda slab: compute_cell_means(values, volume.grid, slab).numpy(), grid, volume.unit)
