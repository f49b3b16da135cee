"""Penalised weighted least squares (PWLS) on a voxel grid, by ordered subsets with Nesterov momentum.

The solver minimises, over x >= 0,

    sum_i w_i ([A x]_i - p_i)^2 / 2 + beta TV(x),    w_i = 1 / sigma_i,

where A is the projector, p_i a measured line integral and sigma_i the standard deviation of its error. Weighting by
1 / sigma instead of the usual 1 / sigma^2 makes the best beta nearly independent of the dose, and speeds up the
convergence along strongly attenuated rays. The step sizes are those of a separable quadratic surrogate (SQS).

Reference: Kim, Ramani and Fessler, IEEE Transactions on Medical Imaging 34(1), 2015.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sciray.xray import diagnostics
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.measurements import Measurements, create_ordered_subsets
from sciray.xray.projector import Rays, backproject_rays, project_rays
from sciray.xray.regularization import compute_total_variation
from sciray.xray.scan import Scan
from sciray.xray.solver_config import DEFAULT_TV_CONFIG, TvConfig


def compute_reference_attenuation(volume: Tensor) -> float:
    """Return sum(mu^2) / sum(mu) of non-negative values, a mean that is insensitive to air."""
    return float(volume.double().square().sum() / volume.double().sum().clamp(min=1e-300))


def compute_data_term(residuals: Tensor, weights: Tensor) -> Tensor:
    """Return sum(w r^2) / 2, the data term of the PWLS objective, for (N,) residuals r and ray weights w."""
    return (residuals.square() * weights).sum() / 2


def compute_data_curvature(rays: Rays, weights: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return A^T W A 1, the SQS bound on the data term's curvature in each voxel. A 1 is taken as the chord length."""
    t_near, t_far = rays.intersect_box(shape)
    return backproject_rays(weights * (t_far - t_near), rays, shape)


def compute_tv_epsilon(regularization_weight: float, config: TvConfig = DEFAULT_TV_CONFIG) -> float:
    """Return the relative difference between voxels below which TV is quadratic.

    It grows with `regularization_weight`, because the step sizes are limited by epsilon / weight.
    """
    return config.tv_epsilon * math.sqrt(max(regularization_weight, 0.5))


def compute_regularization_unit(geometry: Geometry, grid: Grid, reference_attenuation: float) -> float:
    """Return beta for a regularisation weight of 1, against the data term of all views.

    It makes that weight independent of the length unit, the voxel size and the number of views.
    """
    pixel_areas = np.linalg.norm(np.cross(geometry.row_steps, geometry.column_steps), axis=1)
    rays_per_area = float(np.sum(geometry.magnification**2 / pixel_areas))
    return reference_attenuation * float(grid.spacing[0]) ** 2 * math.sqrt(rays_per_area)


class ProjectedMomentum(torch.optim.Optimizer):
    """Nesterov's accelerated gradient method with projection onto x >= 0.

    The gradients must be preconditioned, that is, divided by their curvature. The parameters hold the extrapolated
    point, which can be slightly negative.
    """

    def __init__(self, params: Iterable[Tensor], lr: float = 1.0, momentum: float = DEFAULT_TV_CONFIG.momentum) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                step = state["step"] = state.get("step", -1) + 1
                feasible = torch.add(parameter, parameter.grad, alpha=-group["lr"]).clamp_(min=0)
                momentum = min(step / (step + 3), group["momentum"])
                torch.lerp(state.get("feasible", feasible), feasible, 1 + momentum, out=parameter)
                state["feasible"] = feasible


def compute_cooldown_factor(step: int, step_count: int) -> float:
    """Return a factor on the step size that falls to 0 over the last 15% of the steps, to damp the limit cycle."""
    return min(max(step_count - step, 0) / (0.15 * step_count), 1.0)


