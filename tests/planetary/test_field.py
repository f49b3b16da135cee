"""The Fields hold the scene, and their densities are in 1/m."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from nerfstudio.cameras.rays import Frustums, RaySamples

from planetary_ns.field import HeightField, RadianceField, SceneBounds, TerrainField
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import Site
from tests.support import descents


def evaluate_density(field, points):
    """Return the (...) density at (..., 3) points."""
    zeros = torch.zeros_like(points[..., :1])
    return field.get_density(RaySamples(Frustums(points, points, zeros, zeros, zeros)))[0][..., 0]


def create_ramp_field(device="cpu"):
    field = TerrainField().to(device)
    field.set_terrain(descents.create_terrain(Site(), lambda x, y: 0.2 * x, device=device))
    return field


def create_bounds(scale):
    return SceneBounds(GroundGrid(np.zeros(3), 5000 * scale, 1000 * scale, 32), -100 * scale, 300 * scale)


def test_vertical_optical_depth_is_log_2_at_the_surface(device):
    field, step = create_ramp_field(device), 0.05
    depths = (torch.arange(2000, device=device) + 0.5) * step
    for x, surface_z in ((-500, -100), (300, 60)):
        points = torch.stack([torch.full_like(depths, x), torch.zeros_like(depths), surface_z + depths], -1)
        assert float(evaluate_density(field, points).sum()) * step == pytest.approx(np.log(2), rel=0.01)


def test_terrain_and_density_follow_the_loaded_buffers():
    field = create_ramp_field()
    snapshot, point = field.get_terrain(), torch.tensor([[0.0, 0, 50]])
    assert evaluate_density(field, point) < 1e-3

    state = field.state_dict()
    field.load_state_dict(state | {"heights": state["heights"] + 100})
    assert evaluate_density(field, point) == pytest.approx(4 / field.spec.grid.min_cell_size, rel=0.01)
    elevations, snapshot_elevations = (
        descents.sample_layers(terrain)["dem"] for terrain in (field.get_terrain(), snapshot)
    )
    assert elevations - snapshot_elevations == pytest.approx(100, abs=1e-3)


@pytest.mark.parametrize("has_optional_tensors", [True, False])
def test_state_dict_restores_the_terrain_in_a_new_field(device, has_optional_tensors):
    field = create_ramp_field()
    terrain = field.get_terrain()
    if has_optional_tensors:
        terrain = replace(terrain, uncertainty=torch.rand(256, 256), albedo=torch.rand(3, 256, 256))
    else:
        terrain = replace(terrain, photometry=Photometry(terrain.photometry.gains, None), sun=None)
    field.set_terrain(terrain)
    buffer = io.BytesIO()
    torch.save(field.state_dict(), buffer)

    restored = TerrainField().to(device)
    restored.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert restored.get_terrain().height_map.heights.device.type == device.type
    layers, expected_layers = descents.sample_layers(restored.cpu().get_terrain()), descents.sample_layers(terrain)
    assert layers.keys() == expected_layers.keys()
    for name, expected in expected_layers.items():
        np.testing.assert_array_equal(layers[name], expected)


def test_terrain_is_rebuilt_when_the_field_is_converted():
    assert create_ramp_field().double().get_terrain().height_map.slopes.dtype == torch.float64


@pytest.mark.parametrize("create_field", [lambda: HeightField(1, 4, 16, "torch"), lambda: RadianceField(1, "torch")])
def test_neural_density_scales_inversely_with_length(create_field):
    field, points = create_field(), torch.rand(50, 3) * torch.tensor([900, 900, 400]) - 100
    field.bounds = create_bounds(scale=1)
    density = evaluate_density(field, points)
    field.bounds = create_bounds(scale=8)
    assert torch.allclose(evaluate_density(field, 8 * points), density / 8, rtol=1e-3)


def test_height_map_of_the_height_field_is_its_half_density_surface():
    field = HeightField(1, 4, 16, "torch")
    field.bounds = bounds = create_bounds(scale=1)
    heights = field.create_height_map(bounds.grid).heights
    points = torch.cat([bounds.grid.get_positions(heights.device, corners=True), heights[None]]).movedim(0, -1)
    k2 = field.log_density_constants[1].exp() / bounds.thickness
    assert torch.allclose(evaluate_density(field, points), k2 / 2, rtol=1e-3)
