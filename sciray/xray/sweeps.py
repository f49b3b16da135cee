"""Estimates the view angles of a parallel-beam scan from its projections, for files that list none.

The view at angle + 180 degrees is the mirror image of the view at angle, about the rotation axis. That conjugate pair
gives the angular step. A time-resolved scan repeats one sweep, and returns to the start angle in between.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from sciray.sampling import select_evenly
from sciray.xray.grid import Array
from sciray.xray.raw_scan import Frames

MIN_SWEEP_VIEWS = 16
_MAX_SWEEP_COUNT = 32
_SIGNATURE_SHAPE = 8, 256
"""The maximum rows and columns to which a view is binned for comparison."""
_COARSE_VIEW_COUNT = 64
_MIN_OVERLAP = 0.4
"""Fraction of the columns that a view must share with its mirrored conjugate."""
_MAX_MISMATCH = 0.3
"""Squared difference of conjugate views in an arc of 180 or 360 degrees, over that of unrelated views."""
_MAX_MISMATCH_OF_OTHER_ARCS = 0.1
"""The same ratio in any other arc."""


@dataclass(frozen=True)
class StepEstimate:
    degrees: float
    """The angle between consecutive views. Its sign cannot be measured in a parallel beam."""
    conjugate_view: int
    """Index of the view that matches the mirrored first view."""
    mismatch: float
    """Their squared difference, relative to that of unrelated views."""


def find_sweep_length(frames: Frames) -> int:
    """Return the number of views after which the stage jumps back to its start angle, or the view count.

    A jump is required because an object with rotational symmetry also repeats its views, but continuously.
    """
    read_filtered_view = cache(lambda view: _filter_view(frames[view]))

    def compute_distance(first_view: int, second_view: int) -> float:
        return float(np.linalg.norm(read_filtered_view(first_view) - read_filtered_view(second_view)))

    for sweep_count in range(min(_MAX_SWEEP_COUNT, len(frames) // MIN_SWEEP_VIEWS), 1, -1):
        length, remainder = divmod(len(frames), sweep_count)
        repeats = ((0, length), (length // 2, length // 2 + length), (length - 1, 2 * length - 1))
        neighbors = ((length - 2, length - 1), (length, length + 1))
        if not remainder:
            jump = compute_distance(length - 1, length)
            if all(1.5 * compute_distance(*pair) < jump for pair in (*repeats, *neighbors)):
                return length
    return len(frames)


def estimate_step(frames: Frames) -> StepEstimate | None:
    """Return the angular step of one sweep, or None unless exactly one view is conjugate to the first."""
    if len(frames) < MIN_SWEEP_VIEWS:
        return None
    matcher = _ViewMatcher(frames)
    if (conjugate := matcher.find_conjugate_view()) is None:
        return None
    mismatch, last = matcher.compute_offset_mismatch(conjugate), len(frames) - 1
    one_step, two_steps = (matcher.compute_step_mismatch(steps) for steps in (1, 2))
    for arc, nominal in ((180, last), (360, len(frames) // 2)):
        nominal_mismatch = matcher.compute_offset_mismatch(nominal)
        is_near = abs(conjugate - nominal) <= max(1, 0.03 * nominal)
        if is_near and nominal_mismatch <= min(1.5 * mismatch + 0.5 * one_step, _MAX_MISMATCH + one_step):
            if one_step < 0.5 * two_steps:
                includes_end = matcher.compute_mismatch(0, last, is_mirrored=arc == 180) < 0.5 * one_step
            else:
                # Noise hides the motion of one step. A count such as 1801 shows that the end angle is included.
                includes_end = last % 10 == 0
            return StepEstimate(arc / (last if includes_end else len(frames)), nominal, nominal_mismatch)
    return StepEstimate(180 / conjugate, conjugate, mismatch) if mismatch < _MAX_MISMATCH_OF_OTHER_ARCS else None


class _ViewMatcher:
    """Compares band-pass filtered views, of which it reads only those that it needs."""

    def __init__(self, frames: Frames) -> None:
        self._view_count = len(frames)
        self._read_filtered = cache(lambda view: _filter_view(frames[view]))
        self._coarse_views = select_evenly(len(frames), _COARSE_VIEW_COUNT)
        sample = np.array([self._read_filtered(view) for view in self._coarse_views])
        self._fixed_pattern = np.median(sample, 0)
        self._unrelated_mismatch = 2 * float(sample.var(0).sum())

    def find_conjugate_view(self) -> int | None:
        """Return the view that matches the mirrored first view, or None unless the match is unique."""
        if not self._unrelated_mismatch > 0:
            return None
        views = self._coarse_views[len(self._coarse_views) // 4 :]
        mismatches = np.array([self.compute_mismatch(0, view, is_mirrored=True) for view in views])
        # The mismatch may fall towards the last view. Towards the first, it falls for any symmetric view.
        padded, stride = np.concatenate([[-np.inf], mismatches, [np.inf]]), int(np.diff(views).max())
        is_minimum = (mismatches <= padded[:-2]) & (mismatches < padded[2:]) & (mismatches < mismatches.min() + 0.3)
        minima = {self._refine_minimum(int(view), stride) for view in views[is_minimum]}
        offset_mismatches = {view: self.compute_offset_mismatch(view) for view in minima}
        if not minima:
            return None
        best = min(minima, key=offset_mismatches.__getitem__)
        limit = 1.5 * offset_mismatches[best] + 0.05
        is_ambiguous = any(abs(view - best) > 3 * stride and value < limit for view, value in offset_mismatches.items())
        return None if is_ambiguous else best

    def _refine_minimum(self, view: int, stride: int) -> int:
        while stride > 1:
            stride = (stride + 1) // 2
            neighbors = [index for index in (view - stride, view, view + stride) if 0 < index < self._view_count]
            view = min(neighbors, key=self.compute_offset_mismatch)
        return view

    def compute_offset_mismatch(self, offset: int) -> float:
        """Return the mean over up to three mirrored pairs `offset` apart: a symmetric object also matches one pair."""
        first_views = {0, (self._view_count - 1 - offset) // 2, self._view_count - 1 - offset}
        return float(np.mean([self.compute_mismatch(view, view + offset, is_mirrored=True) for view in first_views]))

    def compute_step_mismatch(self, steps: int) -> float:
        """Return the mismatch of views `steps` apart, at both ends of the sweep."""
        last = self._view_count - 1
        return (self.compute_mismatch(0, steps) + self.compute_mismatch(last - steps, last)) / 2

    def compute_mismatch(self, first_view: int, second_view: int, *, is_mirrored: bool = False) -> float:
        """Return the minimum squared difference over horizontal shifts, relative to that of unrelated views.

        Mirroring moves the detector's stripes, so the views are also compared without their fixed pattern.
        """
        views = np.array([self._read_filtered(first_view), self._read_filtered(second_view)])
        differences = [
            _compute_aligned_difference(first[:, ::-1] if is_mirrored else first, second)
            for first, second in (views, views - self._fixed_pattern)
        ]
        return min(differences) / self._unrelated_mismatch


def _compute_aligned_difference(first: Array, second: Array) -> float:
    """Return the minimum sum of squared differences of two (rows, columns) images over sub-pixel horizontal shifts."""
    ones = np.ones(first.shape[1])
    products = np.sum([np.correlate(*rows, "full") for rows in zip(first, second, strict=True)], 0)
    energies = np.correlate((first**2).sum(0), ones, "full") + np.correlate(ones, (second**2).sum(0), "full")
    differences = energies.max() * (1 - 2 * products / np.maximum(energies, 1e-300))
    # An overlap that holds little of the signal would match by chance.
    is_valid = (np.correlate(ones, ones, "full") >= _MIN_OVERLAP * len(ones)) & (energies >= 0.5 * energies.max())
    shift = int(np.where(is_valid, differences, np.inf).argmin())
    before, minimum, after = np.pad(differences, 1, "edge")[shift : shift + 3]
    # Refine the minimum by the vertex of a parabola.
    if before > minimum < after:
        minimum -= (after - before) ** 2 / (8 * (before - 2 * minimum + after))
    return max(float(minimum), 0.0)


def _filter_view(frame: Array) -> Array:
    """Return the view binned to at most `_SIGNATURE_SHAPE`, and band-pass filtered along its rows."""
    import cv2

    image = np.nan_to_num(np.asarray(frame, np.float32), posinf=0, neginf=0)
    row_count, column_count = np.minimum(image.shape, _SIGNATURE_SHAPE).tolist()
    image = cv2.resize(image, (column_count, row_count), interpolation=cv2.INTER_AREA).astype(float)
    fine, coarse = (
        cv2.GaussianBlur(image, (2 * round(4 * sigma) + 1, 1), sigma, borderType=cv2.BORDER_REPLICATE)
        for sigma in (1.5, 8.0)
    )
    return fine - coarse
