"""Builds a capture from histograms whose wall points are listed in any order and in any frame."""

from dataclasses import dataclass, replace

import numpy as np

from sciray.errors import UserError
from sciray.nlos.capture import Array, Capture, Wall
from sciray.nlos.timing import subtract_device_paths

_GRID_TOLERANCE = 0.2
"""The largest distance of a point from its grid node, in pitches."""
_MAX_RELATIVE_RELIEF = 0.03
"""The wall's extent along its normal, over its width."""
_DEFAULT_NORMALS = np.diag([-1.0, -1.0, 1.0])
"""For a wall normal to the file's x, y or z axis, if nothing indicates the scene's side. -y is Zaragoza's."""


@dataclass(frozen=True)
class FacingHints:
    """What indicates the side of the wall on which the hidden scene lies, in order of precedence."""

    facing: str | None = None
    """The value of the read option `facing`."""
    normals: Array | None = None
    """(N, 3) normals of the wall, or their transpose."""
    point: Array | None = None
    """(3,) a position on that side, such as the laser's or the hidden volume's."""


def build_capture_from_points(
    counts: Array,
    laser_points: Array,
    detector_points: Array,
    bin_width: float,
    start: float = 0.0,
    *,
    device_positions: tuple[Array, Array] | None = None,
    hints: FacingHints | None = None,
) -> Capture:
    """Rotate the wall into the plane z = 0, and sort the histograms onto its grid. Lengths are in metres.

    Args:
        counts: (N, bins) histograms, or their transpose.
        laser_points: (N, 3) illuminated wall points, or their transpose. A fixed spot may be a single point.
        detector_points: The observed wall points, likewise.
        bin_width: The path length of a bin.
        start: The path length at the lower edge of the first bin.
        device_positions: The positions of the laser and of the detector, if the path lengths include the
            laser-to-wall and wall-to-detector paths.
        hints: The side of the wall on which the hidden scene lies.
    """
    laser_points, detector_points = _to_row_vectors(laser_points), _to_row_vectors(detector_points)
    points = np.vstack([laser_points, detector_points])
    point_count = max(len(laser_points), len(detector_points))
    if len(counts) != point_count:
        counts = counts.T
    if len(counts) != point_count:
        raise UserError(f"its counts have the shape {counts.T.shape}, but it lists {point_count} wall points.")
    if not 0 < bin_width < np.inf:
        raise UserError(f"its bin width must be positive and finite, not {bin_width}.")
    if not np.isfinite(points).all():
        raise UserError(f"{np.count_nonzero(~np.isfinite(points))} coordinates of its wall points are not finite.")
    if np.ptp(points, axis=0).max() == 0:
        raise _create_grid_error(f"all wall points are at {points[0].tolist()}")
    if device_positions is not None:
        laser_paths = np.linalg.norm(laser_points - np.ravel(device_positions[0]), axis=1)
        detector_paths = np.linalg.norm(detector_points - np.ravel(device_positions[1]), axis=1)
        counts, start = subtract_device_paths(counts, laser_paths + detector_paths, bin_width, start)

    normal, evidence = _find_normal(points, hints or FacingHints())
    # The frame changes by a rotation, never a reflection. Up is the file's y, or its z for a wall normal to y.
    up = np.eye(3)[2 if np.abs(normal).argmax() == 1 else 1]
    right = np.cross(up, normal)
    right /= np.linalg.norm(right)
    rotation = np.column_stack([right, np.cross(normal, right), normal])
    counts, wall = _sort_onto_grid(counts, laser_points @ rotation, detector_points @ rotation)
    capture = Capture(counts, wall, bin_width, start)
    x_axis, y_axis, z_axis = map(_format_direction, rotation.T)
    facing = f"{z_axis}; the result's x is the file's {x_axis}, its y {y_axis}"
    return replace(capture, manifest=capture.manifest.with_inference("facing", facing, evidence))


def _to_row_vectors(vectors: Array) -> Array:
    return np.asarray(vectors.T if vectors.shape[-1] != 3 else vectors, float).reshape(-1, 3)


def _create_grid_error(cause: str) -> UserError:
    return UserError(f"{cause}. The solvers need points that fill an even grid with level rows, on a flat wall.")


