"""Selects the measurements that give poses their scale, and checks the options against them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sciray.errors import UserError, check_ranges
from sciray.formats.terrain import image_files, projections
from sciray.formats.terrain.options import DescentOptions
from sciray.formats.terrain.telemetry import REQUIRED_HEADER, Telemetry, find_telemetry, list_tables, read_telemetry
from sciray.options import reject_options

SCALE_OPTIONS = ("telemetry", "altitude", "metres_per_unit")
FRAME_OPTIONS = ("position_frame", "position_crs")
TELEMETRY_OPTIONS = ("position_unit", "height_reference", "ground_height")


def list_telemetry_directories(path: Path, names: Sequence[str], files: Sequence[Path]) -> list[Path]:
    """Return the directories that are searched for tables: that of the input `path`, and those of its images."""
    directories = [path if path.is_dir() else path.parent]
    if files:
        directories += image_files.list_dataset_directories(names[0], files[0])
    return list(dict.fromkeys(directory.resolve() for directory in directories))


def select_telemetry(
    options: DescentOptions, path: Path, names: Sequence[str], files: Sequence[Path], *, is_metric: bool = False
) -> Telemetry | None:
    """Return the measurements that give the poses their scale, or None if `options.metres_per_unit` does.

    Args:
        path: the input, as the user named it.
        names: the frames.
        files: their images, which may have GPS tags.
        is_metric: whether the poses are in metres already. Their file then lists them in the order of capture.
    """
    if options.metres_per_unit is not None:
        reject_options(options, ("telemetry", "altitude", *TELEMETRY_OPTIONS), "with `metres_per_unit`")
        check_ranges(metres_per_unit=(options.metres_per_unit, 1e-9, 1e9))
        return None
    if options.altitude is not None:
        reject_options(options, ("telemetry", *FRAME_OPTIONS, *TELEMETRY_OPTIONS), "with `altitude`")
        check_ranges(altitude=(options.altitude, 1e-3, 1e7))
        first_index = 0 if is_metric else image_files.get_capture_order(names)[0]
        altitudes = np.where(np.arange(len(names)) == first_index, options.altitude, np.nan)
        return Telemetry(f"`altitude`, for {names[first_index]}", altitudes)

    directories = list_telemetry_directories(path, names, files)
    if options.telemetry:
        telemetry: Telemetry | None = read_telemetry(options.telemetry, names, options)
    else:
        telemetry = find_telemetry(directories, names, files, options)
    if telemetry is None:
        message = (
            "poses from images alone have no scale. Give `telemetry` with a table of each frame's altitude or "
            "position, or `altitude` for the first frame, or `metres_per_unit` for a model that is level already."
        )
        if tables := list_tables(directories):
            message += f" {tables[0]} was not used: it needs {REQUIRED_HEADER}."
        raise UserError(message)
    check_telemetry_options(telemetry, options)
    return telemetry


def check_telemetry_options(telemetry: Telemetry, options: DescentOptions) -> None:
    """Raise UserError for an option that has no effect on `telemetry`, contradicts it, or is needed and missing."""
    source = telemetry.source
    if all(telemetry.has_units):
        reject_options(options, ["position_unit"], f"on {source}, whose units are stated")
    if telemetry.horizontal is None:
        reject_options(options, (*FRAME_OPTIONS, "ground_height"), f"on {source}, which has no horizontal positions")
    check_ranges(ground_height=(options.ground_height, -1e5, 1e5))
    if telemetry.frame == "geodetic" and options.position_frame not in (None, "geodetic"):
        raise UserError(f"{source} has latitudes, not x and y. Leave out `position_frame={options.position_frame!r}`.")
    is_geodetic = "geodetic" in (telemetry.frame, options.position_frame)
    if is_geodetic and not (options.body or telemetry.body or options.position_crs):
        raise UserError(f"{source} has latitudes, but their body is unknown. Give `body`.")
    if options.position_frame == "projected" and not options.position_crs:
        raise UserError("`position_frame='projected'` needs `position_crs`.")
    if options.position_crs:
        projections.parse_crs(options.position_crs)
