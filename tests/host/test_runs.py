"""Stopping, resuming and moving a run, and Nerfstudio's commands on it."""

import json
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image

from sciray.exports import dem
from tests.support.commands import (
    SMALL_GHNAF_OPTIONS,
    compute_volume_psnr,
    interrupt_at_step,
    resume_run,
    run_nerfstudio_script,
    train_method,
)


def list_checkpoint_names(config_path):
    return sorted(path.name for path in (config_path.parent / "nerfstudio_models").iterdir())


def test_the_checkpoint_is_plain_data(run):
    assert list_checkpoint_names(run) == ["step-000000059.ckpt"]
    path = run.parent / "nerfstudio_models/step-000000059.ckpt"
    assert torch.serialization.get_unsafe_globals_in_checkpoint(path) == []


def test_sigint_saves_and_resuming_completes_the_planned_steps(run, scan_dir, tmp_path, capsys):
    with interrupt_at_step(27), pytest.raises(SystemExit) as raised:
        train_method("ghnaf", scan_dir, tmp_path / "runs", *SMALL_GHNAF_OPTIONS, "--max-num-iterations", "60")
    assert raised.value.code == 130
    assert "ns-train ghnaf --load-config" in capsys.readouterr().out
    config_path = shutil.move(tmp_path / "runs/phantom/ghnaf/run", tmp_path / "moved") / "config.yml"
    assert list_checkpoint_names(config_path) == ["step-000000027.ckpt"]

    resume_run("ghnaf", config_path)
    assert list_checkpoint_names(config_path) == ["step-000000059.ckpt"]
    assert "ns-export volume --load-config" in capsys.readouterr().out
    expected_psnr = compute_volume_psnr(run, scan_dir, tmp_path / "expected")
    assert compute_volume_psnr(config_path, scan_dir, tmp_path / "resumed") == pytest.approx(expected_psnr, abs=0.2)


def test_load_dir_resumes_on_the_grid_of_the_checkpoint(run, scan_dir, tmp_path):
    options = "--load-dir", run.parent / "nerfstudio_models", "--max-num-iterations", "64"
    config_path = train_method("ghnaf", scan_dir, tmp_path, *options, "--machine.device-type", "cpu")
    assert list_checkpoint_names(config_path) == ["step-000000063.ckpt"]
    original_psnr = compute_volume_psnr(run, scan_dir, tmp_path / "original")
    assert compute_volume_psnr(config_path, scan_dir, tmp_path / "resumed") > original_psnr - 0.5


def test_a_failed_save_preserves_the_last_checkpoint(run, tmp_path):
    config_path = shutil.copytree(run.parent, tmp_path / "copy") / "config.yml"
    checkpoint_directory = config_path.parent / "nerfstudio_models"

    def save_partially(state, file):
        file.write(b"partial")
        raise OSError("No space left on device")

    expected = (checkpoint_directory / "step-000000059.ckpt").read_bytes()
    with mock.patch("torch.save", save_partially), pytest.raises(SystemExit, match="No space"):
        resume_run("ghnaf", config_path)
    assert [path.read_bytes() for path in checkpoint_directory.iterdir()] == [expected]


def test_a_new_run_does_not_overwrite_an_existing_one(run, scan_dir):
    with pytest.raises(SystemExit, match="holds a run"):
        train_method("ghnaf", scan_dir, run.parents[3])


def test_a_directory_without_data_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="found no CT scan"):
        train_method("ghnaf", tmp_path, tmp_path / "runs")


def test_a_run_that_moved_with_its_data_opens_from_another_directory(scan_dir, tmp_path, monkeypatch):
    shutil.copytree(scan_dir, tmp_path / "before/scan")
    monkeypatch.chdir(tmp_path / "before")
    options = "--max-num-iterations", "5", "--pipeline.datamanager.dataparser.eval-data", "scan"
    train_method("ghnaf", "scan", "runs", *SMALL_GHNAF_OPTIONS, *options)
    monkeypatch.chdir(tmp_path)
    shutil.move("before", "after")
    config_path = "after/runs/scan/ghnaf/run/config.yml"
    run_nerfstudio_script("eval", "--load-config", config_path, "--output-path", "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["results"]["psnr"] > 30


def test_ns_eval_scores_held_out_pixels(run, tmp_path):
    scores_path = tmp_path / "scores.json"
    run_nerfstudio_script("eval", "--load-config", run, "--output-path", scores_path, "--render-output-path", tmp_path)
    assert json.loads(scores_path.read_text())["results"]["rmse"] < 0.06
    assert len(list(tmp_path.glob("*.png"))) == 20


@pytest.fixture
def truth_volume_path(scan_dir):
    return scan_dir / "truth.mha"


@pytest.fixture
def truth_dem_path(flight, tmp_path):
    _, terrain = flight
    dem.write_terrain_layers(terrain, dem.plan_map_grid(terrain, 600, 20), {"dem": tmp_path / "truth.tif"})
    return tmp_path / "truth.tif"


@pytest.mark.parametrize(
    ("run_fixture", "truth_fixture", "metric", "minimum", "maximum"),
    [
        ("run", "truth_volume_path", "volume_psnr", 25, 50),
        ("hidden_run", "capture_dir", "depth_mean_error", 0, 0.01),
        ("terrain_run", "truth_dem_path", "dem_mean_error", 0, 10),
    ],
)
def test_ns_eval_scores_against_ground_truth(request, tmp_path, run_fixture, truth_fixture, metric, minimum, maximum):
    config_path, truth_path = request.getfixturevalue(run_fixture), request.getfixturevalue(truth_fixture)
    scores_path = tmp_path / "scores.json"
    run_nerfstudio_script("eval", "--load-config", config_path, "--truth", truth_path, "--output-path", scores_path)
    assert minimum < json.loads(scores_path.read_text())["results"][metric] < maximum


@pytest.mark.parametrize(
    ("subcommand", "options"),
    [
        ("dataset", "--split train"),
        ("orbit", "--seconds 0.2 --output-format images"),
        ("interpolate", "--interpolation-steps 2 --output-format images"),
        ("spiral", "--seconds 0.2 --output-format images --rendered-output-names rgb"),
    ],
)
@pytest.mark.parametrize("run_fixture", ["run", "gaussian_run"])
def test_ns_render_writes_frames_that_show_the_object(request, run_fixture, tmp_path, subcommand, options):
    pytest.importorskip("mediapy")
    path_options = "--load-config", request.getfixturevalue(run_fixture), "--output-path", tmp_path / "out"
    run_nerfstudio_script("render", subcommand, *options.split(), *path_options)
    frame_paths = list(tmp_path.rglob("rgb/*.jpg" if subcommand == "dataset" else "*.jpg"))
    assert len(frame_paths) > 3
    assert all(Image.open(path).convert("L").getextrema()[1] > 100 for path in frame_paths)


def test_ns_export_has_the_stock_subcommands_and_those_of_sciray(run, tmp_path):
    pytest.importorskip("open3d")
    for subcommand, file_name in (("cameras", "transforms_train.json"), ("volume", "volume.nii.gz")):
        run_nerfstudio_script("exporter", subcommand, "--load-config", run, "--output-dir", tmp_path)
        assert (tmp_path / file_name).exists()
