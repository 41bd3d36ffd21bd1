"""The runs in ComfyUI's history, and which of them can be compared.

Two runs can if they are of the same workflow and input files, apart from Octavo and the samplers' seeds; if ComfyUI's
cache spared them the same nodes; and if each came straight after a run like itself, so that neither had to load or
compile.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from comfy_execution.graph_utils import is_link

from ...errors import first_line, log
from ..files.stock_loaders import LOADERS
from ..wiring.graph import Graph, Node, Use
from ..wiring.removal import PASS_THROUGH, stock_prompt
from ..workflow import Prompt, signatures
from .clock import Clock
from .fingerprints import fingerprints, may_change_unseen
from .stages import MODEL_STAGES, SAMPLING, by_stage, stage_of

RERUN = "octavo_rerun"
"""An input that no node declares. ComfyUI does not pass it on, but a new value keeps the node out of the cache."""

_FINGERPRINT = "octavo_fingerprint"  # as an input, so that it counts in the node's signature
_RELOADING = "moving every model to the GPU again"  # work that is no node's


@dataclass(frozen=True)
class Run:
    seconds: float | None  # None if it failed or was cancelled
    is_ours: bool
    prompt: Hashable  # its outputs' signatures
    workflow: Hashable  # the same without Octavo
    work: frozenset[str]  # the signatures, without Octavo, of the nodes that ran
    stages: dict[str, float]  # seconds
    nodes: list[str]  # the ids of those that ran
    may_vary: bool  # a node may give it other work each time, with nothing to show that
    is_warm: bool = False

    @property
    def runs_a_model(self) -> bool:
        return any(stage in self.stages for stage in MODEL_STAGES)

    def is_like(self, other: "Run") -> bool:
        is_same_work = (self.workflow, self.work) == (other.workflow, other.work)
        return is_same_work and self.runs_a_model and self.is_warm and other.is_warm


def _is_noise_seed(graph: Graph, use: Use) -> bool:
    """Other seeds, such as a text generator's, change how much there is to do."""
    node = graph.nodes[use.node]
    return use.input.endswith("seed") and (node.gives("NOISE") or stage_of(node) == SAMPLING)


def _lasting_inputs(graph: Graph, node: Node) -> dict[str, Any]:
    """Without the values that change from one run to the next and cost no time."""
    readers = graph.readers_of(node)
    if readers and all(_is_noise_seed(graph, use) for use in readers):
        return {name: value for name, value in node.inputs.items() if is_link(value)}
    lasting = {name: value for name, value in node.inputs.items() if name not in (RERUN, "filename_prefix")}
    return {name: value for name, value in lasting.items() if not _is_noise_seed(graph, Use(node.id, name))}


def _sources_of_work(graph: Graph, keys: Iterable[str]) -> set[str]:
    """Those of these nodes, apart from ours, that give another node more than a sampler's seed."""
    nodes = (graph.nodes[key] for key in keys if not graph.nodes[key].is_ours)
    return {node.id for node in nodes if not all(_is_noise_seed(graph, use) for use in graph.readers_of(node))}


def _numbered(signatures: Iterable[str]) -> set[str]:
    """Two samplers that differ only in their seeds have one signature, but are twice the work."""
    return {f"{signature} {number}" for signature, count in Counter(signatures).items() for number in range(count)}


def _run(entry: dict[str, Any], clock: Clock) -> Run:
    """From an entry of the history."""
    _, _, prompt, extra, outputs, *_ = entry["prompt"]
    messages, graph = dict(entry["status"]["messages"]), Graph(prompt)
    ours: Prompt = {
        key: {"class_type": node.kind, "inputs": _lasting_inputs(graph, node)} for key, node in graph.nodes.items()
    }
    needed = graph.ancestors(outputs)
    sources = _sources_of_work(graph, needed)
    stale = fingerprints(prompt)  # a prompt from a PNG brings its own, and ComfyUI then takes none
    known = {key: clock.fingerprints[key] for key in (sources & clock.fingerprints.keys()) - stale.keys()}
    for key, fingerprint in known.items():
        ours[key]["inputs"][_FINGERPRINT] = repr(fingerprint)
    stock = stock_prompt(ours)
    signature, stock_signature = signatures(ours.get), signatures(stock.get)
    ran = clock.seconds.keys() & graph.nodes.keys()
    work = _numbered(stock_signature(key) for key in ran if key in stock)
    work |= {_RELOADING} if clock.began_unloaded else set()
    start, end = (messages.get(event, {}).get("timestamp") for event in ("execution_start", "execution_success"))
    seconds = (end - start) / 1000 if start and end else None
    return Run(
        seconds=seconds,
        is_ours=any(graph.nodes[key].kind in (*PASS_THROUGH, *LOADERS) for key in needed),
        prompt=frozenset(map(signature, outputs)),
        workflow=(frozenset(stock_signature(key) for key in outputs if key in stock), extra.get("preview_method")),
        work=frozenset(work),
        stages=by_stage(graph, {key: clock.seconds[key] for key in ran}, seconds or 0),
        nodes=sorted(ran),
        may_vary=any(may_change_unseen(graph.nodes[key], known.get(key)) for key in sources),
    )


def _run_if_readable(entry: dict[str, Any], clock: Clock) -> Run | None:
    """Any client may have sent the prompt, and other packs' code describes its nodes."""
    try:
        return _run(entry, clock)
    except Exception as error:
        log.debug("Octavo: a run is not timed (%s).", first_line(error))
        return None


class Ledger:
    """It lasts as long as the server, so no time is compared with one taken under other flags or drivers."""

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}  # by prompt id
        self._read: weakref.WeakSet[Clock] = weakref.WeakSet()
        self._previous: Run | None = None  # the latest that ran a model
        self._fastest: dict[tuple[Hashable, frozenset[str]], Run] = {}  # of the warm runs without Octavo

    def read(self, clocks: dict[str, Clock], last: str, entry_of: Callable[[str], dict[str, Any] | None]) -> None:
        """Take in the runs up to the one with the id `last`. `entry_of` gives a run's entry in the history."""
        ids = list(clocks)[: list(clocks).index(last) + 1]
        unread = [prompt_id for prompt_id in ids if clocks[prompt_id] not in self._read]
        self._read.update(clocks[prompt_id] for prompt_id in unread)
        for prompt_id in unread:
            self.runs.pop(prompt_id, None)  # a client may use an id again
            entry = entry_of(prompt_id)
            if run := entry and _run_if_readable(entry, clocks[prompt_id]):
                self.runs[prompt_id] = self._added(run)
            else:  # it is not known what that run left on the GPU
                self._previous = None
        self.runs = {prompt_id: run for prompt_id, run in self.runs.items() if prompt_id in clocks}

    def _added(self, run: Run) -> Run:
        before = self._previous
        if run.seconds and before and before.seconds and before.prompt == run.prompt and before.work >= run.work:
            run = replace(run, is_warm=True)
        if run.runs_a_model or run.seconds is None:  # the node that a run stopped in has no time
            self._previous = run
        if run.is_warm and run.runs_a_model and not run.is_ours and not run.may_vary:
            rivals = (run, self._fastest.get((run.workflow, run.work), run))
            self._fastest[run.workflow, run.work] = min(rivals, key=lambda each: each.seconds or 0)
        return run

    def baseline(self, run: Run) -> Run | None:
        """The fastest run without Octavo that can be compared with this one."""
        return self._fastest.get((run.workflow, run.work)) if run.is_warm else None

    def has_timed(self, run: Run) -> bool:
        """Whether its workflow has had a warm run without Octavo."""
        return any(workflow == run.workflow for workflow, _ in self._fastest)
