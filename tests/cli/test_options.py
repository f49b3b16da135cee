"""An option either has an effect or is an error."""

import logging
import shlex
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch

import sciray
from sciray.cli.main import main
from sciray.console import show_log_records
from sciray.errors import exit_on_user_error, wrap_read_errors
from sciray.formats.ct import converted
from sciray.instruments import NLOS
from sciray.options import convert_option, name_flags, name_flags_in_errors
from sciray.reading.scans import ScanOptions

STORED = Path(__file__).parents[1] / "stored/format-3"
PATHS = {
    "SCAN": STORED / "scan.h5",
    "CAPTURE": STORED / "capture.h5",
    "DESCENT": STORED / "descent",
    **{method.upper(): STORED / method / "config.yml" for method in ("ghnaf", "trinlos", "planetary")},
}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect SCAN --bin-ps 32", "--bin-ps has no effect .* a CT scan"),
        ("inspect SCAN --body mars --altitude 5", "--body, --altitude have no effect"),
        ("inspect SCAN --overwrite", "--overwrite has no effect without --preview"),
        ("inspect SCAN --allow-mismatch", "--allow-mismatch has no effect without --check"),
        ("inspect SCAN --binning 0", "--binning must be"),
        ("inspect CAPTURE --every 2", "--every has no effect .* a transient capture"),
        ("inspect CAPTURE --no-calibrate", "--no-calibrate has no effect"),
        ("inspect CAPTURE --image-type counts", "--image-type has no effect"),
        ("inspect CAPTURE --pixel-size 0.1", "--pixel-size has no effect"),
        ("inspect CAPTURE --check", "--check has no effect"),
        ("inspect DESCENT --binning 2", "--binning has no effect .* a descent"),
        ("inspect DESCENT --time-zero direct", "--time-zero has no effect"),
        ("reconstruct SCAN --smoothing 1", "--smoothing has no effect with fdk"),
        ("reconstruct SCAN --method tv --smoothing 0", "--smoothing must be a positive"),
        ("reconstruct SCAN --wall-size 1", "--wall-size has no effect"),
        ("reconstruct CAPTURE --method lct --smoothing 2", "--smoothing has no effect with lct"),
        ("reconstruct CAPTURE --smoothing 2", "--smoothing has no effect with trinlos"),
        ("reconstruct CAPTURE --format nifti", "--format has no effect"),
        ("reconstruct CAPTURE --resolution 8 --water 0.02", "--resolution, --water have no effect"),
        ("reconstruct CAPTURE --binning 2", "--binning has no effect"),
        ("reconstruct DESCENT", "ns-train planetary"),
        ("simulate ct --hounsfield", "--hounsfield has no effect without --volume"),
        ("simulate ct --parallel --magnification 1.5", "--magnification has no effect"),
        ("simulate ct --parallel --source-distance 500", "--source-distance has no effect"),
        ("simulate ct --photons 0 --seed 1", "--seed has no effect"),
        ("simulate nlos --text A --photons 0 --seed 1", "--seed has no effect"),
        ("simulate nlos --size 0", "--size must be"),
        ("simulate nlos --depth 0", "--depth must be"),
        ("simulate descent --dem dem.tif --body moon", "--body has no effect with --dem"),
        ("simulate descent --dem dem.tif --latitude 0 --longitude 0", "--latitude, --longitude have no effect"),
        ("simulate descent --field-of-view 0", "--field-of-view must be"),
        ("simulate descent --top 0", "--top"),
        ("simulate descent --bottom 0", "--bottom must be"),
        ("demo --steps 0", "--steps must be at least 1"),
        ("demo --pixels 0", "--pixels must be at least 1"),
        ("export volume --load-config TRINLOS --water 0.02", "--water"),
        ("export volume --load-config PLANETARY", "a terrain has no volume"),
        ("export dem --load-config GHNAF", "for runs on a descent, .* is a run on a CT scan"),
        ("export dem --load-config PLANETARY --like dem.tif --radius 5", "--radius has no effect with --like"),
        ("export surface --load-config TRINLOS --level 0.5", "--level"),
        ("export surface --load-config TRINLOS --cells 16", "--cells"),
        ("export surface --load-config PLANETARY --level 0.5", "--level"),
        ("export projections --load-config GHNAF --mm-per-unit 2", "--mm-per-unit"),
    ],
)
def test_command_rejects_option_without_effect(tmp_path, command, message):
    arguments = [str(PATHS.get(word, word)) for word in shlex.split(command)]
    with pytest.raises(SystemExit, match=message):
        main(arguments + ([] if arguments[0] == "inspect" else ["--output-dir", str(tmp_path)]))
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def measurements():
    scan = converted.read_record(PATHS["SCAN"]).load_scan()
    return {"SCAN": scan} | {name: sciray.read(PATHS[name]) for name in ("CAPTURE", "DESCENT")}


