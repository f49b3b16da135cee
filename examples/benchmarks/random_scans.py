"""Seeded random CT scans with closed-form projections, and errors to inject into them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array, Grid
from sciray.xray.raw_scan import RawScan

OBJECT_KINDS = ("inclusions", "boxes", "off-centre", "thin", "symmetric", "tall", "truncated", "grains")


class Primitive(NamedTuple):
    shape: Literal["ellipsoid", "box"]
    center: Array
    to_unit_shape: Array
    """(3, 3) maps offsets from the centre, as rows, to the unit ball or cube."""
    attenuation: float


@dataclass(frozen=True)
class Acquisition:
    """A turntable scan whose pixels are 1 mm wide at the axis."""

    degrees: Array
    shape: tuple[int, int]
    source_to_axis: float | None
    offset_pixels: float = 0.0
    roll_degrees: float = 0.0

    def build_geometry(self) -> Geometry:
        distances = self.source_to_axis and (self.source_to_axis, 1.5 * self.source_to_axis)
        pitch = 1.5 if distances else 1.0
        geometry = build_turntable_geometry(
            self.degrees, self.shape, (pitch, pitch), distances, (0, self.offset_pixels * pitch)
        )
        roll = Rotation.from_rotvec(self.roll_degrees * geometry.normals, degrees=True)
        return replace(
            geometry, column_steps=roll.apply(geometry.column_steps), row_steps=roll.apply(geometry.row_steps)
        )


@dataclass(frozen=True)
class RandomScan:
    description: str
    primitives: list[Primitive]
    acquisition: Acquisition
    """The true one."""
    stated: Acquisition
    """What the files say."""
    line_integrals: Array
    """As they were measured, in the true geometry."""
    frames: Array
    """What the files hold."""
    air_level: float | None = None

    def to_raw_scan(self) -> RawScan:
        return RawScan(self.frames, self.stated.build_geometry(), air_level=self.air_level)


def create_primitives(kind: str, radius: float, half_height: float, rng: np.random.Generator) -> list[Primitive]:
    """Return an object for a field of view of that radius and half height, in mm."""

    def create_primitive(
        shape: Literal["ellipsoid", "box"], center: Array, sizes: Array, rotation_vector: Array, mu: float
    ) -> Primitive:
        return Primitive(
            shape, np.asarray(center, float), Rotation.from_rotvec(rotation_vector).as_matrix() / sizes, mu
        )

    extent, yaw = np.array([radius, radius, min(half_height, radius)]), np.array([0, 0, rng.uniform(0, math.pi)])
    heading = np.array([math.cos(2 * yaw[2]), math.sin(2 * yaw[2]), rng.uniform(-0.8, 0.8)])
    if kind == "symmetric":
        sizes = extent * rng.uniform(0.5, 0.85)
        body = create_primitive("ellipsoid", np.zeros(3), sizes, yaw, 1.0)
        cavity = create_primitive("ellipsoid", np.zeros(3), sizes * rng.uniform(0.5, 0.85), yaw, -0.8)
        return [body, cavity] if rng.integers(2) else [body]
    if kind == "grains":
        body = create_primitive("ellipsoid", np.zeros(3), 0.9 * extent, yaw, rng.uniform(0, 0.1))
        centers = rng.uniform(-0.55, 0.55, (14, 3)) * extent
        return [body, *(create_primitive("ellipsoid", center, rng.uniform(1.5, 3, 3), yaw, 1.0) for center in centers)]
    if kind == "thin":
        sizes = extent * rng.permutation([0.5, 0.4, 0.06])
        return [create_primitive("box", 0.25 * extent * heading, sizes, yaw + rng.normal(0, 0.05, 3), 1.0)]
    shape, center, sizes = {
        "inclusions": ("ellipsoid", 0.08 * extent * heading, extent * rng.uniform(0.55, 0.85, 3)),
        "boxes": ("box", 0.08 * extent * heading, extent * rng.uniform(0.35, 0.58, 3)),
        "off-centre": ("ellipsoid", 0.6 * extent * heading, extent * rng.uniform(0.12, 0.3, 3)),
        "tall": ("ellipsoid", np.zeros(3), extent * rng.uniform(0.6, 0.85, 3) * (1, 1, 5)),
        "truncated": ("ellipsoid", 0.1 * extent * heading, extent * rng.uniform(1.15, 1.9, 3)),
    }[kind]
    body = create_primitive(shape, center, sizes, yaw, 1.0)
    inclusions = [
        create_primitive(
            "ellipsoid",
            center + rng.uniform(-0.55, 0.55, 3) * np.minimum(sizes, extent),
            np.minimum(sizes, extent) * rng.uniform(0.08, 0.25, 3),
            rng.normal(size=3),
            rng.choice([-0.5, 0.6, 1.5]),
        )
        for _ in range(rng.integers(3, 9))
    ]
    return [body, *inclusions]


def project_primitives(primitives: list[Primitive], geometry: Geometry) -> Array:
    """Return (views, rows, columns) line integrals through the pixels' centres."""
    points, directions = geometry.lines(*np.indices(geometry.shape).reshape(2, -1))
    points = points - (points * directions).sum(-1, keepdims=True) * directions
    points, directions = (vectors.reshape(-1, 3).T.astype(np.float32) for vectors in (points, directions))
    total = np.zeros(points.shape[1], np.float32)
    for primitive in primitives:
        matrix = primitive.to_unit_shape.T.astype(np.float32)
        start, step = matrix @ (points - primitive.center[:, None].astype(np.float32)), matrix @ directions + 1e-12
        if primitive.shape == "box":
            crossings = np.array([(-1 - start) / step, (1 - start) / step])
            chords = crossings.max(0).min(0) - crossings.min(0).max(0)
        else:
            a, b, c = (step * step).sum(0), (start * step).sum(0), (start * start).sum(0) - 1
            chords = 2 * np.sqrt((b * b - a * c).clip(0)) / a
        total += primitive.attenuation * chords.clip(0)
    return total.reshape(len(geometry), *geometry.shape)


