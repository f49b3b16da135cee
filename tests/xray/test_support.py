import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from sciray.errors import UserError
from sciray.xray import phantom, support, tv
from sciray.xray.discrepancy_calibration import select_discrepancy
from sciray.xray.grid import Grid
from sciray.xray.phantom import Ellipsoid
from sciray.xray.pwls import PwlsProblem
from sciray.xray.scan import Scan
from sciray.xray.solver_config import TvConfig
from sciray.xray.uncertainty import resample_uncertainty
from tests.support import scenes

GRID = Grid.from_points(np.array([[-18.0, -12, -18], [18, 12, 18]]), 1.0)
POSITIONS = GRID.positions(np.moveaxis(np.indices(GRID.shape), 0, -1))
CORE = Ellipsoid((-7, 0, 0), (5, 5, 5), 0.5)
NOISE = 0.01


def simulate_scan(parts, arc=360, noise=NOISE, seed=0):
    geometry = scenes.create_orbit(30, arc, shape=(24, 36), pitch=(1.5, 1.5))
    ideal = phantom.compute_line_integrals(geometry, scenes.CPU, parts).numpy()
    return Scan(ideal + np.random.default_rng(seed).normal(0, noise, ideal.shape), geometry)


def find_box(scan, parts=()):
    attenuation = torch.tensor(phantom.voxelize_phantom(GRID, scenes.CPU, parts).values)
    corners = GRID.to_subgrid(support.find_support(attenuation, GRID, scan, scan)).corners
    return corners.min(0), corners.max(0)


@pytest.mark.parametrize("arc", [360, 100])
@pytest.mark.parametrize("dense_parts", [(), (CORE,)], ids=["alone", "around a core"])
def test_the_support_contains_an_object_whose_peak_is_twice_the_pixel_noise(dense_parts, arc):
    radii = np.array([13, 7, 10])
    parts = (*dense_parts, Ellipsoid((0, 0, 0), tuple(radii), NOISE / radii.max()))
    low, high = find_box(simulate_scan(parts, arc), parts)
    np.testing.assert_array_less(low, -radii + 0.5)
    np.testing.assert_array_less(radii - 0.5, high)


@pytest.mark.parametrize("air_error", ["none", "offset", "flat-field noise", "outlier"])
def test_errors_in_air_do_not_widen_the_support(air_error):
    scan = simulate_scan((CORE,))
    if air_error == "offset":
        scan.projections[:] += NOISE
    elif air_error == "flat-field noise":
        scan.projections[:] += np.random.default_rng(1).normal(0, NOISE / 2, scan.geometry.shape)
    elif air_error == "outlier":
        scan.projections[3, 2, 18] = 50
    low, high = find_box(scan, (CORE,))
    np.testing.assert_allclose((high - low, (high + low) / 2), ([12] * 3, CORE.center), atol=1)


def test_pure_noise_is_an_error_that_gives_the_noise_level():
    with pytest.raises(UserError, match=r"coarse reconstruction is empty.*noise 0\.0(1|09)"):
        find_box(simulate_scan(()))


def test_tv_recovers_a_faint_part_beside_metal():
    faint = Ellipsoid((9, 0, 3), (5, 5, 5), 0.001)
    scan = simulate_scan((CORE, faint), noise=0.001)
    volume = tv.reconstruct_tv(scan, GRID, scenes.CPU, config=TvConfig(coarse_voxel_count=15_000))
    distances = np.linalg.norm(POSITIONS - faint.center, axis=-1)
    expected_mass = 4 / 3 * np.pi * 5**3 * faint.attenuation
    assert volume.values[distances < 7].sum() == pytest.approx(expected_mass, rel=0.25)
    assert volume.values[distances < 3.5].mean() > 0.6 * faint.attenuation


def test_the_ray_weights_do_not_bias_a_low_dose_scan():
    parts = (Ellipsoid((0, 0, 0), (13, 9, 11), 0.05),)
    ideal, photon_count = simulate_scan(parts, noise=0), 20
    counts = np.random.default_rng(0).poisson(photon_count * np.exp(-ideal.projections))
    scan = replace(ideal, projections=-np.log((counts + 0.5) / photon_count))
    truth = torch.tensor(phantom.voxelize_phantom(GRID, scenes.CPU, parts).values)
    problem = PwlsProblem.from_scan(scan, GRID, 0.05, scenes.CPU)
    attenuation = problem.solve_volume(truth, 40, problem.config.regularization_weight)
    assert float(attenuation[truth > 0].sum() / truth.sum()) == pytest.approx(1, abs=0.05)


def test_a_faint_surrounding_does_not_make_a_small_core_eligible_for_hardening(caplog):
    caplog.set_level(logging.INFO, "sciray")
    parts = CORE, Ellipsoid((0, 0, 0), (17, 11, 17), 0.002)
    estimate = tv.Estimate(torch.tensor(phantom.voxelize_phantom(GRID, scenes.CPU, parts).values), GRID)
    assert select_discrepancy(simulate_scan(parts), estimate, "auto") is None
    assert "too few pixels" in caplog.text


def test_the_uncertainty_outside_the_box_grows_as_fewer_views_see_a_voxel():
    geometry = scenes.create_orbit(60, 180, shape=(24, 36), pitch=(1, 1), source_distance=None)
    box = Grid((4, 4, 4), np.full(3, -1.5), np.eye(3))
    target = Grid((37, 31, 1), np.zeros(3), np.eye(3))
    actual = resample_uncertainty(torch.full(box.shape, 1e-3), torch.full(box.shape, 0.2), box, target, geometry)
    # At twice the radius of the field of view, a point projects onto the detector in a third of the views.
    np.testing.assert_allclose(actual[[0, 10, 36, 0], [0, 0, 0, 30], 0], [1e-3, 1e-3, 1e-3 * 3**0.5, 0.2], rtol=0.05)
