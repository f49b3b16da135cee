"""The viewer's ray caster, on a volume whose values fall linearly with the distance from a point."""

import numpy as np
import pytest
import torch

from sciray.visualization.camera import Camera
from sciray.visualization.ray_casting import RayCaster
from sciray.xray.grid import Grid
from sciray.xray.projector import compute_detector_rays

GRID = Grid.from_points(np.array([[-30.0] * 3, [30.0] * 3]), 1.0)
CENTER = np.array([4.0, -3, 2])
PEAK_VALUE = 20


def compute_values(points):
    return (PEAK_VALUE - np.linalg.norm(points - CENTER, axis=-1)).clip(0)


def compute_points(rays, distances):
    """Return the positions at `distances` along the `rays`, in mm."""
    return GRID.positions(rays.origins.cpu().numpy() + distances[:, None] * rays.directions.cpu().numpy())


def compute_center_distances(rays):
    """Return the smallest distance of each ray from `CENTER`."""
    origins = GRID.positions(rays.origins.cpu().numpy())
    directions = rays.directions.cpu().numpy() @ GRID.steps
    return np.linalg.norm(np.cross(origins - CENTER, directions), axis=1)


@pytest.fixture(scope="module")
def ray_caster(device):
    points = GRID.positions(np.moveaxis(np.indices(GRID.shape), 0, -1))
    return RayCaster(torch.tensor(compute_values(points), dtype=torch.float32, device=device))


@pytest.fixture(scope="module")
def rays(device):
    camera = Camera.from_look_at(np.array([70.0, 40, 30]), np.zeros(3), (30, 40), 0.6)
    return compute_detector_rays(camera.to_geometry(), GRID, device)


def test_the_maximum_is_the_value_nearest_to_the_center(ray_caster, rays):
    values, _ = ray_caster.find_maximum(rays)
    np.testing.assert_allclose(values.cpu(), (PEAK_VALUE - compute_center_distances(rays)).clip(0), atol=0.5)


def test_the_isosurface_is_a_sphere(ray_caster, rays):
    radius, center_distances = 12, compute_center_distances(rays)
    cosines, distances = (tensor.cpu().numpy() for tensor in ray_caster.intersect_isosurface(rays, PEAK_VALUE - radius))
    is_hit, is_grazing = distances > 0, np.abs(center_distances - radius) <= 0.1
    assert (is_hit == (center_distances < radius))[~is_grazing].all()
    hit_points = compute_points(rays, distances)[is_hit]
    np.testing.assert_allclose(np.linalg.norm(hit_points - CENTER, axis=1), radius, atol=0.05)
    is_inner = center_distances < radius - 1
    np.testing.assert_allclose(cosines[is_inner], np.sqrt(1 - (center_distances[is_inner] / radius) ** 2), atol=0.03)


def test_central_slices_lie_in_the_coordinate_planes(ray_caster, rays):
    values, distances = (tensor.cpu().numpy() for tensor in ray_caster.intersect_slices(rays, (0.5, 0.5, 0.5)))
    is_hit = distances > 0
    hit_points = compute_points(rays, distances)[is_hit]
    np.testing.assert_allclose(np.abs(hit_points).min(1), 0, atol=1e-3)
    np.testing.assert_allclose(values[is_hit], compute_values(hit_points), atol=0.3)
