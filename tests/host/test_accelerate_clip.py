"""Accelerate Text Encoder, after the real ComfyUI's loader, on a small Gemma 2 that can generate text."""

import inspect
import itertools
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import support.comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

import comfy.hooks
import comfy.model_management
import comfy.model_prefetch
import comfy.quant_ops
import comfy.sd
import nodes
from comfy_extras.nodes_hooks import SetClipHooks

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host import compat, text
from comfyui_octavo.host.model import encoder_takeover
from comfyui_octavo.host.model.linear import is_quantized
from comfyui_octavo.host.model.state import layers_of, state_of
from comfyui_octavo.host.model.warnings import warnings_of
from comfyui_octavo.nodes.accelerate_clip import OctavoAccelerateCLIP
from comfyui_octavo.nodes.load_clip import OctavoLoadCLIP
from comfyui_octavo.nodes.quantize import OctavoQuantizeCLIP
from support import gguf_extension, narrow, snr
from support.dialects import DIALECTS, E5M2, FP8, Dialect, as_tensor, scaled, write
from support.encoders import (
    PROMPT,
    gemma,
    shrink_gemma,
    small_gemma_in_a_folder,  # noqa: F401  (every test uses it)
)
from support.gguf_files import in_blocks

from language_models import Agreement, greedy_logits  # isort: skip  (`support` puts it on the path)

NAME = "encoder.safetensors"
LAYER = "gemma2_2b.transformer.model.layers.0.mlp.up_proj"
READ_BY_STOCK = comfy.quant_ops.QUANT_ALGOS
FLOAT = "with float activations"


def nvfp4(weight):
    return comfy.quant_ops.QuantizedTensor.from_float(weight.bfloat16(), "TensorCoreNVFP4Layout").state_dict("weight")


FORMATS = {
    "int8": DIALECTS["int8 convrot"],
    "fp8": DIALECTS["fp8"],
    "fp8_e5m2": Dialect(lambda weight: scaled(weight, E5M2, "tensor"), {"format": "float8_e5m2"}),
    "mxfp8": DIALECTS["mxfp8"],
    "nvfp4": Dialect(nvfp4, {"format": "nvfp4"}),
    **{f"w{bits}a8": narrow.dialect(f"w{bits}a8") for bits, name in narrow.NAMES.items() if name in READ_BY_STOCK},
}


@pytest.fixture
def stock(tmp_path):
    names = itertools.chain([NAME], (f"{number}_{NAME}" for number in itertools.count()))

    def load(*dialects, state=None, extra=None):
        name = next(names)  # Windows cannot replace a file that an earlier model still maps
        write(str(tmp_path / name), state or talkative(), *dialects, extra=extra)
        return nodes.CLIPLoader().load_clip(name, "lumina2")[0]

    return load


def talkative():
    """With a table this small, the blocks decide the next token, and it is not simply the last one again."""
    state = gemma()
    return state | {"model.embed_tokens.weight": state["model.embed_tokens.weight"] / 8}


def accelerated(clip, **inputs):
    output = OctavoAccelerateCLIP.execute(clip, **inputs)
    return output[0], [line for line in output.ui.as_dict()["text"][0].splitlines() if "Generate Text" not in line]


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize(PROMPT))


def generate(clip, prompt=PROMPT):
    return clip.generate(clip.tokenize(prompt), do_sample=False, max_length=6)


def lora():
    generator = torch.Generator().manual_seed(1)
    up, down = torch.randn(512, 4, generator=generator), torch.randn(4, 256, generator=generator) / 16
    return {f"text_encoders.{LAYER}.lora_up.weight": up, f"text_encoders.{LAYER}.lora_down.weight": down}


def with_lora(clip):
    return comfy.sd.load_lora_for_models(None, clip, lora(), 0, 1.0)[1]


def with_hook(clip):
    return SetClipHooks().apply_hooks(clip, False, True, comfy.hooks.create_hook_lora(lora(), 0, 1.0))[0]


