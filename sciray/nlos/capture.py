"""A transient capture, its geometry, and a reconstruction of the hidden scene.

Lengths are in metres. The relay wall is the plane z = 0, and the hidden scene has z > 0. Time is expressed as path
length: the distance that light travels from the wall into the scene and back to the wall.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.manifest import Manifest

type Array = NDArray[Any]

METERS_PER_PICOSECOND = 299_792_458e-12
"""The speed of light."""
FWHM_PER_SIGMA = 2.355
"""Full width at half maximum of a Gaussian, in standard deviations."""
MAX_VALUE_COUNT = 2**30
MIN_POINT_COUNT = 8
"""Wall points along a side."""
MIN_BIN_COUNT = 16


def estimate_ambient_level(histogram: Array) -> float:
    """Return the counts in a bin with no signal, assuming that at least a fifth of the bins have none."""
    return float(np.quantile(histogram, 0.2))


@dataclass(frozen=True)
class Wall:
    """The regular grid of scanned points on the relay wall. Row 0 has the largest y, and column 0 the smallest x."""

    shape: tuple[int, int]
    """The numbers of rows and columns."""
    pitch: tuple[float, float]
    """The distances between rows and between columns."""
    centre: tuple[float, float] = (0.0, 0.0)
    """x and y of the grid's centre."""
    spot: tuple[float, float] | None = None
    """x and y of the fixed laser or detector spot. None for a confocal scan."""

    @property
    def x(self) -> Array:
        """The (columns,) x coordinates."""
        return self.centre[0] + (np.arange(self.shape[1]) - (self.shape[1] - 1) / 2) * self.pitch[1]

    @property
    def y(self) -> Array:
        """The (rows,) y coordinates, in decreasing order."""
        return self.centre[1] - (np.arange(self.shape[0]) - (self.shape[0] - 1) / 2) * self.pitch[0]

    @property
    def mean_pitch(self) -> float:
        """The geometric mean of the two pitches."""
        return math.sqrt(self.pitch[0] * self.pitch[1])

    @property
    def size(self) -> float:
        """The length of the longer side, including half a pitch at each end."""
        return max(self.shape[0] * self.pitch[0], self.shape[1] * self.pitch[1])

    @property
    def is_confocal(self) -> bool:
        return self.spot is None


