"""Features and aligned patches, against the true projections of simulated ground."""

from typing import NamedTuple

import numpy as np
import pytest

from sciray.formats.images import encode_srgb
from sciray.sfm.features import detect_features, match_features
from sciray.sfm.tie_points import align_patches
from sciray.terrain.descent import Frames
from tests.support import descents

UP = np.array([0, 0, 1.0])
REFERENCE_INDEX, OTHER_INDICES = 1, [0, 2, 3]


class Scene(NamedTuple):
    images: list[np.ndarray]
    frames: Frames
    points: np.ndarray


@pytest.fixture(scope="module")
def scene():
    descent, truth = descents.simulate_descent(frames=4, pixels=256, bottom=550)
    grid, heights = truth.height_map.grid, truth.height_map.heights
    x, y = np.random.default_rng(0).uniform(-600, 600, (2, 150))
    grid_x, grid_y = heights.new_tensor(x - grid.center[0]), heights.new_tensor(y - grid.center[1])
    z = grid.sample_values(heights[None], grid_x, grid_y)[0].cpu().numpy() + grid.center[2]
    images = 255 * encode_srgb(descent.images[..., 0] / descent.white_level)
    return Scene(list(images), descent.frames, np.column_stack([x, y, z]))


def align_scene(scene, *, is_requested=True):
    point_count = len(scene.points)
    reference_indices = np.full(point_count, REFERENCE_INDEX)
    return align_patches(*scene, reference_indices, np.full((len(scene.images), point_count), is_requested), UP)


def test_alignment_corrects_a_pose_error_of_one_pixel(scene):
    pose_errors = np.zeros((4, 6))
    pose_errors[OTHER_INDICES, :2] = [[0.008, 0], [0, -0.008], [0.006, 0.006]]
    noisy_frames = scene.frames.apply_corrections(pose_errors)
    expected = np.stack(scene.frames.project_points(scene.points), -1)
    predicted = np.stack(noisy_frames.project_points(scene.points), -1)
    assert np.median(np.linalg.norm(predicted - expected, axis=2)[OTHER_INDICES]) > 0.7
    errors = np.linalg.norm(align_scene(scene._replace(frames=noisy_frames)) - expected, axis=2)[OTHER_INDICES]
    assert np.isfinite(errors).mean() > 0.8
    assert np.nanmedian(errors) < 0.12


def test_patches_are_not_matched_in_noise_or_under_a_mask(scene):
    images = list(scene.images)
    images[0] = np.random.default_rng(0).uniform(0, 255, images[0].shape).astype(np.float32)
    images[2] = np.full_like(images[2], np.nan)
    matched_fractions = np.isfinite(align_scene(scene._replace(images=images))[..., 0]).mean(1)
    assert matched_fractions[0] == matched_fractions[2] == 0 < matched_fractions[3]


def test_only_requested_patches_are_matched(scene):
    assert np.isnan(align_scene(scene, is_requested=False)).all()


@pytest.mark.parametrize("max_side", [256, 180])
def test_feature_matches_recover_a_rotation_of_90_degrees(scene, max_side):
    image = scene.images[0]
    original, rotated = detect_features(image, max_side), detect_features(np.rot90(image).copy(), max_side)
    original_indices, rotated_indices = match_features(original, rotated).T
    assert len(original_indices) > 30
    columns, rows = original.pixels[original_indices].T
    assert np.median(np.abs(rotated.pixels[rotated_indices] - np.column_stack([rows, 256 - columns]))) < 0.05


def test_uniform_image_has_no_matches(scene):
    uniform, textured = detect_features(np.full((256, 256), 90, np.float32), 256), detect_features(scene.images[0], 256)
    assert len(match_features(uniform, textured)) == len(match_features(textured, uniform)) == 0
