"""What OctavoQuantizeCLIP costs a trained text encoder: google-t5/t5-base through the stock CLIPLoader.

python benchmarks/text_encoder.py
"""

import os

import torch
from huggingface_hub import hf_hub_download

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

import folder_paths  # noqa: E402
import nodes  # noqa: E402

from comfyui_octavo.host.model.state import layers_of  # noqa: E402
from comfyui_octavo.nodes.quantize import OctavoQuantizeCLIP  # noqa: E402
from comfyui_octavo.quant.formats import PRECISIONS  # noqa: E402

PROMPTS = (
    "A lighthouse on a cliff at dusk, waves breaking below, oil painting",
    "portrait of an elderly fisherman, weathered skin, 85mm, soft window light, shallow depth of field",
    "Rain on a tin roof with distant thunder and a kettle coming to the boil",
    "an isometric cutaway of a tiny bakery, pastel colours, the sign says OPEN 24 HOURS",
    "Two red foxes chase each other through deep snow while the camera tracks low beside them.",
    "128 BPM deep house loop, warm analogue bass, brushed hi-hats",
)


@torch.inference_mode()
def main() -> None:
    folder, name = os.path.split(hf_hub_download("google-t5/t5-base", "model.safetensors"))
    folder_paths.add_model_folder_path("text_encoders", folder, is_default=True)
    clip = nodes.CLIPLoader().load_clip(name, "stable_audio")[0]

    def encode(encoder: object) -> list[torch.Tensor]:
        return [nodes.CLIPTextEncode().encode(encoder, prompt)[0][0][0] for prompt in PROMPTS]

    truths = encode(clip)
    for precision in PRECISIONS:
        quantized = OctavoQuantizeCLIP.execute(clip, precision)[0]
        pairs = zip(encode(quantized), truths, strict=True)
        decibels = torch.stack([20 * (truth.norm() / (result - truth).norm()).log10() for result, truth in pairs])
        weights = [module.layer().weight for module in layers_of(quantized.patcher).values()]
        share = sum(weight.nbytes for weight in weights) / sum(2 * weight.codes.numel() for weight in weights)
        print(f"{precision:<16}mean {decibels.mean():.1f} dB, worst {decibels.min():.1f}; ", end="")
        print(f"{len(weights)} layers at {share:.3f} of their 16-bit size")


if __name__ == "__main__":
    main()
