"""A missing or broken dependency does not stop other methods, and is reported with its fix."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from sciray.cli.doctor import FORMAT_LIBRARIES
from sciray.cli.main import main
from tests.support.browser import find_script
from tests.support.commands import train_method


def test_help_works_without_llvm_and_format_libraries(scan_dir, tmp_path):
    for name in set(FORMAT_LIBRARIES) - {"cv2"}:  # Nerfstudio itself needs OpenCV.
        (tmp_path / f"{name}.py").write_text("raise ImportError('libbroken.so: cannot open')")
    environment = {
        "PYTHONPATH": str(tmp_path),
        "DRJIT_LIBLLVM_PATH": str(tmp_path / "none.so"),
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run_script(name, *arguments):
        command = [find_script(name), *arguments]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    help_process = run_script("ns-train", "--help")
    assert {"nerfacto", "ghnaf", "planetary"} <= set(help_process.stdout.replace(",", " ").split())
    assert "leaked" not in help_process.stderr
    assert "apt install libllvm" in run_script("sciray", "reconstruct", scan_dir, "--output-dir", tmp_path).stderr


def test_import_error_names_the_library(capture_dir, capsys):
    with mock.patch.dict(sys.modules, h5py=None):
        with pytest.raises(SystemExit, match=r"h5py.*Reinstall"):
            main(["inspect", str(capture_dir)])
        with pytest.raises(SystemExit, match="file formats"):
            main(["doctor"])
    assert "h5py" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_unusable_gpu_is_reported_with_its_fix(scan_dir, tmp_path):
    with mock.patch("torch.cuda.is_available", return_value=True):
        with pytest.raises(SystemExit, match="CUDA_VISIBLE_DEVICES="):
            train_method("ghnaf", scan_dir, tmp_path)
        with pytest.raises(SystemExit, match="CUDA_VISIBLE_DEVICES="):
            main(["reconstruct", str(scan_dir), "--output-dir", str(tmp_path)])
