"""The ways to compute 8-bit attention, and the exact attention that they are held against."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.hardware import Gpu
from ...system.availability import triton_ops
from .. import requirements

Attend = Callable[[list[Tensor], float, Tensor | None], Tensor]
"""Takes a list of q [B, H, T, D], k and v [B, G, keys, D], the scale, and a float32 bias [B or 1, keys] or None.

Returns [B, H, T, D]. An 8-bit back end empties the list, so that what the caller does not hold is freed early.
"""


class AttentionBackend(NamedTuple):
    name: str  # as the report and the remembered races have it
    attend: Attend
    needs: tuple[Callable[[Gpu], str | None], ...] = ()


def for_heads(bias: Tensor | None) -> Tensor | None:
    """A bias of the keys, shaped to broadcast over heads and queries."""
    return None if bias is None else bias[:, None, None]


def exact(qkv: list[Tensor], scale: float, bias: Tensor | None) -> Tensor:
    """torch's attention. Heads that share their keys go in as one, since few of its kernels take grouped heads."""
    q, k, v = qkv
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    mask = None if bias is None else bias.where(bias.isinf(), bias.clamp(min=torch.finfo(q.dtype).min)).to(q.dtype)
    return F.scaled_dot_product_attention(grouped, k, v, for_heads(mask), scale=scale).reshape(q.shape)


def _ours(
    kernel: Callable[..., None], qkv: list[Tensor], scale: float, bias: Tensor | None, sums_in_terms: bool
) -> Tensor:
    (batch, heads, tokens, dim), dtype = qkv[0].shape, qkv[0].dtype
    statistics = triton_ops().sample_statistics(*qkv)
    keys = triton_ops().quantize_keys(qkv[1], qkv[2], statistics, bias, sums_in_terms)
    del qkv[1:]
    queries = triton_ops().quantize_queries(qkv.pop(), statistics, scale)
    out = queries.codes.new_empty((batch, tokens, heads, dim), dtype=dtype)
    kernel(queries, keys, out)
    return out.transpose(1, 2)


def _hopper(qkv: list[Tensor], scale: float, bias: Tensor | None) -> Tensor:
    from ...kernels.attention.hopper import attend_hopper  # not every Triton has Gluon

    return _ours(attend_hopper, qkv, scale, bias, sums_in_terms=True)


def _portable(qkv: list[Tensor], scale: float, bias: Tensor | None) -> Tensor:
    return _ours(triton_ops().attend_portable, qkv, scale, bias, sums_in_terms=False)


def _kitchen_attention(gpu: Gpu) -> str | None:
    import comfy_kitchen

    if not hasattr(comfy_kitchen, "prequantize_int8_attention") or not comfy_kitchen.int8_attention_is_available():
        return "comfy-kitchen has no int8 attention here"
    return None if gpu.arch.startswith("gfx") else requirements.kitchen_cuda(gpu)


def _kitchen(qkv: list[Tensor], scale: float, bias: Tensor | None) -> Tensor:
    import comfy_kitchen

    quantized = comfy_kitchen.prequantize_int8_attention(*qkv, scale=scale, attn_mask=for_heads(bias))
    qkv.clear()
    return comfy_kitchen.int8_attention_from_prequantized(quantized)


HOPPER = AttentionBackend("Octavo's Hopper kernel", _hopper, (requirements.triton, requirements.hopper))
PORTABLE = AttentionBackend("Octavo's Triton kernel", _portable, (requirements.triton,))
KITCHEN = AttentionBackend("comfy-kitchen's kernel", _kitchen, (_kitchen_attention,))


def supported(gpu: Gpu) -> list[AttentionBackend]:
    """The 8-bit back ends that this GPU and these libraries can run."""
    return [backend for backend in (HOPPER, PORTABLE, KITCHEN) if not any(need(gpu) for need in backend.needs)]