@pytest.mark.parametrize(
    ("name", "method", "arguments", "message"),
    [
        ("SCAN", "fdk", {"steps": 5}, "`steps` has no effect with fdk"),
        ("SCAN", "tv", {"settings": {"pipeline.model.max-voxels": 5}}, "`settings` has no effect with tv"),
        ("SCAN", "fdk", {"output_dir": "runs"}, "`output_dir` has no effect"),
        ("SCAN", "fdk", {"smoothing": 2}, "`smoothing` has no effect with fdk"),
        ("SCAN", "ghnaf", {"smoothing": 2}, "`smoothing` has no effect with ghnaf"),
        ("SCAN", "tv", {"smoothing": -1}, "`smoothing` must be a positive"),
        ("SCAN", "ghnaf", {"steps": "5"}, "`steps` must be an integer"),
        ("SCAN", "ghnaf", {"like": (8, 8, 8)}, "`like` must be a Grid"),
        ("CAPTURE", "lct", {"like": "volume.mha"}, "`like` has no effect"),
        ("CAPTURE", "trinlos", {"steps": 5}, "`steps` has no effect with trinlos"),
        ("CAPTURE", "trinlos-adapted", {"like": "volume.mha"}, "`like` has no effect"),
        ("DESCENT", "planetary", {"like": sciray.Grid((1, 1, 1), np.zeros(3), np.eye(3))}, "`like` must be a MapGrid"),
    ],
)
def test_reconstruct_rejects_argument_without_effect(measurements, name, method, arguments, message):
    with pytest.raises(sciray.UserError, match=message):
        sciray.reconstruct(measurements[name], method, **arguments)


@pytest.mark.parametrize(
    ("function", "name", "arguments", "message"),
    [
        (sciray.read, "SCAN", {"image_type": "count"}, "`image_type` must be 'counts' or .* not 'count'"),
        (sciray.read, "SCAN", {"every": "2"}, "`every` must be an integer, not '2'"),
        (sciray.read, "SCAN", {"every": 1.5}, "`every` must be an integer"),
        (sciray.read, "SCAN", {"calibrate": "False"}, "`calibrate` must be True or False"),
        (sciray.read, "SCAN", {"bin_ps": 32}, "`bin_ps` has no effect"),
        (sciray.read, "CAPTURE", {"spot": (1, 2, 3)}, "`spot` must be a sequence of 2 values"),
        (sciray.read, "CAPTURE", {"binning": 2}, "`binning` has no effect"),
        (sciray.read, "DESCENT", {"body": "venus"}, "`body` must be 'moon' or"),
        (sciray.load, "TRINLOS", {"like": "volume.mha"}, "`like` has no effect"),
        (sciray.load, "PLANETARY", {"quantity": "uncertainty"}, "`quantity` has no effect"),
    ],
)
def test_read_and_load_reject_invalid_argument(function, name, arguments, message):
    with pytest.raises(sciray.UserError, match=message):
        function(PATHS[name], **arguments)


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (np.int64(3), int | None, 3),
        (3, float | Literal["direct"] | None, 3.0),
        ("direct", float | Literal["direct"] | None, "direct"),
        (np.array([1, 2]), tuple[float, float] | None, (1.0, 2.0)),
        ([1, 2, 3], tuple[int, ...], (1, 2, 3)),
        ("table.csv", Path | None, Path("table.csv")),
        (None, Path | None, None),
    ],
)
def test_convert_option_accepts_equivalent_types(value, annotation, expected):
    converted = convert_option("option", value, annotation)
    assert (converted, type(converted)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "flag_prefix", "expected"),
    [
        ("Give `arc` or `image_type`.", "--", "Give --arc or --image-type."),
        ("`arc=360`, `flats='none'`, `images='proj*'`", "--", "--arc 360, --flats none, --images 'proj*'"),
        ("`image_type=line-integral`, `exclude_views=(1, 2)`", "--", "--image-type line-integral, --exclude-views 1 2"),
        ("`calibrate=False`, `allow_mismatch=True`", "--", "--no-calibrate, --allow-mismatch"),
        ("`calibrate=False`, `every`", "--parser.", "--parser.calibrate False, --parser.every"),
        ("`sweep.first_view=0`", "--model.", "--model.sweep.first-view 0"),
        ("image_type/a.tif: every view lacks 'pixel_size'. Train `xgaussian`.", "--", None),
    ],
)
def test_name_flags_converts_only_marked_fields(text, flag_prefix, expected):
    assert name_flags(text, ScanOptions, flag_prefix) == (expected or text)


def test_nested_blocks_name_flags_in_errors_and_log_records(capsys):
    logger, text = logging.getLogger("sciray.example"), "Give `arc` or `bin_ps`."

    def log_and_raise():
        logger.debug("hidden")
        logger.info(text)
        raise sciray.UserError(text)

    with (
        pytest.raises(sciray.UserError) as raised,
        show_log_records(),
        show_log_records(),
        name_flags_in_errors(ScanOptions, "--scan."),
        name_flags_in_errors(NLOS.options_type),
    ):
        log_and_raise()
    logger.info("outside a command")
    assert capsys.readouterr().out == f"{raised.value}\n" == "Give --scan.arc or --bin-ps.\n"


def raise_wrapped_drjit_failure():
    cause = RuntimeError("jit_malloc(): out of memory! Could not allocate 8589934592 bytes (backend=LLVM, shared=0).")
    raise RuntimeError("drjit.eval(): error encountered while processing an argument") from cause


def raise_cuda_failure():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.")


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(2**60, np.uint8),
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        raise_cuda_failure,
        raise_wrapped_drjit_failure,
    ],
)
def test_allocation_failure_is_reported_as_such(allocate):
    message = r"error: out of memory \(.+\)\. Reduce"
    with pytest.raises(SystemExit, match=message), exit_on_user_error(), wrap_read_errors(Path("scan.h5"), "scan"):
        allocate()


def test_other_runtime_errors_keep_their_traceback():
    with pytest.raises(RuntimeError, match="shape"), exit_on_user_error():
        torch.zeros(3).reshape(2)
