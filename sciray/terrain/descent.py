"""The record of a descent: images of the ground with their cameras."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sciray.errors import UserError
from sciray.manifest import Manifest
from sciray.sampling import select_evenly
from sciray.terrain.lens import Lens
from sciray.terrain.site import Array, Site

MIN_EMISSION_COSINE = 0.12
"""The cosine of the largest emission angle, 83 degrees, at which a view of the ground is used."""
_SAMPLES_PER_SIDE = 64
"""The approximate number of pixels along an image's longer side that statistics are computed from."""
_MAX_FOOTPRINT_RAYS = 8000
_INTERSECTION_STEP_COUNT = 6


@dataclass(frozen=True)
class Frames:
    """The cameras of F frames, in float64."""

    positions: Array
    """(F, 3) camera centres in metres."""
    rotations: Array
    """(F, 3, 3) rotations from the camera's axes (right, down, forward) to the site's."""
    lenses: Array
    """(F, 12). A row holds the fields of a `Lens`."""
    suns: Array | None
    """(F, 3) unit vectors towards the Sun."""

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, indices: Array) -> "Frames":
        suns = None if self.suns is None else self.suns[indices]
        return Frames(self.positions[indices], self.rotations[indices], self.lenses[indices], suns)

    def get_lens(self, frame_index: int) -> Lens:
        return Lens(*self.lenses[frame_index].tolist())

    def bin_pixels(self, factor: float) -> "Frames":
        """Return the cameras of images whose pixels are `factor` times as wide."""
        is_in_pixels = np.isin(Lens._fields, ("fx", "fy", "cx", "cy"))
        return replace(self, lenses=self.lenses / np.where(is_in_pixels, factor, 1))

    def apply_corrections(self, corrections: Array) -> "Frames":
        """Return the cameras after (F, 6) `corrections`: a rotation vector about the centre, then a translation."""
        from scipy.spatial.transform import Rotation

        rotations = Rotation.from_rotvec(corrections[:, :3]).as_matrix()
        return replace(self, positions=self.positions + corrections[:, 3:], rotations=rotations @ self.rotations)

    def project_points(self, points: Array) -> tuple[Array, Array]:
        """Return the (F, N) columns and rows of (N, 3) `points`."""
        camera_points = (points - self.positions[:, None]) @ self.rotations
        lenses = Lens(*self.lenses.T[..., None])
        return lenses.project_points(*np.moveaxis(camera_points, -1, 0))

    def compute_rays(self, frame_indices: Array, columns: Array, rows: Array) -> Array:
        """Return the (N, 3) unit vectors, in the site's frame, through N pixels."""
        lenses = Lens(*self.lenses[frame_indices].T)
        camera_rays = np.stack(lenses.compute_rays(columns, rows), -1)
        return np.einsum("nij,nj->ni", self.rotations[frame_indices], camera_rays)


class SampledRays(NamedTuple):
    frame_indices: Array
    """(N,)"""
    directions: Array
    """(N, 3) unit vectors in the site's frame."""


