from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from examples.benchmarks.random_scans import (
    Acquisition,
    Primitive,
    create_clean_scan,
    create_faulty_scan,
    project_primitives,
)
from sciray.errors import UserError
from sciray.reading.scans import ScanOptions, read_scan
from sciray.xray import diagnostics
from sciray.xray.consistency import check_scan
from sciray.xray.consistency_config import ConsistencyConfig, MismatchConfig
from sciray.xray.correction import Correction
from sciray.xray.preparation import prepare_scan
from sciray.xray.preparation_options import PreparationOptions
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan
from tests.support import scenes


def create_orbit(view_count=24, degrees=360, **changes):
    """A detector of few rows keeps the tests quick."""
    return scenes.create_orbit(view_count, degrees, **{"shape": (16, 48), "pitch": (3.6, 3.6)} | changes)


SCAN = scenes.simulate_scan(create_orbit())


def assert_geometry_close(actual, expected, tolerance_pixels=0.15):
    pitch = np.linalg.norm(expected.column_steps[0])
    np.testing.assert_allclose(actual.sources, expected.sources, atol=1e-4)
    np.testing.assert_allclose(actual.centres, expected.centres, atol=tolerance_pixels * pitch)
    np.testing.assert_allclose(actual.column_steps, expected.column_steps, atol=0.01 * pitch)


@pytest.mark.parametrize("name", scenes.create_geometries(3))
def test_a_true_geometry_is_kept_and_an_offset_with_a_roll_is_corrected(name):
    scan = scenes.simulate_scan(scenes.create_geometries(48)[name])
    assert check_scan(scan).geometry is scan.geometry
    shifted = scan.geometry.centres + 5 * np.cross(scan.geometry.normals, [0, 1, 0])
    checked = check_scan(replace(scan, geometry=scenes.tilt_detector(replace(scan.geometry, centres=shifted), 2)))
    assert_geometry_close(checked.geometry, scan.geometry)
    residuals = checked.manifest.residuals
    assert residuals["held_out_line_integral_rms"] < 0.5 * residuals["held_out_line_integral_rms_as_stated"]


@pytest.mark.parametrize("seed", range(7))
def test_a_random_clean_scan_keeps_its_geometry_and_its_views(seed):
    raw_scan = create_clean_scan(seed).to_raw_scan()
    np.testing.assert_array_equal(
        prepare_scan(raw_scan, PreparationOptions()).geometry.compute_projection_matrices(),
        raw_scan.geometry.compute_projection_matrices(),
    )


@pytest.mark.parametrize("seed", [4003, 4051, 4155])
def test_the_edge_on_views_of_a_plate_are_not_outliers(seed):
    truth = create_clean_scan(seed)
    assert truth.description.startswith("thin")
    assert len(prepare_scan(truth.to_raw_scan(), PreparationOptions()).geometry) == len(truth.frames)


@pytest.mark.parametrize(("degrees", "source_to_axis"), [(180, None), (204, 300)])
def test_a_small_object_on_a_short_scan_gives_no_false_roll(degrees, source_to_axis):
    geometry = Acquisition(np.arange(0, degrees, 3.0), (48, 64), source_to_axis).build_geometry()
    plate = Primitive("box", np.array([10, -8, 12]), np.diag(1 / np.array([6, 4, 1.5])), 0.05)
    assert check_scan(Scan(project_primitives([plate], geometry), geometry)).geometry is geometry


def create_half_acquisition(axis_column, solids):
    """Return a parallel-beam scan whose geometry says that the axis is in the middle."""
    stated = Acquisition(np.arange(0, 360, 4.0), (4, 64), None)
    geometry = replace(stated, offset_pixels=31.5 - axis_column).build_geometry()
    return Scan(project_primitives(solids, geometry), stated.build_geometry())


BODY = Primitive("ellipsoid", np.array([3, -2, 0]), np.diag(1 / np.array([50, 44, 60])), 0.01)
INCLUSIONS = [
    Primitive("ellipsoid", np.array([x, y, 0]), np.eye(3) / 5, 0.05) for x, y in [(2, 3), (30, 8), (-12, 22), (-9, -31)]
]


def test_an_axis_near_the_edge_is_found():
    checked = check_scan(create_half_acquisition(6, [BODY, *INCLUSIONS]))
    assert diagnostics.compute_axis_pixel(checked.geometry)[1] == pytest.approx(6, abs=0.1)


