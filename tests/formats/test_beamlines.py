"""NXtomo, other NeXus files and Data Exchange, against projections that were computed in closed form."""

import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest

from sciray.errors import UserError
from sciray.xray import diagnostics, phantom
from sciray.xray.geometry import Geometry
from tests.support import scanners, scenes
from tests.support.captures import get_shared_path
from tests.support.plain_scans import get_inferences, open_raw_scan
from tests.support.scanners import (
    AIR_COUNT,
    COLUMN_COUNT,
    DEGREES,
    PITCH,
    ROW_COUNT,
    SOURCE_TO_AXIS,
    SOURCE_TO_DETECTOR,
    TO_NEXUS,
    TRUE_GEOMETRY,
    VIEW_COUNT,
    assert_geometry_equal,
)

CONE = {"source_to_axis": SOURCE_TO_AXIS, "source_to_detector": SOURCE_TO_DETECTOR}
MIDDLE_COLUMN = (COLUMN_COUNT - 1) / 2


def write_nxtomo(directory, images=None, data_sets=None, name="entry0000", **attributes):
    """`data_sets` maps paths to values, or to (values, attributes)."""
    contents = {
        "definition": "NXtomo",
        "instrument/detector/data": scanners.compute_line_integrals() if images is None else images,
        "instrument/detector/image_key": [0] * VIEW_COUNT,
        "instrument/detector/x_pixel_size": (PITCH, {"units": "mm"}),
        "instrument/detector/distance": (SOURCE_TO_DETECTOR - SOURCE_TO_AXIS, {"units": "mm"}),
        "instrument/source/distance": (-SOURCE_TO_AXIS, {"units": "mm"}),
        "sample/rotation_angle": (DEGREES, {"units": "degree"}),
    }
    with h5py.File(directory / "part.nx", "a") as file:
        entry = file.create_group(name)
        entry.attrs.update(attributes)
        for path, content in (contents | (data_sets or {})).items():
            values, data_set_attributes = content if isinstance(content, tuple) else (content, {})
            entry.create_dataset(path, data=values).attrs.update(data_set_attributes)
    return directory / "part.nx"


def assert_frames_show_the_phantom(raw_scan):
    expected = phantom.compute_line_integrals(raw_scan.geometry.apply_transform(TO_NEXUS.T), scenes.CPU).numpy()
    np.testing.assert_allclose([raw_scan.frames[view] for view in range(len(expected))], expected, atol=2e-3)


def build_flip_data_sets(axes):
    """Return rotations of 180 degrees about `axes`, as nxtomo 3.1 writes them."""
    return {
        f"instrument/detector/transformations/r{axis}": (
            180 * (axis in axes),
            {"transformation_type": "rotation", "units": "deg", "vector": vector},
        )
        for axis, vector in zip("xyz", np.eye(3), strict=True)
    }


@pytest.mark.parametrize(
    ("version", "data_sets", "flipped_axes"),
    [
        (2.0, build_flip_data_sets(""), ()),
        (2.0, build_flip_data_sets("y"), (2,)),
        (2.0, build_flip_data_sets("x"), (1,)),
        (2.1, build_flip_data_sets("xy"), (1, 2)),
        (1.4, build_flip_data_sets("z"), (2,)),
        ("1.4", build_flip_data_sets("y"), (1,)),
        (1.1, {"instrument/detector/x_flipped": True, "instrument/detector/y_flipped": False}, (2,)),
        (1.1, {"instrument/detector/y_flipped": True}, (1,)),
    ],
)
def test_nxtomo_flips(tmp_path, version, data_sets, flipped_axes):
    images = np.flip(scanners.compute_line_integrals(), flipped_axes)
    assert_frames_show_the_phantom(open_raw_scan(write_nxtomo(tmp_path, images, data_sets, version=version)))


