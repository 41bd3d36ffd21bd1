"""The menu command "Accelerate this workflow", in a real browser."""

import json

import pytest
import torch
from safetensors.torch import save_file

from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.cli.support.server import api_workflow
from support import snr
from support.browser import api_format, open_workflow, record_toasts, run, set_widget, wait_for_toasts
from support.server import draw_demo, official_template, pixels, shared_server

START = "app.extensionManager.command.execute('Octavo.AccelerateWorkflow')"
FILE_QUESTIONS = "**/octavo/weights?*"
ACTIVE_TAB = "app.extensionManager.workflow.activeWorkflow"
ACCELERATE, QUANTIZE = "OctavoAccelerate", "OctavoQuantizeModel"
OFFICIAL = {  # and what the command adds
    "video_minimax_h3_t2v": [ACCELERATE],
    "video_ltx2_3_t2v": [ACCELERATE],
    "video_wan2_2_14B_t2v": [ACCELERATE, ACCELERATE],
    "image_z_image_turbo": [ACCELERATE, QUANTIZE],
    "image_krea2_turbo_t2i": [ACCELERATE],
    "image_qwen_Image_2512": [ACCELERATE],
    "image_flux2_klein_text_to_image": [ACCELERATE, QUANTIZE],
    "flux_dev_full_text_to_image": [ACCELERATE, QUANTIZE],
    "image_sdxl_simple": [ACCELERATE, QUANTIZE],
}


def accelerate(page, just_before=""):
    """Run the command, straight after the script `just_before`, and return every toast that followed."""
    record_toasts(page)
    page.evaluate(f"() => {{ {just_before}; return {START}; }}")
    return "\n".join(wait_for_toasts(page))


def before_the_server_answers(page, action):
    """Hold the command's next question about a file until `action()` is done."""

    def hold(route):
        action()
        route.continue_()

    page.route(FILE_QUESTIONS, hold, times=1)


def ours(prompt):
    return sorted(node["class_type"] for node in prompt.values() if node["class_type"].startswith("Octavo"))


def with_ours_taken_out(prompt):
    def source(value):
        is_ours = isinstance(value, list) and prompt[value[0]]["class_type"] in (ACCELERATE, QUANTIZE)
        return source(prompt[value[0]]["inputs"]["model"]) if is_ours else value

    return {
        key: node | {"inputs": {name: source(value) for name, value in node["inputs"].items()}}
        for key, node in prompt.items()
        if node["class_type"] not in (ACCELERATE, QUANTIZE)
    }


def readers(prompt, key):
    return sorted(node["class_type"] for node in prompt.values() if [key, 0] in node["inputs"].values())


def load_script(prompt):
    """Script that opens a prompt. Its nodes are there at once, but ComfyUI gives them a new tab only later."""
    return f"window.lastTab = {ACTIVE_TAB}; app.loadApiJson({json.dumps(prompt)}, crypto.randomUUID())"


def wait_for_the_new_tab(page):
    page.wait_for_function(f"{ACTIVE_TAB} !== lastTab")


def open_prompt(page, prompt):
    page.evaluate(f"() => {{ {load_script(prompt)}; }}")
    wait_for_the_new_tab(page)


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
    assert ours(after) == OFFICIAL[name]
    assert with_ours_taken_out(after) == before
    for key, node in after.items():
        if node["class_type"] in ("UNETLoader", "CheckpointLoaderSimple"):
            assert readers(after, key) in ([ACCELERATE], [QUANTIZE])
        if node["inputs"].get("bit_depth") == "auto":  # Create Video gained this value after ComfyUI 0.33
            node["inputs"]["bit_depth"] = 8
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
    assert ours(after) == OFFICIAL[name]
    assert with_ours_taken_out(after) == before


def test_a_loader_in_a_subgraph_is_accelerated_once_from_the_menu_and_runs(page):
    open_prompt(page, demo_prompt(None, "sailboat"))
    page.evaluate("() => { app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('UNETLoader'))); }")

    record_toasts(page)
    page.locator(".comfy-menu-button-wrapper").click()
    page.get_by_role("menuitem", name="Octavo").hover()
    page.get_by_role("menuitem", name="Accelerate this workflow").click()
    (said,) = wait_for_toasts(page, "Octavo")
    assert "octavo_demo.safetensors: added Quantize Model and Accelerate." in said and "subgraph" in said
    after = api_format(page)
    assert ours(after) == [ACCELERATE, QUANTIZE]
    assert readers(after, node_id(after, ACCELERATE)) == ["KSampler"]

    assert "already accelerated" in accelerate(page)
    assert api_format(page) == after

    page.evaluate("app.graph.findNodesByType('KSampler')[0].widgets[1].value = 'fixed'")
    record_toasts(page)
    run(page)
    wait_for_toasts(page, "s a step")  # the node is out of sight
    shown = page.evaluate("id => app.nodeOutputs[id]", node_id(after, "SaveImage"))
    assert 25 < snr(pixels(shared_server().pictures(shown)[0]), draw_demo(shared_server(), None)) < 80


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


