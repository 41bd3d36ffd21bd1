"""One token through all of a decoder's blocks: fixed tensors, the position among them, and one CUDA graph."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.allocation import lasting_allocations
from ...kernels.operands import KeyValueCache, Prologue
from ...runtime.joined import FixedCall, JoinedCalls
from ...system.availability import quantizer_ops
from ..compat import Residency, decoders
from .block import Block, Norm
from .check import require_same_block, require_same_result
from .modules import NotInVram, linears_of, read_block, read_norm, rope_matrices


def _run_norm(norm: Norm, x: Tensor) -> None:
    quantizer_ops(x.device).transform_rows(x, Prologue(norm.ops), x)


class TokenPass:
    """For one prompt's caches, and for as long as the weights stay in VRAM. Its methods raise `NotInVram` otherwise."""

    def __init__(self, decoder: Any, entries: Sequence[Any], x: Tensor) -> None:
        """`entries` are ComfyUI's caches, and x is like a token's embedding."""
        self._residency = Residency(linears_of(decoder.layers))
        self._pages: bytes | None = None
        with self._pinned():  # which fixes the memory that the weights are then fetched into
            blocks = [self._read(layer, decoder.config, x) for layer in decoder.layers]
        self._x = x.new_empty((1, x.shape[-1]))
        position = torch.zeros(2, dtype=torch.int32, device=x.device)
        self._place, self._rope_row = position
        pairs = zip(blocks, map(decoders.cache_of, entries), strict=True)
        self._caches = [KeyValueCache(*cache, position, block.window) for block, cache in pairs]
        self.capacity = min(cache.keys.shape[1] for cache in self._caches)
        if any(cache.keys.dtype != x.dtype for cache in self._caches):
            raise TypeError("the cache has another dtype than the tokens")

        tables = decoder.compute_freqs_cis(torch.arange(self.capacity, device=x.device)[None], x.device)
        ropes = {index: rope_matrices(tables, block) for index, block in {b.rope: b for b in blocks}.items()}
        self._blocks = []
        for block, cache in zip(blocks, self._caches, strict=True):
            before, after = block.tensors
            tensors = (self._x, cache.keys, cache.values, position, ropes[block.rope], *before, *after)
            run = functools.partial(block.run_token, self._x, cache, ropes[block.rope])
            self._blocks.append(FixedCall(("token", block.kind), tensors, run))
        self._last = []
        if norm := read_norm(decoder.norm, x.device):
            name = ("last norm", norm.offset, norm.eps)
            self._last.append(FixedCall(name, (self._x, norm.gain), functools.partial(_run_norm, norm, self._x)))
        self._calls = JoinedCalls(x.device, self._blocks + self._last, decoders.allows_cuda_graphs())

    @staticmethod
    def _read(layer: Any, config: Any, x: Tensor) -> Block:
        with contextlib.ExitStack() as held:
            return read_block(layer, config, x, held)

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[None]:
        with self._residency.pinned() as pages:
            self._pages = pages if self._pages is None else self._pages
            if pages is None or pages != self._pages:
                raise NotInVram
            yield

    @property
    def kind(self) -> frozenset[Any]:
        return frozenset(call.name for call in self._blocks + self._last)

    @property
    def is_replayed(self) -> bool:
        return self._calls.is_joined

    def _move_to(self, place: int, rope_row: int) -> None:
        self._place.fill_(place)
        self._rope_row.fill_(rope_row)

    def run(self, x: Tensor, place: int, rope_row: int) -> Tensor:
        """The decoder's result for a token. Its keys and values go to `place` in the caches."""
        with self._pinned():
            self._move_to(place, rope_row)
            self._x.copy_(x[0])
            # ComfyUI's planner expects the same allocations from every token, and the first runs have temporaries.
            with contextlib.nullcontext() if self.is_replayed else lasting_allocations():
                self._calls.run()
        return self._x[None].clone()

    def check(self, x: Tensor, place: int, rope_row: int, block_results: Sequence[Tensor], result: Tensor) -> None:
        """Compare with what ComfyUI has just made of the token x. Each block gets ComfyUI's input, so that errors do
        not add up. The caches keep ComfyUI's entries.
        """
        inputs = [x, *block_results]
        with self._pinned():
            self._move_to(place, rope_row)
            for call, cache, before, after in zip(self._blocks, self._caches, inputs, block_results, strict=False):
                entries = cache.keys[:, place], cache.values[:, place]
                theirs = torch.stack(entries)
                try:
                    self._x.copy_(before[0])
                    call.run()
                    require_same_block(before, self._x, after)
                    require_same_result(torch.stack(entries), theirs)
                finally:
                    for entry, original in zip(entries, theirs, strict=True):
                        entry.copy_(original)
            self._x.copy_(inputs[len(self._blocks)][0])
            for call in self._last:
                call.run()
            require_same_result(self._x, result)
