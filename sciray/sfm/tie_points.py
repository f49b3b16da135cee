"""Measures tie points by affine patch alignment: inverse compositional Lucas-Kanade (Baker and Matthews, 2004).

The position of a SIFT feature shifts with the scale and the slant of the view. A patch that is warped through the
camera models is three times as precise, and is matched in about twice as many frames.

A patch has P pixels. Only its stencil is projected, which is the 3x3 grid of its corners, edge midpoints and centre;
the other pixels are interpolated biquadratically.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyvander2d

from sciray.sfm.config import DEFAULT_SFM_CONFIG, TiePointConfig
from sciray.terrain.descent import Frames
from sciray.terrain.site import Array
from sciray.threads import map_in_threads

_STENCIL = np.mgrid[-1:2, -1:2][::-1].reshape(2, -1)
"""(2, 9) x and y, in units of the patch's radius."""
_TOP, _LEFT, _CENTER, _RIGHT, _BOTTOM = 1, 3, 4, 5, 7
"""Indices into the stencil."""


class _PatchBases(NamedTuple):
    interpolation: Array
    """(9, P) weights from the stencil to the pixels."""
    affine: Array
    """(3, P) the values of 1, x and y at the pixels."""


@dataclass(frozen=True)
class _Patches:
    stencils: Array
    """(N, 9, 3) points on the ground."""
    templates: Array
    """(N, P) values in the reference frame, with a mean of 0 and a norm of 1."""
    update_matrices: Array
    """(N, 6, P) from the values in another frame to the Gauss-Newton update of the affine warp."""


def align_patches(
    images: Sequence[Array],
    frames: Frames,
    points: Array,
    reference_indices: Array,
    is_requested: Array,
    up: Array,
    config: TiePointConfig = DEFAULT_SFM_CONFIG.tie_points,
) -> Array:
    """Return the (F, N, 2) columns and rows of the points, with NaN where a patch is not matched.

    Args:
        images: F arrays of (rows, columns), NaN where masked.
        frames: their cameras.
        points: (N, 3) points on the ground.
        reference_indices: (N,) the frame that each point's template is taken from.
        is_requested: (F, N) the frames in which each point is searched for.
        up: the (3,) normal of the ground, to which the patches are perpendicular.
    """
    import cv2

    smoothed_images = [cv2.GaussianBlur(image, (5, 5), config.blur_sigma) for image in images]
    cameras = [frames[np.array([index])] for index in range(len(frames))]
    patches = _extract_patches(smoothed_images, cameras, points, reference_indices, up, config)
    return np.array(map_in_threads(partial(_track_patches, patches, config), smoothed_images, cameras, is_requested))


@cache
def _compute_bases(radius: int) -> _PatchBases:
    grid = np.mgrid[-radius : radius + 1, -radius : radius + 1][::-1].reshape(2, -1) / radius
    stencil_monomials, grid_monomials = (polyvander2d(x, y, (2, 2)).T for x, y in (_STENCIL, grid))
    affine = np.vstack([np.ones(grid.shape[1]), grid]).astype(np.float32)
    return _PatchBases(np.linalg.solve(stencil_monomials, grid_monomials), affine)


