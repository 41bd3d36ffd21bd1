"""Rewrite the README's table of times from benchmarks/results/workflows.json. With --check, nothing is written."""

import json
from pathlib import Path
from typing import Any

from generated import refreshed, write_or_check

ROOT = Path(__file__).resolve().parents[1]
BEGIN = "<!-- From benchmarks/results/workflows.json, by scripts/build_readme_table.py. -->"
COLUMNS = {"whole GPU": "The whole GPU", "12 GB free": "12 GB of VRAM free", "stand-in": "The stand-in"}
NOISE = 0.03  # a smaller difference counts as none, as on the card after a run


def cell(times: dict[str, Any] | None, marks: dict[str, str]) -> str:
    if times is None:
        return "not timed"
    stock, ours = times["stock"], times["octavo"]
    gain = "level" if abs(stock - ours) < NOISE * stock else f"**{stock / ours:.2f}x**"
    return f"{stock:.2f} s to {ours:.2f} s: {gain} {marks[times['gpu']]}".rstrip()


def table(results: dict[str, Any]) -> str:
    """A pair of times has one GPU. If the pairs have several, daggers say which."""
    gpus = sorted({row[machine]["gpu"] for row in results.values() for machine in COLUMNS if machine in row})
    marks = {gpu: "†" * number for number, gpu in enumerate(gpus)}
    rows = [["Official template", "Files", *COLUMNS.values()], ["---"] * 2 + ["---:"] * len(COLUMNS)]
    for row in results.values():
        rows.append([row["title"], row["files"], *(cell(row.get(machine), marks) for machine in COLUMNS)])
    others = "".join(f" {marks[gpu]} marks an {gpu}." for gpu in gpus[1:])
    caption = f"From Run to the saved result, without Octavo and with it, on an {gpus[0]}.{others}"
    return "\n".join([caption, "", *(f"| {' | '.join(row)} |" for row in rows)])


def pages() -> dict[Path, str]:
    results = json.loads((ROOT / "benchmarks" / "results" / "workflows.json").read_bytes())
    return {ROOT / "README.md": refreshed(ROOT / "README.md", BEGIN, table(results))}


if __name__ == "__main__":
    write_or_check(__doc__, pages)
