"""The links that "Accelerate this workflow" takes, through subgraphs, reroutes and nodes that are switched off."""

import json

import pytest

from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.cli.support.linking import FOLDER_NAME
from comfyui_octavo.cli.support.server import api_workflow
from comfyui_octavo.demo import MODEL
from support import snr
from support.browser import api_format, open_workflow, run, text_on
from support.click import accelerate, build, into_subgraph, open_prompt, promote, set_mode
from support.server import draw_demo, official_template, pixels, shared_server
from support.wiring import ACCELERATE, ours, readers, settings, without_accelerate

LOADER = {"class_type": "UNETLoader", "inputs": {"unet_name": MODEL.name, "weight_dtype": "default"}}
REGISTER = """() => {
  class SetNode extends LGraphNode {
    isVirtualNode = true;
    constructor() { super("Set"); this.addInput("value", "MODEL"); }
  }
  class GetNode extends LGraphNode {  // it repeats the Set node with its own title
    isVirtualNode = true;
    constructor() { super("Get"); this.addOutput("value", "MODEL"); }
    getInputLink() {
      return this.graph.nodes.find(node => node.type === "SetNode" && node.title === this.title).getInputLink(0);
    }
  }
  LiteGraph.registerNodeType("SetNode", SetNode);
  LiteGraph.registerNodeType("GetNode", GetNode);
}"""
GROUP_MEMBERS = """() => app.graph.groups.map(group => {
  app.graph.nodes.forEach(node => node.updateArea());
  group.recomputeInsideNodes();
  return group.nodes.map(node => node.type).sort();
})"""


@pytest.fixture(scope="module", autouse=True)
def set_and_get_nodes(browser_page):
    browser_page.evaluate(REGISTER)


def accelerated(page):
    """Click, and return the toast and the types of all nodes whose model has passed an Accelerate."""
    before, said = api_format(page), accelerate(page)
    after = api_format(page)
    assert without_accelerate(after) == without_accelerate(before)

    def has_passed(node):
        sources = (after[value[0]] for value in node["inputs"].values() if isinstance(value, list))
        return any(source["class_type"] == ACCELERATE or has_passed(source) for source in sources)

    accelerate(page)
    assert api_format(page) == after
    return said, sorted(node["class_type"] for node in after.values() if has_passed(node))


@pytest.mark.parametrize(
    ("name", "count"),
    [("utility_image_segment_sam3", 0), ("utility_sdpose_multi_person", 0), ("utility_void_video_inpainting", 2)],
)
def test_the_detectors_of_official_templates_are_left_alone(page, name, count):
    open_workflow(page, official_template(name))
    assert "and to no sampler" in accelerate(page)
    prompt = api_format(page)
    assert len(settings(prompt)) == count
    detectors = [node for node in prompt.values() if node["class_type"].startswith(("SAM3_", "RTDETR", "SDPoseKey"))]
    sources = [prompt[node["inputs"]["model"][0]] for node in detectors if "model" in node["inputs"]]
    assert sources and all("Loader" in source["class_type"] for source in sources)


def test_a_model_that_also_goes_elsewhere_is_accelerated_only_for_its_sampler(page):
    chain = "UNETLoader > LoraLoaderModelOnly > Reroute"
    build(page, f"{chain} > KSampler", "Reroute > TrainLoraNode", "Reroute > OctavoReport")
    said, changed = accelerated(page)
    assert changed == ["KSampler", "OctavoReport"] and "as before" in said


@pytest.mark.parametrize(
    "inside",
    [
        ["UNETLoader"],
        ["LoraLoaderModelOnly"],
        ["ModelSave"],
        ["KSampler", "ModelSave"],
        ["UNETLoader", "LoraLoaderModelOnly", "KSampler"],
    ],
    ids=", ".join,
)
def test_the_same_holds_across_nested_subgraphs(page, inside):
    build(page, "UNETLoader > LoraLoaderModelOnly > KSampler", "LoraLoaderModelOnly > ModelSave")
    into_subgraph(page, *inside)
    into_subgraph(page, *page.evaluate("app.graph.nodes.filter(node => node.subgraph).map(node => node.type)"))
    assert accelerated(page)[1] == ["KSampler"]