def _extract_patches(
    images: Sequence[Array],
    cameras: Sequence[Frames],
    points: Array,
    reference_indices: Array,
    up: Array,
    config: TiePointConfig,
) -> _Patches:
    """Return patches that lie on level ground and are square in their reference frames."""
    radius, side = config.patch_radius, 2 * config.patch_radius + 1
    ground_axes = np.linalg.svd(up[None])[2][1:]
    stencils, templates = np.empty((len(points), 9, 3)), np.empty((len(points), side**2), np.float32)
    for frame_index in np.unique(reference_indices):
        camera, is_selected = cameras[frame_index], reference_indices == frame_index
        centers = points[is_selected, None]
        steps = 1e-4 * np.linalg.norm(points[is_selected] - camera.positions, axis=1)[:, None, None]
        jacobians = _compute_jacobians(_project_stencils(camera, centers + steps * _STENCIL.T @ ground_axes), radius)
        stencils[is_selected] = centers + steps * (np.linalg.pinv(jacobians) @ _STENCIL).swapaxes(1, 2) @ ground_axes
        pixels = _interpolate_stencils(_project_stencils(camera, stencils[is_selected]), radius)
        templates[is_selected] = _sample_patches(images[frame_index], pixels)

    row_gradients, column_gradients = (
        gradients.reshape(len(points), 1, -1)
        for gradients in np.gradient(templates.reshape(-1, side, side), axis=(1, 2))
    )
    affine_basis = _compute_bases(radius).affine
    descent_images = np.nan_to_num(np.concatenate([column_gradients * affine_basis, row_gradients * affine_basis], 1))
    # Project out the offset and the gain, so that a change of brightness or contrast does not warp the patch.
    gain_components = (descent_images @ templates[..., None]) * templates[:, None]
    descent_images -= descent_images.mean(2, keepdims=True) + gain_components
    axis_damping = (config.translation_damping, config.deformation_damping, config.deformation_damping)
    damping = np.diag(np.tile(axis_damping, 2).astype(np.float32))
    hessians = np.nan_to_num(descent_images @ descent_images.swapaxes(1, 2)) + damping
    return _Patches(stencils, templates, np.linalg.inv(hessians) @ descent_images)


def _track_patches(
    patches: _Patches, config: TiePointConfig, image: Array, camera: Frames, is_requested: Array
) -> Array:
    """Return the (N, 2) centres of the patches in one frame, with NaN where a patch is not matched."""
    radius = config.patch_radius
    centers = np.full((len(is_requested), 2), np.nan, np.float32)
    stencils = _project_stencils(camera, patches.stencils[is_requested])
    max_scales, min_scales = np.linalg.svd(_compute_jacobians(stencils, radius), compute_uv=False).T
    is_inside = ((stencils > 0) & (stencils < np.array(image.shape)[::-1, None])).all((1, 2))
    is_candidate = is_inside & (max_scales < config.max_scale_ratio) & (min_scales > 1 / config.max_scale_ratio)
    if not is_candidate.any():
        return centers

    indices, stencils = np.flatnonzero(is_requested)[is_candidate], stencils[is_candidate]
    pixels, jacobians = _interpolate_stencils(stencils, radius), _compute_jacobians(stencils, radius).astype(np.float32)
    update_matrices, affine_basis = patches.update_matrices[indices], _compute_bases(radius).affine
    for _ in range(config.step_count):
        values = _sample_patches(image, pixels)
        warps = np.nan_to_num(update_matrices @ values[..., None]).reshape(-1, 2, 3)
        pixels -= jacobians @ warps @ affine_basis
    aligned_centers = pixels[..., pixels.shape[-1] // 2]
    is_matched = (values * patches.templates[indices]).sum(1) > config.min_correlation
    is_matched &= (abs(warps[..., 0]) < config.max_final_step).all(1)
    is_matched &= (abs(aligned_centers - stencils[..., _CENTER]) < config.max_shift).all(1)
    centers[indices[is_matched]] = aligned_centers[is_matched]
    return centers


def _project_stencils(camera: Frames, stencils: Array) -> Array:
    """Return the (N, 2, 9) columns and rows of (N, 9, 3) `stencils` in one frame."""
    return np.reshape(camera.project_points(stencils.reshape(-1, 3)), (2, -1, 9)).swapaxes(0, 1)


def _compute_jacobians(stencils: Array, radius: int) -> Array:
    """Return the (N, 2, 2) derivatives of the image coordinates by the patch coordinates, from (N, 2, 9) stencils."""
    return (stencils[..., [_RIGHT, _BOTTOM]] - stencils[..., [_LEFT, _TOP]]) / (2 * radius)


def _interpolate_stencils(stencils: Array, radius: int) -> Array:
    """Return the (N, 2, P) columns and rows of all pixels of the patches, from (N, 2, 9) stencils."""
    return (stencils @ _compute_bases(radius).interpolation).astype(np.float32)


def _sample_patches(image: Array, pixels: Array) -> Array:
    """Return the (N, P) values at (N, 2, P) columns and rows, with a mean of 0 and a norm of 1."""
    import cv2

    values = cv2.remap(image, pixels[:, 0] - 0.5, pixels[:, 1] - 0.5, cv2.INTER_LINEAR, borderValue=np.nan)
    values -= values.mean(1, keepdims=True)
    return values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-10)
