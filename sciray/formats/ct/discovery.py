"""Finds the file that describes a CT scan, given that file, its directory, or one of its image files."""

import mmap
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from sciray.errors import UserError, wrap_read_errors
from sciray.formats.ct import series
from sciray.formats.ct.options import ScanOptions
from sciray.formats.reader import Reader
from sciray.formats.recognition import UnreadableFileError, find_reader
from sciray.options import get_nondefault_options
from sciray.provenance import read_records
from sciray.xray.image_type import ImageType
from sciray.xray.raw_scan import RawScan

_SUPERSEDED_STEM = r"_rec$|_recon$|_original$"
"""Headers that a vendor's reconstruction wrote, or that a corrected header supersedes."""


class ScanReader(Reader[ScanOptions, RawScan], Protocol):
    """The module of one CT format."""

    @property
    def OPTIONS(self) -> tuple[str, ...]:
        """The names in `options.READER_OPTIONS` that it accepts. Setting another is an error."""


@dataclass(frozen=True)
class ScanFormat:
    """A row of the format table."""

    reader: ScanReader
    data_suffixes: tuple[str, ...] = ()
    """Suffixes of the image files beside the header. Naming one of those selects the header that reads it."""
    own_suffixes: tuple[str, ...] = ()
    """Endings of the format's own files. Beside another scan, the manifest lists these as unused."""
    image_type: ImageType | None = None
    """What the format stores by definition."""
    is_processed: bool = False
    """Whether a program chose the views, so that a last one at the first one's angle is intended."""
    is_fallback: bool = False
    """Whether any other format in the same directory takes precedence."""
    signature: bytes = b""
    """For a suffix that unrelated files share: what a file must contain to be found without being named."""

    @property
    def name(self) -> str:
        return self.reader.NAME

    @property
    def reads_any_stack(self) -> bool:
        """Whether the header leaves the choice of images to the option `images`."""
        return "images" in self.reader.OPTIONS

    @property
    def options(self) -> tuple[str, ...]:
        return self.reader.OPTIONS


class ScanFile(NamedTuple):
    """The header, the self-contained file or the directory that describes a scan."""

    format: ScanFormat
    path: Path
    named_data: Path | None = None
    """The image file that was named in place of `path`."""

    def read_raw_scan(self, options: ScanOptions) -> RawScan:
        """Run the format's reader, on `named_data` if the format can read any stack."""
        if self.named_data is not None and self.format.reads_any_stack:
            images = self.named_data.name
            if options.images is not None:
                if self.named_data.suffix.lower() != ".npz":
                    raise UserError(f"`images={options.images!r}` has no effect, since {self.named_data} is named.")
                images += f":{options.images}"
            options = replace(ScanOptions(**get_nondefault_options(options, ScanOptions)), images=images)
        with wrap_read_errors(self.path, self.format.name):
            raw_scan = self.format.reader.read_record(self.path, options)
        return replace(raw_scan, manifest=replace(raw_scan.manifest, format=self.format.name, path=str(self.path)))


def identify_file(path: Path, formats: Sequence[ScanFormat]) -> ScanFile | None:
    """Return the first of `formats` that recognises `path`. A damaged file raises UserError."""
    formats_by_reader = {scan_format.reader: scan_format for scan_format in formats}
    reader = find_reader(path, formats_by_reader)
    return None if reader is None else ScanFile(formats_by_reader[reader], path)


def list_scans(directory: Path, formats: Sequence[ScanFormat]) -> tuple[list[ScanFile], list[Exception]]:
    """Return the scans in `directory` that no other supersedes, and the errors of the files that cannot be examined."""
    scans: list[ScanFile] = []
    errors: list[Exception] = []
    for path in filter(Path.is_file, series.list_directory(directory)):
        try:
            if scan := identify_file(path, formats):
                _check_signature(scan)
                scans.append(scan)
        except (UserError, OSError) as error:
            errors.append(error)
    scans = [scan for scan in scans if not scan.format.is_fallback] or scans
    scans = [scan for scan in scans if not re.search(_SUPERSEDED_STEM, scan.path.stem.lower())] or scans
    return (_exclude_derived(directory, scans) if len(scans) > 1 else scans), errors


def _check_signature(scan: ScanFile) -> None:
    if not (signature := scan.format.signature):
        return
    with (
        scan.path.open("rb") as file,
        suppress(ValueError),  # An empty file cannot be mapped.
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        if contents.find(signature) >= 0:
            return
    raise UserError(f"{scan.path} is not a {scan.format.name}: it has no entry {signature.decode()}.")


def _exclude_derived(directory: Path, scans: list[ScanFile]) -> list[ScanFile]:
    """Remove the scans that sciray converted or rendered from another of the `scans`."""
    names = {scan.path.name for scan in scans}
    derived_names = set()
    for record in read_records(directory):
        inputs = record.get("inputs")
        while isinstance(inputs, dict):
            if Path(str(inputs.get("path"))).name in names - set(record["files"]):
                derived_names.update(record["files"])
            inputs = inputs.get("source")
    return [scan for scan in scans if scan.path.name not in derived_names] or scans


def select_scan(directory: Path, scans: list[ScanFile], errors: list[Exception]) -> ScanFile | None:
    """Return the only one of `scans`. If there is none, the first of the `errors` may be the scan's."""
    if len(scans) > 1:
        raise UserError(
            f"{directory} holds several scans. Name one: {', '.join(str(scan.path) for scan in scans[:8])}."
        )
    if errors and not scans:
        raise UnreadableFileError(str(errors[0]))
    return scans[0] if scans else None


def find_header(data_path: Path, formats: Sequence[ScanFormat], options: ScanOptions) -> ScanFile | None:
    """Return the header beside the image file `data_path` that reads that file."""
    formats = [scan_format for scan_format in formats if data_path.name.lower().endswith(scan_format.data_suffixes)]
    headers = [scan._replace(named_data=data_path) for scan in list_scans(data_path.parent, formats)[0]]
    if len(headers) == 1 and headers[0].format.reads_any_stack:
        return headers[0]
    readable, failed = [], []
    for header in headers:
        try:
            paths = header.read_raw_scan(options).manifest.used_files.get("projections", ())
        except (UserError, OSError):
            paths = ()
        if str(data_path) in paths:
            readable.append(header)
        elif not paths and (header.format.reads_any_stack or data_path.name.startswith(header.path.stem)):
            failed.append(header)
    # A header that lists its own images, or that has their name, is more specific than one that reads any stack.
    specific = [
        header for header in readable if not header.format.reads_any_stack or header.path.stem == data_path.stem
    ]
    # Reading a header that failed reports its error.
    return select_scan(data_path.parent, specific or readable or failed[:1], [])
