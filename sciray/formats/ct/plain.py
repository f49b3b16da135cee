"""A directory of images, or one stack, whose geometry is in a scan.toml or in the options."""

from dataclasses import fields, replace
from pathlib import Path, PureWindowsPath
from typing import Any, get_args, get_type_hints

import numpy as np

from sciray.errors import UserError
from sciray.formats import text
from sciray.formats.ct import angle_lists, image_roles
from sciray.formats.ct.acquisition_options import AcquisitionOptions
from sciray.formats.ct.last_view import apply_last_view
from sciray.formats.ct.options import ScanOptions, check_options
from sciray.formats.ct.sorted_images import SortedImages
from sciray.formats.ct.stacks import ImageSource
from sciray.options import convert_option, get_nondefault_options, reject_options
from sciray.xray import frame_content
from sciray.xray.grid import Array
from sciray.xray.raw_scan import REPEATED_VIEW_NOTE, RawScan

NAME = "Images"
OPTIONS = tuple(field.name for field in fields(AcquisitionOptions))
GEOMETRY_HINT = (
    "CT images with no header need `source_to_axis`, `source_to_detector`, `pixel_size` and `arc`, "
    "or a scan.toml with those entries."
)
_ENTRIES = (*OPTIONS, "image_type")
_ARC_TOLERANCE = 0.1
"""The fraction by which measured angles may differ from the nominal arc without contradicting it."""


def is_recognized(path: Path) -> bool:
    return path.name.lower() == "scan.toml"


