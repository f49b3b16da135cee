"""Volumes as ImageJ TIFF stacks.

ImageJ's own fields hold only the voxel size, so the origin and the voxel steps are stored as JSON in its Info field.
"""

import json
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import tiff
from sciray.xray.grid import AnyVolume, Grid, Volume

SUFFIXES = tiff.SUFFIXES
_MAX_PAGED_VOXEL_COUNT = 2**29
"""A larger stack is written with one page header, as ImageJ does for files that outgrow TIFF's 32-bit offsets."""


def read_grid(path: Path) -> Grid:
    return read_volume(path).grid


def read_volume(path: Path) -> Volume:
    with tiff.open_file(path) as file:
        info, values = (file.imagej_metadata or {}).get("Info", ""), file.asarray()
    try:
        entries = json.loads(info)
        origin, steps = np.array(entries["origin"]), np.array(entries["steps"])
    except (KeyError, ValueError):
        raise UserError(f"{path} does not state the positions of its voxels. Save it as NIfTI, MHA or NRRD.") from None
    values = values.reshape(-1, *values.shape[-2:])
    return Volume(values, Grid(values.shape, origin, steps))


def write_volume(path: Path, volume: AnyVolume, description: str) -> None:
    import tifffile

    grid = volume.grid
    slice_spacing, row_spacing, column_spacing = grid.spacing.tolist()
    info = json.dumps({"values": description, "origin": grid.origin.tolist(), "steps": grid.steps.tolist()})
    tifffile.imwrite(
        path,
        (image for slab in volume.iterate_slabs() for image in slab),
        shape=grid.shape,
        dtype=np.float32,
        imagej=True,
        truncate=grid.size > _MAX_PAGED_VOXEL_COUNT,
        resolution=(1 / column_spacing, 1 / row_spacing),
        metadata={"axes": "ZYX", "spacing": slice_spacing, "unit": volume.unit, "Info": info},
    )
