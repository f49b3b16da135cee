"""Stacks of detector images in HDF5 files, and the image keys that NeXus stores beside them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.formats import hdf5
from sciray.xray.raw_scan import Frames, LazyFrames

PROJECTION_KEY, FLAT_KEY, DARK_KEY = range(3)
ANGLE_NAMES = ("rotation_angle", "rotation_angles", "theta", "angles", "angle", "omega")


def open_images(group: Any, name: str) -> Any:
    """Return the data set of one image or of a stack, once all the files that it links to are known to exist."""
    import h5py

    data_set = group.get(name)
    if data_set is None:
        link = group.get(name, getlink=True)
        if not isinstance(link, h5py.ExternalLink):
            raise UserError(f"it lacks {group.name.rstrip('/')}/{name}.")
        missing_files = [Path(link.filename)]
    else:
        # HDF5 would silently substitute the fill value for a missing source of a virtual data set.
        missing_files = [path for path in hdf5.list_source_files(data_set) if not path.exists()]
    if missing_files:
        raise UserError(f"its images are in {missing_files[0]}, which is missing. Put it beside this file.")
    if not isinstance(data_set, h5py.Dataset):
        raise UserError(f"{data_set.name} must be (frames, rows, columns), not a group.")
    if data_set.ndim not in (2, 3):
        raise UserError(f"{data_set.name} must be (frames, rows, columns), not {data_set.shape}.")
    if math.prod(data_set.shape[-2:]) > hdf5.MAX_VALUE_COUNT:
        raise UserError(
            f"{data_set.name} has shape {data_set.shape}: an image may have at most {hdf5.MAX_VALUE_COUNT} pixels."
        )
    return data_set


def to_frames(data_set: Any) -> tuple[Frames, tuple[int, int]]:
    """Return the images of a data set, and their rows and columns."""
    if data_set.ndim == 2:
        return LazyFrames(lambda _: data_set[()], 1), data_set.shape
    if hdf5.read_string(data_set.attrs.get("axes", "")).lower().startswith("y:theta"):
        return LazyFrames(lambda view: data_set[:, view], data_set.shape[1]), data_set.shape[::2]
    return data_set, data_set.shape[1:]


def list_stacks(data_sets: dict[str, Any], dimension_count: int = 3) -> dict[str, Any]:
    """Return the numeric data sets of that many dimensions, each under the first of its paths, the largest first."""
    paths: dict[Any, str] = {}
    for path, data_set in data_sets.items():
        if data_set.ndim == dimension_count and data_set.dtype.kind in "iuf":
            paths.setdefault(data_set, path)
    return {paths[data_set]: data_set for data_set in sorted(paths, key=lambda data_set: -data_set.size)}


def is_in_entry(hdf5_path: str, entry: str | None) -> bool:
    """Return whether `hdf5_path` is the path in the option `entry` or lies below it. Every path is in None."""
    prefix = f"/{(entry or '').strip('/')}/".replace("//", "/")
    return f"{hdf5_path}/".startswith(prefix)


def find_data_set(data_sets: dict[str, Any], names: tuple[str, ...], size: int | None = None) -> Any:
    """Return the first data set with one of the lower-case `names`, in their order, and of that `size`, or None."""
    matches = (
        data_set
        for name in names
        for path, data_set in data_sets.items()
        if path.rpartition("/")[2].lower() == name and size in (None, data_set.size)
    )
    return next(matches, None)


def read_image_keys(data_sets: dict[str, Any], frame_count: int | None = None) -> NDArray[np.integer] | None:
    """Return the key of each frame. `image_key_control` comes first, since it also marks the alignment views."""
    keys = find_data_set(data_sets, ("image_key_control", "image_key"), frame_count)
    return None if keys is None else np.ravel(hdf5.read_values(keys)).astype(int)
