"""Finds the flat and dark fields of a series of projections, by option, by name or by content."""

import operator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats.ct import image_groups
from sciray.formats.ct.field_roles import ROLE_NAMES
from sciray.formats.ct.image_groups import ImageGroup
from sciray.formats.ct.options import ScanOptions
from sciray.formats.ct.projection_series import DOMINANCE_RATIO, MIN_SERIES_LENGTH
from sciray.formats.ct.sorted_images import SortedImages
from sciray.formats.ct.stacks import ImageSource
from sciray.xray import frame_content
from sciray.xray.frame_content import FieldRole
from sciray.xray.grid import Array
from sciray.xray.raw_scan import select_frames

_MAX_EXAMINED_BYTES = 2**25
"""Beside a stack that was named, a file of more bytes and over half its size is not opened: it is another scan."""
_MIN_EMBEDDING_LENGTH = 12
"""A shorter series is not searched for flat and dark fields at its ends."""


def is_inferred(role: FieldRole, options: ScanOptions) -> bool:
    """Return whether images of `role` are searched for: no option names them, and the projections may be counts."""
    return options.get_field_pattern(role) is None and options.image_type not in ("transmission", "line-integral")


def match_field_options(
    directory: Path, sources: list[ImageSource], options: ScanOptions
) -> dict[FieldRole, ImageGroup]:
    """Return the `sources` that the options `flats` and `darks` match."""
    groups: dict[FieldRole, ImageGroup] = {}
    for role in ROLE_NAMES:
        if (pattern := options.get_field_pattern(role)) is not None and pattern.lower() != "none":
            if not (matches := image_groups.match_sources(directory, sources, pattern)):
                raise UserError(f"`{role}={pattern!r}` matches no image in {directory}.")
            groups[role] = ImageGroup(directory, matches)
    if len(groups) == 2 and (overlap := set(groups["flats"].sources) & set(groups["darks"].sources)):
        raise UserError(f"`flats={options.flats!r}` and `darks={options.darks!r}` both match {min(map(str, overlap))}.")
    return groups


def assign_fields(images: SortedImages, groups: list[ImageGroup], options: ScanOptions) -> list[ImageGroup]:
    """Add the flat and dark fields among `groups` to `images`, and return the groups that are other series."""
    projections = images.projections
    by_name: dict[FieldRole, list[ImageGroup]] = {role: [] for role in ROLE_NAMES}
    by_content: dict[FieldRole, list[ImageGroup]] = {role: [] for role in ROLE_NAMES}
    other_series, other_scans = list[ImageGroup](), list[ImageGroup]()
    for group in groups:
        if options.images is not None and _is_large_stack(group, projections):
            other_scans += [ImageGroup(group.directory, [source]) for source in group.sources]
            images.skip_group("another stack", group)
        elif role := _classify_name(group, projections):
            by_name[role].append(group)
        elif group.error:
            images.skip_group("cannot be read as images", group)
        elif group.is_exported_volume:
            images.skip_group("written by sciray", group)
        else:
            for part, role in _classify_content(group, projections):
                if role:
                    by_content[role].append(part)
                else:
                    other_series.append(part)

    other_scans += [group for group in other_series if group.frame_count >= MIN_SERIES_LENGTH]
    for role in ROLE_NAMES:
        for candidates, evidence in ((by_name[role], "by name"), (by_content[role], _describe_content(role))):
            if reason := _get_skip_reason(images, role, options):
                for group in candidates:
                    images.skip_group(reason, group)
                continue
            accepted = [_accept_fields(images, role, group, other_scans) for group in candidates]
            if patterns := ", ".join(group.pattern for group in accepted if group is not None):
                images.manifest = images.manifest.with_inference(role, patterns, evidence)
    for group in other_series:
        is_comparable = group.stack.shape == projections.stack.shape
        images.skip_group("neither a flat nor a dark field" if is_comparable else "another image size", group)
    return other_series


def _is_large_stack(group: ImageGroup, projections: ImageGroup) -> bool:
    path = group.sources[0].path
    if not path.exists() or (byte_count := path.stat().st_size) <= _MAX_EXAMINED_BYTES:
        return False
    is_field = path in projections.paths or group.has_field_name_only(projections)
    return not is_field and byte_count > projections.byte_count / 2


def _classify_name(group: ImageGroup, projections: ImageGroup) -> FieldRole | None:
    """Return the role that the name states. A long series needs an unambiguous one: "dark chocolate" is a sample."""
    role = group.classify_name(projections)
    if role is None or group.has_field_name_only(projections):
        return role
    return role if DOMINANCE_RATIO * group.frame_count < projections.frame_count else None


def _get_skip_reason(images: SortedImages, role: FieldRole, options: ScanOptions) -> str | None:
    if (pattern := options.get_field_pattern(role)) is not None:
        return f"`{role}={pattern!r}` is set"
    if not is_inferred(role, options):
        return f"`image_type={options.image_type!r}` is set"
    return f"the {ROLE_NAMES[role]} were found by name" if images.fields[role] else None