def read_record(path: Path, options: ScanOptions) -> RawScan:
    """`path` is the scan.toml, the directory, or a stack that `options.images` names. The options override the file."""
    directory = path if path.is_dir() else path.parent
    merged_options = _merge_settings(_read_settings(path) if is_recognized(path) else {}, options)
    if merged_options.source_to_axis is None or merged_options.pixel_size is None:
        required = {"source_to_axis": merged_options.source_to_axis, "pixel_size": merged_options.pixel_size}
        missing = [f"`{name}`" for name, value in required.items() if value is None]
        raise UserError(f"{' and '.join(missing)} must be given. {GEOMETRY_HINT}")
    images = image_roles.sort_images(directory, merged_options)
    degrees = _read_measured_angles(directory, images, merged_options, options)
    if degrees is None:
        condition = "without a list of angles; `arc` and `step` are degrees"
        reject_options(options, ["angle_column", "angle_unit"], condition)
        degrees = _generate_angles(images, merged_options)
    geometry = merged_options.build_geometry(
        degrees, images.projections.stack.shape, (merged_options.pixel_size, merged_options.pixel_size)
    )
    flats, darks = images.join_fields("flats"), images.join_fields("darks")
    notes = images.notes
    if merged_options.air_level is not None and len(flats):
        notes += (
            f"the air level of {merged_options.air_level:g} is not used, since there are {len(flats)} flat fields.",
        )
    raw_scan = RawScan(
        images.frames,
        geometry.with_view_angles(degrees),
        "mm",
        flats,
        darks,
        merged_options.air_level,
        image_type=merged_options.image_type,
        notes=notes,
        manifest=images.build_manifest(),
    )
    return apply_last_view(raw_scan, merged_options.last_view)


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the entries of a scan.toml. They are flat, so the header parser serves, and accepts more than TOML."""
    header, annotations = text.Header(path), get_type_hints(ScanOptions)
    names_by_key = {text.normalize_name(name): name for name in _ENTRIES}
    settings: dict[str, Any] = {}
    for key, _ in header.entries:
        if (name := names_by_key.get(key)) is None or name in settings:
            raise UserError(f"the entry {key} is unknown or repeated. The entries are {', '.join(_ENTRIES)}.")
        value_type = get_args(annotations[name])[0]
        if value_type is float:
            settings[name] = header.get_number(name)
        elif value_type is str:
            settings[name] = header.get_text(name)
        else:
            settings[name] = convert_option(name, header.get_text(name).lower().replace("_", "-"), value_type)
    return settings


def _merge_settings(settings: dict[str, Any], options: ScanOptions) -> ScanOptions:
    """Return the `options` over the `settings`. An option also replaces the entries that it makes ineffective."""
    overrides = {name: value for name, value in get_nondefault_options(options).items() if name in _ENTRIES}
    merged_options = ScanOptions(**settings | overrides)
    if options.arc is not None or options.step is not None:
        merged_options = replace(merged_options, arc=options.arc, step=options.step)
    if merged_options.source_to_axis == 0:
        merged_options = replace(merged_options, source_to_detector=options.source_to_detector)
    if options.image_type == "line-integral":
        merged_options = replace(merged_options, flats=options.flats, darks=options.darks, air_level=None)
    if options.angle_file is not None and options.angle_file.lower() == "none":
        merged_options = replace(merged_options, angle_column=None, angle_unit=None)
    check_options(merged_options)
    return merged_options


def _read_measured_angles(
    directory: Path, images: SortedImages, merged_options: ScanOptions, options: ScanOptions
) -> Array | None:
    """Return (views,) degrees from the list of angles, and record it in `images`. None if there is no such list.

    `merged_options` include the entries of the scan.toml, and `options` do not.
    """
    source = angle_lists.find_angle_list(directory, images.projections.sources[0], merged_options.angle_file)
    if source is None:
        return None
    view_count, image_count = len(images.view_indices), images.projections.frame_count
    nominal_arc = merged_options.arc if merged_options.step is None else merged_options.step * view_count
    is_arc_option = options.arc is not None or options.step is not None
    try:
        angles = angle_lists.read_angle_list(source, merged_options, nominal_arc)
        if len(angles.degrees) not in (view_count, image_count):
            raise UserError(f"{source} lists {len(angles.degrees)} angles, but there are {view_count} images.")
    except UserError as error:
        # Beside a stack that was named together with its angles, the list may be that of another scan.
        is_list_requested = any(name in angle_lists.OPTIONS for name in get_nondefault_options(merged_options))
        if options.images is None or not is_arc_option or is_list_requested:
            hint = "" if nominal_arc is None else " `angle_file='none'` ignores the file."
            raise UserError(f"{error}{hint}") from None
        images.manifest = images.manifest.with_unused_files(f"not a list of {view_count} angles", [str(source)])
        return None

    degrees = _order_by_names(angles, images, source)
    if len(degrees) == image_count:
        degrees = degrees[images.view_indices]
    images.record_sources("angles", [source])
    images.manifest = replace(images.manifest, inferences=images.manifest.inferences + angles.manifest.inferences)
    if nominal_arc is None:
        return degrees
    name, value = ("arc", merged_options.arc) if merged_options.step is None else ("step", merged_options.step)
    nominal = f"`{name}={value:g}`" if is_arc_option else f"{name} = {value:g}"
    steps = np.diff(np.unwrap(degrees, period=360))
    # Angles that do not advance steadily, such as golden-angle ones, are compared by their range.
    span = abs(float(steps.sum())) if (steps * steps[:1] > 0).all() else float(np.ptp(degrees))
    if abs(span - abs(nominal_arc)) > (_ARC_TOLERANCE + 2 / view_count) * abs(nominal_arc):
        mismatch = f"the angles in {source} span {span:.4g} degrees, which contradicts"
        if is_arc_option:
            raise UserError(f"{mismatch} {nominal}. Leave the option out, or set `angle_file='none'`.")
        images.notes += (f"{mismatch} {nominal} in scan.toml. The listed angles are used.",)
    evidence = f"measured angles take precedence over {nominal}"
    if nominal_arc < 0 < float(steps.sum()):
        degrees, evidence = -degrees, f"{evidence}, whose sign makes them clockwise"
    images.manifest = images.manifest.with_inference("angle_file", source.member or source.path.name, evidence)
    return degrees


def _order_by_names(angles: angle_lists.AngleList, images: SortedImages, source: ImageSource) -> Array:
    """Return the degrees in the order of the images, if the list names a file on each line."""
    paths = images.projections.paths
    if not angles.image_names or len(paths) != images.projections.frame_count:
        return angles.degrees
    names = [PureWindowsPath(name).stem.lower() for name in angles.image_names]
    degrees_by_name = dict(zip(names, angles.degrees, strict=True))
    if len(names) != len(paths):
        paths = [paths[index] for index in images.view_indices]
    stems = [path.stem.lower() for path in paths]
    # Files that were all renamed keep their order.
    if not any(stem in degrees_by_name for stem in stems) or len(degrees_by_name) < len(names):
        return angles.degrees
    if unlisted := [stem for stem in stems if stem not in degrees_by_name]:
        raise UserError(f"{source} names the images, but has no line for {unlisted[0]}.")
    return np.array([degrees_by_name[stem] for stem in stems])


def _generate_angles(images: SortedImages, merged_options: ScanOptions) -> Array:
    """Return (views,) evenly spaced degrees. A last image that repeats the first is removed from `images`."""
    indices = images.view_indices
    if merged_options.step is None and merged_options.arc is None:
        raise UserError("the angles are not given. Set `arc` or `step`, or list them in angles.txt.")
    if merged_options.last_view is None and merged_options.arc in (360, -360) and len(indices) >= 5:
        thumbnails = (images.projections.read_thumbnail(indices[index]) for index in (0, 1, -2, -1))
        if frame_content.is_repeated_view(*thumbnails):
            evidence = f"image {indices[-1]} is closer to the first than neighbouring views are to each other"
            images.manifest = images.manifest.with_inference("last_view", "drop", evidence)
            images.view_indices, images.notes = indices[:-1], (*images.notes, REPEATED_VIEW_NOTE)
    view_count = len(images.view_indices)
    return merged_options.compute_step(view_count) * np.arange(view_count)
