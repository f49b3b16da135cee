"""Telemetry and poses in geodetic, body-fixed, projected and local frames."""

import json
import math

import numpy as np
import pyproj
import pytest
from PIL import ExifTags, Image

from sciray.cli.main import main
from sciray.errors import UserError
from sciray.formats.terrain import transforms
from sciray.formats.vertices import write_vertices
from sciray.reading.descents import DescentOptions, read_descent
from tests.support import surveys
from tests.support.surveys import NAMES, POSITIONS, ROTATIONS, assert_true_poses, get_inferences

FIGURES = {"earth": "+ellps=WGS84", "moon": "+R=1737400", "mars": "+R=3396190"}
GEODETIC = surveys.convert_to_geodetic(POSITIONS, -33.5, -70.25, 600)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    surveys.write_colmap_project(directory)
    return directory


@pytest.fixture
def read_with_table(project, tmp_path):
    def read_project(header, values, names=NAMES, separator=",", **options):
        path = surveys.write_table(tmp_path / "log.csv", header, values, names, separator)
        return read_descent(project, DescentOptions(telemetry=path, **options))

    return read_project


def project_positions(geodetic, crs):
    x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(*geodetic[:, :2].T)
    return np.column_stack([x, y, geodetic[:, 2]])


@pytest.mark.parametrize(
    ("body", "latitude", "unit", "body_option"),
    [
        ("earth", 48.0, 1, "earth"),
        ("earth", 0.2, 1, None),
        ("mars", -4.6, 1, None),
        ("moon", -89.0, 1, "moon"),
        ("moon", 20.0, 1000, "moon"),
    ],
)
def test_body_fixed_telemetry_is_recognized(read_with_table, body, latitude, unit, body_option):
    positions = surveys.convert_to_body_fixed(POSITIONS, latitude, 80, 300, FIGURES[body])
    descent = read_with_table("file,x,y,z", positions / unit, body=body_option)
    assert_true_poses(descent, 300, tolerance=0.03 if abs(latitude) < 80 else 0.4)
    assert (descent.site.body, math.degrees(descent.site.latitude)) == (body, pytest.approx(latitude, abs=0.005))
    assert get_inferences(descent)["position_frame"] == "body-fixed"


@pytest.mark.parametrize("latitude", [30.7, 47.0, 57.3], ids=["radius of Mars", "no radius", "radius of Earth"])
def test_projected_telemetry_needs_its_crs_on_a_body(read_with_table, latitude):
    positions = project_positions(surveys.convert_to_geodetic(POSITIONS, latitude, 11, 300), 32632)
    with pytest.raises(UserError, match="`position_crs`"):
        read_with_table("file,x,y,z", positions, body="earth")
    descent = read_with_table("file,x,y,z", positions, position_crs="EPSG:32632")
    assert_true_poses(descent, 300)
    assert np.degrees([descent.site.latitude, descent.site.longitude]) == pytest.approx([latitude, 11], abs=0.002)
    flat_descent = read_with_table("file,x,y,z", positions)
    assert flat_descent.site.radius is None
    np.testing.assert_allclose(flat_descent.frames.positions, positions, atol=0.01, rtol=0)


def test_crs_in_feet_sets_the_unit(read_with_table):
    positions = project_positions(surveys.convert_to_geodetic(POSITIONS, 34, -118, 300), 2229)
    assert_true_poses(read_with_table("file,Easting,Northing,Elevation (m)", positions, position_crs="EPSG:2229"), 300)
    positions[:, 2] *= 3937 / 1200
    assert_true_poses(read_with_table("file,Easting,Northing,Elevation", positions, position_crs="EPSG:2229"), 300)


@pytest.mark.parametrize(
    ("header", "factors"),
    [
        ("FileName,GPSLongitude,GPSLatitude,GPSAltitude", 1),
        ("Photo,Longitude (decimal degrees),Latitude (decimal degrees),Altitude (m AMSL)", 1),
        ("#Label,X/Longitude,Y/Latitude,Z/Altitude", 1),
        ("image_name,lng,lat,alt_ft", (1, 1, 1 / 0.3048)),
        ("file,lon [rad],lat [rad],ellipsoidal height [km]", (math.pi / 180, math.pi / 180, 1e-3)),
        ("file,Longitude (deg W),Latitude (deg S),height", (-1, -1, 1)),
    ],
)
def test_geodetic_header_spellings(read_with_table, header, factors):
    descent = read_with_table(header, GEODETIC * factors, body="earth")
    assert_true_poses(descent, 600)
    assert np.degrees([descent.site.latitude, descent.site.longitude]) == pytest.approx([-33.5, -70.25], abs=0.002)


