"""No option of a training run is accepted and then ignored."""

import socket
from importlib.metadata import distribution
from unittest import mock

import pytest
import torch
import tyro
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.data.datamanagers.base_datamanager import DataManager, VanillaDataManagerConfig
from nerfstudio.models.base_model import ModelConfig

import sciray
from sciray.errors import UserError
from sciray.host import runs
from sciray.host.settings import get_visible_values, select_names
from sciray.host.trainer import ScirayTrainer
from tests.support.commands import SMALL_GHNAF_OPTIONS, resume_run, run_nerfstudio_script, train_method

METHODS = sorted(distribution("sciray").entry_points.select(group="nerfstudio.method_configs").names)


@pytest.mark.parametrize("method", METHODS)
def test_stock_options_without_effect_are_hidden(method):
    config = all_methods[method]
    stock_names = {*get_visible_values(VanillaDataManagerConfig()), *get_visible_values(ModelConfig())}
    names = {*get_visible_values(config.pipeline.datamanager), *get_visible_values(config.pipeline.model)}
    assert stock_names & names <= {"data", "dataparser.data", "train-num-rays-per-batch", "eval-num-rays-per-batch"}


def test_every_initialization_pattern_matches_a_setting():
    for method in (name for name in METHODS if not name.endswith("-paper")):
        names = [name for variant in (method, f"{method}-paper") for name in get_visible_values(all_methods[variant])]
        for pattern in all_methods[method].initialization_settings:
            assert select_names(names, [pattern]), pattern


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ghnaf", "--pipeline.model.rays.samples 8"),
        ("ghnaf", "--pipeline.datamanager.camera-res-scale-factor 0.5"),
        ("ghnaf", "--vis viewer_legacy"),
        ("ghnaf-paper", "--pipeline.model.lattice.smoothing 2"),
        ("xgaussian", "--pipeline.model.density.reset-at 0.5"),
        ("xgaussian-paper", "--pipeline.model.smoothing 2"),
        ("trinlos", "--pipeline.datamanager.pixel-sampler.ignore-mask True"),
        ("trinlos-paper", "--viewer.camera-frustum-scale 2"),
        ("planetary", "--log-gradients True"),
        ("planetary-paper", "--pipeline.datamanager.altimetry points.csv"),
    ],
)
def test_the_parser_rejects_hidden_options(method, options, capsys):
    default = all_methods[method]
    with pytest.raises(SystemExit, match="2"):
        tyro.cli(tyro.conf.FlagConversionOff[type(default)], default=default, args=options.split())
    assert options.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("ghnaf", {"pipeline.model.max-voxels": "3000"}, "must be an integer or None, not '3000'"),
        ("ghnaf", {"vis": "viewer_legacy"}, "not 'viewer_legacy'"),
        ("ghnaf", {"pipeline.model.rays.samples": 8}, "no setting"),
        ("ghnaf", {"max_num_iterations": 8}, "given twice"),
        ("ghnaf", {"machine.num-devices": 2}, "Use ns-train"),
        ("ghnaf", {"machine.device-type": "mps"}, "not available"),
        ("ghnaf", {"machine.device-type": "cpu", "pipeline.model.implementation": "tcnn"}, "no effect on a CPU"),
        ("ghnaf", {"pipeline.datamanager.data": "other"}, "give the data once"),
        ("ghnaf", {"start-paused": True}, "no viewer"),
        ("ghnaf", {"load-step": 3}, "without --load-dir"),
        ("ghnaf", {"gradient-accumulation-steps": {"fields": 2}}, "lattice, field"),
        ("ghnaf-paper", {"pipeline.model.likelihood": False, "pipeline.model.rays.warm-up-steps": 1}, "no effect"),
        ("xgaussian", {"pipeline.model.start.kind": "fdk", "pipeline.model.start.fit-steps": 1}, "start.kind fdk"),
        ("planetary", {"pipeline.datamanager.prior-sigma": 3}, "without a prior"),
        ("planetary-paper", {"pipeline.model.teacher": False, "optimizers.hash_grid.optimizer.lr": 1}, "teacher"),
    ],
)
def test_settings_are_rejected_before_anything_is_written(tmp_path, method, settings, message):
    with pytest.raises(UserError, match=message):
        runs.train_method(method, tmp_path / "data", tmp_path, 2, settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_explicit_cuda_device_does_not_fall_back_to_the_cpu(run):
    with pytest.raises(SystemExit, match="cuda is not available"):
        resume_run("ghnaf", run, "--machine.device-type", "cuda")


def test_a_busy_viewer_port_is_an_error(run, scan_dir, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = "--viewer.websocket-port", server.getsockname()[1]
        with pytest.raises(SystemExit, match=f"websocket-port {options[1]}"):
            train_method("ghnaf", scan_dir, tmp_path, "--vis", "viewer", *options)
        with pytest.raises(SystemExit, match=f"websocket-port {options[1]}"):
            run_nerfstudio_script("viewer.run_viewer", "--load-config", run, *options)


@pytest.mark.parametrize("options", ["--vis viewer_legacy", "--viewer.camera-frustum-scale 2"])
def test_ns_viewer_rejects_options_without_effect(run, options):
    with pytest.raises(SystemExit, match=options.split()[0]):
        run_nerfstudio_script("viewer.run_viewer", "--load-config", run, *options.split())


def test_training_works_after_a_rejected_call(scan_dir):
    scan = sciray.read(scan_dir, every=2, binning=2, calibrate=False)
    settings = {"pipeline.model.discrepancy": "off", "pipeline.model.max-voxels": 0}
    with pytest.raises(UserError, match="max-voxels"):
        sciray.reconstruct(scan, "ghnaf", steps=2, settings=settings)
    volume = sciray.reconstruct(scan, "ghnaf", steps=2, settings=settings | {"pipeline.model.max-voxels": 3000})
    assert volume.values.max() > 0


def test_a_failed_allocation_in_a_step_ends_with_a_message(run, scan_dir, tmp_path):
    options = *SMALL_GHNAF_OPTIONS, "--load-dir", run.parent / "nerfstudio_models"
    with (
        mock.patch.object(
            ScirayTrainer, "train_iteration", side_effect=lambda _: torch.empty(2**60, dtype=torch.uint8)
        ),
        pytest.raises(SystemExit, match="out of memory"),
    ):
        train_method("ghnaf", scan_dir, tmp_path, *options)


@pytest.mark.parametrize(
    ("target", "replacement", "message"),
    [
        ("DataManager", type(DataManager.__name__, (), {}), "main branch"),
        ("version", {"nerfstudio": "1.1.5", "viser": "1.0.0"}.get, "viser 1.0.0"),
    ],
)
def test_an_unsupported_nerfstudio_stops_with_the_fix(run, scan_dir, tmp_path, target, replacement, message):
    with mock.patch(f"sciray.host.compatibility.{target}", replacement):
        with pytest.raises(SystemExit, match=f"{message}.*pip install nerfstudio==1.1.5"):
            train_method("ghnaf", scan_dir, tmp_path)
        with pytest.raises(SystemExit, match=message):
            run_nerfstudio_script("viewer.run_viewer", "--load-config", run)
