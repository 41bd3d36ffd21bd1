"""A GGUF file's tensors under the model's own names, and the steps that all of llama.cpp's encoders need."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..errors import OctavoError, quoted
from .header import Entry

Read = Callable[[Entry], Tensor]

LANGUAGE_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **{f"blk.#.attn_{part}": f"model.layers.#.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.#.attn_{part}_norm": f"model.layers.#.self_attn.{part}_norm" for part in "qk"},
    **{f"blk.#.ffn_{part}": f"model.layers.#.mlp.{part}_proj" for part in ("gate", "up", "down")},
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
}


@dataclass
class Contents:
    """A file's tensors under the model's own names."""

    entries: dict[str, Entry]
    made: dict[str, Callable[[Read], Tensor]] = field(default_factory=dict)
    """How to make the entries that the file does not hold as they are."""
    reordered: dict[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """How to undo llama.cpp's reordering of a tensor as it is stored: of its values, or of its blocks' bytes."""

    def change(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        """Have a tensor's values go through one more step when they are read."""
        entry = self.entries[name]
        make = self.made.get(name, lambda read: read(entry))
        self.made[name] = lambda read: change(make(read))


def renamed(name: str, table: Mapping[str, str], path: Path) -> str:
    """`table` maps a module's or a tensor's name in the file, in which # is a block's number, to that in the model."""
    module, _, part = name.rpartition(".")
    for known, rest in ((name, ""), (module, f".{part}")):
        number = re.search(r"(?<=\.)\d+", known)
        if known in table:
            return table[known] + rest
        if number and (pattern := table.get(known.replace(f".{number[0]}", ".#", 1))):
            return pattern.replace("#", number[0]) + rest
    raise OctavoError(
        f"{quoted(path)} has a tensor {quoted(name)} whose meaning is unknown. Get a safetensors file of the encoder."
    )


def hold_floats_in_16_bits(contents: Contents, table: str, final_norm: str) -> None:
    """ComfyUI holds all float weights in the final norm's dtype, which llama.cpp widens to float32."""
    for name in (table, "lm_head.weight"):
        if name in contents.entries and contents.entries[name].block_type:
            contents.entries[name] = contents.entries[name]._replace(dtype=torch.float16)
    if (norm := contents.entries.get(final_norm)) is not None:
        dtype = contents.entries[table].dtype
        contents.change(final_norm, lambda values: values.to(dtype))
        contents.entries[final_norm] = norm._replace(dtype=dtype)
