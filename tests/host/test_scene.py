import numpy as np
import pytest

from sciray.host.xray import scene
from sciray.xray.projector import compute_detector_rays
from tests.support import scenes

GEOMETRIES = scenes.create_geometries(3) | {"rows-down": scenes.create_orbit(3, pitch=(-2.0, 3.0), offset=(5, 7))}


def assert_rays_match_pixels(bundle, scene_frame, geometry, view_index, pixel_indices):
    """Assert that the rays of `bundle` are those of the (2, rows, columns) `pixel_indices` in one view."""
    points, directions = (vectors[view_index] for vectors in geometry.lines(*pixel_indices.reshape(2, -1)))
    np.testing.assert_allclose(bundle.directions.reshape(-1, 3).numpy() @ scene_frame.axes, directions, atol=1e-5)
    origins = scene_frame.positions(bundle.origins.reshape(-1, 3).numpy())
    np.testing.assert_allclose(np.cross(origins - points, directions), 0, atol=1e-3)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_cameras_generate_detector_rays(name):
    geometry = GEOMETRIES[name].apply_transform(np.eye(3), [20.0, -30.0, 5.0])
    scene_frame = scene.compute_scene_frame(geometry)
    bundle = scene.to_cameras(geometry, scene_frame).generate_rays(1)
    pixel_indices = scene.to_camera_orientation(np.indices(geometry.shape), geometry)
    assert_rays_match_pixels(bundle, scene_frame, geometry, 1, pixel_indices)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometry_from_camera_has_same_rays(name):
    scene_frame = scene.compute_scene_frame(GEOMETRIES[name])
    camera = scene.to_cameras(GEOMETRIES[name], scene_frame)[1:2]
    geometry = scene.to_geometry(camera, scene_frame)
    assert_rays_match_pixels(camera.generate_rays(0), scene_frame, geometry, 0, np.indices(geometry.shape))


def test_ray_bundle_round_trip():
    geometry = scenes.create_orbit(2)
    rays, scene_frame = compute_detector_rays(geometry, scenes.GRID, scenes.CPU), scene.compute_scene_frame(geometry)
    bundle = scene.to_ray_bundle(rays, scenes.GRID, scene_frame)
    np.testing.assert_allclose(bundle.directions.norm(dim=1), 1, atol=1e-5)
    restored_rays = scene.to_grid_rays(bundle, scene_frame, scenes.GRID)
    np.testing.assert_allclose(restored_rays.origins, rays.origins, atol=1e-4)
    np.testing.assert_allclose(restored_rays.directions, rays.directions, atol=1e-6)
