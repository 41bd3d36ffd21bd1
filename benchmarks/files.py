"""Time and peak RAM of converting and loading a bf16 file of Flux.1's layers, beside a plain copy of it.

    python benchmarks/files.py --gb 24 --folder DIR [--precision int8] [--load]

Each step runs in a process of its own, on Linux or macOS, and its time includes starting Python. DIR needs room for
twice the file. The source has just been written, so as much of it as fits is in the page cache for every step.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

WIDTH = 3072
DOUBLE = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
SINGLE = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}
FLUX_GB = 23.8
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def flux_shapes(gb: float) -> dict[str, tuple[int, ...]]:
    """Flux.1's tensors, with as many blocks as come nearest to the size."""
    double = max(1, round(19 * gb / FLUX_GB))
    single = max(1, round((gb - 0.13 - 0.68 * double) / 0.283))
    linears = {"img_in": (WIDTH, 64), "txt_in": (WIDTH, 4096), "final_layer.linear": (64, WIDTH)}
    linears["final_layer.adaLN_modulation.1"] = (2 * WIDTH, WIDTH)
    for name, inputs in (("time_in", 256), ("vector_in", 768), ("guidance_in", 256)):
        linears |= {f"{name}.in_layer": (WIDTH, inputs), f"{name}.out_layer": (WIDTH, WIDTH)}
    streams = [f"double_blocks.{index}.{side}_" for index in range(double) for side in ("img", "txt")]
    singles = [f"single_blocks.{index}." for index in range(single)]
    for starts, layers in ((streams, DOUBLE), (singles, SINGLE)):
        linears |= {start + name: (n * WIDTH, k * WIDTH) for start in starts for name, (n, k) in layers.items()}
    norms = [f"{start}attn.norm" for start in streams] + [f"{start}norm" for start in singles]
    return {
        **{f"{name}.weight": shape for name, shape in linears.items()},
        **{f"{name}.bias": shape[:1] for name, shape in linears.items()},
        **{f"{name}.{kind}_norm.scale": (128,) for name in norms for kind in ("query", "key")},
    }


def generate(path: str, gb: str) -> None:
    """Every tensor is a view of the same random values, so that writing is all the work."""
    import torch

    from comfyui_octavo.checkpoint.writer import write_file

    shapes = flux_shapes(float(gb))
    pool = (torch.randn(WIDTH * WIDTH) * 0.02).bfloat16().repeat(7)
    tensors = ((name, pool[: torch.Size(shape).numel()].view(shape)) for name, shape in shapes.items())
    write_file(Path(path), shapes, tensors, {})


def load(path: str, precision: str, label: str) -> None:
    """`precision` may be "stock", for ComfyUI's own loader. RAM is the peak rise, as a share of the file's size."""
    from ram import measured

    from comfyui_octavo.host.locate import start_comfyui

    start_comfyui()
    import comfy.sd
    from comfy.cli_args import args

    from comfyui_octavo.host.files.loading import load_diffusion_model
    from comfyui_octavo.quant.plan import Options

    args.bf16_unet = True
    with measured() as usage:
        if precision == "stock":
            model = comfy.sd.load_diffusion_model(path)
        else:
            model = load_diffusion_model(path, Options(precision))
    sizes = {"model": model.model_size(), "peak_private": usage.private, "peak_resident": usage.resident}
    report(label, usage.seconds, **{name: size / os.path.getsize(path) for name, size in sizes.items()})


def report(step: str, seconds: float, **figures: float) -> None:
    rounded = {name: round(value, 2) for name, value in {"seconds": seconds, **figures}.items()}
    print(json.dumps({"step": step, **rounded}), flush=True)


def in_a_process(*arguments: object) -> tuple[float, float]:
    """Seconds and peak GiB. This process never imports torch, because a child inherits its peak."""
    if sys.platform == "win32":
        sys.exit("This benchmark reads a child's peak RAM, which it cannot do on Windows.")
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], env={**os.environ, "TQDM_DISABLE": "1"})
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * RSS_UNIT / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=1.1, help="the file's size; Flux.1 is 23.8")
    parser.add_argument("--folder", help="where the files go; they are deleted afterwards")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--load", action="store_true", help="also load both files in ComfyUI; Linux only")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        source, target = Path(folder, "source.safetensors"), Path(folder, "target.safetensors")
        report("generate", in_a_process(__file__, "generate", source, args.gb)[0], gb=source.stat().st_size / 1e9)
        command = ("-m", "comfyui_octavo", "convert", source, target, "--precision", args.precision)
        converting, peak = in_a_process(*command)
        report("convert", converting, peak_gib=peak, gb=target.stat().st_size / 1e9)
        if args.load:
            in_a_process(__file__, "load", target, "stock", "load the converted file with ComfyUI")
            in_a_process(__file__, "load", target, "as_saved", "load the converted file")
        target.unlink()
        start = time.perf_counter()
        shutil.copyfile(source, target)
        unsynced = time.perf_counter() - start
        with target.open("rb+") as file:
            os.fsync(file.fileno())  # as convert does
        copying = time.perf_counter() - start
        report("copy", copying, seconds_before_fsync=unsynced, convert_over_copy=converting / copying)
        target.unlink()
        if args.load:
            in_a_process(__file__, "load", source, args.precision, "load the source")


if __name__ == "__main__":
    steps: dict[str, Callable[..., None]] = {"generate": generate, "load": load}
    if len(sys.argv) > 1 and sys.argv[1] in steps:
        steps[sys.argv[1]](*sys.argv[2:])
    else:
        main()
