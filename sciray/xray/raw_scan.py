"""A scan as its instrument stored it, with lazily read frames, and its conversion to line integrals."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.manifest import Manifest
from sciray.progress import track_progress
from sciray.sampling import select_evenly
from sciray.xray.flat_field import AirOffsetCorrection, Conversion, FlatFieldCorrection
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array
from sciray.xray.image_type import ImageType, ImageTypeGuess, infer_image_type
from sciray.xray.scan import Scan, compute_block_means

REPEATED_VIEW_NOTE = "the last view repeats the first, and is left out."
_SAMPLED_VIEW_COUNT = 6
"""Views from which the image type and the flat-field correction are estimated."""
_MAX_REFERENCE_COUNT = 32
"""Flat or dark fields that are averaged."""
_MAX_IN_MEMORY_PIXEL_COUNT = 2**29
"""A larger scan is memory-mapped from a temporary file."""


class Frames(Protocol):
    """A sequence of (rows, columns) images, such as an array, an HDF5 data set or `LazyFrames`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Array: ...


@dataclass(frozen=True)
class LazyFrames:
    """Frames that are read on each access."""

    read_frame: Callable[[int], Array]
    frame_count: int

    def __len__(self) -> int:
        return self.frame_count

    def __getitem__(self, index: int, /) -> Array:
        return self.read_frame(int(index))


def select_frames(frames: Frames, indices: NDArray[np.integer]) -> Frames:
    return LazyFrames(lambda index: frames[int(indices[index])], len(indices))


def concatenate_frames(parts: Iterable[Frames]) -> Frames:
    locations = [(frames, index) for frames in parts for index in range(len(frames))]

    def read_frame(index: int) -> Array:
        frames, local_index = locations[index]
        return frames[local_index]

    return LazyFrames(read_frame, len(locations))


