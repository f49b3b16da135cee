"""Collective operations of torch.distributed that also work, as no-ops, without a process group."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_batch_index(step: int) -> int:
    """Return the index of this rank's batch in `step`. It is unique across ranks and steps."""
    return step * get_world_size() + get_rank()


def average_tensors(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor, in place, by its mean over all ranks."""
    world_size = get_world_size()
    if world_size == 1:
        return
    for tensor in tensors:
        distributed.all_reduce(tensor)
        tensor.div_(world_size)


def broadcast_value[Value](value: Value) -> Value:
    """Return the `value` of rank 0. Pass tensors on the CPU, because pickling preserves their device."""
    values = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def gather_tensor(tensor: Tensor, dim: int = 0) -> Tensor:
    """Concatenate the tensors of all ranks along `dim`, in rank order. Their sizes along `dim` may differ."""
    if get_world_size() == 1:
        return tensor
    return torch.cat(_gather_values(tensor.cpu()), dim).to(tensor.device)


def is_true_on_any_rank(condition: bool) -> bool:
    return any(_gather_values(condition)) if get_world_size() > 1 else condition


def _gather_values[Value](value: Value) -> list[Value]:
    values: list[Any] = [None] * get_world_size()
    distributed.all_gather_object(values, value)
    return values
