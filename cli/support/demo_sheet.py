"""The demo's sheet: float beside each precision."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...units import byte_size, decibels
from .demo_run import Column

_CELL, _GAP, _MARGIN, _HEADER, _FOOTER = 192, 8, 20, 58, 32
_PAPER, _INK, _FAINT = "#16171d", "#f2f2f5", "#a3a7b7"
_CAPTION = (
    "Octavo's toy model at 64x64, enlarged 3 times. One seed. PSNR against float over a column; size of its file."
)


def figures(column: Column, reference: Column) -> str:
    size = byte_size(column.size)
    if column is reference:
        return size
    error = np.square(np.array(column.pictures, float) - np.array(reference.pictures)).mean()
    return f"{size}, PSNR {decibels(error / 255**2):.1f} dB"


def draw_sheet(columns: Sequence[Column]) -> Image.Image:
    """The first column is the reference."""
    pitch = _CELL + _GAP
    bottom = _MARGIN + _HEADER + pitch * len(columns[0].pictures)
    sheet = Image.new("RGB", (2 * _MARGIN + pitch * len(columns) - _GAP, bottom + _FOOTER), _PAPER)
    pen, large, small = ImageDraw.Draw(sheet), ImageFont.load_default(22), ImageFont.load_default(15)
    for index, column in enumerate(columns):
        left = _MARGIN + index * pitch
        pen.text((left, _MARGIN), column.name, _INK, large)
        pen.text((left, _MARGIN + 30), figures(column, columns[0]), _FAINT, small)
        for row, picture in enumerate(column.pictures):
            enlarged = picture.resize((_CELL, _CELL), Image.Resampling.LANCZOS)
            sheet.paste(enlarged, (left, _MARGIN + _HEADER + row * pitch))
    pen.text((_MARGIN, bottom + 2), _CAPTION, _FAINT, small)
    return sheet
