"""Turns SIGINT and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPTED_EXIT_STATUS = 130
"""128 + SIGINT, by the shell's convention."""


@contextmanager
def intercept_stop_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """Call `request_stop` on the first SIGINT or SIGTERM in the block. A second signal has its usual effect."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
        previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def handle_signal(*_: object) -> None:
        request_stop()
        restore_handlers()

    for number in previous_handlers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
