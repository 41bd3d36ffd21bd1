"""The GEMV's kernel and launcher.

A program prepares one row of the input, keeps it in registers, and then walks over its share of the weight's rows. The
walk has no barrier: each warp keeps its sums, one step to a lane, and the warps add them up once at the end. Further
rows of the input have programs of their own, which walk side by side and so find the weight in L2.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import hardware
from ..gemm.epilogue import lora_factor, output_for
from ..gguf_types import BLOCK_TYPES, BlockType
from ..launch import aligned, launch, vector
from ..operands import E4M3, NO_EPILOGUE, NO_PROLOGUE, Epilogue, Prologue, StoredWeight
from ..quantize.row_ops import Instruction, Program, compile_ops
from ..unpack.words import load_integer
from . import layouts
from .activations import load_runs, to_block_float
from .layouts import fill_table, run_product
from .tiles import Tile, choose_tile

_MOST_STEPS = 32  # of one program: a lane keeps each step's sums
_LANES, _TABLE_BYTES = tl.constexpr(_MOST_STEPS), tl.constexpr(layouts.TABLE_BYTES)
_CODES = {E4M3: "e4m3", torch.float8_e5m2: "e5m2", torch.float16: "float16", torch.bfloat16: "bfloat16"}


@dataclass(frozen=True)
class Spec:
    tile: Tile
    width: int
    chunk: int
    chunks: int
    program: Program
    defers_norm: bool
    group: int
    layout: str
    kind: BlockType | None
    codes: str  # which floats they are, if `is_float`
    is_float: bool
    row_bytes: int
    scales_in_row: int
    block: int  # adjacent columns of a run whose integer products are added up before a scale
    order: int
    row_scales: bool
    rank_chunks: int
    has_ptx: bool
    quick_six_bits: bool
    native_e4m3: bool
    native_tanh: bool


@triton.jit
def _first_row(step: tl.tensor, n: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of a step of this program: where it should start, and where it does, since the last must not pass the end."""
    wanted = (tl.program_id(1) + step * tl.num_programs(1)) * S.tile.rows
    return wanted, tl.minimum(wanted, n - S.tile.rows)


