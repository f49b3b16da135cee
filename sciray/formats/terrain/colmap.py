"""A COLMAP sparse model, as text or binary, with its images."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sciray.errors import UserError, wrap_read_errors
from sciray.formats.terrain import image_files, posed_images
from sciray.formats.terrain.options import DescentOptions
from sciray.formats.terrain.posed_images import PosedImages
from sciray.terrain.descent import Frames
from sciray.terrain.lens import Lens, fit_lens
from sciray.terrain.site import Array


class _RecordSize(NamedTuple):
    """The sizes in bytes of the parts of a binary record. An image's name follows the header."""

    header: int
    item_count: int
    item: int


class SparseModel(NamedTuple):
    names: list[str]
    """Of the images that have a pose, sorted."""
    frames: Frames
    tie_points: Array
    """(N, 3)"""


NAME = "COLMAP"
_MODEL_DIRECTORIES = (".", "sparse/0", "sparse", "colmap/sparse/0", "0")
_FILE_STEMS = ("cameras", "images", "points3D", "rigs", "frames")
_SUFFIXES = (".bin", ".txt")
_RECORD_SIZES = {"images": _RecordSize(64, 8, 24), "points3D": _RecordSize(43, 8, 8), "frames": _RecordSize(64, 4, 16)}
_RECORD_COUNT_BYTES = 8


def is_recognized(path: Path) -> bool:
    return _find_source(path) is not None


def read_record(path: Path, options: DescentOptions) -> PosedImages:
    source = _find_source(path) or path
    with wrap_read_errors(source, NAME):
        return _read_model(source, options.encoding).with_source(NAME, source)


def list_candidates(directory: Path) -> list[Path]:
    """Return the images.bin and images.txt of every model in or under `directory`."""
    parents = (directory, directory / "sparse", directory / "colmap/sparse")
    numbered = [path for parent in parents for path in sorted(parent.glob("[0-9]*")) if path.name.isdecimal()]
    files = [model / f"images{suffix}" for model in (*parents, *numbered) for suffix in _SUFFIXES]
    return [file for file in files if file.is_file() and file.with_stem("cameras").is_file()]


def _find_source(path: Path) -> Path | None:
    """Return the directory of the model, or `path` if that is one of a model's files."""
    if path.is_dir():
        return next((path / name for name in _MODEL_DIRECTORIES if _find_suffix(path / name)), None)
    is_model_file = path.stem in _FILE_STEMS and path.suffix in _SUFFIXES
    return path if is_model_file and path.with_stem("cameras").is_file() else None


def _find_suffix(directory: Path) -> str | None:
    return next((suffix for suffix in _SUFFIXES if (directory / f"cameras{suffix}").is_file()), None)


def _read_model(path: Path, encoding: str | None) -> PosedImages:
    import pycolmap

    pycolmap.logging.minloglevel = 3
    directory, suffix = (path, _find_suffix(path)) if path.is_dir() else (path.parent, path.suffix)
    model_files = [file for stem in _FILE_STEMS if (file := directory / f"{stem}{suffix}").is_file()]
    model = pycolmap.Reconstruction()
    if suffix == ".bin":
        # COLMAP reads past the end of a file, for as many records as it declares.
        for file in model_files:
            data = file.read_bytes()
            if (size := _compute_declared_size(data, file.stem)) > len(data):
                raise UserError(f"{file} is damaged or truncated: it declares {size} bytes, and holds {len(data)}.")
        model.read_binary(directory)
    else:
        model.read_text(directory)
    names, frames, tie_points = convert_model(model)
    cameras = {image.name: image.camera for image in model.images.values()}
    sizes = [(cameras[name].width, cameras[name].height) for name in names]
    files = image_files.locate_images(names, directory, max_levels=3)
    posed = posed_images.open_images(names, frames, files, sizes, encoding)
    manifest = posed.manifest.with_used_files("poses", [file for file in model_files if file.stem != "points3D"])
    manifest = manifest.with_used_files("tie points", [file for file in model_files if file.stem == "points3D"])
    return replace(posed, tie_points=tie_points, manifest=manifest)


def _compute_declared_size(data: bytes, stem: str) -> int:
    """Return a lower bound on the bytes that the records of the binary file `stem` need."""
    remaining_count, offset = int.from_bytes(data[:_RECORD_COUNT_BYTES], "little"), _RECORD_COUNT_BYTES
    if (size := _RECORD_SIZES.get(stem)) is None:
        return offset + remaining_count
    while remaining_count and offset <= len(data):
        offset += size.header
        if stem == "images":
            offset = max(data.find(0, offset), offset) + 1
        item_count = int.from_bytes(data[offset : offset + size.item_count], "little")
        offset += size.item_count + size.item * item_count
        remaining_count -= 1
    return offset


def convert_model(model: Any) -> SparseModel:
    """Return the poses and the tie points of a pycolmap Reconstruction."""
    images = sorted((image for image in model.images.values() if image.has_pose), key=lambda image: image.name)
    if len(images) < 2:
        raise UserError(f"the model has {len(images)} images with a pose. Heights need at least two.")
    camera_ids = [image.camera_id for image in images]
    lenses = {camera_id: _convert_camera(model.cameras[camera_id]) for camera_id in set(camera_ids)}
    poses = np.array([image.cam_from_world().inverse().matrix() for image in images])
    frames = Frames(poses[:, :, 3], poses[:, :, :3], np.array([lenses[camera_id] for camera_id in camera_ids]), None)
    tie_points = np.array([point.xyz for point in model.points3D.values()]).reshape(-1, 3)
    return SparseModel([image.name for image in images], frames, tie_points)


def _convert_camera(camera: Any) -> Lens:
    is_fisheye = any(name in camera.model.name for name in ("FISHEYE", "EUCM", "FOV"))
    return fit_lens(lambda rays: camera.img_from_cam(rays).T, (camera.height, camera.width), fisheye=is_fisheye)
