"""Base classes of the commands that write results."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sciray.cli.command import Command
from sciray.errors import UserError, check_ranges
from sciray.exports.volumes import convert_to_hounsfield
from sciray.files import check_overwrite
from sciray.formats import volumes
from sciray.manifest import Manifest
from sciray.options import name_active_flags
from sciray.provenance import Provenance, add_reference_file, stage_with_provenance
from sciray.summary import format_inputs
from sciray.xray.grid import AnyVolume, Grid


def _print_inputs(manifest: Manifest, notes: Iterable[str]) -> None:
    for line in format_inputs(manifest, notes):
        print(name_active_flags(line), flush=True)


@dataclass(kw_only=True)
class OutputCommand(Command):
    output_dir: Path
    """Directory to write into."""
    overwrite: bool = False
    """Replace files that exist."""

    @cached_property
    def provenance(self) -> Provenance:
        """What `stage_results` records. `report_inputs` fills it."""
        return Provenance(self.command_name, settings=self)

    @property
    def command_name(self) -> str:
        """Such as "sciray export volume" for the class ExportVolume."""
        return " ".join(["sciray", *re.findall("[A-Z][a-z]*", type(self).__name__)]).lower()

    @property
    def reference_path(self) -> Path | None:
        """The file that --like names, in a command that has this option."""
        return None

    def report_inputs(self, manifest: Manifest, notes: Iterable[str] = ()) -> None:
        """Print what was read, including `reference_path`, and keep it for `stage_results`."""
        manifest = add_reference_file(manifest, self.reference_path)
        self.provenance = replace(self.provenance, manifest=manifest, notes=tuple(notes))
        _print_inputs(manifest, self.provenance.notes)

    @contextmanager
    def explain_errors(self, manifest: Manifest, notes: Iterable[str]) -> Iterator[None]:
        """If the block raises UserError, first print what was read and inferred, which is a likely cause."""
        try:
            yield
        except UserError:
            _print_inputs(manifest, notes)
            raise

    def stage_results(self) -> AbstractContextManager[Path]:
        """Return a staging directory whose files move into `output_dir` and are recorded in its provenance.json."""
        return stage_with_provenance(self.output_dir, self.provenance)

    def check_output_paths(self, *names: str) -> list[Path]:
        """Return the paths of `names` in `output_dir`. Raise UserError if one exists, unless `overwrite` is set."""
        paths = [self.output_dir / name for name in names]
        check_overwrite(paths, overwrite=self.overwrite)
        return paths


@dataclass(kw_only=True)
class VolumeOptions:
    """The grid, the file format and the unit of the volume."""

    like: Path | None = None
    """A volume whose grid to use. The default is the field of view at the detector's resolution, up to 384^3."""
    voxel_size: float | None = None
    """Side of a voxel, in the scan's unit."""
    resolution: int | None = None
    """Number of voxels along the longest side, instead of --voxel-size."""
    region: tuple[float, float, float, float] | None = None
    """A cubic region of interest at the detector's full resolution: x, y and z of its centre, and its side."""
    format: volumes.VolumeFormat | None = None
    """File format. The default is nifti."""
    water: float | None = None
    """Attenuation of water in 1/mm, about 0.02. It converts the values to Hounsfield units."""


@dataclass(kw_only=True)
class VolumeCommand(VolumeOptions, OutputCommand):
    @property
    def reference_path(self) -> Path | None:
        return self.like

    def get_file_name(self, quantity: str) -> str:
        return volumes.get_file_name(quantity, self.format or "nifti")

    def select_grid(
        self, default_grid: Grid, quantities: Sequence[str], native_voxel_size: float | None = None
    ) -> Grid:
        """Check the options and the output paths, and return the grid that the options select.

        `native_voxel_size` is that of a --region. It defaults to the spacing of `default_grid`.
        """
        self.check_output_paths(*map(self.get_file_name, quantities))
        self._check_volume_options(quantities)
        grid = default_grid if self.like is None else volumes.read_grid(self.like)
        if self.region is not None:
            *center, side = self.region
            # A grid that is resampled below starts as one voxel, so that rounding does not enlarge the region.
            is_resampled = self.voxel_size or self.resolution
            voxel_size = side if is_resampled else native_voxel_size or default_grid.spacing[0]
            grid = Grid.from_points(center + np.outer([-0.5, 0.5], [side] * 3), voxel_size)
        if self.resolution:
            return grid.with_voxel_size(float((grid.spacing * grid.shape).max()) / self.resolution)
        return grid.with_voxel_size(self.voxel_size) if self.voxel_size else grid

    def _check_volume_options(self, quantities: Sequence[str]) -> None:
        check_ranges(water=(self.water, 1e-6, 1e3))
        if self.water is not None and "attenuation" not in quantities:
            raise UserError(f"--water has no effect on {' or '.join(quantities)}, only on attenuation. Leave it out.")
        if self.region is not None:
            if self.like:
                raise UserError("give only one of --region and --like.")
            if not (np.isfinite(self.region).all() and self.region[3] > 0):
                raise UserError(f"--region needs a finite centre and a positive side, not {self.region}.")
        if self.voxel_size is not None and self.resolution is not None:
            raise UserError("give only one of --voxel-size and --resolution.")
        for flag, value in (("--voxel-size", self.voxel_size), ("--resolution", self.resolution)):
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"{flag} must be a positive number, not {value}.")

    def write_volumes(self, volumes_by_quantity: Mapping[str, AnyVolume]) -> None:
        summaries = []
        with self.stage_results() as directory:
            for quantity, volume in volumes_by_quantity.items():
                description = volumes.describe_values(quantity, volume)
                if self.water is not None:
                    volume = convert_to_hounsfield(volume, quantity, self.water)
                    description = f"{quantity} in Hounsfield units"
                name = self.get_file_name(quantity)
                volumes.write_volume(directory / name, volume, description)
                shape = "x".join(map(str, volume.grid.shape[::-1]))
                spacing = "x".join(f"{step:.4g}" for step in volume.grid.spacing[::-1])
                summaries.append(f"{self.output_dir / name}: {description}, {shape} voxels of {spacing} {volume.unit}")
        print(*summaries, sep="\n")
