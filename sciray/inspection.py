"""What `sciray inspect` reports on each kind of input. Only the full check of a CT scan imports torch."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError, check_ranges
from sciray.formats.nlos.options import CaptureOptions
from sciray.manifest import Manifest
from sciray.metadata import describe_capture, describe_coverage, describe_frames, describe_geometry
from sciray.nlos.preprocessing import preprocess_capture
from sciray.reading.captures import read_capture
from sciray.reading.descents import DescentOptions, load_descent, open_descent
from sciray.reading.scans import ScanOptions, open_scan
from sciray.sampling import select_evenly
from sciray.xray import diagnostics
from sciray.xray.preparation import prepare_scan, preview_scan
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan

_PREVIEW_IMAGE_COUNT = 4
_MAX_READ_PIXEL_COUNT = 2**26
"""As many as can be read in about a second."""
_MAX_PREVIEW_PIXEL_COUNT = 2**22
_MAX_CHECKED_PIXEL_COUNT = 2**25
_MAX_VIEW_COUNT = 96
_MIN_CALIBRATION_VIEW_COUNT = 24
_MAX_PREVIEW_WALL_SIDE = 128


@dataclass(frozen=True)
class Inspection:
    manifest: Manifest
    metadata: dict[str, Any]
    """By the keys of `sciray inspect --json`."""
    notes: list[str]
    images: dict[str, np.ndarray] = field(default_factory=dict)
    """The (rows, columns) images of the preview, by their captions."""
    white_level: float = 1.0
    length_unit: str = "m"
    error: str | None = None
    """Why a scan's images could not be converted or failed the check. Its geometry is reported all the same."""


def inspect_scan(path: Path, options: ScanOptions, *, check_consistency: bool = False) -> Inspection:
    """Inspect a subset of the views, or with `check_consistency` calibrate and check all of them."""
    _, _, raw_scan = open_scan(path, options)
    check_ranges(binning=(options.binning, 1, min(raw_scan.geometry.shape)))
    metadata = describe_geometry(raw_scan.geometry) | describe_coverage(raw_scan.geometry)
    metadata["unit"] = raw_scan.unit
    metadata["test_views"] = len(raw_scan.held_out.geometry) if raw_scan.held_out else 0
    try:
        if check_consistency:
            view_indices = np.arange(len(raw_scan.frames))
            scan = prepare_scan(raw_scan, options, _MAX_CHECKED_PIXEL_COUNT)
        else:
            view_indices = _select_views(raw_scan)
            scan = _read_views(raw_scan, view_indices, options)
    except UserError as error:
        notes = list(raw_scan.notes)
        return Inspection(raw_scan.manifest, metadata, notes, length_unit=raw_scan.unit, error=str(error))

    metadata["values"] = _describe_image_type(raw_scan, scan, options.image_type)
    metadata["views_read"] = len(view_indices)
    metadata["peak_line_integral"] = scan.peak
    metadata["noise_in_air"] = diagnostics.estimate_air_noise(scan)
    if check_consistency:
        metadata |= describe_coverage(scan.geometry)
    notes = diagnostics.list_warnings(scan, None if check_consistency else raw_scan.geometry)
    if not options.binning:  # The binning was only for this inspection.
        notes = [note for note in notes if "was binned" not in note]
    images = _select_preview_images(scan, raw_scan.get_view_numbers()[view_indices])
    return Inspection(scan.manifest, metadata, notes, images, scan.peak or 1, raw_scan.unit)


def _select_views(raw_scan: RawScan) -> np.ndarray:
    """Return the indices of as many evenly spaced views as can be read in about a second."""
    affordable_count = max(_MAX_READ_PIXEL_COUNT // math.prod(raw_scan.geometry.shape), _PREVIEW_IMAGE_COUNT)
    return select_evenly(len(raw_scan.frames), min(affordable_count, _MAX_VIEW_COUNT))


def _read_views(raw_scan: RawScan, view_indices: np.ndarray, options: ScanOptions) -> Scan:
    can_calibrate = len(view_indices) >= min(len(raw_scan.frames), _MIN_CALIBRATION_VIEW_COUNT)
    options = replace(options, calibrate=options.calibrate and can_calibrate, suppress_rings=False)
    return preview_scan(raw_scan.select_views(view_indices), options, _MAX_PREVIEW_PIXEL_COUNT)


def _describe_image_type(raw_scan: RawScan, scan: Scan, stated_type: str | None) -> str:
    inferred = {inference.parameter: inference.value for inference in scan.manifest.inferences}
    image_type = stated_type or inferred.get("image_type") or raw_scan.resolve_image_type()
    return "line integrals" if image_type == "line-integral" else image_type


def _select_preview_images(scan: Scan, view_numbers: np.ndarray) -> dict[str, np.ndarray]:
    """`view_numbers` are those of the views that were read, of which `scan` may have excluded some."""
    view_count = len(scan.geometry)
    if view_count < len(view_numbers):
        captions = [f"{index + 1} of {view_count} kept views" for index in range(view_count)]
    else:
        captions = [f"view {number}" for number in view_numbers]
    indices = select_evenly(view_count, _PREVIEW_IMAGE_COUNT, mode="periodic")
    return {captions[index]: scan.projections[index] for index in indices}


def inspect_capture(path: Path, options: CaptureOptions) -> Inspection:
    """The preview shows the counts of four consecutive depth ranges."""
    capture = read_capture(path, options)
    binning = max(max(capture.wall.shape) // _MAX_PREVIEW_WALL_SIDE, 1)
    transient = preprocess_capture(capture.bin_histograms(binning, 1))
    depth_ranges = np.array_split(transient.path_lengths / 2, _PREVIEW_IMAGE_COUNT)
    range_counts = np.array_split(transient.counts, _PREVIEW_IMAGE_COUNT, axis=2)
    images = {
        f"{depths[0]:.2f} to {depths[-1]:.2f} m": counts.sum(2)
        for depths, counts in zip(depth_ranges, range_counts, strict=True)
    }
    white_level = max(float(image.max()) for image in images.values())
    return Inspection(capture.manifest, describe_capture(capture), list(transient.notes), images, white_level)


def inspect_descent(path: Path, options: DescentOptions) -> Inspection:
    """Only the frames of the preview are read."""
    _, _, posed_images = open_descent(path, options)
    if len(posed_images.names) == 1:
        image = posed_images.read_image(0).mean(2)
        metadata = describe_frames(posed_images.frames, posed_images.site)
        notes = [*posed_images.notes, "heights need at least two frames."]
        return Inspection(posed_images.manifest, metadata, notes, {"frame 0": image}, np.nanmax(image))
    subset = load_descent(posed_images, _PREVIEW_IMAGE_COUNT)
    metadata = describe_frames(posed_images.frames, subset.site)
    metadata["image_pixels"] = list(subset.images.shape[1:3])
    metadata["channels"] = subset.images.shape[3]
    metadata["white"] = subset.white_level
    metadata["masked_share"] = round(float(np.isnan(subset.images[:, ::4, ::4]).mean()), 4)
    notes = replace(subset, notes=posed_images.notes).list_warnings()
    images = {name: image.mean(2) for name, image in zip(subset.names, subset.images, strict=True)}
    return Inspection(posed_images.manifest, metadata, notes, images, subset.white_level)
