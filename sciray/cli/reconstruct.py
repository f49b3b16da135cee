"""`sciray reconstruct`: the methods that do not train."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import tyro

from sciray import solvers
from sciray.cli.export_nlos import write_hidden_scene
from sciray.cli.output import VolumeCommand, VolumeOptions
from sciray.errors import UserError, wrap_read_errors
from sciray.formats.nlos import hidden_scene
from sciray.formats.nlos.options import CaptureOptions
from sciray.instruments import CT, NLOS, Instrument, identify_instrument
from sciray.options import reject_options
from sciray.reading.captures import read_capture
from sciray.reading.scans import ScanOptions, open_scan
from sciray.solvers import Method, SolverOptions
from sciray.xray import diagnostics
from sciray.xray.grid import Grid
from sciray.xray.preparation import MAX_PIXEL_COUNT, prepare_scan
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan

_MAX_UNBINNED_PIXEL_COUNT = 2**25
_MAX_PIXEL_TO_VOXEL_RATIO = 0.75
"""Automatic binning keeps a pixel, as projected to the axis, at most this wide relative to a voxel."""

_METHODS = {method.name: method for method in solvers.METHODS if method.solve is not None}
if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = tyro.extras.literal_type_from_choices(_METHODS)


@dataclass(kw_only=True)
class _CtVolumeOptions(VolumeOptions):
    """The grid, the file format, the unit and the regularisation of the volume."""

    smoothing: float | None = None
    """For tv: a factor on the regulariser's weight, which is otherwise derived from the scan's noise."""


@dataclass(kw_only=True)
class Reconstruct(CaptureOptions, ScanOptions, _CtVolumeOptions, VolumeCommand):
    """Reconstruct a CT scan or a transient capture without training."""

    option_groups: ClassVar[Mapping[str, type]] = {
        "CT volume": _CtVolumeOptions,
        CT.name: CT.options_type,
        NLOS.name: NLOS.options_type,
    }

    path: tyro.conf.Positional[Path]
    """The input's directory or file."""
    method: MethodName | None = None
    """For a scan: fdk (the default), or tv for few views. For a capture: trinlos (the default), lct, fk or rsd."""

    def execute_command(self) -> None:
        method = self._select_method()
        self.method = method.name  # For the provenance.
        if not method.accepts_smoothing:
            reject_options(self, ["smoothing"], solvers.describe_smoothing_condition(method))
        workflows: dict[Instrument[Any, Any], Callable[[Method], None]] = {
            CT: self._reconstruct_scan,
            NLOS: self._reconstruct_capture,
        }
        workflows[method.instrument](method)

    def _select_method(self) -> Method:
        if self.method is not None:
            return _METHODS[self.method]
        method = solvers.get_method(identify_instrument(self.path, self))
        if method.solve is None:
            raise UserError(
                f"{self.path} is a {method.instrument.name}, which needs training: `ns-train {method.training_name}`."
            )
        return method

    def _reconstruct_capture(self, method: Method) -> None:
        assert method.solve is not None
        NLOS.reject_inapplicable_options(self, self.path)
        volume_options = [field.name for field in fields(VolumeOptions)]
        reject_options(self, volume_options, "on a hidden scene, whose images have the grid of its capture")
        self.check_output_paths(*hidden_scene.FILE_NAMES)
        capture = read_capture(self.path, self)
        with self.explain_errors(capture.manifest, capture.notes):
            scene, notes = method.solve(capture, SolverOptions())
        self.report_inputs(capture.manifest, notes)
        write_hidden_scene(self, scene)

    def _reconstruct_scan(self, method: Method) -> None:
        assert method.solve is not None
        self.check_output_paths(self.get_file_name("attenuation"))
        format_name, input_path, raw_scan = open_scan(self.path, self)
        CT.reject_inapplicable_options(self, self.path)
        options = SolverOptions(smoothing=self.smoothing)
        with self.explain_errors(raw_scan.manifest, raw_scan.notes), wrap_read_errors(input_path, format_name):
            geometry = raw_scan.geometry
            grid = self.select_grid(diagnostics.create_default_grid(geometry), ["attenuation"], geometry.resolution)
            solvers.check_grid_size(grid)
            scan = self._prepare_scan(raw_scan, grid, method)
        if not (self.like or self.region):  # Calibration may have moved the field of view.
            grid = self.select_grid(diagnostics.create_default_grid(scan.geometry), ["attenuation"])
        self.report_inputs(scan.manifest, diagnostics.list_warnings(scan))
        self.write_volumes({"attenuation": method.solve(scan, replace(options, grid=grid)).reconstruction})

    def _prepare_scan(self, raw_scan: RawScan, grid: Grid, method: Method) -> Scan:
        """Bin and crop a large scan: pixels much finer than the voxels only add time, as do rows that miss `grid`."""
        geometry = raw_scan.geometry
        if len(geometry) * math.prod(geometry.shape) <= _MAX_UNBINNED_PIXEL_COUNT:
            return prepare_scan(raw_scan, self)
        rows = None
        if method.is_analytic and (self.like or self.region):
            rows = diagnostics.find_required_rows(geometry, grid)
        binning = self.binning
        if binning is None:
            binning = max(int(_MAX_PIXEL_TO_VOXEL_RATIO * grid.spacing.min() / geometry.resolution), 1)
            binning = min(binning, len(rows) if rows else geometry.shape[0], *geometry.shape)
            if not method.is_analytic:
                binning = max(binning, raw_scan.compute_min_binning(MAX_PIXEL_COUNT))
        return prepare_scan(raw_scan, replace(self, binning=binning), rows=rows)
