"""The result of a trained X-ray method, and the projections and volumes that are computed from it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sciray.errors import UserError
from sciray.xray.discrepancy import Discrepancy
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid, LazyVolume, Volume
from sciray.xray.scan import Scan

_PIXELS_PER_BATCH = 2**22
MAX_PIXELS = 2**30
NO_VOLUME_MESSAGE = "xgaussian-paper uses alpha compositing in depth order, which defines no volume. Train `xgaussian`."


class XrayField(Protocol):
    """A trained scene: `VoxelField`, `Gaussians` or `CompositedGaussians`. Renders are (views, rows, columns)."""

    @property
    def quantities(self) -> tuple[str, ...]:
        """The names of its volumes, with "attenuation" first. It is empty if the field defines no volume."""

    def render_views(self, geometry: Geometry) -> Tensor:
        """Return the ideal line integrals."""

    def render_preview(self, geometry: Geometry) -> Tensor:
        """Return `render_views`, or a faster approximation of it for display."""

    def render_hardened_views(self, geometry: Geometry, discrepancy: Discrepancy) -> Tensor:
        """Return the line integrals of the primary beam: with beam hardening, and without scatter."""

    def compute_quantity(self, quantity: str, grid: Grid, geometry: Geometry) -> Tensor:
        """Return the mean of one of `quantities` over each voxel of `grid`, in 1/mm.

        `geometry` is that of the training scan. Its coverage bounds the uncertainty from below.
        """


@dataclass(frozen=True)
class XrayResult:
    field: XrayField
    discrepancy: Discrepancy | None
    geometry: Geometry
    """Of the training scan."""
    unit: str
    mm_per_unit: float | None
    """The scale that the user specified for the training scan's file."""
    peak: float
    """`Scan.peak` of the training scan."""

    @property
    def has_volume(self) -> bool:
        return bool(self.field.quantities)

    @property
    def quantities(self) -> list[str]:
        """The names of the volumes. Raises UserError if there are none."""
        if not self.has_volume:
            raise UserError(NO_VOLUME_MESSAGE)
        return list(self.field.quantities)

    @torch.no_grad()
    def render_scan(self, geometry: Geometry, *, ideal: bool = False) -> Scan:
        """Return the projections that the scanner would measure. `ideal` omits beam hardening and scatter."""
        view_count, (rows, columns) = len(geometry), geometry.shape
        if view_count * rows * columns > MAX_PIXELS:
            raise UserError(f"{view_count} views of {rows}x{columns} are over 2^30 pixels. Request fewer at a time.")
        projections = np.empty((view_count, rows, columns), np.float32)
        batch_size = max(_PIXELS_PER_BATCH // (rows * columns), 1)
        for start in range(0, view_count, batch_size):
            views = slice(start, start + batch_size)
            if ideal or self.discrepancy is None:
                rendered = self.field.render_views(geometry[views])
            else:
                primary = self.field.render_hardened_views(geometry[views], self.discrepancy)
                rendered = self.discrepancy.apply_scatter(primary)
            projections[views] = rendered.cpu().numpy()
        return Scan(projections, geometry, self.unit)

    @torch.no_grad()
    def compute_volume(self, quantity: str, grid: Grid) -> Volume:
        """Return the mean of one of `quantities` over each voxel of `grid`."""
        if quantity not in self.quantities:
            raise UserError(f"this run has {' and '.join(self.quantities)}, not {quantity}.")
        return Volume(self.field.compute_quantity(quantity, grid, self.geometry).cpu().numpy(), grid, self.unit)

    def create_lazy_volume(self, quantity: str, grid: Grid) -> LazyVolume:
        """Return `compute_volume` as a volume that is computed slab by slab."""
        return LazyVolume(lambda slab: self.compute_volume(quantity, slab).values, grid, self.unit)
