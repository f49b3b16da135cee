"""A parallel map over frames. Threads suffice, since NumPy and OpenCV release the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

_MAX_THREAD_COUNT = 6
"""Limits the memory: each thread may hold many copies of a frame."""


def map_in_threads[Result](function: Callable[..., Result], *arguments: Iterable[object]) -> list[Result]:
    """Return `list(map(function, *arguments))`. An error or Ctrl+C cancels the calls that have not started."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as pool:
        return list(pool.map(function, *arguments))
