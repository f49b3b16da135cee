"""The collection plugin of `make gpu`."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("library", "expected_summary"), [("pydicom", "1 skipped"), ("drjit", "1 error")])
def test_only_a_missing_optional_library_skips_a_module(tmp_path, monkeypatch, library, expected_summary):
    (tmp_path / "test_example.py").write_text(f"import sys\nsys.modules[{library!r}] = None\nimport {library}\n")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "tests.support.optional_libraries"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert output.splitlines()[-1].startswith(expected_summary)
