"""What the operators that can be fused compute, as small expressions over views.

Any other operator is unknown, and runs as it was recorded. docs/architecture.md has the steps to add one.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..graph import Op, View, views_in

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Expression(NamedTuple):
    """`name` is that of a `RowOp`, or "copy" or "rope". A norm is over the last axis."""

    name: str
    args: tuple  # views of the result's shape, and other expressions
    value: Any = 0.0

    def names(self) -> Iterator[str]:
        """The operations in it. One with two tensor arguments, and not a tensor and a number, is "mul tensors"."""
        yield self.name if len(self.args) == 1 else f"{self.name} tensors"
        for arg in self.args:
            if isinstance(arg, Expression):
                yield from arg.names()


class Rope(NamedTuple):
    """The value of a "rope" expression. Its second argument points at the first matrix of each head."""

    pairs: int
    stride: tuple[int, ...]  # from pair to pair, and of a matrix's rows and columns
    split_half: bool


class Write(NamedTuple):
    """A part of what an operator writes, and its content if that is known."""

    view: View
    expression: Expression | None


Formula = View | Expression
Named = dict[str, Any]
"""An operator's arguments, by the names in its schema."""
Rule = Callable[[Named, View], Formula | list[Write] | None]
"""From an operator's arguments and its output: the output's content, or None if that is not covered."""


def _combine(name: str, x: Formula, other: Any) -> Formula | None:
    """`x` plus or times a tensor or a number; `x` itself if there is no other."""
    if other is None:
        return x
    if isinstance(other, View | Expression):
        return Expression(name, (x, other))
    return Expression(name, (x,), float(other)) if isinstance(other, int | float) else None


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    return _combine("add", _combine("mul", x, weight), bias)  # type: ignore[arg-type]


def _one_plus(x: View) -> Expression:
    return Expression("add", (x,), 1.0)


def _rms_norm(x: View, eps: float | None) -> Expression:
    return Expression("rms_norm", (x,), torch.finfo(torch.float32).eps if eps is None else eps)


def _addcmul(named: Named, out: View) -> Formula | None:
    """`x + x * scale` is a modulation, and is read as `x * (1 + scale)` so that x occurs once."""
    if named["value"] != 1:
        return None
    if named["self"] == named["tensor1"]:
        return Expression("mul", (named["self"], _one_plus(named["tensor2"])))
    return Expression("add", (named["self"], Expression("mul", (named["tensor1"], named["tensor2"]))))


def _divide(named: Named, out: View) -> Formula | None:
    by_number = isinstance(named["other"], int | float) and named["other"] and not named.get("rounding_mode")
    return _combine("mul", named["self"], 1 / named["other"]) if by_number else None


def _layer_norm(named: Named, out: View) -> Formula | None:
    if _items(named["normalized_shape"]) != out.shape[-1:]:
        return None
    normed = Expression("layer_norm", (named["input"],), named["eps"])
    return _affine(normed, named["weight"], named["bias"])


def _weighted_rms_norm(named: Named, out: View) -> Formula | None:
    normed = _rms_norm(named["input"], named["eps"])
    return _affine(normed, named["weight"], None) if _items(named["normalized_shape"]) == out.shape[-1:] else None


def _adaln(norm: str) -> Rule:
    def rule(named: Named, out: View) -> Formula:
        normed = Expression(norm, (named["x"],), named["eps"])
        return _affine(normed, _one_plus(named["scale"]), named["shift"])

    return rule


def _gelu(named: Named, out: View) -> Formula:
    return Expression("gelu_tanh" if named["approximate"] == "tanh" else "gelu", (named["self"],))


def _nan_to_num(named: Named, out: View) -> Formula | None:
    limit = torch.finfo(out.dtype).max
    usual = not named["nan"] and named["posinf"] in (None, limit) and named["neginf"] in (None, -limit)
    return Expression("finite", (named["self"],), limit) if usual else None


def _clamp(named: Named, out: View) -> Formula | None:
    even = isinstance(named["max"], int | float) and named["max"] > 0 and named["min"] == -named["max"]
    return Expression("clamp", (named["self"],), float(named["max"])) if even else None


def _items(value: Any) -> tuple:
    return tuple(getattr(value, "items", value))


def _reshape(named: Named, out: View) -> list[Write] | None:
    """A reshape that had to copy."""
    if out != View.dense(out.buffer, out.shape, out.dtype):
        return None
    return [Write(View.dense(out.buffer, named["self"].shape, out.dtype), Expression("copy", (named["self"],)))]


def _tiled(source: View, out: View, axes: list[tuple[int, int]]) -> list[Write] | None:
    """A dense output whose axes, given as (size, stride in the source), repeat the source where the stride is 0."""
    if out != View.dense(out.buffer, out.shape, out.dtype):
        return None
    shape, stride = zip(*axes, strict=True)
    return [Write(View.dense(out.buffer, shape, out.dtype), Expression("copy", (source.laid_out(shape, stride),)))]


def _repeat(named: Named, out: View) -> list[Write] | None:
    x, repeats = named["self"], _items(named["repeats"])
    x = x.broadcast((1,) * (len(repeats) - len(x.shape)) + x.shape)
    pairs = (((count, 0), (size, stride)) for count, size, stride in zip(repeats, x.shape, x.stride, strict=True))
    return _tiled(x, out, [axis for pair in pairs for axis in pair])


