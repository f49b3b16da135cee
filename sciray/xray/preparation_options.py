"""The options of `preparation.prepare_scan`. The readers import them, so this module must not import torch."""

from dataclasses import dataclass
from typing import Literal

from sciray.xray.image_type import ImageType


@dataclass(kw_only=True)
class PreparationOptions:
    """How a CT scan's images are converted, calibrated and checked."""

    image_type: ImageType | None = None
    """What a CT scan's images hold. The default is what the format states, or else it is inferred from the data."""
    normalize_flux: bool = True
    """Normalise each view's flux by the pixels that measure air."""
    binning: int | None = None
    """Average this many pixels along each side. The default is the smallest binning that fits in memory."""
    calibrate: bool = True
    """Estimate the centre of rotation, the detector roll and the direction of rotation from the data."""
    axis_orientation: Literal["vertical", "horizontal"] | None = None
    """Orientation of the rotation axis in the images. The default is the file's, unless the data contradict it."""
    detector_roll: float | None = None
    """Degrees by which to roll the file's detector about the beam. The default is calibrated."""
    exclude_views: tuple[int, ...] | None = None
    """Indices of the views to exclude, from 0; an empty list keeps all. By default the outliers are excluded."""
    suppress_rings: bool = True
    """Suppress ring artefacts: in counts, remove the pixel offsets that are the same in every view."""
    allow_mismatch: bool = False
    """Continue although the consistency check finds that the projections contradict the geometry. It is recorded."""

    def list_stated_corrections(self) -> list[str]:
        """Return the fields of a Correction that these options fix, and that calibration must not change."""
        values = {"transposes": self.axis_orientation, "roll": self.detector_roll}
        return [name for name, value in values.items() if value is not None]
