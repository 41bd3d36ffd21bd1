"""The setting "Accelerate every workflow" in a real browser, the times after a run, and "Compare with ComfyUI"."""

import io
import itertools
import json
import re
import shutil

import pytest
from PIL import Image

from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.demo import MODEL
from support import snr
from support.browser import (
    api_format,
    drop,
    new_workflow,
    page_in,
    run,
    set_widget,
    use_node_style,
    wait_for_toasts,
)
from support.click import ACTIVE_TAB, command, into_subgraph, open_prompt, undo
from support.server import pixels, serve, shared_server
from support.wiring import ACCELERATE, ours

SETTING = "Octavo.AccelerateEveryWorkflow"
TIME = r"[\d.]+ m?s"
VERDICT = re.compile(rf"({TIME} (saved|lost)|No gain): ComfyUI alone took {TIME}")
_seeds = itertools.count(5000, 10)


@pytest.fixture(autouse=True)
def as_it_was_afterwards(page):
    yield
    page.evaluate("id => app.extensionManager.setting.set(id, false)", SETTING)
    use_node_style(page, False)


def open_stock_workflow(page, steps):
    """The loader is in a subgraph, and each run has a new seed."""
    open_prompt(page, demo_prompt(None, "sailboat"))
    set_widget(page, "KSampler", "steps", steps)
    set_widget(page, "KSampler", "seed", next(_seeds))
    set_widget(page, "KSampler", "control_after_generate", "increment")
    into_subgraph(page, "UNETLoader")


def latest_run():
    [entry] = shared_server().json("/history?max_items=1").values()
    return entry


def card_after_run(page):
    page.evaluate("document.querySelector('.octavo-card')?.remove()")
    run(page)
    return page.locator(".octavo-card").inner_text()


def saved_png(page):
    shown = page.evaluate("id => app.nodeOutputs[id]", node_id(api_format(page), "SaveImage"))["images"][0]
    return (shared_server().base / "output" / shown["filename"]).read_bytes()


@pytest.mark.parametrize("modern", [False, True], ids=["canvas nodes", "nodes 2.0"])
def test_a_stock_workflow_runs_accelerated_shows_the_seconds_and_keeps_no_trace(page, modern):
    use_node_style(page, modern)
    open_stock_workflow(page, steps=3 + modern)
    for _ in range(2):
        run(page)
    command(page, "ToggleEveryWorkflow", "Accelerate every workflow is on")
    first = card_after_run(page)
    assert re.match(f"{TIME} with Octavo", first) and "Loading" in first and "not compared" in first
    prompt, second = api_format(page), card_after_run(page)
    assert VERDICT.search(second) and re.search(rf"Sampling {TIME}\s+Decoding {TIME}", second)
    page.get_by_text("What Octavo did").evaluate("summary => summary.parentElement.open = true")
    assert "Block layers: 46 in int8" in page.locator(".octavo-card pre").inner_text()
    assert ours(latest_run()["prompt"][2]) == [ACCELERATE]

    metadata = Image.open(io.BytesIO(saved_png(page))).info
    assert "octavo_demo" in metadata["workflow"] and "Octavo" not in metadata["workflow"] + metadata["prompt"]
    assert json.loads(metadata["prompt"]) == prompt and '"precision": "int8"' in metadata["octavo_run"]
    assert "Octavo" not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")


@pytest.mark.parametrize("modern", [False, True], ids=["canvas nodes", "nodes 2.0"])
def test_its_png_opens_and_runs_on_a_server_without_octavo(page, modern, tmp_path):
    use_node_style(page, modern)
    open_stock_workflow(page, steps=4)
    command(page, "ToggleEveryWorkflow", "is on")
    prompt, _ = api_format(page), card_after_run(page)
    png, folder = saved_png(page), tmp_path / "stock" / "models" / "diffusion_models"
    folder.mkdir(parents=True)
    shutil.copy(MODEL, folder)
    with serve(tmp_path / "stock", ["--disable-all-custom-nodes"]) as stock:
        assert not stock.json(f"/object_info/{ACCELERATE}")
        with page_in(page.context.browser, stock) as other:
            use_node_style(other, modern)
            new_workflow(other)
            drop(other, "shared.png", "image/png", png)
            assert api_format(other) == prompt
            run(other)
            shown = other.evaluate("id => app.nodeOutputs[id]", node_id(prompt, "SaveImage"))
        assert 20 < snr(pixels(Image.open(io.BytesIO(png))), pixels(stock.pictures(shown)[0])) < 80


