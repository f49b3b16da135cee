"""`ns-process-data ct` and `ns-process-data nlos`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from sciray.cli.output import OutputCommand
from sciray.errors import wrap_read_errors
from sciray.formats.ct import converted as converted_scan
from sciray.formats.nlos import converted as converted_capture
from sciray.formats.nlos.options import CaptureOptions
from sciray.instruments import CT, NLOS
from sciray.reading.captures import read_capture
from sciray.reading.inputs import record_read_options
from sciray.reading.scans import ScanOptions, open_scan
from sciray.xray import diagnostics
from sciray.xray.preparation import prepare_scan


@dataclass(kw_only=True)
class ProcessCommand(OutputCommand):
    data: Path
    """The input's directory or file."""


@dataclass(kw_only=True)
class ProcessCt(ScanOptions, ProcessCommand):
    """Convert a CT scan to calibrated line integrals in one HDF5 file, scan.h5."""

    def execute_command(self) -> None:
        (output_path,) = self.check_output_paths(CT.saved_name)
        format_name, input_path, raw_scan = open_scan(self.data, self)
        with self.explain_errors(raw_scan.manifest, raw_scan.notes), wrap_read_errors(input_path, format_name):
            scan = prepare_scan(raw_scan, self, math.inf)
        scan = replace(scan, manifest=record_read_options(scan.manifest, self))
        self.report_inputs(scan.manifest, diagnostics.list_warnings(scan))
        with self.stage_results() as directory:
            converted_scan.write_scan(directory / output_path.name, scan)
        views, rows, columns = scan.projections.shape
        print(f"{output_path}: {views} views of {rows}x{columns}")


@dataclass(kw_only=True)
class ProcessNlos(CaptureOptions, ProcessCommand):
    """Convert a transient capture to one HDF5 file, capture.h5, in metres and with time zero at the wall."""

    def execute_command(self) -> None:
        (output_path,) = self.check_output_paths(NLOS.saved_name)
        capture = read_capture(self.data, self)
        capture = replace(capture, manifest=record_read_options(capture.manifest, self))
        self.report_inputs(capture.manifest, capture.notes)
        with self.stage_results() as directory:
            converted_capture.write_capture(directory / output_path.name, capture)
        rows, columns, bins = capture.counts.shape
        print(f"{output_path}: {rows}x{columns} points, {bins} bins")
