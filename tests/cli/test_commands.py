import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sciray.formats.volumes import read_grid, read_volume, write_volume
from sciray.image_metrics import compute_psnr
from sciray.xray import phantom
from sciray.xray.grid import Grid, Volume
from tests.support import scenes
from tests.support.commands import run_sciray

STORED = Path(__file__).parents[1] / "stored/format-3"


def test_inspect_prints_json_and_writes_preview(scan_dir, tmp_path, capsys):
    run_sciray("inspect", scan_dir, "--json", "--preview", tmp_path / "views.png")
    metadata = json.loads(capsys.readouterr().out)
    expected = {"format": "RTK", "views": 20, "detector_pixels": [40, 48], "rotation_axis": [0, 1, 0], "doubts": []}
    assert {name: metadata[name] for name in expected} == expected
    assert (metadata["source_to_axis"], metadata["source_to_detector"]) == pytest.approx((300, 450))
    assert (tmp_path / "views.png").exists()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scan.h5", {"arc": "360 degrees", "source to axis": "300 mm", "pixel size": "9, 9 mm", "views": "12"}),
        ("capture.h5", {"bin width": "32 ps", "wall size": "0.8, 0.8 m"}),
        ("descent", {"camera heights": "1000, 250 m", "focal length": "32, 32 pixels"}),
    ],
)
def test_inspect_prints_units(capsys, name, expected):
    run_sciray("inspect", STORED / name)
    rows = dict(re.findall(r"(?m)^(.+?)  +(.+)$", capsys.readouterr().out))
    assert expected.items() <= rows.items()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("inspect", {"--check": "CT scan", "--bin-ps": "transient capture", "--body": "descent", "--json": ""}),
        (
            "reconstruct",
            {"--arc": "CT scan", "--smoothing": "CT volume", "--bin-ps": "transient capture", "--method": ""},
        ),
    ],
)
def test_help_groups_options_by_instrument(capsys, command, expected):
    with pytest.raises(SystemExit):
        run_sciray(command, "--help")
    titles, title = {}, None
    for line in capsys.readouterr().out.splitlines():  # The boxes are ASCII or Unicode, as the stream allows.
        if heading := re.fullmatch(r"\W*([A-Za-z ]*?) ?options\W*", line):
            title = heading[1]
        elif option := re.match(r". (--\w[\w-]*)", line):
            titles[option[1]] = title
    assert expected.items() <= titles.items()


def test_inspect_imports_no_torch(scan_dir):
    code = "import sys; from sciray.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code, "inspect", scan_dir], capture_output=True, check=True)
    assert b"cone" in result.stdout


@pytest.mark.parametrize("beam", [(), ("--parallel", "--arc", 180)])
def test_simulated_volume_is_reconstructed_in_its_own_frame(tmp_path, beam):
    values = phantom.voxelize_phantom(scenes.GRID, scenes.CPU).values
    grid = Grid(values.shape, np.array([200.0, -40, 75]), scenes.GRID.steps * [[1], [-1.2], [1]])
    write_volume(tmp_path / "ct.mha", Volume(values / 0.02 * 1000 - 1000, grid), "")
    options = "--volume", tmp_path / "ct.mha", "--output-dir", tmp_path / "scan", "--rows", 96, "--columns", 96, *beam
    with pytest.raises(SystemExit, match="--hounsfield"):
        run_sciray("simulate", "ct", *options)
    run_sciray("simulate", "ct", *options, "--hounsfield", "--views", 120)
    run_sciray(
        "reconstruct", tmp_path / "scan", "--output-dir", tmp_path, "--like", tmp_path / "ct.mha", "--format", "mha"
    )
    assert compute_psnr(read_volume(tmp_path / "volume.mha").values, values) > 26


def test_reconstruct_replaces_files_only_with_overwrite(scan_dir, tmp_path):
    (tmp_path / "volume.tif").write_text("mine")
    options = "reconstruct", scan_dir, "--output-dir", tmp_path, "--format", "tiff", "--resolution", 17
    with pytest.raises(SystemExit, match="--overwrite"):
        run_sciray(*options)
    assert (tmp_path / "volume.tif").read_text() == "mine"
    run_sciray(*options, "--overwrite")
    assert max(read_grid(tmp_path / "volume.tif").shape) == 17


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--voxel-size", 1e-4), "2048"), (("--voxel-size", 0), "positive"), (("--like", "absent.mha"), "absent.mha")],
)
def test_reconstruct_rejects_invalid_grid(scan_dir, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        run_sciray("reconstruct", scan_dir, "--output-dir", tmp_path, *options)


def test_ns_export_volume_needs_only_the_run(run, tmp_path):
    shutil.copytree(run.parent, tmp_path / "copy")
    command = shutil.which("ns-export", path=Path(sys.executable).parent) or "ns-export"
    options = "--load-config copy/config.yml --output-dir out --voxel-size 2 --format mha"
    subprocess.run([command, "volume", *options.split()], cwd=tmp_path, check=True)
    volume = read_volume(tmp_path / "out/volume.mha")
    np.testing.assert_allclose(volume.grid.spacing, 2)
    np.testing.assert_allclose(scenes.locate_marker(volume.values, volume.grid), phantom.MARKER.center, atol=1.5)


def test_export_rejects_truncated_checkpoint(run, tmp_path):
    shutil.copytree(run.parent, tmp_path / "copy")
    path = next(tmp_path.rglob("*.ckpt"))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(SystemExit, match="damaged"):
        run_sciray("export", "volume", "--load-config", tmp_path / "copy/config.yml", "--output-dir", tmp_path)


def test_doctor_lists_methods_and_reports_missing_backend(capsys, monkeypatch):
    run_sciray("doctor")
    assert "ghnaf, ghnaf-paper, planetary, planetary-paper, trinlos" in capsys.readouterr().out
    monkeypatch.setattr("drjit.has_backend", lambda kind: False)
    with pytest.raises(SystemExit, match="kernels"):
        run_sciray("doctor")
    assert re.search("the kernels cannot|apt install libllvm", capsys.readouterr().out)


def test_demo_scores_ghnaf_above_fdk(tmp_path, capsys):
    run_sciray("demo", "--output-dir", tmp_path, "--pixels", 32, "--steps", 20)
    psnrs = dict(re.findall(r"(\w+): ([\d.]+) dB, SSIM", capsys.readouterr().out))
    assert float(psnrs["ghnaf"]) > float(psnrs["fdk"]) + 1
    assert len(list(tmp_path.glob("*/slices.png"))) == 1


def test_region_of_large_scan_has_full_resolution(tmp_path, monkeypatch):
    monkeypatch.setattr("sciray.cli.reconstruct._MAX_UNBINNED_PIXEL_COUNT", 0)
    run_sciray(
        "simulate", "ct", "--output-dir", tmp_path, "--views", 90, "--rows", 128, "--columns", 128, "--photons", 0
    )
    run_sciray("reconstruct", tmp_path, "--output-dir", tmp_path / "out", "--format", "nrrd", "--region", 20, 15, 9, 16)
    volume = read_volume(tmp_path / "out/volume.nrrd")
    assert volume.grid.spacing[0] < 1
    assert compute_psnr(volume.values, phantom.voxelize_phantom(volume.grid, scenes.CPU).values) > 30
