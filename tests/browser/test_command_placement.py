"""Which models "Accelerate this workflow" touches: those that reach a sampler, and only on their way there."""

import json

import pytest

from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.cli.support.linking import FOLDER_NAME
from comfyui_octavo.cli.support.server import api_workflow
from comfyui_octavo.demo import MODEL
from support import snr
from support.browser import api_format, open_workflow, run, text_on
from support.click import ACCELERATE, accelerate, open_prompt, ours, readers, settings, without_accelerate
from support.server import draw_demo, official_template, pixels, shared_server

LOADER = {"class_type": "UNETLoader", "inputs": {"unet_name": MODEL.name, "weight_dtype": "default"}}
SAMPLING = {"steps": ["INT", {}], "sampler_name": [["euler"], {}]}
OTHER_PACKS = {  # the inputs, outputs and optional inputs that matter, of nodes that people use
    "UltimateSDUpscale": ({"model": ["MODEL", {}], **SAMPLING}, ["IMAGE"]),
    "KSampler (Efficient)": ({"model": ["MODEL", {}], **SAMPLING}, ["MODEL", "LATENT"]),
    "ScheduledCFGGuider": ({"model": ["MODEL", {}]}, ["GUIDER", "SIGMAS"]),
    "ToBasicPipe": ({"model": ["MODEL", {}]}, ["BASIC_PIPE"]),
    "FromBasicPipe": ({"basic_pipe": ["BASIC_PIPE", {}]}, ["MODEL"]),
    "FaceDetailerPipe": ({"basic_pipe": ["BASIC_PIPE", {}], **SAMPLING}, ["IMAGE"]),
    "Any Switch": ({"any_01": ["*", {}]}, ["*"]),
    "Anything Everywhere": ({"anything": ["*", {}]}, []),
    "TeaCache": ({"model": ["MODEL", {}], "steps": ["INT", {}]}, ["MODEL"]),
    "DepthEstimator": ({"model": ["MODEL", {}]}, ["IMAGE"]),
    "FirstModel": ({}, ["MODEL"], {"any_01": ["MODEL", {}], "any_02": ["MODEL", {}]}),  # a switch, once connected
    "FullLoader": ({}, ["MODEL"], {"model_override": ["MODEL", {}]}),
}
REGISTER = """async packs => {
  for (const [name, [required, output, optional]] of Object.entries(packs)) {
    const definition = {name, display_name: name, category: "test", description: "", python_module: "custom_nodes.x"};
    await app.registerNodeDef(name, {...definition, input: {required, optional}, output, output_name: output});
  }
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
BUILD = """chains => {
  const made = {};
  const nodeFor = name => {
    const [type, label] = name.split("#");
    made[name] ??= app.graph.add(LiteGraph.createNode(type));
    return Object.assign(made[name], label && {title: label});
  };
  for (const chain of chains) chain.map(nodeFor).reduce((from, to) => {
    if (from.getOutputNodes(0)?.includes(to)) return to;
    const slot = Math.max(0, to.findInputSlotByType(from.outputs[0].type, false, true));
    if (!from.connect(0, to, slot)) throw Error(`cannot connect ${to.type}`);
    return to;
  });
}"""
GROUP_MEMBERS = """() => app.graph.groups.map(group => {
  app.graph.nodes.forEach(node => node.updateArea());
  group.recomputeInsideNodes();
  return group.nodes.map(node => node.type).sort();
})"""
INTO_SUBGRAPH = """types => {
  app.graph.convertToSubgraph(new Set(app.graph.nodes.filter(node => types.includes(node.type))));
}"""


@pytest.fixture(scope="module", autouse=True)
def other_packs(browser_page):
    browser_page.evaluate(REGISTER, OTHER_PACKS)


def build(page, *chains):
    """Each chain is as "UNETLoader > KSampler". "#label" tells two nodes of a type apart."""
    page.evaluate(BUILD, [chain.split(" > ") for chain in chains])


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
    assert ours(prompt) == [ACCELERATE] * count
    detectors = [node for node in prompt.values() if node["class_type"].startswith(("SAM3_", "RTDETR", "SDPoseKey"))]
    sources = [prompt[node["inputs"]["model"][0]] for node in detectors if "model" in node["inputs"]]
    assert sources and all("Loader" in source["class_type"] for source in sources)


@pytest.mark.parametrize(
    "chain",
    [
        "UltimateSDUpscale",
        "KSampler (Efficient)",
        "ScheduledCFGGuider > SamplerCustomAdvanced",
        "ToBasicPipe > FaceDetailerPipe",
        "ToBasicPipe > FromBasicPipe > KSampler",
        "Any Switch > KSampler",
        "TeaCache > KSampler",
    ],
)
def test_a_sampler_is_found_behind_other_packs_nodes(page, chain):
    build(page, f"UNETLoader > {chain}")
    assert accelerated(page)[1] == sorted(chain.split(" > "))


@pytest.mark.parametrize(
    "chain", ["DepthEstimator", "TeaCache", "BasicScheduler", "AddNoise", "CFGGuider", "ModelSave", "TrainLoraNode"]
)
def test_a_model_that_reaches_no_sampler_is_left_alone(page, chain):
    build(page, f"UNETLoader > {chain}")
    said, changed = accelerated(page)
    assert "left alone" in said and "no sampler" in said and not changed


@pytest.mark.parametrize("keeper", ["ModelSave", "TrainLoraNode", "DiffControlNetLoader", "SAM3_Detect"])
@pytest.mark.parametrize("shared", ["UNETLoader", "UNETLoader > LoraLoaderModelOnly > Reroute"])
def test_a_model_that_also_goes_elsewhere_is_accelerated_only_for_its_sampler(page, shared, keeper):
    last = shared.split(" > ")[-1]
    build(page, f"{shared} > KSampler", f"{last} > {keeper}", f"{last} > OctavoReport")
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
    page.evaluate(INTO_SUBGRAPH, inside)
    page.evaluate(INTO_SUBGRAPH, page.evaluate("app.graph.nodes.filter(node => node.subgraph).map(node => node.type)"))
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


def test_a_link_straight_through_a_subgraph_is_followed_and_split(page):
    build(page, "UNETLoader > ModelSamplingSD3 > KSampler", "UNETLoader > ModelSave")
    page.evaluate(INTO_SUBGRAPH, ["ModelSamplingSD3", "ModelSave"])
    go_straight = """() => {
      const {subgraph} = app.graph.nodes.find(node => node.subgraph);
      subgraph.remove(subgraph.findNodesByType("ModelSamplingSD3")[0]);
      const saved = app.graph.serialize(), [inner] = saved.definitions.subgraphs;
      inner.links.push({id: 99, origin_id: -10, origin_slot: 0, target_id: -20, target_slot: 0, type: "MODEL"});
      inner.inputs[0].linkIds.push(99);
      inner.outputs[0].linkIds = [99];
      return JSON.stringify(saved);
    }"""
    open_workflow(page, json.loads(page.evaluate(go_straight)))
    assert "added Accelerate inside" in accelerate(page)
    prompt = api_format(page)
    assert readers(prompt, node_id(prompt, ACCELERATE)) == ["KSampler"]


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
    set_mode = "([type, mode]) => { app.graph.findNodesByType(type)[0].mode = mode; }"
    page.evaluate(set_mode, ["CheckpointLoaderSimple", 2])
    said, changed = accelerated(page)
    assert changed == ["KSampler"] and "added Accelerate after FirstModel" in said
    page.evaluate(set_mode, ["CheckpointLoaderSimple", 0])
    page.evaluate(set_mode, ["UNETLoader", 2])
    prompt = api_format(page)
    assert prompt[node_id(prompt, ACCELERATE)]["inputs"]["model"] == [node_id(prompt, "FirstModel"), 0]
    assert "already accelerated" in accelerate(page)


def test_a_switchs_models_that_differ_in_settings_get_a_node_each(page):
    build(page, "UNETLoader > FirstModel > KSampler", "OctavoLoadDiffusionModel > FirstModel")
    accelerated(page)
    assert sorted(settings(api_format(page))) == [("as_saved", "8-bit"), ("int8", "8-bit")]


@pytest.mark.parametrize("chain", ["FullLoader", "UNETLoader > FullLoader"])
def test_a_loader_with_an_optional_model_input_is_a_loader_while_that_is_empty(page, chain):
    build(page, f"{chain} > KSampler")
    assert accelerated(page)[1] == sorted([*chain.split(" > ")[1:], "KSampler"])
    assert ours(api_format(page)) == [ACCELERATE]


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
      const reads = [], {planWorkflow} = await import(`${folder}/placement.js`);
      for (const {inputs, outputs} of app.graph.nodes) {
        for (const [name, slots] of [["link", inputs], ["links", outputs]]) for (const slot of slots) {
          let value = slot[name];
          const get = () => (Error().stack.split("\\n")[2].includes(folder) && reads.push(name), value);
          Object.defineProperty(slot, name, {get, set: next => value = next});
        }
      }
      return [planWorkflow().places.length, reads];
    }"""
    assert page.evaluate(plan_and_watch, f"/extensions/{FOLDER_NAME}") == [1, []]


