"""The command "Remove Octavo from this workflow", in a real browser."""

import json
from contextlib import contextmanager

import pytest

from comfyui_octavo.cli.support.demo_run import node_id
from comfyui_octavo.cli.support.server import api_workflow
from support.browser import api_format, run, set_widget, use_node_style
from support.click import ACTIVE_TAB, build, command, into_subgraph, open_prompt, promote, set_mode, undo
from support.server import official_template, official_templates, shared_server
from support.wiring import ACCELERATE, ours, readers, without_accelerate

LOADER, REMOVE = "OctavoLoadDiffusionModel", "RemoveFromWorkflow"
ABSENT = "absent.safetensors"  # other tests leave empty files on the server, whose loaders Remove would keep
SAVED = "JSON.stringify(app.rootGraph.serialize())"
CLICK_AND_REMOVE = """async text => {
  const {allNodes, isOurs} = await import("/extensions/comfyui-octavo/graphs.js");
  // A 3D view and a painted mask are uploaded under a new name for each prompt.
  const lasting = (name, value) => name === "viewport_state" || value?.match?.(/^painter[-/]/) ? undefined : value;
  const prompt = async () => JSON.stringify((await app.graphToPrompt()).output, lasting);
  const groupsOf = node => node.graph.groups.filter(group => {
    node.updateArea();
    group.recomputeInsideNodes();
    return group.nodes.includes(node);
  });
  const sourceOf = node => node.graph.getNodeById(node.getInputLink(0).origin_id);
  const isStray = node => groupsOf(node).some(group => sourceOf(node) && !groupsOf(sourceOf(node)).includes(group));
  const run = name => app.extensionManager.command.execute(`Octavo.${name}`);
  const options = {skipAssetScans: true, deferWarnings: true}; // of missing models
  await app.loadGraphData(JSON.parse(text), true, false, app.extensionManager.workflow.activeWorkflow, options);
  const before = await prompt();
  await run("AccelerateWorkflow");
  const [added, accelerated] = [allNodes().filter(isOurs), await prompt()];
  const strays = added.filter(isStray).map(node => node.type);
  await run("RemoveFromWorkflow");
  return {before, accelerated, strays, after: await prompt(), left: allNodes().filter(isOurs).length};
}"""


def has_a_model(name):
    workflow = official_template(name)
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    outputs = (output for graph in graphs for node in graph["nodes"] for output in node.get("outputs") or [])
    return any(output.get("type") in ("MODEL", "VAE", "CLIP") for output in outputs)


@contextmanager
def undrawn(page):
    """Nodes are laid out but not painted, which is most of the work. Toasts go to `unshownToasts`."""
    size, style = page.viewport_size, page.add_style_tag(content="body * { visibility: hidden !important }")
    page.set_viewport_size({"width": 320, "height": 200})
    page.evaluate("""() => {
      const {toast} = app.extensionManager;
      [window.addToast, window.unshownToasts, app.canvas.pause_rendering] = [toast.add, [], true];
      toast.add = each => unshownToasts.push(each);
    }""")
    try:
        yield
    finally:
        page.evaluate("() => { [app.extensionManager.toast.add, app.canvas.pause_rendering] = [addToast, false]; }")
        style.evaluate("style => style.remove()")
        page.set_viewport_size(size)


def faults_of_click_and_remove(page, name, must_add):
    found = page.evaluate(CLICK_AND_REMOVE, json.dumps(official_template(name)))
    before, accelerated, after = (json.loads(found[key]) for key in ("before", "accelerated", "after"))
    faults = {
        "nothing is added": must_add and ACCELERATE not in ours(accelerated),
        "the click changes more": without_accelerate(accelerated) != before,
        "a node is in another group": found["strays"],
        "a node is lacking": shared_server().json("/octavo/placement", {"prompt": accelerated})["insertions"],
        "Remove leaves another prompt": after != before or found["left"],
        "a command failed": page.evaluate("unshownToasts.splice(0).some(({summary}) => summary === 'Octavo')"),
    }
    return [f"{name}: {fault}" for fault, is_so in faults.items() if is_so]


def remove(page):
    page.evaluate(f"{ACTIVE_TAB}.changeTracker.captureCanvasState()")
    return command(page, REMOVE)


@pytest.mark.parametrize("modern", [False, True], ids=["canvas nodes", "nodes 2.0"])
@pytest.mark.parametrize("which", ["some", "all"])
def test_the_click_and_then_remove_give_back_an_official_templates_prompt(page, which, modern):
    names = ["video_ltx2_3_t2v", "image_sdxl_simple"] if which == "some" else filter(has_a_model, official_templates())
    use_node_style(page, modern)
    try:
        with undrawn(page):
            assert not [fault for name in names for fault in faults_of_click_and_remove(page, name, which == "some")]
    finally:
        use_node_style(page, False)


