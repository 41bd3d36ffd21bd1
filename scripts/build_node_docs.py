"""Rewrite the reference part of each node's help page, and the table in docs/nodes.md, from the schemas.

Only what stands between the two marker comments is replaced. With --check, nothing is written.
"""

import re
from pathlib import Path
from typing import Any

from generated import refreshed, write_or_check

from comfyui_octavo.host.locate import start_comfyui

CHECKOUT = Path(__file__).resolve().parents[1]
BEGIN = "<!-- From the schemas, by scripts/build_node_docs.py. -->"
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


def pages() -> dict[Path, str]:
    """Every page as it should be."""
    start_comfyui()
    from comfyui_octavo.nodes import MODULES

    schemas = [node.define_schema() for module in MODULES for node in module.NODES]
    rows = [f"| [{s.display_name}](../web/docs/{s.node_id}.md) | `{s.node_id}` | {s.description} |" for s in schemas]
    texts = {CHECKOUT / "web" / "docs" / f"{schema.node_id}.md": help_text(schema) for schema in schemas}
    texts[CHECKOUT / "docs" / "nodes.md"] = "\n".join(["| Node | Id | What it does |", "| --- | --- | --- |", *rows])
    return {path: refreshed(path, BEGIN, text) for path, text in texts.items()}


if __name__ == "__main__":
    write_or_check(__doc__, pages)
