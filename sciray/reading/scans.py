"""The table of CT formats, and the functions that find, open and read a scan in any of them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sciray.errors import UserError, wrap_read_errors
from sciray.formats.ct import (
    astra,
    converted,
    discovery,
    dxchange,
    fips,
    heltomo,
    naf,
    nexus,
    nikon,
    nxtomo,
    plain,
    r2gaussian,
    rtk,
    series,
    skyscan,
    waygate,
    zeiss,
)
from sciray.formats.ct.discovery import ScanFile, ScanFormat
from sciray.formats.ct.last_view import apply_last_view
from sciray.formats.ct.options import READER_OPTIONS, ScanOptions, check_options
from sciray.formats.ct.stacks import ARRAY_SUFFIXES, IMAGE_SUFFIXES, VOLUME_SUFFIXES
from sciray.formats.ct.unused_files import add_unused_files
from sciray.manifest import Manifest
from sciray.options import get_nondefault_options, reject_options
from sciray.provenance import read_records
from sciray.xray.preparation import MAX_PIXEL_COUNT, prepare_scan
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan

_STACK_SUFFIXES = IMAGE_SUFFIXES + ARRAY_SUFFIXES + VOLUME_SUFFIXES
_PLAIN = ScanFormat(plain, data_suffixes=_STACK_SUFFIXES, own_suffixes=("scan.toml",))
FORMATS: tuple[ScanFormat, ...] = (
    ScanFormat(converted, image_type="line-integral", is_processed=True),
    ScanFormat(rtk, data_suffixes=VOLUME_SUFFIXES, own_suffixes=("geometry.xml",), is_processed=True),
    ScanFormat(
        naf, own_suffixes=(".pickle", ".pkl"), image_type="line-integral", is_processed=True, signature=b"dDetector"
    ),
    ScanFormat(
        r2gaussian,
        data_suffixes=ARRAY_SUFFIXES,
        own_suffixes=("meta_data.json",),
        image_type="line-integral",
        is_processed=True,
    ),
    ScanFormat(nikon, data_suffixes=IMAGE_SUFFIXES, own_suffixes=(".xtekct", ".ang", "_ctdata.txt")),
    ScanFormat(skyscan, data_suffixes=IMAGE_SUFFIXES),
    ScanFormat(waygate, data_suffixes=IMAGE_SUFFIXES, own_suffixes=(".pca", ".pcp")),
    ScanFormat(zeiss, own_suffixes=(".txrm", ".txm", ".xrm")),
    ScanFormat(heltomo, own_suffixes=(".mat",)),
    ScanFormat(fips, data_suffixes=IMAGE_SUFFIXES),
    ScanFormat(astra, data_suffixes=_STACK_SUFFIXES, own_suffixes=(".geom",)),
    ScanFormat(nxtomo),
    ScanFormat(dxchange),
    ScanFormat(nexus, is_fallback=True),
    _PLAIN,
)
"""The first that recognises a file reads it. A new format needs a `discovery.ScanReader` module and a row here."""
MAX_DETECTOR_SIDE = 2**15
_MIN_RESOLUTION = 1e-12
"""Pixel size at the axis, in the unit of the file."""


class OpenedScan(NamedTuple):
    format_name: str
    path: Path
    """The file that describes the scan."""
    raw_scan: RawScan


def find_scan(path: Path, options: ScanOptions | None = None, *, search_subdirectories: bool = True) -> ScanFile | None:
    """Return the file that describes the scan at `path`: that file, its directory, or one of its image files."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    options = options or ScanOptions()
    if not path.is_dir():
        if not path.name.lower().endswith(_STACK_SUFFIXES):
            return discovery.identify_file(path, FORMATS)
        # With a geometry in the options, only a scan.toml can apply.
        header = discovery.find_header(path, FORMATS if options.source_to_axis is None else [_PLAIN], options)
        return header or (ScanFile(_PLAIN, path, path) if _has_plain_options(options) else None)

    scans, errors = discovery.list_scans(path, FORMATS)
    if options.images is not None:
        matching_scans = [scan for scan in scans if scan.format.reads_any_stack]
        if matching_scans or options.source_to_axis is not None:
            scans = matching_scans
    if options.source_to_axis is not None and _has_images(path):
        output_names = {name for record in read_records(path) for name in record["files"]}
        if all(scan.path.name in output_names for scan in scans):
            return ScanFile(_PLAIN, path)
    if not scans and search_subdirectories:
        scans = _list_nested_scans(path)
        if not scans and not errors and _has_plain_options(options):
            # If the options are incomplete, the plain reader names those that are missing.
            return ScanFile(_PLAIN, path)
    return discovery.select_scan(path, scans, errors)


