"""The header fields of scanner formats, against projections that were computed in closed form."""

import pickle
from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest
from scipy.io import savemat
from skimage.filters import threshold_otsu

from sciray import checkpoint
from sciray.cli.export_xray import ExportProjections
from sciray.errors import UserError
from sciray.formats.ct import converted, rtk
from sciray.reading.scans import find_scan
from sciray.xray import diagnostics, phantom
from sciray.xray.fdk import reconstruct_fdk
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.result import XrayResult
from sciray.xray.scan import Scan
from tests.support import scanners, scenes
from tests.support.captures import get_shared_path
from tests.support.plain_scans import get_inferences, open_raw_scan
from tests.support.scanners import (
    CLOCKWISE_ORDER,
    COLUMN_COUNT,
    DEGREES,
    PITCH,
    ROW_COUNT,
    SOURCE_TO_AXIS,
    SOURCE_TO_DETECTOR,
    TO_NIKON,
    TRUE_GEOMETRY,
    VIEW_COUNT,
    assert_geometry_equal,
)

SOURCE_ON_MINUS_Y = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("write", "frame", "order"),
    [
        (scanners.write_waygate, np.eye(3), CLOCKWISE_ORDER),
        (scanners.write_zeiss, SOURCE_ON_MINUS_Y, np.arange(VIEW_COUNT)),
        (scanners.write_heltomo, SOURCE_ON_MINUS_Y, CLOCKWISE_ORDER),
    ],
)
def test_format_gives_the_simulated_scan_without_calibration(tmp_path, write, frame, order):
    write(tmp_path)
    scan = open_raw_scan(tmp_path).load_scan()
    assert_geometry_equal(scan.geometry, TRUE_GEOMETRY[order].apply_transform(frame))
    np.testing.assert_allclose(scan.projections, scanners.compute_line_integrals()[order], atol=2e-3)
    assert scan.manifest.used_files["projections"]


@pytest.mark.parametrize("write", [scanners.write_nikon, scanners.write_skyscan, scanners.write_waygate])
def test_utf16_header_gives_the_same_geometry(tmp_path, write):
    path = write(tmp_path)
    expected = open_raw_scan(path).geometry
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert_geometry_equal(open_raw_scan(tmp_path).geometry, expected)


@pytest.mark.parametrize("step", [10, -10])
@pytest.mark.parametrize("wraps", [False, True])
def test_nikon_ang_file_takes_direction_and_start_from_the_header(tmp_path, step, wraps):
    path = scanners.write_nikon(tmp_path, AngularStep=step)
    measured = DEGREES + np.sin(np.arange(VIEW_COUNT))
    listed = (5.7 - measured) % 360 if wraps else 355.7 - measured
    lines = (f"{number}:\t{angle:010.6f}" for number, angle in enumerate(listed, 1))
    (tmp_path / "part.ang").write_text("\n".join(["Proj\tAngle(deg)", *lines]))
    for options, degrees in (({}, measured), ({"angle_source": "nominal"}, DEGREES)):
        expected = Geometry(
            *scanners.compute_view_vectors(np.sign(step) * degrees), (ROW_COUNT, COLUMN_COUNT)
        ).apply_transform(TO_NIKON)
        assert_geometry_equal(open_raw_scan(path, **options).geometry, expected)
    assert open_raw_scan(path).manifest.used_files["angles"] == (str(tmp_path / "part.ang"),)


@pytest.mark.parametrize("direction", ["CC", "CW"])
def test_skyscan_direction_is_an_inference_with_an_option(tmp_path, direction):
    path = scanners.write_skyscan(tmp_path, **{"Rotation Direction": direction})
    raw_scan = open_raw_scan(path)
    assert get_inferences(raw_scan)["rotation_direction"] == "clockwise"
    assert_geometry_equal(raw_scan.geometry, TRUE_GEOMETRY[CLOCKWISE_ORDER])
    raw_scan = open_raw_scan(path, rotation_direction="anticlockwise")
    assert "rotation_direction" not in get_inferences(raw_scan)
    assert_geometry_equal(raw_scan.geometry, TRUE_GEOMETRY)


