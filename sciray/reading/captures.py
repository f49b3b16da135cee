"""Finds a transient capture's file, reads it in any format, and applies the read options."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from sciray.errors import UserError, wrap_read_errors
from sciray.formats import hdf5
from sciray.formats.nlos import arrays, converted, hidden_scene, lfe, matlab, ytal, zaragoza
from sciray.formats.nlos.options import CaptureOptions
from sciray.formats.reader import Reader
from sciray.formats.recognition import find_reader
from sciray.nlos import timing
from sciray.nlos.capture import METERS_PER_PICOSECOND, Capture, Wall
from sciray.options import get_nondefault_options, reject_options

type CaptureReader = Reader[CaptureOptions, Capture]

FORMATS: tuple[CaptureReader, ...] = (converted, zaragoza, ytal, matlab, lfe, arrays)
"""The first reader that recognises a file reads it."""

_FORMAT_SPECIFIC_OPTIONS = ("axes", "counts_variable", "facing")
"""A reader that applies one of these options records an inference of the same name."""
_KNOWN_FORMAT_RANK = 0
"""In a directory the lowest rank takes precedence: known formats, LFE's copies, then arrays of no known layout."""
_BARE_MAT_RANK = len(lfe.FILE_PATTERNS)
_BARE_NUMPY_RANK = _BARE_MAT_RANK + 1
_OTHER_ARRAY_RANK = _BARE_NUMPY_RANK + 1
_DATA_SUFFIXES = (*hdf5.SUFFIXES, ".mat", ".npy", ".npz", ".hdr", ".mp4", ".ptu", ".sdt", ".bin", ".tif", ".tiff")


class CaptureFile(NamedTuple):
    reader: CaptureReader
    path: Path


@dataclass
class _SearchResult:
    captures: list[CaptureFile] = field(default_factory=list)
    """The captures of the highest precedence."""
    unused_files: dict[str, list[Path]] = field(default_factory=dict)
    """Paths by the reason for which they are not read."""


def find_captures(path: Path) -> list[CaptureFile]:
    """Return the capture in the file `path`, or those of the highest precedence in the directory `path`."""
    return _search_path(path).captures


def read_capture(path: Path, options: CaptureOptions | None = None) -> Capture:
    """Read the capture in the file or directory `path`, with a manifest of its files and inferences."""
    path.stat()  # A missing path raises here, with the operating system's message.
    options = options or CaptureOptions()
    search = _search_path(path)
    options.validate_capture_options()
    if not search.captures:
        format_names = ", ".join(reader.NAME for reader in FORMATS)
        raise UserError(f"found no transient capture in {path}. The supported formats are {format_names}.")
    if len(search.captures) > 1:
        raise UserError(f"{path} holds {len(search.captures)} captures. Name one, such as {search.captures[0].path}.")
    reader, file = search.captures[0]
    with wrap_read_errors(file, reader.NAME):
        capture = _apply_time_zero(_apply_overrides(reader.read_record(file, options), options), options)

    inferences = capture.manifest.inferences
    inapplicable = set(_FORMAT_SPECIFIC_OPTIONS) - {inference.parameter for inference in inferences}
    reject_options(options, sorted(inapplicable), f"on the layout of {file}")
    overridden = get_nondefault_options(options, CaptureOptions)
    manifest = replace(
        capture.manifest,
        format=reader.NAME,
        path=str(file),
        used_files={"counts": (str(file),), **capture.manifest.used_files},
        inferences=tuple(inference for inference in inferences if inference.parameter not in overridden),
    )
    for reason, files in search.unused_files.items():
        manifest = manifest.with_unused_files(reason, files)
    return replace(capture, manifest=manifest)


def _search_path(path: Path) -> _SearchResult:
    if not path.is_dir():
        reader = find_reader(path, FORMATS)
        return _SearchResult([CaptureFile(reader, path)] if reader else [])
    files = [file for file in sorted(path.iterdir()) if file.is_file() and not file.name.startswith(".")]
    ranks: dict[CaptureFile, int] = {}
    errors: dict[Path, UserError] = {}
    for file in files:
        try:
            if reader := find_reader(file, FORMATS):
                with wrap_read_errors(file, reader.NAME):
                    ranks[CaptureFile(reader, file)] = _get_rank(reader, file)
        except UserError as error:
            errors[file] = error
    best_rank = min(ranks.values(), default=_OTHER_ARRAY_RANK)
    if errors and best_rank == _OTHER_ARRAY_RANK:
        raise next(iter(errors.values()))
    unused_files = {
        "it cannot be opened": list(errors),
        "another capture in the directory takes precedence; name this file to read it": [
            capture.path for capture, rank in ranks.items() if rank < _OTHER_ARRAY_RANK
        ],
        "a ground-truth image, read only for metrics and supervised training": hidden_scene.list_truth_files(path),
        "it is no capture of a known layout": [file for file in files if file.suffix.lower() in _DATA_SUFFIXES],
    }
    return _SearchResult([capture for capture, rank in ranks.items() if rank == best_rank], unused_files)


def _get_rank(reader: CaptureReader, file: Path) -> int:
    if reader is lfe:
        return lfe.get_rank(file)
    if reader is matlab and not matlab.has_known_format(file):
        return _BARE_MAT_RANK
    if reader is arrays:
        return _BARE_NUMPY_RANK if arrays.has_counts(file) else _OTHER_ARRAY_RANK
    return _KNOWN_FORMAT_RANK


def _apply_overrides(capture: Capture, options: CaptureOptions) -> Capture:
    wall = capture.wall if options.wall_size is None else _rescale_wall(capture.wall, options.wall_size)
    return replace(
        capture,
        wall=replace(wall, spot=options.spot or wall.spot),
        bin=options.bin_ps * METERS_PER_PICOSECOND if options.bin_ps else capture.bin,
        gate_depth=capture.gate_depth if options.gate_depth is None else options.gate_depth,
        depth_range=options.depth_range or capture.depth_range,
    )


def _rescale_wall(wall: Wall, wall_size: float) -> Wall:
    """Scale `wall` about the origin, so that its outer columns are `wall_size` metres apart."""
    factor = wall_size / (wall.pitch[1] * (wall.shape[1] - 1))

    def scale_pair(pair: tuple[float, float]) -> tuple[float, float]:
        return factor * pair[0], factor * pair[1]

    spot = None if wall.spot is None else scale_pair(wall.spot)
    return Wall(wall.shape, scale_pair(wall.pitch), scale_pair(wall.centre), spot)


def _apply_time_zero(capture: Capture, options: CaptureOptions) -> Capture:
    if options.time_zero is None:
        return capture
    if options.time_zero != "direct":
        return replace(capture, start=-options.time_zero * METERS_PER_PICOSECOND)
    if not capture.wall.is_confocal:
        raise UserError(
            f"`time_zero='direct'` needs a confocal scan, but this one has a fixed spot at {capture.wall.spot}. "
            "Give `time_zero` in picoseconds."
        )
    counts, start = timing.align_to_direct_return(capture.counts.reshape(-1, capture.bin_count), capture.bin)
    note = "time zero was set to each wall point's direct return."
    return replace(capture, counts=counts.reshape(capture.counts.shape), start=start, notes=(*capture.notes, note))
