import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sciray.xray.compositing import CompositedGaussians
from sciray.xray.gaussians import CELL_VARIANCE, Ellipsoids, Gaussians
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.projector import project_views
from tests.reference import gaussians as reference
from tests.support.scenes import GRID, create_geometries, create_orbit

FRAME = Grid((1, 1, 1), np.array([1.0, 2, 3]), 3 * Rotation.from_rotvec([0.3, 0.5, -0.2]).as_matrix())
GEOMETRIES = {name: create_geometries(3)[name] for name in ("plain", "offset", "tilted", "non-square", "parallel")}
SHEARED_GRID = Grid((17, 22, 19), np.array([-20.0, 30, -25]), np.array([[0, 0, 3.0], [0, -2.5, 0], [2.0, 0.4, 0]]))


def create_random_cloud(device, count=24, half_width=9.0, scale=1.0):
    """Return random ellipsoids, and two (N,) parameters from 0 to 1. All tensors require gradients."""
    tensors = (
        (2 * torch.rand(count, 3) - 1) * half_width,
        0.4 * torch.randn(count, 3) + math.log(scale),
        torch.randn(count, 4),
        *torch.rand(2, count),
    )
    means, log_scales, quaternions, first, second = (tensor.to(device).requires_grad_() for tensor in tensors)
    return Ellipsoids(FRAME, means, log_scales, quaternions), first, second


def assert_values_and_gradients_match(actual, expected, parameters, tolerance=3e-3):
    # One random draw in fifty exceeds the tolerance, so every device must get the CPU's.
    upstream = torch.randn(actual.shape).to(actual)
    actual_gradients = torch.autograd.grad((actual * upstream).sum(), parameters)
    expected_gradients = torch.autograd.grad((expected * upstream).sum(), parameters)
    assert (actual - expected).abs().max() < 3e-4 * expected.max()
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual_gradient - expected_gradient).abs().max() < tolerance * expected_gradient.abs().max()


@pytest.mark.parametrize("name", GEOMETRIES)
def test_additive_rendering_matches_the_reference(device, name):
    # Some Gaussians overlap the detector's edge, and some are outside it.
    ellipsoids, masses, _ = create_random_cloud(device, half_width=17)
    gaussians, geometry = Gaussians(ellipsoids, masses), GEOMETRIES[name]
    expected = reference.render_views(gaussians, geometry, CELL_VARIANCE)
    actual = gaussians.render_views(geometry, cutoff_radius=6)
    assert_values_and_gradients_match(actual, expected, [*ellipsoids.tensors, masses])
    assert (gaussians.render_views(geometry) - expected).abs().max() < 0.012 * expected.max()


@pytest.mark.parametrize("name", GEOMETRIES)
def test_the_preview_approximates_the_full_rendering(device, name):
    ellipsoids, masses, _ = create_random_cloud(device, count=400, half_width=17, scale=2.2)
    gaussians, geometry = Gaussians(ellipsoids, masses), GEOMETRIES[name]
    expected = gaussians.render_views(geometry)
    assert 1e-5 < (gaussians.render_preview(geometry) - expected).square().mean().sqrt() / expected.max() < 2e-3


def test_voxelization_matches_the_reference(device):
    ellipsoids, masses, _ = create_random_cloud(device)
    gaussians = Gaussians(ellipsoids, masses)
    expected = reference.voxelize_gaussians(gaussians, SHEARED_GRID, CELL_VARIANCE)
    actual = gaussians.to_voxels(SHEARED_GRID, cutoff_radius=6)
    assert_values_and_gradients_match(actual, expected, [*ellipsoids.tensors, masses])


@pytest.mark.parametrize("name", GEOMETRIES)
def test_alpha_compositing_matches_the_reference(device, name):
    ellipsoids, opacities, intensities = create_random_cloud(device, half_width=12, scale=2)
    gaussians, geometry = CompositedGaussians(ellipsoids, 1.2 * opacities, intensities), GEOMETRIES[name]
    # Each rendering needs its own autograd graph.
    expected = reference.composite_views(replace(gaussians, opacities=1.2 * opacities), geometry)
    parameters = [*ellipsoids.tensors, opacities, intensities]
    assert_values_and_gradients_match(gaussians.render_views(geometry), expected, parameters)