@dataclass(frozen=True, eq=False)
class RawScan:
    """The record that every CT reader returns: frames in their stored form, and the stated geometry."""

    frames: Frames
    """One (rows, columns) image for each view: counts or line integrals."""
    geometry: Geometry
    unit: str = "mm"
    flats: Frames = ()
    darks: Frames = ()
    air_level: float | None = None
    """The count through air, if there are no flat fields."""
    image_type: ImageType | None = None
    """What the format states that the frames hold. None if it must be inferred."""
    held_out: Scan | None = None
    notes: tuple[str, ...] = ()
    manifest: Manifest = field(default_factory=Manifest, repr=False)
    view_numbers: NDArray[np.integer] | None = field(default=None, repr=False)
    """(views,) each view's index in the files, after some have been dropped."""

    @classmethod
    def from_scan(cls, scan: Scan) -> Self:
        return cls(scan.projections, scan.geometry, scan.unit, held_out=scan.held_out, notes=scan.notes)

    def get_view_numbers(self) -> NDArray[np.integer]:
        return np.arange(len(self.frames)) if self.view_numbers is None else self.view_numbers

    def select_views(self, views: NDArray[np.integer]) -> Self:
        frames, view_numbers = select_frames(self.frames, views), self.get_view_numbers()[views]
        return replace(self, frames=frames, geometry=self.geometry[views], view_numbers=view_numbers)

    def exclude_views(self, numbers: tuple[int, ...]) -> Self:
        """Return the scan without the views whose indices in its files are `numbers`."""
        return self.select_views(np.flatnonzero(~np.isin(self.get_view_numbers(), numbers)))

    def drop_repeated_view(self) -> Self:
        """Return the scan without its last view if that has the first view's geometry, to within 2% of a step."""
        matrices = self.geometry.compute_projection_matrices()
        if len(matrices) < 3:
            return self
        step = np.abs(matrices[1] - matrices[0]).max()
        if np.abs(matrices[-1] - matrices[0]).max() > 0.02 * step:
            return self
        return replace(self.select_views(np.arange(len(matrices) - 1)), notes=(*self.notes, REPEATED_VIEW_NOTE))

    def _read_frame(self, frames: Frames, index: int) -> Array:
        frame = np.asarray(frames[index])
        if frame.shape != self.geometry.shape:
            raise UserError(
                f"image {index} has {frame.shape} rows and columns, but the geometry is for {self.geometry.shape}."
            )
        return frame

    def _sample_frames(self, frames: Frames, max_count: int) -> list[Array]:
        indices = select_evenly(len(frames), max_count, mode="periodic")
        return [self._read_frame(frames, index) for index in indices.tolist()]

    def _average_references(self, frames: Frames) -> Array | None:
        """Return the mean of flat or dark fields, without each pixel's maximum and minimum, which rejects zingers."""
        if not len(frames):
            return None
        stack = self._sample_frames(frames, _MAX_REFERENCE_COUNT)
        total = sum(frame.astype(np.float32) for frame in stack)
        if len(stack) < 3:
            return np.asarray(total / len(stack))
        return np.asarray((total - np.max(stack, 0) - np.min(stack, 0)) / (len(stack) - 2))

    @cached_property
    def _sampled_frames(self) -> list[Array]:
        return self._sample_frames(self.frames, _SAMPLED_VIEW_COUNT)

    @property
    def has_references(self) -> bool:
        return bool(len(self.flats) or len(self.darks) or self.air_level)

    def guess_image_type(self) -> ImageTypeGuess:
        """Return what the frames appear to hold, regardless of `image_type`."""
        if self.has_references:
            return ImageTypeGuess("counts", "there are flat fields, dark fields or an air level")
        return infer_image_type(self._sampled_frames)

    def resolve_image_type(self) -> ImageType:
        return self.image_type or self.guess_image_type().image_type

    def _fit_conversion(self, image_type: ImageType, normalizes_flux: bool) -> Conversion:
        if image_type == "line-integral":
            if normalizes_flux:
                return AirOffsetCorrection.from_frames(self._sampled_frames)
            return AirOffsetCorrection(np.arange(0))
        flat = self._average_references(self.flats) if len(self.flats) else self.air_level
        fit_correction = partial(
            FlatFieldCorrection.from_frames,
            self._sampled_frames,
            dark=self._average_references(self.darks),
            is_inverted=image_type == "inverted-counts",
            normalizes_flux=normalizes_flux,
        )
        if flat is None and image_type == "transmission":
            # Air is at 1, unless the images show it elsewhere, as counts that were divided by their full scale do.
            measured = fit_correction(None)
            return measured if normalizes_flux and measured.shows_air else fit_correction(1.0)
        return fit_correction(flat)

    def compute_min_binning(self, max_pixel_count: float) -> int:
        """Return the smallest binning that leaves at most `max_pixel_count` pixels in all views."""
        binning = math.ceil(math.sqrt(len(self.frames) * math.prod(self.geometry.shape) / max_pixel_count))
        return min(max(binning, 1), *self.geometry.shape)

    def load_scan(self, binning: int = 1, rows: range | None = None, *, normalizes_flux: bool = True) -> Scan:
        """Return the line integrals of the detector `rows`, binned. Each thread holds one view at its full size."""
        image_type, rows = self.resolve_image_type(), rows or range(self.geometry.shape[0])
        conversion = self._fit_conversion(image_type, normalizes_flux)
        geometry = self.geometry.crop_rows(rows).bin_pixels(binning)
        shape = len(geometry), *geometry.shape
        if math.prod(shape) > _MAX_IN_MEMORY_PIXEL_COUNT:
            with tempfile.TemporaryFile() as file:
                projections: Array = np.memmap(file, np.float32, "w+", shape=shape)
        else:
            projections = np.empty(shape, np.float32)

        def convert_view(view: int) -> int:
            """Store the view in `projections`, and return the number of its masked pixels."""
            image = self._read_frame(self.frames, view)
            with np.errstate(invalid="ignore", divide="ignore"):
                image = conversion.to_line_integrals(image)
            projections[view] = compute_block_means(image[rows.start : rows.stop], binning)
            return image.size - int(np.count_nonzero(np.isfinite(image)))

        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
        try:
            masked_counts = pool.map(convert_view, range(len(geometry)))
            masked_count = sum(track_progress(masked_counts, len(geometry), "Reading the views"))
        finally:
            pool.shutdown(cancel_futures=True)
        notes = [*self.notes, *conversion.notes]
        if masked_count:
            cause = "not finite numbers" if image_type == "line-integral" else "dead, hot, saturated or not a number"
            notes.append(f"{masked_count} pixels are {cause}, and are left out.")
        if binning > 1:
            row_count, column_count = geometry.shape
            notes.append(f"the detector was binned {binning}x{binning}, to {column_count}x{row_count} pixels.")
        return Scan(projections, geometry, self.unit, self.held_out, tuple(notes), self.manifest)
