"""Running the token-wise parts of a plan a few thousand rows at a time, so that their temporaries stay small.

Neighboring steps on the same tokens form a run, which is repeated for each chunk of rows. A buffer that only one run
uses, such as an MLP's hidden layer, is then never whole. Our kernels give a row the same bits however many there are.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ...system.vram import vram
from ..graph import View
from .attention_by_heads import lean_attention
from .kept_layers import Keep, KeptLinear
from .linear_step import FusedLinear
from .row_ranges import Access, accesses, linear_on, pass_on, token_count
from .steps import Attend, Fetch, Pass, Recorded, Step

CHUNK_ROWS = 3072
FEWEST_CHUNKS = 5
_HEADROOM = 2  # for the kernels' own temporaries, and for fragmentation


def is_long(rows: int | None) -> bool:
    """Whether so many tokens are worth cutting into chunks."""
    return rows is not None and rows >= FEWEST_CHUNKS * CHUNK_ROWS


def is_short_of_memory(device: torch.device, needed: int) -> bool:
    """Whether `needed` bytes of activations would not fit, or would push weights out of VRAM."""
    return device.type == "cuda" and _HEADROOM * needed > vram(device).free


def _written(step: Step) -> set[int]:
    """The buffers that a step may write."""
    if type(step) in (FusedLinear, Pass):
        return {access.view.buffer for access in accesses(step) if access.is_write}
    if type(step) is Recorded:
        return {view.buffer for view in step.op.written}
    return set(step.creates if type(step) in (Fetch, Attend) else step.uses)


class _Run:
    """Steps on the same rows, in which each row depends on nothing that another row writes."""

    def __init__(self, rows: int, buffers: list[Any]) -> None:
        self.rows, self.buffers = rows, buffers
        self.steps: list[Any] = []
        self._accesses: list[Access] = []
        self.written: set[int] = set()

    def join(self, step: Step) -> bool:
        """Add a step, if that is safe."""
        if token_count(step, self.buffers) != self.rows:
            return False
        together, written = [*self._accesses, *accesses(step)], self.written | _written(step)
        changing = (access for access in together if access.view.buffer in written)
        if not all(access.stays_in_its_rows(self.buffers[access.view.buffer], self.rows) for access in changing):
            return False
        self.steps.append(step)
        self._accesses, self.written = together, written
        return True

    def can_follow(self, step: Step) -> bool:
        """Whether a later step, such as fetching a norm's weight, is small and can run first."""
        written, used = _written(step), {access.view.buffer for access in self._accesses}
        is_small = not any(self.buffers[buffer] and is_long(self.buffers[buffer].rows) for buffer in written)
        return is_small and written.isdisjoint(used) and self.written.isdisjoint(step.uses)

    def _chunks(self) -> Iterator[range]:
        """No cut leaves a GEMM a few rows of a segment: those would go to another kernel, which rounds differently."""
        linears = (step for step in self.steps if isinstance(step, FusedLinear))
        edges = {edge for step in linears for rows, _ in step.outputs for edge in (rows.start, rows.stop)}
        margin, cuts = CHUNK_ROWS // 12, [0]
        while (cut := cuts[-1] + CHUNK_ROWS) < self.rows:
            while any(abs(cut - edge) < margin for edge in edges):
                cut += margin
            if cut > self.rows - CHUNK_ROWS // 3:
                break
            cuts.append(cut)
        return itertools.starmap(range, itertools.pairwise([*cuts, self.rows]))

    def _chunk(self, rows: range, temporaries: set[int], kept: dict[Step, Keep]) -> Iterator[Step]:
        moved: dict[int, int] = {}

        def new_buffer(old: int) -> int:
            if old not in moved:
                moved[old], whole = len(self.buffers), self.buffers[old]
                self.buffers.append(
                    whole and View.dense(moved[old], (len(rows), whole.numel // self.rows), whole.dtype)
                )
            return moved[old]

        def relocate(view: View) -> View:
            if view.buffer not in temporaries:
                return view
            skipped = rows.start * (self.buffers[view.buffer].numel // self.rows)
            return View(new_buffer(view.buffer), view.shape, view.stride, view.offset - skipped, view.dtype)

        for step in self.steps:
            piece = pass_on(step, rows, relocate) if isinstance(step, Pass) else linear_on(step, rows, relocate)
            if isinstance(piece, FusedLinear):
                piece = KeptLinear(piece, kept[step].buffer)
                if step.shared is not None:
                    piece.share(new_buffer(step.shared))
            elif piece is not None:
                piece.original = step
            if piece is not None:
                yield piece

    def in_chunks(self, used_elsewhere: set[int]) -> list[Step]:
        temporaries = self.written - used_elsewhere
        kept: dict[Step, Keep] = {}
        for step in self.steps:
            if isinstance(step, FusedLinear):
                kept[step] = Keep(step, len(self.buffers))
                self.buffers.append(None)
        return [*kept.values(), *(step for rows in self._chunks() for step in self._chunk(rows, temporaries, kept))]


def _with_early_reductions(steps: list[Step], buffers: list[Any], visible: set[int]) -> list[Step]:
    """Move an operator that shrinks a buffer, such as a Linear for each head's gate, up to the step that writes it."""
    ordered: list[Step] = []
    for step in steps:
        position, read = len(ordered), set(step.uses).difference(step.creates)
        if type(step) is Recorded and not step.op.mutated and len(read) == 1 and read.isdisjoint(visible):
            source = read.pop()
            users = [index for index, earlier in enumerate(ordered) if source in earlier.uses]
            if users and sum(buffers[made].numel for made in step.creates) < buffers[source].numel:
                position = users[-1] + 1
        ordered.insert(position, step)
    return ordered


def _with_lean_attention(steps: list[Step], buffers: list[Any], visible: set[int]) -> Iterator[Step]:
    for index, step in enumerate(steps):
        if type(step) is not Attend:
            yield step
        elif is_long(step.out.shape[-2]):
            yield from lean_attention(step, buffers, visible.union(*(later.uses for later in steps[index + 1 :])))
        else:
            yield Attend(step.op, buffers)  # a step of its own, because it is told which buffers it uses last


def _in_runs(steps: Iterator[Step], buffers: list[Any]) -> Iterator[Step | _Run]:
    run = None
    for step in steps:
        if run is not None and run.join(step):
            continue
        if run is not None and not run.can_follow(step):
            yield run
            run = None
        rows = token_count(step, buffers)
        if run is None and rows is not None and is_long(rows) and (started := _Run(rows, buffers)).join(step):
            run = started
        else:
            yield step
    if run is not None:
        yield run


def in_chunks(steps: list[Step], buffers: list[Any], visible: set[int]) -> list[Step]:
    """Steps that do the same in less memory.

    `buffers` has a view for each buffer, or None for one that is no tensor, and new ones are appended to it.
    `visible` are the block's arguments and results.
    """
    steps = _with_early_reductions(steps, buffers, visible)
    parts, chunked = list(_in_runs(_with_lean_attention(steps, buffers, visible), buffers)), list[Step]()
    for part in parts:
        if isinstance(part, _Run):
            others = (other.steps if isinstance(other, _Run) else [other] for other in parts if other is not part)
            chunked += part.in_chunks(visible.union(*(step.uses for other in others for step in other)))
        else:
            chunked.append(part)
    return chunked
