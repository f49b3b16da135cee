"""Estimates the centre of rotation and the detector roll from conjugate rays, to a fraction of a pixel.

A ray and its conjugate measure the same line from its two ends, so their values are equal in the true geometry. The
objective is Huber's loss of their differences, after a second-derivative filter across the axis. Interpolation between
views can bias the estimate, so calibration verifies it by reprojection.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sciray.sampling import select_evenly
from sciray.xray import coverage, diagnostics
from sciray.xray.consistency_config import ConjugateRayConfig
from sciray.xray.correction import Correction
from sciray.xray.geometry import Geometry, dot, normalize_vectors
from sciray.xray.grid import Array
from sciray.xray.scan import Scan


class ConjugateEstimate(NamedTuple):
    offset: float
    """Shift of the detector, in the scan's unit."""
    roll: float
    """Radians."""
    offset_tolerance: float
    """A smaller offset is within the estimate's own error."""
    roll_tolerance: float
    correlation: float
    """Concordance between the two measurements of the lines, after the correction."""

    def get_change(self, name: str) -> tuple[float, float]:
        """Return the "offset" or the "roll", and its tolerance."""
        return {"offset": (self.offset, self.offset_tolerance), "roll": (self.roll, self.roll_tolerance)}[name]


class _AlignmentFit(NamedTuple):
    parameters: Array
    """The unknowns of Gauss-Newton: the offset in pixels, and the roll in pixels at the detector's corner."""
    standard_errors: Array
    correlation: float


class _PairSamples(NamedTuple):
    """Each is (pairs,)."""

    direct: Array
    conjugate: Array
    is_inside: NDArray[np.bool_]
    """Whether all of a pair's pixels are on the detector."""

    def compute_correlation(self) -> float:
        """Return 2 a.b / (a.a + b.b) over the pairs on the detector. It is 1 only if the two are equal."""
        a, b = self.direct[self.is_inside], self.conjugate[self.is_inside]
        return float(2 * a @ b / (a @ a + b @ b + 1e-30))


def estimate_from_conjugate_rays(
    scan: Scan, search_width: float, config: ConjugateRayConfig
) -> ConjugateEstimate | None:
    """Search `search_width` detector widths to each side of the stated axis. Return None if too few rays match."""
    if (views := _select_overlapping_views(scan, config)) is None:
        return None
    fit = _ConjugateRayPairs(views, config).fit_alignment(search_width)
    if fit.correlation < config.min_correlation:
        return None
    min_changes = np.array([config.min_offset, config.min_roll])
    # The errors of interpolating between views cancel round a full circle, but not at the ends of an arc.
    if not scan.geometry.orbit.is_full_circle:
        view_spacing_pixels = np.median(views.geometry.orbit.arc.intervals) * max(views.geometry.shape)
        min_changes += config.interpolation_error * view_spacing_pixels
    tolerances = np.maximum(config.min_significance * fit.standard_errors, min_changes)
    scales = compute_pixel_scales(views.geometry)
    offset, roll = (fit.parameters * scales).tolist()
    offset_tolerance, roll_tolerance = (tolerances * scales).tolist()
    return ConjugateEstimate(offset, roll, offset_tolerance, roll_tolerance, fit.correlation)


def compute_pixel_scales(geometry: Geometry) -> Array:
    """Return the offset that moves the detector by one pixel, and the roll that moves its corner by one."""
    pixel_size = np.linalg.norm((geometry.column_steps if geometry.is_upright else geometry.row_steps)[0])
    return np.array([pixel_size, 2 / math.hypot(*geometry.shape)])


def _select_overlapping_views(scan: Scan, config: ConjugateRayConfig) -> Scan | None:
    """Return a binned subset of the views that have conjugate rays, or None if the scan is unsuitable."""
    geometry, orbit = scan.geometry, scan.geometry.orbit
    arc_angles, view_intervals, arc = orbit.arc
    overlap_angle = arc - math.pi + 2 * diagnostics.compute_half_fan_angle(geometry) + 2 * np.median(view_intervals)
    views = np.unique(arc_angles.round(6), return_index=True)[1]
    views = views[(arc_angles[views] < overlap_angle) | (arc_angles[views] > arc - overlap_angle)]
    is_tilted = np.abs(geometry.normals @ orbit.axes[2]).max() > config.max_tilt_sine
    is_small = len(views) < 4 or len(geometry) < config.min_view_count or max(geometry.shape) < config.min_detector_side
    if is_small or diagnostics.compute_helical_travel(geometry) or is_tilted:
        return None
    views = views[select_evenly(len(views), config.max_view_count)]
    binning = math.ceil(math.sqrt(len(views) * math.prod(geometry.shape) / config.max_pixel_count))
    return scan[views].bin_pixels(min(binning, *geometry.shape))


