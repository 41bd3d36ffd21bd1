"""The stages of a run, the runs of a comparison, and the words for their result."""

import math

import pytest

from support.prompts import chained, node_types  # isort: skip

import nodes as comfy_nodes

from comfyui_octavo.errors import OctavoError
from comfyui_octavo.host.runs.clock import Clock
from comfyui_octavo.host.runs.comparison import comparison
from comfyui_octavo.host.runs.ledger import RERUN, Ledger
from comfyui_octavo.host.runs.stages import stage_of
from comfyui_octavo.host.runs.summary import summary, verdict
from comfyui_octavo.host.wiring.graph import Graph
from comfyui_octavo.host.wiring.removal import stock_prompt

SAMPLED = "UNETLoader > KSampler > VAEDecode > SaveImage"
WHOLE = (SAMPLED, "CLIPLoader > TextGenerate > CLIPTextEncode > KSampler", "CLIPLoader > CLIPTextEncode")
WHOLE += ("VAELoader > VAEEncode > KSampler", "VAELoader > VAEDecode", "PrimitiveInt > KSampler.seed")


@pytest.fixture(autouse=True)
def real_node_types(monkeypatch):
    monkeypatch.setattr(comfy_nodes, "NODE_CLASS_MAPPINGS", node_types())


def test_each_node_counts_in_its_stage():
    stages = {key: stage_of(node) for key, node in Graph(chained(*WHOLE)).nodes.items()}
    assert stages == dict.fromkeys(["UNETLoader", "CLIPLoader", "VAELoader"], "Loading") | {
        "TextGenerate": "Text",
        "CLIPTextEncode": "Text",
        "VAEEncode": "Encoding",
        "KSampler": "Sampling",
        "VAEDecode": "Decoding",
        "SaveImage": "Saving",
        "PrimitiveInt": "Other",
    }


def ledger_after(*runs, cancelled=(), fingerprints=None):
    """Each run is a prompt, and the nodes that ran to their end. The runs' ids are their indices."""
    clocks, history, ledger = {}, {}, Ledger()
    for name, (prompt, ran) in enumerate(runs):
        clocks[name] = Clock(None)
        clocks[name].seconds = dict.fromkeys(ran, 1.0)
        clocks[name].fingerprints = fingerprints[name] if fingerprints else {}
        end = "execution_interrupted" if name in cancelled else "execution_success"
        messages = [("execution_start", {"timestamp": 1}), (end, {"timestamp": 20_001})]
        outputs = [key for key in prompt if key.startswith("SaveImage")]
        history[name] = {"prompt": (0, name, prompt, {}, outputs), "status": {"messages": messages}}
    ledger.read(clocks, len(runs) - 1, history.get)
    return ledger


def is_warm_after(first, second):
    """Whether the second of two runs counts as warm, if each is of `WHOLE` with these values, and every node runs."""
    prompts = (chained(*WHOLE, **values) for values in (first, second))
    return ledger_after(*((prompt, prompt) for prompt in prompts)).runs[1].is_warm


def test_one_of_two_samplers_that_differ_only_in_seed_is_not_compared_with_both():
    branches = [[f"{kind}#{number}" for kind in ("KSampler", "VAEDecode", "SaveImage")] for number in (1, 2)]
    stock, ours = (
        chained(model, *(" > ".join([model.split()[-1], *branch]) for branch in branches))
        for model in ("UNETLoader", "UNETLoader > OctavoAccelerate")
    )
    both, one = branches[0] + branches[1], branches[0]
    ledger = ledger_after((stock, both), (stock, both), (ours, both), (ours, both), (ours, one))
    assert ledger.baseline(ledger.runs[3]) == ledger.runs[1]
    assert ledger.runs[4].is_warm and ledger.baseline(ledger.runs[4]) is None


def stock_and_ours():
    prompts = chained(SAMPLED), chained(SAMPLED.replace(" > ", " > OctavoAccelerate > ", 1))
    return [(prompt, ["KSampler", "VAEDecode", "SaveImage"]) for prompt in prompts]


