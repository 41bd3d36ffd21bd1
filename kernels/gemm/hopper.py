"""The int8 and fp8 GEMM for Hopper, in Triton's lower-level Gluon dialect.

Triton's own pipeliner waits for each int8 wgmma before it starts the next, and caps its width. This kernel is
persistent and warp-specialized. One producer warp loads by TMA into a ring of shared-memory stages. Two consumer
warpgroups each multiply 64 of the tile's 128 rows, without waiting for one another. The LoRA factors and the residual
arrive through the same ring. Each stage has two mbarriers: `full` completes when its data has arrived, and `empty`
when both consumers have finished with it.

Gluon is not a stable interface. If this kernel does not compile or is wrong, `gemm_tma` takes over.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .. import hardware
from ..convert import from_e8m0, swizzled
from ..gluon_names import copy_in, copy_out, sync_warps
from ..launch import launch
from .epilogue import Job, place_tile
from .tiles import Span, Tile

# Triton 3.6 has only the private one.
_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))

# A stage is 128 bytes deep: 128 codes or ranks of an int8 LoRA, or 64 ranks of a 16-bit one.
_BYTES, _WORDS = (gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=2) for bits in (8, 16))


@dataclass(frozen=True)
class Spec:
    tile: Tile
    scales: str


@gluon.jit
def _as_blocks_of(ring: gl.tensor, matrix: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Reinterpret a ring's shared memory as COUNT blocks with the dtype, shape and layout of descriptor `matrix`."""
    SHAPE: gl.constexpr = [COUNT, matrix.block_type.shape[0], matrix.block_type.shape[1]]
    if _PUBLIC_REINTERPRET:
        return ring.reinterpret(matrix.dtype, SHAPE, matrix.layout)
    else:
        return ring._reinterpret(matrix.dtype, SHAPE, matrix.layout)


