import re

import numpy as np
import pytest

from sciray.xray import phantom
from sciray.xray.rings import suppress_rings
from sciray.xray.scan import Scan
from tests.support import scenes

TUBE = phantom.Ellipsoid((0, 0, 0), (40, 400, 40), 0.05), phantom.Ellipsoid((0, 0, 0), (38, 400, 38), -0.05)
GEOMETRIES = {
    "centered": scenes.create_orbit(32, shape=(8, 64)),
    "half-fan": scenes.create_orbit(32, shape=(8, 42), offset=(0, 30)),
}


def simulate_projections(geometry, ellipsoids):
    ideal = phantom.compute_line_integrals(geometry, scenes.CPU, ellipsoids).numpy()
    return (ideal + np.random.default_rng(0).normal(0, 0.01, ideal.shape)).astype(np.float32)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("ellipsoids", [phantom.ELLIPSOIDS, TUBE], ids=["phantom", "coaxial tube"])
def test_ring_free_data_is_unchanged_and_has_no_note(name, ellipsoids):
    expected = simulate_projections(GEOMETRIES[name], ellipsoids)
    actual = suppress_rings(Scan(expected.copy(), GEOMETRIES[name]))
    np.testing.assert_array_equal(actual.projections, expected)
    assert actual.notes == ()


def test_a_single_defective_pixel_is_corrected_and_the_note_gives_the_size_of_the_change():
    expected = simulate_projections(GEOMETRIES["centered"], TUBE)
    defective = expected.copy()
    defective[:, 4, 26] += 0.2
    actual = suppress_rings(Scan(defective.copy(), GEOMETRIES["centered"]))
    assert np.abs(actual.projections - expected).max() < 0.02
    change = actual.projections - defective
    reported = re.search(r"by (\S+) RMS and by at most (\S+),", actual.notes[0]).groups()
    np.testing.assert_allclose(
        np.array(reported, float), [np.sqrt(np.mean(change**2)), np.abs(change).max()], rtol=0.05
    )
