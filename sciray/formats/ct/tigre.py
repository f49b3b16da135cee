"""The scanner description that the NAF and R2-Gaussian formats both take from TIGRE."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sciray.errors import UserError
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.xray.scan import Scan


def build_scan(
    scanner: Mapping[str, Any],
    angles: ArrayLike,
    projections: ArrayLike,
    *,
    pitch: tuple[float, float],
    offset: tuple[float, float],
    unit: str,
) -> Scan:
    """`angles` are the source's, in radians. `pitch` and `offset` are as in `build_turntable_geometry`."""
    stack, angles = np.asarray(projections, np.float32), np.asarray(angles, float).reshape(-1)
    scanner = {key.lower(): value for key, value in scanner.items()}
    if stack.ndim != 3:
        raise UserError(f"the projections must be (views, rows, columns), not {stack.shape}.")
    if np.ptp(angles) > 8 * np.pi:
        raise UserError(f"the angles span {np.ptp(angles):.0f}, so they are in degrees. This format needs radians.")
    mode = str(scanner.get("mode", "cone")).lower()
    if mode not in ("cone", "parallel"):
        raise UserError(f"mode is '{mode}', but must be 'cone' or 'parallel'.")
    distances = (float(scanner["dso"]), float(scanner["dsd"])) if mode == "cone" else None
    return Scan(stack, build_turntable_geometry(-np.degrees(angles), stack.shape[1:], pitch, distances, offset), unit)
