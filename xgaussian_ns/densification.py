"""Adaptive density control: Gaussians with large positional gradients are cloned or split, and faint ones pruned."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from gsplat.strategy import ops
from gsplat.utils import normalized_quat_to_rotmat
from torch import Tensor
from torch.nn import functional

from xgaussian_ns.field import GaussianField

_KEY_DIGIT_BITS = 6
"""The sort key has six digits of this many bits."""


@dataclass
class DensificationConfig:
    """Schedule and criteria of densification."""

    rounds: int = 2
    """Number of densification rounds. 0 keeps the initial Gaussians."""
    first: float = 0.1
    """Step of the first round, as a fraction of the run's steps."""
    last: float = 0.3
    """Step of the last round, as a fraction of the run's steps."""
    least_gap: int = 1
    """Minimum number of steps between rounds. A short run has fewer rounds, so that new Gaussians can converge."""
    threshold: float | None = None
    """Mean positional gradient, per half-width of the detector, above which a Gaussian is cloned or split.
    Without it the count grows geometrically to its maximum."""
    split_above: float | None = None
    """Standard deviation above which a Gaussian is split, not cloned. In the frame's unit;
    the default is 0.7 pixels."""
    reset_at: float | None = None
    """Step at which opacities are reset, as a fraction of the run's steps. Later rounds prune large Gaussians."""


