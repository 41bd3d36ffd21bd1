"""Adapters through the stock loaders, before and after our node."""

import gc

import pytest
import torch

from support import models, snr  # isort: skip  (starts ComfyUI)

import comfy.hooks
import comfy.model_management
import comfy.sd

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.model import adapters
from comfyui_octavo.host.model.quantize import quantize_model
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.quant.plan import Options

LAYER, (N, K) = "diffusion_model.single_blocks.0.linear2", (256, 1280)


def sample(patcher, **options):
    return models.sample(patcher, **{"batch": 2, "side": 16, **options})


@pytest.fixture(scope="module")
def model():
    return models.load()


@pytest.fixture(scope="module")
def quantized(model):
    return quantize_model(model, Options())


@pytest.fixture(scope="module")
def bare_db(model, quantized):
    return snr(sample(quantized), sample(model))


def codes(patcher):
    return [module.layer().weight.codes.cpu() for module in layers_of(patcher).values()]


@pytest.mark.parametrize("precision", ["int8", "mxfp8"])
def test_a_lora_on_either_side_loses_nothing_and_comes_off_exactly(model, precision):
    def closeness(patcher, truth):  # over several noises, or chance alone moves it by half a decibel
        return snr(*(torch.cat([sample(each, seed=seed, steps=1) for seed in range(2)]) for each in (patcher, truth)))

    quantized = quantize_model(model, Options(precision))
    bare, bare_db, stored = sample(quantized), closeness(quantized, model), codes(quantized)
    for share in (0.002, 0.01, 0.05):
        lora = models.lora(model, share)
        truth, after = models.with_lora(model, lora), models.with_lora(quantized, lora)
        found = closeness(quantize_model(truth, Options(precision)), truth), closeness(after, truth)
        print(f"{precision}, {share:.1%}: bare {bare_db:.2f} dB, before {found[0]:.2f}, after {found[1]:.2f}")
        assert min(found) > bare_db - 0.5
        assert all(map(torch.equal, codes(after), stored))
    assert torch.equal(sample(quantized), bare)


def test_a_faint_lora_keeps_its_own_effect(model):
    quantized, lora = quantize_model(model, Options(activations="float")), models.lora(model, 0.002)
    effects = [sample(models.with_lora(each, lora)) - sample(each) for each in (quantized, model)]
    assert snr(*effects) > 10


