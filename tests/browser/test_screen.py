"""What Octavo's nodes show in a real browser: times, reports, warnings and saved files."""

import json
import re
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_octavo.cli.support.linking import PACKAGE
from comfyui_octavo.demo import MODEL
from support.browser import (
    clear_toasts,
    new_workflow,
    open_workflow,
    record_toasts,
    run,
    set_widget,
    text_on,
    toasts,
    use_node_style,
    wait_for_toasts,
)
from support.server import shared_server

LOADER = "OctavoLoadDiffusionModel"


def open_template(page, name):
    open_workflow(page, json.loads((PACKAGE / "workflows" / f"{name}.json").read_text(encoding="utf-8")))


def wait_for_picture(page, kind):
    page.wait_for_function("kind => app.graph.findNodesByType(kind)[0].imgs?.[0]?.naturalWidth", arg=kind)


def new_tab(page):
    """Leave for an empty workflow, and return a way back."""
    page.evaluate("() => { window.left = app.extensionManager.workflow.activeWorkflow; }")
    new_workflow(page)

    def back():
        page.evaluate("async () => { await app.loadGraphData(left.activeState, true, true, left); }")
        page.wait_for_function("app.graph.nodes.length")

    return back


def test_accelerate_and_report_tell_of_the_latest_sampling_and_keep_it_across_tabs(page):
    open_template(page, "octavo_demo")
    for steps in (3, 5, 5):  # the last run is cached
        set_widget(page, "KSampler", "steps", steps)
        run(page)
        said = text_on(page, "OctavoAccelerate")
        assert re.match(rf"[\d.]+ m?s a step \(median of {steps - 1};", said) and "Attention" in said
        report = text_on(page, "OctavoReport")
        assert all(line in report for line in said.splitlines()) and "prologue" in report and "prologue" not in said
        assert "(good for int8" in report
    shown = [text_on(page, kind) for kind in ("OctavoAccelerate", "OctavoReport")]
    new_tab(page)()
    assert [text_on(page, kind) for kind in ("OctavoAccelerate", "OctavoReport")] == shown
    wait_for_picture(page, "OctavoReport")


def test_a_warning_is_a_toast_and_in_the_report_at_every_sampling(page):
    open_template(page, "octavo_demo")
    set_widget(page, LOADER, "keep_float", "<b>nothing</b>")
    for steps in (1, 2):  # the second time, the loader is cached
        record_toasts(page)
        set_widget(page, "KSampler", "steps", steps)
        run(page)
        assert len(wait_for_toasts(page, "'<b>nothing</b>' matches no layer")) == 1
        assert "Warning: keep_float pattern '<b>nothing</b>'" in text_on(page, "OctavoReport")
        assert text_on(page, "OctavoAccelerate").startswith("Warning: keep_float")


def test_the_wheel_scrolls_our_text_in_nodes_2(page):
    use_node_style(page, True)
    try:
        page.evaluate("() => { app.graph.add(LiteGraph.createNode('OctavoReport')).pos = [400, 100]; }")
        box, zoom = page.locator(".lg-node .octavo-text"), page.evaluate("app.canvas.ds.scale")
        box.evaluate("box => box.value = 'a line\\n'.repeat(200)")
        box.hover()
        page.mouse.wheel(0, 300)
        page.wait_for_function("box => box.scrollTop", arg=box.element_handle(), timeout=30_000)
        assert page.evaluate("app.canvas.ds.scale") == zoom
    finally:
        use_node_style(page, False)


def test_what_the_install_lacks_is_a_toast_when_the_page_opens(page):
    assert page.evaluate("app.api.fetchApi('/octavo/setup').then(reply => reply.json())") == {"problems": []}
    problem = 'Run: "C:\\Comfy <b>UI</b>\\python.exe" -m pip'
    second = page.context.browser.new_page()
    second.route(lambda url: not url.startswith(shared_server().url + "/"), lambda route: route.abort())
    second.route("**/octavo/setup", lambda route: route.fulfill(json={"problems": [problem]}))
    second.goto(shared_server().url)
    toasts(second).filter(has_text=problem).wait_for(timeout=180_000)
    second.close()


def test_benchmark_shows_a_chart_and_text_to_paste(page):
    open_template(page, "octavo_benchmark")
    for _ in range(2):  # the second run is cached
        run(page)
        wait_for_picture(page, "OctavoBenchmark")
        said = text_on(page, "OctavoBenchmark")
        assert re.match(r"Octavo is .*\nComfyUI: [\d.]+ m?s a step.*\nOctavo: [\d.]+ m?s a step.*\nLoss: ", said)
        assert "which is good" in said


def add_loader_and_save(page):
    page.evaluate(
        """() => {
          const [loader, save] = ["OctavoLoadDiffusionModel", "OctavoSaveModel"].map(t => LiteGraph.createNode(t));
          save.pos = [700, 200];
          [loader, save].forEach(node => app.graph.add(node));
          loader.connect(0, save, 0);
        }"""
    )
    set_widget(page, LOADER, "unet_name", "octavo_demo.safetensors")


