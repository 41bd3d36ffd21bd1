"""Quantize a model file, or repair a quantized one, into a file that stock ComfyUI opens."""

import argparse
from pathlib import Path

from ..errors import OctavoError, quoted
from ..units import counted

_SUFFIXES = (".safetensors", ".sft")  # ComfyUI would unpickle a file of any other name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", type=Path, help="a safetensors or GGUF file, or a shard index")
    parser.add_argument("target", metavar="OUT", type=Path, help="the .safetensors file to write")
    parser.add_argument(
        "--precision",
        metavar="P",
        default="int8",
        help="int8 (the default), int8_per_row, int8_per_tensor, mxfp8, w6a8, w4a8, or as_saved to repair only",
    )
    parser.add_argument(
        "--activations", choices=("quantized", "float"), default="quantized", help="float marks the layers weight-only"
    )
    parser.add_argument(
        "--keep-float",
        metavar="PATTERNS",
        action="append",
        default=[],
        help="glob patterns of layers to leave in float",
    )
    parser.add_argument("--recipe", metavar="FILE", type=Path, help="a recipe that OctavoCalibrate saved")
    parser.add_argument(
        "--readable-by",
        choices=("stock", "octavo"),
        default="stock",
        help="octavo keeps smoothing and per-row fp8, in a file that stock ComfyUI refuses",
    )
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument("--no-model-check", action="store_true", help="do not ask ComfyUI whether IN fills its model")


def run(args: argparse.Namespace) -> int:
    if args.target.suffix.lower() not in _SUFFIXES:
        raise OctavoError(f"ComfyUI would not open {quoted(args.target)}. Give a name that ends in .safetensors.")

    from ..checkpoint.convert import convert
    from ..quant.formats import stock_support_notes
    from ..quant.plan import Options
    from ..quant.recipe import Recipe
    from .support.model_check import check_with_comfyui

    options = Options(args.precision, args.activations, ",".join(args.keep_float))
    recipe = Recipe.read(args.recipe) if args.recipe else None
    check = None if args.no_model_check else check_with_comfyui
    done = convert(args.source, args.target, options, recipe, args.readable_by == "stock", args.force, check)
    layers = ", ".join(f"{counted(count, 'layer')} in {precision}" for precision, count in done.layers.items())
    sizes = f"{done.bytes_before / 1e6:,.1f} MB to {done.bytes_after / 1e6:,.1f} MB"
    print(f"Wrote {quoted(args.target)}: {layers or 'every layer as saved'}; {sizes}.")
    for note in stock_support_notes(done.layers):
        print(note)
    return 0
