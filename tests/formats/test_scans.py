"""The research formats: NAF, R2-Gaussian and RTK."""

import json
import os
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from sciray.errors import UserError
from sciray.formats import metaimage
from sciray.formats.ct import rtk
from sciray.formats.volumes import read_volume
from sciray.reading.scans import ScanOptions, read_scan
from sciray.xray import phantom
from sciray.xray.grid import Grid, Volume
from sciray.xray.projector import project_views
from tests.support import scenes

ANGLES = np.array([0.0, 0.9, 2.5, 4.0])
ROW_COUNT, COLUMN_COUNT = 20, 30
BALL_CENTER = np.array([12.0, -7.0, 9.0])


def project_ball_as_tigre(column_offset, vertical_offset):
    """Return the chords of a ball, from the format's description: the source on +x at angle 0, rows towards -z."""
    outward = np.stack([np.cos(ANGLES), np.sin(ANGLES), 0 * ANGLES], -1)[:, None, None]
    u = ((np.arange(COLUMN_COUNT) + 0.5 - COLUMN_COUNT / 2) * 3 + column_offset)[:, None] * np.cross([0, 0, 1], outward)
    v = (vertical_offset - (np.arange(ROW_COUNT) + 0.5 - ROW_COUNT / 2) * 4)[:, None, None] * np.array([0, 0, 1])
    directions = -450 * outward + u + v
    distances = np.linalg.norm(np.cross(300 * outward - BALL_CENTER, directions), axis=-1) / np.linalg.norm(
        directions, axis=-1
    )
    return 2 * np.sqrt(np.maximum(10**2 - distances**2, 0))


def assert_shows_the_ball(scan):
    expected = phantom.compute_line_integrals(
        scan.geometry, scenes.CPU, (phantom.Ellipsoid(tuple(BALL_CENTER), (10, 10, 10), 1),)
    )
    assert scan.projections.max() > 15
    np.testing.assert_allclose(scan.projections, expected, atol=0.05)


def build_naf_data():
    views = {"angles": ANGLES, "projections": project_ball_as_tigre(5, -8)}
    scanner = {"DSD": np.float64(450), "DSO": 300, "dDetector": [4, 3], "offDetector": np.array([5, 8]), "mode": "cone"}
    return scanner | {"train": views, "val": {"angles": np.array([]), "projections": np.array([])}}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_naf_pickle(tmp_path, protocol):
    data = build_naf_data()
    data["train"]["projections"] = np.asfortranarray(data["train"]["projections"].astype(">f4"))
    (tmp_path / "Ball.PICKLE").write_bytes(pickle.dumps(data, protocol))
    scan = read_scan(tmp_path)
    assert_shows_the_ball(scan)
    assert (scan.unit, scan.held_out) == ("mm", None)


def test_naf_validation_views_are_held_out(tmp_path):
    data = build_naf_data()
    data["val"] = {"angles": list(ANGLES), "projections": list(data["train"]["projections"])}
    (tmp_path / "ball.pickle").write_bytes(pickle.dumps(data))
    assert_shows_the_ball(read_scan(tmp_path / "ball.pickle").held_out)


@pytest.mark.parametrize("wrap", [lambda payload: payload, lambda payload: np.array([payload], object)])
def test_a_pickle_runs_no_code(tmp_path, wrap):
    class CodeOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "ball.pickle").write_bytes(pickle.dumps(build_naf_data() | {"image": wrap(CodeOnLoad())}))
    with pytest.raises(UserError, match="not a pickle of plain data"):
        read_scan(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.pop("DSO"), "lacks the entry 'dso'"),
        (lambda data: data.update(DSO=900), "source is 900"),
        (lambda data: data.update(dDetector=[0, 1]), "pixel size"),
        (lambda data: data["train"].update(angles=np.degrees(ANGLES)), "degrees"),
        (lambda data: data["train"].update(angles=ANGLES[:3]), r"\(3, 20, 30\)"),
    ],
)
def test_an_invalid_pickle_is_rejected_with_its_cause(tmp_path, change, message):
    change(data := build_naf_data())
    (tmp_path / "ball.pickle").write_bytes(pickle.dumps(data))
    with pytest.raises(UserError, match=message):
        read_scan(tmp_path)