def test_set_and_get_nodes_are_followed(page):
    build(page, "UNETLoader > SetNode#m", "GetNode#m#1 > KSampler", "GetNode#m#2 > ModelSave")
    assert accelerated(page)[1] == ["KSampler"]


def test_a_broadcast_model_is_accelerated_before_it_is_sent(page):
    build(page, "UNETLoader > Anything Everywhere", "KSampler")
    assert accelerated(page)[1] == ["Anything Everywhere"]


def test_a_model_that_cannot_be_split_is_left_alone(page):
    build(page, "UNETLoader > KSampler (Efficient) > ModelSave")
    said, changed = accelerated(page)
    assert "left alone" in said and "ModelSave" in said and not changed


@pytest.mark.parametrize("mode", [2, 4], ids=["muted", "bypassed"])
def test_nodes_that_are_switched_off_get_the_right_model_when_switched_on(page, mode):
    build(page, "UNETLoader > KSampler", "UNETLoader > ModelSave")
    page.evaluate(INTO_SUBGRAPH, ["KSampler", "ModelSave"])
    set_mode = "mode => { app.graph.nodes.find(node => node.subgraph).mode = mode; }"
    page.evaluate(set_mode, mode)
    assert "its sampler is switched off" in accelerate(page)
    page.evaluate(set_mode, 0)
    assert accelerated(page)[1] == ["KSampler"]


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
