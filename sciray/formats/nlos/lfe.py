"""The synthetic scenes of Learned Feature Embeddings (LFE; Chen et al. 2020).

Each scene is a directory with a transient, as an HDR image or a video, and its ground-truth images.
"""

import re
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import images
from sciray.formats.nlos.count_arrays import build_confocal_capture
from sciray.formats.nlos.inferences import add_scale_inferences
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import Array, Capture

NAME = "LFE"
FILE_PATTERNS = (r"light-1-.*\.hdr", r"video-confocal-gray-full\.mp4", r"light-2-.*\.hdr", r"video-confocal.*\.mp4")
"""In order of precedence: the rendered transient, its 8-bit copy, the same with SPAD noise, and other videos."""
_TRUTH_PATTERNS = (r"confocal(-0-.*)?\.hdr", r"(dep|depth(-0-.*)?)\.hdr")
"""The intensity image and the depth map."""
_WALL_SIZE = 2.0
"""In metres, between the outer edges of the outer pixels."""
_BIN_WIDTH = 0.01
"""In metres of path."""


def is_recognized(path: Path) -> bool:
    return get_rank(path) < len(FILE_PATTERNS)


def get_rank(path: Path) -> int:
    """Return the index of the first of FILE_PATTERNS that the name matches, or their number if none does."""
    matches = (index for index, pattern in enumerate(FILE_PATTERNS) if re.fullmatch(pattern, path.name.lower()))
    return next(matches, len(FILE_PATTERNS))


def read_record(path: Path, options: CaptureOptions) -> Capture:
    if options.axes and options.axes[0] != "t":
        raise UserError(f"`axes` must be tyx or txy, not {options.axes}: each frame is one time bin.")
    frames = _read_stacked_frames(path) if path.suffix.lower() == ".hdr" else _read_video(path)
    column_count = frames.shape[2]
    wall_size = _WALL_SIZE * (column_count - 1) / column_count
    capture = build_confocal_capture(frames, wall_size, _BIN_WIDTH, options.axes or "tyx", "each frame is one time bin")
    return add_scale_inferences(capture, "LFE's renderer")


def _read_stacked_frames(path: Path) -> Array:
    """Return the square frames that are stacked vertically in one HDR image."""
    image = images.decode_image(path).mean(2)
    return image.reshape(-1, image.shape[1], image.shape[1])


def _read_video(path: Path) -> Array:
    """Return the green channel of each frame."""
    import cv2

    video = cv2.VideoCapture(str(path.resolve()))
    frames = []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., 1].copy())
    if not frames or len(frames) < video.get(cv2.CAP_PROP_FRAME_COUNT):
        raise UserError(f"{path} is damaged or truncated: {len(frames)} frames could be decoded.")
    return np.array(frames)


def find_truth_files(directory: Path) -> list[Path]:
    """Return the paths of the intensity image and the depth map, or an empty list unless both exist."""
    paths = sorted(directory.iterdir())
    matches = [[path for path in paths if re.fullmatch(pattern, path.name.lower())] for pattern in _TRUTH_PATTERNS]
    return [candidates[0] for candidates in matches] if all(matches) else []


def read_truth(directory: Path) -> tuple[Array, Array]:
    """Return the intensity, and the depth in metres, which is 0 in the background.

    The stored depth is 1 at the wall, and 0 at 2 m or in the background.
    """
    intensity, stored_depth = (images.decode_image(path).mean(2) for path in find_truth_files(directory))
    return intensity, np.where(stored_depth > 0, _WALL_SIZE * (1 - stored_depth), 0)