def test_a_half_acquisition_is_not_taken_for_a_horizontal_axis():
    stated = Acquisition(np.arange(0, 360, 4.0), (20, 64), None)
    ball = Primitive("ellipsoid", np.zeros(3), np.eye(3) / 40, 0.012)
    projections = project_primitives([ball, *INCLUSIONS], replace(stated, offset_pixels=24.5).build_geometry())
    geometry = check_scan(Scan(projections, stated.build_geometry())).geometry
    assert geometry.is_upright
    assert diagnostics.compute_axis_pixel(geometry)[1] == pytest.approx(7, abs=0.2)


def test_an_axis_off_the_detector_is_found():
    particle = Primitive("ellipsoid", np.array([30, 20, 0]), np.diag(1 / np.array([14, 9, 60])), 0.05)
    checked = check_scan(create_half_acquisition(-3, [particle]))
    assert diagnostics.compute_axis_pixel(checked.geometry)[1] == pytest.approx(-3, abs=0.3)


@pytest.mark.parametrize(("view_count", "offset_pixels"), [(8, 0), (24, 28)])
def test_few_views_of_fine_detail_are_not_a_mismatch(view_count, offset_pixels):
    geometry = Acquisition(np.arange(view_count) * 352 / view_count, (8, 64), 200, offset_pixels).build_geometry()
    centers = np.random.default_rng(0).uniform(-0.6, 0.6, (12, 3)) * [32 + offset_pixels, 32 + offset_pixels, 4]
    beads = [Primitive("ellipsoid", center, np.eye(3) / 2, 0.4) for center in centers]
    assert check_scan(Scan(project_primitives(beads, geometry), geometry)).geometry is geometry


def test_an_axis_that_the_data_cannot_locate_is_an_error():
    ball = Primitive("ellipsoid", np.zeros(3), np.eye(3) / 50, 0.01)
    with pytest.raises(UserError, match="Set `axis_column`"):
        check_scan(create_half_acquisition(-3, [ball]))


def test_a_wrong_direction_is_reversed_for_the_held_out_views_too():
    scan = replace(SCAN, geometry=create_orbit(degrees=-360))
    checked = check_scan(replace(scan, held_out=scan[5:7]))
    assert_geometry_close(checked.geometry, SCAN.geometry)
    assert_geometry_close(checked.held_out.geometry, SCAN.geometry[5:7])


@pytest.mark.parametrize("axis_orientation", [None, "horizontal"])
def test_a_horizontal_axis_is_found_or_stated(axis_orientation):
    raw_scan = RawScan(SCAN.projections.swapaxes(1, 2), create_orbit(shape=(48, 16)))
    geometry = prepare_scan(raw_scan, PreparationOptions(axis_orientation=axis_orientation)).geometry
    np.testing.assert_allclose(
        geometry.compute_projection_matrices()[:, [1, 0, 2]], SCAN.geometry.compute_projection_matrices(), atol=1e-6
    )


def test_a_stated_roll_is_not_calibrated():
    geometry = prepare_scan(RawScan.from_scan(SCAN), PreparationOptions(detector_roll=0.8)).geometry
    np.testing.assert_allclose(geometry.column_steps, scenes.tilt_detector(SCAN.geometry, 0.8).column_steps, atol=1e-9)


def test_an_arc_of_180_degrees_that_is_stated_as_360_is_corrected():
    expected = create_orbit(degrees=180)
    assert_geometry_close(
        check_scan(replace(scenes.simulate_scan(expected), geometry=SCAN.geometry)).geometry, expected
    )


def test_a_full_circle_that_is_stated_as_180_degrees_is_not_taken_for_an_offset():
    error_name, truth = create_faulty_scan(4027)
    assert error_name == "arc"
    geometry = prepare_scan(truth.to_raw_scan(), PreparationOptions()).geometry
    assert_geometry_close(geometry, truth.acquisition.build_geometry())


def test_a_blank_first_view_is_excluded():
    error_name, truth = create_faulty_scan(4056)
    assert error_name == "bad views"
    assert any(note.endswith("excluded: 0.") for note in prepare_scan(truth.to_raw_scan(), PreparationOptions()).notes)


def test_outlier_views_are_excluded_and_named_by_their_index_in_the_files():
    counts = np.random.default_rng(0).poisson(20_000 * np.exp(-scenes.simulate_scan(create_orbit(48)).projections))
    counts[6], counts[20], counts[30] = 2, 20_000, counts[18]
    raw_scan = RawScan(counts.astype(np.uint16), create_orbit(48), air_level=20_000).select_views(np.arange(0, 48, 2))
    scan = prepare_scan(raw_scan, PreparationOptions())
    assert any("excluded: 6, 20, 30." in note for note in scan.notes)
    assert_geometry_close(scan.geometry, SCAN.geometry[np.setdiff1d(np.arange(24), [3, 10, 15])])
    stated = prepare_scan(raw_scan, PreparationOptions(exclude_views=(6, 20, 30)))
    np.testing.assert_array_equal(stated.geometry.sources, scan.geometry.sources)
    with pytest.raises(UserError, match="`exclude_views` names view 7"):
        prepare_scan(raw_scan, PreparationOptions(exclude_views=(7,)))


