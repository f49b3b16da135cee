"""The OpenCV camera models against OpenCV, and the conversion of CAHVOR(E) models to them."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from sciray.terrain.cahvor import Cahvor
from sciray.terrain.lens import Lens

CAMERA_MATRIX = np.array([[300.0, 0, 310.5], [0, 290, 250.5], [0, 0, 1]])
PERSEVERANCE_LCAM = Cahvor(
    center=np.array([701403.201675757, 3145680.62090063, 1075894.363558644]),
    axis=np.array([-0.171207, -0.938368, -0.300257]),
    horizontal=np.array([402.013, -460.182, -500.756]),
    vertical=np.array([241.732, -699.869, 298.075]),
    optical=np.array([-0.170765, -0.938306, -0.300702]),
    radial=np.array([-1.165e-6, 0.120304, 0.033668]),
    linearity=0.0,
)


@pytest.mark.parametrize("is_fisheye", [True, False])
def test_projection_matches_opencv_and_is_inverted_by_the_rays(is_fisheye):
    points, zero = np.random.default_rng(0).uniform([-1, -1, 1.5], [1, 1, 3], (50, 3)), np.zeros(3)
    if is_fisheye:
        points *= (4, 4, 1)
        lens = Lens(300, 290, 310.5, 250.5, k1=0.08, k2=-0.01, k3=0.002, k4=0.0003, fisheye=1.0).with_max_radius()
        coefficients = np.array([lens.k1, lens.k2, lens.k3, lens.k4])
        expected, _ = cv2.fisheye.projectPoints(points[None], zero, zero, CAMERA_MATRIX, coefficients)
    else:
        lens = Lens(300, 290, 310.5, 250.5, k1=-0.2, k2=0.05, k3=0.01, p1=0.002, p2=-0.003).with_max_radius()
        coefficients = np.array([lens.k1, lens.k2, lens.p1, lens.p2, lens.k3])
        expected, _ = cv2.projectPoints(points, zero, zero, CAMERA_MATRIX, coefficients)
    pixels = lens.project_points(*points.T)
    assert np.stack(pixels, 1) == pytest.approx(expected.reshape(-1, 2), abs=1e-6)
    directions = points / np.linalg.norm(points, axis=1, keepdims=True)
    assert np.stack(lens.compute_rays(*pixels), 1) == pytest.approx(directions, abs=1e-5)


def test_ray_through_the_principal_point_is_the_optical_axis():
    lens = Lens(20, 20, 32.5, 32.5, fisheye=1.0).with_max_radius()
    ray = lens.compute_rays(torch.tensor([32.5]), torch.tensor([32.5]))
    assert torch.cat(ray).tolist() == pytest.approx([0, 0, 1])


@pytest.mark.parametrize("linearity", [0, 1, 0.37, -0.2])
def test_opencv_lens_reproduces_a_cahvore_model(linearity):
    model = replace(PERSEVERANCE_LCAM, linearity=linearity)
    rotation, lens = model.to_opencv((1024, 1024))
    pixels = np.random.default_rng(0).uniform(0, 1024, (2, 200))
    rays = np.stack(lens.compute_rays(*pixels), 1) @ rotation.T
    np.testing.assert_allclose(model.project_rays(rays), pixels, atol=0.2)
    assert (lens.fx, lens.fy) == pytest.approx((600.5, 600.5), abs=0.3)
    np.testing.assert_allclose(model.project_rays(model.axis[None])[:, 0], (513.35 + 0.5, 525.85 + 0.5), atol=0.02)
