"""Finds a scan's files by their names, and opens the numbered images that a header refers to."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats.ct.stacks import IMAGE_SUFFIXES, ImageSource, Stack, read_single_frame
from sciray.manifest import Manifest
from sciray.xray.grid import Array

_MAX_NUMBERING_STEP = 1.6
"""Over the median step. Angles that were rounded for the file names step unevenly, but by less."""


def compute_natural_key(name: str) -> list[str | float]:
    """Return a sort key that compares numbers by value, so that 2 precedes 10."""
    parts = re.split(r"(\d+(?:\.\d+)?)", name.lower())
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def list_directory(directory: Path) -> list[Path]:
    """Return the entries in natural order, without hidden ones such as macOS's `._name`."""
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(paths, key=lambda path: compute_natural_key(path.name))


def list_files_below(directory: Path) -> list[Path]:
    """Return the files in `directory` and in its readable subdirectories, in natural order."""
    paths = []
    for entry in list_directory(directory):
        with suppress(PermissionError):
            paths += [path for path in list_directory(entry) if not path.is_dir()] if entry.is_dir() else [entry]
    return paths


def find_child(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` that is called `name`, in any letter case and Unicode normal form."""
    normalized_name = _normalize_name(name)
    return next((path for path in list_directory(directory) if _normalize_name(path.name) == normalized_name), None)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def reject_numbering_gaps(paths: list[Path]) -> None:
    """Raise UserError if the last numbers in the names of `paths`, which are in natural order, skip a value."""
    matches = [re.fullmatch(r"(?P<prefix>.*?)(?P<number>\d+)\D*", path.name.lower()) for path in paths]
    prefixes = {match["prefix"] if match else None for match in matches}
    if len(paths) < 3 or len(prefixes) > 1 or None in prefixes:
        return
    steps = np.diff([float(match["number"]) for match in matches if match])
    if len(gaps := np.flatnonzero(steps > _MAX_NUMBERING_STEP * np.median(steps))):
        before, after = paths[gaps[0]], paths[gaps[0] + 1]
        raise UserError(f"an image is missing between {before} and {after.name}. Copy the whole scan again.")


@dataclass(frozen=True)
class NumberedImages:
    """The frames of a header, one in each file. They are listed on first use, so a header can be inspected alone."""

    header_path: Path
    directory: Path
    prefix: str
    """The file names are this, or else the header's stem, followed by a number."""
    view_count: int
    shape: tuple[int, ...] | None = None
    """The rows and columns that the header states. The default is the first image's."""
    max_extra_count: int = 0
    """Further images that are ignored, such as a last one that repeats the first."""

    def __len__(self) -> int:
        return self.view_count

    def __getitem__(self, index: int, /) -> Array:
        source = ImageSource(self._paths[index])
        return read_single_frame(source, self._first_stack, self.shape or self._first_stack.shape)

    def record_files(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with the files as projections. If some are missing, reading a frame reports that."""
        with suppress(UserError):
            return manifest.with_used_files("projections", self._paths)
        return manifest

    @cached_property
    def _first_stack(self) -> Stack:
        return ImageSource(self._paths[0]).open_stack()

    @cached_property
    def _paths(self) -> list[Path]:
        images = [path for path in list_directory(self.directory) if path.suffix.lower() in IMAGE_SUFFIXES]
        for prefix in (self.prefix, self.header_path.stem):
            # A character that the header's encoding has lost matches any character.
            escaped_prefix = re.escape(_normalize_name(prefix)).replace("\N{REPLACEMENT CHARACTER}", ".")
            pattern = re.compile(escaped_prefix + r"[_\- ]?\d+")
            if paths := [path for path in images if pattern.fullmatch(_normalize_name(path.stem))]:
                break
        else:
            raise UserError(
                f"the images of {self.header_path} are missing. Put {self.prefix}0001.tif and the others in "
                f"{self.directory}."
            )
        reject_numbering_gaps(paths)
        if not self.view_count <= len(paths) <= self.view_count + self.max_extra_count:
            raise UserError(
                f"{self.header_path} lists {self.view_count} views, but there are {len(paths)} images, from "
                f"{paths[0].name} to {paths[-1].name}. Copy the whole scan, and nothing else under that name."
            )
        return paths[: self.view_count]
