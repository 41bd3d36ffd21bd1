"""What the pictures of OctavoReport and OctavoCompare share."""

import functools

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

PAPER, INK, FAINT, RULE = "#ffffff", "#1c2128", "#59636e", "#dfe3e8"


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


class Sheet:
    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), PAPER)
        self.draw = ImageDraw.Draw(self.image)

    def text(
        self, x: float, y: float, text: str, size: int = 18, colour: str = INK, align: str = "l", room: float = 1e9
    ) -> float:
        """One line centred on y, and its width. `align` is l, m or r. Beyond `room` it loses its start."""
        text = text[-200:]
        while len(text) > 4 and self.draw.textlength(text, _font(size)) > room:
            text = "..." + text[4:]
        self.draw.text((x, y), text, colour, _font(size), anchor=align + "m")
        return self.draw.textlength(text, _font(size))

    def tensor(self) -> Tensor:
        """[height, width, 3], from 0 to 1."""
        return torch.from_numpy(np.array(self.image)) / 255
