"""Installing with another Python names the version that is needed."""

import os
import subprocess
import tomllib
from pathlib import Path

from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]
VERSION = (ROOT / ".python-version").read_text().strip()


def test_pip_accepts_only_the_python_that_has_all_wheels():
    specifier = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    minor = int(VERSION.partition(".")[2])
    assert list(specifier.filter(f"3.{minor + offset}.1" for offset in (-1, 0, 1))) == [f"{VERSION}.1"]


def test_make_setup_says_how_to_get_a_missing_python(tmp_path):
    environment = os.environ | {"PYTHON": str(tmp_path / "python")}
    script = ROOT / "scripts/system-packages.sh"
    process = subprocess.run(["sh", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert f"uv python install {VERSION}" in process.stderr
