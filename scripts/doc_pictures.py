"""Plots docs/results.png and docs/wrong-geometry.png from the simulators: python scripts/doc_pictures.py"""

import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import sciray
from sciray.checkpoint import read_result
from sciray.cli.main import main
from sciray.host.runs import train_method
from sciray.visualization.figures import ColorScale, Tile, plot_tiles
from sciray.xray import phantom
from sciray.xray.consistency import check_scan
from sciray.xray.correction import Correction

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
CPU = torch.device("cpu")
ATTENUATION_SCALE = ColorScale("Attenuation, 1/mm", 0, 0.05)
TILE_INCHES = 2.7
SIMULATION_OPTIONS = {
    "ct": "--views 30 --rows 128 --columns 128",
    "nlos": "--text R4 --photons 1e6",
    "descent": "--frames 16 --pixels 320 --drift 800",
}


def save_figures(name: str, png_figures: list[bytes]) -> None:
    """Write the figures side by side, in greyscale."""
    images = [np.asarray(Image.open(io.BytesIO(figure)).convert("L")) for figure in png_figures]
    Image.fromarray(np.hstack(images)).save(DOCS_DIRECTORY / name, optimize=True)


def plot_square_tile(title: str, values: np.ndarray, scale: ColorScale, pixel_size: float, unit: str) -> bytes:
    side = min(values.shape)
    return plot_tiles([Tile(title, values[:side, :side], scale)], (pixel_size, pixel_size), unit, inches=TILE_INCHES)


def plot_results(directory: Path) -> None:
    for name, options in SIMULATION_OPTIONS.items():
        main(["simulate", name, "--output-dir", str(directory / name), *options.split()])

    volume = sciray.reconstruct(sciray.read(directory / "ct"), "ghnaf", steps=100)
    ct_slice = volume.values[round(0.58 * len(volume.values)), ::-1]

    result = read_result(train_method("xgaussian", directory / "ct", directory, 60, {}), CPU)
    view = result.render_scan(result.geometry.rotate_to_angles(np.radians([17]))).projections[0]
    view_scale = ColorScale.from_values("Line integral", view)
    detector_pitch = float(np.linalg.norm(result.geometry.row_steps[0]))

    scene = sciray.reconstruct(sciray.read(directory / "nlos"))
    brightness_scale = ColorScale("Relative brightness", 0, 1)

    dem = sciray.reconstruct(sciray.read(directory / "descent"))
    center = slice(round(0.4 * len(dem.heights)), round(0.6 * len(dem.heights)))
    hillshade = dem.layers["hillshade"][center, center]
    hillshade_scale = ColorScale.from_values("Hillshade of the DEM", hillshade, low=None)

    figures = [
        plot_square_tile("ghnaf: CT from 30 views", ct_slice, ATTENUATION_SCALE, volume.grid.spacing[0], "mm"),
        plot_square_tile("xgaussian: a new view", view[::-1], view_scale, detector_pitch, "mm"),
        plot_square_tile("trinlos: round a corner", scene.intensity, brightness_scale, scene.wall.mean_pitch, "m"),
        plot_square_tile("planetary: a landing site", hillshade, hillshade_scale, dem.grid.transform[0], "m"),
    ]
    save_figures("results.png", figures)


def plot_geometry_errors() -> None:
    angles = np.radians(np.arange(0, 360, 2))
    geometry = sciray.Geometry.circular(
        angles, shape=(160, 160), pitch=(1.3, 1.3), source_distance=150, detector_distance=100
    )
    projections = phantom.compute_line_integrals(geometry, CPU).numpy()
    grid = sciray.Grid.from_points(np.array([[-50.0, 14.9, -50], [50, 15.1, 50]]), 0.6)
    errors = {
        "Axis 4 pixels off": Correction(5.2),
        "Roll of 5 degrees": Correction(roll=0.087),
        "Wrong direction": Correction(reverses=True),
    }
    scans = {title: sciray.Scan(projections, error.correct_geometry(geometry)) for title, error in errors.items()}
    all_errors = Correction(5.2, 0.087, True)
    scans["All three, calibrated"] = check_scan(sciray.Scan(projections, all_errors.correct_geometry(geometry)))
    tiles = [
        Tile(title, sciray.reconstruct(scan, like=grid).values[:, 0], ATTENUATION_SCALE)
        for title, scan in scans.items()
    ]
    save_figures("wrong-geometry.png", [plot_tiles(tiles, (0.6, 0.6), "mm", inches=TILE_INCHES)])


if __name__ == "__main__":
    plot_geometry_errors()
    with tempfile.TemporaryDirectory() as temporary_directory:
        plot_results(Path(temporary_directory))
