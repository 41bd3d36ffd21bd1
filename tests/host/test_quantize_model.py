import gc
import logging
import weakref
from collections import defaultdict

import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.model_management
from comfy_kitchen.tensor import QuantizedTensor

from comfyui_octavo.cli.benchmarks.contenders import stock_entries
from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.host.targets import short_name
from comfyui_octavo.quant.formats import PRECISIONS
from comfyui_octavo.quant.plan import Options

LEAST_DB = {"int8": 30, "int8_per_row": 29, "int8_per_tensor": 28, "mxfp8": 24, "w6a8": 26, "w4a8": 17}


@torch.inference_mode()
def stock_counterpart(family, ours, format, dtype, seed=0):
    """The same layers of the same weights, quantized by comfy-kitchen and run by stock ComfyUI."""
    weights, device = models.state_dict(family, dtype, seed), ours.load_device
    for name in map(short_name, layers_of(ours)):
        entries = stock_entries(weights[f"{name}.weight"].to(device), format)
        weights |= {f"{name}.{part}": tensor.cpu() for part, tensor in entries.items()}
    reference = models.random_models.load(weights, dtype)
    for module in reference.model.modules():  # the loader took the device's favourite dtype for these
        if hasattr(module, "factory_kwargs") and not hasattr(module, "quant_format"):
            module.to(dtype)
    return reference


def both_sides_mxfp8(reference):
    """Off Blackwell, stock ComfyUI quantizes only the weights of an MXFP8 layer."""

    def round_input(_, args):
        rows = args[0].reshape(-1, args[0].shape[-1]).contiguous()
        return QuantizedTensor.from_float(rows, "TensorCoreMXFP8Layout").dequantize().reshape(args[0].shape)

    for module in reference.model.modules():
        if getattr(module, "quant_format", None) == "mxfp8" and module._full_precision_mm:
            module.register_forward_pre_hook(round_input)
    return reference


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_precision_samples_and_is_as_close_as_stock(family, dtype):
    outputs = defaultdict(list)
    for seed in range(4 if torch.cuda.is_available() else 1):  # one set of weights leaves half a decibel to chance
        model = models.load(family, dtype, seed)
        rivals = {"float": model, **{precision: quantize_model(model, Options(precision)) for precision in PRECISIONS}}
        rivals["stock int8"] = stock_counterpart(family, rivals["int8"], "int8", dtype, seed)
        rivals["stock mxfp8"] = both_sides_mxfp8(stock_counterpart(family, rivals["mxfp8"], "mxfp8", dtype, seed))
        for name, patcher in rivals.items():
            outputs[name].append(models.sample(patcher, steps=1, batch=2, side=10, seed=seed))
    truth = torch.cat(outputs.pop("float"))
    found = {name: snr(torch.cat(parts), truth) for name, parts in outputs.items()}
    stock_int8, stock_mxfp8 = found["stock int8"], found["stock mxfp8"]
    print(family, dtype, *(f"{name} {db:.1f}," for name, db in found.items()))
    assert all(found[precision] > least for precision, least in LEAST_DB.items())
    assert min(stock_int8, stock_mxfp8) > 20  # or the comparison would mean nothing
    assert found["int8"] > stock_int8 - 0.5 and found["mxfp8"] > stock_mxfp8 - 0.5


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", models.FAMILIES)
def test_layers_take_their_share_of_the_bytes_and_the_host_is_told(family, precision):
    model = models.load(family, torch.bfloat16)
    quantized = quantize_model(model, Options(precision))
    weights = [module.layer().weight for module in layers_of(quantized).values()]
    before, after = sum(2 * w.shape[0] * w.shape[1] for w in weights), sum(w.nbytes for w in weights)
    bits = {"w6a8": 6.5, "w4a8": 4.5}.get(precision, 8)
    assert bits / 16 < after / before <= bits / 16 + (0.02 if bits == 8 else 0.03)  # a U-Net has some int8 layers
    assert quantized.model_size() == pytest.approx(model.model_size() - before + after, abs=100 * len(weights))


