"""Reference implementations of the Gaussian kernels: plain torch in float64, with no cutoff radius."""

import math

import numpy as np
import torch
from gsplat.utils import normalized_quat_to_rotmat


def compute_covariances(ellipsoids):
    rotations = normalized_quat_to_rotmat(torch.nn.functional.normalize(ellipsoids.quaternions.double()))
    factors = rotations * ellipsoids.log_scales.double().exp()[:, None]
    return factors @ factors.mT


def _evaluate_gaussians(means, covariances, shape):
    """Return (N, *shape) exp(-d^2 / 2), for the Mahalanobis distance d of every element."""
    offsets = means.new_tensor(np.indices(shape).reshape(len(shape), -1).T) - means[:, None]
    return torch.exp(-(offsets @ covariances.inverse() * offsets).sum(-1).view(-1, *shape) / 2)


def _sum_gaussians(means, covariances, masses, shape):
    peaks = masses / ((2 * math.pi) ** len(shape) * covariances.det()).sqrt()
    return torch.tensordot(peaks, _evaluate_gaussians(means, covariances, shape), 1)


def _project_ellipsoids(ellipsoids, matrix, blur):
    """Return the means and the covariances in pixels, and the Jacobians of the projection."""
    matrix = matrix.double().view(3, 4)

    def project_point(point):
        homogeneous = matrix[:, :3] @ point + matrix[:, 3]
        return homogeneous[:2] / homogeneous[2]

    means = ellipsoids.means.double()
    jacobians = torch.vmap(torch.func.jacrev(project_point))(means)
    covariances = jacobians @ compute_covariances(ellipsoids) @ jacobians.mT + blur * torch.eye(2, device=means.device)
    return torch.vmap(project_point)(means), covariances, jacobians


def render_views(gaussians, geometry, blur):
    views = []
    for matrix in gaussians.ellipsoids.compute_projection_matrices(geometry):
        means, covariances, jacobians = _project_ellipsoids(gaussians.ellipsoids, matrix, blur)
        masses = gaussians.masses * (jacobians @ jacobians.mT).det().sqrt()
        views.append(_sum_gaussians(means, covariances, masses, geometry.shape))
    return torch.stack(views)


def voxelize_gaussians(gaussians, grid, blur):
    ellipsoids, frame = gaussians.ellipsoids, gaussians.ellipsoids.frame
    means = ellipsoids.means.double()
    to_grid = means.new_tensor(frame.steps @ np.linalg.inv(grid.steps))
    covariances = to_grid.T @ compute_covariances(ellipsoids) @ to_grid + blur * torch.eye(3, device=means.device)
    masses = gaussians.masses * to_grid.det().abs() / frame.spacing[0]
    indices = means @ to_grid + means.new_tensor(grid.to_indices(frame.origin))
    return _sum_gaussians(indices, covariances, masses, grid.shape)


def composite_views(gaussians, geometry):
    views, ellipsoids = [], gaussians.ellipsoids
    for matrix, normal in zip(ellipsoids.compute_projection_matrices(geometry), geometry.normals, strict=True):
        means, covariances, _ = _project_ellipsoids(ellipsoids, matrix, 0.3)
        alphas = gaussians.opacities[:, None, None] * _evaluate_gaussians(means, covariances, geometry.shape)
        alphas = torch.where(alphas < 1 / 255, 0, alphas.clamp(max=0.99))
        depths = ellipsoids.means @ ellipsoids.means.new_tensor(ellipsoids.frame.steps @ normal)
        image, transmittance = 0, 1
        for index in depths.argsort():
            image = image + gaussians.intensities[index] * alphas[index] * transmittance
            transmittance = transmittance * (1 - alphas[index])
        views.append(image)
    return torch.stack(views)
