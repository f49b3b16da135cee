"""Operations on the images of a descent and on DEM rasters, in NumPy. NaN marks a missing value."""

from collections.abc import Sequence

import numpy as np

from sciray.terrain.site import Array

_MAX_BORDER_LEVEL = 0.03
"""The brightness below which a pixel is black, relative to the 90th percentile of the pixels' maxima."""


def bin_pixels(image: Array, factor: int) -> Array:
    """Return the means of `factor` x `factor` blocks of a (rows, columns, channels) image, without partial blocks."""
    if factor == 1:
        return image
    row_count, column_count = (size // factor for size in image.shape[:2])
    blocks = image[: row_count * factor, : column_count * factor].reshape(row_count, factor, column_count, factor, -1)
    return blocks.mean((1, 3))


def stack_images(images: Sequence[Array]) -> Array:
    """Return (F, rows, columns, channels) float32, with smaller images padded with NaN.

    A border that is black in every image, as outside a fisheye's image circle, is set to NaN too.
    """
    from scipy import ndimage

    stack = np.full((len(images), *np.max([image.shape for image in images], 0)), np.nan, np.float32)
    for padded_image, image in zip(stack, images, strict=True):
        padded_image[: image.shape[0], : image.shape[1]] = image
    maxima = np.nan_to_num(np.fmax.reduce(stack, (0, 3)))
    is_black = maxima < _MAX_BORDER_LEVEL * np.quantile(maxima, 0.9)
    labels = ndimage.label(np.pad(is_black, 1, constant_values=True))[0]
    stack[:, labels[1:-1, 1:-1] == labels[0, 0]] = np.nan
    return stack


def interpolate_raster(values: Array, coordinates: Array) -> Array:
    """Return (N,) cubic-spline samples of 2-D `values` at (2, N) row and column indices, with NaN in its holes."""
    from scipy import ndimage

    is_hole = ~np.isfinite(values)
    if is_hole.any():
        # The spline's prefilter would propagate a NaN over the whole raster.
        nearest_indices = ndimage.distance_transform_edt(is_hole, return_distances=False, return_indices=True)
        values = np.nan_to_num(values[tuple(nearest_indices)])
    samples = ndimage.map_coordinates(values, coordinates, mode="nearest")
    return np.where(ndimage.map_coordinates(is_hole, coordinates, order=0, mode="nearest"), np.nan, samples)
