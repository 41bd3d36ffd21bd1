"""Rewrite the reference part of each node's help page, and the table in docs/nodes.md, from the schemas.

Only what stands between the two marker comments is replaced. With --check, nothing is written.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from comfyui_octavo.cli.support.linking import PACKAGE
from comfyui_octavo.host.locate import start_comfyui

BEGIN, END = "<!-- From the schemas, by scripts/build_node_docs.py. -->", "<!-- End. -->"
USERS_LISTS = ("unet_name", "ckpt_name", "clip_name", "type", "recipe")  # from the user's folders and ComfyUI


def escaped(text: str | None) -> str:
    return re.sub(r"[|*<]", r"\\\g<0>", text or "")


def input_item(entry: Any) -> str:
    listed = entry.id.rstrip("234") not in USERS_LISTS
    default, options = getattr(entry, "default", None), getattr(entry, "options", None)
    facts = [", ".join(f"`{option}`" for option in options)] if listed and options else []
    facts += [f"default `{default}`"] if default not in (None, "") else []
    facts += ["advanced"] if entry.advanced else []
    return f"- **{entry.id}**" + (f" ({'; '.join(facts)})" if facts else "") + f": {escaped(entry.tooltip)}"


def help_text(schema: Any) -> str:
    """Lists, not tables: ComfyUI shows the page in a narrow panel."""
    parts = [f"# {schema.display_name}", schema.description, "## Inputs", "\n".join(map(input_item, schema.inputs))]
    if outputs := [f"- **{out.get_io_type()}**: {escaped(out.tooltip)}" for out in schema.outputs]:
        parts += ["## Outputs", "\n".join(outputs)]
    return "\n\n".join(parts)


def refreshed(path: Path, text: str) -> str:
    old = path.read_text(encoding="utf-8") if path.exists() else f"{BEGIN}{END}\n"
    before, _, after = re.split(f"({re.escape(BEGIN)}.*{re.escape(END)})", old, flags=re.DOTALL)
    return f"{before}{BEGIN}\n\n{text}\n\n{END}{after}"


def pages() -> dict[Path, str]:
    """Every page as it should be."""
    start_comfyui()
    from comfyui_octavo.nodes import MODULES

    schemas = [node.define_schema() for module in MODULES for node in module.NODES]
    rows = [f"| [{s.display_name}](../web/docs/{s.node_id}.md) | `{s.node_id}` | {s.description} |" for s in schemas]
    texts = {PACKAGE / "web" / "docs" / f"{schema.node_id}.md": help_text(schema) for schema in schemas}
    texts[PACKAGE / "docs" / "nodes.md"] = "\n".join(["| Node | Id | What it does |", "| --- | --- | --- |", *rows])
    return {path: refreshed(path, text) for path, text in texts.items()}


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
