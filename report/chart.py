"""A bar chart of speed-ups."""

from collections.abc import Mapping
from pathlib import Path

from .drawing import FAINT, RULE, Sheet

_OURS, _OTHERS = "#1f6feb", "#9aa4b1"
_WIDTH, _LABELS, _BARS, _ROW, _TOP = 1000, 300, 520, 34, 84


def draw_chart(path: Path, title: str, subtitle: str, bars: Mapping[str, tuple[float, str]]) -> None:
    """`bars` has each name's speed, relative to bf16, and a note to put beside it."""
    sheet = Sheet(_WIDTH, _TOP + _ROW * len(bars) + 16)
    sheet.text(24, 28, title, 22)
    sheet.text(24, 56, subtitle, 15, FAINT)
    unit = _BARS / max([1.0, *(speed for speed, _ in bars.values())])
    sheet.draw.line([(_LABELS + unit, _TOP - 4), (_LABELS + unit, _TOP + _ROW * len(bars))], RULE, 2)
    for row, (name, (speed, note)) in enumerate(bars.items()):
        y, end = _TOP + _ROW * (row + 0.5), _LABELS + speed * unit
        sheet.text(_LABELS - 12, y, name, 17, align="r")
        sheet.draw.rectangle([_LABELS, y - 11, end, y + 11], _OURS if name.startswith("octavo") else _OTHERS)
        sheet.text(end + 20 + sheet.text(end + 8, y, f"{speed:.2f}x", 17), y, note, 15, FAINT)
    sheet.image.save(path)
