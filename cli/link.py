"""Link this installed copy of Octavo into a ComfyUI's custom_nodes."""

import argparse
from pathlib import Path

from ..errors import quoted
from ..host.locate import find_comfyui
from .support.linking import link_into


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "comfyui", nargs="?", type=Path, help="the folder that holds custom_nodes (default: the ComfyUI that is found)"
    )


def run(args: argparse.Namespace) -> int:
    link = link_into((args.comfyui or find_comfyui()) / "custom_nodes")
    print(f"Octavo is at {quoted(link)}. Restart ComfyUI to see its nodes.")
    return 0
