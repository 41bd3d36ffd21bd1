"""Single blocks under a fuser of their own, with ComfyUI's real operations."""

import importlib.util
import sys
from pathlib import Path

import torch

from . import DEVICE, comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

from comfyui_octavo.host.model.linear import Layer, OctavoLinear
from comfyui_octavo.quant.formats import Int8


def _as_comfyuis(name):
    """Fusion trusts only ComfyUI's code, so the blocks get a name under its package."""
    spec = importlib.util.spec_from_file_location(f"comfy.ldm.{name}", Path(__file__).with_name(f"{name}.py"))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


future = _as_comfyuis("future_blocks")
patchable = _as_comfyuis("patchable_blocks")


def make_block(kind, program=(), weight_only=True, of=future.Block):
    """With float activations and in float32, so that fused and unfused differ only by rounding."""
    block = of(kind, program).to(DEVICE).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in block.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / parameter[0].numel() ** 0.5)
    for name in ("a", "b", "c", "wide", "narrow"):
        old = getattr(block, name)
        setattr(block, name, OctavoLinear(Layer(Int8(64).quantize(old.weight), weight_only), old.bias, torch.float32))
    return block


def make_arguments(batch=2, tokens=24, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    shapes = (batch, tokens, future.WIDTH), (batch, 1, future.WIDTH), (1, tokens, 1, future.WIDTH // 4, 2, 2)
    return (*(torch.randn(shape, generator=generator).to(DEVICE) for shape in shapes), options)
