"""A terrain as a textured Wavefront OBJ mesh."""

from pathlib import Path

import numpy as np
from PIL import Image

from sciray.formats.images import encode_srgb
from sciray.terrain.site import Array

FILE_NAMES = ("surface.obj", "surface.mtl", "surface.png")


def write_mesh(directory: Path, vertices: Array, cell_mask: Array, texture: Array) -> int:
    """Write two triangles for each selected cell of a square grid, and return the number of triangles.

    The first axis of every array is y, and the second is x.

    Args:
        vertices: (n + 1, n + 1, 3) corners of the cells, in metres east, north and up.
        cell_mask: (n, n), true for the cells to write.
        texture: (m, m, 1 or 3) linear values from 0 to 1.
    """
    mesh_name, material_name, texture_name = FILE_NAMES
    side = len(vertices)
    rows, columns = np.nonzero(cell_mask)
    triangles = ((rows * side + columns)[:, None] + [0, 1, side + 1, 0, side + 1, side]).reshape(-1, 3)
    vertex_indices, triangles = np.unique(triangles, return_inverse=True)
    texture_coordinates = np.column_stack([vertex_indices % side, vertex_indices // side]) / (side - 1)
    with (directory / mesh_name).open("w") as file:
        file.write(f"# Metres east, north and up.\nmtllib {material_name}\nusemtl ground\n")
        file.write(_format_lines("v %.4f %.4f %.4f\n", vertices.reshape(-1, 3)[vertex_indices]))
        file.write(_format_lines("vt %.6f %.6f\n", texture_coordinates))
        file.write(_format_lines("f %d/%d %d/%d %d/%d\n", triangles.reshape(-1, 3).repeat(2, 1) + 1))
    (directory / material_name).write_text(f"newmtl ground\nKd 1 1 1\nKs 0 0 0\nmap_Kd {texture_name}\n")
    Image.fromarray(np.uint8(255.9 * encode_srgb(texture[::-1].squeeze()))).save(directory / texture_name)
    return triangles.size // 3


def _format_lines(template: str, rows: Array) -> str:
    """Return one line for each of `rows`. A single formatting call is much faster than a loop."""
    return (template * len(rows)) % tuple(rows.ravel().tolist())
