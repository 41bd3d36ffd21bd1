"""What kind of model a file holds, told from its tensors' names.

ComfyUI applies a layer's scales only in diffusion models, T5-XXL and language models. Its other loaders take the
codes for weights, and say nothing.
"""

import re
from collections.abc import Mapping

from .header import Entry

_T5_XXL_WIDTHS = {
    "encoder.block.23.layer.1.DenseReluDense.wi_1.weight": 10240,
    "encoder.block.23.layer.1.DenseReluDense.wi.weight": 65536,
}
_LANGUAGE_MODEL = re.compile(r"(model\.)?(language_model\.)?layers\.0\.(self_attn\.[kq]_proj|linear_attn)\.")
_TIMESTEP = re.compile(r"time|(^|\.)(t_embed|t_block|tmlp\.|emb_in\.|clf\.1\.)|distilled_guidance|r_embedder")
_ADAPTER = re.compile(r"[._](lora[._](up|down|A|B)|lokr_w\d|hada_w\d)")
_CHECKPOINT = re.compile(r"model\.diffusion_model\.(?!project_modules\.|duration_head\.)")  # not SUPIR or LTX patches
_FLOAT_ONLY = {
    "a CLIP text encoder": r"text_model\.encoder\.layers\.|(transformer\.)?resblocks\.",
    "a small T5 text encoder": r"encoder\.block\.",
    "an image encoder": r"vision_model\.encoder\.layers\.|visual\.transformer\.",
    "a text, image or audio encoder": r"((model|bert|wav2vec2)\.)?encoder\.layers?\.\d",
    "a ControlNet": r"controlnet_\w+\.|(model\.)?control_(model|layers|blocks)\.|zero_convs\.|input_hint_block\."
    r"|after_proj_list\.|lllite_conditioning1\.",
    "a style model": r"style_embedding$|redux_down\.",
    "a VAE": r"decoder\.(conv_in|conv1)\.|post_quant_conv\.",
}
_MODEL_PATCH = re.compile(  # USO, InfiniteTalk, GLIGEN and LTX's duration head. A whole model may hold these too.
    r"feature_embedder\.mid_layer_norm\.|audio_proj\.proj1\.|position_net\.|(.*duration_head\.)?attention_pooler\.query_"
)


def is_large_text_encoder(entries: Mapping[str, Entry]) -> bool:
    is_t5_xxl = any(key in entries and entries[key].shape[:1] == (rows,) for key, rows in _T5_XXL_WIDTHS.items())
    return is_t5_xxl or any(map(_LANGUAGE_MODEL.match, entries))


def float_only_kind(entries: Mapping[str, Entry]) -> str | None:
    """Words for the file's kind, if ComfyUI's loader of that kind reads only float weights."""
    if 2 * sum(bool(_ADAPTER.search(key)) for key in entries) > len(entries):
        return "a LoRA"
    if is_large_text_encoder(entries) or any(map(_CHECKPOINT.match, entries)):
        return None
    if any(map(_MODEL_PATCH.match, entries)) and not is_recognized(entries):
        return "a model patch"
    return next((kind for kind, start in _FLOAT_ONLY.items() if any(map(re.compile(start).match, entries))), None)


def is_recognized(entries: Mapping[str, Entry]) -> bool:
    """Whether the file looks like one of the kinds whose quantized layers ComfyUI reads."""
    return is_large_text_encoder(entries) or any(map(_TIMESTEP.search, entries))
