"""The Model of `planetary`. Each training step is one Gauss-Newton step on all pixels, so it has no optimiser."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from planetary_ns.base import TerrainModel, TerrainModelConfig
from planetary_ns.datamanager import DescentDataManager
from planetary_ns.solver.fit import Estimate, SolverState, TerrainSolver, choose_shading_weight
from sciray.checkpoint import pack_record, unpack_record
from sciray.errors import UserError
from sciray.host.lazy_module import require_initialized
from sciray.host.model import StepFunction, StepResult
from sciray.terrain.descent import Frames


@dataclass
class PlanetaryModelConfig(TerrainModelConfig):
    """Photometric multi-view stereo and shape from shading on a height map, solved by Gauss-Newton."""

    _target: type = field(default_factory=lambda: PlanetaryModel)
    refine_poses: bool = True
    """Refine the poses by photometric bundle adjustment. Poses that are consistent to 0.05 pixels are not changed."""
    shape_from_shading: float | None = None
    """Factor on the weight of the albedo smoothness term, which infers slopes from shading. 0 disables it. The default
    is 1, or 0 if the frames have fewer than 100,000 pixels in total."""

    def check_values(self) -> None:
        super().check_values()
        if self.shape_from_shading is not None and not 0 <= self.shape_from_shading < math.inf:
            raise UserError(f"`shape_from_shading` must be finite and not negative, not {self.shape_from_shading}.")


class PlanetaryModel(TerrainModel):
    """The field holds the terrain. The solver's other state is this module's extra state."""

    config: PlanetaryModelConfig
    _solver: TerrainSolver | None = None
    _solver_state: SolverState | None = None

    @property
    def solver_state(self) -> SolverState:
        return require_initialized(self._solver_state, "the solver's state")

    def get_extra_state(self) -> dict[str, Any]:
        return {name: pack_record(value) for name, value in vars(self.solver_state).items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._solver_state = SolverState(**{name: unpack_record(value, self.device) for name, value in state.items()})

    def initialize_scene(self, datamanager: DescentDataManager) -> None:
        initialization = self.initialize_terrain(datamanager)
        self._solver_state = SolverState(
            final_cell_count=initialization.grid.cell_count,
            pose_corrections=np.zeros((len(self.metadata.frames), 6)),
            control_points=initialization.control_points,
        )

    def prepare_training(self, datamanager: DescentDataManager) -> None:
        config, hapke_preset = self.config, self.get_hapke_preset(datamanager.descent.site)
        shading_weight = config.shape_from_shading
        if shading_weight is None:
            shading_weight = choose_shading_weight(datamanager.descent, config.solver)
            if shading_weight == 0 and hapke_preset is not None:
                note = (
                    f"shape from shading is off: the frames have fewer than {config.solver.min_pixels_for_shading:,} "
                    "pixels, too few for parallax to correct its bias."
                )
                self.report_notes([note])
        self._solver = TerrainSolver(
            datamanager.observations,
            config.solver,
            hapke_prior_mean=hapke_preset if config.learn_soil else None,
            refine_poses=config.refine_poses,
            shading_weight=shading_weight,
        )

    def run_training_step(
        self, step: int, run_gradient_step: StepFunction, run_forward_pass: StepFunction
    ) -> StepResult:
        solver = require_initialized(self._solver, "the solver")
        estimate = solver.run_step(Estimate(self.field.get_terrain(), self.solver_state), step, self.total_step_count)
        self.field.set_terrain(estimate.terrain)
        self._solver_state = estimate.state
        # Every rank solves the same equations, but rounding may differ between devices.
        self.synchronize_ranks()
        return run_forward_pass()

    def get_param_groups(self) -> dict[str, list[Any]]:
        return {}

    def get_frames(self) -> Frames:
        return self.metadata.frames.apply_corrections(self.solver_state.pose_corrections)

    def get_outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        radiance, intersections = self.get_result().render_pixels(self.get_frames(), pixels)
        return {"radiance": radiance, "accumulation": (intersections.distances > 0)[:, None].float()}

    def get_loss_dict(
        self, outputs: dict[str, Tensor], batch: dict[str, Tensor], metrics_dict: Any = None
    ) -> dict[str, Tensor]:
        """Return the mean squared error, for the log only. It is not the solver's objective."""
        return {"colour": metrics_dict["rmse"] ** 2}

    def get_summary(self) -> list[str]:
        corrections = self.solver_state.pose_corrections
        if not corrections.any():
            return ["The poses were not changed."]
        rotation, translation = (np.sqrt(np.square(vectors).sum(1).mean()) for vectors in np.hsplit(corrections, 2))
        return [f"The RMS pose correction is {math.degrees(rotation):.3g} degrees and {translation:.3g} m."]
