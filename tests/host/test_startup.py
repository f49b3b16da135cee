"""The start-up sequence that all methods share, and how its messages reach the terminal."""

import logging
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

import sciray
from sciray.errors import UserError
from sciray.host.lazy_module import LazilyInitialized, NotInitializedError
from sciray.host.pipeline import ScirayPipeline
from tests.support.commands import train_method


@dataclass(frozen=True)
class VectorSpec:
    length: int


class Vector(LazilyInitialized[VectorSpec]):
    spec_type = VectorSpec

    def __init__(self):
        super().__init__()
        self.values = torch.nn.Parameter(torch.zeros(0))

    def allocate_state(self, spec):
        super().allocate_state(spec)
        self.values.data = torch.rand(spec.length)


def test_a_lazy_module_takes_its_size_from_the_state_dict():
    saved, loaded = Vector(), Vector()
    saved.allocate_state(VectorSpec(3))
    assert not loaded.is_initialized
    with pytest.raises(NotInitializedError, match=r"Vector\.spec"):
        loaded.state_dict()
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.is_initialized, loaded.spec) == (True, VectorSpec(3))
    assert torch.equal(loaded.values, saved.values)


@pytest.mark.parametrize("is_initialized", [False, True])
def test_only_a_new_run_initializes_the_scene(is_initialized):
    pipeline = mock.Mock(**{"model.is_initialized": is_initialized})
    ScirayPipeline._run_startup_sequence(pipeline)
    expected = ["model.derive_data_spec", "datamanager.configure_batches", "model.prepare_training"]
    if not is_initialized:
        expected.insert(0, "model.initialize_scene")
    assert [name for name, _, _ in pipeline.mock_calls] == expected
    pipeline.datamanager.configure_batches.assert_called_once_with(pipeline.model.derive_data_spec.return_value)
    assert pipeline.model.is_initialized is pipeline.datamanager.is_configured is True


def test_log_records_and_errors_name_the_flags_of_ns_train(scan_dir, tmp_path, capsys):
    def log_and_fail(pipeline):
        logger = logging.getLogger("sciray.xray.example")
        logger.debug("A debug record.")
        logger.info("Set `calibrate=False`.")
        raise UserError("lower `max_voxels` or `train_num_rays_per_batch`.")

    flags = "--pipeline.model.max-voxels or --pipeline.datamanager.train-num-rays-per-batch"
    with mock.patch.object(ScirayPipeline, "start_training", log_and_fail), pytest.raises(SystemExit, match=flags):
        train_method("ghnaf", scan_dir, tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert lines.count("Set --pipeline.datamanager.dataparser.calibrate False.") == 1
    assert "A debug record." not in lines


def test_the_import_hook_imports_no_other_module():
    source = "import sys; before = set(sys.modules); import sciray.hooks; print(*sorted(set(sys.modules) - before))"
    # -S skips sciray.pth, which would import the hook first.
    environment = {"PYTHONPATH": str(Path(sciray.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-S", "-c", source], env=environment, text=True)
    assert set(output.split()) <= {"__future__", "sciray", "sciray.hooks"}
