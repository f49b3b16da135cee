"""Angles that are measured from the projections."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sciray.xray import sweeps
from tests.support.captures import get_shared_path

DISCS = ((0, 0, 0.8, 0.4), (0.4, 0.1, 0.15, 1), (-0.2, 0.45, 0.1, 1), (-0.1, -0.35, 0.22, 1))
"""x, y, radius and attenuation."""


def simulate_counts(degrees, axis_offset=0.0, discs=DISCS):
    """Return (views, 2, 96) parallel projections with photon noise and stripes."""
    angles, columns = np.radians(degrees)[:, None, None], np.linspace(-1, 1, 96) - axis_offset
    integrals = sum(
        2 * attenuation * np.sqrt(np.maximum(radius**2 - (columns - x * np.cos(angles) - y * np.sin(angles)) ** 2, 0))
        for x, y, radius, attenuation in discs
    )
    rng = np.random.default_rng(0)
    return rng.poisson(1e5 * rng.uniform(0.99, 1.01, (2, 96)) * np.exp(-integrals))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    step=st.sampled_from([1, 2, 3]),
    arc=st.sampled_from([180, 216, 360]),
    includes_end=st.booleans(),
    start=st.floats(0, 360),
    axis_offset=st.floats(-0.1, 0.1),
)
def test_last_angle_is_found_within_one_step(step, arc, includes_end, start, axis_offset):
    view_count = arc // step + includes_end
    estimate = sweeps.estimate_step(simulate_counts(start + step * np.arange(view_count), axis_offset))
    assert estimate.degrees * view_count == pytest.approx(step * view_count, abs=1.25 * step)


@pytest.mark.parametrize("arc", [60, 120, 160])
def test_scan_under_180_degrees_gives_no_estimate(arc):
    assert sweeps.estimate_step(simulate_counts(np.arange(arc))) is None


def test_centered_cylinder_gives_no_estimate():
    assert sweeps.estimate_step(simulate_counts(np.arange(180), discs=DISCS[:1])) is None


@pytest.mark.parametrize("sweep_count", [1, 2, 3, 4])
def test_sweep_length_is_the_period_of_the_angles(sweep_count):
    assert sweeps.find_sweep_length(simulate_counts(np.tile(3 * np.arange(61), sweep_count))) == 61


def test_rotational_symmetry_is_not_a_repeated_sweep():
    gear = [(0.5 * np.cos(angle), 0.5 * np.sin(angle), 0.1, 1) for angle in np.radians([10, 130, 250])]
    assert sweeps.find_sweep_length(simulate_counts(2 * np.arange(180), discs=gear)) == 180


def test_step_of_a_real_scan_equals_its_listed_step():
    with h5py.File(get_shared_path("real/ct/tooth_dxchange/tooth.h5")) as file:
        assert sweeps.estimate_step(file["exchange/data"]).degrees == pytest.approx(file["exchange/theta"][1])
