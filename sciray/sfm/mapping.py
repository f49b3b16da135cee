"""Initial poses and tie points from COLMAP's incremental mapper (Schönberger and Frahm, 2016).

The mapper is configured for motion along the optical axis. In its models, frame i has the image ID i + 1 and the
name i.
"""

import itertools
import math
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sciray.errors import UserError
from sciray.sfm.config import MappingConfig, SfmConfig
from sciray.sfm.features import Features, detect_features, match_features
from sciray.terrain.site import Array
from sciray.threads import map_in_threads

CAMERA_ID = 1
"""The one camera of a model."""


def run_incremental_mapper(images: Sequence[Array], camera: Any, config: SfmConfig) -> Any:
    """Return the pycolmap Reconstruction with the most posed frames, and among those the least reprojection error.

    A second pass, with more features and pairs, runs only if the first leaves a frame without a pose.

    Args:
        images: (rows, columns) from 0 to 255, and NaN where masked.
        camera: a pycolmap Camera, whose intrinsics are held fixed.
    """
    mapping, frame_count = config.mapping, len(images)
    all_pairs = list(itertools.combinations(range(frame_count), 2))
    sequential_pairs = [(first, second) for first, second in all_pairs if second - first in mapping.pair_offsets]
    second_pass_pairs = all_pairs if frame_count <= mapping.max_exhaustive_frame_count else sequential_pairs
    # With a narrow lens, a mapping flight also needs matches with the adjacent strip.
    first_pass_pairs = sequential_pairs if "FISHEYE" in camera.model.name else second_pass_pairs
    first_pass_side = math.sqrt(mapping.first_pass_pixel_count / frame_count)
    first_pass_side = min(max(first_pass_side, mapping.min_side), mapping.max_side)

    models: list[Any] = []
    for side, pairs in (first_pass_side, first_pass_pairs), (mapping.max_side, second_pass_pairs):
        features = map_in_threads(partial(detect_features, max_side=side, config=config.features), images)
        with tempfile.TemporaryDirectory() as directory:
            database_path = Path(directory, "matches.db")
            _write_matches(database_path, camera, features, pairs, config)
            # Two views of a plane have a twofold pose ambiguity, so the mapper starts from several initial pairs.
            reconstruct = partial(_reconstruct_models, database_path, frame_count, mapping)
            models += itertools.chain.from_iterable(map_in_threads(reconstruct, mapping.initial_angles))
        if any(model.num_reg_images() == frame_count for model in models):
            break
    if not models:
        raise UserError(
            f"no pair of the {frame_count} frames gives a pose: they overlap too little, or were taken too close "
            "together to show the ground's relief. Check the focal length and the lens model too."
        )
    return max(models, key=lambda model: (model.num_reg_images(), -model.compute_mean_reprojection_error()))


def _write_matches(
    path: Path, camera: Any, features: Sequence[Features], pairs: Sequence[tuple[int, int]], config: SfmConfig
) -> None:
    """Write a COLMAP database with the features of all frames and the verified matches of `pairs`."""
    import pycolmap

    geometries = map_in_threads(
        lambda pair: _verify_matches(camera, features[pair[0]], features[pair[1]], config), pairs
    )
    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database):
        database.write_camera(camera, True)
        for index, frame_features in enumerate(features):
            database.write_image(pycolmap.Image(name=f"{index:05d}", camera_id=CAMERA_ID, image_id=index + 1), True)
            database.write_keypoints(index + 1, frame_features.pixels)
        for (first, second), geometry in zip(pairs, geometries, strict=True):
            if geometry is not None:
                database.write_two_view_geometry(first + 1, second + 1, geometry)


def _verify_matches(camera: Any, first: Features, second: Features, config: SfmConfig) -> Any:
    """Return the TwoViewGeometry with the RANSAC inliers of one relative pose, or None if there are too few."""
    import pycolmap

    matches, mapping = match_features(first, second, config.features), config.mapping
    if len(matches) < mapping.min_match_count:
        return None
    min_trial_count, max_trial_count = mapping.ransac_trial_counts
    options = pycolmap.RANSACOptions(
        max_error=mapping.ransac_max_error,
        min_inlier_ratio=mapping.ransac_min_inlier_ratio,
        min_num_trials=min_trial_count,
        max_num_trials=max_trial_count,
        confidence=mapping.ransac_confidence,
        random_seed=0,
    )
    first_pixels, second_pixels = first.pixels[matches[:, 0]], second.pixels[matches[:, 1]]
    estimate = pycolmap.estimate_relative_pose(camera, first_pixels, camera, second_pixels, options)
    if not estimate or estimate["num_inliers"] < mapping.min_match_count:
        return None
    return pycolmap.TwoViewGeometry(
        config=pycolmap.TwoViewGeometryConfiguration.CALIBRATED, inlier_matches=matches[estimate["inlier_mask"]]
    )


def _reconstruct_models(
    database_path: Path, frame_count: int, config: MappingConfig, initial_angle: float
) -> list[Any]:
    """Return the models that grow from an initial pair with a triangulation angle over `initial_angle` degrees."""
    import pycolmap

    # With fixed intrinsics, bundle adjustment converges quickly, and is needed less often than by default.
    options = pycolmap.IncrementalPipelineOptions(
        min_model_size=2,
        random_seed=0,
        num_threads=1,
        extract_colors=False,
        ba_refine_focal_length=False,
        ba_refine_extra_params=False,
        ba_global_frames_ratio=config.global_growth_ratio,
        ba_global_points_ratio=config.global_growth_ratio,
        ba_global_max_refinements=config.global_refinement_count,
        ba_global_function_tolerance=config.global_tolerance,
        ba_local_max_refinements=config.local_refinement_count,
        ba_local_function_tolerance=config.local_tolerance,
    )
    options.mapper.mergedict(
        {
            "init_max_forward_motion": config.initial_max_forward_motion,
            "init_min_tri_angle": initial_angle,
            "init_min_num_inliers": config.initial_min_inlier_count,
            "ba_local_min_tri_angle": config.local_min_angle,
            "abs_pose_refine_focal_length": False,
            "abs_pose_refine_extra_params": False,
            "filter_min_tri_angle": config.min_triangulation_angle,
        }
    )
    options.triangulation.mergedict(
        {
            "min_angle": config.min_triangulation_angle,
            "ignore_two_view_tracks": frame_count > config.max_two_view_frame_count,
        }
    )
    with tempfile.TemporaryDirectory() as directory:
        # COLMAP locks the database that it reads, so concurrent runs need a copy each.
        database_copy = shutil.copy(database_path, directory)
        return list(pycolmap.incremental_mapping(database_copy, directory, directory, options).values())
