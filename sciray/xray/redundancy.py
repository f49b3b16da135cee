"""Redundancy weights for filtered back-projection, for any set of views on a circular orbit.

A line in the orbit's plane can be measured from both of its ends, in several revolutions and at several offsets.
The views are grouped into sweeps of one detector offset. Each sweep has a smooth window over (source angle, signed
distance of the ray from the axis), which tapers to zero at its angular gaps and at a detector edge that other rays
extend beyond. A ray's weight is its own window over the sum of the windows of all measurements of its line, so the
weights of every line sum to 1. A short scan gets Parker-type weights, and a displaced detector Wang-type weights.

References: Parker, Medical Physics 9(2), 1982; Wang, Medical Physics 29(7), 2002.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sciray.xray.grid import Array
from sciray.xray.solver_config import DEFAULT_FDK_CONFIG, FdkConfig


def compute_redundancy_weights(
    angles: Array, distances: Array, fan_angles: Array, pixel_size: float, config: FdkConfig = DEFAULT_FDK_CONFIG
) -> Array:
    """Return each ray's redundancy weight times the angular interval that its view represents.

    Args:
        angles: (views,) source angles in radians, in any order and with any repetitions.
        distances: (views, columns) signed distance of each ray from the axis, mm. The first and the last
            column lie just outside the detector, so that a taper falls to zero there.
        fan_angles: (views, columns) angle between each ray and the ray through the axis, radians.
        pixel_size: at the axis, mm.
        config: the thresholds for gaps and offsets.

    Returns:
        (views, columns) radians.
    """
    extents = np.stack([-distances.min(1), distances.max(1)], 1)
    sweeps = [
        _Sweep.from_views(views, angles, extents, pixel_size, config)
        for views in _group_by_offset(np.arange(len(angles)), extents, pixel_size, config)
    ]
    weights = np.zeros_like(distances)
    for sweep in sweeps:
        angle, distance = sweep.angles[:, None], distances[sweep.views]
        conjugate_angle = angle + np.pi - 2 * fan_angles[sweep.views]
        # The constant gives a ray that no window covers the full weight.
        window = sweep.compute_window(angle, distance) + 1e-12
        total = window + sum(other.compute_window(conjugate_angle, -distance) for other in sweeps)
        total += sum(other.compute_window(angle, distance) for other in sweeps if other is not sweep)
        np.add.at(weights, sweep.views, window / total * sweep.intervals[:, None])
    return weights


def _group_by_offset(
    views: NDArray[np.integer], extents: Array, pixel_size: float, config: FdkConfig
) -> list[NDArray[np.integer]]:
    """Split `views` into groups that can share a window. `extents` is (all views, 2): axis to detector edges, mm.

    Offsets that merely scatter stay in one group, since a sweep with irregular angles gives streaks.
    """
    group = extents[views]
    offsets = (group[:, 1] - group[:, 0]) / 2
    tolerance = max(config.offset_tolerance * group.sum(1).mean(), config.edge_tolerance_pixels * pixel_size)
    has_clusters = np.diff(np.sort(offsets)).max(initial=0) > tolerance
    has_both_signs = offsets.min() < -tolerance and offsets.max() > tolerance
    lacks_common_overlap = group.min() < pixel_size and np.ptp(offsets) > tolerance
    if not (has_clusters or has_both_signs or lacks_common_overlap):
        return [views]
    is_lower = offsets < (offsets.min() + offsets.max()) / 2
    halves = views[is_lower], views[~is_lower]
    return [part for half in halves for part in _group_by_offset(half, extents, pixel_size, config)]


class _Gap(NamedTuple):
    """A range of source angles without views, in radians."""

    start: float
    length: float
    taper_length: float
    window: float
    """The window's value inside it."""


class _Edge(NamedTuple):
    """A detector edge at which the window tapers, in mm."""

    sign: int
    extent: float
    taper_length: float


