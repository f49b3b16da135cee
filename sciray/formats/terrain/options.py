"""The read options of a descent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(kw_only=True)
class DescentOptions:
    """Metadata that a descent's files may lack."""

    body: Literal["moon", "mars", "mercury", "earth"] | None = None
    """The body that the descent is on, if its files do not state it."""
    sun: tuple[float, float] | None = None
    """The Sun's azimuth, clockwise from north, and elevation, in degrees."""
    encoding: Literal["linear", "srgb"] | None = None
    """The transfer function of a descent's images. The default is srgb for 8 bits, and linear otherwise."""
    telemetry: Path | None = None
    """A table of each frame's altitude or position, for poses with no scale. The default is a CSV file beside them."""
    altitude: float | None = None
    """The first frame's altitude above the ground in metres, instead of telemetry."""
    metres_per_unit: float | None = None
    """The length of the unit of a model whose z is up already, instead of telemetry."""
    position_frame: Literal["local", "body-fixed", "projected", "geodetic"] | None = None
    """The frame of x, y and z in the telemetry or the poses: east, north and up; from the body's centre (ECEF); map
    coordinates in the positions' CRS; or longitude, latitude and height."""
    position_crs: str | None = None
    """The CRS of the positions' x and y: a code such as EPSG:32632, a PROJ string or WKT."""
    position_unit: Literal["m", "km", "ft", "usft"] | None = None
    """The unit of telemetry columns whose headers state none. The default is that of the positions' CRS, or metres."""
    height_reference: Literal["datum", "ground"] | None = None
    """Whether the telemetry's heights are above a datum, such as the sphere or sea level, or above the ground."""
    ground_height: float | None = None
    """The ground's height above the body's sphere in metres, for latitudes with heights above the ground."""
