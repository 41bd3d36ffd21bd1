"""Show a model file's formats, layers and bytes, and whether stock ComfyUI would read it correctly."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import quoted
from ..units import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a safetensors or GGUF file, or a shard index")
    parser.add_argument("--json", action="store_true", help="print JSON, with every layer")
    parser.add_argument("--check-weights", action="store_true", help="also read every weight, to find NaN and infinity")
    parser.add_argument("--no-model-check", action="store_true", help="do not ask ComfyUI whether FILE fills its model")


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{quoted(summary['file'])}: {summary['bytes'] / 1e6:,.1f} MB"
    if summary["octavo"]:
        yield f"Written by Octavo, format version {summary['octavo']['format_version']}."
    rows = [(name, str(row["layers"]), row["bytes"]) for name, row in summary["formats"].items()]
    rest = summary["bytes"] - summary["bytes_outside_model"] - sum(row[2] for row in rows)
    rows.sort(key=lambda row: -row[2])
    rows += [("biases, norms, tables", "", rest), ("VAE, text encoders", "", summary["bytes_outside_model"])]
    yield f"\n{'format':<24}{'layers':>7}{'MB':>12}"
    yield from (f"{name:<24}{layers:>7}{size / 1e6:>12,.1f}" for name, layers, size in rows if size)
    if summary["stock_reads_correctly"]:
        yield ""
        yield from summary["stock_needs"] or ["Stock ComfyUI reads these formats correctly."]
        return
    yield "\nStock ComfyUI would not read it correctly:"
    for problem in summary["stock_problems"]:
        layers = problem["layers"]
        yield f"- {counted(len(layers), 'layer')}, such as {quoted(layers[0])}: {problem['reason']}."
    if summary["float_only"]:
        yield "`octavo convert --precision as_saved` repairs it, as a float file."
    else:
        yield "Octavo's loaders read it, and OctavoSaveModel or `octavo convert --precision as_saved` repairs it."


def run(args: argparse.Namespace) -> int:
    from ..checkpoint.summary import summarize
    from .support.model_check import check_with_comfyui

    summary = summarize(args.file, args.check_weights, None if args.no_model_check else check_with_comfyui)
    print(json.dumps(summary, indent=2) if args.json else "\n".join(_lines(summary)))
    return 0
