"""The .log of Bruker's SkyScan scanners, with its images, which the scanner has flat-field corrected."""

from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import text
from sciray.formats.ct.series import NumberedImages
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.raw_scan import RawScan

NAME = "Bruker SkyScan"
OPTIONS = ("rotation_direction",)


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() == ".log" and "objecttosource" in text.read_signature(path)


def read_record(path: Path, options: VendorOptions) -> RawScan:
    header = text.Header(path)
    if (trajectory := header.get_text("Scanning Trajectory", "round")).lower() != "round":
        raise UserError(f"the trajectory is {trajectory}. Only round SkyScan scans are read.")
    view_count = header.get_count("Number Of Files")
    shape = header.get_count("Number Of Rows"), header.get_count("Number Of Columns")
    source_to_axis = header.get_number("Object to Source (mm)")
    source_to_detector = header.get_number("Camera to Source (mm)")
    # The camera's own pixel size excludes its binning and its optics.
    pitch = header.get_number("Image Pixel Size (um)") / 1000 * source_to_detector / (source_to_axis or 1)
    # TIGRE and LEAP ignore Rotation Direction, and Tomviz found their direction on a real scan whose log says CC.
    evidence = "the direction that TIGRE and LEAP take for either value of Rotation Direction"
    sign, manifest = options.resolve_rotation_sign("clockwise", evidence, Manifest())
    # The header counts lines from the bottom.
    middle_row = (shape[0] - 1) / 2
    vertical_offset = (middle_row - header.get_number("Optical Axis (line)", middle_row)) * pitch
    degrees = header.get_number("Rotation Step (deg)") * np.arange(view_count)
    geometry = build_turntable_geometry(
        sign * degrees, shape, (pitch, pitch), (source_to_axis, source_to_detector), (vertical_offset, 0)
    )
    notes = []
    if (scan_count := header.get_number("Number of connected scans", 1)) > 1:
        notes.append(f"this is one of {scan_count:g} connected scans. Each is reconstructed on its own.")
    frames = NumberedImages(path, path.parent, header.get_text("Filename Prefix", path.stem), view_count, shape)
    return RawScan(
        frames,
        geometry.with_view_angles(degrees),
        air_level=header.get_number("Reference Intensity", 0) or None,
        image_type="counts",
        notes=tuple(notes),
        manifest=frames.record_files(manifest),
    )
