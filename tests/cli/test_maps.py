import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from sciray.formats.terrain import geotiff
from sciray.reading import ground_points
from sciray.reading.descents import read_descent
from sciray.results import wrap_result
from sciray.terrain.site import Site
from tests.support import descents
from tests.support.commands import export_run, run_sciray

rasterio, pyproj = pytest.importorskip("rasterio"), pytest.importorskip("pyproj")
RADIUS, PEAK = 1737400.0, (700, -400)
STORED = Path(__file__).parents[1] / "stored/format-3"


def export_dem(terrain, output_directory, *options):
    with mock.patch("sciray.cli.export.ExportCommand.read_result", return_value=wrap_result(terrain)):
        return export_run("dem", "config.yml", output_directory, *options)


def create_hill(latitude=20, longitude=30):
    site = Site("moon", RADIUS, math.radians(latitude), math.radians(longitude), -1000)
    return descents.create_terrain(
        site, lambda x, y: 100 * (-((x - PEAK[0]) ** 2 + (y - PEAK[1]) ** 2) / 300**2).exp(), (50, 80, 0)
    )


def compute_enu_axes(latitude, longitude):
    """Return the body-fixed east, north and up vectors as rows."""
    up = np.array(
        [math.cos(latitude) * math.cos(longitude), math.cos(latitude) * math.sin(longitude), math.sin(latitude)]
    )
    east = np.array([-math.sin(longitude), math.cos(longitude), 0])
    return np.array([east, np.cross(up, east), up])


@pytest.mark.parametrize(
    ("latitude", "longitude", "crs"),
    [
        (20, 30, None),
        (-90, 0, None),
        (89.99, 40, None),
        (-45, 179.99, None),
        (-45, 179.99, "IAU_2015:30100"),
        (-89.9, 10, "IAU_2015:30135"),
        (10, -20, "IAU_2015:30110"),
    ],
)
def test_peak_has_expected_coordinates(tmp_path, latitude, longitude, crs):
    terrain = create_hill(latitude, longitude)
    export_dem(terrain, tmp_path, "--resolution", 20, "--radius", 2000, *(("--crs", crs) if crs else ()))
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".tif"] == ["provenance.json"]
    with rasterio.open(tmp_path / "dem.tif") as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        weights = np.nan_to_num(raster.read(1) + 990).clip(0)
        row, column = ((weights * indices).sum() / weights.sum() for indices in np.indices(weights.shape))
        raster_crs = pyproj.CRS(raster.crs.to_wkt())
        longitude_latitude = pyproj.Transformer.from_crs(raster_crs, raster_crs.geodetic_crs, always_xy=True).transform(
            *raster.xy(row, column)
        )
    assert weights.max() == pytest.approx(90, abs=1)
    expected = np.array([*PEAK, RADIUS - 950]) @ compute_enu_axes(terrain.site.latitude, terrain.site.longitude)
    residual = compute_enu_axes(*np.radians(longitude_latitude[::-1]))[2] - expected / np.linalg.norm(expected)
    assert RADIUS * np.linalg.norm(residual) < 2


def test_all_layers_have_nodata_where_unobserved(terrain_run, tmp_path):
    export_run("dem", terrain_run, tmp_path)
    layers = {path.stem: geotiff.read_band(path) for path in tmp_path.glob("*.tif")}
    assert set(layers) == {"dem", "albedo", "ortho", "hillshade", "slope", "uncertainty", "views"}
    assert all((np.isnan(layer) == np.isnan(layers["dem"])).all() for layer in layers.values())
    assert np.isnan(layers["dem"][0, 0])
    assert (np.nanmin(layers["views"]), np.nanmax(layers["views"])) == (2, 10)
    with pytest.raises(SystemExit, match="exists"):
        export_run("dem", terrain_run, tmp_path)


def test_local_site_has_no_crs(tmp_path):
    terrain = descents.create_terrain(Site(), lambda x, y: 0.1 * y)
    grid = geotiff.read_grid(export_dem(terrain, tmp_path, "--radius", 500, "--resolution", 50) / "dem.tif")
    assert grid.crs is None
    assert geotiff.read_band(tmp_path / "dem.tif")[:, 3] == pytest.approx(0.1 * np.arange(475, -500, -50), abs=0.05)


@pytest.mark.parametrize(
    ("coordinates", "options", "message"),
    [
        ((20, 30), "--crs EPSG:4326", "radius"),
        ((20, 30), "--crs nonsense", "not a known CRS"),
        ((20, 30), "--resolution 0.001", "over 2"),
        ((20, 30), "--resolution -1", "positive"),
        ((20, 180), "--crs IAU_2015:30110", "crosses an edge"),
    ],
)
def test_invalid_grid_is_rejected_without_writing(tmp_path, coordinates, options, message):
    with pytest.raises(SystemExit, match=message):
        export_dem(create_hill(*coordinates), tmp_path, *options.split())
    assert not list(tmp_path.iterdir())


def test_grid_without_overlap_is_rejected(tmp_path):
    like = export_dem(create_hill(25, 30), tmp_path / "a", "--resolution", 200) / "dem.tif"
    with pytest.raises(SystemExit, match="holds none"):
        export_dem(create_hill(), tmp_path / "b", "--like", like)


def test_exported_dem_is_valid_prior_and_simulator_input(tmp_path, capsys):
    terrain = create_hill()
    dem = (
        export_dem(terrain, tmp_path / "a", "--crs", "IAU_2015:30110", "--resolution", 20, "--radius", 3000) / "dem.tif"
    )
    x, y, z = ground_points.read_ground_points(dem, terrain.site, np.array([[0, 0, 900.0], [0, 0, 300]]), 1).positions.T
    assert [x[z.argmax()], y[z.argmax()], z.max()] == pytest.approx([*PEAK, 100], abs=12)

    run_sciray("simulate", "descent", "--dem", dem, "--output-dir", tmp_path / "b", "--frames", 3, "--pixels", 96)
    truth = tmp_path / "b/truth.tif"
    expected = geotiff.read_band(export_dem(terrain, tmp_path / "c", "--like", truth) / "dem.tif")
    assert geotiff.read_band(truth) == pytest.approx(expected, abs=1.5)
    assert read_descent(tmp_path / "b").site.body == "moon"
    capsys.readouterr()
    run_sciray("inspect", tmp_path / "b", "--json", "--preview", tmp_path / "a.png")
    assert json.loads(capsys.readouterr().out)["latitude_longitude"] == pytest.approx([20, 30], abs=0.01)


def test_surface_options_are_checked_before_any_work(tmp_path):
    with pytest.raises(SystemExit, match=r"GB of memory. Give --cells \d+ or less"):
        export_run("surface", STORED / "ghnaf/config.yml", tmp_path, "--cells", 2000)
    with pytest.raises(SystemExit, match="--level has no effect on a terrain"):
        export_run("surface", STORED / "planetary/config.yml", tmp_path, "--level", 0.1)
    with pytest.raises(SystemExit, match="--cells has no effect on a hidden scene"):
        export_run("surface", STORED / "trinlos/config.yml", tmp_path, "--cells", 100)