def sample_primitives(primitives: list[Primitive], grid: Grid) -> Array:
    """Return the attenuation at the voxels' centres."""
    positions, values = grid.positions(np.moveaxis(np.indices(grid.shape), 0, -1)), np.zeros(grid.shape)
    for primitive in primitives:
        local = (positions - primitive.center) @ primitive.to_unit_shape
        values += primitive.attenuation * (np.linalg.norm(local, np.inf if primitive.shape == "box" else 2, -1) < 1)
    return values


def sample_acquisition(rng: np.random.Generator) -> Acquisition:
    column_count = int(rng.choice([48, 64, 96, 128]))
    is_half_fan = rng.random() < 0.15
    arc = 360.0 if is_half_fan else float(rng.choice([180, 360, round(rng.uniform(190, 350))]))
    view_count = int(rng.choice([24, 36, 50, 72, 120, 180]))
    offset = rng.uniform(0.25, 0.44) * column_count * rng.choice([-1, 1]) * is_half_fan
    return Acquisition(
        arc / view_count * np.arange(view_count) * rng.choice([-1, 1]),
        (int(rng.choice([24, 32, 48, 64])), column_count),
        None if rng.random() < 0.35 else float(column_count * rng.uniform(1.8, 6)),
        offset,
    )


def simulate_scan(acquisition: Acquisition, kind: str, rng: np.random.Generator) -> RandomScan:
    """Some scans are noise-free, and some have beam hardening and scatter."""
    row_count, column_count = acquisition.shape
    primitives = create_primitives(kind, column_count / 2 + abs(acquisition.offset_pixels), row_count / 2, rng)
    ideal = project_primitives(primitives, acquisition.build_geometry())
    scale = math.exp(rng.uniform(math.log(0.3), math.log(4))) / float(ideal.max())
    primitives = [primitive._replace(attenuation=primitive.attenuation * scale) for primitive in primitives]
    photon_count, is_hardened = rng.choice([0, 2e3, 2e4, 1e5]), rng.random() < 0.25
    transmission = np.exp(-scale * ideal)
    if is_hardened:
        transmission = (transmission**0.6 + transmission**0.9 + transmission**1.5) / 3
        transmission += 0.02 * ndimage.gaussian_filter(1 - transmission, (0, column_count / 10, column_count / 10))
    if photon_count:
        transmission = rng.poisson(photon_count * transmission).clip(0.5) / photon_count
    line_integrals = -np.log(transmission).astype(np.float32)
    arc = abs(acquisition.degrees[1] - acquisition.degrees[0]) * len(acquisition.degrees)
    description = (
        f"{kind}, {'cone' if acquisition.source_to_axis else 'parallel'}, {len(acquisition.degrees)} views of "
        f"{row_count}x{column_count} over {arc:.0f}, offset {acquisition.offset_pixels:.1f}, "
        f"{photon_count:g} photons, peak {scale * ideal.max():.1f}{', hardened' if is_hardened else ''}"
    )
    return RandomScan(description, primitives, acquisition, acquisition, line_integrals, line_integrals)


