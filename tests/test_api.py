import re
import runpy
import sys
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest

import sciray
from sciray import solvers
from sciray.formats.volumes import read_volume
from sciray.instruments import INSTRUMENTS

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "fixture_name", "output_name", "pattern", "expected"),
    [
        ("ct_volume", "scan_dir", "hounsfield.nii.gz", r"(\d+) views", 20),
        ("ct_from_arrays", None, "ball.nii.gz", r"ball: ([\d.]+)", 0.05),
        ("hidden_scene", "capture_dir", "trinlos/depth.tif", r"trinlos: .* ([\d.]+) m from", 0.32),
        ("landing_site", "descent_dir", "maps/dem.tif", r"under (\d) degrees", 5),
    ],
)
def test_documented_example_runs(
    request, tmp_path, monkeypatch, capsys, name, fixture_name, output_name, pattern, expected
):
    inputs = [str(request.getfixturevalue(fixture_name))] if fixture_name else []
    monkeypatch.setattr(sys, "argv", [name, *inputs, str(tmp_path)])
    runpy.run_path(EXAMPLES / f"{name}.py")
    assert float(re.search(pattern, capsys.readouterr().out)[1]) == pytest.approx(expected, rel=0.05)
    assert (tmp_path / output_name).exists()


def test_run_loads_on_any_grid_and_save_does_not_overwrite(run, scan_dir, tmp_path):
    volume, truth = sciray.load(run, like=scan_dir / "truth.mha"), read_volume(scan_dir / "truth.mha")
    assert np.corrcoef(volume.values.ravel(), truth.values.ravel())[0, 1] > 0.95
    assert sciray.load(run.parent, quantity="uncertainty").values.max() < volume.values.max()
    sciray.save(volume, tmp_path / "a.nrrd")
    with pytest.raises(sciray.UserError, match="exists"):
        sciray.save(truth, tmp_path / "a.nrrd")
    np.testing.assert_array_equal(read_volume(tmp_path / "a.nrrd").values, volume.values)


def test_invalid_arguments_are_named(scan_dir, capture_dir):
    scan = sciray.read(scan_dir, every=2)
    assert len(scan.geometry) == 10
    for call, message in (
        (lambda: sciray.read(scan_dir, evry=2), "no option evry"),
        (lambda: sciray.reconstruct(sciray.read(capture_dir), "fdk"), "the methods are trinlos"),
        (lambda: sciray.reconstruct(scan, "ghnaf", settings={"pipeline.model.voxels": 5}), "no setting"),
        (lambda: sciray.reconstruct(scan, "ghnaf", steps=0), "at least 1"),
    ):
        with pytest.raises(sciray.UserError, match=message):
            call()


def test_smoothing_sets_the_weight_of_tv(scan_dir):
    scan = sciray.read(scan_dir, binning=4, calibrate=False)
    weak, strong = (sciray.reconstruct(scan, "tv", smoothing=factor).values for factor in (0.1, 30))
    assert np.abs(np.diff(strong)).sum() < 0.9 * np.abs(np.diff(weak)).sum()


def test_save_rejects_values_that_do_not_match_their_grid(tmp_path):
    stored = Path(__file__).parent / "stored/format-3"
    grid, scene = sciray.Grid((2, 3, 4), np.zeros(3), np.eye(3)), sciray.load(stored / "trinlos")
    dem = sciray.Dem({"dem": np.zeros((3, 2))}, sciray.MapGrid((2, 3), (1, 0, 0, 0, -1, 0), None), None)
    for value, arguments, message in (
        (sciray.Volume(np.zeros((4, 3, 2)), grid), {}, r"values.shape is \(4, 3, 2\), but grid.shape is \(2, 3, 4\)"),
        (replace(scene, depth=scene.depth[1:]), {}, "depth.shape"),
        (dem, {}, r"layers\['dem'\].shape"),
        (scene, {"meaning": "metres"}, "`meaning='metres'` has no effect"),
        (np.zeros((2, 3, 4)), {}, "not ndarray"),
    ):
        with pytest.raises(sciray.UserError, match=message):
            sciray.save(value, tmp_path / "result.mha", **arguments)
    assert not any(tmp_path.iterdir())


def test_method_table_is_consistent():
    registered_names = entry_points(group="nerfstudio.method_configs").names
    for method in solvers.METHODS:
        assert (method.training_name in registered_names) == (method.solve is None)
    default_instruments = [method.instrument for method in solvers.METHODS if method.is_default]
    assert default_instruments == list(INSTRUMENTS.values())
