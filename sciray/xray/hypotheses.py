"""Compares and refines geometry hypotheses by the held-out residual of their coarse reconstructions."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sciray.xray import diagnostics
from sciray.xray.conjugate_rays import compute_pixel_scales
from sciray.xray.correction import ContinuousParameter, Correction
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.reprojection import CoarseScan, Reprojection, reproject_scan

ALIGNMENT_PARAMETERS: tuple[ContinuousParameter, ...] = ("offset", "roll")
ALL_PARAMETERS: tuple[ContinuousParameter, ...] = (*ALIGNMENT_PARAMETERS, "angle_change", "convergence")


class Hypothesis(NamedTuple):
    correction: Correction
    fit: Reprojection


def compute_gain(new: Hypothesis, old: Hypothesis) -> float:
    """Return the fraction of the squared held-out residual above the noise that `new` removes.

    It is negative if `new` is worse, and 0 if a paired test over the rays finds no significant difference.
    """
    scan, config = old.fit.scan, old.fit.config.search
    old_squares = np.square(old.fit.differences[scan.is_held_out], dtype=float)
    new_squares = np.square(new.fit.differences[scan.is_held_out], dtype=float)
    changes = old_squares - new_squares
    if not len(changes):
        return 0.0
    standard_error = changes.std() * math.sqrt(config.correlated_ray_count / len(changes))
    smaller, larger = sorted([float(old_squares.mean()), float(new_squares.mean())])
    if abs(changes.mean()) <= config.min_significance * standard_error and larger <= config.significant_ratio * smaller:
        return 0.0
    return float(changes.mean()) / _compute_excess(larger, scan)


def is_decisively_better(new: Hypothesis, old: Hypothesis) -> bool:
    return compute_gain(new, old) > old.fit.config.search.min_decisive_gain


def is_consistently_better(new: Hypothesis, old: Hypothesis) -> bool:
    """Compare two hypotheses whose difference was not fitted to the training rays, so that those rays count too."""
    max_training_residual = old.fit.config.search.consistent_training_ratio * old.fit.training_residual
    are_both_lower = new.fit.training_residual < max_training_residual and new.fit.residual < old.fit.residual
    return compute_gain(new, old) > 0 or are_both_lower


def _compute_excess(mean_square: float, scan: CoarseScan) -> float:
    """Return the part of a mean squared residual that noise does not explain."""
    return max(mean_square - scan.noise_variance, scan.config.search.min_excess_fraction * mean_square, 1e-30)


class GeometrySearch:
    """Fits corrections of one stated geometry to one coarse scan, and caches each fit."""

    def __init__(self, stated_fit: Reprojection, fixed_parameters: Iterable[str] = ()) -> None:
        """`stated_fit` has no correction. `fixed_parameters` are the fields of a Correction that must not change."""
        self.scan, self.geometry, self.config = stated_fit.scan, stated_fit.geometry, stated_fit.config
        config = self.config.search
        self.fixed_parameters = set(fixed_parameters)
        if min(self.geometry.shape) < config.min_line_count:
            self.fixed_parameters |= {"roll", "transposes"}
        if self.geometry.parallel:
            # The reversed scan is the consistent scan of a mirrored object.
            self.fixed_parameters.add("reverses")
        self.coarse_pixel_size, corner_roll = compute_pixel_scales(self.scan.convert_geometry(self.geometry)).tolist()
        self.coarse_pixel_steps = {"offset": self.coarse_pixel_size, "roll": corner_roll}
        self.finite_differences = {
            "offset": config.alignment_difference * self.coarse_pixel_size,
            "roll": config.alignment_difference * corner_roll,
            "angle_change": config.arc_difference / self.geometry.orbit.arc.length,
            "convergence": config.cone_slope_difference / diagnostics.compute_field_of_view(self.geometry).radius,
        }
        self._hypotheses: dict[tuple[Correction, Grid | None], Hypothesis] = {
            (Correction(), grid): Hypothesis(Correction(), stated_fit) for grid in (None, stated_fit.grid)
        }

    def list_free_parameters(self, parameters: Iterable[ContinuousParameter]) -> list[ContinuousParameter]:
        return [name for name in parameters if name not in self.fixed_parameters]

    def evaluate_correction(self, correction: Correction, grid: Grid | None = None) -> Hypothesis:
        """Return the fit in the corrected geometry, on `grid` or else on a grid that covers its field of view."""
        if (correction, grid) not in self._hypotheses:
            fit = reproject_scan(self.scan, correction.correct_geometry(self.geometry), grid)
            self._hypotheses[correction, grid] = self._hypotheses[correction, fit.grid] = Hypothesis(correction, fit)
        return self._hypotheses[correction, grid]

    def vary_hypothesis(self, hypothesis: Hypothesis, values: Mapping[ContinuousParameter, float]) -> Hypothesis:
        """Return `hypothesis` with other `values`. It keeps its grid unless the field of view changes much."""
        old = hypothesis.correction
        new = replace(old, **values)  # type: ignore[arg-type, misc]
        is_near = (
            abs(new.offset - old.offset) < 2 * self.finite_differences["offset"]
            and abs(new.roll - old.roll) < 2 * self.finite_differences["roll"]
        )
        return self.evaluate_correction(new, hypothesis.fit.grid if is_near else None)

    def refine_hypothesis(
        self, initial: Hypothesis, parameters: Iterable[ContinuousParameter], min_predicted_gain: float | None = None
    ) -> Hypothesis:
        """Run Gauss-Newton on the training rays, with finite differences, while the held-out residual falls."""
        config = self.config.search
        if min_predicted_gain is None:
            min_predicted_gain = config.min_predicted_gain
        names, is_training = self.list_free_parameters(parameters), self.scan.is_training
        current = initial
        for _ in range(config.max_iteration_count):
            values = {name: current.correction.get_value(name) for name in names}
            residuals = current.fit.differences[is_training].astype(float)
            neighbors = [
                self.vary_hypothesis(current, {name: values[name] + self.finite_differences[name]}) for name in names
            ]
            jacobian = np.array([neighbor.fit.differences[is_training] - residuals for neighbor in neighbors]).T
            step = -np.linalg.lstsq(jacobian, residuals, rcond=1e-3)[0]
            predicted_decrease = np.mean(np.square(jacobian @ step))
            if predicted_decrease < min_predicted_gain * _compute_excess(np.mean(residuals**2), self.scan):
                break
            step = step / max(np.abs(step).max() / config.max_step, 1)
            step = step * [self.finite_differences[name] for name in names]
            previous = current
            # The solver's own noise in the finite differences shortens the step, so twice the step is tried too.
            for factor in (1, 2):
                trial = self.vary_hypothesis(
                    previous,
                    {name: values[name] + factor * float(change) for name, change in zip(names, step, strict=True)},
                )
                if trial.fit.residual >= current.fit.residual:
                    break
                current = trial
            if current is previous:
                break
        return current

    def refine_with_direction(self, initial: Hypothesis, parameters: Iterable[ContinuousParameter]) -> Hypothesis:
        """Refine `initial` in the direction of rotation that fits better, which is tested before and after."""
        refined = self.refine_hypothesis(self._select_direction(initial), parameters)
        selected = self._select_direction(refined)
        return refined if selected is refined else self.refine_hypothesis(selected, parameters)

    def _select_direction(self, hypothesis: Hypothesis) -> Hypothesis:
        if "reverses" in self.fixed_parameters:
            return hypothesis
        correction = replace(hypothesis.correction, reverses=not hypothesis.correction.reverses)
        reversal = self.evaluate_correction(correction, hypothesis.fit.grid)
        return reversal if is_consistently_better(reversal, hypothesis) else hypothesis

    def list_offsets(self, base: Correction, min_distance: float, max_distance: float) -> Iterator[Correction]:
        """Yield `base` with evenly spaced axis positions. Distances are from the detector's middle, in its widths."""
        geometry = self.scan.convert_geometry(base.correct_geometry(self.geometry))
        pixel_count = geometry.shape[int(geometry.is_upright)]
        width = pixel_count + 1
        base_position = diagnostics.compute_axis_position(geometry)
        shifted_position = diagnostics.compute_axis_position(Correction(offset=1.0).correct_geometry(geometry))
        distance_count = math.ceil((max_distance - min_distance) * width / self.config.search.offset_spacing) + 1
        distances = np.linspace(min_distance, max_distance, distance_count) * width
        for position in np.unique([-distances, distances]) + (pixel_count - 1) / 2:
            yield replace(base, offset=float((position - base_position) / (shifted_position - base_position)))

    def list_rolls(self) -> Iterator[Correction]:
        return (Correction(roll=math.radians(degrees)) for degrees in self.config.search.start_rolls)

    def list_common_arcs(self) -> Iterator[Correction]:
        arc = compute_total_rotation(self.geometry)
        return (Correction(angle_change=math.radians(degrees) / arc - 1) for degrees in self.config.search.start_arcs)

    def list_cone_angles(self) -> Iterator[Correction]:
        radius = diagnostics.compute_field_of_view(self.geometry).radius
        return (Correction(convergence=change / radius) for change in self.config.search.start_cone_slope_changes)


def compute_total_rotation(geometry: Geometry) -> float:
    """Return the rotation from the first view to one step past the last, in radians, as the option `arc` counts it."""
    return float(np.ptp(np.unwrap(geometry.orbit.angles))) * len(geometry) / (len(geometry) - 1)
