"""Converts detector images to line integrals: flat-field correction, flux normalisation and bad-pixel masking."""

import math
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.xray.air import find_air, measure_robust_level, subsample_frame
from sciray.xray.grid import Array

_FLUX_TOLERANCE = 0.03
"""A smaller relative change of the flux is corrected without a note."""
_MIN_AIR_LEVEL = 0.5
"""Transmission relative to the flat field. A darker plateau is treated as material."""
_MAX_FLUX_CHANGE = 5.0
"""A view whose air is darker or brighter by a greater factor is not normalised, so the consistency check finds it."""
_MIN_AIR_OFFSET = 0.05
"""Fraction of the peak line integral. A smaller value in air may be scatter, which the solvers model."""
_NEIGHBOR_KERNEL = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)


class Conversion(Protocol):
    """The conversion of one scan's frames, which is estimated from a few of them."""

    @property
    def notes(self) -> tuple[str, ...]: ...

    def to_line_integrals(self, frame: Array) -> Array:
        """Return (rows, columns) float32 values, with NaN for the pixels that are masked."""


@dataclass(frozen=True, eq=False)
class AirOffsetCorrection:
    """Subtracts the value of air from frames that are line integrals already."""

    air_pixels: NDArray[np.integer]
    """Flat indices. Empty if there is nothing to correct."""
    notes: tuple[str, ...] = ()

    @classmethod
    def from_frames(cls, frames: list[Array]) -> Self:
        values = np.array([subsample_frame(frame) for frame in frames])
        if np.isfinite(values).any() and (peak := float(np.quantile(values[np.isfinite(values)], 0.999))) > 0:
            air = find_air(frames, (0.002 * peak,))
            offsets = np.array([measure_robust_level(frame.flat[air.pixels]).mean for frame in frames])
            if air.is_plateau and _MIN_AIR_OFFSET < np.median(np.abs(offsets)) / peak < 1 - _MIN_AIR_LEVEL:
                note = f"air has a line integral of {np.median(offsets):.3g}, which was subtracted from each view."
                return cls(air.pixels, (note,))
        return cls(np.arange(0))

    def to_line_integrals(self, frame: Array) -> Array:
        if not len(self.air_pixels):
            return frame
        return frame - np.float32(measure_robust_level(frame.flat[self.air_pixels]).mean)