@pytest.mark.parametrize(
    ("position", "field_of_view", "flips", "expected"),
    [
        (-3, "Full", "", MIDDLE_COLUMN - 3),
        (3, "Full", "y", MIDDLE_COLUMN + 3),
        (0, "Half", "", MIDDLE_COLUMN),
        (24, "Full", "", 24),
        (20, "Half", "", MIDDLE_COLUMN + 20),
        (45, "Half", "", 45),
    ],
)
def test_nxtomo_axis_position(tmp_path, position, field_of_view, flips, expected):
    data_sets = {
        "instrument/detector/x_rotation_axis_pixel_position": position,
        "instrument/detector/field_of_view": field_of_view,
    }
    path = write_nxtomo(tmp_path, data_sets=data_sets | build_flip_data_sets(flips))
    assert diagnostics.compute_axis_pixel(open_raw_scan(path).geometry)[1] == pytest.approx(expected)
    assert diagnostics.compute_axis_pixel(open_raw_scan(path, axis_column=10).geometry)[1] == pytest.approx(10)


def test_nxtomo_sample_pixel_size_is_the_voxel_size(tmp_path):
    data_sets = {
        "instrument/detector/x_pixel_size": (10 * PITCH, {"unit": "mm"}),
        "sample/x_pixel_size": (1000 * PITCH * SOURCE_TO_AXIS / SOURCE_TO_DETECTOR, {"unit": "\N{MICRO SIGN}m"}),
    }
    geometry = open_raw_scan(write_nxtomo(tmp_path, data_sets=data_sets, version=1.5)).geometry
    assert_geometry_equal(geometry, TRUE_GEOMETRY.apply_transform(TO_NEXUS))


def test_nxtomo_distant_source_is_a_parallel_beam(tmp_path):
    data_sets = {"instrument/source/distance": (-145, {"units": "m"}), "sample/x_pixel_size": (0.65, {"units": "um"})}
    raw_scan = open_raw_scan(write_nxtomo(tmp_path, data_sets=data_sets))
    assert (raw_scan.geometry.parallel, get_inferences(raw_scan)["source_to_axis"]) == (True, "0")
    assert raw_scan.geometry.resolution == pytest.approx(0.65e-3)


@pytest.mark.parametrize(("version", "axis_names"), [(2.0, "xyz"), (1.4, "yzx")])
def test_nxtomo_translations_move_the_sample(tmp_path, version, axis_names):
    """With a sample that stays on the axis, each view is the first one of a phantom that is rotated, then moved."""
    translations = np.random.default_rng(0).uniform(-8, 8, (VIEW_COUNT, 3))
    translations[0] = 0
    laboratory = TRUE_GEOMETRY[[0]].apply_transform(TO_NEXUS)
    center, images = np.array([20.0, 5, -10]), []
    for angle, translation in zip(np.radians(DEGREES), translations, strict=True):
        about_y = np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]])
        ball = phantom.Ellipsoid(tuple(about_y @ center + translation), (12, 12, 12), 0.02)
        images.append(phantom.compute_line_integrals(laboratory, scenes.CPU, (ball,)).numpy()[0])
    data_sets = {
        f"sample/{axis}_translation": (0.3 + values / 1000, {"units": "m"})
        for axis, values in zip(axis_names, translations.T, strict=True)
    }
    path = write_nxtomo(tmp_path, images, data_sets, version=version)
    ball = phantom.Ellipsoid(tuple(center), (12, 12, 12), 0.02)
    np.testing.assert_allclose(
        phantom.compute_line_integrals(open_raw_scan(path).geometry, scenes.CPU, (ball,)), images, atol=5e-3
    )
    assert_geometry_equal(open_raw_scan(path, view_shifts="ignore").geometry, TRUE_GEOMETRY.apply_transform(TO_NEXUS))


def test_nxtomo_entry_is_selected_by_option(tmp_path):
    write_nxtomo(tmp_path, 0 * scanners.compute_line_integrals())
    path = write_nxtomo(tmp_path, name="entry0001")
    raw_scan = open_raw_scan(path)
    assert get_inferences(raw_scan)["entry"] == "/entry0000"
    assert raw_scan.manifest.unused_files["another NXtomo entry"] == (f"{path}:/entry0001",)
    assert_frames_show_the_phantom(open_raw_scan(path, entry="entry0001"))


