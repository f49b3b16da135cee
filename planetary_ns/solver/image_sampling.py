"""The Dr.Jit kernel that samples the frames at the surface's cells, at one resolution for all frames.

Each sample is an elliptical weighted average (EWA) of pixels. Its filter brings the frame to a blur on the ground that
is common to all frames which see the cell. The sample is divided by the frame's gain and by Hapke's I/F, which leaves
an estimate of the albedo.
"""

from dataclasses import dataclass
from typing import NamedTuple

import drjit as dr
import numpy as np
from torch import Tensor

from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.patches import PATCH_CELL_COUNT, to_patches
from sciray.kernels import bridge, ewa
from sciray.kernels.array_namespace import clamp, dot
from sciray.kernels.bridge import JitArray
from sciray.terrain import hapke
from sciray.terrain.descent import MIN_EMISSION_COSINE, Frames
from sciray.terrain.finite_differences import SymmetricMatrix, compose_symmetric_matrix
from sciray.terrain.hapke import HapkeParameters
from sciray.terrain.height_map import HeightMap
from sciray.terrain.lens import Lens
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import Array

_PACKET_WIDTH = 8
"""Dr.Jit scatters a vector in one operation if its length is a power of two."""
_SLOPE_STEP = 0.01
"""Step of the finite differences of I/F."""
_POSITION_STEP = 1e-3
"""Step of the finite differences of the projection, relative to the distance from the camera."""


class CellTable(NamedTuple):
    """The kernel's inputs for each cell, in the order of `to_patches`."""

    points: Tensor
    """(3, patches, PATCH_CELL_COUNT) metres from the grid's centre."""
    slopes: Tensor
    """(2, patches, PATCH_CELL_COUNT)"""
    shape: SymmetricMatrix
    """The matrix whose eigenvalues are the cell's squared sides, m^2."""

    def select_patches(self, patches: slice) -> "CellTable":
        shape = SymmetricMatrix(*(entry[patches] for entry in self.shape))
        return CellTable(self.points[:, patches], self.slopes[:, patches], shape)


class CameraTable(NamedTuple):
    """The kernel's inputs for each frame."""

    positions: Tensor
    """(F, 3) metres from the grid's centre."""
    axes: Tensor
    """(F, 9) the rows of the world-to-camera rotation."""
    lenses: Tensor
    """(F, 12) the fields of Lens."""
    suns: Tensor
    """(F, 3)"""
    gains: Tensor
    """(F,)"""


class PatchFramePairs(NamedTuple):
    """The (K,) indices of K pairs of a patch and a frame that may see it."""

    patch_index: Tensor
    frame_index: Tensor


class ImageSamples(NamedTuple):
    """One sample for each pair and each cell of its patch. Every tensor is (K, PATCH_CELL_COUNT), and 0 if invalid."""

    sqrt_albedo: Tensor
    """The square root of the albedo that the frame implies. The root makes the variance of photon noise uniform."""
    weight: Tensor
    """Its inverse variance, up to a common factor."""
    gradient: tuple[Tensor, Tensor]
    """Its derivatives by the sample's position east and north, 1/m."""
    parallax: tuple[Tensor, Tensor]
    """The displacement of the sample east and north for each metre that the cell rises."""
    shading_jacobian: tuple[Tensor, Tensor]
    """The derivatives of log I/F by the cell's two slopes."""


class CellCoverage(NamedTuple):
    """Each field is (patches, PATCH_CELL_COUNT)."""

    view_counts: Tensor
    independent_fraction: Tensor
    """The fraction of an independent sample that a cell holds. It is below 1 where the filter spans several cells."""


