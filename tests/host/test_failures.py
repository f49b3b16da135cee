"""Full disks, killed processes, degenerate data and untrusted files: no result is lost, and no code is executed."""

import copy
import os
import pickle
import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
import yaml

from sciray import checkpoint
from sciray.cli.main import main
from sciray.files import stage_files
from sciray.formats import images
from sciray.formats.ct import rtk
from sciray.formats.nlos import ytal
from sciray.host import safe_config
from sciray.host.run_directory import list_checkpoints
from sciray.nlos.capture import Capture, Wall
from sciray.xray.scan import Scan
from tests.support import descents, scenes
from tests.support.browser import find_script, wait_until
from tests.support.commands import (
    SMALL_GHNAF_OPTIONS,
    compute_volume_psnr,
    export_run,
    resume_run,
    run_nerfstudio_script,
    train_method,
)

CPU = torch.device("cpu")


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: writing beyond `max_bytes` in any file fails."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_latest_step(config_path):
    return checkpoint.load_checkpoint(list_checkpoints(config_path.parent)[-1])["step"]


@pytest.mark.parametrize(
    ("run_fixture", "kind", "options"),
    [
        *(("run", "volume", ("--format", name)) for name in ("nifti", "mha", "nrrd", "tiff", "dicom")),
        ("run", "projections", ("--views", 3)),
        ("run", "surface", ()),
        ("hidden_run", "depth", ()),
        ("terrain_run", "dem", ()),
    ],
)
@pytest.mark.usefixtures("capsys")  # The default capture writes to a file, which the limit would break.
def test_a_full_disk_preserves_the_previous_export(request, tmp_path, run_fixture, kind, options):
    config_path = request.getfixturevalue(run_fixture)
    expected = read_files(export_run(kind, config_path, tmp_path, *options))
    with pytest.raises(SystemExit, match="--overwrite"):
        export_run(kind, config_path, tmp_path, *options)
    with pytest.raises(SystemExit, match="error: "), limit_file_size(2000):
        export_run(kind, config_path, tmp_path, *options, "--overwrite")
    assert read_files(tmp_path) == expected


@pytest.mark.usefixtures("capsys")
def test_a_full_disk_leaves_no_partial_checkpoint(run, scan_dir, tmp_path):
    options = "--load-dir", run.parent / "nerfstudio_models", "--max-num-iterations", 62
    with pytest.raises(SystemExit, match="error: "), limit_file_size(200_000):
        train_method("ghnaf", scan_dir, tmp_path, *SMALL_GHNAF_OPTIONS, *options)
    assert not list(tmp_path.rglob("*.ckpt"))
    assert read_latest_step(run) == 59


def test_the_error_names_a_directory_that_cannot_be_created(run, scan_dir, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="file/out"):
        export_run("volume", run, tmp_path / "file/out")
    with pytest.raises(SystemExit, match="file/out"):
        train_method("ghnaf", scan_dir, tmp_path / "file/out")


def test_the_error_names_a_read_only_directory(run, tmp_path):
    tmp_path.chmod(0o555)
    command = [find_script("ns-export"), "volume", "--load-config", run, "--output-dir", tmp_path]
    if os.geteuid() == 0:  # Root ignores permissions unless it drops this capability.
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    process = subprocess.run(command, capture_output=True, text=True)
    assert re.fullmatch(rf"error: .*Permission denied: '{tmp_path}.*\n", process.stderr)


@pytest.mark.parametrize("delay_seconds", [0.11, 0.25])
def test_a_killed_export_preserves_the_previous_one(run, tmp_path, delay_seconds):
    expected = read_files(export_run("volume", run, tmp_path))
    options = "--load-config", run, "--output-dir", tmp_path, "--resolution", "700", "--overwrite"
    with subprocess.Popen([find_script("ns-export"), "volume", *options]) as process:
        wait_until(lambda: list(tmp_path.glob(".partial-*/*")))
        time.sleep(delay_seconds)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == expected
    # The next export removes the dead process's staging directory, but not that of a live one.
    with stage_files(tmp_path) as first_directory, stage_files(tmp_path) as second_directory:
        assert set(tmp_path.glob(".*")) == {first_directory, second_directory}


def test_a_killed_run_resumes_to_the_same_quality(run, scan_dir, tmp_path):
    options = "--data", scan_dir, "--output-dir", tmp_path, "--max-num-iterations", 60, "--steps-per-save", 1
    command = [find_script("ns-train"), "ghnaf", *SMALL_GHNAF_OPTIONS, *map(str, options), "--vis", "tensorboard"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: list(tmp_path.glob("*/*/*/nerfstudio_models/*.ckpt")))
        time.sleep(0.19)
        process.kill()
    (config_path,) = tmp_path.rglob("config.yml")
    assert read_latest_step(config_path) < 59
    resume_run("ghnaf", config_path, "--steps-per-save", 100)
    expected_psnr = compute_volume_psnr(run, scan_dir, tmp_path / "expected")
    assert compute_volume_psnr(config_path, scan_dir, tmp_path / "resumed") == pytest.approx(expected_psnr, abs=0.15)


def test_the_same_seed_gives_the_same_result(run, scan_dir, tmp_path):
    repeated_run = train_method("ghnaf", scan_dir, tmp_path, *SMALL_GHNAF_OPTIONS, "--max-num-iterations", "60")
    expected, actual = (checkpoint.read_result(path, CPU).field.attenuation for path in (run, repeated_run))
    assert (actual - expected).square().mean().sqrt() < 1e-3 * expected.max()