@dataclass(frozen=True)
class Capture:
    """One histogram of photon arrival times for each point of `wall`."""

    counts: Array
    """(rows, columns, bins). Any real type is converted to float32."""
    wall: Wall
    bin: float
    """The bin width in metres of path length. For a confocal scan, path length is twice the distance."""
    start: float = 0.0
    """The path length at the lower edge of the first bin."""
    notes: tuple[str, ...] = ()
    """Assumptions and corrections to report to the user."""
    manifest: Manifest = field(default_factory=Manifest, repr=False)
    gate_depth: float | None = None
    """Counts from before this depth are removed. None detects the end of the wall's direct return."""
    depth_range: tuple[float, float] | None = None
    """The nearest and the farthest depth to reconstruct. None derives them from the counts."""

    def __post_init__(self) -> None:
        counts = np.asarray(self.counts)
        if counts.ndim != 3 or counts.shape[:2] != tuple(self.wall.shape) or counts.dtype.kind not in "biuf":
            raise UserError(
                f"counts must be real numbers of shape (rows, columns, bins) for a wall of shape {self.wall.shape}, "
                f"not {counts.dtype} of shape {counts.shape}."
            )
        object.__setattr__(self, "counts", counts.astype(np.float32, copy=False))
        if self.gate_depth is not None and not 0 <= self.gate_depth < math.inf:
            raise UserError(f"`gate_depth` must be 0 or a positive number of metres, not {self.gate_depth}.")
        if self.depth_range is not None and not 0 < self.depth_range[0] < self.depth_range[1] < math.inf:
            raise UserError(f"`depth_range` must be two increasing positive depths in metres, not {self.depth_range}.")
        if min(self.wall.shape) < MIN_POINT_COUNT or self.bin_count < MIN_BIN_COUNT:
            raise UserError(
                f"a capture needs at least {MIN_POINT_COUNT}x{MIN_POINT_COUNT} wall points and {MIN_BIN_COUNT} bins, "
                f"but its counts have the shape {counts.shape}."
            )
        if not all(1e-5 < length < 10 for length in (self.bin, *self.wall.pitch)):
            raise UserError(
                f"a bin width of {self.bin:g} m of path and a pitch of {self.wall.pitch[0]:g} by "
                f"{self.wall.pitch[1]:g} m are implausible: each must be between 1e-5 and 10 m. Check the units."
            )
        if not math.isfinite(self.start):
            raise UserError(f"start must be a finite path length in metres, not {self.start}.")

    @property
    def bin_count(self) -> int:
        return int(self.counts.shape[2])

    @property
    def path_lengths(self) -> Array:
        """The (bins,) path lengths at the bin centres."""
        return self.start + self.bin * (np.arange(self.bin_count) + 0.5)

    def crop_histograms(self, min_path_length: float, max_path_length: float) -> "Capture":
        """Return the bins between two path lengths, extended to at least MIN_BIN_COUNT bins."""
        first_bin, end_bin = np.searchsorted(self.path_lengths, [min_path_length, max_path_length]).tolist()
        first_bin = min(first_bin, self.bin_count - MIN_BIN_COUNT)
        end_bin = max(end_bin, first_bin + MIN_BIN_COUNT)
        return replace(self, counts=self.counts[..., first_bin:end_bin], start=self.start + first_bin * self.bin)

    def bin_histograms(self, spatial_factor: int, temporal_factor: int) -> "Capture":
        """Return the sums over `spatial_factor` x `spatial_factor` wall points and `temporal_factor` bins.

        Remainders at the ends are dropped. A factor is reduced if the result would be below the minimum size.
        """
        rows, columns, bin_count = self.counts.shape
        spatial_factor = max(min(spatial_factor, rows // MIN_POINT_COUNT, columns // MIN_POINT_COUNT), 1)
        temporal_factor = max(min(temporal_factor, bin_count // MIN_BIN_COUNT), 1)
        shape = rows // spatial_factor, columns // spatial_factor
        used_rows, used_columns = shape[0] * spatial_factor, shape[1] * spatial_factor
        counts = self.counts
        if spatial_factor > 1:
            counts = counts[:used_rows, :used_columns]
            counts = counts.reshape(shape[0], spatial_factor, shape[1], spatial_factor, bin_count).sum((1, 3))
        if temporal_factor > 1:
            used_bins = bin_count // temporal_factor * temporal_factor
            counts = np.add.reduceat(counts[..., :used_bins], range(0, used_bins, temporal_factor), 2)
        wall = Wall(
            shape,
            pitch=(spatial_factor * self.wall.pitch[0], spatial_factor * self.wall.pitch[1]),
            centre=(float(self.wall.x[:used_columns].mean()), float(self.wall.y[:used_rows].mean())),
            spot=self.wall.spot,
        )
        return replace(self, counts=counts, wall=wall, bin=self.bin * temporal_factor)


@dataclass(frozen=True)
class Slices:
    """`count` planes parallel to the wall, `step` metres apart, from the depth `first`."""

    first: float
    step: float
    count: int

    @property
    def depths(self) -> Array:
        return self.first + self.step * np.arange(self.count)

    @property
    def last(self) -> float:
        return self.first + self.step * (self.count - 1)

    @property
    def center(self) -> float:
        return (self.first + self.last) / 2


@dataclass(frozen=True)
class Hidden:
    """A reconstruction of the hidden scene, with one pixel for each point of `wall`."""

    wall: Wall
    slices: Slices
    intensity: Array
    """(rows, columns) relative brightness, from 0 to 1."""
    depth: Array
    """(rows, columns) distance from the wall. NaN where no surface was found."""
    volume: Array
    """(slices, rows, columns) relative brightness."""

    def points(self) -> tuple[Array, Array]:
        """Return the (N, 3) positions and the (N,) intensities of the pixels that have a depth."""
        rows, columns = np.nonzero(np.isfinite(self.depth))
        positions = np.column_stack([self.wall.x[columns], self.wall.y[rows], self.depth[rows, columns]])
        return positions, self.intensity[rows, columns]
