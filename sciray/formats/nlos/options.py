"""The options of all capture readers."""

import math
from dataclasses import dataclass
from typing import Literal

from sciray.errors import UserError
from sciray.nlos.capture import METERS_PER_PICOSECOND


@dataclass(kw_only=True)
class CaptureOptions:
    """How a transient capture is read."""

    bin_ps: float | None = None
    """Width of a transient capture's time bins in picoseconds, if its file has none or a wrong one."""
    wall_size: float | None = None
    """Distance in metres between the first and the last scanned column, if the file has none or a wrong one."""
    time_zero: float | Literal["direct"] | None = None
    """Picoseconds from the start of a histogram to the wall, or "direct" to detect each point's direct return."""
    spot: tuple[float, float] | None = None
    """For a non-confocal capture: x and y of the fixed spot, in metres from the centre of an array."""
    axes: Literal["yxt", "xyt", "tyx", "txy"] | None = None
    """Axis order of an array with no wall positions; y runs down. By default the longest axis is time."""
    counts_variable: str | None = None
    """The array in a MAT or .npz file that holds the histograms."""
    facing: Literal["x", "y", "z", "minus-x", "minus-y", "minus-z"] | None = None
    """For a file with wall positions: the axis of the file that points from the wall to the hidden scene."""
    gate_depth: float | None = None
    """Remove the counts from before this depth in metres. 0 keeps all. The default detects the direct return's end."""
    depth_range: tuple[float, float] | None = None
    """The nearest and the farthest depth to reconstruct, in metres. The default covers every detected object."""

    def validate_capture_options(self) -> None:
        for name, value in (("bin_ps", self.bin_ps), ("wall_size", self.wall_size)):
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"`{name}` must be a positive number, not {value}.")
        if self.spot is not None and not all(map(math.isfinite, self.spot)):
            raise UserError(f"`spot` must be two finite numbers, not {self.spot}.")
        if isinstance(self.time_zero, float) and not math.isfinite(self.time_zero):
            raise UserError(f"`time_zero` must be a finite number, not {self.time_zero}.")

    def require_scale(self) -> tuple[float, float]:
        """Return the bin width in metres of path and the wall size in metres, for a file that states neither."""
        if self.bin_ps is None or self.wall_size is None:
            raise UserError("it states neither its bin width nor its wall size. Give `bin_ps` and `wall_size`.")
        return self.bin_ps * METERS_PER_PICOSECOND, self.wall_size