def test_angle_unit_is_inferred_and_can_be_overridden(tmp_path):
    path = write_nxtomo(tmp_path, data_sets={"sample/rotation_angle": np.radians(DEGREES)})
    raw_scan = open_raw_scan(path)
    assert get_inferences(raw_scan)["angle_unit"] == "radians"
    assert_frames_show_the_phantom(raw_scan)
    view_angles = open_raw_scan(path, angle_unit="degrees").geometry.view_angles
    np.testing.assert_allclose(view_angles, np.radians(np.radians(DEGREES)))


def test_listed_sweeps_are_read_whole_unless_one_is_named(tmp_path):
    data_sets = {"sample/rotation_angle": np.tile(DEGREES[:18], 2)}
    path = write_nxtomo(
        tmp_path,
        np.concatenate([0 * scanners.compute_line_integrals()[:18], scanners.compute_line_integrals()[:18]]),
        data_sets,
    )
    assert len(open_raw_scan(path).frames) == 36
    assert_frames_show_the_phantom(open_raw_scan(path, sweep=1))


@pytest.mark.parametrize(
    "options",
    [{"arc": 180}, {"step": 1}, {"air_level": 100}, {"sweep": 1}, {"view_shifts": "ignore"}, {"entry": "absent"}],
)
def test_nxtomo_option_without_effect_is_an_error(tmp_path, options):
    with pytest.raises(UserError, match=next(iter(options)).replace("_", ".")):
        open_raw_scan(scanners.write_nxtomo(tmp_path), **options)


def test_nexus_takes_flat_and_dark_fields_from_their_own_files(tmp_path):
    scanners.write_nexus(tmp_path)
    with h5py.File(tmp_path / "flat_binned.h5", "w") as file:
        file["data"] = scanners.FLAT[::2, ::2]
    scan = open_raw_scan(tmp_path, **CONE).load_scan()
    assert_geometry_equal(scan.geometry, TRUE_GEOMETRY.apply_transform(TO_NEXUS))
    np.testing.assert_allclose(scan.projections, scanners.compute_line_integrals(), atol=2e-3)
    assert scan.manifest.used_files["flat fields"] == (str(tmp_path / "flat_field.h5"),)
    assert (str(tmp_path / "flat_binned.h5"),) in scan.manifest.unused_files.values()
    assert len(open_raw_scan(tmp_path, flats="none").flats) == 0
    assert len(open_raw_scan(tmp_path, flats="dark*").flats) == 1


def test_nexus_files_are_distinguished_by_image_keys(tmp_path):
    scanners.write_nexus(tmp_path)
    with h5py.File((tmp_path / "flat_field.h5").rename(tmp_path / "119648.nxs"), "r+") as file:
        file["entry/instrument/image_key"] = [1, 1]
    assert len(open_raw_scan(tmp_path).flats) == 2


def test_fields_of_other_scans_are_not_used(tmp_path):
    path = scanners.write_nexus(tmp_path)
    with h5py.File(tmp_path / "part_flat.h5", "w") as file:
        file["data"] = scanners.FLAT
    scanners.write_dxchange(tmp_path).rename(tmp_path / "dark chocolate.h5")
    used_files = open_raw_scan(path).manifest.used_files
    assert used_files["flat fields"] == (str(tmp_path / "part_flat.h5"),)
    assert used_files["dark fields"] == (str(tmp_path / "dark_field.h5"),)
    normalized = open_raw_scan(write_nxtomo(tmp_path))
    assert (len(normalized.flats), len(normalized.darks)) == (0, 0)


def test_detector_file_is_not_a_second_scan(tmp_path):
    path = scanners.write_nexus(tmp_path)
    with h5py.File(path, "r+") as file, h5py.File(tmp_path / "pco.hdf", "w") as detector_file:
        file.copy("entry/detector", detector_file)
        del file["entry/detector"]
        file["entry/detector"] = h5py.ExternalLink("pco.hdf", "detector")
    assert open_raw_scan(tmp_path).manifest.used_files["projections"] == (str(tmp_path / "pco.hdf"),)


