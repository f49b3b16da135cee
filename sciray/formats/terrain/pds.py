"""A directory of PDS3 or PDS4 images whose labels hold a CAHV, CAHVOR or CAHVORE camera model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from sciray.errors import UserError, wrap_read_errors
from sciray.formats import text
from sciray.formats.terrain.image_files import get_natural_key
from sciray.formats.terrain.options import DescentOptions
from sciray.formats.terrain.pds_labels import SITE_FRAME, Label, read_image, read_label
from sciray.formats.terrain.posed_images import PosedImages
from sciray.manifest import Manifest
from sciray.options import reject_options
from sciray.terrain import georeference
from sciray.terrain.descent import Frames
from sciray.terrain.site import BODIES, Array, Site, compute_direction

NAME = "PDS"
_LABEL_SUFFIXES = (".xml", ".lblx", ".lbl", ".2al", ".2bl", ".2cl", ".img", ".2a", ".2b", ".2c")
"""In order of precedence, for a product with several labels."""
_DATA_SUFFIXES = (".img", ".dat", ".2a", ".2b", ".2c")
_LABEL_SIGNATURES = ("pdsversionid", "odlversionid", "productobservational")
_NED_TO_ENU = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])
"""From north, east and down to east, north and up. It is its own inverse."""


class _RigidTransform(NamedTuple):
    rotation: Array
    translation: Array


def is_recognized(path: Path) -> bool:
    return bool(list_labels(path))


def read_record(path: Path, options: DescentOptions) -> PosedImages:
    with wrap_read_errors(path, NAME):
        reject_encoding(options)
        return _read_products(sorted(list_labels(path))).with_source(NAME, path)


def list_candidates(directory: Path) -> list[Path]:
    return list_labels(directory)


def reject_encoding(options: DescentOptions) -> None:
    reject_options(options, ["encoding"], "on PDS images, which are scaled as their labels state")


def list_labels(path: Path) -> list[Path]:
    """Return one label for each product in a directory, in natural order; or `path` itself, if it is a label."""
    paths = path.iterdir() if path.is_dir() else [path]
    files = [file for file in paths if file.suffix.lower() in _LABEL_SUFFIXES and file.is_file()]
    labels_by_stem: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: _LABEL_SUFFIXES.index(file.suffix.lower())):
        if file.stem.lower() not in labels_by_stem and _is_label(file):
            labels_by_stem[file.stem.lower()] = file
    return sorted(labels_by_stem.values(), key=get_natural_key)


def _is_label(file: Path) -> bool:
    signature = text.read_signature(file)
    return any(keyword in signature for keyword in _LABEL_SIGNATURES)


def list_data_files(labels: Sequence[Path]) -> list[Path]:
    """Return the files that hold the pixels of detached `labels`. They have their label's stem."""
    stems = {label.stem.lower() for label in labels}
    paths = sorted(labels[0].parent.iterdir())
    return [
        path
        for path in paths
        if path.stem.lower() in stems and path.suffix.lower() in _DATA_SUFFIXES and path not in labels
    ]


def _read_products(files: Sequence[Path]) -> PosedImages:
    labels, camera_rotations, lenses = [], [], []
    for file in files:
        with wrap_read_errors(file, "PDS image"):
            label = read_label(file)
            camera_rotation, lens = label.camera.to_opencv(label.shape)
        labels.append(label)
        camera_rotations.append(camera_rotation)
        lenses.append(lens)

    frame_name = _find_common_frame(labels)
    positions, rotations = [], []
    for label, camera_rotation in zip(labels, camera_rotations, strict=True):
        transform = _compute_frame_transforms(label, label.frame)[frame_name]
        positions.append(transform.rotation @ label.camera.center + transform.translation)
        rotations.append(transform.rotation @ camera_rotation)
    frames = Frames(np.array(positions), np.array(rotations), np.array(lenses), None)
    site, to_site = _locate_site(frame_name, frames.positions, labels[0].target.lower())
    frames = to_site.transform_frames(frames)
    suns = [_compute_sun_direction(label) for label in labels]
    if all(sun is not None for sun in suns):
        frames = replace(frames, suns=np.array(suns))
    return PosedImages(
        [file.name for file in files],
        frames,
        lambda index: read_image(files[index]),
        site,
        files,
        manifest=Manifest().with_used_files("images", files).with_used_files("image data", list_data_files(files)),
        is_metric=True,
        is_frame_declared=True,
    )


def _find_common_frame(labels: Sequence[Label]) -> str:
    """Return the nearest coordinate frame that is fixed to the ground, and to which all `labels` lead."""
    transforms = [_compute_frame_transforms(label, label.frame) for label in labels]
    for name in transforms[0]:
        if _is_fixed_to_ground(name) and all(name in label_transforms for label_transforms in transforms):
            return name
    raise UserError(
        f"the labels' frames, such as {labels[0].frame}, do not all lead to one that is fixed to the ground."
    )


def _is_fixed_to_ground(frame_name: str) -> bool:
    is_named_body_fixed = "BODY" in frame_name and "FIXED" in frame_name
    return is_named_body_fixed or frame_name.startswith((SITE_FRAME, "MCMF", "IAU_", "MOON_ME"))


def _locate_site(frame_name: str, positions: Array, target: str) -> tuple[Site, georeference.Similarity]:
    """Return the site of (F, 3) `positions` in a rover's site frame or a body-fixed frame, and the transform to it."""
    if frame_name.startswith(SITE_FRAME):
        site = Site(target, BODIES[target].radius) if target in BODIES else Site()
        return site, georeference.Similarity(_NED_TO_ENU, np.zeros(3))
    if (body := georeference.find_body_at(positions)) is None:
        raise UserError(
            f"the positions in {frame_name} are {np.linalg.norm(positions, axis=1).min():.7g} m from its origin, "
            f"which is not near the surface of {', '.join(BODIES)}."
        )
    return georeference.create_site(positions, body)


def _compute_frame_transforms(label: Label, frame_name: str) -> dict[str, _RigidTransform]:
    """Return the transforms from the frame `frame_name` to itself and to each of its ancestors, nearest first."""
    transform = _RigidTransform(np.eye(3), np.zeros(3))
    transforms = {frame_name: transform}
    while (definition := label.frame_definitions.get(frame_name)) and definition.parent not in transforms:
        rotation = Rotation.from_quat(np.roll(definition.quaternion, -1)).as_matrix()
        transform = _RigidTransform(rotation @ transform.rotation, rotation @ transform.translation + definition.offset)
        frame_name = definition.parent
        transforms[frame_name] = transform
    return transforms


def _compute_sun_direction(label: Label) -> Array | None:
    """Return the east-north-up unit vector. Angles in a site frame take precedence over those in the rover's frame."""
    for frame_name in sorted(label.suns, key=lambda name: not name.startswith(SITE_FRAME)):
        for ancestor_name, transform in _compute_frame_transforms(label, frame_name).items():
            if ancestor_name.startswith(SITE_FRAME):
                direction = compute_direction(*map(math.radians, label.suns[frame_name]))
                return _NED_TO_ENU @ transform.rotation @ _NED_TO_ENU @ direction
    return None
