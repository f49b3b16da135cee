"""transforms.json, images at their full bit depth, and files of ground points."""

import json
import shutil
from dataclasses import astuple

import cv2
import numpy as np
import pytest
import tifffile

from sciray.errors import UserError
from sciray.formats import images
from sciray.formats.terrain import altimetry
from sciray.reading.descents import read_descent
from sciray.reading.ground_points import read_ground_points
from sciray.terrain.site import Site

MOON = Site("moon", 1737400.0, np.radians(20), np.radians(-179.999), -1000)
CAMERAS = np.array([[0, 0, 900.0], [0, 0, 300]])


def test_descent_round_trips(flight, descent_dir):
    expected, actual = flight[0], read_descent(descent_dir)
    np.testing.assert_allclose(actual.images, expected.images, atol=0.5, rtol=0)
    for actual_values, expected_values in zip(astuple(actual.frames), astuple(expected.frames), strict=True):
        assert np.allclose(actual_values, expected_values)
    assert astuple(actual.site) == pytest.approx(astuple(expected.site))


@pytest.mark.parametrize(
    ("suffix", "dtype", "max_value"),
    [(".png", np.uint16, 65535), (".tif", np.uint16, 4095), (".tif", np.float32, 1e-3), (".png", np.uint8, 255)],
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_images_keep_their_bit_depth(tmp_path, suffix, dtype, max_value, channel_count):
    values = (np.random.default_rng(0).random((9, 7, channel_count)) * max_value).astype(dtype)
    path = tmp_path / f"a{suffix}"
    images.write_image(path, values, dtype)
    np.testing.assert_array_equal(images.read_image(path, "linear", None), values)
    if dtype == np.float32:
        np.testing.assert_array_equal(np.atleast_3d(tifffile.imread(path)), values)


def test_8_bit_image_is_decoded_as_srgb_and_masked_by_a_color_jpeg(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((32, 32), 128, np.uint8))
    cv2.imwrite(str(tmp_path / "mask.jpg"), np.uint8(255 * (np.indices((32, 32, 3))[1] > 12)))
    image = images.read_image(tmp_path / "a.png", None, tmp_path / "mask.jpg")
    assert np.isnan(image[:, :13]).all()
    assert image[:, 13:] / 255 == pytest.approx(0.2159, abs=1e-4)


def convert_to_opencv_axes(document):
    for frame in document["frames"]:
        frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * [1, -1, -1, 1]).tolist()


@pytest.mark.parametrize(
    ("edit_document", "message"),
    [
        (lambda document: document.pop("fl_x"), r"transforms\.json lacks the entry 'fl_x'"),
        (lambda document: document.update(w=100), "its lens is for 100x"),
        (lambda document: document.update(body="pluto"), "not pluto.*radius_m"),
        (lambda document: document.update(camera_model="EQUIRECTANGULAR"), "not supported"),
        (lambda document: document["origin"].update(height_m=1737400), "height_m 1737400.*not a radius"),
        (lambda document: document.update(frames=document["frames"][:1]), "at least two"),
        (lambda document: document["frames"][0].update(transform_matrix=np.diag([1, 1, -1, 1]).tolist()), "mirrors"),
        (convert_to_opencv_axes, "looks down"),
    ],
)
def test_invalid_transforms_are_rejected(descent_dir, tmp_path, edit_document, message):
    path = shutil.copytree(descent_dir, tmp_path / "copy") / "transforms.json"
    document = json.loads(path.read_text())
    edit_document(document)
    path.write_text(json.dumps(document))
    with pytest.raises(UserError, match=message):
        read_descent(path.parent)


@pytest.mark.parametrize(
    "text",
    [
        "lon,lat,height\n-179.999,20,-990\n179.999,20,-980\n",
        "\ufeffLOLA shots\r\n\r\nPt_Longitude; Pt_Latitude; Pt_Radius\r\n"
        "180,001;20;1736,410\r\n;;\r\n179,999;20;1736,420\r\n",
        "# latitude_deg longitude_deg radius_m\n20  180.001 1736410\n20 0 nan\n20\t179.999 1736420",
    ],
)
def test_altimetry_table_dialects(tmp_path, text):
    pytest.importorskip("pyproj")
    (tmp_path / "a.csv").write_bytes(text.encode())
    positions = read_ground_points(tmp_path / "a.csv", MOON, CAMERAS, 1).positions
    east = -np.radians(0.002) * 1736420 * np.cos(np.radians(20))
    assert positions[positions[:, 2].argsort()] == pytest.approx(np.array([[0, 0, 10], [east, 0, 20]]), abs=0.01)


@pytest.mark.parametrize(
    ("text", "body", "message"),
    [
        ("1,2,3\n", "moon", "header"),
        ("x,y,z\n1,2,three\n", "moon", "line 2"),
        ("lon,lat,elevation\n1,2,3\n", "mars", "areoid"),
    ],
)
def test_invalid_or_ambiguous_altimetry_is_rejected(tmp_path, text, body, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        altimetry.read_points(tmp_path / "a.csv", Site(body, 1e6, 0, 0))


@pytest.mark.parametrize("suffix", [".ply", ".laz"])
def test_point_cloud_is_read_in_the_site_frame(tmp_path, suffix):
    expected, path = np.random.default_rng(0).uniform(-100, 100, (50, 3)), tmp_path / f"a{suffix}"
    if suffix == ".ply":
        pytest.importorskip("trimesh").PointCloud(expected).export(path)
    else:
        cloud = pytest.importorskip("laspy").create()
        cloud.x, cloud.y, cloud.z = expected.T
        cloud.write(path)
    actual = read_ground_points(path, MOON, CAMERAS, 1).positions
    assert np.sort(actual, 0) == pytest.approx(np.sort(expected, 0), abs=0.01)
