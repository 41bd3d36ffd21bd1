"""Small models from each kind of published file, through ComfyUI's own loader."""

import torch

from . import families  # isort: skip  (starts ComfyUI, and puts the benchmarks on the path)

import comfy.sd
from published_files import as_published


def entries(kind, weights=None, name="krea2"):
    family = families.FAMILIES[name]
    return dict(as_published(family.outline(family.small), (weights or families.state_dict(name)).items(), kind))


def load(kind, weights=None, name="krea2"):
    """It computes in float32, so that a test sees the weights' rounding and not the activations'."""
    tensors = entries(kind, weights, name)
    if kind == "bf16":
        return families.load(name, weights=tensors)
    dtype = torch.float8_e4m3fn if kind == "plain fp8" else torch.float32
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, {"dtype": dtype})
    patcher.model.manual_cast_dtype = torch.float32
    return patcher


def exactly(patcher, name="krea2"):
    """A float model with the very values that a stock model's weights stand for."""
    weights = families.state_dict(name, torch.float32)
    for key, tensor in patcher.model.diffusion_model.named_parameters():
        if key in weights:
            weights[key] = (tensor.dequantize() if hasattr(tensor, "layout_cls") else tensor).float().cpu()
    return families.load(name, weights=weights)


def sample(patcher, name="krea2", **options):
    return families.sample(name, patcher, cfg=1.0, **options)