def test_waygate_central_ray_and_measured_angles(tmp_path):
    path = scanners.write_waygate(tmp_path, cx=20, cy=12, CalibValue=-1.5)
    measured = DEGREES + np.sin(np.arange(VIEW_COUNT))
    lines = (f"{number}\t{angle:.6f}\t2026-01-05 10:00:00" for number, angle in enumerate(measured, 1))
    (tmp_path / "part.pcp").write_text("\n".join(["datos|x 2", "ImgNr\tRotPos\tTime", *lines]))
    geometry = open_raw_scan(path).geometry
    pixel = geometry.compute_projection_matrices()[0, :, 3]
    assert pixel[:2] / pixel[2] == pytest.approx([12, 18.5])
    np.testing.assert_allclose(geometry.sources, scanners.compute_view_vectors(-measured)[0], atol=1e-4)
    (tmp_path / "part.pcp").write_text("ImgNr\tRotPos\n1\t0")
    with pytest.raises(UserError, match=r"part\.pcp has no RotPos for image 2 of 36"):
        open_raw_scan(path)


def test_waygate_planar_scan_is_rejected(tmp_path):
    with pytest.raises(UserError, match="Tilt is 45"):
        open_raw_scan(scanners.write_waygate(tmp_path, Tilt=45))


def test_zeiss_shifts_align_the_stored_images(tmp_path):
    """Rolling the stored arrays by the shifts, as CIL's reader does, must give the aligned images."""
    x_shifts, y_shifts = np.random.default_rng(0).integers(-2, 3, (2, VIEW_COUNT))
    stored_images = [
        np.roll(image[::-1], (-y, -x - 1), (0, 1))[::-1]
        for image, x, y in zip(scanners.simulate_counts(), x_shifts, y_shifts, strict=True)
    ]
    changes = {"Alignment/X-Shifts": np.float32(x_shifts), "Alignment/Y-Shifts": np.float32(y_shifts)}
    path = scanners.write_zeiss(tmp_path, stored_images, changes | {"ReconSettings/CenterShift": np.float32(1)})
    raw_scan = open_raw_scan(path)
    expected = phantom.compute_line_integrals(
        raw_scan.geometry.apply_transform(SOURCE_ON_MINUS_Y.T), scenes.CPU
    ).numpy()
    actual = -np.log(np.array([raw_scan.frames[view] for view in range(VIEW_COUNT)]) / scanners.AIR_COUNT)
    np.testing.assert_allclose(actual[:, 3:-3, 3:-3], expected[:, 3:-3, 3:-3], atol=5e-3)
    unshifted = open_raw_scan(path, view_shifts="ignore").geometry
    assert diagnostics.compute_axis_pixel(unshifted)[1] == pytest.approx((COLUMN_COUNT - 1) / 2 - 1)


def test_zeiss_aborted_scan_with_several_references(tmp_path):
    changes = {f"MultiReferenceData/Image{number}": scanners.FLAT[::-1] for number in (1, 2, 3)}
    changes |= {"MultiReferenceData/DataType": np.int32(5), "ReferenceData/Image": None}
    raw_scan = open_raw_scan(scanners.write_zeiss(tmp_path, changes=changes | {"ImageInfo/ImagesTaken": np.int32(30)}))
    assert (len(raw_scan.frames), len(raw_scan.flats)) == (30, 3)
    np.testing.assert_array_equal(raw_scan.flats[2], scanners.FLAT)
    assert "30 of 36" in raw_scan.notes[0]


@pytest.mark.parametrize("byte_count", [0, 100, 5000, 200_000])
def test_truncated_zeiss_file_is_named(tmp_path, byte_count):
    path = scanners.write_zeiss(tmp_path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"part\.txrm"):
        open_raw_scan(path)


