"""`sciray demo`: from simulated data to a scored result, through the commands that a user would type."""

import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tyro

from sciray import solvers
from sciray.cli import simulate_ct, simulate_descent
from sciray.cli.command import Command
from sciray.cli.export_nlos import ExportDepth
from sciray.cli.export_terrain import ExportDem
from sciray.cli.export_volume import ExportVolume
from sciray.cli.reconstruct import Reconstruct
from sciray.cli.simulate_nlos import SimulateNlos
from sciray.errors import UserError
from sciray.formats.contact_sheet import write_contact_sheet
from sciray.formats.nlos import hidden_scene
from sciray.formats.terrain import geotiff
from sciray.formats.volumes import read_volume
from sciray.image_metrics import compute_psnr, compute_ssim
from sciray.instruments import CT, NLOS, TERRAIN, Instrument
from sciray.manifest import Manifest
from sciray.provenance import Provenance, record_provenance
from sciray.reading.captures import read_capture
from sciray.reading.descents import read_descent

_INSTRUMENTS = {method.training_name: method.instrument for method in solvers.METHODS if method.has_demo}
if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = tyro.extras.literal_type_from_choices(_INSTRUMENTS)

type Scores = dict[str, float]


@dataclass
class Demo(Command):
    """Simulate data, train on it, then export, score and plot the result."""

    method: tyro.conf.Positional[MethodName] = "ghnaf"
    """The method to train."""
    output_dir: Path = Path("outputs/demo")
    """Each demo writes into a new subdirectory of this one."""
    pixels: int | None = None
    """Number of pixels along a side of the detector, the wall or the image. The defaults are 128, 64 and 320."""
    steps: int | None = None
    """Number of training steps. The default is the method's own."""

    def execute_command(self) -> None:
        for flag, value in (("--pixels", self.pixels), ("--steps", self.steps)):
            if value is not None and value < 1:
                raise UserError(f"{flag} must be at least 1, not {value}.")
        demos: dict[Instrument[Any, Any], Callable[[Path], Scores]] = {
            CT: self._run_ct_demo,
            NLOS: self._run_nlos_demo,
            TERRAIN: self._run_terrain_demo,
        }
        directory = self.output_dir / datetime.now().strftime("%Y-%m-%d_%H%M%S")
        scores = demos[_INSTRUMENTS[self.method]](directory)
        provenance = Provenance("sciray demo", Manifest().with_residuals(**scores), settings=self)
        record_provenance(directory, sorted(path.name for path in directory.iterdir()), provenance)

    def _train_method(self, data_directory: Path) -> Path:
        """Run ns-train, and return the run's config.yml."""
        arguments = [self.method, "--data", str(data_directory), "--output-dir", str(data_directory.parent)]
        arguments += ["--timestamp", "run"]
        if self.steps:
            arguments += ["--max-num-iterations", str(self.steps)]
        print(f"$ ns-train {shlex.join(arguments)}", flush=True)
        process = subprocess.run([sys.executable, "-m", "nerfstudio.scripts.train", *arguments], check=False)
        if process.returncode:
            raise UserError(f"ns-train exited with status {process.returncode}; its message is above.")
        return data_directory / self.method / "run/config.yml"

    def _run_ct_demo(self, directory: Path) -> Scores:
        scan_directory, side = directory / "scan", self.pixels or 128
        truth_path = scan_directory / simulate_ct.TRUTH_FILE_NAME
        simulate_ct.SimulateCt(output_dir=scan_directory, views=30, rows=side, columns=side).execute_command()
        options: dict[str, Any] = {"like": truth_path, "format": "mha"}
        Reconstruct(path=scan_directory, method="fdk", output_dir=directory / "fdk", **options).execute_command()
        config_path = self._train_method(scan_directory)
        ExportVolume(load_config=config_path, output_dir=directory / self.method, **options).execute_command()

        truth = read_volume(truth_path).values
        z_index, y_index = round(0.58 * truth.shape[0]), round(0.65 * truth.shape[1])
        z_slices, y_slices, scores = {"truth": truth[z_index]}, {"truth": truth[:, y_index]}, {}
        for name in ("fdk", self.method):
            values = read_volume(directory / name / "volume.mha").values
            psnr = compute_psnr(values, truth)
            caption = f"{name}: {psnr:.1f} dB, SSIM {compute_ssim(values, truth):.3f}"
            print(caption)
            scores[f"{name}_psnr_db"] = psnr
            z_slices[caption], y_slices[name] = values[z_index], values[:, y_index]
        write_contact_sheet(directory / "slices.png", [z_slices, y_slices], 0.7 * float(truth.max()))
        print(f"Slices: {directory / 'slices.png'}")
        return scores

    def _run_nlos_demo(self, directory: Path) -> Scores:
        import tifffile

        from sciray.nlos.metrics import match_gain

        capture_directory = directory / "letters"
        SimulateNlos(output_dir=capture_directory, text="R4", points=self.pixels or 64, photons=1e5).execute_command()
        Reconstruct(path=capture_directory, method="lct", output_dir=directory / "lct").execute_command()
        Reconstruct(path=capture_directory, method="trinlos", output_dir=directory / "shipped").execute_command()
        ExportDepth(
            load_config=self._train_method(capture_directory), output_dir=directory / "adapted"
        ).execute_command()

        truth, _ = hidden_scene.read_truth(capture_directory, read_capture(capture_directory).wall)
        images, scores = {"truth": truth}, {}
        for name in ("lct", "shipped", "adapted"):
            image = match_gain(tifffile.imread(directory / name / "intensity.tif"), truth)
            psnr = compute_psnr(image, truth)
            caption = f"{name}: {psnr:.1f} dB"
            print(caption)
            scores[f"{name}_psnr_db"] = psnr
            images[caption] = image
        write_contact_sheet(directory / "images.png", [images], 1)
        print(f"Images: {directory / 'images.png'}")
        return scores

    def _run_terrain_demo(self, directory: Path) -> Scores:
        from sciray.terrain.metrics import compute_dem_errors

        descent_directory, map_directory = directory / "descent", directory / self.method
        truth_path = descent_directory / simulate_descent.TRUTH_FILE_NAME
        simulate_descent.SimulateDescent(
            output_dir=descent_directory, frames=20, pixels=self.pixels or 320, drift=800, wobble=3, exposure=0.1
        ).execute_command()
        config_path = self._train_method(descent_directory)
        ExportDem(load_config=config_path, output_dir=map_directory, like=truth_path).execute_command()

        descent, truth = read_descent(descent_directory), geotiff.read_band(truth_path)
        layers = {name: geotiff.read_band(map_directory / f"{name}.tif") for name in ("dem", "hillshade", "slope")}
        min_height = np.nanmin(truth)
        relief = np.nanmax(truth) - min_height
        error = compute_dem_errors(layers["dem"], truth, np.inf)["mean_error"]
        print(f"Mean error: {error:.2f} m, on ground with {relief:.0f} m of relief")
        first_frame, last_frame = descent.images[[0, -1], ..., 0] / descent.white_level
        upper_row = {
            "first frame": first_frame,
            "true heights": (truth - min_height) / relief,
            "hillshade": layers["hillshade"],
        }
        lower_row = {
            "last frame": last_frame,
            f"DEM: mean error {error:.1f} m": (layers["dem"] - min_height) / relief,
            "slope, 0 to 30 degrees": layers["slope"] / 30,
        }
        write_contact_sheet(directory / "maps.png", [upper_row, lower_row], 1)
        print(f"Maps: {directory / 'maps.png'}")
        return {"dem_mean_error_m": error}
