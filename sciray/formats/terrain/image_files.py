"""Finds a descent's images and masks by the names that a pose file gives them."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from sciray.errors import UserError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
IMAGE_DIRECTORY_NAMES = ("images", "photos")
_MASK_DIRECTORY_NAMES = ("masks", "mask")
_MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".bmp")
_MASK_STEM_ENDING = re.compile(r"[-_.]mask$", re.IGNORECASE)
_MAX_ABSOLUTE_DEPTH = 3
"""The number of directories above an image with an absolute name that may belong to its data set."""


def get_natural_key(name: str | Path) -> list[str | int]:
    """Return a sort key that puts frame9 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def get_capture_order(names: Sequence[str]) -> list[int]:
    """Return the indices that sort `names` naturally, which is assumed to be the order of capture."""
    return sorted(range(len(names)), key=lambda index: get_natural_key(names[index]))


def list_images(directory: Path) -> list[Path]:
    """Return the images in `directory`, or in its `images` subdirectory, in natural order and without masks."""
    if not directory.is_dir():
        return []
    subdirectories = _list_subdirectories(directory, IMAGE_DIRECTORY_NAMES)
    files = _list_files((subdirectories or [directory])[0], IMAGE_SUFFIXES)
    if subdirectories and not files:
        files = _list_files(subdirectories[0], IMAGE_SUFFIXES, recursive=True)
    return [file for file in files if not _MASK_STEM_ENDING.search(file.stem)]


def match_names(names: Sequence[str], candidates: Sequence[str]) -> list[list[int]]:
    """Return, for each name, the indices of the candidates that share the most trailing path components with it.

    Letter case and the type of slash are ignored, and so is the image's suffix unless it breaks a tie.
    """
    indices_by_key = defaultdict(list)
    for index, candidate in enumerate(candidates):
        for key in _make_name_keys(candidate):
            indices_by_key[key].append(index)
    return [next((indices_by_key[key] for key in _make_name_keys(name) if key in indices_by_key), []) for name in names]


def _make_name_keys(name: str) -> list[tuple[str, ...]]:
    """Return the trailing components, longest first, with and without the suffix."""
    *directories, file_name = PureWindowsPath(name.lower()).parts or ("",)
    stem, suffix = os.path.splitext(file_name)
    endings = [(stem, suffix), (stem, "")] if suffix in (*IMAGE_SUFFIXES, ".dng", ".img") else [(file_name, "")]
    return [(*directories[start:], *ending) for start in range(len(directories) + 1) for ending in endings]


def locate_images(names: Sequence[str], directory: Path, max_levels: int) -> list[Path]:
    """Return the image of each name, from `directory`, its `images`, or those of up to `max_levels` parents."""
    roots = [directory, *directory.resolve().parents[:max_levels]]
    files = {name: Path(name) for name in names if Path(name).is_absolute() and Path(name).is_file()}
    for root in roots:
        for search_directory in (*_list_subdirectories(root, IMAGE_DIRECTORY_NAMES), root):
            if missing_names := [name for name in names if name not in files]:
                is_exclusive = search_directory.name.lower() in IMAGE_DIRECTORY_NAMES and search_directory != root
                files |= _search_directory(missing_names, search_directory, is_exclusive=is_exclusive)
    if missing_names := [name for name in names if name not in files]:
        raise UserError(
            f"{len(missing_names)} images are missing, such as {missing_names[0]}. Put them in {roots[-1] / 'images'}."
        )
    first_indices: dict[Path, int] = {}
    for index, name in enumerate(names):
        if (first_index := first_indices.setdefault(files[name], index)) != index:
            raise UserError(f"the cameras {names[first_index]} and {name} both match {files[name]}. Rename one.")
    return [files[name] for name in names]


