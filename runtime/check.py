"""The first-use check: the kernels that a call will really run, on made-up operands, against the torch reference."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..kernels.allocation import lasting_allocations
from ..kernels.gemm.tiles import Tile, choose_tiles, choose_weight_only_tile
from ..kernels.operands import Epilogue, Prologue, RowOp
from ..quant.formats import Int8, Weight
from . import replay
from .accuracy import require_close
from .backends import BACKENDS, WEIGHT_ONLY_BACKENDS, Backend
from .call import Call
from .lora import Lora

_REFERENCE = BACKENDS[WEIGHT_ONLY_BACKENDS[-1]]
_PROBE_ROWS = (512, 2048, 4608, 8192)
_MOST_OUTPUTS = 1 << 15
_COMPARED = 32  # rows at each end of the probe
_TOLERANCE = {torch.int8: 0.04, torch.uint8: 0.07}  # twice what quantizing the made-up activations costs, and more


def product_rows(call: Call) -> int:
    """Of the product. A fused Linear prepares its input in other segments than it multiplies."""
    return len(call.x if call.epilogue.out is None else call.epilogue.out)


def tiles_for(backend: Backend, call: Call, rows: int) -> frozenset[Tile]:
    (n, k), device = call.weight.shape, call.x.device
    if backend.kernel in (None, "gemv"):  # the GEMV's tile does not depend on the rows
        return frozenset()
    if backend.kernel == "weight_only":
        is_4bit = call.weight.format.scale_kind == "nvfp4"
        return frozenset([choose_weight_only_tile(device, rows, n, is_4bit)])
    kernel = "pointer" if n % 8 else backend.kernel
    return frozenset(span.tile for span in choose_tiles(device, kernel, rows, n, k, call.dtype.itemsize))


def _layout(tensor: Tensor | None) -> Hashable:
    return None if tensor is None else (tensor.dtype, tensor.shape[1:], tensor.stride() if len(tensor) > 1 else 0)


def variant(backend: Backend, call: Call) -> Hashable:
    """All that decides which compiled kernels a call runs. Calls of one variant need one check."""
    weight, prologue, epilogue = call.weight, call.prologue, call.epilogue
    steps = tuple((op.name, op.value, _layout(op.operand), op.through) for op in prologue.ops)
    operands = (call.x, prologue.head, weight.smooth, epilogue.bias, epilogue.gate, epilogue.out, epilogue.residual)
    tiles = tiles_for(backend, call, product_rows(call))
    lora, in_place = call.lora and call.lora.down.dtype, epilogue.out is epilogue.residual
    rank = len(call.lora.down) if call.lora and backend.kernel == "gemv" else None  # it decides the GEMV's tile
    return weight.format, weight.shape, call.dtype, lora, rank, steps, tuple(map(_layout, operands)), in_place, tiles


class _Probe:
    """A call like the real one, in which every operand matters enough for a fault in it to show."""

    def __init__(self, call: Call, rows: int) -> None:
        self.call, self.rows = call, rows
        self.generator = torch.Generator(call.x.device).manual_seed(0)
        ends = min(rows, _COMPARED)
        self.ends = torch.arange(-ends, ends, device=call.x.device) % rows

    def empty(self, like: Tensor, rows: int | None) -> Tensor:
        if rows is None:
            return torch.empty_like(like)
        stride = max(like.stride(0), like.shape[1])
        return like.new_empty((rows, stride))[:, : like.shape[1]]

    def normal(self, like: Tensor | None, size: float, rows: int | None = None) -> Tensor | None:
        return None if like is None else self.empty(like, rows).normal_(0, size, generator=self.generator)

    def near_one(self, like: Tensor | None, rows: int | None = None) -> Tensor | None:
        return None if like is None else self.empty(like, rows).uniform_(0.5, 1.5, generator=self.generator)

    def row_op(self, op: RowOp) -> RowOp:
        if op.operand is None:
            return op
        groups = 1 if len(op.operand) == 1 else max(2, -(-self.rows // op.period))
        return op._replace(operand=self.near_one(op.operand, groups))

    def bare(self, weight: Weight) -> Call:
        """The call without its LoRA and epilogue."""
        x, (ops, head) = self.call.x, self.call.prologue
        prologue = Prologue(tuple(map(self.row_op, ops)), self.normal(head, 1, self.rows))
        weight = weight._replace(smooth=self.near_one(weight.smooth))
        return Call(self.empty(x, self.rows).normal_(generator=self.generator), weight, self.call.dtype, None, prologue)

    def lora(self, like: Lora, size: float) -> Lora:
        """Factors of the same kind, whose product with the probe's input is about `size`."""
        spread = size / like.down.numel() ** 0.5
        if like.up_scale is None:
            down = torch.empty_like(like.down).uniform_(-1, 1, generator=self.generator)
            return Lora(down, torch.empty_like(like.up).normal_(0, spread, generator=self.generator))
        down, up = (torch.empty_like(part).random_(-127, 128, generator=self.generator) for part in like[:2])
        scale = torch.empty_like(like.up_scale).uniform_(1, 2, generator=self.generator)
        return Lora(down, up, scale.mul_(spread / 127**2))

    def whole(self, bare: Call, size: float) -> Call:
        """The call with a LoRA and an epilogue, each part of them about `size`, as the bare product is."""
        real, lora = self.call.epilogue, self.call.lora and self.lora(self.call.lora, size)
        out = self.normal(real.out, size, self.rows)
        residual = out if real.residual is real.out else self.normal(real.residual, size, self.rows)
        epilogue = Epilogue(self.normal(real.bias, size), gate=self.near_one(real.gate), out=out, residual=residual)
        return bare._replace(lora=lora, epilogue=epilogue)

    def truth(self, call: Call) -> Tensor:
        """The compared rows of the result, in float32."""

        def ends(matrix: Tensor | None, period: int = 1) -> Tensor | None:
            return matrix if matrix is None or len(matrix) == 1 else matrix[self.ends // period]

        ops = tuple(op._replace(operand=ends(op.operand, op.period), period=1) for op in call.prologue.ops)
        head = None if call.prologue.head is None else call.prologue.head[self.ends]
        epilogue = call.epilogue._replace(out=None, residual=ends(call.epilogue.residual))
        x, prologue = call.x[self.ends], Prologue(ops, head)
        return _REFERENCE.run(Call(x, call.weight, torch.float32, call.lora, prologue, epilogue))


def _tensors(call: Call) -> Sequence[Tensor | None]:
    weight, prologue = call.weight, call.prologue
    inputs = (call.x, prologue.head, *(op.operand for op in prologue.ops))
    found = (*inputs, weight.codes, weight.scale, weight.smooth, *(call.lora or ()), *call.epilogue)
    return list({id(tensor): tensor for tensor in found}.values())


def timing_probe(call: Call, rows: int) -> Callable[[Backend], Callable[[], Tensor]]:
    """For any back end, a function that runs it as a layer would, on the same made-up call of `rows` rows."""
    probe = _Probe(call, rows)
    whole = probe.whole(probe.bare(call.weight), 1.0)
    return lambda backend: partial(replay.ReplayCache().run, _tensors(whole), partial(backend.run, whole))


def _with_few_outputs(call: Call) -> Call:
    """The GEMV is the same kernel for any number of outputs, and the reference for a vocabulary's takes gigabytes."""
    weight, some = call.weight, slice(_MOST_OUTPUTS // 32)
    generator = torch.Generator(call.x.device).manual_seed(0)
    values = torch.randn((some.stop, weight.shape[1]), generator=generator, device=call.x.device)
    made_up = weight.format.example(values * weight.shape[1] ** -0.5)._replace(smooth=weight.smooth)
    lora = call.lora and Lora(call.lora.down, *(part[some] for part in call.lora.tensors[1:]))
    return call._replace(weight=made_up, lora=lora, epilogue=call.epilogue.columns(some))


@lasting_allocations()
def check(backend: Backend, call: Call) -> None:
    """Raise if the back end fails, or is wrong, on a call of this variant. The call's own tensors are not changed."""
    if backend.kernel == "gemv" and call.weight.shape[0] > _MOST_OUTPUTS:
        call = _with_few_outputs(call)
    rows, weight = product_rows(call), call.weight
    tiles = tiles_for(backend, call, rows)
    probe = _Probe(call, next((n for n in _PROBE_ROWS if n < rows and tiles_for(backend, call, n) >= tiles), rows))
    bare = probe.bare(weight)
    size = probe.truth(bare).square().mean().sqrt().item()
    if not 1e-3 < size < 1e3:  # beyond float16, or NaN: this weight would prove nothing
        values = torch.randn(weight.shape, generator=probe.generator, device=call.x.device) * weight.shape[1] ** -0.5
        made_up = weight.format.example(values)._replace(smooth=bare.weight.smooth)
        bare, size = bare._replace(weight=made_up), 1.0
    whole, replays = probe.whole(bare, size), replay.ReplayCache()
    for _ in range(3):  # launched, recorded, replayed
        truth = probe.truth(whole)
        result = replays.run(_tensors(whole), lambda: backend.run(whole))
        require_close(result[probe.ends], truth, _TOLERANCE[weight.format.code_dtype])


def load_reference_kernels(device: torch.device) -> None:
    """Do a check's work in torch on a small call, since CUDA takes up to 30 ms to load each kernel at its first use.

    Any thread may call it: it launches none of our kernels, and records nothing.
    """
    codes = torch.ones(256, 256, dtype=torch.int8, device=device)
    weight = Weight(Int8.rotated(256), codes, torch.ones(256, 1, device=device), (256, 256))
    probe = _Probe(Call(codes.bfloat16(), weight, torch.bfloat16), len(codes))
    call = probe.bare(weight)
    BACKENDS["torch_int8"].prepare(call)  # what Triton's trial launch is compared with
    truth = probe.truth(call)
    (truth.norm() <= truth.square().mean().sqrt()).item()