def _find_normal(points: Array, hints: FacingHints) -> tuple[Array, str]:
    """Return the unit normal of the (N, 3) wall points that faces the hidden scene, and the evidence for its sign."""
    extents = np.ptp(points, axis=0)
    if extents.min() <= 1e-3 * extents.max():
        normal = np.eye(3)[extents.argmin()]
    else:
        normal = np.linalg.eigh(np.cov(points.T)).eigenvectors[:, 0]
    if hints.facing is not None:
        alignment = normal["xyz".index(hints.facing[-1])] * (-1 if hints.facing.startswith("minus") else 1)
        if abs(alignment) < 0.5:
            raise UserError(f"`facing={hints.facing!r}` lies in the wall, whose normal is {_format_direction(normal)}.")
        return normal * np.sign(alignment), "given"
    if hints.normals is not None:
        stated_normal = _to_row_vectors(hints.normals).mean(0)
        if abs(stated_normal @ normal) > 0.5 * np.linalg.norm(stated_normal):
            return normal * np.sign(stated_normal @ normal), "the file's wall normals"
    if hints.point is not None:
        distance = (np.ravel(hints.point) - points.mean(0)) @ normal
        if abs(distance) > 0.01 * extents.max():
            return normal * np.sign(distance), "the file's position of the device or of the hidden volume"
    default_normal = _DEFAULT_NORMALS[np.abs(normal).argmax()]
    return normal * np.sign(default_normal @ normal), "the file does not say; the other side would mirror the result"


def _format_direction(vector: Array) -> str:
    axis = int(np.abs(vector).argmax())
    if abs(vector[axis]) > 0.9999:
        return f"{'+' if vector[axis] > 0 else '-'}{'xyz'[axis]}"
    return "({:.3f}, {:.3f}, {:.3f})".format(*vector)


def _sort_onto_grid(counts: Array, laser_points: Array, detector_points: Array) -> tuple[Array, Wall]:
    """Return the (rows, columns, bins) counts and their wall, from (N, bins) counts and points of constant z."""
    # The set with the larger extent is scanned. The other is a fixed spot, or is scanned with it.
    other, scanned = sorted((laser_points, detector_points), key=lambda points: float(np.ptp(points, axis=0).max()))
    extents = np.ptp(np.vstack([scanned, other]), axis=0)
    relief = extents[2]
    if relief / extents.max() > _MAX_RELATIVE_RELIEF:
        raise UserError(
            f"the wall's relief is {relief / extents.max():.0%} of its width. The solvers need a flat wall."
        )
    columns, column_pitch = _find_grid_indices(scanned[:, 0], "x")
    rows, row_pitch = _find_grid_indices(-scanned[:, 1], "y")
    shape = int(rows.max()) + 1, int(columns.max()) + 1
    flat_indices = rows * shape[1] + columns
    if not np.array_equal(np.sort(flat_indices), np.arange(shape[0] * shape[1])):
        raise _create_grid_error(f"its {len(scanned)} wall points do not cover a {shape[0]}x{shape[1]} grid once")
    tolerance = _GRID_TOLERANCE * min(column_pitch, row_pitch)
    if relief > tolerance:
        raise _create_grid_error(f"the wall's relief is {relief:.3g} m, which is over {_GRID_TOLERANCE} pitches")

    spot = None
    if np.ptp(other, axis=0).max() <= tolerance:
        spot = float(other[0, 0]), float(other[0, 1])
    elif other.shape != scanned.shape or np.abs(other - scanned).max() > tolerance:
        raise UserError(
            f"its {len(laser_points)} laser points and {len(detector_points)} detector points differ by over "
            f"{tolerance:.3g} m. The laser and the detector must scan together, or one must stay at a fixed spot."
        )
    center = float(scanned[:, 0].mean()), float(scanned[:, 1].mean())
    counts = counts[np.argsort(flat_indices)].reshape(*shape, -1).astype(np.float32)
    return counts, Wall(shape, (row_pitch, column_pitch), center, spot)


def _find_grid_indices(coordinates: Array, axis_name: str) -> tuple[Array, float]:
    """Return the index of each coordinate on a regular grid, and that grid's pitch."""
    gaps, span = np.diff(np.sort(coordinates)), float(np.ptp(coordinates))
    if span == 0:
        raise _create_grid_error(f"all wall points have the same {axis_name}")
    pitch = span / np.count_nonzero(gaps > gaps.max() / 2)
    indices = (coordinates - coordinates.min()) / pitch
    deviation = np.abs(indices - indices.round()).max()
    if deviation > _GRID_TOLERANCE:
        raise _create_grid_error(f"a wall point is {deviation:.2f} pitches off the grid along {axis_name}")
    return indices.round().astype(int), float(pitch)
