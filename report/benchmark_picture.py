"""A benchmark as one picture: the verdict, a pair of bars for each measure, and the loss."""

import textwrap
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..host.measure.benchmark import Benchmark
from ..units import byte_size, duration
from .drawing import FAINT, Sheet

_WIDTH, _MARGIN, _LINE, _PAIR = 900, 32, 28, 124
_BAR_LEFT, _BAR_ROOM = 150, 590
_STOCK, _OCTAVO, _FASTER, _SLOWER = "#9aa4af", "#0b6bcb", "#0e8a6a", "#c2410c"


def _pair(sheet: Sheet, top: int, title: str, values: tuple[float, float], label: Callable[[Any], str]) -> None:
    sheet.text(_MARGIN, top, title, 22, FAINT)
    for row, (name, colour, value) in enumerate(zip(("ComfyUI", "Octavo"), (_STOCK, _OCTAVO), values, strict=True)):
        y, right = top + 36 * (row + 1), _BAR_LEFT + max(2, _BAR_ROOM * value / (max(values) or 1))
        sheet.text(_MARGIN, y, name, 24)
        sheet.draw.rectangle((_BAR_LEFT, y - 13, right, y + 13), colour)
        sheet.text(right + 12, y, label(value), 24)


def draw_benchmark(result: Benchmark) -> Tensor:
    """[height, width, 3]."""
    stock, octavo = result.stock, result.octavo
    pairs: list[Any] = [("Time a step", (stock.step, octavo.step), duration)]
    if stock.vram is not None:
        pairs.append(("VRAM", (stock.vram, octavo.vram), byte_size))
    pairs.append(("Weights", (stock.weights, octavo.weights), byte_size))
    notes = [part for line in result.setup[:2] for part in textwrap.wrap(line, 88)]
    bottom = 104 + _PAIR * len(pairs)
    sheet = Sheet(_WIDTH, bottom + 44 + _LINE * len(notes))
    sheet.text(_MARGIN, 46, result.verdict(), 29, _FASTER if result.is_faster else _SLOWER)
    for number, pair in enumerate(pairs):
        _pair(sheet, 104 + _PAIR * number, *pair)
    sheet.text(_MARGIN, bottom, result.loss(), 22)
    for number, line in enumerate(notes):
        sheet.text(_MARGIN, bottom + 40 + _LINE * number, line, 19, FAINT)
    return sheet.tensor()
