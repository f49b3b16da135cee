"""Properties of a scan that need no reconstruction: its noise, its field of view, its truncation and its warnings."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.sampling import select_evenly
from sciray.xray import coverage
from sciray.xray.geometry import Geometry, normalize_vectors
from sciray.xray.grid import Array, Grid
from sciray.xray.scan import Scan

_SAMPLED_VIEW_COUNT = 48
_MAX_MEASURABLE_LINE_INTEGRAL = 12
_RELATIVE_RADIUS_RANGE = 1.5, 3.2
"""The radius that is assumed for a truncated object, over that of the field of view."""


class FieldOfView(NamedTuple):
    """The cylinder that the rays sweep, in mm."""

    radius: float
    bottom: float
    """Along the rotation axis, from the orbit's centre."""
    top: float


def sample_views(scan: Scan, count: int = _SAMPLED_VIEW_COUNT) -> Scan:
    """Return at most `count` views, evenly spaced in the order of their angles."""
    order = np.argsort(scan.geometry.orbit.arc.angles)
    return scan[order[select_evenly(len(order), count)]]


def estimate_photon_scale(scan: Scan) -> float:
    """Return the s for which a pixel's noise variance grows as exp(s * line integral).

    It is 1 for a measurement. Simulations in arbitrary units can hold line integrals that would transmit no photon.
    """
    return 1 / max(scan.peak / _MAX_MEASURABLE_LINE_INTEGRAL, 1)


def estimate_air_noise(scan: Scan) -> float:
    """Return the standard deviation of a line integral through air, from the median of the diagonal Haar detail."""
    images = sample_views(scan, 8).projections
    detail: Array
    if min(images.shape[1:]) > 1:
        detail, line_integrals = np.diff(np.diff(images, axis=1), axis=2) / 2, images[:, 1:, 1:]
    else:
        images = images.reshape(len(images), -1)
        detail, line_integrals = np.diff(images, 2) / math.sqrt(6), images[:, 1:-1]
    with np.errstate(invalid="ignore"):
        air_detail = np.abs(detail) * np.exp(-estimate_photon_scale(scan) * line_integrals.clip(0) / 2)
    # Air that was clipped to 0 has no noise.
    air_detail = air_detail[np.isfinite(air_detail) & (air_detail > 0)]
    return float(np.median(air_detail)) / NormalDist().inv_cdf(0.75) if len(air_detail) else 0.0


def check_line_integrals(scan: Scan) -> None:
    """Raise UserError if no line integral exceeds the noise, even after binning."""
    views = sample_views(scan, 8)
    values = views.projections[np.isfinite(views.projections)]
    if not (len(values) and np.ptp(values) > 0):
        description = f"every sampled line integral is {values[0]:g}" if len(values) else "no sampled pixel is finite"
        raise UserError(f"the projections show no object: {description}. Check the files.")
    noise, peak = estimate_air_noise(scan), max(scan.peak, float(np.quantile(values, 0.99999)))
    if peak > 5 * noise:
        return
    for binning in (2, 4, 8):
        if (
            binning <= min(scan.geometry.shape)
            and np.nanmax(views.bin_pixels(binning).projections) > 6 * noise / binning
        ):
            return
    raise UserError(
        f"the projections show no object: the peak line integral is {peak:.3g}, and the noise {noise:.3g}. "
        "Check the files."
    )


def compute_half_fan_angle(geometry: Geometry) -> float:
    """Return the angle between the ray through the axis and the outermost ray, in radians."""
    return math.asin(min(compute_field_of_view(geometry).radius / coverage.compute_source_distance(geometry), 1))


def compute_helical_travel(geometry: Geometry) -> float:
    """Return how far the orbit moves along its axis, mm. It is 0 up to two pixels or a tenth of the detector's rows."""
    positions = geometry.centres if geometry.parallel else geometry.sources
    travel = float(np.ptp(positions @ geometry.orbit.axes[2]))
    return travel if travel > max(0.1 * geometry.shape[0], 2) * geometry.resolution else 0.0


