"""ComfyUI's convolutional VAEs, with their operators deferred."""

import copy

import pytest
import torch

from support import DEVICE, narrow_vaes, snr

# isort: split
import comfy.ops
from comfy.ldm.lightricks.vae import causal_video_autoencoder
from comfy.ldm.modules.diffusionmodules import model as sd_model

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.fusion.pixels import fuser
from comfyui_octavo.host.vae import fused
from comfyui_octavo.runtime import conv


@pytest.fixture(autouse=True)
def _as_in_comfyui():
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with collect_warnings() as warnings:
            yield
        assert not warnings


def run(vae, method, x, **options):
    torch.manual_seed(0)
    return getattr(vae, method)(x, **options)


def in_int8(module, weight):
    return conv.quantize_filter(weight) if conv.fits_int8(weight.shape) else None


@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize("name", narrow_vaes.VAES)
def test_a_family_is_fused_and_gives_comfyuis_result(name, method):
    model, x = narrow_vaes.model(name), narrow_vaes.given(name, method)
    vae, truth = fused.FusedVAE(model), run(model, method, x)
    result = run(vae, method, x)
    assert type(result) is torch.Tensor and snr(result, truth) > 90 and "is fused" in vae.summary()[0]
    assert method == "decode" or result.is_contiguous()
    assert 27 < snr(run(vae, method, x, int8=in_int8), truth) < 60


@pytest.mark.parametrize("name", ["sd", "wan", "wan22", "ltx"])
def test_no_norm_activation_padding_or_cache_is_left_to_torch(name, monkeypatch):
    works, deferred = [], fuser.run_deferred
    monkeypatch.setattr(fuser, "run_deferred", lambda work, *rest: works.append(work) or deferred(work, *rest))
    fused.FusedVAE(narrow_vaes.model(name)).decode(narrow_vaes.given(name, "decode"))
    around_attention_and_upsampling = {"reshape", "permute", "view", "chunk", "repeat_interleave", "__eq__"}
    on_a_first_frame = {"__getitem__", "zeros_like"} if name == "wan22" else set()
    assert works[-1].left_to_torch.keys() <= around_attention_and_upsampling | on_a_first_frame


@pytest.mark.parametrize("name", ["sd", "wan", "ltx"])
def test_in_bfloat16_it_is_as_close_to_float32_as_comfyui(name, monkeypatch):
    exact, model = narrow_vaes.model(name), narrow_vaes.model(name, torch.bfloat16)
    exact = copy.deepcopy(exact)
    exact.load_state_dict(model.state_dict())
    for each in (exact, model):
        monkeypatch.setattr(each, "decode_noise_scale", 0.0, raising=False)
    x = narrow_vaes.given(name, "decode", torch.bfloat16)
    truth = exact.decode(x.float())
    assert snr(fused.FusedVAE(model).decode(x), truth) > snr(model.decode(x), truth) - 0.5


@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize("chunk_bytes", [1, 5000, 12000])
def test_ltx_in_chunks_as_on_a_small_card(method, chunk_bytes, monkeypatch):
    for limit in ("MIN_CHUNK_SIZE", "MAX_CHUNK_SIZE"):
        monkeypatch.setattr(causal_video_autoencoder, limit, chunk_bytes)
    model, x = narrow_vaes.model("ltx"), narrow_vaes.given("ltx", method)
    assert snr(run(fused.FusedVAE(model), method, x), run(model, method, x)) > 90


@pytest.mark.parametrize("name", ["wan", "ltx"])
def test_the_error_of_int8_has_no_seams_bands_or_flicker(name, monkeypatch):
    """It is about the same in each frame, row and column, although the frames come in chunks."""
    for limit in ("MIN_CHUNK_SIZE", "MAX_CHUNK_SIZE"):
        monkeypatch.setattr(causal_video_autoencoder, limit, 60000)
    model = narrow_vaes.model(name)
    x = torch.randn(*narrow_vaes.given(name, "decode").shape[:3], 6, 6).to(DEVICE)
    error = run(fused.FusedVAE(model), "decode", x, int8=in_int8) - run(model, "decode", x)
    for axis in (2, 3, 4):
        levels = error.movedim(axis, 0).flatten(1).square().mean(1).sqrt()
        assert 0 < levels.max() < 1.5 * levels.median(), (axis, levels)


def test_ltx_writes_into_the_buffer_that_it_is_given():
    model, x = copy.deepcopy(narrow_vaes.model("ltx")), narrow_vaes.given("ltx", "decode")
    buffer = torch.zeros(model.decode_output_shape(x.shape))
    run(fused.FusedVAE(model), "decode", x, output_buffer=buffer)
    assert snr(buffer, run(model, "decode", x)) > 90


@pytest.mark.parametrize("name", ["sd", "wan"])
def test_weights_that_are_patched_and_then_overwritten_as_streamed_ones_are(name, monkeypatch):
    model, x = copy.deepcopy(narrow_vaes.model(name)), narrow_vaes.given(name, "decode")
    for module in model.modules():
        if isinstance(module, comfy.ops.CastWeightBiasOp):
            module.weight_function, module.bias_function = [lambda weight: weight * 1.1], [lambda bias: bias + 0.1]

    def overwrite(module, weight, bias, stream):
        with torch._C.DisableTorchFunction():  # as a copy that dynamic VRAM makes
            weight.fill_(torch.nan), bias.fill_(torch.nan)

    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", overwrite)
    assert snr(fused.FusedVAE(model).decode(x), model.decode(x)) > 90


@pytest.mark.gpu
def test_comfyuis_direct_call_of_cudnn_is_fused_too(monkeypatch):
    monkeypatch.setattr(comfy.ops, "NVIDIA_MEMORY_CONV_BUG_WORKAROUND", True)
    model, x = narrow_vaes.model("wan", torch.bfloat16), narrow_vaes.given("wan", "decode", torch.bfloat16)
    dimensions, convolution = set(), torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda x, *rest: dimensions.add(x.ndim) or convolution(x, *rest))
    assert snr(fused.FusedVAE(model).decode(x), model.decode(x)) > 30
    assert 5 not in dimensions  # where ComfyUI avoids it, it needs several times the memory
    assert fused.fuser.latest["float convolutions"] > 100


@pytest.mark.gpu
def test_a_picture_too_small_to_gain_is_left():
    model, x = narrow_vaes.model("sd"), narrow_vaes.given("sd", "decode")
    vae = fused.FusedVAE(model, compression=2)
    assert torch.equal(vae.decode(x), model.decode(x)) and "so small" in vae.summary()[0]
    vae.decode(x.repeat(1, 1, 24, 24))
    assert "is fused" in vae.summary()[0]


def test_what_comfyui_fuses_itself_or_a_node_has_compiled_is_left(monkeypatch):
    x = narrow_vaes.given("sd", "decode")
    model = copy.deepcopy(narrow_vaes.model("sd"))
    vae = fused.FusedVAE(model)
    monkeypatch.setattr(sd_model, "fused_norm_served", lambda device, dtype: True, raising=False)
    model.decoder.mid.block_1.fused_norm = True
    assert torch.equal(vae.decode(x), model.decode(x)) and "this ComfyUI fuses it" in vae.summary()[0]
    vae.decode(x, int8=in_int8)
    assert "int8 convolutions" in vae.summary()[0]
    model.decoder.conv_in._compiled_call_impl = model.decoder.conv_in._call_impl
    assert torch.equal(vae.decode(x), model.decode(x)) and "compiled" in vae.summary()[0]
