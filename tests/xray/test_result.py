import numpy as np
import pytest
import torch

from sciray.errors import UserError
from sciray.xray.compositing import CompositedGaussians
from sciray.xray.discrepancy import Discrepancy
from sciray.xray.gaussians import Gaussians
from sciray.xray.result import XrayResult
from sciray.xray.voxel_field import VoxelField
from tests.support import scenes
from tests.xray.test_gaussians import create_random_cloud

GEOMETRY = scenes.create_orbit(3)
DISCREPANCY = Discrepancy(0.5, (0.0, 0.03, 0.0))


def create_result(field_name):
    ellipsoids, weights, intensities = create_random_cloud(scenes.CPU, half_width=4, scale=2)
    gaussians = Gaussians(ellipsoids, 20 * weights)
    attenuation = gaussians.to_voxels(scenes.GRID).detach()
    fields = {
        "voxels": VoxelField(scenes.GRID, attenuation, attenuation / 10, DISCREPANCY.hardening * attenuation),
        "additive": gaussians,
        "composited": CompositedGaussians(ellipsoids, weights, 3 * intensities),
    }
    return XrayResult(fields[field_name], DISCREPANCY, GEOMETRY, "mm", None, 1.0)


@pytest.mark.parametrize("field_name", ["voxels", "additive", "composited"])
def test_every_field_renders_with_and_without_the_discrepancy(field_name):
    result = create_result(field_name)
    ideal = torch.tensor(result.render_scan(GEOMETRY, ideal=True).projections)
    assert ideal.max() > 1
    expected = DISCREPANCY.apply_scatter(DISCREPANCY.apply_hardening(ideal))
    np.testing.assert_allclose(result.render_scan(GEOMETRY).projections, expected, atol=1e-5)
    assert (result.field.render_preview(GEOMETRY) - ideal).norm() < 0.02 * ideal.norm()


@pytest.mark.parametrize(
    ("field_name", "expected"), [("voxels", ["attenuation", "uncertainty"]), ("additive", ["attenuation"])]
)
def test_a_field_has_a_volume_for_its_quantities_and_no_others(field_name, expected):
    result = create_result(field_name)
    assert result.has_volume
    assert result.quantities == expected
    for quantity in expected:
        assert result.compute_volume(quantity, scenes.GRID).values.max() > 0
    with pytest.raises(UserError, match="not density"):
        result.compute_volume("density", scenes.GRID)


def test_composited_gaussians_have_no_volume():
    result = create_result("composited")
    assert not result.has_volume
    with pytest.raises(UserError, match="no volume"):
        result.compute_volume("attenuation", scenes.GRID)
