"""Robust fits of camera poses to the ground plane, to measured positions and to altitudes.

Positions are fitted by a similarity transform (Umeyama, 1991). Outliers are found by least trimmed squares from random
minimal samples (Rousseeuw and Van Driessen, 2006), and a bias between flights by a change-point search.
F is the number of frames, and K the number of hypotheses that are evaluated together.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.sfm.config import DEFAULT_REGISTRATION_CONFIG, RegistrationConfig
from sciray.terrain.descent import Frames
from sciray.terrain.georeference import Similarity
from sciray.terrain.site import Array

_MINIMAL_SAMPLE_SIZE = 3
_MEDIAN_NORM_1D, _MEDIAN_NORM_2D = 0.6745, 1.177
"""The median norm of a standard normal variable in one and in two dimensions."""


class FlightOffset(NamedTuple):
    indices: Array
    """The flight's consecutive frames."""
    offset: Array
    """(3,) metres by which their measured positions exceed those of the longest flight."""


@dataclass(frozen=True)
class PositionFit:
    similarity: Similarity
    rms_residual: float
    """Metres, over the inliers."""
    has_north: bool
    """False for a path that is too near vertical to determine the heading."""
    is_inlier: Array
    """(F,)"""
    residuals: Array
    """(F,) metres, after the flights' offsets are removed."""
    flight_offsets: tuple[FlightOffset, ...]


class AltitudeFit(NamedTuple):
    scale: float
    """Metres per model unit."""
    outlier_indices: Array


class _Alignment(NamedTuple):
    rotations: Array
    """(K, 3, 3)"""
    scales: Array
    """(K,)"""
    translations: Array
    """(K, flights, 3)"""
    residuals: Array
    """(K, F, 3) metres."""
    centered_cameras: Array
    """(K, F, 3) relative to the mean of their flight's inliers."""


class _Hypothesis(NamedTuple):
    flight_indices: Array
    """(F,)"""
    is_inlier: Array
    """(F,)"""
    translations: Array
    """(flights, 3)"""
    residuals: Array
    """(F, 3) metres."""
    sigmas: Array
    """(2,) horizontal and vertical, metres."""
    cost: float
    """The negative log-likelihood, with Gaussian inliers and uniform outliers."""


class _Problem(NamedTuple):
    cameras: Array
    """(F, 3) in the model's frame, in the order of capture."""
    measured: Array
    """(F, 3) metres east, north and up."""
    up: Array | None
    """The (3,) normal of the ground in the model's frame."""
    config: RegistrationConfig


def estimate_leveling_transform(
    frames: Frames, tie_points: Array, config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG
) -> Similarity:
    """Return the rigid transform that maps a robust plane through (N, 3) `tie_points` to z = 0.

    The lowest camera is then above the origin, and x follows the first camera's x axis.
    """
    if len(tie_points) < config.min_tie_point_count:
        raise UserError(
            f"there are too few tie points to determine the vertical: {len(tie_points)}, of at least "
            f"{config.min_tie_point_count}. Give the cameras' positions with `telemetry`."
        )
    distances = np.linalg.norm(tie_points - np.median(tie_points, 0), axis=1)
    inliers = central_points = tie_points[distances <= np.quantile(distances, config.plane_point_quantile)]
    for _ in range(config.plane_iteration_count):
        centroid = inliers.mean(0)
        up = np.linalg.svd(inliers - centroid, full_matrices=False)[2][2]
        residuals = np.abs((central_points - centroid) @ up)
        inliers = central_points[residuals <= config.plane_outlier_threshold * np.median(residuals)]
    up = up * np.sign(np.median((frames.positions - centroid) @ up))
    right = frames.rotations[0, :, 0] - (frames.rotations[0, :, 0] @ up) * up
    right /= np.linalg.norm(right)
    heights = (frames.positions - centroid) @ up
    origin = frames.positions[heights.argmin()] - heights.min() * up
    return Similarity(np.array([right, np.cross(up, right), up]), origin)


