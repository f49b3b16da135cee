import numpy as np
import pytest

from sciray.xray import diagnostics, phantom
from sciray.xray.fdk import reconstruct_fdk
from sciray.xray.rings import suppress_rings
from sciray.xray.scan import Scan
from sciray.xray.tv import reconstruct_tv
from tests.support import scenes


def test_ring_suppression_removes_stripes_and_preserves_a_wire_on_the_axis():
    geometry = scenes.create_orbit(64, shape=(48, 129), pitch=(3, 1.2))
    parts = (*phantom.ELLIPSOIDS, phantom.Ellipsoid((0, 0, 0), (0.7, 30, 0.7), 0.3))
    expected = phantom.compute_line_integrals(geometry, scenes.CPU, parts).numpy()
    stripes = np.zeros(129, np.float32)
    stripes[[5, 45, 58, 90]] = 0.1, -0.08, 0.12, 0.09
    error = suppress_rings(Scan(expected + stripes, geometry)).projections - expected
    assert np.square(error).mean() < 0.15 * np.square(stripes).mean()
    assert np.abs(error)[:, :, 64].mean() < 0.005


@pytest.mark.parametrize("reconstruct_scan", [reconstruct_fdk, reconstruct_tv])
@pytest.mark.parametrize("truncation", ["lateral", "axial"])
def test_truncated_projections_cause_no_bright_rim(reconstruct_scan, truncation):
    scan = scenes.simulate_scan(scenes.create_orbit(40, shape=(64, 26) if truncation == "lateral" else (24, 64)))
    grid = diagnostics.create_default_grid(scan.geometry)
    radius, _, top = diagnostics.compute_field_of_view(scan.geometry)
    x, y, z = np.moveaxis(grid.positions(np.moveaxis(np.indices(grid.shape), 0, -1)), -1, 0)
    error = reconstruct_scan(scan, grid, scenes.CPU).values - phantom.voxelize_phantom(grid, scenes.CPU).values
    rim_masks = {"lateral": (np.hypot(x, z) > 0.85 * radius) & (np.abs(y) < 25), "axial": np.abs(y) > 0.85 * top}
    assert error[rim_masks[truncation]].mean() < 0.003
