"""The transient renderer against closed forms, a reference implementation and mitransient."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sciray.formats.nlos import hidden_scene
from sciray.nlos import shapes, simulate
from sciray.nlos.capture import Wall
from sciray.nlos.preprocessing import preprocess_capture
from sciray.nlos.surfels import Surfels
from sciray.nlos.transport import LAMBERTIAN, RETROREFLECTIVE, TransientRenderer
from sciray.reading.captures import read_capture
from tests.support.captures import WALL, compute_correlation, get_shared_path


def make_square(side, depth, slope=0.0):
    """Return a square that faces the wall, with dz/dx = `slope`."""
    corners = ((-1, -1), (-1, 1), (1, 1), (1, -1))
    a, b, c, d = ([x * side / 2, y * side / 2, depth + slope * x * side / 2] for x, y in corners)
    return shapes.Mesh.from_triangles(np.array([[a, b, c], [a, c, d]]))


def render_reference(points, albedo):
    """Render wall-facing Lambertian surfels into 200 bins of 0.02 m, with no gradient through the throughput."""
    wall_points = points.new_tensor(np.stack(np.broadcast_arrays(WALL.x, WALL.y[:, None], 0), -1))
    distances = (wall_points[:, :, None] - points).norm(dim=-1)
    bin_offsets = distances[..., None] / 0.01 - 0.5 - torch.arange(200, device=points.device)
    throughput = (points[:, 2] ** 4 / distances**8).detach()
    return ((1 - bin_offsets.abs()).clamp(min=0) * (albedo * throughput)[..., None]).sum(2)


@pytest.mark.parametrize(("material", "exponent", "factor"), [(LAMBERTIAN, 4, 0.6**2), (RETROREFLECTIVE, 1, 1)])
@pytest.mark.parametrize("spot", [None, (0.2, -0.1)])
def test_one_surfel_has_the_closed_form_transient(device, material, exponent, factor, spot):
    wall = Wall((9, 12), (0.1, 0.07), (0.3, -0.2), spot)
    surfel = Surfels(
        points=torch.tensor([[0.1, 0.05, 0.6]], device=device),
        normals=torch.tensor([[0.0, 0, -1]], device=device),
        areas=torch.tensor([2.0], device=device),
        albedo=torch.tensor([0.5], device=device),
    )
    transients = TransientRenderer(wall, 0.4, 0.01, 200, material).render_transients(surfel).cpu().numpy()
    outgoing = np.sqrt((wall.x - 0.1) ** 2 + (wall.y[:, None] - 0.05) ** 2 + 0.6**2)
    incoming = outgoing if spot is None else np.linalg.norm([0.1, 0.15, 0.6])
    assert transients.sum(2) == pytest.approx(factor**2 / (outgoing * incoming) ** exponent, rel=1e-3)
    mean_path_lengths = transients @ (0.405 + 0.01 * np.arange(200)) / transients.sum(2)
    assert mean_path_lengths == pytest.approx(outgoing + incoming, abs=1e-4)


def test_gradients_match_the_reference_implementation(device):
    points = (torch.rand(20, 3, device=device) * 0.3 + torch.tensor([0, 0, 0.4], device=device)).requires_grad_()
    albedo = torch.rand(20, device=device, requires_grad=True)
    upstream_gradient = torch.randn(32, 32, 200, device=device)
    surfels = Surfels(points, points.new_tensor([0, 0, -1]).expand(20, 3), torch.ones_like(albedo), albedo)
    transients = TransientRenderer(WALL, 0, 0.02, 200).render_transients(surfels)
    point_gradient, albedo_gradient = torch.autograd.grad(transients, (points, albedo), upstream_gradient)
    expected_point_gradient, expected_albedo_gradient = torch.autograd.grad(
        render_reference(points, albedo), (points, albedo), upstream_gradient
    )
    assert compute_correlation(point_gradient[:, 2].cpu(), expected_point_gradient[:, 2].cpu()) > 0.999
    tolerance = 1e-3 * float(expected_albedo_gradient.abs().max())
    assert torch.allclose(albedo_gradient, expected_albedo_gradient, atol=tolerance)


def test_occluded_surface_returns_no_light(device):
    renderer, target = TransientRenderer(WALL, 0, 0.02, 200), make_square(0.2, 1.2)
    occluder = replace(make_square(1.2, 0.5), albedo=np.zeros(2))
    unoccluded, _ = simulate.render_mesh(target, renderer, device)
    occluded, _ = simulate.render_mesh(shapes.concatenate_meshes([target, occluder]), renderer, device)
    assert occluded.sum() < 1e-3 * unoccluded.sum()


@given(st.floats(-1, 1))
def test_ground_truth_of_a_tilted_square_has_its_area_and_depth(device, slope):
    _, truth = simulate.render_mesh(make_square(0.5, 0.6, slope), TransientRenderer(WALL, 0, 0.02, 100), device)
    assert float(truth.foreground.sum()) * 0.03**2 == pytest.approx(0.25, rel=0.04)
    assert truth.depth[16, 10:22].cpu().numpy() == pytest.approx(0.6 + slope * WALL.x[10:22], abs=3e-3)


def test_transients_match_mitransient(device):
    """The case's front surface, triangulated from its true depths, must give the case's own transients."""
    case_directory = get_shared_path("cases/nlos/cow")
    capture = preprocess_capture(read_capture(case_directory))
    wall = capture.wall
    _, depth = hidden_scene.read_truth(case_directory, wall)
    triangles = shapes.triangulate_grid(np.stack(np.broadcast_arrays(wall.x, wall.y[:, None], depth), -1))[:, ::-1]
    mesh = shapes.Mesh.from_triangles(triangles[np.ptp(triangles[..., 2], axis=1) < 0.1])
    renderer = TransientRenderer(wall, capture.start, capture.bin, capture.bin_count)
    transients, _ = simulate.render_mesh(mesh, renderer, device)
    counts = simulate.Detector(photon_count=0, jitter=0.009).apply_response(transients, renderer).cpu().numpy()
    assert compute_correlation(counts, capture.counts) > 0.95
    assert compute_correlation(counts.sum(2), capture.counts.sum(2)) > 0.99
