"""The setting "Accelerate every workflow" for a client without a browser, and which runs' times are compared."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from PIL import Image

from comfyui_octavo import __version__
from comfyui_octavo.checkpoint.model import ModelFile
from comfyui_octavo.cli.support.demo_run import demo_prompt, node_id
from comfyui_octavo.errors import OctavoError
from support import snr
from support.server import pixels, shared_server
from support.wiring import ACCELERATE, ours

SETTING = "/settings/Octavo.AccelerateEveryWorkflow"
_seeds = itertools.count(1000)


@pytest.fixture
def server():
    """With the setting on."""
    shared_server().read(SETTING, True)
    yield shared_server()
    shared_server().read(SETTING, False)


def quick_prompt(steps=1, precision=None):
    """With a seed that no other has."""
    prompt = demo_prompt(precision, "sailboat")
    prompt[node_id(prompt, "KSampler")]["inputs"] |= {"steps": steps, "seed": next(_seeds)}
    return prompt


def send(server, prompt, accelerate=None, **body):
    """Run a prompt, and return its entry in the history."""
    wish = {} if accelerate is None else {"extra_data": {"octavo": {"accelerate": accelerate}}}
    prompt_id = server.json("/prompt", {"prompt": prompt, **wish, **body})["prompt_id"]
    server.wait(prompt_id)
    return server.json(f"/history/{prompt_id}")[prompt_id]


def ran(entry):
    return entry["prompt"][2]


def cached(entry):
    return set(dict(entry["status"]["messages"])["execution_cached"]["nodes"])


def picture(server, entry):
    return server.pictures(entry["outputs"][node_id(ran(entry), "SaveImage")])[0]


def summary(server, entry):
    return server.json("/octavo/summary", {"prompt_id": entry["prompt"][1]})


def test_it_is_off_until_it_is_turned_on_and_one_request_can_ask_for_either():
    server, prompt = shared_server(), quick_prompt()
    assert ran(send(server, prompt)) == prompt
    assert ours(ran(send(server, prompt, accelerate=True))) == [ACCELERATE]
    server.read(SETTING, True)
    try:
        assert ours(ran(send(server, prompt))) == [ACCELERATE]
        assert ran(send(server, prompt, accelerate=False)) == prompt
    finally:
        server.read(SETTING, False)


def test_a_png_has_the_users_prompt_and_says_how_to_make_it_again(server):
    prompt = quick_prompt()
    made = picture(server, send(server, prompt))
    stamp = json.loads(made.info["octavo_run"])
    assert json.loads(made.info["prompt"]) == prompt and stamp["version"] == __version__
    [added] = stamp["nodes"].values()
    settings = {"fuse_blocks": True, "attention": "8-bit", "precision": "int8"}
    assert added == {"class_type": ACCELERATE, "inputs": {"model": [node_id(prompt, "UNETLoader"), 0], **settings}}

    stock = picture(server, send(server, prompt, accelerate=False))
    assert "octavo_run" not in stock.info and 20 < snr(pixels(made), pixels(stock)) < 80
    prompt[node_id(prompt, "KSampler")]["inputs"]["model"] = ["by hand", 0]
    assert pixels(picture(server, send(server, prompt | {"by hand": added}))).equal(pixels(made))


def test_a_model_that_comfyui_saves_beside_the_picture_is_the_loaders_and_can_be_read(server):
    prompt = quick_prompt()
    inputs = {"model": [node_id(prompt, "UNETLoader"), 0], "filename_prefix": "beside"}
    assert ours(ran(send(server, prompt | {"save": {"class_type": "ModelSave", "inputs": inputs}}))) == [ACCELERATE]
    [path] = (server.base / "output").glob("beside*.safetensors")
    saved = ModelFile(path)
    assert not saved.stamp and not any(layer.format for layer in saved.layers.values())


def test_caching_and_partial_execution_work_as_before(server):
    prompt = quick_prompt()
    first = send(server, prompt)
    assert cached(send(server, prompt)) == ran(first).keys() and first["outputs"].keys() <= prompt.keys()
    other = quick_prompt() | {
        "preview": {"class_type": "PreviewImage", "inputs": {"images": [node_id(prompt, "ImageScaleBy"), 0]}}
    }
    partial = send(server, other, partial_execution_targets=["preview"])
    assert node_id(ran(partial), ACCELERATE) in cached(partial) and list(partial["outputs"]) == ["preview"]


def test_the_cache_ignores_the_users_ids_as_comfyui_does(server):
    def renamed(node):
        links = {name: [f"7:{value[0]}", value[1]] for name, value in node["inputs"].items() if isinstance(value, list)}
        return node | {"inputs": node["inputs"] | links}

    prompt = quick_prompt()
    send(server, prompt)
    second = send(server, {f"7:{key}": renamed(node) for key, node in prompt.items()})
    assert {node_id(ran(second), kind) for kind in (ACCELERATE, "KSampler")} <= cached(second)


def test_a_prompt_from_the_history_gets_metadata_of_its_own(server):
    _, _, prompt, extra, *_ = send(server, quick_prompt())["prompt"]
    sampler, seed = node_id(prompt, "KSampler"), next(_seeds)
    prompt[sampler]["inputs"]["seed"] = seed
    again = picture(server, send(server, prompt, extra_data=extra)).info
    users = json.loads(again["prompt"])
    assert users[sampler]["inputs"]["seed"] == seed and not ours(users) and ACCELERATE in again["octavo_run"]

    for refused in (prompt, users):
        entry = send(server, refused, extra_data=extra | {"octavo": {"accelerate": False}})
        assert ran(entry) == users and "extra_pnginfo" not in entry["prompt"][3]


def test_a_workflow_with_our_nodes_or_an_exemption_is_left_as_it_is(server):
    own, exempt = quick_prompt(precision="int8"), quick_prompt()
    assert ran(send(server, own)) == own
    workflow = {"nodes": [], "extra": {"octavo": {"exempt": True}}}
    assert ran(send(server, exempt, extra_data={"extra_pnginfo": {"workflow": workflow}})) == exempt


def test_a_refusal_names_only_the_users_nodes(server):
    prompt = quick_prompt()
    prompt[node_id(prompt, "UNETLoader")]["inputs"]["unet_name"] = "missing.safetensors"
    with pytest.raises(OctavoError, match=r"missing\.safetensors") as refusal:
        server.queue(prompt)
    assert "Octavo" not in str(refusal.value) and "octavo_added" not in str(refusal.value)


def test_a_model_that_our_node_fails_on_reaches_its_sampler_unchanged(server):
    prompt = {
        "1": {"class_type": "NotAModel", "inputs": {}},
        "2": {"class_type": "OwnSampler", "inputs": {"model": ["1", 0]}},
    }
    entry = send(server, prompt)
    assert ours(ran(entry)) == [ACCELERATE] and entry["outputs"] == {"2": {"text": ["a model of its own kind"]}}
    assert "this workflow's model runs without Octavo" in server.log()


def test_a_prompt_that_the_planner_cannot_read_runs_as_it_came(server):
    prompt = quick_prompt()
    prompt[node_id(prompt, "UNETLoader")]["_meta"] = "ComfyUI ignores this"
    assert ran(send(server, prompt)) == prompt and "this prompt runs as it came" in server.log()


def test_another_packs_node_gets_no_metadata_that_lacks_a_workflow(server):
    prompt = quick_prompt()
    prompt["reader"] = {"class_type": "WidgetReader", "inputs": {"images": [node_id(prompt, "ImageScaleBy"), 0]}}
    assert ours(json.loads(picture(server, send(server, prompt)).info["prompt"])) == [ACCELERATE]


def test_only_warm_runs_that_did_the_same_work_are_compared():
    server = shared_server()

    def outcome(accelerate, prompt=None):
        entry = send(server, prompt or quick_prompt(steps=2), accelerate)
        return summary(server, entry)

    outcome(False)  # the first of its kind, so it is no baseline
    assert [outcome(True)["outcome"] for _ in range(2)] == ["unknown", "unknown"]
    stock = [outcome(False) for _ in range(2)][-1]
    first, second = outcome(True), outcome(True, last := quick_prompt(steps=2))
    assert first["outcome"] == "pending" and second["outcome"] in ("saved", "lost", "level")
    assert f"ComfyUI alone took {stock['total']}" in second["words"] and second["is_ours"] and not stock["is_ours"]
    assert second["stock_seconds"] == stock["seconds"] and first["stock_seconds"] is None
    stages = {stage["name"]: stage["seconds"] for stage in second["stages"]}
    assert list(stages) == ["Sampling", "Decoding", "Saving", "Other"]
    assert sum(stages.values()) == pytest.approx(second["seconds"], abs=0.002)

    from_the_cache = outcome(True, last)
    assert not from_the_cache["runs_a_model"] and from_the_cache["outcome"] == "unknown"
    after_that = outcome(True, last := quick_prompt(steps=2))  # a cached run leaves the models where they were
    assert after_that["outcome"] not in ("pending", "unknown")
    server.read("/free", {"unload_models": True})
    outcome(True, last)  # ComfyUI unloads after a run at the latest
    assert outcome(True)["outcome"] == "pending"


def test_a_run_is_not_compared_with_one_on_another_picture_of_the_same_name():
    server = shared_server()

    def two_runs(side, accelerate):
        Image.new("RGB", (side, side)).save(server.base / "input" / "replaced.png")
        for _ in range(2):
            prompt = quick_prompt()
            prompt["picture"] = {"class_type": "LoadImage", "inputs": {"image": "replaced.png"}}
            prompt["size"] = {"class_type": "GetImageSize", "inputs": {"image": ["picture", 0]}}
            latent = prompt[node_id(prompt, "KSampler")]["inputs"]["latent_image"][0]
            prompt[latent]["inputs"] |= {"width": ["size", 0], "height": ["size", 1]}
            entry = send(server, prompt, accelerate)
        return entry

    stock, smaller, same = two_runs(2048, False), two_runs(1024, True), two_runs(2048, True)
    assert summary(server, smaller)["outcome"] == "unknown"  # asked only now, when the file has changed again
    assert summary(server, same)["stock_seconds"] == summary(server, stock)["seconds"]


def test_a_script_that_asks_early_gets_each_runs_times_when_it_has_ended(server):
    ids = [server.queue(quick_prompt(steps=2)) for _ in range(3)]
    last = server.json("/octavo/summary", {"prompt_id": ids[-1]})  # it is still behind the others in the queue
    assert server.json(f"/history/{ids[-1]}") and last["is_ours"]
    for prompt_id in ids:
        times = server.json("/octavo/summary", {"prompt_id": prompt_id})
        messages = dict(server.json(f"/history/{prompt_id}")[prompt_id]["status"]["messages"])
        milliseconds = messages["execution_success"]["timestamp"] - messages["execution_start"]["timestamp"]
        assert times["seconds"] == milliseconds / 1000


def test_a_run_that_is_taken_off_the_queue_ends_the_wait_for_its_times(server):
    running, waiting = server.queue(quick_prompt(steps=10_000)), server.queue(quick_prompt())
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.json, "/octavo/summary", {"prompt_id": each}) for each in (running, waiting)]
        try:
            assert not wait(answers, timeout=1).done
        finally:
            server.read("/queue", {"delete": [waiting]})
            while not server.json(f"/history/{running}"):
                server.read("/interrupt", {"prompt_id": running})
    assert answers[0].result()["seconds"] is None and answers[0].result()["outcome"] == "unknown"
    with pytest.raises(OctavoError, match="No times are kept for"):
        answers[1].result()


@pytest.mark.parametrize("body", [{}, [], {"prompt_id": ["a"]}, "text"])
def test_a_request_for_times_without_an_id_is_refused(body):
    with pytest.raises(OctavoError, match="prompt_id"):
        shared_server().json("/octavo/summary", body)