def test_r2_gaussian(tmp_path):
    (tmp_path / "proj").mkdir()
    views = []
    for index, (angle, image) in enumerate(zip(ANGLES, project_ball_as_tigre(5, 8), strict=True)):
        np.save(tmp_path / f"proj/{index}.npy", image)
        views.append({"file_path": f"proj\\{index}.npy", "angle": angle})
    scanner = {"mode": "cone", "DSD": 4.5, "DSO": 3, "nDetector": [ROW_COUNT, COLUMN_COUNT], "sDetector": [0.8, 0.9]}
    metadata = {"scanner": scanner | {"offDetector": [0.05, 0.08]}, "proj_train": views, "proj_test": views[:2]}
    (tmp_path / "meta_data.json").write_text(json.dumps(metadata), "utf-8-sig")
    assert read_scan(tmp_path).unit == "input unit"
    scan = read_scan(tmp_path, ScanOptions(mm_per_unit=100))
    assert_shows_the_ball(scan)
    assert_shows_the_ball(scan.held_out)
    assert scan.unit == "mm"


@pytest.mark.parametrize("name", scenes.create_geometries(3))
def test_rtk_round_trip(tmp_path, name):
    scan = scenes.simulate_scan(scenes.create_geometries(5)[name].apply_transform(np.eye(3), [3.0, -4.0, 5.0]))
    rtk.write_scan(tmp_path, scan)
    reread = read_scan(tmp_path)
    np.testing.assert_array_equal(reread.projections, scan.projections)
    np.testing.assert_allclose(
        reread.geometry.compute_projection_matrices(), scan.geometry.compute_projection_matrices(), atol=1e-8
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<SourceOffsetX>0.0", "<SourceOffsetX>0..5", "sourceoffsetx is '0..5'"),
        ("</RTKThreeDCircularGeometry>", "", "not well-formed"),
        ("<Projection>", "<Projection></Projection><Projection>", "lists 4 views"),
        ("<Projection>", "<Projection><RadiusCylindricalDetector>9</RadiusCylindricalDetector>", "curved"),
    ],
)
def test_invalid_rtk_geometry_is_rejected_with_its_cause(tmp_path, old, new, message):
    rtk.write_scan(tmp_path, scenes.simulate_scan(scenes.create_orbit(3)))
    path = tmp_path / "geometry.xml"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=message):
        read_scan(tmp_path)


def test_the_stack_is_found_and_checked(tmp_path):
    rtk.write_scan(tmp_path, scenes.simulate_scan(scenes.create_orbit(3)))
    metaimage.write_volume(tmp_path / "truth.mha", Volume(np.zeros(scenes.GRID.shape), scenes.GRID), "")
    stack = tmp_path / "projections.mha"
    assert read_scan(stack).projections.shape == (3, 64, 64)
    stack.write_bytes(stack.read_bytes()[:9000])
    with pytest.raises(UserError, match="truncated"):
        read_scan(tmp_path)


def test_the_projector_reproduces_that_of_rtk(cases, device):
    scan, truth = read_scan(cases / "engine/test"), read_volume(cases / "engine/truth.mha")
    projections = project_views(torch.tensor(truth.values, device=device), truth.grid, scan.geometry).cpu().numpy()
    assert np.linalg.norm(projections - scan.projections) < 0.02 * np.linalg.norm(scan.projections)


def test_all_nine_parameters_give_the_matrix_that_rtk_computes(tmp_path):
    parameters = {
        "SourceToDetectorDistance": 450, "SourceToIsocenterDistance": 305, "SourceOffsetX": 3, "SourceOffsetY": 4,
        "ProjectionOffsetX": 5, "ProjectionOffsetY": -8, "InPlaneAngle": 348, "OutOfPlaneAngle": 7.5, "GantryAngle": 50,
    }  # fmt: skip
    from_rtk_2_7 = [
        [-275.097518620, 93.020892251, 343.762227206, 1960],
        [-95.037226966, -437.967049892, 42.388544434, -1860],
        [0.759490827, -0.130526192, 0.637288473, -305],
    ]
    view = "".join(f"<{name}>{value}</{name}>" for name, value in parameters.items())
    (tmp_path / "geometry.xml").write_text(
        f"<RTKThreeDCircularGeometry><Projection>{view}</Projection></RTKThreeDCircularGeometry>"
    )
    metaimage.write_volume(
        tmp_path / "p.mha", Volume(np.zeros((1, 5, 7)), Grid((1, 5, 7), np.zeros(3), np.eye(3)[::-1])), ""
    )
    scan = rtk.read_record(tmp_path / "geometry.xml").load_scan()
    np.testing.assert_allclose(
        -450 * scan.geometry.compute_projection_matrices()[0, [1, 0, 2]], from_rtk_2_7, atol=1e-6
    )

    rtk.write_scan(tmp_path, scan)
    written = np.array(ElementTree.parse(tmp_path / "geometry.xml").findtext(".//Matrix").split(), float)
    to_middle = np.array([[1, 0, -3], [0, 1, -2], [0, 0, 1]])
    np.testing.assert_allclose(written.reshape(3, 4), to_middle @ from_rtk_2_7, atol=1e-6)
