"""The GEMV's kernel and launcher.

A program prepares one row of the input, keeps it in registers, and then walks over its share of the weight's rows. The
walk has no barrier: each warp keeps its sums, one step to a lane, and the warps add them up once at the end. Further
rows of the input have programs of their own, which walk side by side and so find the weight in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..gemm.epilogue import lora_factor, output_for
from ..launch import aligned, launch, vector
from ..operands import NO_EPILOGUE, NO_PROLOGUE, Epilogue, Prologue, StoredWeight
from ..quantize.row_ops import compile_ops, inverse_rms
from ..unpack.words import load_integer
from .activations import load_row, to_runs
from .layouts import load_run, run_product
from .narrow import shared_table
from .spec import spec_for
from .tiles import Tile, choose_tile

_MOST_STEPS = 32  # of one program: a lane keeps each step's sums
_LANES = tl.constexpr(_MOST_STEPS)


@triton.jit
def _first_row(step: tl.tensor, n: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of a step of this program: where it should start, and where it does, since the last must not pass the end."""
    wanted = (tl.program_id(1) + step * tl.num_programs(1)) * S.tile.rows
    return wanted, tl.minimum(wanted, n - S.tile.rows)


@triton.jit
def _fence(S: tl.constexpr) -> None:
    """An event for the profiler, which ptxas moves no instruction past.

    To save registers it would otherwise start loads only after the arithmetic that they are meant to overlap.
    """
    if S.has_ptx:
        tl.inline_asm_elementwise("pmevent 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def _column(SPAN: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Where each thread's run starts. Past the row's end, threads take its last run again, to multiply it by zeros."""
    THREADS: tl.constexpr = 32 * S.tile.warps
    runs = SPAN * THREADS + tl.arange(0, THREADS)[None, :]
    if (SPAN + 1) * S.span > S.width:
        runs = tl.minimum(runs, S.width // S.tile.run - 1)
    return runs * S.tile.run


@triton.jit
def _keep(kept: tl.tensor, products: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Add up each warp's products [rows, threads], and put them in lane `step` of `kept` [rows, warps, lanes]."""
    sums = tl.sum(tl.reshape(products, (S.tile.rows, S.tile.warps, _LANES)), 2)
    return tl.where(tl.arange(0, _LANES)[None, None, :] == step, sums[:, :, None], kept)


@triton.jit
def _load_up(up: tl.tensor, first: tl.tensor, rank: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The bits of a LoRA's second factor, int8 or bfloat16, for the rows from `first` on: a rank to a thread."""
    THREADS: tl.constexpr = 32 * S.tile.warps
    loaded: tl.tuple = ()
    for i in tl.static_range(S.rank_chunks):
        rows = up + (first + tl.arange(0, S.tile.rows)[:, None]).to(tl.int64) * rank
        place = rows + tl.minimum(i * THREADS + tl.arange(0, THREADS)[None, :], rank - 1)
        loaded = loaded + (load_integer(place, tl.int8 if up.dtype.element_ty == tl.int8 else tl.uint16, S.has_ptx),)
    return loaded


@triton.jit
def _load_step(
    codes: tl.tensor, block_scales: tl.tensor, up: tl.tensor, rank: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Start the loads for the rows from `first` on: each span's, and then the LoRA's."""
    loaded: tl.tuple = ()
    for i in tl.static_range(S.spans):
        loaded = loaded + (load_run(codes, block_scales, first, _column(i, S), S),)
    return loaded + (_load_up(up, first, rank, S),)


@triton.jit
def _lora_product(ups: tl.tuple, lows: tl.tuple, IS_INT8: tl.constexpr) -> tl.tensor:
    total = tl.zeros(ups[0].shape, tl.float32)
    for i in tl.static_range(len(ups)):
        factor = ups[i].to(tl.float32) if IS_INT8 else (ups[i] << 16).to(tl.float32, bitcast=True)
        total += factor * lows[i][None, :]
    return total


@triton.jit
def _optional(vector: tl.tensor, places: tl.tensor, inside: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if vector is None:
        return tl.full(places.shape, ABSENT, tl.float32)
    else:
        return tl.load(vector + places, inside, 0.0)


@triton.jit(
    do_not_specialize=["n", "rank", "out_stride", "residual_stride", *(f"period{i}" for i in range(5))],
    do_not_specialize_on_alignment=["out", "residual", "scale", "block_scales", "bias", "gate"],
)
def octavo_gemv(
    x: tl.tensor,
    codes: tl.tensor,
    out: tl.tensor,
    n: tl.int32,
    x_stride: tl.int32,
    out_stride: tl.int32,
    residual_stride: tl.int32,
    scale: tl.tensor,
    block_scales: tl.tensor,
    codebook: tl.tensor,
    smooth: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    up_scale: tl.tensor,
    rank: tl.int32,
    operand0: tl.tensor,
    operand1: tl.tensor,
    operand2: tl.tensor,
    operand3: tl.tensor,
    operand4: tl.tensor,
    period0: tl.int32,
    period1: tl.int32,
    period2: tl.int32,
    period3: tl.int32,
    period4: tl.int32,
    S: tl.constexpr,
) -> None:
    THREADS: tl.constexpr = 32 * S.tile.warps
    token, thread = tl.program_id(0).to(tl.int64), tl.arange(0, THREADS)
    operands = (operand0, operand1, operand2, operand3, operand4)
    periods = (period0, period1, period2, period3, period4)
    chunks, unnormed = load_row(x + token * x_stride, smooth, operands, periods, S)

    first = _first_row(0, n, S)[1]
    loaded = _load_step(codes, block_scales, up, rank, first, S)

    # The epilogue's operands are loaded first, so that nothing waits for them. Converting them here would wait.
    wanted, firsts = _first_row(tl.arange(0, _LANES)[None, :], n, S)
    outputs = firsts + tl.arange(0, S.tile.rows)[:, None]
    inside = (outputs >= wanted) & (wanted < n)
    scales = _optional(scale, outputs * S.row_scales, inside, 1.0)
    biases, gates = _optional(bias, outputs, inside, 0.0), _optional(gate, outputs, inside, 1.0)
    residuals = _optional(residual, token * residual_stride + outputs, inside, 0.0)
    up_scales = _optional(up_scale, outputs, inside, 1.0)
    lows: tl.tuple = ()
    for i in tl.static_range(S.rank_chunks):
        lows = lows + (tl.load(low + token * rank + i * THREADS + thread, i * THREADS + thread < rank, 0.0),)

    _fence(S)
    runs, norm = to_runs(chunks, S), inverse_rms(unnormed, S) if S.defers_norm else 1.0
    if S.quick_narrow and codebook is not None:
        codebook = shared_table(codebook)
    zero = (thread[None, :] + n) >> 31

    kept = tl.zeros((S.tile.rows, S.tile.warps, _LANES), tl.float32)
    kept_lora = kept
    steps = tl.cdiv(tl.cdiv(n, S.tile.rows) - tl.program_id(1), tl.num_programs(1))
    for step in range(steps):
        current, following = loaded, _first_row(step + 1, n, S)[1]
        if step + 1 < steps:
            loaded = _load_step(codes, block_scales, up, rank, following, S)
        _fence(S)
        products = tl.zeros((S.tile.rows, THREADS), tl.float32)
        for i in tl.static_range(S.spans):
            products += run_product(current[i], (codes, first, _column(i, S)), (codebook, zero), runs[i], S)
        kept = _keep(kept, products, step, S)
        if up is not None:
            kept_lora = _keep(kept_lora, _lora_product(current[S.spans], lows, up_scale is not None), step, S)
        _fence(S)
        first = following

    y = tl.sum(kept, 1) * norm * scales + biases.to(tl.float32)
    if up is not None:
        y += tl.sum(kept_lora, 1) * up_scales
    tl.store(out + token * out_stride + outputs, y * gates.to(tl.float32) + residuals.to(tl.float32), inside)


def gemv(
    x: Tensor,
    weight: StoredWeight,
    dtype: torch.dtype,
    smooth: Tensor | None = None,
    prologue: Prologue = NO_PROLOGUE,
    epilogue: Epilogue = NO_EPILOGUE,
    tile: Tile | None = None,
) -> Tensor:
    """`epilogue((prologue(x) * smooth) @ weight.T)` in one launch, for a few rows of floats x [M, K].

    weight: one that `fits_gemv`.
    prologue: without a head.
    epilogue: its `low` is float32, whatever `up` is. Its `out` may be the residual, but no part of the input.
    tile: use this one instead of choosing.

    Returns [M, N]: `epilogue.out` if that is given, otherwise a new tensor of `dtype`.
    """
    (n, k), m, gpu = weight.shape, len(x), hardware.gpu_of(x.device)
    if x.shape[1] != k or prologue.head is not None:
        raise ValueError(f"Cannot multiply {tuple(x.shape)} by the transpose of {weight.shape}.")
    out, residual = output_for(x, (m, n), dtype, epilogue), epilogue.residual
    x, weight = aligned(x), weight._replace(codes=aligned(weight.codes))
    program, operands = compile_ops(prologue.ops, x.shape)
    rank = 0 if epilogue.low is None else epilogue.low.shape[1]
    tile = tile or choose_tile(gpu, weight, rank)
    steps = triton.cdiv(n, tile.rows)
    programs = max(min(steps, triton.cdiv(gpu.sms * tile.resident, m)), triton.cdiv(steps, _MOST_STEPS))
    sizes = (n, x.stride(0) if m > 1 else 0, out.stride(0), 0 if residual is None else residual.stride(0))
    scales = (vector(weight.scale), vector(weight.block_scales), weight.codebook, vector(smooth))
    lora = (vector(epilogue.low), lora_factor(epilogue.up), vector(epilogue.up_scale), rank)
    after = (vector(epilogue.bias), vector(epilogue.gate), residual, *lora)
    args = (x, weight.codes.view(torch.uint8), out, *sizes, *scales, *after, *operands)
    spec = spec_for(x, weight, tile, program, smooth, rank)
    options = {"maxnreg": tile.registers} if gpu.sm else {}
    launch(octavo_gemv, x.device, (m, programs), *args, spec=spec, num_warps=tile.warps, num_stages=1, **options)
    return out
