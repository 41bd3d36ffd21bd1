"""A text encoder that llama.cpp converted, put back as ComfyUI expects it: names, rows, tokenizer, vision tower."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import OctavoError, quoted
from .gguf_header import GgufHeader
from .header import Entry

Read = Callable[[Entry], Tensor]

# Each table maps a module's name in the file, in which # is a block's number, to its name in the model.
_T5 = {
    "token_embd": "shared",
    "enc.output_norm": "encoder.final_layer_norm",
    **{f"enc.blk.#.attn_{part}": f"encoder.block.#.layer.0.SelfAttention.{part}" for part in "qkvo"},
    "enc.blk.#.attn_rel_b": "encoder.block.#.layer.0.SelfAttention.relative_attention_bias",
    "enc.blk.#.attn_norm": "encoder.block.#.layer.0.layer_norm",
    "enc.blk.#.ffn_norm": "encoder.block.#.layer.1.layer_norm",
    "enc.blk.#.ffn_gate": "encoder.block.#.layer.1.DenseReluDense.wi_0",
    "enc.blk.#.ffn_up": "encoder.block.#.layer.1.DenseReluDense.wi_1",
    "enc.blk.#.ffn_down": "encoder.block.#.layer.1.DenseReluDense.wo",
}
_UNGATED_T5 = _T5 | {"enc.blk.#.ffn_up": "encoder.block.#.layer.1.DenseReluDense.wi"}
_LANGUAGE_MODEL = {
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
_TOWER = {
    "v.patch_embd": "patch_embed.proj",
    "v.blk.#.ln1": "blocks.#.norm1",
    "v.blk.#.ln2": "blocks.#.norm2",
    "v.blk.#.attn_qkv": "blocks.#.attn.qkv",
    "v.blk.#.attn_out": "blocks.#.attn.proj",
}
_QWEN2_TOWER = _TOWER | {
    **{f"v.blk.#.ffn_{part}": f"blocks.#.mlp.{part}_proj" for part in ("gate", "up", "down")},
    "v.post_ln": "merger.ln_q",
    "mm.#": "merger.mlp.#",
}
_QWEN3_TOWER = _TOWER | {
    "v.position_embd": "pos_embed",
    "v.blk.#.ffn_up": "blocks.#.mlp.linear_fc1",
    "v.blk.#.ffn_down": "blocks.#.mlp.linear_fc2",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_NOT_OF_THE_ENCODER = ("dec.", "rope_freqs.")  # T5's decoder, and a table that ComfyUI computes
_ARCHITECTURES = ("t5", "t5encoder", "llama", "qwen2", "qwen2vl", "qwen3", "qwen3vl")
_MISTRAL_WIDTH = 5120  # by which ComfyUI knows it
_QWEN3_VL_32B_WIDTH = 5120

PROJECTORS = {"qwen2vl": "qwen2.5vl_merger", "qwen3vl": "qwen3vl_merger"}
"""For each architecture that has a vision tower, the projector type of the `mmproj` file that holds it."""


@dataclass
class Contents:
    """A file's tensors under the model's own names."""

    entries: dict[str, Entry]
    made: dict[str, Callable[[Read], Tensor]] = field(default_factory=dict)
    """How to make the entries that the file does not hold as they are."""
    interleaved_heads: dict[str, int] = field(default_factory=dict)
    """The number of heads of each tensor in which llama.cpp has interleaved the two halves of a head's rows."""


def is_language_model(header: GgufHeader) -> bool:
    """Whether it has llama.cpp's names. Diffusion models keep their own."""
    return "token_embd.weight" in header.entries


def _renamed(name: str, table: Mapping[str, str], path: Path) -> str:
    module, _, part = name.rpartition(".")
    number = re.search(r"(?<=\.)\d+", module)
    if module in table:
        return f"{table[module]}.{part}"
    if number and (pattern := table.get(module.replace(f".{number[0]}", ".#", 1))):
        return f"{pattern.replace('#', number[0])}.{part}"
    raise OctavoError(
        f"{quoted(path)} has a tensor {quoted(name)} whose meaning is unknown. Get a safetensors file of the encoder."
    )


def _sentencepiece_model(fields: Mapping[str, Any]) -> Tensor:
    """The bytes of the unigram model that the file's vocabulary was taken from."""
    from sentencepiece import sentencepiece_model_pb2

    tokenizer = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    for text, score, kind in zip(tokenizer["tokens"], tokenizer["scores"], tokenizer["token_type"], strict=True):
        model.pieces.add(piece=text.decode(), score=score, type=kind)  # llama.cpp's types have the same numbers
    model.trainer_spec.byte_fallback = any(piece.type == piece.BYTE for piece in model.pieces)
    model.normalizer_spec.add_dummy_prefix = tokenizer["add_space_prefix"]
    model.normalizer_spec.remove_extra_whitespaces = tokenizer["remove_extra_whitespaces"]
    model.normalizer_spec.precompiled_charsmap = bytes(byte & 255 for byte in tokenizer.get("precompiled_charsmap", ()))
    return torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)


def _hold_floats_in_16_bits(contents: Contents, table: str, final_norm: str) -> None:
    """ComfyUI holds all float weights in the final norm's dtype, which llama.cpp widens to float32."""
    for name in (table, "lm_head.weight"):
        if name in contents.entries and contents.entries[name].block_type:
            contents.entries[name] = contents.entries[name]._replace(dtype=torch.float16)
    if (norm := contents.entries.get(final_norm)) is not None:
        dtype = contents.entries[table].dtype
        contents.entries[final_norm] = norm._replace(dtype=dtype)
        contents.made[final_norm] = lambda read: read(norm).to(dtype)