def test_exiftool_output_with_degrees_minutes_and_seconds(read_with_table):
    def format_angle(angle, hemisphere):
        minutes, seconds = divmod(abs(angle) * 3600, 60)
        return f'"{minutes // 60:.0f} deg {minutes % 60:.0f}\' {seconds:.4f}"" {hemisphere}"'

    rows = [
        (name, format_angle(latitude, "S"), format_angle(longitude, "W"), f"{height:.3f} m Above Sea Level", "+80")
        for name, (longitude, latitude, height) in zip(NAMES, GEODETIC, strict=True)
    ]
    header = "SourceFile,FileName,GPSLatitude,GPSLongitude,GPSAltitude,RelativeAltitude"
    descent = read_with_table(header, rows, [f"./images/{name}" for name in NAMES], body="earth")
    assert_true_poses(descent, 600)
    assert descent.site.latitude < 0


@pytest.mark.parametrize(
    ("header", "factors", "separator"),
    [
        ("file x (m) y (m) z (m)", 1, " "),
        ("file  x [km]\ty [km]\tz [km]", 1e-3, "  "),
        ("name;Easting;Northing;Elevation", 1, ";"),
        ("file,east,north,down", (1, 1, -1), ","),
        ("Image altitude log\nfile,x,y,z\n,ft,ft,ft", 1 / 0.3048, ","),
    ],
)
def test_local_header_spellings(read_with_table, header, factors, separator):
    assert_true_poses(read_with_table(header, POSITIONS * factors, separator=separator))


@pytest.mark.parametrize("marks", [",.", ".,", "\N{NO-BREAK SPACE},"])
def test_thousands_separators(read_with_table, marks):
    rows = [[f"{value:,.4f}".translate(str.maketrans(",.", marks)) for value in row] for row in POSITIONS + 2000]
    assert_true_poses(read_with_table("file;x;y;z", rows, separator=";"), 2000)


def test_row_names_of_r_do_not_shift_the_columns(read_with_table):
    names = [f'"{number}" "{name}"' for number, name in enumerate(NAMES, 1)]
    assert_true_poses(read_with_table('"file" "x" "y" "z"', POSITIONS, names, " "))


@pytest.mark.parametrize(
    ("header", "options"), [("file altitude (km)", {}), ("file altitude", {"position_unit": "km"})]
)
def test_altitudes_in_kilometers(read_with_table, header, options):
    descent = read_with_table(header, POSITIONS[:, 2:] / 1000, separator=" ", **options)
    np.testing.assert_allclose(descent.frames.positions[:, 2], POSITIONS[:, 2])


@pytest.mark.parametrize(
    ("header", "values", "options", "message"),
    [
        ("file,x,y,z", GEODETIC, {}, "`position_frame='geodetic'`"),
        ("file,x,y,z", POSITIONS[:, [1, 0, 2]], {}, "east, north and up"),
        ("file,x,y,z", POSITIONS, {"position_frame": "projected"}, "needs `position_crs`"),
        ("file,x,y,z", POSITIONS, {"position_frame": "body-fixed"}, "not near the radius"),
        ("file,x,y,z", POSITIONS, {"position_crs": "EPSG:32632", "body": "mars"}, "is on earth"),
        ("file,x,y,z", np.tile(POSITIONS, 2), {}, "has 7 cells"),
        ("file,drone longitude,drone latitude,altitude", GEODETIC, {}, "drone longitude, drone latitude"),
        ("file,GPSAltitude", GEODETIC[:, 2:], {}, "`height_reference='ground'`"),
        ("file,x,y,z", POSITIONS, {"altitude": 80.0}, "`telemetry` has no effect"),
        ("file,x,y,z", POSITIONS, {"ground_height": 5.0}, "`ground_height` has no effect"),
        ("file,x_m,y_m,z_m", POSITIONS, {"position_unit": "km"}, "`position_unit` has no effect"),
        ("file,altitude", POSITIONS[:, 2:], {"position_crs": "EPSG:32632"}, "`position_crs` has no effect"),
    ],
)
def test_ambiguous_telemetry_and_options_without_effect_are_errors(read_with_table, header, values, options, message):
    with pytest.raises(UserError, match=message):
        read_with_table(header, values, **options)


