"""Scan geometry: the positions of the source and of the detector for each view."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sciray.errors import UserError
from sciray.xray.grid import Array

_VECTOR_FIELDS = ("sources", "centres", "column_steps", "row_steps")


def normalize_vectors(vectors: Array) -> Array:
    """Return (..., 3) vectors scaled to unit length."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def dot(first: Array, second: Array) -> Array:
    """Return the dot product along the last axis."""
    return np.einsum("...i,...i", first, second)


def compute_rotation_matrices(axes: Array, angles: Array | float) -> Array:
    """Return (..., 3, 3) right-handed rotations about (..., 3) unit `axes` by (...) radians: Rodrigues' formula."""
    outer, theta = axes[..., None] * axes[..., None, :], np.asarray(angles)[..., None, None]
    return outer + np.cos(theta) * (np.eye(3) - outer) + np.sin(theta) * np.cross(np.eye(3), axes[..., None, :])


@dataclass(frozen=True, eq=False)
class Geometry:
    """Per-view vectors of a flat detector, each (views, 3), in mm in the scan's frame."""

    sources: Array
    """Position of the source. For a parallel beam: the unit direction towards it."""
    centres: Array
    """Centre of the detector."""
    column_steps: Array
    """From a pixel to the next one in its row."""
    row_steps: Array
    """From a pixel to the next one in its column."""
    shape: tuple[int, int]
    """Rows and columns."""
    parallel: bool = False
    view_angles: Array | None = None
    """(views,) the angles as the scan's file lists them, radians. None stands for `orbit.angles`."""

    def __post_init__(self) -> None:
        if len(self) == 0 or min(self.shape) < 1:
            raise UserError(f"the scan has no views or no pixels: {len(self)} views of shape {self.shape}.")
        vectors = np.stack([self.sources, self.centres, self.column_steps, self.row_steps])
        if not np.isfinite(vectors).all():
            field_index, view, _ = np.argwhere(~np.isfinite(vectors))[0]
            raise UserError(
                "the geometry contains a distance, angle or pixel size that is not a finite number: "
                f"{_VECTOR_FIELDS[field_index]}[{view}] is {vectors[field_index, view].tolist()}."
            )
        is_degenerate = dot(np.cross(self.column_steps, self.row_steps), self.beams) == 0
        if is_degenerate.any():
            view = is_degenerate.argmax()
            width, height, distance = np.linalg.norm([self.column_steps, self.row_steps, self.beams], axis=-1)[:, view]
            raise UserError(
                f"the geometry is degenerate in view {view}: a pixel size ({width:g} x {height:g}) or the "
                f"source-to-detector distance ({distance:g}) is zero, or the beam lies in the detector's plane."
            )

    @classmethod
    def circular(
        cls,
        angles: ArrayLike,
        *,
        shape: tuple[int, int],
        pitch: tuple[float, float],
        source_distance: float | None,
        detector_distance: float = 0.0,
        offset: tuple[float, float] = (0.0, 0.0),
    ) -> Self:
        """Return a circular orbit about y, with the source on +z at angle 0 and moving towards +x.

        Args:
            angles: (views,) radians.
            shape: rows and columns.
            pitch: pixel height and width, mm.
            source_distance: source to axis, mm; None for a parallel beam.
            detector_distance: axis to detector, mm.
            offset: shift of the detector towards higher row and column indices, mm.
        """
        angles = np.asarray(angles, float)
        radial = np.stack([np.sin(angles), 0 * angles, np.cos(angles)], -1)
        axial = np.broadcast_to([0.0, 1.0, 0.0], radial.shape)
        tangential = np.cross(axial, radial)
        centers = -detector_distance * radial + offset[0] * axial + offset[1] * tangential
        sources = radial if source_distance is None else source_distance * radial
        return cls(sources, centers, pitch[1] * tangential, pitch[0] * axial, shape, source_distance is None)

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, views: slice | NDArray[np.integer] | list[int]) -> Self:
        return replace(
            self,
            sources=self.sources[views],
            centres=self.centres[views],
            column_steps=self.column_steps[views],
            row_steps=self.row_steps[views],
            view_angles=None if self.view_angles is None else self.view_angles[views],
        )

    def with_view_angles(self, degrees: ArrayLike) -> Self:
        return replace(self, view_angles=np.radians(np.asarray(degrees, float)))

    def to_orbit_angles(self, view_angles: Array) -> Array:
        """Convert radians from the file's origin and direction to those of `orbit.angles`.

        The direction is derived from the vectors, so it follows a reversal by calibration.
        """
        if self.view_angles is None:
            return view_angles
        file_angles, orbit_angles = self.view_angles, self.orbit.angles
        sign = max((1, -1), key=lambda sign: abs(np.exp(1j * (orbit_angles - sign * file_angles)).sum()))
        return orbit_angles[0] + sign * (view_angles - file_angles[0])

    def apply_transform(self, matrix: Array, shift: Array | float = 0.0) -> Self:
        """Return the geometry after `x -> matrix @ x + shift`. `matrix` is (3, 3), or (views, 3, 3)."""

        def apply_matrix(vectors: Array) -> Array:
            return (matrix @ vectors[..., None])[..., 0]

        sources = apply_matrix(self.sources)
        return replace(
            self,
            sources=normalize_vectors(sources) if self.parallel else sources + shift,
            centres=apply_matrix(self.centres) + shift,
            column_steps=apply_matrix(self.column_steps),
            row_steps=apply_matrix(self.row_steps),
        )

    def rotate_to_angles(self, angles: Array) -> Self:
        """Return copies of the first view, rotated about the axis to (views,) `angles`, as in `orbit.angles`."""
        orbit = self.orbit
        rotations = compute_rotation_matrices(orbit.axes[2], angles - orbit.angles[0])
        first_view = replace(self[np.zeros(len(angles), int)], view_angles=None)
        return first_view.apply_transform(rotations, orbit.center - rotations @ orbit.center)

    def bin_pixels(self, factor: int) -> Self:
        """Return the geometry with `factor` x `factor` binning. The last rows and columns that remain are dropped."""
        rows, columns = self.shape
        return replace(
            self,
            centres=self.centres - rows % factor / 2 * self.row_steps - columns % factor / 2 * self.column_steps,
            column_steps=self.column_steps * factor,
            row_steps=self.row_steps * factor,
            shape=(rows // factor, columns // factor),
        )

    def crop_rows(self, rows: range) -> Self:
        shift = (rows.start + rows.stop - self.shape[0]) / 2
        return replace(self, centres=self.centres + shift * self.row_steps, shape=(len(rows), self.shape[1]))

    @property
    def beams(self) -> Array:
        """(views, 3) from the source to the centre of the detector; of unit length for a parallel beam."""
        return -self.sources if self.parallel else self.centres - self.sources

    @property
    def normals(self) -> Array:
        """(views, 3) unit normal of the detector, pointing away from the source."""
        normals = normalize_vectors(np.cross(self.column_steps, self.row_steps))
        return normals * np.sign(dot(normals, self.beams))[:, None]

    def lines(self, rows: ArrayLike, columns: ArrayLike) -> tuple[Array, Array]:
        """Return the positions of N pixels and the unit directions of their rays, both (views, N, 3)."""
        row_offsets = np.asarray(rows, float)[:, None] - (self.shape[0] - 1) / 2
        column_offsets = np.asarray(columns, float)[:, None] - (self.shape[1] - 1) / 2
        pixels = self.centres[:, None] + row_offsets * self.row_steps[:, None]
        pixels = pixels + column_offsets * self.column_steps[:, None]
        if self.parallel:
            return pixels, np.broadcast_to(self.beams[:, None], pixels.shape)
        return pixels, normalize_vectors(pixels - self.sources[:, None])

    def compute_projection_matrices(self) -> Array:
        """Return (views, 3, 4) matrices from homogeneous mm to homogeneous (row, column).

        The last coordinate is the inverse of the magnification: 0 at the source and 1 on the detector.
        """
        center_pixel = (np.array(self.shape) - 1) / 2
        to_detector = np.linalg.inv(np.stack([self.row_steps, self.column_steps, self.beams], -1))
        origins = self.centres if self.parallel else self.sources
        matrices = np.concatenate([to_detector, -to_detector @ origins[..., None]], -1)
        if self.parallel:
            matrices[:, 2] = (0, 0, 0, 1)
        matrices[:, :2] += center_pixel[:, None] * matrices[:, 2:]
        return matrices

    def compute_axis_pixels(self) -> Array:
        """Return (views, 2) the row and column onto which `orbit.center` projects: the centre of rotation."""
        matrices, center = self.compute_projection_matrices(), [*self.orbit.center, 1]
        return np.stack([matrices[:, axis] @ center * self.magnification for axis in range(2)], 1)

    @cached_property
    def orbit(self) -> "Orbit":
        return Orbit.from_geometry(self)

    @property
    def is_upright(self) -> bool:
        """Whether the rotation axis is closer to vertical than to horizontal in the images."""
        return bool(abs(normalize_vectors(self.row_steps[0]) @ self.orbit.axes[2]) > 0.7)

    @property
    def magnification(self) -> Array:
        """(views,) at the centre of the field of view."""
        return 1 / (self.compute_projection_matrices()[:, 2] @ [*self.orbit.center, 1])

    @property
    def resolution(self) -> float:
        """The smaller side of a pixel, scaled to the centre of the field of view, mm."""
        pitch = np.linalg.norm([self.row_steps, self.column_steps], axis=-1).min(0)
        return float(np.median(pitch / self.magnification))


class Arc(NamedTuple):
    """The range of source angles that a scan covers, in radians."""

    angles: Array
    """(views,) from the start of the arc."""
    intervals: Array
    """(views,) the angular interval that each view represents."""
    length: float


@dataclass(frozen=True, eq=False)
class Orbit:
    """The rotation that best fits a geometry, by least squares."""

    axes: Array
    """(3, 3) right-handed unit rows; the last is the rotation axis."""
    center: Array
    """(3,) the point of the axis that is level with the centre of the detector, mm."""
    angles: Array
    """(views,) azimuth of the source about the axis, radians."""

    @classmethod
    def from_geometry(cls, geometry: Geometry) -> Self:
        axes = _fit_orbit_axes(geometry)
        # Vectors in the plane of the orbit are complex numbers below.
        to_complex = axes[0] + 1j * axes[1]

        # A point that is fixed to the gantry moves as pivot + arm * heading.
        normals = geometry.normals @ to_complex
        headings = normals / np.abs(normals)
        gantry_points = (geometry.centres if geometry.parallel else geometry.sources) @ to_complex
        pivot = np.linalg.lstsq(np.stack([np.ones_like(headings), headings], 1), gantry_points, rcond=None)[0][0]
        if geometry.parallel:
            # The detector may be anywhere along the beam, so only its position across the beam constrains the pivot.
            design_matrix = np.stack([-headings.imag, headings.real, np.ones(len(headings))], 1)
            lateral_offsets = ((gantry_points - pivot) / headings).imag
            pivot += complex(*np.linalg.lstsq(design_matrix, lateral_offsets, rcond=None)[0][:2])

        # The central ray is closest to the axis at centre + t * beam.
        t = ((pivot - geometry.centres @ to_complex) / (geometry.beams @ to_complex)).real
        height = np.mean((geometry.centres + t[:, None] * geometry.beams) @ axes[2])
        source_directions = geometry.sources @ to_complex - (0 if geometry.parallel else pivot)
        return cls(axes, np.array([pivot.real, pivot.imag, height]) @ axes, np.angle(source_directions))

    @cached_property
    def arc(self) -> Arc:
        """The full circle, unless one gap between views exceeds 10 degrees and 2.5 times every other gap."""
        order = np.argsort(self.angles)
        gaps = np.diff(self.angles[order], append=self.angles[order[0]] + 2 * np.pi)
        widest_index = gaps.argmax()
        other_gaps = np.delete(gaps, widest_index)
        if gaps[widest_index] > max(2.5 * other_gaps.max(), np.radians(10)):
            gaps[widest_index] = np.average(other_gaps, weights=other_gaps)
        intervals = np.empty_like(gaps)
        intervals[order] = (gaps + np.roll(gaps, 1)) / 2
        first_angle = self.angles[order[(widest_index + 1) % len(order)]]
        return Arc((self.angles - first_angle) % (2 * np.pi) + gaps[widest_index] / 2, intervals, float(gaps.sum()))

    @property
    def is_full_circle(self) -> bool:
        return self.arc.length > 2 * np.pi - 1e-6

    def compute_axis_distances(self, points: Array, directions: Array) -> Array:
        """Return the distance of (..., 3) lines from the axis, mm, positive on the side of increasing source angle."""
        return dot(points - self.center, normalize_vectors(np.cross(directions, self.axes[2])))


def _fit_orbit_axes(geometry: Geometry) -> Array:
    """Return `Orbit.axes`. The rotation axis is the direction in which the detector's normal has minimum variance."""
    normals = geometry.normals
    _, singular_values, directions = np.linalg.svd(normals - normals.mean(0), full_matrices=False)
    if singular_values[0] < 1e-6:
        raise UserError(
            f"every view has the same direction (view count {len(geometry)}), so no volume can be reconstructed. "
            "Check the angles."
        )
    # Two directions do not determine the axis, so it is then taken to run along the detector's columns.
    is_determined = len(singular_values) == 3 and singular_values[1] > 1e-6
    axis = directions[2] if is_determined else normalize_vectors(geometry.row_steps[0])
    dominant_index = np.abs(axis).argmax()
    axis = axis * np.sign(axis[dominant_index])
    reference = np.eye(3)[(dominant_index + 1) % 3]
    first_axis = normalize_vectors(reference - dot(reference, axis) * axis)
    return np.stack([first_axis, np.cross(axis, first_axis), axis])
