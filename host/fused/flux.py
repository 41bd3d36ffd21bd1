"""Flux's double and single blocks, which Flux.1, Flux.2, Klein, Chroma and the Hunyuan models use."""

from typing import Any

import torch
from comfy.ldm.flux import math as flux_math
from comfy.ldm.flux.layers import DoubleStreamBlock, SiLUActivation, SingleStreamBlock
from torch import Tensor, nn

from ...kernels.operands import Prologue
from ..attention import preference
from .parts import Description, NotHandled, modulated, norm_rope_, project, vectors


def _check(pe: Tensor | None, tokens: int, options: dict[str, Any], *modulations: Any) -> Tensor:
    if options.get("chunk_tokens"):
        raise NotHandled("the model runs it a piece at a time, to save memory")
    if pe is None or pe.dim() != 6 or pe.shape[1:3] != (1, tokens):
        raise NotHandled("its position embedding has an unknown shape")
    vectors(*(part for mod in modulations for part in (mod.shift, mod.scale, mod.gate)))
    return pe[:, 0]


def _is_gated(activation: nn.Module) -> bool:
    if type(activation) is not SiLUActivation and getattr(activation, "approximate", None) != "tanh":
        raise NotHandled("its MLP is of a kind that is not described")
    return type(activation) is SiLUActivation


def _activated(hidden: Tensor, gated: bool, head: Tensor | None = None) -> tuple[Tensor, Prologue]:
    if not gated:
        return hidden, Prologue(act="gelu_tanh", head=head)
    hidden, up = hidden.chunk(2, dim=2)
    return hidden, Prologue(act="silu", up=up, head=head)


def _norm_rope_(qkv: Tensor, norm: Any, rope: Tensor) -> None:
    q, k, _ = qkv.chunk(3, dim=2)
    norm_rope_(q, k, norm.query_norm, norm.key_norm, rope)


def _attend(block: Any, qkv: Tensor, options: dict[str, Any]) -> Tensor:
    q, k, v = qkv.unflatten(2, (3, block.num_heads, -1)).permute(2, 0, 3, 1, 4)
    return flux_math.attention(q, k, v, pe=None, transformer_options=options, **preference(block))


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num_(0.0, 65504, -65504) if x.dtype == torch.float16 else x


def _double(block: Any, img: Tensor, txt: Tensor, vec: Any, pe: Tensor, transformer_options: Any) -> Any:
    img_mods, txt_mods = (block.img_mod(vec), block.txt_mod(vec)) if block.modulation else vec
    words, tokens = txt.shape[1], txt.shape[1] + img.shape[1]
    rope = _check(pe, tokens, transformer_options, *img_mods, *txt_mods)
    gated = _is_gated(block.img_mlp[1] if isinstance(block.img_mlp, nn.Sequential) else block.img_mlp)
    img, txt = img.contiguous(), txt.contiguous()
    streams: tuple[Any, ...] = (
        (img, slice(words, None), *img_mods, block.img_norm1, block.img_attn, block.img_norm2, block.img_mlp),
        (txt, slice(words), *txt_mods, block.txt_norm1, block.txt_attn, block.txt_norm2, block.txt_mlp),
    )
    qkv = img.new_empty((len(img), tokens, 3 * img.shape[2]))
    for x, span, first, _, norm, attention, _, _ in streams:
        part = project(attention.qkv, x, modulated(norm, first.shift, first.scale), out=qkv[:, span])
        _norm_rope_(part, attention.norm, rope[:, span])
    seen = _attend(block, qkv, transformer_options)
    del qkv, part
    for x, span, first, second, _, attention, norm, mlp in streams:
        project(attention.proj, seen[:, span], gate=first.gate, add_to=x)
        hidden = project(mlp[0], x, modulated(norm, second.shift, second.scale))
        project(mlp[2], *_activated(hidden, gated), gate=second.gate, add_to=x)
    return img, _finite(txt)


def _single(block: Any, x: Tensor, vec: Any, pe: Tensor, transformer_options: Any) -> Tensor:
    mod = block.modulation(vec)[0] if block.modulation else vec
    rope, gated, x = _check(pe, x.shape[1], transformer_options, mod), _is_gated(block.mlp_act), x.contiguous()
    both = project(block.linear1, x, modulated(block.pre_norm, mod.shift, mod.scale))
    qkv, hidden = both[..., : 3 * x.shape[2]], both[..., 3 * x.shape[2] :]
    _norm_rope_(qkv, block.norm, rope)
    seen = _attend(block, qkv, transformer_options)
    return _finite(project(block.linear2, *_activated(hidden, gated, seen), gate=mod.gate, add_to=x))


def _shorten_double(arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    img, txt, pe = arguments["img"], arguments["txt"], arguments["pe"]
    if pe is not None:
        pe = torch.cat([part[:, :, :tokens] for part in pe.tensor_split([txt.shape[1]], dim=2)], dim=2)
    return {"img": img[:, :tokens], "txt": txt[:, :tokens], "pe": pe}


def _shorten_single(arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    pe = arguments["pe"]
    return {"x": arguments["x"][:, -tokens:], "pe": None if pe is None else pe[:, :, -tokens:]}


DESCRIPTIONS = (
    Description(DoubleStreamBlock, _double, ("img", "txt"), _shorten_double),
    Description(SingleStreamBlock, _single, ("x",), _shorten_single),
)
