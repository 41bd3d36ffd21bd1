"""Time whole sampling steps of full-width models with random weights, through the nodes and the real sampler.

    python benchmarks/steps.py all
    python benchmarks/steps.py qwen --files int8 "plain fp8" nvfp4
    python benchmarks/steps.py krea2 --blocks 4 --only "octavo int8 + LoRA, accelerated"

By default each family is timed on the kind of file that its official template loads: ComfyUI by itself, and the click.
Every contender stays in VRAM beside the bf16 model, so a GPU under 80 GB needs `--blocks`.
"""

import argparse
import concurrent.futures
import gc
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

from comfy.cli_args import args as comfy_args  # noqa: E402

comfy_args.highvram = True

import comfy.model_management  # noqa: E402
import comfy.sd  # noqa: E402
import gguf_models  # noqa: E402
import random_models  # noqa: E402
from comfy_api.torch_helpers import set_torch_compile_wrapper  # noqa: E402
from families import FAMILIES, Family  # noqa: E402
from held_out import HELD_OUT  # noqa: E402
from patches import with_cudnn, with_nag, with_replaced_attention  # noqa: E402
from published_files import KINDS, as_published  # noqa: E402
from step_loop import time_steps  # noqa: E402

from comfyui_octavo.cli.benchmarks import stand_in  # noqa: E402
from comfyui_octavo.cli.support.diagnosis import versions  # noqa: E402
from comfyui_octavo.host import accelerate  # noqa: E402
from comfyui_octavo.nodes.accelerate import OctavoAccelerate  # noqa: E402
from comfyui_octavo.nodes.calibrate import OctavoCalibrate  # noqa: E402
from comfyui_octavo.nodes.quantize import OctavoQuantizeModel  # noqa: E402
from comfyui_octavo.quant.blocks import find_blocks  # noqa: E402
from comfyui_octavo.report.chart import draw_chart  # noqa: E402
from comfyui_octavo.runtime import compile_queue  # noqa: E402
from comfyui_octavo.runtime.accuracy import relative_error  # noqa: E402
from comfyui_octavo.units import decibels  # noqa: E402

MORE_TOKENS = 13  # in the prompt of another length
PROFILED_KERNELS = 16

_OTHER_WEIGHTS = ("LoRA", "NAG", "Q8_0", "Q4_K")  # in the names of contenders that are not meant to match bf16


def load(weights: dict[str, torch.Tensor]) -> Any:
    with torch.device(comfy.model_management.get_torch_device()):  # or the weights take a detour through RAM
        return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.bfloat16})


def stock(model: Any, kind: str, **options: Any) -> Any:
    """The model from a file of this kind, through the stock loader."""
    if kind == "bf16":
        return model.clone()
    network = model.model.diffusion_model
    weights = dict(as_published(network, network.state_dict().items(), kind))
    with torch.device(comfy.model_management.get_torch_device()):
        return comfy.sd.load_diffusion_model_state_dict(weights, options)


def on_file(kind: str) -> list[str]:
    """The contenders for a kind of file: ComfyUI's own ways to run it, and last the click."""
    return [f"stock {kind}", f"stock {kind}, cuDNN", f"{kind}, the click"]


def compiled(model: Any) -> Any:
    """Each block through torch.compile, with cuDNN attention."""

    def guards(entries: list[Any]) -> list[bool]:
        return ["transformer_options" not in entry.name for entry in entries]  # as TorchCompileModel does

    clone, blocks = with_cudnn(model), find_blocks(model.model.diffusion_model, "diffusion_model")
    set_torch_compile_wrapper(clone, "inductor", {"guard_filter_fn": guards}, dynamic=False, keys=blocks)
    return clone


