"""The torch twin of each kernel: the reference in tests, and the path for machines without Triton."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .encoding import MX_BLOCK, decode, e8m0_exponent, e8m0_value, encode_e4m3, rotate, swizzle, unswizzle
from .operands import CODE_MAX, E4M3, NO_EPILOGUE, NO_PROLOGUE, SMALLEST_AMAX, Epilogue, Prologue

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
_CHUNK = 1 << 24  # values in a float32 temporary
_CPU_PASS = 1 << 20  # a larger temporary is paged in afresh each time, which makes quantizing five times slower


def _rows_per_chunk(width: int, values: int = _CHUNK) -> int:
    return max(1, values // max(1, width))


def _rows_per_pass(x: Tensor) -> int:
    return _rows_per_chunk(x.shape[1], _CPU_PASS if x.is_cpu else _CHUNK)


def apply_prologue(x: Tensor, prologue: Prologue) -> Tensor:
    """The prologue in x's own dtype."""
    if prologue.norm == "layer":
        x = F.layer_norm(x, x.shape[-1:], eps=prologue.eps)
    elif prologue.norm == "rms":
        x = F.rms_norm(x, x.shape[-1:], eps=prologue.eps)
    if prologue.gain is not None:
        x = x * (prologue.gain_offset + prologue.gain.to(x.dtype))
    if prologue.shift is not None:
        x = x + prologue.shift.to(x.dtype)
    if prologue.act:
        x = _ACTIVATIONS[prologue.act](x)
    if prologue.up is not None:
        x = x * prologue.up
    return x if prologue.head is None else torch.cat((prologue.head.to(x.dtype), x), dim=-1)


def apply_epilogue(y: Tensor, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    """The epilogue in y's own dtype. It overwrites y."""
    if epilogue.bias is not None:
        y += epilogue.bias
    if epilogue.low is not None and epilogue.up is not None:
        y += epilogue.low.to(y.dtype) @ epilogue.up.to(y.dtype).T
    if epilogue.gate is not None:
        y *= epilogue.gate
    if epilogue.out is None:
        return y.to(dtype)
    return epilogue.out.add_(y) if epilogue.accumulate else epilogue.out.copy_(y)


def _encode(x: Tensor, amax: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    amax = amax.clamp(min=SMALLEST_AMAX)
    top = torch.full_like(amax, CODE_MAX[dtype])  # a tensor, or torch multiplies by a reciprocal
    x = x * (top / amax)
    codes = x.round().to(dtype) if dtype == torch.int8 else encode_e4m3(x) if dtype == E4M3 else x.to(dtype)
    return codes, amax / top


def quantize_rows(
    x: Tensor, dtype: torch.dtype, group: int = 0, smooth: Tensor | None = None, prologue: Prologue = NO_PROLOGUE
) -> tuple[Tensor, Tensor]:
    """Codes [M, K] and one float32 scale a row, of `rotate(prologue(x) * smooth, group)`."""
    width = x.shape[1] + (0 if prologue.head is None else prologue.head.shape[1])
    codes, scale = x.new_empty((len(x), width), dtype=dtype), x.new_empty(len(x), dtype=torch.float32)
    step = _rows_per_pass(x)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        up, head = (None if t is None else t[rows] for t in (prologue.up, prologue.head))
        y = apply_prologue(x[rows].float(), prologue._replace(up=up, head=head))
        y = rotate(y if smooth is None else y * smooth, group)
        codes[rows], scale[rows, None] = _encode(y, y.abs().amax(1, keepdim=True), dtype)
    return codes, scale


def quantize_tensor(x: Tensor, transpose: bool = False) -> tuple[Tensor, Tensor]:
    """int8 codes, [K, M] if transposed, and one float32 scale."""
    low, high = torch.aminmax(x)
    amax = torch.maximum(-low, high).float()
    parts = [_encode(part.float(), amax, torch.int8) for part in x.split(_rows_per_pass(x))]
    codes = torch.cat([part[0] for part in parts])
    return codes.T.contiguous() if transpose else codes, parts[0][1]


def quantize_mx(x: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP8: e4m3 codes padded to 32 x 32, and swizzled E8M0 scale bytes."""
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
    """The values of MXFP8 codes, in the codes' shape."""
    return _scale_blocks(decode(codes), unswizzle(scales)).to(dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == b.dtype == torch.int8 and a.is_cuda and len(a) > 16 and not (b.shape[0] % 8 or b.shape[1] % 8):
        return torch._int_mm(a, b.T).float()
    return decode(a) @ decode(b).T


def gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    """`epilogue(a @ b.T)` for int8 or e4m3 codes a [M, K] and b [N, K].

    `b_scale` is one float32, one a row, or the swizzled bytes of folded MXFP8.
    """
    if b_scale.dtype == torch.uint8:
        b_scale = e8m0_value(unswizzle(b_scale)[: len(b), 0])
    out = a.new_empty((len(a), len(b)), dtype=dtype) if epilogue.out is None else epilogue.out
    step = _rows_per_chunk(max(b.shape))
    for start in range(0, len(a), step):
        rows = slice(start, start + step)
        y = _product(a[rows], b).mul_(a_scale[rows, None]).mul_(b_scale.flatten())
        low = None if epilogue.low is None else epilogue.low[rows]
        apply_epilogue(y, epilogue._replace(low=low, out=out[rows]), dtype)
    return out


def weight_only_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    """As `gemm`, for 16-bit codes a. MXFP8 weights need not be folded."""
    in_blocks = b_scale.dtype == torch.uint8
    b_scale = unswizzle(b_scale) if in_blocks else b_scale.reshape(-1, 1).expand(len(b), 1)
    out = a.new_empty((len(a), len(b)), dtype=dtype) if epilogue.out is None else epilogue.out
    a = a.float() * a_scale[:, None]
    step = _rows_per_chunk(max(a.shape))
    for start in range(0, len(b), step):
        part = slice(start, start + step)
        values = _scale_blocks(decode(b[part]), b_scale[part]) if in_blocks else decode(b[part]) * b_scale[part]
        bias, up, gate = (None if t is None else t[part] for t in (epilogue.bias, epilogue.up, epilogue.gate))
        apply_epilogue(a @ values.T, epilogue._replace(bias=bias, up=up, gate=gate, out=out[:, part]), dtype)
    return out


def project_down(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor:
    """The first half of a low-rank branch, from codes: `a @ down.T`, [M, rank]."""
    products = [decode(part) @ down.float().T for part in a.split(_rows_per_chunk(a.shape[1]))]
    return torch.cat(products) * a_scale[:, None]


def norm_rope_(q: Tensor, k: Tensor, q_gain: Tensor, k_gain: Tensor, eps: float, rope: Tensor) -> None:
    """RMS-normalise q and k [T, heads * D] over runs as long as their gains, then turn each pair, in place.

    `rope` is float32 [T, D / 2, 2, 2]: a matrix for each pair of a head.
    """
    for x, gain in ((q, q_gain), (k, k_gain)):
        y = F.rms_norm(x.float().unflatten(1, (-1, len(gain))), gain.shape, gain.float(), eps)
        pairs = y.reshape(len(x), -1, rope.shape[1], 1, 2)
        x.copy_((pairs * rope[:, None]).sum(-1).flatten(1))
