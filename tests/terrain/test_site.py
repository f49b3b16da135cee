"""The frame of a site on a sphere."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sciray.terrain.site import Site

MOON = Site("moon", 1737400.0, latitude=0.3, longitude=0.5, height=-2000.0)


@given(st.floats(-1e5, 1e5), st.floats(-1e5, 1e5), st.floats(-9000, 9000))
def test_map_coordinates_and_heights_round_trip(x, y, height):
    point = MOON.compute_points(np.array(x), np.array(y), np.array(height))
    body_center = 0, 0, -MOON.radius - MOON.height
    assert np.linalg.norm(point - body_center) == pytest.approx(MOON.radius + height, abs=1e-6)
    assert [*MOON.to_map(point), MOON.compute_heights(point)] == pytest.approx([x, y, height], abs=1e-6)
