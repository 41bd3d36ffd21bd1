"""The menu command "Accelerate this workflow", in a real browser: what it adds, and what it says."""

import json

import pytest
import torch

from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.cli.support.linking import PACKAGE
from comfyui_octavo.cli.support.server import api_workflow
from support import snr
from support.browser import api_format, open_workflow, record_toasts, run, set_widget, text_on, wait_for_toasts
from support.click import ACTIVE_TAB, START, accelerate, load_script, open_prompt
from support.server import draw_demo, official_template, pixels, shared_server
from support.wiring import ACCELERATE, QUANTIZE, ours, readers, settings, without_accelerate

QUESTION = "**/octavo/machine"
FASTEST = ("int8", "8-bit")
OFFICIAL = {  # and how many models each samples with
    "video_minimax_h3_t2v": 1,
    "video_ltx2_3_t2v": 1,
    "video_wan2_2_14B_t2v": 2,
    "image_z_image_turbo": 1,
    "image_krea2_turbo_t2i": 1,
    "image_qwen_Image_2512": 1,
    "image_flux2_klein_text_to_image": 1,
    "flux_dev_full_text_to_image": 1,
    "image_sdxl_simple": 1,
}


@pytest.mark.parametrize("name", OFFICIAL)
def test_an_official_template_becomes_a_valid_accelerated_prompt(page, name):
    server, workflow = shared_server(), official_template(name)
    for graph in (workflow, *workflow.get("definitions", {}).get("subgraphs", [])):
        for file in (file for node in graph["nodes"] for file in node["properties"].get("models", [])):
            path = server.base / "models" / file["directory"] / file["name"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
    open_workflow(page, workflow)
    before = api_format(page)
    assert "added" in accelerate(page)
    after = api_format(page)
    assert settings(after) == [FASTEST] * OFFICIAL[name]
    assert without_accelerate(after) == before
    for key, node in after.items():
        if node["class_type"] in ("UNETLoader", "CheckpointLoaderSimple"):
            assert readers(after, key) == [ACCELERATE]
        if node["inputs"].get("bit_depth") == "auto":  # Create Video gained this value after ComfyUI 0.33
            node["inputs"]["bit_depth"] = 8
    assert "OctavoAccelerateVAE" in ours(after)
    assert server.json("/stand_in/validate", after) == {"valid": True, "errors": {}}


@pytest.mark.parametrize("name", ["image_sdxl_simple", "image_z_image_turbo"], ids=["plain", "subgraph"])
def test_a_workflow_whose_counters_are_below_its_ids_keeps_its_nodes_and_links(page, name):
    """The official template image_moss_image_edit has such a link counter."""
    workflow = official_template(name)
    subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
    links = [link["id"] for graph in subgraphs for link in graph["links"]] or [link[0] for link in workflow["links"]]
    workflow |= {"last_link_id": min(links) - 1, "last_node_id": 0}
    for graph in subgraphs:
        graph["state"] |= {"lastLinkId": min(links) - 1, "lastNodeId": 0}
    open_workflow(page, workflow)
    before = api_format(page)
    accelerate(page)
    after = api_format(page)
    assert settings(after) == [FASTEST] * OFFICIAL[name]
    assert without_accelerate(after) == before


def test_a_loader_in_a_subgraph_is_accelerated_once_from_the_menu_and_runs(page):
    open_prompt(page, demo_prompt(None, "sailboat"))
    page.evaluate("() => { app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('UNETLoader'))); }")

    record_toasts(page)
    page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").click()
    page.get_by_role("menuitem", name="Octavo").hover()
    page.get_by_role("menuitem", name="Accelerate this workflow").click()
    (said,) = wait_for_toasts(page, "Octavo added")
    assert "octavo_demo.safetensors: added Accelerate at int8, with 8-bit attention" in said and "subgraph" in said
    after = api_format(page)
    assert ours(after) == [ACCELERATE]
    assert readers(after, node_id(after, ACCELERATE)) == ["KSampler"]

    assert "already accelerated" in accelerate(page)
    assert api_format(page) == after

    page.evaluate("app.graph.findNodesByType('KSampler')[0].widgets[1].value = 'fixed'")
    run(page)
    page.get_by_text("What Octavo did").click()  # the node is out of sight
    page.locator(".octavo-card").get_by_text("s a step").wait_for()
    shown = page.evaluate("id => app.nodeOutputs[id]", node_id(after, "SaveImage"))
    assert 25 < snr(pixels(shared_server().pictures(shown)[0]), draw_demo(shared_server(), None)) < 80


def test_the_right_click_menu_inside_a_subgraph_adds_the_node_and_undo_takes_it_back(page):
    open_prompt(page, demo_prompt(None, "sailboat"))
    go_inside = f"""() => {{
      const {{subgraph, node}} = app.graph.convertToSubgraph(new Set(app.graph.findNodesByType("UNETLoader")));
      {ACTIVE_TAB}.changeTracker.captureCanvasState();
      app.canvas.openSubgraph(subgraph, node);
    }}"""
    page.evaluate(go_inside)
    before = api_format(page)
    record_toasts(page)
    page.mouse.click(800, 780, button="right")
    page.get_by_text("Accelerate this workflow").click()
    wait_for_toasts(page, "Octavo added")
    assert ours(api_format(page)) == [ACCELERATE]
    page.keyboard.press("Control+z")
    page.wait_for_function(f"!JSON.stringify({ACTIVE_TAB}.activeState).includes('Octavo')")
    assert api_format(page) == before


def test_one_undo_takes_back_every_node(page):
    open_workflow(page, official_template("video_wan2_2_14B_t2v"))
    before = api_format(page)
    accelerate(page)
    assert api_format(page) != before
    is_saved_with_ours = f"JSON.stringify({ACTIVE_TAB}.activeState).includes('Octavo')"
    assert page.evaluate(is_saved_with_ours)
    page.keyboard.press("Control+z")
    page.wait_for_function(f"!{is_saved_with_ours}")
    assert api_format(page) == before


@pytest.mark.parametrize("mode", [2, 4], ids=["muted", "bypassed"])
def test_a_quantizer_that_is_switched_off_is_named_and_nothing_is_added(page, mode):
    prompt = demo_prompt(None, "sailboat")
    inputs = {"model": [node_id(prompt, "UNETLoader"), 0]}
    prompt[node_id(prompt, "KSampler")]["inputs"]["model"] = ["99", 0]
    open_prompt(page, prompt | {"99": {"class_type": QUANTIZE, "inputs": inputs}})
    page.evaluate("([type, mode]) => { app.graph.findNodesByType(type)[0].mode = mode; }", [QUANTIZE, mode])
    said = accelerate(page)
    assert "Octavo changed nothing" in said and "node is switched off" in said
    assert page.evaluate("app.graph.nodes.length") == len(prompt) + 1


@pytest.mark.parametrize(
    ("kind", "choice", "attention", "shown"),
    [
        (QUANTIZE, {"precision": "mxfp8"}, "8-bit", "in mxfp8"),
        ("OctavoLoadDiffusionModel", {"precision": "mxfp8"}, "8-bit", "in mxfp8"),
        ("OctavoLoadDiffusionModel", {"precision": "int8", "activations": "float"}, "fastest", "in int8 weight-only"),
    ],
)
def test_what_was_chosen_on_an_octavo_node_stays(page, kind, choice, attention, shown):
    prompt = demo_prompt(None, "sailboat")
    loader, sampler = node_id(prompt, "UNETLoader"), prompt[node_id(prompt, "KSampler")]["inputs"]
    source = {"model": [loader, 0]} if kind == QUANTIZE else {"unet_name": prompt.pop(loader)["inputs"]["unet_name"]}
    sampler |= {"model": ["99", 0], "steps": 1}
    open_prompt(page, prompt | {"99": {"class_type": kind, "inputs": source | choice}})
    assert "at as_saved, which keeps the precision set on" in accelerate(page)
    after = api_format(page)
    assert settings(after) == [("as_saved", attention)] and readers(after, "99") == [ACCELERATE]
    assert "already accelerated" in accelerate(page)
    run(page)
    assert shown in text_on(page, ACCELERATE)


def test_an_accelerate_at_as_saved_is_left_and_the_user_is_told_to_set_int8(page):
    """A workflow that was saved before the node had a precision has such a one."""
    workflow = json.loads((PACKAGE / "workflows" / "octavo_krea2.json").read_text(encoding="utf-8"))
    next(node for node in workflow["nodes"] if node["type"] == ACCELERATE)["widgets_values"] = [True, "fastest"]
    open_workflow(page, workflow)
    before, said = api_format(page), accelerate(page)
    assert "set its precision to int8" in said and "already accelerated" not in said
    assert api_format(page) == before


def test_an_accelerate_at_as_saved_after_a_bypassed_quantizer_is_not_called_accelerated(page):
    open_prompt(page, api_workflow("octavo_compare"))
    page.evaluate("type => { app.graph.findNodesByType(type)[0].mode = 4; }", QUANTIZE)
    said = accelerate(page)
    assert "set its precision to int8" in said and "already accelerated" not in said


def test_a_files_name_is_shown_as_text(page):
    open_prompt(page, demo_prompt(None, "sailboat"))
    set_widget(page, "UNETLoader", "unet_name", "<b>a&b</b>.GGUF")
    assert "<b>a&b</b>.GGUF: added Accelerate at int8" in accelerate(page)


def test_a_workflow_is_accelerated_while_comfyui_still_opens_its_tab(page):
    until_it_has_nodes = "while (!app.graph.nodes.length) await new Promise(resolve => setTimeout(resolve))"
    load = load_script(demo_prompt(None, "sailboat"))
    assert "added" in accelerate(page, just_before=f"{load}; {until_it_has_nodes}")
    page.wait_for_function(f"{ACTIVE_TAB} !== lastTab")
    assert ours(api_format(page)) == [ACCELERATE]


def test_two_clicks_add_the_node_once(page):
    open_prompt(page, demo_prompt(None, "sailboat"))
    accelerate(page, just_before=START)
    wait_for_toasts(page, "already accelerated")
    assert ours(api_format(page)) == [ACCELERATE]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the server must have no GPU")
def test_a_machine_without_a_gpu_is_told_that_it_cannot_gain(page):
    open_prompt(page, demo_prompt(None, "sailboat"))
    accelerate(page)
    assert "ComfyUI runs on the CPU" in wait_for_toasts(page, "This machine cannot gain")[0]


def test_a_stalled_server_does_not_hold_up_the_command_and_its_late_answer_is_shown(page):
    held = []
    open_prompt(page, demo_prompt(None, "sailboat"))
    page.route(QUESTION, lambda route: held.append(route), times=1)
    with page.expect_request(QUESTION):
        assert "added" in accelerate(page)
    assert settings(api_format(page)) == [FASTEST]
    held[0].fulfill(json={"obstacle": "Triton has no working int8 dot on sm_75"})
    assert "cannot gain" in wait_for_toasts(page, "sm_75")[0]


@pytest.mark.parametrize(
    "answer",
    [lambda route: route.fulfill(status=500, json={"error": "busy"}), lambda route: route.abort()],
    ids=["an error", "no connection"],
)
def test_without_the_servers_answer_the_node_is_added_and_a_toast_says_what_is_unknown(page, answer):
    open_prompt(page, demo_prompt(None, "sailboat"))
    page.route(QUESTION, answer, times=1)
    accelerate(page)
    wait_for_toasts(page, "did not say whether its GPU can gain")
    assert settings(api_format(page)) == [FASTEST]


def test_nothing_is_edited_if_the_workflow_changes_while_the_server_is_asked(page):
    held = []
    open_prompt(page, demo_prompt(None, "sailboat"))
    page.route("**/octavo/placement", lambda route: held.append(route), times=1)
    record_toasts(page)
    with page.expect_request("**/octavo/placement"):
        page.evaluate(f"() => {{ {START}; }}")
    page.evaluate("() => { app.graph.findNodesByType('KSampler')[0].disconnectInput(0); }")
    held[0].continue_()
    wait_for_toasts(page, "Choose the command again")
    assert not ours(api_format(page))


def test_an_empty_workflow_is_told_that_it_has_no_loader(page):
    assert "no connected model loader" in accelerate(page)
