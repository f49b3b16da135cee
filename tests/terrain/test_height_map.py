import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from sciray.terrain.finite_differences import (
    BlockDifferences,
    apply_difference_adjoint,
    compute_block_differences,
    compute_block_means,
)
from sciray.terrain.site import Site, compute_direction
from tests.support import descents

MOON = Site("moon", 1737400.0, 0.3, 0.5, -2000.0)


def test_level_surface_on_a_sphere_has_constant_elevation_and_no_slope(device):
    terrain = descents.create_terrain(MOON, lambda x, y: 0 * x, (300, -200, 0), device)
    layers = descents.sample_layers(terrain, half_side=3000)
    assert layers["dem"] == pytest.approx(-2000, abs=0.1)
    assert layers["slope"].max() < 0.01


def test_slope_and_hillshade_of_a_ramp_match_the_analytic_values(device):
    layers = descents.sample_layers(descents.create_terrain(Site(), lambda x, y: 0.2 * x, device=device))
    assert layers["slope"] == pytest.approx(math.degrees(math.atan(0.2)), abs=0.05)
    normal = np.array([-0.2, 0, 1]) / math.hypot(0.2, 1)
    light = compute_direction(math.radians(315), math.radians(45))
    assert layers["hillshade"] == pytest.approx(normal @ light, abs=1e-3)


def test_ray_distances_to_a_ramp_match_the_analytic_values(device):
    height_map = descents.create_terrain(Site(), lambda x, y: 0.2 * x - 0.1 * y, device=device).height_map
    directions = functional.normalize(torch.rand(3, 200) - torch.tensor([[0.5], [0.5], [1.5]]), dim=0).to(device)
    origins = directions.new_tensor([[0], [0], [800]]).expand_as(directions)
    expected = -800 / (directions[2] - 0.2 * directions[0] + 0.1 * directions[1])
    assert torch.allclose(height_map.compute_ray_distances(origins, directions), expected, rtol=1e-3)
    assert height_map.compute_ray_distances(origins, -directions).isinf().all()


def test_shadow_length_of_a_cliff_matches_the_sun_elevation(device):
    terrain = descents.create_terrain(
        Site(), lambda x, y: 100 * (x / 10).sigmoid(), device=device, sun_elevation=math.atan(0.2)
    )
    x, y, _ = terrain.height_map.points
    shadow_x = x[(terrain.height_map.compute_sunlit_mask(terrain.sun) == 0) & (y.abs() < 100)]
    assert float(shadow_x.min()) == pytest.approx(-450, abs=25)
    assert float(shadow_x.max()) == pytest.approx(40, abs=30)


def test_difference_adjoint_satisfies_the_inner_product_identity():
    values, (*differences, means) = torch.randn(9, 9).double(), torch.randn(4, 8, 8).double()
    forward = torch.stack([*compute_block_differences(values), compute_block_means(values)])
    adjoint = apply_difference_adjoint(BlockDifferences(*differences), means)
    expected = (forward * torch.stack([*differences, means])).sum()
    assert float((values * adjoint).sum()) == pytest.approx(float(expected))
