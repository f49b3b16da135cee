"""Each frame's measured position or altitude, from a table or from the images' GPS tags."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import table
from sciray.formats.table import Column, Quantity
from sciray.formats.terrain import exif
from sciray.formats.terrain.altimetry import COORDINATES, get_signed_degrees
from sciray.formats.terrain.image_files import match_names
from sciray.formats.terrain.options import DescentOptions
from sciray.terrain.site import Array

TABLE_SUFFIXES = (".csv", ".tsv")
REQUIRED_HEADER = "a header with file, and altitude; x, y and z; or latitude, longitude and height"
_ALTITUDE = r"(alt|altitude|height)"
_DATUM = r"(a?msl|asl|hae|ellipsoid(al)?|above(the)?(sphere|ellipsoid|(mean)?sealevel))"
_HEIGHTS = {
    "radius": COORDINATES["radius"],
    "above datum": Quantity(
        rf"(ellips(oid|oidal)?|orthometric|a?msl){_ALTITUDE}|({_ALTITUDE}|elev|elevation){_DATUM}|hae", "length"
    ),
    "absolute": Quantity(rf"(abs|absolute){_ALTITUDE}", "length"),
    "gps": Quantity(rf"(gps|gnss|z){_ALTITUDE}", "length"),
    "height": Quantity(r"height|h", "length"),
    "altitude": Quantity(r"alt|altitude", "length"),
    "elevation": Quantity(r"z?(elev|elevation)", "length"),
    "z": COORDINATES["z"],
    "down": Quantity(r"down", "length"),
    "relative": Quantity(rf"(rel|relative){_ALTITUDE}|{_ALTITUDE}(rel|relative|abovetakeoff)", "length"),
    "radar": Quantity(
        rf"(radar|radio|laser|lidar|agl){_ALTITUDE}|{_ALTITUDE}?(agl|above(the)?(ground|terrain|surface)(level)?)",
        "length",
    ),
}
"""The kinds of vertical coordinate, in order of preference beside latitudes."""
_GROUND_HEIGHTS = ("radar", "relative")
_QUANTITIES = {
    **COORDINATES,
    **_HEIGHTS,
    "file": Quantity(r"(image|img|photo|picture|source|frame)?(file|filename|filepath|path)", "text"),
    "name": Quantity(r"(image|img|photo|picture|frame)?(name|label)|image|img|photo|picture", "text"),
    "frame": Quantity(r"frame", "text"),
    "latitude reference": Quantity(r"(gps)?latituderef", "text"),
    "longitude reference": Quantity(r"(gps)?longituderef", "text"),
}
_NAME_KEYS = ("file", "name", "frame")
_COLUMN_SETS = tuple((name, height) for name in _NAME_KEYS for height in _HEIGHTS)
_HORIZONTAL_HEADER = re.compile(r"latitude|longitude|easting|northing|(?<![a-z])(lat|lon|long|lng|x|y)(?![a-z])")
_UNRELATED_HEADER = re.compile(r"err|acc|sigma|std|var|vel|speed|gyro|mag|quat|rot|res|rate")


@dataclass(frozen=True)
class Telemetry:
    """Its arrays have one row for each frame, which is NaN if that frame has no measurement."""

    source: str
    """The name of the table or of the tags, for messages."""
    heights: Array
    """(F,) values of the vertical coordinate, positive up."""
    horizontal: Array | None = None
    """(F, 2) x and y, or longitude and latitude in degrees."""
    frame: str | None = None
    """The `position_frame` that the headers imply."""
    has_units: tuple[bool, bool, bool] = (True, True, True)
    """Whether each coordinate is known to be in metres or degrees. Otherwise it is as written."""
    height_kind: str = "radar"
    """A key of `_HEIGHTS`."""
    height_header: str = ""
    body: str | None = None
    path: Path | None = None

    @property
    def is_above_ground(self) -> bool:
        """Whether the header implies so. A plain "altitude" is above the ground only without x and y."""
        return self.height_kind in _GROUND_HEIGHTS or (self.height_kind == "altitude" and self.horizontal is None)


def list_tables(directories: Sequence[Path], suffixes: Sequence[str] = TABLE_SUFFIXES) -> list[Path]:
    paths = (path for directory in dict.fromkeys(directories) for path in sorted(directory.glob("[!.]*")))
    return [path for path in paths if path.suffix.lower() in suffixes and path.is_file()]


def find_telemetry(
    directories: Sequence[Path], names: Sequence[str], files: Sequence[Path], options: DescentOptions
) -> Telemetry | None:
    """Return the one table in `directories` that lists the frames `names`, or else the GPS tags of their `files`."""
    tables = {path: table.read_table(path, _QUANTITIES, _COLUMN_SETS) for path in list_tables(directories)}
    if not any(tables.values()):
        for path in list_tables(directories, (".txt", ".tab")):
            with suppress(UserError):  # Prose may resemble a header.
                if path.name not in ("images.txt", "points3D.txt"):  # COLMAP's, which may be large.
                    tables[path] = table.read_table(path, _QUANTITIES, _COLUMN_SETS)
    paths = [path for path, contents in tables.items() if contents and any(_match_rows(contents.columns, names)[1])]
    if len(paths) > 1:
        raise UserError(f"both {paths[0]} and {paths[1].name} could be the telemetry. Name one with `telemetry`.")
    if not paths and (tags := _read_gps_tags(files)):
        return tags
    # Reading a table that lists other names raises the error that explains the mismatch.
    paths = paths or [path for path, contents in tables.items() if contents and path.suffix.lower() in TABLE_SUFFIXES]
    return read_telemetry(paths[0], names, options) if paths else None


def read_telemetry(path: Path, names: Sequence[str], options: DescentOptions) -> Telemetry:
    if (contents := table.read_table(path, _QUANTITIES, _COLUMN_SETS)) is None:
        raise UserError(f"{path} needs {REQUIRED_HEADER}.")
    return _convert_table(contents, path, names, options)


def _match_rows(columns: Mapping[str, Column], names: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """Return the column of names that matches the most frames, and each frame's rows in it."""
    name_columns = [columns[key].values.tolist() for key in _NAME_KEYS if key in columns]
    candidates = [(listed_names, match_names(names, listed_names)) for listed_names in name_columns]
    return max(candidates, key=lambda candidate: sum(map(bool, candidate[1])))


