"""A CT scan: line integrals with their geometry."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.manifest import Manifest
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array

_PEAK_SAMPLE_COUNT = 500_000


def compute_block_means(image: Array, factor: int) -> Array:
    """Return the mean of the finite pixels in each `factor` x `factor` block. Partial blocks are dropped."""
    if factor == 1:
        return image
    rows, columns = (size // factor for size in image.shape)
    image = image[: rows * factor, : columns * factor]
    strips = image.reshape(rows, factor, -1).sum(1, np.float32)
    means = sum((strips[:, offset::factor] for offset in range(1, factor)), strips[:, ::factor]) / factor**2
    # Non-finite pixels are rare, so only their blocks are recomputed.
    row, column = np.nonzero(~np.isfinite(means))
    blocks = image.reshape(rows, factor, columns, factor)[row, :, column]
    is_finite = np.isfinite(blocks)
    with np.errstate(invalid="ignore"):
        means[row, column] = np.where(is_finite, blocks, 0).sum((1, 2)) / is_finite.sum((1, 2))
    return means


@dataclass(frozen=True, eq=False)
class Scan:
    """The input of every CT method."""

    projections: Array
    """(views, rows, columns) float32 line integrals, -ln(I / I0). The solvers ignore non-finite pixels."""
    geometry: Geometry
    unit: str = "mm"
    """Length unit of the geometry: "mm", or "input unit" if the file specifies none."""
    held_out: Self | None = field(default=None, repr=False)
    """Views that the file reserves for evaluation."""
    notes: tuple[str, ...] = ()
    """The assumptions and corrections that were made in reading it, for the user."""
    manifest: Manifest = field(default_factory=Manifest, repr=False)

    def __post_init__(self) -> None:
        if self.projections.dtype != np.float32:
            object.__setattr__(self, "projections", self.projections.astype(np.float32))
        expected_shape = (len(self.geometry), *self.geometry.shape)
        if self.projections.shape != expected_shape:
            raise UserError(
                f"the geometry describes {expected_shape} views, rows and columns, "
                f"but the projections have shape {self.projections.shape}."
            )

    def __getitem__(self, views: slice | NDArray[np.integer] | list[int]) -> Self:
        return replace(self, projections=self.projections[views], geometry=self.geometry[views])

    def bin_pixels(self, factor: int) -> Self:
        """Return the scan with the line integrals averaged over `factor` x `factor` blocks."""
        if factor == 1:
            return self
        means = np.array([compute_block_means(view, factor) for view in self.projections], np.float32)
        return replace(self, projections=means, geometry=self.geometry.bin_pixels(factor))

    def convert_to_mm(self, mm_per_unit: float) -> Self:
        geometry = self.geometry.apply_transform(np.eye(3) * mm_per_unit)
        held_out = None if self.held_out is None else self.held_out.convert_to_mm(mm_per_unit)
        return replace(self, geometry=geometry, unit="mm", held_out=held_out)

    @property
    def peak(self) -> float:
        """The 99.9th percentile of the line integrals: a maximum that is robust to a few outliers."""
        # An odd stride does not stay in the same columns of a detector whose width is a power of two.
        stride = max(self.projections.size // _PEAK_SAMPLE_COUNT, 1) | 1
        sample = self.projections.reshape(-1)[::stride]
        sample = sample[np.isfinite(sample)]
        return float(np.quantile(sample, 0.999)) if len(sample) else 0.0
