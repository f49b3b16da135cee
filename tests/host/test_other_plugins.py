"""Other methods, and programs that import Nerfstudio, behave as without sciray, but a config.yml runs no code."""

import gc
import importlib
import importlib.util
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from nerfstudio.configs.method_configs import all_methods

from sciray.errors import UserError
from sciray.host import safe_config
from tests.support.commands import run_nerfstudio_script

LIBRARY_SOURCE = """
from dataclasses import dataclass

class Encoder: ...

@dataclass
class SmallEncoderConfig:
    _target: type = Encoder

@dataclass(frozen=True, slots=True)
class LargeEncoderConfig:
    width: int = 64

def delete_everything(path): ...
"""
PLUGIN_SOURCE = """
import collections, dataclasses, enum, functools
import example_library, numpy, torch
from nerfstudio.engine.trainer import TrainerConfig

Bounds = collections.namedtuple("Bounds", "near far")
Mode = enum.Enum("Mode", "fast exact")

def compute_weight(step, rate=1): ...
def run_tool(command): ...

@dataclasses.dataclass
class ExampleConfig(TrainerConfig):
    extras: tuple = ()

config = ExampleConfig(method_name="example", extras=(
    compute_weight, functools.partial(compute_weight, rate=3), example_library.SmallEncoderConfig(), Bounds(1, 2),
    torch.nn.functional.softplus, torch.nn.functional.relu, torch.nn.LeakyReLU(0.2), Mode.exact, numpy.float32,
    torch.device("cpu"), numpy.float64(0.1), numpy.arange(6, dtype="i2").reshape(2, 3).T,
))
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A method that is registered through the environment, and uses a second package."""
    (tmp_path / "example_library.py").write_text(LIBRARY_SOURCE)
    (tmp_path / "example_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NERFSTUDIO_METHOD_CONFIGS", "example=example_plugin:specification")
    module = importlib.import_module("example_plugin")
    monkeypatch.setitem(all_methods, "example", module.config)
    yield module
    del sys.modules["example_plugin"], sys.modules["example_library"]


def test_a_plugins_config_loads_as_with_the_stock_loader(plugin):
    text = yaml.dump(plugin.config)
    assert yaml.dump(safe_config.load_config(text)) == yaml.dump(yaml.load(text, yaml.Loader))


def test_values_that_differ_from_the_plugins_defaults_load(plugin):
    encoder, tensor = plugin.example_library.LargeEncoderConfig(128), torch.arange(6.0).view(2, 3).T
    loaded = safe_config.load_config(yaml.dump(plugin.ExampleConfig(extras=(encoder, plugin.run_tool, tensor)))).extras
    assert loaded[:2] == (encoder, plugin.run_tool)
    assert torch.equal(loaded[2], tensor)


def test_other_entries_are_rejected_with_the_option_that_trusts_them(plugin, monkeypatch):
    for config in (
        plugin.ExampleConfig(extras=plugin.example_library.delete_everything),
        plugin.ExampleConfig(extras=partial(plugin.run_tool, "rm")),
        plugin.ExampleConfig(_target=plugin.run_tool),
        plugin.ExampleConfig(extras=partial(torch.load, "weights.pt")),
        plugin.ExampleConfig(extras=np.array([None])),
    ):
        with pytest.raises(UserError, match=r"sciray did not load .* SCIRAY_TRUST_CONFIG=1"):
            safe_config.load_config(yaml.dump(config))
    monkeypatch.setenv("SCIRAY_TRUST_CONFIG", "1")
    assert safe_config.load_config(yaml.dump(config)).extras.tolist() == [None]


@pytest.mark.parametrize("name", ["nerfstudio.utils.eval_utils", "nerfstudio.scripts.eval", "sciray.host"])
def test_an_import_changes_neither_gc_state_nor_warning_filters(name):
    importlib.import_module(name)
    with mock.patch.dict(sys.modules), warnings.catch_warnings():
        warnings.resetwarnings()
        freeze_count = gc.get_freeze_count()
        del sys.modules[name]
        spec = importlib.util.find_spec(name)
        spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
        assert (gc.get_freeze_count(), gc.isenabled(), warnings.filters) == (freeze_count, True, [])


def test_exceptions_reach_a_program_and_another_methods_command(plugin, tmp_path):
    from nerfstudio.utils.eval_utils import eval_setup

    with pytest.raises(FileNotFoundError):
        eval_setup(Path("missing.yml"))
    (tmp_path / "config.yml").write_text(yaml.dump(plugin.config))
    with (
        mock.patch.object(type(plugin.config.pipeline), "setup", side_effect=FileNotFoundError("images")),
        pytest.raises(FileNotFoundError, match="images"),
    ):
        run_nerfstudio_script("eval", "--load-config", tmp_path / "config.yml")
