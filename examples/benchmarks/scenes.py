"""Simulated inputs of three sizes, on which no default was tuned. Each is written once below `root`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from common import SCIRAY, run_command
from scipy import ndimage

from sciray import checkpoint
from sciray.cli.simulate_descent import SimulateDescent
from sciray.formats.terrain import transforms
from sciray.formats.volumes import write_volume
from sciray.xray.grid import Grid, Volume

Size = Literal["1x", "10x", "paper"]
_SCAN_SHAPES = {"1x": (47, 240, 290), "10x": (118, 480, 580), "paper": (50, 512, 512)}
_CAPTURE_SHAPES = {"1x": (64, 512), "10x": (144, 1024), "paper": (128, 512)}
_DESCENT_SHAPES = {"1x": (24, 600), "10x": (44, 1400), "paper": (40, 1000)}


@dataclass(frozen=True)
class Scene:
    title: str
    data_path: Path
    truth_path: Path
    size: Size


def create_ct_scene(root: Path, size: Size) -> Scene:
    directory = root / f"ct-{size}"
    views, rows, columns = _SCAN_SHAPES[size]
    if not directory.exists():
        root.mkdir(parents=True, exist_ok=True)
        write_volume(root / "rock.mha", _create_rock_phantom(), "rock")
        options = "--views", views, "--rows", rows, "--columns", columns, "--pixel-size", 124 / rows
        run_command(*SCIRAY, "simulate", "ct", "--volume", root / "rock.mha", *options, "--output-dir", directory)
    return Scene(f"{views} views of {rows}x{columns}", directory, directory / "truth.mha", size)


def _create_rock_phantom() -> Volume:
    """Return a sphere of porous rock with dense grains, on 256^3 voxels."""
    noise = ndimage.gaussian_filter(np.random.default_rng(7).normal(size=(2, 64, 64, 64)), (0, 2, 2, 2))
    pores, grains = (ndimage.zoom(field, 4, order=1) for field in noise)
    radius = np.sqrt(sum(axis**2 for axis in np.ogrid[-1:1:256j, -1:1:256j, -1:1:256j]))
    values = (radius < 0.98) * (pores < pores.std()) * np.where(grains > 1.5 * grains.std(), 0.05, 0.02)
    values = ndimage.uniform_filter(values.astype(np.float32), 2)
    return Volume(values, Grid(values.shape, np.zeros(3), 0.3 * np.eye(3)[::-1]))


def create_nlos_scene(root: Path, size: Size) -> Scene:
    directory = root / f"nlos-{size}"
    points, bins = _CAPTURE_SHAPES[size]
    if not directory.exists():
        options = "--points", points, "--bins", bins, "--bin-ps", 32 * 512 / bins, "--photons", 250 * points**2
        run_command(*SCIRAY, "simulate", "nlos", *options, "--seed", 41, "--output-dir", directory)
    return Scene(f"{points}x{points}x{bins}", directory / "capture.hdf5", directory, size)


def create_terrain_scene(root: Path, size: Size) -> Scene:
    """The truth is stored as a checkpoint's record, since a GeoTIFF would need GDAL."""
    directory = root / f"terrain-{size}"
    frames, pixels = _DESCENT_SHAPES[size]
    if not directory.exists():
        options = {"top": 2500, "drift": 600, "wobble": 2, "exposure": 0.1, "sun_elevation": 35, "seed": 17}
        simulator = SimulateDescent(output_dir=directory, frames=frames, pixels=pixels, **options)
        descent, truth = simulator.simulate_descent()
        directory.mkdir(parents=True)
        transforms.write_descent(directory, descent)
        torch.save(checkpoint.pack_record(truth), directory / "truth.pt")
    return Scene(f"{frames} frames of {pixels}x{pixels}", directory, directory / "truth.pt", size)
