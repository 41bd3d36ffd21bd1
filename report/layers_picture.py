"""A report as one picture: the totals, every layer's SNR, and the worst layers."""

import math
import textwrap

from torch import Tensor

from ..units import byte_size
from .drawing import FAINT, INK, RULE, Sheet
from .layers import ACTIVATIONS, ESTIMATE, WEIGHTS, Report, Row

_WIDTH, _MARGIN, _LINE, _CHART = 1100, 36, 30, 270
_RIGHT = _WIDTH - _MARGIN
_KEYS = {  # what a mark means: its colour and its legend
    ACTIVATIONS: ("#0b6bcb", "measured on activations"),
    WEIGHTS: ("#0e8a6a", "measured on weights alone"),
    ESTIMATE: ("#8250df", "estimated from the weights' steps"),
    None: ("#9aa4af", "not quantized"),
}
_PROMOTED = "#d9730d", "promoted by calibration"
_WARNING = "#c2410c"
_SHOWN = (-20.0, 100.0)  # dB; a layer beyond it sits on the chart's edge


def _key(row: Row) -> tuple[str, str]:
    return _PROMOTED if row.promoted else _KEYS[row.basis]


def _shown(row: Row) -> float:
    return min(max(row.snr, _SHOWN[0]), _SHOWN[1])


def _dot(sheet: Sheet, x: float, y: float, radius: float, colour: str) -> None:
    sheet.draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)


def _chart(sheet: Sheet, top: int, report: Report) -> None:
    """A dot for each Linear. Those that have no error sit on a line of their own, above the scale."""
    values = [_shown(row) for row in report.quantized if row.snr < math.inf] or [40.0]
    step = 5 if max(values) - min(values) < 30 else 10
    low, high = step * math.floor((min(values) - 1) / step), step * math.ceil((max(values) + 1) / step)
    left, bottom = _MARGIN + 64, top + _CHART

    def height(snr: float) -> float:
        return top if snr == math.inf else bottom - (snr - low) / (high - low) * (_CHART - 40)

    for level in (*range(low, high + 1, step), math.inf):
        sheet.draw.line((left, height(level), _RIGHT, height(level)), RULE)
        sheet.text(left - 10, height(level), "exact" if level == math.inf else f"{level} dB", 16, FAINT, "r")
    pitch, ranks = (_RIGHT - left) / max(1, len(report.rows)), {row: n for n, row in enumerate(report.worst[:3], 1)}
    for position, row in enumerate(report.rows):
        x, y = left + (position + 0.5) * pitch, height(row.snr if row.snr == math.inf else _shown(row))
        _dot(sheet, x, y, min(6.0, max(3.0, pitch / 2)), _key(row)[0])
        if row in ranks:
            sheet.text(x, y + 16, str(ranks[row]), 15, align="m")
    sheet.text(left, bottom + 26, "first layer", 16, FAINT)
    sheet.text(_RIGHT, bottom + 26, "last layer", 16, FAINT, "r")
    x = left
    for colour, meaning in dict.fromkeys(map(_key, sorted(report.rows, key=lambda row: row.basis is None))):
        _dot(sheet, x + 6, bottom + 58, 6, colour)
        x += 44 + round(sheet.text(x + 20, bottom + 58, meaning, 17))


def _worst(sheet: Sheet, top: int, report: Report) -> None:
    for rank, row in enumerate(report.worst, 1):
        y = top + (rank - 1) * _LINE
        sheet.draw.line((_MARGIN, y - _LINE / 2, _RIGHT, y - _LINE / 2), RULE)
        sheet.text(_MARGIN, y, str(rank), colour=FAINT)
        sheet.text(_MARGIN + 30, y, row.name, room=520)
        sheet.text(610, y, row.format, colour=FAINT, room=240)
        sheet.text(_RIGHT - 125, y, byte_size(row.bytes), colour=FAINT, align="r")
        _dot(sheet, _RIGHT - 90, y, 6, _key(row)[0])
        sheet.text(_RIGHT, y, f"{row.snr:.1f} dB", align="r")


def draw_report(report: Report) -> Tensor:
    """[height, width, 3]."""
    lines = [(f"Warning: {text}", _WARNING) for text in report.warnings]
    lines += [(text, INK) for text in (*report.acceleration[:1], *report.totals())]
    totals = [(part, colour) for text, colour in lines for part in textwrap.wrap(text, 105, subsequent_indent="    ")]
    chart = 92 + len(totals) * _LINE + 24
    table = chart + 44 + _CHART + 112
    sheet = Sheet(_WIDTH, table + 40 + len(report.worst) * _LINE + 10)
    sheet.text(_MARGIN, 44, f"Octavo report: {report.model}", 30)
    for number, (line, colour) in enumerate(totals):
        sheet.text(_MARGIN, 92 + number * _LINE, line, 19, colour)
    sheet.text(_MARGIN, chart, "Each layer's signal-to-noise ratio (higher is better; 6 dB halves the error)", 23)
    _chart(sheet, chart + 44, report)
    if report.worst:
        sheet.text(_MARGIN, table, "Worst layers", 23)
        _worst(sheet, table + 40, report)
    return sheet.tensor()
