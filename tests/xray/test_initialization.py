from dataclasses import replace

import pytest
import torch

from sciray.image_metrics import compute_psnr
from sciray.xray import phantom
from sciray.xray.initialization import analyze_scan, initialize_volume
from sciray.xray.resample import compute_cell_means
from sciray.xray.simulate import Exposure
from sciray.xray.solver_config import CtSolverConfig, DiscrepancyConfig, TvConfig
from tests.support import scenes

SCAN = scenes.simulate_scan(scenes.create_orbit(16, shape=(32, 32), pitch=(5.2, 5.2)))
CONFIG = CtSolverConfig(TvConfig(coarse_voxel_count=1000, level_step_count=40), DiscrepancyConfig(voxel_count=1000))


def test_the_accuracy_increases_with_the_level():
    analysis = analyze_scan(SCAN, SCAN, "off", scenes.CPU, CONFIG)
    assert analysis.discrepancy is None
    truth, psnrs = phantom.voxelize_phantom(scenes.GRID, scenes.CPU).values, []
    for level in ("coarse", "warm_start", "finest"):
        initialization = initialize_volume(analysis, 20_000, 2.0, level=level)
        assert initialization.regularization_weight == pytest.approx(2 * CONFIG.tv.regularization_weight)
        assert initialization.grid.size == pytest.approx(20_000, rel=0.15)
        estimate = initialization.estimate
        psnrs.append(compute_psnr(compute_cell_means(estimate.attenuation, estimate.grid, scenes.GRID).numpy(), truth))
    assert psnrs[0] < psnrs[1] < psnrs[2]


def test_the_corrected_training_scan_keeps_its_held_out_pixels_masked():
    measured = Exposure(hardening=0.35, scatter=0.03).simulate_measurement(torch.tensor(SCAN.projections))
    full_scan = replace(SCAN, projections=measured.numpy().copy())
    measured[:, 12, 14] = torch.nan
    analysis = analyze_scan(replace(SCAN, projections=measured.numpy()), full_scan, "on", scenes.CPU, CONFIG)
    corrected = torch.tensor(analysis.scan.projections)
    assert torch.equal(corrected.isnan(), measured.isnan())
    assert analysis.discrepancy is not None
    assert corrected.nansum() > 1.01 * measured.nansum()