def create_clean_scan(seed: int) -> RandomScan:
    """Every second one is stored as counts, and the others as line integrals."""
    rng = np.random.default_rng(seed)
    scan = simulate_scan(sample_acquisition(rng), OBJECT_KINDS[seed % len(OBJECT_KINDS)], rng)
    if seed % 2:
        return replace(scan, frames=np.rint(40_000 * np.exp(-scan.frames)).astype(np.uint16), air_level=40_000)
    return scan


def _simulate_asymmetric_scan(acquisition: Acquisition, rng: np.random.Generator) -> RandomScan:
    """A symmetric object looks the same under most errors, so it is left out."""
    return simulate_scan(acquisition, str(rng.choice([kind for kind in OBJECT_KINDS if kind != "symmetric"])), rng)


def _change_arc(acquisition: Acquisition, arc: float) -> Acquisition:
    view_count = len(acquisition.degrees)
    return replace(acquisition, degrees=np.sign(acquisition.degrees[1]) * arc / view_count * np.arange(view_count))


def inject_axis_offset(rng: np.random.Generator) -> RandomScan:
    stated = replace(sample_acquisition(rng), offset_pixels=0.0)
    offset = rng.choice([-1, 1]) * rng.uniform(0.02, 0.2) * stated.shape[1]
    return replace(_simulate_asymmetric_scan(replace(stated, offset_pixels=offset), rng), stated=stated)


def inject_half_acquisition(rng: np.random.Generator) -> RandomScan:
    stated = replace(_change_arc(sample_acquisition(rng), 360), offset_pixels=0.0)
    offset = rng.choice([-1, 1]) * rng.uniform(0.3, 0.56) * stated.shape[1]
    return replace(_simulate_asymmetric_scan(replace(stated, offset_pixels=offset), rng), stated=stated)


def inject_roll(rng: np.random.Generator) -> RandomScan:
    stated = sample_acquisition(rng)
    roll = rng.choice([-1, 1]) * rng.uniform(1.5, 10)
    return replace(_simulate_asymmetric_scan(replace(stated, roll_degrees=roll), rng), stated=stated)


def inject_direction(rng: np.random.Generator) -> RandomScan:
    acquisition = sample_acquisition(rng)
    acquisition = replace(acquisition, source_to_axis=acquisition.shape[1] * rng.uniform(1.8, 6))
    scan = _simulate_asymmetric_scan(acquisition, rng)
    return replace(scan, stated=replace(acquisition, degrees=-acquisition.degrees))


