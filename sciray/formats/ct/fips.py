"""The open data of the Finnish Inverse Problems Society: a .txt of parameters, and raw TIFFs with no flat fields."""

from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import text, units
from sciray.formats.ct.options import ScanOptions
from sciray.formats.ct.series import NumberedImages
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.manifest import Manifest
from sciray.xray.raw_scan import RawScan

NAME = "FIPS"
OPTIONS = ()


def is_recognized(path: Path) -> bool:
    if path.suffix.lower() != ".txt":
        return False
    signature = text.read_signature(path)
    return "angleinterval" in signature and "numberimages" in signature


def read_record(path: Path, options: ScanOptions) -> RawScan:
    header = text.Header(path)
    view_count, step = header.get_count("NumberImages"), header.get_number("AngleInterval")
    degrees = header.get_number("AngleFirst", 0) + step * np.arange(view_count)
    last_angle = header.get_number("AngleLast", degrees[-1])
    if abs(last_angle - degrees[-1]) > 1.5 * abs(step):
        raise UserError(
            f"its {view_count} images end at {degrees[-1]:g} degrees, but AngleLast is {last_angle:g}. "
            "Correct NumberImages, AngleInterval or AngleLast."
        )
    pitch = header.get_number("PixelSize") * units.get_millimeters_per_unit(header.get_text("PixelSizeUnit", "mm"))
    distances = None
    if header.get_text("GeometryType", "cone").lower() != "parallel":
        scale = units.get_millimeters_per_unit(header.get_text("DistanceUnit", "mm"))
        source_to_axis = scale * header.get_number("DistanceSourceOrigin")
        distances = source_to_axis, scale * header.get_number("DistanceSourceDetector")
    frames = NumberedImages(path, path.parent, header.get_text("ProjectName", path.stem), view_count)
    geometry = build_turntable_geometry(-degrees, frames[0].shape, (pitch, pitch), distances)
    return RawScan(frames, geometry, manifest=frames.record_files(Manifest()))
