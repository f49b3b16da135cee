"""The meshes of `sciray export surface`."""

import numpy as np
import pytest
import trimesh

from sciray.xray import phantom
from tests.support.commands import export_run


@pytest.mark.parametrize("file_name", ["surface.stl", "surface.ply"])
def test_the_isosurface_of_a_volume_is_closed_and_in_mm(run, tmp_path, file_name):
    mesh = trimesh.load(export_run("surface", run, tmp_path, "--level", 0.012) / file_name)
    outer_surface = max(mesh.split(), key=lambda component: component.area)
    radii = phantom.ELLIPSOIDS[0].radii
    np.testing.assert_allclose(outer_surface.bounds, np.outer([-1, 1], radii), atol=2.5)
    assert outer_surface.volume == pytest.approx(4 / 3 * np.pi * np.prod(radii), rel=0.12)


def test_a_hidden_surface_is_in_meters_and_faces_the_wall(hidden_run, tmp_path):
    mesh = trimesh.load(export_run("surface", hidden_run, tmp_path) / "surface.ply")
    assert np.median(mesh.vertices[:, 2]) == pytest.approx(0.32, abs=0.01)
    assert np.median(mesh.face_normals[:, 2]) < -0.9
