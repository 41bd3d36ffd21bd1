"""Time one token's Linear in each format, beside plain copies of as many bytes and of a gigabyte.

python benchmarks/gemv.py
python benchmarks/gemv.py --shape 9728 2560 --prologue rms_norm --formats int8 nvfp4

The calls are in one CUDA graph, and take turns among copies of the weight that fill L2 many times over. So each call
reads from memory, and its time includes the gap between two kernels.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from comfyui_octavo.kernels.gguf_types import BLOCK_TYPES
from comfyui_octavo.kernels.operands import Prologue, RowOp
from comfyui_octavo.quant.formats import W4A8, W6A8, Format, Int8, Weight
from comfyui_octavo.quant.formats.gguf import Gguf
from comfyui_octavo.quant.formats.rerounded import Rerounded
from comfyui_octavo.runtime.call import Call
from comfyui_octavo.runtime.linear import multiply
from comfyui_octavo.runtime.lora import Lora

FORMATS: dict[str, Callable[[int], Format]] = {
    "int8": Int8.rotated,
    "int8_per_row": lambda _: Int8(),
    "fp8": lambda width: Rerounded("fp8", Int8.rotated(width).group),
    "mxfp8": lambda width: Rerounded("mxfp8", Int8.rotated(width).group),
    "nvfp4": lambda width: Rerounded("nvfp4", Int8.rotated(width).group),
    "w4a8": W4A8.for_width,
    "w6a8": W6A8.for_width,
    **{name: partial(Gguf, name) for name in BLOCK_TYPES},
}
CYCLED_BYTES = 400 << 20
GIGABYTE = 1 << 30


def captured(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """A function that runs the calls as a graph, and gives the median microseconds for one."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.calls = calls  # type: ignore[attr-defined]  # they own its tensors
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def microseconds() -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(14)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) for start, end in pairwise(events[2:])]
        return statistics.median(times) * 1000 / len(calls)

    return microseconds


def copy_timers(nbytes: int) -> list[Callable[[], float]]:
    """Two ways to copy, each of which reads half of so many bytes and writes the other half."""
    pairs = torch.zeros(max(2, CYCLED_BYTES // nbytes), 2, nbytes // 2048 * 256, device="cuda")
    return [
        captured([partial(target.copy_, source) for source, target in pairs] * 2),
        captured([partial(torch.neg, source, out=target) for source, target in pairs] * 2),
    ]


def prologue_for(name: str, x: Tensor) -> Prologue:
    if name == "rms_norm":
        return Prologue((RowOp("rms_norm", 1e-6), RowOp("mul", operand=torch.randn_like(x[:1]))))
    if name == "swiglu":
        return Prologue((RowOp("silu"), RowOp("mul", operand=torch.randn_like(x))))
    return Prologue()


def gemv_timer(weight: Weight, rows: int = 1, prologue: str = "none", rank: int = 0) -> Callable[[], float]:
    (n, k), count = weight.shape, max(2, CYCLED_BYTES // weight.nbytes)
    x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
    factors = torch.randn(n, rank, device="cuda"), torch.randn(rank, k, device="cuda")
    lora = Lora.beside(weight, *factors, weight_only=True) if rank else None
    call = Call(x, weight, x.dtype, lora, prologue_for(prologue, x))
    copies = [weight._replace(codes=weight.codes.clone(), scale=weight.scale.clone()) for _ in range(count)]
    return captured([partial(multiply, call._replace(weight=copy), True) for copy in copies] * 2)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 12288), metavar=("OUTPUTS", "INPUTS"))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--prologue", choices=("none", "rms_norm", "swiglu"), default="none")
    parser.add_argument("--rank", type=int, default=0, help="of a LoRA")
    args = parser.parse_args()
    peak = GIGABYTE / min(timer() for timer in copy_timers(GIGABYTE))
    print(f"{torch.cuda.get_device_name()}: a large copy moves {peak / 1000:.0f} GB/s")
    print(f"{'':<14}{'MB':>7}{'us':>8}{'GB/s':>7}{'of an equal copy':>18}{'of the large copy':>19}")
    values = torch.randn(args.shape, device="cuda") * args.shape[1] ** -0.5
    for name in args.formats:
        weight = FORMATS[name](args.shape[1]).example(values)
        time = gemv_timer(weight, args.rows, args.prologue, args.rank)()
        copy, rate = min(timer() for timer in copy_timers(weight.nbytes)), weight.nbytes / time
        print(
            f"{name:<14}{weight.nbytes / 1e6:7.1f}{time:8.1f}{rate / 1000:7.0f}{copy / time:18.0%}{rate / peak:19.0%}"
        )


if __name__ == "__main__":
    main()