@pytest.mark.parametrize("modern", [False, True], ids=["canvas nodes", "nodes 2.0"])
def test_the_demo_becomes_a_stock_workflow_that_runs_and_one_undo_restores_it(page, modern):
    use_node_style(page, modern)
    try:
        open_prompt(page, api_workflow("octavo_demo"))
        set_widget(page, "KSampler", "steps", 1)
        set_widget(page, "KSampler", "control_after_generate", "fixed")
        into_subgraph(page, LOADER, "OctavoReport")
        before, said = api_format(page), remove(page)
        assert "Load Diffusion Model (Octavo), for ComfyUI's loader" in said and "Report (Octavo)" in said
        after = api_format(page)
        assert "Octavo" not in page.evaluate(SAVED) and readers(after, node_id(after, "UNETLoader")) == ["KSampler"]
        undo(page)
        assert api_format(page) == before
        remove(page)
        run(page)
    finally:
        use_node_style(page, False)


def test_a_file_that_is_set_on_the_subgraph_node_stays_set_there_and_our_widgets_go(page):
    build(page, f"{LOADER} > KSampler")
    into_subgraph(page, LOADER)
    promote(page, precision="mxfp8", unet_name="outer.safetensors")
    remove(page)
    prompt = api_format(page)
    assert prompt[node_id(prompt, "UNETLoader")]["inputs"]["unet_name"] == "outer.safetensors"
    assert page.evaluate("app.graph.nodes.find(node => node.subgraph).widgets.map(({name}) => name)") == ["unet_name"]


@pytest.mark.parametrize("mode", [0, 4], ids=["running", "bypassed"])
def test_links_are_mended_through_a_subgraph_that_held_only_our_nodes(page, mode):
    build(page, f"UNETLoader > OctavoQuantizeModel > {ACCELERATE} > KSampler", f"{ACCELERATE} > BasicScheduler")
    set_mode(page, ACCELERATE, mode)
    into_subgraph(page, "OctavoQuantizeModel", ACCELERATE)
    remove(page)
    prompt = api_format(page)
    assert readers(prompt, node_id(prompt, "UNETLoader")) == ["BasicScheduler", "KSampler"]
    assert "Octavo" not in page.evaluate(SAVED)


def test_every_output_of_a_loader_is_mended_and_two_encoders_get_the_dual_loader(page):
    prompt = api_workflow("octavo_sdxl")
    prompt[node_id(prompt, "OctavoLoadCheckpoint")]["inputs"]["ckpt_name"] = ABSENT
    files = {"clip_name": "l.safetensors", "clip_name2": "g.safetensors"}
    prompt["98"] = {"class_type": "OctavoLoadCLIP", "inputs": {"type": "sdxl", **files}}
    prompt["99"] = {"class_type": "CLIPTextEncode", "inputs": {"clip": ["98", 0], "text": "a"}}
    open_prompt(page, prompt)
    remove(page)
    after = api_format(page)
    checkpoint, encoders = node_id(after, "CheckpointLoaderSimple"), node_id(after, "DualCLIPLoader")
    links = sorted(value for node in after.values() for value in node["inputs"].values() if isinstance(value, list))
    assert [slot for source, slot in links if source == checkpoint] == [0, 1, 1, 2] and [encoders, 0] in links
    expected = {"clip_name1": "l.safetensors", "clip_name2": "g.safetensors", "type": "sdxl", "device": "default"}
    assert after[encoders]["inputs"] == expected


def test_a_loader_whose_file_comfyui_cannot_open_stays_and_is_named(page):
    build(page, f"{LOADER} > {ACCELERATE} > KSampler", "OctavoCompare > PreviewImage")
    set_widget(page, LOADER, "unet_name", "model.gguf")
    said = remove(page)
    assert "(Octavo) stays: no other loader here opens 'model.gguf'" in said and ours(api_format(page)) == [LOADER]
    assert "Preview Image has lost its input from Compare Images (Octavo)" in said
    assert "Octavo changed nothing" in remove(page)


def test_a_subgraphs_lost_output_is_named_and_a_loader_stays_collapsed(page):
    build(page, f"{LOADER} > OctavoReport > PreviewAny")
    set_widget(page, LOADER, "unet_name", ABSENT)
    page.evaluate("kind => app.graph.findNodesByType(kind)[0].collapse()", LOADER)
    into_subgraph(page, "OctavoReport")
    assert "New Subgraph has lost its output from Report (Octavo)" in remove(page)
    assert page.evaluate("app.graph.findNodesByType('UNETLoader')[0].collapsed")
