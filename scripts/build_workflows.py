"""Rebuild workflows/ from workflow_graphs.py: each template, its thumbnail and its API-format twin.

ComfyUI's own front end makes the nodes and writes both formats, so widget order and defaults are never guessed.
Needs Chromium and the `dev` extra.
"""

import json
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from workflow_graphs import GRAPHS, Graph

from comfyui_octavo.host.link import PACKAGE
from comfyui_octavo.host.server import serve

sys.path.insert(0, str(PACKAGE / "tests"))

from support.browser import api_format, open_page

# A node stands one column before the first node that reads it, and level with that node where there is room.
BUILD = """({title, note, nodes}) => {
  app.graph.clear();
  const made = {}, readers = {}, sizes = [
    [/(Save|Preview)(Image|Video|Any)|Report/, 400, 360], [/Compare/, 620, 380], [/TextEncode/, 300, 130],
    [/CLIPLoader|UNETLoader|OctavoLoad|Lora/, 330, 0],
  ];
  for (const [id, {class_type, inputs, _meta}] of Object.entries(nodes)) {
    const node = made[id] = LiteGraph.createNode(class_type, _meta?.title);
    if (!node) throw Error(`${title}: there is no node ${class_type}`);
    node.id = Number(id);
    app.graph.add(node);
    readers[id] = [];
    for (const [name, value] of Object.entries(inputs)) {
      if (!Array.isArray(value)) node.widgets.find(widget => widget.name === name).value = value;
      else if (made[value[0]].connect(value[1], node, name)) readers[value[0]].push(id);
      else throw Error(`${title}: cannot connect ${class_type}.${name}`);
    }
    for (const widget of node.widgets ?? []) if (widget.name === "control_after_generate") widget.value = "fixed";
    const [width, height] = node.computeSize();
    const [, ...room] = sizes.find(([pattern]) => class_type.match(pattern)) ?? [null, 0, 0];
    node.setSize([Math.max(width, room[0], 60 + 8 * node.title.length), Math.max(height, room[1])]);
  }
  const rank = id => Math.max(0, ...readers[id].map(reader => rank(reader) + 1));
  const columns = [];
  for (const id in made) (columns[rank(id)] ??= []).push(id);
  let left = 0;
  for (const column of columns) {
    const level = id => Math.min(...readers[id].map(reader => made[reader].pos[1]), 1e4) % 1e4;
    left -= Math.max(...column.map(id => made[id].size[0])) + 50;
    let top = 0;
    const slot = id => Math.min(...made[id].outputs.flatMap(out => out.links ?? []).map(
      link => app.graph.links.get(link).target_slot), 99);
    for (const id of column.sort((a, b) => level(a) - level(b) || slot(a) - slot(b))) {
      made[id].pos = [left, top = Math.max(top, level(id))];
      top += made[id].size[1] + 60;
    }
  }
  const card = LiteGraph.createNode("MarkdownNote", title);
  card.id = Object.keys(made).length + 1;
  app.graph.add(card);
  card.widgets[0].value = note;
  card.setSize([560, 70 + 13 * note.split("\\n").length]);
  card.pos = [left, -card.size[1] - 60];
  const {nodes: saved, links, last_node_id, last_link_id, version} = app.graph.serialize();
  const bottom = Math.max(...saved.map(node => node.pos[1] + node.size[1]));
  const scale = Math.max(0.6, Math.min(1, 1480 / -left, 730 / (bottom - card.pos[1])));
  const offset = [100 / scale - left, 110 / scale - card.pos[1]];
  return JSON.stringify({version, last_node_id, last_link_id, nodes: saved, links, groups: [],
                         extra: {ds: {scale, offset}}});
}"""


def thumbnail(title: str) -> Image.Image:
    """A title card, with the title's first letters as rows of eight bits. It shows no model's output."""
    card = Image.new("RGB", (400, 400), "#1c1b33")
    pen = ImageDraw.Draw(card)
    for row, letter in enumerate(title.encode()[:4]):
        for bit in range(8):
            x, y = 44 + 40 * bit, 84 + 40 * row
            lit = (255 - 9 * bit, 176 - 14 * bit + 8 * row, 110 + 14 * bit)
            pen.rounded_rectangle((x, y, x + 32, y + 32), 7, lit if letter >> (7 - bit) & 1 else "#2c2b4d")
    pen.text((200, 288), title, "#f2f2f5", ImageFont.load_default(29), anchor="mm")
    return card


def write_json(path: Path, entries: dict[str, object]) -> None:
    """One node a line: small, and a change to a node is a change to a line."""

    def text(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    lines = [f" {json.dumps(key)}: {text(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main() -> None:
    folder = PACKAGE / "workflows"
    with tempfile.TemporaryDirectory() as base, serve(Path(base)) as server, open_page(server) as page:
        for make in GRAPHS:
            graph: Graph = make()
            name = "octavo_" + make.__name__
            write_json(folder / f"{name}.json", json.loads(page.evaluate(BUILD, vars(graph))))
            write_json(folder / "api" / f"{name}.json", api_format(page))
            thumbnail(graph.title).save(folder / f"{name}.jpg", quality=85)


if __name__ == "__main__":
    main()
