"""Tolerant parsers for headers, lists of numbers, JSON and XML: any letter case or newline, decimal commas, titles."""

import json
import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from sciray.errors import UserError

_MAX_TITLE_LINES = 6
_SIGNATURE_LENGTH = 8192
"""Characters."""


def decode_text(data: bytes) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark. Invalid bytes become U+FFFD."""
    return data.decode(json.detect_encoding(data), errors="replace")


def read_lines(path: Path) -> list[str]:
    return decode_text(path.read_bytes()).splitlines()


def read_signature(path: Path) -> str:
    """Return the start of a text file, normalised as by `normalize_name`, for the recognition of its format."""
    with path.open("rb") as file:
        return normalize_name(decode_text(file.read(2 * _SIGNATURE_LENGTH))[:_SIGNATURE_LENGTH])


def normalize_name(name: str) -> str:
    """Return the letters and digits of `name`, in lower case."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def parse_number(cell: str) -> float:
    """Return the value of a number with a decimal point or a decimal comma, or NaN for any other text."""
    try:
        return math.nan if "_" in cell else float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


class Header:
    """The `name = value` lines of a file. If a name is repeated, its first non-empty value applies."""

    def __init__(self, path: Path, section: str | None = None) -> None:
        """With `section`, read only the lines under that `[section]` of an INI file."""
        self.path = path
        self.entries: list[tuple[str, str]] = []
        is_selected = section is None
        for line in read_lines(path):
            name, equals, value = line.partition("=")
            if section is not None and not equals and name.lstrip().startswith("["):
                is_selected = normalize_name(name) == normalize_name(section)
            elif equals and is_selected and not name.lstrip().startswith(("#", ";")):
                self.entries.append((normalize_name(name), re.sub(r"\s+#.*", "", value).strip().strip("\"'")))

    def __contains__(self, name: str) -> bool:
        return bool(self.get_text(name, ""))

    def get_text(self, name: str, default: str | None = None) -> str:
        normalized_name = normalize_name(name)
        text = next((value for key, value in self.entries if key == normalized_name and value), default)
        if text is None:
            raise UserError(f"{self.path} lacks the entry {name}.")
        return text

    def get_number(self, name: str, default: float | None = None) -> float:
        if default is not None and name not in self:
            return default
        if not math.isfinite(value := parse_number(self.get_text(name))):
            raise UserError(f"{self.path}: {name} is '{self.get_text(name)}', which is not a number such as 12.5.")
        return value

    def get_count(self, name: str, max_count: int = 2**16) -> int:
        if not (1 <= (value := self.get_number(name)) <= max_count and value.is_integer()):
            raise UserError(
                f"{self.path}: {name} is {self.get_text(name)}, but must be a whole number from 1 to {max_count}."
            )
        return int(value)


def read_number_rows(path: Path, column_count: int) -> NDArray[np.floating]:
    """Return the (N, `column_count` or more) numbers that follow a file's title lines."""
    rows_by_line = {}
    for line_number, line in enumerate(read_lines(path), 1):
        line = line.replace('"', "").strip(" \t,;|")
        if line and not line.startswith("#"):
            # A comma between digits is a decimal mark, unless that leaves too few cells.
            cells = re.split(r",?[\s:;|]+", line)
            if len(cells) < column_count:
                cells = re.split(r"[\s:;|,]+", line)
            rows_by_line[line_number] = [parse_number(cell) for cell in cells]
    line_numbers, rows = list(rows_by_line), list(rows_by_line.values())
    title_count = max((index + 1 for index, row in enumerate(rows[:_MAX_TITLE_LINES]) if math.isnan(row[0])), default=0)
    line_numbers, rows = line_numbers[title_count:], rows[title_count:]
    if not rows:
        raise UserError(f"{path} must hold lines of {column_count} numbers.")
    expected_count = max(len(rows[0]), column_count)
    for line_number, row in zip(line_numbers, rows, strict=True):
        if len(row) != expected_count or not all(map(math.isfinite, row)):
            raise UserError(
                f"line {line_number} of {path} must hold only numbers, and as many as the other lines: expected "
                f"{expected_count}, found {sum(map(math.isfinite, row))} in {len(row)} cells."
            )
    return np.array(rows)


def read_json(path: Path) -> Any:
    """Return a JSON object with its keys in lower case, and with strings such as "1,5" converted to numbers."""
    text = "\n".join(read_lines(path))
    title, brace, body = text.partition("{")
    # Blank lines replace the title, so that the line numbers in errors stay correct.
    return json.loads(
        "\n" * title.count("\n") + brace + body,
        object_pairs_hook=lambda pairs: {key.strip().lower(): _convert_decimal_commas(value) for key, value in pairs},
    )


def _convert_decimal_commas(value: Any) -> Any:
    if isinstance(value, list):
        return [_convert_decimal_commas(item) for item in value]
    is_number = isinstance(value, str) and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", value)
    return parse_number(value) if is_number else value


def read_xml(path: Path) -> ElementTree.Element:
    """Return the root element, with all tags in lower case and without their namespaces."""
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
