"""A minimal writer of OLE compound files (MS-CFB, version 4), which olefile can only read."""

import struct

import numpy as np

SECTOR_BYTES = 4096
FAT_SECTOR, END_OF_CHAIN, FREE = 0xFFFFFFFD, 0xFFFFFFFE, 0xFFFFFFFF
STORAGE, STREAM, ROOT = 1, 2, 5


def write_ole_file(path, streams):
    """`streams` maps paths to arrays. Each is padded to whole sectors, so that no mini stream is needed."""
    sectors, fat = [], [FAT_SECTOR]

    def append_chain(data):
        first, count = len(fat), -(-len(data) // SECTOR_BYTES)
        sectors.append(data.ljust(count * SECTOR_BYTES, b"\0"))
        fat.extend([*range(first + 1, first + count), END_OF_CHAIN])
        return first, count * SECTOR_BYTES

    entries = {"": {"type": ROOT, "sibling": FREE, "child": FREE, "chain": (END_OF_CHAIN, 0)}}
    for stream_path, values in streams.items():
        parts = stream_path.split("/")
        for depth in range(1, len(parts) + 1):
            name, parent = "/".join(parts[:depth]), entries["/".join(parts[: depth - 1])]
            if name not in entries:
                kind, chain = (STREAM, append_chain(values.tobytes())) if name == stream_path else (STORAGE, (0, 0))
                entries[name] = {"type": kind, "sibling": parent["child"], "child": FREE, "chain": chain}
                parent["child"] = len(entries) - 1
    directory = b""
    for name, entry in entries.items():
        encoded = ((name.rpartition("/")[2] or "Root Entry") + "\0").encode("utf-16-le")
        links = FREE, entry["sibling"], entry["child"]
        directory += struct.pack("<64sHBB3I36xIQ", encoded, len(encoded), entry["type"], 1, *links, *entry["chain"])
    directory_start, directory_bytes = append_chain(directory)
    header = struct.pack("<8s16x5H6x", bytes.fromhex("d0cf11e0a1b11ae1"), 0x3E, 4, 0xFFFE, 12, 6)
    sector_fields = (
        directory_bytes // SECTOR_BYTES,
        1,
        directory_start,
        0,
        SECTOR_BYTES,
        END_OF_CHAIN,
        0,
        END_OF_CHAIN,
        0,
    )
    header += struct.pack("<118I", *sector_fields, 0, *[FREE] * 108)
    table = np.array(fat + [FREE] * (SECTOR_BYTES // 4 - len(fat)), "<u4")
    path.write_bytes(b"".join([header.ljust(SECTOR_BYTES, b"\0"), table.tobytes(), *sectors]))
