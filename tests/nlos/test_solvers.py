"""The four NLOS solvers and their preprocessing, on a simulated letter."""

from dataclasses import replace

import numpy as np
import pytest

from sciray.errors import UserError
from sciray.nlos.capture import Wall
from sciray.nlos.preprocessing import estimate_background, preprocess_capture
from sciray.nlos.solver_config import LctConfig
from sciray.nlos.solvers import reconstruct_fk, reconstruct_lct, reconstruct_rsd
from tests.support.captures import LETTER_DEPTH, WALL, compute_correlation, simulate_letter
from trinlos_ns import weights

SOLVERS = {"lct": reconstruct_lct, "fk": reconstruct_fk, "rsd": reconstruct_rsd, "trinlos": weights.reconstruct}
ANISOTROPIC_WALL = Wall((30, 43), (0.031, 0.026), (2.0, -1.0))


@pytest.mark.parametrize(
    ("method", "wall"),
    [
        *((method, wall) for method in SOLVERS for wall in (WALL, ANISOTROPIC_WALL)),
        *((method, replace(ANISOTROPIC_WALL, spot=(2.1, -1.05))) for method in ("rsd", "trinlos")),
    ],
)
def test_letter_is_upright_and_at_its_true_depth(device, method, wall):
    capture, truth = simulate_letter(wall, device, start=0.3)
    scene, _ = SOLVERS[method](capture, device)
    correlation = compute_correlation(scene.intensity, truth.intensity)
    assert correlation > (0.75 if wall.is_confocal else 0.6)
    assert correlation > compute_correlation(scene.intensity[::-1, ::-1], truth.intensity) + 0.2
    assert np.nanmedian(scene.depth[truth.foreground > 0.9]) == pytest.approx(LETTER_DEPTH, abs=0.005)


@pytest.mark.parametrize("method", SOLVERS)
def test_result_is_invariant_to_the_gain_and_scales_with_the_setup(device, method):
    capture, _ = simulate_letter()
    scaled_capture = replace(capture, counts=capture.counts * 1e-4, wall=replace(WALL, pitch=(0.06, 0.06)), bin=0.02)
    scene, _ = SOLVERS[method](capture, device)
    scaled_scene, _ = SOLVERS[method](scaled_capture, device)
    assert compute_correlation(scene.intensity, scaled_scene.intensity) > 0.99
    assert np.nanmedian(scaled_scene.depth / scene.depth) == pytest.approx(2, rel=1e-3)


def test_solver_uses_its_config(device):
    capture, _ = simulate_letter()
    default_scene, _ = reconstruct_lct(capture, device)
    eroded_scene, _ = reconstruct_lct(capture, device, LctConfig(min_relative_brightness=0.7))
    assert 0 < np.isfinite(eroded_scene.depth).sum() < np.isfinite(default_scene.depth).sum()


def test_direct_return_and_ambient_level_are_removed():
    capture, _ = simulate_letter(ambient_ratio=0)
    background_rates = 5000 * np.exp(-np.arange(capture.bin_count) / 8) + 3
    background_counts = np.random.default_rng(0).poisson(background_rates, capture.counts.shape)
    noisy_capture = replace(capture, counts=capture.counts + background_counts)
    background = estimate_background(noisy_capture)
    assert background.has_direct_return
    assert background.ambient_level == pytest.approx(3, rel=0.03)
    assert preprocess_capture(noisy_capture).counts.sum() == pytest.approx(capture.counts.sum(), rel=0.03)
    assert not estimate_background(capture).has_direct_return


@pytest.mark.parametrize("gain", [1, 1e-4])
def test_outlier_at_one_wall_point_is_suppressed_and_the_signal_is_kept(gain):
    capture, _ = simulate_letter(ambient_ratio=0)
    expected = preprocess_capture(replace(capture, counts=capture.counts * np.float32(gain)))
    counts = capture.counts.copy()
    counts[5, 20, 100:103] += 100 * counts.max()
    actual = preprocess_capture(replace(capture, counts=counts * np.float32(gain)))
    assert "outlier counts were suppressed at 1 of" in actual.notes[-1]
    assert not any("outlier" in note for note in expected.notes)
    assert actual.counts.sum() == pytest.approx(expected.counts.sum(), rel=2e-3)


@pytest.mark.parametrize(("value", "message"), [(0, "no signal"), (3, "no signal"), (np.nan, "not finite")])
def test_constant_and_non_finite_counts_are_rejected(device, value, message):
    capture, _ = simulate_letter()
    with pytest.raises(UserError, match=message):
        reconstruct_lct(replace(capture, counts=np.full_like(capture.counts, value)), device)


@pytest.mark.parametrize("method", ["lct", "fk"])
def test_confocal_solvers_reject_a_fixed_spot(device, method):
    capture, _ = simulate_letter()
    with pytest.raises(UserError, match="Use `method='rsd'`"):
        SOLVERS[method](replace(capture, wall=replace(WALL, spot=(0, 0))), device)
