from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from planetary_ns.solver import initialization
from planetary_ns.solver.fit import Observations, choose_shading_weight
from planetary_ns.solver.height_update import HeightProblem, compute_dirichlet_energy
from sciray.errors import UserError
from sciray.terrain.finite_differences import compute_block_differences, compute_block_means
from sciray.terrain.georeference import Similarity
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.height_map import HeightMap
from sciray.terrain.maps import get_observed_points
from sciray.terrain.site import GroundPoints, Site
from tests.support import descents
from tests.support.descents import SOLVER_CONFIG

PROBE_POINTS = np.random.default_rng(0).uniform(-500, 500, (500, 3))


@pytest.fixture(scope="module")
def estimate(flight, device):
    return descents.fit_terrain(flight[0], device)


def test_pcg_minimizes_the_height_objective(device):
    grid = GroundGrid(np.zeros(3), radius=5000.0, warp_radius=1000.0, cell_count=16)
    height_map = HeightMap(grid, 50 * torch.randn(17, 17, device=device))
    jacobian = torch.randn(3, 3, 16, 16, device=device)
    jacobian[0] /= 100
    problem = HeightProblem(
        height_map,
        hessian=torch.einsum("ikyx,jkyx->ijyx", jacobian, jacobian),
        gradient=jacobian[:, 0],
        curvature_weight=1 + torch.rand(15, 15, device=device),
        albedo_smoothness_weight=1 + torch.rand(15, 15, device=device),
        log_albedo=torch.randn(16, 16, device=device),
        shading_jacobian=torch.randn(2, 16, 16, device=device),
    )
    unit_changes = torch.eye(17 * 17, device=device).view(-1, 17, 17)
    hessian = torch.stack([problem.apply_hessian(change).flatten() for change in unit_changes])
    assert torch.allclose(hessian, hessian.T, atol=1e-4 * float(hessian.max()))
    assert torch.linalg.eigvalsh(hessian.double()).min() > 0

    def evaluate_objective(change):
        updated = HeightMap(grid, height_map.heights + change)
        slope_change = updated.slopes - height_map.slopes
        u = torch.cat([compute_block_means(change)[None], slope_change])
        log_albedo = problem.log_albedo - (problem.shading_jacobian * slope_change).sum(0)
        return (
            torch.einsum("iyx,ijyx,jyx->", u, problem.hessian, u)
            + 2 * (problem.gradient * u).sum()
            + (problem.curvature_weight * compute_dirichlet_energy(height_map, updated.slopes)).sum()
            + (problem.albedo_smoothness_weight * compute_dirichlet_energy(height_map, log_albedo)).sum()
            + (problem.checkerboard_weight * compute_block_differences(updated.heights).mixed ** 2).sum()
        )

    compute_gradient = torch.func.grad(evaluate_objective)
    initial_norm = compute_gradient(torch.zeros_like(height_map.heights)).norm()
    assert compute_gradient(problem.solve_pcg(100)).norm() < 1e-3 * initial_norm


def test_solver_recovers_heights_gains_and_albedo(estimate, flight):
    _, truth = flight
    errors = descents.compute_errors(estimate.terrain, truth)
    assert errors["filled"] == 1
    assert errors["relative"] < 0.2
    assert errors["rank_correlation"] > 0.15
    gain_ratios = estimate.terrain.photometry.gains.cpu() / truth.photometry.gains.cpu()
    assert gain_ratios.std() / gain_ratios.mean() < 0.01
    albedo, true_albedo = (descents.sample_layers(terrain)["albedo"].ravel() for terrain in (estimate.terrain, truth))
    assert np.corrcoef(albedo, true_albedo)[0, 1] > 0.8


def test_consistent_poses_are_not_changed(estimate):
    assert not estimate.state.pose_corrections.any()


def test_noisy_poses_are_refined_within_the_input_frame(flight, device):
    exact, truth = flight
    noisy, _ = descents.simulate_descent(pose_error=0.4)

    def compute_rotation_error(frames):
        residuals = Rotation.from_matrix(frames.rotations @ exact.frames.rotations.transpose(0, 2, 1))
        return residuals.as_rotvec().std(0).mean()

    terrain, state = descents.fit_terrain(noisy, device)
    refined_frames = noisy.frames.apply_corrections(state.pose_corrections)
    assert compute_rotation_error(refined_frames) < 0.4 * compute_rotation_error(noisy.frames)
    assert np.abs((refined_frames.positions - noisy.frames.positions).mean(0)).max() < 3
    unrefined = descents.fit_terrain(noisy, device, refine_poses=False).terrain
    unrefined_error = descents.compute_errors(unrefined, truth)["relative"]
    assert descents.compute_errors(terrain, truth)["relative"] < 0.6 * unrefined_error


