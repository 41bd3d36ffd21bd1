"""Which file a LoRA came from. ComfyUI's patches do not say, so the workflow's LoRA files are searched for it."""

from collections.abc import Iterable
from typing import Any

import comfy.utils
import folder_paths
import torch
from torch import Tensor

from ..workflow import input_texts


def _holds(name: str, wanted: list[Tensor]) -> bool:
    try:
        found = comfy.utils.load_torch_file(folder_paths.get_full_path_or_raise("loras", name), safe_load=True)
    except Exception:  # a node may name a file that it never opens, and that must not hide the error being explained
        return False
    held = [tensor for tensor in found.values() if isinstance(tensor, Tensor)]
    return all(any(one.dtype == other.dtype and torch.equal(one.cpu(), other) for other in held) for one in wanted)


def lora_file(weights: Iterable[Any]) -> str | None:
    """The name in the LoRA loaders' list of the file that holds an adapter's weights. It reads files: it is slow."""
    wanted = [tensor for tensor in weights if isinstance(tensor, Tensor)]
    names = sorted(input_texts().intersection(folder_paths.get_filename_list("loras")))
    return next((name for name in names if _holds(name, wanted)), None)
