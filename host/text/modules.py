"""Reading ComfyUI's decoder blocks as `Block`s. `check.py` finds out if their code has changed."""

import contextlib
from collections.abc import Callable
from typing import Any

import comfy.ldm.common_dit
import comfy.ops
import torch
import torch.nn.functional as F
from comfy.ldm.modules.attention import optimized_attention_for_device
from comfy.model_management import get_torch_device
from comfy.text_encoders import llama
from torch import Tensor, nn

from ...kernels.operands import StoredWeight
from .. import compat
from ..accelerate.watch import is_hooked
from ..model.layouts import is_weight_only, unwrap
from ..model.linear import COMPUTE_DTYPES, OctavoLinear, is_quantized, is_stock_linear
from .block import Block, FloatLinear, Linear, Norm, QuantizedLinear

_ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_HEAD_DIMS = (32, 64, 128, 256)
_BLOCKS = (llama.TransformerBlock, llama.TransformerBlockGemma2)
_WRITTEN_OUT = {*_BLOCKS, llama.Attention, llama.MLP, llama.RMSNorm, nn.ModuleList, OctavoLinear}

HOOKED = "another node has hooked into the model"


class NotInVram(Exception):
    """A weight, or a LoRA, is fetched from RAM at each use."""


def is_known_decoder(module: Any) -> bool:
    """Llama, Mistral, Qwen 2.5 and 3, and Gemma 2 and 3. Their subclasses have blocks of their own."""
    if type(module) is not llama.Llama2_:
        return False
    config = module.config
    is_usual = config.mlp_activation in _ACTIVATIONS and config.head_dim in _HEAD_DIMS
    return is_usual and all(type(layer) in _BLOCKS for layer in module.layers)


def _is_float_linear(module: Any) -> bool:
    if not is_stock_linear(module) or is_quantized(module) or compat.scales_its_input(module):
        return False
    weight = module.weight
    is_16_bit = type(weight) is nn.Parameter and stored_dtype(module) in (torch.float16, torch.bfloat16)
    return is_16_bit and StoredWeight("plain", weight, (len(weight), weight.shape[1])).fits_gemv


def _modules(root: Any) -> list[Any]:
    """As `root.modules()`, which is slow for every block of every prompt."""
    found = [root]
    for module in found:
        found += filter(None, module._modules.values())
    return found


def _is_comfyuis(function: Any) -> bool:
    """By where it was written, since a wrapper may have copied the name of what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(("comfy.", "comfy_kitchen"))


def _is_patched(owner: Any, name: str) -> bool:
    """Whether a function of one of ComfyUI's classes or files has been replaced. A later release may lack it."""
    return hasattr(owner, name) and not _is_comfyuis(getattr(owner, name))


def _is_patched_class(kind: type[nn.Module]) -> bool:
    if kind is OctavoLinear:
        return not OctavoLinear.has_its_own_forward()
    methods = () if kind is nn.ModuleList else compat.FORWARDS
    return kind.__call__ is not nn.Module.__call__ or any(_is_patched(kind, name) for name in methods)


def _runs_other_code(modules: list[Any]) -> bool:
    """Our kernels stand in for ComfyUI's functions, so even one of torch's in their place is another party's."""
    if is_hooked(modules) or _is_patched(llama, "apply_rope") or _is_patched(comfy.ldm.common_dit, "rms_norm"):
        return True
    if any(map(_is_patched_class, set(map(type, modules)))):
        return True
    activations = (module.activation for module in modules if type(module) is llama.MLP)
    return not all(each is F.silu or _is_comfyuis(each) for each in activations)


def why_not_fused(root: nn.Module, takes_floats: bool) -> str | None:
    """What in some blocks, or a norm, only ComfyUI's own code can run."""
    modules = _modules(root)
    if _runs_other_code(modules):
        return HOOKED
    for module in modules:
        state = vars(module)
        if state.get("weight_function") or state.get("bias_function"):
            return "a patch is applied to the weights at each use"
        if type(module) not in _WRITTEN_OUT and not (takes_floats and _is_float_linear(module)):
            return "some layers run on ComfyUI's kernels"
    return None


def why_no_token_pass(decoder: Any) -> str | None:
    """A token's pass stands in for the decoder's `forward`, its last norm and its attention too."""
    if _is_patched(type(decoder), "forward") or _is_patched(llama, "optimized_attention_for_device"):
        return HOOKED
    if not _is_comfyuis(optimized_attention_for_device(get_torch_device(), small_input=True)):
        return HOOKED
    return why_not_fused(decoder.layers, takes_floats=True) or (decoder.norm and why_not_fused(decoder.norm, False))


