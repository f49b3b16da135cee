"""MetaImage (.mha, .mhd), the format of RTK's projections.

A text header precedes the raw samples. Parsing it here allows a large scan to be memory-mapped, and keeps the simulator
and the benchmarks independent of ITK.
"""

import io
import math
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sciray.errors import UserError
from sciray.formats import text
from sciray.xray.grid import AnyVolume, Grid, Volume

SUFFIXES = (".mha", ".mhd")
_SAMPLE_TYPES = {
    "met_char": "i1",
    "met_uchar": "u1",
    "met_short": "i2",
    "met_ushort": "u2",
    "met_int": "i4",
    "met_uint": "u4",
    "met_long": "i4",
    "met_ulong": "u4",
    "met_long_long": "i8",
    "met_ulong_long": "u8",
    "met_float": "f4",
    "met_double": "f8",
}
_SYNONYMS = {
    "origin": "offset",
    "position": "offset",
    "rotation": "transformmatrix",
    "orientation": "transformmatrix",
    "elementbyteordermsb": "binarydatabyteordermsb",
}
_MAX_HEADER_LINES = 1000
_MAX_HEADER_BYTES = 2**20


def read_grid(path: Path) -> Grid:
    header, _ = _read_header(path)
    return _parse_grid(path, header)


def read_volume(path: Path) -> Volume:
    """Return a 3-D image in its stored sample type. Uncompressed samples are memory-mapped."""
    header, offset = _read_header(path)
    grid, dtype = _parse_grid(path, header), _parse_dtype(path, header)
    if header["elementdatafile"].lower() != "local":
        path, offset = path.parent / header["elementdatafile"], int(header.get("headersize", 0))
    byte_count, file_size = grid.size * dtype.itemsize, path.stat().st_size
    if header.get("compresseddata", "").lower() == "true":
        try:
            samples = zlib.decompressobj().decompress(path.read_bytes()[max(offset, 0) :], byte_count)
        except zlib.error as error:
            raise UserError(f"{path} is damaged: {error}") from None
        if len(samples) == byte_count:
            return Volume(np.frombuffer(bytearray(samples), dtype).reshape(grid.shape), grid)
    elif file_size >= max(offset, 0) + byte_count:
        if offset < 0:  # A HeaderSize of -1 means that the samples end with the file.
            offset = file_size - byte_count
        return Volume(np.memmap(path, dtype, "c", offset, grid.shape), grid)
    raise UserError(f"{path} is truncated: it does not hold the {grid.shape} samples that its header declares.")


def write_volume(path: Path, volume: AnyVolume, description: str) -> None:
    grid = volume.grid
    fields = {
        "ObjectType": ["Image"],
        "NDims": [3],
        "Comment": [description],
        "BinaryData": [True],
        "BinaryDataByteOrderMSB": [False],
        "TransformMatrix": grid.axes[::-1].ravel().tolist(),
        "Offset": grid.origin.tolist(),
        "ElementSpacing": grid.spacing[::-1].tolist(),
        "DimSize": list(grid.shape[::-1]),
        "ElementType": ["MET_FLOAT"],
        "ElementDataFile": ["LOCAL"],
    }
    with path.open("wb") as file:
        file.write("".join(f"{key} = {' '.join(map(str, values))}\n" for key, values in fields.items()).encode())
        file.writelines(slab.astype("<f4", copy=False).data for slab in volume.iterate_slabs())


def _read_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the fields by lower-case name, and the offset in bytes at which the header ends."""
    header = {}
    with path.open("rb") as binary_file:
        file: BinaryIO = binary_file
        if path.suffix.lower() == ".mhd":
            # A detached header is a text file, which an editor may have saved as UTF-16.
            file = io.BytesIO(text.decode_text(binary_file.read(_MAX_HEADER_BYTES)).encode())
        for _ in range(_MAX_HEADER_LINES):
            key, _, value = file.readline(4096).decode("utf-8-sig", "replace").partition("=")
            key = key.strip().lower()
            header[_SYNONYMS.get(key, key)] = value.strip()
            if key == "elementdatafile":
                return header, file.tell()
    raise UserError(f"{path} is not a MetaImage file: its header has no ElementDataFile line.")


def _parse_dtype(path: Path, header: dict[str, str]) -> np.dtype:
    element_type, channel_count = header.get("elementtype", ""), header.get("elementnumberofchannels", "1")
    if element_type.lower() not in _SAMPLE_TYPES or channel_count != "1":
        raise UserError(
            f"{path} has ElementType '{element_type}' and {channel_count} channels. Its samples must be scalars."
        )
    byte_order = ">" if header.get("binarydatabyteordermsb", "").lower() == "true" else "<"
    return np.dtype(byte_order + _SAMPLE_TYPES[element_type.lower()])


def _parse_grid(path: Path, header: dict[str, str]) -> Grid:
    def parse_array(key: str, default: str, shape: tuple[int, ...] = (3,)) -> np.ndarray:
        value = header.get(key.lower(), default)
        try:
            return np.array(value.split(), float).reshape(shape)
        except ValueError:
            raise UserError(f"{path}: {key} must hold {math.prod(shape)} numbers, not '{value}'.") from None

    shape = tuple(int(size) for size in np.nan_to_num(parse_array("DimSize", ""))[::-1])
    spacing = parse_array("ElementSpacing", header.get("elementsize", "1 1 1"))
    steps = parse_array("TransformMatrix", "1 0 0 0 1 0 0 0 1", (3, 3)) * spacing[:, None]
    return Grid(shape, parse_array("Offset", "0 0 0"), steps[::-1])
