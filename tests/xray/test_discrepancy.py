from dataclasses import replace

import pytest
import torch

from sciray.xray import tv
from sciray.xray.discrepancy import compute_hardening_deficit
from sciray.xray.discrepancy_calibration import calibrate_discrepancy
from sciray.xray.simulate import Exposure
from tests.support import scenes


def test_the_hardening_deficit_is_accurate_in_value_and_gradient():
    x = torch.tensor([1e-6, 1e-2, 0.29, 0.31, 3, 90, 500], requires_grad=True)
    deficit = compute_hardening_deficit(x)
    torch.testing.assert_close(deficit.double(), (x.double().sinh() / x).log(), rtol=1e-4, atol=1e-9)
    (gradient,) = torch.autograd.grad(deficit.sum(), x)
    torch.testing.assert_close(gradient.double(), 1 / x.double().tanh() - 1 / x.double(), rtol=1e-3, atol=1e-8)
    assert compute_hardening_deficit(torch.zeros(1)) == 0


def test_calibration_corrects_scatter_and_a_spectrum_that_differs_from_its_model(device):
    ideal = scenes.simulate_scan(scenes.create_orbit(30, shape=(80, 80)))
    measured = Exposure(hardening=0.35, scatter=0.03).simulate_measurement(torch.tensor(ideal.projections))
    scan = replace(ideal, projections=measured.numpy())
    fit = calibrate_discrepancy(scan, tv.reconstruct_coarse(scan, device))
    assert fit.explained_fraction > 0.4
    assert sum(fit.discrepancy.scatter) == pytest.approx(0.03, rel=0.15)
    assert scan.projections.sum() < 0.9 * ideal.projections.sum()
    corrected = fit.discrepancy.correct_scan(scan, device)
    assert corrected.projections.sum() == pytest.approx(ideal.projections.sum(), rel=0.03)


@pytest.mark.parametrize(("view_count", "shape"), [(30, (64, 64)), (4, (64, 64)), (30, (40, 40))])
def test_an_ideal_beam_needs_no_correction(device, view_count, shape):
    scan = scenes.simulate_scan(scenes.create_orbit(view_count, shape=shape))
    assert calibrate_discrepancy(scan, tv.reconstruct_coarse(scan, device)).explained_fraction < 0.2
