"""What a user does, in headless Chromium with ComfyUI's own front end.

With `-o tmp_path_retention_policy=all`, the screenshots stay in pytest's temporary folder.
"""

import itertools
import re

import pytest

from comfyui_octavo.cli.support.demo_run import node_id
from comfyui_octavo.cli.support.linking import FOLDER_NAME, PACKAGE
from comfyui_octavo.cli.support.server import api_workflow
from support.browser import api_format, drop, new_workflow, node_boxes, use_node_style
from support.server import WORKFLOWS, lacks_a_node, shared_server

SCREEN_POINT = """([type, method]) => {
  const point = app.graph.findNodesByType(type)[0][method](0), {scale, offset} = app.canvas.ds;
  const canvas = app.canvas.canvas.getBoundingClientRect();
  return [canvas.left + (point[0] + offset[0]) * scale, canvas.top + (point[1] + offset[1]) * scale];
}"""


def click_until(page, click, done):
    """The canvas times and places clicks itself, and a busy machine can make it miss one."""
    for _ in range(10):
        click()
        for _ in range(30):
            if done():
                return
            page.wait_for_timeout(100)
    pytest.fail("the canvas ignored ten clicks")


def search(page, words, x, y):
    box = page.get_by_role("combobox", name="Add a node")
    click_until(page, lambda: page.mouse.dblclick(x, y), box.is_visible)
    box.fill(words)


def add_by_search(page, words, x, y):
    search(page, words, x, y)
    page.get_by_role("option", name=words).first.click()
    page.get_by_role("dialog").wait_for(state="hidden")
    page.mouse.move(x, y, steps=3)  # the new node follows the pointer until a click
    click_until(page, lambda: page.mouse.click(x, y), lambda: page.evaluate("app.canvas.state.ghostNodeId == null"))


def test_search_finds_every_node(page):
    names = [info["display_name"] for name, info in shared_server().json("/object_info").items() if "Octavo" in name]
    search(page, "octavo", 800, 450)
    assert names
    for name in names:
        page.get_by_role("option", name=name).wait_for()


def test_nodes_are_added_wired_explained_and_run(page):
    add_by_search(page, "Load Diffusion Model (Octavo)", 400, 300)
    add_by_search(page, "Save Model (Octavo)", 900, 500)
    page.mouse.move(*page.evaluate(SCREEN_POINT, ["OctavoLoadDiffusionModel", "getOutputPos"]))
    page.mouse.down()
    page.mouse.move(*page.evaluate(SCREEN_POINT, ["OctavoSaveModel", "getInputPos"]), steps=8)
    page.mouse.up()
    prompt = api_format(page)
    loader = node_id(prompt, "OctavoLoadDiffusionModel")
    assert prompt[node_id(prompt, "OctavoSaveModel")]["inputs"]["model"] == [loader, 0]
    assert prompt[loader]["inputs"]["precision"] == "int8"

    page.evaluate("id => app.graph.getNodeById(id).widgets[0].value = 'octavo_demo.safetensors'", loader)
    page.get_by_test_id("info-button").click()
    page.get_by_text("never replaces an earlier one").wait_for()
    assert "scripts/build_node_docs.py" not in page.locator("body").inner_text()
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")

    page.get_by_test_id("queue-button").click()
    page.get_by_text(re.compile(r"output/diffusion_models/octavo.*\.safetensors")).wait_for()


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_workflow_opens_as_its_api_reference(page, name):
    if lacks_a_node(name):
        pytest.skip("needs a newer ComfyUI")
    drop(page, f"{name}.json", "application/json", (PACKAGE / "workflows" / f"{name}.json").read_bytes())
    assert (
        page.evaluate("app.graph.nodes.map(n => n.type).filter(type => !LiteGraph.registered_node_types[type])") == []
    )
    opened, reference = api_format(page), api_workflow(name)
    assert opened.keys() == reference.keys()
    for key, node in reference.items():  # a later ComfyUI may give its own nodes more inputs
        assert opened[key]["class_type"] == node["class_type"]
        assert opened[key]["inputs"].items() >= node["inputs"].items(), "run scripts/build_workflows.py"


@pytest.mark.parametrize("modern", [False, True], ids=["canvas nodes", "nodes 2.0"])
def test_templates_open_with_readable_text_and_no_overlaps(page, modern, tmp_path):
    as_a_template = """async ([name, text]) => {
      await app.loadGraphData(JSON.parse(text), true, true, name, {openSource: "template"});
    }"""
    use_node_style(page, modern)
    try:
        for name in itertools.filterfalse(lacks_a_node, WORKFLOWS):
            page.evaluate(as_a_template, [name, (PACKAGE / "workflows" / f"{name}.json").read_text(encoding="utf-8")])
            for (one, a), (other, b) in itertools.combinations(node_boxes(page).items(), 2):
                overlap = all(a[i] < b[i] + b[i + 2] and b[i] < a[i] + a[i + 2] for i in (0, 1))
                assert not overlap, (name, one, other)
            page.screenshot(path=tmp_path / f"{name}.png")
            assert page.evaluate("app.canvas.ds.scale") > 0.6, name  # ComfyUI stops drawing text at 0.57
    finally:
        use_node_style(page, False)


def test_the_demo_runs_from_the_template_browser_and_its_png_restores_the_graph(page, tmp_path):
    page.get_by_role("button", name="Templates").click()
    page.get_by_role("button", name=FOLDER_NAME).click()
    page.wait_for_function("document.querySelector('[role=dialog] img')?.naturalWidth")
    page.screenshot(path=tmp_path / "templates.png", animations="disabled")
    page.get_by_role("dialog").get_by_text("octavo_demo").first.click()
    page.wait_for_function("app.graph.findNodesByType('OctavoReport').length")
    prompt = api_format(page)

    page.get_by_test_id("queue-button").click()
    for kind in ("SaveImage", "OctavoReport"):
        page.wait_for_function("kind => app.graph.findNodesByType(kind)[0].imgs?.[0]?.naturalWidth", arg=kind)
    assert "single_blocks.0.linear1" in page.locator(".octavo-text[wrap=off]").input_value()
    page.screenshot(path=tmp_path / "demo.png")
    assert api_format(page) == prompt

    shown = page.evaluate("id => app.nodeOutputs[id]", node_id(prompt, "SaveImage"))["images"][0]
    new_workflow(page)
    drop(page, "saved.png", "image/png", (shared_server().base / "output" / shown["filename"]).read_bytes())
    assert api_format(page) == prompt
