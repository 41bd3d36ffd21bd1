"""A text encoder of CLIP-L's shape, with random weights."""

import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.sd
import comfy.sd1_clip

from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.nodes.quantize import OctavoQuantizeCLIP

LAYER = "text_model.encoder.layers.3.mlp.fc1"


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize("a lighthouse at dusk"))


@torch.inference_mode()
def test_it_is_weight_only_takes_a_lora_and_leaves_its_parent():
    weights = models.random_models.random_weights(comfy.sd1_clip.SDClipModel(device="meta").transformer, torch.float16)
    clip = comfy.sd.load_text_encoder_state_dicts([weights])
    truth, quantized = encode(clip), OctavoQuantizeCLIP.execute(clip, "int8")[0]
    layers = layers_of(quantized.patcher).values()
    assert len(layers) == 72 and all(module.layer().weight_only for module in layers)
    assert 32 < snr(encode(quantized), truth) < 60

    name = "lora_te_" + LAYER.replace(".", "_")
    lora = {f"{name}.lora_up.weight": torch.randn(3072, 4), f"{name}.lora_down.weight": torch.randn(4, 768) / 28}
    ours, theirs = (encode(comfy.sd.load_lora_for_models(None, each, lora, 0, 1.0)[1]) for each in (quantized, clip))
    assert snr(ours, theirs) > 32 > snr(truth, theirs)
    assert torch.equal(encode(clip), truth) and not layers_of(clip.patcher)
