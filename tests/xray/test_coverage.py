import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sciray.xray import diagnostics
from sciray.xray.coverage import compute_coverage
from tests.support import scenes


def create_parallel_orbit(degrees, offset_pixels):
    return scenes.create_orbit(
        90, degrees, shape=(4, 64), pitch=(2, 2), source_distance=None, offset=(0, 2 * offset_pixels)
    )


@pytest.mark.parametrize("name", scenes.create_geometries(3))
def test_complete_scans_cover_their_field_of_view(name):
    assert compute_coverage(scenes.create_geometries(40)[name]).complete_fraction > 0.97


@given(st.floats(4, 26))
def test_an_offset_detector_over_180_degrees_covers_the_disc_of_its_short_side(offset_pixels):
    short_side, long_side = 2 * (32 - offset_pixels), 2 * (32 + offset_pixels)
    coverage = compute_coverage(create_parallel_orbit(180, offset_pixels))
    assert coverage.complete_radius == pytest.approx(short_side, abs=long_side / 48)
    # Beyond that disc, a point is complete if its circle with the axis stays within the measured half plane.
    assert (short_side / long_side) ** 2 - 0.02 < coverage.complete_fraction < 1


def test_a_cone_beam_needs_180_degrees_plus_the_fan():
    fan_degrees = 2 * math.degrees(math.atan(32 * 2.6 / 450))
    assert compute_coverage(scenes.create_orbit(200, 181 + fan_degrees)).complete_fraction == 1
    assert compute_coverage(scenes.create_orbit(200, 180)).complete_fraction < 0.95


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        (scenes.create_orbit(44, 220, shape=(16, 42), offset=(0, 30)), "needs 360 degrees"),
        (scenes.create_orbit(40, shape=(16, 24), offset=(0, 40)), "off the detector"),
        (scenes.create_orbit(40, 120, shape=(16, 64)), "a complete scan needs 201"),
        (scenes.create_orbit(72, shape=(16, 64))[np.r_[8:36, 44:72]], "gaps between the views"),
    ],
)
def test_the_warning_names_what_is_missing(geometry, cause):
    assert any(cause in warning for warning in diagnostics.list_warnings(scenes.simulate_scan(geometry)))


def test_an_empty_region_that_is_not_covered_needs_no_warning():
    assert diagnostics.list_warnings(scenes.simulate_scan(create_parallel_orbit(180, 5))) == []
