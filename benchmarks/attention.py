"""Time whole attention calls on Gaussian inputs, quantizing included: the 8-bit back ends beside torch's and cuDNN's.

python benchmarks/attention.py
python benchmarks/attention.py --stand-in
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from comfyui_octavo.cli.benchmarks import stand_in
from comfyui_octavo.kernels.hardware import gpu_of
from comfyui_octavo.runtime.accuracy import relative_error
from comfyui_octavo.runtime.attention import backends
from comfyui_octavo.units import decibels

CALLS = ((16, 32768, 32768, 128), (24, 4608, 4608, 128), (40, 32760, 512, 128), (16, 16384, 16384, 64))
"""Heads, queries, keys and head size."""
EXACT = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "torch's flash": SDPBackend.FLASH_ATTENTION}
COMPARED_QUERIES = 256


def exact(kernel: SDPBackend, qkv: list[Tensor], scale: float) -> Tensor:
    with sdpa_kernel(kernel):
        return backends.exact(qkv, scale, None)


def contenders(qkv: list[Tensor], scale: float) -> dict[str, Callable[[], Tensor]]:
    def eight_bit(backend: backends.AttentionBackend) -> Tensor:
        return backend.attend(list(qkv), scale, None)

    found = {name: partial(exact, kernel, qkv, scale) for name, kernel in EXACT.items()}
    return found | {backend.name: partial(eight_bit, backend) for backend in backends.supported(gpu_of(qkv[0].device))}


def milliseconds(runs: dict[str, Callable[[], Tensor]]) -> dict[str, float]:
    """After long enough for the GPU's clock to settle at its power limit."""
    return {name: do_bench(run, warmup=300, rep=200, return_mode="median") for name, run in runs.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    stand_in.add_arguments(parser)
    args = parser.parse_args()
    stand_in.apply(args)
    print(stand_in.describe(args))
    for heads, queries, keys, dim in CALLS:
        shapes = [(1, tokens, heads, dim) for tokens in (queries, keys, keys)]
        q, k, v = (torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for shape in shapes)
        truth = backends.exact([q[:, :, :COMPARED_QUERIES].float(), k.float(), v.float()], dim**-0.5, None)
        runs = contenders([q, k, v], dim**-0.5)
        errors = {name: relative_error(run()[:, :, :COMPARED_QUERIES], truth) for name, run in runs.items()}
        times = milliseconds(runs)
        print(f"{heads} heads of {dim}, {queries} queries, {keys} keys")
        for name, time in times.items():
            rate, speed = 4 * q.numel() * keys / time / 1e9, times["cuDNN"] / time
            print(f"  {name:<24}{time:8.3f} ms{rate:6.0f} TOPS{speed:6.2f}x cuDNN{decibels(errors[name]):6.1f} dB")


if __name__ == "__main__":
    main()