def test_control_points_correct_an_altitude_bias(flight, device):
    descent, truth = flight
    biased_frames = replace(descent.frames, positions=descent.frames.positions + np.array([0, 0, 12]))
    positions = get_observed_points(truth)
    positions = positions[np.abs(positions[:, :2]).max(1) < 800][::97]
    control_points = GroundPoints(positions, np.full(len(positions), 0.5))
    terrain, state = descents.fit_terrain(replace(descent, frames=biased_frames), device, control_points=control_points)
    assert abs(descents.compute_errors(terrain, truth)["bias"]) < 1.5
    assert state.pose_corrections[:, 5].mean() == pytest.approx(-12, abs=2)


def test_datum_tolerance_is_tighter_if_the_datum_is_assumed(flight):
    descent, truth = flight
    positions = get_observed_points(truth)[::997]
    surface = GroundPoints(positions, np.ones(len(positions)))
    raised = replace(surface, positions=positions + np.array([0, 0, 25]))
    initialization.check_control_point_datum(descent, raised, surface, SOLVER_CONFIG)
    with pytest.raises(UserError, match=r"\+25 m.*altimetry_datum_height"):
        initialization.check_control_point_datum(
            descent, replace(raised, is_datum_assumed=True), surface, SOLVER_CONFIG
        )


def test_uncertainty_covers_the_errors_of_two_small_frames(device):
    descent, truth = descents.simulate_descent(frames=2, pixels=64, lens="pinhole", drift=0, wobble=0)
    shading_weight = choose_shading_weight(descent, SOLVER_CONFIG)
    layers = descents.sample_layers(
        descents.fit_terrain(descent, device, 32, shading_weight=shading_weight).terrain, 250
    )
    errors = np.abs(layers["dem"] - descents.sample_layers(truth, 250)["dem"])
    is_observed = np.isfinite(errors)
    assert is_observed.mean() > 0.5
    assert np.median(errors[is_observed]) < 5
    assert (errors < 2 * layers["uncertainty"])[is_observed].mean() > 0.9


def test_parallax_alone_recovers_heights_without_a_sun_direction(flight, device):
    descent, truth = flight
    terrain = descents.fit_terrain(replace(descent, frames=replace(descent.frames, suns=None)), device).terrain
    assert descents.compute_errors(terrain, truth)["relative"] < 0.4


def test_solver_handles_a_level_pinhole_flight_far_from_the_origin(device):
    descent, truth = descents.simulate_descent(lens="pinhole", top=1000, bottom=1000, drift=600, body="mars")
    shift = np.array([4e5, -3e6, 2000])
    frames = replace(descent.frames, positions=descent.frames.positions + shift)
    terrain = descents.fit_terrain(replace(descent, frames=frames, site=Site()), device).terrain
    grid = terrain.height_map.grid
    unshifted = replace(terrain.height_map, grid=replace(grid, center=grid.center - shift))
    assert descents.compute_errors(replace(terrain, height_map=unshifted), truth, half_side=500)["relative"] < 0.2


def test_masked_terrain_has_no_heights(flight, device):
    descent, _ = flight
    images = descent.images.copy()
    images[:, :, 80:] = np.nan
    terrain = descents.fit_terrain(replace(descent, images=images), device, step_count=4).terrain
    heights = descents.sample_layers(terrain)["dem"][0]
    assert np.isnan(heights[24:40, -8:]).all()
    assert np.isfinite(heights[24:40, :24]).all()


def test_plane_sweep_rejects_images_of_noise(flight, device):
    descent, _ = flight
    noise = np.random.default_rng(0).random(descent.images.shape, np.float32)
    observations = Observations.from_descent(replace(descent, images=noise), None, device)
    with pytest.raises(UserError, match="do not match"):
        initialization.find_initial_points(observations, None, SOLVER_CONFIG)


def fit_probe_heights(descent, transform):
    """Fit a descent that is in the frame of `transform`. Return the heights at the probes, in the original frame."""
    terrain = descents.fit_terrain(replace(descent, site=Site()), torch.device("cpu"), step_count=6).terrain
    center = terrain.height_map.grid.center
    x, y, _ = torch.tensor(transform.transform_points(PROBE_POINTS) - center, dtype=torch.float32).T
    return (terrain.height_map.sample_heights(x, y).numpy() + center[2]) / transform.scale


@pytest.fixture(scope="module")
def reference_heights(flight):
    return fit_probe_heights(flight[0], Similarity(np.eye(3), np.zeros(3)))


@settings(max_examples=3)
@given(st.floats(-2, 2), st.floats(0, 6.28), st.floats(-1e5, 1e5), st.permutations(range(10)))
def test_result_is_invariant_to_similarity_transforms_and_frame_order(
    flight, reference_heights, log_scale, heading, shift, order
):
    descent, order = flight[0], np.array(order)
    transform = Similarity(Rotation.from_euler("z", heading).as_matrix(), np.array([shift, -shift, 0]), 10**log_scale)
    frames = transform.transform_frames(descent.frames[order])
    heights = fit_probe_heights(replace(descent, images=descent.images[order], frames=frames), transform)
    assert np.abs(heights - reference_heights).mean() < 0.05 * reference_heights.std()
