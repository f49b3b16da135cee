"""Refines a COLMAP model: measures its tie points again, and fits poses, points and distortion by bundle adjustment."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats.terrain import colmap
from sciray.sfm import registration, tie_points
from sciray.sfm.config import BundleAdjustmentConfig, TiePointConfig
from sciray.sfm.mapping import CAMERA_ID
from sciray.terrain.site import Array

_FISHEYE_MODELS = {1: "SIMPLE_RADIAL_FISHEYE", 2: "RADIAL_FISHEYE", 4: "OPENCV_FISHEYE"}
_PINHOLE_MODELS = {1: "SIMPLE_RADIAL", 2: "RADIAL"}
"""COLMAP's camera models, by their number of distortion coefficients."""


def create_camera(
    shape: Sequence[int],
    focal_length: float,
    principal_point: Sequence[float],
    distortion: Sequence[float],
    *,
    fisheye: bool,
) -> Any:
    """Return a pycolmap Camera of the smallest model that holds `distortion`: 2 coefficients, or 4 for a fisheye.

    `shape` is rows and columns. `focal_length` and `principal_point`, which is x and y, are in pixels.
    """
    import pycolmap

    models = _FISHEYE_MODELS if fisheye else _PINHOLE_MODELS
    coefficient_count = min(count for count in models if count >= len(distortion))
    model_name = models[coefficient_count]
    focal_lengths = [focal_length, focal_length] if model_name == "OPENCV_FISHEYE" else [focal_length]
    return pycolmap.Camera(
        camera_id=CAMERA_ID,
        model=model_name,
        height=shape[0],
        width=shape[1],
        params=[*focal_lengths, *principal_point, *_resize_coefficients(distortion, coefficient_count)],
        has_prior_focal_length=True,
    )


def _resize_coefficients(coefficients: Sequence[float], count: int) -> list[float]:
    """Return `count` coefficients, truncated or padded with zeros."""
    return [coefficients[index] if index < len(coefficients) else 0.0 for index in range(count)]


