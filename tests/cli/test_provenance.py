"""What commands print about their inputs, and provenance.json."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import h5py
import numpy as np
import pytest

import sciray
from sciray import checkpoint
from sciray.formats.ct import converted
from sciray.manifest import Manifest
from sciray.provenance import Provenance, read_records, record_provenance
from sciray.summary import TRAINING_FLAG_PREFIX, format_inputs
from tests.support.commands import export_run, run_sciray

STORED = Path(__file__).parents[1] / "stored/format-3"
WARNING = "the result may be mirrored."


def read_document(directory, name="provenance.json"):
    def reject_constant(constant):
        raise ValueError(f"{constant} is not valid JSON")

    return json.loads((directory / name).read_text(), parse_constant=reject_constant)


def get_commands_by_file(directory):
    return {name: record["command"] for record in read_records(directory) for name in record["files"]}


def build_large_manifest(directory):
    manifest = Manifest("Nikon", str(directory / "part.xtekct"))
    manifest = manifest.with_used_files("projections", [directory / f"part_{index:04d}.tif" for index in range(5000)])
    manifest = manifest.with_unused_files("not in the series", [directory / "extra.tif"])
    return manifest.with_inference("image_type", "counts", "16-bit integers")


def test_summary_of_thousands_of_files_is_four_lines():
    assert format_inputs(build_large_manifest(Path("scan")), flag_prefix=TRAINING_FLAG_PREFIX) == [
        "Read: scan/part.xtekct (Nikon)",
        "Read projections: 5000 files, part_0000.tif to part_4999.tif",
        "Inferred image type: counts (16-bit integers). Override: --pipeline.datamanager.dataparser.image-type",
        "Unused: extra.tif (not in the series)",
    ]


def test_reconstruct_prints_and_records_its_inputs(scan_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(scan_dir.parent)
    options = "--like", scan_dir / "truth.mha", "--format", "mha", "--binning", 2, "--no-calibrate"
    run_sciray("reconstruct", scan_dir.name, "--output-dir", tmp_path, *options)
    output, document = capsys.readouterr().out, read_document(tmp_path)
    assert f"Read: {scan_dir.name}/geometry.xml (RTK)" in output
    assert "projections.mha" in output
    assert (document["command"], document["files"]) == ("sciray reconstruct", ["volume.mha"])
    assert document["inputs"]["path"] == str(scan_dir / "geometry.xml")
    assert document["inputs"]["used_files"]["reference"] == [str(scan_dir / "truth.mha")]
    assert not document["inputs"]["unused_files"]
    assert (document["settings"]["method"], document["settings"]["binning"]) == ("fdk", 2)
    assert document["versions"]["torch"] == version("torch")
    assert any("binned 2x2" in note for note in document["corrections"])
    assert document["residuals"]


@pytest.mark.parametrize(
    ("method", "kind", "options"),
    [
        ("ghnaf", "volume", "--resolution 8"),
        ("ghnaf", "projections", "--views 2"),
        ("xgaussian", "gaussians", ""),
        ("trinlos", "depth", ""),
        ("trinlos", "surface", ""),
        ("planetary", "dem", "--resolution 100"),
        ("planetary", "surface", "--cells 8"),
    ],
)
def test_export_of_an_older_run_names_its_checkpoint(tmp_path, capsys, method, kind, options):
    export_run(kind, STORED / method / "config.yml", tmp_path, *options.split())
    (checkpoint_path,) = (STORED / method).glob("*/*.ckpt")
    document = read_document(tmp_path)
    assert f"Read: {checkpoint_path}" in capsys.readouterr().out
    assert (document["command"], document["inputs"]["path"]) == (f"sciray export {kind}", str(checkpoint_path))
    assert {*document["files"], "provenance.json"} == {path.name for path in tmp_path.iterdir()}
    assert document["training"]["versions"] == checkpoint.load_checkpoint(checkpoint_path)["sciray"]["versions"]


def test_exports_into_one_directory_keep_their_records(tmp_path):
    config = STORED / "trinlos/config.yml"
    for kind in ("depth", "surface", "volume"):
        export_run(kind, config, tmp_path)
    (tmp_path / "points.ply").unlink()
    export_run("volume", config, tmp_path, "--overwrite", "--resolution", 4)
    assert get_commands_by_file(tmp_path) == {
        **dict.fromkeys(["depth.tif", "intensity.tif"], "sciray export depth"),
        **dict.fromkeys(["surface.ply", "surface.stl"], "sciray export surface"),
        "volume.nii.gz": "sciray export volume",
    }
    document = read_document(tmp_path)
    assert (document["settings"]["resolution"], len(document["earlier_results"])) == (4, 2)


def test_concurrent_records_are_all_kept(tmp_path):
    def record_file(name):
        (tmp_path / name).touch()
        record_provenance(tmp_path, [name], Provenance(name, settings={"level": float("nan")}))

    names = list("abcdefgh")
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(record_file, names))
    assert get_commands_by_file(tmp_path) == {name: name for name in names}


@pytest.mark.parametrize("content", [b'{"author": "me"}', b"[1]", b"\xff not JSON", b"", b'"text"'])
def test_unrelated_provenance_file_is_kept(tmp_path, content):
    (tmp_path / "provenance.json").write_bytes(content)
    for name in ("first", "second"):
        (tmp_path / name).touch()
        record_provenance(tmp_path, [name], Provenance(name))
    assert (tmp_path / "provenance.json").read_bytes() == content
    document = read_document(tmp_path, "provenance-2.json")
    assert (document["command"], document["earlier_results"][0]["command"]) == ("second", "first")


@pytest.fixture
def _without_consistency_check(monkeypatch):
    monkeypatch.setattr("sciray.xray.consistency.check_scan", lambda scan, **_: scan)


@pytest.mark.usefixtures("_without_consistency_check")
@pytest.mark.parametrize(("kind", "name"), [("ct", "scan.h5"), ("nlos", "capture.h5")])
def test_converting_twice_keeps_notes_and_manifest(tmp_path, capsys, kind, name):
    manifest = build_large_manifest(tmp_path)
    sciray.save(replace(sciray.read(STORED / name), notes=(WARNING,), manifest=manifest), tmp_path / "first" / name)
    run_sciray("process", kind, "--data", tmp_path / "first", "--output-dir", tmp_path / "second")
    output, measurement = capsys.readouterr().out, sciray.read(tmp_path / "second")
    assert output.count(WARNING) == measurement.notes.count(WARNING) == 1
    assert "part.xtekct (Nikon)" in output
    assert measurement.manifest.source.path == str(tmp_path / "first" / name)
    assert measurement.manifest.source.source == manifest
    assert WARNING in read_document(tmp_path / "second")["corrections"]


@pytest.mark.parametrize(("stored", "expected"), [(np.empty(0), ()), ("", ()), ("a\nb", ("a", "b")), (None, ())])
def test_notes_of_older_converted_files(tmp_path, stored, expected):
    with h5py.File(shutil.copy(STORED / "scan.h5", tmp_path), "r+") as file:
        del file.attrs["notes"]
        file.attrs.update({} if stored is None else {"notes": stored})
    assert converted.read_record(tmp_path / "scan.h5").notes == expected


@pytest.mark.usefixtures("_without_consistency_check")
def test_export_records_notes_of_a_converted_scan(scan_dir, tmp_path, capsys):
    scan = replace(sciray.read(scan_dir, every=2, binning=2), notes=(WARNING,))
    settings = {"pipeline.model.discrepancy": "off", "pipeline.model.max-voxels": 20_000}
    volume = sciray.reconstruct(scan, "ghnaf", steps=1, settings=settings, output_dir=tmp_path)
    (config,) = tmp_path.rglob("config.yml")
    capsys.readouterr()
    document = read_document(export_run("volume", config, tmp_path / "export", "--resolution", 8))
    assert WARNING in capsys.readouterr().out
    assert document["corrections"].count(WARNING) == 1
    assert document["training"]["command"] == "ns-train ghnaf"
    original = document["inputs"]["source"]["source"]
    assert (original["path"], original["options"]) == (str(scan_dir / "geometry.xml"), {"every": 2, "binning": 2})
    assert WARNING in volume.provenance.notes


@pytest.mark.usefixtures("_without_consistency_check")
def test_saved_result_records_its_reconstruction(scan_dir, tmp_path):
    volume = sciray.reconstruct(sciray.read(scan_dir, binning=2), "fdk")
    sciray.save(replace(volume, values=2 * volume.values), tmp_path / "double.mha")
    document = read_document(tmp_path)
    assert (document["command"], document["settings"]["method"]) == ("sciray.reconstruct", "fdk")
    assert (document["inputs"]["path"], document["inputs"]["options"]) == (
        str(scan_dir / "geometry.xml"),
        {"binning": 2},
    )
    sciray.save(sciray.Volume(volume.values, volume.grid), tmp_path / "double.mha", overwrite=True)
    assert get_commands_by_file(tmp_path) == {"double.mha": "sciray.save"}


def test_simulation_names_the_volume_that_it_reads(scan_dir, tmp_path, capsys):
    options = "--views", 2, "--rows", 8, "--columns", 8
    run_sciray("simulate", "ct", "--volume", scan_dir / "truth.mha", "--output-dir", tmp_path, *options)
    assert "Override: --hounsfield" in capsys.readouterr().out
    assert read_document(tmp_path)["inputs"]["path"] == str(scan_dir / "truth.mha")


@pytest.mark.parametrize(("name", "file_name"), [("capture.h5", "capture.h5"), ("descent", "descent/transforms.json")])
def test_inspect_names_the_file_that_it_reads(capsys, name, file_name):
    run_sciray("inspect", STORED / name)
    assert capsys.readouterr().out.startswith(f"Read: {STORED / file_name} (")
    run_sciray("inspect", STORED / name, "--json")
    metadata = json.loads(capsys.readouterr().out)
    assert metadata["file"] == metadata["inputs"]["path"] == str(STORED / file_name)


def test_inspect_reports_coverage_of_an_offset_short_scan(tmp_path, capsys):
    """Over 180 degrees of parallel beam, lines are complete only within the short side of the detector."""
    options = "--parallel --arc 180 --views 60 --rows 4 --columns 40 --pixel-size 4 --detector-offset 10"
    run_sciray("simulate", "ct", "--output-dir", tmp_path, *options.split())
    capsys.readouterr()
    run_sciray("inspect", tmp_path, "--json", "--no-calibrate")
    metadata = json.loads(capsys.readouterr().out)
    assert metadata["covered_diameter"] == pytest.approx(2 * 10 * 4, rel=0.05)
    assert metadata["covered_fraction"] < 0.5
    assert metadata["inputs"]["used_files"]["projections"] == [str(tmp_path / "projections.mha")]


def test_inspect_check_reads_all_views_and_fails_on_a_mismatch(tmp_path, capsys, monkeypatch):
    def report_mismatch(scan, allows_mismatch, **_):
        if not allows_mismatch:
            raise sciray.UserError(f"{len(scan.geometry)} views contradict the geometry. Set `allow_mismatch`.")
        return replace(scan, manifest=scan.manifest.with_residuals(rms=0.5))

    monkeypatch.setattr("sciray.xray.consistency.check_scan", report_mismatch)
    run_sciray("simulate", "ct", "--output-dir", tmp_path, "--views", 100, "--rows", 8, "--columns", 16)
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"100 views contradict the geometry\. Set --allow-mismatch"):
        run_sciray("inspect", tmp_path, "--check", "--json")
    assert "100 views contradict" in json.loads(capsys.readouterr().out)["doubts"][-1]
    run_sciray("inspect", tmp_path, "--check", "--allow-mismatch")
    assert "Residuals: rms 0.5" in capsys.readouterr().out
