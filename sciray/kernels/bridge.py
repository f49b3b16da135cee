"""Zero-copy interoperation between torch tensors and Dr.Jit arrays, on the CPU and on CUDA.

A kernel takes `jit`, the Dr.Jit back end of a device, and uses its array types, so one source serves both devices.
"""

import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import drjit as dr
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sciray.errors import UserError
from sciray.gc_control import pause_gc

type Backend = Any
"""The module `drjit.llvm` or `drjit.cuda`."""

type JitArray = Any
"""A Dr.Jit array, with one element per SIMD lane or GPU thread."""

MISSING_BACKEND_MESSAGES = {
    "cpu": "the CPU kernels need LLVM 18 or newer. Install it (Debian, Ubuntu: `apt install libllvm19`; "
    "macOS: `brew install llvm`), or set DRJIT_LIBLLVM_PATH to its shared library.",
    "cuda": "the kernels cannot use this GPU. Update the NVIDIA driver, or set CUDA_VISIBLE_DEVICES= to use the CPU.",
}
_PRIVATE_COPIES_BYTES = 2**31
_MAX_RECORDING_COUNT = 256
_TENSOR_PLACEHOLDER = object()
_LAUNCH_LOCK = threading.RLock()
"""The viewer's thread launches kernels too, and all frozen kernels share one scratch buffer."""


def get_default_device() -> torch.device:
    """Return the CUDA device if there is one, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        torch.ones(1, device="cuda")
    except RuntimeError as error:
        raise UserError(f"{MISSING_BACKEND_MESSAGES['cuda']} ({str(error).splitlines()[0]})") from None
    return torch.device("cuda")


def get_backend(device: torch.device) -> Backend:
    """Return the Dr.Jit back end that runs on `device`."""
    name, backend = ("cuda", dr.JitBackend.CUDA) if device.type == "cuda" else ("llvm", dr.JitBackend.LLVM)
    if not dr.has_backend(backend):
        raise UserError(MISSING_BACKEND_MESSAGES[device.type])
    return importlib.import_module(f"drjit.{name}")


@contextmanager
def use_one_torch_thread() -> Iterator[None]:
    """Limit torch to one thread. Idle workers spin for milliseconds after an operation, which slows a short kernel."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def to_jit_array(tensor: Tensor) -> JitArray:
    """Return a float32 tensor as a flat Dr.Jit array. A contiguous tensor is not copied."""
    return get_backend(tensor.device).Float(tensor.detach().contiguous().view(-1))