@triton.jit
def _prefetch(matrix: tl.tensor, first: tl.tensor, ROW_BYTES: tl.constexpr, S: tl.constexpr) -> None:
    """Ask one step's rows into L2."""
    BYTES: tl.constexpr = S.tile.rows * ROW_BYTES
    start = matrix.to(tl.int64) + first.to(tl.int64) * ROW_BYTES
    thread = tl.arange(0, 32 * S.tile.warps)
    if S.tile.bulk:
        text: tl.constexpr = "{ .reg .pred p; setp.eq.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
        tl.inline_asm_elementwise(text, "=r,l,r,r", [start & -16, BYTES // 16 * 16, thread], tl.int32, False, 1)
    else:
        for offset in tl.static_range(0, BYTES, 32 * S.tile.warps * 64):
            place = start + tl.minimum(offset + thread * 64, BYTES - 1)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [place], tl.int32, False, 1)


@triton.jit
def _prefetch_step(codes: tl.tensor, block_scales: tl.tensor, step: tl.tensor, n: tl.tensor, S: tl.constexpr) -> None:
    wanted, first = _first_row(step, n, S)
    if wanted < n:
        _prefetch(codes, first, S.row_bytes, S)
        if S.scales_in_row:
            _prefetch(block_scales, first, S.scales_in_row * block_scales.dtype.element_ty.primitive_bitwidth // 8, S)


@triton.jit
def _keep(kept: tl.tensor, products: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Add up each warp's products [rows, threads], and put them in lane `step` of `kept` [rows, warps, lanes]."""
    sums = tl.sum(tl.reshape(products, (S.tile.rows, S.tile.warps, _LANES)), 2)
    return tl.where(tl.arange(0, _LANES)[None, None, :] == step, sums[:, :, None], kept)


@triton.jit
def _lora_product(up: tl.tensor, lows: tl.tuple, rows: tl.tensor, rank: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each thread's terms of `up @ low`, for `up` in int8 or bfloat16."""
    THREADS: tl.constexpr = 32 * S.tile.warps
    total = tl.zeros((S.tile.rows, THREADS), tl.float32)
    for i in tl.static_range(S.rank_chunks):
        place = up + rows.to(tl.int64) * rank + tl.minimum(i * THREADS + tl.arange(0, THREADS)[None, :], rank - 1)
        if up.dtype.element_ty == tl.int8:
            factor = load_integer(place, tl.int8, S.has_ptx).to(tl.float32)
        else:
            factor = (load_integer(place, tl.uint16, S.has_ptx) << 16).to(tl.float32, bitcast=True)
        total += factor * lows[i][None, :]
    return total


@triton.jit
def _optional(vector: tl.tensor, places: tl.tensor, inside: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if vector is None:
        return tl.full(places.shape, ABSENT, tl.float32)
    else:
        return tl.load(vector + places, inside, 0.0).to(tl.float32)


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
    tables: tl.tensor,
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
    for step in range(S.tile.ahead):
        _prefetch_step(codes, block_scales, step, n, S)
    if S.tile.starts_early:  # up to here it may have run beside the kernel before it, and the next may now start too
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1
        )

    # The epilogue's operands are loaded first, so that nothing waits for them at the end.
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

    if tables is not None:
        tables += (token * tl.num_programs(1) + tl.program_id(1)) * _TABLE_BYTES
        fill_table(tables, codebook)
    operands = (operand0, operand1, operand2, operand3, operand4)
    periods = (period0, period1, period2, period3, period4)
    floats, norm = load_runs(x + token * x_stride, smooth, operands, periods, S)
    runs: tl.tuple = ()
    for i in tl.static_range(S.chunks):
        runs = runs + (floats[i] if S.is_float else to_block_float(floats[i], S),)
    if tables is not None:
        tl.debug_barrier()

    kept = tl.zeros((S.tile.rows, S.tile.warps, _LANES), tl.float32)
    kept_lora = kept
    zero = (thread[None, :] + n) >> 31  # added to a constant, it keeps that in a register
    for step in range(tl.cdiv(tl.cdiv(n, S.tile.rows) - tl.program_id(1), tl.num_programs(1))):
        if S.tile.ahead:
            _prefetch_step(codes, block_scales, step + S.tile.ahead, n, S)
        first, among = _first_row(step, n, S)[1], tl.arange(0, S.tile.rows)[:, None]
        start = first.to(tl.int64) * S.row_bytes
        if S.row_bytes % 4:
            start += among * S.row_bytes
            starts, skew = codes + (start & -4), (start & 2).to(tl.int32)
        else:
            starts, skew = codes + start + among * S.row_bytes, 0
        products = tl.zeros((S.tile.rows, THREADS), tl.float32)
        for i in tl.static_range(S.chunks):
            runs_before = i * THREADS + thread[None, :]
            if (i + 1) * S.chunk > S.width:  # past the row's end, its last run again, times zeros
                runs_before = tl.minimum(runs_before, S.width // S.tile.run - 1)
            column = runs_before * S.tile.run
            weight = (starts, skew, first + among, block_scales, codebook, tables, zero)
            products += run_product(weight, column, runs[i], S)
        kept = _keep(kept, products, step, S)
        if up is not None:
            kept_lora = _keep(kept_lora, _lora_product(up, lows, first + among, rank, S), step, S)

    y = tl.sum(kept, 1) * norm * scales + biases
    if up is not None:
        y += tl.sum(kept_lora, 1) * up_scales
    tl.store(out + token * out_stride + outputs, y * gates + residuals, inside)


def _has_e4m3_scales(weight: StoredWeight) -> bool:
    return weight.block_scales is not None and weight.block_scales.dtype == E4M3


def _only_multiplies(instruction: Instruction | None) -> bool:
    return instruction is None or (instruction.name == "mul" and _only_multiplies(instruction.next))


def _spec(x: Tensor, weight: StoredWeight, tile: Tile, program: Program, rank: int) -> Spec:
    gpu, k = hardware.gpu_of(x.device), weight.shape[1]
    layout, codes, scale, block_scales = weight.layout, weight.codes, weight.scale, weight.block_scales
    kind = BLOCK_TYPES.get(layout)
    is_float = layout in ("plain", "mx") and codes.dtype != torch.int8
    quick_six_bits = layout == "w6a8" and gpu.sm >= 86 and _has_e4m3_scales(weight)
    return Spec(
        tile=tile,
        width=k,
        chunk=32 * tile.warps * tile.run,
        chunks=tile.chunks(k),
        program=program,
        defers_norm=program.norm == "rms_norm" and _only_multiplies(program.after),
        group=weight.rotation,
        layout=layout,
        kind=kind,
        codes=_CODES[codes.dtype] if is_float else "",
        is_float=is_float,
        row_bytes=k // kind.values * kind.nbytes if kind else codes.stride(0) * codes.element_size(),
        scales_in_row=0 if block_scales is None or layout == "mx" else block_scales.shape[1],
        block=math.gcd(tile.run, kind.sub_block if kind else 16 if layout == "nvfp4" else 0),
        order=layouts.NVFP4_ORDER
        if layout == "nvfp4"
        else layouts.SIX_BIT_ORDER
        if quick_six_bits
        else layouts.NATURAL,
        row_scales=scale is not None and scale.numel() > 1,
        rank_chunks=triton.cdiv(rank, 32 * tile.warps),
        has_ptx=gpu.sm > 0,
        quick_six_bits=quick_six_bits,
        native_e4m3=gpu.sm >= 89,
        native_tanh=gpu.sm >= 75 and x.dtype == torch.bfloat16,
    )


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
    tile = tile or choose_tile(gpu, weight.bits, n, k)
    program, operands = compile_ops(prologue.ops, x.shape)
    rank = 0 if epilogue.low is None else epilogue.low.shape[1]
    steps = triton.cdiv(n, tile.rows)
    programs = max(min(steps, triton.cdiv(gpu.sms * tile.resident, m)), triton.cdiv(steps, _MOST_STEPS))
    has_table = (
        weight.layout == "w4a8" and _has_e4m3_scales(weight) and not gpu.arch.startswith("gfx")
    )  # it spills there
    tables = x.new_empty(m * programs * layouts.TABLE_BYTES, dtype=torch.int8) if has_table else None
    sizes = (n, x.stride(0) if m > 1 else 0, out.stride(0), 0 if residual is None else residual.stride(0))
    scales = (vector(weight.scale), vector(weight.block_scales), weight.codebook, tables, vector(smooth))
    lora = (vector(epilogue.low), lora_factor(epilogue.up), vector(epilogue.up_scale), rank)
    after = (vector(epilogue.bias), vector(epilogue.gate), residual, *lora)
    args = (x, weight.codes.view(torch.uint8), out, *sizes, *scales, *after, *operands)
    spec = _spec(x, weight, tile, program, rank)
    options = {"maxnreg": min(255, 2048 // (tile.warps * tile.resident) // 8 * 8)} if gpu.sm else {}
    options |= {"launch_pdl": True} if tile.starts_early else {}
    launch(octavo_gemv, x.device, (m, programs), *args, spec=spec, num_warps=tile.warps, num_stages=1, **options)
    return out
