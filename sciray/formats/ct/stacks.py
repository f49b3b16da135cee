"""Reads the images of one file, or of one array in a .npz, and joins those of many files."""

import zipfile
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError, wrap_read_errors
from sciray.formats import images, tiff, volumes
from sciray.xray.grid import Array
from sciray.xray.raw_scan import Frames, LazyFrames

IMAGE_SUFFIXES = (*tiff.SUFFIXES, ".png", ".bmp")
ARRAY_SUFFIXES = (".npy", ".npz")
VOLUME_SUFFIXES = (*volumes.SUFFIXES["mha"], *volumes.SUFFIXES["nrrd"], *volumes.SUFFIXES["nifti"])
_MAX_COUNTED_FILES = 16
"""In a longer series, only three files are opened to count their images."""


@dataclass(frozen=True)
class Stack:
    frames: Frames
    shape: tuple[int, ...]
    """Rows and columns."""
    get_array: Callable[[], Array] | None = None
    """Returns all the frames as one array, where the file stores them so."""
    tiff_image: tiff.TiffImage | None = None
    """The page of a TIFF with a single image. The other files of its series are read with its tags."""


@dataclass(frozen=True)
class ImageSource:
    """A file, or one array of a .npz."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}:{self.member}"

    def open_stack(self) -> Stack:
        """Read the header. The samples are read when a frame is requested."""
        with wrap_read_errors(self.path, "image"):
            if self.path.suffix.lower() in tiff.SUFFIXES:
                return _open_tiff(self.path)
            if self.member is not None:
                shape = read_member_shapes(self.path)[self.member]
                return _open_array(str(self), shape, cache(lambda: read_member(self.path, self.member or "")))
            if self.path.suffix.lower() in IMAGE_SUFFIXES:
                return _open_bitmap(self.path)
            is_array = self.path.suffix.lower() in ARRAY_SUFFIXES
            values = volumes.read_array(self.path) if is_array else volumes.read_volume(self.path).values
            return _open_array(str(self), values.shape, lambda: values)


def list_sources(path: Path) -> list[ImageSource]:
    """Return the file itself, or the arrays of a .npz that have two or more axes."""
    if path.suffix.lower() != ".npz":
        return [ImageSource(path)]
    try:
        return [ImageSource(path, name) for name, shape in read_member_shapes(path).items() if _is_image(shape)]
    except (UserError, OSError):
        # Opening it raises the error again, if the file turns out to be needed.
        return [ImageSource(path)]


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 or (len(shape) == 2 and shape[1] > 1)


def read_member_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in a .npz, from its header."""
    shapes = {}
    with wrap_read_errors(path, "NumPy"), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as file:
                    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
                    read_header = (
                        np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
                    )
                    shapes[name.removesuffix(".npy")] = read_header(file)[0]
    return shapes


def read_member(path: Path, member: str) -> Any:
    """Return one array of a .npz. Pickled objects are rejected."""
    with wrap_read_errors(path, "NumPy"), np.load(path, allow_pickle=False) as archive:
        return archive[member]


def _open_tiff(path: Path) -> Stack:
    pages = tiff.list_images(path)
    shape = max((page.shape for page in pages), key=lambda size: size[0] * size[1])
    # Not every program marks its thumbnails as such.
    pages = [page for page in pages if page.shape[0] > shape[0] / 2 or page.shape[1] > shape[1] / 2]
    for index, page in enumerate(pages):
        if page.shape != shape:
            raise UserError(f"image {index} of {path} has {page.shape} rows and columns, but another has {shape}.")
    frames = LazyFrames(lambda index: _convert_to_gray(pages[index].read_samples(), str(path)), len(pages))
    return Stack(frames, shape, tiff_image=pages[0] if len(pages) == 1 else None)


def _open_bitmap(path: Path) -> Stack:
    from PIL import Image

    try:
        with Image.open(path) as image:
            shape = image.height, image.width
    except (OSError, Image.DecompressionBombError):
        shape = images.decode_image(path).shape[:2]
    return Stack(LazyFrames(lambda _: _convert_to_gray(images.decode_image(path), str(path)), 1), shape)


def _open_array(name: str, shape: tuple[int, ...], load_array: Callable[[], Array]) -> Stack:
    channel_count = shape[-1] if len(shape) > 2 and shape[-1] in (1, 3, 4) else None
    stack_shape = shape[:-1] if channel_count else shape
    if len(stack_shape) not in (2, 3) or not all(shape):
        raise UserError(f"{name} must hold (views, rows, columns), not {shape}.")

    def get_samples() -> Array:
        if (values := load_array()).dtype.kind not in "iuf":
            raise UserError(f"{name} must hold integers or real numbers, not {values.dtype}.")
        return values.reshape(-1, *stack_shape[-2:], channel_count or 1)

    frame_count = stack_shape[0] if len(stack_shape) == 3 else 1
    frames = LazyFrames(lambda index: _convert_to_gray(get_samples()[index], name), frame_count)
    return Stack(frames, stack_shape[-2:], lambda: _convert_to_gray(get_samples(), name))


def _convert_to_gray(samples: Array, name: str) -> Array:
    """Remove the last axis, of channels. Half floats are widened, since arithmetic on them overflows."""
    gray = samples[..., 0]
    if samples.shape[-1] > 2 and not all(
        np.array_equal(gray, samples[..., channel], equal_nan=True) for channel in (1, 2)
    ):
        raise UserError(f"{name} is a colour image, not a radiograph: its red, green and blue channels differ.")
    return gray.astype(np.float32) if gray.dtype.kind == "f" and gray.itemsize == 2 else gray


def read_single_frame(source: ImageSource, first: Stack, expected_shape: tuple[int, ...]) -> Array:
    """Return the only image of `source`. `first` is the first file of its series."""
    if first.tiff_image and first.shape == expected_shape and (image := first.tiff_image.relocate_to(source.path)):
        return _convert_to_gray(image.read_samples(), str(source))
    stack = source.open_stack()
    if len(stack.frames) != 1:
        raise UserError(f"{source} holds {len(stack.frames)} images, but the other files of its series hold one.")
    _check_shape(source, stack, expected_shape)
    return stack.frames[0]


def _check_shape(source: ImageSource, stack: Stack, expected_shape: tuple[int, ...]) -> None:
    if stack.shape != expected_shape:
        raise UserError(f"{source} has {stack.shape} rows and columns, but the scan's images have {expected_shape}.")


def join_sources(sources: Sequence[ImageSource]) -> Stack:
    """Return the frames of all `sources`, in order. Each may hold any number."""
    if len(sources) == 1:
        return sources[0].open_stack()
    # Opening thousands of files only to count their pages is slow. If these hold one image, the others are expected to.
    probes = sources
    if len(sources) > _MAX_COUNTED_FILES:
        probes = [sources[0], sources[-1], max(sources, key=lambda source: source.path.stat().st_size)]
    stacks = [source.open_stack() for source in probes]
    first, shape = stacks[0], stacks[0].shape
    if all(len(stack.frames) == 1 for stack in stacks):
        return Stack(LazyFrames(lambda index: read_single_frame(sources[index], first, shape), len(sources)), shape)

    stacks = stacks if probes is sources else [source.open_stack() for source in sources]
    starts = [0, *accumulate(len(stack.frames) for stack in stacks)]

    def read_frame(index: int) -> Array:
        part = bisect_right(starts, index) - 1
        _check_shape(sources[part], stacks[part], shape)
        return stacks[part].frames[index - starts[part]]

    return Stack(LazyFrames(read_frame, starts[-1]), shape)
