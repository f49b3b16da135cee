"""Atomic writes: a reader sees either the old file or the complete new one."""

import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from sciray.errors import UserError


@contextmanager
def stage_files(destination: Path, *, beside: bool = False) -> Iterator[Path]:
    """Yield a staging directory whose files move into the directory `destination` if the block succeeds.

    With `beside`, the staging directory is a sibling of `destination`, for a directory that must hold nothing else.
    """
    destination.mkdir(parents=True, exist_ok=True)
    parent = destination.parent if beside else destination
    prefix = f".partial-{socket.gethostname()}-"
    _remove_stale_directories(parent, prefix)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent) as name:
        staging_directory = Path(name)
        yield staging_directory
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in sorted(staging_directory.iterdir()):
            target = destination / path.name
            if path.is_dir() and target.is_dir():  # A rename cannot replace a non-empty directory.
                target.rename(path.with_name(f"{path.name}.old"))
            path.replace(target)


def _remove_stale_directories(parent: Path, prefix: str) -> None:
    """Remove the staging directories of this host's dead processes, unless they hold an earlier result as *.old."""
    for directory in parent.glob(".partial-*"):
        match = re.fullmatch(rf"{re.escape(prefix)}(?P<pid>\d{{1,9}})-\w+", directory.name)
        if match and not psutil.pid_exists(int(match["pid"])) and not any(directory.glob("*.old")):
            shutil.rmtree(directory, ignore_errors=True)


def check_overwrite(paths: list[Path], *, overwrite: bool) -> None:
    """Raise UserError if writing `paths` would destroy data. Call it before the work, so that it fails early.

    With `overwrite`, files may be replaced, and so may a directory that holds only a DICOM series.
    """
    for path in paths:
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Choose another path, or pass `overwrite=True`.")
        if path.is_dir() and (other_paths := [child for child in path.iterdir() if child.suffix != ".dcm"]):
            raise UserError(f"{path} holds {other_paths[0].name}, which would be lost. Choose another path.")
