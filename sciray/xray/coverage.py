"""Which parts of the field of view a scan's views cover, from its geometry alone.

A point in the plane of the orbit can be reconstructed stably if every line through it is measured (Tuy's condition
in two dimensions). A line is described by its distance from the axis and the direction of its normal.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array

_DISTANCE_COUNT = 48
_DIRECTION_COUNT = 360
_MIN_TILT = math.radians(10)
"""Angle between the beam and the plane of rotation, from which the missing cone is reported."""


class Coverage(NamedTuple):
    complete_fraction: float
    """Fraction of the cross-section of the field of view through whose points every line is measured."""
    complete_radius: float
    """Radius of the largest disc about the axis that holds only such points, in the scan's unit."""


def compute_edge_distances(geometry: Geometry) -> Array:
    """Return the (views, 2) signed distances from the axis of the rays through the detector's two lateral edges."""
    row_count, column_count = geometry.shape
    middle_row, middle_column = (row_count - 1) / 2, (column_count - 1) / 2
    if geometry.is_upright:
        points, directions = geometry.lines([middle_row, middle_row], [-0.5, column_count - 0.5])
    else:
        points, directions = geometry.lines([-0.5, row_count - 0.5], [middle_column, middle_column])
    return geometry.orbit.compute_axis_distances(points, directions)


def compute_source_distance(geometry: Geometry) -> float:
    """Return the mean distance from the source to the axis, mm. It is infinite for a parallel beam."""
    radial_vectors = np.cross(geometry.sources - geometry.orbit.center, geometry.orbit.axes[2])
    return math.inf if geometry.parallel else float(np.linalg.norm(radial_vectors, axis=1).mean())


def compute_coverage(geometry: Geometry) -> Coverage:
    """Return the completely sampled region. Evenly spaced views count as covering their arc, however few they are."""
    radius = float(np.abs(compute_edge_distances(geometry)).max())
    spacing = radius / _DISTANCE_COUNT
    distances = (np.arange(_DISTANCE_COUNT) + 0.5) * spacing
    directions = np.arange(_DIRECTION_COUNT) * math.tau / _DIRECTION_COUNT
    is_missing = _find_missing_lines(geometry, distances, directions)
    if not is_missing.any():
        return Coverage(1.0, radius)

    coordinates = np.concatenate([-distances[::-2], distances[1::2]])
    points = (coordinates + 1j * coordinates[:, None]).ravel()
    points = points[np.abs(points) < radius]
    line_distances = (points[:, None] * np.exp(-1j * directions)).real
    distance_indices = (line_distances / spacing).astype(int).clip(0, _DISTANCE_COUNT - 1)
    is_incomplete = ((line_distances >= 0) & is_missing[distance_indices, np.arange(_DIRECTION_COUNT)]).any(1)
    return Coverage(1 - float(is_incomplete.mean()), float(is_missing.any(1).argmax() * spacing))


def _find_missing_lines(geometry: Geometry, distances: Array, directions: Array) -> NDArray[np.bool_]:
    """Return (distances, directions): whether the line falls in a gap that is wider than the views' own spacing."""
    angles = geometry.orbit.angles
    low, high = np.sort(compute_edge_distances(geometry)).T
    fan_angles = np.arcsin((distances / compute_source_distance(geometry)).clip(max=1))
    max_gap = _compute_view_spacing(geometry) * 1.01
    is_missing = np.ones((len(distances), len(directions)), bool)
    for index, (distance, fan_angle) in enumerate(zip(distances, fan_angles, strict=True)):
        direct = angles[(low <= distance) & (distance <= high)] + math.pi / 2 - fan_angle
        conjugate = angles[(low <= -distance) & (-distance <= high)] - math.pi / 2 + fan_angle
        measured = np.sort(np.concatenate([direct, conjugate]) % math.tau)
        if len(measured):
            gaps = np.diff(measured, prepend=measured[-1] - math.tau, append=measured[0] + math.tau)
            is_missing[index] = gaps[np.searchsorted(measured, directions)] > max_gap
    return is_missing


def _compute_view_spacing(geometry: Geometry) -> float:
    """Return the widest angle between neighbouring views that counts as sparse sampling and not as a gap, radians."""
    arc_angles, _, arc = geometry.orbit.arc
    gaps = np.diff(np.unique(arc_angles.round(6)))
    return min(float(gaps.max()), max(math.radians(10), 2.5 * arc / (len(gaps) + 1)))


def describe_missing_data(geometry: Geometry, unit: str, object_radius: float = math.inf) -> list[str]:
    """Return warnings about the directions, and the regions within `object_radius` of the axis, that no view covers."""
    warnings = []
    tilt = math.asin(min(float(np.abs(geometry.normals @ geometry.orbit.axes[2]).mean()), 1))
    if tilt > _MIN_TILT:
        warnings.append(
            f"the beam is tilted {math.degrees(tilt):.0f} degrees out of the plane of rotation (laminography), so a "
            "cone of directions is missing. Edges that lie across the axis will be smeared along it."
        )
    coverage, edge_distances = compute_coverage(geometry), np.sort(compute_edge_distances(geometry))
    if coverage.complete_fraction > 0.97 or object_radius < coverage.complete_radius:
        return warnings

    radius, overlap = (
        float(np.abs(edge_distances).max()),
        float(min(-edge_distances[:, 0].min(), edge_distances[:, 1].max())),
    )
    arc = math.degrees(geometry.orbit.arc.length)
    required_arc = 180 + 2 * math.degrees(math.asin(min(radius / compute_source_distance(geometry), 1)))
    if overlap < 0:
        cause = f"the rotation axis is off the detector, so no ray passes within {-overlap:.3g} {unit} of it"
    elif geometry.orbit.is_full_circle:
        cause = "there are gaps between the views"
    elif arc >= required_arc or (arc >= 180 and overlap < 0.8 * radius):
        cause = f"the views span {arc:.0f} degrees, and an offset (half-fan) detector needs 360 degrees"
    else:
        cause = f"the views span {arc:.0f} degrees, and a complete scan needs {required_arc:.0f}"
    region = f"{1 - coverage.complete_fraction:.0%} of the field of view"
    if coverage.complete_radius:
        region += f", all of it more than {coverage.complete_radius:.3g} {unit} from the axis"
    warnings.append(f"{cause}. Lines are missing through {region}. Edges along the missing directions will be smeared.")
    return warnings
