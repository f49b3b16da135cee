"""Simulated data and finished runs that the tests share. Tests must not modify them."""

import atexit
import os
import shutil
from pathlib import Path

import drjit as dr
import pytest
import torch
from hypothesis import settings

from sciray.cli.main import main
from tests.support import captures, descents
from tests.support.commands import SMALL_GHNAF_OPTIONS, SMALL_XGAUSSIAN_OPTIONS, train_method

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

# The xdist workers already occupy all cores, and an idle Dr.Jit thread busy-waits.
if "PYTEST_XDIST_WORKER" in os.environ:
    dr.set_thread_count(1)
    atexit.register(dr.sync_thread)


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cases():
    """The directory of the CT benchmark cases."""
    directory = Path(__file__).parents[2] / "shared/cases/ct"
    if not directory.is_dir():
        pytest.skip(f"the benchmark cases are not in {directory}")
    return directory


@pytest.fixture(scope="session")
def scan_dir(tmp_path_factory):
    """A simulated scan of the phantom, with its truth.mha."""
    directory = tmp_path_factory.mktemp("data") / "phantom"
    main(["simulate", "ct", "--output-dir", str(directory), "--views", "20", "--rows", "40", "--columns", "48"])
    return directory


@pytest.fixture(scope="session")
def run(scan_dir, tmp_path_factory):
    """The config.yml of a finished ghnaf run on `scan_dir`."""
    options = *SMALL_GHNAF_OPTIONS, "--max-num-iterations", "60"
    return train_method("ghnaf", scan_dir, tmp_path_factory.mktemp("runs"), *options)


@pytest.fixture(scope="session")
def gaussian_run(scan_dir, tmp_path_factory):
    """The config.yml of a finished xgaussian run on `scan_dir`."""
    options = *SMALL_XGAUSSIAN_OPTIONS, "--max-num-iterations", "60"
    return train_method("xgaussian", scan_dir, tmp_path_factory.mktemp("runs"), *options)


@pytest.fixture(scope="session")
def new_views(tmp_path_factory):
    """A noise-free scan of the phantom, with other angles and another detector than `scan_dir`."""
    directory = tmp_path_factory.mktemp("data")
    options = "--views 7 --rows 44 --columns 37 --pixel-size 4.4 --detector-offset 1.5 --photons 0"
    main(["simulate", "ct", "--output-dir", str(directory), *options.split()])
    return directory


@pytest.fixture(scope="session")
def flight():
    """A small descent with drift, wobble and varying exposure, and its ground-truth terrain."""
    return descents.simulate_descent()


@pytest.fixture(scope="session")
def descent_dir(flight, tmp_path_factory):
    return descents.write_descent(flight[0], tmp_path_factory.mktemp("data") / "craters")


@pytest.fixture(scope="session")
def terrain_run(descent_dir, tmp_path_factory):
    """The config.yml of a finished planetary run on `descent_dir`."""
    return train_method("planetary", descent_dir, tmp_path_factory.mktemp("runs"), "--max-num-iterations", "16")


@pytest.fixture(scope="session")
def capture_dir(tmp_path_factory):
    """A simulated capture of the letter F, with its ground truth."""
    return captures.write_simulated_captures(tmp_path_factory.mktemp("data") / "letter", "--text", "F")


@pytest.fixture(scope="session")
def hidden_run(capture_dir, tmp_path_factory):
    """The config.yml of a trinlos run that adapted to the capture, without its ground truth."""
    directory = tmp_path_factory.mktemp("runs")
    capture_path = shutil.copy(capture_dir / "capture.hdf5", directory)
    return train_method("trinlos", capture_path, directory, "--max-num-iterations", "20")
