"""Generating and encoding through Accelerate Text Encoder, against the real ComfyUI's own blocks."""

import functools
import gc
import logging
import weakref
from types import FunctionType

import pytest
import torch

from support import models  # isort: skip  (starts ComfyUI)

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.sd
import comfy.text_encoders.llama as llama
from language_models import Agreement, as_clip, as_tokens, configured, generator_of, greedy_logits, outline

from comfyui_octavo.host import compat
from comfyui_octavo.host.compat import decoders
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.host.text import GENERATES, prompt, token_pass
from comfyui_octavo.host.text.block import Block
from comfyui_octavo.host.text.modules import NotInVram
from comfyui_octavo.nodes.accelerate_clip import OctavoAccelerateCLIP
from comfyui_octavo.nodes.quantize import OctavoQuantizeCLIP
from support import DEVICE, snr
from support.backends import own_device_state  # noqa: F401  (every test uses it)

SMALL = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "stop_tokens": []}
CONFIGS = {
    "qwen3": configured(llama.Qwen3_4BConfig, **SMALL),
    "qwen2.5": configured(llama.Qwen25_3BConfig, **SMALL, final_norm=False),
    "gemma3": configured(llama.Gemma3_4B_Config, **SMALL, sliding_attention=[6, False]),
    "gemma2": configured(llama.Gemma2_2B_Config, **SMALL),
    "merged": configured(llama.Qwen3_8BConfig, **SMALL, merged_qkv=True, merged_mlp=True),  # from ComfyUI 0.33 on
}
SHORT, LONG, TOKENS = as_tokens([5, 9, 70]), as_tokens(range(20, 31)), 9
CLOSE = 30 if DEVICE.type == "cuda" else 40  # dB. On a GPU, ComfyUI generates in bfloat16.


@pytest.fixture(autouse=True)
def _as_a_node_runs(caplog):
    caplog.set_level(logging.INFO, "octavo")
    with torch.inference_mode():
        yield


@pytest.fixture
def passes(monkeypatch):
    """Gets the place of each token that our pass ran."""
    places, run = [], token_pass.TokenPass.run

    def counted(self, x, place, rope_row):
        result = run(self, x, place, rope_row)
        places.append(place)
        return result

    monkeypatch.setattr(token_pass.TokenPass, "run", counted)
    return places


def stock(name="qwen3", *kinds):
    config = CONFIGS[name]
    weights = models.random_models.random_weights(outline(config), torch.bfloat16)
    weights = {key: each - (config.rms_norm_add and each.dim() == 1) * 1.0 for key, each in weights.items()}
    weights["model.embed_tokens.weight"] /= 8  # or the next token is simply the last one again
    return as_clip(config, weights.items(), kinds or ["int8"])


def in_float(clip):
    """The same values. In bfloat16, ComfyUI's own int8 layers would round their inputs too."""
    model = generator_of(clip)
    weights = ((key, each.dequantize().bfloat16().cpu()) for key, each in model.named_parameters())
    return as_clip(model.model.config, weights, ["bf16"])


def accelerated(clip):
    return OctavoAccelerateCLIP.execute(clip)[0]


def with_lora(clip, seed=1):
    generator, lora = torch.Generator().manual_seed(seed), {}
    for name, module in generator_of(clip).named_modules(prefix="text_encoders.model.transformer"):
        if name.endswith(("v_proj", "down_proj")):
            lora[f"{name}.lora_up.weight"] = torch.randn(module.out_features, 4, generator=generator) / 4
            lora[f"{name}.lora_down.weight"] = torch.randn(4, module.in_features, generator=generator) / 16
    return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]


def unfused(clip):
    """Our layers under ComfyUI's own blocks."""
    clip = clip.clone()
    clip.patcher.remove_injections("octavo_text")
    clip.patcher.is_injected = False
    return clip


def logits(clip, tokens=SHORT):
    return greedy_logits(clip, tokens, TOKENS)


