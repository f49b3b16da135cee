"""Groups the images of a directory into series by their names, and matches them against patterns."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from sciray.errors import UserError
from sciray.formats import tiff
from sciray.formats.ct import field_roles, series, stacks
from sciray.formats.ct.stacks import ImageSource, Stack
from sciray.xray import frame_content
from sciray.xray.frame_content import FieldRole
from sciray.xray.grid import Array

_NUMBER = r"\d+(?:\.\d+)?"
_SAMPLE_COUNT = 6
_NEUTRAL_WORDS = r"\d+|(field|image|img|frame|data)s?|current|before|after|pre|post|start|end|ini|avg|mean"
"""Words that may accompany "flat" or "dark" in a name without making it the name of a sample."""


@dataclass(eq=False)
class ImageGroup:
    """A series of images. Its files are opened on first use."""

    directory: Path
    """The directory that names are relative to."""
    sources: list[ImageSource]
    _thumbnails: dict[int, Array] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def stack(self) -> Stack:
        return stacks.join_sources(self.sources)

    @cached_property
    def error(self) -> Exception | None:
        """The exception that opening the series raises, if any."""
        try:
            _ = self.stack
        except (UserError, OSError) as error:
            return error
        return None

    @property
    def frame_count(self) -> int:
        """The number of images, or of files if the series cannot be opened."""
        return len(self.sources) if self.error else len(self.stack.frames)

    @property
    def byte_count(self) -> int:
        return sum(path.stat().st_size for path in self.paths if path.exists())

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(source.path for source in self.sources))

    @property
    def pattern(self) -> str:
        """The name of the only source, or else the first name with * for the numbers that vary."""
        first, last = (re.split(f"({_NUMBER})", get_name(self.directory, self.sources[index])) for index in (0, -1))
        if len(first) != len(last):
            return f"{''.join(first)} to {''.join(last)}"
        return "".join(part if part == other else "*" for part, other in zip(first, last, strict=True))

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.directory, self.sources[0])

    @property
    def is_exported_volume(self) -> bool:
        path = self.sources[0].path
        return not self.error and path.suffix.lower() in tiff.SUFFIXES and tiff.is_exported_volume(path)

    def read_thumbnail(self, index: int) -> Array:
        index %= self.frame_count
        if index not in self._thumbnails:
            self._thumbnails[index] = frame_content.compute_thumbnail(np.asarray(self.stack.frames[index]))
        return self._thumbnails[index]

    def sample_thumbnails(self) -> list[Array]:
        """Return thumbnails from the middle half of the series, whose ends may be flat or dark fields."""
        indices = np.linspace(0.25 * self.frame_count, 0.75 * self.frame_count, _SAMPLE_COUNT).astype(int)
        return [self.read_thumbnail(int(index)) for index in np.unique(indices)]

    def classify_name(self, projections: "ImageGroup | None" = None) -> FieldRole | None:
        """Return the role that the name states. Words in the name of the `projections` belong to the sample."""
        return field_roles.classify_name(" ".join(self._list_own_words(projections)))

    def has_field_name_only(self, projections: "ImageGroup | None" = None) -> bool:
        """Return whether the name states a role and nothing else: "dark_before_1", but not "dark_chocolate_1"."""
        return self.classify_name(projections) is not None and all(
            any(re.fullmatch(pattern, word) for pattern in (_NEUTRAL_WORDS, *field_roles.NAME_PATTERNS.values()))
            for word in self._list_own_words(projections)
        )

    def _list_own_words(self, projections: "ImageGroup | None") -> list[str]:
        return [word for word in self.words if projections is None or word not in projections.words]


def get_name(directory: Path, source: ImageSource) -> str:
    """Return the name that patterns match, such as "flats/1.tif" or "scan.npz:flat"."""
    prefix = "" if directory == Path() else directory.as_posix().rstrip("/") + "/"
    return source.path.as_posix().removeprefix(prefix) + ("" if source.member is None else f":{source.member}")


def split_words(directory: Path, source: ImageSource) -> list[str]:
    """Return the lower-case words and numbers of the name, without the suffix. Capitals start a word."""
    name = get_name(directory, ImageSource(source.path.with_suffix(""), source.member))
    return re.findall(r"i0(?!\d)|[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def list_sources(
    paths: Iterable[Path], suffixes: tuple[str, ...] = stacks.IMAGE_SUFFIXES + stacks.ARRAY_SUFFIXES
) -> list[ImageSource]:
    return [source for path in paths if path.name.lower().endswith(suffixes) for source in stacks.list_sources(path)]


def match_sources(directory: Path, sources: list[ImageSource], pattern: str) -> list[ImageSource]:
    """Return the sources that `pattern` names or matches, by file, subdirectory or array name, in any letter case.

    A literal name is tried first, since it may hold brackets. A path may lead out of `directory`.
    """
    suffixes = stacks.IMAGE_SUFFIXES + stacks.ARRAY_SUFFIXES + stacks.VOLUME_SUFFIXES
    if matches := [source for source in sources if get_name(directory, source) == pattern]:
        return matches
    if (directory / pattern).is_file():
        return list_sources([directory / pattern], suffixes)

    def is_match(name: str) -> bool:
        return bool(name) and PurePosixPath(name).match(pattern, case_sensitive=False)

    def list_names(source: ImageSource) -> tuple[str, ...]:
        file_name = get_name(directory, ImageSource(source.path))
        return get_name(directory, source), file_name, source.member or "", file_name.rpartition("/")[0]

    if PurePosixPath(pattern).parts:
        matches = [source for source in sources if any(map(is_match, list_names(source)))]
        if matches:
            return matches
    files = []
    for name in sorted(glob.glob(pattern, root_dir=directory), key=series.compute_natural_key):
        path = directory / name
        files += series.list_directory(path) if path.is_dir() else [path]
    return list_sources(files, suffixes)


def compute_template(directory: Path, source: ImageSource) -> str:
    """Return the name with # for each number."""
    return re.sub(_NUMBER, "#", get_name(directory, source).lower()).replace(".tiff", ".tif")


