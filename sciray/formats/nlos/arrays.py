"""A capture as a bare NumPy array in a .npy or .npz file. Its geometry is in the options."""

import zipfile
from pathlib import Path

import numpy as np

from sciray.formats import volumes
from sciray.formats.nlos import count_arrays
from sciray.formats.nlos.inferences import add_variables
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import Capture

NAME = "NumPy"


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def has_counts(path: Path) -> bool:
    """Return whether the file holds an array with the shape of a capture."""
    if path.suffix.lower() == ".npy":
        return count_arrays.is_counts_shape(volumes.read_array(path).shape)
    return any(map(count_arrays.is_counts_shape, _read_shapes(path).values()))


def read_record(path: Path, options: CaptureOptions) -> Capture:
    if path.suffix.lower() == ".npy":
        return count_arrays.build_bare_capture(volumes.read_array(path), options)
    shapes = _read_shapes(path)
    counts_name = count_arrays.select_counts_variable(shapes, options)
    count_arrays.check_variable_size(counts_name, shapes[counts_name])
    with np.load(path, allow_pickle=False) as archive:
        capture = count_arrays.build_bare_capture(archive[counts_name], options)
    unused_names = [name for name in shapes if name != counts_name]
    return add_variables(capture, path, counts_name, count_arrays.ONLY_CANDIDATE_EVIDENCE, unused_names)


def _read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays in a .npz file, from their headers alone."""
    shapes = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                if np.lib.format.read_magic(member) == (1, 0):
                    shape, _, _ = np.lib.format.read_array_header_1_0(member)
                else:
                    shape, _, _ = np.lib.format.read_array_header_2_0(member)
            shapes[name.removesuffix(".npy")] = shape
    return shapes
