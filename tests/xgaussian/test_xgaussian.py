import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from nerfstudio.cameras.cameras import CameraType
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.field_components.field_heads import FieldHeadNames
from nerfstudio.utils.eval_utils import eval_setup
from skimage.metrics import structural_similarity

import sciray
from sciray import checkpoint
from sciray.cli.main import main
from sciray.formats.ct import rtk
from sciray.formats.volumes import read_volume
from sciray.image_metrics import compute_psnr
from sciray.reading.scans import read_scan
from sciray.xray import phantom
from sciray.xray.projector import project_views
from sciray.xray.scan import Scan
from tests.support import scenes
from tests.support.commands import (
    SMALL_XGAUSSIAN_OPTIONS,
    compute_novel_view_psnr,
    compute_volume_psnr,
    export_run,
    interrupt_at_step,
    run_nerfstudio_script,
    train_method,
)
from tests.support.fields import compute_voxel_centers, query_field
from xgaussian_ns.losses import compute_image_losses

NO_DISCREPANCY = ("--pipeline.model.discrepancy", "off")
MAX_GAUSSIANS = ("--pipeline.model.max-gaussians", 4000)
SHORT_FIT = ("--pipeline.model.start.fit-steps", 40)


@pytest.fixture(scope="module")
def pipeline(gaussian_run):
    return eval_setup(gaussian_run)[1]


def export_volume(config_path, output_directory, *options):
    return read_volume(export_run("volume", config_path, output_directory, "--format", "mha", *options) / "volume.mha")


def count_gaussians(config_path):
    return len(checkpoint.read_result(config_path, scenes.CPU).field.masses)


def test_exported_volume_is_calibrated_and_not_mirrored(gaussian_run, scan_dir, tmp_path):
    assert compute_volume_psnr(gaussian_run, scan_dir, tmp_path) > 30
    volume, truth = read_volume(tmp_path / "volume.mha"), read_volume(scan_dir / "truth.mha")
    assert volume.values.sum() == pytest.approx(truth.values.sum(), rel=0.01)
    np.testing.assert_allclose(scenes.locate_marker(volume.values, volume.grid), phantom.MARKER.center, atol=1.5)


def test_projected_volume_matches_exported_views(gaussian_run, tmp_path):
    views = read_scan(export_run("projections", gaussian_run, tmp_path, "--angles", 13, 111))
    volume = export_volume(gaussian_run, tmp_path, "--voxel-size", 1.5)
    projected = project_views(torch.tensor(volume.values), volume.grid, views.geometry)
    assert compute_psnr(projected.numpy(), views.projections) > 42


def test_field_density_matches_exported_volume(gaussian_run, pipeline, tmp_path):
    field = pipeline.model.field
    volume = export_volume(gaussian_run, tmp_path, "--voxel-size", field.spec.grid.spacing[0])
    density = query_field(field, compute_voxel_centers(volume.grid))[FieldHeadNames.DENSITY]
    assert density.sum() == pytest.approx(volume.values.sum(), rel=0.01)
    assert compute_psnr(density, volume.values) > 35
    marker_density, outside_density = query_field(field, [phantom.MARKER.center, (0, 300, 0)])[FieldHeadNames.DENSITY]
    assert marker_density > 1.5 * field.spec.reference_attenuation
    assert outside_density == 0


def test_rasterized_view_matches_ray_projection(pipeline):
    model, camera = pipeline.model, pipeline.datamanager.train_dataset.cameras[3:4].to(pipeline.device)
    camera = replace(camera, cx=camera.cx + 4, camera_type=camera.camera_type.clone())
    expected = model.get_outputs_for_camera_ray_bundle(camera.generate_rays(0))["projection"]
    assert (model.get_outputs_for_camera(camera)["projection"] - expected).norm() < 0.03 * expected.norm()
    camera.camera_type[:] = CameraType.FISHEYE.value
    assert model.get_outputs_for_camera(camera)["rgb"].max() > 0.5