def test_a_subgraph_that_serves_a_detector_too_is_not_edited(page):
    build(page, "UNETLoader > KSampler", "CheckpointLoaderSimple > SAM3_Detect", "UNETLoader > ModelSamplingSD3")
    build_second = """() => {
      const of = type => app.graph.findNodesByType(type)[0];
      of("ModelSamplingSD3").connect(0, of("KSampler"), 0);
      const {node} = app.graph.convertToSubgraph(new Set([of("ModelSamplingSD3")]));
      const second = app.graph.add(LiteGraph.createNode(node.type));
      of("CheckpointLoaderSimple").connect(0, second, 0);
      second.connect(0, of("SAM3_Detect"), "model");
    }"""
    page.evaluate(build_second)
    said, changed = accelerated(page)
    assert changed == ["KSampler", "ModelSamplingSD3"] and "and to no sampler" in said


def test_each_use_of_a_subgraph_is_followed_to_its_own_sampler(page):
    build(page, "UNETLoader > ModelSamplingSD3 > KSampler", "ModelSamplingSD3 > ModelSave")
    use_twice = """() => {
      const {node} = app.graph.convertToSubgraph(new Set(app.graph.findNodesByType("ModelSamplingSD3")));
      const add = type => app.graph.add(LiteGraph.createNode(type)), second = add(node.type);
      app.graph.findNodesByType("UNETLoader")[0].connect(0, second, 0);
      for (const type of ["KSamplerAdvanced", "ModelSave"]) second.connect(0, add(type), "model");
    }"""
    page.evaluate(use_twice)
    assert accelerated(page)[1] == ["KSampler", "KSamplerAdvanced"]


def test_a_reroute_point_that_feeds_both_keeps_one_source(page):
    build(page, "UNETLoader > KSampler")
    share_a_point = """() => {
      const point = app.graph.createReroute([300, 300], [...app.graph.links.values()][0]);
      const save = app.graph.add(LiteGraph.createNode("ModelSave"));
      app.graph.findNodesByType("UNETLoader")[0].connect(0, save, 0, point.id);
    }"""
    page.evaluate(share_a_point)
    assert accelerated(page)[1] == ["KSampler"]
    assert page.evaluate("[...app.graph.reroutes.values()].map(point => point.linkIds.size)") == [1]


def test_the_node_stays_out_of_a_group_that_its_loader_is_not_in(page):
    """Muting that group would cut the sampler off from its model."""
    build(page, "UNETLoader > KSampler")
    add_groups = """() => {
      const [loader, sampler] = app.graph.nodes;
      [loader.pos, sampler.pos] = [[0, 0], [3000, 0]];
      for (const [title, pos, size] of [["All", [-900, -900], [5000, 2000]], ["Upscale", [300, -200], [900, 600]]])
        app.graph.add(Object.assign(new LiteGraph.LGraphGroup(title), {pos, size}));
    }"""
    page.evaluate(add_groups)
    accelerate(page)
    assert sorted(page.evaluate(GROUP_MEMBERS)) == [[], ["KSampler", ACCELERATE, "UNETLoader"]]


def test_the_node_joins_its_loaders_group_where_that_has_room(page):
    """The nearest free place is outside it."""
    build(page, "UNETLoader > KSampler")
    add_group = """() => {
      const [loader, sampler] = app.graph.nodes;
      [loader.pos, sampler.pos] = [[0, 0], [3000, 0]];
      app.graph.add(Object.assign(new LiteGraph.LGraphGroup("Load"), {pos: [-20, -80], size: [400, 900]}));
    }"""
    page.evaluate(add_group)
    accelerate(page)
    assert page.evaluate(GROUP_MEMBERS) == [[ACCELERATE, "UNETLoader"]]


@pytest.mark.parametrize("before_switch", ["", " > LoraLoaderModelOnly"], ids=["straight", "with a LoRA"])
def test_either_loader_of_a_switch_can_still_be_muted(page, before_switch):
    build(page, "UNETLoader > FirstModel > KSampler", f"CheckpointLoaderSimple{before_switch} > FirstModel")
    set_mode(page, "CheckpointLoaderSimple", 2)
    said, changed = accelerated(page)
    assert changed == ["KSampler"] and "added Accelerate after FirstModel" in said
    set_mode(page, "CheckpointLoaderSimple", 0)
    set_mode(page, "UNETLoader", 2)
    prompt = api_format(page)
    assert prompt[node_id(prompt, ACCELERATE)]["inputs"]["model"] == [node_id(prompt, "FirstModel"), 0]
    assert "already accelerated" in accelerate(page)


