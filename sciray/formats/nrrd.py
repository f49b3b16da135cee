"""Volumes as NRRD (.nrrd, or .nhdr with a detached data file)."""

import sys
from pathlib import Path

from sciray.formats import itk_images
from sciray.xray.grid import AnyVolume, Array, Grid, Volume

SUFFIXES = (".nrrd", ".nhdr")


def read_grid(path: Path) -> Grid:
    return itk_images.read_grid(path)


def read_volume(path: Path) -> Volume:
    return itk_images.read_volume(path, is_detached=path.suffix.lower() == ".nhdr")


def write_volume(path: Path, volume: AnyVolume, description: str) -> None:
    grid = volume.grid
    fields = {
        "type": "float",
        "dimension": 3,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, grid.shape[::-1])),
        "space directions": " ".join(map(_format_vector, grid.steps[::-1])),
        "space origin": _format_vector(grid.origin),
        "endian": sys.byteorder,
        "encoding": "raw",
        "content": description,
    }
    lines = "".join(f"{name}: {value}\n" for name, value in fields.items())
    with path.open("wb") as file:
        file.write(f"NRRD0004\n{lines}\n".encode())
        file.writelines(slab.data for slab in volume.iterate_slabs())


def _format_vector(values: Array) -> str:
    return f"({','.join(map(repr, values.tolist()))})"
