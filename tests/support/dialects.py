"""Imitations of the ways that quantized checkpoints get saved, written without Octavo's own quantizers."""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PREFIX = "model.diffusion_model."
INT8 = {"format": "int8_tensorwise"}
CONVROT = {**INT8, "convrot": True, "convrot_groupsize": 256}
FP8 = {"format": "float8_e4m3fn"}
MX = {"format": "mxfp8"}
_TOP = {torch.int8: 127, E4M3: 448, E5M2: 57344}


def as_tensor(fields):
    text = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return torch.tensor(list(text), dtype=torch.uint8)


def kronecker_power(seed, size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix / size**0.5


def convrot_matrix(size):
    return kronecker_power(torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]), size)


def rotated(weight, matrix):
    return (weight.reshape(-1, len(matrix)) @ matrix.T).reshape(weight.shape)


def scaled(weight, dtype=torch.int8, block="row", group=0):
    """Codes and scales; `block` is "tensor", "row" or the (rows, columns) that share a scale."""
    weight = rotated(weight, convrot_matrix(group)) if group else weight
    size = {"tensor": tuple(weight.shape), "row": (1, weight.shape[1])}.get(block, block)
    scale = F.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / _TOP[dtype]
    values = (
        weight / scale.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[: len(weight), : weight.shape[1]]
    )
    codes = (values.round() if dtype == torch.int8 else values.clamp(-_TOP[dtype], _TOP[dtype])).to(dtype)
    return {"weight": codes, "weight_scale": scale.reshape(()) if block == "tensor" else scale}


