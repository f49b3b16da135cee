"""Training with two Gloo ranks on the CPU. Saving fails unless the ranks have identical weights."""

import shutil
import subprocess

import pytest
import torch

from sciray.checkpoint import read_result
from sciray.results import wrap_result
from tests.support import descents
from tests.support.browser import find_free_port, find_script
from tests.support.commands import SMALL_GHNAF_OPTIONS, SMALL_XGAUSSIAN_OPTIONS, compute_volume_psnr, train_method

TWO_RANK_OPTIONS = ("--machine.num-devices", "2", "--machine.device-type", "cpu")
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("method", "run_fixture", "options"),
    [("ghnaf", "run", SMALL_GHNAF_OPTIONS), ("xgaussian", "gaussian_run", SMALL_XGAUSSIAN_OPTIONS)],
)
def test_xray_methods_on_two_ranks_match_one_rank(request, scan_dir, tmp_path, method, run_fixture, options):
    config_path = train_method(method, scan_dir, tmp_path, *options, *TWO_RANK_OPTIONS, "--max-num-iterations", "60")
    two_rank_psnr = compute_volume_psnr(config_path, scan_dir, tmp_path / "two")
    one_rank_psnr = compute_volume_psnr(request.getfixturevalue(run_fixture), scan_dir, tmp_path / "one")
    assert two_rank_psnr > one_rank_psnr - 0.2
    assert two_rank_psnr != one_rank_psnr


def test_planetary_on_two_machines_matches_one(terrain_run, descent_dir, flight, tmp_path):
    dist_url = f"tcp://127.0.0.1:{find_free_port()}"

    def build_command(rank):
        options = [
            *("--data", descent_dir, "--output-dir", tmp_path / str(rank), "--max-num-iterations", 16),
            *("--machine.num-machines", 2, "--machine.machine-rank", rank, "--machine.dist-url", dist_url),
            *("--machine.device-type", "cpu", "--vis", "tensorboard"),
        ]
        return [find_script("ns-train"), "planetary", *map(str, options)]

    def compute_mean_error(config_path):
        return descents.compute_errors(read_result(config_path, CPU), flight[1])["mean_error"]

    with subprocess.Popen(build_command(1)) as second_process:
        try:
            subprocess.run(build_command(0), check=True, timeout=200)
            assert second_process.wait(60) == 0
        finally:
            second_process.kill()
    (config_path,) = tmp_path.rglob("config.yml")
    assert compute_mean_error(config_path) == pytest.approx(compute_mean_error(terrain_run), rel=0.05)


def test_trinlos_on_two_ranks_matches_one_rank(capture_dir, tmp_path):
    capture_path = shutil.copy(capture_dir / "capture.hdf5", tmp_path)

    def train_and_score(name, *options):
        config_path = train_method("trinlos", capture_path, tmp_path / name, *options, "--max-num-iterations", "6")
        return wrap_result(read_result(config_path, CPU)).compute_errors(capture_dir)["image_psnr"]

    assert train_and_score("two", *TWO_RANK_OPTIONS) > train_and_score("one") - 1
