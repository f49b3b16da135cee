"""Zeiss Xradia's .txrm: an OLE compound file with the images, their reference and the geometry.

There is no public specification. The streams and the frame are those of the Core Imaging Library's reader, with the
source on -y at 0 degrees. The sign of `CenterShift` is that of mbirtorch's reader.
"""

import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.geometry import Geometry, compute_rotation_matrices
from sciray.xray.grid import Array
from sciray.xray.raw_scan import Frames, LazyFrames, RawScan

NAME = "Zeiss TXRM"
OPTIONS = ("rotation_direction", "view_shifts")
_SAMPLE_TYPES = {3: "u1", 5: "<u2", 10: "<f4"}
"""NumPy types by the value of a `DataType` stream."""
_CONE_BEAM = 1
"""The value of `ImageInfo/XrayGeometry` on a Versa. An Ultra's zone plate images a parallel beam."""
_IMAGES_PER_STORAGE = 100


class _Streams:
    """The streams of an OLE file, which stays open for as long as this object is in use."""

    def __init__(self, path: Path) -> None:
        import olefile

        if not olefile.isOleFile(str(path)):
            raise UserError(f"{path} is damaged or truncated, or is not an OLE compound file.")
        self._path, self._lock = path, threading.Lock()
        file = path.open("rb")
        weakref.finalize(self, file.close)
        try:
            self._ole = olefile.OleFileIO(file)
        except OSError as error:
            raise UserError(f"{path} is damaged or truncated: {error}") from None

    def __contains__(self, name: str) -> bool:
        return bool(self._ole.exists(name))

    def read_array(self, name: str, dtype: str, count: int) -> NDArray[Any]:
        if name not in self:
            raise UserError(f"{self._path} lacks the stream {name}. It may be truncated.")
        # Views are read by several threads, and the streams share one file position.
        with self._lock:
            data = self._ole.openstream(name).read()
        if len(data) < count * np.dtype(dtype).itemsize:
            raise UserError(f"{self._path} is damaged or truncated: {name} has {len(data)} bytes for {count} values.")
        return np.frombuffer(data, dtype, count)

    def read_integer(self, name: str, default: int | None = None) -> int:
        if default is not None and name not in self:
            return default
        return int(self.read_array(name, "<i4", 1)[0])

    def read_floats(self, name: str, count: int) -> Array:
        return self.read_array(name, "<f4", count).astype(float)

    def open_images(self, names: list[str], type_stream: str, shape: tuple[int, int]) -> Frames:
        """Return the images with row 0 at the top. The file stores the bottom row first."""
        if (code := self.read_integer(type_stream)) not in _SAMPLE_TYPES:
            raise UserError(f"{type_stream} is {code}, but only {', '.join(map(str, _SAMPLE_TYPES))} are supported.")

        def read_image(index: int) -> Array:
            return self.read_array(names[index], _SAMPLE_TYPES[code], shape[0] * shape[1]).reshape(shape)[::-1].copy()

        return LazyFrames(read_image, len(names))


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() == ".txrm"


def read_record(path: Path, options: VendorOptions) -> RawScan:
    streams = _Streams(path)
    planned_count = streams.read_integer("ImageInfo/NoOfImages")
    view_count = min(planned_count, streams.read_integer("ImageInfo/ImagesTaken", 0) or planned_count)
    shape = streams.read_integer("ImageInfo/ImageHeight"), streams.read_integer("ImageInfo/ImageWidth")
    geometry, manifest = _read_geometry(streams, view_count, shape, options)
    geometry, manifest = _apply_shifts(path, streams, geometry, options, manifest)
    names = [f"ImageData{index // _IMAGES_PER_STORAGE + 1}/Image{index + 1}" for index in range(view_count)]
    is_normalized = bool(streams.read_integer("ImageInfo/OriginalDataRefCorrected", 0))
    flats = () if is_normalized else _open_references(streams, shape)
    manifest = manifest.with_used_files("projections", [path])
    if len(flats):
        manifest = manifest.with_used_files("flat fields", [path])
    notes = []
    if view_count < planned_count:
        notes.append(f"the scan stopped after {view_count} of {planned_count} views.")
    return RawScan(
        streams.open_images(names, "ImageInfo/DataType", shape),
        geometry,
        flats=flats,
        image_type=None if is_normalized else "counts",
        notes=tuple(notes),
        manifest=manifest,
    )


def _read_geometry(
    streams: _Streams, view_count: int, shape: tuple[int, int], options: VendorOptions
) -> tuple[Geometry, Manifest]:
    """`PixelSize` is in micrometres at the rotation axis, so it includes the objective's magnification."""
    degrees = streams.read_floats("ImageInfo/Angles", view_count)
    pitch, distances = streams.read_floats("ImageInfo/PixelSize", 1)[0] / 1000, None
    if streams.read_integer("ImageInfo/XrayGeometry", _CONE_BEAM) == _CONE_BEAM:
        source_to_axis, axis_to_detector = (
            abs(float(streams.read_floats(f"ImageInfo/{name}toRADistance", 1)[0])) for name in ("S", "D")
        )
        distances = source_to_axis, source_to_axis + axis_to_detector
        pitch *= distances[1] / (source_to_axis or 1)
    sign, manifest = options.resolve_rotation_sign("anticlockwise", "the convention of CIL's Zeiss reader", Manifest())
    geometry = build_turntable_geometry(sign * degrees, shape, (pitch, pitch), distances).with_view_angles(degrees)
    return geometry.apply_transform(compute_rotation_matrices(np.eye(3)[2], -np.pi / 2)), manifest


def _apply_shifts(
    path: Path, streams: _Streams, geometry: Geometry, options: VendorOptions, manifest: Manifest
) -> tuple[Geometry, Manifest]:
    """Zeiss's software moves each image by its shift, in pixels. Moving the detector does so with no resampling."""
    center_streams = [name for name in ("AutoRecon/CenterShift", "ReconSettings/CenterShift") if name in streams]
    center_shift = streams.read_floats(center_streams[0], 1)[0] if center_streams else 0.0
    shifts = np.array(
        [
            streams.read_floats(name, len(geometry)) if name in streams else np.zeros(len(geometry))
            for name in ("Alignment/X-Shifts", "Alignment/Y-Shifts")
        ]
    )
    if options.view_shifts is not None and not shifts.any():
        raise UserError("it stores no shifts, so `view_shifts` has no effect.")
    if options.view_shifts == "ignore":
        shifts = np.zeros_like(shifts)
        manifest = manifest.with_unused_files("`view_shifts='ignore'` is set", [f"{path}:Alignment"])
    elif options.view_shifts is None and shifts.any():
        evidence = f"the file stores shifts of up to {np.abs(shifts).max():.3g} pixels"
        manifest = manifest.with_inference("view_shifts", "apply", evidence)
    right, up = shifts
    offsets = (right + center_shift)[:, None] * geometry.column_steps - up[:, None] * geometry.row_steps
    return replace(geometry, centres=geometry.centres + offsets), manifest


def _open_references(streams: _Streams, shape: tuple[int, int]) -> Frames:
    """Return the flat fields: one, or several that were taken during the scan, or none."""
    if "ReferenceData/Image" in streams:
        return streams.open_images(["ReferenceData/Image"], "ReferenceData/DataType", shape)
    names: list[str] = []
    while (name := f"MultiReferenceData/Image{len(names) + 1}") in streams:
        names.append(name)
    return streams.open_images(names, "MultiReferenceData/DataType", shape) if names else ()
