"""Pages of which a script writes the part between two comments."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

END = "<!-- End. -->"


def refreshed(path: Path, begin: str, text: str) -> str:
    """The page with `text` after the comment `begin`, in place of what stood there."""
    old = path.read_text(encoding="utf-8") if path.exists() else f"{begin}{END}\n"
    before, _, after = re.split(f"({re.escape(begin)}.*{re.escape(END)})", old, flags=re.DOTALL)
    return f"{before}{begin}\n\n{text}\n\n{END}{after}"


def write_or_check(description: str | None, pages: Callable[[], dict[Path, str]]) -> None:
    """A script's whole command line. `pages` gives every page as it should be."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    check = parser.parse_args().check
    for path, text in pages().items():
        if not check:
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path.name} is out of date. Run scripts/{parser.prog}.")
