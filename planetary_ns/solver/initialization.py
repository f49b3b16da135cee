"""The solver's grid and initial surface, from the plane sweep and from known heights."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from planetary_ns.solver import gauss_newton
from planetary_ns.solver.config import SolverConfig
from planetary_ns.solver.fit import INITIAL_COARSENING, Observations
from planetary_ns.solver.patches import PATCH_SIZE
from planetary_ns.solver.plane_sweep import merge_points, run_plane_sweep
from sciray.errors import UserError
from sciray.sampling import select_evenly
from sciray.terrain.descent import Descent
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.height_map import HeightMap, create_level_height_map
from sciray.terrain.site import GroundPoints

MIN_CELL_COUNT = INITIAL_COARSENING * PATCH_SIZE
"""The coarsest level is then one patch. Every cell count is a multiple of this."""
MAX_CELL_COUNT = 8192
_MAX_PLANNING_POINTS = 8000


def get_default_cell_count(device: torch.device) -> int:
    return 2048 if device.type == "cuda" else 1280


def find_initial_points(
    observations: Observations,
    prior: GroundPoints | None,
    config: SolverConfig,
    report_note: Callable[[str], None] = lambda note: None,
) -> GroundPoints:
    """Return the points of the plane sweep and of `prior`. A prior on another datum is shifted onto the sweep."""
    swept = run_plane_sweep(observations.gray, observations.descent.frames, config)
    if len(swept.positions) < config.sweep_min_point_count:
        if prior is None:
            raise UserError(
                f"the frames do not match each other: the plane sweep found {len(swept.positions)} points, and needs "
                f"{config.sweep_min_point_count}. Check the poses and the lens with `sciray inspect`, or give an "
                "initial DEM as `prior`."
            )
        return prior
    if prior is None:
        return swept
    offset = _compute_vertical_offset(prior, swept)
    if abs(offset) > _compute_datum_tolerance(observations.descent, prior, swept, config):
        report_note(f"the prior lies {offset:+.4g} m above the surface that the images show, and is shifted onto it.")
        prior = replace(prior, positions=prior.positions - (0, 0, offset))
    return merge_points([swept, prior])


def plan_ground_grid(descent: Descent, initial_points: GroundPoints, max_cell_count: int) -> GroundGrid:
    """Return a grid that covers what two frames see, with cells about as large as the finest pixel footprints."""
    positions = initial_points.positions
    positions = positions[select_evenly(len(positions), _MAX_PLANNING_POINTS, mode="stride")]
    pixel_sizes = descent.compute_ground_sample_distances(positions).min(0)
    is_visible = np.isfinite(pixel_sizes)
    positions, pixel_sizes = positions[is_visible], pixel_sizes[is_visible]
    footprint = np.empty((0, 3))
    if len(positions):
        footprint = descent.compute_footprint(float(np.quantile(descent.site.compute_heights(positions), 0.1)))
    if not len(footprint):
        raise UserError(
            f"no two frames see the same ground ({len(positions)} of {len(is_visible)} initial points are in a frame). "
            "Check the poses, and the location of any prior."
        )

    finest_size = float(np.quantile(pixel_sizes, 0.01))
    center = np.median(positions[pixel_sizes <= 1.2 * finest_size], 0)
    radius = 1.03 * float(np.linalg.norm((footprint - center)[:, :2], axis=1).max())
    # The radial cell size is finest_size * sqrt(1 + (distance / warp_radius)^2). It is fitted to the outer points.
    distances = np.linalg.norm((positions - center)[:, :2], axis=1)
    growth_rates = np.sqrt(np.maximum(pixel_sizes**2 - finest_size**2, 0)) / (distances + finest_size)
    growth_rate = float(np.quantile(growth_rates[distances >= np.median(distances)], 0.25))
    warp_radius = finest_size / max(growth_rate, finest_size / radius / 4)
    cell_count = min(2 * warp_radius * math.asinh(radius / warp_radius) / finest_size, max_cell_count)
    return GroundGrid(center, radius, warp_radius, max(round(cell_count / MIN_CELL_COUNT), 1) * MIN_CELL_COUNT)


def create_initial_height_map(
    observations: Observations, points: GroundPoints, grid: GroundGrid, config: SolverConfig
) -> HeightMap:
    """Return a smooth surface through `points`, on the coarsest level of `grid`."""
    coarse_grid = grid.with_cell_count(grid.cell_count // INITIAL_COARSENING)
    level_surface = create_level_height_map(coarse_grid, observations.descent.site, observations.gray.device)
    return gauss_newton.fit_surface_to_points(points, level_surface, config)


def check_control_point_datum(
    descent: Descent, control_points: GroundPoints, initial_points: GroundPoints, config: SolverConfig
) -> None:
    """Raise UserError if the control points are too far above or below the surface that the images show."""
    offset = _compute_vertical_offset(control_points, initial_points)
    tolerance = _compute_datum_tolerance(descent, control_points, initial_points, config)
    if abs(offset) > tolerance:
        raise UserError(
            f"the altimetry lies {offset:+.4g} m above the surface that the images show; the tolerance is "
            f"{tolerance:.4g} m. Check that its heights and the origin's are above the same sphere. For heights above "
            "a geoid or an areoid, give its height above the sphere as `altimetry_datum_height`; 0 states that they "
            "are above the sphere."
        )


def _compute_datum_tolerance(
    descent: Descent, measured: GroundPoints, surface: GroundPoints, config: SolverConfig
) -> float:
    """Return the vertical offset in metres beyond which `measured` is taken to have another datum than `surface`."""
    camera_positions = descent.frames.positions
    lowest_camera = GroundPoints(camera_positions[[camera_positions[:, 2].argmin()]], np.zeros(1))
    altitude = _compute_vertical_offset(lowest_camera, surface)
    tolerance = config.max_datum_offset * altitude
    if measured.is_datum_assumed:
        return min(tolerance, max(config.max_assumed_datum_offset * altitude, 3 * float(np.median(measured.sigmas))))
    return tolerance


def _compute_vertical_offset(points: GroundPoints, reference: GroundPoints) -> float:
    """Return the median height of `points` above `reference`, over the half that is horizontally nearest to it."""
    from scipy.spatial import KDTree

    distances, nearest_index = KDTree(reference.positions[:, :2]).query(points.positions[:, :2])
    offsets = points.positions[:, 2] - reference.positions[nearest_index, 2]
    return float(np.median(offsets[distances <= np.median(distances)]))
