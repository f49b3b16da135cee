"""Reads measured angles from a table or an array, and infers their column and their unit."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import text, volumes
from sciray.formats.ct import series, stacks
from sciray.formats.ct.acquisition_options import AcquisitionOptions
from sciray.formats.ct.stacks import ImageSource
from sciray.manifest import Manifest
from sciray.xray.grid import Array

OPTIONS = ("angle_file", "angle_column", "angle_unit")
_LIST_NAME = r"((projection|rotation|view)s?[_ -]?)?(angle|theta)s?([_ -]?(deg|degrees|rad|radians))?"
_SUFFIXES = (".txt", ".csv", ".tsv", ".dat", ".npy")
_ANGLE_TITLE = r"angle|theta|omega|phi|rot|winkel|\b(deg|rad)(ree|ian)?s?\b|\N{DEGREE SIGN}"
_UNIT_TITLES = {"degrees": r"\bdeg(ree)?s?\b|\N{DEGREE SIGN}", "radians": r"\brad(ian)?s?\b"}
_MAX_RADIAN_SPAN = 13
"""Two revolutions in radians. A scan rarely spans so few degrees."""
_MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class AngleList:
    degrees: Array
    """(N,) in the order of the file."""
    image_names: list[str]
    """The image file that each line names. Empty if the table has no such column."""
    manifest: Manifest
    """The inferences."""


@dataclass(frozen=True)
class _Table:
    columns: list[list[str]]
    titles: list[str]
    """One for each column, which may be empty."""
    heading: str = ""
    """All the text above the numbers."""
    line_numbers: tuple[int, ...] = ()


def find_angle_list(directory: Path, projections: ImageSource, name: str | None) -> ImageSource | None:
    """Return the list called `name`, or else the one in or beside the file of the `projections`."""
    members = stacks.read_member_shapes(projections.path) if projections.member is not None else {}
    if name is not None:
        if name.lower() == "none":
            return None
        if name in members:
            return ImageSource(projections.path, name)
        if not (directory / name).is_file():
            raise UserError(f"`angle_file={name!r}` does not exist in {directory}.")
        return ImageSource(directory / name)
    if member := next((member for member in members if re.fullmatch(_LIST_NAME, member.lower())), None):
        return ImageSource(projections.path, member)
    files = [path for path in series.list_directory(directory) if path.suffix.lower() in _SUFFIXES]
    for prefix in (re.escape(projections.path.stem.lower()) + r"[_ .-]", ""):
        if matches := [path for path in files if re.fullmatch(prefix + _LIST_NAME, path.stem.lower())]:
            return ImageSource(min(matches, key=lambda path: _SUFFIXES.index(path.suffix.lower())))
    return None


def read_angle_list(source: ImageSource, options: AcquisitionOptions, nominal_arc: float | None) -> AngleList:
    """Return the angles in `source`. `nominal_arc`, in degrees, decides the unit if the list names none."""
    if source.member is not None or source.path.suffix.lower() == ".npy":
        values = stacks.read_member(source.path, source.member) if source.member else volumes.read_array(source.path)
        columns = np.atleast_2d(np.squeeze(values).T).astype(float).astype(str).tolist()
        table = _Table(columns, [""] * len(columns), line_numbers=tuple(range(1, len(columns[0]) + 1)))
    else:
        table = _parse_table(source.path, options.angle_column)
    index, manifest = _select_column(source, table, options.angle_column)
    angles = _convert_cells(table.columns[index])
    for cell, angle, line_number in zip(table.columns[index], angles, table.line_numbers, strict=True):
        if not math.isfinite(angle):
            raise UserError(f"line {line_number} of {source} has '{cell}' for its angle, which is not a number.")

    unit = options.angle_unit or _find_unit([table.titles[index], table.heading, source.member or source.path.stem])
    if unit is None:
        span = float(np.ptp(angles))
        unit = _infer_unit(span, nominal_arc)
        manifest = manifest.with_inference("angle_unit", unit, f"the angles name no unit, and span {span:.4g}")
    names = next((column for column in table.columns if _is_image_name(column[0])), [])
    return AngleList(np.degrees(angles) if unit == "radians" else angles, names, manifest)


def _infer_unit(span: float, nominal_arc: float | None) -> str:
    """Return the unit in which `span` is within a factor of 2 of `nominal_arc` degrees, or else the plausible one."""
    for unit, degrees in (("degrees", span), ("radians", math.degrees(span))):
        if nominal_arc and 0.5 < degrees / abs(nominal_arc) < 2:
            return unit
    return "radians" if span < _MAX_RADIAN_SPAN else "degrees"


def _find_unit(texts: list[str]) -> str | None:
    """Return the unit of the first of `texts` that names exactly one."""
    for words in texts:
        units = [unit for unit, pattern in _UNIT_TITLES.items() if re.search(pattern, words.lower().replace("_", " "))]
        if len(units) == 1:
            return units[0]
    return None


def _convert_cells(cells: list[str]) -> Array:
    """Return the numbers in `cells`, with NaN for text."""
    return np.array([text.parse_number(cell.removesuffix("\N{DEGREE SIGN}")) for cell in cells])


def _split_cells(line: str, *, splits_at_commas: bool) -> list[str]:
    """Split at semicolons, bars and tabs if there are any, else at commas or spaces. Quotes protect a cell."""
    if re.search(r"[;|\t]", line):
        separators = r";|\t"
    elif splits_at_commas and "," in re.sub(r'"[^"]*"', "", line):
        separators = ","
    else:
        # A colon that ends an index separates it from the angle. Those of a time of day do not.
        line, separators = re.sub(r"^(\d+)\s*:(?!\d+:)", r"\1 ", line), r"\s"
    cells = re.findall(rf'\s*"[^"]*"|[^{separators}]+', line)
    stripped_cells = (cell.strip().strip("\"',:").strip() for cell in cells)
    return [cell for cell in stripped_cells if cell]


def _is_image_name(cell: str) -> bool:
    return cell.lower().endswith(stacks.IMAGE_SUFFIXES + stacks.ARRAY_SUFFIXES)


def _is_data_line(line: str) -> bool:
    cells = [word for cell in _split_cells(line, splits_at_commas=True) for word in cell.split()]
    if not cells:
        return False
    is_number = np.isfinite(_convert_cells(cells))
    has_image_name = any(map(_is_image_name, cells))
    starts_with_digit = re.match(r"""["']?[-+\N{MINUS SIGN}]?[.,]?\d""", line) is not None
    return bool(is_number.any() and (has_image_name or (starts_with_digit and is_number.mean() >= 0.5)))


