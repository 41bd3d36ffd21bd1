"""The weight formats, and the precisions that users pick them by. A new format is a file here and a `register`."""

from collections.abc import Callable, Iterable

from ...errors import OctavoError, quoted
from .base import NEEDS_OCTAVO, Format, Weight, quantize_smoothed
from .fp8 import Fp8
from .int8 import Int8
from .mxfp8 import MxFp8
from .narrow import W4A8, W6A8, Narrow

__all__ = [
    "AS_SAVED",
    "BY_DISK_NAME",
    "NEEDS_OCTAVO",
    "PRECISIONS",
    "W4A8",
    "W6A8",
    "Format",
    "Fp8",
    "Int8",
    "MxFp8",
    "Narrow",
    "Weight",
    "can_stay",
    "format_for",
    "quantize_smoothed",
    "register",
    "stock_support_notes",
]

AS_SAVED = "as_saved"
"""The precision that keeps each layer of a file in the format that it has."""

BY_DISK_NAME: dict[str, type[Format]] = {}
_BY_PRECISION: dict[str, Callable[[int], Format]] = {}


def register(kind: type[Format]) -> None:
    """Offer a format's precisions, and read it from files and from ComfyUI's own layers."""
    BY_DISK_NAME[kind.disk_name] = kind
    _BY_PRECISION.update(kind.precisions())


register(Int8)
register(MxFp8)
register(Fp8)
register(W6A8)
register(W4A8)

PRECISIONS = tuple(_BY_PRECISION)


def format_for(precision: str, in_features: int) -> Format:
    """The format that a precision means for a layer of this width."""
    if precision not in _BY_PRECISION:
        raise OctavoError(f"Unknown precision {quoted(precision)}. Choose one of: {', '.join(PRECISIONS)}.")
    return _BY_PRECISION[precision](in_features)


def stock_support_notes(precisions: Iterable[str]) -> list[str]:
    """A sentence for each of these precisions that only some releases of ComfyUI know."""
    formats = (format_for(precision, 0) for precision in precisions if precision in PRECISIONS)
    return [
        f"Without Octavo, {format.precision} takes a ComfyUI that knows the format: {format.stock_support}."
        for format in formats
        if format.stock_support
    ]


def can_stay(held: Format, wanted: Format) -> bool:
    """Whether a weight already is what the user asks for. Another rotation group is no reason to round again.

    Nor is a precision at least as wide as a packed weight, which would take more memory for the same values.
    """
    return held.precision == wanted.precision or (held.is_packed and held.bits <= wanted.bits)
