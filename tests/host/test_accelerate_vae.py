"""Accelerate VAE against ComfyUI's own VAE on the same weights."""

import copy
import functools

import pytest
import torch

from support import small_vaes, snr  # isort: skip  (starts ComfyUI)

import comfy.model_management
import comfy.sd
from comfy.taesd.taesd import TAESD

from comfyui_octavo.errors import OctavoError, collect_warnings
from comfyui_octavo.host.model.state import layers_of
from comfyui_octavo.host.vae import trial
from comfyui_octavo.host.vae.accelerated import accelerate_vae, status
from comfyui_octavo.host.vae.fused import FusedVAE
from comfyui_octavo.nodes.accelerate_vae import OctavoAccelerateVAE

EXACT = 60 if torch.cuda.is_available() else 80
FAMILIES = ["sd", "wan", "ltx", "h3"]

loaded = functools.cache(small_vaes.load)


def teardown_module():
    loaded.cache_clear()  # a patcher cannot be freed while Python exits


@pytest.fixture(autouse=True)
def _as_a_node_runs(monkeypatch):
    monkeypatch.setattr(trial, "_FEWEST_PIXELS", 0)
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def accelerated(vae, precision="as_saved"):
    return OctavoAccelerateVAE.execute(vae, precision)[0]


def decode(vae, latent, method="decode", **options):
    torch.manual_seed(1)  # LTX's decoder adds noise
    return getattr(vae, method)(latent, **options) - 0.5


def line(vae, start):
    [found] = (text for text in status(vae) if text.startswith(start))
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_it_decodes_and_encodes_as_the_parent_does_and_leaves_it_alone(family):
    parent, latent = loaded(family), small_vaes.latent(family)
    truth = decode(parent, latent)
    before = [set(vars(module)) for module in parent.first_stage_model.modules()]
    vae = accelerated(parent)
    with collect_warnings() as warnings:
        pictures = decode(vae, latent)
        frames = (truth + 0.5).flatten(0, -4)[:9]
        assert snr(vae.encode(frames), parent.encode(frames)) > EXACT
    assert snr(pictures, truth) > EXACT and pictures.stride() == truth.stride() and not warnings
    assert vae.patcher is parent.patcher and vae.octavo_work.can_transfer
    assert line(vae, "Decoded") and line(vae, "Encoded")
    after = [set(vars(module)) for module in parent.first_stage_model.modules()]
    assert not {"decode", "encode", "forward"} & set().union(*after) - set().union(*before)
    assert torch.equal(decode(parent, latent), truth)


@pytest.mark.parametrize("family", ["sd", "wan", "h3"])
def test_in_tiles(family):
    parent, latent = loaded(family), small_vaes.latent(family)[:1]
    vae, tiles = accelerated(parent), dict(tile_x=4, tile_y=4, overlap=1)
    truth = decode(parent, latent, "decode_tiled", **tiles)
    assert snr(decode(vae, latent, "decode_tiled", **tiles), truth) > EXACT
    frames, tiles = (truth + 0.5).flatten(0, -4)[:5], dict(tile_x=32, tile_y=32, overlap=8)
    assert snr(vae.encode_tiled(frames, **tiles), parent.encode_tiled(frames, **tiles)) > EXACT


def test_it_falls_back_to_tiles_when_vram_runs_out():
    parent, latent = loaded("sd"), small_vaes.latent("sd")

    def fail_once(module, args):
        hook.remove()
        raise comfy.model_management.OOM_EXCEPTION("out of memory")

    pictures = []
    for vae in (parent, accelerated(parent)):
        decode(vae, latent)
        hook = parent.first_stage_model.decoder.register_forward_pre_hook(fail_once)
        pictures.append(decode(vae, latent))
    assert snr(pictures[1], pictures[0]) > EXACT


def test_each_node_shows_its_own_decodes(monkeypatch):
    shown = []
    monkeypatch.setattr("comfyui_octavo.host.vae.accelerated.show_text", lambda *message: shown.append(message))
    _, second = (accelerate_vae(loaded("sd"), node=node) for node in ("7", "8"))
    second.decode(small_vaes.latent("sd"))
    [(node, text)] = shown
    assert node == "8" and text.startswith("Decoded 2 x 40 x 48 in ") and "The decoder " in text