def compute_axis_pixel(geometry: Geometry) -> Array:
    """Return the mean row and column onto which the centre of the field of view projects."""
    return geometry.compute_axis_pixels().mean(0)


def compute_axis_position(geometry: Geometry) -> float:
    """Return the centre of rotation: the column of a vertical axis, or the row of a horizontal one."""
    row, column = compute_axis_pixel(geometry)
    return float(column if geometry.is_upright else row)


def _compute_edge_rays(geometry: Geometry) -> tuple[Array, Array]:
    """Return (views, 4, 3) points and unit directions of the rays through the midpoints of the detector's edges."""
    row_count, column_count = geometry.shape
    middle_row, middle_column = (row_count - 1) / 2, (column_count - 1) / 2
    return geometry.lines(
        [middle_row, middle_row, -0.5, row_count - 0.5], [-0.5, column_count - 0.5, middle_column, middle_column]
    )


def compute_field_of_view(geometry: Geometry) -> FieldOfView:
    orbit, axis = geometry.orbit, geometry.orbit.axes[2]
    points, directions = _compute_edge_rays(geometry)
    in_plane = directions - (directions @ axis)[..., None] * axis
    # The distance along each ray to its closest approach to the axis.
    distances = ((orbit.center - points) * in_plane).sum(-1) / (in_plane * in_plane).sum(-1)
    heights = (points + distances[..., None] * directions - orbit.center) @ axis
    radius = float(np.abs(orbit.compute_axis_distances(points, directions)).max())
    return FieldOfView(radius, float(heights.min()), float(heights.max()))


def find_required_rows(geometry: Geometry, grid: Grid) -> range:
    """Return the detector rows that FDK needs on `grid`, with a margin for a roll that calibration may find."""
    row_count, column_count = geometry.shape
    homogeneous_corners = np.vstack([grid.corners.T, np.ones(8)])
    scaled_rows, _, depths = (geometry.compute_projection_matrices() @ homogeneous_corners).swapaxes(0, 1)
    if not geometry.is_upright or (depths <= 0).any():
        return range(row_count)
    stated_roll = abs(normalize_vectors(geometry.column_steps[0]) @ geometry.orbit.axes[2])
    margin = 4 + column_count * (0.02 + stated_roll)
    rows = scaled_rows / depths
    first, stop = math.floor(rows.min() - margin), math.ceil(rows.max() + margin)
    if stop <= 0 or first >= row_count:
        raise UserError(
            f"no view sees the grid: it projects onto rows {rows.min():.0f} to {rows.max():.0f} of a detector with "
            f"{row_count}. `sciray inspect` gives the field of view."
        )
    return range(max(first, 0), min(stop, row_count))


def _compute_box_corners(geometry: Geometry, cylinder: FieldOfView) -> Array:
    """Return the (8, 3) corners of the box around `cylinder`, in the scan's frame."""
    radius, bottom, top = cylinder
    corners = np.array([(x, y, z) for x in (-radius, radius) for y in (-radius, radius) for z in (bottom, top)])
    return geometry.orbit.center + corners @ geometry.orbit.axes


def create_default_grid(geometry: Geometry, max_voxels: int = 384**3) -> Grid:
    """Return an axis-aligned grid over the field of view, at the detector's resolution if `max_voxels` allows it."""
    corners = _compute_box_corners(geometry, compute_field_of_view(geometry))
    min_voxel_size = float(np.prod(np.ptp(corners, axis=0)) / max_voxels) ** (1 / 3)
    return Grid.from_points(corners, max(geometry.resolution, min_voxel_size))