def group_sources(directory: Path, sources: Iterable[ImageSource]) -> list[ImageGroup]:
    """Return the series: the sources whose names differ only in their numbers, in natural order."""
    by_template: dict[str, list[ImageSource]] = defaultdict(list)
    for source in sources:
        by_template[compute_template(directory, source)].append(source)
    groups = [
        ImageGroup(directory, part) for members in by_template.values() for part in _split_restarts(directory, members)
    ]
    return _join_continuations(groups)


def _split_restarts(directory: Path, sources: list[ImageSource]) -> list[list[ImageSource]]:
    """Split "scan1_001" to "scan1_360" from "scan2_001" to "scan2_360", whose last number starts again."""
    by_prefix: dict[str, list[ImageSource]] = defaultdict(list)
    last_numbers = set()
    for source in sources:
        if (match := re.fullmatch(rf"(.*?)({_NUMBER})\D*", get_name(directory, source).lower())) is None:
            return [sources]
        by_prefix[match[1]].append(source)
        last_numbers.add(match[2])
    # Names such as "angle_12_5" for 12.5 degrees have many prefixes, each with few files.
    is_restarting = len(by_prefix) < len(last_numbers) < len(sources)
    return list(by_prefix.values()) if is_restarting else [sources]


def _join_continuations(groups: list[ImageGroup]) -> list[ImageGroup]:
    """Join "stack.tif" with "stack_1.tif" and "stack_2.tif", in which a camera continues beyond a size limit."""
    by_path = {group.sources[0].path: group for group in groups if len(group.sources) == 1}
    joined = list(groups)
    for group in groups:
        path = group.sources[0].path
        first_part = by_path.get(path.with_name(re.sub(r"[_@-]0*[12](?=(\.ome)?\.tiff?$)", "", path.name, flags=re.I)))
        if (
            first_part is None
            or first_part.paths == [path]
            or first_part not in joined
            or first_part.error
            or group.error
        ):
            continue
        with suppress(UserError):
            # The first part is full, so none of the others holds more images.
            part_length = len(group.sources[0].open_stack().frames)
            min_part_length = 2 if len(group.sources) > 1 else 1
            is_full = min_part_length <= part_length <= first_part.frame_count
            if is_full and first_part.frame_count > 1 and first_part.stack.shape == group.stack.shape:
                joined[joined.index(group)] = ImageGroup(group.directory, first_part.sources + group.sources)
                joined.remove(first_part)
    return joined
