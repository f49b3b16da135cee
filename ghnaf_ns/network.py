"""The GH-NAF network: a multiresolution hash encoding, attention over its levels, and an MLP with three outputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sciray.kernels import tcnn
from sciray.kernels.hashgrid import FEATURES_PER_LEVEL, HashGrid
from sciray.xray.grid import Grid

_CPU_CHUNK_SIZE = 8192
"""Number of points whose activations fit in a CPU's cache."""


@dataclass
class GhnafNetworkConfig:
    """Sizes of the hash grid and the MLPs."""

    levels: int = 8
    """Number of levels of the hash grid."""
    coarsest: int = 6
    """Resolution of the first level, in cells along the grid's longest side."""
    finest: int = 48
    """Resolution of the last level."""
    log2_table_size: int = 17
    """Base-2 logarithm of the hash table's row count per level."""
    width: int = 16
    """Number of hidden units in the attention MLP and in the output MLP."""
    attention: bool = True
    """Weight the hash levels by attention. Otherwise they have equal weights."""


class NetworkOutputs(NamedTuple):
    """The paper's mu, sigma and beta^2 at N points, as dimensionless positive factors that are 1 before training."""

    mu: Tensor
    """(N,) factor on the attenuation."""
    sigma: Tensor
    """(N,) factor on the discrepancy density."""
    beta2: Tensor
    """(N,) factor on the variance."""
    log_attention: Tensor
    """(levels, N) log-probabilities of the hash levels."""


def to_unit_cube(indices: Tensor, grid: Grid) -> Tensor:
    """Return (3, N) network inputs for (3, ...) voxel indices of `grid`. Its longest side maps to [0, 1]."""
    return (indices.flatten(1) + 0.5) / max(grid.shape)


class _ChannelsFirstLinear(nn.Linear):
    """A linear layer on (channels, N) inputs, which keeps the long dimension contiguous."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.addmm(self.bias[:, None], self.weight, input)


class GhnafNetwork(nn.Module):
    """Maps points of the unit cube to `NetworkOutputs`.

    Args:
        config: the layer sizes.
        output_scales: factors on the logits of mu, sigma and beta^2, which set how fast training changes each.
        implementation: the library that evaluates the layers in training on a GPU.
    """

    def __init__(
        self,
        config: GhnafNetworkConfig,
        output_scales: tuple[float, float, float] = (1.0, 1.0, 1.0),
        implementation: tcnn.Implementation = "torch",
    ) -> None:
        super().__init__()
        self.implementation = implementation
        self.encoding = HashGrid(
            levels=config.levels, coarsest=config.coarsest, finest=config.finest, log2_table_size=config.log2_table_size
        )
        feature_count = config.levels * FEATURES_PER_LEVEL
        self.attention: nn.Sequential | None = None
        if config.attention:
            self.attention = nn.Sequential(
                _ChannelsFirstLinear(feature_count, config.width),
                nn.ReLU(),
                _ChannelsFirstLinear(config.width, config.levels),
            )
        output_layer = _ChannelsFirstLinear(config.width, 3)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.heads = nn.Sequential(_ChannelsFirstLinear(feature_count, config.width), nn.ReLU(), output_layer)
        self.output_scales = nn.Buffer(torch.tensor(output_scales)[:, None], persistent=False)

    @property
    def has_attention(self) -> bool:
        return self.attention is not None

    def evaluate_points(self, points: Tensor) -> NetworkOutputs:
        """Return the outputs at (3, N) points of the unit cube."""
        if tcnn.is_enabled(self.implementation, self, points):
            features = tcnn.encode_positions(self.encoding, points)
        else:
            features = self.encoding(points)
        chunks = features.split(_CPU_CHUNK_SIZE, 2) if features.is_cpu else [features]
        factor_chunks, log_attention_chunks = zip(*map(self._decode_features, chunks), strict=True)
        factors = torch.cat(factor_chunks, 1)
        return NetworkOutputs(factors[0], factors[1], factors[2], torch.cat(log_attention_chunks, 1))

    def _decode_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return (3, N) factors and (levels, N) log-attention for (levels, FEATURES_PER_LEVEL, N) features."""
        if self.attention is None:
            attention_logits = torch.zeros_like(features[:, 0])
        else:
            attention_logits = self._apply_mlp(self.attention, features)
        log_attention = attention_logits.log_softmax(0)
        # The weighted levels are concatenated. The paper's sum would leave two features per point.
        weighted_features = features * (len(features) * log_attention.exp())[:, None]
        logits = self.output_scales * self._apply_mlp(self.heads, weighted_features)
        return functional.softplus(logits) / math.log(2), log_attention

    def _apply_mlp(self, mlp: nn.Sequential, features: Tensor) -> Tensor:
        inputs = features.flatten(0, 1)
        if tcnn.is_enabled(self.implementation, self, inputs):
            linear_layers = list(mlp)[::2]
            return tcnn.run_mlp(linear_layers, inputs.T).T
        return mlp(inputs)
