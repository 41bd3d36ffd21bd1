"""Time one Linear on this GPU: bf16, stock ComfyUI's 8-bit formats, torchao if installed, and Octavo."""

import argparse
import json
import statistics
from pathlib import Path

from ..errors import OctavoError, quoted
from .benchmarks import stand_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("octavo-bench"), help="folder for linear.json and linear.png")
    parser.add_argument(
        "--tune", action="store_true", help="instead, forget this GPU's races, and time Octavo's tiles again"
    )
    stand_in.add_arguments(parser)


def _race_again() -> None:
    """The tiles race now, even on Hopper. The other races need a model, and run when it next needs them."""
    import torch

    from ..kernels.gemm import tiles
    from ..kernels.hardware import gpu_of
    from ..runtime import autotune, race
    from ..system.availability import triton_unsupported
    from .support.diagnosis import race_results

    device = torch.device("cuda", torch.cuda.current_device())
    gpu = gpu_of(device)
    if reason := triton_unsupported(gpu):
        raise OctavoError(f"There is nothing to tune: {reason}. `octavo doctor` gives the remedy.")
    autotune.forget(gpu)
    every = {tile: None for kernel in ("hopper", "tma", "mma", "pointer") for tile in tiles.candidates(gpu, kernel)}
    race.race_tiles(device, torch.int8, list(every))
    if not autotune.results(gpu):
        raise OctavoError("No tile could be timed. Close what else uses the GPU's memory, or run `octavo doctor`.")
    print(*race_results(device), sep="\n")


def run(args: argparse.Namespace) -> int:
    import torch

    if not torch.cuda.is_available():
        raise OctavoError("The benchmark needs an NVIDIA or AMD GPU, and torch sees none. `octavo doctor` tells more.")
    stand_in.apply(args)
    if args.tune:
        _race_again()
        return 0

    from ..host.locate import start_comfyui

    start_comfyui()
    from ..report import chart
    from .benchmarks import linears
    from .support.diagnosis import versions

    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OctavoError(f"Cannot write to {quoted(args.out)}: {error.strerror}. Name another with --out.") from error
    rows = []
    for row in linears.measure_shapes():
        rows.append(row)
        heading = "M, K, N = " + ", ".join(map(str, row["shape"]))
        print(f"\n{heading:<32}{'us':>8}{'Python us':>11}{'SNR dB':>8}")
        for name, result in row["results"].items():
            print(f"  {name:<30}{result['us']:>8.0f}{result['host_us']:>11.0f}{result['snr_db']:>8.1f}", flush=True)

    gpu = stand_in.describe(args)
    speeds = linears.speed_ups(rows)
    large = [row["results"] for row in rows if row["large"]]
    snrs = {name: statistics.mean(results[name]["snr_db"] for results in large) for name in speeds}
    print(f"\nSpeed over bf16 on {gpu}, geometric mean of the large shapes")
    print(*(f"  {name:<30}{speed:>7.2f}x" for name, speed in speeds.items()), sep="\n")

    record = {"card": gpu, "versions": versions(), "speed_over_bf16": speeds, "shapes": rows}
    (args.out / "linear.json").write_text(json.dumps(record, indent=1) + "\n")
    method = "Geometric mean of the large shapes, activation quantization included, and SNR against float32"
    bars = {name: (speed, f"{snrs[name]:.0f} dB") for name, speed in speeds.items()}
    chart.draw_chart(args.out / "linear.png", f"One Linear on {gpu}: speed over bf16", method, bars)
    print(f"Wrote linear.json and linear.png in {args.out}")
    return 0
