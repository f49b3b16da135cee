"""The optimisers and the learning-rate schedule of the methods' specifications."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from nerfstudio.engine.optimizers import AdamOptimizerConfig, OptimizerConfig, Optimizers
from nerfstudio.engine.schedulers import Scheduler, SchedulerConfig
from tyro.conf import Suppress

from sciray import distributed
from sciray.xray.pwls import ProjectedMomentum, compute_cooldown_factor


@dataclass
class FusedAdamConfig(AdamOptimizerConfig):
    """Adam as one fused kernel, which is several times faster on a hash table."""

    betas: tuple[float, float] = (0.9, 0.99)
    """Decay rates of the first and the second moment."""
    fused: Suppress[bool] = True


@dataclass
class ProjectedMomentumConfig(OptimizerConfig):
    """Nesterov's accelerated gradient method, projected onto non-negative voxel values."""

    _target: type = ProjectedMomentum
    lr: float = 1.0
    """Step size, as a fraction of the largest stable one."""
    eps: Suppress[float] = 0.0
    momentum: float = 0.95
    """Upper limit of the momentum."""

    def setup(self, params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return ProjectedMomentum(params, self.lr, self.momentum)


@dataclass
class DecaySchedulerConfig(SchedulerConfig):
    """A learning-rate schedule that spans the run, whatever its number of steps."""

    _target: type = field(default_factory=lambda: DecayScheduler)
    decay: float = 1.0
    """Ratio of the final learning rate to the initial one. The decay is exponential."""
    cosine: bool = False
    """Use cosine annealing instead of exponential decay."""
    warm_up: int = 0
    """Number of linear warm-up steps."""
    cool_down: bool = True
    """Reduce the learning rate to zero over the last steps."""
    step_count: Suppress[int] = 1
    """The length of the run. The trainer sets it."""


class DecayScheduler(Scheduler):
    config: DecaySchedulerConfig

    def get_scheduler(self, optimizer: torch.optim.Optimizer, lr_init: float) -> torch.optim.lr_scheduler.LRScheduler:
        # LambdaLR would save the attributes of a callable that is not a plain function.
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self._compute_factor(step))

    def _compute_factor(self, step: int) -> float:
        """Return the learning-rate factor as a Python float: `weights_only` rejects NumPy scalars in a checkpoint."""
        config = self.config
        progress = step / config.step_count
        if config.cosine:
            decay_factor = config.decay + (1 - config.decay) * math.cos(math.pi * min(progress, 1) / 2) ** 2
        else:
            decay_factor = config.decay**progress
        warm_up_factor = min((step + 1) / (config.warm_up + 1), 1)
        cooldown_factor = compute_cooldown_factor(step, config.step_count) if config.cool_down else 1
        return decay_factor * warm_up_factor * cooldown_factor


class DistributedOptimizers(Optimizers):
    """A run's optimisers and schedulers. Gradients are averaged over all ranks before each step."""

    def optimizer_scaler_step_some(self, grad_scaler: Any, param_groups: list[str]) -> None:
        gradients = (parameter.grad for name in param_groups for parameter in self.parameters[name])
        distributed.average_tensors(gradient for gradient in gradients if gradient is not None)
        super().optimizer_scaler_step_some(grad_scaler, param_groups)

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "schedulers": {name: scheduler.state_dict() for name, scheduler in self.schedulers.items()},
        }

    def load_checkpoint(self, saved: dict[str, Any], *, load_schedulers: bool) -> None:
        """Load the moments and the schedulers' steps. Hyperparameters stay as this run's config sets them."""
        for name, optimizer in self.optimizers.items():
            configured_groups = [dict(group) for group in optimizer.param_groups]
            optimizer.load_state_dict(saved["optimizers"][name])
            for group, configured_group in zip(optimizer.param_groups, configured_groups, strict=True):
                group.update(configured_group)
        if not load_schedulers:
            return
        for name, scheduler in self.schedulers.items():
            scheduler.last_epoch = saved["schedulers"][name]["last_epoch"]
            for group, compute_factor in zip(scheduler.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * compute_factor(scheduler.last_epoch)