def mx(weight, swizzled=True):
    blocks = F.pad(weight, (0, -weight.shape[1] % 32, 0, -len(weight) % 32)).unflatten(1, (-1, 32))
    exponent = (blocks.abs().amax(2).double() / 448).log2().ceil().clamp(min=-127)
    codes = (blocks / 2 ** exponent[..., None]).float().flatten(1).to(E4M3)
    scale = (exponent + 127).to(torch.uint8)
    if swizzled:
        rows, tiles = -(-len(scale) // 128) * 128, -(-scale.shape[1] // 4)
        r, c = torch.meshgrid(torch.arange(len(scale)), torch.arange(scale.shape[1]), indexing="ij")
        flat = torch.zeros(rows * tiles * 4, dtype=torch.uint8)
        flat[((r // 128) * tiles + c // 4) * 512 + (r % 32) * 16 + ((r % 128) // 32) * 4 + c % 4] = scale
        scale = flat.view(rows, -1)
    return {"weight": codes, "weight_scale": scale}


def edit(parts, **changes):
    """The parts, with each change a new tensor, a function of the old one, or None to drop it."""
    edited = {**parts, **{k: v(parts[k]) if callable(v) else v for k, v in changes.items()}}
    return {k: v for k, v in edited.items() if v is not None}


def as_bytes(tensor):
    return tensor.view(torch.uint8)


def _legacy(weight, dtype):
    parts = scaled(weight, dtype, "tensor")
    return {"weight": parts["weight"], "scale_weight": parts["weight_scale"], "scale_input": torch.ones(())}


def _bitsandbytes(weight):
    parts = scaled(weight)
    scb = parts["weight_scale"].flatten() * 127
    return {"weight": parts["weight"], "SCB": scb, "weight_format": torch.tensor(0, dtype=torch.uint8)}


def _toolkit(weight, hadanorm):
    matrix = kronecker_power(torch.tensor([[1.0, 1], [1, -1]]), 128)
    sigma = weight.abs().amax(0) ** -0.5
    parts = scaled(rotated(weight * sigma if hadanorm else weight, matrix))
    return {**parts, "quarot_hadamard": matrix, **({"hadanorm_sigma": sigma} if hadanorm else {})}


def _pre_scaled(weight):
    factors = torch.linspace(0.7, 1.4, weight.shape[1])
    return {**scaled(weight / factors), "pre_quant_scale": factors}


class Dialect(NamedTuple):
    parts: Callable  # a float32 weight's tensors
    metadata: dict | bytes | None = None
    stock: bool = False  # whether stock ComfyUI reads it correctly
    db: float = 38  # the least SNR of a weight
    kept: bool = True  # whether `as_saved` can run the stored values on our kernels
    header: dict | None = None  # the tag in the header
    prefix: str = ""
    header_prefix: str = ""
    marker: torch.dtype | None = None  # the dtype of `scaled_fp8`


def _convrot(weight):
    return scaled(weight, group=256)


def _fp8(weight):
    return scaled(weight, E4M3, "tensor")


DIALECTS = {
    "int8 convrot": Dialect(_convrot, CONVROT, stock=True),
    "int8 convrot under params": Dialect(
        lambda w: scaled(w, group=64), {**INT8, "params": {"convrot": True, "convrot_groupsize": 64}}, stock=True
    ),
    "int8 per row": Dialect(scaled, INT8, stock=True),
    "int8 per tensor": Dialect(lambda w: scaled(w, block="tensor"), INT8, stock=True, db=33),
    "int8 in the header only": Dialect(_convrot, header=CONVROT, stock=True, prefix=PREFIX, header_prefix=PREFIX),
    "int8 with tags, and a header without the prefix": Dialect(
        _convrot, CONVROT, stock=True, header=CONVROT, prefix=PREFIX
    ),
    "int8 with fp16 scales": Dialect(lambda w: edit(scaled(w), weight_scale=torch.Tensor.half), INT8, stock=True),
    "fp8": Dialect(_fp8, FP8, stock=True, db=30),
    "fp8 unscaled": Dialect(lambda w: {"weight": w.to(E4M3)}, stock=True, db=25),
    "mxfp8": Dialect(mx, MX, stock=True, db=30),
    "legacy e4m3": Dialect(lambda w: _legacy(w, E4M3), stock=True, db=30, marker=E4M3),
    "INT8-Fast": Dialect(_convrot, {"convrot": True, "convrot_groupsize": 256, "per_row": True}),
    "INT8-Fast beta": Dialect(lambda w: scaled(w, group=64), {"quarot": True, "quarot_groupsize": 64, "per_row": True}),
    "int8_rowwise": Dialect(scaled, {"format": "int8_rowwise"}),
    "int8_rowwise rotated": Dialect(_convrot, {**CONVROT, "format": "int8_rowwise"}),
    "int8_blockwise": Dialect(lambda w: scaled(w, block=(128, 128)), {"format": "int8_blockwise"}, db=33, kept=False),
    "int8_blockwise under params": Dialect(
        lambda w: scaled(w, block=(64, 64)),
        {"format": "int8_blockwise", "params": {"group_size": 64}},
        db=33,
        kept=False,
    ),
    "fp8 rowwise": Dialect(
        lambda w: edit(scaled(w, E4M3), weight_scale=torch.flatten), {"format": "float8_e4m3fn_rowwise"}, db=30
    ),
    "fp8 blockwise": Dialect(
        lambda w: scaled(w, E4M3, (64, 64)), {"format": "float8_e4m3fn_blockwise", "group_size": 64}, db=30, kept=False
    ),
    "hybrid_mxfp8": Dialect(
        lambda w: {**mx(w), "weight_scalar": torch.tensor(0.01)}, {"format": "hybrid_mxfp8"}, db=30
    ),
    "placeholder tag": Dialect(lambda w: {"weight": w.bfloat16()}, bytes(27), db=50, kept=False),
    "empty placeholder tag": Dialect(lambda w: {"weight": w.bfloat16()}, b"", db=50, kept=False),
    "prefix in the header only": Dialect(_convrot, header=CONVROT, header_prefix=PREFIX),
    "prefix on the tensors only": Dialect(_convrot, header=CONVROT, prefix=PREFIX),
    "a prefix that stock lacks": Dialect(_convrot, CONVROT, prefix="diffusion_model."),
    "untagged int8": Dialect(scaled),
    "untagged fp8": Dialect(_fp8, db=30),
    "untagged mxfp8": Dialect(mx, db=30),
    "bitsandbytes": Dialect(_bitsandbytes),
    "fp8 as uint8": Dialect(lambda w: edit(_fp8(w), weight=as_bytes), FP8, db=30),
    "mxfp8 as uint8": Dialect(lambda w: edit(mx(w), weight=as_bytes), MX, db=30),
    "legacy e5m2": Dialect(lambda w: _legacy(w, E5M2), db=24, kept=False, marker=E5M2),
    "header omits convrot": Dialect(_convrot, CONVROT, header=INT8),
    "flat scale": Dialect(lambda w: edit(scaled(w), weight_scale=torch.flatten), INT8),
    "mxfp8 not swizzled": Dialect(lambda w: mx(w, swizzled=False), MX, db=30),
    "mxfp8 with E8M0 dtype": Dialect(
        lambda w: edit(mx(w), weight_scale=lambda s: s.view(torch.float8_e8m0fnu)), MX, db=30
    ),
    "Toolkit QuaRot": Dialect(lambda w: _toolkit(w, hadanorm=False), INT8, kept=False),
    "Toolkit HadaNorm": Dialect(lambda w: _toolkit(w, hadanorm=True), INT8, kept=False),
    "Toolkit ConvRot": Dialect(lambda w: {**_convrot(w), "quarot_hadamard": convrot_matrix(256)}, INT8),
    "pre_quant_scale": Dialect(_pre_scaled, INT8),
}


def block_linears(state):
    """The layers that a community tool would quantize."""
    names = (
        key.removesuffix(".weight") for key, tensor in state.items() if tensor.ndim == 2 and key.endswith(".weight")
    )
    return [name for name in names if "blocks." in name or ".layers." in name]


def write(path, state, *dialects, extra=None, metadata=None):
    """Save a float state dict with its blocks' Linears in the dialects, in turn. The first decides the prefixes."""
    tensors, listed, first = dict(state), {}, dialects[0]
    for index, name in enumerate(block_linears(state)):
        dialect = dialects[index % len(dialects)]
        parts = dialect.parts(tensors.pop(f"{name}.weight").float())
        tensors.update({f"{name}.{part}": tensor for part, tensor in parts.items()})
        if dialect.metadata is not None:
            tensors[f"{name}.comfy_quant"] = as_tensor(dialect.metadata)
        if dialect.header is not None:
            listed[first.header_prefix + name] = dialect.header
    if first.marker:
        tensors["scaled_fp8"] = torch.zeros(0, dtype=first.marker)
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": listed})} if listed else {}
    tensors = {first.prefix + key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file({**tensors, **(extra or {})}, path, {**header, **(metadata or {})})
    return path


def tiny_state(blocks=2, width=256, rows=256):
    """Enough of a model for whatever needs no ComfyUI."""
    state = {"proj_in.weight": torch.randn(width, 16), "proj_in.bias": torch.randn(width)}
    for index in range(blocks):
        state[f"blocks.{index}.attn.weight"] = torch.randn(rows, width) * (0.03 + 0.03 * torch.rand(rows, 1))
        state[f"blocks.{index}.attn.bias"] = torch.randn(rows)
        state[f"blocks.{index}.norm.weight"] = torch.ones(width)
    return {key: tensor.bfloat16() for key, tensor in state.items()}
