"""PNG contact sheets: grids of captioned greyscale images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sciray.files import stage_files
from sciray.xray.grid import Array

_TILE_SIZE, _CAPTION_HEIGHT = 256, 22
"""Pixels."""


def write_contact_sheet(path: Path, rows: Sequence[Mapping[str, Array]], white_level: float) -> None:
    """Write `rows` of 2-D arrays by caption, all on one grey scale from 0 to `white_level`."""
    row_height = _TILE_SIZE + _CAPTION_HEIGHT
    sheet = Image.new("L", (_TILE_SIZE * max(map(len, rows)), row_height * len(rows)))
    for row_index, tiles in enumerate(rows):
        for column_index, (caption, values) in enumerate(tiles.items()):
            tile = Image.fromarray(np.uint8(255 * np.nan_to_num(values / white_level).clip(0, 1)))
            width, height = (max(round(size * _TILE_SIZE / max(tile.size)), 1) for size in tile.size)
            left, top = column_index * _TILE_SIZE, row_index * row_height
            corner = left + (_TILE_SIZE - width) // 2, top + _CAPTION_HEIGHT + (_TILE_SIZE - height) // 2
            sheet.paste(tile.resize((width, height)), corner)
            ImageDraw.Draw(sheet).text((left + _TILE_SIZE // 2, top + 4), caption, 255, anchor="mt", font_size=14)
    with stage_files(path.parent) as directory:
        sheet.save(directory / path.name, "PNG")
