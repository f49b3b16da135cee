from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sciray.errors import UserError
from sciray.xray import phantom
from sciray.xray.fdk import has_supported_orbit, reconstruct_fdk
from sciray.xray.geometry import Geometry, compute_rotation_matrices
from sciray.xray.grid import Grid
from sciray.xray.redundancy import compute_redundancy_weights
from sciray.xray.scan import Scan
from tests.support import scenes

CIRCLE, SWEEP = np.arange(0, 360, 6.0), np.arange(0, 222, 6.0)
DISC = phantom.Ellipsoid((3, 0, -2), (24, 500, 24), 0.02)
GRID = Grid((15, 1, 15), np.array([-14.0, 0, -14]), 2 * np.eye(3))
"""Inside the disc, and centred on the axis."""


@pytest.mark.parametrize(
    ("degrees", "offsets"),
    [
        pytest.param(np.r_[SWEEP, SWEEP[::-1]], np.repeat([14, -14], len(SWEEP)), id="dual sweep"),
        pytest.param(np.r_[SWEEP, SWEEP + 3], np.repeat([14, -14], len(SWEEP)), id="interleaved dual sweep"),
        pytest.param(np.arange(0, 360, 3.0), np.tile([14, -14], 60), id="alternating offsets"),
        pytest.param(CIRCLE, 14 + 2 * np.sin(np.radians(CIRCLE)), id="wobble"),
        pytest.param(CIRCLE, 19.75, id="axis at the first column"),
        pytest.param(CIRCLE, -18.7, id="axis near the last column"),
        pytest.param(np.arange(0, 900, 6.0), 14, id="2.5 revolutions"),
        pytest.param(np.delete(CIRCLE, np.r_[5:12, 22:28]), 0, id="two gaps"),
    ],
)
def test_fdk_recovers_the_attenuation_of_a_uniform_disc(degrees, offsets):
    shape = (1, 40 if np.any(offsets) else 64)
    geometry = Geometry.circular(
        np.radians(degrees), shape=shape, pitch=(1.5, 1.5), source_distance=120, detector_distance=60
    )
    geometry = replace(geometry, centres=geometry.centres + np.reshape(offsets, (-1, 1)) * geometry.column_steps)
    scan = Scan(phantom.compute_line_integrals(geometry, scenes.CPU, (DISC,)).numpy(), geometry)
    error = reconstruct_fdk(scan, GRID, scenes.CPU).values / DISC.attenuation - 1
    assert np.sqrt(np.square(error).mean()) < 0.02


@given(st.integers(1, 6), st.integers(10, 90), st.sampled_from([180, 240, 360]), st.integers(0, 100))
def test_repeated_angles_get_equal_weights_that_sum_to_pi(repeat_count, view_count, arc, seed):
    angles = np.tile(np.radians(arc) * np.arange(view_count) / view_count, repeat_count)
    jitter = np.random.default_rng(seed).normal(0, 1e-6, len(angles))
    distances = np.tile(np.arange(-4.0, 5), (len(angles), 1))
    weights = compute_redundancy_weights(angles + jitter, distances, 0 * distances, 1.0)
    np.testing.assert_allclose(weights.sum(0), np.pi, rtol=0.02)
    assert np.ptp(weights.reshape(repeat_count, -1), axis=0).max() < 1e-4


def test_laminography_is_rejected_and_a_vertically_displaced_detector_is_not():
    upright = scenes.create_orbit(12, shape=(8, 8))
    tilted = upright.apply_transform(compute_rotation_matrices(upright.column_steps / 2.6, np.radians(20)))
    projections = np.zeros((12, 8, 8))
    with pytest.raises(UserError, match=r"tilted by 20 degrees \(laminography\).*tv"):
        reconstruct_fdk(Scan(projections, tilted), GRID, scenes.CPU)
    assert has_supported_orbit(Scan(projections, scenes.create_orbit(12, shape=(8, 8), offset=(100, 0))))