@dataclass(frozen=True)
class Scene:
    """The images, with the current estimates of the poses, the heights and the photometry."""

    images: Tensor
    """(F, rows, columns) radiance. NaN is masked. Infinity is held out: it counts as visible, but is not sampled."""
    frames: Frames
    height_map: HeightMap
    photometry: Photometry

    @property
    def sun(self) -> Array | None:
        """(3,) the mean direction towards the Sun, or None if shading is not modelled."""
        if self.frames.suns is None or self.photometry.hapke_parameters is None:
            return None
        total = self.frames.suns.sum(0)
        return total / np.linalg.norm(total)

    @property
    def camera_positions(self) -> Array:
        """(F, 3) metres from the grid's centre."""
        return self.frames.positions - self.height_map.grid.center

    @property
    def sun_directions(self) -> Array:
        """(F, 3), and 0 if they are unknown."""
        return np.zeros_like(self.frames.positions) if self.frames.suns is None else self.frames.suns

    def create_cell_table(self) -> CellTable:
        geometry = self.height_map.grid.get_cell_geometry(self.images.device)
        shape = compose_symmetric_matrix(
            geometry.radial_size**2, geometry.tangential_size**2, geometry.radial_direction
        )
        return CellTable(
            points=to_patches(self.height_map.points),
            slopes=to_patches(self.height_map.slopes),
            shape=SymmetricMatrix(*map(to_patches, shape)),
        )

    def create_camera_table(self) -> CameraTable:
        return CameraTable(
            positions=bridge.upload_async(self.camera_positions, self.images),
            axes=bridge.upload_async(self.frames.rotations.transpose(0, 2, 1).reshape(-1, 9), self.images),
            lenses=bridge.upload_async(self.frames.lenses, self.images),
            suns=bridge.upload_async(self.sun_directions, self.images),
            gains=self.photometry.gains,
        )


class _Filter(NamedTuple):
    covariance: SymmetricMatrix
    """Pixels^2."""
    area: JitArray
    """The square root of its determinant, to which the number of averaged pixels is proportional."""
    blur_match: JitArray
    """1 if the filter attains the target blur, and less if the frame is blurrier than that."""


