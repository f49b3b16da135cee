"""Scans as instruments write them."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import tifffile

from sciray.cli.main import main
from sciray.errors import UserError
from sciray.image_metrics import compute_psnr
from sciray.reading.scans import ScanOptions, open_scan, read_scan
from sciray.xray import diagnostics, phantom
from sciray.xray.fdk import reconstruct_fdk
from sciray.xray.grid import Grid
from sciray.xray.scan import Scan
from tests.support import scanners, scenes
from tests.support.captures import get_shared_path
from tests.support.scanners import TRUE_GEOMETRY, assert_geometry_equal

IDENTITY = np.eye(3)
TO_FORMAT_FRAME = dict.fromkeys(scanners.WRITERS, IDENTITY) | {"nikon": scanners.TO_NIKON, "nxtomo": scanners.TO_NEXUS}
CONE = {
    "source_to_axis": scanners.SOURCE_TO_AXIS,
    "source_to_detector": scanners.SOURCE_TO_DETECTOR,
    "pixel_size": scanners.PITCH,
}


def assert_is_simulated_scan(scan, to_frame=IDENTITY):
    """The views may be in any order."""
    expected = TRUE_GEOMETRY.apply_transform(to_frame)
    assert len(scan.geometry) == len(expected)
    scan = scan[(expected.sources @ scan.geometry.sources.T).argmax(1)]
    assert_geometry_equal(scan.geometry, expected, 1e-6)
    np.testing.assert_allclose(scan.projections, scanners.compute_line_integrals(), atol=2e-3)


@pytest.mark.parametrize("name", TO_FORMAT_FRAME)
def test_every_format_gives_the_same_volume_in_its_own_frame(tmp_path, name):
    (directory := tmp_path / "pièce no 1").mkdir()
    scanners.WRITERS[name](directory)
    scan = read_scan(directory, ScanOptions(**CONE if name == "dxchange" else {}))
    assert_is_simulated_scan(scan, TO_FORMAT_FRAME[name])
    grid = Grid(
        scenes.GRID.shape, TO_FORMAT_FRAME[name] @ scenes.GRID.origin, scenes.GRID.steps @ TO_FORMAT_FRAME[name].T
    )
    expected = reconstruct_fdk(Scan(scanners.compute_line_integrals(), TRUE_GEOMETRY), scenes.GRID, scenes.CPU).values
    assert compute_psnr(reconstruct_fdk(scan, grid, scenes.CPU).values, expected) > 55
    assert np.linalg.norm(scenes.locate_marker(expected, scenes.GRID) - phantom.MARKER.center) < 2.5


def reformat_header(text):
    """Return `text` in capitals, with decimal commas, a byte-order mark, a title and Windows line ends."""
    commas = re.sub(r"(\d)\.(\d)", r"\1,\2", text.upper())
    return "\ufeffScan of 3 May\r\n\r\n" + commas.replace("=", " = ").replace("\n", "\r\n\r\n")


@pytest.mark.parametrize("name", ["nikon", "skyscan", "fips", "cwi", "plain"])
def test_a_reformatted_header_gives_the_same_scan(tmp_path, name):
    path = scanners.WRITERS[name](tmp_path)
    path.write_bytes(reformat_header(path.read_text()).encode())
    assert_is_simulated_scan(open_scan(tmp_path).raw_scan.load_scan(), TO_FORMAT_FRAME[name])


def test_a_name_with_accents_in_a_windows_header(tmp_path):
    path = scanners.write_nikon(tmp_path, "crème 2")
    (tmp_path / "a.xtekct").write_bytes(path.read_text().encode("cp1252"))
    path.unlink()
    assert_is_simulated_scan(open_scan(tmp_path).raw_scan.load_scan(), TO_FORMAT_FRAME["nikon"])


@pytest.mark.parametrize(
    ("name", "title", "line"),
    [
        ("part.ang", "Proj : Angle(deg)", "{}: {}"),
        ("part.ANG", "Proj : Angle(deg)", "{}:\t{}"),
        ("_ctdata.txt", "Projections\tFrames\n36\t1\nProjection\tAngle(deg)\tTime(s)", "{}\t{}\t0.5"),
    ],
)
def test_nikon_measured_angles_take_precedence_with_either_separator(tmp_path, name, title, line):
    scanners.write_nikon(tmp_path, AngularStep=3)
    (tmp_path / name).write_text(
        "\n".join([title, *(line.format(index, angle) for index, angle in enumerate(scanners.DEGREES + 180))])
    )
    assert_is_simulated_scan(open_scan(tmp_path).raw_scan.load_scan(), TO_FORMAT_FRAME["nikon"])


def test_nikon_old_and_new_keys_give_the_same_axis(tmp_path):
    old = open_scan(
        scanners.write_nikon(tmp_path, CentreOfRotationTop=7.5, CentreOfRotationBottom=4.5)
    ).raw_scan.geometry
    roll = -np.degrees(np.arctan2(3, scanners.ROW_COUNT * scanners.PITCH))
    new = open_scan(scanners.write_nikon(tmp_path, ObjectOffsetX=4, ObjectRoll=roll)).raw_scan.geometry
    np.testing.assert_allclose(old.compute_projection_matrices(), new.compute_projection_matrices(), atol=1e-9)
    assert diagnostics.compute_axis_pixel(new)[1] == pytest.approx(
        (scanners.COLUMN_COUNT - 1) / 2 + 6 / scanners.PITCH, abs=0.01
    )


def test_a_header_with_the_wrong_direction_and_center_is_corrected(tmp_path):
    scan = read_scan(scanners.write_nikon(tmp_path, AngularStep=-10, DetectorOffsetX=9))
    assert "reversed" in scan.notes[0]
    assert "moved from column" in scan.notes[1]
    np.testing.assert_allclose(
        scan.geometry.centres, TRUE_GEOMETRY.apply_transform(TO_FORMAT_FRAME["nikon"]).centres, atol=0.3
    )


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda directory: (directory / "part_0007.tif").unlink(),
            r"missing between .*part_0006.tif and part_0008.tif",
        ),
        (lambda directory: truncate_file(directory / "part_0011.tif"), r"part_0011.tif is damaged or truncated"),
        (
            lambda directory: tifffile.imwrite(directory / "part_0020.tif", np.ones((3, 4))),
            r"part_0020.tif has \(3, 4\)",
        ),
        (
            lambda directory: scanners.write_nikon(directory, Projections=40),
            r"part.xtekct lists 40 views, but there are 37",
        ),
        (lambda directory: scanners.write_nikon(directory, SrcToObject=500), r"part.xtekct: .* the two are swapped"),
        (lambda directory: scanners.write_nikon(directory, AngularStep=0), r"part.xtekct: .*same direction"),
        (lambda directory: scanners.write_nikon(directory, SrcToObject="far"), r"SrcToObject is 'far'"),
        (lambda directory: scanners.write_nikon(directory, DetectorPixelsX=10**9), r"DetectorPixelsX is 1000000000"),
        (lambda directory: (directory / "part.ang").write_text("1: 0\n2: 10"), r"part.ang lists 2 angles"),
    ],
)
def test_an_invalid_directory_is_rejected_by_file_name(tmp_path, damage, message):
    scanners.write_nikon(tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        read_scan(tmp_path)


def test_a_missing_linked_file_is_named(tmp_path):
    scanners.write_nxtomo(tmp_path)
    (tmp_path / "frames.h5").unlink()
    with pytest.raises(UserError, match=r"frames\.h5, which is missing"):
        read_scan(tmp_path)


def test_plain_images_require_a_stated_geometry(tmp_path):
    scanners.write_plain(tmp_path).unlink()
    with pytest.raises(UserError, match="`source_to_axis`"):
        read_scan(tmp_path)
    with pytest.raises(UserError, match="angles are not given"):
        read_scan(tmp_path, ScanOptions(**CONE))
    assert_is_simulated_scan(open_scan(tmp_path, ScanOptions(**CONE, step=10)).raw_scan.load_scan())
    (tmp_path / "angles.txt").write_text("degrees\n" + "\n".join(f"{angle},0" for angle in range(0, 361, 10)))
    assert_is_simulated_scan(open_scan(tmp_path, ScanOptions(**CONE)).raw_scan.load_scan())
    (tmp_path / "scan.toml").write_text("pixel_sise = 3")
    with pytest.raises(UserError, match="pixelsise is unknown"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    "values",
    [scanners.simulate_counts, scanners.compute_line_integrals, lambda: np.exp(-scanners.compute_line_integrals())],
)
def test_one_stack_of_counts_integrals_or_transmissions(tmp_path, values):
    tifffile.imwrite(tmp_path / "stack.tif", values(), photometric="minisblack")
    assert_is_simulated_scan(read_scan(tmp_path / "stack.tif", ScanOptions(**CONE, arc=360)))


def compute_centroid(scan):
    """Return the y coordinate of the first view's centroid on the detector, mm."""
    column_count = scan.geometry.shape[1]
    points, _ = scan.geometry.lines([0] * column_count, range(column_count))
    return np.average(points[0, :, 1], weights=scan.projections[0].sum(0))


