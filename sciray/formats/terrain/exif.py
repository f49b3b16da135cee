"""Positions and focal lengths from the EXIF and XMP tags of JPEG and TIFF images."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

_FULL_FRAME_DIAGONAL = 43.27
"""mm"""
_MILLIMETERS_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_THREE_TO_TWO_SENSORS = ("FC6310", "L1D-20c", "FC3411")
"""Phantom 4 Pro, Mavic 2 Pro and Air 2S. Their 35 mm equivalent describes the whole sensor, whatever the crop."""
_MAX_FOCAL_LENGTH_RATIO = 1.3
"""Between two estimates. A larger one means that the image was resized and its pixel-based tags were not updated."""


class FocalLength(NamedTuple):
    pixels: float
    evidence: str


class GpsPosition(NamedTuple):
    longitude: float
    """Degrees east."""
    latitude: float
    """Degrees north."""
    altitude: float
    """Metres."""


def read_position(file: Path) -> GpsPosition:
    """Return the position in the GPS tags. All its fields are NaN if a tag is missing."""
    tags = _read_tags(file)
    if not {"GPSLatitude", "GPSLongitude", "GPSAltitude"} <= set(tags):
        return GpsPosition(math.nan, math.nan, math.nan)
    altitude, is_below_sea_level = float(tags["GPSAltitude"]), tags.get("GPSAltitudeRef") in (1, b"\x01")
    longitude, latitude = _get_degrees(tags, "GPSLongitude"), _get_degrees(tags, "GPSLatitude")
    return GpsPosition(longitude, latitude, -altitude if is_below_sea_level else altitude)


def _get_degrees(tags: Mapping[str, Any], name: str) -> float:
    """Return the signed angle of a tag that holds degrees, minutes and seconds."""
    degrees = float(np.array(tags[name], float) @ (1, 1 / 60, 1 / 3600))
    return -degrees if tags.get(f"{name}Ref") in ("W", "S") else degrees


def read_focal_length(file: Path, shape: tuple[int, ...]) -> FocalLength | None:
    """Return the best estimate for an image of (rows, columns) `shape`, or None if its tags give none."""
    tags, long_side = _read_tags(file), max(shape[:2])
    nominal = _convert_equivalent_focal_length(tags, shape)
    estimates = []
    if calibrated_pixels := _get_xmp_number(tags, "CalibratedFocalLength"):
        original_width = 2 * _get_xmp_number(tags, "CalibratedOpticalCenterX") or long_side
        # The optical centre is within a few pixels of the middle, so a small difference is no resizing.
        factor = long_side / original_width if abs(long_side / original_width - 1) > 0.15 else 1
        estimates.append(FocalLength(calibrated_pixels * factor, "the XMP tag CalibratedFocalLength"))
    millimeters_per_unit = _MILLIMETERS_PER_RESOLUTION_UNIT.get(tags.get("FocalPlaneResolutionUnit", 2), math.nan)
    pixels = float(tags.get("FocalLength", 0)) * float(tags.get("FocalPlaneXResolution", 0)) / millimeters_per_unit
    if pixels > 0:
        original_side = max(tags.get("ExifImageWidth", 0), tags.get("ExifImageHeight", 0)) or long_side
        evidence = "the EXIF tags FocalLength and FocalPlaneXResolution"
        estimates.append(FocalLength(pixels * long_side / original_side, evidence))
    for estimate in estimates:
        if nominal is None or abs(math.log(estimate.pixels / nominal.pixels)) < math.log(_MAX_FOCAL_LENGTH_RATIO):
            return estimate
    return nominal


def _convert_equivalent_focal_length(tags: Mapping[str, Any], shape: tuple[int, ...]) -> FocalLength | None:
    if not (equivalent := tags.get("FocalLengthIn35mmFilm")):
        return None
    short_side, long_side = sorted(shape[:2])
    if str(tags.get("Model", "")).startswith(_THREE_TO_TWO_SENSORS):
        aspect_ratio = 3 / 2
    else:
        aspect_ratio = long_side / short_side if long_side < 1.6 * short_side else 4 / 3
    sensor_width = max(long_side, short_side * aspect_ratio)
    return FocalLength(
        equivalent / _FULL_FRAME_DIAGONAL * math.hypot(sensor_width, sensor_width / aspect_ratio),
        f"the EXIF tag FocalLengthIn35mmFilm of {equivalent} mm, which is rounded and may ignore a crop",
    )


def _get_xmp_number(tags: Mapping[str, Any], name: str) -> float:
    """Return the value of an attribute or an element, or 0."""
    match = re.search(rf":{name}\s*(?:=\s*[\"']|>)\s*\+?(\d+\.?\d*)".encode(), tags.get("xmp", b""))
    return float(match[1]) if match else 0.0


def _read_tags(file: Path) -> dict[str, Any]:
    """Return the main, EXIF and GPS tags by name, and the XMP packet as "xmp"."""
    if file.suffix.lower() not in (".jpg", ".jpeg", ".tif", ".tiff"):
        return {}
    try:
        with Image.open(file) as image:
            exif = image.getexif()
            tags = {
                ExifTags.TAGS.get(tag, ""): value
                for tag, value in (dict(exif) | exif.get_ifd(ExifTags.IFD.Exif)).items()
            }
            tags |= {ExifTags.GPSTAGS.get(tag, ""): value for tag, value in exif.get_ifd(ExifTags.IFD.GPSInfo).items()}
            return tags | {"xmp": image.info.get("xmp", b"")}
    except UnidentifiedImageError:  # Pillow does not open every type of TIFF, such as floating-point colour.
        return {}
