"""The .pca of Waygate's (formerly GE's) phoenix scanners, with its flat-field corrected TIFFs.

There is no public specification. The keys and signs are those of Tomviz's reader.
"""

import math
import re
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import text
from sciray.formats.ct import series
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array
from sciray.xray.raw_scan import RawScan

NAME = "Waygate phoenix"
OPTIONS = ("rotation_direction", "angle_source")
_MAX_TILT = 1.0
"""Degrees. A larger one is a planar CT scan, not a calibration value."""


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() == ".pca"


def read_record(path: Path, options: VendorOptions) -> RawScan:
    geometry_section, ct_section, image_section = (text.Header(path, name) for name in ("Geometry", "CT", "Image"))
    if text.Header(path, "Trajectory").get_number("Active", 0):
        raise UserError("[Trajectory] Active is set, but only circular phoenix scans are read.")
    if abs(tilt := geometry_section.get_number("Tilt", 0)) > _MAX_TILT:
        raise UserError(f"Tilt is {tilt:g} degrees, but only scans with a tilt of up to {_MAX_TILT:g} are read.")
    view_count = ct_section.get_count("NumberImages")
    shape = image_section.get_count("DimY"), image_section.get_count("DimX")
    degrees, manifest = _read_degrees(path, ct_section.get_number("RotationSector", 360), view_count, options)
    sign, manifest = options.resolve_rotation_sign("clockwise", "the convention of Tomviz's phoenix reader", manifest)
    frames = series.NumberedImages(path, path.parent, path.stem, view_count, shape, max_extra_count=1)
    return RawScan(
        frames,
        _build_geometry(geometry_section, sign * degrees, shape).with_view_angles(degrees),
        air_level=image_section.get_number("FreeRay", 0) or None,
        image_type="counts",
        notes=tuple(
            f"{name} is {angle:g} degrees, and is not applied: its sign is undocumented."
            for name in ("DetectorRot", "Tilt")
            if (angle := geometry_section.get_number(name, 0))
        ),
        manifest=frames.record_files(manifest),
    )


def _build_geometry(section: text.Header, degrees: Array, shape: tuple[int, int]) -> Geometry:
    """`section` is [Geometry], and `degrees` are anticlockwise."""
    source_to_axis, source_to_detector = section.get_number("FOD"), section.get_number("FDD")
    # [Detector] PixelsizeX excludes the binning in hardware and in software.
    voxel_width = section.get_number("VoxelSizeX")
    width = voxel_width * source_to_detector / (source_to_axis or 1)
    height = width * section.get_number("VoxelSizeY", voxel_width) / (voxel_width or 1)
    middle_row, middle_column = (np.array(shape) - 1) / 2
    axis_column = section.get_number("cx", middle_column) + section.get_number("CalibValue", 0)
    offset = (section.get_number("cy", middle_row) - middle_row) * height, (middle_column - axis_column) * width
    return build_turntable_geometry(degrees, shape, (height, width), (source_to_axis, source_to_detector), offset)


def _read_degrees(path: Path, sector: float, view_count: int, options: VendorOptions) -> tuple[Array, Manifest]:
    """Return the angles of the .pcp table beside `path`, or else those that divide `sector` evenly."""
    table = series.find_child(path.parent, f"{path.stem}.pcp")
    table, manifest = options.select_angle_file(table, f"{path.stem}.pcp")
    if table is None:
        return sector / view_count * np.arange(view_count), manifest
    # Cells may be empty or hold spaces, so spaces separate them only in a line that has no other separator.
    rows = [
        re.split(r"[\t;]" if re.search(r"[\t;]", line) else r" +", line.replace('"', "").strip(" "))
        for line in text.read_lines(table)
    ]
    title_rows = ([text.normalize_name(cell) for cell in row] for row in rows)
    titles = next((row for row in title_rows if "imgnr" in row and "rotpos" in row), None)
    if titles is None:
        raise UserError(f"{table} has no columns ImgNr and RotPos. Set `angle_source='nominal'`.")
    number_index, angle_index = titles.index("imgnr"), titles.index("rotpos")
    rows = [row for row in rows if len(row) > max(number_index, angle_index)]
    # An image that was taken again, after an interruption, has a later line.
    angles = {text.parse_number(row[number_index]): text.parse_number(row[angle_index]) for row in rows}
    degrees = np.array([angles.get(number, math.nan) for number in range(1, view_count + 1)])
    if not np.isfinite(degrees).all():
        number = np.flatnonzero(~np.isfinite(degrees))[0] + 1
        raise UserError(f"{table} has no RotPos for image {number} of {view_count}. Set `angle_source='nominal'`.")
    return degrees, manifest
