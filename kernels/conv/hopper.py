"""The int8 convolution for Hopper, in Gluon. `portable.py` explains the geometry, and `gemm/hopper.py` the ring.

One producer warp loads by TMA. Each consumer warpgroup multiplies 64 of the tile's pixels. It stops after each tap to
scale its sums. That takes about a third of the time at 128 channels, and an eighth at 512.

Gluon is not a stable interface. If this kernel does not compile or is wrong, the portable one takes over.
"""

from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..gemm.hopper import next_stage, release_previous
from ..gluon_names import copy_in
from .portable import SIZES, last_place, output_pixels, place_tile, tap_offset
from .tiles import Tile

_BYTES = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)


@dataclass(frozen=True)
class Spec:
    tile: Tile
    kernel_height: int
    kernel_width: int
    last_depth: int  # a stage is 128 input channels deep, and the last has this many


@gluon.jit
def _load(matrices: gl.tuple, sizes: gl.tuple, tiles: gl.tensor, rings: gl.tuple, S: gl.constexpr) -> None:
    """The producer warp. It loads each tap's channels from the last stage to the first."""
    GROUPS: gl.constexpr = S.tile.m // 64
    x, weights = matrices
    lefts, rights, full, empty = rings
    outputs, channels, taps = sizes[0], sizes[1], sizes[2]
    stage, phase = 0, 1  # so that the first pass over the ring finds every stage empty
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        _sample, _frame, _place, column, first_row = place_tile(tile, sizes, S)
        for tap in range(taps):
            row = first_row + tap_offset(tap, sizes, S)
            for done in range(0, channels, 128):
                depth = channels - S.last_depth - done
                mbarrier.wait(empty.index(stage), phase)
                mbarrier.expect(full.index(stage), (S.tile.m + S.tile.n) * 128)
                for i in gl.static_range(len(rights)):
                    at = [tap * outputs + column + i * S.tile.part, depth]
                    copy_in(weights[i], at, full.index(stage), rights[i].index(stage))
                for group in gl.static_range(GROUPS):
                    copy_in(x, [row + 64 * group, depth], full.index(stage), lefts.index(GROUPS * stage + group))
                stage, phase = next_stage(stage, phase, S)


