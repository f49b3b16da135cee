"""A descent as Nerfstudio's transforms.json, with additional keys for the body, origin, Sun and encoding."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sciray import provenance
from sciray.errors import UserError, wrap_read_errors
from sciray.formats import images, text
from sciray.formats.terrain import image_files
from sciray.formats.terrain.options import DescentOptions
from sciray.formats.terrain.posed_images import PosedImages, check_image_size, record_images
from sciray.formats.vertices import read_vertices
from sciray.terrain.descent import Descent, Frames
from sciray.terrain.georeference import Similarity
from sciray.terrain.lens import Lens
from sciray.terrain.site import BODIES, Array, Site, compute_azimuth_elevation, compute_sun_direction
from sciray.threads import map_in_threads

type _Entries = dict[str, Any]

NAME = "transforms.json"
_FISHEYE_MODELS = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")
_CAMERA_MODELS = (*_FISHEYE_MODELS, "OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
_UNSCALED_KEYS = ("applied_transform", "applied_scale", "colmap_im_id", "aabb_scale", "sharpness")
"""Written by Nerfstudio's and Instant-NGP's converters, whose poses have an arbitrary unit and arbitrary axes."""
_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
_LENS_KEYS = ("fl_x", "fl_y", "cx", "cy", *_DISTORTION_KEYS)
"""In the order of the fields of `Lens`."""
_AXIS_FLIP = np.diag([1.0, -1, -1])
"""Between Nerfstudio's camera axes and OpenCV's."""


def is_recognized(path: Path) -> bool:
    return _find_file(path) is not None


def read_record(path: Path, options: DescentOptions) -> PosedImages:
    file = _find_file(path) or path
    with wrap_read_errors(file, NAME):
        return _read_file(file, options.encoding).with_source(NAME, file)


def list_candidates(directory: Path) -> list[Path]:
    return sorted(directory.glob("transforms*.json", case_sensitive=False))


def _find_file(path: Path) -> Path | None:
    if path.is_dir():
        return next((child for child in sorted(path.iterdir()) if child.name.lower() == NAME), None)
    # meta_data.json describes a CT scan.
    return path if path.suffix.lower() == ".json" and path.name.lower() != "meta_data.json" else None


def _read_file(file: Path, encoding: str | None) -> PosedImages:
    document = text.read_json(file)
    entries, excluded_files = _select_training_frames(document, file)
    frames, site = _parse_frames(entries, file), _parse_site(document)
    names = [entry["file_path"] for entry in entries]
    files = [_find_image(file, name) for name in names]
    masks = [_resolve_path(file, entry["mask_path"]) if entry.get("mask_path") else None for entry in entries]
    if not any(masks):
        masks = image_files.find_masks(names, files)
    manifest, notes = provenance.decode_origin(document.get("sciray", {}))
    manifest = record_images(manifest, files, masks, encoding or entries[0].get("encoding"))
    posed = PosedImages(
        names,
        frames,
        lambda index: _read_image(files[index], masks[index], entries[index], encoding),
        site,
        files,
        notes=notes,
        manifest=manifest.with_unused_files("not in train_filenames", excluded_files),
        # No converter writes "origin", so a file that has it was made metric deliberately.
        is_metric="origin" in document or not any(key in entries[0] for key in _UNSCALED_KEYS),
        is_frame_declared="sciray" in document and site.radius is not None,
    )
    if points_name := document.get("ply_file_path"):
        if (points_path := _resolve_path(file, points_name)).is_file():
            manifest = posed.manifest.with_used_files("tie points", [points_path])
            posed = replace(posed, tie_points=read_vertices(points_path), manifest=manifest)
        else:
            posed = posed.with_notes(f"the tie points of ply_file_path, {points_name}, are missing.")
    if not posed.is_metric and "applied_transform" in document:
        return _undo_applied_transform(posed, document)
    return posed


def _select_training_frames(document: _Entries, file: Path) -> tuple[list[_Entries], list[Path]]:
    """Return the entries of each training frame, merged with the top-level ones, and the images of the others."""
    entries, excluded_files = [document | frame for frame in document["frames"]], []
    if "train_filenames" in document:
        training_files = {_resolve_path(file, name) for name in document["train_filenames"]}
        paths = [_resolve_path(file, entry["file_path"]) for entry in entries]
        excluded_files = [path for path in paths if path not in training_files]
        entries = [entry for entry, path in zip(entries, paths, strict=True) if path in training_files]
    if len(entries) < 2:
        raise UserError(f"{file} lists {len(entries)} frames to train on. Heights need at least two.")
    return entries, excluded_files


def _parse_frames(entries: list[_Entries], file: Path) -> Frames:
    suns = [_parse_sun(entry["sun"]) for entry in entries if entry.get("sun") is not None]
    if 0 < len(suns) < len(entries):
        raise UserError(
            f"only {len(suns)} of the {len(entries)} frames in {file} have a sun. Give it for all, or at the top level."
        )
    poses = np.array([_parse_pose(entry) for entry in entries])
    lenses = np.array([_parse_lens(entry) for entry in entries])
    return Frames(poses[:, :, 3], poses[:, :, :3] @ _AXIS_FLIP, lenses, np.array(suns) if suns else None)


def _undo_applied_transform(posed: PosedImages, document: _Entries) -> PosedImages:
    """Return the model in its original axes, unless the transform has made the cameras look down."""
    if posed.frames.rotations[:, 2, 2].mean() < -0.5:
        return posed
    matrix = np.array(document["applied_transform"], float)
    original = posed.apply_transform(Similarity(matrix[:3, :3].T, matrix[:3, 3]))
    return replace(original, frames=replace(original.frames, suns=posed.frames.suns))


def _find_image(file: Path, name: str) -> Path:
    """Instant-NGP's names may lack their suffix."""
    path = _resolve_path(file, name)
    candidates = (path, *(path.with_name(path.name + suffix) for suffix in image_files.IMAGE_SUFFIXES))
    return next((candidate for candidate in candidates if candidate.is_file()), path)


