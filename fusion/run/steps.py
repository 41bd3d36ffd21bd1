"""The steps of a plan, which replay a recorded block: torch's operators, the host's attention, and our kernels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.operands import HeadOps, Prologue
from ...runtime.passes import run_pass
from ...runtime.replay import ReplayCache
from ...system.availability import quantizer_ops
from ..graph import Attention, Collection, Given, Linear, Op, Parameter, Part, View, views_in
from ..host import Host


@dataclass
class Frame:
    """The state of one replay."""

    host: Host
    modules: Sequence[nn.Module]
    smoothing: dict[int, int]  # see `Tree.smoothing`
    values: Sequence[Any]  # see `Arguments.values`
    buffers: list[Any]  # a tensor for each buffer that is in use

    def tensor(self, view: View) -> Tensor:
        base = self.buffers[view.buffer]
        if base.dtype == view.dtype:
            return base.as_strided(view.shape, view.stride, base.storage_offset() + view.offset)
        start = base.storage_offset() * base.element_size() // view.dtype.itemsize + view.offset
        return base.new_empty(0, dtype=view.dtype).set_(base.untyped_storage(), start, view.shape, view.stride)

    def bind(self, work: Any) -> Any:
        """A kernel's description of its work, with tensors in place of the views."""
        if isinstance(work, View):
            return self.tensor(work)
        if not isinstance(work, tuple):
            return work
        return work._make(map(self.bind, work)) if hasattr(work, "_make") else tuple(map(self.bind, work))


def getter(value: Any, buffers: Sequence[View]) -> Callable[[Frame], Any]:
    """A function that gives the real value of one that a graph holds."""
    match value:
        case View() if value == buffers[value.buffer]:
            return lambda frame: frame.buffers[value.buffer]
        case View():
            return lambda frame: frame.tensor(value)
        case Given(slot, None):
            return lambda frame: frame.values[slot]
        case Given(slot, key):
            return lambda frame: frame.values[slot][key]
        case Part(index):
            return lambda frame: frame.modules[index]
        case Collection(kind, items):
            get_items = getter(items, buffers)
            return lambda frame: kind(get_items(frame))
        case tuple() if not _is_constant(value):
            getters = [getter(item, buffers) for item in value]
            return lambda frame: tuple([get(frame) for get in getters])
    return lambda frame: value


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return not isinstance(value, View | Given | Part | Collection)


def conformed(tensor: Tensor, view: View) -> Tensor:
    """A result in the layout that was recorded for it, which every later view of it counts on."""
    if tensor.shape != view.shape or tensor.dtype != view.dtype:
        found, wanted = f"{tuple(tensor.shape)} of {tensor.dtype}", f"{view.shape} of {view.dtype}"
        raise RuntimeError(f"A part of a fused block gave {found}, not {wanted}. Turn Accelerate's fuse_blocks off.")
    stride = tensor.stride()
    if stride == view.stride or all(n == 1 or a == b for n, a, b in zip(view.shape, stride, view.stride, strict=True)):
        return tensor
    return tensor.new_empty_strided(view.shape, view.stride).copy_(tensor)


class Step:
    """One step of a plan."""

    uses: list[int]
    """Every buffer that it reads or writes."""
    creates: Sequence[int] = ()
    """Those that it allocates."""
    label: Hashable = None
    """What it does, apart from sizes. Plans with the same labels need one check."""

    def __call__(self, frame: Frame) -> None:
        raise NotImplementedError


def buffers_in(*works: Any) -> list[int]:
    return list(dict.fromkeys(view.buffer for view in views_in(works)))


class Allocate(Step):
    def __init__(self, view: View, device: torch.device) -> None:
        self.view, self.device, self.uses = view, device, [view.buffer]

    def __call__(self, frame: Frame) -> None:
        view = self.view
        frame.buffers[view.buffer] = torch.empty_strided(view.shape, view.stride, dtype=view.dtype, device=self.device)