def fit_positions(
    cameras: Array, measured: Array, up: Array | None, config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG
) -> PositionFit:
    """Fit (F, 3) `cameras`, in the order of capture, to their `measured` metres east, north and up.

    `up` is the (3,) normal of the ground in the cameras' frame. A straight path needs it.
    """
    if not np.ptp(measured, axis=0).any():
        raise UserError(f"the telemetry gives the same position for every frame: {measured[0].tolist()}.")
    hypothesis = _select_hypothesis(_Problem(cameras, measured, up, config))
    flight_indices, is_inlier = hypothesis.flight_indices, hypothesis.is_inlier
    longest_flight = np.bincount(flight_indices[is_inlier]).argmax()
    offsets = hypothesis.translations - hypothesis.translations[longest_flight]
    problem = _Problem(cameras, measured - offsets[flight_indices], up, config)

    centered = problem.measured[is_inlier] - problem.measured[is_inlier].mean(0)
    path_norm, root_count = float(np.linalg.norm(centered)), math.sqrt(len(centered))
    rms_residual = config.initial_relative_sigma * path_norm / root_count
    one_flight = np.zeros_like(flight_indices)
    # The weight of the prior on the ground's tilt depends on the residual.
    for _ in range(3):
        alignment = _solve_alignments(problem, is_inlier[None], one_flight[None], np.array([rms_residual]))
        rms_residual = float(np.linalg.norm(alignment.residuals[0, is_inlier])) / root_count
        rms_residual = max(rms_residual, config.min_relative_residual * path_norm)
    if not rms_residual * root_count < config.max_relative_residual * path_norm:
        raise UserError(
            f"the telemetry differs from the cameras' path in the images by {rms_residual:.3g} m RMS, on a path of "
            f"radius {path_norm / root_count:.3g} m. Check its rows, `position_unit` and `position_frame`."
        )
    if up is None and np.linalg.svd(centered, compute_uv=False)[1] < config.min_roll_signal * rms_residual:
        raise UserError("the path is straight and there are no tie points, so the vertical is undetermined.")
    rotation, scale = alignment.rotations[0], float(alignment.scales[0])
    return PositionFit(
        similarity=Similarity(rotation, -rotation.T @ alignment.translations[0, 0] / scale, scale),
        rms_residual=rms_residual,
        has_north=bool(np.linalg.norm(centered[:, :2]) > config.min_heading_signal * rms_residual),
        is_inlier=is_inlier,
        residuals=np.linalg.norm(alignment.residuals[0], axis=1),
        flight_offsets=tuple(
            FlightOffset(np.flatnonzero(flight_indices == flight), offset)
            for flight, offset in enumerate(offsets)
            if flight != longest_flight
        ),
    )


def _select_hypothesis(problem: _Problem) -> _Hypothesis:
    """Return the division of the frames into flights and outliers that has the greatest penalised likelihood."""
    measured, config = problem.measured, problem.config
    frame_count = len(measured)
    one_flight = np.zeros(frame_count, int)
    if frame_count < config.min_robust_count:
        all_frames = np.ones(frame_count, bool)
        return _Hypothesis(one_flight, all_frames, np.zeros((1, 3)), np.zeros_like(measured), np.zeros(2), 0.0)
    median = np.median(measured, 0)
    radius = float(np.median(np.linalg.norm(measured - median, axis=1)))
    if not radius > 0:
        raise UserError(f"the telemetry gives the same position for most frames: {median.tolist()}.")
    samples = np.random.default_rng(0).random((config.hypothesis_count, frame_count)).argsort(1) < _MINIMAL_SAMPLE_SIZE
    samples[0] = True
    best = _refine_hypotheses(problem, samples, np.tile(one_flight, (len(samples), 1)), radius)

    # One change point may explain only part of the residual, so the search continues past one that is not accepted.
    current, flight_penalty = best, max(config.min_flight_gain, config.min_flight_gain_per_frame * frame_count)
    for _ in range(config.max_flight_count - 1):
        if not len(splits := _propose_splits(current, config)):
            break
        is_plausible = np.linalg.norm(current.residuals, axis=1) < radius
        previous = current
        current = _refine_hypotheses(problem, np.tile(is_plausible, (len(splits), 1)), splits, radius)
        added_count = len(current.translations) - len(best.translations)
        if current.cost < best.cost - added_count * flight_penalty and _has_distinct_flights(current, config):
            best = current
        elif previous is not best:
            break
    return best


def _propose_splits(hypothesis: _Hypothesis, config: RegistrationConfig) -> Array:
    """Return (K, F) flight indices with one more change point, at the largest steps in the residuals."""
    flight_indices, min_length = hypothesis.flight_indices, config.min_flight_length
    starts = np.arange(min_length, len(flight_indices) - min_length + 1)
    starts = starts[flight_indices[starts - min_length] == flight_indices[starts + min_length - 1]]
    steps = np.linalg.norm(hypothesis.residuals[starts] - hypothesis.residuals[starts - 1], axis=1)
    starts = starts[np.argsort(-steps)[: config.hypothesis_count]]
    return flight_indices + (np.arange(len(flight_indices)) >= starts[:, None])


