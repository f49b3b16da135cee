"""The record that every descent reader returns: poses whose images have not been loaded yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from sciray.errors import UserError
from sciray.formats import images
from sciray.formats.terrain import image_files
from sciray.manifest import Manifest
from sciray.terrain.descent import Frames
from sciray.terrain.georeference import Similarity
from sciray.terrain.site import Array, Site

MAX_FRAMES = 256
"""The frames of a descent that are loaded."""
MAX_PIXELS = 2**28
"""The values of all its images together, beyond which they are binned."""
_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class PosedImages:
    names: Sequence[str]
    frames: Frames
    read_image: Callable[[int], Array]
    """Returns the image of a frame index, as `images.read_image` does."""
    site: Site | None
    """None if the file names no body and no origin."""
    files: Sequence[Path] = ()
    """The image files, which may have GPS tags."""
    tie_points: Array | None = None
    """(N, 3) in the frame of the poses."""
    notes: tuple[str, ...] = ()
    manifest: Manifest = field(default_factory=Manifest, repr=False)
    is_metric: bool = False
    """The poses are in metres. Otherwise their scale and their axes are arbitrary."""
    is_frame_declared: bool = False
    """The file states that the poses are east, north and up, even if it has no origin."""

    def with_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def with_source(self, format_name: str, path: Path) -> Self:
        """Return the record with its format, and the file or directory that describes it, in the manifest."""
        return replace(self, manifest=replace(self.manifest, format=format_name, path=str(path)))

    def apply_transform(self, similarity: Similarity) -> Self:
        """Return the record with its cameras, Sun directions and tie points transformed."""
        tie_points = None if self.tie_points is None else similarity.transform_points(self.tie_points)
        return replace(self, frames=similarity.transform_frames(self.frames), tie_points=tie_points)


def format_names(names: Sequence[str]) -> str:
    """Return a list of frames for a note. A long one is abbreviated."""
    listed_names, omitted_count = ", ".join(names[:_MAX_LISTED_NAMES]), len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names


def check_image_size(path: Path, image: Array, width: float, height: float) -> None:
    """Raise UserError unless `image` has the size in pixels that its lens was calibrated for."""
    if (height, width) != image.shape[:2]:
        raise UserError(f"{path} is {image.shape[1]}x{image.shape[0]}, but its lens is for {width:g}x{height:g}.")


def record_images(
    manifest: Manifest, files: Sequence[Path], masks: Sequence[Path | None], encoding: str | None
) -> Manifest:
    """Return `manifest` with the images and their masks, and with the inferred encoding if `encoding` is None."""
    manifest = manifest.with_used_files("images", files).with_used_files("masks", filter(None, masks))
    if encoding is not None:
        return manifest
    is_jpeg = files[0].suffix.lower() in images.JPEG_SUFFIXES
    dtype = np.dtype(np.uint8) if is_jpeg else images.decode_image(files[0]).dtype
    return manifest.with_inference("encoding", images.infer_encoding(dtype), f"the images are {dtype}")


def open_images(
    names: Sequence[str],
    frames: Frames,
    files: Sequence[Path],
    sizes: Sequence[tuple[float, float]],
    encoding: str | None,
) -> PosedImages:
    """Return the record of a model with no scale. `sizes` are the width and height that each frame's lens is for."""
    masks = image_files.find_masks(names, files)

    def read_image(index: int) -> Array:
        image = images.read_image(files[index], encoding, masks[index])
        check_image_size(files[index], image, *sizes[index])
        return image

    manifest = record_images(Manifest(), files, masks, encoding)
    return PosedImages(names, frames, read_image, site=None, files=files, manifest=manifest)