def test_the_text_is_about_the_latest_picture(monkeypatch):
    vae, latent = accelerated(loaded("sd")), small_vaes.latent("sd")
    for is_small, words in ((False, "is fused"), (True, "so small a picture")):
        monkeypatch.setattr(FusedVAE, "_is_too_small", lambda *_, answer=is_small: answer)
        decode(vae, latent)
        assert words in line(vae, "The decoder")


def test_a_batch_that_is_decoded_in_parts():
    parent, latent = copy.copy(loaded("sd")), small_vaes.latent("sd")
    parent.memory_used_decode = lambda *_: parent.patcher.get_free_memory(parent.device) * 0.6
    assert snr(decode(accelerated(parent), latent), decode(parent, latent)) > EXACT


def test_pictures_of_a_shape_that_was_not_foreseen():
    parent, latent = copy.copy(loaded("sd")), small_vaes.latent("sd")
    parent.upscale_ratio = 4
    assert snr(decode(accelerated(parent), latent), decode(parent, latent)) > EXACT


def test_another_nodes_process_output_sees_whole_pictures():
    parent, latent = copy.copy(loaded("sd")), small_vaes.latent("sd")
    parent.process_output = lambda image: image.sub_(image.mean((2, 3), keepdim=True))
    assert snr(decode(accelerated(parent), latent), decode(parent, latent)) > EXACT


def test_what_cannot_be_improved_passes_through_and_the_node_says_why():
    class Theirs(comfy.sd.VAE):
        pass

    theirs, patched, sound = (copy.copy(loaded("sd")) for _ in range(3))
    theirs.__class__, patched.decode, sound.latent_dim = Theirs, lambda latent: latent, 1
    reasons = {
        comfy.sd.VAE(TAESD().state_dict()): "a tiny autoencoder",
        comfy.sd.VAE({}): "holds no VAE",
        theirs: "another extension's Theirs",
        patched: "replaced its decode",
        sound: "does not make pictures",
    }
    for vae, reason in reasons.items():
        output = OctavoAccelerateVAE.execute(vae, "int8")
        assert output[0] is vae and reason in output.ui.value
    with pytest.raises(OctavoError, match="vae input is empty"):
        OctavoAccelerateVAE.execute(None)


def test_a_later_node_may_replace_the_models_decode(monkeypatch):
    vae, latent = accelerated(loaded("sd")), small_vaes.latent("sd")
    monkeypatch.setitem(vars(vae.first_stage_model), "decode", lambda z: torch.zeros(len(z), 3, 8, 8))
    assert torch.equal(decode(vae, latent), torch.zeros(2, 8, 8, 3))


def test_an_object_patch_leaves_nothing_of_ours_on_the_shared_model():
    parent, latent = small_vaes.load("sd"), small_vaes.latent("sd")
    vae = accelerated(parent)
    vae.patcher = vae.patcher.clone()
    vae.patcher.add_object_patch("decode", lambda z: torch.zeros(len(z), 3, 8, 8))
    assert torch.equal(decode(vae, latent), torch.zeros(2, 8, 8, 3))
    decode(parent, latent)
    assert accelerated(parent) is not parent


@pytest.mark.parametrize("precision", ["as_saved", "int8"])
def test_a_hook_that_comes_after_the_first_decode_may_write_in_place(precision, monkeypatch):
    def double(module, args, result):
        result.contiguous().mul_(2)

    monkeypatch.setattr(FusedVAE, "_is_too_small", lambda *_: False)  # as this latent is on a GPU
    parent, latent = loaded("sd"), small_vaes.latent("sd")
    vae = accelerated(parent, precision)
    decode(vae, latent)
    with parent.first_stage_model.decoder.mid.block_1.register_forward_hook(double):
        assert snr(decode(vae, latent), decode(parent, latent)) > EXACT
    assert "another node's code" in line(vae, "The decoder") and vae.octavo_work.verdict is None


def test_a_later_node_may_give_a_copy_another_model():
    """As Select VAE Device does."""
    vae, other, latent = accelerated(loaded("sd")), small_vaes.load("sd"), small_vaes.latent("sd")
    other.first_stage_model.decoder.conv_out.weight.neg_()
    moved = copy.copy(vae)
    moved.patcher, moved.first_stage_model = other.patcher, other.first_stage_model
    assert snr(decode(moved, latent), decode(other, latent)) > EXACT
    assert snr(decode(vae, latent), decode(loaded("sd"), latent)) > EXACT