def test_asking_for_the_last_of_many_runs_loses_none_of_them():
    stock, ours = stock_and_ours()
    ledger = ledger_after(stock, stock, *[ours] * 254)
    assert list(ledger.runs) == list(range(256)) and summary(ledger, 255)["stock_seconds"] == 20


def test_a_run_cancelled_in_its_first_node_comes_between_two_like_runs():
    stock, ours = stock_and_ours()
    ledger = ledger_after(ours, ours, (stock[0], []), ours, ours, cancelled=[2])
    assert [run.is_warm for run in ledger.runs.values()] == [False, True, False, False, True]


@pytest.mark.parametrize("ran", [[], ["SaveImage"]])
def test_a_run_from_comfyuis_cache_is_neither_compared_nor_a_baseline(ran):
    stock, ours = stock_and_ours()
    ledger = ledger_after(stock, (stock[0], ran), ours, (ours[0], ran))
    sampled, cached = summary(ledger, 2), summary(ledger, 3)
    assert sampled["outcome"] == "unknown"  # and not "pending": no further run with Octavo would give a gain
    assert (cached["outcome"], cached["stock_seconds"]) == ("unknown", None) and "cache" in cached["words"]


def test_two_runs_from_the_cache_are_not_compared_even_by_name():
    stock, ours = stock_and_ours()
    ledger = ledger_after(stock, (stock[0], []), ours, (ours[0], []))
    named = summary(ledger, 3, against=1)
    assert (named["outcome"], named["stock_seconds"]) == ("unknown", None) and "cache" in named["words"]


@pytest.mark.parametrize(
    ("node", "values", "is_compared", "is_compared_by_name"),
    [
        ("LoadImage", [["a"]] * 4, True, True),
        ("LoadImage", [["a"], ["a"], ["b"], ["b"]], False, False),  # another file under the same name
        ("LoadImage", [["a"], ["b"], ["c"], ["d"]], False, False),
        ("LoadImage", [[math.nan]] * 4, False, True),  # it asks to be run every time
        ("LoadImage", [[("a", {"b": math.nan})]] * 4, False, True),
        ("LoadImage", [math.nan] * 4, False, True),  # its fingerprint failed
        ("LoadImage", [None] * 4, False, True),  # --cache-none
        ("LoadAudio", [None] * 4, False, True),  # the same for a V3 node
        ("PrimitiveInt", [[1], [2], [3], [math.nan]], True, True),  # it gives only a seed
        ("SaveImage", [[1], [2], [3], [math.nan]], True, True),  # it gives nothing
    ],
)
def test_runs_are_compared_only_if_their_nodes_gave_the_same_work(node, values, is_compared, is_compared_by_name):
    latent = "LoadAudio > VAEEncodeAudio > KSampler" if node == "LoadAudio" else "LoadImage > VAEEncode > KSampler"
    stock, ours = (
        (chained(model, latent, "PrimitiveInt > KSampler.seed"), ["KSampler", "VAEDecode", "SaveImage"])
        for model in (SAMPLED, SAMPLED.replace(" > ", " > OctavoAccelerate > ", 1))
    )
    fingerprints = [{"LoadImage": ["a"], node: value} for value in values]
    ledger = ledger_after(stock, stock, ours, ours, fingerprints=fingerprints)
    assert summary(ledger, 3)["outcome"] == ("level" if is_compared else "unknown")
    assert summary(ledger, 3, against=1)["outcome"] == ("level" if is_compared_by_name else "unknown")


def test_a_fingerprint_that_came_with_the_prompt_is_not_trusted():
    runs = [(chained(SAMPLED, "LoadImage > VAEEncode > KSampler"), ["KSampler"])] * 2
    fingerprints = [{"LoadImage": ["a"]}] * 2
    assert not ledger_after(*runs, fingerprints=fingerprints).runs[1].may_vary
    runs[0][0]["LoadImage"]["is_changed"] = ["a"]  # as in a PNG's prompt
    assert ledger_after(*runs, fingerprints=fingerprints).runs[1].may_vary