def assert_agree(ours, theirs):
    agreement = Agreement.of(ours, theirs)
    assert agreement.snr > CLOSE and (agreement.gap is None or agreement.gap < 6), agreement


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "case", ["qwen3 int8", "qwen3 bf16", "gemma3 nvfp4 fp8 bf16", "gemma2 fp8", "qwen2.5 int8 bf16", "merged int8"]
)
def test_prompts_of_two_lengths_give_stocks_logits(case, passes, caplog):
    parent = stock(*case.split())
    before, floats = logits(parent), in_float(parent)
    expected, output = [logits(floats, tokens) for tokens in (SHORT, LONG)], OctavoAccelerateCLIP.execute(parent)
    assert output.ui.as_dict()["text"][0].endswith(GENERATES) == CONFIGS[case.split()[0]].final_norm
    for tokens, truth in zip((SHORT, LONG), expected, strict=True):
        assert_agree(logits(output[0], tokens), truth)
    assert passes == [*range(3, 11), *range(11, 19)]
    assert not warnings(caplog) and ("one replay each" in caplog.text) == (DEVICE.type == "cuda")
    assert torch.equal(logits(parent), before) and len(passes) == 16


@pytest.mark.parametrize("kind", ["int8", "bf16"])
def test_each_lora_is_used_and_none_stays(kind, passes):
    ours = accelerated(stock("gemma3", kind))
    plain = logits(ours)
    for seed in (1, 2):
        patched, before = with_lora(ours, seed), len(passes)
        result = logits(patched)
        assert len(passes) >= before + TOKENS - 1 and Agreement.of(result, plain).snr < 15
        assert_agree(result, logits(unfused(patched)))
    assert torch.equal(logits(ours), plain)


def test_it_outlasts_a_later_node_that_copies_the_model(passes):
    quantized = OctavoQuantizeCLIP.execute(accelerated(stock("qwen3", "bf16")), "int8")[0]
    assert_agree(logits(quantized), logits(unfused(quantized)))
    assert len(passes) == TOKENS - 1


def test_positions_that_are_not_the_places_in_the_cache(passes):
    """As after a picture."""

    def from_position_one(clip):
        clip.load_model()
        generator, found = generator_of(clip), []
        embeds = torch.randn(1, 5, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        generator.logits = lambda x: found.append(x[0, -1].float().cpu()) or x.new_zeros(1, 1, 200)
        generator.generate(embeds, False, TOKENS, position_ids=torch.tensor([[0, 1, 1, 1, 1]], device=DEVICE))
        del generator.logits
        return torch.stack(found)

    parent = stock()
    expected = from_position_one(in_float(parent))
    assert snr(from_position_one(accelerated(parent)), expected) > CLOSE and len(passes) == TOKENS - 1


def test_a_float16_head_is_not_converted_for_each_bfloat16_token():
    parent = stock()
    head = generator_of(parent).model.embed_tokens.half()
    compat.declare_dtype(head, "weight", torch.float16)
    ours, dtypes = accelerated(parent), []
    ours.load_model()
    generator = generator_of(ours)
    generator.logits = lambda x: dtypes.append(x.dtype) or type(generator).logits(generator, x)
    generator.generate(torch.randn(1, 3, 128, device=DEVICE), False, 3, execution_dtype=torch.bfloat16)
    assert dtypes == [torch.float16] * 3


def test_cancel_stops_at_the_next_token_and_frees_the_cache(passes, monkeypatch):
    ours = accelerated(stock())
    expected, caches, advanced = logits(ours, LONG), [], decoders.advanced

    def cancel_after_two_tokens(entries):
        caches.append(weakref.ref(entries[0][0]))
        comfy.model_management.interrupt_current_processing(len(caches) == 2)
        return advanced(entries)

    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr(decoders, "advanced", cancel_after_two_tokens)
        logits(ours)
    gc.collect()
    assert len(caches) == 2 and caches[0]() is None and torch.equal(logits(ours, LONG), expected)


def test_when_the_weights_leave_vram_comfyui_takes_over_for_a_while(passes, monkeypatch, caplog):
    parent, pinned, calls = stock(), token_pass.TokenPass._pinned, []

    def lost_at_the_third_token(self):
        calls.append(None)
        if len(calls) == 5:  # after it was made, checked and run twice
            raise NotInVram
        return pinned(self)

    monkeypatch.setattr(token_pass.TokenPass, "_pinned", lost_at_the_third_token)
    assert_agree(logits(accelerated(parent)), logits(in_float(parent)))
    assert passes == [3, 4, 9, 10] and "do not all fit in VRAM" in caplog.text and not warnings(caplog)


def test_a_hook_of_another_node_is_still_called(passes, caplog):
    ours, calls = accelerated(stock()), []
    generator_of(ours).model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(None))
    logits(ours), ours.encode_from_tokens(SHORT)
    assert len(calls) == TOKENS + 1 and not passes and "another node has hooked" in caplog.text


