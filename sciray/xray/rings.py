"""Ring artefact suppression: removes the offsets of single pixels and columns that are the same in every view."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sciray.sampling import select_evenly
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Array
from sciray.xray.scan import Scan

_MAX_VIEW_COUNT = 256
_MIN_VIEW_COUNT = 16
_SECTOR_COUNT = 8
"""Angular sectors, whose means show whether an offset belongs to the detector or to the object."""
_FALSE_DISCOVERY_RATE = 0.02
_NORMAL_MAD = 0.6745
"""The median absolute deviation of a standard normal distribution."""


class _PixelOffsets(NamedTuple):
    """Each is (rows, columns), in line integrals."""

    offsets: Array
    standard_errors: Array
    mean_image: Array
    """The mean of the median-filtered views."""


def suppress_rings(scan: Scan) -> Scan:
    """Subtract each pixel's mean difference from the median of its row neighbours, where that is significant.

    The projections are changed in place. A scan with no significant offset is returned unchanged, without a note.
    """
    geometry = scan.geometry
    if len(geometry) < _MIN_VIEW_COUNT or not geometry.is_upright:
        return scan
    views = np.argsort(geometry.orbit.arc.angles)[select_evenly(len(geometry), _MAX_VIEW_COUNT, mode="stride")]
    offsets, standard_errors, mean_image = _estimate_offsets(scan.projections, views)
    # Where every pixel has an offset, as from a noisy flat field, many resemble a coaxial structure by chance.
    offset_variance = (np.median(np.abs(offsets)) / _NORMAL_MAD) ** 2 - np.median(standard_errors) ** 2
    is_candidate = (offsets**2 < 4**2 * offset_variance) | ~_find_coaxial_structure(offsets, mean_image, geometry)
    is_ring = _find_significant_offsets(offsets * is_candidate, standard_errors, len(views))
    if not is_ring.any():
        return scan
    correction = offsets * is_ring
    np.subtract(scan.projections, correction, out=scan.projections)
    note = (
        f"rings were suppressed: line integrals changed by {np.sqrt(np.square(correction).mean()):.2g} RMS and by at "
        f"most {np.abs(correction).max():.2g}, where their peak is {scan.peak:.3g}."
    )
    return replace(scan, notes=(*scan.notes, note))


def _estimate_offsets(projections: Array, views: NDArray[np.integer]) -> _PixelOffsets:
    """Return each pixel's mean difference from the median-filtered `views`, which are sorted by angle."""
    shape = projections.shape[1:]
    counts, sums, squares, sector_squares, filtered_sums = np.zeros((5, *shape), np.float32)
    for sector in np.array_split(views, _SECTOR_COUNT):
        sector_counts, sector_sums = np.zeros((2, *shape), np.float32)
        for view in sector:
            filtered = _filter_median_of_five(projections[view])
            with np.errstate(invalid="ignore"):
                detail = projections[view] - filtered
            is_valid = np.isfinite(detail)
            detail = np.where(is_valid, detail, 0)
            sector_counts += is_valid
            sector_sums += detail
            squares += detail**2
            filtered_sums += np.where(is_valid, filtered, 0)
        counts += sector_counts
        sums += sector_sums
        sector_squares += sector_sums**2 / sector_counts.clip(1)
    has_enough_views, counts = counts >= _MIN_VIEW_COUNT / 2, counts.clip(2)
    offsets = sums / counts * has_enough_views
    # A feature of the object stays on a pixel for a range of angles, so it varies between sectors more than noise does.
    variances = np.maximum(
        (squares - sums * offsets) / (counts - 1), (sector_squares - sums * offsets) / (_SECTOR_COUNT - 1)
    )
    return _PixelOffsets(offsets, np.sqrt(variances.clip(0) / counts), filtered_sums / counts)


def _find_significant_offsets(offsets: Array, standard_errors: Array, view_count: int) -> NDArray[np.bool_]:
    """Return the pixels that Student's t-test selects, by the Benjamini-Hochberg procedure."""
    from scipy.special import stdtr

    # The floor excludes rounding errors, which are identical in every view of a noise-free symmetric object.
    p_values = 2 * stdtr(view_count - 1, -np.abs(offsets) / standard_errors.clip(1e-5))
    ascending = np.sort(p_values, axis=None)
    accepted = ascending[ascending <= _FALSE_DISCOVERY_RATE * np.arange(1, ascending.size + 1) / ascending.size]
    return p_values <= accepted.max(initial=-1)


def _find_coaxial_structure(offsets: Array, mean_image: Array, geometry: Geometry) -> NDArray[np.bool_]:
    """Return the pixels whose offset comes from a wire on the axis or a tube around it, which no view changes either.

    Such a feature has a mirror image across the axis. If that lies off the detector, the edge that the tube's wall
    leaves in `mean_image` identifies it.
    """
    from scipy import ndimage

    row_count, column_count = geometry.shape
    axis_points = geometry.orbit.center + np.outer([0, 1], geometry.orbit.axes[2] * geometry.resolution)
    axis_pixels = geometry[[0]].compute_projection_matrices()[0] @ np.column_stack([axis_points, [1, 1]]).T
    (row, next_row), (column, next_column) = axis_pixels[:2] / axis_pixels[2]
    axis_columns = column + (np.arange(row_count)[:, None] - row) * (next_column - column) / (next_row - row)
    mirror_columns = np.rint(2 * axis_columns - np.arange(column_count)).astype(int)
    has_mirror = (mirror_columns >= 0) & (mirror_columns < column_count)
    curvature = np.abs(ndimage.correlate1d(mean_image, [1, 0, -2, 0, 1], mode="nearest"))
    is_structure = ~has_mirror & (ndimage.maximum_filter1d(curvature, 7) > np.abs(offsets) / 2)
    for signed_offsets in (offsets, -offsets):
        mirrored = np.take_along_axis(
            ndimage.maximum_filter(signed_offsets, 3), mirror_columns.clip(0, column_count - 1), 1
        )
        is_structure |= has_mirror & (signed_offsets > 0) & (mirrored > 0.5 * signed_offsets)
    return is_structure


def _filter_median_of_five(image: np.ndarray) -> np.ndarray:
    """Return the five-pixel median along the rows, by a sorting network. A general filter is 20 times slower."""
    padded = np.pad(image, ((0, 0), (2, 2)), "edge")
    a, b, c, d, e = (padded[:, shift : shift + image.shape[1]] for shift in range(5))
    low, high = np.maximum(np.minimum(a, b), np.minimum(d, e)), np.minimum(np.maximum(a, b), np.maximum(d, e))
    return np.clip(c, np.minimum(low, high), np.maximum(low, high))
