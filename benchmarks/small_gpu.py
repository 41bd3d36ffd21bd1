"""A real server with default settings and too little VRAM: ComfyUI's loader on an int8 file, a LoRA, then Accelerate.

    python benchmarks/small_gpu.py krea2 --free 8

It runs once with the whole GPU and once with all but `--free` GiB of it taken, and fails if the latents differ.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

import random_models  # noqa: E402
from families import FAMILIES  # noqa: E402

from comfyui_octavo.cli.benchmarks.contenders import stock_entries  # noqa: E402
from comfyui_octavo.cli.support.server import Server, serve  # noqa: E402
from comfyui_octavo.quant.plan import Options, plan_layers  # noqa: E402

HERE = Path(__file__).absolute().parent
LOADER = ("UNETLoader", {"unet_name": "int8.safetensors", "weight_dtype": "default"})
LORA = ("LoraLoaderModelOnly", {"lora_name": "lora.safetensors", "strength_model": 1.0})
ACCELERATE: tuple[str, dict[str, Any]] = ("OctavoAccelerate", {})


def write_files(name: str, blocks: int | None, folder: Path) -> None:
    """An int8 file as comfy-kitchen quantizes it, and a rank-32 LoRA on every Linear of its blocks."""
    outline = FAMILIES[name].outline(FAMILIES[name].published, blocks)
    weights = random_models.random_weights(outline, torch.bfloat16, "cuda")
    linears = {path: module for path, module in outline.named_modules() if isinstance(module, torch.nn.Linear)}
    plan = plan_layers({path: (module.out_features, module.in_features) for path, module in linears.items()}, Options())
    for path in (path for path, choice in plan.items() if choice.format):
        entries = stock_entries(weights.pop(f"{path}.weight"), "int8")
        weights |= {f"{path}.{part}": tensor for part, tensor in entries.items()}
    for kind in ("diffusion_models", "loras"):
        (folder / kind).mkdir(parents=True)
    save_file(weights, folder / "diffusion_models" / "int8.safetensors")
    lora = random_models.lora_for(outline.named_modules(prefix="diffusion_model"), share=0.05)
    save_file(lora, folder / "loras" / "lora.safetensors")


def run(server: Server, title: str, family: str, *nodes: tuple[str, dict[str, Any]]) -> str:
    """Sample after a chain of nodes, print the facts, and return the latent's hash."""
    prompt: dict[str, Any] = {}
    for index, (kind, inputs) in enumerate((*nodes, ("TimedSampler", {"family": family}))):
        prompt[str(index)] = {"class_type": kind, "inputs": inputs | ({"model": [str(index - 1), 0]} if index else {})}
    facts = json.loads(server.run(prompt)[str(len(nodes))]["text"][0])
    print(f"{title}: {facts}", flush=True)
    return facts["latent"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--free", type=float, default=8, help="GiB of VRAM left to the server (default: 8)")
    parser.add_argument("--blocks", type=int, help="default: as in families.py")
    args = parser.parse_args()
    env = {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch)
        write_files(args.family, args.blocks, base / "models")
        torch.cuda.empty_cache()
        (base / "custom_nodes").mkdir()
        shutil.copy(HERE / "small_gpu_node.py", base / "custom_nodes")
        with serve(base, env=env) as server:
            resident = run(server, "whole GPU, Accelerate", args.family, LOADER, LORA, ACCELERATE)
        taken = torch.empty(torch.cuda.mem_get_info()[0] - int(args.free * 2**30), dtype=torch.uint8, device="cuda")
        with serve(base, env=env) as server:
            streamed = run(server, f"{args.free:g} GiB, Accelerate", args.family, LOADER, LORA, ACCELERATE)
        with serve(base, env=env) as server:
            run(server, f"{args.free:g} GiB, stock", args.family, LOADER, LORA)
        del taken
    if streamed != resident or streamed == "NaN":
        raise SystemExit("The streamed model did not give the resident one's latent.")


if __name__ == "__main__":
    main()
