"""Gives each training process a run directory that no other process writes to."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import filelock

from sciray.errors import UserError

_GENERIC_NAMES = ("train", "geometry", "projections", "meta_data", "transforms", "capture")


def derive_experiment_name(data_path: Path) -> str | None:
    """Return the last informative component of `data_path`. Only a file loses its suffix."""
    path = data_path.resolve()
    parts = (path.with_suffix("") if path.is_file() else path).parts[1:]
    return next((part for part in reversed(parts) if part.lower() not in _GENERIC_NAMES), None)


def create_unique_directory(path: Path) -> Path:
    """Atomically create and return the first of `path`, `path`-2, `path`-3, ... that does not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidate, numbers = path, count(2)
    while True:
        try:
            candidate.mkdir()
        except FileExistsError:
            candidate = path.with_name(f"{path.name}-{next(numbers)}")
        else:
            return candidate


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold the exclusive lock of `directory`. The operating system releases it if the process is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"another process is training in {directory}. Wait until it ends, or choose another --timestamp."
        ) from None
    with lock:
        yield


def format_checkpoint_name(step: int) -> str:
    """Return the file name that Nerfstudio gives the checkpoint of `step`."""
    return f"step-{step:09d}.ckpt"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints of the run in `directory`, in the order of their steps."""
    return sorted(directory.glob("[!.]*/step-*.ckpt"), key=lambda path: path.name)
