"""A progress bar for long loops."""

import sys
from collections.abc import Iterable


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    """Yield `items`, with a bar on stderr after two seconds. Outside a terminal it is redrawn every ten seconds."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 10
    bar_format = "{desc} {percentage:3.0f}% |{bar:30}| {remaining} left"
    return tqdm(items, description, total, leave=False, delay=2, mininterval=interval, bar_format=bar_format)
