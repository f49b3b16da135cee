"""Reads a descent: recognises its format, georeferences its poses, and loads its images."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from sciray.errors import UserError, wrap_read_errors
from sciray.formats.reader import Reader
from sciray.formats.recognition import find_reader
from sciray.formats.terrain import colmap, image_files, metashape, pds, telemetry, transforms
from sciray.formats.terrain.options import DescentOptions as DescentOptions
from sciray.formats.terrain.posed_images import MAX_FRAMES, MAX_PIXELS, PosedImages
from sciray.manifest import Manifest
from sciray.sampling import select_evenly
from sciray.sfm.georeferencing import georeference_poses
from sciray.sfm.scale_source import list_telemetry_directories
from sciray.terrain.descent import Descent
from sciray.terrain.rasters import bin_pixels, stack_images
from sciray.threads import map_in_threads


class DescentReader(Reader[DescentOptions, PosedImages], Protocol):
    """A descent format. A path is one of its files or a directory, and the record's manifest names the file read."""

    def list_candidates(self, directory: Path) -> list[Path]:
        """Return the files of this format in `directory`. Those that are not read are reported as unused."""


FORMATS: tuple[DescentReader, ...] = (transforms, metashape, colmap, pds)
"""In order of precedence, for a directory that holds several formats."""


class OpenedDescent(NamedTuple):
    format_name: str
    path: Path
    """The file or directory that describes the descent."""
    posed_images: PosedImages


def find_descent(path: Path) -> DescentReader | None:
    """Return the reader of the descent at `path`, or None."""
    path.stat()
    return find_reader(path, FORMATS)


def open_descent(path: Path, options: DescentOptions | None = None) -> OpenedDescent:
    """Read and georeference the poses, without loading the images."""
    if (reader := find_descent(path)) is None:
        message = f"found no descent in {path}. These formats are read: {', '.join(other.NAME for other in FORMATS)}."
        if image_files.list_images(path):
            message += " `ns-process-data descent` estimates poses for its images."
        raise UserError(message)
    options = options or DescentOptions()
    posed = reader.read_record(path, options)
    source_path = Path(posed.manifest.path)
    with wrap_read_errors(source_path, reader.NAME):
        posed = georeference_poses(posed, options, path)
        return OpenedDescent(reader.NAME, source_path, replace(posed, manifest=list_unused_files(posed, path)))


def read_descent(path: Path, options: DescentOptions | None = None) -> Descent:
    opened = open_descent(path, options)
    with wrap_read_errors(opened.path, opened.format_name):
        return load_descent(opened.posed_images)


def load_descent(posed: PosedImages, max_frames: int = MAX_FRAMES) -> Descent:
    """Load up to `max_frames` evenly spaced images of georeferenced poses, binned to at most `MAX_PIXELS` values."""
    assert posed.site is not None
    frame_count, notes, manifest = len(posed.names), list(posed.notes), posed.manifest
    if frame_count < 2:
        raise UserError(f"there are {frame_count} frames to train on. Heights need at least two.")
    indices = select_evenly(frame_count, max_frames)
    if len(indices) < frame_count:
        notes.append(f"{max_frames} of the {frame_count} frames are used, evenly spaced.")
        if len(files := manifest.used_files.get("images", ())) == frame_count:
            used_files = {**manifest.used_files, "images": tuple(files[index] for index in indices)}
            manifest = replace(manifest, used_files=used_files).with_unused_files(f"over {max_frames} frames", files)
    binning = math.ceil(math.sqrt(len(indices) * posed.read_image(0).size / MAX_PIXELS))
    if binning > 1:
        notes.append(f"the images were binned {binning}x{binning} to fit in memory.")
    images = stack_images(map_in_threads(lambda index: bin_pixels(posed.read_image(index), binning), indices))
    names = tuple(posed.names[index] for index in indices)
    return Descent(images, posed.frames[indices].bin_pixels(binning), posed.site, names, tuple(notes), manifest)


def list_unused_files(posed: PosedImages, path: Path) -> Manifest:
    """Return the manifest of `posed` with the other models, tables, images and masks near the input `path`."""
    manifest, directory = posed.manifest, path if path.is_dir() else path.parent
    images, masks = image_files.list_candidate_files(posed.names, posed.files)
    descents = [file for reader in FORMATS for file in reader.list_candidates(directory)]
    tables = telemetry.list_tables(list_telemetry_directories(path, posed.names, posed.files))
    candidates_by_reason = {
        "another descent; name it to read it": descents,
        "not the telemetry in use; `telemetry` names a table": tables,
        "a mask of no posed image": masks,
        "no pose": images,
    }
    # Several paths may lead to one file.
    groups = (*manifest.used_files.values(), *manifest.unused_files.values(), [manifest.path])
    listed_paths = {os.path.realpath(file) for group in groups for file in group}
    for reason, files in candidates_by_reason.items():
        unlisted_files = [file for file in files if os.path.realpath(file) not in listed_paths]
        manifest = manifest.with_unused_files(reason, unlisted_files)
    return manifest