def test_a_dead_link_in_a_saved_workflow_is_not_followed(page):
    """Its sampler's input has another link, which is the one that ComfyUI sends."""
    build(page, "UNETLoader > KSampler", "CheckpointLoaderSimple > SAM3_Detect")
    workflow = json.loads(page.evaluate("JSON.stringify(app.graph.serialize())"))
    nodes = {node["type"]: node for node in workflow["nodes"]}
    nodes["CheckpointLoaderSimple"]["outputs"][0]["links"].append(99)
    workflow["links"].append([99, nodes["CheckpointLoaderSimple"]["id"], 0, nodes["KSampler"]["id"], 0, "MODEL"])
    open_workflow(page, workflow)
    assert accelerated(page)[1] == ["KSampler"]


def test_links_are_not_read_from_slots_which_newer_front_ends_deprecate(page):
    build(page, "UNETLoader > SetNode#m", "GetNode#m > KSampler#1", "UNETLoader > Anything Everywhere", "KSampler#2")
    plan_and_watch = """async folder => {
      const reads = [], {flatten} = await import(`${folder}/flatten.js`);
      for (const {inputs, outputs} of app.graph.nodes) {
        for (const [name, slots] of [["link", inputs], ["links", outputs]]) for (const slot of slots) {
          let value = slot[name];
          const get = () => (Error().stack.split("\\n")[2].includes(folder) && reads.push(name), value);
          Object.defineProperty(slot, name, {get, set: next => value = next});
        }
      }
      return [Object.keys(await flatten()).length, reads];
    }"""
    assert page.evaluate(plan_and_watch, f"/extensions/{FOLDER_NAME}") == [4, []]


def test_set_and_get_nodes_are_followed(page):
    build(page, "UNETLoader > SetNode#m", "GetNode#m#1 > KSampler", "GetNode#m#2 > ModelSave")
    assert accelerated(page)[1] == ["KSampler"]


@pytest.mark.parametrize("fills_prompts", [False, True], ids=["only when queued", "in every prompt"])
def test_a_broadcast_model_is_accelerated_before_it_is_sent(page, fills_prompts):
    build(page, "UNETLoader > Anything Everywhere", "KSampler")
    as_use_everywhere_does = """() => {
      app.graphToPrompt = async () => {
        const made = await Object.getPrototypeOf(app).graphToPrompt.call(app);
        const inputsOf = type => Object.values(made.output).find(node => node.class_type === type).inputs;
        inputsOf("KSampler").model = inputsOf("Anything Everywhere").anything;
        return made;
      };
    }"""
    try:
        page.evaluate(as_use_everywhere_does if fills_prompts else "0")
        assert accelerated(page)[1] == ["Anything Everywhere", "KSampler"][: 1 + fills_prompts]
    finally:
        page.evaluate("delete app.graphToPrompt")


def test_a_sampler_that_was_led_past_octavo_stays_as_it_is(page):
    open_prompt(page, without_accelerate(api_workflow("octavo_compare")))
    assert "goes to Sample float as before" in accelerate(page)
    prompt = api_format(page)
    assert readers(prompt, node_id(prompt, "UNETLoader")) == ["KSampler", "OctavoQuantizeModel"]
    assert readers(prompt, node_id(prompt, "OctavoQuantizeModel")) == [ACCELERATE]


def test_calibration_keeps_its_float_model_and_saves_its_own(page):
    open_prompt(page, api_workflow("octavo_calibrate"))
    accelerate(page)
    prompt = api_format(page)
    assert readers(prompt, node_id(prompt, "UNETLoader")) == ["OctavoCalibrate"]
    assert readers(prompt, node_id(prompt, "OctavoCalibrate")) == [ACCELERATE, "OctavoSaveModel"]
    assert settings(prompt) == [("as_saved", "8-bit")]


