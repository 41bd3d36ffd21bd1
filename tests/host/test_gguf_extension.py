"""Accelerate at `int8` after ComfyUI-GGUF's loader, whose tensors, layers and patcher have small stand-ins."""

import gguf
import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.sd

from comfyui_octavo.host.accelerate import accelerate, layer_status, status
from comfyui_octavo.host.model.state import layers_of
from support.gguf_extension import GGMLLayer, GGMLTensor, GGUFModelPatcher, Operations, packed
from support.gguf_files import in_blocks

QKV = "diffusion_model.double_blocks.0.img_attn.qkv"


def loaded(type_of):
    """The extension's model, and a float one of the same values. `type_of` names each Linear weight's GGUF type."""
    exact, state = models.state_dict(dtype=torch.float32), {}
    for key, tensor in exact.items():
        if key.endswith((".weight", ".bias")) and "norm" not in key:
            state[key] = packed(tensor, type_of(key, tensor) if tensor.dim() == 2 else "F32")
    exact |= {key: tensor.floats() for key, tensor in state.items()}
    model = comfy.sd.load_diffusion_model_state_dict(
        exact | state, {"dtype": torch.float32, "custom_operations": Operations}
    )
    model.__class__, model.model.manual_cast_dtype = GGUFModelPatcher, None
    return model, models.random_models.load(exact, torch.float32)


def mixed(key, tensor):
    """Quantized blocks but for one layer, and Linears of three other types around them."""
    if in_blocks(key, tensor):
        return "F16" if "single_blocks.1.linear2" in key else "Q4_K" if "qkv" in key else "Q8_0"
    return "Q5_0" if key.startswith("txt_in") else "BF16" if key.startswith("time_in") else "F16"


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield


def test_its_blocks_run_fused_on_the_very_same_bytes_with_a_lora():
    theirs, exact = loaded(mixed)
    lora, ours = models.lora(exact, 0.2), accelerate(theirs, precision="int8")
    stored = layers_of(ours)[QKV].layer().weight
    assert stored.format.precision == "Q4_K"
    assert stored.codes.data_ptr() == theirs.model.get_submodule(QKV).weight.data_ptr()
    assert not any(
        isinstance(each, GGMLLayer | GGMLTensor) for each in (*ours.model.modules(), *ours.model.parameters())
    )

    assert snr(models.sample(ours), models.sample(exact)) > 35
    assert sum(": fused" in line for line in status(ours)) == 2 and "1 of 1 layer that" in layer_status(ours)[1]
    before = accelerate(models.with_lora(theirs, lora), precision="int8")
    assert before.model is ours.model
    assert snr(models.sample(before), models.sample(models.with_lora(exact, lora))) > 35
    assert isinstance(theirs.model.get_submodule(QKV).weight, GGMLTensor)


def test_as_saved_leaves_it_to_the_extension():
    theirs, _ = loaded(mixed)
    assert accelerate(theirs).model is theirs.model


def test_a_type_that_octavo_cannot_read_runs_as_before_and_is_named(caplog):
    theirs, _ = loaded(mixed)
    theirs.model.get_submodule(QKV).weight.tensor_type = gguf.GGMLQuantizationType.IQ2_XXS
    assert accelerate(theirs, precision="int8").model is theirs.model
    assert "runs as before" in caplog.text and "IQ2_XXS" in caplog.text