class _ConjugateRayPairs:
    """Random lines, each as a pixel in its own view and in the two views nearest to its conjugate angle."""

    def __init__(self, scan: Scan, config: ConjugateRayConfig) -> None:
        self.images, self.geometry, self.config = scan.projections, scan.geometry, config
        geometry, orbit, rng = scan.geometry, scan.geometry.orbit, np.random.default_rng(0)
        radius, bottom, top = diagnostics.compute_field_of_view(geometry)
        # Only lines within the short side of an offset detector are measured twice.
        edge_distances = coverage.compute_edge_distances(geometry)
        short_side = min(-edge_distances.min(), edge_distances.max())
        self.overlap_fraction = float(np.clip(short_side / np.ptp(edge_distances), 0.01, 0.5))
        radius = min(radius, 2 * self.overlap_fraction * float(np.ptp(edge_distances)))
        views = rng.integers(len(geometry), size=8 * config.pair_count)
        axis_distances = rng.uniform(-radius, radius, len(views))
        heights = rng.random(len(views))
        fan_angles = np.arcsin((axis_distances / coverage.compute_source_distance(geometry)).clip(-1, 1))
        conjugate_angles = orbit.angles[views] + math.pi - 2 * fan_angles

        order = np.argsort(orbit.angles)
        angles = np.concatenate([orbit.angles[order] + period * math.tau for period in (-1, 0, 1, 2)])
        self.view_spacing = float(np.median(np.diff(angles)))
        lower = np.searchsorted(angles, conjugate_angles) - 1
        # Past an end of the arc, the last two views are extrapolated.
        is_in_gap = angles[lower + 1] - angles[lower] > 3 * self.view_spacing
        is_nearer_lower = conjugate_angles - angles[lower] < angles[lower + 1] - conjugate_angles
        lower += is_in_gap * np.where(is_nearer_lower, -1, 1)
        intervals = angles[lower + 1] - angles[lower]
        fractions = (conjugate_angles - angles[lower]) / intervals
        is_near = (np.abs(fractions - 0.5) < 1.6) & (intervals <= 3 * self.view_spacing)
        kept = np.flatnonzero(is_near)[: config.pair_count]

        views, lower, fractions, heights = views[kept], lower[kept], fractions[kept], heights[kept]
        # Each line's nearest point to the axis, as a complex number in the plane of rotation.
        nearest = axis_distances[kept] * np.exp(1j * (orbit.angles[views] + math.pi / 2 - fan_angles[kept]))
        local_points = np.column_stack([nearest.real, nearest.imag, bottom + (top - bottom) * heights])
        points = orbit.center + local_points @ orbit.axes
        self.views = np.stack([views, order[lower % len(order)], order[(lower + 1) % len(order)]])
        """(3, pairs) the direct view, and the two between which the conjugate ray is interpolated."""
        self.interpolation_weights = np.stack([1 - fractions, fractions])
        self.clusters = views * config.band_count
        """(pairs,) labels of the pairs whose errors are correlated."""
        if geometry.shape[0] > 8 * config.band_count:
            self.clusters += (heights * config.band_count).astype(int)
        homogeneous_points = np.column_stack([points, np.ones(len(points))])
        pixels = dot(geometry.compute_projection_matrices()[self.views], homogeneous_points[:, None])
        self.pixels = pixels[..., :2] / pixels[..., 2:]
        """(3, pairs, 2) rows and columns in `views`."""

    def _compute_edges(self, filter_width: float, parameters: Array) -> Array:
        """Return (views * rows, columns) smoothed second derivatives across the axis. Shading and drift cancel."""
        import cv2

        view = self._correct_first_view(parameters)
        lateral_direction = np.cross(view.normals[0], self.geometry.orbit.axes[2])
        to_pixels = np.linalg.pinv(np.concatenate([view.row_steps, view.column_steps]))
        down, right = normalize_vectors(lateral_direction @ to_pixels)
        second, first = np.outer([0, 1, 0], [1, -2, 1]), np.array([-0.5, 0, 0.5])
        kernel = right**2 * second + down**2 * second.T + 2 * down * right * np.outer(first, first)

        def blur_image(image: Array) -> Array:
            return cv2.GaussianBlur(image, (0, 0), 1.6 * filter_width, borderType=cv2.BORDER_REPLICATE)

        def filter_image(image: Array) -> Array:
            is_finite = np.isfinite(image)
            blurred = blur_image(np.where(is_finite, image, 0))
            if not is_finite.all():
                blurred = blurred / blur_image(is_finite.astype(np.float32)).clip(1e-6)
            return cv2.filter2D(blurred, -1, kernel, borderType=cv2.BORDER_REPLICATE)

        return np.concatenate([filter_image(image) for image in self.images])

    def _correct_first_view(self, parameters: Array) -> Geometry:
        offset, roll = parameters * compute_pixel_scales(self.geometry)
        return Correction(offset, roll).correct_geometry(self.geometry[[0]], self.geometry)

    def _sample_pairs(
        self, edges: Array, parameters: Array, pair_count: int | None = None, margin: float = 0
    ) -> _PairSamples:
        """Interpolate `edges` at the first `pair_count` pairs. Pixels within `margin` of the border are outside."""
        from scipy import ndimage

        old, new = self.geometry[[0]], self._correct_first_view(parameters)
        last_pixel = np.array(old.shape) - 1
        to_new_pixels = np.linalg.pinv(np.concatenate([new.row_steps, new.column_steps]))
        matrix = np.concatenate([old.row_steps, old.column_steps]) @ to_new_pixels
        pixels = (self.pixels[:, :pair_count] - last_pixel / 2) @ matrix + (old.centres - new.centres) @ to_new_pixels
        # A detector of a few rows has no room for a margin.
        half_extent = np.maximum(last_pixel / 2 - margin, np.where(last_pixel < 8, 2, 0))
        is_inside = (np.abs(pixels) <= half_extent).all((0, 2))
        rows, columns = np.moveaxis((pixels + last_pixel / 2).clip(0, last_pixel), -1, 0)
        samples = ndimage.map_coordinates(edges, [rows + self.views[:, :pair_count] * old.shape[0], columns], order=1)
        return _PairSamples(samples[0], (self.interpolation_weights[:, :pair_count] * samples[1:]).sum(0), is_inside)

    def fit_alignment(self, search_width: float) -> _AlignmentFit:
        """Run a grid search over the offset, then Gauss-Newton over the offset and the roll."""
        if len(self.clusters) < self.config.min_pair_count:
            return _AlignmentFit(np.zeros(2), np.full(2, np.inf), 0.0)
        detector_width = self.geometry.shape[self.geometry.is_upright]
        filter_width = max(detector_width * min(1 / 96, self.overlap_fraction / 10), 1)
        edges = self._compute_edges(filter_width, np.zeros(2))

        def score_offset(offset: float) -> float:
            samples = self._sample_pairs(edges, np.array([offset, 0]), self.config.pair_count // 8)
            return samples.compute_correlation() * samples.is_inside.mean() ** 0.25

        step_count = round(search_width * detector_width / filter_width)
        offsets = np.arange(-step_count, step_count + 1) * filter_width
        fit = self._refine_alignment(edges, np.array([max(offsets, key=score_offset), 0]), filter_width)
        fine_width = min(max(self.view_spacing * detector_width / 16, 1), filter_width)
        filter_roll, correlation = 0.0, fit.correlation
        for iteration in range(4):
            # A filter along the wrong direction biases the roll towards that direction.
            _, roll = fit.parameters
            if abs(roll - filter_roll) > 0.25 or (iteration == 0 and fine_width < 0.7 * filter_width):
                filter_roll = roll
                edges = self._compute_edges(fine_width, fit.parameters)
                fit = self._refine_alignment(edges, fit.parameters, fine_width)
        return fit._replace(correlation=correlation)

    def _refine_alignment(self, edges: Array, parameters: Array, filter_width: float) -> _AlignmentFit:
        """Run Gauss-Newton with Huber weights. The standard errors are the cluster-robust sandwich estimate."""
        parameter_count = 2 if min(self.geometry.shape) >= self.config.min_detector_side else 1
        steps = np.eye(2)[:parameter_count] * 0.3 * filter_width

        def compute_residuals(trial_parameters: Array) -> Array:
            trial = self._sample_pairs(edges, trial_parameters)
            return trial.direct - trial.conjugate

        for _ in range(8):
            samples = self._sample_pairs(edges, parameters, margin=3 * filter_width)
            if samples.is_inside.sum() < self.config.min_pair_count:
                return _AlignmentFit(parameters, np.full(2, np.inf), 0.0)
            residuals = (samples.direct - samples.conjugate) * samples.is_inside
            differences = [
                compute_residuals(parameters + step) - compute_residuals(parameters - step) for step in steps
            ]
            jacobian = np.array(differences) * samples.is_inside / 2
            huber_threshold = 2 * np.sqrt(np.mean(residuals[samples.is_inside] ** 2)) + 1e-30
            weighted_jacobian = jacobian * huber_threshold / np.maximum(np.abs(residuals), huber_threshold)
            inverse_hessian = np.linalg.pinv(weighted_jacobian @ jacobian.T)
            change = inverse_hessian @ weighted_jacobian @ residuals @ steps
            parameters = parameters - change
            if np.abs(change).max() < 0.02:
                break
        cluster_gradients = [np.bincount(self.clusters, row * residuals) for row in weighted_jacobian]
        influences = steps.T @ inverse_hessian @ cluster_gradients
        # Every line is drawn from both of its ends, which doubles the variance.
        return _AlignmentFit(parameters, np.sqrt(2 * (influences**2).sum(1)), samples.compute_correlation())