def test_only_compositing_depends_on_the_ray_direction(device):
    ellipsoids, weights, intensities = create_random_cloud(device, half_width=3, scale=2)

    def is_symmetric(gaussians):
        front, back = gaussians.render_views(create_orbit(2, source_distance=None))
        return (front - back.flip(1)).abs().max() < 0.01 * front.max()

    assert is_symmetric(Gaussians(ellipsoids, weights))
    assert not is_symmetric(CompositedGaussians(ellipsoids, weights, intensities))


def test_a_small_gaussian_far_from_the_source_matches_the_closed_form_integral(device):
    center, scales = np.array([20.0, -15, 9]), np.array([0.1, 0.07, 0.14])
    rotation, source = Rotation.from_rotvec([0.4, 1, -0.7]), np.array([[0.0, 0, 709]])
    column_steps, row_steps = np.array([[0.04, 0, 0]]), np.array([[0, 0.04, 0]])
    geometry = Geometry(source, source + 1.5 * (center - source), column_steps, row_steps, (41, 41))
    precision = rotation.as_matrix() @ np.diag(scales**-2) @ rotation.as_matrix().T
    directions, offset = geometry.lines(*np.indices(geometry.shape).reshape(2, -1))[1][0], source[0] - center
    a, b = np.einsum("ni,ij,nj->n", directions, precision, directions), directions @ precision @ offset
    expected = np.sqrt(2 * np.pi / a) * np.exp(-(offset @ precision @ offset - b**2 / a) / 2)

    def to_batch(values):
        return torch.tensor(np.array([values]), dtype=torch.float32, device=device)

    frame, quaternion = Grid((1, 1, 1), np.zeros(3), np.eye(3)), np.roll(rotation.as_quat(), 1)
    ellipsoids = Ellipsoids(frame, to_batch(center), to_batch(np.log(scales)), to_batch(quaternion))
    gaussians = Gaussians(ellipsoids, to_batch((2 * np.pi) ** 1.5 * scales.prod()))
    actual = gaussians.render_views(geometry, blur=0, cutoff_radius=5)
    assert actual.dtype == torch.float32
    assert np.abs(actual.cpu().numpy().ravel() - expected).max() < 5e-4 * expected.max()


@pytest.mark.parametrize("name", GEOMETRIES)
def test_the_rendering_matches_the_projection_of_the_voxelization(device, name):
    ellipsoids, masses, _ = create_random_cloud(device, count=300, half_width=6, scale=0.9)
    gaussians, grid = Gaussians(ellipsoids, masses.detach()), GRID.with_voxel_size(0.8)
    rendered = gaussians.render_views(GEOMETRIES[name], blur=0)
    projected = project_views(gaussians.to_voxels(grid, blur=0), grid, GEOMETRIES[name])
    assert (rendered - projected).norm() < 0.015 * rendered.norm()


@given(st.integers(0, 2**31), st.floats(0.8, 2.0), st.floats(0.8, 1.2))
def test_voxelization_preserves_the_mass(device, seed, voxel_size, scale):
    torch.manual_seed(seed)
    ellipsoids, masses, _ = create_random_cloud(device, half_width=3, scale=scale)
    grid = GRID.with_voxel_size(voxel_size)
    total = Gaussians(ellipsoids, masses).to_voxels(grid).sum().item() * voxel_size**3
    assert total == pytest.approx(masses.sum().item() * FRAME.spacing[0] ** 2, rel=0.012)


def test_gaussians_behind_or_around_the_source_are_culled(device):
    ellipsoids, weights, intensities = create_random_cloud(device, count=3)
    geometry, positions = create_orbit(1, source_distance=30), np.array([[0, 0, 30.0], [0, 0, 29.5], [1, 1, 60]])
    ellipsoids.means.data = ellipsoids.means.new_tensor(FRAME.to_indices(positions))
    for gaussians in (Gaussians(ellipsoids, weights), CompositedGaussians(ellipsoids, weights, intensities)):
        image = gaussians.render_views(geometry)
        assert not image.any()
        assert not any(gradient.any() for gradient in torch.autograd.grad(image.sum(), ellipsoids.tensors))
