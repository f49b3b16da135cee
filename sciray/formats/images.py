"""Camera images at their full bit depth. tifffile and OpenCV decode them, since Pillow reduces 16-bit colour to 8."""

from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats import tiff
from sciray.kernels.array_namespace import AnyArray, clamp, get_namespace
from sciray.terrain.site import Array

JPEG_SUFFIXES = (".jpg", ".jpeg")


def read_image(path: Path, encoding: str | None, mask_path: Path | None) -> Array:
    """Return linear (rows, columns, 1 or 3) float32 in the file's range of values. NaN where masked or transparent.

    Args:
        encoding: "linear" or "srgb". None infers it from the bit depth.
        mask_path: an image of the same size, in which 0 marks the pixels to ignore.
    """
    stored = decode_image(path)
    channel_count = stored.shape[2]
    image = (stored[..., 2::-1] if channel_count > 2 else stored[..., :1]).astype(np.float32)
    if (encoding or infer_encoding(stored.dtype)) == "srgb":
        image = _decode_srgb(image, np.iinfo(stored.dtype).max if stored.dtype.kind in "iu" else 1)
    is_valid: Any = np.isfinite(image).all(2)
    if channel_count in (2, 4):
        is_valid &= stored[..., -1] > 0
    if mask_path is not None:
        mask = decode_image(mask_path)[..., :3].max(2)
        if mask.shape != is_valid.shape:
            raise UserError(
                f"the mask {mask_path} is {mask.shape[1]}x{mask.shape[0]}, but {path} is "
                f"{image.shape[1]}x{image.shape[0]}."
            )
        # JPEG compression leaves small values where the mask was 0.
        is_valid &= mask > (mask.max() / 2 if mask_path.suffix.lower() in JPEG_SUFFIXES else 0)
    return np.where(is_valid[..., None], image, np.float32("nan")).astype(np.float32)


def infer_encoding(dtype: np.dtype[Any]) -> str:
    """Return the default encoding of images of that sample type."""
    return "srgb" if dtype == np.uint8 else "linear"


def _decode_srgb(encoded: Array, white_level: float) -> Array:
    """Return linear values from sRGB values. Both range from 0 to `white_level`."""
    power_segment = white_level * ((np.abs(encoded) / white_level + 0.055) / 1.055) ** 2.4
    return np.where(encoded > 0.04045 * white_level, power_segment, encoded / 12.92)


def encode_srgb(linear: AnyArray) -> AnyArray:
    """Return sRGB values from 0 to 1, from linear values whose white level is 1."""
    linear = clamp(linear, 0, 1)
    return get_namespace(linear).where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def decode_image(path: Path) -> Array:
    """Return the stored (rows, columns, channels) samples. The order of the channels is blue, green, red, alpha."""
    if path.suffix.lower() in tiff.SUFFIXES:
        samples = tiff.read_first_image(path)
        return samples[..., [2, 1, 0, *range(3, samples.shape[2])]] if samples.shape[2] > 2 else samples

    import cv2

    # OpenCV would print its own warning about a damaged file. Versions 4 and 5 have this function in different modules.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)
    try:
        stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:  # The file is empty, or declares over 2^30 pixels.
        stored = None
    if stored is None:
        raise UserError(f"{path} is damaged or truncated, or is not a PNG, TIFF or JPEG image. Copy it again.")
    return np.atleast_3d(stored)


def write_image(path: Path, image: Array, dtype: type) -> None:
    """Write a grey or RGB (rows, columns, 1 or 3) image, which is rounded and clipped if `dtype` is an integer type."""
    import cv2

    if np.issubdtype(dtype, np.integer):
        image, options = np.round(image).clip(0, np.iinfo(dtype).max), []
    else:
        # By default, OpenCV 4 applies lossy compression to a floating-point colour TIFF.
        options = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE]
    _, encoded = cv2.imencode(path.suffix, image[..., ::-1].astype(dtype), options)
    path.write_bytes(encoded.tobytes())
