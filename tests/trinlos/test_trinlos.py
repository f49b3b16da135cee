"""TriNLOS through its commands: reconstruction, training, evaluation and exports."""

import json

import numpy as np
import pytest
import tifffile

from sciray.exports.volumes import resample_volume
from sciray.formats.volumes import read_volume
from sciray.xray.grid import Grid, Volume
from tests.support.captures import compute_correlation, write_simulated_captures
from tests.support.commands import (
    export_run,
    interrupt_at_step,
    resume_run,
    run_nerfstudio_script,
    run_sciray,
    train_method,
)
from trinlos_ns import weights
from trinlos_ns.network import NetworkConfig
from trinlos_ns.pretrain import Pretrain


def score_intensity(output_directory, capture_directory):
    """Return the correlation of an exported intensity image with the capture's ground truth."""
    truth = tifffile.imread(capture_directory / "truth_intensity.tif")
    return compute_correlation(tifffile.imread(output_directory / "intensity.tif"), truth)


def evaluate_run(config_path, output_directory):
    run_nerfstudio_script("eval", "--load-config", config_path, "--output-path", output_directory / "metrics.json")
    return json.loads((output_directory / "metrics.json").read_text())["results"]


def test_shipped_weights_are_small_and_outperform_lct(capture_dir, tmp_path):
    assert weights.SHIPPED_PATH.stat().st_size < 10e6
    scores = {}
    for method in ("lct", "trinlos"):
        run_sciray("reconstruct", capture_dir, "--method", method, "--output-dir", tmp_path / method)
        scores[method] = score_intensity(tmp_path / method, capture_dir)
    assert scores["trinlos"] > max(scores["lct"], 0.9)


def test_exports_have_physical_units_and_the_same_centroid(hidden_run, capture_dir, tmp_path):
    export_run("depth", hidden_run, tmp_path)
    assert score_intensity(tmp_path, capture_dir) > 0.9
    assert np.nanmedian(tifffile.imread(tmp_path / "depth.tif")) == pytest.approx(0.32, abs=0.005)
    points = np.frombuffer((tmp_path / "points.ply").read_bytes().split(b"end_header\n")[1], "<f4").reshape(-1, 4)
    volume = read_volume(export_run("volume", hidden_run, tmp_path, "--format", "mha") / "volume.mha")
    positions_mm = volume.grid.positions(np.indices(volume.grid.shape).reshape(3, -1).T)
    centroid = np.average(positions_mm, 0, volume.values.ravel()) / 1000
    assert centroid == pytest.approx(np.average(points[:, :3], 0, points[:, 3]), abs=0.01)
    assert centroid[1] > 0.02


def test_resampled_volume_is_computed_in_slabs():
    values = np.random.default_rng(0).random((4, 6, 6), np.float32)
    volume = Volume(values, Grid(values.shape, np.zeros(3), 100 * np.eye(3)))
    # 1.2e9 voxels, of which only the requested ones may be computed.
    resampled = resample_volume(volume, volume.grid.with_voxel_size(0.5))
    slab = Grid((1, 6, 6), np.array([200.0, 100, 300]), resampled.grid.steps)
    assert resampled.grid.shape == (800, 1200, 1200)
    assert resampled.compute_values(slab)[0, 0, 0] == pytest.approx(values[2, 1, 3], abs=1e-3)


def test_ns_eval_needs_no_ground_truth(hidden_run, tmp_path):
    assert evaluate_run(hidden_run, tmp_path)["correlation"] > 0.9


def test_supervised_training_resumes_and_is_scored_against_ground_truth(tmp_path):
    data = write_simulated_captures(tmp_path / "set", "--count", "3")
    with interrupt_at_step(2), pytest.raises(SystemExit):
        train_method("trinlos", data, tmp_path, "--max-num-iterations", "6")
    config_path = next(tmp_path.rglob("config.yml"))
    resume_run("trinlos", config_path)
    assert evaluate_run(config_path, tmp_path)["psnr"] > 16


def test_published_network_trains_for_one_step(capture_dir, tmp_path):
    options = "--max-num-iterations", "1", "--pipeline.model.batch", "1"
    config_path = train_method("trinlos-paper", capture_dir, tmp_path, *options)
    assert np.isfinite(tifffile.imread(export_run("depth", config_path, tmp_path / "out") / "intensity.tif")).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pipeline.model.batch 0", r"--pipeline\.model\.batch must be positive, not 0"),
        ("--pipeline.model.agreement -1", r"--pipeline\.model\.agreement must be 0 or positive, not -1"),
        ("--pipeline.model.sizes.plane 8", r"Add --pipeline\.model\.pretrained False"),
    ],
)
def test_invalid_option_is_reported_by_its_flag(capture_dir, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        train_method("trinlos", capture_dir, tmp_path, *options.split())


def test_missing_scale_is_reported_by_the_flags_of_each_command(tmp_path):
    np.save(tmp_path / "counts.npy", np.ones((8, 8, 32)))
    with pytest.raises(SystemExit, match="Give --bin-ps and --wall-size"):
        run_sciray("process", "nlos", "--data", tmp_path / "counts.npy", "--output-dir", tmp_path / "out")
    with pytest.raises(SystemExit, match=r"Give --pipeline\.datamanager\.dataparser\.bin-ps and"):
        train_method("trinlos", tmp_path / "counts.npy", tmp_path / "runs")


def test_pretraining_writes_loadable_weights(tmp_path):
    Pretrain(tmp_path / "weights.pt", steps=3, points=(16,), sizes=NetworkConfig(restormer=False)).main()
    assert not weights.load_network(tmp_path / "weights.pt").config.restormer


def test_inspect_reports_the_wall_size(capture_dir, tmp_path, capsys):
    run_sciray("inspect", capture_dir, "--json", "--preview", tmp_path / "preview.png")
    assert json.loads(capsys.readouterr().out)["wall_size"] == pytest.approx([0.8, 0.8])
