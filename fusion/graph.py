"""A recorded block: operators that read and write strided views of buffers.

Operators that only make a view are not kept. What a reshape, a slice or a transpose did shows in the views that the
later operators use, so patterns need not know the many ways of writing one layout.

Throughout this package, an operator's `index` is its place in `Graph.ops`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch


class Unsupported(Exception):
    """The block must run its own code. The message completes "it runs unfused, because ..."."""

    def __init__(self, reason: str, stopped_in: frozenset[CodeType] = frozenset()) -> None:
        """`stopped_in` has the functions that were running when a recording stopped."""
        super().__init__(reason)
        self.stopped_in = stopped_in


class Unavoidable(Unsupported):
    """The reason lies in the model itself, so there is nothing that the user could change."""


class Failed(Unsupported):
    """The reason is an error, or one call's values. It may pass, so a later run tries again."""


@dataclass(frozen=True)
class View:
    """A tensor, as a window on a buffer. Strides and the offset count elements."""

    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def dense(cls, buffer: int, shape: tuple[int, ...], dtype: torch.dtype) -> "View":
        return cls(buffer, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), 0, dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """The product of all its sizes but the last."""
        return math.prod(self.shape[:-1])

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous, from the start of its buffer."""
        axes = zip(self.shape, self.stride, View.dense(0, self.shape, self.dtype).stride, strict=True)
        return self.offset == 0 and all(size == 1 or step == dense for size, step, dense in axes)

    def laid_out(self, shape: tuple[int, ...], stride: tuple[int, ...], skip: int = 0) -> "View":
        """Another window on the same buffer, which starts `skip` elements later."""
        return View(self.buffer, shape, stride, self.offset + skip, self.dtype)

    def transposed(self, first: int, second: int) -> "View":
        order = [{first: second, second: first}.get(axis, axis) for axis in range(len(self.shape))]
        return self.laid_out(tuple(self.shape[axis] for axis in order), tuple(self.stride[axis] for axis in order))

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.stride, strict=True)]
        return self.laid_out(shape, (0,) * (len(shape) - len(strides)) + tuple(strides))


@dataclass(frozen=True)
class Given:
    """A value among the block's arguments, by its place in `Arguments.values`; or one entry of it, if it is a dict."""

    slot: int
    key: Any = None


@dataclass(frozen=True)
class Part:
    """One of the block's modules, by its place in `block.modules()`."""

    index: int


@dataclass(frozen=True)
class Collection:
    """A list or a dict, in a form that can be hashed. A dict's items are pairs."""

    kind: type
    items: tuple


@dataclass(frozen=True)
class Linear:
    """A call of one of the block's Linears. Unless it is `quantized`, the module itself is called."""

    part: int
    quantized: bool
    is_patched: bool = False  # it would be `quantized`, but for another party's hook or patch


@dataclass(frozen=True)
class Parameter:
    """Fetches a module's tensor of this name. Without a name: its weight and bias, as the host patches them."""

    part: int
    name: str | None


@dataclass(frozen=True)
class Attention:
    """A call of the host's attention, with q, k and v as its first arguments."""

    function: Callable[..., Any]
    heads: int
    split_input: bool  # [batch, heads, tokens, dim], and not [batch, tokens, heads * dim]
    split_output: bool
    containers: bool  # the host hands over q, k and v, so that they can be freed early
    repeat: int = 1  # each head of k and v stands for this many


class Op(NamedTuple):
    """One recorded call. Its arguments have a `View` in place of each tensor."""

    target: Any  # a torch operator, or a Linear, Parameter or Attention
    args: tuple
    kwargs: tuple[tuple[str, Any], ...] = ()
    created: tuple[View | None, ...] = ()  # one for each result; None if that is no new tensor
    mutated: tuple[View, ...] = ()

    @property
    def written(self) -> tuple[View, ...]:
        return (*(view for view in self.created if view is not None), *self.mutated)


class Graph(NamedTuple):
    """One recorded call of a block. It is hashable, so equal recordings share a plan."""

    device: torch.device
    inputs: tuple[tuple[int, int], ...]  # each argument tensor that is used: its buffer, and its slot
    buffers: tuple[View, ...]  # each buffer, as the tensor that it came as
    ops: tuple[Op, ...]
    result: Any

    @property
    def changed_inputs(self) -> list[tuple[int, int]]:
        """Those of `inputs` that the block writes to."""
        changed = {view.buffer for op in self.ops for view in op.mutated}
        return [entry for entry in self.inputs if entry[0] in changed]


class Leaf(NamedTuple):
    """A call of code that is not recorded, such as another node's patch. The graph before it ends there.

    That graph's result is the tensors that it computed and the block still holds. With `passed` and then `made` they
    are the values that `call`, and the next graph, refer to by slot.
    """

    passed: tuple[Given, ...]  # what the block still holds of that graph's own values
    made: tuple[Collection, ...]  # the lists and dicts that the block made for this call
    call: tuple[Any, tuple, Collection]  # the function and its arguments
    changeable: tuple[int, ...]  # the slots of the tensors and containers
    tracked: tuple[int, ...]  # the first slots' places in `StandIns.tracked`, where a later recording finds them
    position: int  # the length of that list, by which a later recording knows that it has come the same way


def views_in(value: Any) -> Iterator[View]:
    """Every view in a nest of tuples and collections."""
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple | list | Collection):
        for item in value.items if isinstance(value, Collection) else value:
            yield from views_in(item)
