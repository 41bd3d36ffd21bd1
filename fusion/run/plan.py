"""A rewritten graph, ready to replay: its steps in order, and when each buffer is allocated and freed."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ...fallback import Failures
from ...kernels.operands import HeadOps
from ...runtime.compile_queue import placeholder, precompiling
from ...runtime.dispatch import FEW_ROWS
from ...system.availability import runs_triton, triton_ops
from ...units import counted
from ..graph import Attention, Graph, Linear, Parameter, views_in
from ..host import Host
from ..passes.choice import Replacement
from ..passes.rewrite import Rewriter
from . import chunking
from .launch_group import in_groups
from .linear_step import FusedLinear
from .steps import Allocate, Attend, Frame, Pass, Step, getter


class Counts(NamedTuple):
    """What a plan fuses. Work on a few rows, such as a block's modulation, is not counted."""

    prologues: int
    possible_prologues: int  # quantized Linears whose input the block computes only for them
    epilogues: int
    passes: int
    left: int  # torch operators on large tensors
    patched: int = 0  # quantized Linears that run their own `forward`
    failed: int = 0  # passes whose kernel failed

    def __str__(self) -> str:
        parts = {
            f"{self.prologues} of {counted(self.possible_prologues, 'prologue')}": self.possible_prologues,
            counted(self.epilogues, "epilogue"): self.epilogues,
            counted(self.passes, "other pass", "other passes"): self.passes,
            f"{counted(self.left, 'operator')} left to torch": self.left,
            f"{counted(self.patched, 'Linear')} unfused under a patch": self.patched,
            f"{counted(self.failed, 'pass', 'passes')} in torch after a kernel failed": self.failed,
        }
        return ", ".join(text for text, count in parts.items() if count) or "nothing to merge"


def _prologue_source(rewriter: Rewriter, time: int, by_torch: set[int]) -> int | None:
    """The operator that computes a Linear's input, unless that input is a residual stream, which is stored anyway."""
    flow, x = rewriter.flow, rewriter.graph.ops[time].args[0]
    writers = [writer for writer in flow.writers_of(x.buffer) if writer < time and writer in by_torch]
    if not writers or any(flow.is_stream(write) for write in flow.writes[max(writers)]):
        return None
    return max(writers)


def _count(rewriter: Rewriter, choices: dict[int, Replacement]) -> Counts:
    ops = rewriter.graph.ops
    large = {time for time, op in enumerate(ops) if any(view.rows > FEW_ROWS for view in op.written)}
    by_torch = {time for time in large if not isinstance(ops[time].target, Linear | Attention | Parameter)}
    by_linear = {choice.linear: choice for choice in choices.values() if choice.linear in large}
    possible = fused = 0
    for time in large.intersection([*choices, *by_linear]):
        is_quantized = isinstance(ops[time].target, Linear) and ops[time].target.quantized
        if is_quantized and (source := _prologue_source(rewriter, time, by_torch)) is not None:
            possible += 1
            fused += time in by_linear and source in by_linear[time].absorbed
    epilogues = len({choice.linear for time, choice in choices.items() if choice.linear in large - {time}})
    passes = sum(isinstance(step, Pass) for choice in choices.values() for step in choice.steps)
    left = sum(not choices[time].absorbed for time in by_torch & choices.keys())
    patched = sum(isinstance(ops[time].target, Linear) and ops[time].target.is_patched for time in large)
    return Counts(fused, possible, epilogues, passes, left, patched)


def _join_linears(graph: Graph, choices: dict[int, Replacement]) -> list[tuple[Step, int | None]]:
    """The steps in order, each with the time of its Linear. Adjacent segments of one Linear share one step."""
    steps: list[tuple[Any, int | None]] = []
    for choice in choices.values():
        step: Any = choice.steps[0]
        if choice.linear is not None and steps and steps[-1][1] == choice.linear:
            first = steps.pop()[0]
            step = FusedLinear(first.part, first.inputs, first.outputs + step.outputs, first.result, graph.device)
        steps += [(each, choice.linear) for each in (step, *choice.steps[1:])]
    return steps


def _share_inputs(rewriter: Rewriter, steps: list[tuple[Any, int | None]]) -> int:
    """Let Linears with the same input quantize it once. Returns the number of buffers that this adds."""
    siblings: dict[Hashable, list[FusedLinear]] = defaultdict(list)
    for step, time in steps:
        if time is not None:
            x = rewriter.graph.ops[time].args[0]
            version = sum(writer < time for writer in rewriter.flow.writers_of(x.buffer))
            siblings[x, version].append(step)
    groups = [group for group in siblings.values() if len(group) > 1]
    for buffer, group in enumerate(groups, len(rewriter.buffers)):
        for step in group:
            step.share(buffer)
    return len(groups)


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


class Plan:
    """The steps that do a recorded block's work. `structure` is equal for plans that differ only in sizes."""

    def __init__(self, graph: Graph) -> None:
        rewriter = Rewriter(graph)
        choices = rewriter.choose()
        timed = _join_linears(graph, choices)
        self.graph, self._counts, self._failures = graph, _count(rewriter, choices), Failures()
        self._steps = [step for step, _ in timed]
        self.whole = Schedule(graph, self._steps, [*rewriter.buffers, *[None] * _share_inputs(rewriter, timed)])
        self.structure: Hashable = (graph.device, tuple(step.label for step, _ in self.whole.steps))
        self.changed_slots = [slot for _, slot in graph.changed_inputs]
        self._result = getter(graph.result, graph.buffers)
        rows = [step.result for step in self._steps if isinstance(step, FusedLinear)]
        longest = max(rows, key=lambda view: view.rows, default=None)
        self.tokens = max(longest.shape[:-1]) if longest and chunking.is_long(longest.rows) else None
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
                    (triton_ops().norm_rope if isinstance(work, HeadOps) else triton_ops().transform_rows)(x, work, out)

    def run(self, host: Host, modules: Sequence[nn.Module], smoothing: dict[int, int], values: Sequence[Any]) -> Any:
        """The block's result. Like the block, it may change its arguments in place."""
        schedule = self._chunked_if_possible() if self.needs_chunks() else self.whole
        buffers: list[Any] = [None] * len(schedule.buffers)
        for buffer, slot in self.graph.inputs:
            buffers[buffer] = values[slot]
        frame = Frame(host, modules, smoothing, values, buffers)
        for step, unused in schedule.grouped_steps:
            step(frame)
            for buffer in unused:
                buffers[buffer] = None
        return self._result(frame)