@pytest.mark.parametrize(
    ("loader", "values"),
    [
        ("OctavoLoadDiffusionModel > KSampler", {"unet_name": "a.safetensors"}),
        ("OctavoLoadCheckpoint > KSampler", {"ckpt_name": "a.safetensors"}),
        ("OctavoLoadCLIP > CLIPTextEncode > KSampler", {"clip_name": "a.safetensors", "type": "wan"}),
    ],
)
def test_a_run_with_our_loader_is_compared_with_one_with_comfyuis(loader, values):
    kind = loader.split()[0]
    model = ["UNETLoader > KSampler"] if kind == "OctavoLoadCLIP" else []
    prompt = chained(*model, f"{loader} > VAEDecode > SaveImage", **{kind: values})
    stock, ours = (stock_prompt(prompt), ["KSampler"]), (prompt, ["KSampler"])
    ledger = ledger_after(stock, stock, ours, ours, fingerprints=[{}, {}, {kind: ["a"]}, {kind: ["a"]}])
    assert [summary(ledger, 3, against)["outcome"] for against in (None, 1)] == ["level", "level"]


def test_a_run_with_octavo_is_never_given_as_comfyuis_time():
    stock, ours = stock_and_ours()
    ledger = ledger_after(stock, stock, ours, ours, ours)
    assert [summary(ledger, 4, against)["stock_seconds"] for against in (1, 3)] == [20, None]


def test_an_id_that_is_used_again_does_not_keep_the_earlier_runs_times():
    ledger = ledger_after(stock_and_ours()[0])
    ledger.read({0: Clock(None)}, 0, {}.get)
    assert not ledger.runs


@pytest.mark.parametrize(
    ("kind", "input", "is_the_same"),
    [
        ("PrimitiveInt", "value", True),
        ("SaveImage", "filename_prefix", True),
        ("KSampler", "steps", False),
        ("TextGenerate", "sampling_mode.seed", False),
        ("TextGenerate", "prompt", False),
    ],
)
def test_only_a_samplers_seed_and_a_files_name_may_differ_between_like_runs(kind, input, is_the_same):
    assert is_warm_after({kind: {input: 1}}, {kind: {input: 2}}) == is_the_same


@pytest.mark.parametrize("own_nodes", [False, True])
def test_a_comparison_runs_each_side_twice_and_none_from_the_cache(own_nodes):
    prompt = chained(SAMPLED.replace(" > ", " > OctavoAccelerate > ", own_nodes), *WHOLE[1:])
    runs = comparison(prompt)
    sides = [(run.accelerate, "OctavoAccelerate" in run.prompt) for run in runs]
    assert sides == [(False, False)] * 2 + [(not own_nodes, own_nodes)] * 2
    for key in ("TextGenerate", "CLIPTextEncode", "VAEEncode", "KSampler"):
        assert len({run.prompt[key]["inputs"][RERUN] for run in runs}) == 4
    only_sampling = comparison(prompt, ["KSampler", "SaveImage"])[0].prompt
    assert [key for key, node in only_sampling.items() if RERUN in node["inputs"]] == ["KSampler"]


def test_a_comparison_that_would_cost_money_or_show_nothing_is_refused(monkeypatch):
    with pytest.raises(OctavoError, match="no output"):
        comparison(chained("UNETLoader > KSampler > VAEDecode > OctavoCompare"))
    with pytest.raises(OctavoError, match="nothing that Octavo accelerates"):
        comparison(chained("LoadImage > SaveImage"))
    with pytest.raises(OctavoError, match="no other loader here opens"):
        comparison(chained("OctavoLoadDiffusionModel > ModelSave", OctavoLoadDiffusionModel={"unet_name": "a.gguf"}))
    monkeypatch.setattr(node_types()["ImageInvert"], "API_NODE", True, raising=False)
    with pytest.raises(OctavoError, match="ImageInvert is paid for"):
        comparison(chained(SAMPLED, "VAEDecode > ImageInvert"))


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (4, ("saved", "6.00 s saved: ComfyUI alone took 10.00 s, 2.50x as long.")),
        (9.8, ("level", "No gain: ComfyUI alone took 10.00 s.")),
        (12.5, ("lost", "2.50 s lost: ComfyUI alone took 10.00 s.")),
    ],
)
def test_a_loss_is_said_as_plainly_as_a_gain(seconds, expected):
    assert verdict(seconds, 10) == expected