def test_binning_averages_and_keeps_the_center(tmp_path):
    scan = read_scan(scanners.write_fips(tmp_path), ScanOptions(binning=3, every=2))
    assert scan.projections.shape == (18, 14, 17)
    unbinned = read_scan(tmp_path, ScanOptions(every=2))
    assert compute_centroid(scan) == pytest.approx(compute_centroid(unbinned), abs=0.05 * scanners.PITCH)
    assert scan.projections.sum() * 9 == pytest.approx(unbinned.projections.sum(), rel=0.01)


def test_converted_scans_need_only_h5py_and_read_back(tmp_path):
    main(["process", "ct", "--data", str(scanners.write_plain(tmp_path)), "--output-dir", str(tmp_path / "out")])
    with h5py.File(tmp_path / "out/scan.h5", "r+") as file:
        assert (file.attrs["format"], file.attrs["version"], file["sources"].shape) == ("sciray scan", 1, (36, 3))
    assert_is_simulated_scan(read_scan(tmp_path / "out"))
    with h5py.File(tmp_path / "out/scan.h5", "r+") as file:
        file.attrs["version"] = 2
    with pytest.raises(UserError, match="Upgrade"):
        read_scan(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "views", "resolution"),
    [
        ("nikon/radiogram.xtekct", 3142, 0.0136148),
        ("nikon/settings.xtekct", 3142, 0.0136092),
        ("skyscan/103634~00.log", 1921, 0.004),
        ("skyscan/10576.log", 1800, 0.0085881),
        ("skyscan/11500_rec.log", 1104, 0.0099999),
        ("skyscan/11500~00.log", 1104, 0.0099999),
    ],
)
def test_real_headers_give_the_vendors_voxel_size(name, views, resolution, capsys):
    main(["inspect", str(get_shared_path(f"real/ct/headers/{name}")), "--json"])
    metadata = json.loads(capsys.readouterr().out)
    assert (metadata["views"], metadata["resolution_at_axis"]) == (views, pytest.approx(resolution, rel=1e-4))
    assert "missing" in metadata["doubts"][-1]


