"""Where Octavo's nodes go in a prompt, how they are set, and what the user is told."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from support.prompts import chained, node_types  # isort: skip

import folder_paths
import nodes as comfy_nodes

from comfyui_octavo.host.wiring.placement import place
from comfyui_octavo.host.wiring.removal import removal, stock_prompt
from comfyui_octavo.host.wiring.setting import SETTING, accelerated, note_user

ACCELERATE, VAE, ENCODER = "OctavoAccelerate", "OctavoAccelerateVAE", "OctavoAccelerateCLIP"
INT8 = {"precision": "int8"}


@pytest.fixture(autouse=True)
def folders(monkeypatch, tmp_path):
    """Every model folder has float.safetensors and fp8.safetensors."""
    monkeypatch.setattr(comfy_nodes, "NODE_CLASS_MAPPINGS", node_types())
    for name, dtype in (("float", torch.bfloat16), ("fp8", torch.float8_e4m3fn)):
        tensors = {"layers.0.weight": torch.ones(4, 4).to(dtype), "spiece_model": torch.ones(9, dtype=torch.uint8)}
        save_file(tensors, tmp_path / f"{name}.safetensors")
    for folder in ("text_encoders", "diffusion_models", "checkpoints"):
        monkeypatch.setitem(folder_paths.folder_names_and_paths, folder, ([str(tmp_path)], {".safetensors"}))
    return tmp_path


def placed(prompt, kind=ACCELERATE):
    """For each new node of a type: the node before it, and those that it feeds."""
    found = (each for each in place(prompt).insertions if each.part.kind == kind)
    return {each.source.node: sorted(use.node for use in each.readers + each.followers) for each in found}


def said(prompt):
    return "\n".join(place(prompt).lines)


def values(prompt):
    return [(each.choice.values["precision"], each.choice.values["attention"]) for each in place(prompt).insertions]


@pytest.mark.parametrize(
    "chain",
    [
        "KSampler",
        "UltimateSDUpscale",
        "KSampler (Efficient)",
        "ScheduledCFGGuider > SamplerCustomAdvanced",
        "ToBasicPipe > FaceDetailerPipe",
        "ToBasicPipe > FromBasicPipe > KSampler",
        "Any Switch > KSampler",
        "ComfySwitchNode > KSampler",
        "TeaCache > KSampler",
        "FullLoader > KSampler",
    ],
)
def test_a_sampler_is_found_behind_other_packs_nodes(chain):
    prompt = chained(f"UNETLoader > {chain}")
    assert placed(prompt) == {"UNETLoader": chain.split(" > ")[:1]} and values(prompt) == [("int8", "8-bit")]


@pytest.mark.parametrize(
    "chain", ["DepthEstimator", "TeaCache", "BasicScheduler", "AddNoise", "CFGGuider", "ModelSave"]
)
def test_a_model_that_reaches_no_sampler_is_left_alone(chain):
    prompt = chained(f"UNETLoader > {chain}")
    assert not placed(prompt) and "left alone" in said(prompt) and "no sampler" in said(prompt)


@pytest.mark.parametrize("keeper", ["ModelSave", "DiffControlNetLoader", "DepthEstimator"])
@pytest.mark.parametrize("shared", ["UNETLoader", "UNETLoader > LoraLoaderModelOnly", "UNETLoader > ComfySwitchNode"])
def test_a_model_that_also_goes_elsewhere_is_accelerated_only_for_its_sampler(shared, keeper):
    last = shared.split(" > ")[-1]
    prompt = chained(f"{shared} > KSampler", f"{last} > {keeper}.model", f"{last} > BasicScheduler")
    assert placed(prompt) == {last: ["BasicScheduler", "KSampler"]} and f"goes to {keeper} as before" in said(prompt)


def test_a_node_that_the_server_lacks_keeps_the_loaders_model():
    prompt = chained("UNETLoader > KSampler") | {"9": {"class_type": "New", "inputs": {"model": ["UNETLoader", 0]}}}
    assert placed(prompt) == {"UNETLoader": ["KSampler"]} and "New (missing here) as before" in said(prompt)


def test_a_model_that_cannot_be_split_is_left_alone():
    prompt = chained("UNETLoader > KSampler (Efficient) > ModelSave")
    assert not placed(prompt) and "no place before its sampler spares ModelSave" in said(prompt)


@pytest.mark.parametrize("first", ["ModelMergeSimple", "FirstModel"])
def test_one_node_goes_after_a_merge_or_a_switch_that_is_worked_by_muting(first):
    prompt = chained(f"UNETLoader > {first} > KSampler", f"CheckpointLoaderSimple > LoraLoaderModelOnly > {first}")
    assert placed(prompt) == {first: ["KSampler"]} and len(values(prompt)) == 1


def test_a_merge_whose_inputs_are_not_declared_gets_the_loaders_models_too():
    prompt = chained("UNETLoader", "ModelMergeSimple > KSampler")
    prompt["ModelMergeSimple"]["inputs"]["models.model0"] = ["UNETLoader", 0]
    assert placed(prompt) == {"ModelMergeSimple": ["KSampler"]}


def test_a_switchs_models_that_differ_in_settings_get_a_node_each():
    chains = ("UNETLoader > FirstModel > KSampler", "OctavoLoadDiffusionModel > FirstModel")
    assert values(chained(*chains, OctavoLoadDiffusionModel=INT8)) == [("int8", "8-bit"), ("as_saved", "8-bit")]


def test_a_broadcast_model_is_accelerated_before_it_is_sent():
    assert placed(chained("UNETLoader > Anything Everywhere", "KSampler")) == {"UNETLoader": ["Anything Everywhere"]}
    assert not placed(chained("UNETLoader > Anything Everywhere", "KSampler", "ModelSave"))


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        ({"precision": "mxfp8"}, ("as_saved", "8-bit")),
        ({"precision": "int8", "activations": "float"}, ("as_saved", "fastest")),
        ({"precision": "as_saved", "unet_name": "fp8.safetensors"}, ("as_saved", "8-bit")),
        ({"precision": "as_saved", "unet_name": "float.safetensors"}, ("int8", "8-bit")),
    ],
)
def test_a_precision_that_was_chosen_on_our_loader_stays(loader, expected):
    assert values(chained("OctavoLoadDiffusionModel > KSampler", OctavoLoadDiffusionModel=loader)) == [expected]


@pytest.mark.parametrize(
    ("file", "accelerate", "words"),
    [
        ("fp8", {}, "already accelerated"),
        ("float", INT8, "already accelerated"),
        ("float", {}, "its Accelerate is at as_saved; set its precision to int8 for full speed"),
        ("fp8", {"fuse_blocks": False}, "its Accelerate has fuse_blocks off; turn that on for full speed"),
    ],
)
def test_only_a_model_that_is_fused_is_called_accelerated(file, accelerate, words):
    loader = {"precision": "as_saved", "unet_name": f"{file}.safetensors"}
    chain = f"OctavoLoadDiffusionModel > {ACCELERATE} > KSampler"
    prompt = chained(chain, OctavoLoadDiffusionModel=loader, OctavoAccelerate=accelerate)
    assert not placed(prompt) and said(prompt) == f"{file}.safetensors: {words}."


def test_the_second_of_two_samplers_is_accelerated_too_unless_it_draws_the_reference():
    chains = [f"UNETLoader > {ACCELERATE} > KSampler#1", "UNETLoader > KSampler#2 > VAEDecode"]
    assert placed(chained(*chains)) == {"UNETLoader": ["KSampler#2"]}
    compared = chained(*chains, "VAEDecode > OctavoCompare.reference", OctavoAccelerate=INT8)
    assert not placed(compared) and "already accelerated; it goes to KSampler#2 as before" in said(compared)


@pytest.mark.parametrize(
    ("off", "words"),
    [
        ("UNETLoader", "its loader is switched off"),
        ("KSampler", "its sampler is switched off"),
        (ACCELERATE, f"its {ACCELERATE} node is switched off"),
        ("OctavoQuantizeModel", "its OctavoQuantizeModel node is switched off"),
    ],
)
def test_what_is_switched_off_is_named_and_nothing_is_added(off, words):
    prompt = chained(f"UNETLoader > {off if 'Octavo' in off else 'TeaCache'} > KSampler", off=[off])
    assert not placed(prompt) and words in said(prompt)


def test_a_vae_is_accelerated_once_for_all_that_decode_or_encode():
    readers = ["VAEDecode", "VAEEncodeTiled", "WanImageToVideo", "UltimateSDUpscale", "VAESave"]
    prompt = chained(*(f"CheckpointLoaderSimple > {reader}.vae" for reader in readers))
    assert placed(prompt, VAE) == {"CheckpointLoaderSimple": sorted(readers[:-1])}
    assert placed(chained("VAELoader > SelectVAEDevice > VAEDecode"), VAE) == {"SelectVAEDevice": ["VAEDecode"]}


@pytest.mark.parametrize(
    ("chain", "name"),
    [("VAEDecodeAudio", "a.safetensors"), ("VAEDecode", "pixel_space"), (f"{VAE} > VAEDecode", "a.safetensors")],
)
def test_a_vae_that_would_not_gain_is_left_alone(chain, name):
    assert not placed(chained(f"VAELoader > {chain}", VAELoader={"vae_name": name}), VAE)


def test_a_text_encoder_that_generates_is_accelerated_for_all_that_run_it():
    chains = ["CLIPLoader > CLIPTextEncode", "CLIPLoader > CLIPSave"]
    assert not placed(chained(*chains), ENCODER)
    for generator in ("TextGenerate", "TextGenerateLTX2Prompt"):
        prompt = chained(*chains, f"CLIPLoader > LoraLoader > {generator}")
        assert placed(prompt, ENCODER) == {"CLIPLoader": ["CLIPTextEncode", "LoraLoader"]}


def whole_workflow():
    parts = ("LoraLoader.model > KSampler > VAEDecode > SaveImage", "LoraLoader.clip > TextGenerate", "VAEDecode.vae")
    return chained(*(f"CheckpointLoaderSimple > {part}" for part in parts))


def request_for(prompt, **extra):
    return {"prompt": prompt, "extra_data": {"octavo": {"accelerate": True}, **extra}}


def test_the_setting_adds_every_kind_of_node_leaves_the_request_alone_and_can_be_taken_out_again():
    request = request_for(whole_workflow())
    before = copy.deepcopy(request)
    prompt = accelerated(request)["prompt"]
    assert request == before
    assert [prompt[key]["class_type"] for key in prompt if key not in before["prompt"]] == [ACCELERATE, ENCODER, VAE]
    assert not place(prompt).insertions and stock_prompt(prompt) == before["prompt"]


def test_two_loaders_of_one_file_get_a_node_each():
    prompt = accelerated(request_for(chained("UNETLoader#1 > KSampler#1", "UNETLoader#2 > KSampler#2")))["prompt"]
    sources = [prompt[prompt[f"KSampler#{number}"]["inputs"]["model"][0]]["inputs"]["model"] for number in (1, 2)]
    assert sources == [["UNETLoader#1", 0], ["UNETLoader#2", 0]]


@pytest.mark.parametrize(
    "workflow",
    [
        {"nodes": [{"type": ACCELERATE, "mode": 4}]},
        {"nodes": [], "definitions": {"subgraphs": [{"nodes": [{"type": VAE, "mode": 2}]}]}},
    ],
)
def test_the_setting_respects_our_nodes_even_if_they_are_switched_off(workflow, folders):
    (folders / "comfy.settings.json").write_text(json.dumps({SETTING: True}), encoding="utf-8")
    note_user("a page", folders)
    plain = {"client_id": "a page", "prompt": whole_workflow()}
    request = plain | {"extra_data": {"extra_pnginfo": {"workflow": workflow}}}
    assert accelerated(plain) is not plain and accelerated(request) is request
    asking = request_for(whole_workflow(), extra_pnginfo={"workflow": workflow})  # as Compare with ComfyUI does
    assert accelerated(asking) is not asking


def test_a_ring_of_links_is_no_trap():
    prompt = chained(f"UNETLoader > FirstModel > {ACCELERATE} > FirstModel > KSampler")
    prompt[ACCELERATE]["inputs"]["model"] = [ACCELERATE, 0]
    assert list(stock_prompt(prompt)) == ["UNETLoader"] and placed(prompt) == {"UNETLoader": ["FirstModel"]}


def test_a_loader_is_replaced_only_if_comfyui_reads_its_files(folders):
    save_file(
        {"blocks.0.weight": torch.ones(4, 4, dtype=torch.int8), "blocks.0.weight_scale": torch.ones(4, 1)},
        folders / "bare.safetensors",
    )
    two = {"clip_name": "float.safetensors", "clip_name2": "none", "clip_name3": "fp8.safetensors", "type": "flux"}
    loaders = {
        "model": ("OctavoLoadDiffusionModel", {"unet_name": "float.safetensors", **INT8}),
        "encoders": ("OctavoLoadCLIP", two),
        "gguf": ("OctavoLoadDiffusionModel", {"unet_name": "a.gguf"}),
        "bare": ("OctavoLoadDiffusionModel", {"unet_name": "bare.safetensors"}),
        "linked": ("OctavoLoadCheckpoint", {"ckpt_name": ["other", 0]}),
    }
    prompt = {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in loaders.items()}
    steps, stock = removal(prompt), stock_prompt(prompt)
    assert [step["action"] for step in steps.values()] == ["replace", "replace", "keep", "keep", "keep"]
    assert "takes its codes for values" in steps["bare"]["why"] and "'a.gguf'" in steps["gguf"]["why"]
    assert stock["model"]["inputs"] == {"unet_name": "float.safetensors", "weight_dtype": "default"}
    files = {"clip_name1": "float.safetensors", "clip_name2": "fp8.safetensors"}
    assert stock["encoders"] == {"class_type": "DualCLIPLoader", "inputs": files | {"type": "flux"}}
