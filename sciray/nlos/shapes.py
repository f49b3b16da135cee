"""Triangle meshes for the simulator: procedural shapes, text, and the user's own meshes."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

from sciray.errors import UserError
from sciray.nlos.capture import Array

_CANVAS_SIZE = 48
"""Pixels along a side of the bitmap of one character or resolution target."""


@dataclass(frozen=True)
class Mesh:
    triangles: Array
    """(M, 3, 3) vertices, anticlockwise when seen from outside."""
    albedo: Array
    """(M,) albedo of each triangle."""

    @classmethod
    def from_triangles(cls, triangles: Array, albedo: float = 1.0) -> "Mesh":
        return cls(triangles, np.full(len(triangles), albedo))

    def apply_transform(self, matrix: Array, translation: Array | float = 0.0) -> "Mesh":
        """Return the mesh with the vertices `matrix` @ v + `translation`. Its normals stay outward in a reflection."""
        triangles = self.triangles[:, ::-1] if np.linalg.det(matrix) < 0 else self.triangles
        return Mesh((triangles.reshape(-1, 3) @ matrix.T + translation).reshape(-1, 3, 3), self.albedo)

    def fit_to_box(self, size: float, front_center: Sequence[float], max_thickness: float = np.inf) -> "Mesh":
        """Return the mesh scaled and translated by its bounding box.

        Args:
            size: The larger of the box's extents in x and y.
            front_center: The centre of the box's face that is nearest to the wall.
            max_thickness: The mesh is compressed along z to at most this extent.
        """
        lower, upper = self.triangles.min((0, 1)), self.triangles.max((0, 1))
        scales = np.full(3, size / (upper - lower)[:2].max())
        scales[2] = min(scales[2], max_thickness / max(upper[2] - lower[2], 1e-30))
        current_front_center = np.append((lower + upper)[:2] / 2, lower[2])
        return self.apply_transform(np.diag(scales), front_center - scales * current_front_center)


def concatenate_meshes(meshes: Sequence[Mesh]) -> Mesh:
    return Mesh(np.concatenate([mesh.triangles for mesh in meshes]), np.concatenate([mesh.albedo for mesh in meshes]))


def triangulate_grid(points: Array) -> Array:
    """Return the (M, 3, 3) triangles of a (..., n, m, 3) grid of points, two for each cell."""
    a, b, c, d = points[..., :-1, :-1, :], points[..., 1:, :-1, :], points[..., 1:, 1:, :], points[..., :-1, 1:, :]
    return np.stack([a, b, c, a, c, d], -2).reshape(-1, 3, 3)


def make_text_mesh(text: str, stroke_width: int = 1) -> Mesh:
    """Return flat letters that face the wall and are legible in the exported image."""
    font = ImageFont.load_default(_CANVAS_SIZE - 8)
    bitmap = Image.new("1", (_CANVAS_SIZE * (len(text) + 1), 2 * _CANVAS_SIZE))
    ImageDraw.Draw(bitmap).text((8, 8), text, 1, font, stroke_width=stroke_width)
    if bitmap.getbbox() is None:
        raise UserError(f"`text={text!r}` has no visible letter.")
    return _triangulate_bitmap(bitmap)


def sample_mesh(rng: Generator, meshes: Sequence[Mesh] = ()) -> Mesh:
    """Return a random procedural shape, or one of `meshes`, rotated and stretched at random."""
    draw = rng.random()
    if meshes and draw < 0.32:
        mesh = meshes[int(rng.integers(len(meshes)))]
        return mesh.apply_transform(Rotation.from_quat(rng.normal(size=4)).as_matrix() * rng.uniform(0.7, 1.4, 3))
    if draw < 0.66:
        return sample_articulated_mesh(rng)
    if draw < 0.76:
        return sample_blocks(rng)
    return sample_planar_targets(rng)


def sample_articulated_mesh(rng: Generator) -> Mesh:
    """Return a superellipsoid body with chains of superellipsoid segments, which may be mirror-symmetric."""
    has_uniform_albedo, is_symmetric = rng.random(2) < (0.75, 0.5)
    semi_axes = np.array([1, *rng.uniform(0.12, 0.8) * rng.uniform(0.8, 1.25, 2)])
    body = Mesh.from_triangles(_make_superellipsoid(rng.choice([2, 2, 2.5, 4]), rng.uniform(-0.3, 0.3)))
    parts = [body.apply_transform(np.diag(semi_axes))]
    for _ in range(rng.integers(2, 6)):
        direction = rng.normal(size=3) * (1, 1, 0.5)
        joint = 0.8 * semi_axes * direction / np.linalg.norm(direction)
        radius = np.exp(rng.uniform(-2.8, -0.8))
        for _ in range(rng.integers(1, 4)):
            direction = direction / np.linalg.norm(direction) + rng.normal(0, 0.45, 3)
            axes = np.linalg.qr(np.column_stack([direction, [0, 0, 1], [1, 1, 0]]))[0]
            axes[:, 0] = direction / np.linalg.norm(direction)
            length = max(rng.uniform(0.15, 0.6), radius)
            aspect_ratio = rng.choice([1, 1, 1, 0.3])
            triangles = _make_superellipsoid(rng.choice([2, 2.5, 3]), rng.uniform(0, 0.4))
            segment = Mesh.from_triangles(triangles, _sample_albedo(rng, has_uniform_albedo)).apply_transform(
                axes * [length, aspect_ratio * radius, radius], joint + 0.7 * length * axes[:, 0]
            )
            parts.append(segment)
            if is_symmetric:
                parts.append(segment.apply_transform(np.diag([1, -1, 1])))
            joint = joint + 1.4 * length * axes[:, 0]
            radius *= rng.uniform(0.6, 1.1)
    return concatenate_meshes(parts).apply_transform(_sample_rotation(rng, 0.4))


def sample_blocks(rng: Generator) -> Mesh:
    """Return up to six boxes, rounded boxes and ellipsoids."""
    has_uniform_albedo = rng.random() < 0.4
    blocks = []
    for _ in range(rng.integers(1, 7)):
        triangles = _make_superellipsoid(rng.choice([np.inf, np.inf, np.inf, 2, 5]))
        block = Mesh.from_triangles(triangles, _sample_albedo(rng, has_uniform_albedo))
        matrix = _sample_rotation(rng, 0.3) * rng.uniform(0.06, 0.4, 3)
        blocks.append(block.apply_transform(matrix, rng.uniform(-1, 1, 3) * (0.8, 0.8, 0.4)))
    return concatenate_meshes(blocks)


def sample_planar_targets(rng: Generator) -> Mesh:
    """Return up to three flat characters or resolution targets that roughly face the wall."""
    targets = []
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        if rng.random() < 0.25:
            target = _sample_resolution_target(rng)
        else:
            target = make_text_mesh(rng.choice(list(string.ascii_uppercase + string.digits)), int(rng.integers(4)))
        if rng.random() < 0.4:
            rotation = _sample_rotation(rng, 0.15)
        else:
            rotation = Rotation.from_rotvec(rng.normal(0, 0.05, 3)).as_matrix()
        target = target.fit_to_box(rng.uniform(0.7, 1.2), (0, 0, 0))
        target = target.apply_transform(rotation, rng.uniform(-1, 1, 3) * (0.6, 0.6, 0.3))
        targets.append(Mesh(target.triangles, target.albedo * _sample_albedo(rng, rng.random() < 0.6)))
    return concatenate_meshes(targets)


def _make_superellipsoid(exponent: float, taper: float = 0.0) -> Array:
    """Return the triangles of the unit ball of the `exponent`-norm: a sphere at 2, and a cube at infinity.

    Its cross-section is scaled by 1 - `taper` * x.
    """
    coordinates = np.tan(np.linspace(-1, 1, 2 if np.isinf(exponent) else 8) * np.pi / 4)
    face = np.stack(np.broadcast_arrays(coordinates[:, None], coordinates, 1), -1)
    cube = np.array([np.roll(side, shift, -1) for side in (face, -face.swapaxes(0, 1)) for shift in range(3)])
    points = cube / np.linalg.norm(cube, exponent, -1, keepdims=True)
    points[..., 1:] *= 1 - taper * points[..., :1]
    return triangulate_grid(points)


def _sample_rotation(rng: Generator, tilt_sigma: float) -> Array:
    """Return a tilt of `tilt_sigma` radians RMS about x and about y, followed by a uniform rotation about z."""
    return Rotation.from_euler("xyz", [*rng.normal(0, tilt_sigma, 2), rng.uniform(0, 2 * np.pi)]).as_matrix()


def _sample_albedo(rng: Generator, is_uniform: bool) -> float:
    return 1.0 if is_uniform else rng.uniform(0.35, 1)


def _triangulate_bitmap(bitmap: Image.Image) -> Mesh:
    """Return a unit square in the plane z = 0 for each set pixel."""
    rows, columns = np.nonzero(np.asarray(bitmap))
    corners = np.column_stack([columns, -rows, np.zeros_like(rows)])
    square = np.array([[[0, 0, 0], [1, 0, 0]], [[0, 1, 0], [1, 1, 0]]], float)
    return Mesh.from_triangles(triangulate_grid(corners[:, None, None] + square))


def _sample_resolution_target(rng: Generator) -> Mesh:
    """Return groups of parallel bars and rows of dots."""
    bitmap = Image.new("1", (_CANVAS_SIZE, _CANVAS_SIZE))
    canvas = ImageDraw.Draw(bitmap)
    for _ in range(rng.integers(2, 6)):
        thickness, origin, axis = rng.integers(2, 7), rng.integers(0, 36, 2), rng.integers(2)
        size = np.roll([thickness, thickness * rng.choice([1, 1, 3, 5])], axis)
        draw_element = canvas.ellipse if size[0] == size[1] else canvas.rectangle
        period = int(thickness * rng.uniform(1.8, 4))
        for index in range(rng.integers(1, 4)):
            corner = origin + np.roll([index * period, 0], axis)
            draw_element([*corner.tolist(), *(corner + size - 1).tolist()], 1)
    return _triangulate_bitmap(bitmap)