@gluon.jit
def _factor_rings(rings: gl.tuple, low: gl.tensor, up: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """The rings, as they hold a LoRA's factors."""
    lefts, rights, full, empty = rings
    return _as_blocks_of(lefts, low, 2 * S.tile.stages), _as_blocks_of(rights, up, S.tile.stages), full, empty


@gluon.jit
def next_stage(stage: gl.tensor, phase: gl.tensor, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The ring's next stage, and its mbarrier phase, which flips each time the ring wraps."""
    wraps = stage == S.tile.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _fill(
    left: gl.tensor,
    right: gl.tensor,
    at: gl.tuple,
    rings: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    S: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Wait for `stage` to be empty, start the TMA loads of both operands into it, and advance the ring."""
    row, column, depth = at
    lefts, rights, full, empty = rings
    mbarrier.wait(empty.index(stage), phase)
    mbarrier.expect(full.index(stage), (128 + S.tile.n) * 128)
    copy_in(right, [column, depth], full.index(stage), rights.index(stage))
    copy_in(left, [row, depth], full.index(stage), lefts.index(2 * stage))
    copy_in(left, [row + 64, depth], full.index(stage), lefts.index(2 * stage + 1))
    return next_stage(stage, phase, S)


@gluon.jit
def _load(matrices: gl.tuple, sizes: gl.tuple, rings: gl.tuple, S: gl.constexpr) -> None:
    """The producer warp: for each tile, load the codes, then the LoRA factors, then the residual."""
    a, b, _out, residual, low, up = matrices
    first, m, n, k, rank = sizes
    _, rights, full, empty = rings
    stage, phase = 0, 1  # so that the first pass over the ring finds every stage empty
    for tile in range(gl.program_id(0), gl.cdiv(m - first, 128) * gl.cdiv(n, S.tile.n), gl.num_programs(0)):
        row, column = place_tile(tile, m - first, n, S.tile)
        row += first
        for depth in range(0, k, 128):
            stage, phase = _fill(a, b, (row, column, depth), rings, stage, phase, S)
        if low is not None:
            factors = _factor_rings(rings, low, up, S)
            for depth in range(0, rank, low.block_type.shape[1]):
                stage, phase = _fill(low, up, (row, column, depth), factors, stage, phase, S)
        if residual is not None:
            residuals = _as_blocks_of(rights, residual, 2 * S.tile.stages)
            for half in gl.static_range(2):
                mbarrier.wait(empty.index(stage), phase)
                mbarrier.expect(full.index(stage), S.tile.n * 128)
                for group in gl.static_range(2):
                    at = [row + 64 * group, column + half * (S.tile.n // 2)]
                    copy_in(residual, at, full.index(stage), residuals.index(2 * stage + group))
                stage, phase = next_stage(stage, phase, S)


@gluon.jit
def release_previous(empty: gl.tensor, stage: gl.tensor, wanted: gl.tensor, S: gl.constexpr) -> None:
    """If `wanted`, tell the producer that this warpgroup has finished with the stage before `stage`."""
    sync_warps()  # one thread arrives for all four warps
    # Recomputed from `stage`: Triton 3.6 loses a loop-carried `previous = stage`, and the GPU then hangs.
    mbarrier.arrive(empty.index((stage + S.tile.stages - 1) % S.tile.stages), pred=wanted)


@gluon.jit
def _multiply(
    total: gl.tensor,
    steps: gl.tensor,
    rings: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    GROUP: gl.constexpr,
    KEEP: gl.constexpr,
    S: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Sum the products of the next `steps` stages, onto `total` if KEEP. One wgmma runs while the next is issued."""
    lefts, rights, full, empty = rings
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        left, right = lefts.index(2 * stage + GROUP), rights.index(stage).permute((1, 0))
        running = hopper.warpgroup_mma(left, right, total, use_acc=True if KEEP else step > 0, is_async=True)
        total = hopper.warpgroup_mma_wait(1, (running,))
        release_previous(empty, stage, step > 0, S)
        stage, phase = next_stage(stage, phase, S)
    total = hopper.warpgroup_mma_wait(0, (total,))
    release_previous(empty, stage, True, S)
    return total, stage, phase


@gluon.jit
def _across(vector: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A vector with one value a column, as a float32 row that broadcasts over a tile in LAYOUT."""
    return gl.convert_layout(vector.to(gl.float32), gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _halves(y: gl.tensor, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The left and the right columns of a tile, which moves no data."""
    left, right = gl.split(gl.permute(gl.reshape(y, (64, 2, y.shape[1] // 2)), (0, 2, 1)))
    return gl.convert_layout(left, LAYOUT), gl.convert_layout(right, LAYOUT)


@gluon.jit
def _add_ranks(y: gl.tensor, low: gl.tensor, up: gl.tensor, by_row: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Add a stage's product to one half of the tile's columns. There are no registers for the sums of both."""
    N: gl.constexpr = y.shape[1]
    sums = gl.zeros((64, N), gl.int32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 32]))
    running = hopper.warpgroup_mma(low, up.slice(HALF * N, N, 0).permute((1, 0)), sums, use_acc=False, is_async=True)
    sums = hopper.warpgroup_mma_wait(0, (running,))
    return y + gl.convert_layout(sums.to(gl.float32), y.type.layout) * by_row[:, None]


@gluon.jit
def _add_int8_lora(
    y: gl.tensor,
    scales: gl.tuple,
    rings: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    GROUP: gl.constexpr,
    S: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """`y + (low * low_scale) @ up.T`, from the next stages."""
    HALF: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, S.tile.n // 2, 16])
    low_scale, row, m, steps = scales
    lows, ups, full, empty = rings
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, HALF))
    left, right = _halves(y, HALF)
    for step in range(steps):
        by_row = gl.load(low_scale + rows * steps + step, rows < m, 0.0)
        mbarrier.wait(full.index(stage), phase)
        left = _add_ranks(left, lows.index(2 * stage + GROUP), ups.index(stage), by_row, 0)
        right = _add_ranks(right, lows.index(2 * stage + GROUP), ups.index(stage), by_row, 1)
        stage, phase = next_stage(stage, phase, S)
        release_previous(empty, stage, True, S)
    whole = gl.reshape(gl.permute(gl.join(left, right), (0, 2, 1)), (64, S.tile.n))
    return gl.convert_layout(whole, y.type.layout), stage, phase


@gluon.jit
def _compute(
    matrices: gl.tuple,
    sizes: gl.tuple,
    vectors: gl.tuple,
    rings: gl.tuple,
    staging: gl.tensor,
    GROUP: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Consumer warpgroup GROUP, 0 or 1: multiply its 64 rows of each tile, apply the epilogue, and store by TMA."""
    a, _b, out, residual, low, up = matrices
    first, m, n, k, rank = sizes
    a_scale, b_scale, bias, gate, low_scale, up_scale = vectors
    _, rights, full, empty = rings
    N: gl.constexpr = S.tile.n
    HAS_FLOAT_LORA: gl.constexpr = low is not None and up_scale is None
    # Triton has no int8 instruction 256 wide.
    CODES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128 if a.dtype == gl.int8 else N, 32])
    FLOATS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    HALF: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N // 2, 16])
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), gl.cdiv(m - first, 128) * gl.cdiv(n, N), gl.num_programs(0)):
        row, column = place_tile(tile, m - first, n, S.tile)
        row += first + 64 * GROUP
        # Load the epilogue's vectors early, in a layout that takes few registers. `_across` broadcasts them later.
        rows = row + gl.arange(0, 64, gl.SliceLayout(1, FLOATS))
        columns = column + gl.arange(0, N, gl.BlockedLayout([N // 128], [32], [4], [0]))
        row_scale = gl.load(a_scale + rows, rows < m, 0.0)
        if S.scales == "mx":
            column_scale = gl.load(b_scale + swizzled(columns, 0, k), columns < n, 0)
        else:
            column_scale = gl.load(b_scale + columns * (S.scales == "row"), columns < n, 0.0)
        if bias is not None:
            biases = gl.load(bias + columns, columns < n, 0.0)
        if gate is not None:
            gates = gl.load(gate + columns, columns < n, 0.0)
        if up_scale is not None:
            units = gl.load(up_scale + columns, columns < n, 1.0)

        total = gl.zeros((64, N), gl.int32 if a.dtype == gl.int8 else gl.float32, CODES)
        total, stage, phase = _multiply(total, gl.cdiv(k, 128), rings, stage, phase, GROUP, False, S)
        if S.scales == "mx":
            column_scale = from_e8m0(column_scale)
        y = gl.convert_layout(total.to(gl.float32), FLOATS) * row_scale[:, None]
        if up_scale is not None:  # in `up`'s units, the LoRA needs only the rows' scales
            y *= _across(column_scale / units, FLOATS)
            factors = _factor_rings(rings, low, up, S)
            y, stage, phase = _add_int8_lora(y, (low_scale, row, m, rank // 128), factors, stage, phase, GROUP, S)
            column_scale = units
        if gate is not None and not HAS_FLOAT_LORA:  # fold the gate into scale and bias: a third vector would spill
            column_scale *= gates.to(gl.float32)
            if bias is not None:
                biases = biases.to(gl.float32) * gates.to(gl.float32)
        y *= _across(column_scale, FLOATS)
        if bias is not None:
            y += _across(biases, FLOATS)
        if HAS_FLOAT_LORA:
            factors = _factor_rings(rings, low, up, S)
            y, stage, phase = _multiply(y, gl.cdiv(rank, 64), factors, stage, phase, GROUP, True, S)
            if gate is not None:
                y *= _across(gates, FLOATS)

        # An opaque move forces y to be computed here. Otherwise the compiler keeps the vectors live, and spills.
        if residual is not None:
            y = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [y], gl.float32, False, 1)
        halves = _halves(y, HALF)
        for half in gl.static_range(2):
            part = halves[half]
            if residual is not None:
                mbarrier.wait(full.index(stage), phase)
                residuals = _as_blocks_of(rights, residual, 2 * S.tile.stages)
                part += residuals.index(2 * stage + GROUP).load(HALF).to(gl.float32)
            rounded = part.to(out.dtype)
            tma.store_wait(0)
            sync_warps()
            staging.store(rounded)
            hopper.fence_async_shared()
            sync_warps()
            copy_out(out, [row, column + half * (N // 2)], staging)
            if residual is not None:
                mbarrier.arrive(empty.index(stage))
                stage, phase = next_stage(stage, phase, S)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["first", "m", "k"], do_not_specialize_on_alignment=["a_scale", "low_scale"])
def octavo_gemm_hopper(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    residual: gl.tensor,
    first: gl.int32,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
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
    lefts = gl.allocate_shared_memory(a.dtype, [2 * S.tile.stages, 64, 128], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [S.tile.stages, S.tile.n, 128], b.layout)
    staging = gl.allocate_shared_memory(out.dtype, [2, 64, S.tile.n // 2], out.layout)
    full = gl.allocate_shared_memory(gl.int64, [S.tile.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [S.tile.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(S.tile.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    matrices, sizes, rings = (a, b, out, residual, low, up), (first, m, n, k, rank), (lefts, rights, full, empty)
    vectors = (a_scale, b_scale, bias, gate, low_scale, up_scale)
    gl.warp_specialize(
        [
            (_compute, (matrices, sizes, vectors, rings, staging.index(0), 0, S)),
            (_compute, (matrices, sizes, vectors, rings, staging.index(1), 1, S)),
            (_load, (matrices, sizes, rings, S)),
        ],
        [4, 1],  # warps of the second consumer and of the producer
        [232, 40],  # their registers a thread
    )


def gemm_hopper(job: Job, span: Span) -> None:
    """Compute rows `span.start` to `span.end` of `job.out`. `gemm` gives the formula, shapes and dtypes.

    Needs sm_90, a job that `fits_tma`, a 16-bit output, and a tile of 128 x (128 or 256) x 128.
    """
    tile, start, end = span
    _, n, k = job.sizes
    device = job.a.device
    describe = TensorDescriptor.from_tensor

    operands = job.operands
    if operands.low is not None:
        ranks, layout = (64, _WORDS) if operands.up_scale is None else (128, _BYTES)
        low = describe(operands.low, [64, ranks], layout)
        up = describe(operands.up, [tile.n, ranks], layout)
        operands = operands._replace(low=low, up=up)
    a = describe(job.a, [64, 128], _BYTES)
    b = describe(job.b, [tile.n, 128], _BYTES)
    out = describe(job.out, [64, tile.n // 2], _WORDS)
    residual = None if job.residual is None else describe(job.residual, [64, tile.n // 2], _WORDS)

    programs = min(hardware.gpu_of(device).sms, tile.count_in(end - start, n))
    args = (a, b, out, residual, start, end, n, k, *operands)
    launch(octavo_gemm_hopper, device, (programs, 1), *args, spec=Spec(tile, job.scales), num_warps=tile.warps)
