"""Weights that a text encoder has and its file lacks. ComfyUI would run on whatever their memory held.

Many good files lack some: a vision tower, or last blocks whose output no model reads. So a missing layer is an error
only when a prompt reaches it.
"""

import re
from typing import Any

import torch
from torch import nn

from ...checkpoint.reader import TensorFile
from ...errors import quoted, warn_once
from ...quant.blocks import position
from ..model.linear import is_stock_linear
from ..model.refusals import refuse_to_run
from .fit import modules_around

_OPTIONAL = re.compile(r"(^|\.)(logit_scale|text_projection\.weight)$")  # ComfyUI expects files without these
_ALWAYS_READ = ".encoder.block"  # T5's stack. Other encoders' last blocks may be cut off, since few models read them.
_TABLE = re.compile(r"\.(embed_tokens|shared)\.weight$")
_REMEDY = "Check the type, or get a complete file of the text encoder."


def _in_blocks(filled: set[str], missing: set[str]) -> tuple[set[str], set[str]]:
    """The missing parameters of each stack that the file has: those up to its last block, and those after it."""
    last = dict(sorted(filter(None, map(position, filled))))
    blocks = {name: block for name in missing if (block := position(name)) and block.stack in last}
    may_be_cut = {name: block for name, block in blocks.items() if not block.stack.endswith(_ALWAYS_READ)}
    after = {name for name, block in may_be_cut.items() if block.number > last[block.stack]}
    return blocks.keys() - after, after


def holes(filled: set[str], missing: set[str]) -> set[str]:
    """The missing parameters that no good file lacks: a token table, and those of a block or layer that is there."""
    found, _ = _in_blocks(filled, missing)
    modules = {name.rpartition(".")[0] for name in filled}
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


def _optional(encoder: nn.Module, missing: set[str]) -> set[str]:
    """A projection is needed where the model reads the pooled output through it: CLIP-G's, and HiDream's CLIP-L's."""
    is_hidream = hasattr(encoder, "clip_g") and hasattr(encoder, "llama")
    read = {f"clip_{size}.transformer.text_projection.weight" for size in ("gl" if is_hidream else "g")}
    return set(filter(_OPTIONAL.search, missing)) - read


def close_gaps(encoder: nn.Module, filled: set[str], missing: set[str], file: TensorFile) -> None:
    """Warn of what is missing. Blocks cut from the end pass their input on, and other layers refuse to run."""
    _, cut_off = _in_blocks(filled, missing)
    optional, present = _optional(encoder, missing), modules_around(filled)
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
