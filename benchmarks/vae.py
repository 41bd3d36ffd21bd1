"""Time `VAE.decode` of full-size VAEs with random weights: ComfyUI's, and after Accelerate VAE in each precision.

    python benchmarks/vae.py all
    python benchmarks/vae.py wan_video --only as_saved --profile

A time runs from a latent in RAM to float32 pictures in RAM. The weights stay in VRAM, and the peak leaves them out.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

import comfy.model_management  # noqa: E402
from vae_models import CASES, Case  # noqa: E402

from comfyui_octavo.cli.benchmarks import stand_in  # noqa: E402
from comfyui_octavo.host.vae.accelerated import status  # noqa: E402
from comfyui_octavo.nodes.accelerate_vae import OctavoAccelerateVAE  # noqa: E402
from comfyui_octavo.runtime.accuracy import relative_error  # noqa: E402
from comfyui_octavo.units import decibels  # noqa: E402

CONTENDERS = ("stock", "as_saved", "int8")
COMPARED_FRAMES = 3  # of the latent: a whole video in float32 would take minutes
PROFILED_KERNELS = 18


def seconds(action: Callable[[], Any]) -> float:
    """Freeing the result is not timed."""
    start, result = time.perf_counter(), action()
    comfy.model_management.synchronize()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def measure(decode: Callable[[], Any], repeats: int) -> tuple[float, float]:
    """The median milliseconds, and the peak gigabytes."""
    if not torch.cuda.is_available():
        return seconds(decode) * 1e3, 0
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    median = statistics.median(seconds(decode) for _ in range(repeats))
    return median * 1e3, (torch.cuda.max_memory_allocated() - resting) / 1e9


def print_profile(decode: Callable[[], Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        decode()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"    {sum(kernel.device_time_total for kernel in kernels) / 1e3:8.1f} ms in all kernels and copies")
    for kernel in kernels[:PROFILED_KERNELS]:
        print(f"    {kernel.device_time_total / 1e3:8.1f} ms {kernel.count:5} x {kernel.key[:110]}", flush=True)


def first_frames(vae: Any, latent: torch.Tensor) -> torch.Tensor:
    """From -0.5 to 0.5. LTX's decoder adds noise, which is made the same, and nothing, in every dtype."""
    model = vae.first_stage_model
    noise = getattr(model, "decode_noise_scale", None)
    if noise:
        model.decode_noise_scale = 0.0
    pictures = vae.decode(latent[:, :, :COMPARED_FRAMES] if latent.dim() == 5 else latent) - 0.5
    if noise:
        model.decode_noise_scale = noise
    return pictures


def race(case: Case, args: argparse.Namespace) -> None:
    device = comfy.model_management.get_torch_device()
    latent = torch.randn(case.latent, generator=torch.Generator().manual_seed(0))
    parent = case.load(device)
    names = ["stock", *args.only]
    vaes = {name: parent if name == "stock" else OctavoAccelerateVAE.execute(parent, name)[0] for name in names}
    print(f"{case.title:<34}{'ms':>9}{'speed':>9}{'peak GB':>9}{'first s':>9}", flush=True)
    times = {}
    for name, vae in vaes.items():
        first = seconds(partial(vae.decode, latent))
        times[name], peak = measure(partial(vae.decode, latent), args.repeats)
        print(f"  {name:<32}{times[name]:9.1f}{times['stock'] / times[name]:9.2f}{peak:9.2f}{first:9.1f}", flush=True)
        for line in status(vae)[1:] if vae is not parent else ():
            print(f"      {line[:200]}", flush=True)
    if not args.no_snr:
        pictures = {name: first_frames(vae, latent) for name, vae in vaes.items()}
        comfy.model_management.unload_all_models()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = first_frames(case.load(device, torch.float32), latent)
        figures = (f"{name} {decibels(relative_error(result, truth)):.1f}" for name, result in pictures.items())
        print(f"  SNR against float32, dB: {', '.join(figures)}", flush=True)
    for name, vae in vaes.items() if args.profile else ():  # last, because the profiler leaves every launch slower
        print(f"  {name}")
        vae.decode(latent)
        print_profile(partial(vae.decode, latent))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=["all", *CASES])
    parser.add_argument("--only", nargs="*", choices=CONTENDERS[1:], default=CONTENDERS[1:], help="these, after stock")
    parser.add_argument("--repeats", type=int, default=3, help="timed decodes, after the first (default: 3)")
    parser.add_argument("--no-snr", action="store_true", help="leave out the float32 decode")
    parser.add_argument("--profile", action="store_true", help="list each contender's kernels")
    stand_in.add_arguments(parser)
    args = parser.parse_args()
    stand_in.apply(args)
    for name in CASES if "all" in args.cases else args.cases:
        race(CASES[name], args)
        comfy.model_management.unload_all_models()
        gc.collect()
        comfy.model_management.soft_empty_cache()


if __name__ == "__main__":
    main()
