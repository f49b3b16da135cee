"""NeXus files with no NXtomo entry, as Diamond's beamlines and Savu write them. The frame is that of NXtomo."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats import hdf5
from sciray.formats.ct import beamline, beamline_fields, hdf5_frames, nxtomo
from sciray.formats.ct.field_roles import classify_name
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.raw_scan import RawScan

NAME = "NeXus"
OPTIONS = (*beamline.OPTIONS, "entry")
_SUFFIXES = (".nxs", ".nx", ".nx5")


def is_recognized(path: Path) -> bool:
    """Files of flat or dark fields are not scans, and neither are those that hold the images of another file."""
    if path.suffix.lower() not in hdf5.SUFFIXES or not _has_projections(path):
        return False
    others = [other for other in beamline_fields.list_hdf5_files(path.parent) if not other.samefile(path)]
    if classify_name(path.stem) and not all(classify_name(other.stem) for other in others):
        return False
    masters = (other for other in others if other.suffix.lower() in _SUFFIXES)
    return path.suffix.lower() in _SUFFIXES or not any(_has_link_to(master, path) for master in masters)


def _has_projections(path: Path) -> bool:
    file = hdf5.open_file(path)
    if "exchange" in file or nxtomo.list_entries(file):
        return False
    data_sets = hdf5.list_data_sets(file)
    stacks = list(hdf5_frames.list_stacks(data_sets).values())
    if not stacks or not (path.suffix.lower() in _SUFFIXES or "NX_class" in stacks[0].parent.attrs):
        return False
    keys = hdf5_frames.read_image_keys(data_sets, len(stacks[0]))
    return keys is None or bool((keys == hdf5_frames.PROJECTION_KEY).any())


def _has_link_to(path: Path, target: Path) -> bool:
    stacks = hdf5_frames.list_stacks(hdf5.list_data_sets(hdf5.open_file(path))).values()
    return any(source.resolve() == target.resolve() for stack in stacks for source in hdf5.list_source_files(stack))


def read_record(path: Path, options: VendorOptions) -> RawScan:
    file = hdf5.open_file(path)
    data_sets = hdf5.list_data_sets(file)
    name, manifest = _select_stack(path, hdf5_frames.list_stacks(data_sets), options)
    frames, shape, manifest = beamline.open_frames(file, name, "projections", manifest)
    # A file may hold several entries, so the data sets that are nearest to the stack come first.
    data_sets = dict(sorted(data_sets.items(), key=lambda item: -_count_common_groups(item[0], name)))
    keys = hdf5_frames.read_image_keys(data_sets, len(frames))
    scan = nxtomo.split_frames(
        beamline.BeamlineScan(path=path, frames=frames, shape=shape, manifest=manifest),
        np.zeros(len(frames), int) if keys is None else keys,
        _find_angles(data_sets, len(frames)),
    )
    pixel_sizes = (hdf5_frames.find_data_set(data_sets, (f"{axis}_pixel_size",)) for axis in "yx")
    raw_scan = beamline.build_raw_scan(replace(scan, pixel_size=nxtomo.read_pixel_size(*pixel_sizes)), options)
    return replace(raw_scan, geometry=raw_scan.geometry.apply_transform(beamline.TO_NEXUS))


def _select_stack(path: Path, stacks: dict[str, Any], options: VendorOptions) -> tuple[str, Manifest]:
    name = next((name for name in stacks if hdf5_frames.is_in_entry(name, options.entry)), None)
    if name is None:
        raise UserError(f"`entry={options.entry!r}` names none of its image stacks: {', '.join(stacks)}.")
    manifest = Manifest().with_unused_files(
        "another image stack", [f"{path}:{other}" for other in stacks if other != name]
    )
    if len(stacks) > 1 and options.entry is None:
        manifest = manifest.with_inference("entry", name, f"the largest of {len(stacks)} image stacks")
    return name, manifest


def _count_common_groups(first_path: str, second_path: str) -> int:
    return len(set(Path(first_path).parents) & set(Path(second_path).parents))


def _find_angles(data_sets: dict[str, Any], frame_count: int) -> Any:
    """Return the data set with one varying value for each frame that is named as an angle, or has an angular unit."""
    varying = {
        path: data_set
        for path, data_set in data_sets.items()
        if data_set.size == frame_count and data_set.dtype.kind in "iuf" and np.ptp(data_set[()]) > 0
    }
    if (named := hdf5_frames.find_data_set(varying, hdf5_frames.ANGLE_NAMES)) is not None:
        return named
    angular = [data_set for data_set in varying.values() if hdf5.read_unit(data_set).lower().startswith(("deg", "rad"))]
    # The read-back of a stationary motor varies too, but by far less.
    return max(angular, key=lambda data_set: np.ptp(data_set[()]), default=None)
