"""Sorts the images of a directory into projections, flat fields and dark fields, by option, name or content."""

from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats.ct import field_images, image_groups, projection_series, series
from sciray.formats.ct.image_groups import ImageGroup
from sciray.formats.ct.options import ScanOptions
from sciray.formats.ct.sorted_images import SortedImages
from sciray.formats.ct.stacks import Stack

OPTIONS = ("images", "flats", "darks", "stack_order")


def sort_images(directory: Path, options: ScanOptions, view_count: int | None = None) -> SortedImages:
    """Assign a role to the images in `directory` and its subdirectories. `view_count` is a header's, if any."""
    sources = image_groups.list_sources(series.list_files_below(directory))
    named_fields = field_images.match_field_options(directory, sources, options)
    reserved_sources = {source for group in named_fields.values() for source in group.sources}
    sources = [source for source in sources if source not in reserved_sources]
    groups = image_groups.group_sources(directory, sources)
    if options.images is None:
        projections = projection_series.select_projections(directory, groups)
    else:
        projections = projection_series.match_projections(directory, sources, groups, options.images)
    projection_series.check_numbering(projections, reserved_sources)

    images = SortedImages(projections, range(0))
    images.record_sources("projections", projections.sources)
    _apply_stack_order(images, options, view_count)
    projections = images.projections
    images.view_indices = range(len(projections.stack.frames))
    for role, group in named_fields.items():
        if group.stack.shape != projections.stack.shape:
            raise UserError(
                f"`{role}={options.get_field_pattern(role)!r}` matches images of {group.stack.shape} rows and "
                f"columns, but the projections have {projections.stack.shape}."
            )
        images.add_fields(role, group)

    others = image_groups.group_sources(directory, (source for source in sources if source not in images.used_sources))
    # A group that was formed before has its files open and its thumbnails cached.
    groups_by_sources = {tuple(group.sources): group for group in groups}
    others = [groups_by_sources.get(tuple(group.sources), group) for group in others]
    other_series = field_images.assign_fields(images, others, options)
    if options.images is None:
        projection_series.check_selection(images, other_series)
    if field_images.is_inferred("flats", options) and (view_count is None or projections.frame_count > view_count + 1):
        field_images.split_embedded_fields(images, options)
    return images


def _apply_stack_order(images: SortedImages, options: ScanOptions, view_count: int | None) -> None:
    """Convert a stack of sinograms, (rows, views, columns), to projections."""
    stack, order = images.projections.stack, options.stack_order
    if order is None and stack.get_array and stack.shape[0] == view_count:
        order = "sinograms"
        evidence = f"the array is {(len(stack.frames), *stack.shape)}, and the geometry has {view_count} views"
        images.manifest = images.manifest.with_inference("stack_order", order, evidence)
    if order == "sinograms":
        if stack.get_array:
            sinograms = stack.get_array()
        else:
            sinograms = np.stack([stack.frames[index] for index in range(len(stack.frames))])
        frames = sinograms.swapaxes(0, 1)
        images.projections = ImageGroup(images.projections.directory, images.projections.sources)
        images.projections.stack = Stack(frames, frames.shape[1:])
