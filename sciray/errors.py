"""Errors that the user can fix, and how commands report them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """An error in the input, the options or the environment. The message names the cause and the fix."""


_ALLOCATION_FAILURES = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")
"""Substrings of the RuntimeErrors that torch, its CUDA libraries and Dr.Jit raise."""


def find_allocation_failure(error: BaseException | None) -> BaseException | None:
    """Return the exception in the chain of `error`'s causes that reports a failed allocation, if there is one."""
    while error is not None:
        is_reported = any(phrase in str(error).lower() for phrase in _ALLOCATION_FAILURES)
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_reported):
            return error
        error = error.__cause__
    return None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """End the command with one message and a non-zero status, instead of a traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    except ImportError as error:
        raise SystemExit(
            f"error: a library does not load: {error}. Reinstall it; `sciray doctor` checks all."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if (failure := find_allocation_failure(error)) is None:
            raise
        detail = str(failure).partition("\n")[0] or type(failure).__name__
        raise SystemExit(
            f"error: out of memory ({detail}). Reduce the input (--binning, --every) or the result (--resolution, "
            "--region, --cells; for ns-train, the model's max- options), or free memory that other processes hold."
        ) from None


@contextmanager
def wrap_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert an exception from parsing `path` to a UserError that names the file.

    I/O, import and allocation errors propagate unchanged, since the file's content is not their cause.
    """
    try:
        yield
    except UserError as error:
        raise UserError(str(error) if path.name in str(error) else f"{path}: {error}") from None
    except KeyError as error:
        raise UserError(f"{path} lacks the entry {error}.") from None
    except (OSError, ImportError):
        raise
    except Exception as error:  # Third-party decoders raise exceptions of any type.
        if find_allocation_failure(error):
            raise
        raise UserError(f"{path} is not a valid {format_name} file: {error}") from None


def check_ranges(**ranges: tuple[float | None, float, float]) -> None:
    """Raise UserError unless each parameter's (value, minimum, maximum) is in range. A value of None is accepted."""
    for name, (value, minimum, maximum) in ranges.items():
        if value is not None and not minimum <= value <= maximum:
            raise UserError(f"`{name}` must be from {minimum:g} to {maximum:g}, not {value:g}.")
