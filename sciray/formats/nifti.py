"""Volumes as NIfTI-1 (.nii, .nii.gz)."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from sciray.formats import itk_images
from sciray.formats.header_text import truncate_utf8
from sciray.xray.grid import AnyVolume, Array, Grid, Volume

SUFFIXES = (".nii.gz", ".nii")
_HEADER_BYTES = 352
_MAX_DESCRIPTION_BYTES = 79
_CHUNK_VOXEL_COUNT = 2**20
_LPS_TO_RAS = np.diag([-1, -1, 1, 1])
"""From ITK's physical space to NIfTI's."""


def read_grid(path: Path) -> Grid:
    return itk_images.read_grid(path)


def read_volume(path: Path) -> Volume:
    return itk_images.read_volume(path, _read_voxels)


def _read_voxels(path: Path) -> Array:
    """nibabel rejects a truncated file, which ITK would fill with zeros."""
    import nibabel

    return np.asarray(nibabel.Nifti1Image.from_filename(path).dataobj).T


def write_volume(path: Path, volume: AnyVolume, description: str) -> None:
    import nibabel

    grid, header = volume.grid, nibabel.Nifti1Header()
    affine = _LPS_TO_RAS @ np.block([[grid.steps[::-1].T, grid.origin[:, None]], [np.zeros(3), 1]])
    header.set_data_shape(grid.shape[::-1])
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm" if volume.unit == "mm" else "unknown")
    header["descrip"] = truncate_utf8(description, _MAX_DESCRIPTION_BYTES).encode()
    header["vox_offset"] = _HEADER_BYTES
    # A gzip file may be a sequence of members, so the chunks are compressed in parallel.
    encode = partial(gzip.compress, compresslevel=1, mtime=0) if path.suffix.lower() == ".gz" else bytes
    with path.open("wb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        file.write(encode(header.binaryblock.ljust(_HEADER_BYTES, b"\0")))
        for slab in volume.iterate_slabs():
            chunks = np.array_split(slab.ravel(), slab.size // _CHUNK_VOXEL_COUNT + 1)
            file.writelines(pool.map(encode, (chunk.data.cast("B") for chunk in chunks)))