def refine_tie_points(model: Any, images: Sequence[Array], config: TiePointConfig) -> Any:
    """Return a model with a subset of the points of `model`, whose observations are measured by patch alignment.

    An observation whose patch is not matched keeps its SIFT position, so that no frame loses a tie point.
    """
    names, frames, _ = colmap.convert_model(model)
    model_images = [model.find_image_with_name(name) for name in names]
    point_ids, feature_pixels = _select_tie_points(model_images, config)
    points = np.array([model.points3D[point_id].xyz for point_id in point_ids])
    is_observed = np.isfinite(feature_pixels[..., 0])
    # The middle frame of a track is the nearest in scale to the others.
    cumulative_counts = is_observed.cumsum(0)
    reference_indices = (cumulative_counts > cumulative_counts[-1] // 2).argmax(0)
    up = registration.estimate_leveling_transform(frames, points).rotation[2]
    stride = math.ceil(len(names) / config.max_added_view_count)
    is_requested = is_observed | (np.arange(len(names))[:, None] % stride == np.arange(len(points)) % stride)
    posed_images = [images[int(name)] for name in names]
    pixels = tie_points.align_patches(posed_images, frames, points, reference_indices, is_requested, up, config)
    pixels = np.where(np.isnan(pixels), feature_pixels, pixels)
    return _create_model(model.cameras[CAMERA_ID], model_images, points, pixels)


def _select_tie_points(model_images: Sequence[Any], config: TiePointConfig) -> tuple[list[int], Array]:
    """Return the IDs of N points that cover every frame, and their (F, N, 2) observations, NaN where there is none."""
    observations = [
        {point.point3D_id: point.xy for point in image.get_observation_points2D()} for image in model_images
    ]
    # One random priority for each point makes the frames select largely the same points.
    max_point_id = max(max(frame_observations) for frame_observations in observations if frame_observations)
    priorities = np.random.default_rng(0).random(max_point_id + 1)
    count_per_frame = max(config.total_observation_count // len(model_images), config.min_frame_observation_count)
    selected_ids: set[int] = set()
    for frame_observations in observations:
        selected_ids.update(sorted(frame_observations, key=priorities.item)[:count_per_frame])
    point_ids = sorted(selected_ids)

    pixels = np.full((len(model_images), len(point_ids), 2), np.nan, np.float32)
    for frame_pixels, frame_observations in zip(pixels, observations, strict=True):
        observed_ids = list(frame_observations.keys() & selected_ids)
        observed_pixels = [frame_observations[point_id] for point_id in observed_ids]
        frame_pixels[np.searchsorted(point_ids, observed_ids)] = np.reshape(observed_pixels, (-1, 2))
    return point_ids, pixels


def _create_model(camera: Any, model_images: Sequence[Any], points: Array, pixels: Array) -> Any:
    """Return a Reconstruction with the poses of `model_images`, (N, 3) `points` and their (F, N, 2) observations."""
    import pycolmap

    is_observed = np.isfinite(pixels[..., 0])
    model = pycolmap.Reconstruction()
    model.add_camera_with_trivial_rig(camera)
    for index, image in enumerate(model_images):
        keypoints = pixels[index, is_observed[index]]
        new_image = pycolmap.Image(name=image.name, keypoints=keypoints, camera_id=CAMERA_ID, image_id=image.image_id)
        model.add_image_with_trivial_frame(new_image, image.cam_from_world())
    image_ids = np.array([image.image_id for image in model_images])
    keypoint_indices = is_observed.cumsum(1) - 1
    for point, is_in_track, indices in zip(points, is_observed.T, keypoint_indices.T, strict=True):
        elements = map(pycolmap.TrackElement, image_ids[is_in_track].tolist(), indices[is_in_track].tolist())
        model.add_point3D(point, pycolmap.Track(list(elements)))
    return model


def run_bundle_adjustment(model: Any, config: BundleAdjustmentConfig, *, fits_distortion: bool) -> Any:
    """Return the model that minimises the Cauchy loss of the reprojection errors. `model` is modified.

    The focal length and the principal point are fixed. With `fits_distortion`, the number of radial coefficients is
    selected by a penalised cost: for motion along the optical axis, an unnecessary coefficient domes the ground.
    """
    best_model, best_cost = model, _solve_bundle_adjustment(model, config, fits_distortion=False)
    while _prune_points(model, config):
        if not model.num_points3D():
            raise UserError(
                "the frames were taken too close together to show the ground's relief: no tie point has a "
                f"triangulation angle over {config.min_triangulation_angle:g} degrees."
            )
        best_cost = _solve_bundle_adjustment(model, config, fits_distortion=False)

    if fits_distortion:
        penalty = config.min_relative_gain + config.min_residual_gain / (2 * model.compute_num_observations())
        is_fisheye = "FISHEYE" in model.cameras[CAMERA_ID].model.name
        for coefficient_count in _FISHEYE_MODELS if is_fisheye else _PINHOLE_MODELS:
            model = copy.deepcopy(model)
            _set_coefficient_count(model.cameras[CAMERA_ID], coefficient_count, fisheye=is_fisheye)
            cost = _solve_bundle_adjustment(model, config, fits_distortion=True) * (1 + coefficient_count * penalty)
            if cost < best_cost:
                best_model, best_cost = model, cost
    best_model.update_point_3d_errors()
    return best_model


def _set_coefficient_count(camera: Any, count: int, *, fisheye: bool) -> None:
    """Change `camera` to the model with `count` distortion coefficients, of which any new ones are 0."""
    new_camera = create_camera(
        (camera.height, camera.width),
        camera.mean_focal_length(),
        (camera.principal_point_x, camera.principal_point_y),
        _resize_coefficients(camera.params[camera.extra_params_idxs()], count),
        fisheye=fisheye,
    )
    camera.model, camera.params = new_camera.model, new_camera.params


def _prune_points(model: Any, config: BundleAdjustmentConfig) -> bool:
    """Remove outliers and points with a degenerate depth, and return whether there were any."""
    import pycolmap
    from scipy.spatial.distance import cdist

    point_ids = list(model.points3D)
    points = np.reshape([model.points3D[point_id].xyz for point_id in point_ids], (-1, 3))
    camera_centers = [model.images[image_id].projection_center() for image_id in model.reg_image_ids()]
    distances = cdist(points, camera_centers).min(1)
    # A point that has converged to a camera's centre makes the solver reject every step.
    degenerate_ids = np.compress(distances < config.min_relative_distance * np.median(distances), point_ids).tolist()
    for point_id in degenerate_ids:
        model.delete_point3D(point_id)
    filtered_count = pycolmap.ObservationManager(model).filter_all_points3D(
        config.max_reprojection_error, config.min_triangulation_angle
    )
    return len(degenerate_ids) + filtered_count > 0


def _solve_bundle_adjustment(model: Any, config: BundleAdjustmentConfig, *, fits_distortion: bool) -> float:
    """Optimise `model` in place, and return the final cost."""
    import pycolmap

    problem = pycolmap.BundleAdjustmentConfig()
    for image_id in model.reg_image_ids():
        problem.add_image(image_id)
    problem.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    options = pycolmap.BundleAdjustmentOptions(
        refine_focal_length=False, refine_extra_params=fits_distortion, print_summary=False
    )
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = config.cauchy_scale
    options.ceres.solver_options.function_tolerance = config.tolerance
    return pycolmap.create_default_bundle_adjuster(options, problem, model).solve().ceres_summary.final_cost
