"""OpenCV's pinhole (Brown-Conrady) and fisheye (Kannala-Brandt) camera models.

A camera has x right, y down and z forward. The centre of the first pixel is at 0.5.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.kernels.array_namespace import AnyArray, get_namespace

_INVALID_COLUMN = -1e6
_MAX_PINHOLE_RADIUS = math.tan(math.radians(85))
_MIN_RADIAL_DERIVATIVE = 0.05
"""Below this derivative of the distorted radius, the distortion is treated as not invertible."""
_MAX_NEWTON_STEPS = 12
_MAX_FIT_RESIDUAL = 1.0
"""Pixels per 1000 pixels of the image's longer side, and at least this."""
_MIN_FIT_RAY_COUNT = 100


class Lens(NamedTuple):
    """A camera's intrinsics. A field is a number, or an array that broadcasts against the points."""

    fx: AnyArray
    fy: AnyArray
    cx: AnyArray
    cy: AnyArray
    k1: AnyArray = 0.0
    k2: AnyArray = 0.0
    k3: AnyArray = 0.0
    k4: AnyArray = 0.0
    p1: AnyArray = 0.0
    p2: AnyArray = 0.0
    fisheye: AnyArray = 0.0
    """1 if the undistorted radius is the angle from the optical axis, and 0 if it is the tangent of that angle."""
    max_radius: AnyArray = 0.0
    """The undistorted radius up to which the distortion is invertible. `with_max_radius` computes it."""

    def with_max_radius(self) -> "Lens":
        radii = np.linspace(0, 0.99 * math.pi if self.fisheye else _MAX_PINHOLE_RADIUS, 2000)
        is_invertible = np.logical_and.accumulate(self._compute_radial_derivative(radii**2) > _MIN_RADIAL_DERIVATIVE)
        return self._replace(max_radius=float(radii[is_invertible][-1]))

    def project_points(self, x: AnyArray, y: AnyArray, z: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the columns and rows of points in the camera's frame. Beyond `max_radius`, the column is -1e6."""
        xp = get_namespace(x)
        axis_distance = xp.sqrt(x * x + y * y + 1e-12 * z * z + 1e-30)
        fisheye_scale = self.fisheye * xp.atan2(axis_distance, z) / axis_distance
        scale = fisheye_scale + (1 - self.fisheye) / xp.clamp_min(z, 0.01 * axis_distance)
        u, v = self._apply_distortion(x * scale, y * scale)
        is_valid = axis_distance * scale < self.max_radius
        return xp.where(is_valid, self.fx * u + self.cx, _INVALID_COLUMN), self.fy * v + self.cy

    def compute_rays(self, columns: AnyArray, rows: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Return x, y and z of the unit vectors through pixels. They are NaN for a pixel that no ray projects to."""
        xp = get_namespace(columns)
        target_u, target_v = (columns - self.cx) / self.fx, (rows - self.cy) / self.fy
        u, v = target_u, target_v
        # Newton's method, with the Jacobian approximated by the radial derivative.
        for _ in range(_MAX_NEWTON_STEPS):
            distorted_u, distorted_v = self._apply_distortion(u, v)
            residual_u, residual_v = distorted_u - target_u, distorted_v - target_v
            residual = abs(residual_u) + abs(residual_v)
            if (residual < 1e-6).all():
                break
            derivative = xp.clamp_min(self._compute_radial_derivative(u * u + v * v), _MIN_RADIAL_DERIVATIVE)
            u, v = u - residual_u / derivative, v - residual_v / derivative
            clamp_factor = xp.clamp_max(self.max_radius / xp.sqrt(u * u + v * v + 1e-20), 1)
            u, v = u * clamp_factor, v * clamp_factor
        radius = xp.sqrt(u * u + v * v + 1e-20)
        theta = self.fisheye * radius + (1 - self.fisheye) * xp.atan(radius)
        theta = xp.where((residual < 1e-4) & (radius < self.max_radius), theta, math.nan)
        return u * xp.sin(theta) / radius, v * xp.sin(theta) / radius, xp.cos(theta)

    def _apply_distortion(self, u: AnyArray, v: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return normalised image coordinates after radial and tangential distortion."""
        r2 = u * u + v * v
        radial_factor = 1 + r2 * (self.k1 + r2 * (self.k2 + r2 * (self.k3 + r2 * self.k4)))
        factor = radial_factor + 2 * (self.p1 * v + self.p2 * u)
        return u * factor + self.p2 * r2, v * factor + self.p1 * r2

    def _compute_radial_derivative(self, r2: AnyArray) -> AnyArray:
        """Return the derivative of the distorted radius by the undistorted radius r, at `r2` = r^2."""
        return 1 + r2 * (3 * self.k1 + r2 * (5 * self.k2 + r2 * (7 * self.k3 + r2 * 9 * self.k4)))


def fit_lens(project_rays: Callable[[AnyArray], AnyArray], shape: tuple[int, ...], *, fisheye: bool) -> Lens:
    """Return the OpenCV lens that best reproduces another camera model, by least squares on the pixel positions.

    Args:
        project_rays: the other model, from (N, 3) rays in the camera's frame to (2, N) columns and rows.
        shape: the image's rows and columns. Only rays that project into the image are fitted.
        fisheye: whether to fit the fisheye model or the pinhole model.
    """
    from scipy.optimize import least_squares

    min_angle = 1e-3
    thetas, phis = np.meshgrid(np.geomspace(min_angle, 1.85 if fisheye else 1.4, 160), np.arange(24) * math.tau / 24)
    rays = np.stack([np.sin(thetas) * np.cos(phis), np.sin(thetas) * np.sin(phis), np.cos(thetas)], -1)
    pixels = np.nan_to_num(project_rays(rays.reshape(-1, 3)), nan=_INVALID_COLUMN).reshape(2, *thetas.shape)
    principal_point = pixels[:, :, 0].mean(1)
    radii = np.hypot(*(pixels - principal_point[:, None, None]))
    # Beyond the maximum of the distorted radius, rays project into the image again.
    is_valid = np.logical_and.accumulate(np.diff(radii, prepend=0) > 0, 1)
    is_valid &= (pixels >= 0).all(0) & (pixels[0] <= shape[1]) & (pixels[1] <= shape[0])
    if is_valid.sum() < _MIN_FIT_RAY_COUNT:
        raise UserError(
            f"the camera model does not suit images of {shape[1]}x{shape[0]} pixels: its principal point is at "
            f"({principal_point[0]:.6g}, {principal_point[1]:.6g})."
        )

    def compute_residuals(parameters: AnyArray) -> AnyArray:
        lens = Lens(*parameters)._replace(fisheye=float(fisheye), max_radius=math.inf)
        return (np.array(lens.project_points(*rays[is_valid].T)) - pixels[:, is_valid]).ravel()

    focal_length = radii[:, 0].mean() / min_angle
    initial_parameters = [focal_length, focal_length, *principal_point, *np.zeros(6)]
    fit = least_squares(compute_residuals, initial_parameters, x_scale="jac", method="lm")
    max_residual, tolerance = np.abs(fit.fun).max(), _MAX_FIT_RESIDUAL * max(max(shape[:2]) / 1000, 1)
    if max_residual > tolerance:
        raise UserError(
            f"the camera model differs from the nearest OpenCV lens by {max_residual:.2g} pixels, and the limit is "
            f"{tolerance:.2g}. Undistort the images first."
        )
    return Lens(*fit.x.tolist())._replace(fisheye=float(fisheye)).with_max_radius()
