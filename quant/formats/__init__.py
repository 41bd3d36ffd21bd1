"""The formats, and the precisions that users pick them by."""

from collections.abc import Callable

from ...errors import OctavoError, quoted
from .base import NEEDS_OCTAVO, Format, Weight, quantize_smoothed
from .fp8 import Fp8
from .int8 import Int8
from .mxfp8 import MxFp8, fold

__all__ = [
    "AS_SAVED",
    "NEEDS_OCTAVO",
    "PRECISIONS",
    "Format",
    "Fp8",
    "Int8",
    "MxFp8",
    "Weight",
    "fold",
    "format_for",
    "quantize_smoothed",
    "same_format",
]

AS_SAVED = "as_saved"

_BY_PRECISION: dict[str, Callable[[int], Format]] = {
    "int8": Int8.rotated,
    "int8_per_row": lambda _: Int8(),
    "int8_per_tensor": lambda _: Int8(per_tensor=True),
    "mxfp8": lambda _: MxFp8(),
}
PRECISIONS = tuple(_BY_PRECISION)


def format_for(precision: str, in_features: int) -> Format:
    """The format that a precision means for a layer of this width."""
    if precision not in _BY_PRECISION:
        raise OctavoError(f"Unknown precision {quoted(precision)}. Choose one of: {', '.join(PRECISIONS)}.")
    return _BY_PRECISION[precision](in_features)


def same_format(held: Format, wanted: Format) -> bool:
    """Whether a weight already is what the user asks for. Another rotation group is no reason to round again."""
    return held.precision == wanted.precision
