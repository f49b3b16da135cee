"""Evaluation of sciray's hash grids and MLPs by tiny-cuda-nn.

The parameters remain those of the torch modules, so a checkpoint does not depend on the implementation.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from sciray.errors import UserError
from sciray.kernels.hashgrid import FEATURES_PER_LEVEL, HashGrid

Implementation = Literal["torch", "tcnn"]
_ALIGNMENT = 16
_MAX_WIDTH = 128
_FALLBACK_ADVICE = "Use `implementation='torch'`."


def is_enabled(implementation: Implementation, module: nn.Module, inputs: Tensor) -> bool:
    """Return whether to use tiny-cuda-nn. It is limited to training on a GPU, so that a run opens on any machine."""
    return implementation == "tcnn" and module.training and inputs.is_cuda


def encode_positions(grid: HashGrid, positions: Tensor) -> Tensor:
    """Return the equivalent of `grid(positions)`."""
    encoding = _create_encoding(len(grid.levels), grid.base_resolution, grid.growth_factor, grid.log2_table_size)
    if encoding.params.numel() != grid.table.numel():
        raise UserError(
            f"tinycudann allocates {encoding.params.numel()} parameters for this hash grid, "
            f"which has {grid.table.numel()}. {_FALLBACK_ADVICE}"
        )
    features = torch.func.functional_call(encoding, {"params": grid.table.flatten()}, positions.clamp(0, 1).T)
    return features.T.unflatten(0, (-1, FEATURES_PER_LEVEL))


def run_mlp(layers: Sequence[Any], inputs: Tensor) -> Tensor:
    """Return (N, outputs) of linear `layers`, with a ReLU between them, for (N, inputs). It runs in half precision."""
    width = max(2 ** math.ceil(math.log2(layers[0].out_features + 1)), _ALIGNMENT)
    if width > _MAX_WIDTH:
        raise UserError(
            f"tinycudann supports a hidden width under {_MAX_WIDTH}, not {layers[0].out_features}. {_FALLBACK_ADVICE}"
        )
    # Its layers have no biases, so an extra channel of ones passes through all of them.
    inputs = functional.pad(inputs, (0, 1), value=1)
    input_count, output_count, hidden_layer_count = inputs.shape[1], layers[-1].out_features + 1, len(layers) - 1
    sizes = [_align_size(input_count), *[width] * hidden_layer_count, _align_size(output_count)]
    weights = torch.cat([_pack_layer(layer, sizes[index + 1], sizes[index]) for index, layer in enumerate(layers)])
    network = _create_network(input_count, output_count, width, hidden_layer_count)
    outputs = torch.func.functional_call(network, {"params": weights}, inputs).float()
    _register_gradient_scaling(outputs, inputs, weights)
    return outputs[:, :-1]


def _align_size(size: int) -> int:
    return _ALIGNMENT * math.ceil(size / _ALIGNMENT)


def _pack_layer(layer: Any, row_count: int, column_count: int) -> Tensor:
    """Return the homogeneous matrix [[weight, bias], [0, 1]] of a linear layer, zero-padded and flattened."""
    last_row = functional.pad(layer.bias.new_ones(1, 1), (layer.in_features, 0))
    matrix = torch.cat([torch.column_stack([layer.weight, layer.bias]), last_row])
    return functional.pad(matrix, (0, column_count - matrix.shape[1], 0, row_count - len(matrix))).flatten()


def _register_gradient_scaling(outputs: Tensor, *inputs: Tensor) -> None:
    """Normalise the gradient between `outputs` and `inputs`: the losses have any scale, and float16 little range."""
    scale = outputs.new_ones(())
    if outputs.requires_grad:
        outputs.register_hook(lambda gradient: gradient / scale.copy_(gradient.abs().sum() / 8 + 1e-30))
        for tensor in inputs:
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: gradient * scale)


def _import_tinycudann() -> Any:
    try:
        import tinycudann
    except (ImportError, OSError) as error:
        raise UserError(f"tinycudann cannot be imported ({error}). {_FALLBACK_ADVICE}") from None
    return tinycudann


@cache
def _create_encoding(level_count: int, base_resolution: int, growth_factor: float, log2_table_size: int) -> Any:
    options = {
        "otype": "HashGrid",
        "n_levels": level_count,
        "n_features_per_level": FEATURES_PER_LEVEL,
        "log2_hashmap_size": log2_table_size,
        "base_resolution": base_resolution,
        # tiny-cuda-nn computes resolutions in float32, which could round an integer cell count up by one.
        "per_level_scale": growth_factor * (1 - 3e-7),
    }
    return _import_tinycudann().Encoding(3, options, dtype=torch.float32)


@cache
def _create_network(input_count: int, output_count: int, width: int, hidden_layer_count: int) -> Any:
    options = {
        "otype": "FullyFusedMLP",
        "activation": "ReLU",
        "output_activation": "None",
        "n_neurons": width,
        "n_hidden_layers": hidden_layer_count,
    }
    return _import_tinycudann().Network(input_count, output_count, options)