@pytest.mark.parametrize("name", ["half-fan", "on-its-side", "short", "parallel"])
def test_geometry_far_from_origin_with_dead_pixels(name, tmp_path):
    scan = scenes.simulate_scan(scenes.create_geometries(16)[name]).bin_pixels(2)
    scan.projections[:, 10, 12:14] = np.nan
    translation = np.array([3000.0, -800, 500])
    rtk.write_scan(tmp_path, Scan(scan.projections, scan.geometry.apply_transform(np.eye(3), translation)))
    options = *SMALL_XGAUSSIAN_OPTIONS, "--max-num-iterations", 20
    volume = export_volume(train_method("xgaussian", tmp_path, tmp_path / "runs", *options), tmp_path / "export")
    assert np.abs(scenes.locate_marker(volume.values, volume.grid) - translation - phantom.MARKER.center).max() < 3


def test_single_row_scan_reconstructs_low_contrast_part(tmp_path, monkeypatch):
    model_config = all_methods["xgaussian"].pipeline.model
    solver_config = replace(model_config.solver, tv=replace(model_config.solver.tv, coarse_voxel_count=5000))
    monkeypatch.setattr(model_config, "solver", solver_config)
    core, jacket = phantom.Ellipsoid((5, 0, 0), (9, 500, 9), 0.3), phantom.Ellipsoid((0, 0, 0), (40, 500, 35), 0.002)
    geometry = scenes.create_orbit(30, shape=(1, 64))
    projections = phantom.compute_line_integrals(geometry, scenes.CPU, (core, jacket)).numpy()
    rtk.write_scan(tmp_path, Scan(projections, geometry))
    options = *NO_DISCREPANCY, *SHORT_FIT, "--max-num-iterations", 10
    config_path = train_method("xgaussian", tmp_path, tmp_path / "runs", *options)
    assert "coarse_voxel_count: 5000\n" in config_path.read_text()
    volume = export_volume(config_path, tmp_path / "export")
    distances = np.linalg.norm(compute_voxel_centers(volume.grid) - core.center, axis=-1)
    assert volume.values[distances < 6].mean() == pytest.approx(core.attenuation, rel=0.1)
    assert volume.values[(distances > 15) & (distances < 30)].mean() == pytest.approx(jacket.attenuation, rel=0.25)


def test_beam_hardening_is_corrected_in_volume_and_reproduced_in_views(tmp_path):
    scan_directory = tmp_path / "scan"
    simulation_options = "--views 24 --rows 56 --columns 64 --pixel-size 3.2 --hardening 0.35 --scatter 0.03"
    main(["simulate", "ct", "--output-dir", str(scan_directory), *simulation_options.split()])
    options = *MAX_GAUSSIANS, *SHORT_FIT, "--max-num-iterations", 30
    config_path = train_method("xgaussian", scan_directory, tmp_path, *options)
    truth = read_volume(scan_directory / "truth.mha")
    assert sciray.load(config_path, like=truth.grid).values.sum() == pytest.approx(truth.values.sum(), rel=0.04)
    assert compute_novel_view_psnr(config_path, scan_directory, tmp_path / "measured") > 35
    ideal = read_scan(export_run("projections", config_path, tmp_path / "ideal", "--views", 3, "--beam", "ideal"))
    assert ideal.projections.sum() == pytest.approx(scenes.simulate_scan(ideal.geometry).projections.sum(), rel=0.04)


def test_run_resumes_between_densification_rounds(gaussian_run, scan_dir, tmp_path):
    with interrupt_at_step(10), pytest.raises(SystemExit):
        train_method("xgaussian", scan_dir, tmp_path, *SMALL_XGAUSSIAN_OPTIONS, "--max-num-iterations", 60)
    config_path = shutil.move(tmp_path / "phantom/xgaussian/run", tmp_path / "moved") / "config.yml"
    assert 3400 < count_gaussians(config_path) < 4000
    run_nerfstudio_script("train", "xgaussian", "--load-config", config_path)
    assert count_gaussians(config_path) == 4000
    assert torch.serialization.get_unsafe_globals_in_checkpoint(next(config_path.parent.rglob("*.ckpt"))) == []
    expected_psnr = compute_volume_psnr(gaussian_run, scan_dir, tmp_path / "uninterrupted")
    assert compute_volume_psnr(config_path, scan_dir, tmp_path / "resumed") == pytest.approx(expected_psnr, abs=0.5)


