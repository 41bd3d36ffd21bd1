"""Weights that a text encoder has and its file lacks. ComfyUI would run on whatever their memory held.

Many good files lack some: a vision tower, or last blocks whose output no model reads. So a missing layer is an error
only when a prompt reaches it.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from ...checkpoint.reader import TensorFile
from ...errors import quoted, warn_once
from ..model.linear import is_stock_linear
from .encoder_outline import EncoderOutline

_BLOCK = re.compile(r"(.+?)\.(\d+)\.")
_OPTIONAL = re.compile(r"(^|\.)(logit_scale|text_projection\.weight)$")  # ComfyUI expects files without these
_REMEDY = "Check the type, or get a complete file of the text encoder."


def _after_the_last_block(outline: EncoderOutline) -> set[str]:
    """The missing parameters of blocks that follow the last one that the file has of their stack."""
    last: dict[str, int] = {}
    for block in filter(None, map(_BLOCK.match, outline.filled)):
        last[block[1]] = max(last.get(block[1], 0), int(block[2]))
    blocks = filter(None, map(_BLOCK.match, outline.missing))
    return {block.string for block in blocks if block[1] in last and int(block[2]) > last[block[1]]}


def _fill_with_zeros(module: Any, part: str) -> None:
    if is_stock_linear(module) and part == "weight":
        zeros = torch.zeros(module.out_features, module.in_features, dtype=torch.float16)
    else:
        zeros = torch.zeros_like(getattr(module, part), device="cpu")
    setattr(module, part, nn.Parameter(zeros, requires_grad=False))


def _refusal(error: Exception) -> Callable[..., NoReturn]:
    kind, message = type(error), str(error)  # a raised error would keep its frames, and their tensors, in memory

    def refuse(*_: object) -> NoReturn:
        raise kind(message)

    return refuse


def close_gaps(encoder: nn.Module, outline: EncoderOutline, file: TensorFile) -> None:
    """Warn of what is missing. Blocks cut from the end pass their input on, and other layers refuse to run."""
    optional = set(filter(_OPTIONAL.search, outline.missing))
    cut_off = _after_the_last_block(outline)
    for parameter in sorted(outline.missing):
        name, _, part = parameter.rpartition(".")
        if part not in ("weight", "bias"):  # others may have a default
            continue
        module = encoder.get_submodule(name)
        if parameter in optional or parameter in cut_off:
            _fill_with_zeros(module, part)
        elif f"{name}.weight" in outline.filled:
            raise file.error_for(parameter, "is missing", _REMEDY)
        elif part == "weight":
            error = file.error_for(name, "is missing, and this prompt needs it", _REMEDY)
            module.register_forward_pre_hook(_refusal(error))
    if lacking := outline.missing - optional:
        warn_once(
            f"{quoted(file.path.name)} lacks {len(lacking)} of the text encoder's tensors, such as "
            f"{quoted(min(lacking))}. That is harmless only if your workflow does not use that part."
        )
