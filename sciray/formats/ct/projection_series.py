"""Selects the series of projections among the image series of a directory."""

import re
from contextlib import suppress
from pathlib import Path

from sciray.errors import UserError
from sciray.formats.ct import image_groups, series, stacks
from sciray.formats.ct.image_groups import ImageGroup
from sciray.formats.ct.sorted_images import SortedImages
from sciray.formats.ct.stacks import ImageSource
from sciray.xray import frame_content

MIN_SERIES_LENGTH = 3
DOMINANCE_RATIO = 4
"""A series is selected without an option if it has this many times the images of any other."""
_DERIVED_WORDS = r"(rec|reco|recon|reconstruction|reconstructed|slice|volume|sino|sinogram|thumb|thumbnail|preview)s?"
"""Words in the names of images that were computed from the projections."""


def match_projections(
    directory: Path, sources: list[ImageSource], groups: list[ImageGroup], pattern: str
) -> ImageGroup:
    """Return the images that `pattern` matches. One image stands for its series, and a .npz for its longest stack."""
    matches = image_groups.match_sources(directory, sources, pattern)
    if not matches:
        raise UserError(f"found no projections in {directory} that match `images={pattern!r}`.")
    matched_groups = image_groups.group_sources(directory, matches)
    if len(matched_groups) > 1 and len({source.path for source in matches}) == 1:
        projections = select_projections(directory, matched_groups)
        others = [group for group in matched_groups if group is not projections and not group.classify_name()]
        _reject_ambiguous_series(
            projections, [group for group in others if group.frame_count == projections.frame_count]
        )
        return projections
    longest_group = max(matched_groups, key=lambda group: group.frame_count)
    field_sources = {
        source for group in matched_groups if group.has_field_name_only(longest_group) for source in group.sources
    }
    projections = ImageGroup(directory, [source for source in matches if source not in field_sources])
    if len(matches) == 1 and projections.frame_count == 1:
        return next((group for group in groups if matches[0] in group.sources), projections)
    return projections


def select_projections(directory: Path, groups: list[ImageGroup]) -> ImageGroup:
    """Return the longest series that consists neither of flat or dark fields nor of reconstructed slices."""
    ranked = sorted((group for group in groups if not group.is_exported_volume), key=lambda group: -group.frame_count)
    if not ranked:
        suffixes = ", ".join(stacks.IMAGE_SUFFIXES + stacks.ARRAY_SUFFIXES)
        raise UserError(f"found no projections in {directory}. Images are read from {suffixes} files.")
    candidates = [group for group in ranked if group.frame_count >= MIN_SERIES_LENGTH and not group.error]
    projections = next((group for group in ranked if not _is_secondary(group, candidates)), ranked[0])
    # A stack that cannot be opened counts as one image, so it is ranked by its size in bytes.
    for group in ranked:
        if group.error and (group is projections or group.byte_count > projections.byte_count):
            raise group.error
    return projections


def _is_secondary(group: ImageGroup, candidates: list[ImageGroup]) -> bool:
    """Return whether `group` holds the fields of one of the `candidates`, or was reconstructed from it."""
    others = [other for other in candidates if other is not group and not other.has_field_name_only(group)]
    if not others or group.error:
        return False
    if any(group.has_field_name_only(other) for other in others):
        return True
    with suppress(UserError):
        if _has_derived_name(group):
            return any(not (_has_derived_name(other) or _is_static(other)) for other in others)
        comparable = [other for other in others if other.stack.shape == group.stack.shape]
        if comparable and _is_static(group):
            return any(
                frame_content.classify_field(group.read_thumbnail(0), other.sample_thumbnails()) for other in comparable
            )
    return False


def _is_static(group: ImageGroup) -> bool:
    return frame_content.is_static(group.sample_thumbnails())


def _has_derived_name(group: ImageGroup) -> bool:
    return any(re.fullmatch(_DERIVED_WORDS, word) for word in group.words)


def check_numbering(projections: ImageGroup, reserved_sources: set[ImageSource]) -> None:
    """Raise UserError for a gap in the numbers that the flat and dark fields of the options do not fill."""
    directory = projections.directory
    template = image_groups.compute_template(directory, projections.sources[0])
    field_sources = [
        source for source in reserved_sources if image_groups.compute_template(directory, source) == template
    ]
    names = [str(source) for source in projections.sources + field_sources]
    if field_sources:
        names.sort(key=series.compute_natural_key)
    series.reject_numbering_gaps([Path(name) for name in names])


def _reject_ambiguous_series(projections: ImageGroup, alternatives: list[ImageGroup]) -> None:
    if alternatives:
        descriptions = (f"{group.pattern} ({group.frame_count} images)" for group in (projections, *alternatives[:3]))
        example = projections.sources[0].member or projections.pattern
        raise UserError(
            f"{projections.directory} holds several series of images: {', '.join(descriptions)}. "
            f"Choose one, or match all the parts of one scan, with a pattern such as `images={example!r}`."
        )


def check_selection(images: SortedImages, others: list[ImageGroup]) -> None:
    """Raise UserError if one of the `others` could as well be the projections. Otherwise record the selection."""
    projections = images.projections
    others = [group for group in others if group.frame_count > 1 or group.stack.shape == projections.stack.shape]
    alternatives = [group for group in others if _has_derived_name(projections) or not _has_derived_name(group)]
    alternatives = [group for group in alternatives if DOMINANCE_RATIO * group.frame_count > projections.frame_count]
    _reject_ambiguous_series(projections, alternatives)
    if projections.frame_count > len(projections.sources) > 1:
        evidence = f"{len(projections.sources)} stacks, joined in natural order"
    elif others:
        evidence = f"the longest series of projections, with {projections.frame_count} images"
    else:
        return
    images.manifest = images.manifest.with_inference("images", projections.pattern, evidence)
