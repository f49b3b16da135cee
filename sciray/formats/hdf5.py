"""Access to HDF5 files: data sets, their units, and the attributes of sciray's own files."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats import units
from sciray.manifest import Manifest
from sciray.provenance import decode_origin, encode_origin

SUFFIXES = (".h5", ".hdf5", ".hdf", ".nx", ".nxs", ".nx5")
MAX_VALUE_COUNT = 2**30
VERSION = 1
"""The format version of sciray's own files, which docs/own-data.md describes."""


def open_file(path: Path) -> Any:
    """Return a read-only h5py File. It stays open while any of its data sets is referenced."""
    import h5py
    import hdf5plugin  # noqa: F401  (registers the bitshuffle, LZ4, Blosc and Zstandard filters)

    path.stat()
    try:
        return h5py.File(path)
    except OSError as error:
        raise UserError(f"{path} is damaged or truncated, or is not an HDF5 file: {error}") from None


def read_string(value: Any) -> str:
    """Return the text of an attribute or a data set, which may be stored as bytes, as a string or as an array."""
    first = np.ravel(value[()] if hasattr(value, "id") else value)[0]
    return (first.decode(errors="replace") if isinstance(first, bytes) else str(first)).strip()


def read_values(data_set: Any) -> Any:
    """Return all values of a data set, or raise UserError if it declares over `MAX_VALUE_COUNT`."""
    if math.prod(data_set.shape or ()) > MAX_VALUE_COUNT:
        raise UserError(
            f"{data_set.name} in {data_set.file.filename} has the shape {data_set.shape}, which is over 2^30 values. "
            "Bin it first."
        )
    return data_set[()]


def list_data_sets(group: Any, max_depth: int = 5) -> dict[str, Any]:
    """Return the data sets under `group` by their paths from it, shallow ones first. Links are followed."""
    data_sets: dict[str, Any] = {}
    groups, visited = {"": group}, set()
    for _ in range(max_depth + 1):
        members = {f"{path}/{name}": parent.get(name) for path, parent in groups.items() for name in parent}
        data_sets |= {path: member for path, member in members.items() if hasattr(member, "dtype")}
        groups = {}
        for path, member in members.items():
            if hasattr(member, "keys") and member not in visited:
                visited.add(member)
                groups[path] = member
    return data_sets


def list_source_files(data_set: Any) -> list[Path]:
    """Return the file that holds a data set, and those that a virtual data set takes its values from."""
    path = Path(data_set.file.filename)
    sources = data_set.virtual_sources() if getattr(data_set, "is_virtual", False) else ()
    paths = [path]
    for name in dict.fromkeys(source.file_name for source in sources if source.file_name != "."):
        # HDF5 searches beside the file for a source whose absolute path is out of date.
        is_moved = Path(name).is_absolute() and not Path(name).exists()
        paths.append(path.parent / (Path(name).name if is_moved else name))
    return paths


def read_unit(data_set: Any) -> str:
    """Return the `units` attribute, or the `unit` attribute that older ESRF files have, or an empty string."""
    return read_string(data_set.attrs.get("units", data_set.attrs.get("unit", "")))


def read_length_unit(data_set: Any) -> float | None:
    """Return the length of a data set's unit in mm, or None if it names none."""
    unit = read_unit(data_set)
    return units.get_millimeters_per_unit(unit) if unit else None


def read_length(data_set: Any) -> float | None:
    """Return the magnitude of a data set's median in mm. None if it is missing, zero, not finite or has no unit."""
    if data_set is None or not (scale := read_length_unit(data_set)):
        return None
    length = abs(float(np.median(data_set[()]))) * scale
    return length if 0 < length < math.inf else None


def is_sciray_file(path: Path, kind: str) -> bool:
    """Return whether `create_sciray_file` wrote `path`. `kind` is "scan" or "capture"."""
    return path.suffix.lower() in SUFFIXES and read_string(open_file(path).attrs.get("format", "")) == f"sciray {kind}"


def open_sciray_file(path: Path) -> Any:
    """Return the h5py File, or raise UserError if it has another format version."""
    file = open_file(path)
    if (version := file.attrs["version"]) != VERSION:
        raise UserError(f"{path} has format {version}, and this release reads format {VERSION}. Upgrade sciray.")
    return file


def read_origin(file: Any) -> tuple[Manifest, tuple[str, ...]]:
    """Return the manifest and the notes that `create_sciray_file` stored. Both attributes are optional."""
    notes = [line for text in np.ravel(file.attrs.get("notes", "")) for line in read_string(text).splitlines()]
    return decode_origin({"notes": notes, "manifest": json.loads(read_string(file.attrs.get("manifest", "null")))})


@contextmanager
def create_sciray_file(path: Path, kind: str, notes: tuple[str, ...], manifest: Manifest) -> Iterator[Any]:
    """Yield a new h5py File whose attributes hold its `kind`, the format version, the notes and the manifest."""
    import h5py

    origin = encode_origin(manifest, notes)
    # A note may quote a file name that is not valid UTF-8.
    text = "\n".join(origin["notes"]).encode(errors="backslashreplace").decode()
    # Through a file object, a full disk is an ordinary OSError.
    with path.open("w+b") as target, h5py.File(target, "w") as file:
        file.attrs.update(format=f"sciray {kind}", version=VERSION, notes=text)
        # A variable-length string is stored in the global heap, so the 64 KiB limit on attributes does not apply.
        file.attrs["manifest"] = json.dumps(origin["manifest"])
        yield file
