"""A text encoder that llama.cpp converted, put back as ComfyUI expects it: names, rows, tokenizer, vision tower."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import OctavoError, quoted
from .gguf_contents import LANGUAGE_MODEL, Contents, hold_floats_in_16_bits, renamed
from .gguf_header import GgufHeader
from .gguf_qwen35 import qwen35_contents
from .header import Entry

# The tables are for `renamed`.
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
_ARCHITECTURES = ("t5", "t5encoder", "llama", "qwen2", "qwen2vl", "qwen3", "qwen3vl", "qwen35")
_MISTRAL_WIDTH = 5120  # by which ComfyUI knows it
_QWEN3_VL_32B_WIDTH = 5120

PROJECTORS = {"qwen2vl": "qwen2.5vl_merger", "qwen3vl": "qwen3vl_merger", "qwen35": "qwen3vl_merger"}
"""For each architecture that has a vision tower, the projector type of the `mmproj` file that holds it."""


def is_language_model(header: GgufHeader) -> bool:
    """Whether it has llama.cpp's names. Diffusion models keep their own."""
    return "token_embd.weight" in header.entries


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


def _t5(header: GgufHeader, path: Path) -> Contents:
    table = _T5 if "enc.blk.0.ffn_gate.weight" in header.entries else _UNGATED_T5
    own = (name for name in header.entries if not name.startswith((*_NOT_OF_THE_ENCODER, "output.")))
    contents = Contents({renamed(name, table, path): header.entries[name] for name in own})
    hold_floats_in_16_bits(contents, "shared.weight", "encoder.final_layer_norm.weight")
    if "enc.blk.1.attn_rel_b.weight" in header.entries:  # UMT5, for which ComfyUI has no tokenizer of its own
        model = _sentencepiece_model(header.fields)
        contents.entries["spiece_model"] = Entry(path, model.dtype, tuple(model.shape), start=0)
        contents.made["spiece_model"] = lambda _: model.clone()
    return contents


def _with_halves_apart(heads: int, rows: Tensor) -> Tensor:
    """llama.cpp interleaves the two halves of each head's rows."""
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).reshape(rows.shape)


def _language_model(header: GgufHeader, architecture: str, path: Path) -> Contents:
    own = (name for name in header.entries if not name.startswith(_NOT_OF_THE_ENCODER))
    contents = Contents({renamed(name, LANGUAGE_MODEL, path): header.entries[name] for name in own})
    hold_floats_in_16_bits(contents, "model.embed_tokens.weight", "model.norm.weight")
    if architecture == "llama":
        queries = header.fields["llama.attention.head_count"]
        heads = {"q_proj": queries, "k_proj": header.fields.get("llama.attention.head_count_kv", queries)}
        for name, entry in contents.entries.items():
            if (count := heads.get(name.split(".")[-2])) is not None:
                if count <= 0 or entry.shape[0] % (2 * count):
                    raise ValueError(f"{quoted(name)} cannot have {count} heads")
                contents.reordered[name] = partial(_with_halves_apart, count)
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
    if architecture == "qwen35":
        return qwen35_contents(header, path)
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
    if architecture == "qwen3vl" and contents.entries["model.embed_tokens.weight"].shape[-1] == _QWEN3_VL_32B_WIDTH:
        prefix = "visual."  # by which ComfyUI knows MiniMax H3's encoder
    # The file numbers a DeepStack merger by the block that feeds it, and the model by its place among them.
    blocks = sorted({int(name.split(".")[2]) for name in tower.entries if name.startswith("v.deepstack.")})
    for index, block in enumerate(blocks):
        parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        table = table | {f"v.deepstack.{block}.{a}": f"deepstack_merger_list.{index}.{b}" for a, b in parts.items()}
    for name, entry in tower.entries.items():
        if name == "v.patch_embd.weight":  # a 3-D convolution, stored as one 2-D convolution for each frame
            frames = [entry, tower.entries[f"{name}.1"]]
            _joined(contents, prefix + renamed(name, table, path), frames, lambda pieces: torch.stack(pieces, 2))
        elif ".attn_q." in name:
            pieces = [tower.entries[name.replace(".attn_q.", f".attn_{part}.")] for part in "qkv"]
            _joined(contents, prefix + renamed(name.replace(".attn_q.", ".attn_qkv."), table, path), pieces, torch.cat)
        elif not (name == "v.patch_embd.weight.1" or ".attn_k." in name or ".attn_v." in name):
            contents.entries[prefix + renamed(name, table, path)] = entry
