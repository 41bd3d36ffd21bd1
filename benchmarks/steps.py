"""Time whole sampling steps of a full-width model with random weights, through the nodes and the real sampler.

    python benchmarks/steps.py flux
    python benchmarks/steps.py wan --blocks 4 --only "bf16" "octavo int8"

Every contender stays in VRAM beside the bf16 model, so a card under 48 GB needs `--blocks`.
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

from comfy.cli_args import args as comfy_args  # noqa: E402

comfy_args.highvram = True

import comfy.model_management  # noqa: E402
import comfy.sd  # noqa: E402
import random_models  # noqa: E402
from comfy_api.torch_helpers import set_torch_compile_wrapper  # noqa: E402

from comfyui_octavo.host import fused  # noqa: E402
from comfyui_octavo.host.bench.chart import draw_chart  # noqa: E402
from comfyui_octavo.host.bench.contenders import stock_entries  # noqa: E402
from comfyui_octavo.host.quantize import linears, short_name  # noqa: E402
from comfyui_octavo.nodes.accelerate import OctavoAccelerate  # noqa: E402
from comfyui_octavo.nodes.calibrate import OctavoCalibrate  # noqa: E402
from comfyui_octavo.nodes.quantize import OctavoQuantizeModel  # noqa: E402
from comfyui_octavo.quant.calibration.error import relative_error  # noqa: E402
from comfyui_octavo.quant.diagnosis import versions  # noqa: E402
from comfyui_octavo.quant.plan import Options, plan_layers  # noqa: E402
from comfyui_octavo.units import decibels  # noqa: E402

TEXT_TOKENS = 512
WARM_STEPS = 2


def float_model(family: str, blocks: int | None) -> tuple[Any, torch.Tensor]:
    """The bf16 model, and an empty latent: 1024 x 1024 for Flux, 81 frames of 832 x 480 for Wan."""
    if family == "flux":
        shape = random_models.flux(double=(blocks or 57) // 3, single=(blocks or 57) * 2 // 3)
        latent = torch.zeros(1, 16, 128, 128)
    else:
        shape, latent = random_models.wan(blocks=blocks or 4), torch.zeros(1, 16, 21, 60, 104)
    return load(random_models.random_weights(shape, torch.bfloat16, comfy.model_management.get_torch_device())), latent


def load(weights: dict[str, torch.Tensor]) -> Any:
    with torch.device(comfy.model_management.get_torch_device()):  # or the weights take a detour through RAM
        return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.bfloat16})


def stock(model: Any, format: str) -> Any:
    """The layers that Octavo would pick, quantized by comfy-kitchen and loaded by the stock loader."""
    modules, weights = linears(model), dict(model.model.diffusion_model.state_dict())
    shapes = {short_name(name): tuple(module.weight.shape) for name, module in modules.items()}
    for name, choice in plan_layers(shapes, Options()).items():
        if choice.format:
            entries = stock_entries(weights[f"{name}.weight"], format)
            weights |= {f"{name}.{part}": tensor for part, tensor in entries.items()}
    return load(weights)


def compiled(model: Any) -> Any:
    """Each block through torch.compile, with cuDNN attention."""

    def cudnn(_: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int, **options: Any) -> torch.Tensor:
        if not options.get("skip_reshape"):
            q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def guards(entries: list[Any]) -> list[bool]:
        return ["transformer_options" not in entry.name for entry in entries]  # as TorchCompileModel does

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = cudnn
    blocks = [name for name, _ in model.model.named_modules() if name.rpartition(".")[0].endswith("blocks")]
    set_torch_compile_wrapper(clone, "inductor", {"guard_filter_fn": guards}, dynamic=False, keys=blocks)
    return clone


def contenders(model: Any, latent: torch.Tensor, positive: list[Any]) -> dict[str, Callable[[], Any]]:
    def ours(precision: str = "int8") -> Any:
        return OctavoQuantizeModel.execute(model, precision)[0]

    def calibrated() -> Any:
        return OctavoCalibrate.execute(model, positive, positive, {"samples": latent}, "int8")[0]

    def faster(make: Callable[[], Any], fuse_blocks: bool = True, attention: str = "fastest") -> Callable[[], Any]:
        return lambda: OctavoAccelerate.execute(make(), fuse_blocks, attention)[0]

    def with_lora(make: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: random_models.with_lora(make(), lora())

    lora = cache(partial(random_models.random_lora, model))
    return {
        "bf16": model.clone,
        "octavo int8": ours,
        "octavo int8, accelerated": faster(ours),
        "octavo int8, fused only": faster(ours, attention="unchanged"),
        "octavo mxfp8": partial(ours, "mxfp8"),
        "octavo mxfp8, accelerated": faster(partial(ours, "mxfp8")),
        "octavo int8 + LoRA": with_lora(ours),
        "octavo int8 + LoRA, accelerated": faster(with_lora(ours)),
        "bf16, faster attention": faster(model.clone, fuse_blocks=False),
        **{f"stock {format}": partial(stock, model, format) for format in ("int8", "fp8", "mxfp8")},
        "stock int8 + LoRA": with_lora(partial(stock, model, "int8")),
        "octavo calibrated": calibrated,
        "bf16, compiled, cuDNN": partial(compiled, model),
    }


def measure(make: Callable[[], Any], sample: Callable[..., torch.Tensor], steps: int) -> dict[str, Any]:
    def timed(action: Callable[[], Any]) -> tuple[Any, float]:
        start, result = time.perf_counter(), action()
        torch.cuda.synchronize()
        return result, time.perf_counter() - start

    def mark(*_: Any) -> None:
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()

    patcher, make_seconds = timed(make)
    output, first_seconds = timed(partial(sample, patcher, steps=1))
    marks: list[torch.cuda.Event] = []
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    timed(partial(sample, patcher, steps=WARM_STEPS + steps, callback=mark))
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks[WARM_STEPS - 1 :])]
    peak = patcher.model_size() + torch.cuda.max_memory_allocated() - resting
    result = {
        "ms": statistics.median(times),
        "peak_gb": peak / 1e9,
        "make_s": make_seconds,
        "first_step_s": first_seconds,
    }
    return result | {"notes": fused.status(patcher), "output": output}


def print_profile(sample: Callable[[], Any]) -> None:
    sample()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sample()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"    {sum(kernel.device_time_total for kernel in kernels) / 1e3:8.1f} ms in all kernels")
    for kernel in kernels[:8]:
        print(f"    {kernel.device_time_total / 1e3:8.1f} ms {kernel.count:5} x {kernel.key[:70]}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=["flux", "wan"])
    parser.add_argument("--blocks", type=int, help="default: all 57 of Flux.1, and 4 of Wan's 40")
    parser.add_argument("--steps", type=int, default=6, help="timed steps (default: 6)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these contenders, after bf16")
    parser.add_argument("--profile", nargs="+", metavar="NAME", default=[], help="list these contenders' kernels")
    parser.add_argument("--cold", action="store_true", help="start with an empty Triton cache")
    parser.add_argument("--out", type=Path, default=Path("octavo-bench"), help="folder for the JSON and the chart")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory()
    if args.cold:
        os.environ["TRITON_CACHE_DIR"] = scratch.name

    model, latent = float_model(args.family, args.blocks)
    positive = random_models.conditioning(model, TEXT_TOKENS)
    sample, makers = (
        partial(random_models.sample, latent=latent, positive=positive),
        contenders(model, latent, positive),
    )
    if unknown := {*(args.only or ()), *args.profile} - makers.keys():
        parser.error(f"no contender is called {unknown.pop()!r}. Choose from: {'; '.join(makers)}")
    results: dict[str, dict[str, Any]] = {}
    print(f"{'':<34}{'ms':>7}{'speed':>7}{'peak GB':>9}{'SNR dB':>8}{'to make, s':>12}{'first step, s':>15}")
    for name in dict.fromkeys(["bf16", *(args.only or makers)]):
        result = measure(makers[name], sample, args.steps)
        if not results:
            truth = result["output"]
        error = relative_error(result.pop("output"), truth)
        result["snr_db"] = decibels(error) if error and "LoRA" not in name else None
        results[name] = result
        result["speed"] = results["bf16"]["ms"] / result["ms"]
        snr = "" if result["snr_db"] is None else f"{result['snr_db']:.1f}"
        line = "{ms:>7.1f}{speed:>6.2f}x{peak_gb:>9.2f}{snr:>8}{make_s:>12.1f}{first_step_s:>15.1f}"
        print(f"{name:<34}" + line.format(**result, snr=snr), flush=True)
        comfy.model_management.unload_all_models()
        gc.collect()
        record = {"card": torch.cuda.get_device_name(), "versions": versions(), "results": results}
        (args.out / f"{args.family}.json").write_text(json.dumps(record, indent=1) + "\n")
    bars = {name: (result["speed"], f"{result['ms']:.0f} ms") for name, result in results.items()}
    size = "Flux.1-sized, 1024 x 1024" if args.family == "flux" else "Wan 14B's width, 32,760 tokens"
    title = f"One sampling step on {torch.cuda.get_device_name()}: speed over bf16"
    draw_chart(args.out / f"{args.family}.png", title, f"{size}, random weights, the real sampler", bars)
    for name in args.profile:  # last, because the profiler leaves every launch slower
        print(name)
        print_profile(partial(sample, makers[name](), steps=1))
        comfy.model_management.unload_all_models()


if __name__ == "__main__":
    main()
