"""The `octavo` command. Each subcommand is a file with `add_arguments` and `run`, and imports torch only when run."""

import argparse
import importlib
import io
import logging
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import OctavoError, log

COMMANDS: tuple[str, ...] = ("demo", "convert", "inspect", "doctor", "bench", "link")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it cannot encode most scripts
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="octavo", description="int8 and MXFP8 diffusion models for ComfyUI.")
    parser.add_argument("--version", action="version", version=f"octavo {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = importlib.import_module(f".{name}", __package__)
        summary = (command.__doc__ or "").splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        return args.run(args)
    except OctavoError as error:
        print(f"octavo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
