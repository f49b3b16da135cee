"""Tables as spreadsheets, R, pandas and ExifTool save them. Columns and units are found by their headers."""

import csv
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError
from sciray.formats import text

SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
METERS_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1.0),
    **dict.fromkeys(("km", "kilometer", "kilometers", "kilometre", "kilometres"), 1000.0),
    **dict.fromkeys(("ft", "foot", "feet"), 0.3048),
    **dict.fromkeys(("usft", "ftus", "footus", "ussurveyfoot", "ussurveyfeet"), 1200 / 3937),
    "cm": 0.01,
    "mm": 0.001,
}
"""By the lower-case letters of the unit's name."""
_DEGREES_PER_UNIT = {
    **dict.fromkeys(("deg", "degree", "degrees", "dd", "dms"), 1.0),
    **dict.fromkeys(("rad", "radian", "radians"), 180 / math.pi),
}
_UNITS = {"length": METERS_PER_UNIT, "angle": _DEGREES_PER_UNIT, "text": {}}
_FILLER_WORDS = ("in", "decimal", "wgs", "coordinate", "coord", "position", "pos", "camera", "cam")
_MISSING_VALUES = ("", "-", "nan", "na", "n/a", "#n/a", "null", "none")
_MAX_TITLE_LINES = 200
_SEXAGESIMAL = re.compile(
    r"(?P<before>[-+NSEW]?)\s*(?P<degrees>[\d.,]+)\s*(?:°|deg|d|:)?\s*"
    r"(?:(?<=\D)(?P<minutes>[\d.,]+)\s*['\u2032:]?\s*(?:(?<=\D)(?P<seconds>[\d.,]+)\s*[\"\u2033']*)?)?\s*(?P<after>[NSEW]?)"
)
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}(?P<separator>[,.'\s])\d{3}((?P=separator)\d{3})*(?!(?P=separator))[.,]\d+")
"""With both a thousands separator and a decimal mark, which makes it unambiguous."""
_LENGTH_WITH_UNIT = re.compile(r"(?P<value>[-+\d.,]+)\s*(?P<unit>[a-z]+)(?: (?P<side>above|below) sea level)?")


class Quantity(NamedTuple):
    pattern: str
    """A regular expression for the header's letters in lower case, without its unit."""
    kind: Literal["length", "angle", "text"]


@dataclass(frozen=True)
class Column:
    header: str
    values: NDArray[Any]
    """Metres or degrees if `has_unit`, else as written. NaN where a number is missing."""
    has_unit: bool


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Column]
    """By the names of their quantities."""
    other_headers: tuple[str, ...]


class _Match(NamedTuple):
    cell_index: int
    unit: float | None
    """In metres or degrees."""


class _Header(NamedTuple):
    line_index: int
    separator: str
    cells: list[str]
    matches: dict[str, _Match]


def read_table(path: Path, quantities: Mapping[str, Quantity], column_sets: Sequence[Sequence[str]]) -> Table | None:
    """Return the columns of `quantities`, or None if no header line has all quantities of one of `column_sets`."""
    lines = text.read_lines(path)
    if (header := _find_header(lines, quantities, column_sets, path)) is None:
        return None
    rows = _align_rows(_split_rows(lines, header), header, path)
    units = {name: match.unit for name, match in header.matches.items()}
    if rows and (row_units := _parse_unit_row(rows[min(rows)], header, quantities)):
        units |= row_units
        del rows[min(rows)]
    columns = {}
    for name, match in header.matches.items():
        cells_by_line = {number: cells[match.cell_index] for number, cells in rows.items()}
        values, has_unit = _parse_column(cells_by_line, quantities[name].kind, units[name], header.separator, path)
        columns[name] = Column(header.cells[match.cell_index], values, has_unit)
    matched_indices = {match.cell_index for match in header.matches.values()}
    return Table(columns, tuple(cell for index, cell in enumerate(header.cells) if index not in matched_indices))


def get_letters(name: str) -> str:
    """Return the letters of a header or of a unit's name, in lower case."""
    return re.sub(r"[^a-z]", "", name.lower())


def _find_header(
    lines: list[str], quantities: Mapping[str, Quantity], column_sets: Sequence[Sequence[str]], path: Path
) -> _Header | None:
    # Spaces come last, since a title such as "Image altitude log" would pass for a header.
    for separators in (",;\t|", " "):
        for (line_index, line), separator in itertools.product(enumerate(lines[:_MAX_TITLE_LINES]), separators):
            cells = _split_header(line, separator)
            matches = _match_headers(cells, quantities)
            if not any(set(column_set) <= set(matches) for column_set in column_sets):
                continue
            for name, (first, *others) in matches.items():
                if others and quantities[name].kind != "text":
                    raise UserError(
                        f'the columns "{cells[first.cell_index]}" and "{cells[others[-1].cell_index]}" on line '
                        f"{line_index + 1} of {path} name the same quantity twice. Rename one."
                    )
            return _Header(line_index, separator, cells, {name: matches[name][0] for name in matches})
    return None


def _split_header(line: str, separator: str) -> list[str]:
    line = line[:4096].lstrip("# ")
    if separator == " ":  # A unit in brackets belongs to the name before it.
        line = re.sub(r"\s*[(\[][^)\]]*[)\]]", lambda unit: re.sub(r"\s+", "_", unit[0]), line)
    return _split_line(line, separator)


def _match_headers(cells: list[str], quantities: Mapping[str, Quantity]) -> dict[str, list[_Match]]:
    """Return the cells that name each quantity, for the quantities that any cell names."""
    has_image_size = any(cell.lower() in ("width", "w") for cell in cells)
    matches: dict[str, list[_Match]] = {}
    for cell_index, cell in enumerate(cells):
        if has_image_size and cell.lower() in ("height", "h"):
            continue
        for name, quantity in quantities.items():
            if match := _match_header(cell, cell_index, quantity):
                matches.setdefault(name, []).append(match)
    return matches


def _match_header(cell: str, cell_index: int, quantity: Quantity) -> _Match | None:
    """Match `cell` to `quantity`. A unit may be a separate word anywhere after the first, or a suffix."""
    units = _UNITS[quantity.kind]
    words = [word for word in re.findall(r"[a-z]+", cell.lower()) if word not in _FILLER_WORDS]
    if not words:
        return None
    name = "".join(words)
    if re.fullmatch(quantity.pattern, name):
        return _Match(cell_index, None)
    for unit, factor in units.items():
        for remainder in (name.removesuffix(unit), "".join([words[0], *(word for word in words[1:] if word != unit)])):
            if remainder != name and re.fullmatch(quantity.pattern, remainder):
                return _Match(cell_index, factor)
    return None


def _split_line(line: str, separator: str) -> list[str]:
    """Return the cells, without the empty ones at the end."""
    line = line[:65536].replace("\0", "")
    if separator == " ":
        line = " ".join(line.split())
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_rows(lines: list[str], header: _Header) -> dict[int, list[str]]:
    """Return the cells of the lines under `header` by line number, without comments and repetitions of the header."""
    rows = {}
    for number, line in enumerate(lines[header.line_index + 1 :], header.line_index + 2):
        is_comment = line.lstrip().startswith("#") and not line.lstrip().lower().startswith("#n/a")
        cells = _split_line(re.sub(r"(^|\s)#(\s.*|$)", "", line), header.separator)
        if any(cells) and not is_comment and cells != header.cells:
            rows[number] = cells
    return rows


def _align_rows(rows: dict[int, list[str]], header: _Header, path: Path) -> dict[int, list[str]]:
    """Return the rows, by line number, with one cell for each header."""
    width = len(header.cells)
    # R's write.table starts each row with its number, and writes no header for that column.
    row_names = {cells[0] for cells in rows.values() if len(cells) == width + 1 and cells[0].isdecimal()}
    if len(row_names) == len(rows):
        return {number: cells[1:] for number, cells in rows.items()}
    for number, cells in rows.items():
        # Between spaces, nothing marks which cell is the missing one.
        if len(cells) > width or (header.separator == " " and 1 < len(cells) < width):
            raise UserError(
                f"line {number} of {path} has {len(cells)} cells, and the header has {width}. Name every column, and "
                "put quotes around any name or value that contains the separator."
            )
    return {number: cells + [""] * (width - len(cells)) for number, cells in rows.items()}


def _parse_unit_row(cells: list[str], header: _Header, quantities: Mapping[str, Quantity]) -> dict[str, float]:
    """Return the units of a second header line, such as ",m,m,m". It is empty for a row of values."""
    return {
        name: factor
        for name, match in header.matches.items()
        if (factor := _UNITS[quantities[name].kind].get(cells[match.cell_index].lower().strip("()[]")))
    }


def _parse_column(
    cells_by_line: Mapping[int, str], kind: str, unit: float | None, separator: str, path: Path
) -> tuple[NDArray[Any], bool]:
    """Return the values, and whether the header or a cell states their unit."""
    if kind == "text":
        return np.array(list(cells_by_line.values()), str), False
    values, has_unit = [], unit is not None
    for number, cell in cells_by_line.items():
        if match := _GROUPED_NUMBER.fullmatch(cell):
            cell = cell.replace(match["separator"], "")
        value = text.parse_number(cell) * (unit or 1)
        if math.isnan(value):
            value = _parse_angle(cell) if kind == "angle" else _parse_length(cell)
            has_unit |= math.isfinite(value)
        # Between commas, 1,234 could be a thousand as well as a fraction.
        is_ambiguous = separator == "," and re.match(r"-?[1-9]\d{0,2},\d{3}(?!\d)", cell)
        if is_ambiguous or not (math.isfinite(value) or cell.lower() in _MISSING_VALUES):
            raise UserError(f'"{cell}" on line {number} of {path} is not a plain number.')
        values.append(value)
    return np.array(values, float), has_unit


def _parse_angle(cell: str) -> float:
    """Return the degrees of a value such as 47.3 N or 47 deg 18' 3.2" S, or NaN."""
    if not (match := _SEXAGESIMAL.fullmatch(cell)):
        return math.nan
    degrees, minutes, seconds = (text.parse_number(match[name] or "0") for name in ("degrees", "minutes", "seconds"))
    sign = -1 if {match["before"], match["after"]} & set("-SW") else 1
    return sign * (degrees + minutes / 60 + seconds / 3600) if minutes < 60 and seconds <= 60 else math.nan


def _parse_length(cell: str) -> float:
    """Return the metres of a value such as 12 km or 490 m Above Sea Level, or NaN."""
    if not (match := _LENGTH_WITH_UNIT.fullmatch(cell.lower())):
        return math.nan
    sign = -1 if match["side"] == "below" else 1
    return sign * text.parse_number(match["value"]) * METERS_PER_UNIT.get(match["unit"], math.nan)
