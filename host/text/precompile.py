"""Start compiling a decoder's kernels all at once, while its first prompt still fetches the weights."""

import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.operands import NO_PROLOGUE, KeyValueCache
from ...runtime.compile_queue import placeholder, precompiling
from ...system.availability import runs_triton
from ..model.linear import OctavoLinear
from .block import Block, FloatLinear, Linear, Norm, QuantizedLinear
from .modules import block_of, stored_dtype

_queued: weakref.WeakKeyDictionary[nn.Module, set[Hashable]] = weakref.WeakKeyDictionary()  # by decoder


def _empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    strides = torch.empty(shape, device="meta").stride()
    return placeholder(shape, strides, dtype or like.dtype, like.device)


def _linear(x: Tensor, module: Any) -> Linear:
    bias = None if module.bias is None else _empty(x, module.out_features)
    if isinstance(module, OctavoLinear):
        weight, weight_only = module.layer()
        return QuantizedLinear(weight, bias, module.slot.lora, weight_only)
    floats = _empty(x, module.out_features, module.in_features, dtype=stored_dtype(module))
    return FloatLinear(floats, bias)


def _norm(x: Tensor, module: Any) -> Norm | None:
    return module and Norm(_empty(x, len(module.weight), dtype=module.weight.dtype), float(module.add), module.eps)


def _new_blocks(decoder: Any, layers: Sequence[Any], x: Tensor, use: str) -> Iterator[Block]:
    """One of each kind, on placeholders. There are none if this has been asked before."""
    has_lora = any(module.slot.lora for module in layers[0].modules() if isinstance(module, OctavoLinear))
    key, known = (use, x.dtype, x.device, has_lora), _queued.setdefault(decoder, set())
    if key not in known and runs_triton(x.device):
        known.add(key)
        linear, norm = functools.partial(_linear, x), functools.partial(_norm, x)
        blocks = (block_of(layer, decoder.config, linear, norm) for layer in layers)
        yield from {block.kind: block for block in blocks}.values()


def _unfused(block: Block, x: Tensor, rows: int) -> None:
    """As ComfyUI's own block calls them."""
    for linear in block.linears:
        if isinstance(linear, QuantizedLinear):
            linear(_empty(x, rows, linear.weight.shape[1]), NO_PROLOGUE)


def _rope(block: Block, x: Tensor, rows: int) -> Tensor:
    return _empty(x, rows, 1, block.dim // 2, 2, 2, dtype=torch.float32)


@precompiling()
def precompile_tokens(decoder: Any, x: Tensor) -> None:
    """For generating text after the prompt x."""
    for block in _new_blocks(decoder, decoder.layers, x, "tokens"):
        _unfused(block, x, x.shape[:-1].numel())
        _unfused(block, x, 1)
        keys = _empty(x, block.key_heads, 2, block.dim)
        cache = KeyValueCache(keys, keys, _empty(x, 2, dtype=torch.int32), block.window)
        block.run_token(_empty(x, 1, x.shape[-1]), cache, _rope(block, x, 2))


@precompiling()
def precompile_prompt(decoder: Any, layers: Sequence[Any], x: Tensor) -> None:
    """For encoding the prompt x with these of the decoder's blocks."""
    count = x.shape[:-1].numel()
    for block in _new_blocks(decoder, layers, x, "prompt"):
        _unfused(block, x, count)
        rows = _empty(x, count, x.shape[-1])
        block.finish(rows, block.rotated(rows, _rope(block, x, count))[0])
