"""Reads the grid and the voxels of NIfTI and NRRD files with SimpleITK."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.xray.grid import Array, Grid, Volume

_MAX_COMPRESSION_RATIO = 1032
"""The limit of the DEFLATE algorithm."""


def read_grid(path: Path) -> Grid:
    import SimpleITK as sitk

    path.stat()
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        raise UserError(f"{path} does not have a valid header for its suffix.") from None
    dimension, component_count = reader.GetDimension(), reader.GetNumberOfComponents()
    if dimension != 3 or component_count != 1:
        raise UserError(
            f"{path} must be a 3-D image with one value per voxel, not {dimension}-D with {component_count}."
        )
    steps = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()
    return Grid(reader.GetSize()[::-1], np.array(reader.GetOrigin()), steps.T[::-1])


def read_values(path: Path) -> Array:
    """Return the (z, y, x) voxels."""
    import SimpleITK as sitk

    return sitk.GetArrayFromImage(sitk.ReadImage(str(path)))


def read_volume(path: Path, read_voxels: Callable[[Path], Any] = read_values, *, is_detached: bool = False) -> Volume:
    """Return the volume, unless the header declares more voxels than the file can hold.

    Args:
        read_voxels: returns the (z, y, x) voxels of a file.
        is_detached: whether `path` is only a header, whose size does not bound the voxel count.
    """
    grid, file_size = read_grid(path), path.stat().st_size
    if grid.size > _MAX_COMPRESSION_RATIO * file_size and not is_detached:
        raise UserError(f"{path} has {file_size} bytes, too few for the {grid.shape} voxels that its header declares.")
    try:
        return Volume(read_voxels(path).reshape(grid.shape), grid)
    except (RuntimeError, OSError, EOFError):
        raise UserError(f"{path} is damaged or truncated.") from None