def _t5(header: GgufHeader, path: Path) -> Contents:
    table = _T5 if "enc.blk.0.ffn_gate.weight" in header.entries else _UNGATED_T5
    own = (name for name in header.entries if not name.startswith((*_NOT_OF_THE_ENCODER, "output.")))
    contents = Contents({_renamed(name, table, path): header.entries[name] for name in own})
    _hold_floats_in_16_bits(contents, "shared.weight", "encoder.final_layer_norm.weight")
    if "enc.blk.1.attn_rel_b.weight" in header.entries:  # UMT5, for which ComfyUI has no tokenizer of its own
        model = _sentencepiece_model(header.fields)
        contents.entries["spiece_model"] = Entry(path, model.dtype, tuple(model.shape), start=0)
        contents.made["spiece_model"] = lambda _: model.clone()
    return contents


def _language_model(header: GgufHeader, architecture: str, path: Path) -> Contents:
    own = (name for name in header.entries if not name.startswith(_NOT_OF_THE_ENCODER))
    contents = Contents({_renamed(name, _LANGUAGE_MODEL, path): header.entries[name] for name in own})
    _hold_floats_in_16_bits(contents, "model.embed_tokens.weight", "model.norm.weight")
    if architecture == "llama":
        queries = header.fields["llama.attention.head_count"]
        heads = {"q_proj": queries, "k_proj": header.fields.get("llama.attention.head_count_kv", queries)}
        for name, entry in contents.entries.items():
            if (count := heads.get(name.split(".")[-2])) is not None:
                if count <= 0 or entry.shape[0] % (2 * count):
                    raise ValueError(f"{quoted(name)} cannot have {count} heads")
                contents.interleaved_heads[name] = count
    return contents


def encoder_contents(header: GgufHeader, path: Path) -> Contents:
    """Of a file that `is_language_model`."""
    architecture = header.fields.get("general.architecture")
    is_mistral = architecture == "llama" and header.entries["token_embd.weight"].shape[-1:] == (_MISTRAL_WIDTH,)
    if architecture not in _ARCHITECTURES or is_mistral:
        raise OctavoError(
            f"{quoted(path)} is a {'Mistral' if is_mistral else quoted(architecture)} model. From GGUF, Octavo reads "
            "the T5, UMT5, Llama and Qwen text encoders. Get a safetensors file of this one."
        )
    return _t5(header, path) if architecture.startswith("t5") else _language_model(header, architecture, path)


def is_tower_of(tower: GgufHeader, encoder: GgufHeader) -> bool:
    """Whether an `mmproj` file fits an encoder. Qwen3.5's differs from Qwen3-VL's only by having no DeepStack."""
    architecture, width = encoder.fields["general.architecture"], encoder.entries["token_embd.weight"].shape[-1]
    kind = tower.fields.get("clip.projector_type"), tower.fields.get("clip.vision.projection_dim")
    has_deepstack = any(name.startswith("v.deepstack.") for name in tower.entries)
    return kind == (PROJECTORS[architecture], width) and has_deepstack == (architecture == "qwen3vl")


def _joined(contents: Contents, name: str, pieces: list[Entry], join: Callable[[list[Tensor]], Tensor]) -> None:
    like = join([torch.empty(piece.shape, dtype=piece.dtype, device="meta") for piece in pieces])
    contents.entries[name] = Entry(pieces[0].path, like.dtype, tuple(like.shape), start=0)
    contents.made[name] = lambda read: join([read(piece) for piece in pieces])


def add_vision_tower(contents: Contents, architecture: str, tower: GgufHeader, path: Path) -> None:
    """Add the tensors of the `mmproj` file at `path`."""
    table, prefix = (_QWEN2_TOWER, "visual.") if architecture == "qwen2vl" else (_QWEN3_TOWER, "model.visual.")
    if contents.entries["model.embed_tokens.weight"].shape[-1] == _QWEN3_VL_32B_WIDTH:
        prefix = "visual."  # by which ComfyUI knows MiniMax H3's encoder
    # The file numbers a DeepStack merger by the block that feeds it, and the model by its place among them.
    blocks = sorted({int(name.split(".")[2]) for name in tower.entries if name.startswith("v.deepstack.")})
    for index, block in enumerate(blocks):
        parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        table = table | {f"v.deepstack.{block}.{a}": f"deepstack_merger_list.{index}.{b}" for a, b in parts.items()}
    for name, entry in tower.entries.items():
        if name == "v.patch_embd.weight":  # a 3-D convolution, stored as one 2-D convolution for each frame
            frames = [entry, tower.entries[f"{name}.1"]]
            _joined(contents, prefix + _renamed(name, table, path), frames, lambda pieces: torch.stack(pieces, 2))
        elif ".attn_q." in name:
            pieces = [tower.entries[name.replace(".attn_q.", f".attn_{part}.")] for part in "qkv"]
            _joined(contents, prefix + _renamed(name.replace(".attn_q.", ".attn_qkv."), table, path), pieces, torch.cat)
        elif not (name == "v.patch_embd.weight.1" or ".attn_k." in name or ".attn_v." in name):
            contents.entries[prefix + _renamed(name, table, path)] = entry
