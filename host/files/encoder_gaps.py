"""Weights that a text encoder has and its file lacks. ComfyUI would run on whatever their memory held.

Many good files lack some: a vision tower, or last blocks whose output no model reads. So a missing layer is an error
only when a prompt reaches it.
"""

import re
from typing import Any, NoReturn

import torch
from torch import nn

from ...checkpoint.reader import TensorFile
from ...errors import quoted, warn_once
from ..model.linear import is_stock_linear
from .fit import modules_around

_BLOCK = re.compile(r"(.+?)\.(\d+)\.")
_OPTIONAL = re.compile(r"(^|\.)(logit_scale|text_projection\.weight)$")  # ComfyUI expects files without these
_TABLE = re.compile(r"\.(embed_tokens|shared)\.weight$")
_REMEDY = "Check the type, or get a complete file of the text encoder."


def _last_blocks(filled: set[str]) -> dict[str, int]:
    """The number of the last block that the file has of each stack."""
    last: dict[str, int] = {}
    for block in filter(None, map(_BLOCK.match, filled)):
        last[block[1]] = max(last.get(block[1], 0), int(block[2]))
    return last


def _after_the_last_block(filled: set[str], missing: set[str]) -> set[str]:
    last, blocks = _last_blocks(filled), filter(None, map(_BLOCK.match, missing))
    return {block.string for block in blocks if block[1] in last and int(block[2]) > last[block[1]]}


def holes(filled: set[str], missing: set[str]) -> set[str]:
    """The missing parameters that no good file lacks: a token table, and those of a block or layer that is there."""
    last, modules = _last_blocks(filled), {name.rpartition(".")[0] for name in filled}
    blocks = filter(None, map(_BLOCK.match, missing))
    found = {block.string for block in blocks if int(block[2]) <= last.get(block[1], -1)}
    present = modules_around(filled)
    found |= {name for name in missing if name.rpartition(".")[0] in modules}
    found |= {name for name in missing if _TABLE.search(name) and name.rsplit(".", 2)[0] in present}
    return {name for name in found if not _OPTIONAL.search(name)}


def _fill_with_zeros(module: Any, part: str) -> None:
    if is_stock_linear(module) and part == "weight":
        zeros = torch.zeros(module.out_features, module.in_features, dtype=torch.float16)
    else:
        zeros = torch.zeros_like(getattr(module, part), device="cpu")
    setattr(module, part, nn.Parameter(zeros, requires_grad=False))


def refuse_to_run(module: nn.Module, error: Exception) -> None:
    """Have a module raise this error whenever it is called."""
    kind, message = type(error), str(error)  # a raised error would keep its frames, and their tensors, in memory

    def refuse(*_: object) -> NoReturn:
        raise kind(message)

    module.register_forward_pre_hook(refuse)


def close_gaps(encoder: nn.Module, filled: set[str], missing: set[str], file: TensorFile) -> None:
    """Warn of what is missing. Blocks cut from the end pass their input on, and other layers refuse to run."""
    optional, cut_off = set(filter(_OPTIONAL.search, missing)), _after_the_last_block(filled, missing)
    present = modules_around(filled)
    for parameter in sorted(missing):
        name, _, part = parameter.rpartition(".")
        module = encoder.get_submodule(name)
        if parameter in optional or parameter in cut_off:
            if part != "logit_scale":  # which has a default
                _fill_with_zeros(module, part)
            continue
        users = [name]
        if isinstance(module, nn.Embedding) and name.rpartition(".")[0] in present:
            users += modules_around([name])  # a table may be read without a call, as CLIP's positions are
        error = file.error_for(parameter, "is missing, and this prompt needs it", _REMEDY)
        for user in users:
            refuse_to_run(encoder.get_submodule(user), error)
    if lacking := missing - optional:
        warn_once(
            f"{quoted(file.path.name)} lacks {len(lacking)} of the text encoder's tensors, such as "
            f"{quoted(min(lacking))}. That is harmless only if your workflow does not use that part."
        )
