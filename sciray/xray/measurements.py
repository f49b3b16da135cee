"""The pixels of a scan as flat lists of rays through a grid, and the ordered subsets of its views."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sciray.xray.grid import Grid
from sciray.xray.projector import Rays, compute_detector_rays
from sciray.xray.scan import Scan


@dataclass(frozen=True)
class Measurements:
    """N finite pixels whose rays intersect a grid."""

    rays: Rays
    values: Tensor
    """(N,) measured line integrals."""
    pixels: Tensor
    """(N,) flat index into the scan's (views, rows, columns)."""

    @classmethod
    def from_scan(cls, scan: Scan, grid: Grid, device: torch.device, views: np.ndarray | None = None) -> Self:
        """Return the measurements of the view indices `views`, or of all views."""
        views = np.arange(len(scan.geometry)) if views is None else views
        rows, columns = scan.geometry.shape
        rays = compute_detector_rays(scan.geometry[views], grid, device)
        # The rays are in the order (view, column, row).
        values = torch.as_tensor(scan.projections[views], device=device).transpose(1, 2).flatten()
        indices_in_view = torch.arange(rows * columns, device=device).view(rows, columns).T
        pixels = (torch.as_tensor(views, device=device)[:, None, None] * rows * columns + indices_in_view).flatten()
        t_near, t_far = rays.intersect_box(grid.shape)
        return cls(rays, values, pixels)[((t_far > t_near) & values.isfinite()).nonzero()[:, 0]]

    def __getitem__(self, selection: Tensor | slice) -> Self:
        return type(self)(self.rays[selection], self.values[selection], self.pixels[selection])

    def __len__(self) -> int:
        return len(self.values)


def create_ordered_subsets(scan: Scan, subset_count: int | None = None) -> list[np.ndarray]:
    """Return interleaved subsets of the view indices, in golden-ratio order, so that consecutive subsets differ.

    By default a subset has 10 to 20 views: with fewer, the momentum diverges.
    """
    order = np.argsort(scan.geometry.orbit.arc.angles, kind="stable")
    count = subset_count or max(min(round(len(order) / 10), 5), math.ceil(len(order) / 20))
    stride = next(stride for stride in range(round(0.38 * count), count + 1) if math.gcd(stride, count) == 1)
    return [order[index * stride % count :: count] for index in range(count)]