class Fetch(Step):
    """One of the block's small weights, from wherever it is now."""

    def __init__(self, op: Op, device: torch.device) -> None:
        self.parameter: Parameter = op.target
        self.views, self.dtype, self.device, self.label = op.created, op.written[0].dtype, device, op.target
        self.creates = self.uses = buffers_in(op.created)

    def __call__(self, frame: Frame) -> None:
        module, name = frame.modules[self.parameter.part], self.parameter.name
        tensors = frame.host.fetch(module, self.dtype, self.device) if name is None else (getattr(module, name),)
        for tensor, view in zip(tensors, self.views, strict=True):
            if view is not None and tensor is not None:
                in_place = tensor.dtype is self.dtype and tensor.device == self.device
                frame.buffers[view.buffer] = (tensor if in_place else tensor.to(self.device, self.dtype)).contiguous()


class Recorded(Step):
    """A torch operator, or the call of a Linear's own `forward`, as it was recorded."""

    def __init__(self, op: Op, buffers: Sequence[View]) -> None:
        self.op, self.label = op, op.target
        self.uses, self.creates = buffers_in(op.args, op.kwargs, op.created), buffers_in(op.created)
        self._args, self._kwargs = getter(op.args, buffers), getter(Collection(dict, op.kwargs), buffers)

    def __call__(self, frame: Frame) -> None:
        target = self.op.target
        function = frame.modules[target.part] if type(target) is Linear else target
        returned = function(*self._args(frame), **self._kwargs(frame))
        results = returned if isinstance(returned, tuple | list) else (returned,)
        for result, view in zip(results, self.op.created, strict=True):
            if view is not None:
                frame.buffers[view.buffer] = conformed(result, view)


class Attend(Step):
    """The host's attention. It lets go of q, k and v first, so that a back end that can free them early does."""

    def __init__(self, op: Op, buffers: Sequence[View]) -> None:
        self.op = op
        self.call: Attention = op.target
        self.out, self.label = op.written[0], (Attention, self.call.repeat > 1)
        self.uses, self.creates = buffers_in(op.args, op.kwargs, op.created), [self.out.buffer]
        self.last_uses: Sequence[int] = ()
        self._qkv = [getter(view, buffers) for view in op.args[:3]]
        self._args, self._kwargs = getter(op.args[3:], buffers), getter(Collection(dict, op.kwargs), buffers)

    def __call__(self, frame: Frame) -> None:
        qkv, args, kwargs = [get(frame) for get in self._qkv], self._args(frame), self._kwargs(frame)
        for buffer in self.last_uses:
            frame.buffers[buffer] = None
        frame.buffers[self.out.buffer] = conformed(frame.host.attend(self.call, qkv, args, kwargs), self.out)


def as_recorded(op: Op, buffers: Sequence[View], device: torch.device) -> Step:
    """The step for an operator that no pattern replaces."""
    match op.target:
        case Attention():
            return Attend(op, buffers)
        case Parameter():
            return Fetch(op, device)
    return Recorded(op, buffers)


def shape_of(work: Any) -> Any:
    """A kernel's description of its work without its sizes."""
    if isinstance(work, View):
        return work.dtype, work.shape[0] > 1
    if isinstance(work, tuple | list):
        return tuple(map(shape_of, work))
    return work if work is None or isinstance(work, str | bool) else type(work)


class Pass(Step):
    """One pass over each segment of a matrix: `transform_rows` for a prologue, or `norm_rope`."""

    def __init__(self, segments: Sequence[tuple[View, Prologue | HeadOps, View]]) -> None:
        """Each segment is the kernel's arguments: its input, its work and its output."""
        self.segments, self.uses, self.label = segments, buffers_in(segments), shape_of(segments)
        self._replays = ReplayCache()
        self.original = self
        """The step of the whole plan that it is, or is a chunk of."""
        self.fell_back = False
        """Of an original: whether it ran in torch the last time, because its kernel failed."""

    def _launch(self, frame: Frame) -> None:
        fell_back = False
        for segment in self.segments:
            x, work, out = frame.bind(segment)
            fell_back |= not run_pass(quantizer_ops(x.device), (self.label, x.shape[1:]), x, work, out)
        self.original.fell_back = fell_back
        if fell_back:
            self._replays = ReplayCache()  # so that the kernel is recorded once it works again

    def __call__(self, frame: Frame) -> None:
        self._replays.run([frame.buffers[buffer] for buffer in self.uses], lambda: self._launch(frame))
