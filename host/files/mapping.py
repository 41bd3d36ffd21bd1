"""Serving the layers that need no conversion from their file, as ComfyUI's own loaders do.

The tensors come from ComfyUI's reader, because dynamic VRAM knows those: it streams them from the file, and keeps no
other copy. Octavo's reader still checks the file first, and reads all that is converted.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import comfy.memory_management
import comfy.utils
from torch import Tensor

from ...checkpoint.gguf_file import GgufFile
from ...checkpoint.joined import Joined
from ...checkpoint.pipeline import Action, LayerJob
from ...checkpoint.reader import TensorFile
from ...errors import first_line, quoted, warn_once

_AS_STORED = (Action.COPY, Action.KEEP, Action.HAND_OVER)


def is_safetensors(path: str | Path) -> bool:
    """Whether ComfyUI goes by this name to read a file as safetensors. It would unpickle any other."""
    return str(path).lower().endswith((".safetensors", ".sft"))


def _map_file(path: Path) -> dict[str, Tensor]:
    """Nothing for a file that only Octavo's reader takes."""
    if not is_safetensors(path):
        return {}
    try:
        return comfy.utils.load_torch_file(str(path), safe_load=True)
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
    if host_copies or isinstance(file, GgufFile) or not _is_worth_mapping(steps):
        return nullcontext()
    return file.mapping(_map_file)
