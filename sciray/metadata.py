"""Metadata of a measurement as plain names and numbers, for `sciray inspect` and the report."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sciray.nlos.capture import METERS_PER_PICOSECOND, Capture
from sciray.terrain.descent import Frames
from sciray.terrain.site import Site, compute_azimuth_elevation
from sciray.xray import diagnostics
from sciray.xray.coverage import compute_coverage, compute_source_distance
from sciray.xray.geometry import Geometry, dot

_LENGTH = "{length_unit}"
_UNITS = {
    "arc_degrees": "degrees",
    "detector_pixels": "pixels",
    "pixel_size": _LENGTH,
    "axis_offset_pixels": "pixels",
    "source_to_axis": _LENGTH,
    "source_to_detector": _LENGTH,
    "resolution_at_axis": _LENGTH,
    "field_of_view_diameter": _LENGTH,
    "field_of_view_height": _LENGTH,
    "covered_diameter": _LENGTH,
    "wall_size": "m",
    "bin_ps": "ps",
    "depths": "m",
    "focal_length_pixels": "pixels",
    "camera_heights": "m",
    "path_length": "m",
    "largest_tilt_degrees": "degrees",
    "radius": "m",
    "latitude_longitude": "degrees",
    "sun_azimuth_elevation": "degrees",
    "image_pixels": "pixels",
}
"""By the keys of `sciray inspect --json`. The other values have no unit."""
_LABELS = {
    "detector_pixels": "detector size",
    "bin_ps": "bin width",
    "latitude_longitude": "latitude, longitude",
    "sun_azimuth_elevation": "sun azimuth, elevation",
    "image_pixels": "image size",
    "white": "white level",
    "masked_share": "masked fraction",
}
"""By default a label is its key, less any unit at the end."""


def format_metadata(metadata: Mapping[str, Any], length_unit: str = "m", digits: int = 7) -> dict[str, str]:
    """Return each value as text with its unit, by a readable label. `length_unit` is that of a CT scan."""
    rows = {}
    for key, value in metadata.items():
        unit = _UNITS.get(key, "").format(length_unit=length_unit)
        label = _LABELS.get(key) or key.removesuffix(f"_{unit}").replace("_", " ")
        rows[label] = "none" if value is None else f"{format_value(value, digits)} {unit}".rstrip()
    return rows


def format_value(value: Any, digits: int = 7) -> str:
    """Return a scalar, or the comma-separated items of a sequence, with `digits` significant digits."""
    items = np.ravel(value).tolist()
    return ", ".join(f"{item:.{digits}g}" if isinstance(item, float) else str(item) for item in items)


def describe_geometry(geometry: Geometry) -> dict[str, Any]:
    """Return a CT scan's metadata. Lengths are in the scan's unit, and pairs are (rows, columns)."""
    _, _, arc_span = geometry.orbit.arc
    axis_offset = diagnostics.compute_axis_pixel(geometry) - (np.array(geometry.shape) - 1) / 2
    metadata = {
        "beam": "parallel" if geometry.parallel else "cone",
        "views": len(geometry),
        "arc_degrees": round(math.degrees(arc_span), 6),
        "rotation_axis": _round_vector(geometry.orbit.axes[2], 6),
        "detector_pixels": list(geometry.shape),
        "pixel_size": np.linalg.norm([geometry.row_steps[0], geometry.column_steps[0]], axis=1).tolist(),
        "axis_offset_pixels": _round_vector(axis_offset, 4),
    }
    if not geometry.parallel:
        metadata["source_to_axis"] = compute_source_distance(geometry)
        metadata["source_to_detector"] = float(dot(geometry.beams, geometry.normals).mean())
    radius, bottom, top = diagnostics.compute_field_of_view(geometry)
    metadata["resolution_at_axis"] = geometry.resolution
    metadata["field_of_view_diameter"] = 2 * radius
    metadata["field_of_view_height"] = top - bottom
    return metadata


def _round_vector(vector: np.ndarray, decimals: int) -> list[float]:
    return (vector.round(decimals) + 0).tolist()  # Adding 0 turns -0.0 into 0.0.


def describe_coverage(geometry: Geometry) -> dict[str, float]:
    """Return the fraction of the field of view through which every line is measured, and its largest central disc."""
    coverage = compute_coverage(geometry)
    return {"covered_fraction": round(coverage.complete_fraction, 3), "covered_diameter": 2 * coverage.complete_radius}


def describe_capture(capture: Capture) -> dict[str, Any]:
    """Return a transient capture's metadata. Lengths are in metres, and pairs on the wall are (rows, columns)."""
    wall = capture.wall
    return {
        "scan": "confocal" if wall.spot is None else "fixed spot at {:g}, {:g} m".format(*wall.spot),
        "wall_points": list(wall.shape),
        "wall_size": [float(np.ptp(wall.y)), float(np.ptp(wall.x))],
        "bins": capture.counts.shape[2],
        "bin_ps": capture.bin / METERS_PER_PICOSECOND,
        "depths": (capture.path_lengths[[0, -1]] / 2).tolist(),
        "peak_count": float(capture.counts.max()),
    }


def describe_frames(frames: Frames, site: Site | None) -> dict[str, Any]:
    """Return a descent's metadata. Lengths are in metres, and angles in degrees."""
    site, lens = site or Site(), frames.get_lens(0)
    heights = site.compute_heights(frames.positions)
    metadata: dict[str, Any] = {
        "frames": len(frames),
        "lens": "fisheye" if lens.fisheye else "pinhole",
        "focal_length_pixels": [lens.fx, lens.fy],
        "camera_heights": [float(heights.max()), float(heights.min())],
        "path_length": float(np.linalg.norm(np.diff(frames.positions, axis=0), axis=1).sum()),
        "largest_tilt_degrees": math.degrees(math.acos(np.clip(-frames.rotations[:, 2, 2].max(), -1, 1))),
        "body": site.body,
        "radius": site.radius,
    }
    if site.latitude is not None:
        metadata["latitude_longitude"] = [math.degrees(site.latitude), math.degrees(site.longitude)]
    if frames.suns is not None:
        metadata["sun_azimuth_elevation"] = [math.degrees(angle) for angle in compute_azimuth_elevation(frames.suns[0])]
    return metadata