@dataclass(frozen=True, eq=False)
class FlatFieldCorrection:
    """Computes -ln((frame - dark) / (flux * flat)). Its images are (rows, columns)."""

    dark: Array | float
    flat: Array
    """The flat field less the dark field. NaN for a pixel that is dead or stuck."""
    saturation: float
    """The count from which a pixel is masked."""
    air_pixels: NDArray[np.integer]
    """Flat indices of the pixels that measure each view's flux. Empty if there are none."""
    shows_air: bool
    """Whether the brightest pixels form a plateau."""
    photon_transmission: float
    """The transmission of one photon, estimated as the variance over the mean in air."""
    full_scale: float | None
    """For inverted images: the value that they were subtracted from."""
    notes: tuple[str, ...]

    @classmethod
    def from_frames(
        cls,
        frames: list[Array],
        flat: Array | float | None,
        dark: Array | None,
        *,
        is_inverted: bool = False,
        normalizes_flux: bool = True,
    ) -> Self:
        """Estimate the correction from a few views.

        Args:
            frames: (rows, columns) counts.
            flat: the mean flat field, or the count in air, or None to measure that count in `frames`.
            dark: the mean dark field, if there is one.
            is_inverted: whether all of these hold the full scale minus the counts.
            normalizes_flux: whether each view is divided by its own level in air.
        """
        max_value = float(max(np.nanmax(frame) for frame in frames))
        full_scale = _find_full_scale(frames[0].dtype, max_value) if is_inverted else None
        if full_scale is not None:
            frames = [full_scale - frame.astype(np.float32) for frame in frames]
            flat = None if flat is None else full_scale - flat
            dark = None if dark is None else full_scale - dark
            max_value = float(max(np.nanmax(frame) for frame in frames))
        dark_level = 0.0 if dark is None else dark
        flat_field = np.full(frames[0].shape, 1 if flat is None else flat - dark_level, np.float32)
        _mask_bad_pixels(flat_field, frames)
        transmissions: list[Array] = [((frame - dark_level) / flat_field).astype(np.float32) for frame in frames]
        with np.errstate(invalid="ignore", divide="ignore"):
            air = find_air([-np.log(view) for view in _select_exposed_views(transmissions)], (0.005, 0.02))
        levels, deviations = np.array([measure_robust_level(view.flat[air.pixels]) for view in transmissions]).T
        level = float(np.nanmedian(levels)) if np.isfinite(levels).any() else 0.0
        if not level > 0:
            raise UserError(
                f"the projections are no brighter than the dark fields: their brightest region has a relative level of "
                f"{level:.3g}. Check the files, and `darks`."
            )

        notes = []
        air_count = level * float(np.nanmedian(subsample_frame(flat_field)))
        is_air = level > 1 or (air.is_plateau and level > _MIN_AIR_LEVEL)
        if flat is None:
            is_air = air.is_plateau or float(np.ptp(levels[np.isfinite(levels)])) < 0.1 * level
            notes.append(
                f"there is no flat field, so the brightest part of the views, at {air_count:.5g} counts, is taken for "
                "air. If it is not air, set `air_level`."
            )
        elif normalizes_flux and is_air and abs(level - 1) > _FLUX_TOLERANCE:
            notes.append(
                f"air is {level:.2f} times as bright as its reference, so `normalize_flux` uses "
                f"{air_count:.5g} counts as the open-beam level."
            )
        elif not is_air and not isinstance(flat, np.ndarray):
            notes.append(f"no air is in view, so its level is taken to be {flat:g}. If it is not, set `air_level`.")
        is_normalized = normalizes_flux and is_air
        if flat is None or is_normalized:
            flat_field *= level
            levels, deviations = levels / level, deviations / level
        exposed_levels = levels[np.abs(np.log(levels.clip(1e-9))) < math.log(_MAX_FLUX_CHANGE)]
        if is_normalized and np.ptp(exposed_levels) > _FLUX_TOLERANCE:
            notes.append(
                f"the flux varies by {np.ptp(exposed_levels):.0%} or more, so each view was normalised on air."
            )

        saturation = max_value if _is_full_scale(max_value) else np.inf
        if np.nanmedian((flat_field + dark_level).flat[air.pixels]) >= 0.999 * saturation:
            saturated_fraction = np.mean([subsample_frame(frame) >= saturation for frame in frames])
            saturation = np.inf
            notes.append(
                f"air saturates the detector, in {saturated_fraction:.0%} of the pixels. They count as air, "
                "so thin parts are lost and the attenuation is too low."
            )
        if isinstance(flat, np.ndarray) and _is_full_scale(float(np.median(flat))) and np.ptp(flat) < 1:
            notes.append(
                f"the flat field is saturated at {np.median(flat):.0f} counts, so it does not correct the detector's "
                "gain, and the line integrals have an unknown offset."
            )
        return cls(
            dark=dark_level,
            flat=flat_field,
            saturation=saturation,
            air_pixels=air.pixels if is_normalized else np.arange(0),
            shows_air=air.is_plateau,
            photon_transmission=float(np.nanmedian(deviations**2 / levels.clip(1e-9))),
            full_scale=full_scale,
            notes=tuple(notes),
        )

    def to_line_integrals(self, frame: Array) -> Array:
        """Return float32 line integrals, with NaN for dead, hot, saturated and photon-starved pixels."""
        frame = frame if self.full_scale is None else self.full_scale - frame.astype(np.float32)
        transmission = frame.astype(np.float32)
        transmission -= self.dark
        transmission /= self.flat
        is_masked = (frame >= self.saturation) | _find_spikes(frame) | self._find_starved_pixels(transmission)
        transmission[is_masked] = np.nan
        flux = measure_robust_level(transmission.flat[self.air_pixels]).mean
        flux = flux if 1 / _MAX_FLUX_CHANGE < flux < _MAX_FLUX_CHANGE else 1.0
        # The logarithm of a Poisson count is biased; half a photon cancels that to second order.
        transmission += self.photon_transmission / 2
        np.log(transmission, out=transmission)
        return np.subtract(np.float32(math.log(flux)), transmission, out=transmission)

    def _find_starved_pixels(self, transmission: Array) -> NDArray[np.bool_]:
        """Return the pixels without signal, except where a count of 0 is likely: masking those would add a bias."""
        import cv2

        is_empty = transmission <= 0
        if is_empty.any():
            local_mean = cv2.blur(np.nan_to_num(transmission), (3, 3))
            is_low_count = (0.5 * self.photon_transmission < local_mean) & (local_mean < 10 * self.photon_transmission)
            is_empty &= ~((transmission == 0) & is_low_count)
        return is_empty


