"""Small simulated captures, and the path to the measured data."""

from pathlib import Path

import numpy as np
import pytest
import torch

from sciray.cli.main import main
from sciray.nlos import shapes, simulate
from sciray.nlos.capture import Wall
from sciray.nlos.surfels import GroundTruth
from sciray.nlos.transport import TransientRenderer

WALL = Wall((32, 32), (0.03, 0.03))
LETTER_DEPTH = 0.5


def get_shared_path(relative_path):
    """Return a path in ../shared, or skip the test if it does not exist."""
    path = Path(__file__).parents[3] / "shared" / relative_path
    if not path.exists():
        pytest.skip(f"shared/{relative_path} is not beside this checkout")
    return path


def simulate_letter(wall=WALL, device="cpu", start=0.0, ambient_ratio=0.2):
    """Return the capture of an F, which reveals any flip or rotation, and its ground truth as NumPy arrays."""
    renderer = TransientRenderer(wall, start, bin_width=0.01, bin_count=220)
    mesh = shapes.make_text_mesh("F", 2).fit_to_box(0.55, (wall.centre[0] + 0.08, wall.centre[1] - 0.05, LETTER_DEPTH))
    transients, truth = simulate.render_mesh(mesh, renderer, torch.device(device), detail=2)
    detector = simulate.Detector(photon_count=1e6, ambient_ratio=ambient_ratio, jitter=0.01)
    capture = detector.record_capture(transients, renderer, np.random.default_rng(0))
    return capture, GroundTruth._make(image.cpu().numpy() for image in truth)


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def write_simulated_captures(output_directory, *options):
    """Run `sciray simulate nlos` on a small wall, and return `output_directory`."""
    geometry_options = "--points 24 --wall-size 0.8 --bins 200"
    main(["simulate", "nlos", "--output-dir", str(output_directory), *geometry_options.split(), *options])
    return output_directory
