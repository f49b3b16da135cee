"""Feldkamp-Davis-Kress (FDK) filtered back-projection, for cone and parallel beams.

Each view is weighted (cosine, redundancy), ramp-filtered along its rows, and back-projected with the squared
magnification as weight. `sciray.xray.redundancy` has the Parker and half-fan weights.

Reference: Feldkamp, Davis and Kress, Journal of the Optical Society of America A 1(6), 1984.
"""

import math
from dataclasses import replace

import drjit as dr
import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional

from sciray.errors import UserError
from sciray.kernels import bridge
from sciray.xray import diagnostics, images
from sciray.xray.geometry import Geometry, dot, normalize_vectors
from sciray.xray.grid import Array, Grid, Volume
from sciray.xray.overlap import extend_overlap
from sciray.xray.redundancy import compute_redundancy_weights
from sciray.xray.scan import Scan
from sciray.xray.solver_config import DEFAULT_FDK_CONFIG, FdkConfig

_PIXELS_PER_BATCH = 2**22
_VIEWS_PER_LAUNCH = 8


def reconstruct_fdk(scan: Scan, grid: Grid, device: torch.device, config: FdkConfig = DEFAULT_FDK_CONFIG) -> Volume:
    """Return the attenuation on `grid`, for any view angles and any per-view detector offsets on a circular orbit."""
    if problem := _describe_unsupported_orbit(scan, config):
        raise UserError(f"{problem} Use `method='tv'`.")
    scan = extend_overlap(scan, config)
    geometry = _remove_detector_roll(scan.geometry, config)
    rows, columns = geometry.shape
    weights = torch.tensor(_compute_ray_weights(geometry, config), dtype=torch.float32, device=device)
    pitch = np.linalg.norm([geometry.row_steps, geometry.column_steps], axis=-1)
    voxel_height, voxel_width = grid.spacing.mean() * np.median(geometry.magnification / pitch, axis=1)
    padding = round(columns * (diagnostics.estimate_relative_radius(scan) - 1) * config.truncation_padding)
    # The ramp filter extends a view beyond its detector, and the far side of a displaced detector needs that part.
    axis_columns = geometry.compute_axis_pixels()[:, 1]
    margin = min(math.ceil(np.abs(2 * axis_columns - columns + 1).max()) + 1, 2 * columns)
    filtered_geometry = replace(geometry, shape=(rows, columns + 2 * (margin + padding)))

    attenuation = torch.zeros(grid.shape, device=device)
    batch_size = max(_PIXELS_PER_BATCH // (rows * columns), 1)
    for start in range(0, len(geometry), batch_size):
        views = slice(start, start + batch_size)
        pixels = images.fill_invalid_pixels(torch.as_tensor(scan.projections[views], device=device))
        if geometry is not scan.geometry:
            pixels = _resample_views(pixels, scan.geometry[views], geometry[views])
        pixels = pixels * _compute_cone_cosines(geometry[views], geometry.orbit.axes[2], device)
        pixels = _weight_and_pad_rows(pixels, weights[views, None], padding)
        pixels = images.apply_box_filter(pixels, voxel_height, dim=1)
        pixels = _apply_ramp_filter(pixels, margin, voxel_width)
        attenuation += backproject_weighted(pixels, filtered_geometry[views], grid)
    return Volume(attenuation.cpu().numpy(), grid, scan.unit)


def has_supported_orbit(scan: Scan, config: FdkConfig = DEFAULT_FDK_CONFIG) -> bool:
    """Return False for a helical orbit and for laminography, where FDK's approximation does not hold."""
    return _describe_unsupported_orbit(scan, config) is None


def _describe_unsupported_orbit(scan: Scan, config: FdkConfig) -> str | None:
    geometry = scan.geometry
    if travel := diagnostics.compute_helical_travel(geometry):
        return f"FDK needs a circular orbit, and this one is helical: it moves {travel:.3g} {scan.unit} along the axis."
    beam_tilt, detector_tilt = (
        math.asin(np.abs(directions @ geometry.orbit.axes[2]).mean().clip(max=1))
        for directions in (normalize_vectors(geometry.beams), geometry.normals)
    )
    max_beam_tilt = config.max_axis_tilt if detector_tilt > config.max_axis_tilt else config.max_cone_angle
    if beam_tilt > max_beam_tilt:
        return (
            "FDK needs a rotation axis that is perpendicular to the beam, and this one is tilted by "
            f"{math.degrees(beam_tilt):.0f} degrees (laminography)."
        )
    return None


def _remove_detector_roll(geometry: Geometry, config: FdkConfig) -> Geometry:
    """Return the same detector planes with rows perpendicular to the rotation axis, as the ramp filter requires."""
    row_directions = normalize_vectors(np.cross(geometry.orbit.axes[2], geometry.normals))
    roll_cosines = np.abs(dot(row_directions, normalize_vectors(geometry.column_steps)))
    if roll_cosines.min() > math.cos(config.max_ignored_roll):
        return geometry
    directions = np.stack([np.cross(geometry.normals, row_directions), row_directions])
    steps = np.stack([geometry.row_steps, geometry.column_steps])
    # (new axis, view, old axis) the length of each old step along each new direction.
    projected_steps = np.abs(np.einsum("dvi,svi->dvs", directions, steps))
    pitch = np.linalg.norm(projected_steps, axis=2).mean(1)
    rows, columns = np.rint((projected_steps @ geometry.shape).max(1) / pitch).astype(int).tolist()
    row_steps, column_steps = directions * pitch[:, None, None]
    return replace(geometry, row_steps=row_steps, column_steps=column_steps, shape=(rows, columns))


def _resample_views(pixels: Tensor, source: Geometry, target: Geometry) -> Tensor:
    """Interpolate views from the pixels of `source` to those of `target`, which has the same planes and centres."""
    source_sides, target_sides = (
        np.stack([geometry.column_steps * geometry.shape[1], geometry.row_steps * geometry.shape[0]], -1)
        for geometry in (source, target)
    )
    affine = functional.pad(pixels.new_tensor(np.linalg.pinv(source_sides) @ target_sides), (0, 1))
    coordinates = functional.affine_grid(affine, [len(pixels), 1, *target.shape], align_corners=False)
    return functional.grid_sample(pixels[:, None], coordinates, padding_mode="border", align_corners=False)[:, 0]


def _compute_ray_weights(geometry: Geometry, config: FdkConfig) -> Array:
    """Return every factor of a pixel before the ramp filter, except the cone angle's cosine.

    The shape is (views, columns + 2): the outer two columns lie beyond the detector and weight the truncation padding.
    """
    orbit, (rows, columns) = geometry.orbit, geometry.shape
    central_row_rays = geometry.lines(np.full(columns + 2, (rows - 1) / 2), np.arange(-1, columns + 1))
    distances = orbit.compute_axis_distances(*central_row_rays)
    if geometry.parallel:
        fan_angles, jacobian = np.zeros_like(distances), np.ones_like(distances)
    else:
        radii = np.linalg.norm(np.cross(geometry.sources - orbit.center, orbit.axes[2]), axis=1)[:, None]
        fan_angles = np.arcsin(np.clip(distances / radii, -1, 1))
        jacobian = radii * np.cos(fan_angles) / dot(geometry.beams, geometry.normals)[:, None]
    redundancy = compute_redundancy_weights(orbit.angles, distances, fan_angles, geometry.resolution, config)
    return redundancy * jacobian / np.linalg.norm(geometry.column_steps, axis=1)[:, None]


def _compute_cone_cosines(geometry: Geometry, axis: Array, device: torch.device) -> Tensor:
    """Return (views, rows, columns) the cosine of the angle between each ray and the plane of the orbit."""
    # A ray's direction is basis @ (1, row, column), so its squared length is a quadratic form in those coordinates.
    basis = np.stack([geometry.beams, geometry.row_steps, geometry.column_steps], -1)
    in_plane_basis = basis - axis[:, None] * (axis @ basis)[:, None]
    rows, columns = (torch.arange(size, device=device) - (size - 1) / 2 for size in geometry.shape)
    coordinates = torch.stack(torch.broadcast_tensors(rows.new_ones(1), rows[:, None], columns))
    if geometry.parallel:
        coordinates[1:] = 0
    products = (coordinates[:, None] * coordinates).flatten(0, 1)

    def compute_squared_lengths(vectors: Array) -> Tensor:
        return torch.tensordot(products.new_tensor(vectors.transpose(0, 2, 1) @ vectors).flatten(1), products, 1)

    return (compute_squared_lengths(in_plane_basis) / compute_squared_lengths(basis)).sqrt()


def _weight_and_pad_rows(pixels: Tensor, weights: Tensor, padding: int) -> Tensor:
    """Return the weighted views, extended by `padding` columns on each side.

    Without this truncation correction, the ramp filter gives an object that is wider than the detector a bright rim.
    """
    weighted = pixels * weights[..., 1:-1]
    if padding == 0:
        return weighted
    left = _extrapolate_rows(pixels, padding).flip(2) * weights[..., :1]
    right = _extrapolate_rows(pixels.flip(2), padding) * weights[..., -1:]
    return torch.cat([left, weighted, right], 2)


def _extrapolate_rows(pixels: Tensor, padding: int) -> Tensor:
    """Return `padding` columns beyond column 0, in order of distance, as the projection of a fitted cylinder."""
    baseline = max(pixels.shape[2] // 16, 1)
    window = baseline // 4 + 1
    edge_value = pixels[..., :window].mean(2, keepdim=True).clamp(min=0)
    inner_value = pixels[..., baseline : baseline + window].mean(2, keepdim=True).clamp(min=0)
    squared_value_slope = (inner_value**2 - edge_value**2) / baseline
    tangent_length = (edge_value**2 / squared_value_slope.clamp(min=1e-20)).clamp(1, 2 * padding)
    # A cylinder's squared thickness is a parabola, so it falls to zero sooner than its tangent does.
    length = tangent_length * padding / (padding + tangent_length / 2)
    distances = torch.arange(1, padding + 1, device=pixels.device)
    return edge_value * (1 - distances / length).clamp(min=0).sqrt()


def _apply_ramp_filter(pixels: Tensor, margin: int, voxel_width: float) -> Tensor:
    """Convolve the rows with the Ram-Lak kernel and a box of `voxel_width` pixels. Each side gains `margin` columns."""
    columns = pixels.shape[2] + 2 * margin
    length = next_fast_len(pixels.shape[2] + columns, real=True)
    lags = np.minimum(np.arange(length), length - np.arange(length))
    taps = np.where(lags % 2 == 1, -1 / (np.pi * np.maximum(lags, 1)) ** 2, 0.25 * (lags == 0))
    frequencies = np.fft.rfftfreq(length)
    response = np.fft.rfft(taps) * np.sinc(frequencies * voxel_width) * np.exp(-2j * np.pi * frequencies * margin)
    spectrum = torch.fft.rfft(pixels, length) * torch.tensor(response, dtype=torch.complex64, device=pixels.device)
    return torch.fft.irfft(spectrum, length)[..., :columns]


def backproject_weighted(pixels: Tensor, geometry: Geometry, grid: Grid) -> Tensor:
    """Return, for each voxel, the sum over the views of the bilinear pixel value times the squared magnification.

    This is FDK's voxel-driven operator, not the adjoint of the projector. `pixels` is (views, rows, columns).
    """
    jit = bridge.get_backend(pixels.device)
    # The views get a border of one zero pixel, which shifts their indices.
    to_padded_indices = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 1]])
    matrices = to_padded_indices @ geometry.compute_projection_matrices() @ grid.affine
    rows, columns = bridge.create_opaque_scalars(jit.UInt, (pixels.shape[1] + 1, pixels.shape[2] + 1))
    total = dr.zeros(jit.Float, grid.size)
    for start in range(0, len(pixels), _VIEWS_PER_LAUNCH):
        i, j, k = (jit.Float(index) for index in bridge.unravel_indices(jit, grid.shape))
        views = slice(start, start + _VIEWS_PER_LAUNCH)
        for image, matrix in zip(functional.pad(pixels[views], (1, 1, 1, 1)), matrices[views].tolist(), strict=True):
            # Each pixel is stored with its three neighbours, so that an interpolation needs one load.
            quads = torch.stack([image[:-1, :-1], image[:-1, 1:], image[1:, :-1], image[1:, 1:]], -1)
            matrix_rows = (bridge.create_opaque_scalars(jit.Float, entries) for entries in matrix)
            row, column, depth = (a * i + b * j + c * k + d for a, b, c, d in matrix_rows)
            magnification = 1 / depth
            row, column = row * magnification, column * magnification
            top, left = dr.floor(row), dr.floor(column)
            is_inside = (depth > 0) & (top >= 0) & (left >= 0) & (top < jit.Float(rows)) & (left < jit.Float(columns))
            quad_index = jit.UInt(top) * columns + jit.UInt(left)
            quad = dr.gather(jit.Array4f, bridge.to_jit_array(quads), quad_index, is_inside)
            value = dr.lerp(dr.lerp(quad.x, quad.y, column - left), dr.lerp(quad.z, quad.w, column - left), row - top)
            total += dr.select(is_inside, value * dr.square(magnification), 0)
        dr.eval(total)
    return total.torch().view(grid.shape)
