"""`sciray simulate ct`: scans with a ground truth."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sciray.cli.output import OutputCommand
from sciray.errors import UserError, check_ranges
from sciray.formats import volumes
from sciray.formats.ct import rtk
from sciray.manifest import Manifest
from sciray.options import reject_options
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid, Volume
from sciray.xray.scan import Scan

TRUTH_FILE_NAME = "truth.mha"
_MAX_TRUTH_SIDE = 128
_WATER_ATTENUATION = 0.02
"""In 1/mm, at about 60 keV."""
_MAX_PIXEL_COUNT = 2**32


@dataclass(kw_only=True)
class SimulateCt(OutputCommand):
    """Simulate a CT scan of a volume, or of the built-in phantom.

    Writes RTK's geometry.xml and projections.mha, and truth.mha. The orbit is about y, through the volume's centre.
    """

    volume: Path | None = None
    """NIfTI, MHA or NRRD of attenuation in 1/mm. The default is the built-in phantom."""
    hounsfield: bool = False
    """The volume is in Hounsfield units, with water at 0.02 1/mm."""
    views: int = 50
    """Number of views."""
    arc: float = 360.0
    """Angle that the views span, in degrees."""
    rows: int = 256
    """Number of detector rows."""
    columns: int = 256
    """Number of detector columns."""
    pixel_size: float | None = None
    """Detector pixel pitch in mm. The default fits the object on the detector."""
    source_distance: float | None = None
    """Source-to-axis distance in mm. The default is three times the object's diameter."""
    magnification: float | None = None
    """Source-to-detector distance over source-to-axis distance. The default is 1.5."""
    parallel: bool = False
    """Use a parallel beam."""
    detector_offset: float = 0.0
    """Lateral offset of the detector in pixels, as in a half-fan scan."""
    photons: float = 1e5
    """Mean photon count of an unattenuated pixel. 0 gives no noise."""
    hardening: float = 0.0
    """Beam hardening: the attenuation's relative standard deviation over the spectrum. 0.3 is a typical tube."""
    scatter: float = 0.0
    """Fraction of the attenuated photons that reach the detector as scatter. 0.02 is mild."""
    seed: int = 0
    """Seed of the noise."""

    def execute_command(self) -> None:
        self._check_options()

        import torch

        from sciray.kernels.bridge import get_default_device
        from sciray.xray import phantom
        from sciray.xray.projector import project_views
        from sciray.xray.simulate import Exposure

        self.check_output_paths(*rtk.FILE_NAMES, TRUTH_FILE_NAME)
        exposure, device = Exposure(self.photons, self.hardening, self.scatter, self.seed), get_default_device()
        if self.volume is None:
            geometry = self._build_geometry(np.zeros(3), phantom.DIAMETER, phantom.DIAMETER)
            corners = np.array([[-1.0] * 3, [1.0] * 3]) * phantom.DIAMETER / 2
            voxel_size = phantom.DIAMETER / min(_MAX_TRUTH_SIDE, max(geometry.shape))
            truth = phantom.voxelize_phantom(Grid.from_points(corners, voxel_size), device)
            line_integrals = phantom.compute_line_integrals(geometry, device)
        else:
            truth = self._read_volume(self.volume)
            width, height, depth = np.ptp(truth.grid.corners, axis=0).tolist()
            geometry = self._build_geometry(truth.grid.centre, math.hypot(width, depth), height)
            line_integrals = project_views(torch.as_tensor(truth.values, device=device), truth.grid, geometry)
        with self.stage_results() as directory:
            rtk.write_scan(directory, Scan(exposure.simulate_measurement(line_integrals).numpy(), geometry))
            volumes.write_volume(directory / TRUTH_FILE_NAME, truth, volumes.describe_values("attenuation", truth))
        print(f"{self.output_dir}: {self.views} views of {self.rows}x{self.columns}, and {TRUTH_FILE_NAME}")

    def _check_options(self) -> None:
        if self.volume is None:
            reject_options(self, ["hounsfield"], "without --volume")
        if self.parallel:
            reject_options(self, ["source_distance", "magnification"], "with --parallel")
        if self.photons == 0:
            reject_options(self, ["seed"], "with --photons 0")
        shape = self.views, self.rows, self.columns
        if min(shape) < 1 or math.prod(shape) > _MAX_PIXEL_COUNT:
            raise UserError(
                f"--views, --rows and --columns must be positive, with a product of at most 2^32, not {shape}."
            )
        check_ranges(magnification=(self.magnification, 1, math.inf))
        if self.pixel_size is not None and not self.pixel_size > 0:
            raise UserError(f"--pixel-size must be positive, not {self.pixel_size:g}.")

    def _read_volume(self, path: Path) -> Volume:
        """Return the attenuation in 1/mm."""
        volume = volumes.read_volume(path)
        values = np.array(volume.values, np.float32)
        if not np.isfinite(values).all():
            raise UserError(f"{path} holds values that are not finite numbers.")
        manifest = Manifest(f"{volumes.find_format(path)} volume", str(path))
        if self.hounsfield:
            values = np.maximum(_WATER_ATTENUATION * (1 + values / 1000), 0)
        else:
            mean_line_integral = values.mean() * (volume.grid.spacing * volume.grid.shape).min()
            if mean_line_integral > 30 or values.min() < -100:
                raise UserError(
                    f"the values of {path} range from {values.min():g} to {values.max():g}, which is implausible for "
                    "attenuation in 1/mm. Rescale them, or pass --hounsfield."
                )
            manifest = manifest.with_inference("hounsfield", "no", f"values up to {values.max():.3g}, taken as 1/mm")
        self.report_inputs(manifest)
        return Volume(values, volume.grid)

    def _build_geometry(self, center: np.ndarray, diameter: float, height: float) -> Geometry:
        """Return a circular orbit about a cylinder of that `center`, `diameter` and `height`, in mm."""
        distance = 3 * diameter if self.source_distance is None else self.source_distance
        if not distance > diameter / 2:
            raise UserError(
                f"--source-distance must exceed the object's radius, {diameter / 2:.4g} mm, not {distance:g}."
            )
        magnification = 1.5 if self.magnification is None else self.magnification
        max_magnification = 1 if self.parallel else magnification * distance / (distance - diameter / 2)
        pitch = self.pixel_size or max_magnification * max(diameter / self.columns, height / self.rows)
        geometry = Geometry.circular(
            np.radians(self.arc) * np.arange(self.views) / self.views,
            shape=(self.rows, self.columns),
            pitch=(pitch, pitch),
            source_distance=None if self.parallel else distance,
            detector_distance=distance * (magnification - 1),
            offset=(0, self.detector_offset * pitch),
        )
        return geometry.apply_transform(np.eye(3), center)
