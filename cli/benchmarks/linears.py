"""Measure each contender's speed and accuracy on the Linear shapes of real models."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from ...errors import first_line, warn_once
from ...runtime.accuracy import relative_error
from ...units import decibels
from .contenders import contenders
from .timing import device_microseconds, host_microseconds

# Tokens, input features, output features: from Flux.1, Z-Image and Wan 14B; then text tokens, SDXL and a modulation.
LARGE = (
    (4096, 3072, 9216),
    (4096, 3072, 3072),
    (4096, 12288, 3072),
    (4608, 3072, 21504),
    (4608, 15360, 3072),
    (4128, 10240, 3840),
    (32760, 5120, 5120),
    (32760, 5120, 13824),
)
SMALL = ((512, 3072, 9216), (2048, 1280, 10240), (2048, 1280, 1280), (1, 3072, 18432))

_CHECKED_ROWS = 256


@torch.inference_mode()
def measure(shape: tuple[int, int, int]) -> dict[str, dict[str, float]]:
    """For one shape (M, K, N): each contender's microseconds on the GPU and in Python, and its SNR against float32."""
    m, k, n = shape
    generator = torch.Generator("cuda").manual_seed(0)
    x = torch.randn((1, m, k), generator=generator, device="cuda").bfloat16()
    weight = torch.randn((n, k), generator=generator, device="cuda").bfloat16()
    bias = torch.randn((n,), generator=generator, device="cuda").bfloat16()
    x[..., ::128] *= 50  # outlier channels, as trained models have: Gaussian inputs hide what the formats differ in
    weight *= k**-0.5
    reference = torch.nn.functional.linear(x[0, :_CHECKED_ROWS].float(), weight.float(), bias.float())
    calls, results = {}, {}
    for name, make in contenders().items():
        try:
            call = functools.partial(make(weight, bias), x)
            results[name] = {"snr_db": decibels(relative_error(call()[0, :_CHECKED_ROWS], reference))}
            calls[name] = call
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            warn_once(f"{name} is left out where it fails: {first_line(error)}")
    for name, microseconds in device_microseconds(calls).items():
        results[name] |= {
            "us": microseconds,
            "host_us": host_microseconds(calls[name], repeats=20 if m < 10_000 else 4),
        }
    return results


def measure_shapes() -> Iterator[dict[str, Any]]:
    """Yield one row of linear.json for each shape that fits in the GPU's memory."""
    for shape in LARGE + SMALL:
        try:
            yield {"shape": shape, "large": shape in LARGE, "results": measure(shape)}
        except torch.OutOfMemoryError:
            warn_once(f"the shape {shape} does not fit in this GPU's memory, and is left out.")


def speed_ups(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Speed over bf16, as the geometric mean of the large shapes, for each contender that ran them all."""
    large = [row["results"] for row in rows if row["large"]]
    if not large:
        return {}
    speeds = {}
    for name in large[0]:
        if all(name in results and "bf16" in results for results in large):
            speeds[name] = statistics.geometric_mean(results["bf16"]["us"] / results[name]["us"] for results in large)
    return speeds
