"""The geometry of a sample that rotates in front of a fixed source and detector."""

import math

import numpy as np
from numpy.typing import ArrayLike

from sciray.errors import UserError
from sciray.xray.geometry import Geometry

_Y_TO_Z = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
"""Rotates an orbit about y into one about z that starts on +x."""


def build_turntable_geometry(
    degrees: ArrayLike,
    shape: tuple[int, ...],
    pitch: tuple[float, float],
    distances: tuple[float, float] | None,
    offset: tuple[float, float] = (0.0, 0.0),
) -> Geometry:
    """Return a circular scan in the frame of the sample.

    z is up. At 0 degrees the source is on +x, and the images are as seen from there, with row 0 at the top.

    Args:
        degrees: (views,) the sample's rotation, anticlockwise from above.
        shape: rows and columns.
        pitch: a pixel's height and width.
        distances: from the source to the axis and to the detector; None for a parallel beam.
        offset: shift of the detector, upwards and towards later columns.
    """
    if distances is not None and not 0 < distances[0] <= distances[1]:
        raise UserError(
            f"the source is {distances[0]:g} from the axis and {distances[1]:g} from the detector, so the sample is "
            "not in the beam. Check whether the two are swapped."
        )
    if not all(0 < size < math.inf for size in pitch):
        raise UserError(f"the pixel size must be a positive number, not {pitch[0]:g} by {pitch[1]:g}.")
    return Geometry.circular(
        -np.radians(np.asarray(degrees)),
        shape=(shape[0], shape[1]),
        pitch=(-pitch[0], pitch[1]),
        source_distance=distances and distances[0],
        detector_distance=distances[1] - distances[0] if distances else 0,
        offset=offset,
    ).apply_transform(_Y_TO_Z)