@pytest.mark.parametrize("kind", ["cuboid", "random", "spherical", "fdk"])
def test_paper_method_synthesizes_views_and_has_no_volume(kind, scan_dir, new_views, tmp_path):
    options = [
        *("--pipeline.model.start.kind", kind, "--pipeline.model.start.count", 500),
        *("--pipeline.model.density.least-gap", 40, "--max-num-iterations", 250),
    ]
    config_path = train_method("xgaussian-paper", scan_dir, tmp_path, *options)
    assert compute_novel_view_psnr(config_path, new_views, tmp_path) > 20
    assert (export_run("gaussians", config_path, tmp_path) / "gaussians.ply").exists()
    with pytest.raises(SystemExit, match="no volume"):
        export_run("volume", config_path, tmp_path)


def test_additive_model_converges_from_cuboid_initialization(scan_dir, new_views, tmp_path):
    options = "--pipeline.model.start.kind cuboid --optimizers.features.optimizer.lr 0.006 --max-num-iterations 150"
    config_path = train_method("xgaussian", scan_dir, tmp_path, *NO_DISCREPANCY, *MAX_GAUSSIANS, *options.split())
    assert compute_novel_view_psnr(config_path, new_views, tmp_path) > 27


def test_ns_eval_scores_held_out_views(scan_dir, tmp_path):
    options = "--pipeline.datamanager.dataparser.train-views", 15, "--max-num-iterations", 10
    config_path = train_method("xgaussian", scan_dir, tmp_path, *SMALL_XGAUSSIAN_OPTIONS, *options)
    scores_path = tmp_path / "scores.json"
    run_nerfstudio_script(
        "eval", "--load-config", config_path, "--output-path", scores_path, "--render-output-path", tmp_path
    )
    assert json.loads(scores_path.read_text())["results"]["psnr"] > 30
    assert len(list(tmp_path.glob("*.png"))) == 5


def test_image_loss_matches_paper_and_ignores_missing_pixels():
    measured = torch.tensor(scenes.simulate_scan(scenes.create_orbit(2)).projections)
    predicted = (measured + 0.1 * torch.randn_like(measured)).requires_grad_()
    peak, ssim_weight = 3, 0.2
    expected_ssim = structural_similarity(
        predicted.detach().numpy(),
        measured.numpy(),
        data_range=peak,
        channel_axis=0,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    expected = (1 - ssim_weight) * (predicted - measured).abs().mean().item() / peak + ssim_weight * (1 - expected_ssim)
    loss = sum(compute_image_losses(predicted, measured, peak, ssim_weight).values())
    assert loss.item() == pytest.approx(expected, rel=1e-3)

    measured[:, 20:24] = torch.nan
    sum(compute_image_losses(predicted, measured, peak, ssim_weight).values()).backward()
    assert predicted.grad.isfinite().all()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("model.max-gaussians", "0"),
        ("model.start.count", "5"),
        ("model.smoothing", "-1"),
        ("model.ssim-share", "1.5"),
        ("model.features", "257"),
        ("datamanager.views-per-step", "0"),
        ("datamanager.dataparser.train-views", "21"),
    ],
)
def test_invalid_option_error_shows_flag_and_value(scan_dir, tmp_path, option, value):
    with pytest.raises(SystemExit, match=f"--pipeline.{option} must .* not {value}"):
        train_method("xgaussian", scan_dir, tmp_path, f"--pipeline.{option}", value)


def test_synthesized_views_example_improves_reconstruction(scan_dir, tmp_path):
    script = Path(__file__).parents[2] / "examples/synthesised_views.py"
    command = [sys.executable, script, scan_dir, scan_dir / "truth.mha", tmp_path, "--total", "40", "--steps", "30"]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    psnrs = [float(line.split()[-2]) for line in lines if line.startswith(("fdk,", "tv,"))]
    sparse_fdk, sparse_tv, augmented_fdk, augmented_tv = psnrs
    assert augmented_fdk > sparse_fdk + 3
    assert augmented_tv > sparse_tv - 1