def _is_in_vram(module: Any, device: torch.device) -> bool:
    return compat.is_in_its_own_vram(module) if compat.is_streamed(module) else module.weight.device == device


def linears_of(root: nn.Module) -> list[Any]:
    return [module for module in _modules(root) if "in_features" in vars(module)]


def are_in_vram(linears: list[Any], device: torch.device) -> bool:
    """Whether each was there when it was last used."""
    return all(_is_in_vram(module, device) for module in linears)


def stored_dtype(module: Any) -> torch.dtype:
    """Of a float layer's weight, once it is in VRAM."""
    return compat.declared_dtype(module, "weight") or module.weight.dtype


def head_dtype(decoder: Any) -> torch.dtype:
    """The dtype of input for which the layer that gives the logits is used as it is."""
    head = getattr(decoder, "lm_head", None) or decoder.embed_tokens
    dtype = head.weight.dtype if is_quantized(head) else stored_dtype(head)
    return dtype if dtype in COMPUTE_DTYPES else torch.bfloat16


def _linear(module: Any, x: Tensor, held: contextlib.ExitStack) -> Linear:
    linear: Linear
    if isinstance(module, OctavoLinear):
        weight, bias, token = module.acquire(x)
        held.callback(module.release, weight, bias, token)
        lora = module.slot.lora
        if lora is not None and lora.up.device != x.device:
            raise NotInVram
        linear = QuantizedLinear(unwrap(weight), bias, lora, is_weight_only(weight))
    else:
        stored = stored_dtype(module)  # any other would make a copy
        weight, bias, token = comfy.ops.cast_bias_weight(module, x, stored, bias_dtype=x.dtype, offloadable=True)
        held.callback(comfy.ops.uncast_bias_weight, module, weight, bias, token)
        linear = FloatLinear(weight, bias)
    if not _is_in_vram(module, x.device):
        raise NotInVram
    return linear


def read_norm(module: Any, device: torch.device) -> Any:
    """None for None."""
    return module and Norm(module.weight.to(device), float(module.add), module.eps)


def read_block(layer: Any, config: Any, x: Tensor, held: contextlib.ExitStack) -> Block:
    """For inputs like x. Its weights stay where they are until `held` closes."""
    return block_of(layer, config, lambda module: _linear(module, x, held), lambda module: read_norm(module, x.device))


def block_of(layer: Any, config: Any, linear: Callable[[Any], Linear], norm: Callable[[Any], Any]) -> Block:
    """`linear` and `norm` read its modules."""
    attention, mlp = layer.self_attn, layer.mlp

    def linears(owner: nn.Module, *names: str) -> tuple[Linear, ...]:
        return tuple(linear(owner._modules[name]) for name in names if name in owner._modules)

    is_gemma = type(layer) is llama.TransformerBlockGemma2
    has_two_ropes = is_gemma and layer.transformer_type == "gemma3"
    window = int(layer.sliding_attention) if has_two_ropes else 0
    return Block(
        heads=attention.num_heads,
        key_heads=attention.num_kv_heads,
        dim=attention.head_dim,
        window=window,
        rope=int(window > 0) if has_two_ropes else None,
        activation="silu" if mlp.activation is F.silu else _ACTIVATIONS[config.mlp_activation],
        qkv=linears(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        out=linear(attention.o_proj),
        gate_up=linears(mlp, "gate_up_proj", "gate_proj", "up_proj"),
        down=linear(mlp.down_proj),
        before_attention=norm(layer.input_layernorm),
        before_mlp=norm(layer.pre_feedforward_layernorm if is_gemma else layer.post_attention_layernorm),
        after_attention=norm(layer.post_attention_layernorm) if is_gemma else None,
        after_mlp=norm(layer.post_feedforward_layernorm) if is_gemma else None,
        query_norm=norm(attention.q_norm),
        key_norm=norm(attention.k_norm),
    )


def rope_matrices(tables: Any, block: Block) -> Tensor:
    """A block's table, out of what the model's `compute_freqs_cis` gave, as `HeadOps` takes it."""
    table, half = tables if block.rope is None else tables[block.rope], block.dim // 2
    if not isinstance(table, Tensor):
        cos, sin, negative_sin = table
        table = torch.stack((cos[..., :half], negative_sin, sin, cos[..., half:]), dim=-1)
    return table.reshape(-1, 1, half, 2, 2)
