"""Lists the files beside a CT scan that appear to be data and were not read."""

import os
from contextlib import suppress
from pathlib import Path

from sciray.formats import hdf5
from sciray.formats.ct import series, stacks
from sciray.manifest import Manifest
from sciray.provenance import read_records

_DETACHED_SAMPLES = (".raw", ".zraw", ".raw.gz")
"""The files that hold the samples of a .mhd or .nhdr header."""
_OTHER_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jp2", ".dcm", ".edf", ".cbf", ".fits", ".his", ".mrc", ".bin", ".vol")
_TABLE_SUFFIXES = (".csv", ".tsv", ".dat", ".tlt")
_DATA_SUFFIXES = (
    *stacks.IMAGE_SUFFIXES,
    *stacks.ARRAY_SUFFIXES,
    *stacks.VOLUME_SUFFIXES,
    *hdf5.SUFFIXES,
    *_DETACHED_SAMPLES,
    *_OTHER_IMAGE_SUFFIXES,
    *_TABLE_SUFFIXES,
)
_GEOMETRY_WORDS = ("angle", "theta", "geom", "shift")


def add_unused_files(
    manifest: Manifest, directory: Path, format_suffixes: tuple[str, ...], *, include_subdirectories: bool
) -> Manifest:
    """Return `manifest` with every file in `directory` that appears to be data and that it does not list yet.

    `format_suffixes` are the endings of the files of all known formats.
    """
    paths: list[Path] = []
    with suppress(PermissionError):
        paths = series.list_files_below(directory) if include_subdirectories else series.list_directory(directory)
    for role, names in manifest.used_files.items():
        stems = [name.rpartition(".")[0] for name in names if name.lower().endswith((".mhd", ".nhdr"))]
        samples = (stem + suffix for stem in stems for suffix in _DETACHED_SAMPLES)
        manifest = manifest.with_used_files(role, filter(os.path.isfile, samples))
    listed = {name for names in manifest.used_files.values() for name in names}
    # An entry may name an array inside a file.
    listed.update(name.rpartition(":")[0] for names in manifest.unused_files.values() for name in names)
    unused = [path for path in paths if str(path) not in listed and _is_data_file(path, format_suffixes)]
    own_paths = {
        parent / name
        for parent in {path.parent for path in unused}
        for record in read_records(parent)
        for name in record["files"]
    }
    if unused:
        manifest = manifest.with_unused_files("written by sciray", (path for path in unused if path in own_paths))
        manifest = manifest.with_unused_files("not part of this scan", unused)
    return manifest


def _is_data_file(path: Path, format_suffixes: tuple[str, ...]) -> bool:
    name = path.name.lower()
    is_geometry_text = name.endswith(".txt") and any(word in name for word in _GEOMETRY_WORDS)
    return (name.endswith(_DATA_SUFFIXES + format_suffixes) or is_geometry_text) and not path.is_dir()