def _has_distinct_flights(hypothesis: _Hypothesis, config: RegistrationConfig) -> bool:
    """Return whether every step is significant and abrupt. A gradual drift leaves a sawtooth in the residuals."""
    steps = np.diff(hypothesis.translations, axis=0)
    is_change_point = np.diff(hypothesis.flight_indices[hypothesis.is_inlier]) > 0
    residual_steps = np.diff(hypothesis.residuals[hypothesis.is_inlier], axis=0)[is_change_point]
    is_abrupt = -(residual_steps * steps).sum(1) < config.max_step_reversal * (steps**2).sum(1)
    is_significant = np.linalg.norm(steps / hypothesis.sigmas[[0, 0, 1]], axis=1) > config.min_flight_offset
    return bool((is_abrupt & is_significant).all())


def _refine_hypotheses(problem: _Problem, is_inlier: Array, flight_indices: Array, radius: float) -> _Hypothesis:
    """Alternate between alignment and classification for K hypotheses, and return the one of the lowest cost.

    `is_inlier` and `flight_indices` are (K, F). `radius` is the median distance of the positions from their centre.
    """
    cameras, config = problem.cameras, problem.config
    frame_count, flight_count = len(cameras), flight_indices.max() + 1
    initial_sigma = config.initial_relative_sigma * radius
    min_sigma = max(config.min_relative_sigma * radius, min(config.gps_sigma, initial_sigma))
    sigmas = np.full((len(is_inlier), 2), initial_sigma)
    # The median absolute residual of a fitted sample underestimates the noise (Rousseeuw and Leroy, 1987).
    sample_correction = 1 + 5 / (frame_count - 2 - flight_count)
    median_to_sigma = np.array([1 / _MEDIAN_NORM_2D, 1 / _MEDIAN_NORM_1D]) * sample_correction
    for threshold in (*config.trimming_thresholds, config.outlier_threshold, config.outlier_threshold):
        alignment = _solve_alignments(problem, is_inlier, flight_indices, np.linalg.norm(sigmas, axis=1))
        magnitudes = _compute_magnitudes(alignment.residuals)
        sigmas = np.maximum(np.median(magnitudes, 1) * median_to_sigma, min_sigma)
        is_inlier = (magnitudes < threshold * sigmas[:, None]).all(2)
    alignment = _solve_alignments(problem, is_inlier, flight_indices, np.linalg.norm(sigmas, axis=1))
    magnitudes = _compute_magnitudes(alignment.residuals)

    inlier_counts, dimension_counts = is_inlier.sum(1), np.array([2, 1])
    degrees_of_freedom = np.maximum(inlier_counts - 1.5 - flight_count, 0.5)[:, None] * dimension_counts
    sigmas = np.maximum(np.sqrt((magnitudes**2 * is_inlier[..., None]).sum(1) / degrees_of_freedom), min_sigma)
    costs = inlier_counts * (np.log(sigmas / radius) @ dimension_counts)
    flight_lengths = (is_inlier[..., None] & (flight_indices[..., None] == np.arange(flight_count))).sum(1)
    costs[flight_lengths.min(1) < config.min_flight_length] = np.inf
    # If each flight were one strip, their offsets could absorb any tilt, and sloping ground would be levelled.
    length, width, _ = np.linalg.svd(cameras - cameras.mean(0), compute_uv=False)
    if width > config.min_relative_width * length:
        inlier_widths = np.linalg.svd(alignment.centered_cameras * is_inlier[..., None], compute_uv=False)[:, 1]
        costs[inlier_widths < config.min_relative_width * width] = np.inf
    index = min(range(len(costs)), key=costs.item)
    return _Hypothesis(
        flight_indices=flight_indices[index],
        is_inlier=is_inlier[index],
        translations=alignment.translations[index],
        residuals=alignment.residuals[index],
        sigmas=sigmas[index],
        cost=costs[index],
    )


def _compute_magnitudes(residuals: Array) -> Array:
    """Return the (..., 2) horizontal and vertical magnitudes of (..., 3) `residuals`."""
    east, north, vertical = np.moveaxis(residuals, -1, 0)
    return np.stack([np.hypot(east, north), np.abs(vertical)], -1)