def _resolve_path(file: Path, name: str) -> Path:
    return file.parent / name.replace("\\", "/")


def _read_image(path: Path, mask_path: Path | None, entry: _Entries, encoding: str | None) -> Array:
    encoding = encoding or entry.get("encoding")
    if encoding is not None and (encoding := encoding.lower()) not in ("linear", "srgb"):
        raise UserError(f'encoding must be "linear" or "srgb", not "{encoding}".')
    image = images.read_image(path, encoding, mask_path)
    width, height = entry.get("w") or image.shape[1], entry.get("h") or image.shape[0]
    check_image_size(path, image, float(width), float(height))
    return image


def _parse_pose(entry: _Entries) -> Array:
    """Return the (3, 4) camera-to-world matrix, with its rotation made exactly orthonormal."""
    pose = np.array(entry["transform_matrix"], float)[:3]
    if pose.shape != (3, 4) or not np.isfinite(pose).all():
        raise UserError(
            f"the transform_matrix of {entry['file_path']} must be 4x4 or 3x4 finite numbers, not "
            f"{entry['transform_matrix']}."
        )
    left, scales, right = np.linalg.svd(pose[:, :3])
    determinant = np.linalg.det(pose[:, :3])
    if np.ptp(scales) >= 1e-2 * scales[0] or determinant < 0:
        raise UserError(
            f"the transform_matrix of {entry['file_path']} mirrors or shears: its determinant is {determinant:.3g}, "
            f"and its singular values are {scales[-1]:.3g} to {scales[0]:.3g}. It must be a rigid transform."
        )
    return np.column_stack([left @ right, pose[:, 3]])


def _parse_lens(entry: _Entries) -> Lens:
    model = entry.get("camera_model", "OPENCV").upper()
    if model not in _CAMERA_MODELS:
        raise UserError(f"the camera_model {model} is not supported. Use one of {', '.join(_CAMERA_MODELS)}.")
    intrinsics: list[Any] = [entry["fl_x"], entry.get("fl_y", entry["fl_x"]), entry["cx"], entry["cy"]]
    distortion = entry.get("distortion_params") or [entry.get(key, 0) for key in _DISTORTION_KEYS]
    values = [float(value) for value in (*intrinsics, *distortion)]
    if len(values) != len(_LENS_KEYS) or not all(map(math.isfinite, values)) or min(values[:2]) <= 0:
        raise UserError(
            f"the lens of {entry['file_path']} needs positive focal lengths and finite values for "
            f"{', '.join(_LENS_KEYS)}, but has {values}."
        )
    is_fisheye = bool(entry.get("is_fisheye")) or model in _FISHEYE_MODELS
    return Lens(*values)._replace(fisheye=float(is_fisheye)).with_max_radius()


def _parse_sun(sun: _Entries) -> Array:
    return compute_sun_direction(float(sun["azimuth_deg"]), float(sun["elevation_deg"]))


