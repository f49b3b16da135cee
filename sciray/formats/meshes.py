"""Triangle meshes of hidden objects, read with trimesh."""

from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.nlos.shapes import Mesh

SUFFIXES = (".obj", ".ply", ".stl", ".off", ".glb")


def read_mesh(path: Path) -> Mesh:
    """Return the mesh with outward normals, and with its +z side, by convention its front, facing the relay wall."""
    import trimesh

    path.stat()
    try:
        triangles = np.asarray(trimesh.load(path, force="mesh", skip_materials=True).triangles)
    except (ValueError, KeyError, IndexError, NotImplementedError) as error:
        raise UserError(f"{path} is not a valid mesh: {error}") from None
    if not len(triangles) or not np.ptp(triangles[..., :2], axis=(0, 1)).max() > 0:
        raise UserError(f"{path} has no triangles.")
    # The sum is proportional to the signed volume, which is negative for a clockwise winding order.
    if np.linalg.det(triangles - triangles.mean((0, 1))).sum() < -1e-6 * np.ptp(triangles) ** 3:
        triangles = triangles[:, ::-1]
    return Mesh.from_triangles(triangles).apply_transform(np.diag([1.0, 1, -1]))