def _is_full_scale(value: float) -> bool:
    """Return whether `value` is 2^n - 1, for 8 or more bits."""
    return value >= 255 and value.is_integer() and int(value + 1).bit_count() == 1


def _find_full_scale(dtype: np.dtype, max_value: float) -> float:
    """Return the largest value of the smallest common bit depth that holds `max_value`, or 1 for fractions."""
    if dtype.kind == "f" and max_value <= 1:
        return 1.0
    return float(next((2**bits - 1 for bits in (8, 12, 14, 16) if max_value < 2**bits), max_value))


def _select_exposed_views(transmissions: list[Array]) -> list[Array]:
    """Return the views that have the beam on. The noise of the others would hide the plateau of air."""
    means = np.array([np.nan_to_num(subsample_frame(view)).mean() for view in transmissions])
    min_mean = np.median(means) / _MAX_FLUX_CHANGE
    return [view for view, mean in zip(transmissions, means, strict=True) if not mean < min_mean] or transmissions


def _mask_bad_pixels(flat_field: Array, frames: list[Array]) -> None:
    """Set the dead, hot and stuck pixels of the dark-corrected `flat_field` to NaN, in place."""
    import cv2

    median = np.nanmedian(subsample_frame(flat_field))
    if not median > 0:
        raise UserError(
            f"the flat fields are no brighter than the dark fields: their median difference is {median:g} counts. "
            "Check whether `flats` and `darks` are swapped."
        )
    local_median = cv2.medianBlur(np.nan_to_num(flat_field), 3)
    is_valid = (flat_field > np.maximum(0.5 * local_median, 0.02 * median)) & (flat_field < 2 * local_median)
    flat_field[~is_valid | _find_stuck_pixels(frames)] = np.nan


def _find_stuck_pixels(frames: list[Array]) -> NDArray[np.bool_]:
    """Return the pixels, also in lines and clusters, that are constant in `frames` while their neighbours change."""
    import cv2

    is_constant = np.logical_and.reduce([frame == frames[0] for frame in frames[1:]])
    if not is_constant.any():
        return is_constant
    first_frame = frames[0].astype(np.float32)
    local_median = cv2.medianBlur(np.nan_to_num(first_frame), 5)
    is_outlier = np.abs(first_frame - local_median) > 0.2 * local_median
    return is_constant & is_outlier & (cv2.blur(is_constant.astype(np.float32), (7, 7)) < 0.4)


def _find_spikes(frame: Array) -> NDArray[np.bool_]:
    """Return the single pixels that are far above (zingers) or far below all eight of their neighbours."""
    import cv2

    if min(frame.shape) < 3:
        return np.zeros(frame.shape, bool)
    frame = np.ascontiguousarray(frame, frame.dtype if frame.dtype in (np.uint8, np.uint16) else np.float32)
    local_max, local_min = cv2.dilate(frame, _NEIGHBOR_KERNEL), cv2.erode(frame, _NEIGHBOR_KERNEL)
    # Shifts keep integer frames in their own type, which is faster.
    is_integer = frame.dtype.kind == "u"
    is_spike = (frame > local_max) & (frame - local_max > (local_max >> 1 if is_integer else local_max / 2))
    is_spike |= frame < (local_min >> 2 if is_integer else local_min / 4)
    # The square root stabilises the Poisson variance, so that photon noise at low counts is not a spike.
    indices = np.flatnonzero(is_spike)
    roots, neighbor_roots = (np.sqrt(np.abs(image.flat[indices], dtype=np.float32)) for image in (frame, local_max))
    is_spike.flat[indices] = np.abs(roots - neighbor_roots) > 3
    return is_spike