def _parse_site(document: _Entries) -> Site:
    body = document["body"].strip().lower() if document.get("body") else None
    radius = BODIES[body].radius if body in BODIES else None
    if "radius_m" in document:
        radius = float(document["radius_m"])
    origin = document.get("origin")
    if radius is None and (body or origin):
        raise UserError(f"body must be one of {', '.join(BODIES)}, not {body}. For any other, give its radius_m too.")
    if radius is not None and not 0 < radius < math.inf:
        raise UserError(f"radius_m must be a positive number, not {radius:g}.")
    if origin is None:
        return Site(body, radius)
    height_datum = str(origin.get("height_datum", "sphere")).lower()
    if height_datum not in ("sphere", "ground"):
        raise UserError(f'height_datum must be "sphere" or "ground", not "{height_datum}".')
    if not {"latitude_deg", "longitude_deg"} & set(origin):
        height = float(np.asarray_chkfinite(origin["height_m"], float))
        return Site(body, radius, height=height, height_datum=height_datum)
    assert radius is not None
    latitude, longitude, height = (float(origin[key]) for key in ("latitude_deg", "longitude_deg", "height_m"))
    if not (abs(latitude) <= 90 and abs(longitude) <= 360 and abs(height) < radius / 2):
        raise UserError(
            f"the origin has latitude_deg {latitude:g}, longitude_deg {longitude:g} and height_m {height:.10g}. It "
            "needs a latitude within 90 degrees, a longitude within 360, and a height above the sphere, not a radius."
        )
    longitude = math.remainder(math.radians(longitude), math.tau)
    return Site(body, radius, math.radians(latitude), longitude, height, height_datum)


def get_mask_name(image_name: str) -> str:
    """Return the name of the mask that `write_descent` writes for an image."""
    return f"{Path(image_name).stem}-mask.png"


def write_descent(directory: Path, descent: Descent, dtype: type = np.uint16) -> None:
    """Write transforms.json, the linear images converted to `dtype`, and their masks."""

    def write_frame(name: str, image: Array) -> None:
        images.write_image(directory / name, np.nan_to_num(image), dtype)
        images.write_image(directory / get_mask_name(name), np.isfinite(image[..., :1]) * np.uint8(255), np.uint8)

    map_in_threads(write_frame, descent.names, descent.images)
    entries = [_encode_frame(descent, index) for index in range(len(descent.names))]
    common = {key: value for key, value in entries[0].items() if all(entry[key] == value for entry in entries)}
    document = common | {"encoding": "linear"} | _encode_site(descent.site)
    if descent.manifest.path or descent.notes:
        document["sciray"] = provenance.encode_origin(descent.manifest, descent.notes)
    document["frames"] = [{key: value for key, value in entry.items() if key not in common} for entry in entries]
    (directory / NAME).write_text(json.dumps(document, indent=1), "utf8")


def _encode_frame(descent: Descent, index: int) -> _Entries:
    frames, name = descent.frames, descent.names[index]
    lens, pose = frames.get_lens(index), np.eye(4)
    pose[:3, :3], pose[:3, 3] = frames.rotations[index] @ _AXIS_FLIP, frames.positions[index]
    entry = {
        "file_path": name,
        "mask_path": get_mask_name(name),
        "transform_matrix": pose.tolist(),
        "camera_model": "OPENCV_FISHEYE" if lens.fisheye else "OPENCV",
        "w": descent.images.shape[2],
        "h": descent.images.shape[1],
        **dict(zip(_LENS_KEYS, lens, strict=False)),
    }
    if frames.suns is not None:
        azimuth, elevation = map(math.degrees, compute_azimuth_elevation(frames.suns[index]))
        entry["sun"] = {"azimuth_deg": azimuth, "elevation_deg": elevation}
    return entry


def _encode_site(site: Site) -> _Entries:
    entries: _Entries = {"body": site.body} if site.body else {}
    has_standard_radius = site.body in BODIES and site.radius == BODIES[site.body].radius
    if site.radius is not None and not has_standard_radius:
        entries["radius_m"] = site.radius
    origin: _Entries = {}
    if site.latitude is not None:
        origin = {"latitude_deg": math.degrees(site.latitude), "longitude_deg": math.degrees(site.longitude)}
    if origin or (site.radius and site.height):
        origin["height_m"] = site.height
        if site.height_datum != "sphere":
            origin["height_datum"] = site.height_datum
        entries["origin"] = origin
    return entries
