"""Selects the reader of a path from a table of formats, for scans, captures and descents alike."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sciray.errors import UserError, wrap_read_errors
from sciray.formats.reader import Reader


class UnreadableFileError(UserError):
    """A file in a directory cannot be examined. It matters only if the directory holds no other input."""


def find_reader[ReaderT: Reader[Any, Any]](path: Path, readers: Iterable[ReaderT]) -> ReaderT | None:
    """Return the first of `readers` that recognises `path`, or None. A damaged file may raise UserError."""
    with wrap_read_errors(path, "data"):
        return next((reader for reader in readers if reader.is_recognized(path)), None)