def _find_row_indices(columns: Mapping[str, Column], path: Path, names: Sequence[str]) -> list[int]:
    """Return each frame's row, or -1."""
    listed_names, rows_by_frame = _match_rows(columns, names)
    if not any(rows_by_frame):
        raise UserError(f"{path} lists none of the frames, such as {names[0]}.")
    frame_counts = Counter(row for rows in rows_by_frame for row in rows)
    frames_by_row = match_names(listed_names, names)
    row_indices = []
    for frame_index, (name, rows) in enumerate(zip(names, rows_by_frame, strict=True)):
        # A row for cam1/a.jpg also matches cam2/a.jpg, but less well.
        rows = [row for row in rows if frame_counts[row] == 1 or frame_index in frames_by_row[row]]
        if len(rows) > 1:
            raise UserError(f"{path} lists a frame twice: {name}.")
        if rows and frame_counts[rows[0]] > 1 and len(frames_by_row[rows[0]]) > 1:
            raise UserError(f"{listed_names[rows[0]]} in {path} matches several frames. Add its directory.")
        row_indices.append(rows[0] if rows else -1)
    return row_indices


def _convert_table(contents: table.Table, path: Path, names: Sequence[str], options: DescentOptions) -> Telemetry:
    row_indices, columns = np.array(_find_row_indices(contents.columns, path, names)), {}
    for key, column in contents.columns.items():
        # The row index -1 selects the missing value that is appended.
        missing_value = "" if _QUANTITIES[key].kind == "text" else np.nan
        columns[key] = replace(column, values=np.append(column.values, missing_value)[row_indices])
    height_kinds = [kind for kind in _HEIGHTS if kind in columns and np.isfinite(columns[kind].values).any()]
    if not height_kinds:
        raise UserError(f"{path} has no height for any of the frames.")
    horizontal, frame, has_units = None, None, [True, True]
    is_cartesian = {"x", "y"} <= set(columns)
    prefers_geodetic = options.position_frame == "geodetic" or (
        options.body and not (options.position_frame or options.position_crs)
    )
    if {"longitude", "latitude"} <= set(columns) and (prefers_geodetic or not is_cartesian):
        frame, horizontal = "geodetic", _get_geodetic_coordinates(columns, path)
        if is_cartesian and len(height_kinds) > 1 and "z" in height_kinds:
            height_kinds.remove("z")
    elif is_cartesian:
        horizontal = np.column_stack([columns["x"].values, columns["y"].values])
        has_units = [columns["x"].has_unit, columns["y"].has_unit]
        height_kinds.sort(key=lambda kind: kind not in ("z", "down"))
        headers = table.get_letters(columns["x"].header + columns[height_kinds[0]].header)
        if "ecef" in headers:
            frame = "body-fixed"
        elif re.search("up|down|local", headers):
            frame = "local"
    else:
        _reject_unread_coordinates(contents, path)
        # Alone, a height above the ground gives a scale on any path.
        height_kinds.sort(key=lambda kind: (kind not in _GROUND_HEIGHTS, kind != "altitude"))
    height_kind = height_kinds[0]
    column = columns[height_kind]
    return Telemetry(
        source=path.name,
        heights=-column.values if height_kind == "down" else column.values,
        horizontal=horizontal,
        frame=frame,
        has_units=(has_units[0], has_units[1], column.has_unit),
        height_kind=height_kind,
        height_header=column.header,
        path=path,
    )


