"""w4a8 and w6a8 layers as comfy-kitchen writes and decodes them.

`python -m support.narrow`, with comfy-kitchen 0.2.44 or later, writes the fixtures that stand in for it elsewhere.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_octavo.checkpoint.pipeline import on_disk
from comfyui_octavo.quant.formats import format_for

from .dialects import Dialect, as_tensor

try:
    from comfy_kitchen.backends.eager import w4a8_int8 as kitchen
except ImportError:
    kitchen = None

needs_kitchen = pytest.mark.skipif(
    not hasattr(kitchen, "_W6_LEVELS"), reason="the installed comfy-kitchen lacks w4a8 or w6a8"
)

NARROW = ("w6a8", "w4a8")
NAMES = {4: "asym_w4a8_int8", 6: "w6a8_int8"}
FIXTURES = {writer: Path(__file__).parents[1] / f"fixtures/narrow_{writer}.safetensors" for writer in ("kitchen", "v1")}
DECODED = "decoded"
"""Follows a layer's name in a fixture, for the float32 weight that comfy-kitchen decodes."""

VARIANTS = {
    "w4a8": {},
    "w4a8_group_32": {"group_size": 32, "convrot_groupsize": 64},
    "w4a8_group_8": {"group_size": 8},
    "w4a8_uniform": {"codebook": False, "scale_dtype": torch.float32},
    "w4a8_own_codebook": {"codebook_tensor": torch.linspace(-1.1, 0.9, 16)},
    "w6a8": {"bits": 6},
    "w6a8_group_32": {"bits": 6, "group_size": 32, "scale_dtype": torch.float32},
}


def kitchen_layer(weight, bits=4, group_size=16, convrot_groupsize=256, **options):
    """A layer's tensors from comfy-kitchen's quantizer."""
    sizes = {"group_size": group_size, "convrot_groupsize": convrot_groupsize}
    parts = ("weight", "weight_s_rel", "weight_s_channel", "weight_correction", "weight_codebook")
    tensors = zip(parts, kitchen.quantize_w4a8_int8_weight(weight, bits=bits, **sizes, **options), strict=True)
    metadata = as_tensor({"format": NAMES[bits], **sizes})
    return {part: tensor.clone() for part, tensor in tensors if tensor is not None} | {"comfy_quant": metadata}


def kitchen_decode(layer):
    metadata = json.loads(bytes(layer["comfy_quant"].tolist()))
    return kitchen.dequantize_w4a8_int8_weight(
        *(layer.get(f"weight{part}") for part in ("", "_s_rel", "_s_channel", "_codebook", "_correction")),
        metadata["group_size"],
        metadata["convrot_groupsize"],
        torch.float32,
    )


def our_layer(weight, precision):
    return on_disk(format_for(precision, weight.shape[1]).quantize(weight), False)


def dialect(precision, change=lambda layer: layer):
    """Every layer in one precision, as a publisher's tool would write it."""
    return Dialect(lambda weight: change(our_layer(weight, precision)), None)


def _write(path, layers):
    layers = {name: {**layer, DECODED: kitchen_decode(layer)} for name, layer in layers.items()}
    save_file({f"{name}.{part}": tensor for name, layer in layers.items() for part, tensor in layer.items()}, path)


if __name__ == "__main__":
    torch.manual_seed(0)
    _write(FIXTURES["kitchen"], {name: kitchen_layer(torch.randn(3, 256), **how) for name, how in VARIANTS.items()})
    _write(FIXTURES["v1"], {f"{p}_{k}": our_layer(torch.randn(3, k), p) for p in NARROW for k in (96, 320, 512)})
