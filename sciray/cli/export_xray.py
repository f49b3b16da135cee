"""`export projections` and `export gaussians`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from sciray.cli.export import ExportCommand
from sciray.errors import UserError, check_ranges
from sciray.formats.ct import rtk
from sciray.instruments import CT
from sciray.options import reject_options
from sciray.reading.scans import ScanOptions, open_scan
from sciray.xray.geometry import Geometry

if TYPE_CHECKING:
    from sciray.xray.result import XrayResult

_DEFAULT_VIEW_COUNT = 100
_MAX_VIEW_COUNT = 100_000


@dataclass(kw_only=True)
class ExportProjections(ExportCommand):
    """Export novel X-ray views of a CT run, as RTK's geometry.xml and projections.mha."""

    like: Path | None = None
    """A scan whose views to render."""
    angles: tuple[float, ...] = ()
    """View angles in degrees, in the training scan's convention and on its detector."""
    views: int | None = None
    """Number of views, evenly spaced over 360 degrees from 0. The default is 100."""
    beam: Literal["measured", "ideal"] = "measured"
    """"ideal" leaves out the beam hardening and scatter that the run estimated."""
    mm_per_unit: float | None = None
    """Length in mm of the unit of the scan that --like names, if it is not mm."""

    @property
    def reference_path(self) -> Path | None:
        return self.like

    def execute_command(self) -> None:
        self._check_options()
        self.check_output_paths(*rtk.FILE_NAMES)
        record = self.read_result(CT).record
        scan = record.render_scan(self._build_geometry(record), ideal=self.beam == "ideal")
        with self.stage_results() as directory:
            rtk.write_scan(directory, scan)
        views, rows, columns = scan.projections.shape
        print(f"{self.output_dir}: {views} views of {rows}x{columns}, as line integrals; lengths in {scan.unit}")

    def _check_options(self) -> None:
        if sum((self.like is not None, bool(self.angles), self.views is not None)) > 1:
            raise UserError("give only one of --like, --angles and --views.")
        if self.like is None:
            reject_options(self, ["mm_per_unit"], "without --like")
        check_ranges(views=(self.views, 1, _MAX_VIEW_COUNT))
        if not all(map(math.isfinite, self.angles)):
            raise UserError(f"--angles must be finite numbers, not {self.angles}.")

    def _build_geometry(self, record: "XrayResult") -> Geometry:
        if self.like is not None:
            if record.mm_per_unit is not None and self.mm_per_unit is None:
                raise UserError(
                    f"the run's scan had {record.mm_per_unit:g} mm per unit. "
                    f"Give --mm-per-unit for {self.like} too; 1 if it is in mm."
                )
            _, _, raw_scan = open_scan(self.like, ScanOptions(mm_per_unit=self.mm_per_unit))
            return raw_scan.geometry
        view_count = self.views or _DEFAULT_VIEW_COUNT
        view_angles = np.radians(self.angles or np.arange(view_count) * 360 / view_count)
        return record.geometry.rotate_to_angles(record.geometry.to_orbit_angles(view_angles))


@dataclass(kw_only=True)
class ExportGaussians(ExportCommand):
    """Export an xgaussian run's Gaussians as gaussians.ply, for splat viewers."""

    def execute_command(self) -> None:
        from sciray.exports.gaussians import write_gaussians
        from sciray.results.ct import GAUSSIANS_FILE_NAME, get_gaussians

        (path,) = self.check_output_paths(GAUSSIANS_FILE_NAME)
        record = self.read_result(CT).record
        gaussians = get_gaussians(record)
        with self.stage_results() as directory:
            write_gaussians(directory / path.name, gaussians, record.peak)
        print(f"{path}: {len(gaussians.ellipsoids.means)} Gaussians; lengths in {record.unit}")