def _solve_alignments(problem: _Problem, is_inlier: Array, flight_indices: Array, sigmas: Array) -> _Alignment:
    """Solve K least-squares problems: one rotation and one scale for each, and a translation for each flight.

    `sigmas` is the (K,) RMS error of a position, which weighs the positions against the prior that `up` is vertical.
    """
    cameras, measured, up, config = problem
    membership = (flight_indices[..., None] == np.arange(flight_indices.max() + 1)).astype(float)
    weights = membership * is_inlier[..., None]
    weights = (weights / weights.sum(1, keepdims=True).clip(1)).swapaxes(1, 2)
    source_means, target_means = weights @ cameras, weights @ measured
    sources, targets = cameras - membership @ source_means, measured - membership @ target_means
    source_squares, target_squares = (
        ((points**2).sum(2) * is_inlier).sum(1).clip(1e-300) for points in (sources, targets)
    )
    covariances = (targets * is_inlier[..., None]).swapaxes(1, 2) @ sources
    metric_covariances = covariances * (np.sqrt(target_squares) / np.sqrt(source_squares))[:, None, None]
    if up is not None:
        metric_covariances[:, 2] += (sigmas[:, None] / config.ground_tilt_sigma) ** 2 * up
    left, _, right = np.linalg.svd(metric_covariances)
    left[..., 2] *= np.linalg.det(left @ right)[:, None]
    rotations = left @ right
    scales = (covariances * rotations).sum((1, 2)) / source_squares
    transposed = scales[:, None, None] * rotations.swapaxes(1, 2)
    translations = target_means - source_means @ transposed
    return _Alignment(rotations, scales, translations, targets - sources @ transposed, sources)


def fit_altitudes(
    heights: Array, altitudes: Array, *, is_above_ground: bool, config: RegistrationConfig = DEFAULT_REGISTRATION_CONFIG
) -> AltitudeFit:
    """Fit the cameras' (F,) `heights` above the ground plane, in model units, to `altitudes` in metres or NaN."""
    indices = np.flatnonzero(np.isfinite(altitudes))
    if not len(indices):
        raise UserError(f"the telemetry has no altitude for any of the {len(heights)} frames that have a pose.")
    is_inlier = _find_altitude_inliers(heights[indices], altitudes[indices], config)
    heights, altitudes = heights[indices[is_inlier]], altitudes[indices[is_inlier]]
    is_descending = np.ptp(heights) > config.min_relative_height_range * heights.max()
    if not (is_above_ground or is_descending):
        raise UserError(
            f"the heights are above a datum and span only {np.ptp(altitudes):.3g} m, so they give no scale. Add "
            "columns of horizontal positions, or give `height_reference='ground'` if they are above the ground."
        )
    # Differences do not depend on the elevation of the ground under the cameras.
    has_wide_range = np.ptp(altitudes) > config.min_relative_altitude_range * altitudes.max()
    if is_descending and (has_wide_range or not is_above_ground):
        heights, altitudes = heights - heights.mean(), altitudes - altitudes.mean()
    scale = float(heights @ altitudes / (heights @ heights))
    max_residual = np.abs(scale * heights - altitudes).max()
    if not scale > 0 or max_residual > config.max_relative_altitude_residual * np.abs(altitudes).max():
        raise UserError(
            f"the altitudes differ from the cameras' heights in the images by up to {max_residual:.3g} m. Check that "
            "each is on its frame's row, and `height_reference`."
        )
    return AltitudeFit(scale, indices[~is_inlier])


def _find_altitude_inliers(heights: Array, altitudes: Array, config: RegistrationConfig) -> Array:
    """Return the (F,) mask of the altitudes that lie near the repeated-median line (Siegel, 1982)."""
    if len(heights) < config.min_robust_count or not np.ptp(heights) > 0:
        return np.ones(len(heights), bool)
    height_steps = np.ma.masked_equal(heights - heights[:, None], 0)
    slope = float(np.ma.median(np.ma.median((altitudes - altitudes[:, None]) / height_steps, 1)))
    residuals = altitudes - slope * heights
    residuals = np.abs(residuals - np.median(residuals))
    noise_threshold = config.outlier_threshold * np.median(residuals) / _MEDIAN_NORM_1D
    return residuals <= max(noise_threshold, config.max_relative_relief * abs(np.median(altitudes)))
