"""Images and report sections that compare a CT result with its scan."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sciray.errors import UserError
from sciray.image_metrics import compute_psnr
from sciray.metadata import describe_geometry
from sciray.visualization import figures
from sciray.visualization.figures import ColorScale, Tile
from sciray.visualization.ray_casting import RayCaster, RayHits
from sciray.visualization.report import Section
from sciray.xray import diagnostics
from sciray.xray.fdk import has_supported_orbit, reconstruct_fdk
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array, Grid
from sciray.xray.projector import Rays, compute_detector_rays, project_views
from sciray.xray.result import XrayResult
from sciray.xray.scan import Scan

DisplayMode = Literal["X-ray", "Maximum intensity", "Surface", "Slices"]

ATTENUATION = "Attenuation"
UNCERTAINTY = "Uncertainty"
DISCREPANCY = "Discrepancy"
ATTENTION_LEVEL = "Attention level"
FDK = "FDK"

_COLORMAPS = {ATTENUATION: "gray", UNCERTAINTY: "magma", DISCREPANCY: "viridis", ATTENTION_LEVEL: "viridis"}
_SURFACE_COLOR = (0.96, 0.9, 0.78)
_SLICE_BLACK_LEVEL = 20
"""The 8-bit level of air on a slice, which separates the slices from the black background."""
_MAX_SCORED_VIEWS = 60


@dataclass(frozen=True)
class DisplaySettings:
    """What the viewer shows."""

    mode: DisplayMode
    quantity: str
    """The label of a volume, or FDK."""
    color_scale: ColorScale
    slice_fractions: tuple[float, ...]
    """The position of the slice across each axis of the grid, from 0 to 1."""

    @property
    def isovalue(self) -> float:
        """The value at the isosurface: the centre of the colour scale."""
        return (self.color_scale.low + self.color_scale.high) / 2


class PickedPoint(NamedTuple):
    position: Array
    """(3,) in the scan's frame."""
    value: float


