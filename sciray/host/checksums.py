"""Identifies a run's input files by their content, independently of their paths and of how they are prepared."""

import math
import zlib
from pathlib import Path

from sciray.manifest import Manifest
from sciray.sampling import select_evenly

_MAX_TOTAL_BYTES = 2**28
_BLOCK_BYTES = 2**16


def compute_input_checksums(manifest: Manifest) -> list[int]:
    """Return the sorted CRC-32 of each file that was read, and 0 for each directory.

    Inputs above 256 MiB are sampled in evenly spaced blocks, so that the cost does not grow with their size.
    """
    names = {manifest.path, *(name for names in manifest.used_files.values() for name in names)} - {""}
    paths = [Path(name) for name in names]
    total_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    fraction = min(_MAX_TOTAL_BYTES / max(total_bytes, 1), 1)
    return sorted(_compute_file_checksum(path, fraction) if path.is_file() else 0 for path in paths)


def _compute_file_checksum(path: Path, fraction: float) -> int:
    size = path.stat().st_size
    block_count = math.ceil(size / _BLOCK_BYTES)
    checksum = zlib.crc32(str(size).encode())
    with path.open("rb") as file:
        for index in select_evenly(block_count, math.ceil(fraction * block_count)):
            file.seek(int(index) * _BLOCK_BYTES)
            checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    return checksum
