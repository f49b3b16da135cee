from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sciray.errors import UserError
from sciray.holdout import select_held_out_patches
from sciray.xray import diagnostics
from sciray.xray.measurements import create_ordered_subsets
from sciray.xray.scan import Scan
from tests.support import scenes

VECTORS = st.tuples(*[st.floats(-3, 3)] * 3)
GEOMETRIES = scenes.create_geometries(12)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_point_on_a_ray_projects_onto_its_pixel(name):
    points, directions = GEOMETRIES[name].lines([3.0, 40.5], [7.0, 0.0])
    homogeneous = np.concatenate([points - 120 * directions, np.ones((len(points), 2, 1))], -1)
    row, column, depth = np.einsum("vij,vnj->ivn", GEOMETRIES[name].compute_projection_matrices(), homogeneous)
    np.testing.assert_allclose([row / depth - [3, 40.5], column / depth - [7, 0]], 0, atol=1e-9)


def test_a_detector_offset_shifts_the_axis_column():
    geometry = scenes.create_orbit(5, shape=(11, 21), pitch=(2, 2), offset=(0, 6))
    np.testing.assert_allclose(geometry.compute_axis_pixels(), [[5, 7]] * 5)


@given(st.sampled_from(["offset", "short", "parallel", "tilted", "half-fan"]), VECTORS, VECTORS)
def test_the_orbit_follows_a_rigid_transform(name, rotation_vector, shift):
    matrix, shift = Rotation.from_rotvec(rotation_vector).as_matrix(), 100 * np.array(shift)
    orbit = GEOMETRIES[name].apply_transform(matrix, shift).orbit
    assert abs(orbit.axes[2] @ matrix[:, 1]) == pytest.approx(1)
    np.testing.assert_allclose(np.cross(orbit.center - shift, orbit.axes[2]), 0, atol=1e-6)
    assert np.degrees(orbit.arc.length) == pytest.approx({"short": 204, "parallel": 180}.get(name, 360))


@given(st.integers(2, 7))
def test_binning_preserves_a_linear_function_of_the_pixel_position(factor):
    def sum_coordinates(geometry):
        positions, _ = geometry.lines(*np.indices(geometry.shape).reshape(2, -1))
        return positions.sum(-1).reshape(-1, *geometry.shape)

    geometry = GEOMETRIES["non-square"]
    binned = Scan(sum_coordinates(geometry), geometry).bin_pixels(factor)
    np.testing.assert_allclose(binned.projections, sum_coordinates(binned.geometry), atol=1e-3)


@given(st.integers(2, 400))
def test_the_ordered_subsets_partition_the_views(view_count):
    scan = Scan(np.zeros((view_count, 1, 1), np.float32), scenes.create_orbit(view_count, shape=(1, 1)))
    assert sorted(np.concatenate(create_ordered_subsets(scan))) == list(range(view_count))


def test_every_view_has_held_out_pixels():
    fractions = select_held_out_patches((9, 250, 300)).mean((1, 2))
    assert fractions.min() > 0.01
    assert fractions.max() < 0.03


@given(st.integers(0, 1000))
def test_the_orbit_of_a_parallel_beam_is_independent_of_the_detector_distance(seed):
    geometry, shift = GEOMETRIES["parallel"], np.array([3000.0, -800, 500])
    beam_offsets = np.random.default_rng(seed).uniform(0, 900, (len(geometry), 1)) * geometry.beams
    np.testing.assert_allclose(replace(geometry, centres=geometry.centres + beam_offsets + shift).orbit.center, shift)


def test_a_single_view_direction_is_rejected():
    with pytest.raises(UserError, match="same direction"):
        diagnostics.compute_field_of_view(scenes.create_orbit(1))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shape": (0, 8)}, r"3 views of shape \(0, 8\)"),
        ({"source_distance": np.nan}, r"sources\[0\] is \[nan, nan, nan\]"),
        ({"pitch": (2, 0)}, r"view 0: a pixel size \(0 x 2\)"),
    ],
)
def test_a_geometry_error_shows_the_invalid_value(overrides, message):
    with pytest.raises(UserError, match=message):
        scenes.create_orbit(3, **overrides)