@pytest.mark.parametrize(
    ("name", "dtype", "added"),
    [
        ("says_fp8.safetensors", torch.bfloat16, [ACCELERATE, QUANTIZE]),
        ("<b>says&bf16.safetensors", torch.float8_e4m3fn, [ACCELERATE]),
    ],
)
def test_the_files_contents_decide_on_quantizing_and_not_its_name(page, name, dtype, added):
    folder = shared_server().base / "models" / "diffusion_models"
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"blocks.0.up.weight": torch.zeros(8, 8).to(dtype)}, folder / name)
    prompt = demo_prompt(None, "sailboat")
    prompt[node_id(prompt, "UNETLoader")]["inputs"]["unet_name"] = name
    open_prompt(page, prompt)
    said = accelerate(page)
    assert name in said and "going by its name" not in said
    assert ours(api_format(page)) == added


def test_calibration_keeps_its_float_model_and_a_saved_model_is_left_alone(page):
    open_prompt(page, api_workflow("octavo_calibrate"))
    accelerate(page)
    prompt = api_format(page)
    assert readers(prompt, node_id(prompt, "UNETLoader")) == ["OctavoCalibrate"]
    assert readers(prompt, node_id(prompt, "OctavoCalibrate")) == [ACCELERATE]

    prompt = demo_prompt(None, "sailboat")
    inputs = {"model": [node_id(prompt, "UNETLoader"), 0], "filename_prefix": "float"}
    open_prompt(page, prompt | {"99": {"class_type": "ModelSave", "inputs": inputs}})
    assert "needs its weights unchanged" in accelerate(page)
    assert not ours(api_format(page))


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


def test_a_workflow_is_accelerated_while_comfyui_still_opens_its_tab(page):
    before_the_server_answers(page, lambda: wait_for_the_new_tab(page))
    assert "added" in accelerate(page, just_before=load_script(demo_prompt(None, "sailboat")))
    assert ours(api_format(page)) == [ACCELERATE, QUANTIZE]


@pytest.mark.parametrize(
    "change",
    [
        lambda page: open_prompt(page, demo_prompt(None, "sailboat")),
        lambda page: page.evaluate("() => { app.graph.remove(app.graph.findNodesByType('UNETLoader')[0]); }"),
        lambda page: page.evaluate("() => { app.graph.findNodesByType('UNETLoader')[0].disconnectOutput(0); }"),
        lambda page: set_widget(page, "UNETLoader", "unet_name", "another_fp8.safetensors"),
    ],
    ids=["another tab", "loader deleted", "loader disconnected", "another file"],
)
def test_a_workflow_that_changes_under_the_command_is_left_alone_in_words(page, change):
    open_prompt(page, demo_prompt(None, "sailboat"))
    before_the_server_answers(page, lambda: change(page))
    said = accelerate(page)
    assert "Octavo changed nothing" in said and "Choose the command again" in said
    assert not ours(api_format(page))


@pytest.mark.parametrize(
    ("kind", "words"), [("ModelSave", "needs its weights unchanged"), (ACCELERATE, "already accelerated")]
)
def test_a_node_that_is_connected_while_the_files_are_read_counts(page, kind, words):
    connect = """kind => {
      const node = LiteGraph.createNode(kind);
      app.graph.add(node);
      app.graph.findNodesByType("UNETLoader")[0].connect(0, node, 0);
    }"""
    open_prompt(page, demo_prompt(None, "sailboat"))
    before_the_server_answers(page, lambda: page.evaluate(connect, kind))
    assert words in accelerate(page)
    assert QUANTIZE not in ours(api_format(page))


def test_two_clicks_add_the_nodes_once(page):
    open_prompt(page, demo_prompt(None, "sailboat"))
    accelerate(page, just_before=START)
    wait_for_toasts(page, "added")
    wait_for_toasts(page, "already accelerated")
    assert ours(api_format(page)) == [ACCELERATE, QUANTIZE]


def test_a_second_click_never_reaches_a_tab_that_was_opened_after_it(page):
    held = []
    open_prompt(page, demo_prompt(None, "sailboat"))
    record_toasts(page)
    page.route(FILE_QUESTIONS, lambda route: held.append(route))
    with page.expect_request(FILE_QUESTIONS):
        page.evaluate(f"() => {{ window.clicks = [{START}, {START}]; }}")
    open_prompt(page, demo_prompt(None, "sailboat"))
    page.unroute(FILE_QUESTIONS)  # lets the held requests go
    page.evaluate("Promise.all(clicks)")
    assert held and wait_for_toasts(page, "Choose the command again")
    assert not ours(api_format(page))


@pytest.mark.parametrize(
    "answer",
    [lambda route: route.fulfill(status=500, json={"error": "busy"}), lambda route: route.abort()],
    ids=["an error", "no connection"],
)
def test_without_the_servers_answer_the_name_decides_and_the_toast_says_so(page, answer):
    open_prompt(page, demo_prompt(None, "sailboat"))
    page.route(FILE_QUESTIONS, answer, times=1)
    assert "added Quantize Model and Accelerate (going by its name" in accelerate(page)
    assert ours(api_format(page)) == [ACCELERATE, QUANTIZE]


def test_an_empty_workflow_is_told_that_it_has_no_loader(page):
    assert "no connected diffusion model loader" in accelerate(page)