def address(module):
    return (compat.codes_of(module.weight) if is_quantized(module) else module.weight).data_ptr()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_runs_on_the_very_same_bytes_and_the_parent_is_unchanged(stock, name):
    parent = stock(FORMATS[name])
    expected, (ours, lines) = encode(parent), accelerated(parent)
    assert lines == [f"Taken: 21 layers in {name}, {FLOAT}"]
    for path, module in layers_of(ours.patcher).items():
        assert address(module) == address(parent.cond_stage_model.get_submodule(path))
    assert snr(encode(ours), expected) > 38
    assert torch.equal(encode(parent), expected) and not layers_of(parent.patcher)


@pytest.mark.parametrize("name", ["int8", "fp8", "nvfp4"])
def test_activations_are_quantized_only_on_request(stock, name):
    parent = stock(FORMATS[name])
    (floats, _), (rounded, [line]) = accelerated(parent), accelerated(parent, activations="quantized")
    assert line.endswith("int8, with quantized activations") and rounded.cond_stage_model is not floats.cond_stage_model
    assert 25 < snr(encode(rounded), encode(floats)) < 50


def test_a_layer_that_the_file_keeps_in_full_precision_stays_so(stock):
    parent = stock(FORMATS["fp8"]._replace(metadata={**FP8, "full_precision_matrix_mult": True}), FORMATS["fp8"])
    [line] = accelerated(parent, activations="quantized")[1]
    assert f"11 layers in fp8, {FLOAT}" in line and "10 layers in fp8 as int8, with quantized" in line


def test_nodes_share_one_model_and_a_lora_runs_beside_the_weights(stock):
    parent = stock(FORMATS["nvfp4"])
    truth = encode(with_lora(in_float(parent, talkative())))
    patched = with_lora(parent)
    encode(patched)  # which has ComfyUI round the LoRA into the parent's weights
    plain, before = accelerated(parent)[0], accelerated(patched)[0]
    assert before.cond_stage_model is plain.cond_stage_model is not parent.cond_stage_model
    assert snr(encode(before), truth) > 38 > snr(encode(plain), truth)
    assert torch.equal(encode(with_lora(plain)), encode(before))


@pytest.mark.parametrize("hooked_side", ["ours", "the parent"])
def test_a_hook_on_a_float_layer_stays_out_of_the_other_encoder_that_shares_it(tmp_path, hooked_side):
    """ComfyUI writes a hook into the weight itself, and leaves it there after the prompt."""
    save_file(gemma(), tmp_path / NAME)
    parent = nodes.CLIPLoader().load_clip(NAME, "lumina2")[0]
    ours = OctavoQuantizeCLIP.execute(parent, "int8", keep_float=LAYER)[0]
    source, other = (ours, parent) if hooked_side == "ours" else (parent, ours)
    plain, expected, hooked = encode(source), encode(other), with_hook(source)
    first = encode(hooked)
    assert snr(first, plain) < 10 and torch.equal(encode(other), expected)
    assert torch.equal(encode(hooked), first) and torch.equal(encode(source), plain)


def test_float_layers_and_those_with_awq_scales_are_left_and_named(stock):
    awq = Dialect(lambda w: {**nvfp4(w), "pre_quant_scale": torch.rand(w.shape[1]) + 0.5}, {"format": "nvfp4"})
    parent = stock(FORMATS["int8"], awq, Dialect(lambda weight: {"weight": weight.bfloat16()}))
    ours, (taken, left) = accelerated(parent)
    assert taken == f"Taken: 7 layers in int8, {FLOAT}" and not warnings_of(ours.patcher)
    assert "7 layers in nvfp4 with AWQ scales" in left and "7 layers in float" in left
    assert snr(encode(ours), encode(parent)) > 38
    assert "layer by layer, because some layers run" in OctavoAccelerateCLIP.execute(parent).ui.as_dict()["text"][0]


def test_a_float_encoder_passes_through(tmp_path):
    save_file(gemma(), tmp_path / NAME)
    parent = nodes.CLIPLoader().load_clip(NAME, "lumina2")[0]
    ours, lines = accelerated(parent)
    assert ours.cond_stage_model is parent.cond_stage_model
    assert lines[:2] == ["Taken: nothing", "Left as they were: 21 layers in float"] and "Load CLIP (Octavo)" in lines[2]


