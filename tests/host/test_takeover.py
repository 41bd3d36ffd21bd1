"""Accelerate after ComfyUI's own loader."""

import pytest
import torch

from support import families, models, snr  # isort: skip  (starts ComfyUI)

import comfy.sd

from comfyui_octavo.cli.benchmarks.contenders import stock_entries
from comfyui_octavo.host.accelerate import accelerate, status
from comfyui_octavo.host.model.state import layers_of

LEFT_IN_FLOAT = "blocks.1.mlp.down"


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield


def _is_quantized(key, tensor):
    return key.startswith("blocks.") and tensor.dim() == 2 and not key.startswith(LEFT_IN_FLOAT)


def stock_model(format):
    """A small Krea 2 from a publisher's file, through the stock loader."""
    weights = families.state_dict("krea2")
    for key, tensor in list(weights.items()):
        if _is_quantized(key, tensor):
            entries = stock_entries(tensor, format)
            weights |= {key.removesuffix("weight") + part: value for part, value in entries.items()}
    return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.bfloat16})


def sample(patcher):
    return families.sample("krea2", patcher, cfg=1.0, batch=2)


@pytest.mark.parametrize("format", ["int8", "fp8", "mxfp8"])
def test_the_files_layers_are_taken_as_they_are(format):
    stock, truth = stock_model(format), sample(families.load("krea2"))
    before, ours = sample(stock), accelerate(stock)
    layers = layers_of(ours)
    assert len(layers) == 15 and f"diffusion_model.{LEFT_IN_FLOAT}" not in layers
    for name, module in layers.items():
        theirs = stock.model.get_submodule(name).weight
        assert snr(module.weight.dequantize(), theirs.dequantize()) > 45
        assert format == "mxfp8" or module.weight._qdata.data_ptr() == theirs._qdata.data_ptr()
    # Without native MXFP8, ComfyUI leaves that format's activations in float.
    assert snr(sample(ours), truth) > snr(before, truth) - (3.5 if format == "mxfp8" else 0.5)
    assert any(line.startswith("blocks 0") and ": fused" in line for line in status(ours))
    assert torch.equal(sample(stock), before)


def test_weights_merely_cast_to_fp8_keep_their_float_activations():
    stock = comfy.sd.load_diffusion_model_state_dict(families.state_dict("wan"), {"dtype": torch.float8_e4m3fn})
    ours = accelerate(stock)
    assert layers_of(ours) and all(module.layer().weight_only for module in layers_of(ours).values())
    assert snr(families.sample("wan", ours), families.sample("wan", stock)) > 38


@pytest.mark.parametrize("sampled_first", [False, True])
def test_a_lora_before_accelerate_becomes_exact(sampled_first):
    stock, model = stock_model("int8"), families.load("krea2")
    lora = models.lora(model, 0.2)
    patched = models.with_lora(stock, lora)
    if sampled_first:  # ComfyUI has then merged the LoRA into the codes
        sample(patched)
    before, after = accelerate(patched), models.with_lora(accelerate(stock), lora)
    assert torch.equal(sample(before), sample(after))
    assert (
        snr(sample(before), sample(models.with_lora(model, lora))) > snr(sample(accelerate(stock)), sample(model)) - 1
    )