def inject_horizontal_axis(rng: np.random.Generator) -> RandomScan:
    scan = _simulate_asymmetric_scan(replace(sample_acquisition(rng), offset_pixels=0.0), rng)
    stated = replace(scan.acquisition, shape=scan.acquisition.shape[::-1])
    return replace(scan, stated=stated, frames=np.ascontiguousarray(scan.frames.swapaxes(1, 2)))


def inject_image_type(rng: np.random.Generator) -> RandomScan:
    scan = _simulate_asymmetric_scan(sample_acquisition(rng), rng)
    transmission = np.exp(-scan.line_integrals)
    if scan.description.startswith("truncated"):
        # With no air in view, no other level of air could be known.
        return replace(scan, frames=transmission)
    inverted = (65535 - np.rint(40_000 * transmission)).astype(np.uint16)
    return replace(scan, frames=inverted if rng.random() < 0.3 else np.float32(rng.uniform(0.3, 1.3)) * transmission)


def inject_bad_views(rng: np.random.Generator) -> RandomScan:
    """The beam is off, the sample is out of the beam, or the frame is another view's."""
    scan = _simulate_asymmetric_scan(sample_acquisition(rng), rng)
    transmission, kind = np.exp(-scan.line_integrals), rng.integers(3)
    for view in rng.choice(len(transmission), rng.integers(1, 4), replace=False):
        dark = rng.poisson(3, transmission.shape[1:]) / 40_000
        transmission[view] = (dark, np.ones_like(dark), transmission[view - len(transmission) // 3])[kind]
    return replace(scan, frames=np.rint(40_000 * transmission).astype(np.uint16), air_level=40_000)


def inject_arc(rng: np.random.Generator) -> RandomScan:
    true_arc, stated_arc = [(180, 360), (360, 180), (360, 300), (200, 180), (220, 360)][rng.integers(5)]
    acquisition = replace(_change_arc(sample_acquisition(rng), true_arc), offset_pixels=0.0)
    return replace(_simulate_asymmetric_scan(acquisition, rng), stated=_change_arc(acquisition, stated_arc))


def inject_view_order(rng: np.random.Generator) -> RandomScan:
    """The files are sorted as text, with 10 before 2, or are in a random order."""
    scan = _simulate_asymmetric_scan(sample_acquisition(rng), rng)
    view_count = len(scan.frames)
    order = sorted(range(view_count), key=str) if rng.random() < 0.5 else rng.permutation(view_count)
    return replace(scan, frames=scan.frames[order])


def inject_source_distance(rng: np.random.Generator) -> RandomScan:
    """A wide cone is described as a parallel beam."""
    acquisition = sample_acquisition(rng)
    acquisition = replace(acquisition, source_to_axis=acquisition.shape[1] * rng.uniform(1.8, 3))
    return replace(_simulate_asymmetric_scan(acquisition, rng), stated=replace(acquisition, source_to_axis=None))


class InjectedError(NamedTuple):
    inject: Callable[[np.random.Generator], RandomScan]
    keyword: str
    """A message names the injected error if it has this word."""


INJECTED_ERRORS = {
    "axis offset": InjectedError(inject_axis_offset, "axis_column"),
    "half acquisition": InjectedError(inject_half_acquisition, "axis_column"),
    "roll": InjectedError(inject_roll, "roll"),
    "direction": InjectedError(inject_direction, "direction"),
    "horizontal axis": InjectedError(inject_horizontal_axis, "horizontal"),
    "image type": InjectedError(inject_image_type, "image_type"),
    "bad views": InjectedError(inject_bad_views, "exclude_views"),
    "arc": InjectedError(inject_arc, "angles"),
    "view order": InjectedError(inject_view_order, "order"),
    "source distance": InjectedError(inject_source_distance, "distance"),
}


def create_faulty_scan(seed: int) -> tuple[str, RandomScan]:
    name = list(INJECTED_ERRORS)[seed % len(INJECTED_ERRORS)]
    return name, INJECTED_ERRORS[name].inject(np.random.default_rng([1, seed]))