def test_the_parent_stays_bit_identical_and_one_line_is_logged(caplog):
    model = models.load()
    before, weights = models.sample(model), {name: t.cpu().clone() for name, t in model.model.state_dict().items()}
    with caplog.at_level(logging.INFO, "octavo"):
        quantized = quantize_model(model, Options())
    (line,) = (record.getMessage() for record in caplog.records if record.name == "octavo")
    assert "16 layers in int8" in line and " MB" in line and ("Triton int8" in line or "torch int8" in line)
    assert not torch.equal(models.sample(models.with_lora(quantized, models.lora(model))), before)
    assert torch.equal(models.sample(model), before) and not layers_of(model)
    assert all(torch.equal(tensor.cpu(), weights[name]) for name, tensor in model.model.state_dict().items())


def test_float_activations_are_closer_and_keep_float_is_obeyed():
    model = models.load()
    truth = models.sample(model)
    plain, weight_only = (quantize_model(model, Options(activations=kind)) for kind in ("quantized", "float"))
    assert snr(models.sample(weight_only), truth) > snr(models.sample(plain), truth) + 1
    kept = quantize_model(model, Options(keep_float="double_blocks, *.linear2"))
    assert {name.rpartition(".")[2] for name in layers_of(kept)} == {"linear1", "lin"}
    assert state_of(kept).reasons["diffusion_model.single_blocks.0.linear2"] == "keep_float"


def test_quantizing_twice_rounds_once_while_the_float_model_lives(caplog):
    model = models.load()
    first, direct = quantize_model(model, Options("mxfp8")), models.sample(quantize_model(model, Options()))
    assert torch.equal(models.sample(quantize_model(first, Options())), direct)
    assert torch.equal(models.sample(quantize_model(first, Options("mxfp8"))), models.sample(first))
    assert "rounded twice" not in caplog.text
    del model
    gc.collect()
    assert snr(models.sample(quantize_model(first, Options())), direct) > 25
    assert caplog.text.count("rounded twice") == 1


def test_keep_float_on_layers_that_are_already_quantized_says_so(caplog):
    quantize_model(quantize_model(models.load(), Options()), Options(keep_float="single_blocks"))
    assert caplog.text.count("already quantized, and they stay so") == 1


def test_a_stock_quantized_model_moves_to_our_kernels_unrounded():
    reference = stock_counterpart("flux", quantize_model(models.load(), Options()), "int8", torch.float32)
    for name, module in layers_of(quantize_model(reference, Options())).items():
        assert torch.equal(module.layer().weight.codes, reference.model.get_submodule(name).weight._qdata)


def test_a_weight_that_is_not_finite_is_named():
    weights = models.state_dict()
    weights["single_blocks.1.linear2.weight"][3, 5] = torch.nan
    with pytest.raises(OctavoError, match=r"single_blocks\.1\.linear2.*NaN"):
        quantize_model(models.random_models.load(weights, torch.float32), Options())


def test_an_interrupt_midway_leaves_the_parent_whole(monkeypatch):
    model, seen = models.load(), []
    before = models.sample(model)

    def progress(value, total, *_, **__):
        seen.append((value, total))
        comfy.model_management.interrupt_current_processing()

    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", progress)
        quantize_model(model, Options())
    assert len(seen) == 1 and seen[0][0] < seen[0][1]
    assert torch.equal(models.sample(model), before)


def test_dropping_the_model_frees_it_without_the_collector():
    model = models.load()
    quantized = models.with_lora(quantize_model(model, Options()), models.lora(model))
    models.sample(quantized)
    layer = next(iter(layers_of(quantized).values()))
    lora = weakref.ref(layer.slot.lora.up)
    comfy.model_management.unload_all_models()
    assert lora() is None and layer.weight.device.type == "cpu"
    codes, whole = weakref.ref(layer.weight._qdata), weakref.ref(quantized.model)
    gc.collect()
    del quantized, layer
    assert whole() is None and codes() is None
