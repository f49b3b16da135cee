import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sciray.kernels import bridge
from sciray.xray import phantom
from sciray.xray.grid import Grid
from sciray.xray.projector import Rays, backproject_rays, project_rays, project_views
from sciray.xray.resample import compute_cell_means, interpolate_volume, sample_points
from tests.reference import kernels as reference
from tests.support import scenes

SHAPES = st.tuples(*[st.integers(1, 12)] * 3)


def create_random_rays(shape, device):
    """Return 60 rays that start outside or inside the volume. Six are parallel to an axis."""
    targets = (1.4 * torch.rand(60, 3) - 0.2) * torch.tensor(shape)
    directions = torch.cat([torch.eye(3), -torch.eye(3), torch.randn(54, 3)])
    return Rays((targets - 20 * torch.rand(60, 1) * directions).to(device), directions.to(device))


def compute_voxel_centers(grid):
    return grid.positions(np.moveaxis(np.indices(grid.shape), 0, -1))


@given(SHAPES)
def test_projection_matches_the_reference_in_value_and_gradient(device, shape):
    volume, rays = torch.rand(shape, device=device, requires_grad=True), create_random_rays(shape, device)
    actual, expected = project_rays(volume, rays), reference.project_rays(volume, rays.origins, rays.directions)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    upstream = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, volume, upstream)[0] for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


# The shapes differ because a kernel, with its scatter mode, is recorded once per shape.
@pytest.mark.parametrize(("max_copy_bytes", "shape"), [(0, (9, 14, 11)), (2**31, (9, 14, 12))])
def test_backprojection_is_the_adjoint(device, monkeypatch, max_copy_bytes, shape):
    monkeypatch.setattr(bridge, "_PRIVATE_COPIES_BYTES", max_copy_bytes)
    volume, rays = torch.rand(shape, device=device), create_random_rays(shape, device)
    values = torch.rand(len(rays), device=device)
    expected = float(project_rays(volume, rays) @ values)
    assert float((backproject_rays(values, rays, shape) * volume).sum()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", scenes.create_geometries(3))
def test_the_projection_of_a_gaussian_matches_the_closed_form(device, name):
    geometry, center, sigma = scenes.create_geometries(3)[name], np.array([9.0, -6.0, 4.0]), 8.0
    steps = Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix() * np.array([[1.0], [0.8], [1.2]])
    grid = Grid((90, 110, 76), center - np.array([44, 55, 37]) @ steps, steps)
    squared_radii = np.sum((compute_voxel_centers(grid) - center) ** 2, -1)
    volume = torch.tensor(np.exp(-squared_radii / 2 / sigma**2), dtype=torch.float32, device=device)
    points, directions = geometry.lines(*np.indices(geometry.shape).reshape(2, -1))
    ray_distances = np.linalg.norm(np.cross(points - center, directions), axis=-1)
    expected = np.sqrt(2 * np.pi) * sigma * np.exp(-(ray_distances**2) / 2 / sigma**2)
    actual = project_views(volume, grid, geometry).flatten(1).cpu()
    np.testing.assert_allclose(actual, expected, atol=0.005 * expected.max())


def test_a_distant_source_matches_a_parallel_beam(device):
    volume = torch.tensor(phantom.voxelize_phantom(scenes.GRID, device).values, device=device)
    distant, parallel = (
        project_views(volume, scenes.GRID, scenes.create_orbit(5, source_distance=distance, detector_distance=0))
        for distance in (1e9, None)
    )
    torch.testing.assert_close(distant, parallel, atol=1e-3, rtol=0)


def test_the_projection_of_the_voxelized_phantom_matches_the_closed_form(device):
    grid, geometry = scenes.GRID.with_voxel_size(1.0), scenes.create_orbit(3)
    volume = torch.tensor(phantom.voxelize_phantom(grid, device).values, device=device)
    expected = phantom.compute_line_integrals(geometry, device)
    assert (project_views(volume, grid, geometry) - expected).abs().mean() < 0.01 * expected.mean()


def test_interpolation_matches_the_reference(device):
    grid = Grid((36, 40, 44), scenes.GRID.origin, scenes.GRID.steps * [[1.1], [1], [0.9]])
    volume = torch.rand(grid.shape, device=device)
    target = Grid((7, 9, 8), np.array([-55.0, -30, -20]), 11 * Rotation.from_rotvec([0.2, 0.1, 0.3]).as_matrix())
    positions = compute_voxel_centers(target)
    expected = reference.sample_trilinear(volume, volume.new_tensor(grid.to_indices(positions)))
    torch.testing.assert_close(interpolate_volume(volume, grid, target), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(sample_points(volume, grid, volume.new_tensor(positions)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("voxel_size", [1.7, 10, 50])
def test_cell_means_preserve_the_mass_of_a_single_voxel(device, voxel_size):
    volume = torch.zeros(scenes.GRID.shape, device=device)
    volume[13, 22, 17] = 1
    means = compute_cell_means(volume, scenes.GRID, scenes.GRID.with_voxel_size(voxel_size))
    assert float(means.sum()) * voxel_size**3 == pytest.approx(2.5**3, rel=0.05)