def _repeat_interleave(named: Named, out: View) -> list[Write] | None:
    if not isinstance(named["repeats"], int) or named.get("dim") is None:
        return None
    axes = list(zip(named["self"].shape, named["self"].stride, strict=True))
    axes.insert(named["dim"] % len(axes) + 1, (named["repeats"], 0))
    return _tiled(named["self"], out, axes)


def _cat(named: Named, out: View) -> list[Write]:
    writes, start, axis = [], 0, named["dim"]
    for part in _items(named["tensors"]):
        if part.numel:
            writes.append(Write(out.laid_out(part.shape, out.stride, start), Expression("copy", (part,))))
            start += part.shape[axis] * out.stride[axis]
    return writes


def _unary(name: str) -> Rule:
    return lambda named, out: Expression(name, (named["self"],))


ACTIVATIONS = frozenset({"gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "relu", "clamp", "finite"})
"""The functions of one value that the row kernels compute, by the names of their `RowOp`s."""

_RULES: dict[str, Rule] = {
    "aten::add": lambda named, out: _combine("add", named["self"], named["other"]) if named["alpha"] == 1 else None,
    "aten::mul": lambda named, out: _combine("mul", named["self"], named["other"]),
    "aten::div": _divide,
    "aten::addcmul": _addcmul,
    "aten::gelu": _gelu,
    **{f"aten::{name}": _unary(name) for name in ("silu", "sigmoid", "tanh", "relu")},
    "aten::nan_to_num": _nan_to_num,
    "aten::clamp": _clamp,
    "aten::clip": _clamp,
    "aten::layer_norm": _layer_norm,
    "aten::rms_norm": _weighted_rms_norm,
    "comfy_kitchen::adaln": _adaln("layer_norm"),
    "comfy_kitchen::rms_adaln": _adaln("rms_norm"),
    **{f"aten::{name}": _unary("copy") for name in ("to", "_to_copy", "type_as", "clone", "contiguous")},
    "aten::copy": lambda named, out: Expression("copy", (named["src"],)),
    "aten::reshape": _reshape,
    "aten::flatten": _reshape,
    "aten::repeat": _repeat,
    "aten::repeat_interleave": _repeat_interleave,
    "aten::cat": _cat,
    "aten::concat": _cat,
}

_ROPE = re.compile(r"comfy_kitchen::(apply|rms)_rope(_split_half)?1?")
_ROPE_ARGUMENTS = {"x", "xq", "xk", "q", "k", "freqs_cis", "scale", "q_scale", "k_scale", "epsilon", "rot_dim"}


def _rope(x: View, gain: View | None, named: Named, split_half: bool) -> Expression | None:
    """One tensor's share of comfy-kitchen's RoPE operators, some of which also do an RMS norm."""
    table, dim = named["freqs_cis"], x.shape[-1]
    leading = table.laid_out((*table.shape[:-3], 1), (*table.stride[:-3], 0))
    if len(leading.shape) > len(x.shape) or table.shape[-3:] != ((named.get("rot_dim") or dim) / 2, 2, 2):
        return None
    if any(size not in (1, wanted) for size, wanted in zip(leading.shape[::-1], x.shape[::-1], strict=False)):
        return None
    normed = x if "epsilon" not in named else _combine("mul", _rms_norm(x, named["epsilon"]), gain)
    return Expression("rope", (normed, leading), Rope(table.shape[-3], table.stride[-3:], split_half))


def _broadcast(node: Formula, shape: tuple[int, ...]) -> Any:
    if isinstance(node, View):
        return node.broadcast(shape)
    return node._replace(args=tuple(_broadcast(arg, shape) for arg in node.args))


def _named_arguments(op: Op) -> dict[str, Any]:
    parameters = op.target._schema.arguments
    named = {parameter.name: parameter.default_value for parameter in parameters}
    return named | dict(zip(named, op.args, strict=False)) | dict(op.kwargs)


def _known_writes(op: Op) -> list[Write] | None:
    """What an operator writes, if a rule covers it. An in-place operator has the rule of its plain form."""
    name = op.target._schema.name.removesuffix("_")
    named, outs = _named_arguments(op), op.written
    if (rope := _ROPE.fullmatch(name)) and named.keys() <= _ROPE_ARGUMENTS:
        inputs = [named[key] for key in ("x", "xq", "xk", "q", "k") if key in named]
        gains = [named.get("scale") or named.get("q_scale"), named.get("k_scale") or named.get("q_scale")]
        contents = [_rope(x, gain, named, bool(rope[2])) for x, gain in zip(inputs, gains, strict=False)]
        return [Write(out, content) for out, content in zip(outs, contents, strict=True)]
    if name not in _RULES or len(outs) != 1 or ("self" in named and not isinstance(named["self"], View)):
        return None
    content = _RULES[name](named, outs[0])
    return [Write(outs[0], content)] if isinstance(content, Expression) else content  # type: ignore[return-value]


def writes_of(op: Op, buffers: tuple[View, ...]) -> list[Write]:
    """All that an operator writes. Only what is computed from and into ordinary floats has a known content."""
    views = [*views_in((op.args, op.kwargs)), *op.written]
    plain = all(view.dtype in FLOATS and view.dtype == buffers[view.buffer].dtype for view in views)
    known = _known_writes(op) if plain and hasattr(op.target, "_schema") else None
    if known is None:
        return [Write(view, None) for view in op.written]
    return [Write(view, content and _broadcast(content, view.shape)) for view, content in known]