def test_after_octavos_loader_it_takes_what_that_left_to_comfyui(stock):
    expected = encode(stock(FORMATS["nvfp4"], FORMATS["int8"]))
    loaded = OctavoLoadCLIP.execute(NAME, "lumina2", "as_saved")[0]
    ours, lines = accelerated(loaded)
    assert lines == [
        f"Taken: 11 layers in nvfp4, {FLOAT}",
        f"As an earlier Octavo node set them: 10 layers in int8, {FLOAT}",
    ]
    assert len(state_of(loaded.patcher).reasons) == 11 and not state_of(ours.patcher).reasons
    assert snr(encode(ours), expected) > 38
    assert accelerated(ours)[0].cond_stage_model is ours.cond_stage_model


def test_after_comfyui_ggufs_loader():
    def type_of(key, tensor):
        return "F16" if "layers.2.mlp.up_proj" in key else "Q4_K" if "mlp" in key else "Q8_0"

    state = {key: tensor for key, tensor in gemma().items() if in_blocks(key, tensor)}
    packed = {key: gguf_extension.packed(tensor, type_of(key, tensor)) for key, tensor in state.items()}
    options = {"custom_operations": gguf_extension.Operations}
    parent = comfy.sd.load_text_encoder_state_dicts([gemma() | packed], model_options=options)
    parent.patcher.__class__ = gguf_extension.GGUFModelPatcher
    exact = comfy.sd.load_text_encoder_state_dicts([gemma() | {key: each.floats() for key, each in packed.items()}])
    ours, lines = accelerated(with_lora(parent))
    assert lines == [
        f"Taken: 12 layers in Q8_0, {FLOAT}; 8 layers in Q4_K, {FLOAT}",
        "Left as they were: 1 layer in float",
    ]
    assert address(layers_of(ours.patcher)[LAYER]) == address(parent.cond_stage_model.get_submodule(LAYER))
    assert snr(encode(ours), encode(with_lora(exact))) > 35


def test_a_gpu_without_triton_keeps_comfyuis_layers(stock, monkeypatch, caplog):
    parent = stock(FORMATS["int8"])
    parent.patcher.load_device = torch.device("cuda", 0)
    for module in (encoder_takeover, text):
        monkeypatch.setattr(module, "runs_triton", lambda device: False)
    assert accelerated(parent)[1] == ["Taken: nothing", "Left as they were: 21 layers in int8_tensorwise"]
    assert "octavo doctor" in caplog.text


def test_bad_inputs_are_refused_in_words(stock):
    with pytest.raises(OctavoError, match="The clip input is empty"):
        accelerated(None)
    with pytest.raises(OctavoError, match="Unknown activations 'int8'"):
        accelerated(stock(FORMATS["int8"]), activations="int8")


def in_float(clip, state):
    """ComfyUI's model of the same values. In bfloat16, its own int8 layers would round their inputs too."""
    modules = {name: module for name, module in clip.cond_stage_model.named_modules() if is_quantized(module)}
    values = {f"{name.partition('transformer.')[2]}.weight": each.weight.dequantize() for name, each in modules.items()}
    return comfy.sd.load_text_encoder_state_dicts([state | values])


def says_the_same(ours, truth, prompt=PROMPT):
    """Up to a tie. On a GPU both generate in bfloat16."""
    agreement = Agreement.of(*(greedy_logits(clip, clip.tokenize(prompt), 6) for clip in (ours, truth)))
    return agreement.snr > 28 and (agreement.gap is None or agreement.gap < 6)


@pytest.mark.parametrize("name", ["int8", "nvfp4"])
def test_prompts_of_other_lengths_generate_what_stock_does(stock, name):
    parent, prompts = stock(FORMATS[name]), [PROMPT, "dusk", f"{PROMPT} at a house", PROMPT]
    truth, ours = in_float(parent, talkative()), accelerated(parent)[0]
    assert len({tuple(generate(truth, prompt)) for prompt in prompts}) > 1
    assert [says_the_same(ours, truth, prompt) for prompt in prompts] == [True] * 4