def _has_plain_options(options: ScanOptions) -> bool:
    return any(name in plain.OPTIONS and name in READER_OPTIONS for name in get_nondefault_options(options))


def _has_images(directory: Path) -> bool:
    return any(path.suffix.lower() in IMAGE_SUFFIXES + ARRAY_SUFFIXES for path in series.list_files_below(directory))


def _list_nested_scans(directory: Path) -> list[ScanFile]:
    scans = []
    for subdirectory in filter(Path.is_dir, series.list_directory(directory)):
        with suppress(PermissionError):
            scans += discovery.list_scans(subdirectory, FORMATS)[0]
    return scans


def open_scan(path: Path, options: ScanOptions | None = None) -> OpenedScan:
    """Return the scan at `path` with its manifest. Most formats read their frames only when those are accessed."""
    options = options or ScanOptions()
    check_options(options)
    if (scan_file := find_scan(path, options)) is None:
        names = ", ".join(scan_format.name for scan_format in FORMATS if scan_format is not _PLAIN)
        raise UserError(f"found no CT scan in {path}. These formats are read: {names}. {plain.GEOMETRY_HINT}")
    scan_format = scan_file.format
    unsupported_options = [name for name in READER_OPTIONS if name not in scan_format.options]
    reject_options(options, unsupported_options, f"on {scan_file.path}, whose format is {scan_format.name}")
    raw_scan = scan_file.read_raw_scan(options)
    with wrap_read_errors(scan_file.path, scan_format.name):
        _validate_scan(raw_scan, options)
        if "last_view" not in scan_format.options:
            raw_scan = apply_last_view(raw_scan, options.last_view or ("keep" if scan_format.is_processed else None))
        raw_scan = raw_scan.select_views(np.arange(0, len(raw_scan.frames), options.every))
    manifest = _record_unused_files(raw_scan.manifest, path, scan_file)
    raw_scan = replace(raw_scan, image_type=raw_scan.image_type or scan_format.image_type, manifest=manifest)
    if options.mm_per_unit is not None:
        geometry = raw_scan.geometry.apply_transform(np.eye(3) * options.mm_per_unit)
        held_out = None if raw_scan.held_out is None else raw_scan.held_out.convert_to_mm(options.mm_per_unit)
        raw_scan = replace(raw_scan, geometry=geometry, unit="mm", held_out=held_out)
    return OpenedScan(scan_format.name, scan_file.path, raw_scan)


def _record_unused_files(manifest: Manifest, path: Path, scan_file: ScanFile) -> Manifest:
    """Return `manifest` with the unread data beside `scan_file`, and in `path` if the user named a directory."""
    suffixes = tuple(suffix for scan_format in FORMATS for suffix in scan_format.own_suffixes)
    directory = scan_file.path if scan_file.path.is_dir() else scan_file.path.parent
    has_searched_for_images = bool(scan_file.format.data_suffixes) and scan_file.named_data is None
    include_subdirectories = path.is_dir() or has_searched_for_images
    manifest = add_unused_files(manifest, directory, suffixes, include_subdirectories=include_subdirectories)
    if path.is_dir() and path != directory:
        manifest = add_unused_files(manifest, path, suffixes, include_subdirectories=True)
    return manifest


def _validate_scan(raw_scan: RawScan, options: ScanOptions) -> None:
    geometry = raw_scan.geometry
    if max(geometry.shape) > MAX_DETECTOR_SIDE:
        raise UserError(f"its detector of {geometry.shape} pixels exceeds the limit of {MAX_DETECTOR_SIDE} on a side.")
    if len(raw_scan.frames) != len(geometry):
        raise UserError(f"it has {len(raw_scan.frames)} images, but a geometry of {len(geometry)} views.")
    if not np.isfinite(geometry.compute_projection_matrices()).all():
        raise UserError("its distances and pixel sizes are invalid: they give projection matrices that are not finite.")
    if not geometry.resolution > _MIN_RESOLUTION:
        raise UserError(
            f"its distances and pixel sizes are invalid: they give a pixel size of {geometry.resolution:g} at the axis."
        )
    if len(raw_scan.flats):
        reject_options(options, ["air_level"], f"beside {len(raw_scan.flats)} flat fields, unless with `flats='none'`")


def read_scan(path: Path, options: ScanOptions | None = None, max_pixel_count: float = MAX_PIXEL_COUNT) -> Scan:
    """Return the calibrated and checked line integrals of a scan in any known format, binned to `max_pixel_count`."""
    opened = open_scan(path, options)
    with wrap_read_errors(opened.path, opened.format_name):
        return prepare_scan(opened.raw_scan, options or ScanOptions(), max_pixel_count)
