"""Robust fits of camera positions to telemetry."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sciray.sfm import registration
from sciray.sfm.config import RegistrationConfig
from tests.support.surveys import POSITIONS


def fit_with_errors(errors, seed):
    """Return the fit, and its largest error in metres at a camera."""
    random = np.random.default_rng(seed)
    rotation = Rotation.random(rng=random)
    cameras = 0.03 * rotation.apply(POSITIONS + 50)
    measured = POSITIONS + random.normal(0, 0.3, POSITIONS.shape) + errors
    fit = registration.fit_positions(cameras, measured, rotation.apply([0, 0, 1]))
    return fit, np.abs(fit.similarity.transform_points(cameras) - POSITIONS).max()


@given(st.sets(st.integers(0, 19), max_size=6), st.integers(0, 1000))
def test_exactly_the_outliers_are_rejected(outlier_indices, seed):
    directions = np.random.default_rng(seed).normal(size=(20, 3))
    is_outlier = np.isin(np.arange(20), list(outlier_indices))
    lengths = np.geomspace(10, 1e4, 20) * is_outlier / np.linalg.norm(directions, axis=1)
    fit, error = fit_with_errors(directions * lengths[:, None], seed)
    assert (fit.is_inlier == ~is_outlier).all()
    assert not fit.flight_offsets
    assert error < 0.8


@given(st.integers(10, 17), st.sampled_from([(0, 0, 15), (0, 0, -6), (8, -8, 30)]), st.integers(0, 1000))
def test_bias_between_flights_is_removed(start_index, bias, seed):
    fit, error = fit_with_errors(np.outer(np.arange(20) >= start_index, bias), seed)
    ((indices, offset),) = fit.flight_offsets
    assert indices.tolist() == list(range(start_index, 20))
    assert offset == pytest.approx(bias, abs=1)
    assert error < 1.5  # The noise alone gives over 1 m for some seeds, such as 520.


@pytest.mark.parametrize("lag", [0.6, 3])
def test_lag_along_each_strip_does_not_level_sloping_ground(lag):
    errors = np.outer((-1.0) ** (np.arange(15) // 5), [lag, 0, 0])
    fit = registration.fit_positions(POSITIONS[:15], POSITIONS[:15] + errors, np.array([0, 0.2, 0.98]))
    assert np.degrees(np.arccos(fit.similarity.rotation[2, 2])) < 1  # Levelling would rotate it by 11.5.


@pytest.mark.parametrize("altitudes", [POSITIONS[:, 2], np.geomspace(2000, 300, 20)], ids=["level", "descending"])
def test_altitude_of_zero_does_not_change_the_scale(altitudes):
    fit = registration.fit_altitudes(altitudes / 40, altitudes * (np.arange(20) != 3), is_above_ground=True)
    assert (fit.scale, fit.outlier_indices.tolist()) == (pytest.approx(40), [3])


def test_heights_above_a_datum_give_the_scale_by_their_differences():
    altitudes = np.geomspace(900, 300, 6)
    fit = registration.fit_altitudes(altitudes / 40, altitudes + 4000, is_above_ground=False)
    assert fit.scale == pytest.approx(40)


def test_ground_normal_fixes_the_roll_about_a_straight_path():
    path = np.outer(np.arange(6), [30.0, 0, 0]) + np.random.default_rng(0).normal(0, 0.01, (6, 3))
    measured = path + np.random.default_rng(1).normal(0, 0.5, (6, 3))
    rotation = Rotation.from_rotvec([1, -2, 0.5])
    fit = registration.fit_positions(0.013 * rotation.apply(path), measured, rotation.apply([0, 0, 1]))
    np.testing.assert_allclose(fit.similarity.rotation @ rotation.as_matrix(), np.eye(3), atol=0.03)
    assert fit.has_north


def test_outlier_threshold_comes_from_the_config():
    measured = POSITIONS + np.outer(np.arange(20) == 7, [0, 0, 5])
    assert not registration.fit_positions(POSITIONS, measured, None).is_inlier[7]
    assert registration.fit_positions(POSITIONS, measured, None, RegistrationConfig(outlier_threshold=50)).is_inlier[7]
