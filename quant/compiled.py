"""The quantized Linear as one opaque operator, so that torch.compile traces through it without a break."""

import dataclasses
import functools
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from .branch import Branch
from .formats import Format, Weight
from .linear import linear


def format_key(format: Format) -> str:
    """A format as text, which an operator's schema and torch's compile cache can hold."""
    return json.dumps([type(format).__name__, dataclasses.asdict(format)])


@functools.cache
def _format(key: str) -> Format:
    name, fields = json.loads(key)
    return next(kind for kind in Format.__subclasses__() if kind.__name__ == name)(**fields)


@torch.library.custom_op("octavo::linear", mutates_args=())
def opaque_linear(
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
) -> Tensor:
    weight = Weight(_format(format), codes, scale, (shape[0], shape[1]), smooth)
    return linear(x, weight, bias, weight_only, None if down is None or up is None else Branch(down, up))


@opaque_linear.register_fake
def _(x: Tensor, format: str, codes: Tensor, scale: Tensor, shape: Sequence[int], *rest: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape[0]))