def _parse_table(path: Path, column_option: str | None) -> _Table:
    lines = {number: line.strip(" \t,;|[]") for number, line in enumerate(text.read_lines(path), 1)}
    lines = {number: line for number, line in lines.items() if line.strip('",; \t')}
    leading_lines = [number for number, line in lines.items() if not line.startswith("#")][:_MAX_TITLE_LINES]
    first_data_line = next((number for number in leading_lines if _is_data_line(lines[number])), None)
    if first_data_line is None:
        raise UserError(f"{path} must list one angle on each line.")
    heading = [line.lstrip("# ") for number, line in lines.items() if number < first_data_line]
    rows = {
        number: re.sub(r"\s+#.*", "", line)
        for number, line in lines.items()
        if number >= first_data_line and not line.startswith("#") and line not in heading
    }
    title_line = heading[-1] if heading else ""
    splits_at_commas = _has_comma_separators(path, list(rows.values()), title_line, column_option)
    cells = {number: _split_cells(line, splits_at_commas=splits_at_commas) for number, line in rows.items()}
    column_count = len(cells[first_data_line])
    if len(cells) == 1:
        return _Table([cells[first_data_line]], [""], " ".join(heading), (first_data_line,) * column_count)
    for number, row in cells.items():
        if len(row) != column_count:
            raise UserError(
                f"line {number} of {path} has {len(row)} columns, but line {first_data_line} has {column_count}."
            )
    # A unit in brackets belongs to the title before it.
    titles = _split_cells(re.sub(r"(?<=\w) +(?=[(\[])", "_", title_line), splits_at_commas=True)
    columns = [list(column) for column in zip(*cells.values(), strict=True)]
    return _Table(
        columns, titles if len(titles) == column_count else [""] * column_count, " ".join(heading), tuple(cells)
    )


