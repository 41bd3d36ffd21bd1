"""The quantized Linear as one opaque operator, so that torch.compile traces through it without a break."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..quant.formats import Format, Weight
from .linear import linear
from .lora import Lora


def format_key(format: Format) -> str:
    """A format as text, which an operator's schema and torch's compile cache can hold."""
    return json.dumps([type(format).__name__, dataclasses.asdict(format)])


def _subclasses(kind: Any) -> Iterator[type[Format]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@functools.cache
def _format(key: str) -> Format:
    name, fields = json.loads(key)
    kind = next(kind for kind in _subclasses(Format) if kind.__name__ == name)
    return kind(**{field: tuple(value) if isinstance(value, list) else value for field, value in fields.items()})


def _run(
    x: Tensor,
    format: str,
    codes: Tensor,
    scale: Tensor,
    shape: Sequence[int],
    smooth: Tensor | None,
    bias: Tensor | None,
    weight_only: bool,
    down: Tensor | None,
    up: Tensor | None,
    up_scale: Tensor | None,
) -> Tensor:
    weight = Weight(_format(format), codes, scale, (shape[0], shape[1]), smooth)
    lora = None if down is None or up is None else Lora(down, up, up_scale)
    return linear(x, weight, bias, weight_only, lora)


def _shape_only(x: Tensor, format: str, codes: Tensor, scale: Tensor, shape: Sequence[int], *rest: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape[0]))


# Not torch.library.custom_op, which looks at the file of every loaded module: a third of a second at ComfyUI's start.
_library = torch.library.Library("octavo", "FRAGMENT")
if not hasattr(torch.ops.octavo, "linear"):  # the package may be loaded under two names
    _library.define("linear" + torch.library.infer_schema(_run, mutates_args=()))
    _library.impl("linear", _run, "CompositeExplicitAutograd")
    _library.impl("linear", _shape_only, "Meta")

opaque_linear = torch.ops.octavo.linear.default