@dataclass(frozen=True)
class Descent:
    """Posed images of the ground, in metres east, north and up of a site."""

    images: Array
    """(F, rows, columns, 1 or 3) float32, proportional to radiance. NaN where masked, or outside a smaller frame."""
    frames: Frames
    site: Site
    names: tuple[str, ...]
    notes: tuple[str, ...] = ()
    """What the reader assumed or omitted, for the user."""
    manifest: Manifest = field(default_factory=Manifest, repr=False)

    def __post_init__(self) -> None:
        if len(self.frames) < 2 or not np.ptp(self.frames.positions, axis=0).any():
            position_count = len(np.unique(self.frames.positions, axis=0))
            raise UserError(
                f"heights need at least two frames from different positions, but the {len(self.frames)} frames have "
                f"{position_count}."
            )
        if not self.white_level > 0:
            raise UserError(
                f"the images are black or fully masked: their white level is {self.white_level:g}. In a mask, 0 "
                "means ignore."
            )
        if not (self.downward_rays.directions[:, 2] < -0.5).any():
            raise UserError(
                "no frame looks down: no ray is within 60 degrees of the nadir. A transform_matrix must map from the "
                "camera (x right, y up, z back) to a frame whose z is up."
            )

    def list_warnings(self) -> list[str]:
        """Return the notes, followed by the limits that missing metadata put on a result."""
        warnings = list(self.notes)
        if self.frames.suns is None:
            warnings.append(
                "there is no sun, so shading is not modelled: heights come from parallax alone, and the albedo "
                "includes the shading."
            )
        if self.site.latitude is None:
            warnings.append("there is no origin, so the DEM is in the poses' local metres, with no CRS.")
        if self.site.radius is None:
            warnings.append("there is no body, so the ground is assumed to be flat, with no curvature.")
        if self.site.height_datum == "ground":
            warnings.append(
                "the heights are above the ground, not above the body's sphere. `ground_height` gives the ground's "
                "elevation."
            )
        return warnings

    @cached_property
    def white_level(self) -> float:
        """The 99.9th percentile of a sample of the valid pixels."""
        values = self.images[:, :: self._sample_stride, :: self._sample_stride]
        values = values[np.isfinite(values)]
        return float(np.quantile(values, 0.999)) if values.size else 0.0

    @property
    def _sample_stride(self) -> int:
        return max(max(self.images.shape[1:3]) // _SAMPLES_PER_SIDE, 1)

    @cached_property
    def downward_rays(self) -> SampledRays:
        """The rays of a sample of the valid pixels that point at the ground."""
        stride = self._sample_stride
        frame_indices, rows, columns = np.nonzero(np.isfinite(self.images[:, ::stride, ::stride, 0]))
        directions = self.frames.compute_rays(frame_indices, columns * stride + 0.5, rows * stride + 0.5)
        is_downward = directions[:, 2] < -MIN_EMISSION_COSINE
        return SampledRays(frame_indices[is_downward], directions[is_downward])

    def compute_ground_sample_distances(self, points: Array) -> Array:
        """Return the (F, N) sides in metres of a pixel on level ground at (N, 3) `points`, or inf where not visible."""
        step = 1e-4 * float(np.ptp(self.frames.positions, axis=0).max())
        pixels, east_pixels, north_pixels = (
            np.array(self.frames.project_points(points + offset)) for offset in ((0, 0, 0), (step, 0, 0), (0, step, 0))
        )
        east_step, north_step = east_pixels - pixels, north_pixels - pixels
        pixel_areas = np.abs(east_step[0] * north_step[1] - east_step[1] * north_step[0])

        columns, rows = np.floor(pixels).astype(int)
        row_count, column_count = self.images.shape[1:3]
        is_visible = (columns >= 0) & (columns < column_count) & (rows >= 0) & (rows < row_count)
        frame_indices = np.arange(len(self.frames))[:, None]
        is_visible &= np.isfinite(self.images[frame_indices, rows * is_visible, columns * is_visible, 0])
        to_cameras = self.frames.positions[:, None] - points
        vertical_distances = (to_cameras * self.site.compute_vertical(points)).sum(-1)
        is_visible &= vertical_distances > MIN_EMISSION_COSINE * np.linalg.norm(to_cameras, axis=-1)
        return np.where(is_visible, step / np.sqrt(pixel_areas + 1e-300), np.inf)

    def compute_footprint(self, height: float) -> Array:
        """Return (N, 3) points that are visible in at least two frames, at `height` above the sphere."""
        site, rays = self.site, self.downward_rays
        indices = select_evenly(len(rays.directions), _MAX_FOOTPRINT_RAYS, mode="stride")
        origins, directions = self.frames.positions[rays.frame_indices[indices]], rays.directions[indices]
        points = origins.copy()
        # Newton's method for the intersection with the sphere.
        for _ in range(_INTERSECTION_STEP_COUNT):
            cosines = np.maximum(-(directions * site.compute_vertical(points)).sum(1), MIN_EMISSION_COSINE / 2)
            points += directions * ((site.compute_heights(points) - height) / cosines)[:, None]
        has_converged = np.abs(site.compute_heights(points) - height) < 0.01 * (site.compute_heights(origins) - height)
        points = points[has_converged]
        return points[np.isfinite(self.compute_ground_sample_distances(points)).sum(0) >= 2]
