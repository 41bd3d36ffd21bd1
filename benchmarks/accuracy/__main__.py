"""The accuracy tables of the docs, on the demo model and four trained transformers.

    python benchmarks/accuracy 8-bit
    python benchmarks/accuracy narrow --models demo --plot accuracy-by-size.png    # comfy-kitchen 0.2.44 or later
    python benchmarks/accuracy attention --calls calls.safetensors                 # writes that file
    python benchmarks/accuracy attention-calls --calls calls.safetensors           # reads it, on a GPU

All but the last run on a CPU, through the kernels' torch reference. The transformers need `pip install transformers
scikit-image`, and are downloaded from Hugging Face: about 2 GB in all.
"""

import argparse
import ctypes
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from attention import attention_rows, call_rows, some_calls
from in_int8 import by_layer, end_to_end, fp8_rows, lora_rows
from models import REPOSITORIES, Demo, Inputs, Model, Table, Transformer
from precisions import by_size_with_mean, eight_bit_rows, narrow_rows, plot, sampling_misses, with_gain_on_stock
from safetensors.torch import load_file, save_file

MODELS: dict[Inputs, list[str]] = {
    "unseen": ["demo", "t5", "dinov2", "smollm2"],
    "all": ["t5", "vit", "smollm2"],
    "long": ["demo", "vit", "dinov2", "smollm2"],
}
TABLES: dict[str, Inputs] = {
    **dict.fromkeys(("8-bit", "narrow", "sampled-error"), "unseen"),
    **dict.fromkeys(("fp8", "lora", "lora-layers"), "all"),
    **dict.fromkeys(("attention", "attention-calls"), "long"),
}
ROWS: dict[str, Callable[[Model], Iterable[tuple[str, str]]]] = {
    "fp8": fp8_rows,
    "lora": partial(lora_rows, end_to_end),
    "lora-layers": partial(lora_rows, by_layer),
    "attention": attention_rows,
}


def measure(keys: list[str], rows: Callable[[str], Iterable[tuple[str, Any]]]) -> Table:
    """Prints each cell as it comes."""
    table: Table = {}
    for key in keys:
        for label, cell in rows(key):
            table.setdefault(label, {})[key] = cell
            print(f"{key}: {label}: {_text(cell, decimals=2)}", flush=True)
    return table


def _text(cell: float | str, decimals: int = 1) -> str:
    return f"{cell:.{decimals}f}" if isinstance(cell, float) else str(cell)


def show(table: Table, heading: str = "SNR, dB") -> None:
    """As Markdown. The heading and the labels may span several columns."""
    columns = list(dict.fromkeys(column for cells in table.values() for column in cells))
    lines = [[heading, *columns], ["---", *["---:"] * (heading.count("|") + len(columns))]]
    lines += [[label, *(_text(cells.get(column, "")) for column in columns)] for label, cells in table.items()]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--models", nargs="+", choices=["demo", *REPOSITORIES], help="default: all that the table has")
    parser.add_argument("--ggml", type=ctypes.CDLL, help="narrow: llama.cpp's libggml-base, for GGUF's K and IQ types")
    parser.add_argument("--plot", type=Path, help="narrow: a PNG file for the means against size")
    parser.add_argument("--calls", type=Path, help="a file of attention calls, as above")
    args = parser.parse_args()
    inputs = TABLES[args.table]
    keys = args.models or MODELS[inputs]
    if not set(keys) <= set(MODELS[inputs]):
        parser.error(f"the models of {args.table} are {', '.join(MODELS[inputs])}")

    def load(key: str) -> Model:
        return Demo(inputs) if key == "demo" else Transformer(key, inputs)

    if args.table == "8-bit":
        show(with_gain_on_stock(measure(keys, lambda key: eight_bit_rows(load(key)))))
    elif args.table == "narrow":
        table = by_size_with_mean(measure(keys, lambda key: narrow_rows(load(key), args.ggml)))
        show(table, "SNR, dB | bits a weight")
        if args.plot:
            plot(args.plot, table, keys)
    elif args.table == "sampled-error":
        misses = [miss for key in keys for miss in sampling_misses(load(key))]
        print(
            f"Sampled error is within 0.5 dB of the full computation on {sum(miss <= 0.5 for miss in misses)} of "
            f"{len(misses)} int8 layers; the 95th percentile is {np.percentile(misses, 95):.2f} dB."
        )
    elif args.table == "attention-calls":
        if not (args.calls and torch.cuda.is_available()):
            parser.error("attention-calls needs a GPU, and the file that attention wrote, as --calls")
        show(measure(keys, partial(call_rows, load_file(args.calls, "cuda"))), "SNR, dB: mean, worst")
    else:
        show(measure(keys, lambda key: ROWS[args.table](load(key))))
        if args.table == "attention" and args.calls:
            save_file({name: x for key in keys for name, x in some_calls(load(key)).items()}, args.calls)


if __name__ == "__main__":
    main()