@pytest.mark.parametrize("own_loader", [True, False], ids=["its own loader", "the same loader"])
def test_benchmarks_stock_model_stays_stock_and_the_benchmark_runs(page, own_loader):
    prompt = without_accelerate(api_workflow("octavo_benchmark"))
    inputs = prompt[node_id(prompt, "OctavoBenchmark")]["inputs"]
    inputs |= {"stock_model": ["99", 0] if own_loader else inputs["model"], "steps": 2}
    open_prompt(page, prompt | {"99": LOADER})
    assert "stock_model" in accelerate(page)
    after = api_format(page)
    inputs = after[node_id(after, "OctavoBenchmark")]["inputs"]
    assert [after[inputs[name][0]]["class_type"] for name in ("model", "stock_model")] == [ACCELERATE, "UNETLoader"]
    run(page)
    assert "Loss: " in text_on(page, "OctavoBenchmark")


def test_a_merge_is_accelerated_after_it_is_made_and_draws_the_same_picture(page):
    prompt = demo_prompt(None, "sailboat")
    inputs = {"model1": [node_id(prompt, "UNETLoader"), 0], "model2": ["98", 0], "ratio": 0.5}
    prompt[node_id(prompt, "KSampler")]["inputs"]["model"] = ["99", 0]
    open_prompt(page, prompt | {"98": LOADER, "99": {"class_type": "ModelMergeSimple", "inputs": inputs}})
    accelerate(page)
    server, after = shared_server(), api_format(page)
    assert ours(after) == readers(after, "99") == [ACCELERATE]
    picture = pixels(server.pictures(server.run(after)[node_id(after, "SaveImage")])[0])
    assert 25 < snr(picture, draw_demo(server, None)) < 80


@pytest.mark.parametrize("mode", [2, 4], ids=["muted", "bypassed"])
def test_a_node_that_is_switched_off_gets_the_right_model_when_switched_on(page, mode):
    chain = "UNETLoader > LoraLoaderModelOnly"
    build(page, f"{chain} > KSampler", f"{chain} > ModelSave", f"{chain} > KSamplerAdvanced")
    for kind, each in (("ModelSave", mode), ("KSamplerAdvanced", mode), ("LoraLoaderModelOnly", 4)):
        set_mode(page, kind, each)
    assert accelerated(page)[1] == ["KSampler"]
    for kind in ("ModelSave", "KSamplerAdvanced", "LoraLoaderModelOnly"):
        set_mode(page, kind, 0)
    prompt = api_format(page)
    assert readers(prompt, node_id(prompt, ACCELERATE)) == ["KSampler", "KSamplerAdvanced"]


def test_a_muted_subgraph_is_not_edited(page):
    build(page, "UNETLoader > ModelSamplingSD3 > KSampler", "CheckpointLoaderSimple > KSamplerAdvanced")
    into_subgraph(page, "UNETLoader", "ModelSamplingSD3")
    set_mode(page, "subgraph", 2)
    said, changed = accelerated(page)
    assert changed == ["KSamplerAdvanced"] and "its loader is switched off" in said
    assert page.evaluate("app.graph.nodes.find(node => node.subgraph).subgraph.nodes.length") == 2


def test_a_bypassed_accelerate_outside_the_subgraph_gets_no_second_one(page):
    build(page, f"UNETLoader > {ACCELERATE} > KSampler")
    into_subgraph(page, "UNETLoader")
    set_mode(page, ACCELERATE, 4)
    said, changed = accelerated(page)
    assert not changed and "Accelerate (Octavo) node is switched off" in said


def test_values_that_are_set_on_the_subgraph_node_count(page):
    build(page, "OctavoLoadDiffusionModel > KSampler")
    into_subgraph(page, "OctavoLoadDiffusionModel")
    promote(page, unet_name="outer.safetensors", activations="float")
    assert "outer.safetensors: added" in accelerated(page)[0]
    assert settings(api_format(page)) == [("as_saved", "fastest")]


def test_a_loader_in_a_subgraph_that_is_used_twice_gets_one_node_for_both(page):
    build(page, "UNETLoader > KSampler")
    into_subgraph(page, "UNETLoader")
    use_twice = """() => {
      const add = type => app.graph.add(LiteGraph.createNode(type));
      add(app.graph.nodes.find(node => node.subgraph).type).connect(0, add("KSamplerAdvanced"), "model");
    }"""
    page.evaluate(use_twice)
    assert accelerated(page)[1] == ["KSampler", "KSamplerAdvanced"]
    assert page.evaluate("[...app.graph.subgraphs.values()].map(({nodes}) => nodes.length)") == [2]
