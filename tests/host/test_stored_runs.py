"""Runs and converted data that earlier releases stored. Never replace them: scripts/store_runs.py adds a new set."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from sciray import UserError, checkpoint
from sciray.host import safe_config
from scripts.store_runs import summarize_result
from tests.support.commands import resume_run, run_nerfstudio_script

STORED = Path(__file__).parents[1] / "stored"
CONFIG_PATHS = sorted(STORED.glob("*/*/config.yml"))


def get_run_name(config_path):
    return "-".join(config_path.parts[-3:-1])


def test_every_method_has_a_stored_run_in_the_current_format():
    assert len(list(STORED.glob(f"format-{checkpoint.FORMAT_VERSION}/*/config.yml"))) == 4


@pytest.mark.parametrize("stored_path", CONFIG_PATHS, ids=get_run_name)
def test_stored_run_exports_evaluates_and_resumes(stored_path, tmp_path):
    method = stored_path.parent.name
    config_path = shutil.copytree(stored_path.parents[1], tmp_path / "moved") / method / "config.yml"
    expected = json.loads(config_path.with_name("expected.json").read_text())
    assert expected["spread"] > 0
    summary = summarize_result(config_path)
    assert summary["shape"] == expected["shape"]
    assert [summary["mean"], summary["spread"]] == pytest.approx([expected["mean"], expected["spread"]], rel=1e-3)

    run_nerfstudio_script("eval", "--load-config", config_path, "--output-path", tmp_path / "scores.json")
    step_count = safe_config.read_config(config_path).max_num_iterations
    resume_run(method, config_path, "--max-num-iterations", step_count + 1)
    resumed_path = checkpoint.find_latest_checkpoint(config_path.parent / "nerfstudio_models")
    assert resumed_path.name == f"step-{step_count:09d}.ckpt"
    assert torch.load(resumed_path)["sciray"]["version"] == checkpoint.FORMAT_VERSION
    # One more step from a correctly migrated state changes the result little.
    assert summarize_result(config_path)["mean"] == pytest.approx(expected["mean"], rel=0.1)


@pytest.mark.parametrize("trusts_file", [False, True])
def test_renamed_config_key_keeps_its_value(trusts_file, monkeypatch):
    monkeypatch.setenv(safe_config.TRUST_VARIABLE, str(int(trusts_file)))
    text = (STORED / "format-3/ghnaf/config.yml").read_text()
    assert "      steps: 1\n" in text
    config = safe_config.load_config(text.replace("      steps: 1\n", "      steps: 77\n"))
    assert config.optimizers["field"]["scheduler"].step_count == 77
    assert config.format_version == checkpoint.FORMAT_VERSION


@pytest.mark.parametrize("version", [3, checkpoint.FORMAT_VERSION])
def test_unknown_config_key_is_an_error(version):
    text = (STORED / f"format-{version}/ghnaf/config.yml").read_text()
    with pytest.raises(UserError, match="ModelConfig has no setting 'max_voxel'"):
        safe_config.load_config(text.replace("max_voxels:", "max_voxel:"))


def test_later_format_is_rejected(tmp_path):
    run_directory = shutil.copytree(STORED / f"format-{checkpoint.FORMAT_VERSION}/ghnaf", tmp_path / "run")
    text = (run_directory / "config.yml").read_text()
    with pytest.raises(UserError, match="has format 99"):
        safe_config.load_config(text.replace(f"format_version: {checkpoint.FORMAT_VERSION}", "format_version: 99"))

    path = checkpoint.find_latest_checkpoint(run_directory / "nerfstudio_models")
    saved = torch.load(path)
    saved["sciray"]["version"] = 99
    torch.save(saved, path)
    with pytest.raises(UserError, match="has format 99"):
        checkpoint.load_checkpoint(path)
