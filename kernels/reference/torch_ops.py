"""Each kernel in plain torch: what tests compare the kernels with, and what runs where Triton does not."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..encoding import MX_BLOCK, decode, decode_e2m1, e8m0_exponent, e8m0_value, encode_e4m3, rotate, swizzle, unswizzle
from ..gguf_types import BLOCK_TYPES
from ..operands import (
    CODE_MAX,
    E4M3,
    INT8_RANK_STEP,
    NO_EPILOGUE,
    NO_PROLOGUE,
    NVFP4_BLOCK,
    NVFP4_HEADER,
    SMALLEST_AMAX,
    Epilogue,
    HeadOps,
    Prologue,
    RowOp,
    StoredWeight,
    WeightScale,
)
from .gguf_torch import decode_gguf
from .unpack_narrow import unpack_narrow as unpack_narrow

_ROW_OPS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "mul": torch.mul,
    "add": torch.add,
    "layer_norm": lambda x, eps: F.layer_norm(x, x.shape[-1:], eps=eps),
    "rms_norm": lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=eps),
    "clamp": lambda x, limit: x.clamp(-limit, limit),
    "finite": lambda x, limit: x.clamp(-limit, limit).nan_to_num(),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "silu": lambda x, _: F.silu(x),
    "sigmoid": lambda x, _: x.sigmoid(),
    "tanh": lambda x, _: x.tanh(),
    "relu": lambda x, _: x.relu(),
}
_CHUNK = 1 << 24  # values in a float32 temporary
_CPU_PASS = 1 << 20  # a larger temporary is paged in afresh each time, which makes quantizing five times slower


def _rows_per_chunk(width: int, values: int = _CHUNK) -> int:
    return max(1, values // max(1, width))


def _rows_per_pass(x: Tensor) -> int:
    return _rows_per_chunk(x.shape[1], _CPU_PASS if x.is_cpu else _CHUNK)


def _apply_ops(x: Tensor, ops: Sequence[RowOp], first_row: int) -> Tensor:
    for name, value, operand, period, through in ops:
        if operand is None:
            x = _ROW_OPS[name](x, value)
            continue
        if len(operand) > 1:
            operand = operand[torch.arange(first_row, first_row + len(x), device=x.device) // period]
        operand = _apply_ops(operand.to(x.dtype), through, 0)
        x = _ROW_OPS[name](x.unflatten(1, (operand.shape[1], -1)), operand[..., None]).flatten(1)
    return x


def _after_prologue(x: Tensor, prologue: Prologue) -> Iterator[tuple[slice, Tensor]]:
    """Yield (row slice, the prologue's float32 result for those rows), in chunks that bound the temporaries."""
    step = _rows_per_pass(x)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        y = _apply_ops(x[rows].float(), prologue.ops, start)
        yield rows, y if prologue.head is None else torch.cat((prologue.head[rows].float(), y), dim=1)


def transform_rows(x: Tensor, prologue: Prologue, out: Tensor) -> Tensor:
    """Store `prologue(x)`, computed in float32 and not quantized, in `out`, and return `out`.

    x is floats with M rows. `out` is floats [M, K], where K is x's width plus that of `prologue.head`.
    `out` may be x or one of the prologue's operands.
    """
    for rows, y in _after_prologue(x, prologue):
        out[rows] = y
    return out


def apply_epilogue(y: Tensor, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    """Compute `(y + bias + low @ up.T) * gate + residual` in y's own dtype, overwriting y [M, N].

    Returns `epilogue.out` with the result copied in, or without one, the result in `dtype`.
    """
    if epilogue.bias is not None:
        y += epilogue.bias
    if epilogue.low is not None and epilogue.up is not None:
        low, up = epilogue.low.to(y.dtype), epilogue.up.to(y.dtype)
        if epilogue.low_scale is not None and epilogue.up_scale is not None:
            low, up = low * epilogue.low_scale.repeat_interleave(INT8_RANK_STEP, 1), up * epilogue.up_scale[:, None]
        y += low @ up.T
    if epilogue.gate is not None:
        y *= epilogue.gate
    if epilogue.residual is not None:
        y += epilogue.residual
    return y.to(dtype) if epilogue.out is None else epilogue.out.copy_(y)


def _encode(x: Tensor, amax: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    amax = amax.clamp(min=SMALLEST_AMAX)
    top = torch.full_like(amax, CODE_MAX[dtype])  # a tensor, or torch multiplies by a reciprocal
    x = x * (top / amax)
    codes = x.round().to(dtype) if dtype == torch.int8 else encode_e4m3(x) if dtype == E4M3 else x.to(dtype)
    return codes, amax / top


def quantize_rows(
    x: Tensor,
    dtype: torch.dtype,
    group: int = 0,
    smooth: Tensor | None = None,
    prologue: Prologue = NO_PROLOGUE,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `rotate(prologue(x) * smooth, group)` with one scale a row, `max(abs(row)) / CODE_MAX[dtype]`.

    x: floats, M rows. K is the width after the prologue: x's own, plus that of `prologue.head`.
    dtype: of the codes: int8, uint8 for e4m3, or a 16-bit float.
    group: the size of the Hadamard rotation: 4, 16, 64 or 256, dividing K, or 0 for none.
    smooth: floats [K], a factor for each channel.
    out: codes and scales to write into, instead of new tensors.

    Returns codes [M, K] in `dtype` and float32 scales [M].
    """
    codes, scale = out or empty_codes(x, dtype, prologue)
    for rows, y in _after_prologue(x, prologue):
        y = rotate(y if smooth is None else y * smooth, group)
        codes[rows], scale[rows, None] = _encode(y, y.abs().amax(1, keepdim=True), dtype)
    return codes, scale


def empty_codes(x: Tensor, dtype: torch.dtype, prologue: Prologue) -> tuple[Tensor, Tensor]:
    """Allocate what `quantize_rows` returns: codes [M, K] in `dtype` and float32 scales [M]."""
    return x.new_empty((len(x), prologue.width(x)), dtype=dtype), x.new_empty(len(x), dtype=torch.float32)


def quantize_tensor(x: Tensor, transpose: bool = False) -> tuple[Tensor, Tensor]:
    """Quantize floats x [M, K] to int8 with one scale for the whole tensor, `max(abs(x)) / 127`.

    Returns int8 codes [M, K], or contiguous [K, M] if `transpose`, and the scale as a float32 scalar tensor.
    """
    low, high = torch.aminmax(x)
    amax = torch.maximum(-low, high).float()
    parts = [_encode(part.float(), amax, torch.int8) for part in x.split(_rows_per_pass(x))]
    codes = torch.cat([part[0] for part in parts])
    return codes.T.contiguous() if transpose else codes, parts[0][1]


def quantize_mx(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize floats x [M, K] to MXFP8: e4m3 codes with a power-of-two scale for each 32 values of a row.

    Returns two uint8 tensors: the codes, [M, K] zero-padded to multiples of 32, and the E8M0 scales, [M, K / 32] padded
    to multiples of 128 and 4, in cuBLAS's swizzled order.
    """
    x = F.pad(x, (0, -x.shape[1] % MX_BLOCK, 0, -x.shape[0] % MX_BLOCK))
    codes, exponents = [], []
    for part in x.split(_rows_per_pass(x)):
        blocks = part.float().unflatten(1, (-1, MX_BLOCK))
        amax = blocks.abs().amax(2, keepdim=True)
        exponent = e8m0_exponent(amax)
        codes.append(encode_e4m3(torch.where(amax == 0, 0, blocks * e8m0_value(254 - exponent))).flatten(1))
        exponents.append(exponent[..., 0])
    return torch.cat(codes), swizzle(torch.cat(exponents))


def _scale_blocks(values: Tensor, exponents: Tensor) -> Tensor:
    return values * e8m0_value(exponents[: len(values)]).repeat_interleave(MX_BLOCK, 1)[:, : values.shape[1]]


def dequantize_mx(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantize MXFP8 to [M, K] in `dtype`.

    `codes` [M, K] are e4m3 and `scales` are swizzled E8M0, both as uint8, as `quantize_mx` returns them.
    Any padding in `codes` is kept.
    """
    return _scale_blocks(decode(codes), unswizzle(scales)).to(dtype)


def dequantize_rows(codes: Tensor, scale: WeightScale, dtype: torch.dtype, group: int = 0) -> Tensor:
    """`rotate(codes * scale, group)` in `dtype`, for codes [N, K] with one scale for the tensor or one a row."""
    out, scales = codes.new_empty(codes.shape, dtype=dtype), scale.values.reshape(-1, 1).expand(len(codes), 1)
    step = _rows_per_pass(codes)
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        torch.mul(rotate(decode(codes[rows]), group), scales[rows], out=out[rows])
    return out


def unpack_gguf(packed: Tensor, type_name: str, width: int, group: int) -> tuple[Tensor, Tensor]:
    """The matrix in some GGUF blocks, rotated, as int8 codes [N, width] and float32 scales [N]."""
    return quantize_rows(decode_gguf(packed, type_name, width, torch.float32), torch.int8, group)


def _decoded_rows(codes: Tensor, scale: WeightScale, step: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield (row slice, the float32 values of those rows of a weight), `step` rows at a time."""
    if scale.kind == "nvfp4":
        overall, scales = scale.values[:4].view(torch.float32), scale.values[NVFP4_HEADER:].view(len(codes), -1)
    else:
        scales = unswizzle(scale.values) if scale.kind == "mx" else scale.values.reshape(-1, 1).expand(len(codes), 1)
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        if scale.kind == "nvfp4":
            yield rows, decode_e2m1(codes[rows]) * (decode(scales[rows]) * overall).repeat_interleave(NVFP4_BLOCK, 1)
        elif scale.kind == "mx":
            yield rows, _scale_blocks(decode(codes[rows]), scales[rows])
        else:
            yield rows, decode(codes[rows]) * scales[rows]


def decode_floats(codes: Tensor, scale: WeightScale, dtype: torch.dtype) -> Tensor:
    """The matrix [N, K] that an fp8, MXFP8 or NVFP4 weight's codes and scales stand for, in `dtype`."""
    out = codes.new_empty((len(codes), scale.width(codes)), dtype=dtype)
    for rows, values in _decoded_rows(codes, scale, _rows_per_pass(codes)):
        out[rows] = values
    return out


def unpack_floats(codes: Tensor, scale: WeightScale, group: int) -> tuple[Tensor, Tensor]:
    """That matrix, rotated, as int8 codes [N, K] and float32 scales [N]."""
    out = codes.new_empty((len(codes), scale.width(codes)), dtype=torch.int8)
    out_scale = codes.new_empty(len(codes), dtype=torch.float32)
    for rows, values in _decoded_rows(codes, scale, _rows_per_pass(codes)):
        quantize_rows(values, torch.int8, group, out=(out[rows], out_scale[rows]))
    return out, out_scale


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == b.dtype == torch.int8 and a.is_cuda and len(a) > 16 and not (b.shape[0] % 8 or b.shape[1] % 8):
        return torch._int_mm(a, b.T).float()
    return decode(a) @ decode(b).T


def gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: WeightScale, dtype: torch.dtype, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    """Quantized matmul with a fused epilogue: `epilogue((a * a_scale[:, None]) @ (b * b_scale).T)`.

    a: activation codes [M, K], int8 or e4m3 as uint8.
    a_scale: float32 [M].
    b: weight codes [N, K], in a's dtype.
    b_scale: one scale for the tensor, one a row, or MXFP8's. Only a row's first MXFP8 scale is read, so the weight
        must be folded: all the blocks of a row have the same scale.
    epilogue: an optional bias, LoRA, gate and residual, applied in float32.

    Returns [M, N]: `epilogue.out` if that is given, otherwise a new tensor of `dtype`.
    """
    by_column = e8m0_value(unswizzle(b_scale.values)[: len(b), 0]) if b_scale.kind == "mx" else b_scale.values.flatten()
    out = a.new_empty((len(a), len(b)), dtype=dtype) if epilogue.out is None else epilogue.out
    step = _rows_per_chunk(max(b.shape))
    for start in range(0, len(a), step):
        rows = slice(start, start + step)
        y = _product(a[rows], b).mul_(a_scale[rows, None]).mul_(by_column)
        apply_epilogue(y, epilogue._replace(out=out).rows(rows), dtype)
    return out


def finish_product(
    product: Tensor, a_scale: Tensor | None, b_scale: WeightScale | None, dtype: torch.dtype, epilogue: Epilogue
) -> Tensor:
    """`epilogue(product * a_scale[:, None] * b_scale)`, for int32 sums [M, N], or floats and no scales."""
    y = product.to(torch.float32, copy=True)
    if a_scale is not None and b_scale is not None:
        y.mul_(a_scale[:, None]).mul_(b_scale.values.flatten())
    return apply_epilogue(y, epilogue, dtype)


def weight_only_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: WeightScale, dtype: torch.dtype, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    """Weight-only quantized matmul: `epilogue((a * a_scale[:, None]) @ (b * b_scale).T)`.

    a: activations [M, K], floats, as `quantize_rows` scales them.
    a_scale: float32 [M].
    b, b_scale: a weight [N, K] in any layout of `WeightScale`. Unlike in `gemm`, the blocks of a row may have
        different scales.
    epilogue: an optional bias, LoRA, gate and residual, applied in float32.

    Returns [M, N]: `epilogue.out` if that is given, otherwise a new tensor of `dtype`.
    """
    out = a.new_empty((len(a), len(b)), dtype=dtype) if epilogue.out is None else epilogue.out
    a = a.float() * a_scale[:, None]
    for part, values in _decoded_rows(b, b_scale, _rows_per_chunk(max(a.shape))):
        apply_epilogue(a @ values.T, epilogue._replace(out=out).columns(part), dtype)
    return out


def _stored_values(weight: StoredWeight) -> Tensor:
    (n, k), codes, blocks = weight.shape, weight.codes, weight.block_scales
    if weight.layout in BLOCK_TYPES:
        return decode_gguf(codes, weight.layout, k, torch.float32)
    if blocks is None:
        values = decode(codes)
    elif weight.layout == "mx":
        values = dequantize_mx(codes, blocks, torch.float32)
    elif weight.layout == "nvfp4":
        values = decode_e2m1(codes) * decode(blocks).repeat_interleave(NVFP4_BLOCK, 1)
    else:
        values = unpack_narrow(codes, blocks, weight.codebook).float()
    return values[:n, :k] if weight.scale is None else values[:n, :k] * weight.scale.reshape(-1, 1)


def gemv(
    x: Tensor,
    weight: StoredWeight,
    dtype: torch.dtype,
    smooth: Tensor | None = None,
    prologue: Prologue = NO_PROLOGUE,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """`epilogue((prologue(x) * smooth) @ weight.T)` for a few rows of floats x [M, K]. `epilogue.low` is float32."""
    y = _apply_ops(x.float(), prologue.ops, 0)
    y = rotate(y if smooth is None else y * smooth, weight.rotation)
    if epilogue.up is not None and epilogue.up_scale is not None:
        epilogue = epilogue._replace(up=epilogue.up * epilogue.up_scale[:, None], up_scale=None)
    return apply_epilogue(y @ _stored_values(weight).T, epilogue, dtype)


def project_down(a: Tensor, a_scale: Tensor, down: Tensor) -> tuple[Tensor, Tensor | None]:
    """A LoRA's down projection, `(a * a_scale[:, None]) @ down.T`, as `Epilogue.low` and `low_scale`.

    a: activation codes [M, K]: int8, e4m3 as uint8, or floats.
    a_scale: float32 [M].
    down: floats or int8 [rank, K].

    Returns int8 [M, rank] with its scales for an int8 `down`, and otherwise float32, where the kernel has bfloat16.
    """
    products = [_product(part, down) for part in a.split(_rows_per_chunk(a.shape[1]))]
    low = torch.cat(products) * a_scale[:, None]
    if down.dtype != torch.int8:
        return low, None
    codes, scale = quantize_rows(low.view(-1, INT8_RANK_STEP), torch.int8)
    return codes.view(low.shape), scale.view(len(low), -1)


def norm_rope(x: Tensor, ops: HeadOps, out: Tensor) -> Tensor:
    """Apply an RMS norm, a gain and RoPE, each optional, to queries or keys, in float32.

    x and `out` are floats [T, heads * dim], for T tokens. Returns `out`.
    `HeadOps` gives the shapes of the gain and of the RoPE matrices.
    """
    y = x.unfold(1, ops.dim, ops.step or ops.dim).flatten(1).to(torch.float32, copy=True)
    if ops.norm_width:
        y = F.rms_norm(y.unflatten(1, (-1, ops.norm_width)), (ops.norm_width,), eps=ops.eps)
    if ops.gain is not None:
        y = y.reshape(len(x), -1, len(ops.gain)) * (ops.gain.float() + ops.gain_offset)
    y = y.reshape(len(x), -1, ops.dim)
    if ops.rope is not None:
        turned = y[..., : 2 * ops.rope.shape[2]]
        pairs = turned.unflatten(2, (2, -1)).mT if ops.split_half else turned.unflatten(2, (-1, 2))
        pairs.copy_((ops.rope.float() * pairs[..., None, :]).sum(-1))
    return out.copy_(y.flatten(1))
