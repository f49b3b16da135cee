"""Point clouds as LAS or LAZ files."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.terrain.site import Array

SUFFIXES = (".las", ".laz")
_CHUNK_SIZE = 10**6


class PointCloud(NamedTuple):
    points: Array
    """(N, 3) in the file's coordinates."""
    crs: Any
    """A pyproj CRS, or None."""


def read_points(path: Path, max_count: int) -> PointCloud:
    """Return the points, or every n-th of a file that holds over about `max_count`."""
    import laspy

    try:
        with laspy.open(path) as file:
            crs, stride = file.header.parse_crs(), file.header.point_count // max_count + 1
            chunks = [np.array([chunk.x, chunk.y, chunk.z])[:, ::stride] for chunk in file.chunk_iterator(_CHUNK_SIZE)]
    except (laspy.LaspyException, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is not a valid LAS file: {error}") from None
    return PointCloud(np.hstack([np.empty((3, 0)), *chunks]).T, crs)
