"""Scores a result against a ground-truth file. The keys are those that `ns-eval --truth` writes."""

from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.exports import dem
from sciray.formats import volumes
from sciray.formats.nlos import hidden_scene
from sciray.formats.terrain import geotiff
from sciray.image_metrics import compute_psnr, compute_ssim
from sciray.nlos import metrics
from sciray.nlos.capture import Hidden
from sciray.terrain.metrics import compute_dem_errors
from sciray.terrain.terrain import Terrain
from sciray.xray.result import XrayResult


def score_volume(result: XrayResult, truth_path: Path) -> dict[str, float]:
    """Return the PSNR in dB, the SSIM and the RMSE of the attenuation, on the grid of the volume at `truth_path`."""
    truth_path.stat()
    truth_volume = volumes.read_volume(truth_path)
    truth = np.asarray(truth_volume.values, np.float32)
    estimate = result.compute_volume(result.quantities[0], truth_volume.grid).values
    if not 0 < truth.max() < np.inf:
        raise UserError(
            f"{truth_path} must hold finite attenuation in 1/{result.unit}, but its maximum is {truth.max():g}."
        )
    return {
        "volume_psnr": compute_psnr(estimate, truth),
        "volume_ssim": compute_ssim(estimate, truth),
        "volume_rmse": float(np.sqrt(np.mean((estimate - truth) ** 2))),
    }


def score_hidden_scene(scene: Hidden, truth_path: Path) -> dict[str, float]:
    """Return the image and depth metrics. `truth_path` is the directory of the true images, or a file in it."""
    truth_path.stat()
    directory = truth_path if truth_path.is_dir() else truth_path.parent
    scores = metrics.compute_metrics(scene, *hidden_scene.read_truth(directory, scene.wall))
    return {f"image_{name}" if name in ("psnr", "ssim") else name: score for name, score in scores.items()}


def score_terrain(terrain: Terrain, truth_path: Path) -> dict[str, float]:
    """Return the height errors in metres, on the grid of the DEM at `truth_path`."""
    truth_path.stat()
    truth, grid = geotiff.read_heights(truth_path, terrain.site), geotiff.read_grid(truth_path)
    layers = dem.sample_dem(terrain, grid).layers
    if not np.isfinite(layers["dem"] - truth).any():
        raise UserError(f"{truth_path} has no heights where the run has some.")
    coverage_tolerance = dem.compute_pixel_size(terrain, grid) / 2
    scores = compute_dem_errors(layers["dem"], truth, coverage_tolerance, layers.get("uncertainty"))
    return {f"dem_{name}": score for name, score in scores.items()}
