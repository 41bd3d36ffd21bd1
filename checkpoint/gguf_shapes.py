"""The shapes that GGUF's tools change, put back from the names alone. ComfyUI detects models by some of them.

ggml's tensors have at most four dimensions, and are written without leading ones of size 1.
"""

from collections.abc import Mapping

from .header import Entry

_TOKEN_PROJECTIONS = (".proj_in.weight", ".proj_out.weight")
_PICTURE_PATCHES = "visual.patch_embed.proj.weight"  # a Conv3d over RGB, which in Qwen2.5-VL has no bias
_RANKS = {  # of tensors that start with dimensions of size 1, by how their names end
    **dict.fromkeys(("txtfusion.projector.weight", "_pad_token"), 2),
    **dict.fromkeys((".modulation", ".modulate_table", ".emb_pos", "pos_embed", "y_pos_embedding"), 3),
    **dict.fromkeys(("positional_encoding", "register_tokens"), 3),
    **dict.fromkeys((".padding_tokens", "casual_audio_encoder.weights"), 4),
}


def _conv3d_outputs(name: str, entries: Mapping[str, Entry]) -> int | None:
    """The output channels of a Conv3d whose first two dimensions stable-diffusion.cpp has joined."""
    shape, bias = entries[name].shape, entries.get(name.removesuffix("weight") + "bias")
    if len(shape) != 4 or not name.endswith(".weight"):
        return None
    if bias is None:
        return shape[0] // 3 if name.endswith(_PICTURE_PATCHES) and shape[0] % 3 == 0 else None
    is_2d = bias.numel in shape[:2]  # a transposed convolution has its outputs second
    return bias.numel if bias.numel and not is_2d and shape[0] % bias.numel == 0 else None


def with_model_shapes(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Undo the changes of shape by which ComfyUI would fail to detect or load the model."""
    is_sdxl, repaired = any("label_emb." in name for name in entries), {}
    for name, entry in entries.items():
        shape = entry.shape
        rank = next((rank for end, rank in _RANKS.items() if name.endswith(end)), 0)
        if outputs := _conv3d_outputs(name, entries):
            shape = (outputs, shape[0] // outputs, *shape[1:])
        elif is_sdxl and name.endswith(_TOKEN_PROJECTIONS) and shape[2:] == (1, 1):
            shape = shape[:2]  # stable-diffusion.cpp writes convolutions
        elif len(shape) < rank:
            shape = (1,) * (rank - len(shape)) + shape
        repaired[name] = entry._replace(shape=shape)
    return repaired
