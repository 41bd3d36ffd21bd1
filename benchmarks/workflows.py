"""Whole official templates in real servers, from queue to saved result, with and without Accelerate every workflow.

    python benchmarks/workflows.py
    python benchmarks/workflows.py z_image --machines "12 GB free"

Each time is for a new prompt and seed, after a short run has loaded the models. It goes into results/workflows.json,
for scripts/build_readme_table.py. Wan needs 25 GB of disk, and 64 GB of RAM.
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

from official_files import write_files  # noqa: E402
from official_graphs import TEMPLATES, Run  # noqa: E402
from servers import leaving_free, server_with  # noqa: E402

from comfyui_octavo.cli.benchmarks.stand_in import is_hopper  # noqa: E402
from comfyui_octavo.cli.support.server import Prompt, Server  # noqa: E402

RESULTS = Path(__file__).absolute().parent / "results" / "workflows.json"
WHOLE, SMALL, STAND_IN = MACHINES = ("whole GPU", "12 GB free", "stand-in")

_TEXT = "A lighthouse on a rocky shore at dusk, with warm light in its windows, a calm sea and a low bank of cloud"
_COLLECTION_INTERVAL = 10  # seconds. ComfyUI collects garbage this long after it last did, if it is idle.
_COLLECTION_TIME = 4  # seconds, with room to spare


class Timing(NamedTuple):
    seconds: float  # from queueing a prompt until its result is saved
    stages: dict[str, float]  # as the card after a run has them. Stock's server has no Octavo to time its own.


def on_cudnn(prompt: Prompt) -> Prompt:
    """With stock's quickest attention before each sampler."""
    for key, node in list(prompt.items()):
        if node["class_type"].startswith("KSampler"):
            prompt[f"{key}0000"] = {"class_type": "WithCudnn", "inputs": {"model": node["inputs"]["model"]}}
            node["inputs"]["model"] = [f"{key}0000", 0]
    return prompt


def run(server: Server, template: str, is_ours: bool, number: int, is_short: bool = False) -> Timing:
    """Each `number` has a text of another length."""
    prompt = TEMPLATES[template].prompt(Run(_TEXT + ", in fine detail" * number, number, is_short))
    request = {"prompt": prompt if is_ours else on_cudnn(prompt), "extra_data": {"octavo": {"accelerate": is_ours}}}
    start, prompt_id = time.time(), server.json("/prompt", request)["prompt_id"]
    server.wait(prompt_id)
    entry = server.json(f"/history/{prompt_id}")[prompt_id]
    if is_ours != any(node["class_type"] == "OctavoAccelerate" for node in entry["prompt"][2].values()):
        raise SystemExit("The setting did not add its nodes where it should.")
    if "runs without Octavo" in server.log():
        raise SystemExit(f"One of Octavo's nodes failed.\n{server.log()}")
    end = dict(entry["status"]["messages"])["execution_success"]["timestamp"] / 1000
    stages = server.json("/octavo/summary", {"prompt_id": prompt_id})["stages"] if is_ours else []
    return Timing(end - start, {stage["name"]: stage["seconds"] for stage in stages})


def pause_after(last: Timing) -> None:
    """Until ComfyUI has collected that run's garbage, as it does while a user looks at the picture."""
    time.sleep(max(0, _COLLECTION_INTERVAL - last.seconds) + _COLLECTION_TIME)


def measure(folder: Path, template: str, is_ours: bool, machine: str, runs: int) -> Timing:
    """The medians of some runs in a new server."""
    env = {"STAND_IN": "1"} if machine == STAND_IN else {}
    room = leaving_free(12) if machine == SMALL else contextlib.nullcontext()
    with server_with("workflows_node.py", folder, is_ours, env=env) as server, room:
        last = run(server, template, is_ours, 0, is_short=True)
        timings = []
        for number in range(1, runs + 1):
            pause_after(last)
            last = run(server, template, is_ours, number)
            timings.append(last)
    return Timing(
        round(median(timing.seconds for timing in timings), 2),
        {name: round(median(timing.stages.get(name, 0) for timing in timings), 2) for name in timings[-1].stages},
    )


def record(template: str, machine: str, stock: Timing, ours: Timing, runs: int) -> None:
    results = json.loads(RESULTS.read_bytes())
    row = results.setdefault(template, {"title": TEMPLATES[template].title, "files": TEMPLATES[template].files})
    times = {"stock": stock.seconds, "octavo": ours.seconds, "stages": ours.stages}
    row[machine] = {"gpu": torch.cuda.get_device_name(), "runs": runs} | times
    RESULTS.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def compare(template: str, machines: Sequence[str], runs: int) -> None:
    """One server runs at a time, and each pair of times is saved as soon as it is known."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, stock_timings = Path(scratch), {}
        write_files(template, folder / "models")
        for machine in machines:
            stock_machine = WHOLE if machine == STAND_IN else machine
            if stock_machine not in stock_timings:
                stock_timings[stock_machine] = measure(folder, template, False, stock_machine, runs)
            stock, ours = stock_timings[stock_machine], measure(folder, template, True, machine, runs)
            record(template, machine, stock, ours, runs)
            times = f"ComfyUI {stock.seconds} s, Octavo {ours.seconds} s, {stock.seconds / ours.seconds:.2f}x"
            print(f"{template}, {machine}: {times} {ours.stages}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("templates", nargs="*", metavar="TEMPLATE", help=f"{', '.join(TEMPLATES)} (default: all)")
    parser.add_argument("--machines", nargs="+", choices=MACHINES, help="default: all that this GPU can be")
    parser.add_argument("--runs", type=int, default=3, help="timed runs, of which the median counts (default: 3)")
    args = parser.parse_args()
    if unknown := set(args.templates) - TEMPLATES.keys():
        parser.error(f"no such template: {', '.join(unknown)}")
    if args.runs < 1:
        parser.error("--runs must be 1 or more")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    possible = MACHINES if is_hopper() else (WHOLE, SMALL)
    if not set(args.machines or ()) <= set(possible):
        parser.error("the stand-in needs a Hopper GPU, such as an H100")
    for template in args.templates or TEMPLATES:
        compare(template, args.machines or possible, args.runs)


if __name__ == "__main__":
    main()