def test_real_zeiss_file():
    raw_scan = open_raw_scan(get_shared_path("real/ct/zeiss"))
    geometry = raw_scan.geometry
    assert (len(geometry), geometry.shape, geometry.parallel) == (7, (256, 256), True)
    assert geometry.resolution == pytest.approx(0.15578948e-3)
    np.testing.assert_allclose(np.degrees(geometry.view_angles), np.arange(-45, 46, 15), atol=0.02)
    assert raw_scan.frames[6].max() == 416


def test_heltomo_struct_in_a_version_7_3_file(tmp_path):
    struct = scanners.build_heltomo_struct("2d")
    savemat(tmp_path / "old.mat", {"CtDataFull": struct})
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as file:
        file["CtDataFull/sinogram"] = struct["sinogram"].T
        for name, value in struct["parameters"].items():
            is_text = isinstance(value, str)
            values = np.array([list(map(ord, value))], np.uint16) if is_text else np.atleast_2d(value)
            data_set = file.create_dataset(f"CtDataFull/parameters/{name}", data=values.T)
            data_set.attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")
    old, new = (open_raw_scan(tmp_path / name) for name in ("old.mat", "new.mat"))
    assert_geometry_equal(new.geometry, old.geometry)
    np.testing.assert_array_equal(new.frames[3], struct["sinogram"][3:4])


def test_other_mat_files_are_not_scans(tmp_path):
    savemat(tmp_path / "capture.mat", {"rect_data": np.ones((4, 4, 8)), "width": 0.5})
    (tmp_path / "damaged.mat").write_bytes(b"MATLAB" * 50)
    assert find_scan(tmp_path) is None


def test_real_htc2022_reconstruction_overlays_its_mask():
    scan = open_raw_scan(get_shared_path("real/ct/htc2022/htc2022_02a_limited.mat")).load_scan()
    mask_path = get_shared_path("real/ct/htc2022/htc2022_02a_recon_fbp_seg.png")
    mask = cv2.imread(str(mask_path), cv2.IMREAD_GRAYSCALE)[2::4, 2::4]
    pixel_size = 4 * 0.14832
    grid = Grid(
        (1, 128, 128),
        pixel_size * np.array([-63.5, 63.5, 0]),
        pixel_size * np.array([[0, 0, 1], [0, -1, 0], [1, 0, 0]]),
    )
    image = reconstruct_fdk(scan, grid, scenes.CPU).values[0].clip(0)
    # The seven other orientations reach at most 0.41.
    assert np.corrcoef((image > threshold_otsu(image)).ravel(), mask.ravel())[0, 1] > 0.55


def test_naf_pixel_size_is_height_then_width(tmp_path):
    views = {"angles": np.radians(DEGREES), "projections": scanners.compute_line_integrals()}
    (tmp_path / "a.pickle").write_bytes(pickle.dumps({"DSO": 3, "DSD": 4, "dDetector": [0.5, 2], "train": views}))
    geometry = open_raw_scan(tmp_path).geometry
    assert np.linalg.norm([geometry.row_steps[0], geometry.column_steps[0]], axis=1) == pytest.approx([0.5, 2])


def write_rtk(directory, source_distance=SOURCE_TO_AXIS):
    geometry = Geometry.circular(
        np.radians(DEGREES),
        shape=(ROW_COUNT, COLUMN_COUNT),
        pitch=(PITCH, PITCH),
        source_distance=source_distance,
        detector_distance=SOURCE_TO_DETECTOR - SOURCE_TO_AXIS,
    )
    rtk.write_scan(directory, Scan(scanners.compute_line_integrals(), geometry))
    return directory / "geometry.xml"


def test_rtk_angle_is_the_gantry_angle(tmp_path):
    path = write_rtk(tmp_path)
    expected = open_raw_scan(path).geometry
    path.write_text(path.read_text().replace("GantryAngle", "Angle"))
    assert_geometry_equal(open_raw_scan(path).geometry, expected)


