"""The read options of a CT scan, and the combinations of them that have no effect."""

from dataclasses import dataclass, fields

from sciray.errors import UserError, check_ranges
from sciray.formats.ct.field_roles import ROLE_NAMES
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.options import reject_options
from sciray.xray.preparation_options import PreparationOptions

READER_OPTIONS = tuple(field.name for field in fields(VendorOptions) if field.name != "last_view")
"""The options that only some formats accept."""


@dataclass(kw_only=True)
class ScanOptions(PreparationOptions, VendorOptions):
    """How a CT scan is read."""

    mm_per_unit: float | None = None
    """Length of a CT file's unit, where it is not mm."""
    every: int = 1
    """Use every n-th view."""

    def list_stated_corrections(self) -> list[str]:
        names = super().list_stated_corrections()
        if self.rotation_direction is not None:
            names.append("reverses")
        return names


def check_options(options: ScanOptions) -> None:
    """Raise UserError for a value that is out of range, or that another option makes ineffective."""
    check_ranges(
        every=(options.every, 1, 2**16),
        mm_per_unit=(1 if options.mm_per_unit is None else options.mm_per_unit, 1e-9, 1e9),
        air_level=(1 if options.air_level is None else options.air_level, 1e-30, 1e30),
    )
    if options.arc is not None and options.step is not None:
        raise UserError(f"give only one of `arc={options.arc:g}` and `step={options.step:g}`.")
    if options.source_to_axis == 0:
        reject_options(options, ["source_to_detector"], "on a parallel beam, which `source_to_axis=0` selects")
    if options.image_type == "line-integral":
        names = [role for role in ROLE_NAMES if (options.get_field_pattern(role) or "").lower() != "none"]
        reject_options(options, [*names, "air_level"], "with `image_type='line-integral'`")
    if (options.angle_file or "").lower() == "none":
        reject_options(options, ["angle_column", "angle_unit"], "with `angle_file='none'`")
