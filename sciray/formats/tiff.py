"""Opens TIFF files, lists the images of every page, and decodes them one at a time."""

import logging
import math
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError

SUFFIXES = (".tif", ".tiff")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE = range(4)
_YCBCR, _COLOR_FILTER_ARRAY, _LINEAR_RAW = 6, 32803, 34892
_JPEG_COMPRESSIONS = (6, 7)
_MAX_SAMPLES = 2**30
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
"""By the value of the Orientation tag: whether to transpose, then the step of the rows and of the columns."""

_thread_state = threading.local()


def _capture_log_record(record: logging.LogRecord) -> bool:
    """Collect tifffile's log records, instead of emitting them, while this thread is inside `open_file`."""
    if (messages := getattr(_thread_state, "messages", None)) is not None:
        messages.append(record.getMessage())
    return messages is None


@contextmanager
def open_file(path: Path) -> Iterator[Any]:
    """Yield a `TiffFile`. A truncated file raises UserError: tifffile would only log it, and return the rest."""
    import tifffile

    tifffile.logger().addFilter(_capture_log_record)
    outer_messages, messages = getattr(_thread_state, "messages", None), list[str]()
    _thread_state.messages = messages
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except (ValueError, IndexError, RuntimeError, zlib.error) as error:  # imagecodecs raises RuntimeErrors.
        raise UserError(f"{path} is damaged or truncated ({error}). Copy it again.") from None
    finally:
        _thread_state.messages = outer_messages
    if any("page offset" in message or "corrupted" in message for message in messages):
        raise UserError(f"{path} is damaged or truncated. Copy it again.")