def test_real_diamond_time_series_needs_no_option():
    raw_scan = open_raw_scan(get_shared_path("real/ct/diamond/i12"))
    inferences = get_inferences(raw_scan)
    assert (inferences["sweep_views"], inferences["step"], inferences["flats"]) == ("181", "1", "flat_field.h5")
    assert (len(raw_scan.frames), len(raw_scan.flats), len(raw_scan.darks)) == (181, 20, 40)
    assert (raw_scan.geometry.parallel, raw_scan.geometry.shape) == (True, (10, 192))


def test_real_diamond_nxtomo():
    raw_scan = open_raw_scan(get_shared_path("real/ct/diamond/tomo_standard.nxs"))
    assert (len(raw_scan.frames), len(raw_scan.flats), len(raw_scan.darks)) == (180, 20, 20)
    np.testing.assert_allclose(np.degrees(raw_scan.geometry.view_angles), np.arange(180))


def write_dxchange(directory, **data_sets):
    with h5py.File(directory / "part.h5", "w") as file:
        file.update(data_sets)
    return directory / "part.h5"


def test_dxchange_placeholder_frames_are_replaced_by_their_levels(tmp_path):
    placeholder = np.zeros((1, ROW_COUNT, COLUMN_COUNT), np.uint16)
    data_sets = {
        "exchange/data": scanners.simulate_counts(AIR_COUNT, 2000),
        "exchange/data_dark": placeholder,
        "exchange/data_white": placeholder,
        "process/acquisition/dark_fields/dark_field_value": [2000],
        "process/acquisition/flat_fields/flat_field_value": [AIR_COUNT + 2000],
        "process/acquisition/rotation/rotation_step": [10],
    }
    scan = open_raw_scan(write_dxchange(tmp_path, **data_sets), **CONE, pixel_size=PITCH).load_scan()
    assert_geometry_equal(scan.geometry, TRUE_GEOMETRY)
    np.testing.assert_allclose(scan.projections, scanners.compute_line_integrals(), atol=2e-3)
    assert len(scan.manifest.unused_files["a placeholder of zeros"]) == 2


def test_dxchange_flat_and_dark_may_be_single_images(tmp_path):
    images = {"data": scanners.simulate_counts(AIR_COUNT * scanners.GAIN, scanners.DARK), "theta": DEGREES}
    images |= {"data_white": scanners.FLAT, "data_dark": scanners.DARK}
    path = write_dxchange(tmp_path, **{f"exchange/{name}": values for name, values in images.items()})
    np.testing.assert_allclose(
        open_raw_scan(path).load_scan().projections, scanners.compute_line_integrals(), atol=2e-3
    )


def test_missing_angles_come_from_the_images_or_the_options(tmp_path):
    geometry = Geometry.circular(np.radians(3 * np.arange(60)), shape=(4, 64), pitch=(3, 2.2), source_distance=None)
    images = phantom.compute_line_integrals(geometry, scenes.CPU).numpy()
    path = write_dxchange(tmp_path, **{"exchange/data": images})
    np.testing.assert_allclose(np.degrees(open_raw_scan(path).geometry.view_angles), 3 * np.arange(60))
    write_dxchange(tmp_path, **{"exchange/data": images[:40]})
    with pytest.raises(UserError, match="Set `arc` or `step`"):
        open_raw_scan(path)
    np.testing.assert_allclose(np.degrees(open_raw_scan(path, arc=120).geometry.view_angles), 3 * np.arange(40))


def test_filter_plugins_are_registered_by_the_reader(tmp_path):
    """In a new interpreter, since writing the file registers them in this one."""
    filters = {"bitshuffle": hdf5plugin.Bitshuffle(), "lz4": hdf5plugin.LZ4(), "blosc": hdf5plugin.Blosc()}
    with h5py.File(tmp_path / "part.h5", "w") as file:
        for name, compression in filters.items():
            file.create_dataset(name, data=np.full((4, 64, 64), 3, np.uint16), **compression)
    program = (
        "import sys; from pathlib import Path; from sciray.formats import hdf5; "
        "print([int(values[()].mean()) for values in hdf5.open_file(Path(sys.argv[1])).values()])"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "part.h5"], text=True)
    assert output.strip() == "[3, 3, 3]"
