from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from sciray.errors import UserError
from sciray.image_metrics import compute_psnr
from sciray.xray import phantom
from sciray.xray.fdk import backproject_weighted, reconstruct_fdk
from sciray.xray.grid import Grid
from sciray.xray.scan import Scan
from sciray.xray.simulate import Exposure
from sciray.xray.tv import reconstruct_coarse, reconstruct_tv
from tests.reference import kernels as reference
from tests.support import scenes

TRUTH = phantom.voxelize_phantom(scenes.GRID, scenes.CPU).values
INTERIOR_ATTENUATION = 0.02


def compute_gain(values):
    """Return the mean over the phantom's soft interior, relative to the truth."""
    return values[np.abs(TRUTH - INTERIOR_ATTENUATION) < 1e-6].mean() / INTERIOR_ATTENUATION


def test_weighted_backprojection_matches_the_reference(device):
    geometry, grid = scenes.create_geometries(4)["tilted"], scenes.GRID.with_voxel_size(30)
    pixels = torch.rand(4, *geometry.shape, device=device)
    points = pixels.new_tensor(grid.positions(np.indices(grid.shape).reshape(3, -1).T))
    expected = reference.backproject_weighted(pixels, pixels.new_tensor(geometry.compute_projection_matrices()), points)
    torch.testing.assert_close(backproject_weighted(pixels, geometry, grid).flatten(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", scenes.create_geometries(3))
def test_fdk_has_unit_gain_and_the_correct_handedness(device, name):
    values = reconstruct_fdk(scenes.simulate_scan(scenes.create_geometries(120)[name]), scenes.GRID, device).values
    assert compute_psnr(values, TRUTH) > 30
    assert compute_gain(values) == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(scenes.locate_marker(values, scenes.GRID), phantom.MARKER.center, atol=1.3)


@pytest.mark.parametrize("name", ["plain", "half-fan", "tilted", "short", "parallel"])
def test_tv_is_more_accurate_than_fdk_on_sparse_views(device, name):
    scan = scenes.simulate_scan(scenes.create_geometries(20)[name])
    values = reconstruct_tv(scan, scenes.GRID, device).values
    fdk_psnr = compute_psnr(reconstruct_fdk(scan, scenes.GRID, device).values, TRUTH)
    assert compute_psnr(values, TRUTH) > max(fdk_psnr + 5, 32)
    assert compute_gain(values) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("reconstruct_scan", [reconstruct_fdk, reconstruct_tv])
def test_the_result_is_invariant_to_the_unit_the_frame_and_the_view_order(device, reconstruct_scan):
    scan = scenes.simulate_scan(scenes.create_orbit(16, shape=(32, 32), pitch=(5.2, 5.2)))
    matrix, shift = 1e-3 * Rotation.from_rotvec([np.pi / 2, 0, 0]).as_matrix(), np.array([4.0, -2.0, 7.0])
    transformed_scan = Scan(scan.projections, scan.geometry.apply_transform(matrix, shift))
    transformed_grid = Grid(scenes.GRID.shape, matrix @ scenes.GRID.origin + shift, scenes.GRID.steps @ matrix.T)
    order = np.random.default_rng(0).permutation(16)
    actual = 1e-3 * reconstruct_scan(transformed_scan[order], transformed_grid, device).values
    assert compute_psnr(actual, reconstruct_scan(scan, scenes.GRID, device).values) > 42


@pytest.mark.parametrize("reconstruct_scan", [reconstruct_fdk, reconstruct_tv])
def test_non_finite_pixels_are_ignored(device, reconstruct_scan):
    scan = scenes.simulate_scan(scenes.create_orbit(20, shape=(32, 32), pitch=(5.2, 5.2)))
    corrupted = scan.projections.copy()
    corrupted[3, 10, 12], corrupted[5, 20, 20], corrupted[:, 7, 15] = np.nan, np.inf, np.nan
    actual = reconstruct_scan(replace(scan, projections=corrupted), scenes.GRID, device).values
    assert compute_psnr(actual, reconstruct_scan(scan, scenes.GRID, device).values) > 40


def test_the_default_regularization_weight_is_near_optimal_at_a_low_dose(device):
    ideal = scenes.simulate_scan(scenes.create_orbit(20, shape=(48, 48), pitch=(3.5, 3.5)))
    measured = Exposure(photons=300).simulate_measurement(torch.tensor(ideal.projections))
    scan = replace(ideal, projections=measured.numpy())
    psnr = {
        smoothing: compute_psnr(reconstruct_tv(scan, scenes.GRID, device, smoothing=smoothing).values, TRUTH)
        for smoothing in (0.2, 1, 5)
    }
    assert psnr[1] > max(psnr[0.2], psnr[5])


def test_a_single_detector_row_reconstructs_its_slice(device):
    scan = scenes.simulate_scan(scenes.create_orbit(60, shape=(1, 64)))
    grid = Grid((40, 1, 40), scenes.GRID.origin * [1, 0, 1], scenes.GRID.steps * [[1], [0.2], [1]])
    truth = phantom.voxelize_phantom(grid, device).values
    assert compute_psnr(reconstruct_fdk(scan, grid, device).values, truth) > 22
    assert compute_psnr(reconstruct_tv(scan, grid, device).values, truth) > 22


def test_the_support_is_tight_and_contains_a_thin_pin(device):
    parts = phantom.Ellipsoid((0, -20, 0), (20, 20, 20), 0.05), phantom.Ellipsoid((30, 30, 0), (0.8, 14, 0.8), 0.05)
    geometry = scenes.create_orbit(20, shape=(160, 160), pitch=(1.2, 1.2))
    measured = Exposure().simulate_measurement(phantom.compute_line_integrals(geometry, device, parts))
    corners = reconstruct_coarse(Scan(measured.numpy(), geometry), device).grid.corners
    np.testing.assert_array_less([31, 42, 20], corners.max(0))
    np.testing.assert_array_less(np.ptp(corners, axis=0), [65, 100, 55])


def test_tv_is_accurate_in_the_interior_of_a_truncated_scan(device):
    values = reconstruct_tv(scenes.simulate_scan(scenes.create_orbit(30, shape=(64, 42))), scenes.GRID, device).values
    interior = np.s_[10:30, 10:30, 10:30]
    assert compute_psnr(values[interior], TRUTH[interior]) > 28


def test_a_helical_scan_is_rejected_by_fdk_and_reconstructed_by_tv(device):
    axial_shifts = np.linspace(-25, 25, 40)[:, None] * [0, 1, 0]
    scan = scenes.simulate_scan(scenes.create_orbit(40, 700).apply_transform(np.eye(3), axial_shifts))
    with pytest.raises(UserError, match="circular orbit"):
        reconstruct_fdk(scan, scenes.GRID, device)
    assert compute_psnr(reconstruct_tv(scan, scenes.GRID, device).values, TRUTH) > 32