# int8


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_is_close_and_the_same_whatever_ran_before(family, monkeypatch):
    monkeypatch.setattr(trial, "ENOUGH_DB", 30)  # random weights pass on more noise than trained ones
    parent, latent = loaded(family), small_vaes.latent(family)
    vae = accelerated(parent, "int8")
    first = decode(vae, latent)
    assert 20 < snr(first, decode(parent, latent)) < 70
    assert vae.octavo_work.verdict.in_int8 and not vae.octavo_work.verdict.in_float
    decode(vae, small_vaes.latent(family, 1) * 30)
    assert torch.equal(decode(vae, latent), first)


def test_encoding_stays_exact_in_int8():
    parent, pictures = loaded("sd"), torch.rand(1, 32, 32, 3)
    assert snr(accelerated(parent, "int8").encode(pictures), parent.encode(pictures)) > EXACT


def test_a_convolution_that_int8_would_harm_stays_in_float_and_is_listed(monkeypatch):
    monkeypatch.setattr(trial, "ENOUGH_DB", 35)
    parent, latent = small_vaes.load("sd"), small_vaes.latent("sd")
    block = parent.first_stage_model.decoder.up[0].block[1]
    block.norm2.bias[0], block.conv2.weight[:, 0] = 1000, 0  # a huge channel that the layer ignores drowns the rest
    vae = accelerated(parent, "int8")
    assert snr(decode(vae, latent), decode(parent, latent)) > 20
    assert "up.0.block.1.conv2" in line(vae, "Too far") and "mid.block_1.conv1" in vae.octavo_work.verdict.in_int8


def test_a_vae_that_earns_nothing_decodes_exactly(monkeypatch):
    monkeypatch.setattr(trial, "ENOUGH_DB", 100)
    parent, latent = loaded("sd"), small_vaes.latent("sd")
    vae = accelerated(parent, "int8")
    assert snr(decode(vae, latent), decode(parent, latent)) > EXACT and line(vae, "int8: none of")


@pytest.mark.gpu
def test_a_picture_too_small_to_repay_a_trial_stays_exact(monkeypatch):
    monkeypatch.setattr(trial, "_FEWEST_PIXELS", 1000)
    parent, latent = loaded("sd"), small_vaes.latent("sd")
    vae = accelerated(parent, "int8")
    assert snr(decode(vae, latent), decode(parent, latent)) > EXACT and line(vae, "int8: not used")


def test_the_trial_takes_the_most_detailed_piece():
    latent = torch.ones(3, 4, 5, 64, 96)
    latent[1, :, :, 40:56, 70:90] = torch.randn(4, 5, 16, 20)
    piece = trial.piece_of(latent, 8)
    assert piece.shape == (1, 4, 2, 32, 32) and (piece != 1).sum() == 4 * 2 * 16 * 20


# A transformer


def test_a_transformers_blocks_are_fused():
    vae = accelerated(loaded("h3"))
    decode(vae, small_vaes.latent("h3"))
    assert line(vae, "transformer_blocks 0-1: fused (5 other passes")  # two are the norm and RoPE of q and k


def test_nodes_share_one_rounded_transformer():
    parent = loaded("h3")
    first, second = (accelerated(parent, "int8") for _ in range(2))
    assert first.first_stage_model is second.first_stage_model is first.patcher.model
    assert len(layers_of(first.patcher)) == 8 and not layers_of(parent.patcher)
    assert first.model_size() < parent.model_size()
    torch.testing.assert_close(first.get_sd(), parent.get_sd(), rtol=0, atol=0)


@pytest.mark.skipif(not small_vaes.HAS_H3_IN_INT8, reason="this ComfyUI loads no int8 VAE")
@pytest.mark.parametrize("precision", ["as_saved", "int8"])
def test_an_int8_file_runs_on_our_kernels(precision):
    parent, latent = small_vaes.load("h3", in_int8=True), small_vaes.latent("h3")
    vae, truth = accelerated(parent, precision), decode(loaded("h3"), latent)
    assert snr(decode(vae, latent), truth) > snr(decode(parent, latent), truth) - 1
    assert line(vae, "Linears: 8 on") and line(vae, "transformer_blocks 0-1: fused")