@dataclass
class PwlsProblem:
    """The rays of a scan through one grid, and their noise model. The unknown is relative attenuation."""

    scan: Scan
    grid: Grid
    reference_attenuation: float
    """The attenuation of a voxel whose value is 1, in 1/mm."""
    subsets: list[Measurements]
    is_finest_level: bool = False
    """Whether the solution is the final result. Coarser levels weight the rays more evenly, to converge sooner."""
    config: TvConfig = DEFAULT_TV_CONFIG

    @classmethod
    def from_scan(
        cls,
        scan: Scan,
        grid: Grid,
        reference_attenuation: float,
        device: torch.device,
        *,
        is_finest_level: bool = False,
        config: TvConfig = DEFAULT_TV_CONFIG,
    ) -> Self:
        subsets = [Measurements.from_scan(scan, grid, device, views) for views in create_ordered_subsets(scan)]
        return cls(scan, grid, reference_attenuation, subsets, is_finest_level, config)

    @cached_property
    def air_noise(self) -> float:
        return diagnostics.estimate_air_noise(self.scan)

    @cached_property
    def photon_scale(self) -> float:
        return diagnostics.estimate_photon_scale(self.scan)

    @cached_property
    def regularization_unit(self) -> float:
        """Beta for a regularisation weight of 1, against the data term of one subset."""
        unit = compute_regularization_unit(self.scan.geometry, self.grid, self.reference_attenuation)
        return unit / len(self.subsets)

    def compute_ray_weights(
        self, measurements: Measurements, predicted: Tensor | None = None, extra_variance: Tensor | None = None
    ) -> Tensor:
        """Return (N,) weights 1 / sigma, where sigma^2 is `compute_variance` plus `extra_variance`."""
        variance = self.compute_variance(measurements, predicted)
        if extra_variance is not None:
            variance = variance + extra_variance
        return variance.rsqrt()

    def compute_variance(self, measurements: Measurements, predicted: Tensor | None = None) -> Tensor:
        """Return (N,) the variance of the line integrals, from photon counting and from discretisation.

        The photon noise is evaluated at `predicted`, where that lies within the noise of the measurement. A weight
        computed from the measurement itself favours the pixels that happened to count more photons, which lowers the
        attenuation at a low dose.
        """
        measured = measurements.values
        photon_variance = self._compute_photon_variance(measured)
        if predicted is not None:
            limit = (3 * photon_variance.sqrt()).clamp(max=1)
            expected = predicted.detach().clamp(measured - limit, measured + limit)
            photon_variance = self._compute_photon_variance(expected)
        if self._local_model_errors is None:
            return photon_variance + self._model_error**2
        own_error = measured.clamp(max=self._model_error)
        return photon_variance + torch.maximum(self._local_model_errors[measurements.pixels], own_error) ** 2

    def _compute_photon_variance(self, line_integrals: Tensor) -> Tensor:
        return self.air_noise**2 * (self.photon_scale * line_integrals).clamp(0, 20).exp()

    @cached_property
    def _model_error(self) -> float:
        return self.config.model_error * self.reference_attenuation * float(self.grid.spacing[0])

    @cached_property
    def _local_model_errors(self) -> Tensor | None:
        """The discretisation error of each pixel of the flattened scan, or None if it is the same for all.

        It cannot exceed the nearby line integrals. So the rays that pass beside a dense part keep their weight, and
        the streaks from that part do not obscure a faint one. Where the noise dominates, this makes no difference.
        """
        config = self.config
        min_error = max(
            config.min_model_error_to_noise * self.air_noise, self._model_error / config.max_model_error_ratio
        )
        if not self.is_finest_level or min_error >= self._model_error:
            return None
        pixels = torch.as_tensor(self.scan.projections, device=self.subsets[0].values.device).nan_to_num(0, 0, 0)
        return functional.max_pool2d(pixels, 5, 1, 2).clamp(min_error, self._model_error).flatten()

    def compute_step_sizes(self, get_weights: Callable[[Measurements], Tensor], regularization_weight: float) -> Tensor:
        """Return each voxel's step size: the inverse of a bound on the curvature of one subset's objective.

        `get_weights` returns the (N,) ray weights of a subset.
        """
        config = self.config
        subsets = self.subsets[: config.curvature_subset_count]
        curvature = torch.zeros(self.grid.shape, device=subsets[0].values.device)
        for subset in subsets:
            curvature += compute_data_curvature(subset.rays, get_weights(subset), self.grid.shape)
        # With many subsets, the gradient error of each is a larger part of the step, and momentum accumulates it.
        safety_factor = min(len(self.subsets) / len(subsets), config.max_curvature_factor)
        data_curvature = curvature * (safety_factor * self.reference_attenuation**2 / len(subsets))
        epsilon = compute_tv_epsilon(regularization_weight, config)
        tv_curvature = self.regularization_unit * regularization_weight * 3 / epsilon
        return 1 / (data_curvature + tv_curvature)

    def solve_volume(self, initial_attenuation: Tensor, step_count: int, regularization_weight: float) -> Tensor:
        """Return the attenuation after `step_count` subset updates from `initial_attenuation`, both in 1/mm."""
        volume = (initial_attenuation / self.reference_attenuation).requires_grad_()
        step_sizes = self.compute_step_sizes(self.compute_ray_weights, regularization_weight)
        volume.register_hook(lambda gradient: gradient * step_sizes)
        optimizer = ProjectedMomentum([volume], momentum=self.config.momentum)
        beta = self.regularization_unit * regularization_weight
        epsilon = compute_tv_epsilon(regularization_weight, self.config)
        for step in range(step_count):
            subset = self.subsets[step % len(self.subsets)]
            with torch.enable_grad():
                predicted = self.reference_attenuation * project_rays(volume, subset.rays)
                data_term = compute_data_term(predicted - subset.values, self.compute_ray_weights(subset, predicted))
                (data_term + beta * compute_total_variation(volume, epsilon, config=self.config)).backward()
            optimizer.param_groups[0]["lr"] = compute_cooldown_factor(step, step_count)
            optimizer.step()
            optimizer.zero_grad()
        return volume.detach().clamp(min=0) * self.reference_attenuation
