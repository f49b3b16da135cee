"""Nikon's .xtekct, with its TIFFs and its lists of angles. The frame is that of the Core Imaging Library's reader."""

import math
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import text, units
from sciray.formats.ct import series
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.geometry import Geometry, compute_rotation_matrices
from sciray.xray.grid import Array
from sciray.xray.raw_scan import RawScan

NAME = "Nikon"
OPTIONS = ("angle_source",)
_TO_SCANNER_FRAME = np.array([[0, -1, 0], [-1, 0, 0], [0, 0, 1]], float)
"""From a turntable's frame to one with the source on -y and columns that run towards -x."""


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() == ".xtekct"


def read_record(path: Path, options: VendorOptions) -> RawScan:
    header = text.Header(path)
    view_count, name = header.get_count("Projections"), header.get_text("Name", path.stem)
    shape = header.get_count("DetectorPixelsY"), header.get_count("DetectorPixelsX")
    degrees, manifest = _read_degrees(header, name, view_count, options)
    subdirectory_name = header.get_text("InputFolderName", "").replace("\\", "/").rstrip("/").rpartition("/")[2]
    directory = series.find_child(path.parent, subdirectory_name) or path.parent
    frames = series.NumberedImages(path, directory, name, view_count, shape, max_extra_count=1)
    return RawScan(
        frames,
        _build_geometry(header, degrees, shape),
        air_level=header.get_number("WhiteLevel", 0) or None,
        image_type="counts",
        manifest=frames.record_files(manifest),
    )


def _build_geometry(header: text.Header, degrees: Array, shape: tuple[int, int]) -> Geometry:
    """Return the views in the frame of the sample, in mm, with the offset, the roll and the tilt of its axis."""
    pitch = header.get_number("DetectorPixelSizeY"), header.get_number("DetectorPixelSizeX")
    distances = header.get_number("SrcToObject"), header.get_number("SrcToDetector")
    offset = header.get_number("DetectorOffsetY", 0), header.get_number("DetectorOffsetX", 0)
    unrotated = build_turntable_geometry(np.zeros(len(degrees)), shape, pitch, distances, offset)
    unrotated = unrotated.apply_transform(_TO_SCANNER_FRAME)

    # Older files give the axis position on the detector, and newer ones at the object.
    top, bottom = header.get_number("CentreOfRotationTop", 0), header.get_number("CentreOfRotationBottom", 0)
    axis_offset = header.get_number("ObjectOffsetX", (top + bottom) / 2 * distances[0] / distances[1])
    roll = math.radians(header.get_number("ObjectRoll", -math.degrees(math.atan2(top - bottom, shape[0] * pitch[0]))))
    tilt = math.radians(header.get_number("ObjectTilt", 0))
    x_axis, y_axis, z_axis = np.eye(3)
    axis_rotation = compute_rotation_matrices(x_axis, -tilt) @ compute_rotation_matrices(y_axis, roll)
    rotations = compute_rotation_matrices(z_axis, np.radians(degrees - 180)) @ axis_rotation.T
    geometry = unrotated.apply_transform(rotations, rotations @ [axis_offset, 0, 0]).with_view_angles(degrees)
    return geometry.apply_transform(np.eye(3) * units.get_millimeters_per_unit(header.get_text("Units", "mm")))


def _read_degrees(header: text.Header, name: str, view_count: int, options: VendorOptions) -> tuple[Array, Manifest]:
    """Return the (views,) angles, as measured if the scanner listed them, in the direction of AngularStep."""
    file_names = [f"{stem}{suffix}" for suffix in (".ang", "_ctdata.txt") for stem in (name, header.path.stem, "")]
    candidates = (series.find_child(header.path.parent, file_name) for file_name in file_names)
    file, manifest = options.select_angle_file(next(filter(None, candidates), None), f"{name}.ang or _ctdata.txt")
    if file is None:
        return header.get_number("InitialAngle", 0) + header.get_number("AngularStep") * np.arange(view_count), manifest
    listed = text.read_number_rows(file, 2)[:, 1]
    if not view_count <= len(listed) <= view_count + 1:
        raise UserError(
            f"{file} lists {len(listed)} angles, but {header.path.name} has {view_count} views. "
            "Correct it, or set `angle_source='nominal'`."
        )
    listed, step = listed[:view_count], header.get_number("AngularStep", 0) or 1
    # Sines compare the directions across the wrap at 360 degrees.
    is_reversed = np.sin(np.radians(np.diff(listed))).sum() * math.sin(math.radians(step)) < 0
    if not is_reversed and file.suffix.lower() != ".ang":
        return listed, manifest
    # A .ang file holds the stage's own coordinate, which counts down from an origin of its own.
    initial_angle = header.get_number("InitialAngle", 0)
    degrees = initial_angle + (-1 if is_reversed else 1) * (listed - listed[0])
    evidence = f"{file.name} is taken from InitialAngle={initial_angle:g}, in the direction of AngularStep={step:g}"
    return degrees, manifest.with_inference("angle_source", "measured", evidence)
