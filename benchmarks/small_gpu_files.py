"""The files that small_gpu.py loads: one model with random weights in several precisions, and a LoRA for it."""

from collections.abc import Collection, Iterator
from pathlib import Path

import comfy.model_management
import comfy.sd
import comfy.utils
import gguf
import random_models
import torch
from families import Family
from gguf_models import random_blocks
from torch import Tensor, nn

from comfyui_octavo.checkpoint.layer import Layer
from comfyui_octavo.checkpoint.writer import write_file
from comfyui_octavo.cli.benchmarks.contenders import stock_entries
from comfyui_octavo.kernels.gguf_types import BLOCK_TYPES
from comfyui_octavo.quant.formats import Format
from comfyui_octavo.quant.plan import Options, plan_layers

STEPS = 7
_MOST_PARTS = 6  # tensors that a quantized weight becomes

Entries = Iterator[tuple[str, Tensor]]


def file_name(precision: str) -> str:
    return precision + (".gguf" if precision in BLOCK_TYPES else ".safetensors")


def _formats(outline: nn.Module, precision: str) -> dict[str, Format | None]:
    """By the weight's name, for the layers that Octavo would pick."""
    linears = {name: module for name, module in outline.named_modules() if isinstance(module, nn.Linear)}
    shapes = {name: (module.out_features, module.in_features) for name, module in linears.items()}
    return {f"{name}.weight": choice.format for name, choice in plan_layers(shapes, Options(precision)).items()}


def _write_gguf(path: Path, outline: nn.Module, weights: Entries, type_name: str) -> None:
    """Random blocks for the layers that Octavo would pick, and the rest in float16."""
    formats, writer = _formats(outline, "int8"), gguf.GGUFWriter(path, "random")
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
    """int8 is rounded by comfy-kitchen, as the files that people download are."""
    formats = _formats(outline, precision)
    for key, weight in weights:
        if (format := formats.get(key)) is None:
            yield key, weight
            continue
        parts = stock_entries(weight, "int8") if precision == "int8" else Layer(format.quantize(weight)).tensors()
        yield from ((key.removesuffix("weight") + part, tensor) for part, tensor in parts.items())


@torch.inference_mode()
def write_files(family: Family, blocks: int | None, precisions: Collection[str], rank: int, models: Path) -> None:
    """Write a file for each precision, and with a `rank` a LoRA on every Linear of the blocks."""
    outline = family.outline(family.published, blocks)
    room = list(outline.state_dict()) * _MOST_PARTS  # for the header
    for precision in precisions:
        weights = random_models.random_tensors(outline, torch.bfloat16, comfy.model_management.get_torch_device())
        path = models / "diffusion_models" / file_name(precision)
        if precision in BLOCK_TYPES:
            _write_gguf(path, outline, weights, precision)
        else:
            write_file(path, room, weights if precision == "bf16" else _quantized(outline, weights, precision), {})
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
