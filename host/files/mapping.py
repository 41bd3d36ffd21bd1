"""Serving the layers that need no conversion from their file, as ComfyUI's own loaders do.

The tensors come from ComfyUI's reader, because dynamic VRAM knows those: it streams them from the file, and keeps no
other copy. A GGUF's blocks are marked as that reader marks its tensors. Octavo's reader still checks the file
first, and reads all that is converted.
"""

import mmap
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import comfy.memory_management
import comfy.utils
import torch
from torch import Tensor

from ...checkpoint.gguf_file import GgufFile
from ...checkpoint.header import Entry
from ...checkpoint.joined import Joined
from ...checkpoint.pipeline import Action, LayerJob
from ...checkpoint.reader import TensorFile
from ...errors import first_line, quoted, warn_once
from .. import compat

_AS_STORED = (Action.COPY, Action.KEEP, Action.HAND_OVER)


def is_safetensors(path: str | Path) -> bool:
    """Whether ComfyUI goes by this name to read a file as safetensors. It would unpickle any other."""
    return str(path).lower().endswith((".safetensors", ".sft"))


def _map_ranges(path: Path, entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    """For a file that ComfyUI cannot parse. Each entry is int8."""
    if comfy.memory_management.aimdo_enabled:
        read = compat.dynamic_vram_map(path)
    else:
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

        def read(start: int, size: int) -> Tensor:
            return torch.frombuffer(pages, dtype=torch.int8, count=size, offset=start)

    return {name: read(entry.start, entry.nbytes).view(entry.shape) for name, entry in entries.items()}


def _map_file(file: TensorFile, path: Path) -> dict[str, Tensor]:
    """Nothing for a safetensors file that only Octavo's reader takes."""
    try:
        if isinstance(file, GgufFile):
            return _map_ranges(path, {name: entry for name, entry in file.mappable().items() if entry.path == path})
        return comfy.utils.load_torch_file(str(path), safe_load=True) if is_safetensors(path) else {}
    except Exception as error:  # the safetensors library has an error type of its own
        warn_once(f"ComfyUI cannot map {quoted(path.name)}, so it is copied into RAM ({first_line(error)}).")
        return {}


def _is_worth_mapping(steps: Collection[LayerJob]) -> bool:
    """A map covers the whole file, which Windows then locks and may charge against the page file."""
    kept = sum(
        step.stored.nbytes for step in steps if step.action in _AS_STORED and not isinstance(step.stored, Joined)
    )
    return 2 * kept > sum(step.stored.nbytes for step in steps)


def mapping(file: TensorFile, steps: Collection[LayerJob]) -> AbstractContextManager[None]:
    """Inside it, the steps that keep a weight as it is stored take it from a map, if most of the file is so kept."""
    host_copies = comfy.utils.DISABLE_MMAP and not comfy.memory_management.aimdo_enabled  # --disable-mmap
    if host_copies or not _is_worth_mapping(steps):
        return nullcontext()
    return file.mapping(partial(_map_file, file))