@pytest.mark.parametrize("path", ["mlp", "mlp.down_proj"])
def test_an_encoder_that_was_hooked_before_our_node_runs_as_before(path, passes, caplog):
    parent = stock()
    plain = parent.encode_from_tokens(LONG)
    generator_of(parent).model.layers[1].get_submodule(path).register_forward_hook(lambda _, __, y: y * 3)
    ours, truth = accelerated(parent), parent.encode_from_tokens(LONG)
    assert torch.equal(ours.encode_from_tokens(LONG), truth) and snr(plain, truth) < 30
    assert torch.equal(logits(ours), logits(parent)) and not passes and f"layers.1.{path}' in the loaded" in caplog.text


def test_a_sibling_on_the_cpu_of_a_machine_with_a_gpu_is_unloaded_first(monkeypatch):
    """Or what it has put into the model would be taken for another node's hook."""
    parent = stock("qwen3", "bf16")
    parent.patcher.load_device = torch.device("cpu")
    sibling = accelerated(parent)
    sibling.load_model()
    monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", list)
    assert layers_of(OctavoQuantizeCLIP.execute(parent, "int8")[0].patcher)


@pytest.mark.parametrize("kind", ["int8", "bf16"])
def test_a_replaced_attention_function_is_obeyed(kind, passes, monkeypatch):
    ours = accelerated(stock("qwen3", kind))
    plain, attend = logits(ours), llama.optimized_attention_for_device(DEVICE, small_input=True)
    tripled = functools.wraps(attend)(lambda *args, **kwargs: attend(*args, **kwargs) * 3)
    monkeypatch.setattr(comfy.ldm.modules.attention, attend.__name__, tripled)
    truth = logits(unfused(ours))
    assert torch.equal(logits(ours), truth) and snr(plain, truth) < 30 and len(passes) == TOKENS - 1


def test_a_hook_on_every_module_is_still_called(passes):
    ours, calls = accelerated(stock()), []
    mlp = generator_of(ours).model.layers[1].mlp
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        logits(ours), ours.encode_from_tokens(SHORT)
    assert calls.count(mlp) == TOKENS + 1 and not passes


class Steered(llama.MLP):
    def forward(self, x):
        return super().forward(x) * 3


def triple(monkeypatch, kind, name):
    method = getattr(kind, name)
    monkeypatch.setattr(kind, name, functools.wraps(method)(lambda self, x: method(self, x) * 3))


