"""No run writes into the directory of another."""

import shutil
from datetime import datetime
from unittest import mock

import pytest

from sciray import checkpoint
from sciray.host import runs
from sciray.host.run_directory import derive_experiment_name, list_checkpoints, lock_run_directory
from sciray.host.trainer import ScirayTrainer
from tests.support.commands import resume_run, train_method


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("path", "is_file", "expected"),
    [
        ("scan_0.5mm", False, "scan_0.5mm"),
        ("scan_0.8mm.h5", True, "scan_0.8mm"),
        ("v1.2/train", False, "v1.2"),
        ("v1.2/geometry.xml", True, "v1.2"),
    ],
)
def test_only_a_file_loses_its_suffix_in_the_experiment_name(tmp_path, path, is_file, expected):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    if is_file:
        (tmp_path / path).touch()
    else:
        (tmp_path / path).mkdir()
    assert derive_experiment_name(tmp_path / path) == expected


def test_runs_that_start_in_the_same_second_get_separate_directories(scan_dir, tmp_path):
    config_paths = []

    def start_second_run(config):
        if config.max_num_iterations == 3:
            config_paths.append(runs.train_method("ghnaf", scan_dir, tmp_path, 2, {}))

    with (
        mock.patch("nerfstudio.configs.experiment_config.datetime", now=lambda: datetime(2027, 1, 2, 3, 4, 5)),
        mock.patch.object(runs, "run_trainer", start_second_run),
    ):
        config_paths.append(runs.train_method("ghnaf", scan_dir, tmp_path, 3, {}))
    assert [path.parent.name for path in config_paths] == ["2027-01-02_030405-2", "2027-01-02_030405"]
    assert "\nmax_num_iterations: 2\n" in config_paths[0].read_text()
    assert "\nmax_num_iterations: 3\n" in config_paths[1].read_text()


def test_a_run_without_a_checkpoint_yet_keeps_its_explicit_timestamp(scan_dir, tmp_path):
    with lock_run_directory(tmp_path / "phantom/ghnaf/run"), pytest.raises(SystemExit, match="another process"):
        train_method("ghnaf", scan_dir, tmp_path)
    assert not list(tmp_path.rglob("config.yml"))


def test_a_run_cannot_be_resumed_concurrently(run, tmp_path):
    config_path = shutil.copytree(run.parent, tmp_path / "copy") / "config.yml"
    train_iteration = ScirayTrainer.train_iteration

    def resume_concurrently(trainer, step):
        with pytest.raises(SystemExit, match="another process is training"):
            resume_run("ghnaf", config_path)
        return train_iteration(trainer, step)

    with mock.patch.object(ScirayTrainer, "train_iteration", resume_concurrently):
        resume_run("ghnaf", config_path, "--max-num-iterations", 61)
    assert checkpoint.load_checkpoint(*list_checkpoints(config_path.parent))["step"] == 60


def test_only_its_latest_checkpoint_resumes_in_a_directory(run, scan_dir, tmp_path):
    directory = shutil.copytree(run.parent, tmp_path / "phantom/ghnaf/run")
    checkpoint_directory = directory / "nerfstudio_models"
    shutil.copy(checkpoint_directory / "step-000000059.ckpt", checkpoint_directory / "step-000000010.ckpt")
    before = read_files(directory)
    for options in (
        ("--load-dir", run.parent / "nerfstudio_models"),
        ("--load-dir", checkpoint_directory, "--load-step", 10),
        ("--load-dir", checkpoint_directory, "--relative-model-dir", "other"),
        ("--relative-model-dir", "other"),
    ):
        with pytest.raises(SystemExit, match="holds a run"):
            train_method("ghnaf", scan_dir, tmp_path, *options)
    with pytest.raises(SystemExit, match="relative-model-dir"):
        train_method(
            "ghnaf", scan_dir, tmp_path, "--timestamp", "b", "--relative-model-dir", "../run/nerfstudio_models"
        )
    assert read_files(directory) == before