@pytest.mark.parametrize(
    ("source_distance", "magnification"), [(SOURCE_TO_AXIS, SOURCE_TO_DETECTOR / SOURCE_TO_AXIS), (None, 1)]
)
def test_rtk_pixels_behind_the_jaws_are_excluded(tmp_path, source_distance, magnification):
    path = write_rtk(tmp_path, source_distance)
    jaws = {"UInf": 20, "USup": 31, "VInf": 10, "VSup": "1.79769313486232e+308"}
    elements = "".join(f"<Collimation{name}>{value}</Collimation{name}>" for name, value in jaws.items())
    path.write_text(path.read_text().replace("<Projection>", elements + "<Projection>", 1))
    v, u = ((np.arange(count) - (count - 1) / 2) * PITCH / magnification for count in (ROW_COUNT, COLUMN_COUNT))
    expected = np.where(np.outer(v > -10, (u > -20) & (u < 31)), scanners.compute_line_integrals()[7], np.nan)
    np.testing.assert_array_equal(open_raw_scan(path).frames[7], expected)


def test_rtk_stack_is_selected_by_option_and_exports_are_skipped(tmp_path):
    path = write_rtk(tmp_path)
    stack = (tmp_path / "projections.mha").rename(tmp_path / "walnut.mha")
    for name in ("volume.mha", "._walnut.mha"):
        (tmp_path / name).write_bytes(b"not a stack")
    assert open_raw_scan(path).manifest.used_files["projections"] == (str(stack),)
    (other := tmp_path / "noisy [1].mha").write_bytes(stack.read_bytes())
    with pytest.raises(UserError, match="`images`"):
        open_raw_scan(path)
    assert open_raw_scan(path, images=other.name).manifest.used_files["projections"] == (str(other),)


def compute_exported_geometry(geometry, *degrees):
    result = XrayResult(None, None, geometry, "mm", None, 1.0)
    return ExportProjections(load_config=None, output_dir=None, angles=degrees)._build_geometry(result)


@pytest.mark.parametrize(
    ("write", "first_angle"),
    [
        (scanners.write_nikon, 180),
        (scanners.write_skyscan, 0),
        (scanners.write_fips, 0),
        (scanners.write_nxtomo, 0),
        (scanners.write_dxchange, 0),
        (scanners.write_plain, 0),
        (scanners.write_waygate, 0),
        (scanners.write_zeiss, 0),
        (scanners.write_heltomo, 0),
        (scanners.write_nexus, 0),
        (write_rtk, 0),
    ],
)
def test_exported_angles_are_counted_as_in_the_scan(tmp_path, write, first_angle):
    geometry = open_raw_scan(write(tmp_path)).geometry
    exported = compute_exported_geometry(geometry[3::2], first_angle + 60, first_angle - 20)
    assert_geometry_equal(exported, geometry[[6, 34]])


def test_view_angles_survive_conversion_reversal_and_checkpoints(tmp_path):
    scan = open_raw_scan(scanners.write_nikon(tmp_path)).load_scan()
    converted.write_scan(tmp_path / "scan.h5", scan)
    geometry = open_raw_scan(tmp_path / "scan.h5").geometry
    geometry = checkpoint.unpack_record(checkpoint.pack_record(geometry))
    assert_geometry_equal(compute_exported_geometry(geometry, 240), scan.geometry[[6]])
    reversed_geometry = replace(geometry[CLOCKWISE_ORDER], view_angles=geometry.view_angles)
    assert_geometry_equal(compute_exported_geometry(reversed_geometry, 240), reversed_geometry[[6]])


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (scanners.write_nikon, {"angle_source": "measured"}),
        (scanners.write_nikon, {"sweep": 1}),
        (scanners.write_zeiss, {"view_shifts": "ignore"}),
        (scanners.write_heltomo, {"entry": "CtDataFull"}),
        (scanners.write_skyscan, {"arc": 180}),
    ],
)
def test_option_without_effect_is_an_error(tmp_path, write, options):
    with pytest.raises(UserError, match=next(iter(options)).replace("_", ".")):
        open_raw_scan(write(tmp_path), **options)
