"""The caches and CUDA graphs with which ComfyUI's language models generate text."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class HostCache(NamedTuple):
    """One block's cache, for one prompt. The tensors are [key heads, capacity, dim], and views of ComfyUI's."""

    keys: Tensor
    values: Tensor


def _is_fixed(entry: Any) -> bool:
    """ComfyUI's cache for CUDA graphs, which counts its tokens on the GPU too (0.33). Its subclasses differ."""
    return type(entry) is getattr(importlib.import_module("comfy.text_encoders.llama"), "FixedKV", None)


def cached_tokens(entries: Sequence[Any]) -> int:
    """How many tokens the blocks' caches hold; 0 if they are of an unknown kind. The first kind is a tuple (0.30)."""
    first = entries[0] if entries else None
    if type(first) is tuple and len(first) == 3:
        return first[2]
    return first.index if first is not None and _is_fixed(first) else 0


def cache_of(entry: Any) -> HostCache:
    if _is_fixed(entry):
        return HostCache(entry.key[0].transpose(0, 1), entry.value[0].transpose(0, 1))
    return HostCache(entry[0][0], entry[1][0])


def advanced(entries: Sequence[Any]) -> list[Any]:
    """The caches with one more token. `catch_up` must follow before ComfyUI reads them."""
    if not _is_fixed(entries[0]):
        return [(keys, values, count + 1) for keys, values, count in entries]
    for entry in entries:
        entry.advance(1)
    return list(entries)


def catch_up(entries: Sequence[Any]) -> None:
    """Bring the counts on the GPU up to date."""
    for entry in filter(_is_fixed, entries):
        entry.seqlen.fill_(entry.index)


def allows_cuda_graphs() -> bool:
    """There is a flag against them (0.33)."""
    return not getattr(importlib.import_module("comfy.cli_args").args, "disable_cuda_graphs", False)


@contextlib.contextmanager
def without_its_graphs(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, ComfyUI calls these blocks. It captures and replays only those that have `_v_block` (0.33)."""
    hidden = [(vars(layer), vars(layer).pop("_v_block")) for layer in layers if "_v_block" in vars(layer)]
    try:
        yield
    finally:
        for state, block in hidden:
            state["_v_block"] = block
