"""The .pickle of NAF, SAX-NeRF and X-Gaussian. It is read as data: no code in it is executed."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats.ct import tigre
from sciray.formats.ct.options import ScanOptions
from sciray.manifest import Manifest
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan

NAME = "NAF pickle"
OPTIONS = ()


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() in (".pickle", ".pkl")


def read_record(path: Path, options: ScanOptions) -> RawScan:
    """The file's lengths are mm. Its projections are integrals over metres, so its `image` is in 1/m."""
    try:
        with path.open("rb") as file:
            data = _unwrap_arrays(_DataUnpickler(file).load())
    except (pickle.UnpicklingError, EOFError, AttributeError, MemoryError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is not a pickle of plain data: {error}") from None
    # The projections come from TIGRE, which takes (height, width), although NAF's own loader swaps the two.
    height, width = (float(size) for size in data["dDetector"])
    column_offset, row_offset = (float(offset) for offset in data.get("offDetector", (0, 0))[:2])

    def build_split(split: str) -> Scan:
        views = data[split]
        return tigre.build_scan(
            data,
            views["angles"],
            views["projections"],
            pitch=(height, width),
            offset=(-row_offset, column_offset),
            unit="mm",
        )

    scan = build_split("train")
    if len((data.get("val") or {}).get("angles", ())):
        scan = replace(scan, held_out=build_split("val"))
    manifest = Manifest().with_used_files("projections", [path])
    return replace(RawScan.from_scan(scan), image_type="line-integral", manifest=manifest)


class _DtypeProxy:
    """Replaces a dtype during unpickling. NumPy's own code can be made to treat the file's bytes as pointers."""

    def __init__(self, code: str, *_flags: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufU":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayProxy:
    """Replaces an ndarray until the file has been read."""

    def __init__(self, *_arguments: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran_order, buffer = state
        self.array = _from_buffer(buffer, dtype, shape, "F" if is_fortran_order else "C").array


def _from_buffer(
    buffer: bytes, dtype: _DtypeProxy, shape: tuple[int, ...], order: Any, axes: Any = None
) -> _ArrayProxy:
    proxy = _ArrayProxy()
    proxy.array = np.frombuffer(buffer, dtype.dtype).reshape(shape, order="C" if order == "K" else order)
    if axes is not None:
        proxy.array = proxy.array.transpose(axes)
    return proxy


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.split(".")[0], name:
            case "numpy", "ndarray" | "_reconstruct":
                return _ArrayProxy
            case "numpy", "dtype":
                return _DtypeProxy
            case "numpy", "_frombuffer":
                return _from_buffer
            case "numpy", "scalar":
                return lambda dtype, buffer: np.frombuffer(buffer, dtype.dtype).item()
            case "_codecs", "encode":  # Protocol 2 stores bytes as text.
                return lambda text, _encoding: text.encode("latin1")
            case "__builtin__" | "builtins", "bytes":
                return lambda: b""
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _unwrap_arrays(value: Any) -> Any:
    if isinstance(value, _ArrayProxy):
        return np.array(value.array)
    if isinstance(value, dict):
        return {key: _unwrap_arrays(item) for key, item in value.items()}
    return [_unwrap_arrays(item) for item in value] if isinstance(value, list | tuple) else value
