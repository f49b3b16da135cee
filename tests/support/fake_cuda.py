"""A fake CUDA device. It computes on the CPU, but enforces CUDA's placement rules and records synchronisations.

A tensor counts as on the device unless it is marked as on the host. Backward passes and Dr.Jit's PTX are not covered.
"""

import importlib
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU_KIND = "cuda" if torch.cuda.is_available() else "fake"
CUDA_DEVICE = torch.device("cuda", 0)
_REPOSITORY_ROOT = str(Path(__file__).parents[2])
_VALUE_READS = {"item", "tolist", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_VALUE_DEPENDENT = {"nonzero", "unique", "masked_select", "bincount", "linalg_solve", "linalg_inv", "inverse"}
"""Functions whose output size, or whose error check, depends on the values of their input."""
_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}
_CROSS_DEVICE = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type", "_parse_to", "set_"}
"""Functions that accept tensors on different devices."""


def _is_on_host(tensor):
    return tensor.__dict__.get("is_on_host", False)


def _mark_tensors(result, *, is_on_host):
    """Set the location of every tensor in the nested `result`, and return `result`."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            leaf.is_on_host = is_on_host
    return result


def _copy_array(source):
    """Copy a tensor or an array, since an upload shares no memory with the host."""
    if isinstance(source, Tensor):
        return source.clone()
    return np.array(source) if isinstance(source, np.ndarray) else source


def _is_project_code(file_name):
    return file_name.startswith(_REPOSITORY_ROOT) and "site-packages" not in file_name and file_name != __file__


class _FakeCudaMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.synchronizations = []
        """The operation and the calling line, for each time that the host would wait for the device."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if name in ("__get__", "__set__"):
            return self._access_attribute(function, *arguments)
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, *arguments, **options)
        if name in ("__getitem__", "__setitem__"):
            return self._index_tensor(function, *arguments)
        tensors = [leaf for leaf in tree_leaves([arguments, options]) if isinstance(leaf, Tensor)]
        is_on_device = not all(map(_is_on_host, tensors))
        if is_on_device:
            self._check_device_call(name, tensors, len(arguments))
        if options.get("device") is not None:
            is_on_device = torch.device(options["device"]).type == "cuda"
            options["device"] = "cpu"
        if is_on_device and name in _CONSTRUCTORS:
            source = arguments[1 if name == "new_tensor" else 0]
            if not isinstance(source, Tensor) or _is_on_host(source):
                self._record_synchronization(name)
                arguments = (*arguments[:-1], _copy_array(source))
        result = function(*arguments, **options)
        if any(result is tensor for tensor in tensors):
            return result
        return _mark_tensors(result, is_on_host=not is_on_device)

    def _check_device_call(self, name, tensors, argument_count):
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the device cannot be converted to an array")
        has_host_tensor = any(_is_on_host(tensor) and tensor.ndim for tensor in tensors)
        if has_host_tensor and name not in _CROSS_DEVICE | _CONSTRUCTORS:
            raise RuntimeError(f"{name} got tensors on two devices")
        has_tensor_repeats = name == "repeat_interleave" and len(tensors) == argument_count
        if name in _VALUE_READS | _VALUE_DEPENDENT or has_tensor_repeats:
            self._record_synchronization(name)

    def _record_synchronization(self, name):
        frame = sys._getframe()
        while not _is_project_code(frame.f_code.co_filename):
            frame = frame.f_back
        file_name = frame.f_code.co_filename.removeprefix(_REPOSITORY_ROOT)
        self.synchronizations.append(f"{name} at {file_name}:{frame.f_lineno}")

    def _access_attribute(self, accessor, tensor, *value):
        name, is_on_host = accessor.__self__.__name__, _is_on_host(tensor)
        if value and name == "data":
            tensor.is_on_host = _is_on_host(value[0])
        if not is_on_host and name in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA_DEVICE, "is_cuda": True, "is_cpu": False}[name]
        return _mark_tensors(accessor(tensor, *value), is_on_host=is_on_host)

    def _move_tensor(self, name, tensor, *arguments, copy=False, **options):
        dtype, is_non_blocking = None, False
        if name != "to":
            device = torch.device(name)
        elif arguments and isinstance(arguments[0], Tensor):
            device = torch.device("cpu") if _is_on_host(arguments[0]) else CUDA_DEVICE
            dtype = arguments[0].dtype
        else:
            device, dtype, is_non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        is_on_host = _is_on_host(tensor) if device is None else device.type == "cpu"
        is_transfer = is_on_host != _is_on_host(tensor)
        # torch's gradient clipping groups tensors by their real device, which is the CPU.
        if is_transfer and not is_non_blocking and sys._getframe(2).f_code.co_name != "_clip_grads_with_norm_":
            self._record_synchronization(name)
        return _mark_tensors(tensor.to(dtype or tensor.dtype, copy=copy or is_transfer), is_on_host=is_on_host)

    def _index_tensor(self, function, tensor, index, *value):
        for axis_index in index if isinstance(index, tuple) else (index,):
            if isinstance(axis_index, Tensor) and not _is_on_host(axis_index):
                if _is_on_host(tensor):
                    raise RuntimeError("a tensor on the host was indexed by a tensor on the device")
                is_blocking = axis_index.dtype == torch.bool or axis_index.ndim == 0
            else:
                is_blocking = isinstance(axis_index, list | np.ndarray | Tensor) and not _is_on_host(tensor)
            if is_blocking:
                self._record_synchronization("indexing")
        return _mark_tensors(function(tensor, index, *value), is_on_host=_is_on_host(tensor))


@contextmanager
def use_fake_cuda():
    """Yield the list of synchronisations, which grows as the block runs."""
    from sciray.kernels import bridge

    # Its annotations need the real torch.Generator class at import time.
    importlib.import_module("nerfstudio.configs.method_configs")
    from_numpy, new_parameter, generator_type = torch.from_numpy, torch.nn.Parameter.__new__, torch.Generator

    from_dlpack, kernel_device = torch.utils.dlpack.from_dlpack, CUDA_DEVICE

    def get_backend(device):
        nonlocal kernel_device
        kernel_device = device
        return importlib.import_module("drjit.llvm")

    def wrap_kernel_output(array):
        """A kernel's output is on the device of the latest launch."""
        return _mark_tensors(from_dlpack(array), is_on_host=kernel_device.type == "cpu")

    def create_parameter(cls, data=None, requires_grad=True):
        return _mark_tensors(new_parameter(cls, data, requires_grad), is_on_host=data is None or _is_on_host(data))

    replacements = [
        (torch, "from_numpy", lambda array: _mark_tensors(from_numpy(array), is_on_host=True)),
        (torch, "Generator", lambda device=None: generator_type()),
        (torch.accelerator, "current_accelerator", lambda *_, **__: None),
        (torch.nn.Parameter, "__new__", create_parameter),
        (bridge, "get_backend", get_backend),
        (torch.utils.dlpack, "from_dlpack", wrap_kernel_output),
    ]
    for name in ("is_available", "is_bf16_supported"):
        replacements.append((torch.cuda, name, lambda *_, **__: True))
    for name in ("set_device", "synchronize", "max_memory_allocated", "is_current_stream_capturing"):
        replacements.append((torch.cuda, name, lambda *_, **__: 0))
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield stack.enter_context(_FakeCudaMode()).synchronizations


def use_gpu(kind):
    """Return the context manager for `GPU_KIND`. It yields the fake's synchronisations, or None on a real GPU."""
    return use_fake_cuda() if kind == "fake" else nullcontext()
