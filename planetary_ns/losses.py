"""The parts of planetary-paper's loss that Nerfstudio does not provide."""

import math

from torch import Tensor


def compute_distortion_loss(edges: Tensor, weights: Tensor) -> Tensor:
    """Return the (N,) distortion loss of Mip-NeRF 360, for (N, S) weights between (N, S + 1) sorted edges.

    Prefix sums make it O(S) for each ray, where Nerfstudio's is O(S^2).
    """
    moments = weights * (edges[:, 1:] + edges[:, :-1]) / 2
    between_intervals = 2 * (moments * weights.cumsum(1) - weights * moments.cumsum(1))
    within_intervals = weights**2 * edges.diff(dim=1) / 3
    return (between_intervals + within_intervals).sum(1)


def anneal_weight(initial_weight: float, step: int, step_count: int) -> float:
    """Return the cosine-annealed weight, which falls from `initial_weight` at step 0 to 0 at `step_count`."""
    return initial_weight * (1 + math.cos(math.pi * min(step / step_count, 1))) / 2
