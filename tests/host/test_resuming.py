"""Each option of a resumed run takes effect or is an error, and the run keeps its own data and geometry."""

import copy
import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from nerfstudio.configs.method_configs import all_methods

from dataparsers import cbct, descent
from sciray import checkpoint
from sciray.console import show_log_records
from sciray.errors import UserError
from sciray.formats.ct import rtk
from sciray.host import checksums, resuming, safe_config
from sciray.host.run_directory import list_checkpoints
from sciray.host.runs import open_run
from sciray.host.settings import list_settings
from sciray.manifest import Manifest
from tests.support.commands import resume_run, train_method


@pytest.fixture
def config_path(run, tmp_path):
    return shutil.copytree(run.parent, tmp_path / "copy") / "config.yml"


def load_checkpoint(config_path):
    return checkpoint.load_checkpoint(list_checkpoints(config_path.parent)[-1])


def remove_checksums(config_path):
    """Reduce the checkpoint to the entries of the first release."""
    path = list_checkpoints(config_path.parent)[-1]
    saved = torch.load(path)
    del saved["pipeline"]["checksums"], saved["config"], saved["sciray"]["provenance"]
    torch.save(saved, path)


def patch_reader(module, name, transform):
    read = getattr(module, name)
    return mock.patch.object(module, name, lambda *arguments: transform(read(*arguments)))


def test_load_config_takes_more_steps_moved_data_and_other_settings(config_path, scan_dir, tmp_path, capsys):
    moved_directory = shutil.copytree(scan_dir, tmp_path / "moved")
    options = "--optimizers.field.optimizer.lr", 0.5, "--optimizers.field.optimizer.betas", 0.5, 0.6
    resume_run("ghnaf", config_path, "--max-num-iterations=61", "--data", moved_directory, *options)
    saved, config = load_checkpoint(config_path), safe_config.read_config(config_path)
    (group,) = saved["optimizers"]["field"]["param_groups"]
    assert (saved["step"], group["initial_lr"], group["betas"]) == (60, 0.5, (0.5, 0.6))
    assert (config.pipeline.datamanager.data, config.pipeline.model.max_voxels) == (moved_directory, 100_000)

    assert capsys.readouterr().out.count(f"Read: {moved_directory}") == 1
    provenance = json.loads((config_path.parent / "provenance.json").read_text())
    assert provenance["inputs"]["path"] == str(moved_directory / "geometry.xml")
    assert provenance["settings"]["optimizers.field.optimizer.lr"] == 0.5
    assert provenance["settings"]["max-num-iterations"] == provenance["settings"]["completed-steps"] == 61
    assert provenance["residuals"]["held_out_psnr_db"] == saved["sciray"]["history"]["Held out"][-1][1]
    assert provenance["settings"] == saved["sciray"]["provenance"]["settings"]


def test_load_config_with_another_output_directory_preserves_the_original(config_path, tmp_path):
    before = config_path.read_text()
    resume_run("ghnaf", config_path, "--output-dir", tmp_path / "new", "--max-num-iterations", 61)
    (new_config_path,) = (tmp_path / "new").glob("phantom/ghnaf/*/config.yml")
    assert (load_checkpoint(new_config_path)["step"], load_checkpoint(config_path)["step"]) == (60, 59)
    assert config_path.read_text() == before


def test_a_finished_run_resumes_without_a_step(config_path, capsys):
    from nerfstudio.utils import writer

    writer.GLOBAL_BUFFER.clear()
    resume_run("ghnaf", config_path)
    assert "No step remains" in capsys.readouterr().out
    assert load_checkpoint(config_path)["step"] == 59


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("ghnaf", "--max-num-iterations 10", "below the 60 steps"),
        ("ghnaf", "--pipeline.model.lattice.smoothing 3", "no step remains"),
        ("ghnaf", "--pipeline.model.max-voxels 5000", "from 100000 to 5000"),
        ("ghnaf", "--pipeline.model.discrepancy auto", "from off to auto"),
        ("ghnaf", "--pipeline.datamanager.dataparser.calibrate False", "calibrate cannot change"),
        ("ghnaf", "--viewer.websocket-port 7100", "no viewer"),
        ("ghnaf", "--data missing", "missing"),
        ("xgaussian", "", "ns-train ghnaf --load-config"),
        ("nerfacto", "", "ns-train ghnaf --load-config"),
    ],
)
def test_a_rejected_resumption_preserves_the_config(config_path, method, options, message):
    before = config_path.read_text()
    with pytest.raises(SystemExit, match=message):
        resume_run(method, config_path, *options.split())
    assert config_path.read_text() == before


