"""Units, scales, spheres and vertical datums of DEMs."""

import math

import numpy as np
import pytest

from sciray.formats.terrain import geotiff
from sciray.reading import ground_points
from sciray.terrain.site import BODIES, Site

rasterio = pytest.importorskip("rasterio")
CAMERAS = np.array([[0, 0, 900.0], [0, 0, 300]])


def create_site(body):
    return Site(body, BODIES[body][1], 0.0, 0.0)


def write_dem(path, stored, crs, unit=None, scale=1.0, offset=0.0, **tags):
    profile = {"width": 4, "height": 4, "count": 1, "dtype": "float64", "crs": crs}
    with rasterio.open(
        path, "w", "GTiff", transform=rasterio.Affine(500, 0, -1000, 0, -500, 1000), **profile
    ) as raster:
        raster.write(np.full((1, 4, 4), float(stored)))
        raster.scales, raster.offsets, raster.units = (scale,), (offset,), (unit,)
        raster.update_tags(**tags)
    return path


@pytest.mark.parametrize(
    ("body", "figure", "stored", "options", "expected"),
    [
        ("moon", "+R=1737400", -3000, {"scale": 0.5, "offset": 100}, -1400),
        ("moon", "+R=1737400", -3000, {"scale": 0.5, "offset": 1737400}, -1500),
        ("moon", "+R=1737400", -1.5, {"offset": 1737.4}, -1500),
        ("moon", "+R=1737400", -1.5, {"unit": "Kilometers"}, -1500),
        ("mercury", "+R=2439400", 200, {}, 200 - 1130),
        ("mercury", "+R=2439400", 2439600, {}, 200 - 1130),
        ("mercury", "+R=2439400", 200, {"VERTICAL_DATUM": "sphere of radius 2440530 m"}, 200),
        ("mars", "+R=3394839.8", -2600, {}, -2600),
        ("earth", "+datum=WGS84", 1000, {"unit": "ft"}, 304.8),
        ("earth", "+datum=WGS84 +units=us-ft", 3937, {}, 1200),
        ("earth", "+datum=WGS84 +units=us-ft", 100, {"unit": "metre"}, 100),
    ],
)
def test_heights_are_meters_above_the_sphere(tmp_path, body, figure, stored, options, expected):
    path, site = write_dem(tmp_path / "a.tif", stored, f"+proj=eqc {figure}", **options), create_site(body)
    assert geotiff.sample_heights(path, site, np.zeros(1), np.zeros(1)) == pytest.approx(expected)
    assert geotiff.read_heights(path, site) == pytest.approx(expected)


@pytest.mark.parametrize("offset", [0, 1737.4])
def test_unit_of_a_lola_label_is_applied(tmp_path, offset):
    (tmp_path / "LDEM.IMG").write_bytes(np.full(16, -1.5, "<f4").tobytes())
    label = [
        "PDS_VERSION_ID = PDS3", "RECORD_TYPE = FIXED_LENGTH", "RECORD_BYTES = 16", '^IMAGE = "LDEM.IMG"',
        "TARGET_NAME = MOON", "OBJECT = IMAGE", "LINES = 4", "LINE_SAMPLES = 4", "SAMPLE_TYPE = PC_REAL",
        "SAMPLE_BITS = 32", "UNIT = KILOMETER", "SCALING_FACTOR = 1", f"OFFSET = {offset}", "END_OBJECT = IMAGE",
        "OBJECT = IMAGE_MAP_PROJECTION", 'MAP_PROJECTION_TYPE = "SIMPLE CYLINDRICAL"', "A_AXIS_RADIUS = 1737.4 <km>",
        "C_AXIS_RADIUS = 1737.4 <km>", "MAP_SCALE = 7.58 <km/pix>", "CENTER_LATITUDE = 0", "CENTER_LONGITUDE = 0",
        "LINE_PROJECTION_OFFSET = 1.5", "SAMPLE_PROJECTION_OFFSET = 1.5", "END_OBJECT = IMAGE_MAP_PROJECTION", "END",
    ]  # fmt: skip
    (tmp_path / "LDEM.LBL").write_text("\r\n".join(label) + "\r\n")
    heights = geotiff.sample_heights(tmp_path / "LDEM.LBL", create_site("moon"), np.zeros(1), np.zeros(1))
    assert heights == pytest.approx(-1500)


def test_datum_of_a_dem_of_mars_is_assumed_unless_overridden(tmp_path):
    path, site = write_dem(tmp_path / "a.tif", 100, "IAU_2015:49910"), create_site("mars")
    assert ground_points.read_ground_points(path, site, CAMERAS, 1).is_datum_assumed
    points = ground_points.read_ground_points(path, site, CAMERAS, 1, unit="ft", datum_height=-50)
    assert not points.is_datum_assumed
    assert site.compute_heights(points.positions) == pytest.approx(30.48 - 50)


def test_band_is_read_with_its_scale_and_offset(tmp_path):
    path = write_dem(tmp_path / "a.tif", 7, None, scale=0.5, offset=1)
    assert math.isclose(geotiff.read_band(path)[0, 0], 4.5)