def test_saving_is_announced_once_with_its_folder_even_in_another_tab(page):
    add_loader_and_save(page)
    set_widget(page, "OctavoSaveModel", "filename_prefix", "%date:yyyy%/toy_%OctavoLoadDiffusionModel.precision%")
    record_toasts(page)
    page.evaluate("app.queuePrompt(0)")
    back = new_tab(page)
    name = f"{time.strftime('%Y')}/toy_int8_00001_.safetensors"
    (said,) = wait_for_toasts(page, "saved")
    assert f"output/diffusion_models/{name}" in said and "Press R" in said
    assert (shared_server().base / "output" / "diffusion_models" / name).exists()

    back()
    clear_toasts(page)
    run(page)
    assert text_on(page, "OctavoSaveModel").startswith(name)
    assert not toasts(page).filter(has_text="saved").count()


def test_a_prefix_is_expanded_as_on_comfyuis_own_save_node(page):
    add_loader_and_save(page)
    expand_on_both = """prefixes => {
      const [loader, ours] = app.graph.nodes, theirs = app.graph.add(LiteGraph.createNode("ModelSave"));
      loader.title = "Mine";
      loader.widgets.find(widget => widget.name === "keep_float").value = 'a/b:*"c';
      const RealDate = Date;
      window.Date = class extends RealDate { constructor() { super(2031, 2, 4, 15, 6, 7); } };
      try {
        return [ours, theirs].map(node => prefixes.map(value => {
          const prefix = node.widgets.find(widget => widget.name === "filename_prefix");
          return Object.assign(prefix, {value}).serializeValue();
        }));
      } finally { window.Date = RealDate; }
    }"""
    dates = ["%date:yyyy-MM-dd hh-mm-ss%", "%date:yy M d h m s%/%date:MMM%"]
    widgets = [f"%{LOADER}.precision%", "%Mine.keep_float%", "%Mine.precision.more%", "%Mine.none%", "%None.seed%"]
    ours, theirs = page.evaluate(expand_on_both, [*dates, *widgets, "%year%_%Mine%_100%"])
    assert ours == theirs and ours[0] == "2031-03-04 15-06-07" and ours[3] == "a_b___c"


def test_a_refusal_to_queue_is_on_screen_though_the_server_is_slow(page):
    add_loader_and_save(page)
    set_widget(page, "OctavoSaveModel", "filename_prefix", "../slow")
    held = []
    page.route("**/api/prompt", lambda route: held.append(route), times=1)
    record_toasts(page)
    with page.expect_request("**/api/prompt"):
        page.evaluate("() => { app.queuePrompt(0); }")
    page.wait_for_timeout(1000)
    held[0].continue_()
    assert len(wait_for_toasts(page, "../slow")) == 1


@pytest.mark.parametrize("fault", ["in the loader", "in the prefix"])
def test_a_refusal_is_on_screen_and_the_last_saved_file_is_not(page, fault):
    (shared_server().base / "output" / "octavo_recipes").mkdir(parents=True, exist_ok=True)
    (shared_server().base / "output" / "octavo_recipes" / "cut <b>short.json").write_text("{")
    add_loader_and_save(page)
    set_widget(page, "OctavoSaveModel", "filename_prefix", "before_failing")
    run(page)
    assert text_on(page, "OctavoSaveModel").startswith("before_failing")
    record_toasts(page)
    if fault == "in the loader":
        set_widget(page, LOADER, "recipe", "cut <b>short.json")
    else:
        set_widget(page, "OctavoSaveModel", "filename_prefix", "../<b>short")
    page.evaluate("app.queuePrompt(0)")
    assert len(wait_for_toasts(page, "<b>short")) == 1
    assert not text_on(page, "OctavoSaveModel")
    new_tab(page)()
    assert not text_on(page, "OctavoSaveModel")


def test_a_refusal_while_sampling_names_the_lora_and_takes_old_figures_off(page):
    folder = shared_server().base / "models" / "loras"
    folder.mkdir(parents=True, exist_ok=True)
    layer = "single_blocks.0.linear2"
    rows, width = load_file(MODEL)[f"{layer}.weight"].shape
    for name, columns in (("a_good", width), ("other_model", 7)):
        factors = {"lora_up": torch.zeros(rows, 4), "lora_down": torch.zeros(4, columns)}
        tensors = {f"diffusion_model.{layer}.{part}.weight": tensor for part, tensor in factors.items()}
        save_file(tensors, folder / f"{name}.safetensors")
    open_template(page, "octavo_demo")
    set_widget(page, "KSampler", "steps", 2)
    run(page)
    assert text_on(page, "OctavoReport")
    page.evaluate(
        """() => {
          let [source] = app.graph.findNodesByType("OctavoLoadDiffusionModel");
          for (const name of ["other_model", "a_good"]) {
            const lora = app.graph.add(LiteGraph.createNode("LoraLoaderModelOnly"));
            lora.widgets[0].value = `${name}.safetensors`;
            source.connect(0, lora, 0);
            source = lora;
          }
          source.connect(0, app.graph.findNodesByType("OctavoAccelerate")[0], 0);
        }"""
    )
    record_toasts(page)
    page.evaluate("app.queuePrompt(0)")
    (said,) = wait_for_toasts(page, "does not fit")
    assert "The LoRA 'other_model.safetensors'" in said
    assert not text_on(page, "OctavoReport") and not text_on(page, "OctavoAccelerate")