def test_an_edited_config_is_compared_with_the_checkpoint(config_path):
    config_path.write_text(config_path.read_text().replace("max_voxels: 100000", "max_voxels: 7"))
    with pytest.raises(SystemExit, match="from 100000 to 7"):
        resume_run("ghnaf", config_path)


def test_a_resumed_run_inherits_the_stored_solver_config():
    default_config = all_methods["ghnaf"]
    stored, resumed = copy.deepcopy(default_config), copy.deepcopy(default_config)
    solver = default_config.pipeline.model.solver
    stored.pipeline.model.solver = replace(solver, tv=replace(solver.tv, regularization_scale=0.5))
    resuming._copy_settings(stored, resumed, list_settings(resumed))
    assert resumed.pipeline.model.solver == stored.pipeline.model.solver != solver


def test_load_dir_rejects_another_network(run, scan_dir, tmp_path):
    options = "--load-dir", run.parent / "nerfstudio_models", "--pipeline.model.network.finest", 40
    with pytest.raises(SystemExit, match="finest cannot change from 48 to 40"):
        train_method("ghnaf", scan_dir, tmp_path, *options)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_scan_that_is_calibrated_differently_keeps_the_geometry_of_its_run(config_path, has_checksums, capsys):
    def recalibrate_scan(scan):
        offsets = np.linspace(0, 0.15, len(scan.geometry), dtype=np.float32)[:, None, None]
        geometry = replace(scan.geometry, centres=scan.geometry.centres + 3 * scan.geometry.column_steps)
        return replace(scan, projections=scan.projections + offsets, geometry=geometry, notes=("axis moved",))

    if not has_checksums:
        remove_checksums(config_path)
    expected = checkpoint.read_result(config_path, torch.device("cpu")).geometry
    with patch_reader(cbct, "read_scan", recalibrate_scan), show_log_records():
        pipeline = open_run(config_path)[1]
    assert "keeps its stored geometry" in capsys.readouterr().out
    assert "axis moved" not in pipeline.datamanager.get_notes()
    for geometry in (pipeline.datamanager.training_scan.geometry, pipeline.model.metadata.geometry):
        np.testing.assert_array_equal(geometry.centres, expected.centres)


def test_a_run_without_checksums_rejects_projections_that_it_does_not_predict(config_path):
    remove_checksums(config_path)
    with (
        patch_reader(cbct, "read_scan", lambda scan: replace(scan, projections=scan.projections[:, :, ::-1].copy())),
        pytest.raises(UserError, match="has changed"),
    ):
        open_run(config_path)


def test_a_descent_that_is_georeferenced_differently_keeps_the_poses_of_its_run(terrain_run, tmp_path):
    def shift_poses(record):
        return replace(record, frames=replace(record.frames, positions=np.add(record.frames.positions, (40, 0, 20))))

    expected = open_run(terrain_run)[1]
    with patch_reader(descent, "read_descent", shift_poses):
        actual = open_run(terrain_run)[1]
    np.testing.assert_array_equal(actual.model.get_frames().positions, expected.model.get_frames().positions)
    assert torch.equal(*(pipeline.datamanager.eval_dataset.cameras.camera_to_worlds for pipeline in (actual, expected)))


def test_an_edited_geometry_file_is_rejected(config_path, scan_dir, tmp_path):
    scan = rtk.read_record(scan_dir / "geometry.xml").load_scan()
    (directory := tmp_path / "edited").mkdir()
    rtk.write_scan(directory, scan.convert_to_mm(1.1))
    with pytest.raises(SystemExit, match="has changed"):
        resume_run("ghnaf", config_path, "--data", directory)


def test_checksums_follow_the_content_and_sample_large_inputs(tmp_path):
    def compute_checksums(name, content):
        (tmp_path / name).write_bytes(content)
        return checksums.compute_input_checksums(Manifest().with_used_files("projections", [tmp_path / name]))

    content = np.random.default_rng(0).bytes(10**6)
    assert compute_checksums("a", content) == compute_checksums("b", content)
    assert compute_checksums("a", content) != compute_checksums("b", content[:500_000] + b"?" + content[500_001:])
    with mock.patch.object(checksums, "_MAX_TOTAL_BYTES", 200_000):
        assert compute_checksums("a", content) != compute_checksums("b", content[:-1] + b"?")