def estimate_relative_radius(scan: Scan, noise: float | None = None) -> float:
    """Return the object's radius over that of the field of view, or 1 if the projections are not truncated.

    `noise` is the standard deviation of the mean of a run of pixels, for images whose noise is correlated.
    """
    views = sample_views(scan)
    images = views.projections if scan.geometry.is_upright else views.projections.swapaxes(1, 2)
    # The short side of a half-fan detector truncates the object by design.
    edge_distances = np.abs(coverage.compute_edge_distances(views.geometry))
    edges = np.nan_to_num(images[:, :, [0, -1]].swapaxes(1, 2)[edge_distances > 0.8 * edge_distances.max()])
    # Runs of pixels are averaged, so that a faint or noisy object is detected too.
    run_length = max(edges.shape[1] // 8, 1)
    run_means = edges[:, : edges.shape[1] // run_length * run_length].reshape(-1, run_length).mean(1)
    if noise is None:
        noise = estimate_air_noise(scan) / math.sqrt(run_length)
    if np.mean(run_means > max(0.04 * scan.peak, 4 * noise)) <= 0.01:
        return 1.0
    # For a uniform cylinder of radius R, the chord at distance r over the diameter is sqrt(1 - (r / R)^2).
    axis_index = round(float(np.clip(compute_axis_position(scan.geometry), 0, images.shape[2] - 1)))
    central = np.nan_to_num(images[:, :, axis_index])
    squared_chord_ratio = np.mean(edges.clip(0) ** 2) / np.mean(central**2).clip(1e-30)
    return float(np.clip(1.1 / math.sqrt(max(1 - float(squared_chord_ratio), 1e-3)), *_RELATIVE_RADIUS_RANGE))


def estimate_search_box(scan: Scan) -> Grid:
    """Return a grid, with the rotation axis last, that covers everything that may attenuate the measured rays."""
    return compute_search_box(scan.geometry, estimate_relative_radius(scan))


def compute_search_box(geometry: Geometry, relative_radius: float) -> Grid:
    """Return a grid that covers every ray's path through a cylinder of `relative_radius` times the field of view."""
    orbit = geometry.orbit
    radius, bottom, top = compute_field_of_view(geometry)
    radius *= relative_radius
    if not geometry.parallel:
        radius = min(radius, 0.9 * float(np.linalg.norm(geometry.sources - orbit.center, axis=1).min()))
    _, directions = _compute_edge_rays(geometry)
    cone_angle = math.asin(np.abs(directions @ orbit.axes[2]).max())
    axial_margin = radius * min(math.tan(cone_angle), 2)
    corners = _compute_box_corners(geometry, FieldOfView(radius, bottom - axial_margin, top + axial_margin))
    return Grid.from_points(corners, max(2 * radius, top - bottom) / 128, orbit.axes)


def _estimate_object_radius(scan: Scan) -> float:
    """Return the largest distance from the axis of an attenuated ray, mm. It is infinite for a truncated object."""
    views = sample_views(scan)
    row_count, column_count = views.geometry.shape
    if views.geometry.is_upright:
        images = views.projections
        rows, columns = np.full(column_count, (row_count - 1) / 2), np.arange(column_count, dtype=float)
    else:
        images = views.projections.swapaxes(1, 2)
        rows, columns = np.arange(row_count, dtype=float), np.full(row_count, (column_count - 1) / 2)
    profiles = np.nan_to_num(images[:, :: max(images.shape[1] // 64, 1)]).mean(1)
    is_attenuated = profiles > 0.03 * profiles.max()
    if is_attenuated[:, [0, -1]].any():
        return math.inf
    axis_distances = scan.geometry.orbit.compute_axis_distances(*views.geometry.lines(rows, columns))
    return float(np.abs(axis_distances)[is_attenuated].max(initial=0))


def list_warnings(scan: Scan, full_geometry: Geometry | None = None) -> list[str]:
    """Return the scan's notes, and warnings of missing data, truncation and an unknown length unit.

    `full_geometry` is that of all the views, if `scan` holds a subset.
    """
    warnings = list(scan.notes)
    warnings += coverage.describe_missing_data(full_geometry or scan.geometry, scan.unit, _estimate_object_radius(scan))
    if estimate_relative_radius(scan) > 1:
        warnings.append(
            "the object is wider than the field of view (truncated projections). Values are less accurate, especially "
            "near the edge of the field of view."
        )
    if scan.unit != "mm":
        warnings.append(
            "the file names no length unit, so results are per input unit. `mm_per_unit` supplies the scale."
        )
    return warnings