PATCHES = {
    "a subclass": lambda monkeypatch, decoder: monkeypatch.setattr(decoder.layers[1].mlp, "__class__", Steered),
    "the class": lambda monkeypatch, decoder: triple(monkeypatch, llama.MLP, "forward"),
    "the class's call": lambda monkeypatch, decoder: triple(monkeypatch, llama.MLP, "__call__"),
    "our class": lambda monkeypatch, decoder: triple(monkeypatch, type(decoder.layers[1].mlp.down_proj), "forward"),
    "RoPE": lambda monkeypatch, decoder: monkeypatch.setattr(llama, "apply_rope", lambda q, k, freqs_cis: (-q, k)),
    "an activation": lambda monkeypatch, decoder: monkeypatch.setattr(decoder.layers[1].mlp, "activation", torch.tanh),
    "the last norm": lambda monkeypatch, decoder: monkeypatch.setattr(decoder.norm, "forward", torch.neg),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_that_comes_after_the_check_is_obeyed_and_costs_nothing_once_undone(patch, passes, monkeypatch):
    ours = accelerated(stock())
    plain, conditioning = logits(ours), ours.encode_from_tokens(LONG)
    with monkeypatch.context() as patched:
        PATCHES[patch](patched, generator_of(ours).model)
        assert torch.equal(logits(ours), logits(unfused(ours))) and len(passes) == TOKENS - 1
        truth = unfused(ours).encode_from_tokens(LONG)
        assert snr(ours.encode_from_tokens(LONG), truth) > 38 > snr(conditioning, truth)
    assert torch.equal(logits(ours), plain) and len(passes) == 2 * (TOKENS - 1)


@pytest.mark.parametrize("kind", ["int8", "bf16"])
@pytest.mark.parametrize("of_the_class", [False, True])
def test_a_patch_under_a_layers_forward_is_obeyed(kind, of_the_class, passes, monkeypatch):
    ours = accelerated(stock("qwen3", kind))
    plain, layer = logits(ours), generator_of(ours).model.layers[1].mlp.down_proj
    owner = type(layer) if of_the_class else layer
    inner = owner.forward_comfy_cast_weights
    monkeypatch.setattr(owner, "forward_comfy_cast_weights", lambda *args: inner(*args) * 3)
    truth = logits(unfused(ours))
    assert torch.equal(logits(ours), truth) and snr(plain, truth) < 30 and len(passes) == TOKENS - 1


def test_a_model_with_a_loop_of_its_own_keeps_it():
    """As MiniMax Music has."""

    class Composer(llama.BaseLlama, torch.nn.Module):
        def generate(self):
            return "a song"

    parent = stock("qwen3", "bf16")
    owner = generator_of(parent)
    owner.__class__ = Composer
    output = OctavoAccelerateCLIP.execute(parent)
    output[0].load_model()
    assert owner.generate() == "a song" and "Generate Text" not in output.ui.as_dict()["text"][0]


CHANGES = {
    "the activation": (llama.MLP, lambda forward, self, x, **kwargs: forward(self, x, **kwargs) * 1.3),
    "the norm": (llama.RMSNorm, lambda forward, self, x: forward(self, x).roll(1, -1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_release_whose_blocks_differ_keeps_its_own(change, passes, monkeypatch, caplog):
    kind, changed = CHANGES[change]
    forward = kind.forward

    def released(*args, **kwargs):
        return changed(forward, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", FunctionType(released.__code__, vars(llama), closure=released.__closure__))
    ours = accelerated(stock())
    assert torch.equal(logits(ours), logits(unfused(ours))) and not passes
    assert torch.equal(ours.encode_from_tokens(LONG), unfused(ours).encode_from_tokens(LONG))
    assert ["layer by layer" in warning for warning in warnings(caplog)] == [True, True]


@pytest.mark.skipif(not hasattr(llama, "FixedKV"), reason="needs ComfyUI 0.33")
def test_on_comfyuis_fixed_cache_either_side_can_take_the_next_token(passes, monkeypatch):
    monkeypatch.setattr(llama.comfy_kitchen, "flash_attention_decode_is_available", lambda device: True)
    if DEVICE.type != "cuda":  # comfy-kitchen has this kernel only for a GPU

        def attend(q, keys, values, counts):
            q, keys, values = (part[:, : int(counts)].transpose(1, 2) for part in (q, keys, values))
            return torch.nn.functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True).transpose(1, 2)

        monkeypatch.setattr(llama.comfy_kitchen, "flash_attention_decode", attend)
    monkeypatch.setitem(CONFIGS, "fixed", configured(llama.Qwen3_4BConfig, **SMALL | {"head_dim": 128}, fixed_kv=True))
    parent, run = stock("fixed"), token_pass.TokenPass.run
    generator_of(parent).model.graph_dynamic_vbar_blocks = True  # its blocks then work on buffers of its own

    def lost_at_one_token(self, x, place, rope_row):
        if place == 5:
            raise NotInVram
        return run(self, x, place, rope_row)

    monkeypatch.setattr(token_pass.TokenPass, "run", lost_at_one_token)
    assert_agree(logits(accelerated(parent)), logits(in_float(parent)))
    assert passes == [3, 4, 9, 10]


@pytest.mark.parametrize("case", ["qwen3 nvfp4", "gemma3 fp8", "qwen2.5 int8", "merged int8"])
def test_a_prompt_is_encoded_by_fused_blocks(case, monkeypatch, caplog):
    parent, blocks, finish = stock(*case.split()), [], Block.finish
    padded = as_tokens([5, 9, 70, 0, 0], [8, 7, 6, 5, 4])
    expected = [parent.encode_from_tokens(tokens) for tokens in (SHORT, padded, LONG, SHORT)]
    monkeypatch.setattr(prompt, "precompile_prompt", lambda *_: None)
    monkeypatch.setattr(Block, "finish", lambda self, *args: blocks.append(self.window) or finish(self, *args))
    ours = accelerated(parent)
    for tokens, truth in zip((SHORT, padded, LONG, SHORT), expected, strict=True):
        assert snr(ours.encode_from_tokens(tokens), truth) > 38
    assert len(blocks) >= 6 and not warnings(caplog)
