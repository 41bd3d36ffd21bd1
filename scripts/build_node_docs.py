"""Rewrite the tables in each node's help page, and in docs/nodes.md, from the nodes' schemas.

Only what stands between the two marker comments is replaced. With --check, nothing is written.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from comfyui_octavo.host.link import PACKAGE
from comfyui_octavo.host.locate import start_comfyui

BEGIN, END = "<!-- From the schemas, by scripts/build_node_docs.py. -->", "<!-- End. -->"
FILE_LISTS = ("unet_name", "ckpt_name", "recipe")  # their options are whatever the user's folders hold


def table(header: list[str], rows: list[list[str]]) -> str:
    rows = [[cell.replace("|", "\\|").replace("*", "\\*") for cell in row] for row in rows]
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def input_row(entry: Any) -> list[str]:
    default = getattr(entry, "default", None)
    options = [] if entry.id in FILE_LISTS else getattr(entry, "options", None) or []
    values = ", ".join(f"`{option}`" for option in options) or entry.get_io_type().replace("COMBO", "a file")
    name = f"`{entry.id}`" + (" (advanced)" if entry.advanced else "")
    return [name, values, "" if default in (None, "") else f"`{default}`", entry.tooltip or ""]


def help_tables(schema: Any) -> str:
    parts = [f"# {schema.display_name}", schema.description]
    parts.append(table(["Input", "Takes", "Default", "Meaning"], [input_row(entry) for entry in schema.inputs]))
    if schema.outputs:
        parts.append(table(["Output", "Meaning"], [[out.get_io_type(), out.tooltip or ""] for out in schema.outputs]))
    return "\n\n".join(parts)


def refreshed(path: Path, tables: str) -> str:
    old = path.read_text(encoding="utf-8") if path.exists() else f"{BEGIN}{END}\n"
    before, _, after = re.split(f"({re.escape(BEGIN)}.*{re.escape(END)})", old, flags=re.DOTALL)
    return f"{before}{BEGIN}\n\n{tables}\n\n{END}{after}"


def pages() -> dict[Path, str]:
    """Every page as it should be."""
    start_comfyui()
    from comfyui_octavo.nodes import MODULES

    schemas = [node.define_schema() for module in MODULES for node in module.NODES]
    rows = [[f"[{s.display_name}](../web/docs/{s.node_id}.md)", f"`{s.node_id}`", s.description] for s in schemas]
    tables = {PACKAGE / "web" / "docs" / f"{schema.node_id}.md": help_tables(schema) for schema in schemas}
    tables[PACKAGE / "docs" / "nodes.md"] = table(["Node", "Id", "What it does"], rows)
    return {path: refreshed(path, text) for path, text in tables.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    check = parser.parse_args().check
    for path, text in pages().items():
        if not check:
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path.name} is out of date. Run scripts/build_node_docs.py.")


if __name__ == "__main__":
    main()
