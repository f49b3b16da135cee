"""Prints the project's log records in commands. Library code only logs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sciray.options import name_active_flags

_LOGGER_NAMES = ("sciray", "dataparsers", "ghnaf_ns", "planetary_ns", "trinlos_ns", "xgaussian_ns")


class _ConsoleHandler(logging.Handler):
    """Looks up `sys.stdout` for each record, since progress displays redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(name_active_flags(record.getMessage()), file=sys.stdout, flush=True)


_HANDLER = _ConsoleHandler(logging.INFO)


@contextmanager
def show_log_records() -> Iterator[None]:
    """Print the project's records of level INFO and above as plain lines on stdout. Blocks may be nested.

    Parameter names become flags, as in the errors of the enclosing `options.name_flags_in_errors` blocks.
    """
    loggers = [logger for logger in map(logging.getLogger, _LOGGER_NAMES) if _HANDLER not in logger.handlers]
    previous_states = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(_HANDLER)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # A library may have given the root logger a handler, which would repeat each line.
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, previous_states, strict=True):
            logger.removeHandler(_HANDLER)
            logger.setLevel(level)
            logger.propagate = propagate