def _has_comma_separators(path: Path, rows: list[str], title_line: str, column_option: str | None) -> bool:
    """Return whether the commas in `rows` separate columns, as in "index,angle", or start decimals, as in "12,5"."""
    pairs = [re.fullmatch(r"([-+\N{MINUS SIGN}]?\d+)(?:,(\d+)(?:[eE][-+]\d+)?)?", row) for row in rows]
    if not all(pairs):
        words = [word for row in rows for word in row.split()]
        return not all(math.isfinite(text.parse_number(word)) and not word.endswith(",") for word in words)
    fractions = [pair[2] for pair in pairs if pair and pair[2]]
    if len(fractions) < len(rows) or any(re.match(r"0\d", fraction) for fraction in fractions):
        return False
    if len(_split_cells(title_line, splits_at_commas=True)) == 2 and "," in title_line:
        return True
    if column_option not in (None, "1"):
        return True
    steps = set(np.diff([text.parse_number(pair[1]) for pair in pairs if pair]))
    if len(steps) != 1 or set(fractions) == {"0"}:
        return False
    # Evenly spaced integers are followed by a second column, or by decimals that never carry.
    if column_option is not None or (steps == {1} and len(set(fractions)) > max(len(rows) / 2, 10)):
        return True
    if len(set(fractions)) > 1 and len(fractions[0]) != len(fractions[-1]) and steps == {1}:
        return True
    if set(fractions) == {"5"} or re.search(r"\w", title_line):
        return False
    raise UserError(
        f"'{rows[-1]}' in {path} may be two columns or one number with a decimal comma. "
        "Set `angle_column` for two columns, or write the decimals with a point."
    )


def _select_column(source: ImageSource, table: _Table, option: str | None) -> tuple[int, Manifest]:
    """Return the index of the angles' column, and the inference that selected it, if any."""
    labels = [f"{index + 1}" + (f" ({title})" if title else "") for index, title in enumerate(table.titles)]
    if option is not None:
        for index, title in enumerate(table.titles):
            if option == str(index + 1) or (title and text.normalize_name(option) == text.normalize_name(title)):
                return index, Manifest()
        raise UserError(f"`angle_column={option!r}` is not a column of {source}, which has {', '.join(labels)}.")
    if len(table.columns) == 1:
        return 0, Manifest()

    values = [_convert_cells(column) for column in table.columns]
    candidates = [index for index, column in enumerate(values) if np.isfinite(column).mean() > 0.5]
    titled = [index for index in candidates if re.search(_ANGLE_TITLE, table.titles[index].lower().replace("_", " "))]
    candidates = titled or candidates
    evidence = "by its title" if titled else "the other columns hold an index, text or a nearly constant value"
    for is_excluded in (_is_nearly_constant, _is_counter):
        candidates = [index for index in candidates if not is_excluded(values[index])] or candidates
    if len(candidates) != 1:
        ranges = (f"{labels[index]} from {values[index][0]:g} to {values[index][-1]:g}" for index in candidates)
        raise UserError(
            f"several columns of {source} may hold the angles: column {', and column '.join(ranges)}. "
            "Set `angle_column` to a number or a title."
        )
    return candidates[0], Manifest().with_inference("angle_column", labels[candidates[0]], evidence)


def _is_nearly_constant(values: Array) -> bool:
    """Return whether `values` fluctuate about one level, as an exposure time or a beam current does."""
    steps = np.diff(values)
    is_monotonic = bool((steps > 0).all() or (steps < 0).all())
    return not is_monotonic and bool(np.ptp(values) <= 0.5 * abs(np.median(values)))


def _is_counter(values: Array) -> bool:
    return float(values[0]).is_integer() and bool((np.diff(values) == 1).all())
