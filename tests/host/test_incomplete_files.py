"""Files that lack a tensor, or hold some that ComfyUI has no place for: in the loaders and on the command line."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support import models, outlines  # isort: skip  (starts ComfyUI)

import comfy.ops
import comfy.sd
import comfy.sd1_clip
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.text_encoders import llama, t5, z_image
from execution import full_type_name

from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.cli import main
from comfyui_octavo.errors import OctavoError, collect_warnings
from comfyui_octavo.host.files import encoder_outline
from comfyui_octavo.host.files.encoder_loading import load_clip
from comfyui_octavo.host.files.loading import load_checkpoint, load_diffusion_model
from comfyui_octavo.host.files.outline import outline
from comfyui_octavo.quant.plan import Options
from support.dialects import PREFIX
from support.outlines import write_zeros

shapes = functools.cache(outlines.shapes)


@pytest.fixture(autouse=True)
def _as_the_executor_runs_nodes():
    with torch.inference_mode():
        yield


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.safetensors")


def without(tensors, *starts):
    assert all(any(name.startswith(start) for name in tensors) for start in starts)
    return {name: value for name, value in tensors.items() if not name.startswith(starts)}


def warnings_for(path, tensor_shapes):
    with collect_warnings() as warnings:
        outline(ModelFile(write_zeros(path, tensor_shapes)))
    return warnings


@pytest.mark.parametrize("family", outlines.SETTINGS)
def test_a_complete_file_passes_in_silence(path, family):
    assert warnings_for(path, shapes(family)) == []


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("WAN22_S2V", "cond_encoder.weight"),
        ("WAN22_S2V", "casual_audio_encoder.weights"),
        ("WAN21_T2V", "patch_embedding.bias"),
        ("Flux", "final_layer.linear.bias"),
        ("PixArtSigma", "final_layer.scale_shift_table"),  # starts at random
        ("RT_DETR_v4", "backbone.stem.stem1.bn.weight"),
        ("RT_DETR_v4", "backbone.stem.stem1.bn.running_var"),
        # ComfyUI detects a variant, or the model, by these:
        ("WAN21_Vace", "vace_patch_embedding.weight"),
        ("WAN21_Vace", "vace_patch_embedding."),
        ("WAN21_I2V", "img_emb.proj.0.bias"),
        ("WAN21_Camera", "control_adapter.conv.weight"),
        ("WAN22_S2V", "casual_audio_encoder.encoder.final_linear.weight"),
        ("WAN22_Animate", "face_adapter.fuser_blocks.0.k_norm.weight"),
        ("WAN21_SCAIL", "patch_embedding_pose.weight"),
        ("Flux", "guidance_in.in_layer.weight"),
        ("WAN21_T2V", "head.modulation"),
        ("QwenImage", "txt_norm.weight"),
        # and counts blocks up to the first gap:
        ("WAN21_T2V", "blocks.1"),
        ("Flux", "single_blocks.1"),
    ],
)
def test_a_lost_tensor_is_named(path, family, lost):
    with pytest.raises(OctavoError, match=rf"'{lost}\w*' of .*model\.safetensors' is missing"):
        load_diffusion_model(write_zeros(path, without(shapes(family), lost)), Options())


def test_sd3_needs_its_positions(path):
    save_file(without(models.state_dict("sd3"), "pos_embed"), path)
    with pytest.raises(OctavoError, match=r"pos_embed.* is missing"):
        load_diffusion_model(path, Options())


@pytest.mark.parametrize(
    ("family", "omitted"),
    [
        ("PixArtSigma", ("y_embedder.y_embedding",)),
        ("RT_DETR_v4", ("decoder.anchors", "decoder.decoder.up", "backbone.stem.stem1.bn.num_batches_tracked")),
        ("WAN22_Animate", ("motion_encoder.enc.net_app.convs.1.skip.0.kernel",)),
        ("Flux", ("guidance_in.",)),  # which is Schnell
    ],
)
def test_what_a_model_computes_or_never_reads_may_be_absent(path, family, omitted):
    assert warnings_for(path, without(shapes(family), *omitted)) == []


def test_unused_layers_are_said_and_other_extras_are_not(path):
    extras = {"model_sampling.sigmas": (1000,), "logvar": (1000,)}
    assert warnings_for(path, shapes("WAN21_T2V") | extras) == []
    extras |= {"ip_adapter.0.to_k.weight": (8, 8), "ip_adapter.1.to_k.weight": (8, 8), "ip_adapter.1.to_k.bias": (8,)}
    (warning,) = warnings_for(path, shapes("WAN21_T2V") | extras)
    assert "WAN21_T2V, which has no place for 2 layers of it, such as 'ip_adapter'" in warning


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: without(found, "vace_patch_embedding.weight"), "vace_patch_embedding.weight"),
        (lambda found: without(found, "blocks.1.ffn.2.weight"), "blocks.1.ffn.2.weight"),
        (lambda found: found | {"blocks.1.ffn.2.weight": (256, 256)}, "where the model needs [256, 512]"),
        (lambda found: found | {"blocks.1.norm3.weight": (128,)}, "where the model needs [256]"),
    ],
)
def test_the_commands_refuse_what_the_loaders_do(tmp_path, path, change, message, capsys):
    write_zeros(path, change(shapes("WAN21_Vace")))
    target = tmp_path / "out.safetensors"
    assert main(["inspect", path]) == main(["convert", path, str(target)]) == 1
    assert capsys.readouterr().err.count(message) == 2 and not target.exists()
    assert main(["inspect", path, "--no-model-check"]) == 0


def test_leftovers_of_another_variant_are_only_unused(path):
    leftovers = {name: shape for name, shape in shapes("WAN21_I2V").items() if "_img." in name}
    (warning,) = warnings_for(path, shapes("WAN21_T2V") | leftovers)
    assert "WAN21_T2V, which has no place for" in warning


@pytest.mark.parametrize("lost", ["cond_encoder.weight", "cond_encoder.", "trainable_cond_mask."])
def test_convert_writes_nothing_that_stock_would_run_unfilled(tmp_path, path, lost, capsys):
    write_zeros(path, without(shapes("WAN22_S2V"), lost))
    assert main(["convert", path, str(tmp_path / "out.safetensors")]) == 1 and lost in capsys.readouterr().err


def test_the_browser_knows_every_kind_of_refusal():
    script = (Path(__file__).parents[2] / "web" / "notices.js").read_text(encoding="utf-8")
    pattern, kinds = re.search(r"OUR_ERRORS = /(.*)/;", script)[1], [OctavoError, *OctavoError.__subclasses__()]
    assert len(kinds) > 2 and all(re.search(pattern, full_type_name(kind)) for kind in kinds)
    assert not re.search(pattern, full_type_name(json.JSONDecodeError))
    with pytest.raises(TypeError, match="will not show on screen"):
        type("QuietError", (OctavoError,), {})


def test_the_commands_say_when_they_could_not_check(tmp_path, path, monkeypatch, caplog):
    write_zeros(path, {"time_in.weight": (8, 8), "of_a_later_family.weight": (8, 8)})
    assert main(["inspect", path]) == 0 and "nothing checked that the file is complete" in caplog.text
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    assert main(["inspect", path]) == 0 and "holds no ComfyUI" in caplog.text


# Text encoders


@pytest.fixture
def qwen3(monkeypatch):
    small = {"intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setattr(llama, "Qwen3_4BConfig", functools.partial(llama.Qwen3_4BConfig, vocab_size=64, **small))
    return outlines.shapes_of_model(z_image.Qwen3_4BModel(device="meta").transformer)


def clip_l():
    found = outlines.shapes_of_model(comfy.sd1_clip.SDClipModel(device="meta").transformer)
    return without(found, "text_projection")  # as it is published


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize("a lighthouse"))


def test_an_encoder_that_lost_the_mark_of_its_vision_tower_is_refused(path, qwen3):
    merger = "model.visual.deepstack_merger_list.0."
    tower = {f"{merger}linear_fc1.weight": (8, 8), "model.visual.merger.linear_fc2.weight": (2560, 8)}
    with pytest.raises(OctavoError, match=r"deepstack_merger_list\.0\.norm\.weight.* another text encoder"):
        load_clip([write_zeros(path, qwen3 | tower)], "lumina2", Options("as_saved"))


def test_an_encoders_unused_layers_are_said_but_not_its_head(path, qwen3, caplog):
    extras = {"lm_head.weight": (64, 2560), "audio_tower.proj.weight": (8, 8)}
    load_clip([write_zeros(path, qwen3 | extras)], "lumina2", Options("as_saved"))
    assert "no place for 1 layer of it, such as 'audio_tower'" in caplog.text


def t5_shapes(name):
    config = json.loads(Path(t5.__file__).with_name(f"{name}_config_xxl.json").read_text())
    return outlines.shapes_of_model(t5.T5(config, torch.float16, "meta", comfy.ops.disable_weight_init))


def test_a_second_copy_of_the_token_table_is_not_worth_a_word(path, caplog):
    found = t5_shapes("t5")
    assert main(["inspect", write_zeros(path, found | {"encoder.embed_tokens.weight": found["shared.weight"]})]) == 0
    assert "Octavo:" not in caplog.text


def test_the_commands_blame_what_the_files_own_type_lacks(path, capsys):
    assert main(["inspect", write_zeros(path, t5_shapes("umt5"))]) == 1
    assert "lacks the tokenizer" in capsys.readouterr().err
    assert main(["inspect", write_zeros(path, t5_shapes("t5") | {"encoder.final_layer_norm.weight": (8,)})]) == 1
    assert "final_layer_norm" in capsys.readouterr().err


def test_the_commands_only_warn_where_load_clip_leaves_the_file_to_stock(path, qwen3, monkeypatch, caplog):
    monkeypatch.setattr(encoder_outline, "_skeleton", lambda *_: torch.empty(1, device="meta").item())
    assert main(["inspect", write_zeros(path, qwen3)]) == 0 and "nothing checked" in caplog.text


def test_a_table_that_is_read_without_a_call_is_missed(path):
    write_zeros(path, without(clip_l(), "text_model.embeddings.position_embedding"))
    loaded = load_clip([path], "stable_diffusion", Options("as_saved"))
    with pytest.raises(OctavoError, match=r"position_embedding.* is missing"):
        encode(loaded)


def test_the_commands_check_an_encoder_too(path, qwen3, capsys):
    assert main(["inspect", write_zeros(path, without(qwen3, "model.layers.2.", "model.norm."))]) == 0
    assert main(["inspect", write_zeros(path, qwen3 | {"model.embed_tokens.weight": (80, 2560)})]) == 0
    assert main(["inspect", write_zeros(path, without(qwen3, "model.embed_tokens."))]) == 1
    assert main(["inspect", write_zeros(path, qwen3 | {"model.norm.weight": (8,)})]) == 1
    assert main(["inspect", write_zeros(path, without(qwen3, "model.layers.1.mlp.up_proj"))]) == 1
    assert "layers.1.mlp.up_proj" in capsys.readouterr().err


# All-in-one checkpoints


def checkpoint():
    settings = dict(double_z=True, z_channels=4, resolution=256, in_channels=3, out_ch=3, ch=128, ch_mult=[1, 2, 4, 4])
    with torch.device("meta"):
        vae = AutoencoderKL(ddconfig=settings | dict(num_res_blocks=2, attn_resolutions=[], dropout=0.0), embed_dim=4)
    parts = {
        PREFIX: outlines.shapes_of_model(models.random_models.sd15()),
        "first_stage_model.": outlines.shapes_of_model(vae),
        "cond_stage_model.transformer.": clip_l(),
    }
    return {prefix + name: shape for prefix, part in parts.items() for name, shape in part.items()}


def test_a_complete_checkpoint_runs_in_silence(path):
    with collect_warnings() as warnings:
        _, clip, vae = load_checkpoint(write_zeros(path, checkpoint()), Options())
    assert warnings == [] and not encode(clip).any() and vae.decode(torch.ones(1, 4, 2, 2)).shape == (1, 16, 16, 3)


def test_a_checkpoints_encoder_and_vae_refuse_to_run_without_a_tensor(path):
    lost = "cond_stage_model.transformer.text_model.encoder.layers.3.mlp.fc2.bias", "first_stage_model.decoder.conv_out"
    _, clip, vae = load_checkpoint(write_zeros(path, without(checkpoint(), *lost)), Options())
    with pytest.raises(OctavoError, match=r"layers\.3\.mlp\.fc2\.bias.* is missing"):
        encode(clip)
    with pytest.raises(OctavoError, match=r"decoder\.conv_out.* is missing from the VAE"):
        vae.decode(torch.ones(1, 4, 2, 2))
    assert vae.encode(torch.ones(1, 16, 16, 3)).shape == (1, 4, 2, 2)
