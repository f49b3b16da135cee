"""The table of volume formats, and NumPy's array files. The scan's frame is ITK's physical space."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal, Protocol

import numpy as np

from sciray.errors import UserError, wrap_read_errors
from sciray.formats import dicom, imagej, metaimage, nifti, nrrd
from sciray.xray.grid import AnyVolume, Grid, Volume


class VolumeCodec(Protocol):
    """One volume format. A module with these four names implements it."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """In lower case. The first is that of an exported file."""

    def read_grid(self, path: Path) -> Grid:
        """Return the positions of the voxels."""

    def read_volume(self, path: Path) -> Volume:
        """Return the voxels, in their stored sample type if the format has no rescaling."""

    def write_volume(self, path: Path, volume: AnyVolume, description: str) -> None:
        """Write `volume` slab by slab. `description` is one line for the header, on what the values are."""


type VolumeFormat = Literal["nifti", "mha", "nrrd", "tiff", "dicom"]
CODECS: Mapping[VolumeFormat, VolumeCodec] = {
    "nifti": nifti,
    "mha": metaimage,
    "nrrd": nrrd,
    "tiff": imagej,
    "dicom": dicom,
}
SUFFIXES = {name: codec.SUFFIXES for name, codec in CODECS.items()}


def find_format(path: Path) -> VolumeFormat | None:
    return next((name for name, suffixes in SUFFIXES.items() if path.name.lower().endswith(suffixes)), None)


def get_file_name(quantity: str, volume_format: VolumeFormat) -> str:
    """Return the name of the exported file of `quantity`."""
    stem = "uncertainty" if quantity == "uncertainty" else "volume"
    return stem + SUFFIXES[volume_format][0]


def describe_values(quantity: str, volume: AnyVolume) -> str:
    """Return the quantity with its unit, for a file's header."""
    return "relative brightness" if quantity == "brightness" else f"{quantity} in 1/{volume.unit}"


def write_volume(path: Path, volume: AnyVolume, description: str) -> None:
    """Write the format that the suffix names; for .dicom, `path` is a directory. `description` goes in the header."""
    # A line break would end the field in a text header.
    _get_codec(path).write_volume(path, volume, " ".join(description.split()))


def read_volume(path: Path) -> Volume:
    """Return a 3-D image in its stored sample type."""
    with wrap_read_errors(path, "volume"):
        return _get_input_codec(path).read_volume(path)


def read_grid(path: Path) -> Grid:
    """Return the positions of a file's voxels."""
    with wrap_read_errors(path, "volume"):
        return _get_input_codec(path).read_grid(path)


def _get_input_codec(path: Path) -> VolumeCodec:
    """A directory of any name is read as a DICOM series."""
    return dicom if path.is_dir() else _get_codec(path)


def _get_codec(path: Path) -> VolumeCodec:
    if (name := find_format(path)) is None:
        suffixes = ", ".join(suffix for codec in CODECS.values() for suffix in codec.SUFFIXES)
        raise UserError(f"{path} does not have the suffix of a volume format. Use {suffixes}.")
    return CODECS[name]


def read_array(path: Path) -> Any:
    """Return a .npy file, memory-mapped, or the largest array of a .npz file. Pickled objects are rejected."""
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with zipfile.ZipFile(path) as archive:
            largest_member = max(archive.infolist(), key=lambda member: member.file_size)
            return np.lib.format.read_array(archive.open(largest_member), allow_pickle=False)
    except (ValueError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged or truncated, or is not an array of numbers: {error}") from None