@pytest.mark.parametrize("first_number", [0, 1])
def test_views_that_were_stacked_in_lexicographic_order_are_reordered(first_number):
    order = np.array(sorted(range(first_number, 24 + first_number), key=str)) - first_number
    checked = check_scan(replace(SCAN, projections=SCAN.projections[order]))
    np.testing.assert_array_equal(checked.projections, SCAN.projections)


def test_a_scan_on_disk_drops_its_outlier_views_in_place(tmp_path):
    projections = np.memmap(tmp_path / "projections", np.float32, "w+", shape=SCAN.projections.shape)
    projections[:], projections[4] = SCAN.projections, 9
    checked = check_scan(replace(SCAN, projections=projections))
    assert np.shares_memory(checked.projections, projections)
    np.testing.assert_array_equal(checked.projections, np.delete(SCAN.projections, 4, 0))


FAN = scenes.simulate_scan(create_orbit(shape=(1, 48), source_distance=120, detector_distance=60))


@pytest.mark.parametrize(
    ("scan", "cause"),
    [
        (replace(FAN, projections=np.random.default_rng(0).permutation(FAN.projections)), "order of the angles"),
        (
            replace(FAN, geometry=Correction(angle_change=-0.2).correct_geometry(FAN.geometry)),
            r"about 3[56]\d degrees, not 288",
        ),
        (
            replace(FAN, geometry=create_orbit(shape=(1, 48), pitch=(2.4, 2.4), source_distance=None)),
            r"about 1[12]\d mm",
        ),
    ],
    ids=["order", "arc", "distance"],
)
def test_a_contradiction_is_an_error_that_names_its_cause(scan, cause):
    # With held-out views the arc is never rounded to 360 degrees.
    with pytest.raises(UserError, match=cause):
        check_scan(replace(scan, held_out=scan[:1]))


def test_a_mismatch_without_calibration_says_what_calibration_finds_and_can_be_allowed():
    scan = replace(FAN, geometry=Correction(offset=5 * 3.6).correct_geometry(FAN.geometry))
    with pytest.raises(UserError, match=r"`calibrate=False` is set.*to 23\.[45]"):
        check_scan(scan, calibrates=False)
    allowed = check_scan(scan, calibrates=False, allows_mismatch=True)
    assert "probably wrong" in allowed.notes[0]
    assert allowed.manifest.residuals["mismatch_to_limit_ratio"] > 1


def test_the_config_sets_the_limit_of_the_mismatch():
    check_scan(FAN, calibrates=False)
    config = ConsistencyConfig(mismatch=MismatchConfig(max_unexplained_variation=1e-3))
    with pytest.raises(UserError, match="contradict their geometry"):
        check_scan(FAN, calibrates=False, config=config)


def test_a_wrong_arc_is_found_although_an_offset_explains_part_of_it():
    acquisition = Acquisition(np.arange(72) * 200 / 72, (8, 48), None)
    centers = np.random.default_rng(0).uniform(-0.55, 0.55, (14, 3)) * [24, 24, 4]
    grains = [Primitive("ellipsoid", center, np.eye(3) / 2.5, 0.05) for center in centers]
    stated = replace(acquisition, degrees=acquisition.degrees * 0.9).build_geometry()
    with pytest.raises(UserError, match=r"about (199|200|201) degrees, not 180"):
        check_scan(Scan(project_primitives(grains, acquisition.build_geometry()), stated))


def test_a_drifting_stage_is_reported_and_not_taken_for_wrong_angles():
    shifts = np.linspace(-1.6, 1.6, 24)
    views = [ndimage.shift(view, (0, shift)) for view, shift in zip(SCAN.projections, shifts, strict=True)]
    checked = check_scan(replace(SCAN, projections=np.array(views)))
    np.testing.assert_allclose(checked.geometry.sources, SCAN.geometry.sources)


def test_a_scan_of_very_few_views_is_reported_as_unchecked():
    assert "could not be checked" in check_scan(SCAN[::4]).notes[0]


def test_the_measured_walnut(cases):
    scan = read_scan(cases / "walnut/train", ScanOptions())
    assert scan.notes == ()
    checked = check_scan(replace(scan, geometry=Correction(2.5 * 0.4).correct_geometry(scan.geometry)))
    assert diagnostics.compute_axis_pixel(checked.geometry)[1] == pytest.approx(127.5, abs=0.1)