def test_the_real_fips_template(tmp_path):
    shutil.copy(get_shared_path("real/ct/headers/fips/ct_scan_parameters_template.txt"), tmp_path / "nut.txt")
    scanners.write_images(tmp_path, "nut{:04d}.tif", np.ones((721, 2, 2), np.uint16))
    geometry = open_scan(tmp_path).raw_scan.geometry
    assert (len(geometry), geometry.resolution) == (720, pytest.approx(0.05 * 410.66 / 553.74))


def test_the_axis_of_real_raw_counts_is_found():
    options = ScanOptions(source_to_axis=70, source_to_detector=112, pixel_size=0.044, arc=360, beam_row=31.5)
    scan = read_scan(get_shared_path("real/ct/microct_raw8bit"), options)
    assert diagnostics.compute_axis_pixel(scan.geometry)[1] == pytest.approx(56.85, abs=0.5)
    assert any("saturates" in note for note in scan.notes)


def test_the_real_tooth_loads():
    scan = read_scan(get_shared_path("real/ct/tooth_dxchange"))
    assert (scan.geometry.parallel, scan.unit, scan.projections.shape) == (True, "input unit", (181, 2, 640))
    assert abs(np.median(scan.projections[..., :40])) < 0.02


@pytest.mark.parametrize("distance", ["1e-300", "1e300", "nan", "0", "-1", "", "[]"])
def test_an_invalid_distance_is_reported_with_the_header_name(tmp_path, distance):
    with pytest.raises(UserError, match=r"part\.xtekct"):
        read_scan(scanners.write_nikon(tmp_path, SrcToObject=distance))
