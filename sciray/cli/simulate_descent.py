"""`sciray simulate descent`: descent images with a ground-truth DEM."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from sciray.cli.output import OutputCommand
from sciray.errors import UserError, check_ranges
from sciray.formats.terrain import geotiff, posed_images, projections, transforms
from sciray.manifest import Manifest
from sciray.options import reject_options
from sciray.terrain.descent import Descent, Frames
from sciray.terrain.site import BODIES, Site, compute_direction

if TYPE_CHECKING:
    from sciray.terrain.terrain import Terrain

TRUTH_FILE_NAME = "truth.tif"
_MAX_TRUTH_SIDE = 512
_MEDIAN_COUNT = 8000
"""The value of a pixel of median brightness in the 16-bit images."""


@dataclass(kw_only=True)
class SimulateDescent(OutputCommand):
    """Simulate a descent to the centre of a DEM, or to synthetic cratered terrain.

    Writes transforms.json, linear 16-bit images with their masks, and truth.tif.
    """

    dem: Path | None = None
    """A georeferenced DEM, which also sets the body and the site. The albedo is synthetic."""
    body: Literal["moon", "mars", "mercury"] | None = None
    """The body of the synthetic terrain. The default is moon."""
    latitude: float | None = None
    """Latitude of the synthetic terrain in degrees. The default is 20."""
    longitude: float | None = None
    """Longitude of the synthetic terrain in degrees east. The default is 30."""
    frames: int = 30
    """Number of images."""
    pixels: int = 640
    """Number of pixels along a side of an image."""
    lens: Literal["fisheye", "pinhole"] = "fisheye"
    """Lens model. The fisheye is equidistant."""
    field_of_view: float | None = None
    """Field of view in degrees, from side to side. The default is 150 for a fisheye and 90 for a pinhole."""
    top: float | None = None
    """Altitude of the first frame in metres. The default is 4000, or what the DEM's size allows."""
    bottom: float | None = None
    """Altitude of the last frame in metres. The default is a quarter of the first."""
    drift: float = 0.0
    """Eastward distance flown during the descent, in metres."""
    wobble: float = 0.0
    """RMS attitude variation about each axis, in degrees."""
    sun_azimuth: float = 110.0
    """Azimuth of the Sun in degrees, clockwise from north."""
    sun_elevation: float = 25.0
    """Elevation of the Sun in degrees."""
    exposure: float = 0.0
    """RMS change of the gain from frame to frame. 0.1 is 10%."""
    photons: float = 5000.0
    """Photon count of a typical pixel. 0 gives no noise."""
    pose_error: float = 0.0
    """RMS error of the poses that are written: degrees about each axis, and the same angle in position."""
    seed: int = 0
    """Seed of the terrain and the noise."""

    def execute_command(self) -> None:
        from sciray.exports import dem

        self._check_options()
        image_names = [f"{index:03d}{suffix}.png" for index in range(self.frames) for suffix in ("", "-mask")]
        self.check_output_paths(transforms.NAME, TRUTH_FILE_NAME, *image_names)
        descent, terrain = self.simulate_descent()
        if self.dem is not None:
            self.report_inputs(Manifest("DEM", str(self.dem)))
        truth_grid = replace(self.build_truth_grid(terrain), crs=projections.create_site_crs(terrain.site))
        with self.stage_results() as directory:
            transforms.write_descent(directory, descent)
            dem.write_terrain_layers(terrain, truth_grid, {"dem": directory / TRUTH_FILE_NAME})
        print(f"{self.output_dir}: {self.frames} frames of {self.pixels}x{self.pixels}, and {TRUTH_FILE_NAME}")

    def build_truth_grid(self, terrain: "Terrain") -> geotiff.MapGrid:
        """Return a grid on the site's map that extends about half as far as the first frame's footprint."""
        half_extent, side = 0.45 * terrain.height_map.grid.radius, min(_MAX_TRUTH_SIDE, self.pixels)
        pixel_size = 2 * half_extent / side
        return geotiff.MapGrid((side, side), (pixel_size, 0, -half_extent, 0, -pixel_size, half_extent), None)

    def simulate_descent(self) -> tuple[Descent, "Terrain"]:
        """Return the descent as it is written, with its pose errors, and the true terrain."""
        from sciray.kernels.bridge import get_default_device
        from sciray.terrain import simulate

        field_of_view = math.radians(self._field_of_view_degrees)
        radius_per_altitude = 1.15 * min(math.tan(field_of_view / 2), 5)  # Of a frame's footprint, with a margin.
        site, max_radius = (self._build_site(), math.inf) if self.dem is None else _read_site(self.dem)
        top, bottom = self._get_altitudes(4000 if self.dem is None else max_radius / radius_per_altitude)
        lens = simulate.create_ideal_lens(self.pixels, field_of_view, fisheye=self.lens == "fisheye")
        grid = simulate.plan_simulation_grid(min(radius_per_altitude * top + abs(self.drift), max_radius), bottom, lens)
        if self.dem is None:
            height_map = simulate.generate_cratered_height_map(grid, site, top, self.seed, get_default_device())
        else:
            sample_heights = partial(geotiff.sample_heights, self.dem, site)
            height_map = simulate.create_height_map_from_dem(grid, site, sample_heights, get_default_device())

        sun = compute_direction(math.radians(self.sun_azimuth), math.radians(self.sun_elevation))
        altitudes = np.geomspace(top, bottom, self.frames)
        frames = simulate.generate_trajectory(altitudes, lens, sun, self.drift, math.radians(self.wobble), self.seed)
        gains = np.random.default_rng(self.seed + 1).lognormal(0, self.exposure, self.frames)
        terrain = simulate.create_textured_terrain(height_map, site, sun, gains, top, self.seed)
        images = simulate.render_images(terrain, frames, self.pixels, self.photons, self.seed)
        names = tuple(f"{index:03d}.png" for index in range(self.frames))
        return Descent(images * _MEDIAN_COUNT, self._add_pose_errors(frames), site, names), terrain

    @property
    def _field_of_view_degrees(self) -> float:
        if self.field_of_view is not None:
            return self.field_of_view
        return 150 if self.lens == "fisheye" else 90

    def _build_site(self) -> Site:
        body = self.body or "moon"
        latitude = math.radians(20.0 if self.latitude is None else self.latitude)
        longitude = math.radians(30.0 if self.longitude is None else self.longitude)
        return Site(body, BODIES[body].radius, latitude, math.remainder(longitude, math.tau))

    def _get_altitudes(self, default_top: float) -> tuple[float, float]:
        """Return those of the first and the last frame, in metres."""
        top = default_top if self.top is None else self.top
        bottom = top / 4 if self.bottom is None else self.bottom
        if not 0 < top < 1e6:
            raise UserError(f"--top must be positive and under 1e6 m, not {top:g}.")
        check_ranges(bottom=(bottom, top / 100, top))
        return top, bottom

    def _add_pose_errors(self, frames: Frames) -> Frames:
        """Each frame gets a rotation vector, and a translation that subtends the same angle from the ground."""
        errors = np.random.default_rng(self.seed + 2).normal(0, math.radians(self.pose_error), (self.frames, 6))
        errors[:, 3:] *= frames.positions[:, 2:]
        return frames.apply_corrections(errors)

    def _check_options(self) -> None:
        if self.dem is not None:
            reject_options(self, ["body", "latitude", "longitude"], "with --dem, which sets the site")
        check_ranges(
            latitude=(self.latitude, -90, 90),
            longitude=(self.longitude, -360, 360),
            frames=(self.frames, 2, posed_images.MAX_FRAMES),
            pixels=(self.pixels, 32, int(math.sqrt(posed_images.MAX_PIXELS / max(self.frames, 1)))),
            field_of_view=(self.field_of_view, 10, 170),
            sun_azimuth=(self.sun_azimuth, -360, 360),
            sun_elevation=(self.sun_elevation, 1, 90),
            drift=(self.drift, -1e6, 1e6),
            wobble=(self.wobble, 0, 30),
            exposure=(self.exposure, 0, 0.5),
            photons=(self.photons, 0, 1e9),
            pose_error=(self.pose_error, 0, 10),
            seed=(self.seed, 0, 2**32),
        )


def _read_site(dem_path: Path) -> tuple[Site, float]:
    """Return the site at the DEM's centre, and the radius in metres that the DEM covers about it."""
    site, radius = geotiff.read_center_site(dem_path)
    height = float(geotiff.sample_heights(dem_path, site, np.zeros(1), np.zeros(1))[0])
    if math.isnan(height):
        raise UserError(f"{dem_path} has no height at its centre, where the descent ends.")
    return replace(site, height=height), radius
