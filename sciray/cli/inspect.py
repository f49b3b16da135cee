"""`sciray inspect`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import tyro

from sciray.cli.command import Command
from sciray.errors import UserError
from sciray.files import check_overwrite
from sciray.formats.contact_sheet import write_contact_sheet
from sciray.inspection import Inspection
from sciray.instruments import CT, NLOS, TERRAIN, identify_instrument
from sciray.metadata import format_metadata
from sciray.options import name_active_flags, reject_options
from sciray.provenance import convert_to_json_types
from sciray.reading.inputs import InputOptions
from sciray.reading.scans import ScanOptions
from sciray.summary import format_inputs, format_notes


@dataclass(kw_only=True)
class _ScanInspectionOptions(ScanOptions):
    """How a CT scan is read and checked."""

    check: bool = False
    """Read all the views, calibrate the scan and check it against its geometry. A mismatch is an error."""


@dataclass(kw_only=True)
class Inspect(InputOptions, _ScanInspectionOptions, Command):
    """Show what is read from a scan, a capture or a descent: its files, geometry and units, and any warnings."""

    option_groups: ClassVar[Mapping[str, type]] = {
        CT.name: _ScanInspectionOptions,
        NLOS.name: NLOS.options_type,
        TERRAIN.name: TERRAIN.options_type,
    }

    path: tyro.conf.Positional[Path]
    """The input's directory or file."""
    json: bool = False
    """Print one JSON object."""
    preview: Path | None = None
    """Write a PNG of four views to this path."""
    overwrite: bool = False
    """Replace the preview if it exists."""

    def execute_command(self) -> None:
        instrument = identify_instrument(self.path, self)
        instrument.reject_inapplicable_options(self, self.path)
        inspect_input = instrument.check_input if self.check else instrument.inspect_input
        if inspect_input is None:
            raise UserError(f"--check has no effect on {self.path}, which is a {instrument.name}. Leave it out.")
        if not self.check:
            reject_options(self, ["allow_mismatch"], "without --check")
        if self.preview is None:
            reject_options(self, ["overwrite"], "without --preview")
        else:
            check_overwrite([self.preview], overwrite=self.overwrite)

        inspection = inspect_input(self.path, self)
        # Without --check or --preview the images are not essential, so an error in them is only a note.
        is_failure = inspection.error is not None and (self.check or self.preview is not None)
        if self.preview is not None and not is_failure:
            write_contact_sheet(self.preview, [inspection.images], inspection.white_level)
        if inspection.error is not None and (self.json or not is_failure):
            inspection = replace(inspection, notes=[*inspection.notes, inspection.error])
        print(_format_json(inspection) if self.json else _format_text(inspection))
        if is_failure:
            raise UserError(inspection.error)


def _format_json(inspection: Inspection) -> str:
    manifest = inspection.manifest
    entries = {
        "format": manifest.format,
        "file": manifest.path,
        **inspection.metadata,
        "doubts": [name_active_flags(note) for note in dict.fromkeys(inspection.notes)],
        "inputs": manifest.to_dict(),
    }
    return json.dumps(convert_to_json_types(entries))


def _format_text(inspection: Inspection) -> str:
    rows = format_metadata(inspection.metadata, inspection.length_unit)
    table = [f"{label:<24}{text}" for label, text in rows.items()]
    lines = [*format_inputs(inspection.manifest), *table, *format_notes(inspection.notes)]
    return "\n".join(map(name_active_flags, lines))