def _search_directory(names: Sequence[str], directory: Path, *, is_exclusive: bool) -> dict[str, Path]:
    """Match `names` to files. Only a directory that `is_exclusive` to images is searched in full."""
    candidates = _list_files(directory, IMAGE_SUFFIXES, recursive=is_exclusive)
    if not is_exclusive:
        for parts in dict.fromkeys(PureWindowsPath(name).parts[:-1] for name in names):
            for start in range(len(parts)):
                subdirectory = directory.joinpath(*parts[start:])
                if subdirectory.is_relative_to(directory) and subdirectory.is_dir():
                    candidates += _list_files(subdirectory, IMAGE_SUFFIXES)
    candidates = list(dict.fromkeys(candidates))
    relative_names = [file.relative_to(directory).as_posix() for file in candidates]
    files = {}
    for name, indices in zip(names, match_names(names, relative_names), strict=True):
        directories = [part.lower() for part in PureWindowsPath(name).parts[:-1]]
        matches = [candidates[index] for index in indices]
        # cam1/a.jpg may have been moved up to a.jpg, but is not cam2/a.jpg.
        matches = [
            file
            for file in matches
            if not directories or file.parent == directory or file.parent.name.lower() == directories[-1]
        ]
        min_depth = min((len(file.parts) for file in matches), default=0)
        matches = [file for file in matches if len(file.parts) == min_depth]
        if len({file.parent for file in matches}) > 1:
            raise UserError(f"the camera {name} matches both {matches[0]} and {matches[-1]}. Rename one.")
        if matches:
            files[name] = matches[0]
    return files


def list_dataset_directories(name: str, file: Path) -> list[Path]:
    """Return the directories above the image `file` that belong to its data set, nearest first."""
    path = PureWindowsPath(name)
    directories = list(Path(os.path.abspath(file)).parents[: _MAX_ABSOLUTE_DEPTH + len(path.parts)])
    depth = _MAX_ABSOLUTE_DEPTH if path.root else len(path.parts)
    for level, directory in enumerate(directories[:depth]):
        if directory.name.lower() in IMAGE_DIRECTORY_NAMES:
            return directories[: level + 2]
    # A name without its directory may have been found in a subdirectory of `images`.
    if len(directories) > depth and directories[depth].name == "images":
        return directories[: depth + 2]
    return directories[: 1 if path.root else depth]


def find_masks(names: Sequence[str], files: Sequence[Path]) -> list[Path | None]:
    """Return each image's mask: in a `masks` directory that mirrors the images', or beside it as NAME_mask."""
    directories_by_file = [list_dataset_directories(name, file) for name, file in zip(names, files, strict=True)]
    masks_by_directory = {
        directory: _index_masks(directory) for directory in {item for group in directories_by_file for item in group}
    }

    def find_mask(file: Path, directories: list[Path]) -> Path | None:
        for directory in directories:
            parts = [part.lower() for part in Path(os.path.abspath(file)).relative_to(directory).parts]
            key = "/".join(parts[1:] if parts[0] in IMAGE_DIRECTORY_NAMES else parts)
            masks = masks_by_directory[directory]
            if mask := masks.get(key) or masks.get(os.path.splitext(key)[0]):
                return mask
        return None

    return list(map(find_mask, files, directories_by_file))


def _index_masks(directory: Path) -> dict[str, Path]:
    """Return the masks by the lower-case relative path of their image, which may lack its suffix."""
    masks = {
        _MASK_STEM_ENDING.sub("", file.stem).lower(): file
        for file in _list_files(directory, _MASK_SUFFIXES)
        if _MASK_STEM_ENDING.search(file.stem)
    }
    for mask_directory in _list_subdirectories(directory, _MASK_DIRECTORY_NAMES):
        for file in _list_files(mask_directory, _MASK_SUFFIXES, recursive=True):
            key = file.relative_to(mask_directory).with_suffix("").as_posix()
            masks[_MASK_STEM_ENDING.sub("", key).lower()] = file
    return masks


def list_candidate_files(names: Sequence[str], files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return all the images and all the masks in the directories of the images `files`."""
    images: list[Path] = []
    masks: list[Path] = []
    groups = [list_dataset_directories(name, file) for name, file in zip(names, files, strict=True)]
    for directory in dict.fromkeys(directory for group in groups for directory in group):
        if directory.name.lower() in IMAGE_DIRECTORY_NAMES:
            images += _list_files(directory, IMAGE_SUFFIXES, recursive=True)
        masks += _index_masks(directory).values()
    for directory in dict.fromkeys(group[0] for group in groups):
        images += _list_files(directory, IMAGE_SUFFIXES)
    return images, masks


def _list_subdirectories(directory: Path, names: Iterable[str]) -> list[Path]:
    return [path for path in sorted(directory.glob("*")) if path.name.lower() in names and path.is_dir()]


def _list_files(directory: Path, suffixes: tuple[str, ...], *, recursive: bool = False) -> list[Path]:
    """Return the files in natural order. Hidden files and directories are skipped."""
    names = glob.glob("**" if recursive else "*", root_dir=directory, recursive=recursive)
    return [directory / name for name in sorted(names, key=get_natural_key) if name.lower().endswith(suffixes)]
