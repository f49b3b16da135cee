"""`sciray simulate nlos`: transient captures with a ground truth."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from sciray.cli.output import OutputCommand
from sciray.errors import UserError, check_ranges
from sciray.files import stage_files
from sciray.formats.nlos import hidden_scene, ytal
from sciray.manifest import Manifest
from sciray.nlos.capture import FWHM_PER_SIGMA, METERS_PER_PICOSECOND, MIN_BIN_COUNT, MIN_POINT_COUNT, Wall
from sciray.options import reject_options
from sciray.provenance import record_provenance

if TYPE_CHECKING:
    from sciray.nlos.shapes import Mesh

CAPTURE_FILE_NAME = "capture.hdf5"
_MAX_TEXT_LENGTH = 30


@dataclass(kw_only=True)
class SimulateNlos(OutputCommand):
    """Simulate captures of a mesh, of letters or of random shapes.

    Writes y-tal's capture.hdf5, truth_intensity.tif and truth_depth.tif; with --count, into numbered directories.
    """

    mesh: Path | None = None
    """A mesh file: OBJ, PLY, STL, OFF or GLB. Its +z side faces the wall."""
    text: str | None = None
    """Text to show as planar letters. With neither this nor a mesh, the shape is random."""
    count: int = 1
    """Number of scenes."""
    size: float | None = None
    """Size of the object in metres. The default is 0.6 of --wall-size."""
    depth: float | None = None
    """Depth of the object's nearest point in metres. The default is 0.4 of --wall-size."""
    wall_size: float = 2.0
    """Distance in metres between the first and the last scanned column."""
    points: int = 64
    """Number of scan points along a side of the wall."""
    bins: int = 512
    """Number of time bins in a histogram."""
    bin_ps: float = 32.0
    """Width of a time bin in picoseconds."""
    fixed_spot: tuple[float, float] | None = None
    """x and y in metres of a fixed laser spot. The default is a confocal scan."""
    surface: Literal["lambertian", "retroreflective"] = "lambertian"
    """Reflectance model of the object."""
    jitter_ps: float = 70.0
    """Timing jitter in picoseconds, as the full width at half maximum."""
    spot_size: float = 0.0
    """Size of the spot on the wall in metres, as the full width at half maximum."""
    photons: float = 1e6
    """Total photon count from the object. 0 gives no noise."""
    ambient: float = 0.3
    """Ratio of the ambient counts to the object's."""
    seed: int = 0
    """Seed of the shapes and the noise."""

    def execute_command(self) -> None:
        from sciray.kernels.bridge import get_default_device
        from sciray.nlos import shapes, simulate, transport

        self._check_options()
        subdirectories = [f"{index:05d}" for index in range(self.count)] if self.count > 1 else [""]
        file_names = [
            Path(subdirectory, name).as_posix()
            for subdirectory in subdirectories
            for name in (CAPTURE_FILE_NAME, *hidden_scene.TRUTH_FILE_NAMES)
        ]
        self.check_output_paths(*file_names)
        fixed_mesh = self._load_mesh()

        pitch = self.wall_size / (self.points - 1)
        wall = Wall((self.points, self.points), (pitch, pitch), spot=self.fixed_spot)
        material = transport.LAMBERTIAN if self.surface == "lambertian" else transport.RETROREFLECTIVE
        renderer = transport.TransientRenderer(wall, 0.0, self.bin_ps * METERS_PER_PICOSECOND, self.bins, material)
        jitter_sigma = self.jitter_ps * METERS_PER_PICOSECOND / FWHM_PER_SIGMA
        spot_sigma = self.spot_size / FWHM_PER_SIGMA
        detector = simulate.Detector(self.photons, self.ambient, jitter_sigma, spot_sigma=(spot_sigma, spot_sigma))
        size = self.size or 0.6 * self.wall_size
        front_center = (0, 0, self.depth or 0.4 * self.wall_size)
        detail = max(128 / self.points, 1)
        rng = np.random.default_rng(self.seed)
        for subdirectory in subdirectories:
            if fixed_mesh is None:
                mesh = shapes.sample_mesh(rng).fit_to_box(size, front_center, size / 2)
            else:
                mesh = fixed_mesh.fit_to_box(size, front_center)
            transient, truth = simulate.render_mesh(mesh, renderer, get_default_device(), detail=detail)
            capture = detector.record_capture(transient, renderer, rng)
            depth = np.where(truth.foreground.cpu().numpy() > 0.5, truth.depth.cpu().numpy(), np.nan)
            with stage_files(self.output_dir / subdirectory) as directory:
                ytal.write_capture(directory / CAPTURE_FILE_NAME, capture)
                hidden_scene.write_truth(directory, wall, truth.intensity.cpu().numpy(), depth)
        record_provenance(self.output_dir, file_names, self.provenance)
        print(f"{self.output_dir}: {self.count} of {self.points}x{self.points}x{self.bins}, with truth")

    def _load_mesh(self) -> "Mesh | None":
        """Return the mesh of --mesh or --text, or None for random shapes."""
        from sciray.formats import meshes
        from sciray.nlos import shapes

        if self.mesh is not None:
            mesh = meshes.read_mesh(self.mesh)
            self.report_inputs(Manifest("mesh", str(self.mesh)))
            return mesh
        return None if self.text is None else shapes.make_text_mesh(self.text)

    def _check_options(self) -> None:
        if self.mesh is not None and self.text is not None:
            raise UserError("give either --mesh or --text.")
        if self.photons == 0 and (self.mesh is not None or self.text is not None):
            reject_options(self, ["seed"], "with --photons 0 and a given shape")
        check_ranges(
            count=(self.count, 1, 100_000),
            wall_size=(self.wall_size, 0.01, 50),
            size=(self.size, self.wall_size / 100, 2 * self.wall_size),
            depth=(self.depth, self.wall_size / 20, 20 * self.wall_size),
            points=(self.points, MIN_POINT_COUNT, 256),
            bins=(self.bins, MIN_BIN_COUNT, 4096),
            bin_ps=(self.bin_ps, 0.1, 10_000),
            jitter_ps=(self.jitter_ps, 0, 100_000),
            spot_size=(self.spot_size, 0, self.wall_size),
            photons=(self.photons, 0, 1e12),
            ambient=(self.ambient, 0, 1000),
            seed=(self.seed, 0, 2**32),
        )
        if self.fixed_spot is not None and not math.hypot(*self.fixed_spot) <= 2 * self.wall_size:
            raise UserError(
                f"--fixed-spot must be within {2 * self.wall_size:g} m of the wall's centre, not {self.fixed_spot}."
            )
        if self.text is not None and len(self.text) > _MAX_TEXT_LENGTH:
            raise UserError(f"--text must have at most {_MAX_TEXT_LENGTH} characters, not {len(self.text)}.")
