"""The files that the official templates load, with random weights at the published sizes. Start ComfyUI first."""

import os
from collections.abc import Callable
from pathlib import Path

import comfy.model_management
import random_models
import torch
import vae_models
from comfy.text_encoders import krea2, wan, z_image
from families import FAMILIES
from generate_text_files import letter_tokenizer
from published_files import Entries, as_published, write_entries
from torch import nn

from comfyui_octavo.checkpoint.writer import write_file

_MODEL, _ENCODER = "diffusion_models/model.safetensors", "text_encoders/encoder.safetensors"
_WAN_BLOCKS = 40
_WAN_LORA_RANK = 64


def _published(outline: nn.Module, kind: str) -> Entries:
    weights = random_models.random_tensors(outline, torch.bfloat16, comfy.model_management.get_torch_device())
    return as_published(outline, weights, kind)


def _write_model(models: Path, name: str, blocks: int | None = None) -> nn.Module:
    family = FAMILIES[name]
    outline = family.outline(family.published, blocks)
    write_entries(models / _MODEL, outline, _published(outline, family.template_file))
    return outline


def _write_vae(models: Path, build: Callable[[], nn.Module]) -> None:
    weights = vae_models.weights_of(build, torch.bfloat16, comfy.model_management.get_torch_device())
    write_file(models / "vae" / "vae.safetensors", weights, weights.items(), {})


def _z_image(models: Path) -> None:
    _write_model(models, "z_image")
    encoder = z_image.Qwen3_4BModel(device="meta").transformer
    write_entries(models / _ENCODER, encoder, _published(encoder, "bf16"))
    _write_vae(models, vae_models.flux)


def _krea2(models: Path) -> None:
    _write_model(models, "krea2")
    encoder = krea2.Krea2Qwen3VLClipModel(device="meta").transformer
    entries = (("model." * key.startswith("visual.") + key, tensor) for key, tensor in _published(encoder, "fp8"))
    write_entries(models / _ENCODER, encoder, entries)
    _write_vae(models, vae_models.wan)


def _wan22(models: Path) -> None:
    """The second model and its LoRA are hard links to the first, which ComfyUI loads as it would other files."""
    outline = _write_model(models, "wan", _WAN_BLOCKS)
    lora = random_models.lora_for(outline.named_modules(prefix="diffusion_model"), 0.05, _WAN_LORA_RANK)
    write_file(models / "loras" / "model_lora.safetensors", lora, lora.items(), {})
    for path in list(models.glob("*/model*")):
        os.link(path, path.with_name(f"second_{path.name}"))
    encoder = wan.UMT5XXlModel(device="meta").transformer

    def entries() -> Entries:
        yield from _published(encoder, "fp8")
        yield "spiece_model", letter_tokenizer(256)

    write_entries(models / _ENCODER, encoder, entries())
    _write_vae(models, vae_models.wan)


@torch.inference_mode()
def write_files(template: str, models: Path) -> None:
    {"z_image": _z_image, "krea2": _krea2, "wan22": _wan22}[template](models)
    comfy.model_management.soft_empty_cache()