def test_a_quantized_head_of_its_own_gives_the_logits(stock, monkeypatch):
    """ComfyUI takes this layer's weight, and goes around its `forward`."""
    tied = stock(FORMATS["int8"])
    shrink_gemma(monkeypatch, lm_head=True)
    head = {
        **scaled(gemma()["model.embed_tokens.weight"].float().flip(0)),
        "comfy_quant": as_tensor({"format": "int8_tensorwise"}),
    }
    state = {key: tensor for key, tensor in talkative().items() if "lm_head" not in key}
    parent = stock(FORMATS["int8"], state=state, extra={f"model.lm_head.{part}": each for part, each in head.items()})
    truth, ours = in_float(parent, state), accelerated(parent)[0]
    assert len(layers_of(ours.patcher)) == 22 and says_the_same(ours, truth) and not says_the_same(ours, tied)


def test_cancel_stops_generation_at_the_next_layer_and_the_next_prompt_is_right(stock):
    ours = with_lora(accelerated(stock(FORMATS["int8"]))[0])
    expected, calls = generate(ours, "dusk"), []

    def cancel_in_the_third_token(*_):
        calls.append(None)
        comfy.model_management.interrupt_current_processing(len(calls) >= 2 * 21 + 5)

    hooks = [module.register_forward_hook(cancel_in_the_third_token) for module in layers_of(ours.patcher).values()]
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        generate(ours)
    for hook in hooks:
        hook.remove()
    assert len(calls) == 2 * 21 + 5 and generate(ours, "dusk") == expected


@pytest.mark.skipif(not hasattr(comfy.model_prefetch, "_drop_graph"), reason="needs ComfyUI 0.33")
def test_comfyuis_graphs_do_not_outlast_a_change_of_lora(stock):
    """Dynamic VRAM, which marks and captures the blocks, needs a GPU and a server. So its traces are set here."""
    plain, resets = accelerated(stock(FORMATS["int8"]))[0], []
    block = plain.cond_stage_model.get_submodule(LAYER.removesuffix(".mlp.up_proj"))
    for clip in (with_lora(plain), plain):
        block._v_block, block._comfy_graph = object(), {"graph": SimpleNamespace(reset=lambda: resets.append(None))}
        clip.load_model()
        assert hasattr(block, "_v_block") and not hasattr(block, "_comfy_graph")
    assert len(resets) == 2


def test_comfyui_is_kept_from_capturing_a_lora_that_is_fetched_at_each_call(stock):
    source = inspect.getsource(comfy.model_prefetch.prefetch_queue_pop)
    assert "CUDAGraph" not in source or 'and getattr(module, "_v_block", None) is not None' in source
    ours = with_lora(accelerated(stock(FORMATS["int8"]))[0])
    ours.load_model()
    block = ours.cond_stage_model.get_submodule(LAYER.removesuffix(".mlp.up_proj"))
    block._v_block = object()
    ours.patcher.load_device = torch.device("meta")  # where the factors are not
    ours.patcher.partially_unload(ours.patcher.offload_device, 0)
    assert not hasattr(block, "_v_block")


@pytest.mark.gpu
@pytest.mark.parametrize("has_lora", [False, True], ids=["plain", "LoRA"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_tokens_layers_replay_rightly_if_captured_as_comfyui_would(stock, name, has_lora):
    """It runs a block once on a side stream, captures the second run there, and replays that for each later token."""
    ours = accelerated(stock(FORMATS[name]))[0]
    ours = with_lora(ours) if has_lora else ours
    ours.load_model()
    mlp = ours.cond_stage_model.get_submodule(LAYER.removesuffix(".up_proj"))
    x = torch.randn(1, 1, 256, device=ours.patcher.load_device, dtype=torch.bfloat16)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        mlp(x)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        y = mlp(x)
    torch.cuda.current_stream().wait_stream(stream)
    for rows in (1, 40, 7):
        mlp(torch.randn_like(x).repeat(1, rows, 1))  # other calls, whose memory must not be the graph's
        x.normal_()
        graph.replay()
        assert torch.equal(y, mlp(x))
