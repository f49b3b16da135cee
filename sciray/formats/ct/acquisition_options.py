"""The read options that describe an acquisition whose images have no header."""

from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from sciray.errors import UserError
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.xray.frame_content import FieldRole
from sciray.xray.geometry import Geometry


@dataclass(kw_only=True)
class AcquisitionOptions:
    """The geometry and the files of CT images with no header. A scan.toml beside them has the same names."""

    source_to_axis: float | None = None
    """For CT images with no header: distance from the source to the rotation axis, mm. 0 means a parallel beam."""
    source_to_detector: float | None = None
    """For CT images with no header: distance from the source to the detector, mm."""
    pixel_size: float | None = None
    """For CT images with no header: pixel pitch on the detector, mm."""
    arc: float | None = None
    """For CT images with no header: total rotation in degrees, anticlockwise from above. Negative for clockwise."""
    step: float | None = None
    """The angle between views in degrees, as an alternative to the arc."""
    axis_column: float | None = None
    """Centre of rotation: the column of the axis, counted from 0. The default is the middle; calibration refines it."""
    beam_row: float | None = None
    """The row that is level with the source, counted from 0. The default is the middle."""
    air_level: float | None = None
    """The count through air, if there are no flat fields. The default is measured."""
    images: str | None = None
    """A name or a pattern such as 'proj*' for the projections, where the directory holds several series."""
    flats: str | None = None
    """A name or a pattern for the flat fields, or 'none'. By default they are found by their names or content."""
    darks: str | None = None
    """A name or a pattern for the dark fields, or 'none'. By default they are found by their names or content."""
    stack_order: Literal["projections", "sinograms"] | None = None
    """For plain images and ASTRA: whether a stack is (views, rows, columns) or (rows, views, columns)."""
    angle_file: str | None = None
    """For CT images with no header: the list of measured angles, or 'none'. The default is angles.txt."""
    angle_column: str | None = None
    """The column of that list, by its title or counted from 1. The default is inferred."""
    angle_unit: Literal["degrees", "radians"] | None = None
    """The unit of the angles that a file lists. The default is what it states, else it is inferred from their span."""
    last_view: Literal["keep", "drop"] | None = None
    """By default the last view is dropped if it repeats the first. If an arc is set, a dropped view is at its end."""

    def get_field_pattern(self, role: FieldRole) -> str | None:
        return self.flats if role == "flats" else self.darks

    def compute_step(self, view_count: int) -> float:
        """Return the degrees between views, from `step` or else from `arc`, one of which must be set."""
        if self.step is not None:
            return self.step
        assert self.arc is not None
        # A last view that is dropped lies at the end of the arc.
        step_count = view_count - 1 if self.last_view == "drop" else view_count
        return self.arc / max(step_count, 1)

    def build_geometry(self, degrees: ArrayLike, shape: tuple[int, ...], pitch: tuple[float, float]) -> Geometry:
        """Return a turntable geometry with these distances and this axis position. `pitch` is height and width, mm."""
        distances = None
        if self.source_to_axis:
            if self.source_to_detector is None:
                raise UserError(
                    f"`source_to_axis={self.source_to_axis:g}` is a cone beam, which needs `source_to_detector`."
                )
            distances = self.source_to_axis, self.source_to_detector
        row_count, column_count = shape
        row_offset = 0 if self.beam_row is None else self.beam_row - (row_count - 1) / 2
        column_offset = 0 if self.axis_column is None else self.axis_column - (column_count - 1) / 2
        offset = row_offset * pitch[0], -column_offset * pitch[1]
        return build_turntable_geometry(degrees, shape, pitch, distances, offset)
