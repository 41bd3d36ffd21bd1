"""Inputs that several nodes share."""

from typing import Any, TypeVar

from comfy_api.latest import io

from ..errors import OctavoError
from ..quant.formats import AS_SAVED, PRECISIONS
from ..quant.plan import ACTIVATIONS

CATEGORY = "octavo"

_T = TypeVar("_T")

_PRECISION = (
    "Pick int8: it is the most accurate, and mxfp8 is seldom faster. "
    "int8_per_row and int8_per_tensor skip the rotation, and lose more. "
    "w6a8 and w4a8 are 19% and 44% smaller than int8, and less accurate: use them if int8 does not fit."
)


def required(value: _T | None, name: str) -> _T:
    """A linked input's value. A checkpoint loader gives None for a part that its file lacks."""
    if value is None:
        raise OctavoError(
            f"The {name} input is empty: the node before it gave nothing, as a checkpoint loader does when its file "
            "lacks that part. Connect a loader of that part."
        )
    return value


def precision_input(loader: bool = False) -> Any:
    options = [*PRECISIONS, AS_SAVED] if loader else list(PRECISIONS)
    tooltip = _PRECISION + (" as_saved keeps what the file holds." if loader else "")
    return io.Combo.Input("precision", options=options, default="int8", tooltip=tooltip)


def quantize_inputs(loader: bool = False, activations: str = "quantized") -> list[Any]:
    """`precision`, `activations` and `keep_float`: the fields of `quant.plan.Options`."""
    return [
        precision_input(loader),
        io.Combo.Input(
            "activations",
            options=list(ACTIVATIONS),
            default=activations,
            optional=True,
            advanced=True,
            tooltip="quantized is the fast path. float quantizes only the weights: closer to the original and "
            "the same memory, but slower than the bf16 model.",
        ),
        io.String.Input(
            "keep_float",
            default="",
            optional=True,
            advanced=True,
            tooltip="Layers to leave alone, as patterns separated by commas, such as: double_blocks.0, *.img_mod.lin",
        ),
    ]
