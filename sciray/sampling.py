"""Evenly spaced subsets of a sequence."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray


def select_evenly(
    total_count: int, max_count: int, *, mode: Literal["nearest", "floor", "periodic", "stride"] = "nearest"
) -> NDArray[np.int_]:
    """Return up to `max_count` evenly spaced indices into `total_count` items, in increasing order.

    Args:
        total_count: the length of the sequence.
        max_count: the maximum number of indices.
        mode: "nearest" and "floor" include the first and the last item, and round the positions between them to the
            nearest index or down. "periodic" treats the sequence as a cycle, such as the views of a full orbit: the
            gap from the last index round to 0 is as wide as the others. "stride" takes every n-th item from the first,
            and is the only mode that may return fewer than min(`total_count`, `max_count`) indices.
    """
    if mode == "stride":
        return np.arange(0, total_count, total_count // max_count + 1)
    count = min(total_count, max_count)
    if mode == "periodic":
        return np.arange(count) * total_count // max(count, 1)
    positions = np.linspace(0, total_count - 1, count)
    return (positions.round() if mode == "nearest" else positions).astype(int)