def test_an_exempt_workflow_runs_as_it_is_wired_until_that_is_undone(page):
    open_stock_workflow(page, steps=1)
    page.evaluate(f"{ACTIVE_TAB}.changeTracker.captureCanvasState()")
    command(page, "ToggleEveryWorkflow", "is on")
    command(page, "ExemptWorkflow", "This workflow is exempt")
    assert page.evaluate(f"{ACTIVE_TAB}.activeState.extra.octavo") == {"exempt": True}
    undo(page)
    assert not page.evaluate("app.rootGraph.extra.octavo")
    command(page, "ExemptWorkflow", "This workflow is exempt")
    run(page)
    page.locator(".octavo-card").wait_for(state="detached")
    assert not ours(latest_run()["prompt"][2])
    command(page, "ExemptWorkflow", "no longer exempt")
    assert "with Octavo" in card_after_run(page)


def test_an_error_while_sampling_is_on_the_users_sampler(page):
    open_stock_workflow(page, steps=1)
    page.evaluate("""() => {
      const latent = app.graph.add(LiteGraph.createNode("EmptyLatentAudio"));
      latent.connect(0, app.graph.findNodesByType("KSampler")[0], "latent_image");
    }""")
    command(page, "ToggleEveryWorkflow", "is on")
    page.evaluate("app.queuePrompt(0)")
    page.wait_for_function("app.extensionManager.lastExecutionError")
    assert page.evaluate("app.extensionManager.lastExecutionError.node_id") == node_id(api_format(page), "KSampler")
    assert "Exempt this workflow" in wait_for_toasts(page, "Octavo took part in this run")[0]


@pytest.mark.parametrize("how", ["AccelerateWorkflow", "ToggleEveryWorkflow"])
def test_a_run_with_nothing_to_compare_offers_the_comparison_which_shows_both_times_and_pictures(page, how):
    open_stock_workflow(page, steps=2)
    set_widget(page, "ImageScaleBy", "scale_by", len(how) / 10)  # so that no other test has timed it
    command(page, how, "")
    assert "gain is not known" in card_after_run(page)
    before = api_format(page)
    page.locator(".octavo-card").get_by_role("button", name="Compare with ComfyUI").click()
    page.wait_for_function("[...document.querySelectorAll('.octavo-sides img')].filter(i => i.naturalWidth).length > 1")
    said = page.locator(".octavo-card").inner_text()
    assert VERDICT.search(said) and re.search(f"ComfyUI alone: {TIME}.*With Octavo: {TIME}", said, re.DOTALL)
    sources = page.locator(".octavo-sides img").evaluate_all("all => all.map(image => image.getAttribute('src'))")
    stock, accelerated = (Image.open(io.BytesIO(shared_server().read(source))) for source in sources)
    assert 20 < snr(pixels(accelerated), pixels(stock)) < 80 and "octavo_run" not in stock.info
    assert api_format(page) == before


def test_a_comparison_can_be_cancelled_and_says_why_it_cannot_start(page):
    assert "has no output" in command(page, "CompareWorkflow")
    open_stock_workflow(page, steps=10_000)
    page.evaluate("() => { window.comparing = app.extensionManager.command.execute('Octavo.CompareWorkflow'); }")
    page.locator(".octavo-card").get_by_text("Run 1 of 4").wait_for()
    page.locator(".octavo-card").get_by_role("button", name="Cancel").click()
    page.evaluate("comparing")
    assert not page.locator(".octavo-card").count() and not shared_server().json("/queue")["queue_pending"]


def test_with_several_users_each_browser_has_its_own_users_setting(page, tmp_path):
    with serve(tmp_path, ["--multi-user"]) as server:
        user = server.json("/users", {"username": "ada"})
        with page_in(page.context.browser, server, user) as own:
            open_stock_workflow(own, steps=1)
            command(own, "ToggleEveryWorkflow", "is on")
            assert "with Octavo" in card_after_run(own)
            prompt_id = server.queue(api_format(own))  # from the API, which is nobody's
        server.wait(prompt_id)
        assert not ours(server.json(f"/history/{prompt_id}")[prompt_id]["prompt"][2])