def sample_images(
    scene: Scene, cells: CellTable, cameras: CameraTable, pairs: PatchFramePairs, config: SolverConfig, *, sharp: bool
) -> tuple[ImageSamples, CellCoverage]:
    """Sample each pair's frame at the cells of its patch.

    Args:
        scene: the images, and the surface that occludes.
        cells: a range of patches from `scene.create_cell_table()`.
        cameras: from `scene.create_camera_table()`.
        pairs: its patch indices are relative to `cells`.
        config: the solver's constants.
        sharp: blur only as much as the cell size requires, and favour the frames that resolve the cell.
    """
    jit = bridge.get_backend(scene.images.device)
    sample_index = dr.arange(jit.UInt, len(pairs.patch_index) * PATCH_CELL_COUNT)
    patch_index, frame_index = (
        dr.gather(jit.UInt, jit.UInt(jit.Int(indices.int())), sample_index // PATCH_CELL_COUNT) for indices in pairs
    )
    cell_index = patch_index * PATCH_CELL_COUNT + sample_index % PATCH_CELL_COUNT

    def gather_cell_values(values: Tensor) -> JitArray:
        return dr.gather(jit.Float, bridge.to_jit_array(values), cell_index)

    def gather_frame_values(table: Tensor) -> list[JitArray]:
        return [dr.gather(jit.Float, bridge.to_jit_array(column), frame_index) for column in table.T]

    point = list(map(gather_cell_values, cells.points))
    p, q = map(gather_cell_values, cells.slopes)
    offset = [to - start for to, start in zip(point, gather_frame_values(cameras.positions), strict=True)]
    distance = dr.sqrt(dot(offset, offset))
    view = [-component / distance for component in offset]
    lens, axes = Lens(*gather_frame_values(cameras.lenses)), gather_frame_values(cameras.axes)
    pixel, jacobian = _project_with_jacobian(lens, axes, offset, (p, q), _POSITION_STEP * distance)

    # The visibility ramps up from the grazing limit, so that the objective is continuous in the heights.
    view_dot_normal = view[2] - p * view[0] - q * view[1]
    visibility = clamp(view_dot_normal * dr.rsqrt(1 + p * p + q * q) / MIN_EMISSION_COSINE - 1, 0, 1)
    visibility = dr.select(_is_unmasked(scene.images, frame_index, pixel), visibility, 0)
    is_unoccluded = scene.height_map.is_unoccluded(point, view, dr.select(visibility > 0, distance, 0))
    visibility = dr.select(is_unoccluded, visibility, 0)
    dr.eval(pixel, jacobian, visibility)

    blur, coverage = _compute_common_blur(cells, cell_index, jacobian, visibility, config, sharp=sharp)
    ewa_filter = _compute_filter(jacobian, SymmetricMatrix(*map(gather_cell_values, blur)), config)
    radiance, image_gradient = ewa.sample_images(
        scene.images, frame_index, pixel, list(ewa_filter.covariance), visibility > 0
    )
    sun, (gain,) = gather_frame_values(cameras.suns), gather_frame_values(cameras.gains[:, None])
    shading, shading_jacobian = _compute_shading(scene.photometry.hapke_parameters, (p, q), sun, view, config)
    radiance_per_albedo = gain * shading
    sqrt_albedo = dr.sqrt(dr.fmax(radiance / radiance_per_albedo, 0) + config.albedo_offset)
    gradient = [
        dot(image_gradient, jacobian_column) / (2 * sqrt_albedo * radiance_per_albedo)
        for jacobian_column in zip(*jacobian, strict=True)
    ]

    def mask_invalid(values: JitArray) -> JitArray:
        return dr.select(dr.isfinite(radiance), values, 0)

    def to_tensor(values: JitArray) -> Tensor:
        return values.torch().view(-1, PATCH_CELL_COUNT)

    def to_tensor_pair(components: list[JitArray]) -> tuple[Tensor, Tensor]:
        return to_tensor(components[0]), to_tensor(components[1])

    sqrt_albedo = mask_invalid(sqrt_albedo)
    weight = mask_invalid(visibility * radiance_per_albedo * ewa_filter.area * ewa_filter.blur_match)
    gradient = list(map(mask_invalid, gradient))
    parallax = [mask_invalid(-component / view_dot_normal) for component in view[:2]]
    shading_jacobian = list(map(mask_invalid, shading_jacobian))
    dr.eval(sqrt_albedo, weight, gradient, parallax, shading_jacobian)
    samples = ImageSamples(
        sqrt_albedo=to_tensor(sqrt_albedo),
        weight=to_tensor(weight),
        gradient=to_tensor_pair(gradient),
        parallax=to_tensor_pair(parallax),
        shading_jacobian=to_tensor_pair(shading_jacobian),
    )
    return samples, coverage


def _project_with_jacobian(
    lens: Lens, axes: list[JitArray], offset: list[JitArray], slopes: tuple[JitArray, JitArray], step: JitArray
) -> tuple[list[JitArray], list[list[JitArray]]]:
    """Return the (column, row) of `offset`, and the rows of its 2x2 Jacobian by x and y along the surface."""
    x, y, z = offset

    def project_offset(*vector: JitArray) -> tuple[JitArray, JitArray]:
        return lens.project_points(dot(axes[0:3], vector), dot(axes[3:6], vector), dot(axes[6:9], vector))

    center = project_offset(x, y, z)
    east = project_offset(x + step, y, z + step * slopes[0])
    north = project_offset(x, y + step, z + step * slopes[1])
    return list(center), [[(east[i] - center[i]) / step, (north[i] - center[i]) / step] for i in (0, 1)]


def _is_unmasked(images: Tensor, frame_index: JitArray, pixel: list[JitArray]) -> JitArray:
    jit, (column, row) = bridge.get_backend(images.device), pixel
    row_count, column_count = bridge.create_opaque_scalars(jit.UInt, images.shape[1:])
    is_inside = (column >= 0) & (column < jit.Float(column_count)) & (row >= 0) & (row < jit.Float(row_count))
    index = (frame_index * row_count + jit.UInt(jit.Int(row))) * column_count + jit.UInt(jit.Int(column))
    return is_inside & ~dr.isnan(dr.gather(jit.Float, bridge.to_jit_array(images), index, is_inside))


def _compute_common_blur(
    cells: CellTable,
    cell_index: JitArray,
    jacobian: list[list[JitArray]],
    visibility: JitArray,
    config: SolverConfig,
    *,
    sharp: bool,
) -> tuple[SymmetricMatrix, CellCoverage]:
    """Return each cell's target blur as a covariance on the ground in m^2, and its coverage.

    Unless `sharp` is set, it is the mean of the frames' pixel footprints, weighted towards the sharper frames.
    """
    jit = bridge.get_backend(cells.points.device)
    (a, b), (c, d) = jacobian
    pixels_per_area = dr.fmax(abs(a * d - b * c), 1e-30)
    # The footprint is inverse(J^T J), and its weight is visibility * pixels_per_area.
    adjugate = SymmetricMatrix(b * b + d * d, -a * b - c * d, a * a + c * c)
    weighted_footprint = adjugate.scale_by(visibility / pixels_per_area)
    terms = [visibility * pixels_per_area, dr.select(visibility > 0, 1.0, 0.0), *weighted_footprint]
    packets = jit.ArrayXf(*terms, *(0 for _ in range(_PACKET_WIDTH - len(terms))))
    sums = dr.zeros(jit.Float, _PACKET_WIDTH * cells.points[0].numel())
    dr.scatter_add(sums, packets, cell_index, visibility > 0, bridge.select_scatter_mode(sums))
    term_sums = sums.torch().view(-1, PATCH_CELL_COUNT, _PACKET_WIDTH).unbind(-1)
    total_weight, view_counts, *footprint_sum = term_sums[: len(terms)]

    blur = cells.shape.scale_by(config.cell_variance)
    if not sharp:
        factor = config.common_blur_variance / total_weight.clamp(min=1e-30)
        blur = SymmetricMatrix(
            *(cell_term / 2 + pixel_term * factor for cell_term, pixel_term in zip(blur, footprint_sum, strict=True))
        )
    # A Gaussian filter of covariance C averages over the equivalent area 4 pi sqrt(det C).
    independent_fraction = (cells.shape.determinant / blur.determinant).sqrt() / (4 * np.pi)
    return blur, CellCoverage(view_counts.contiguous(), independent_fraction.clamp(max=1))


def _compute_filter(jacobian: list[list[JitArray]], blur: SymmetricMatrix, config: SolverConfig) -> _Filter:
    """Return the image filter that attains `blur` on the ground, as nearly as the limits on its width allow."""
    # The target covariance in pixels is J blur J^T. Its eigenvalues are clamped, and its eigenvectors kept.
    product = [[blur.xx * a + blur.xy * b, blur.xy * a + blur.yy * b] for a, b in jacobian]
    xx, xy, yy = dot(product[0], jacobian[0]), dot(product[0], jacobian[1]), dot(product[1], jacobian[1])
    half_trace, half_gap = (xx + yy) / 2, dr.sqrt((xx - yy) ** 2 / 4 + xy * xy + 1e-12)
    target_minor, target_major = half_trace - half_gap, half_trace + half_gap
    minor, major = (
        clamp(target - config.pixel_variance, config.min_filter_sigma**2, config.max_filter_sigma**2)
        for target in (target_minor, target_major)
    )
    scale, mean = (major - minor) / (2 * half_gap), (major + minor) / 2
    covariance = SymmetricMatrix(mean + scale * (xx - yy) / 2, scale * xy, mean - scale * (xx - yy) / 2)
    minor_ratio = dr.fmin(target_minor / (minor + config.pixel_variance), 1)
    major_ratio = dr.fmin(target_major / (major + config.pixel_variance), 1)
    ratio = minor_ratio * major_ratio
    return _Filter(covariance, area=dr.sqrt(minor * major), blur_match=ratio * ratio)


def _compute_shading(
    hapke_parameters: Tensor | None,
    slopes: tuple[JitArray, JitArray],
    sun: list[JitArray],
    view: list[JitArray],
    config: SolverConfig,
) -> tuple[JitArray, list[JitArray]]:
    """Return I/F, and the derivatives of its logarithm by the slopes."""
    p, q = slopes
    if hapke_parameters is None:
        return 1, [0 * p, 0 * p]
    parameters = HapkeParameters(*bridge.create_opaque_scalars(type(p), hapke_parameters.tolist()))

    def evaluate_shading(p: JitArray, q: JitArray) -> JitArray:
        normal = [component * dr.rsqrt(1 + p * p + q * q) for component in (-p, -q, 1)]
        cos_i = dr.fmax(dot(normal, sun), config.min_shading_cosine)
        cos_e = dr.fmax(dot(normal, view), config.min_shading_cosine)
        return hapke.compute_radiance_factor(parameters, cos_i, cos_e, dot(sun, view)) + parameters.sky_radiance_factor

    shading = evaluate_shading(p, q)
    perturbed = evaluate_shading(p + _SLOPE_STEP, q), evaluate_shading(p, q + _SLOPE_STEP)
    return shading, [(value / shading - 1) / _SLOPE_STEP for value in perturbed]
