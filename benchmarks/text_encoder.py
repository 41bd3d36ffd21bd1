"""What quantizing costs a trained text encoder, and the RAM that loading a large one takes.

python benchmarks/text_encoder.py                       # google-t5/t5-base, through both of Octavo's nodes
python benchmarks/text_encoder.py --ram [--folder DIR]  # Qwen3-4B with random weights; Linux, and 8 GB in DIR
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from ram import measured
from safetensors.torch import load_file, save_file

from comfyui_octavo.checkpoint.writer import write_file
from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

import folder_paths  # noqa: E402
import nodes  # noqa: E402
from comfy.text_encoders.z_image import Qwen3_4BModel  # noqa: E402

from comfyui_octavo.host.model.state import layers_of  # noqa: E402
from comfyui_octavo.nodes.load_clip import OctavoLoadCLIP  # noqa: E402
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


def encode(clip: Any) -> list[torch.Tensor]:
    return [nodes.CLIPTextEncode().encode(clip, prompt)[0][0][0] for prompt in PROMPTS]


def loss(results: list[torch.Tensor], truths: list[torch.Tensor]) -> str:
    pairs = zip(results, truths, strict=True)
    decibels = torch.stack([20 * (truth.norm() / (result - truth).norm()).log10() for result, truth in pairs])
    return f"mean {decibels.mean():.1f} dB, worst {decibels.min():.1f}"


def accuracy(folder: Path) -> None:
    """The published file is float32. ComfyUI holds it in float16, so only a float16 copy gives both nodes one input."""
    published = hf_hub_download("google-t5/t5-base", "model.safetensors")
    folder_paths.add_model_folder_path("text_encoders", os.path.dirname(published), is_default=True)
    save_file({key: tensor.half() for key, tensor in load_file(published).items()}, folder / "half.safetensors")
    clip = nodes.CLIPLoader().load_clip("model.safetensors", "stable_audio")[0]
    truths = encode(clip)
    for precision in PRECISIONS:
        quantized = OctavoQuantizeCLIP.execute(clip, precision)[0]
        results = encode(quantized)
        loaded = encode(OctavoLoadCLIP.execute("model.safetensors", "stable_audio", precision)[0])
        from_half = encode(OctavoLoadCLIP.execute("half.safetensors", "stable_audio", precision)[0])
        weights = [module.layer().weight for module in layers_of(quantized.patcher).values()]
        share = sum(weight.nbytes for weight in weights) / sum(
            2 * weight.shape[0] * weight.shape[1] for weight in weights
        )
        print(f"{precision}: {len(weights)} layers at {share:.3f} of their 16-bit size")
        print(f"  Quantize Text Encoder: {loss(results, truths)}")
        print(f"  Load CLIP:             {loss(loaded, truths)}")
        print(f"  Load CLIP from float16 gives the same bits: {all(map(torch.equal, from_half, results))}")


def write_qwen3(path: Path) -> None:
    """Every matrix is a view of the same random values, so that writing takes next to no RAM."""
    shapes = {name: like.shape for name, like in Qwen3_4BModel(device="meta").transformer.state_dict().items()}
    pool = torch.empty(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16).normal_(std=0.02)
    write_file(path, shapes, ((name, pool[: shape.numel()].view(shape)) for name, shape in shapes.items()), {})


def ram(folder: Path) -> None:
    path = folder / "qwen3.safetensors"
    write_qwen3(path)
    size = path.stat().st_size
    with measured() as usage:
        clip = OctavoLoadCLIP.execute(path.name, "lumina2", "int8")[0]
    print(f"{size / 1e9:.2f} GB in bf16, {len(layers_of(clip.patcher))} layers quantized in {usage.seconds:.0f} s")
    print(f"model:         {clip.patcher.model_size() / size:.3f} of that")
    print(f"peak private:  {usage.private / size:.3f}")
    print(f"peak resident: {usage.resident / size:.3f}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ram", action="store_true", help="measure RAM instead of accuracy")
    parser.add_argument("--folder", help="where the files go; they are deleted afterwards")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        folder_paths.add_model_folder_path("text_encoders", folder)
        (ram if args.ram else accuracy)(Path(folder))


if __name__ == "__main__":
    main()