def _get_geodetic_coordinates(columns: Mapping[str, Column], path: Path) -> Array:
    """Return (F, 2) degrees east and north. ExifTool may write the hemisphere in a column of its own."""
    coordinates = np.column_stack(get_signed_degrees(columns["longitude"], columns["latitude"], path))
    for axis, (name, letter) in enumerate((("longitude reference", "W"), ("latitude reference", "S"))):
        if name in columns:
            is_negative = np.char.startswith(np.char.upper(columns[name].values), letter)
            coordinates[is_negative, axis] = -np.abs(coordinates[is_negative, axis])
    return coordinates


def _reject_unread_coordinates(contents: table.Table, path: Path) -> None:
    """Raise UserError for unmatched x and y: heights beside them are usually above a datum, and give no scale."""
    headers = [
        column.header for name, column in contents.columns.items() if name in COORDINATES and name not in _HEIGHTS
    ]
    headers += [
        header
        for header in contents.other_headers
        if _HORIZONTAL_HEADER.search(header.lower()) and not _UNRELATED_HEADER.search(header.lower())
    ]
    if headers:
        raise UserError(
            f"the columns {', '.join(headers)} of {path} resemble horizontal coordinates, but are not a known pair. "
            "Name them latitude and longitude, or x and y; or remove them."
        )


def _read_gps_tags(files: Sequence[Path]) -> Telemetry | None:
    positions = np.array([exif.read_position(file) for file in files]).reshape(-1, 3)
    # Cameras write zeros until they have a fix.
    positions[~positions[:, :2].any(1)] = np.nan
    if np.nan_to_num(positions[:, 2]).any():
        positions[positions[:, 2] == 0] = np.nan
    if not np.isfinite(positions).all(1).any():
        return None
    return Telemetry(
        "the GPS tags",
        positions[:, 2],
        positions[:, :2],
        "geodetic",
        height_kind="gps",
        height_header="GPSAltitude",
        body="earth",
    )
