"""Point clouds as PLY files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sciray.errors import UserError


def read_vertices(path: Path) -> np.ndarray:
    """Return the (N, 3) positions of the vertices."""
    import trimesh

    try:
        return np.asarray(trimesh.load(path, "ply", process=False).vertices)
    except (ValueError, KeyError, IndexError, AttributeError) as error:
        raise UserError(f"{path} is not a valid PLY file of points: {error}") from None


def write_vertices(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write a binary PLY file with one float32 property for each of the (N,) `columns`."""
    table = np.column_stack(list(columns.values())).astype("<f4")
    properties = "".join(f"property float {name}\n" for name in columns)
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(table)}\n{properties}end_header\n"
    with path.open("wb") as file:
        file.write(header.encode())
        file.write(table.tobytes())
