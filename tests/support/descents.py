"""Small simulated descents, and error metrics that need no GDAL."""

from pathlib import Path

import numpy as np
import torch

from planetary_ns.solver import initialization
from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.fit import Estimate, Observations, SolverState, TerrainSolver, create_initial_terrain
from sciray.cli.simulate_descent import SimulateDescent
from sciray.formats.terrain import transforms
from sciray.terrain import hapke, simulate
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.height_map import HeightMap, create_level_height_map
from sciray.terrain.maps import MapSampler
from sciray.terrain.metrics import compute_dem_errors
from sciray.terrain.site import compute_direction

SOLVER_CONFIG = SolverConfig()


def simulate_descent(**options):
    """Return the descent and its true terrain."""
    defaults = {"frames": 10, "pixels": 128, "top": 1000, "drift": 200, "wobble": 3, "exposure": 0.2}
    return SimulateDescent(output_dir=Path(), **defaults | options).simulate_descent()


def write_descent(descent, directory, dtype=np.uint16):
    directory.mkdir(parents=True)
    transforms.write_descent(directory, descent, dtype)
    return directory


def sample_layers(terrain, half_side=1000, pixel_count=64):
    """Return the map layers of the square that is centred on the origin."""
    pixel_size = 2 * half_side / pixel_count
    centers = (np.arange(-1, pixel_count + 1) + 0.5) * pixel_size - half_side
    return MapSampler(terrain, pixel_size).sample_layers(*np.meshgrid(centers, -centers))


def compute_errors(terrain, truth, half_side=1000):
    """Return the DEM's error metrics. `relative` is its mean error divided by that of the best level plane."""
    layers, true_heights = sample_layers(terrain, half_side), sample_layers(truth, half_side)["dem"][0]
    uncertainty = layers["uncertainty"][0] if "uncertainty" in layers else None
    errors = compute_dem_errors(layers["dem"][0], true_heights, 1, uncertainty)
    plane_error = np.nanmean(np.abs(true_heights - np.nanmedian(true_heights)))
    return errors | {"relative": errors["mean_error"] / plane_error}


def fit_terrain(descent, device, step_count=16, control_points=None, **solver_options):
    """Run the solver without Nerfstudio, and return its final estimate."""
    observations = Observations.from_descent(descent, None, device)
    hapke_preset = None if descent.frames.suns is None else hapke.get_preset(descent.site.body)
    points = initialization.find_initial_points(observations, None, SOLVER_CONFIG)
    grid = initialization.plan_ground_grid(descent, points, 192)
    height_map = initialization.create_initial_height_map(observations, points, grid, SOLVER_CONFIG)
    estimate = Estimate(
        create_initial_terrain(observations, height_map, hapke_preset, SOLVER_CONFIG),
        SolverState(grid.cell_count, np.zeros((len(descent.frames), 6)), control_points),
    )
    solver = TerrainSolver(observations, SOLVER_CONFIG, hapke_preset, **solver_options)
    for step in range(step_count):
        estimate = solver.run_step(estimate, step, step_count)
    return estimate


def create_terrain(site, compute_relief, center=(0, 0, 0), device="cpu", sun_elevation=0.5):
    """Return a terrain that lies `compute_relief(x, y)` above the elevation of `center`, lit from the east."""
    grid = GroundGrid(np.array(center, float), 5000.0, 1000.0, 256)
    x, y = grid.get_positions(torch.device(device), corners=True)
    heights = create_level_height_map(grid, site, x.device).heights + compute_relief(x + center[0], y + center[1])
    sun = compute_direction(np.pi / 2, sun_elevation)
    return simulate.create_textured_terrain(HeightMap(grid, heights), site, sun, np.ones(2), 1000, 0)
