"""A rewritten graph, ready to replay: its steps in order, and when each buffer is allocated and freed."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn

from ...fallback import Failures
from ...runtime.compile_queue import placeholder, precompiling
from ...runtime.passes import kernel_for
from ...system.availability import runs_triton, triton_ops
from ..graph import Graph, views_in
from ..host import Host
from ..passes.counts import Counts, count
from ..passes.rewrite import run_passes
from . import chunking
from .launch_group import in_groups
from .linear_step import FusedLinear
from .steps import Allocate, Attend, Frame, Pass, Step, getter


def _with_allocations(graph: Graph, steps: list[Step], buffers: list[Any]) -> list[Step]:
    """The steps, with an allocation of each buffer that a fused-away operator would have made."""
    present = {buffer for buffer, _ in graph.inputs}
    whole: list[Step] = []
    for step in steps:
        present.update(step.creates)
        missing = [buffer for buffer in step.uses if buffer not in present and buffers[buffer] is not None]
        whole += [*(Allocate(buffers[buffer], graph.device) for buffer in missing), step]
        present.update(missing)
    return whole


class Schedule:
    """Steps in order, each with the buffers that it is the last to use."""

    def __init__(self, graph: Graph, steps: list[Step], buffers: list[Any]) -> None:
        """`buffers` has a view for each buffer, or None for one that is no tensor."""
        self.graph, self.buffers = graph, buffers
        steps = _with_allocations(graph, steps, buffers)
        last_use = {buffer: index for index, step in enumerate(steps) for buffer in step.uses}
        for view in views_in(graph.result):
            last_use.pop(view.buffer, None)
        self.steps: list[tuple[Step, list[int]]] = [(step, []) for step in steps]
        for buffer, index in last_use.items():
            self.steps[index][1].append(buffer)
        for step, unused in self.steps:
            if isinstance(step, Attend):
                step.last_uses = unused
        self.grouped_steps = in_groups(self.steps, buffers)
        self._result = getter(graph.result, graph.buffers)

    def run(self, host: Host, modules: Sequence[nn.Module], smoothing: dict[int, int], values: Sequence[Any]) -> Any:
        """The graph's result. Like the block, it may change its arguments in place."""
        buffers: list[Any] = [None] * len(self.buffers)
        for buffer, slot in self.graph.inputs:
            buffers[buffer] = values[slot]
        frame = Frame(host, modules, smoothing, values, buffers)
        for step, unused in self.grouped_steps:
            step(frame)
            for buffer in unused:
                buffers[buffer] = None
        return self._result(frame)

    @functools.cached_property
    def peak_bytes(self) -> int:
        """An upper bound on what its own buffers take at once."""
        inputs, live, peak = {buffer for buffer, _ in self.graph.inputs}, set[int](), 0
        for step, unused in self.steps:
            live.update(step.uses)
            views = filter(None, (self.buffers[buffer] for buffer in live - inputs))
            peak = max(peak, sum(view.numel * view.dtype.itemsize for view in views))
            live.difference_update(unused)
        return peak


def _long_sequence(steps: list[Step]) -> int | None:
    results = [step.result for step in steps if isinstance(step, FusedLinear)]
    longest = max(results, key=lambda view: view.rows, default=None)
    return max(longest.shape[:-1]) if longest and chunking.is_long(longest.rows) else None


class Plan:
    """The steps that do a recorded block's work. `structure` is equal for plans that differ only in sizes."""

    def __init__(self, graph: Graph) -> None:
        rewrite = run_passes(graph)
        self.graph, self._steps, self._counts = graph, rewrite.steps, count(rewrite)
        self.whole = Schedule(graph, self._steps, rewrite.buffers)
        self.structure: tuple = (graph.device, tuple((type(step), step.label) for step, _ in self.whole.steps))
        self.changed_slots = [slot for _, slot in graph.changed_inputs]
        self._failures = Failures()
        self.tokens = _long_sequence(self._steps)
        """The length of its longest sequence, if it has enough rows to be run in chunks."""

    @property
    def counts(self) -> Counts:
        """As it last ran."""
        failed = sum(isinstance(step, Pass) and step.fell_back for step in self._steps)
        return self._counts._replace(passes=self._counts.passes - failed, failed=failed)

    @functools.cached_property
    def chunked(self) -> Schedule:
        """The same work in less memory."""
        buffers = list(self.whole.buffers)
        visible = {buffer for buffer, _ in self.graph.inputs} | {view.buffer for view in views_in(self.graph.result)}
        return Schedule(self.graph, chunking.in_chunks(self._steps, buffers, visible), buffers)

    def _chunked_if_possible(self) -> Schedule:
        """A fault of ours, on a graph that we have not met, must cost only memory."""
        warning = "a block runs whole although VRAM is short, because it cannot be cut"
        return self._failures.attempt("chunks", lambda: self.chunked, lambda: self.whole, warning)

    def needs_chunks(self) -> bool:
        """It follows the memory that is free now. That changes no bit, except in layers that a library's GEMM runs."""
        return self.tokens is not None and chunking.is_short_of_memory(self.graph.device, self.whole.peak_bytes)

    def shares_memory(self, values: Sequence[Any]) -> bool:
        """Whether an argument that the block writes to shares its storage with another, which no plan expects."""
        if not self.changed_slots:
            return False
        storages = [values[slot].untyped_storage().data_ptr() for _, slot in self.graph.inputs]
        written = (values[slot] for slot in self.changed_slots)
        return any(x.numel() and storages.count(x.untyped_storage().data_ptr()) > 1 for x in written)

    def precompile(self, host: Host, modules: Sequence[nn.Module]) -> None:
        """Start compiling the plan's kernels, all at once, so that its first run does not wait for each in turn."""
        device = self.graph.device
        if not runs_triton(device):
            return
        buffers = [view and placeholder(view.shape, view.stride, view.dtype, device) for view in self.whole.buffers]
        frame = Frame(host, modules, {}, (), buffers)
        with precompiling():
            for step in self._steps:
                if isinstance(step, FusedLinear):
                    step.precompile(frame)
                for x, work, out in map(frame.bind, step.segments if isinstance(step, Pass) else ()):
                    kernel_for(triton_ops(), work)(x, work, out)

    def run(self, host: Host, modules: Sequence[nn.Module], smoothing: dict[int, int], values: Sequence[Any]) -> Any:
        schedule = self._chunked_if_possible() if self.needs_chunks() else self.whole
        return schedule.run(host, modules, smoothing, values)
