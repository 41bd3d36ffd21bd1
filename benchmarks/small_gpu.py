"""Stock and Octavo in real servers with default settings and too little VRAM: waiting, step time and RAM. Linux only.

    python benchmarks/small_gpu.py klein --rank 128
    python benchmarks/small_gpu.py ltx2 --blocks 16 --rank 384 --accuracy --only "stock, int8 file" "int8 file"
    python benchmarks/small_gpu.py krea2 --only "int8 file" "w4a8 file" "Q4_K file"

Each case is a new server. It samples once, and then in another workflow with the same file. With a `--rank` it then
samples with a LoRA, and with that LoRA at another strength. Octavo's cases end in Accelerate as the click sets it. They
first run untimed on the whole GPU, which warms the kernel cache, and the benchmark fails if a timed run's latent
differs from that one's.
"""

import argparse
import gc
import json
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

import comfy.model_management  # noqa: E402
from families import FAMILIES  # noqa: E402
from servers import leaving_free, server_with  # noqa: E402
from small_gpu_files import STEPS, file_name, true_latent, write_files  # noqa: E402

from comfyui_octavo.cli.support.server import Server  # noqa: E402
from comfyui_octavo.runtime.accuracy import relative_error  # noqa: E402
from comfyui_octavo.units import decibels  # noqa: E402

Node = tuple[str, dict[str, Any]]


class Case(NamedTuple):
    file: str  # its precision
    precision: str | None = None  # for Octavo's loader; None for ComfyUI's
    accelerated: bool = True
    empty_cache: bool = False
    installed: bool = True  # Octavo: what it loads while the server is idle brings stock's first result forward too

    def nodes(self, strength: float) -> list[Node]:
        file = {"unet_name": file_name(self.file)}
        if self.precision is None:
            nodes = [("UNETLoader", file | {"weight_dtype": "default"})]
        else:
            nodes = [("OctavoLoadDiffusionModel", file | {"precision": self.precision})]
        if strength:
            nodes.append(("LoraLoaderModelOnly", {"lora_name": "lora.safetensors", "strength_model": strength}))
        if self.accelerated:
            nodes.append(("OctavoAccelerate", {"attention": "8-bit", "precision": "int8"}))
        return nodes


CASES = {
    "stock, fp8 file": Case("fp8", accelerated=False, installed=False),
    "fp8 file": Case("fp8"),
    "stock, bf16 file": Case("bf16", accelerated=False, installed=False),
    "bf16 file": Case("bf16"),
    "fp8 file, empty cache": Case("fp8", empty_cache=True),
    "stock, Octavo installed": Case("fp8", accelerated=False),
    "stock, int8 file": Case("int8", accelerated=False, installed=False),
    "int8 file": Case("int8"),
    "stock, part-marked fp8 file": Case("part-marked fp8", accelerated=False, installed=False),
    "part-marked fp8 file": Case("part-marked fp8"),
    "bf16 file, Octavo's loader": Case("bf16", "int8"),
    "w4a8 file": Case("w4a8", "w4a8"),
    "Q4_K file": Case("Q4_K", "int8"),
}
USUAL = list(CASES)[:5]
RUNS = {"first": 0.0, "another workflow": 0.0, "a LoRA": 0.5, "another strength": 1.0}
"""Each with its LoRA's strength."""


class Result(NamedTuple):
    figures: dict[str, float]
    latent: torch.Tensor


def new_server(folder: Path, case: Case) -> AbstractContextManager[Server]:
    env = {"TRITON_CACHE_DIR": tempfile.mkdtemp(dir=folder)} if case.empty_cache else {}
    return server_with("small_gpu_node.py", folder, case.installed, env=env)


def run(server: Server, family: str, nodes: list[Node], workflow: int) -> Result:
    """Sample after a chain of nodes, which have other ids in each workflow. Times count from when it is queued."""
    prompt: dict[str, Any] = {}
    for kind, inputs in [*nodes, ("TimedSampler", {"family": family, "steps": STEPS, "workflow": workflow})]:
        link = {"model": [next(reversed(prompt)), 0]} if prompt else {}
        prompt[str(100 * workflow + len(prompt))] = {"class_type": kind, "inputs": inputs | link}
    before, start = psutil.Process(server.process.pid).memory_info().rss / 1e9, time.time()
    figures = json.loads(server.run(prompt)[next(reversed(prompt))]["text"][0])
    loaded, done = (moment - start for moment in figures.pop("times"))
    times = {"result s": done, "nodes s": loaded, "stall s": done - STEPS * figures["step ms"] / 1e3}
    return Result(times | {"RAM before GB": before} | figures, torch.load(server.base / "latent.pt"))


def run_case(server: Server, case: Case, args: argparse.Namespace) -> list[Result]:
    """One result for each of `RUNS`, or of those without a LoRA."""
    results = []
    for workflow, strength in enumerate(strength for strength in RUNS.values() if args.rank or not strength):
        time.sleep(args.pause)
        results.append(run(server, args.family, case.nodes(strength), workflow))
    return results


def print_results(name: str, results: list[Result], folder: Path, truth: torch.Tensor | None) -> None:
    size = (folder / "models" / "diffusion_models" / file_name(CASES[name].file)).stat().st_size
    print(f"{name} ({size / 1e9:.2f} GB)")
    for title, (figures, latent) in zip(RUNS, results, strict=False):
        if truth is not None and latent is results[-1].latent:
            figures = figures | {"SNR dB": decibels(relative_error(latent, truth))}
        print(f"  {title:<18}", ", ".join(f"{key} {value:.2f}" for key, value in figures.items()), flush=True)


def prepare(args: argparse.Namespace, folder: Path) -> torch.Tensor | None:
    """Write the files. Returns the latent that the LoRA's runs are compared with, if that was asked for."""
    family, models = FAMILIES[args.family], folder / "models"
    write_files(family, args.blocks, {CASES[name].file for name in args.only}, args.rank, models)
    truth = true_latent(family, args.blocks, models) if args.accuracy else None
    comfy.model_management.unload_all_models()
    gc.collect()
    torch.cuda.empty_cache()
    return truth


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--only", nargs="+", choices=CASES, default=USUAL, metavar="CASE", help="; ".join(CASES))
    parser.add_argument("--free", type=float, default=8, help="GiB of VRAM left to a started server (default: 8)")
    parser.add_argument("--blocks", type=int, help="default: as in families.py")
    parser.add_argument("--rank", type=int, default=0, help="of a LoRA on every block Linear (default: none)")
    parser.add_argument("--pause", type=float, default=4, help="seconds before each prompt, as a user's (default: 4)")
    parser.add_argument("--accuracy", action="store_true", help="compare the LoRA's latents with the bf16 model's")
    args = parser.parse_args()
    if args.accuracy and not args.rank:
        parser.error("--accuracy needs --rank")
    return args


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        truth = prepare(args, folder)
        resident: dict[Case, list[Result]] = {}
        for name in args.only:
            case = CASES[name]
            warm = case._replace(empty_cache=False)
            if case.accelerated and warm not in resident:
                with new_server(folder, warm) as server:
                    resident[warm] = run_case(server, case, args)
            with new_server(folder, case) as server, leaving_free(args.free):
                results = run_case(server, case, args)
            print_results(name, results, folder, truth)
            pairs = zip(results, resident[warm], strict=True) if case.accelerated else ()
            if not all(torch.equal(timed.latent, untimed.latent) for timed, untimed in pairs):
                raise SystemExit(f"{name}: the latent differs from the one on the whole GPU.")


if __name__ == "__main__":
    main()