def contenders(model: Any, latent: Any, positive: list[Any], args: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    @cache
    def ours(precision: str) -> Any:
        return OctavoQuantizeModel.execute(model, precision)[0]

    def calibrated() -> Any:
        return OctavoCalibrate.execute(model, positive, positive, {"samples": latent}, "int8")[0]

    def faster(make: Callable[[], Any], attention: str = "fastest", precision: str = "as_saved") -> Callable[[], Any]:
        return lambda: OctavoAccelerate.execute(make(), True, attention, precision)[0]

    def for_kind(kind: str) -> dict[str, Callable[[], Any]]:
        file = partial(latest_file, kind)
        patched: dict[str, Callable[[], Any]] = {
            kind: file,
            f"{kind} + LoRA": with_lora(file),
            f"{kind} + NAG": lambda: with_nag(file()),
            f"{kind} + replaced attention": lambda: with_replaced_attention(file()),
        }
        found: dict[str, Callable[[], Any]] = {f"stock {kind}": file, f"{kind}, as saved": faster(file)}
        for name, make in patched.items():
            found[f"stock {name}, cuDNN"] = on_cudnn(make)
            found[f"{name}, as int8"] = faster(make, precision="int8")
        return found | {f"{kind}, the click": faster(file, "8-bit", "int8")}

    def on_cudnn(make: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: with_cudnn(make())

    def with_lora(make: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: random_models.with_lora(make(), lora())

    def peer_gguf(type_name: str) -> Callable[[], Any]:
        return on_cudnn(partial(gguf_models.for_comfyui_gguf, model, type_name, args.comfyui_gguf))

    lora = cache(partial(random_models.random_lora, model, rank=args.rank))
    latest_file = lru_cache(1)(partial(stock, model))
    int8, mxfp8 = partial(ours, "int8"), partial(ours, "mxfp8")
    return {
        **{name: make for kind in KINDS for name, make in for_kind(kind).items()},
        "stock plain fp8, fast, cuDNN": lambda: with_cudnn(stock(model, "plain fp8", fp8_optimizations=True)),
        "octavo int8": int8,
        "octavo int8, accelerated": faster(int8),
        "octavo mxfp8, accelerated": faster(mxfp8),
        "octavo mxfp8": mxfp8,
        "octavo w6a8, accelerated": faster(partial(ours, "w6a8")),
        "octavo w4a8, accelerated": faster(partial(ours, "w4a8")),
        "octavo Q8_0, accelerated": faster(partial(gguf_models.for_octavo, model, "Q8_0")),
        "octavo Q4_K, accelerated": faster(partial(gguf_models.for_octavo, model, "Q4_K")),
        "ComfyUI-GGUF Q8_0, cuDNN": peer_gguf("Q8_0"),
        "ComfyUI-GGUF Q4_K, cuDNN": peer_gguf("Q4_K"),
        "octavo int8, 8-bit attention": faster(int8, attention="8-bit"),
        "octavo int8, fused only": faster(int8, attention="unchanged"),
        "octavo int8 + LoRA": with_lora(int8),
        "octavo int8 + LoRA, accelerated": faster(with_lora(int8)),
        "octavo calibrated": calibrated,
        "bf16, compiled, cuDNN": partial(compiled, model),
    }


def timed(action: Callable[[], Any]) -> tuple[Any, float]:
    start, result = time.perf_counter(), action()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def measure(make: Callable[[], Any], sample: Callable[..., torch.Tensor], steps: int, longer: Any) -> dict[str, Any]:
    """`longer` is a prompt of a length that the contender has not seen."""
    patcher, make_seconds = timed(make)
    output, first_seconds = timed(partial(sample, patcher, steps=1))
    concurrent.futures.wait(list(compile_queue.unfinished.values()))  # kernels for other prompt lengths
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    step_ms = time_steps(partial(sample, patcher), steps)[1]
    peak = patcher.model_size() + torch.cuda.max_memory_allocated() - resting
    result = {"ms": step_ms, "peak_gb": peak / 1e9, "make_s": make_seconds, "first_s": first_seconds}
    result |= {"size_gb": patcher.model_size() / 1e9, "output": output, "new_prompt_s": None}
    result |= {"notes": [*accelerate.layer_status(patcher), *accelerate.status(patcher)]}
    if result["notes"]:
        new, again = (timed(partial(sample, patcher, steps=1, positive=longer))[1] for _ in range(2))
        result["new_prompt_s"] = new - again
    return result


def print_profile(sample: Callable[[], Any]) -> None:
    sample()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sample()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"    {sum(kernel.device_time_total for kernel in kernels) / 1e3:8.1f} ms in all kernels")
    for kernel in kernels[:PROFILED_KERNELS]:
        print(f"    {kernel.device_time_total / 1e3:8.1f} ms {kernel.count:5} x {kernel.key[:70]}")


def print_result(name: str, result: dict[str, Any]) -> None:
    columns = {"ms": 1, "size_gb": 2, "peak_gb": 2, "snr_db": 1, "make_s": 1, "first_s": 1, "new_prompt_s": 2}
    cells = ("" if result[key] is None else f"{result[key]:.{digits}f}" for key, digits in columns.items())
    print(f"{name:<40}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def race(family: Family, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Each contender's figures for one family."""
    size, device = family.published, comfy.model_management.get_torch_device()
    model = load(random_models.random_weights(family.outline(size, args.blocks), torch.bfloat16, device))
    latent, positive = family.latent(size), family.conditioning(size)
    sample = partial(random_models.sample, latent=latent, positive=positive, cfg=family.cfg)
    makers, results = contenders(model, latent, positive, args), {}
    kinds = args.files or ([] if args.only else [family.template_file])
    names = [*(name for kind in kinds for name in on_file(kind)), *args.only]
    if unknown := {*names, *args.profile} - makers.keys():
        raise SystemExit(f"No contender is called {unknown.pop()!r}. Choose from: {'; '.join(makers)}")
    headings = ("ms", "size GB", "peak GB", "SNR dB", "make s", "first s", "prompt s")
    print(f"{family.title:<40}" + "".join(f"{heading:>9}" for heading in headings))
    for number, name in enumerate(dict.fromkeys(["stock bf16", *names])):
        longer = family.conditioning(size, size.text[0] + MORE_TOKENS + number)
        result = results[name] = measure(makers[name], sample, args.steps, longer)
        if name == "stock bf16":
            truth = result["output"]
        error = relative_error(result.pop("output"), truth)
        result["snr_db"] = decibels(error) if error and not any(word in name for word in _OTHER_WEIGHTS) else None
        print_result(name, result)
        comfy.model_management.unload_all_models()
    for kind in kinds:
        *theirs, click = (results[name] for name in on_file(kind))
        click["speed"] = min(result["ms"] for result in theirs) / click["ms"]
        print(f"  {kind}: the click is {click['speed']:.2f}x stock's best", flush=True)
    for name in args.profile:  # last, because the profiler leaves every launch slower
        print(name)
        print_profile(partial(sample, makers[name](), steps=1))
    return results


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="+", choices=["all", *FAMILIES, *HELD_OUT])
    parser.add_argument("--blocks", type=int, help="default: as in families.py, which cuts the largest models short")
    parser.add_argument("--steps", type=int, default=6, help="timed steps (default: 6)")
    parser.add_argument("--files", nargs="+", choices=KINDS, help="ComfyUI and the click on these kinds of file")
    parser.add_argument("--only", nargs="+", metavar="NAME", default=[], help="these contenders, after bf16")
    parser.add_argument("--rank", type=int, default=32, help="of the contenders' LoRA (default: 32)")
    parser.add_argument("--profile", nargs="+", metavar="NAME", default=[], help="list these contenders' kernels")
    parser.add_argument("--comfyui-gguf", type=Path, metavar="FOLDER", help="a clone of it, for its contenders")
    parser.add_argument("--cold", action="store_true", help="start with an empty Triton cache")
    parser.add_argument("--out", type=Path, default=Path("octavo-bench"), help="folder for the JSON and the chart")
    stand_in.add_arguments(parser)
    args = parser.parse_args()
    stand_in.apply(args)
    args.out.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory()
    if args.cold:
        os.environ["TRITON_CACHE_DIR"] = scratch.name

    record: dict[str, Any] = {"gpu": stand_in.describe(args), "versions": versions(), "families": {}}
    for name in FAMILIES if "all" in args.families else args.families:
        family = (FAMILIES | HELD_OUT)[name]
        record["families"][family.title] = race(family, args)
        (args.out / "steps.json").write_text(json.dumps(record, indent=1) + "\n")
        comfy.model_management.unload_all_models()
        gc.collect()
        comfy.model_management.soft_empty_cache()
    bars = {
        f"{title}, {name.removesuffix(', the click')}": (result["speed"], f"{result['ms']:.0f} ms")
        for title, results in record["families"].items()
        for name, result in results.items()
        if "speed" in result
    }
    if bars:
        title = f"One sampling step on {record['gpu']}: speed over stock ComfyUI's best"
        draw_chart(args.out / "steps.png", title, "Each on the same file; random weights, the real sampler", bars)


if __name__ == "__main__":
    main()
