"""What the browser shows after a run. docs/using.md lists the fields that scripts may rely on."""

from typing import Any

from ...units import duration
from .ledger import Ledger, Run
from .stages import LOADING

_NOISE_SHARE, _NOISE_SECONDS = 0.03, 0.02  # a difference below either counts as none


def verdict(seconds: float, stock: float) -> tuple[str, str]:
    """One of "saved", "lost" and "level", and a sentence."""
    difference, alone = abs(stock - seconds), f"ComfyUI alone took {duration(stock)}"
    if difference < max(_NOISE_SHARE * stock, _NOISE_SECONDS):
        return "level", f"No gain: {alone}."
    if seconds < stock:
        return "saved", f"{duration(difference)} saved: {alone}, {stock / seconds:.2f}x as long."
    return "lost", f"{duration(difference)} lost: {alone}."


def _stock_seconds(ledger: Ledger, run: Run, against: Run | None) -> float | None:
    """What ComfyUI alone took for the work of a run with Octavo, if that was measured."""
    stock = against or ledger.baseline(run)
    return stock.seconds if run.is_ours and stock and not stock.is_ours and run.is_like(stock) else None


def _outcome(ledger: Ledger, run: Run, against: Run | None, stock_seconds: float | None) -> tuple[str, str]:
    if run.seconds is None:
        return "unknown", "This run failed or was cancelled."
    if not run.is_ours:
        return "unknown", "Octavo took no part in this run."
    if stock_seconds:
        return verdict(run.seconds, stock_seconds)
    if not run.runs_a_model:
        return "unknown", "No model ran, as when a result comes from ComfyUI's cache. Run again with another seed."
    if against:
        return "unknown", "Not compared: an input changed, another run came between, or a model had to load again."
    if run.may_vary:
        return "unknown", "A node may give this workflow other work each time, so it is not compared with earlier runs."
    if not run.is_warm and ledger.has_timed(run):
        return "pending", "A first run may load and compile, so it is not compared. Run again with another seed."
    return "unknown", "No run without Octavo has done the same work, so the gain is not known."


def summary(ledger: Ledger, prompt_id: str, against: str | None = None) -> dict[str, Any]:
    """`against` names the run to compare with, in place of the best."""
    run, named = ledger.runs[prompt_id], ledger.runs.get(against or "")
    stock_seconds = _stock_seconds(ledger, run, named)
    outcome, words = _outcome(ledger, run, named, stock_seconds)
    return {
        "is_ours": run.is_ours,
        "runs_a_model": run.runs_a_model,
        "seconds": run.seconds,
        "stock_seconds": stock_seconds,
        "total": duration(run.seconds or 0),
        "stages": [{"name": name, "seconds": value, "text": duration(value)} for name, value in run.stages.items()],
        "outcome": outcome,
        "words": words,
        "rerun": None if LOADING in run.stages else run.nodes,  # for a comparison that does the same work
    }
