"""Draw with the bundled toy model in float and in every precision, on a private ComfyUI server."""

import argparse
import os
import tempfile
from pathlib import Path

from ..errors import OctavoError, quoted
from ..host.locate import find_comfyui


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("octavo-demo.png"), help="the sheet to write (default: octavo-demo.png)"
    )


def run(args: argparse.Namespace) -> int:
    out = args.out.absolute()
    if out.suffix.lower() != ".png" or out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise OctavoError(f"Cannot write {quoted(args.out)}. Give --out a .png file in a folder that you can write.")
    print(f"Starting the ComfyUI in {quoted(find_comfyui())} on a private port.", flush=True)

    from ..quant.formats import PRECISIONS
    from .support.demo_run import draw_column
    from .support.demo_sheet import draw_sheet, figures
    from .support.server import serve

    columns = []
    # On Windows a virtual environment's python.exe starts the real one, which holds the folder for a moment longer.
    folder = tempfile.TemporaryDirectory(prefix="octavo-demo-", ignore_cleanup_errors=True)
    with folder as base, serve(Path(base)) as server:
        for precision in (None, *PRECISIONS):
            columns.append(draw_column(server, precision))
            print(f"{columns[-1].name}: {figures(columns[-1], columns[0])}", flush=True)
            for note in columns[-1].notes:
                print("   ", note, flush=True)
    draw_sheet(columns).save(out)
    print(f"Wrote {quoted(out)}.")
    return 0
