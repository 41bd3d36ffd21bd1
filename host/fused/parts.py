"""What block descriptions are made of. Tensors are [batch, tokens, channels]; a vector has one token."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import comfy.ops
import torch
from torch import Tensor, nn

from ...kernels import torch_ops
from ...kernels.operands import NO_PROLOGUE, Epilogue, Prologue
from ...kernels.replay import replayed
from ...quant.branch import Branch
from ...quant.card import quantizer_ops
from ...quant.formats import Weight
from ...quant.linear import multiply
from ..layouts import is_ours, unwrap
from ..linear import OctavoLinear


class NotHandled(Exception):
    """This call is the host's. A description raises it before it has written to any of its inputs."""


class Description(NamedTuple):
    """How to run one of the host's block classes with fused kernels."""

    block: type
    run: Callable[..., Any]
    """Takes the block and, by name, those of the host's arguments that it handles."""
    streams: tuple[str, ...]
    """The arguments that the block adds to and returns, in the order that it returns them."""
    shorten: Callable[[dict[str, Any], int], dict[str, Any]]
    """The arguments that change if each stream is cut to its first so many tokens."""


def is_patched(module: nn.Module) -> bool:
    """Whether calling it would run anything but its class's `forward`, as ComfyUI, torch or we wrote it."""
    own = vars(module).get("forward")
    if own is not None and (getattr(own, "__self__", None), getattr(own, "__func__", None)) != (
        module,
        type(module).forward,
    ):
        return True
    hooked = module._forward_hooks or module._forward_pre_hooks
    home = type(module).forward.__globals__["__name__"] if hasattr(type(module).forward, "__globals__") else ""
    return bool(hooked) or not (home.startswith(("comfy.", "torch.")) or home == OctavoLinear.__module__)


def vectors(*tensors: Tensor) -> None:
    if any(tensor.dim() != 3 or tensor.shape[1] != 1 for tensor in tensors):
        raise NotHandled("its modulation differs from token to token")


@contextlib.contextmanager
def affine(norm: Any, x: Tensor) -> Iterator[tuple[Any, Any]]:
    """A norm's weight and bias on x's device, with the host's patches on them."""
    if norm.weight is None:
        yield None, None
        return
    weight, bias, token = comfy.ops.cast_bias_weight(norm, x, offloadable=True)
    try:
        yield weight, bias
    finally:
        comfy.ops.uncast_bias_weight(norm, weight, bias, token)


def modulated(norm: Any, shift: Tensor, scale: Tensor) -> Prologue:
    """`norm(x) * (1 + scale) + shift`, for a LayerNorm with no weights of its own."""
    return Prologue("layer", norm.eps, scale, 1.0, shift)


def _vector(tensor: Tensor | None, sample: int) -> Tensor | None:
    return tensor if tensor is None or tensor.dim() == 1 else tensor[sample % len(tensor), 0]


def _each_sample(
    x: Tensor, weight: Weight, weight_only: bool, branch: Branch | None, prologue: Prologue, epilogue: Epilogue
) -> Tensor:
    """Samples have their own vectors, and slices of a batch their own strides, so each is a product of its own."""
    norm, eps, gain, offset, shift, act, up, head = prologue
    bias, _, _, gate, out, accumulate = epilogue

    def run() -> Tensor:
        target = x.new_empty((*x.shape[:2], weight.shape[0])) if out is None else out
        for i in range(len(x)):
            matrices = (None if up is None else up[i], None if head is None else head[i])
            before = Prologue(norm, eps, _vector(gain, i), offset, _vector(shift, i), act, *matrices)
            after = Epilogue(bias, None, None, _vector(gate, i), target[i], accumulate)
            multiply(x[i], weight, weight_only, branch, prologue if prologue is NO_PROLOGUE else before, after)
        return target

    format, codes, scale, shape, smooth = weight
    operands = (x, codes, scale, smooth, gain, shift, up, head, bias, gate, out, *(branch or ()))
    return replayed((format, shape, weight_only, norm, eps, offset, act, accumulate), operands, run)


def project(
    layer: Any,
    x: Tensor,
    prologue: Prologue = NO_PROLOGUE,
    *,
    out: Tensor | None = None,
    add_to: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`gate * layer(prologue(x))`, returned, stored in `out` or added to `add_to`. Any Linear will do."""
    if type(layer) is OctavoLinear and not is_patched(layer):
        comfy.ops.run_every_op()
        weight, bias, token = layer.acquire(x)
        try:
            if is_ours(weight):
                after = Epilogue(bias, None, None, gate, out if add_to is None else add_to, add_to is not None)
                return _each_sample(
                    x, unwrap(weight), weight._params.weight_only, layer.slot.on(x.device), prologue, after
                )
        finally:
            layer.release(weight, bias, token)
    after = Epilogue(gate=gate, out=out if add_to is None else add_to, accumulate=add_to is not None)
    return torch_ops.apply_epilogue(layer(torch_ops.apply_prologue(x, prologue)), after, x.dtype)


def norm_rope_(q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, rope: Tensor) -> None:
    """Apply two RMSNorms and the rotary embedding, [batch or 1, tokens, pairs, 2, 2], in place."""
    eps = torch.finfo(torch.float32).eps if q_norm.eps is None else q_norm.eps

    def run() -> None:
        for i in range(len(q)):
            quantizer_ops(q.device).norm_rope_(q[i], k[i], q_gain, k_gain, eps, rope[i % len(rope)])

    with affine(q_norm, q) as (q_gain, _), affine(k_norm, k) as (k_gain, _):
        replayed(eps, (q, k, q_gain, k_gain, rope), run)
