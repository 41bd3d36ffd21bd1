"""Wan's attention block, for text to video and image to video."""

from typing import Any

import comfy.model_management
import torch
from comfy.ldm.wan import model as wan
from torch import Tensor, nn

from ...kernels.operands import NO_PROLOGUE, Prologue
from ..attention import preference
from .parts import Description, NotHandled, affine, modulated, norm_rope_, project, vectors


def _cross_attend(cross: Any, q: Tensor, context: Tensor, pictured: int | None, options: Any) -> Tensor:
    def attend(k: Any, norm: Any, v: Any, part: Tensor, **exact: bool) -> Tensor:
        return wan.optimized_attention(
            q, norm(k(part)), v(part), heads=cross.num_heads, transformer_options=options, **exact, **preference(cross)
        )

    if type(cross) is wan.WanT2VCrossAttention:
        return attend(cross.k, cross.norm_k, cross.v, context)
    seen = attend(cross.k_img, cross.norm_k_img, cross.v_img, context[:, :pictured], low_precision_attention=False)
    return seen.add_(attend(cross.k, cross.norm_k, cross.v, context[:, pictured:]))


def _block(
    block: Any, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor, context_img_len: Any, transformer_options: Any
) -> Tensor:
    own, cross = block.self_attn, block.cross_attn
    if type(cross) not in (wan.WanT2VCrossAttention, wan.WanI2VCrossAttention) or not block.qk_norm:
        raise NotHandled("its attention is of a kind that is not described")
    if freqs.dim() != 6 or freqs.shape[1:3] != (x.shape[1], 1):
        raise NotHandled("its position embedding has an unknown shape")
    table = comfy.model_management.cast_to(block.modulation, dtype=x.dtype, device=x.device)
    shift1, scale1, gate1, shift2, scale2, gate2 = (table + (e if e.dim() == 4 else e[:, None])).unbind(2)
    vectors(shift1)
    x = x.clone(memory_format=torch.contiguous_format)  # the host's block leaves its input alone

    before = modulated(block.norm1, shift1, scale1)
    q, k, v = (project(layer, x, before) for layer in (own.q, own.k, own.v))
    norm_rope_(q, k, own.norm_q, own.norm_k, freqs[:, :, 0])
    seen = wan.optimized_attention(
        q, k, v, heads=own.num_heads, transformer_options=transformer_options, **preference(own)
    )
    del q, k, v
    project(own.o, seen, gate=gate1, add_to=x)

    if isinstance(block.norm3, nn.Identity):
        q = project(cross.q, x, NO_PROLOGUE)
    else:
        with affine(block.norm3, x) as (gain, shift):
            q = project(cross.q, x, Prologue("layer", block.norm3.eps, gain, 0.0, shift))
    q = cross.norm_q(q)
    seen = _cross_attend(cross, q, context, context_img_len, transformer_options)
    del q
    project(cross.o, seen, add_to=x)
    del seen

    hidden = project(block.ffn[0], x, modulated(block.norm2, shift2, scale2))
    return project(block.ffn[2], hidden, Prologue(act="gelu_tanh"), gate=gate2, add_to=x)


def _shorten(arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    return {name: arguments[name][:, :tokens] for name in ("x", "freqs")}


DESCRIPTIONS = (Description(wan.WanAttentionBlock, _block, ("x",), _shorten),)
