"""Drops a last view that repeats the first, which many scanners record."""

from dataclasses import replace
from typing import Literal

import numpy as np

from sciray.xray.raw_scan import RawScan


def apply_last_view(raw_scan: RawScan, last_view: Literal["keep", "drop"] | None) -> RawScan:
    """Keep or drop the last view. If `last_view` is None, drop it only if it has the first view's geometry."""
    if last_view == "keep":
        return raw_scan
    if last_view == "drop":
        return raw_scan.select_views(np.arange(len(raw_scan.frames) - 1))
    shortened = raw_scan.drop_repeated_view()
    if len(shortened.frames) == len(raw_scan.frames):
        return raw_scan
    evidence = f"view {len(shortened.frames)} is at the angle of view 0"
    return replace(shortened, manifest=shortened.manifest.with_inference("last_view", "drop", evidence))
