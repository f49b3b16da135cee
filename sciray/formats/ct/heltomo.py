"""The MATLAB structs of the HelTomo toolbox, in which the Helsinki Tomography Challenge 2022 published its sinograms.

The frame is ASTRA's, which HelTomo reconstructs in: the source starts on -y, and rotates anticlockwise about z.
"""

from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import mat_files, units
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.geometry import compute_rotation_matrices
from sciray.xray.raw_scan import RawScan

NAME = "HelTomo MAT"
OPTIONS = ("entry",)


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() == ".mat" and bool(_list_structs(path))


def _list_structs(path: Path) -> list[str]:
    """Return the names CtData, CtDataFull and CtDataLimited, as far as the file has them."""
    return sorted(name for name in mat_files.list_variables(path) if name.lower().startswith("ctdata"))


def read_record(path: Path, options: VendorOptions) -> RawScan:
    names = _list_structs(path)
    name = options.entry or names[0]
    if name not in names:
        raise UserError(f"`entry={name!r}` names none of its structs: {', '.join(names)}.")
    manifest = Manifest().with_used_files("projections", [path])
    manifest = manifest.with_unused_files("another struct", [f"{path}:{other}" for other in names if other != name])
    if len(names) > 1 and options.entry is None:
        manifest = manifest.with_inference("entry", name, f"the first of {len(names)} structs")

    struct = mat_files.read_variables(path, [name])[name]
    parameters, sinogram = struct["parameters"], np.asarray(struct["sinogram"], np.float32)
    degrees = np.ravel(parameters["angles"]).astype(float)
    # A 2-D sinogram is (views, columns), and a 3-D one (columns, views, rows).
    frames = sinogram.transpose(1, 2, 0) if sinogram.ndim == 3 else np.atleast_2d(sinogram)[:, None]
    if len(frames) != len(degrees):
        raise UserError(f"{name}.sinogram has shape {sinogram.shape}, but there are {len(degrees)} angles.")
    scale = units.get_millimeters_per_unit(parameters.get("distanceUnit", "mm"))
    # pixelSizePost includes the binning of the sinogram.
    pitch = float(parameters["pixelSizePost" if "pixelSizePost" in parameters else "pixelSize"])
    pitch *= units.get_millimeters_per_unit(parameters["pixelSizeUnit"]) if "pixelSizeUnit" in parameters else scale
    distances = None
    if parameters.get("geometryType", "cone").lower() != "parallel":
        distances = (
            scale * float(parameters["distanceSourceOrigin"]),
            scale * float(parameters["distanceSourceDetector"]),
        )
    geometry = build_turntable_geometry(-degrees, frames.shape[1:], (pitch, pitch), distances).with_view_angles(degrees)
    geometry = geometry.apply_transform(compute_rotation_matrices(np.eye(3)[2], -np.pi / 2))
    return RawScan(frames, geometry, image_type="line-integral", manifest=manifest)