@dataclass(frozen=True)
class XrayVisualizer:
    """Renders a result for the viewer and the report. A camera is a `Geometry` with one view, in the scan's frame."""

    result: XrayResult
    scan: Scan
    held_out_scan: Scan
    """Separate views, or the views of `scan` with NaN for the training pixels."""
    grid: Grid
    volumes: dict[str, Tensor]
    """Volumes on `grid`, by label. It is empty for alpha-composited Gaussians."""
    device: torch.device
    _ray_casters: dict[str, RayCaster] = field(default_factory=dict)

    def with_cached_fdk(self, previous: Self) -> Self:
        """Return a copy that reuses the FDK volume of `previous`, which shows an earlier step of the same run."""
        return replace(self, _ray_casters={FDK: previous._ray_casters[FDK]} if FDK in previous._ray_casters else {})

    @property
    def has_fdk(self) -> bool:
        return bool(self.volumes) and has_supported_orbit(self.scan)

    @cached_property
    def color_scales(self) -> dict[str, ColorScale]:
        """The full colour scale of each volume, and of FDK."""
        scales = {}
        for label, volume in self.volumes.items():
            if label == ATTENTION_LEVEL:
                scales[label] = ColorScale.from_values(label, volume, _COLORMAPS[label], low=None)
            else:
                scales[label] = ColorScale.from_values(f"{label}, 1/{self.scan.unit}", volume, _COLORMAPS[label])
        if scales:
            scales[FDK] = scales[ATTENUATION]
        return scales

    @property
    def line_integral_scale(self) -> ColorScale:
        return ColorScale("Line integral", 0, self.result.peak)

    def get_ray_caster(self, quantity: str) -> RayCaster:
        """Return the cached ray caster of a volume. FDK is reconstructed on first use."""
        if quantity not in self._ray_casters:
            if quantity == FDK:
                volume = torch.as_tensor(reconstruct_fdk(self.scan, self.grid, self.device).values, device=self.device)
            else:
                volume = self.volumes[quantity]
            self._ray_casters[quantity] = RayCaster(volume.contiguous())
        return self._ray_casters[quantity]

    def render_projection(self, camera: Geometry, quantity: str = ATTENUATION) -> Tensor:
        """Return (rows, columns) ideal line integrals of FDK if that is the `quantity`, or else of the result."""
        if quantity == FDK:
            return project_views(self.get_ray_caster(FDK).volume, self.grid, camera)[0]
        return self.result.field.render_preview(camera)[0]

    def render_image(self, camera: Geometry, settings: DisplaySettings) -> NDArray[np.uint8]:
        """Return the (rows, columns, 3) image of `camera`."""
        if settings.mode == "X-ray":
            colors = settings.color_scale.apply_colormap(self.render_projection(camera, settings.quantity))
            return np.ascontiguousarray((255 * colors).byte().cpu())
        hits = self._cast_rays(compute_detector_rays(camera, self.grid, self.device), settings)
        if settings.mode == "Surface":
            colors = (0.15 + 0.85 * hits.values[:, None]) * hits.values.new_tensor(_SURFACE_COLOR)
        else:
            colors = settings.color_scale.apply_colormap(hits.values)
        black_level = _SLICE_BLACK_LEVEL if settings.mode == "Slices" else 0
        pixels = ((black_level + (255 - black_level) * colors) * (hits.distances > 0)[:, None]).byte()
        row_count, column_count = camera.shape
        return np.ascontiguousarray(pixels.view(column_count, row_count, 3).transpose(0, 1).cpu())

    def pick_point(self, camera: Geometry, settings: DisplaySettings) -> PickedPoint | None:
        """Return the point that a one-pixel `camera` shows in a mode other than "X-ray", or None if there is none."""
        ray = compute_detector_rays(camera, self.grid, self.device)
        hit = self._cast_rays(ray, settings)
        if not hit.distances > 0:
            return None
        indices = (ray.origins + hit.distances * ray.directions)[0].cpu().numpy()
        value = settings.isovalue if settings.mode == "Surface" else float(hit.values)
        return PickedPoint(self.grid.positions(indices), value)

    def _cast_rays(self, rays: Rays, settings: DisplaySettings) -> RayHits:
        ray_caster = self.get_ray_caster(settings.quantity)
        if settings.mode == "Slices":
            return ray_caster.intersect_slices(rays, settings.slice_fractions)
        if settings.mode == "Surface":
            return ray_caster.intersect_isosurface(rays, settings.isovalue)
        return ray_caster.find_maximum(rays)

    def create_view_figure(self, view_index: int, scan: Scan | None = None, inches: float = 3.3) -> bytes:
        """Return a PNG of the measured and predicted line integrals of one view of `scan`, and their residual."""
        view = (self.scan if scan is None else scan)[[view_index]]
        geometry = view.geometry
        measured, predicted = view.projections[0], self.result.render_scan(geometry).projections[0]
        is_upside_down = geometry.row_steps[0] @ self.scan.geometry.orbit.axes[2] > 0
        if is_upside_down:
            measured, predicted = measured[::-1], predicted[::-1]
        residual = measured - predicted
        tiles = [
            Tile("Measured", measured, self.line_integral_scale),
            Tile("Predicted", predicted, self.line_integral_scale),
            Tile("Residual", residual, ColorScale.from_signed_values("Line integral", residual)),
        ]
        pixel_size = np.linalg.norm([geometry.row_steps[0], geometry.column_steps[0]], axis=1)
        return figures.plot_tiles(tiles, pixel_size, self.scan.unit, inches=inches)

    def create_sections(self) -> list[Section]:
        sections = [self._create_input_section()]
        if self.volumes:
            sections.append(self._create_slice_section())
        sections.append(self._create_residual_section())
        return sections

    def _create_input_section(self) -> Section:
        scan = self.scan
        metadata: dict[str, Any] = describe_geometry(scan.geometry)
        metadata |= {"unit": scan.unit, "noise_in_air": diagnostics.estimate_air_noise(scan)}
        if discrepancy := self.result.discrepancy:
            metadata |= {"beam_hardening": discrepancy.hardening, "scatter": discrepancy.scatter}
        return Section(
            "What was read and corrected",
            f"Lengths are in {scan.unit}.",
            metadata=metadata,
            notes=diagnostics.list_warnings(scan),
        )

    def _create_slice_section(self) -> Section:
        captions = {ATTENUATION: "Ours"}
        if self.has_fdk:
            captions[FDK] = FDK
        if UNCERTAINTY in self.volumes:
            captions[UNCERTAINTY] = UNCERTAINTY
        slice_figures = []
        for axis, orientation in ((2, "across the axis"), (1, "along the axis")):
            tiles = [
                Tile(f"{caption}, {orientation}", self._extract_central_slice(label, axis), self.color_scales[label])
                for label, caption in captions.items()
            ]
            slice_figures.append(figures.plot_tiles(tiles, self.grid.spacing, self.scan.unit))
        text = "Central slices of the object. FDK is the filtered back-projection of the same views."
        return Section("The result, beside the classical one", text, slice_figures)

    def _extract_central_slice(self, quantity: str, axis: int) -> Array:
        volume = self.get_ray_caster(quantity).volume
        return volume.select(axis, self.grid.shape[axis] // 2).T.flip(0).cpu().numpy()

    def _create_residual_section(self) -> Section:
        is_subsampled = len(self.held_out_scan.geometry) > _MAX_SCORED_VIEWS
        scan = diagnostics.sample_views(self.held_out_scan, _MAX_SCORED_VIEWS) if is_subsampled else self.held_out_scan
        predicted = self.result.render_scan(scan.geometry).projections
        squared_errors = (scan.projections - predicted) ** 2
        is_valid = np.isfinite(squared_errors)
        if not is_valid.any():
            raise UserError(f"the run's {len(scan.geometry)} held-out views have no valid pixel.")
        view_errors = np.sqrt(np.nansum(squared_errors, (1, 2)) / is_valid.sum((1, 2)).clip(1))
        metadata = {
            "RMS error": float(np.sqrt(np.nanmean(squared_errors))),
            "noise_in_air": diagnostics.estimate_air_noise(self.scan),
            "PSNR, dB": compute_psnr(predicted[is_valid], scan.projections[is_valid], self.result.peak),
        }

        has_separate_views = self.held_out_scan.geometry is not self.scan.geometry
        text = (
            f"These {'views' if has_separate_views else 'patches of each view'} were held out from training. "
            "An error near the noise level, with no structure in the residual, means that the result explains the "
            "data. The images show the view with the largest error."
        )
        # A view of `self.scan` is complete, and has the same index unless the views were subsampled.
        displayed_scan = scan if has_separate_views or is_subsampled else self.scan
        view_figure = self.create_view_figure(int(view_errors.argmax()), displayed_scan)
        error_curve = self._plot_view_errors(scan.geometry, view_errors)
        return Section("Residuals on held-out measurements", text, [view_figure, error_curve], metadata)

    def _plot_view_errors(self, geometry: Geometry, view_errors: Array) -> bytes:
        x_axis, y_axis, _ = self.scan.geometry.orbit.axes
        angles = np.degrees(np.arctan2(-geometry.normals @ y_axis, -geometry.normals @ x_axis)) % 360
        order = np.argsort(angles)
        return figures.plot_curves({"": (angles[order], view_errors[order])}, "Source angle, degrees", "RMS error")
