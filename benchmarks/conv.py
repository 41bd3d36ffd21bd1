"""One int8 convolution beside cuDNN's bf16 in channels last, and the pixel pass beside a copy.

    python benchmarks/conv.py
    python benchmarks/conv.py --stand-in

The convolution's own time includes its bias, and cuDNN's does not. cuDNN gets the best of its own benchmark mode.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comfyui_octavo.cli.benchmarks import stand_in
from comfyui_octavo.runtime import conv
from comfyui_octavo.runtime.accuracy import relative_error
from comfyui_octavo.runtime.autotune import best_times
from comfyui_octavo.units import decibels

BORDER = conv.Border(1, 1, 1, 1)
SHAPES: dict[str, list[tuple[int, ...]]] = {  # the input, with a causal convolution's two earlier frames
    "Wan": [(1, 96, 6, 640, 640), (1, 192, 6, 320, 320), (1, 384, 4, 160, 160)],
    "Flux": [(1, 128, 1024, 1024), (1, 256, 512, 512), (1, 512, 256, 256)],
    "SDXL's UNet": [(2, 320, 128, 128), (2, 640, 64, 64), (2, 1280, 32, 32)],
}


def milliseconds(device: torch.device, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """As CUDA graphs, so that Python's time is left out."""
    replays = {}
    for name, call in calls.items():
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(4):
                call()
        replays[name] = graph.replay
    return {name: time / 4000 for name, time in best_times(device, replays).items()}


def row(x: Tensor) -> list[str]:
    channels, is_video = x.shape[1], x.ndim == 5
    weight = torch.randn(channels, channels, *[3] * (x.ndim - 2), device=x.device).div_(64).to(x.dtype)
    weight, bias, gain = conv.channels_last(weight), x.new_zeros(channels), x.new_ones(channels)
    ops = conv.PixelOps(norm="rms" if is_video else "group", eps=1e-6, groups=32, gain=gain, silu=True)
    floats, codes = torch.empty_like(x), conv.empty_int8_pixels(conv.passed_shape(x.shape, ops, BORDER), x.device)
    calls: dict[str, Callable] = {
        "copy": partial(torch.mul, x, 2, out=floats),
        "pass": partial(conv.pixel_pass, x, ops, floats),
        "int8 pass": partial(conv.pixel_pass, x, ops, codes, BORDER),
        "cuDNN": partial(conv.convolve, floats, weight, padding=[0] * is_video + [1, 1]),
        "int8": partial(conv.convolve_int8, codes, conv.quantize_filter(weight), x.dtype, bias),
    }
    times = milliseconds(x.device, calls)
    result = calls["int8"]()
    tops = 2 * result.numel() * weight[0].numel() / times["int8"] / 1e9
    snr = decibels(relative_error(result, calls["cuDNN"]()))
    cells = [f"{time:.3f}" for time in times.values()]
    return [*cells, f"{times['cuDNN'] / times['int8']:.2f}", f"{tops:.0f}", f"{snr:.1f}"]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    stand_in.add_arguments(parser)
    args = parser.parse_args()
    stand_in.apply(args)
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{stand_in.describe(args)}, milliseconds\n")
    print("| Model | Input | Copy | Pass | Pass to int8 | cuDNN | int8 | Speed | TOPS | SNR, dB |")
    print("| --- | --- |" + " ---: |" * 8)
    for model, shapes in SHAPES.items():
        for shape in shapes:
            cells = row(conv.empty_pixels(shape, torch.bfloat16, device).normal_())
            print(f"| {model} | {' x '.join(map(str, shape))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
