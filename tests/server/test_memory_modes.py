"""A real server with too little VRAM for the model gives the resident result, on our kernels, and does not grow."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_octavo.cli.support.server import serve
from comfyui_octavo.errors import OctavoError
from support.models import random_models
from support.published import as_published

pytestmark = pytest.mark.gpu

ADAPTERS = (None, "lora", "dora")  # nothing, a separate LoRA, and weights that are merged and swapped in
CASES = [(precision, adapter) for precision in ("int8", "mxfp8") for adapter in ADAPTERS] + [("w4a8", None)]
CLICKS = [
    ("model.safetensors", "wide"),
    ("fp8.safetensors", "wide"),
    ("fp8.safetensors", "dora"),
]
FUSED = [*CLICKS, ("mxfp8", "lora"), ("w4a8", "lora")]
DOUBLED = {"double_blocks.0.img_attn.norm.key_norm.weight": "diff", "double_blocks.0.img_attn.proj.bias": "diff_b"}
"""By the wide LoRA. ComfyUI patches these itself, and exactly so in every dtype."""
MEGABYTE = 1 << 20


def _write_models(folder):
    outline = random_models.flux(2048, 3, 6, 256)
    weights = random_models.random_weights(outline, torch.bfloat16, "cuda")
    for kind in ("diffusion_models", "loras"):
        (folder / kind).mkdir(parents=True)
    save_file(weights, folder / "diffusion_models" / "model.safetensors")
    fp8 = dict(as_published(outline, weights.items(), "part-marked fp8"))
    save_file(fp8, folder / "diffusion_models" / "fp8.safetensors")
    wide = random_models.lora_for(outline.named_modules(prefix="diffusion_model"), 0.05, rank=64)
    for key, suffix in DOUBLED.items():
        wide[f"diffusion_model.{key.rpartition('.')[0]}.{suffix}"] = weights[key].cpu()
    save_file(wide, folder / "loras" / "wide.safetensors")
    lora = random_models.random_lora(random_models.load(weights, torch.bfloat16), 0.05)
    save_file(lora, folder / "loras" / "lora.safetensors")
    dora = {name: tensor for name, tensor in lora.items() if "linear2" in name}
    dora |= {name.replace("lora_up.weight", "dora_scale"): torch.rand(2048, 1) + 0.5 for name in dora if "_up" in name}
    save_file(dora, folder / "loras" / "dora.safetensors")


def _run(server, precision, adapter, run, profile=False, accelerate=False):
    """`precision` is for Octavo's loader, or else the name of a file for ComfyUI's."""
    if precision.endswith(".safetensors"):
        chain, options = [("UNETLoader", {"unet_name": precision, "weight_dtype": "default"})], {"precision": "int8"}
    else:
        chain, options = [("OctavoLoadDiffusionModel", {"unet_name": "model.safetensors", "precision": precision})], {}
    chain += [("LoraLoaderModelOnly", {"lora_name": f"{adapter}.safetensors", "strength_model": 1.0})] * bool(adapter)
    chain += [("OctavoAccelerate", options)] * accelerate + [("Probe", {"run": run, "profile": profile})]
    prompt = {
        str(i): {"class_type": kind, "inputs": {**inputs, **({"model": [str(i - 1), 0]} if i else {})}}
        for i, (kind, inputs) in enumerate(chain)
    }
    try:
        facts = json.loads(server.run(prompt)[str(len(chain) - 1)]["text"][0])
    except OctavoError:
        print(server.log()[-4000:])
        raise
    if profile:
        print(server.base.name, precision, adapter, facts)
    return facts


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By mode: each case with a profile, then fused, then twenty more runs that alternate."""
    root = tmp_path_factory.mktemp("memory")
    _write_models(root / "models")
    total = torch.cuda.mem_get_info()[1] / 2**30
    modes = {
        "resident": ["--highvram"],
        "roomy": [],  # dynamic VRAM with room for every weight
        "dynamic": ["--reserve-vram", str(total - 0.6), "--vram-headroom", str(total - 1.2)],
        "lowvram": ["--lowvram", "--disable-dynamic-vram", "--reserve-vram", str(total - 2)],
    }
    path = os.pathsep.join([str(Path(random_models.__file__).parent), os.environ.get("PYTHONPATH", "")])

    def in_mode(mode):
        (root / mode / "custom_nodes").mkdir(parents=True)
        (root / mode / "models").symlink_to(root / "models")
        shutil.copy(Path(__file__).parents[1] / "support" / "probe_node.py", root / mode / "custom_nodes")
        with serve(root / mode, [*modes[mode], "--cache-classic"], {"PYTHONPATH": path}) as server:
            cases = [_run(server, *case, -1, profile=True) for case in CASES if mode != "roomy"]
            fused = [_run(server, *case, -1, profile=True, accelerate=True) for case in FUSED]
            more = [_run(server, *CASES[run % 6], run) for run in range(0 if mode in ("resident", "roomy") else 20)]
            return {"cases": cases, "fused": fused, "more": more}

    with ThreadPoolExecutor() as pool:
        return dict(zip(modes, pool.map(in_mode, modes), strict=True))


def test_the_cases_differ_when_resident(runs):
    outputs = {case["output"] for case in runs["resident"]["cases"]}
    assert len(outputs) == len(CASES)
    assert all("octavo_norm_rope" in run["kernels"] for run in runs["resident"]["fused"])
    assert all("octavo_unpack_narrow" in runs["resident"][kind][-1]["kernels"] for kind in ("cases", "fused"))
    assert "octavo_unpack_floats" in runs["resident"]["fused"][1]["kernels"]


def test_dynamic_vram_with_room_replays_graphs_and_gives_the_resident_result(runs):
    for ours, expected in zip(runs["roomy"]["fused"], runs["resident"]["fused"], strict=True):
        assert ours["dynamic"] and ours["graphs"] and expected["graphs"]
        assert ours["output"] == expected["output"] and ours["drift"] == 0


@pytest.mark.parametrize("mode", ["dynamic", "lowvram"])
def test_capped_vram_gives_the_resident_result_on_our_kernels(runs, mode):
    capped, resident = ([*runs[each]["cases"], *runs[each]["fused"]] for each in (mode, "resident"))
    for ours, expected in zip(capped, resident, strict=True):
        assert ours["dynamic"] == (mode == "dynamic") and ours["loaded"] < 0.9 and expected["loaded"] == 1
        assert ours["kernels"] == expected["kernels"] and any("gemm" in name for name in ours["kernels"])
        assert ours["output"] == expected["output"] and ours["drift"] == expected["drift"] == 0


@pytest.mark.parametrize("mode", ["dynamic", "lowvram"])
def test_twenty_alternating_runs_repeat_and_do_not_grow(runs, mode):
    more = runs[mode]["more"]
    print(mode, "RAM, VRAM in MiB", [(run["ram"] // MEGABYTE, run["vram"] // MEGABYTE) for run in more])
    assert [run["output"] for run in more] == [runs["resident"]["cases"][run % 6]["output"] for run in range(20)]
    for memory, slack in (("ram", 200 * MEGABYTE), ("vram", 32 * MEGABYTE)):  # the model is 850 MB
        assert max(run[memory] for run in more[-6:]) <= max(run[memory] for run in more[:6]) + slack
