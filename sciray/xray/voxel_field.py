"""An attenuation field that is sampled on a voxel grid."""

from dataclasses import dataclass

from torch import Tensor

from sciray.xray.discrepancy import Discrepancy, compute_hardening_deficit
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.projector import Rays, evaluate_detector_rays, project_rays, project_views
from sciray.xray.resample import compute_cell_means
from sciray.xray.uncertainty import resample_uncertainty


@dataclass(frozen=True)
class VoxelField:
    """Volumes on one grid, each in 1/mm. It implements `result.XrayField`."""

    grid: Grid
    attenuation: Tensor
    uncertainty: Tensor | None = None
    """Standard deviation of `attenuation`."""
    discrepancy: Tensor | None = None
    """Half-width of the attenuation's distribution over the spectrum, if beam hardening is modelled."""

    @property
    def quantities(self) -> tuple[str, ...]:
        return ("attenuation",) if self.uncertainty is None else ("attenuation", "uncertainty")

    def project_rays(self, rays: Rays) -> Tensor:
        """Return (N,) line integrals of the primary beam, with its hardening."""
        ideal = project_rays(self.attenuation, rays)
        if self.discrepancy is None:
            return ideal
        return ideal - compute_hardening_deficit(project_rays(self.discrepancy, rays))

    def render_views(self, geometry: Geometry) -> Tensor:
        return project_views(self.attenuation, self.grid, geometry)

    def render_preview(self, geometry: Geometry) -> Tensor:
        return self.render_views(geometry)

    def render_hardened_views(self, geometry: Geometry, discrepancy: Discrepancy) -> Tensor:
        """Use the field's own hardening, which varies in space, and not the global value in `discrepancy`."""
        return evaluate_detector_rays(self.project_rays, self.grid, geometry, self.attenuation.device)

    def compute_quantity(self, quantity: str, grid: Grid, geometry: Geometry) -> Tensor:
        if quantity == "uncertainty" and self.uncertainty is not None:
            return resample_uncertainty(self.uncertainty, self.attenuation, self.grid, grid, geometry)
        return compute_cell_means(self.attenuation, self.grid, grid)
