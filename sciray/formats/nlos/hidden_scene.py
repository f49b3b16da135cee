"""A hidden scene's intensity image, depth map and point cloud, and the ground truth of a simulated scene."""

import io
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats.nlos import lfe
from sciray.formats.vertices import write_vertices
from sciray.nlos.capture import Array, Hidden, Wall

_INTENSITY_FILE_NAME, _DEPTH_FILE_NAME, _POINTS_FILE_NAME = "intensity.tif", "depth.tif", "points.ply"
_TRUE_INTENSITY_FILE_NAME, _TRUE_DEPTH_FILE_NAME = "truth_intensity.tif", "truth_depth.tif"
FILE_NAMES = (_INTENSITY_FILE_NAME, _DEPTH_FILE_NAME, _POINTS_FILE_NAME)
TRUTH_FILE_NAMES = (_TRUE_INTENSITY_FILE_NAME, _TRUE_DEPTH_FILE_NAME)


def write_scene(directory: Path, scene: Hidden) -> None:
    _write_image(directory / _INTENSITY_FILE_NAME, scene.intensity, scene.wall)
    _write_image(directory / _DEPTH_FILE_NAME, scene.depth, scene.wall)
    positions, intensities = scene.points()
    x, y, z = positions.T
    write_vertices(directory / _POINTS_FILE_NAME, {"x": x, "y": y, "z": z, "intensity": intensities})


def write_truth(directory: Path, wall: Wall, intensity: Array, depth: Array) -> None:
    _write_image(directory / _TRUE_INTENSITY_FILE_NAME, intensity, wall)
    _write_image(directory / _TRUE_DEPTH_FILE_NAME, depth, wall)


def _write_image(path: Path, image: Array, wall: Wall) -> None:
    """Write a float32 ImageJ TIFF whose pixel size is the wall's pitch."""
    import tifffile

    resolution = 1 / wall.pitch[1], 1 / wall.pitch[0]
    # Written directly to a file on a full disk, NumPy would truncate a small image without an error.
    stream = io.BytesIO()
    tifffile.imwrite(stream, image.astype(np.float32), imagej=True, resolution=resolution, metadata={"unit": "m"})
    path.write_bytes(stream.getbuffer())


def find_truth_directories(root: Path) -> list[Path]:
    """Return the directories at any level below `root` that hold a ground-truth depth map."""
    patterns = _TRUE_DEPTH_FILE_NAME, "[dD]ep*.hdr"
    return sorted({path.parent for pattern in patterns for path in root.glob(f"*/**/{pattern}")})


def list_truth_files(directory: Path) -> list[Path]:
    paths = (directory / name for name in TRUTH_FILE_NAMES)
    return lfe.find_truth_files(directory) or [path for path in paths if path.exists()]


def read_truth(directory: Path, wall: Wall) -> tuple[Array, Array]:
    """Return the intensity, scaled to a maximum of 1, and the depth in metres, which is NaN in the background."""
    if lfe.find_truth_files(directory):
        intensity, depth = lfe.read_truth(directory)
    else:
        intensity, depth = (_read_image(directory / name) for name in TRUTH_FILE_NAMES)
    if not intensity.shape == depth.shape == wall.shape:
        raise UserError(
            f"the truth images in {directory} have the shapes {intensity.shape} and {depth.shape}, "
            f"but the scan has {wall.shape} wall points."
        )
    if not 0 < intensity.max() < np.inf:
        raise UserError(
            f"the truth intensity in {directory} must have a positive, finite maximum, not {intensity.max()}."
        )
    return intensity / intensity.max(), np.where(depth > 0, depth, np.nan)


def _read_image(path: Path) -> Array:
    import tifffile

    try:
        return tifffile.imread(path).astype(np.float32)
    except tifffile.TiffFileError:
        raise UserError(f"the truth image {path} is not a TIFF.") from None