@gluon.constexpr_function
def _layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def _zeros(rights: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """An accumulator for each part of the output channels."""
    parts: gl.tuple = ()
    for i in gl.static_range(len(rights)):
        parts += (gl.full((64, rights[i].shape[1]), 0, DTYPE, _layout(rights[i].shape[1])),)
    return parts


@gluon.jit
def _start(
    sums: gl.tuple, left: gl.tensor, rights: gl.tuple, stage: gl.tensor, DEPTH: gl.constexpr, KEEP: gl.constexpr
) -> gl.tuple:
    """Start to multiply the first DEPTH channels of a stage, onto `sums` if KEEP."""
    STEP: gl.constexpr = DEPTH & -DEPTH
    started: gl.tuple = ()
    for i in gl.static_range(len(rights)):
        running = sums[i]
        for k in gl.static_range(0, DEPTH, STEP):
            right = rights[i].index(stage).slice(k, STEP, 1).permute((1, 0))
            running = hopper.warpgroup_mma(left.slice(k, STEP, 1), right, running, use_acc=KEEP or k > 0, is_async=True)
        started += (running,)
    return started


@gluon.jit
def _wait(running: gl.tuple, PENDING: gl.constexpr) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(PENDING, running)
    return (done,) if len(running) == 1 else done


@gluon.jit
def _multiply_tap(
    channels: gl.tensor, rings: gl.tuple, stage: gl.tensor, phase: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """One tap's int32 sums. Each stage is multiplied while the next is issued."""
    GROUPS: gl.constexpr = S.tile.m // 64
    lefts, rights, full, empty = rings
    mbarrier.wait(full.index(stage), phase)
    sums = _start(_zeros(rights, gl.int32), lefts.index(GROUPS * stage + GROUP), rights, stage, S.last_depth, False)
    stage, phase = next_stage(stage, phase, S)
    for _ in range(S.last_depth, channels, 128):
        mbarrier.wait(full.index(stage), phase)
        sums = _start(sums, lefts.index(GROUPS * stage + GROUP), rights, stage, 128, True)
        _wait(sums, len(rights))
        release_previous(empty, stage, True, S)
        stage, phase = next_stage(stage, phase, S)
    done = _wait(sums, 0)
    release_previous(empty, stage, True, S)
    return done, stage, phase


@gluon.jit
def _finish(y: gl.tensor, at: gl.tuple, column: gl.tensor, tensors: gl.tuple, sizes: gl.tuple, S: gl.constexpr) -> None:
    """Apply the epilogue to one part of the output channels, and store it."""
    WIDTH: gl.constexpr = y.shape[1]
    OUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    _x_scale, weight_scale, bias, bias_b, out = tensors
    own = column + gl.arange(0, WIDTH, gl.SliceLayout(0, y.type.layout))
    y *= gl.load(weight_scale + own, own < sizes[0])[None, :]
    if bias is not None:
        y += gl.load(bias + at[0] * bias_b // 8 * 8 + own, own < sizes[0]).to(gl.float32)[None, :]
    pixels, exists = output_pixels(out, at, gl.arange(0, 64, gl.SliceLayout(1, OUT)), sizes, S)
    columns = column + gl.arange(0, WIDTH, gl.SliceLayout(0, OUT))[None, :]
    gl.store(pixels + columns, gl.convert_layout(y.to(out.dtype.element_ty), OUT), exists & (columns < sizes[0]))


@gluon.jit
def _compute(
    tensors: gl.tuple,
    sizes: gl.tuple,
    tiles: gl.tensor,
    rings: gl.tuple,
    GROUP: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Consumer warpgroup GROUP."""
    ROWS: gl.constexpr = gl.SliceLayout(1, _layout(S.tile.part))
    channels, taps = sizes[1], sizes[2]
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        sample, frame, place, column, first_row = place_tile(tile, sizes, S)
        rows = first_row + gl.minimum(64 * GROUP + gl.arange(0, 64, ROWS), last_place(sizes, S) - place)
        totals = _zeros(rings[1], gl.float32)
        following = gl.load(tensors[0] + rows)
        for tap in range(taps):
            by_row = following
            following = gl.load(tensors[0] + (rows + tap_offset(gl.minimum(tap + 1, taps - 1), sizes, S)))
            sums, stage, phase = _multiply_tap(channels, rings, stage, phase, GROUP, S)
            updated: gl.tuple = ()
            for i in gl.static_range(len(totals)):
                scale = gl.convert_layout(by_row, gl.SliceLayout(1, sums[i].type.layout), assert_trivial=True)
                updated += (totals[i] + sums[i].to(gl.float32) * scale[:, None],)
            totals = updated
        for i in gl.static_range(len(totals)):
            _finish(totals[i], (sample, frame, place + 64 * GROUP), column + i * S.tile.part, tensors, sizes, S)


@gluon.jit(do_not_specialize=[*SIZES, "tiles"], do_not_specialize_on_alignment=["x_scale"])
def octavo_conv_hopper(
    x: gl.tensor,
    weight: gl.tensor,
    weight_rest: gl.tensor,
    tiles: gl.int32,
    x_scale: gl.tensor,
    weight_scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    outputs: gl.int32,
    channels: gl.int32,
    taps: gl.int32,
    frames: gl.int32,
    height: gl.int32,
    pitch: gl.int32,
    bias_b: gl.int32,
    S: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = S.tile.m // 64
    weights = (weight,) if weight_rest is None else (weight, weight_rest)
    lefts = gl.allocate_shared_memory(gl.int8, [GROUPS * S.tile.stages, 64, 128], x.layout)
    rights: gl.tuple = ()
    for i in gl.static_range(len(weights)):
        ring = gl.allocate_shared_memory(gl.int8, [S.tile.stages, weights[i].block_type.shape[0], 128], x.layout)
        rights += (ring,)
    full = gl.allocate_shared_memory(gl.int64, [S.tile.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [S.tile.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(S.tile.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=GROUPS)
    hopper.fence_async_shared()
    sizes, rings = (outputs, channels, taps, frames, height, pitch), (lefts, rights, full, empty)
    tensors = (x_scale, weight_scale, bias, bias_b, out)
    # The lists give the warps, and the registers a thread, of all but the first.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_compute, (tensors, sizes, tiles, rings, 0, S)),
                (_compute, (tensors, sizes, tiles, rings, 1, S)),
                (_load, ((x, weights), sizes, tiles, rings, S)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (tensors, sizes, tiles, rings, 0, S)),
                (_compute, (tensors, sizes, tiles, rings, 1, S)),
                (_compute, (tensors, sizes, tiles, rings, 2, S)),
                (_load, ((x, weights), sizes, tiles, rings, S)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def descriptors(x: Tensor, weight: Tensor, tile: Tile) -> tuple[TensorDescriptor | None, ...]:
    """The kernel's first three arguments, from matrices whose rows are the input channels."""
    blocks = ((x, 64), (weight, tile.part), (weight, tile.n - tile.part))
    return tuple(TensorDescriptor.from_tensor(matrix, [rows, 128], _BYTES) if rows else None for matrix, rows in blocks)
