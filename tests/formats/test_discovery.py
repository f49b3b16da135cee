"""The file that is named is the file that is read, and the manifest accounts for the others."""

import pickle

import h5py
import numpy as np
import pytest
import tifffile

from sciray.cli.main import main
from sciray.errors import UserError
from sciray.formats import metaimage, volumes
from sciray.formats.contact_sheet import write_contact_sheet
from sciray.formats.ct import converted
from sciray.provenance import Provenance, record_provenance
from sciray.reading.inputs import InputOptions, identify_input_kind
from sciray.xray.grid import Grid, Volume
from tests.support import scanners
from tests.support.plain_scans import (
    COUNTS,
    DEGREES,
    FLATS,
    GEOMETRY,
    get_inferences,
    list_unused_names,
    open_raw_scan,
    stack_frames,
    write_images,
    write_settings,
)


def create_volume(values):
    return Volume(values, Grid(values.shape, np.zeros(3), np.eye(3)[::-1]))


def write_unrelated_files(directory):
    """Write unrelated and damaged files, and return their names."""
    h5py.File(directory / "empty.h5", "w").close()
    (directory / "notes.pkl").write_bytes(pickle.dumps({"a": 1}))
    for name in ("zero.h5", "zero.tif", "zero.npz", "zero.pickle", "._walnut.mha"):
        (directory / name).touch()
    write_contact_sheet(directory / "preview.png", [{"view": COUNTS[0]}], 1)
    volumes.write_volume(directory / "volume.tif", create_volume(np.ones((200, *COUNTS.shape[1:]), np.float32)), "")
    record_provenance(directory, ["volume.tif"], Provenance("sciray reconstruct"))
    return {"empty.h5", "notes.pkl", "zero.h5", "zero.tif", "zero.npz", "zero.pickle", "preview.png", "volume.tif"}


def write_rtk_header(directory):
    views = "".join(f"<Projection><GantryAngle>{angle}</GantryAngle></Projection>" for angle in DEGREES)
    (directory / "geometry.xml").write_text(f"<RTKThreeDCircularGeometry>{views}</RTKThreeDCircularGeometry>")


@pytest.mark.parametrize("has_settings", [False, True])
def test_a_named_array_is_read_beside_other_scans(tmp_path, has_settings):
    np.savez(path := tmp_path / "projections.npz", COUNTS)
    names = write_unrelated_files(tmp_path) | {scanners.write_dxchange(tmp_path).name, "other.geom", "angles.txt"}
    (tmp_path / "other.geom").write_text("damaged")
    (tmp_path / "angles.txt").write_text("0\n1\n2")
    options = GEOMETRY | {"arc": 360}
    if has_settings:
        write_settings(tmp_path)
        options = {"arc": 360}
    assert identify_input_kind(path, InputOptions(**options)) == "scan"
    raw_scan = open_raw_scan(path, **options)
    np.testing.assert_array_equal(stack_frames(raw_scan.frames), COUNTS)
    assert raw_scan.manifest.used_files == {"projections": (str(path),)}
    assert list_unused_names(raw_scan) == names


def test_a_named_array_without_geometry_is_not_replaced(tmp_path):
    np.save(path := tmp_path / "projections.npy", COUNTS)
    scanners.write_dxchange(tmp_path)
    with pytest.raises(UserError, match=r"projections\.npy has no geometry"):
        identify_input_kind(path, InputOptions())
    write_settings(tmp_path)
    assert identify_input_kind(path, InputOptions(bin_ps=4, wall_size=1)) == "capture"


def test_a_named_image_selects_only_the_header_that_lists_it(tmp_path):
    header = scanners.write_nikon(tmp_path)
    assert open_raw_scan(tmp_path / "part_0003.tif").manifest.path == str(header)
    tifffile.imwrite(tmp_path / "other.tif", COUNTS)
    with pytest.raises(UserError, match=r"found no CT scan in .*other\.tif"):
        open_raw_scan(tmp_path / "other.tif")


