"""A decoder block of the Llama kind, as tensors on one device, and its two halves on either side of attention."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import Tensor

from ...kernels.operands import (
    NO_EPILOGUE,
    NO_PROLOGUE,
    Epilogue,
    HeadOps,
    KeyValueCache,
    Prologue,
    RowOp,
    StoredWeight,
)
from ...kernels.reference import decode_torch
from ...quant.formats import Weight
from ...runtime.call import Call
from ...runtime.compile_queue import is_precompiling
from ...runtime.linear import multiply
from ...runtime.lora import Lora
from ...runtime.precompile import precompile_call
from ...system.availability import quantizer_ops, runs_triton, triton_ops


class Norm(NamedTuple):
    """`rms_norm(x) * (gain + offset)`."""

    gain: Tensor
    offset: float
    eps: float

    @property
    def ops(self) -> tuple[RowOp, ...]:
        through = (RowOp("add", self.offset),) if self.offset else ()
        return RowOp("rms_norm", self.eps), RowOp("mul", operand=self.gain[None], through=through)


class QuantizedLinear(NamedTuple):
    weight: Weight
    bias: Tensor | None
    lora: Lora | None
    weight_only: bool

    @property
    def kind(self) -> Hashable:
        return self.weight.format, self.weight.shape, self.weight_only, self.lora is None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight.codes, self.weight.scale, self.weight.smooth, self.bias, *(self.lora or ())

    def __call__(self, x: Tensor, prologue: Prologue, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        call = Call(x, self.weight, x.dtype, self.lora, prologue, epilogue._replace(bias=self.bias))
        if is_precompiling():
            precompile_call(call, self.weight_only, len(x), remember=False)
            return x.new_empty((len(x), self.weight.shape[0]))
        return multiply(call, self.weight_only)


class FloatLinear(NamedTuple):
    """For one token. It runs our GEMV, since a launch of torch's cannot be replayed."""

    weight: Tensor
    bias: Tensor | None

    @property
    def kind(self) -> Hashable:
        return "float"

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(self)

    def __call__(self, x: Tensor, prologue: Prologue, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        stored = StoredWeight("plain", self.weight, (len(self.weight), self.weight.shape[1]))
        return quantizer_ops(x.device).gemv(x, stored, x.dtype, None, prologue, epilogue._replace(bias=self.bias))


Linear = QuantizedLinear | FloatLinear


def _add_branch(x: Tensor, prologue: Prologue, linear: Linear, norm: Norm | None, stream: Tensor, out: Tensor) -> None:
    """`out = stream + norm(linear(prologue(x)))`."""
    if norm is None:
        linear(x, prologue, Epilogue(out=out, residual=stream))
    else:
        ops = Prologue((*norm.ops, RowOp("add", operand=stream)))
        quantizer_ops(x.device).transform_rows(linear(x, prologue), ops, out)


def _tensors(linears: Iterable[Linear], norms: Iterable[Norm | None]) -> list[Tensor | None]:
    gains = (norm.gain for norm in norms if norm is not None)
    return [*gains, *(tensor for linear in linears for tensor in linear.tensors)]


class Block(NamedTuple):
    """Its inputs and outputs are matrices with a row for each token."""

    heads: int
    key_heads: int
    dim: int
    window: int  # 0 if a token attends to all before it
    rope: int | None  # which of the model's RoPE tables, if it has several
    activation: str  # a `RowOp`'s name
    qkv: tuple[Linear, ...]  # three, or one for all
    out: Linear
    gate_up: tuple[Linear, ...]  # two, or one for both
    down: Linear
    before_attention: Norm
    before_mlp: Norm
    after_attention: Norm | None
    after_mlp: Norm | None
    query_norm: Norm | None
    key_norm: Norm | None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return *self.qkv, self.out, *self.gate_up, self.down

    @property
    def norms(self) -> tuple[Norm | None, ...]:
        around = self.before_attention, self.before_mlp, self.after_attention, self.after_mlp
        return *around, self.query_norm, self.key_norm

    @property
    def kind(self) -> Hashable:
        """With the tensors' layouts, all that its launches depend on."""
        sizes = self.heads, self.key_heads, self.dim, self.window, self.rope, len(self.qkv)
        norms = tuple(norm and (norm.offset, norm.eps) for norm in self.norms)
        return sizes, self.activation, norms, tuple(linear.kind for linear in self.linears)

    @property
    def tensors(self) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Those that it reads before attention, and after it."""
        before = _tensors(self.qkv, (self.before_attention, self.query_norm, self.key_norm))
        norms = self.after_attention, self.before_mlp, self.after_mlp
        return before, _tensors((self.out, *self.gate_up, self.down), norms)

    def head_ops(self, norm: Norm | None, rope: Tensor) -> HeadOps:
        """For the queries or the keys, given their norm."""
        if norm is None:
            return HeadOps(self.dim, rope=rope, split_half=True)
        return HeadOps(self.dim, self.dim, norm.eps, norm.gain, norm.offset, rope, split_half=True)

    def project(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, before their own norms and RoPE."""
        prologue = Prologue(self.before_attention.ops)
        parts = [linear(x, prologue) for linear in self.qkv]
        widths = [heads * self.dim for heads in (self.heads, self.key_heads, self.key_heads)]
        return parts if len(parts) == 3 else list(parts[0].split(widths, 1))

    def finish(self, x: Tensor, attended: Tensor, out: Tensor | None = None) -> Tensor:
        """The block's result. It is stored in `out` if that is given, which may be x."""
        out = x.new_empty(x.shape) if out is None else out
        _add_branch(attended, NO_PROLOGUE, self.out, self.after_attention, x, out)
        prologue = Prologue(self.before_mlp.ops)
        parts = [linear(out, prologue) for linear in self.gate_up]
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, 1)
        activated = Prologue((RowOp(self.activation), RowOp("mul", operand=up)))
        _add_branch(gate, activated, self.down, self.after_mlp, out, out)
        return out

    def run_token(self, x: Tensor, cache: KeyValueCache, rope: Tensor) -> None:
        """The whole block, in place, for one more token. `rope` has the matrices of every position."""
        attend = triton_ops().attend_token if runs_triton(x.device) else decode_torch.attend_token
        query_ops, key_ops = self.head_ops(self.query_norm, rope), self.head_ops(self.key_norm, rope)
        q, k, v = self.project(x)
        self.finish(x, attend(q, k, v, cache, query_ops, key_ops), x)

    def rotated(self, x: Tensor, rope: Tensor) -> list[Tensor]:
        """A prompt's queries, keys and values, ready for attention."""
        ops, (q, k, v) = quantizer_ops(x.device), self.project(x)
        pairs = (q, self.query_norm), (k, self.key_norm)
        return [
            *(ops.norm_rope(part, self.head_ops(norm, rope), part.new_empty(part.shape)) for part, norm in pairs),
            v,
        ]
