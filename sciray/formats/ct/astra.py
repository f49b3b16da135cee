"""ASTRA's cone_vec geometry as a .geom of 12 numbers for each view, and the CWI walnuts, which use it."""

import re
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import text
from sciray.formats.ct import image_roles
from sciray.formats.ct.options import ScanOptions
from sciray.xray.geometry import Geometry
from sciray.xray.raw_scan import Frames, LazyFrames, RawScan, select_frames

NAME = "ASTRA cone_vec"
OPTIONS = (*image_roles.OPTIONS, "air_level")


def is_recognized(path: Path) -> bool:
    return path.suffix.lower() == ".geom"


def read_record(path: Path, options: ScanOptions) -> RawScan:
    vectors = text.read_number_rows(path, 12)
    if vectors.shape[1] != 12:
        raise UserError(f"a view has {vectors.shape[1]} numbers, and cone_vec has 12.")
    images = image_roles.sort_images(path.parent, options, len(vectors))
    frames, flats, darks = images.frames, images.join_fields("flats"), images.join_fields("darks")
    shape = images.projections.stack.shape
    first_name = images.projections.paths[0].stem.lower()
    is_cwi = path.name.lower().startswith("scan_geom") and re.fullmatch(r"scan_\d{6}", first_name)
    if is_cwi:
        # The CWI detector is rotated by 90 degrees, and its images are in the reverse order of the geometry's views.
        indices = np.arange(len(frames))[::-1]
        if len(frames) == len(vectors) + 1:
            indices = indices[:-1]
        frames = _rotate_frames(select_frames(frames, indices))
        flats, darks, shape = _rotate_frames(flats), _rotate_frames(darks), shape[::-1]
    if len(frames) != len(vectors):
        raise UserError(f"it lists {len(vectors)} views, but there are {len(frames)} images. Copy the whole scan.")
    sources, centers, column_steps, row_steps = vectors.reshape(-1, 4, 3).swapaxes(0, 1)
    return RawScan(
        frames,
        Geometry(sources, centers, column_steps, row_steps, (shape[0], shape[1])),
        "mm" if is_cwi else "input unit",
        flats,
        darks,
        options.air_level,
        notes=images.notes,
        manifest=images.build_manifest(),
    )


def _rotate_frames(frames: Frames) -> Frames:
    return LazyFrames(lambda index: np.ascontiguousarray(frames[index][::-1].T), len(frames))