def test_a_named_stack_is_read_with_the_rtk_header(tmp_path):
    write_rtk_header(tmp_path)
    for name, values in (("projections.mha", COUNTS // 2), ("denoised.mha", COUNTS)):
        metaimage.write_volume(tmp_path / name, create_volume(values), "")
    raw_scan = open_raw_scan(tmp_path / "denoised.mha")
    np.testing.assert_array_equal(stack_frames(raw_scan.frames), COUNTS)
    assert (list_unused_names(raw_scan), raw_scan.image_type) == ({"projections.mha"}, None)


@pytest.mark.parametrize("name", ["stack", "rtk", "nikon", "skyscan", "fips", "dxchange"])
def test_unrelated_files_are_listed_as_unused(tmp_path, name):
    if name == "stack":
        tifffile.imwrite(tmp_path / "stack.tif", COUNTS)
        write_settings(tmp_path)
    elif name == "rtk":
        metaimage.write_volume(tmp_path / "walnut.mha", create_volume(COUNTS), "")
        write_rtk_header(tmp_path)
    else:
        scanners.WRITERS[name](tmp_path)
    original = open_raw_scan(tmp_path)
    names = write_unrelated_files(tmp_path)
    assert identify_input_kind(tmp_path, InputOptions()) == "scan"
    raw_scan = open_raw_scan(tmp_path)
    np.testing.assert_array_equal(stack_frames(raw_scan.frames), stack_frames(original.frames))
    assert list_unused_names(raw_scan) - list_unused_names(original) == names
    listed = {path for paths in raw_scan.manifest.used_files.values() for path in paths}
    listed |= {path for paths in raw_scan.manifest.unused_files.values() for path in paths}
    assert set(map(str, tmp_path.glob("*.tif"))) <= listed


def test_unrelated_files_do_not_hide_a_descent(tmp_path):
    write_unrelated_files(tmp_path)
    (tmp_path / "transforms.json").write_text("{}")
    assert identify_input_kind(tmp_path, InputOptions()) == "descent"


def test_an_original_takes_precedence_over_its_converted_scan(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", COUNTS)
    scan = open_raw_scan(write_settings(tmp_path)).load_scan()
    converted.write_scan(tmp_path / "scan.h5", scan)
    record_provenance(tmp_path, ["scan.h5"], Provenance("ns-process-data ct", scan.manifest))
    assert open_raw_scan(tmp_path).manifest.unused_files == {"written by sciray": (str(tmp_path / "scan.h5"),)}
    assert open_raw_scan(tmp_path / "scan.h5").image_type == "line-integral"
    (tmp_path / "scan.toml").unlink()
    assert open_raw_scan(tmp_path, **GEOMETRY, arc=360).manifest.format == "Images"


def test_a_header_opens_without_its_images(tmp_path):
    header = scanners.write_nikon(tmp_path)
    for path in tmp_path.glob("*.tif"):
        path.unlink()
    manifest = open_raw_scan(header).manifest
    assert (manifest.format, manifest.path, manifest.used_files) == ("Nikon", str(header), {})


@pytest.mark.parametrize("name", ["nikon", "skyscan", "fips", "cwi", "plain"])
def test_a_header_in_utf_16(tmp_path, name):
    header = scanners.WRITERS[name](tmp_path)
    expected = open_raw_scan(tmp_path).geometry.compute_projection_matrices()
    header.write_text(header.read_text(), "utf-16")
    np.testing.assert_array_equal(open_raw_scan(tmp_path).geometry.compute_projection_matrices(), expected)


def test_scan_toml_states_the_image_type(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", COUNTS)
    assert open_raw_scan(write_settings(tmp_path, image_type="Line_Integral")).image_type == "line-integral"
    assert open_raw_scan(tmp_path, image_type="counts").image_type == "counts"
    with pytest.raises(UserError, match=r"scan\.toml: `?image_type`? must be 'counts' or"):
        open_raw_scan(write_settings(tmp_path, image_type="raw"))


@pytest.mark.parametrize("entries", [{"arc": 360}, {"arc": None, "step": 15}])
def test_dropping_the_last_view_is_an_inference(tmp_path, entries):
    tifffile.imwrite(tmp_path / "stack.tif", np.concatenate([COUNTS, COUNTS[:1]]))
    raw_scan = open_raw_scan(write_settings(tmp_path, **entries))
    assert get_inferences(raw_scan)["last_view"] == "drop"
    np.testing.assert_allclose(np.degrees(raw_scan.geometry.view_angles), DEGREES)
    assert len(open_raw_scan(tmp_path, last_view="keep").frames) == len(DEGREES) + 1
    stated = open_raw_scan(tmp_path, arc=180, last_view="drop")
    np.testing.assert_allclose(np.degrees(stated.geometry.view_angles), DEGREES / 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arc": 360, "step": 15}, "only one of `arc=360` and `step=15`"),
        ({"source_to_detector": 9}, "`source_to_detector` has no effect on a parallel beam"),
        ({"angle_unit": "radians"}, "`angle_unit` has no effect without a list"),
        ({"air_level": 100}, "`air_level` has no effect beside 3 flat fields"),
        ({"flats": "flat*", "image_type": "line-integral"}, "`flats` has no effect"),
        ({"sweep": 1}, "`sweep` has no effect on .*scan.toml"),
    ],
)
def test_an_option_without_effect_is_rejected(tmp_path, options, message):
    tifffile.imwrite(tmp_path / "stack.tif", COUNTS)
    write_images(tmp_path, "flat{}.tif", FLATS)
    with pytest.raises(UserError, match=message):
        open_raw_scan(write_settings(tmp_path), **options)


def test_a_format_with_its_own_geometry_rejects_the_options(tmp_path):
    with pytest.raises(UserError, match=r"`arc` has no effect on .*part\.xtekct, whose format is Nikon"):
        open_raw_scan(scanners.write_nikon(tmp_path), arc=360)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arc", "360", "--step", "15"], "only one of --arc 360 and --step 15"),
        (["--flats", "white*"], r"--flats 'white\*' matches no image"),
        (["--air-level", "100"], "--air-level has no effect beside 3 flat fields, unless with --flats none"),
        (["--source-to-axis", "70"], "--source-to-axis 70 is a cone beam, which needs --source-to-detector"),
    ],
)
def test_a_command_names_flags_in_the_errors_of_a_reader(tmp_path, flags, message):
    tifffile.imwrite(tmp_path / "stack.tif", COUNTS)
    write_images(tmp_path, "flat{}.tif", FLATS)
    with pytest.raises(SystemExit, match=message):
        main(["inspect", str(write_settings(tmp_path)), *flags])
