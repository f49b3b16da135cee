"""Identifies the kind of input at a path, and combines the read options of all kinds."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from sciray.errors import UserError
from sciray.formats.ct import plain
from sciray.formats.nlos import arrays
from sciray.formats.nlos.options import CaptureOptions
from sciray.formats.recognition import UnreadableFileError
from sciray.manifest import Manifest
from sciray.options import get_nondefault_options
from sciray.reading.captures import find_captures
from sciray.reading.descents import DescentOptions, find_descent
from sciray.reading.scans import ScanOptions, find_scan

type InputKind = Literal["scan", "capture", "descent"]


@dataclass(kw_only=True)
class InputOptions(DescentOptions, CaptureOptions, ScanOptions):
    """The read options of all kinds of input."""


def identify_input_kind(path: Path, options: Any) -> InputKind:
    """Return the kind of input at `path`. `options` has the fields of ScanOptions and CaptureOptions.

    An unreadable file in a directory is an error only if there is no other input.
    """
    has_capture_geometry = options.bin_ps is not None or options.wall_size is not None
    if has_capture_geometry and path.is_file() and arrays.is_recognized(path):
        return "capture"
    with suppress(UnreadableFileError):
        if find_scan(path, options, search_subdirectories=False):
            return "scan"
    if find_descent(path):
        return "descent"
    try:
        captures = find_captures(path)
    except UserError:
        if find_scan(path, options):
            return "scan"
        raise
    reader, capture_path = captures[0] if captures else (None, None)
    # A bare array may as well be a stack of CT projections.
    if captures and (has_capture_geometry or reader is not arrays):
        return "capture"
    if find_scan(path, options):
        return "scan"
    if captures:
        raise UserError(
            f"{capture_path} has no geometry. A transient capture needs `bin_ps` and `wall_size`. {plain.GEOMETRY_HINT}"
        )
    raise UserError(
        f"found no CT scan, transient capture or descent in {path}. {plain.GEOMETRY_HINT} "
        "Descent images with no poses need `ns-process-data descent`."
    )


def record_read_options(manifest: Manifest, options: Any) -> Manifest:
    """Return `manifest` with the read options among the fields of `options` that differ from their defaults."""
    values = get_nondefault_options(options)
    names = [field.name for field in fields(InputOptions) if field.name in values]
    return replace(manifest, options={name: values[name] for name in names})