def test_commands_name_flags_instead_of_parameters(project, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"Give --telemetry .* --altitude .* --metres-per-unit"):
        main(["inspect", str(project)])
    path = surveys.write_table(tmp_path / "log.csv", "file,x,y,z", GEODETIC)
    with pytest.raises(SystemExit, match="--position-frame geodetic or --position-frame local"):
        main(["inspect", str(project), "--telemetry", str(path)])
    surveys.write_table(path, "file,lon,lat,radar altitude", GEODETIC - (0, 0, 600))
    main(["inspect", str(project), "--telemetry", str(path), "--body", "earth"])
    assert "--ground-height" in capsys.readouterr().out


def test_x_and_y_may_be_declared_geodetic(read_with_table):
    assert_true_poses(read_with_table("file,x,y,z", GEODETIC, position_frame="geodetic", body="earth"), 600)


@pytest.mark.parametrize("height_header", ["radar altitude", "altitude"])
def test_altitudes_above_the_ground_are_not_heights_above_the_sphere(read_with_table, tmp_path, height_header):
    values = surveys.convert_to_geodetic(POSITIONS, 20, 30, -2500, FIGURES["moon"]) + np.array([0, 0, 2500])
    descent = read_with_table(f"file,lon,lat,{height_header}", values, body="moon")
    assert (descent.site.height_datum, get_inferences(descent)["height_reference"]) == ("ground", "ground")
    assert any("`ground_height`" in note for note in descent.list_warnings())
    transforms.write_descent(tmp_path, descent)
    assert read_descent(tmp_path).site.height_datum == "ground"
    descent = read_with_table(f"file,lon,lat,{height_header}", values, body="moon", ground_height=-2500.0)
    assert_true_poses(descent, -2500)
    assert descent.site.height_datum == "sphere"


def test_outliers_and_a_second_flight_are_named(read_with_table):
    values = GEODETIC.copy()
    values[12:, 2] += 15
    values[2, 2], values[7] = 0, 0
    descent = read_with_table("file,lon,lat,height", values, body="earth")
    assert_true_poses(descent, 600)
    assert "outliers, and were left out of the fit: shot02.jpg" in descent.notes[1]
    assert "shot07.jpg" in descent.notes[1]
    assert "shot12.jpg to shot19.jpg" in descent.notes[2]
    assert "+15.0 m up" in descent.notes[2]


