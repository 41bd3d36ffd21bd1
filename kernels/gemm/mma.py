"""The int8 and fp8 GEMM for GPUs whose tensor instruction is mma.sync, in Triton's lower-level Gluon dialect.

Triton's own pipeliner stops at two barriers for each step of K, with no operands in registers, and passes the output
through shared memory. This kernel has one barrier a step, and loads the next operands while it multiplies. It stores
straight from registers. No size is compiled in, so one kernel serves every layer with the same kind of epilogue.

Gluon is not a stable interface. If this kernel does not compile or is wrong, `gemm_pointer` takes over.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..convert import from_e8m0, swizzled
from ..launch import launch
from ..operands import INT8_RANK_STEP, RANK_STEP
from .epilogue import Job, place_tile
from .tiles import Tile

# Renamed between Triton 3.6 and 3.9.
_copy_in = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_DEPTH = gl.constexpr(32)  # of one instruction
_RANK_STEP, _INT8_RANK_STEP = gl.constexpr(RANK_STEP), gl.constexpr(INT8_RANK_STEP)


@dataclass(frozen=True)
class Spec:
    tile: Tile
    scales: str
    warps_down: int
    warps_across: int


@gluon.jit
def _rows(first: gl.tensor, LAYOUT: gl.constexpr, S: gl.constexpr, COUNT: gl.constexpr = None) -> gl.tensor:
    """The output row that each row of the accumulator stands for, or each of its first COUNT. See `_in_order`."""
    i = gl.arange(0, S.tile.m if COUNT is None else COUNT, LAYOUT)
    SPAN: gl.constexpr = 16 * S.warps_down
    return first + i // SPAN * SPAN + i // 8 % 2 * (SPAN // 2) + i % SPAN // 16 * 8 + i % 8


@gluon.jit
def _columns(first: gl.tensor, LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """The output column that each column of the accumulator stands for. See `_in_order`."""
    i = gl.arange(0, S.tile.n, LAYOUT)
    SPAN: gl.constexpr = 32 * S.warps_across
    return first + i // SPAN * SPAN + i % (SPAN // 4) // 2 * 8 + i % SPAN // (SPAN // 4) * 2 + i % 2


@gluon.jit
def _in_order(y: gl.tensor, LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Put the accumulator's rows and columns in the output's order, which moves no data.

    The instruction leaves each thread pairs of columns that lie far apart. The operands' rows are loaded in an order
    that makes four such pairs neighbours in the output, and so one 16-byte store.
    """
    y = gl.reshape(y, (S.tile.m // (16 * S.warps_down), S.warps_down, 2, 8, S.tile.n))
    y = gl.permute(y, (0, 2, 1, 3, 4))
    y = gl.reshape(y, (S.tile.m, S.tile.n // (32 * S.warps_across), 4, 4 * S.warps_across, 2))
    y = gl.permute(y, (0, 1, 3, 2, 4))
    return gl.convert_layout(gl.reshape(y, (S.tile.m, S.tile.n)), LAYOUT, assert_trivial=True)


@gluon.jit
def _fetch(stage: gl.tuple, sources: gl.tuple, STEP: gl.constexpr, S: gl.constexpr) -> None:
    """Start to copy both operands of a step of K into a stage. Past K, the stage is filled with zeros."""
    lefts, rights, depth, remaining = sources
    inside = depth < remaining - STEP * S.tile.k
    _copy_in(stage[0], lefts + STEP * S.tile.k, inside)
    _copy_in(stage[1], rights + STEP * S.tile.k, inside)
    async_copy.commit_group()


@gluon.jit
def _operands(stage: gl.tuple, PART: gl.constexpr, MMA: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Load one instruction's depth of a stage into registers."""
    left = stage[0].slice(PART * _DEPTH, _DEPTH, 1).load(gl.DotOperandLayout(0, MMA, 4))
    right = stage[1].slice(PART * _DEPTH, _DEPTH, 1).permute((1, 0)).load(gl.DotOperandLayout(1, MMA, 4))
    return left, right


@gluon.jit
def _multiply(lefts: gl.tensor, rights: gl.tensor, k: gl.tensor, MMA: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """The product of the rows of k codes that begin at the pointers `lefts` [m] and `rights` [n]."""
    STAGES: gl.constexpr = S.tile.stages
    PARTS: gl.constexpr = S.tile.k // _DEPTH
    CODE: gl.constexpr = lefts.dtype.element_ty
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(16, 128 // S.tile.k, S.tile.k // 16, [1, 0])
    # Each stage is an allocation of its own, and the loop is unrolled over them. Triton then sees that a copy and a
    # load touch different stages, and puts no barrier between them.
    stages: gl.tuple = ()
    for _ in gl.static_range(STAGES):
        left = gl.allocate_shared_memory(CODE, [S.tile.m, S.tile.k], SHARED)
        right = gl.allocate_shared_memory(CODE, [S.tile.n, S.tile.k], SHARED)
        stages = stages + ((left, right),)
    depth = gl.arange(0, S.tile.k, gl.SliceLayout(0, lefts.type.layout.parent))[None, :]
    lefts, rights = lefts[:, None] + depth, rights[:, None] + depth
    for step in gl.static_range(STAGES):
        _fetch(stages[step], (lefts, rights, depth, k), step, S)
    async_copy.wait_group(STAGES - 1)

    total = gl.zeros((S.tile.m, S.tile.n), gl.int32 if gl.int8 == CODE else gl.float32, MMA)
    steps = gl.cdiv(k, S.tile.k)
    for lap in range(steps // STAGES):
        sources = (lefts, rights, depth, k - lap * STAGES * S.tile.k)
        operands = _operands(stages[0], 0, MMA)  # not carried between laps: the compiler would unpack them to bytes
        for step in gl.static_range(STAGES):
            for part in gl.static_range(PARTS):
                if part < PARTS - 1:
                    following = _operands(stages[step], part + 1, MMA)
                else:  # this stage is all in registers, so after the wait's barrier it can be filled again
                    async_copy.wait_group(STAGES - 2)
                    following = _operands(stages[(step + 1) % STAGES], 0, MMA)
                    _fetch(stages[step], sources, step + STAGES, S)
                total = mma_v2(operands[0], operands[1], total)
                operands = following
        lefts += STAGES * S.tile.k
        rights += STAGES * S.tile.k

    async_copy.wait_group(0)
    for step in gl.static_range(STAGES - 1):  # less than a lap is left, and it has been fetched
        if step < steps % STAGES:
            for part in gl.static_range(PARTS):
                last = _operands(stages[step], part, MMA)
                total = mma_v2(last[0], last[1], total)
    return total


@gluon.jit
def _add_lora(y: gl.tensor, low: gl.tensor, up: gl.tensor, rank: gl.tensor, at: gl.tuple, S: gl.constexpr) -> gl.tensor:
    """`y + low @ up.T` for this tile, with the factors loaded straight into the instruction's registers."""
    row, column, m, n = at
    LEFT: gl.constexpr = gl.DotOperandLayout(0, y.type.layout, 8)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, y.type.layout, 8)
    rows = gl.minimum(_rows(row, gl.SliceLayout(1, LEFT), S), m - 1).to(gl.int64)
    columns = gl.minimum(_columns(column, gl.SliceLayout(0, RIGHT), S), n - 1)
    lows = rows[:, None] * rank + gl.arange(0, _RANK_STEP, gl.SliceLayout(0, LEFT))[None, :]
    ups = columns[None, :] * rank + gl.arange(0, _RANK_STEP, gl.SliceLayout(1, RIGHT))[:, None]
    for start in range(0, rank, _RANK_STEP):
        y = mma_v2(gl.load(low + start + lows), gl.load(up + start + ups), y)
    return y


@gluon.jit
def _fetch_ranks(stage: gl.tuple, lora: gl.tuple, step: gl.tensor, at: gl.tuple, S: gl.constexpr) -> None:
    """Start to copy one step of the ranks of both int8 factors into a stage."""
    row, column, m, n = at
    low, up, rank = lora
    IN: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [S.tile.warps, 1], [1, 0])
    ranks = step * _INT8_RANK_STEP + gl.arange(0, _INT8_RANK_STEP, gl.SliceLayout(0, IN))[None, :]
    rows = gl.minimum(_rows(row, gl.SliceLayout(1, IN), S), m - 1).to(gl.int64)
    columns = gl.minimum(_columns(column, gl.SliceLayout(1, IN), S), n - 1)
    _copy_in(stage[0], low + rows[:, None] * rank + ranks)
    _copy_in(stage[1], up + columns[:, None] * rank + ranks)
    async_copy.commit_group()


@gluon.jit
def _opaque(index: gl.tensor) -> gl.tensor:
    """The same number. The addresses that come from it are not kept across a loop, where they would spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, False, 1)


@gluon.jit
def _halves(x: gl.tensor, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The upper and the lower rows of a matrix, which moves no data."""
    upper, lower = gl.split(gl.permute(gl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0)))
    return gl.convert_layout(upper, LAYOUT, assert_trivial=True), gl.convert_layout(lower, LAYOUT, assert_trivial=True)


@gluon.jit
def _add_ranks(y: gl.tensor, stage: gl.tuple, by_row: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Add a stage's product to one half of the tile's rows. There are no registers for the sums of both."""
    MMA: gl.constexpr = y.type.layout
    rows = (stage[0].slice(HALF * y.shape[0], y.shape[0], 0), stage[1])
    sums = gl.zeros(y.shape, gl.int32, MMA)
    for part in gl.static_range(_INT8_RANK_STEP // _DEPTH):
        left, right = _operands(rows, part, MMA)
        sums = mma_v2(left, right, sums)
    return y + sums.to(gl.float32) * by_row


@gluon.jit
def _add_int8_lora(
    y: gl.tensor, stage: gl.tuple, lora: gl.tuple, low_scale: gl.tensor, at: gl.tuple, S: gl.constexpr
) -> gl.tensor:
    """`y + (low * low_scale) @ up.T` for this tile. The first step of ranks is already on its way into `stage`."""
    MMA: gl.constexpr = y.type.layout
    ROWS: gl.constexpr = S.tile.m // 2
    row, column, m, n = at
    steps = lora[2] // _INT8_RANK_STEP
    rows = _rows(row, gl.SliceLayout(1, MMA), S, ROWS)
    upper, lower = _halves(y, MMA)
    for step in range(steps):
        if step > 0:
            _fetch_ranks(stage, lora, step, (_opaque(row), _opaque(column), m, n), S)
        upper_scale = gl.load(low_scale + rows * steps + step, rows < m, 0.0)[:, None]
        lower_scale = gl.load(low_scale + (rows + ROWS) * steps + step, rows + ROWS < m, 0.0)[:, None]
        async_copy.wait_group(0)
        upper = _add_ranks(upper, stage, upper_scale, 0)
        lower = _add_ranks(lower, stage, lower_scale, 1)
    whole = gl.reshape(gl.permute(gl.join(upper, lower), (2, 0, 1)), (S.tile.m, S.tile.n))
    return gl.convert_layout(whole, MMA, assert_trivial=True)


@gluon.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["a_scale", "low_scale"])
def octavo_gemm_mma(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    residual: gl.tensor,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    a_stride: gl.int32,
    b_stride: gl.int32,
    out_stride: gl.int32,
    residual_stride: gl.int32,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    bias: gl.tensor,
    low: gl.tensor,
    up: gl.tensor,
    low_scale: gl.tensor,
    up_scale: gl.tensor,
    rank: gl.int32,
    gate: gl.tensor,
    S: gl.constexpr,
) -> None:
    """One output tile a program."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.warps_down, S.warps_across], [16, 8])
    IN: gl.constexpr = gl.BlockedLayout([1, 16], [512 // S.tile.k, S.tile.k // 16], [S.tile.warps, 1], [1, 0])
    OUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [S.warps_down, S.warps_across], [1, 0])
    row, column = place_tile(gl.program_id(0), m, n, S.tile)
    # Past an edge, read the last row again and drop its results.
    lefts = a + gl.minimum(_rows(row, gl.SliceLayout(1, IN), S), m - 1).to(gl.int64) * a_stride
    rights = b + gl.minimum(_columns(column, gl.SliceLayout(1, IN), S), n - 1).to(gl.int64) * b_stride
    total = _multiply(lefts, rights, k, MMA, S)

    at = (row, column, m, n)
    if up_scale is not None:
        SHARED: gl.constexpr = gl.SwizzledSharedLayout(16, 1, 8, [1, 0])
        lows = gl.allocate_shared_memory(gl.int8, [S.tile.m, _INT8_RANK_STEP], SHARED)
        ups = gl.allocate_shared_memory(gl.int8, [S.tile.n, _INT8_RANK_STEP], SHARED)
        _fetch_ranks((lows, ups), (low, up, rank), 0, at, S)
    rows, columns = _rows(row, gl.SliceLayout(1, MMA), S), _columns(column, gl.SliceLayout(0, MMA), S)
    # Columns past the edge read the first pair's vectors. Without the hint, each value would be a load of its own.
    columns = gl.max_contiguous(gl.multiple_of(gl.where(columns < n, columns, columns % 2), 2), 2)
    y = total.to(gl.float32) * gl.load(a_scale + rows, rows < m, 0.0)[:, None]
    if S.scales == "tensor":
        y *= gl.load(b_scale)
    elif S.scales == "row":
        y *= gl.load(b_scale + columns)[None, :]
    else:
        y *= from_e8m0(gl.load(b_scale + swizzled(columns, 0, k)))[None, :]
    if bias is not None:
        y += gl.load(bias + columns).to(gl.float32)[None, :]
    if up_scale is not None:  # in `up`'s units, the LoRA needs only the rows' scales
        y *= (1.0 / gl.load(up_scale + columns))[None, :]
        y = _add_int8_lora(y, (lows, ups), (low, up, rank), low_scale, at, S)
        y *= gl.load(up_scale + columns)[None, :]
    elif low is not None:
        y = _add_lora(y, low, up, rank, at, S)
    if gate is not None:
        y *= gl.load(gate + columns).to(gl.float32)[None, :]

    y = _in_order(y, OUT, S)
    out_rows = (row + gl.arange(0, S.tile.m, gl.SliceLayout(1, OUT))).to(gl.int64)[:, None]
    out_columns = column + gl.arange(0, S.tile.n, gl.SliceLayout(0, OUT))[None, :]
    # These are multiples of 8. Triton only notices multiples of 16, and would store value by value.
    n, out_stride, residual_stride = n // 8 * 8, out_stride // 8 * 8, residual_stride // 8 * 8
    inside = (out_rows < m) & (out_columns < n)
    if residual is not None:
        y += gl.load(residual + out_rows * residual_stride + out_columns, inside, 0.0).to(gl.float32)
    gl.store(out + out_rows * out_stride + out_columns, y.to(out.dtype.element_ty), inside)


def gemm_mma(job: Job, tile: Tile) -> None:
    """Compute `job.out`, for an aligned job on sm_80 or later. `gemm` gives the formula, shapes and dtypes."""
    m, n, k = job.sizes
    warps_down = max(2, tile.m // 64)
    spec = Spec(tile, job.scales, warps_down, tile.warps // warps_down)
    strides = (job.a.stride(0), job.b.stride(0), job.out.stride(0), job.residual_stride)
    args = (job.a, job.b, job.out, job.residual, m, n, k, *strides, *job.operands)
    launch(octavo_gemm_mma, job.a.device, (tile.count_in(m, n), 1), *args, spec=spec, num_warps=tile.warps)
