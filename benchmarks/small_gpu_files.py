"""The files that small_gpu.py loads: one model with random weights in several precisions, and a LoRA for it."""

from collections.abc import Collection
from pathlib import Path

import comfy.model_management
import comfy.sd
import comfy.utils
import gguf
import random_models
import torch
from families import Family
from gguf_models import random_blocks
from published_files import Entries, as_published, chosen_formats, write_entries
from torch import Tensor, nn

from comfyui_octavo.checkpoint.layer import Layer
from comfyui_octavo.checkpoint.writer import write_file
from comfyui_octavo.kernels.gguf_types import BLOCK_TYPES

STEPS = 7


def file_name(precision: str) -> str:
    return precision.replace(" ", "_") + (".gguf" if precision in BLOCK_TYPES else ".safetensors")


def _write_gguf(path: Path, outline: nn.Module, weights: Entries, type_name: str) -> None:
    """Random blocks for the layers that Octavo would pick, and the rest in float16."""
    formats, writer = chosen_formats(outline), gguf.GGUFWriter(path, "random")
    for key, weight in weights:
        if formats.get(key) and (blocks := random_blocks(type_name, weight.shape, torch.device("cpu"))):
            writer.add_tensor(key, blocks.codes.view(torch.uint8).numpy(), None, gguf.GGMLQuantizationType[type_name])
        else:
            writer.add_tensor(key, weight.half().cpu().numpy())
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantized(outline: nn.Module, weights: Entries, precision: str) -> Entries:
    """As publishers write it, apart from `w4a8`, which needs no recent ComfyUI this way."""
    if precision != "w4a8":
        yield from as_published(outline, weights, precision)
        return
    formats = chosen_formats(outline, precision)
    for key, weight in weights:
        parts = Layer(formats[key].quantize(weight)).tensors() if key in formats else {"weight": weight}
        yield from ((key.removesuffix("weight") + part if key in formats else key, t) for part, t in parts.items())


@torch.inference_mode()
def write_files(family: Family, blocks: int | None, precisions: Collection[str], rank: int, models: Path) -> None:
    """Write a file for each precision, and with a `rank` a LoRA on every Linear of the blocks."""
    outline = family.outline(family.published, blocks)
    for precision in precisions:
        weights = random_models.random_tensors(outline, torch.bfloat16, comfy.model_management.get_torch_device())
        path = models / "diffusion_models" / file_name(precision)
        if precision in BLOCK_TYPES:
            _write_gguf(path, outline, weights, precision)
        else:
            write_entries(path, outline, _quantized(outline, weights, precision))
    if rank:
        lora = random_models.lora_for(outline.named_modules(prefix="diffusion_model"), share=0.05, rank=rank)
        write_file(models / "loras" / "lora.safetensors", lora, lora.items(), {})


@torch.inference_mode()
def true_latent(family: Family, blocks: int | None, models: Path) -> Tensor:
    """What the bf16 model gives with the LoRA merged in float32. It needs the VRAM for that model."""
    device = comfy.model_management.get_torch_device()
    weights = random_models.random_weights(family.outline(family.published, blocks), torch.bfloat16, device)
    lora = comfy.utils.load_torch_file(str(models / "loras" / "lora.safetensors"))
    for key, weight in weights.items():
        name = "diffusion_model." + key.removesuffix(".weight")
        if f"{name}.lora_up.weight" in lora:
            up, down = (lora[f"{name}.lora_{part}.weight"].to(device).float() for part in ("up", "down"))
            weight.copy_(torch.addmm(weight.float(), up, down))
    with torch.device(device):  # or the weights take a detour through RAM
        model = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.bfloat16})
    model.offload_device = device
    inputs = family.latent(family.published), family.conditioning(family.published)
    return random_models.sample(model, *inputs, STEPS, family.cfg)