class Densifier:
    """Changes a field's Gaussians and their optimiser state together.

    Its only state is the field's `gradient_norm_sums`, so a resumed run continues where it stopped.
    """

    def __init__(
        self,
        config: DensificationConfig,
        field: GaussianField,
        optimizers: dict[str, torch.optim.Optimizer],
        step_count: int,
    ) -> None:
        self.config = config
        self.field = field
        self.optimizers = optimizers
        max_round_count = 1 + round((config.last - config.first) * step_count / max(config.least_gap, 1))
        round_count = max(min(config.rounds, max_round_count), 0)
        fractions = torch.linspace(config.first, config.last, round_count).tolist()
        self.round_steps = sorted({int(fraction * step_count) for fraction in fractions})
        self.reset_step = math.inf
        if config.reset_at is not None and not field.is_additive:
            self.reset_step = int(config.reset_at * step_count)

    @torch.no_grad()
    def update_gaussians(self, step: int, max_count: int, detector_half_width: float = 1.0) -> None:
        """Limit the scales, accumulate the gradients, and densify if `step` has a round. Call it after each step.

        Args:
            step: the step that has just finished.
            max_count: upper limit of the number of Gaussians.
            detector_half_width: at the object, in the frame's unit. It scales the gradients for `config.threshold`.
        """
        field, hyperparameters = self.field, self.field.hyperparameters
        if field.is_additive:
            min_scale = hyperparameters.min_scale_pixels * field.spec.pixel_size
            field.gaussians["scales"].clamp_(math.log(min_scale), math.log(hyperparameters.max_scale))
        if self.round_steps and step <= self.round_steps[-1]:
            field.gradient_norm_sums += field.gaussians["means"].grad.norm(dim=1)
        if step in self.round_steps:
            self.prune_gaussians(prune_large=step > self.reset_step)
            target_count = self._compute_target_count(step, max_count, detector_half_width)
            # Every rank must draw the same positions for the new Gaussians.
            with torch.random.fork_rng():
                torch.manual_seed(step)
                self.densify_gaussians(min(max(target_count - len(field), 0), len(field)))
            self.sort_gaussians()
            field.gradient_norm_sums.zero_()
        if step == self.reset_step:
            self._apply_operation(ops.reset_opa, hyperparameters.reset_opacity)

    def _compute_target_count(self, step: int, max_count: int, detector_half_width: float) -> int:
        """Return the number of Gaussians that the round at `step` aims for."""
        count, round_index = len(self.field), self.round_steps.index(step)
        if self.config.threshold is None:
            remaining_round_count = len(self.round_steps) - round_index
            return round(count * (max_count / count) ** (1 / remaining_round_count))
        previous_step = self.round_steps[round_index - 1] if round_index else -1
        mean_gradients = self.field.gradient_norm_sums * detector_half_width / (step - previous_step)
        return min(count + int((mean_gradients > self.config.threshold).sum()), max_count)

    def prune_gaussians(self, *, prune_large: bool) -> None:
        """Remove faint Gaussians, unless none would remain. `prune_large` also removes large alpha-composited ones."""
        field, spec, hyperparameters = self.field, self.field.spec, self.field.hyperparameters
        if field.is_additive:
            threshold = hyperparameters.prune_threshold_fraction * spec.air_threshold * spec.reference_attenuation
            is_pruned = field.to_additive_gaussians().compute_peak_attenuations() < threshold
        else:
            is_pruned = field.gaussians["opacities"][:, 0].sigmoid() < hyperparameters.min_opacity
            if prune_large:
                is_pruned |= 3 * self._compute_max_scales() > hyperparameters.max_radius_pixels * spec.pixel_size
        if not is_pruned.all():
            self._apply_operation(ops.remove, is_pruned)

    def densify_gaussians(self, count: int) -> None:
        """Clone or split the `count` Gaussians with the largest accumulated gradients."""
        field = self.field
        is_selected = torch.zeros_like(field.gradient_norm_sums, dtype=torch.bool)
        is_selected[field.gradient_norm_sums.topk(count).indices] = True
        split_scale = self.config.split_above or field.hyperparameters.split_scale_pixels * field.spec.pixel_size
        is_large = self._compute_max_scales() > split_scale
        self.clone_gaussians(is_selected & ~is_large)
        clone_count = len(field) - len(is_selected)
        self.split_gaussians(functional.pad(is_selected & is_large, (0, clone_count)))

    @torch.no_grad()
    def clone_gaussians(self, mask: Tensor) -> None:
        """Append a copy of each Gaussian in `mask`. The copy has no momentum, so the two diverge."""
        self._halve_masses(mask)
        self._apply_operation(ops.duplicate, mask)

    @torch.no_grad()
    def split_gaussians(self, mask: Tensor) -> None:
        """Replace each Gaussian in `mask` by two.

        Additive halves are offset along the longest axis, preserving the mass, mean and covariance. gsplat's own
        split samples their means and shrinks their scales, which would change every line integral through them.
        """
        gaussians = self.field.gaussians
        means, log_scales, quaternions = (gaussians[name][mask] for name in ("means", "scales", "quats"))
        self._halve_masses(mask)
        self._apply_operation(ops.split, mask)
        if self.field.is_additive and len(means):
            relative_offset = self.field.hyperparameters.split_offset
            is_longest_axis = functional.one_hot(log_scales.argmax(1), 3)
            longest_axes = (_compute_principal_axes(log_scales, quaternions) * is_longest_axis[:, None]).sum(2)
            offsets = relative_offset * longest_axes
            split_log_scales = log_scales + is_longest_axis * math.log(1 - relative_offset**2) / 2
            halves = slice(-2 * len(means), None)
            gaussians["means"][halves] = torch.cat([means + offsets, means - offsets])
            gaussians["scales"][halves] = split_log_scales.repeat(2, 1)

    @torch.no_grad()
    def sort_gaussians(self) -> None:
        """Sort by size and then by position, so that SIMD lanes finish together and share cache lines."""
        means, log_scales, quaternions = self.field.to_ellipsoids().tensors
        extents = _compute_principal_axes(log_scales, quaternions).norm(dim=2)
        # A size class spans about 20% of the extent along one of the frame's axes. A block spans 8 median extents.
        size_classes = (5 * (extents / extents.amin()).log()).long()
        block_indices = ((means - means.amin(0)) / (8 * extents.median())).long()
        digits = torch.cat([size_classes.roll(1, 1), block_indices], 1).clamp(max=2**_KEY_DIGIT_BITS - 1)
        shifts = _KEY_DIGIT_BITS * torch.arange(5, -1, -1, device=digits.device)
        order = (digits << shifts).sum(1).argsort()
        ops._update_param_with_optimizer(
            lambda _, values: torch.nn.Parameter(values[order]),
            lambda _, values: values[order],
            self.field.gaussians,
            self.optimizers,
        )
        self.field.gradient_norm_sums = self.field.gradient_norm_sums[order]

    def _apply_operation(self, operation: Callable[..., None], argument: Tensor | float) -> None:
        """Run one of gsplat's strategy operations, which also resizes the accumulated gradients."""
        state = {"gradient_norm_sums": self.field.gradient_norm_sums}
        operation(self.field.gaussians, self.optimizers, state, argument)
        self.field.gradient_norm_sums = state["gradient_norm_sums"]

    def _compute_max_scales(self) -> Tensor:
        return self.field.gaussians["scales"].amax(1).exp()

    def _halve_masses(self, mask: Tensor) -> None:
        if self.field.is_additive:
            self.field.set_intensities(mask, self.field.compute_intensities()[mask] / 2)


def _compute_principal_axes(log_scales: Tensor, quaternions: Tensor) -> Tensor:
    """Return (N, 3, 3) matrices whose columns are the principal axes, each as long as its standard deviation."""
    return normalized_quat_to_rotmat(functional.normalize(quaternions)) * log_scales.exp()[:, None]
