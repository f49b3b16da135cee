"""Extension of a half-fan detector whose edge lies at the rotation axis, with the values of the conjugate rays.

Redundancy weights go from 0 to 1 across the columns that are measured on both sides of the axis. Over only a few
columns, the ramp filter converts that step into a spike on the axis.
"""

import math
from dataclasses import replace

import numpy as np

from sciray.xray.coverage import compute_source_distance
from sciray.xray.scan import Scan
from sciray.xray.solver_config import FdkConfig


def extend_overlap(scan: Scan, config: FdkConfig) -> Scan:
    """Return the scan with columns added on its short side, or unchanged unless it is such a full half-fan scan."""
    geometry, orbit, (rows, columns) = scan.geometry, scan.geometry.orbit, scan.geometry.shape
    axis_columns = geometry.compute_axis_pixels()[:, 1]
    axis_column = float(axis_columns.mean())
    is_left = axis_column < (columns - 1) / 2
    overlap = min(axis_column + 0.5, columns - 0.5 - axis_column)
    min_overlap = min(config.min_overlap_columns, columns / 8)
    if not (
        -0.5 < overlap < min_overlap and np.ptp(axis_columns) < 0.25 and orbit.is_full_circle and geometry.is_upright
    ):
        return scan

    count = math.ceil(min_overlap - overlap)
    new_columns = np.arange(-count, 0) if is_left else np.arange(columns, columns + count)
    distances = orbit.compute_axis_distances(*geometry.lines(np.full(count, (rows - 1) / 2), new_columns))
    fan_angles = np.arcsin(distances / compute_source_distance(geometry))
    conjugate_angles = orbit.angles[:, None] + np.pi - 2 * fan_angles
    order = np.argsort(orbit.angles)
    sorted_angles = np.append(orbit.angles[order], orbit.angles[order[0]] + 2 * np.pi)
    wrapped_angles = sorted_angles[0] + (conjugate_angles - sorted_angles[0]) % (2 * np.pi)
    view_positions = np.interp(wrapped_angles, sorted_angles, np.arange(len(sorted_angles)))
    column_positions = (2 * axis_column - new_columns).clip(0, columns - 1)

    padding = np.zeros((len(geometry), count, rows), np.float32)
    for view_index in (np.floor(view_positions), np.floor(view_positions) + 1):
        for column_index in (np.floor(column_positions), np.floor(column_positions) + 1):
            weights = (1 - np.abs(view_positions - view_index)) * (1 - np.abs(column_positions - column_index))
            views = order[view_index.astype(int) % len(order)]
            padding += weights[..., None] * scan.projections[views, :, column_index.astype(int).clip(max=columns - 1)]
    parts = [padding.swapaxes(1, 2), scan.projections]
    centers = geometry.centres + (-count if is_left else count) / 2 * geometry.column_steps
    return replace(
        scan,
        projections=np.concatenate(parts if is_left else parts[::-1], 2),
        geometry=replace(geometry, centres=centers, shape=(rows, columns + count)),
    )
