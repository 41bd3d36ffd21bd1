"""Inputs that several nodes share."""

from typing import Any, NamedTuple, TypeVar

from comfy_api.latest import io

from ..errors import OctavoError
from ..quant.formats import AS_SAVED, PRECISIONS
from ..quant.plan import ACTIVATIONS

CATEGORY = "octavo"

_T = TypeVar("_T")


class Tooltips(NamedTuple):
    """The advice on the inputs that quantize. A text encoder's differs from a diffusion model's."""

    precision: str
    activations: str
    keep_float: str


_MODEL = Tooltips(
    precision="Pick int8: it is the most accurate, and mxfp8 is seldom faster. "
    "int8_per_row and int8_per_tensor skip the rotation, and lose more. "
    "w6a8 and w4a8 are 19% and 44% smaller than int8, and less accurate: use them if int8 does not fit.",
    activations="quantized is the fast path. float quantizes only the weights: closer to the original and "
    "the same memory, but slower than the bf16 model.",
    keep_float="Layers to leave alone, as patterns separated by commas, such as: double_blocks.0, *.img_mod.lin",
)
_ENCODER = Tooltips(
    precision="Pick int8: it halves a 16-bit encoder's layers, and changes the prompt's meaning least. "
    "w6a8 and w4a8 are 19% and 44% smaller than int8, and less accurate: use them if int8 does not fit. "
    "The others save no more than int8, and lose more.",
    activations="Keep float: a text encoder's activations have outliers that 8 bits round badly, and the memory is "
    "the same. quantized rounds them too, to multiply a prompt in 8 bits.",
    keep_float="Layers to leave alone, as patterns that start with a star and are separated by commas, such as: "
    "*.layers.0, *.mlp.down_proj",
)


def required(value: _T | None, name: str) -> _T:
    """A linked input's value. A checkpoint loader gives None for a part that its file lacks."""
    if value is None:
        raise OctavoError(
            f"The {name} input is empty: the node before it gave nothing, as a checkpoint loader does when its file "
            "lacks that part. Connect a loader of that part."
        )
    return value


def _activations_input(default: str, tooltip: str) -> Any:
    return io.Combo.Input(
        "activations", options=list(ACTIVATIONS), default=default, optional=True, advanced=True, tooltip=tooltip
    )


def _options_inputs(loader: bool, activations: str, tooltips: Tooltips) -> list[Any]:
    precisions = [*PRECISIONS, AS_SAVED] if loader else list(PRECISIONS)
    advice = tooltips.precision + (" as_saved keeps what the file holds." if loader else "")
    return [
        io.Combo.Input("precision", options=precisions, default="int8", tooltip=advice),
        _activations_input(activations, tooltips.activations),
        io.String.Input("keep_float", default="", optional=True, advanced=True, tooltip=tooltips.keep_float),
    ]


def quantize_inputs(loader: bool = False) -> list[Any]:
    """`precision`, `activations` and `keep_float`: the fields of `quant.plan.Options`."""
    return _options_inputs(loader, "quantized", _MODEL)


def encoder_inputs(loader: bool = False) -> list[Any]:
    """The same inputs for a text encoder, whose activations stay in float by default."""
    return _options_inputs(loader, "float", _ENCODER)


def encoder_activations_input() -> Any:
    return _activations_input("float", _ENCODER.activations)