def upload_async(values: ArrayLike, like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without the host-device synchronisation that this call causes on a GPU."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def freeze_kernel(kernel: Callable[..., JitArray]) -> Callable[..., JitArray]:
    """Decorate `kernel(jit, *arguments)` with `dr.freeze`, since tracing takes longer than execution on a GPU.

    The kernel is traced once for each combination of device, tensor sizes and non-tensor arguments, which must be
    hashable. The caller omits `jit`. Tensor arguments reach the kernel as flat Dr.Jit arrays.
    """

    # Dr.Jit's own cache of recordings does not distinguish the arguments (8, 12, 12) and (8, 12, 8).
    @functools.lru_cache(_MAX_RECORDING_COUNT)
    def get_recording(
        device: torch.device, tensor_sizes: tuple[int, ...], static_arguments: tuple[Any, ...]
    ) -> Callable[..., JitArray]:
        def trace_kernel(*arrays: JitArray) -> JitArray:
            remaining = iter(arrays)
            arguments = (next(remaining) if value is _TENSOR_PLACEHOLDER else value for value in static_arguments)
            return kernel(get_backend(device), *arguments)

        return dr.freeze(trace_kernel)

    @functools.wraps(kernel)
    def launch_kernel(*arguments: Any) -> JitArray:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        static_arguments = tuple(_TENSOR_PLACEHOLDER if isinstance(value, Tensor) else value for value in arguments)
        # Dr.Jit aborts the process if the garbage collector frees a tensor's array during a recording.
        with _LAUNCH_LOCK, pause_gc():
            recording = get_recording(tensors[0].device, tuple(map(torch.numel, tensors)), static_arguments)
            return recording(*map(to_jit_array, tensors))

    return launch_kernel


def split_columns(table: JitArray, column_count: int) -> list[JitArray]:
    """Return the columns of a flat, row-major (N, column_count) table, as arrays of N elements."""
    row_starts = dr.arange(dr.uint32_array_t(table), dr.width(table) // column_count) * column_count
    return [dr.gather(type(table), table, row_starts + column) for column in range(column_count)]


def pack_tables(columns: list[JitArray], column_counts: Iterable[int]) -> list[JitArray]:
    """Pack consecutive `columns` into one flat table per entry of `column_counts`: the inverse of `split_columns`."""
    array_type, row_count = type(columns[0]), dr.width(columns)
    rows = dr.arange(dr.uint32_array_t(array_type), row_count)
    remaining, tables = iter(columns), []
    for column_count in column_counts:
        table = dr.empty(array_type, row_count * column_count)
        for column in range(column_count):
            dr.scatter(table, next(remaining), rows * column_count + column, mode=dr.ReduceMode.Permute)
        tables.append(table)
    return tables


def concatenate_arrays(arrays: list[JitArray]) -> Tensor:
    """Concatenate `arrays` into a tensor in Dr.Jit's pooled memory, which avoids the page faults of a new one."""
    parts = [array.torch() for array in arrays]
    return torch.cat(parts, out=dr.empty(type(arrays[0]), sum(map(len, parts))).torch())


def create_opaque_scalars(array_type: type, values: Iterable[float]) -> list[JitArray]:
    """Return `values` as kernel arguments. A Python scalar is compiled in, so every new value would recompile."""
    return [dr.opaque(array_type, value) for value in values]


def unravel_indices(jit: Backend, shape: tuple[int, ...]) -> list[JitArray]:
    """Return the three indices of every element of a 3-D array, in row-major order."""
    row_count, column_count = create_opaque_scalars(jit.UInt, shape[1:])
    flat_index = dr.arange(jit.UInt, shape[0] * shape[1] * shape[2])
    flat_row = compute_quotient(flat_index, column_count)
    layer = compute_quotient(flat_row, row_count)
    return [layer, flat_row - layer * row_count, flat_index - flat_row * column_count]


def compute_quotient(numerator: JitArray, denominator: JitArray) -> JitArray:
    """Return the integer quotient, computed in float64, which a CPU vectorises. It is exact for 32-bit operands."""
    float64 = dr.float64_array_t(type(numerator))
    return type(numerator)((float64(numerator) + 0.5) / float64(denominator))


def select_scatter_mode(target: JitArray, fallback: dr.ReduceMode = dr.ReduceMode.Direct) -> dr.ReduceMode:
    """Return the mode of a scatter-add into `target`. On a CPU, a copy per thread is much faster than atomics."""
    is_cpu = dr.backend_v(target) == dr.JitBackend.LLVM
    copy_bytes = 4 * dr.width(target) * dr.thread_count()
    return dr.ReduceMode.Expand if is_cpu and copy_bytes <= _PRIVATE_COPIES_BYTES else fallback


def compute_gradients(
    objective: Callable[[list[list[JitArray]]], JitArray], groups: list[list[JitArray]]
) -> list[JitArray]:
    """Return the elementwise gradient of `objective(groups)` for every array, traced into the current kernel."""
    array_type = type(groups[0][0])
    tracked_groups = [[dr.diff_array_t(array_type)(array) for array in group] for group in groups]
    dr.enable_grad(tracked_groups)
    dr.backward(objective(tracked_groups))
    gradients = [array_type(dr.grad(array)) for group in tracked_groups for array in group]
    # An element that the kernel masks out may have divided by zero.
    return [dr.select(dr.isfinite(gradient), gradient, 0) for gradient in gradients]


def to_vector(components: list[JitArray]) -> JitArray:
    """Return three arrays as one `Array3f` of their back end."""
    return importlib.import_module(type(components[0]).__module__).Array3f(*components)