def _adapter(kind):
    def randn(*shape):
        return torch.randn(shape) / shape[-1] ** 0.5

    plain = {"lora_up.weight": randn(N, 4), "lora_down.weight": randn(4, K), "alpha": torch.tensor(2.0)}
    pairs = {
        "hada_w1_a": randn(N, 4),
        "hada_w1_b": randn(4, K) * 20,
        "hada_w2_a": randn(N, 3),
        "hada_w2_b": randn(3, K),
    }
    low_kron = {"lokr_w2_a": randn(N // 4, 3), "lokr_w2_b": randn(3, K // 8), "alpha": torch.tensor(2.0)}
    parts = {
        "lora": plain,
        "loha": {**pairs, "alpha": torch.tensor(3.0)},
        "lokr": {"lokr_w1": randn(4, 8), **low_kron},
        "lokr, both low": {"lokr_w1_a": randn(4, 2), "lokr_w1_b": randn(2, 8), **low_kron},
        "bias": {"diff_b": torch.randn(N)},
        "lokr, whole": {"lokr_w1": randn(4, 8), "lokr_w2": randn(N // 4, K // 8)},
        "dora": {**plain, "dora_scale": torch.rand(N, 1) + 0.5},
        "oft": {"oft_blocks": randn(8, N // 8, N // 8)},
        "diff": {"diff": randn(N, K) / 2},
    }[kind]
    return {f"{LAYER}.{name}": tensor for name, tensor in parts.items()}


@pytest.mark.parametrize(
    "kind", ["lora", "loha", "lokr", "lokr, both low", "bias", "lokr, whole", "dora", "oft", "diff"]
)
def test_each_kind_of_adapter(model, quantized, bare_db, kind):
    adapter, bare, stored = _adapter(kind), sample(quantized), codes(quantized)
    truth, patched = sample(models.with_lora(model, adapter, 0.8)), models.with_lora(quantized, adapter, 0.8)
    assert snr(bare, truth) < bare_db - 8  # it does something
    assert snr(sample(patched), truth) > bare_db - 1
    assert all(map(torch.equal, codes(patched), stored)) == (kind not in ("lokr, whole", "dora", "oft", "diff"))
    assert torch.equal(sample(quantized), bare)


def test_a_stack_keeps_its_order(model, quantized, bare_db):
    stack = [(models.lora(model), 1.5), (_adapter("dora"), 1), (_adapter("lora"), -1), (models.lora(model, rank=40), 1)]
    truth, patched = model, quantized
    for adapter, strength in stack:
        truth, patched = (models.with_lora(each, adapter, strength) for each in (truth, patched))
    assert snr(sample(patched), sample(truth)) > bare_db - 1


def test_loras_for_q_k_and_v_land_in_their_slices(model, quantized, bare_db):
    lora = {}
    for part in "qv":
        name = f"transformer.transformer_blocks.0.attn.to_{part}"
        lora |= {f"{name}.lora_B.weight": torch.randn(256, 4) / 2, f"{name}.lora_A.weight": torch.randn(4, 256) / 16}
    truth = sample(models.with_lora(model, lora))
    assert snr(sample(quantized), truth) < bare_db - 8
    assert snr(sample(models.with_lora(quantized, lora)), truth) > bare_db - 2


def test_without_the_float_weights_it_rounds_once_by_chance_and_says_so(model, bare_db, caplog, monkeypatch):
    orphan, diff, rounds = quantize_model(models.load(), Options()), {f"{LAYER}.diff": torch.randn(N, K) * 6e-5}, []
    gc.collect()
    before, rounded_again = layers_of(orphan)[LAYER].layer().weight.dequantize().cpu(), adapters.rounded_again
    monkeypatch.setattr(adapters, "rounded_again", lambda *args: rounds.append(args) or rounded_again(*args))
    patched = models.with_lora(orphan, diff)
    sample(patched)
    comfy.model_management.unload_all_models()
    assert snr(sample(patched), sample(models.with_lora(model, diff))) > bare_db - 1.5
    change, wanted = layers_of(patched)[LAYER].layer().weight.dequantize().cpu() - before, diff[f"{LAYER}.diff"]
    assert (change * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)  # a tenth of a step survives
    assert len(rounds) == 1 and caplog.text.count("rounded a second time") == 1


def test_a_lora_of_another_model_is_named_and_harms_nothing(quantized):
    bare = sample(quantized)
    wrong = {f"{LAYER}.lora_up.weight": torch.ones(N, 4), f"{LAYER}.lora_down.weight": torch.ones(4, 64)}
    with pytest.raises(OctavoError, match=r"linear2.*256 x 64.*another model"):
        sample(models.with_lora(quantized, wrong))
    assert torch.equal(sample(quantized), bare)


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_bypass_lora(model, quantized, bare_db, side):
    lora, untouched = models.lora(model), sample(model)
    bypassed = comfy.sd.load_bypass_lora_for_models(model if side == "before" else quantized, None, lora, 1.0, 0)[0]
    if side == "before":
        sample(bypassed)
        bypassed = quantize_model(bypassed, Options())
    assert snr(sample(bypassed), sample(models.with_lora(model, lora))) > bare_db - 1
    assert torch.equal(sample(model), untouched)


def _hooked(patcher, adapter):
    hooks = comfy.hooks.create_hook_lora(adapter, 1.0, 0.0)
    return sample(
        patcher, positive=comfy.hooks.set_hooks_for_conditioning(models.conditioning(patcher), hooks), cfg=1.5
    )


def test_a_hook_lora_applies_to_its_own_prompt_and_restores_exactly(model, quantized):
    lora, hook = models.lora(model), models.lora(model, seed=1)
    patched, truth = models.with_lora(quantized, lora), models.with_lora(model, lora)
    before = sample(patched, cfg=1.5)
    assert snr(_hooked(patched, hook), _hooked(truth, hook)) > snr(before, sample(truth, cfg=1.5)) - 1
    assert torch.equal(sample(patched, cfg=1.5), before)


def test_a_hook_that_is_no_plain_lora_runs_its_layers_in_float(model, quantized):
    bare, truth = sample(quantized), _hooked(model, _adapter("dora"))
    assert snr(_hooked(quantized, _adapter("dora")), truth) > 38 > snr(sample(model, cfg=1.5), truth)
    assert torch.equal(sample(quantized), bare)


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_offloaded_layers_keep_our_kernels_and_the_lora(model, quantized, share):
    patched = models.with_lora(models.with_lora(quantized, _adapter("dora")), models.lora(model))
    assert patched.model_size() > quantized.model_size() == patched.clone().size
    x = torch.randn(1, 40, K, device=patched.load_device)
    with torch.inference_mode():
        comfy.model_management.load_models_gpu([patched], force_full_load=True)
        resident = layers_of(patched)[LAYER](x)
        comfy.model_management.unload_all_models()
        patched.partially_load(patched.load_device, max(0.1, share * patched.model_size()))
        assert patched.model.model_lowvram and torch.equal(layers_of(patched)[LAYER](x), resident)
        patched.partially_unload(patched.offload_device, 1e12)
        assert torch.equal(layers_of(patched)[LAYER](x), resident)
        assert not any(module.weight_function for module in layers_of(patched).values())
        patched.detach()


def test_only_a_budget_of_lora_factors_stays_on_the_gpu(model, quantized):
    patched = models.with_lora(quantized, models.lora(model))
    sample(patched)
    held, gpu = patched.model.octavo_adapters, torch.device("meta")
    sizes = [module.slot.lora.nbytes for module in held.layers.values() if module.slot.lora]
    budget = sum(sizes) // 2
    held.place(gpu, budget)
    try:
        assert budget - max(sizes) < held.bytes_on(gpu) <= budget
        assert held.bytes_on(gpu) + held.bytes_on(torch.device("cpu")) == sum(sizes)
    finally:
        held.take_off()


@pytest.mark.gpu
def test_factors_beyond_the_budget_are_streamed_from_pinned_ram(model, quantized):
    patched, x = models.with_lora(quantized, models.lora(model)), torch.randn(40, K, device="cuda")
    comfy.model_management.load_models_gpu([patched], force_full_load=True)
    held, layer = patched.model.octavo_adapters, layers_of(patched)[LAYER]
    resident, pinned_before = layer(x), comfy.model_management.TOTAL_PINNED_MEMORY
    held.place(x.device, 0)
    up = layer.slot.lora.up
    assert up.is_pinned() and all(torch.equal(layer(x), resident) for _ in range(3))
    held.take_off()
    assert not up.is_pinned() and pinned_before == comfy.model_management.TOTAL_PINNED_MEMORY


@pytest.mark.parametrize("has_float_source", [True, False])
def test_a_lora_larger_than_its_layer_is_merged_only_where_that_loses_nothing(model, has_float_source, caplog):
    plain, lora = quantize_model(model, Options()), models.random_models.random_lora(model, 0.1, rank=160)
    if not has_float_source:
        plain.model.octavo_state.source = lambda _: None
    patched = models.with_lora(plain, lora)
    result = sample(patched)
    assert (layers_of(patched)[LAYER].slot.lora is None) == has_float_source == ("larger than their" in caplog.text)
    assert snr(result, sample(models.with_lora(model, lora))) > snr(sample(plain), sample(model)) - 1