@dataclass(frozen=True, eq=False)
class _Sweep:
    """Views with a common detector offset, as the nodes of a quadrature over the source angle."""

    angles: Array
    """(nodes,) radians."""
    intervals: Array
    """(nodes,) quadrature weights, radians."""
    views: NDArray[np.integer]
    """(nodes,) the view that supplies each node. A node inside a gap takes the nearest view."""
    gaps: list[_Gap]
    edges: list[_Edge]

    @classmethod
    def from_views(
        cls, views: NDArray[np.integer], all_angles: Array, extents: Array, pixel_size: float, config: FdkConfig
    ) -> Self:
        views = views[np.argsort(all_angles[views] % (2 * np.pi), kind="stable")]
        angles = all_angles[views] % (2 * np.pi)
        steps = np.diff(angles, append=angles[0] + 2 * np.pi)
        gap_indices, regular_step = _find_gaps(steps, config)
        gap_lengths = steps[gap_indices] - regular_step
        steps[gap_indices] = regular_step
        nodes = [(angles, _compute_intervals(steps, regular_step), views)]

        gaps = []
        for index, length in zip(gap_indices, gap_lengths.tolist(), strict=True):
            start, is_interpolated = angles[index] + regular_step / 2, length < config.max_interpolated_gap
            taper_length = max(min(length, steps.sum() / 4), regular_step)
            gaps.append(_Gap(start, length, taper_length, config.interpolated_window if is_interpolated else 0.0))
            if is_interpolated:
                count = 2 * math.ceil(length / regular_step / 2)
                adjacent_views = views[[index, (index + 1) % len(views)]].repeat(count // 2)
                node_angles = start + (np.arange(count) + 0.5) * length / count
                nodes.append((node_angles, np.full(count, length / count), adjacent_views))

        edges = []
        for sign, side in zip((-1, 1), extents[views].T, strict=True):
            if extents.max() - side.max() > config.edge_tolerance_pixels * pixel_size:
                taper_length = max(min(2 * side.min(), extents.max() - side.min()), 1e-3 * pixel_size)
                edges.append(_Edge(sign, side.min(), taper_length))
        angles, intervals, views = map(np.concatenate, zip(*nodes, strict=True))
        return cls(angles, intervals, views, gaps, edges)

    def compute_window(self, angles: Array, distances: Array) -> Array:
        """Return the window, from 0 to 1, at source `angles` in radians and signed ray `distances` in mm."""
        window = np.ones_like(distances)
        for gap in self.gaps:
            from_start = (angles - gap.start) % (2 * np.pi)
            separation = np.minimum(from_start - gap.length, 2 * np.pi - from_start)
            window *= gap.window + (1 - gap.window) * _compute_taper(separation / gap.taper_length)
        for edge in self.edges:
            window *= _compute_taper((edge.extent - edge.sign * distances) / edge.taper_length)
        return window


def _find_gaps(steps: Array, config: FdkConfig) -> tuple[NDArray[np.integer], float]:
    """Return the indices of the gaps among the angular `steps` between consecutive views, and the regular step.

    The regular step is the mean of the other steps weighted by their lengths, which repeated angles do not reduce.
    """
    order = np.argsort(steps)[::-1]
    descending = steps[order]
    arcs, squares = (np.cumsum(values[::-1])[::-1] for values in (descending, descending**2))
    regular_steps = squares / arcs.clip(1e-30)
    gap_counts = np.arange(1, len(steps))
    is_valid = descending[:-1] > np.maximum(config.min_gap_ratio * regular_steps[1:], config.min_gap)
    # Otherwise every step between repetitions of a sparse set of angles would count as a gap.
    is_valid &= arcs[1:] > gap_counts * config.min_gap
    gap_count = gap_counts[is_valid].max(initial=0)
    if gap_count == 0 and arcs[0] - descending[0] <= config.min_gap:
        return order[:1], max(float(regular_steps[1:2].sum()), math.radians(0.1))
    return order[:gap_count], float(regular_steps[gap_count])


def _compute_intervals(steps: Array, regular_step: float) -> Array:
    """Return trapezoidal quadrature weights. Views at nearly the same angle get equal parts, to average their noise."""
    is_new_angle = np.roll(steps, 1) > 0.1 * regular_step
    clusters = np.cumsum(is_new_angle) % max(int(is_new_angle.sum()), 1)
    return (np.bincount(clusters, (steps + np.roll(steps, 1)) / 2) / np.bincount(clusters))[clusters]


def _compute_taper(fraction: Array) -> Array:
    return np.sin(np.pi / 2 * np.clip(fraction, 0, 1)) ** 2