def _describe_content(role: FieldRole) -> str:
    return f"images of the projections' size that show no object{' and no beam' if role == 'darks' else ''}"


def _classify_content(group: ImageGroup, projections: ImageGroup) -> list[tuple[ImageGroup, FieldRole | None]]:
    """Return `group` with its role, or its files with theirs if its first and last images differ in role."""
    if group.stack.shape != projections.stack.shape:
        return [(group, None)]
    views = projections.sample_thumbnails()
    with suppress(UserError):
        first_role, last_role = (frame_content.classify_field(group.read_thumbnail(index), views) for index in (0, -1))
        if first_role == last_role:
            return [(group, None if _is_mask(np.asarray(group.stack.frames[0])) else first_role)]
        if first_role and last_role and len(group.sources) > 1:
            parts = (ImageGroup(group.directory, [source]) for source in group.sources)
            return [classified for part in parts for classified in _classify_content(part, projections)]
    return [(group, None)]


def _is_mask(image: Array) -> bool:
    """Return whether `image` is a map of bad pixels or of a region: it holds only 0, 1 and its type's maximum."""
    return bool(np.isin(image, (0, 1, 255, 65535)).all())


def _accept_fields(
    images: SortedImages, role: FieldRole, group: ImageGroup, scans: list[ImageGroup]
) -> ImageGroup | None:
    """Add the images of `group` to `images`, except those whose names are closer to that of one of the `scans`."""
    directory, projections = group.directory, images.projections

    def is_own_source(source: ImageSource) -> bool:
        words = image_groups.split_words(directory, source)
        own_length, *lengths = (_count_common_words(words, scan.words) for scan in (projections, *scans))
        return own_length >= max(lengths, default=0)

    own_sources = list(filter(is_own_source, group.sources))
    if len(own_sources) < len(group.sources):
        foreign_sources = [source for source in group.sources if source not in own_sources]
        images.skip_group(f"{ROLE_NAMES[role]} of another series", ImageGroup(directory, foreign_sources))
        if not own_sources:
            return None
        group = ImageGroup(directory, own_sources)
    if group.error:
        raise UserError(f"{group.error} To read the scan without it, set `{role}` to a pattern, or `{role}='none'`.")
    if group.stack.shape != projections.stack.shape:
        images.skip_group("another image size", group)
        images.notes += (
            f"{group.pattern} is named like {ROLE_NAMES[role]}, but is not used: it has {group.stack.shape} rows and "
            f"columns, and the projections have {projections.stack.shape}.",
        )
        return None
    images.add_fields(role, group)
    return group


def _count_common_words(left: list[str], right: list[str]) -> int:
    """Return the length of the common prefix."""
    return len(list(takewhile(bool, map(operator.eq, left, right))))


def split_embedded_fields(images: SortedImages, options: ScanOptions) -> None:
    """Move the flat and dark fields that start or end the series of projections out of it."""
    group = images.projections
    frame_count = group.frame_count
    max_end_count = frame_count // 4
    if frame_count < _MIN_EMBEDDING_LENGTH:
        return
    middle = [group.read_thumbnail(frame_count // 2)]
    if not any(frame_content.classify_field(group.read_thumbnail(index), middle) for index in (0, -1)):
        return
    views = group.sample_thumbnails()

    def classify_frame(index: int) -> FieldRole | None:
        return frame_content.classify_field(group.read_thumbnail(index), views)

    leading = list(takewhile(classify_frame, range(max_end_count)))
    trailing = list(takewhile(classify_frame, range(frame_count - 1, frame_count - 1 - max_end_count, -1)))[::-1]
    indices = {role: [index for index in leading + trailing if classify_frame(index) == role] for role in ROLE_NAMES}
    view_indices = range(len(leading), frame_count - len(trailing))
    # A dark image alone is a view with the beam off, and an empty one may be a view that the object has left.
    if not indices["flats"] or max_end_count in (len(leading), len(trailing)):
        return
    flat = group.read_thumbnail(min(indices["flats"], key=lambda index: abs(index - frame_count / 2)))
    first, second, penultimate, last = (group.read_thumbnail(view_indices[index]) for index in (0, 1, -2, -1))
    if not (
        frame_content.has_persistent_shadow(flat, [*views, first, last])
        and frame_content.is_abrupt_step(flat, first, second)
        and frame_content.is_abrupt_step(flat, last, penultimate)
    ):
        return
    images.view_indices = view_indices
    for role, role_indices in indices.items():
        if role_indices and is_inferred(role, options):
            images.fields[role].append(select_frames(group.stack.frames, np.array(role_indices)))
            earlier = [inference.value for inference in images.manifest.inferences if inference.parameter == role]
            value = ", ".join([*earlier, f"{len(role_indices)} images at the ends of {group.pattern}"])
            evidence = f"{_describe_content(role)}; images {view_indices[0]} to {view_indices[-1]} are the views"
            images.manifest = images.manifest.with_inference(role, value, evidence)
