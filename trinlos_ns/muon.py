"""The Muon optimiser (Jordan et al. 2024): Nesterov momentum with orthogonalised updates. It shortens pretraining."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEP_COUNT = 5
_MOMENTUM = 0.92


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return the (B, rows, columns) `matrices` with all singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        matrices = a * matrices + (b * gram + c * gram @ gram) @ matrices
    return matrices


class Muon(torch.optim.Optimizer):
    """Its updates have about the size of AdamW's at the same learning rate. torch's Muon takes no convolutions."""

    def __init__(self, parameters: list[Any], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        # Updates of the same shape are orthogonalised as one batch.
        updates_by_shape = defaultdict(list)
        for parameter in group["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            momentum.lerp_(parameter.grad, 1 - _MOMENTUM)
            update = parameter.grad.lerp(momentum, _MOMENTUM).flatten(1)
            updates_by_shape[update.shape].append((parameter, update))
        for shape, pairs in updates_by_shape.items():
            updates = orthogonalize_matrices(torch.stack([update for _, update in pairs])) * (0.2 * max(shape) ** 0.5)
            for (parameter, _), update in zip(pairs, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update.reshape(parameter.shape), alpha=group["lr"])
