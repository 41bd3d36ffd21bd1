"""Undoing what llama.cpp's converter does to Qwen3.5 (`Qwen3_5TextModel`, in its conversion/qwen.py).

It adds 1 to the norms, stores the decay as -exp(A_log), and drops the convolution's middle dimension. In the model, the
value heads of each key head are together. In the file come the first of every key head's, then the second, and so on.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..errors import OctavoError, quoted
from ..kernels.gguf_types import BLOCK_TYPES
from .gguf_contents import LANGUAGE_MODEL, Contents, hold_floats_in_16_bits, renamed
from .gguf_header import GgufHeader
from .header import AGAIN

_ROOT = "model.language_model."
_LINEAR_ATTENTION = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_NAMES = {
    **{theirs: ours.replace("model.", _ROOT) for theirs, ours in LANGUAGE_MODEL.items()},
    **{f"blk.#.{theirs}": f"{_ROOT}layers.#.linear_attn.{ours}" for theirs, ours in _LINEAR_ATTENTION.items()},
    "blk.#.post_attention_norm": f"{_ROOT}layers.#.post_attention_layernorm",
}


class _Heads(NamedTuple):
    """Of the linear attention."""

    keys: int
    values: int
    key_channels: int  # of all the heads
    value_channels: int

    @classmethod
    def of(cls, header: GgufHeader) -> "_Heads":
        names = ("group_count", "time_step_rank", "state_size", "inner_size")
        keys, values, key_width, value_channels = (header.fields[f"qwen35.ssm.{name}"] for name in names)
        if min(keys, values) <= 0 or values % keys or value_channels % values:
            raise ValueError(f"{values} value heads cannot share {keys} key heads and {value_channels} channels")
        return cls(keys, values, keys * key_width, value_channels)

    def spans(self) -> dict[str, tuple[int, int, int]]:
        """For each tensor that has the value heads: in which dimension, and where they start and end."""
        after_q_and_k = (0, 2 * self.key_channels, 2 * self.key_channels + self.value_channels)
        return {
            **dict.fromkeys(("in_proj_qkv.weight", "conv1d.weight"), after_q_and_k),
            **dict.fromkeys(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), (0, 0, self.values)),
            "in_proj_z.weight": (0, 0, self.value_channels),
            "out_proj.weight": (1, 0, self.value_channels),
        }

    def grouped(self, dim: int, start: int, tensor: Tensor) -> Tensor:
        """A copy with the value heads, which fill `dim` from `start` on, in the model's order."""
        result, length = tensor.clone(), tensor.shape[dim] - start
        heads = tensor.narrow(dim, start, length).unflatten(dim, (self.values // self.keys, self.keys, -1))
        result.narrow(dim, start, length).copy_(heads.transpose(dim, dim + 1).flatten(dim, dim + 2))
        return result


def _group_value_heads(contents: Contents, heads: _Heads) -> None:
    spans = heads.spans()
    for name, entry in contents.entries.items():
        if (span := spans.get(name.partition(".linear_attn.")[2])) is None:
            continue
        dim, start, end = span
        if entry.shape[dim] != end:
            raise ValueError(f"{quoted(name)} does not fit {heads.values} value heads")
        block = BLOCK_TYPES[entry.block_type].values if entry.block_type else 1
        if dim == 1 and heads.value_channels // heads.values % block:  # two heads share a block's scales
            contents.change(name, partial(heads.grouped, dim, start))
        else:
            contents.reordered[name] = partial(heads.grouped, dim, start)


def _log_of_decay(path: Path, name: str, decay: Tensor) -> Tensor:
    values = decay.neg().log()
    if not values.isfinite().all():
        raise OctavoError(f"{quoted(path)} has a decay for {quoted(name)} that is not a negative number. {AGAIN}")
    return values


def qwen35_contents(header: GgufHeader, path: Path) -> Contents:
    """Without the blocks that draft tokens for speculative decoding, which come after the model's own."""
    blocks, drafting = header.fields["qwen35.block_count"], header.fields.get("qwen35.nextn_predict_layers", 0)

    def is_drafting(name: str) -> bool:
        return name.startswith("blk.") and blocks - drafting <= int(name.split(".")[1]) < blocks

    own = (name for name in header.entries if not is_drafting(name))
    contents, heads = Contents({renamed(name, _NAMES, path): header.entries[name] for name in own}), _Heads.of(header)
    if heads.values != heads.keys:
        _group_value_heads(contents, heads)
    for name, entry in contents.entries.items():
        if name.endswith(".A_log"):
            contents.change(name, partial(_log_of_decay, path, name))
        elif name.endswith(".conv1d.weight"):
            contents.change(name, lambda values: values.unsqueeze(1))
            contents.entries[name] = entry._replace(shape=(entry.shape[0], 1, *entry.shape[1:]))
        elif name.endswith("norm.weight") and not name.endswith(".linear_attn.norm.weight"):
            contents.change(name, lambda values: values - 1)
    hold_floats_in_16_bits(contents, f"{_ROOT}embed_tokens.weight", f"{_ROOT}norm.weight")
    return contents
