"""Rebuild workflows/ from workflow_graphs.py: each template, its thumbnail and its copy in API format.

ComfyUI's own front end makes the nodes and writes both formats, so widget order and defaults are never guessed.
Needs Chromium and the `dev` extra. With names, such as octavo_demo, as arguments, it rebuilds only those.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from workflow_graphs import GRAPHS, Graph

from comfyui_octavo.cli.support.linking import PACKAGE
from comfyui_octavo.cli.support.server import serve

sys.path.insert(0, str(PACKAGE / "tests"))

from support.browser import api_format, new_workflow, node_boxes, open_page, open_workflow, use_node_style

# Runs in the browser: make and connect one graph's nodes and its note, and return the workflow as JSON.
BUILD = """({title, note, nodes, downloads}) => {
  const noteNode = LiteGraph.createNode("MarkdownNote", title);
  const made = {}, sizes = [
    [/Save(Image|Video)|PreviewImage/, 340, 380], [/TextEncode$/, 300, 130], [/H3ImageToVideo|Image21/, 340, 280],
    [/(CLIP|UNET|Encoder|VAE)Loader|LoaderSimple|OctavoLoad|Lora/, 340, 0],
  ];
  for (const [id, {class_type, inputs, _meta}] of Object.entries(nodes)) {
    const node = made[id] = LiteGraph.createNode(class_type, _meta?.title);
    node.id = Number(id);
    app.graph.add(node);
    for (const [name, value] of Object.entries(inputs)) {
      if (!Array.isArray(value)) node.widgets.find(widget => widget.name === name).value = value;
      else if (!made[value[0]].connect(value[1], node, name)) throw Error(`cannot connect ${class_type}.${name}`);
    }
    for (const widget of node.widgets ?? []) if (widget.name === "control_after_generate") widget.value = "fixed";
    if (downloads[id].length) node.properties.models = downloads[id];
    const [, width, height] = sizes.find(([pattern]) => class_type.match(pattern)) ?? [null, 240, 0];
    node.setSize([Math.max(node.size[0], width, 60 + 8 * node.title.length), Math.max(node.size[1], height)]);
  }
  noteNode.id = Object.keys(made).length + 1;
  app.graph.add(noteNode);
  noteNode.widgets[0].value = note;
  Object.assign(noteNode, {color: "#222", bgcolor: "#000"});  // Nodes 2.0 draws links in a grey that yellow hides
  const shown = note.replace(/\\(https[^)]*\\)/g, "").split("\\n");
  const noteLines = shown.reduce((lines, line) => lines + Math.max(0.5, Math.ceil(line.length / 46)), 0);
  noteNode.setSize([340, 50 + 17 * noteLines]);
  const {nodes: saved, links, last_node_id, last_link_id, version} = app.graph.serialize();
  return JSON.stringify({version, last_node_id, last_link_id, nodes: saved, links, groups: []});
}"""

GAP = 26
SHOWS_PREVIEW = re.compile("KSampler(Advanced)?|SamplerCustom|SaveVideo")
PREVIEW_HEIGHT = 170  # how much those nodes grow when they show one
VIEW = (1500, 790)  # the canvas in a 1600x900 window


def columns_of(sizes: list[tuple[float, float]], height: float) -> list[list[int]]:
    """Pack boxes (width, height), in order, into columns of at most `height`. Returns each column's indices."""
    columns: list[list[int]] = []
    free = 0.0
    for index, (_, tall) in enumerate(sizes):
        if tall > free:
            columns.append([])
            free = height
        columns[-1].append(index)
        free -= tall + GAP
    return columns


def lay_out(workflow: dict[str, Any], room: dict[str, tuple[float, float]]) -> None:
    """Place the note and then the nodes in columns, at the column height that allows the largest zoom.

    `room` is each node's (width, height), title bar included, by its id.
    """
    nodes = sorted(workflow["nodes"], key=lambda node: (node["type"] != "MarkdownNote", int(node["id"])))
    sizes = []
    for node in nodes:
        width, height = room[str(node["id"])]
        if SHOWS_PREVIEW.fullmatch(node["type"]):
            height += PREVIEW_HEIGHT
        sizes.append((width, height))

    def scale(columns: list[list[int]]) -> float:
        width = sum(max(sizes[index][0] for index in column) + 2 * GAP for column in columns)
        height = max(sum(sizes[index][1] + GAP for index in column) for column in columns)
        return min(1, VIEW[0] / width, VIEW[1] / height)

    layouts = [columns_of(sizes, height) for height in range(500, 1600, 10)]
    columns = max(layouts, key=scale)
    left = 0
    for column in columns:
        top = 0
        for index in column:
            nodes[index]["pos"] = [left, top]
            top += round(sizes[index][1]) + GAP
        left += round(max(sizes[index][0] for index in column)) + 2 * GAP
    zoom = round(scale(columns), 3)
    workflow["extra"] = {"ds": {"scale": zoom, "offset": [round(85 / zoom), round(125 / zoom)]}}


def room_needed(page: Any, workflow: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """Each node's size in whichever of ComfyUI's two node styles makes it larger."""
    styles = []
    for modern in (True, False):
        use_node_style(page, modern)
        open_workflow(page, workflow)
        styles.append(node_boxes(page))
    return {key: (max(boxes[key][2] for boxes in styles), max(boxes[key][3] for boxes in styles)) for key in styles[0]}


def thumbnail(title: str) -> Image.Image:
    """The title, below its first four letters drawn as rows of eight bits. It shows no model's output."""
    image = Image.new("RGB", (400, 400), "#1c1b33")
    pen = ImageDraw.Draw(image)
    for row, letter in enumerate(title.encode()[:4]):
        for bit in range(8):
            x, y = 44 + 40 * bit, 84 + 40 * row
            lit = (255 - 9 * bit, 176 - 14 * bit + 8 * row, 110 + 14 * bit)
            pen.rounded_rectangle((x, y, x + 32, y + 32), 7, lit if letter >> (7 - bit) & 1 else "#2c2b4d")
    pen.text((200, 288), title, "#f2f2f5", ImageFont.load_default(29), anchor="mm")
    return image


def write_json(path: Path, entries: dict[str, object]) -> None:
    """Write JSON with one node on each line, so that the file is small and its diffs are readable."""

    def text(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    lines = [f" {json.dumps(key)}: {text(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main() -> None:
    folder = PACKAGE / "workflows"
    with tempfile.TemporaryDirectory() as base, serve(Path(base)) as server, open_page(server) as page:
        known = server.json("/object_info")
        for make in GRAPHS:
            graph: Graph = make()
            name = "octavo_" + make.__name__
            if sys.argv[1:] and name not in sys.argv[1:]:
                continue
            if unknown := {node["class_type"] for node in graph.nodes.values()} - known.keys():
                print(f"{name} is left as it was: this ComfyUI has no {', '.join(sorted(unknown))}.")
                continue
            downloads = {key: graph.downloads(key) for key in graph.nodes}
            parts = {"title": graph.title, "note": graph.note, "nodes": graph.nodes, "downloads": downloads}
            new_workflow(page)  # in a used one, a node would get the values of an earlier node with its id
            workflow = json.loads(page.evaluate(BUILD, parts))
            write_json(folder / "api" / f"{name}.json", api_format(page))
            lay_out(workflow, room_needed(page, workflow))
            write_json(folder / f"{name}.json", workflow)
            thumbnail(graph.title).save(folder / f"{name}.jpg", quality=85)


if __name__ == "__main__":
    main()
