"""Structure from motion for images without poses: incremental mapping, patch alignment and bundle adjustment."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats.images import encode_srgb
from sciray.formats.terrain import colmap
from sciray.formats.terrain.posed_images import PosedImages
from sciray.sfm.bundle_adjustment import create_camera, refine_tie_points, run_bundle_adjustment
from sciray.sfm.config import DEFAULT_SFM_CONFIG, SfmConfig
from sciray.sfm.lander_mask import detect_lander_mask
from sciray.sfm.mapping import CAMERA_ID, run_incremental_mapper
from sciray.terrain.rasters import bin_pixels
from sciray.terrain.site import Array
from sciray.threads import map_in_threads


def estimate_poses(
    names: Sequence[str],
    read_image: Callable[[int], Array],
    focal_length: float,
    *,
    fisheye: bool,
    masks_lander: bool,
    distortion: Sequence[float] | None,
    config: SfmConfig = DEFAULT_SFM_CONFIG,
) -> PosedImages:
    """Return the frames that could be posed, with an arbitrary scale and arbitrary axes.

    Args:
        names: the frames, in the order of capture.
        read_image: returns the linear (rows, columns, channels) image of a frame index, NaN where masked.
        focal_length: in the pixels of those images. The principal point is their centre.
        fisheye: whether the lens is an equidistant fisheye.
        masks_lander: whether to mask the regions that are static in the frame.
        distortion: OpenCV's radial coefficients, which are held fixed. None fits them.
    """
    import pycolmap

    pycolmap.logging.minloglevel = 3
    shape, fits_distortion = read_image(0).shape[:2], distortion is None
    binning = math.ceil(max(shape) / config.max_side)
    images = map_in_threads(
        lambda index: _convert_to_display_gray(read_image(index), names[index], shape, binning, config),
        range(len(names)),
    )
    lander_mask = np.zeros(images[0].shape, bool)
    if masks_lander and len(names) > 2:
        lander_mask = detect_lander_mask(images, config.lander_mask)
    for image in images:
        image[lander_mask] = np.nan

    principal_point = shape[1] / 2 / binning, shape[0] / 2 / binning
    camera = create_camera(images[0].shape, focal_length / binning, principal_point, distortion or (), fisheye=fisheye)
    model = run_incremental_mapper(images, camera, config)
    model = refine_tie_points(model, images, config.tie_points)
    model = run_bundle_adjustment(model, config.bundle_adjustment, fits_distortion=fits_distortion)
    model_names, frames, tie_points = colmap.convert_model(model)
    convergence_angle = _compute_convergence_angle(model)
    _check_convergence_angle(convergence_angle, config, fits_distortion=fits_distortion)

    posed_indices = [int(name) for name in model_names]
    notes = [
        f"{len(posed_indices)} frames were posed from {len(tie_points)} tie points, with a mean reprojection error of "
        f"{model.compute_mean_reprojection_error():.2f} pixels. The rays to the median point are "
        f"{convergence_angle:.1f} degrees apart."
    ]
    camera = model.cameras[CAMERA_ID]
    if fits_distortion and (coefficients := camera.params[camera.extra_params_idxs()]).any():
        notes.append(f"the lens's distortion was fitted: {' '.join(f'{value:.4f}' for value in coefficients)}.")
    if unposed_names := [name for index, name in enumerate(names) if index not in posed_indices]:
        notes.append(f"no pose was found for {', '.join(unposed_names)}.")
    if lander_mask.any():
        notes.append(f"{lander_mask.mean():.0%} of the frame is static, and is masked as the lander.")

    is_masked = _upsample_mask(lander_mask, binning, shape)[..., None]
    return PosedImages(
        [names[index] for index in posed_indices],
        frames.bin_pixels(1 / binning),
        lambda index: np.where(is_masked, np.float32("nan"), read_image(posed_indices[index])),
        site=None,
        tie_points=tie_points,
        notes=tuple(notes),
    )


def _convert_to_display_gray(image: Array, name: str, shape: tuple[int, ...], binning: int, config: SfmConfig) -> Array:
    """Return the binned image as sRGB-encoded grey from 0 to 255, normalised to its white level. NaN is kept."""
    if image.shape[:2] != shape:
        raise UserError(
            f"{name} is {image.shape[1]}x{image.shape[0]}, but the first frame is {shape[1]}x{shape[0]}. All frames "
            "must come from one camera."
        )
    gray = bin_pixels(image, binning).mean(2)
    is_valid = np.isfinite(gray)
    if not is_valid.any() or not (white_level := np.quantile(gray[is_valid], config.white_quantile)) > 0:
        raise UserError(f"{name} is black or fully masked.")
    return 255 * encode_srgb(gray / white_level)


def _upsample_mask(mask: Array, binning: int, shape: tuple[int, ...]) -> Array:
    """Return the mask of binned images at their original `shape`."""
    mask = mask.repeat(binning, 0).repeat(binning, 1)
    return np.pad(mask, ((0, shape[0] - mask.shape[0]), (0, shape[1] - mask.shape[1])), "edge")


def _compute_convergence_angle(model: Any) -> float:
    """Return the median over the tie points of the largest angle between their rays, in degrees."""
    centers = {image_id: image.projection_center() for image_id, image in model.images.items() if image.has_pose}
    angles = []
    for point in model.points3D.values():
        rays = np.array([centers[element.image_id] for element in point.track.elements]) - point.xyz
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        angles.append(np.arccos(min((rays @ rays.T).min(), 1)))
    return math.degrees(np.median(angles))


def _check_convergence_angle(angle: float, config: SfmConfig, *, fits_distortion: bool) -> None:
    finding = f"the rays to the median tie point are only {angle:.1f} degrees apart."
    if angle < config.min_convergence_angle:
        raise UserError(
            f"{finding} Under {config.min_convergence_angle:g} degrees, heights are noise. Add frames from further "
            "along the descent."
        )
    if fits_distortion and angle < config.min_self_calibration_angle:
        raise UserError(
            f"{finding} Under {config.min_self_calibration_angle:g} degrees, lens distortion cannot be separated from "
            "relief, and the DEM would be domed. Add frames from further along the descent, give `distortion`, or "
            "give `refine_lens=False` if the images are free of distortion."
        )