def test_gps_tags_without_a_fix_are_left_out(tmp_path):
    surveys.write_colmap_project(tmp_path)
    for index, (longitude, latitude, height) in enumerate(GEODETIC):
        tags = Image.Exif()
        angles = [(*map(float, divmod(angle * 60 // 1, 60)), angle * 3600 % 60) for angle in (-latitude, -longitude)]
        tags[ExifTags.IFD.GPSInfo] = {1: "S", 2: angles[0], 3: "W", 4: angles[1], 6: float(height) * (index > 10)}
        surveys.write_image(tmp_path / "images" / NAMES[index], exif=tags)
    descent = read_descent(tmp_path)
    assert_true_poses(descent, 600)
    assert "no position in the GPS tags for shot00.jpg" in descent.notes[1]


def test_altitude_option_is_for_the_first_frame_in_natural_order(tmp_path):
    names, positions = [f"frame{number}.jpg" for number in range(8, 12)], POSITIONS[:4] * [[1], [0.8], [0.55], [0.3]]
    surveys.write_colmap_project(tmp_path, names, positions)
    descent = read_descent(tmp_path, DescentOptions(altitude=positions[0, 2]))
    heights = dict(zip(descent.names, descent.frames.positions[:, 2], strict=True))
    assert [heights[name] for name in names] == pytest.approx(positions[:, 2])


@pytest.mark.parametrize(
    "marker", [{"applied_transform": [[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0]]}, {"aabb_scale": 4}]
)
def test_stock_transforms_have_no_scale(tmp_path, marker):
    sun = {"azimuth_deg": 90, "elevation_deg": 30}
    surveys.write_model_transforms(tmp_path, ply_file_path="sparse_pc.ply", sun=sun, **marker)
    write_vertices(
        tmp_path / "sparse_pc.ply", dict(zip("xyz", surveys.convert_to_model(surveys.TIE_POINTS).T, strict=True))
    )
    with pytest.raises(UserError, match="no scale"):
        read_descent(tmp_path)
    leveled = read_descent(tmp_path, DescentOptions(altitude=POSITIONS[0, 2]))
    np.testing.assert_allclose(leveled.frames.positions[:, 2], POSITIONS[:, 2], atol=1e-3)
    surveys.write_table(tmp_path / "log.csv", "file,x,y,z", POSITIONS)
    descent = read_descent(tmp_path)
    assert_true_poses(descent)
    assert descent.frames.suns[0] == pytest.approx([math.sqrt(0.75), 0, 0.5])


def test_applied_transform_is_inverted_for_a_model_that_was_level(tmp_path):
    applied = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
    matrix = np.column_stack([applied, np.zeros(3)]).tolist()
    surveys.write_transforms(tmp_path, POSITIONS @ applied.T, applied @ ROTATIONS, applied_transform=matrix)
    assert_true_poses(read_descent(tmp_path, DescentOptions(metres_per_unit=1.0)))


@pytest.mark.parametrize(
    ("entries", "is_fisheye"),
    [({"is_fisheye": True}, True), ({"camera_model": "SIMPLE_RADIAL"}, False), ({"camera_model": "RADIAL"}, False)],
)
def test_stock_lens_keys(tmp_path, entries, is_fisheye):
    surveys.write_transforms(tmp_path, POSITIONS, ROTATIONS, k1=0.1, **entries)
    radius = math.atan(0.5) if is_fisheye else 0.5
    column, _ = read_descent(tmp_path).frames.get_lens(0).project_points(np.array(0.5), np.array(0.0), np.array(1.0))
    assert column == pytest.approx(8 + 10 * radius * (1 + 0.1 * radius**2))


def test_poses_in_map_coordinates(tmp_path):
    surveys.write_transforms(tmp_path, POSITIONS + np.array([5e5, 5.2e6, 300]), ROTATIONS, body="earth")
    with pytest.raises(UserError, match="`position_crs`"):
        read_descent(tmp_path)
    descent = read_descent(tmp_path, DescentOptions(position_crs="EPSG:32632"))
    assert_true_poses(descent, 300, tolerance=0.08)  # UTM's scale factor is 0.9996.
    assert math.degrees(descent.site.longitude) == pytest.approx(9, abs=0.002)


def write_metashape(directory, positions, rotations, reference):
    def format_numbers(values):
        return " ".join(map(repr, np.ravel(values).tolist()))

    cameras = [
        f'<camera sensor_id="0" label="{surveys.write_image(directory / "photos/DCIM" / name).stem}"><transform>'
        f"{format_numbers(np.column_stack([rotation, position - positions[0]]))} 0 0 0 1</transform></camera>"
        for name, position, rotation in zip(NAMES, positions, rotations, strict=True)
    ]
    (directory / "cameras.xml").write_text(f"""<document><chunk><sensors><sensor id="0" type="frame">
        <resolution width="16" height="12"/><property name="pixel_width" value="0.4"/>
        <property name="pixel_height" value="0.5"/><property name="focal_length" value="4"/></sensor></sensors>
        <cameras>{"".join(cameras)}</cameras><transform><rotation>1 0 0 0 1 0 0 0 1</rotation>
        <translation>{format_numbers(positions[0])}</translation><scale>1</scale></transform>
        <reference>{reference}</reference></chunk></document>""")


def test_local_metashape_chunk_at_the_radius_of_mars_is_not_on_mars(tmp_path):
    write_metashape(tmp_path, POSITIONS + np.array([4e5, 3.37e6, 0]), ROTATIONS, 'LOCAL_CS["Local Coordinates (m)"]')
    descent = read_descent(tmp_path)
    assert_true_poses(descent)
    assert descent.site.body is None
    assert descent.frames.get_lens(0)[:4] == (10, 8, 8, 6)  # From the focal length and the pixel size.


@pytest.mark.parametrize(("figure", "body"), [("+R=1737400", "moon"), ("+R=1560800", None)])
def test_metashape_reference_names_the_body(tmp_path, figure, body):
    positions = surveys.convert_to_body_fixed(POSITIONS, 20, 30, 100, figure)
    origin, *axes = surveys.convert_to_body_fixed(np.eye(4, 3, -1), 20, 30, 100, figure)
    reference = pyproj.CRS(f"+proj=longlat {figure}").to_wkt("WKT1_GDAL")
    write_metashape(tmp_path, positions, np.transpose(axes - origin) @ ROTATIONS, reference)
    descent = read_descent(tmp_path)
    assert_true_poses(descent, 100)
    assert (descent.site.body, descent.site.radius) == (body, float(figure[3:]))


def test_converted_descent_keeps_its_notes_and_its_inputs(read_with_table, tmp_path):
    descent = read_with_table("file,x,y,z", POSITIONS)
    transforms.write_descent(tmp_path, descent)
    converted = read_descent(tmp_path)
    assert converted.notes == descent.notes != ()
    assert converted.manifest.path == str(tmp_path / "transforms.json")
    assert converted.manifest.source.used_files["telemetry"] == (str(tmp_path / "log.csv"),)
    assert json.loads((tmp_path / "transforms.json").read_text())["sciray"]["manifest"]["format"] == "COLMAP"
