"""The terrain solver: coarse-to-fine Gauss-Newton on a height map, the poses and the photometry.

It minimises

    the photometric residual: the weighted variance, between frames, of each cell's square-root albedo
    + a curvature regulariser on the heights
    + a smoothness regulariser on the log albedo, which is shape from shading
    + the squared height errors at the control points
    + Gaussian priors on the pose corrections and the Hapke parameters

where a frame's albedo is its pixel value divided by its gain and by Hapke's I/F. Each step linearises the residual once
(`photometric_residual`), and then updates three blocks of unknowns from that linearisation: the heights by
preconditioned conjugate gradients (`gauss_newton`, `height_update`), the gains and the Hapke parameters
(`photometry_update`), and the poses by the Schur complement (`pose_update`).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from planetary_ns.solver import gauss_newton
from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.image_sampling import Scene
from planetary_ns.solver.photometric_residual import apply_box_filter, estimate_sharpest_albedo, linearize_residual
from planetary_ns.solver.photometry_update import update_photometry
from planetary_ns.solver.pose_update import update_poses
from sciray.errors import UserError
from sciray.terrain.descent import Descent
from sciray.terrain.hapke import HapkeParameters
from sciray.terrain.height_map import HeightMap
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import Array, GroundPoints
from sciray.terrain.terrain import Terrain, fill_holes

INITIAL_COARSENING = 4
"""The ratio of the final to the initial cell count. There are three levels, each twice as fine as the previous one."""
_NOMINAL_RADIANCE_FACTOR = 0.1
"""The I/F that the initial gains assume."""


@dataclass(frozen=True)
class Observations:
    """A descent's images on the solver's device."""

    descent: Descent
    channels: Tensor
    """(1 or 3, F, rows, columns) radiance relative to the white level. NaN is masked, and infinity is held out."""

    @classmethod
    def from_descent(cls, descent: Descent, held_out_mask: Array | None, device: torch.device) -> Self:
        channels = torch.as_tensor(descent.images, device=device).movedim(-1, 0).div(descent.white_level).contiguous()
        if held_out_mask is not None:
            channels.masked_fill_(torch.as_tensor(held_out_mask, device=device) & channels[0].isfinite(), torch.inf)
        return cls(descent, channels)

    @cached_property
    def gray(self) -> Tensor:
        """(F, rows, columns) the mean of the channels."""
        return self.channels.mean(0) if len(self.channels) > 1 else self.channels[0]

    def create_terrain(
        self, scene: Scene, albedo: Tensor, view_counts: Tensor, uncertainty: Tensor | None = None
    ) -> Terrain:
        """`albedo` is (C, n, n). It may have NaNs, and one channel where the images have three."""
        return Terrain(
            height_map=scene.height_map,
            site=self.descent.site,
            albedo=fill_holes(albedo).expand(len(self.channels), -1, -1),
            view_counts=view_counts,
            uncertainty=uncertainty,
            photometry=scene.photometry,
            sun=scene.sun,
            white_level=self.descent.white_level,
        )


@dataclass(frozen=True)
class SolverState:
    """What the solver keeps between steps, apart from the terrain."""

    final_cell_count: int
    pose_corrections: Array
    """(F, 6) corrections to the input poses, as `Frames.apply_corrections` takes them."""
    control_points: GroundPoints | None = None
    previous_heights: Tensor | None = None
    """The heights after the previous step, before momentum was added."""


class Estimate(NamedTuple):
    terrain: Terrain
    state: SolverState


def choose_shading_weight(descent: Descent, config: SolverConfig) -> float:
    """Return the default of `TerrainSolver.shading_weight`."""
    return float(descent.images[..., 0].size >= config.min_pixels_for_shading)


def create_initial_terrain(
    observations: Observations, height_map: HeightMap, hapke_preset: HapkeParameters | None, config: SolverConfig
) -> Terrain:
    """Return the terrain with these heights, and with gains and an albedo that are fitted to the images."""
    gray = observations.gray
    sample = gray[:, :: gray.shape[1] // 64 + 1, :: gray.shape[2] // 64 + 1].flatten(1)
    medians = sample.where(sample.isfinite(), torch.nan).nanmedian(1).values.nan_to_num(1).clamp(min=1e-4)
    if hapke_preset is None:
        photometry = Photometry(medians, None)
    else:
        photometry = Photometry(medians * (1 / _NOMINAL_RADIANCE_FACTOR), gray.new_tensor(hapke_preset))
    scene = Scene(gray, observations.descent.frames, height_map, photometry)
    for _ in range(2):
        linearization = linearize_residual(scene, config)
        scene = replace(scene, photometry=update_photometry(scene, linearization.patch_observations, None, config))
    return observations.create_terrain(scene, linearization.albedo[None], linearization.view_counts)


@dataclass(frozen=True)
class TerrainSolver:
    """It has no state of its own: `run_step` maps one estimate to the next."""

    observations: Observations
    config: SolverConfig
    hapke_prior_mean: HapkeParameters | None
    """If None, the Hapke parameters are not fitted."""
    refine_poses: bool = True
    shading_weight: float = 1.0
    """Factor on the shape-from-shading term."""

    def run_step(self, estimate: Estimate, step: int, step_count: int) -> Estimate:
        """Run step `step` of `step_count`. With several ranks, every rank must make the call.

        The last step is on the finest grid, and estimates the albedo at full resolution and in colour.
        """
        (terrain, state), config = estimate, self.config
        height_map, previous_heights = terrain.height_map, state.previous_heights
        cell_count = self._get_cell_count(estimate, step, step_count)
        if cell_count != height_map.grid.cell_count:
            height_map, previous_heights = height_map.resample_heights(cell_count), None
        frames = self.observations.descent.frames.apply_corrections(state.pose_corrections)
        scene = Scene(self.observations.gray, frames, height_map, terrain.photometry)

        linearization = linearize_residual(scene, config, is_distributed=True)
        control_point_term = None
        if state.control_points is not None:
            control_point_term = gauss_newton.linearize_control_points(height_map, state.control_points)
        problem = gauss_newton.build_height_problem(
            scene, linearization, control_point_term, self.shading_weight, config
        )
        height_map = gauss_newton.update_heights(problem, config)
        if not height_map.heights.isfinite().all():
            raise UserError(
                f"the heights are not finite at step {step}. Earlier checkpoints are kept. Check the poses."
            )
        photometry = update_photometry(scene, linearization.patch_observations, self.hapke_prior_mean, config)
        corrections = state.pose_corrections
        if self.refine_poses and step < step_count - config.fixed_pose_step_count:
            corrections = update_poses(scene, linearization.patch_observations, corrections, control_point_term, config)
        state = replace(state, pose_corrections=corrections, previous_heights=height_map.heights)

        is_last_step = step >= step_count - 1
        is_last_on_level = is_last_step or self._get_cell_count(estimate, step + 1, step_count) != cell_count
        if previous_heights is not None and not is_last_on_level:
            height_map = self._add_momentum(height_map, previous_heights)
        scene = replace(scene, height_map=height_map, photometry=photometry)
        albedo, view_counts = linearization.albedo[None], linearization.view_counts
        if is_last_step:
            channel_estimates = [
                estimate_sharpest_albedo(replace(scene, images=images), config) for images in self.observations.channels
            ]
            albedo = torch.stack([channel.albedo for channel in channel_estimates])
            view_counts = channel_estimates[0].view_counts
        uncertainty = config.uncertainty_scale * problem.estimate_variance().sqrt()
        return Estimate(self.observations.create_terrain(scene, albedo, view_counts, uncertainty), state)

    def _get_cell_count(self, estimate: Estimate, step: int, step_count: int) -> int:
        """Return the grid size at `step`. It never decreases, even if a resumed run has a larger `step_count`."""
        remaining_fraction = (step_count - 1 - step) / step_count
        if remaining_fraction < self.config.fine_level_fraction:
            coarsening = 1
        elif remaining_fraction < self.config.middle_level_fraction:
            coarsening = 2
        else:
            coarsening = INITIAL_COARSENING
        return max(estimate.state.final_cell_count // coarsening, estimate.terrain.height_map.grid.cell_count)

    def _add_momentum(self, height_map: HeightMap, previous_heights: Tensor) -> HeightMap:
        """Extrapolate the low frequencies of the last update, which converge slowly. High ones would be unstable."""
        heights = height_map.heights
        smooth_update = apply_box_filter(heights - previous_heights, 2)
        return replace(height_map, heights=heights + self.config.momentum * smooth_update)
