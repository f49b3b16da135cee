"""The protocol that the module of every input format follows."""

from pathlib import Path
from typing import Protocol


class Reader[Options, Record](Protocol):
    """One input format. A module with these three names implements it."""

    NAME: str
    """The format's name in messages and in the manifest."""

    def is_recognized(self, path: Path) -> bool:
        """Return whether `path` has this format, without reading its measurements."""

    def read_record(self, path: Path, options: Options) -> Record:
        """Return the data at `path`, with a manifest of every file that was read and every inference."""