def test_a_non_finite_loss_stops_training_and_is_not_saved(scan_dir, tmp_path):
    options = *SMALL_GHNAF_OPTIONS, "--steps-per-save", 1, "--optimizers.lattice.optimizer.lr", 1e12
    with pytest.raises(SystemExit, match=r"loss '\w+' is not a finite|diverged"):
        train_method("ghnaf", scan_dir, tmp_path, *options)
    for path in tmp_path.rglob("*.ckpt"):
        assert checkpoint.read_result(path.parents[1], CPU).field.uncertainty.isfinite().all()


def test_evaluation_rejects_changed_data_and_exports_need_no_data(scan_dir, tmp_path):
    data_directory = shutil.copytree(scan_dir, tmp_path / "scan")
    options = *SMALL_GHNAF_OPTIONS, "--max-num-iterations", "1"
    config_path = train_method("ghnaf", data_directory, tmp_path / "runs", *options)
    scan = rtk.read_record(data_directory / "geometry.xml").load_scan()
    scan.projections[3, 18:22, 20:24] += 0.2
    rtk.write_scan(data_directory, scan)
    with pytest.raises(SystemExit, match="has changed"):
        run_nerfstudio_script("eval", "--load-config", config_path, "--output-path", tmp_path / "scores.json")
    shutil.rmtree(data_directory)
    assert (export_run("volume", config_path, tmp_path) / "volume.nii.gz").exists()


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (Scan(np.random.default_rng(0).normal(0, 0.01, (9, 64, 64)), scenes.create_orbit(9)), "no object"),
        (Scan(np.full((9, 64, 64), 0.4), scenes.create_orbit(9)), "no object"),
        (Scan(np.full((9, 64, 64), np.nan), scenes.create_orbit(9)), "no object"),
        (scenes.simulate_scan(scenes.create_orbit(1)), "same direction"),
    ],
    ids=["noise", "constant", "nan", "one view"],
)
def test_a_degenerate_scan_is_rejected(tmp_path, scan, message):
    rtk.write_scan(tmp_path, scan)
    with pytest.raises(SystemExit, match=message):
        train_method("xgaussian", tmp_path, tmp_path / "runs")
    with pytest.raises(SystemExit, match=message):
        main(["reconstruct", str(tmp_path), "--output-dir", str(tmp_path / "out")])


def test_a_capture_without_photons_is_rejected(tmp_path):
    capture = Capture(np.zeros((8, 8, 32), np.float32), Wall((8, 8), (0.1, 0.1)), 0.01)
    ytal.write_capture(tmp_path / "capture.h5", capture)
    with pytest.raises(SystemExit, match="no signal"):
        train_method("trinlos", tmp_path, tmp_path / "runs")


def test_a_fully_masked_descent_is_rejected(flight, tmp_path):
    directory = descents.write_descent(flight[0], tmp_path / "data")
    for path in directory.glob("*-mask.png"):
        images.write_image(path, np.zeros((128, 128, 1)), np.uint8)
    with pytest.raises(SystemExit, match="fully masked"):
        train_method("planetary", directory, tmp_path / "runs")


class MkdirOnUnpickle:
    """Creates the directory `path` if it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "entry",
    [
        "prompt: !!python/object/apply:os.mkdir [{}]",
        "prompt: !!python/object/new:subprocess.Popen [[mkdir, {}]]",
        "prompt: !!python/name:nerfstudio.utils.scripts.run_command '' # {}",
        "prompt: !!python/name:sciray.host.run_config.Path '' # {}",
        "prompt: !!python/name:nerfstudio.configs.external_methods.ExternalMethodDummyTrainerConfig '' # {}",
        "prompt: !!python/module:os '' # {}",
    ],
)
def test_an_untrusted_config_executes_no_code(run, tmp_path, entry):
    config_path = shutil.copytree(run.parent, tmp_path / "copy") / "config.yml"
    marker_path = tmp_path / "executed"
    config_path.write_text(config_path.read_text().replace("\nprompt: null", "\n" + entry.format(marker_path)))
    for command in (
        partial(run_nerfstudio_script, "eval", "--load-config", config_path),
        partial(run_nerfstudio_script, "viewer.run_viewer", "--load-config", config_path),
        partial(resume_run, "ghnaf", config_path),
        partial(export_run, "report", config_path, tmp_path),
    ):
        with pytest.raises(SystemExit, match="holds more than settings"):
            command()
    assert not marker_path.exists()


def test_the_config_of_every_registered_method_loads():
    from nerfstudio.configs.method_configs import all_methods
    from nerfstudio.engine.trainer import TrainerConfig

    for config in all_methods.values():
        if isinstance(config, TrainerConfig):
            text = yaml.dump(copy.deepcopy(config))
            assert yaml.dump(safe_config.load_config(text)) == yaml.dump(yaml.load(text, yaml.Loader))


def test_an_untrusted_checkpoint_or_array_executes_no_code(run, tmp_path):
    config_path = shutil.copytree(run.parent, tmp_path / "copy") / "config.yml"
    marker_path = tmp_path / "executed"
    payload = MkdirOnUnpickle(marker_path)
    torch.save({"sciray": payload}, list_checkpoints(config_path.parent)[-1])
    np.save(tmp_path / "objects.npy", np.array([payload]), allow_pickle=True)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(payload))
    capture_options = "--bin-ps", "4", "--wall-size", "1"
    for command in (
        partial(run_nerfstudio_script, "eval", "--load-config", config_path),
        partial(export_run, "volume", config_path, tmp_path),
        partial(main, ["inspect", str(tmp_path / "objects.npy"), *capture_options]),
        partial(main, ["inspect", str(tmp_path / "pickle.npy"), *capture_options]),
    ):
        with pytest.raises(SystemExit, match="damaged"):
            command()
    assert not marker_path.exists()