@dataclass(frozen=True)
class TiffImage:
    """The location of one image. It holds no open file, so that any number of threads can read."""

    path: Path
    page_offset: int
    stored_shape: tuple[int, int]
    orientation: int
    dtype: np.dtype[Any]
    data_offset: int | None
    """The file offset of uncompressed greyscale samples. None if the page must be decoded."""
    plane: int | None = None
    """Its index in a page that holds several images."""
    is_min_white: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, after the Orientation tag is applied."""
        row_count, column_count = self.stored_shape
        return (column_count, row_count) if self.orientation in range(5, 9) else (row_count, column_count)

    def read_samples(self) -> NDArray[Any]:
        """Return (rows, columns, channels): grey or RGB, then any alpha. Min-is-white samples are not inverted."""
        if self.data_offset is None:
            samples = self._decode_page()
        else:
            samples = np.fromfile(self.path, self.dtype, math.prod(self.stored_shape), offset=self.data_offset)
            samples = samples.astype(self.dtype.newbyteorder("="), copy=False).reshape(*self.stored_shape, 1)
        is_transposed, row_step, column_step = _ORIENTATIONS.get(self.orientation, (False, 1, 1))
        return np.ascontiguousarray((samples.swapaxes(0, 1) if is_transposed else samples)[::row_step, ::column_step])

    def relocate_to(self, path: Path) -> Self | None:
        """Return the same image of `path`, if that file differs only in its samples. That avoids parsing the tags."""
        if self.data_offset is None or self._read_metadata(path) != self._metadata:
            return None
        return replace(self, path=path)

    @cached_property
    def _metadata(self) -> tuple[bytes, bytes]:
        return self._read_metadata(self.path)

    def _read_metadata(self, path: Path) -> tuple[bytes, bytes]:
        """Return the bytes before and after the samples."""
        with path.open("rb") as file:
            head = file.read(self.data_offset or 0)
            file.seek(math.prod(self.stored_shape) * self.dtype.itemsize - 1, os.SEEK_CUR)
            # One sample byte is read, so that a file that ends among its samples cannot match.
            return (head, file.read()) if file.read(1) else (b"", b"")

    def _decode_page(self) -> NDArray[Any]:
        import tifffile

        with open_file(self.path) as file:
            file.filehandle.seek(self.page_offset)
            page = tifffile.TiffPage(file, 0)
            planes = page.asarray(squeeze=False, maxworkers=1).reshape(-1, *page.shaped[2:])
            palette = page.colormap if page.photometric == _PALETTE else None
        samples = planes[self.plane] if self.plane is not None else np.concatenate(planes, 2)
        if palette is not None:
            # Palettes have 16 bits by the specification, but some programs write 8.
            return (palette.T >> 8 if palette.max() > 255 else palette.T).astype(np.uint8)[samples[..., 0].astype(int)]
        return samples * np.uint8(255) if samples.dtype == bool else samples


def list_images(path: Path) -> list[TiffImage]:
    """Return the images of all pages, in the file's order. Thumbnails and transparency masks are skipped."""
    with open_file(path) as file:
        pages = [page.aspage() for page in file.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        images = [image for page in pages for image in _list_page_images(path, file, page)]
        first = images[0]
        # Beyond 4 GiB, ImageJ writes one page and appends the samples of the other images.
        may_be_stack = len(pages) == 1 and file.filehandle.size > 2 * pages[0].nbytes
        may_be_stack = may_be_stack and (file.is_imagej or file.is_shaped)
        if may_be_stack and first.data_offset is not None and file.series[0].is_truncated:
            byte_count = pages[0].nbytes
            offsets = range(first.data_offset, first.data_offset + file.series[0].nbytes, byte_count)
            if offsets[-1] + byte_count > file.filehandle.size:
                raise ValueError(f"it does not hold the {len(offsets)} images that its description declares")
            return [replace(first, data_offset=offset) for offset in offsets]
    return images


def _list_page_images(path: Path, file: Any, page: Any) -> list[TiffImage]:
    plane_count, depth, row_count, column_count, channel_count = page.shaped
    if page.dtype is None or not 0 < math.prod(page.shaped) <= _MAX_SAMPLES:
        raise ValueError(f"page {page.index} declares the shape {page.shape} and {page.bitspersample} bits per sample")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > file.filehandle.size:
        raise ValueError(f"page {page.index} ends beyond the file's {file.filehandle.size} bytes")
    is_gray = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _COLOR_FILTER_ARRAY, _LINEAR_RAW)
    is_jpeg_color = page.photometric == _YCBCR and page.compression in _JPEG_COMPRESSIONS
    if not (is_gray or is_jpeg_color or page.photometric in (_RGB, _PALETTE)):
        raise UserError(f"{path} has PhotometricInterpretation {page.photometric!r}. Save it as greyscale or RGB.")
    dtype = page.dtype.newbyteorder(file.byteorder)
    is_raw = is_gray and page.is_final and plane_count * depth * channel_count == 1 and dtype.kind != "b"
    image = TiffImage(
        path,
        page.offset,
        (row_count, column_count),
        int(page.tags.valueof("Orientation", 1)),
        dtype,
        page.dataoffsets[0] if is_raw and sum(page.databytecounts) >= page.nbytes else None,
        is_min_white=page.photometric == _MIN_IS_WHITE and "PhotometricInterpretation" in page.tags,
    )
    if depth > 1 or (plane_count > 1 and (is_gray or (file.is_shaped and _has_distinct_planes(page)))):
        return [replace(image, plane=plane) for plane in range(plane_count * depth)]
    return [image]


def _has_distinct_planes(page: Any) -> bool:
    """tifffile stores a stack of three or four images as the colour planes of one page, unless told otherwise."""
    planes = page.asarray()
    return not all(np.array_equal(planes[0], plane, equal_nan=True) for plane in planes[1:3])


def read_first_image(path: Path) -> NDArray[Any]:
    """Return the first page as it is displayed: (rows, columns, channels), with 0 for black."""
    image = replace(list_images(path)[0], plane=None)
    samples = image.read_samples()
    if image.is_min_white and samples.dtype.kind == "u":
        samples[..., 0] = ~samples[..., 0]
    return samples


def is_exported_volume(path: Path) -> bool:
    """Return whether `imagej.write_volume` wrote the file. It stores the voxel steps in ImageJ's Info."""
    with open_file(path) as file:
        return '"steps":' in str((file.imagej_metadata or {}).get("Info", ""))
