"""Whole official templates in real servers, from queue to saved result, with and without Accelerate every workflow.

    python benchmarks/workflows.py
    python benchmarks/workflows.py z_image --machines "12 GB free"

Each time is for a new prompt and seed, after a short run has loaded the models. It goes into results/workflows.json,
for scripts/build_readme_table.py. Wan needs 25 GB of disk, and 64 GB of RAM.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

from official_files import write_files  # noqa: E402
from official_graphs import TEMPLATES, Run  # noqa: E402
from small_gpu import leaving_free  # noqa: E402

from comfyui_octavo.cli.support.server import Prompt, Server, serve  # noqa: E402

HERE = Path(__file__).absolute().parent
RESULTS = HERE / "results" / "workflows.json"
WHOLE, SMALL, STAND_IN = MACHINES = ("whole GPU", "12 GB free", "stand-in")

_TEXT = "A lighthouse on a rocky shore at dusk, with warm light in its windows, a calm sea and a low bank of cloud"
_PAUSE = 4  # seconds, in which a user would look at the picture


@contextlib.contextmanager
def new_server(folder: Path, is_ours: bool, machine: str) -> Iterator[Server]:
    """Stock's has no Octavo."""
    (folder / "custom_nodes").mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "workflows_node.py", folder / "custom_nodes")
    env = {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}
    env |= {"STAND_IN": "1"} if machine == STAND_IN else {}
    flags = [] if is_ours else ["--disable-all-custom-nodes", "--whitelist-custom-nodes", "workflows_node.py"]
    with serve(folder, flags, env) as server:
        yield server


def on_cudnn(prompt: Prompt) -> Prompt:
    """With stock's quickest attention before each sampler."""
    for key, node in list(prompt.items()):
        if node["class_type"].startswith("KSampler"):
            prompt[f"{key}0000"] = {"class_type": "WithCudnn", "inputs": {"model": node["inputs"]["model"]}}
            node["inputs"]["model"] = [f"{key}0000", 0]
    return prompt


def seconds(server: Server, template: str, is_ours: bool, number: int, is_short: bool = False) -> float:
    """From queueing a prompt until its result is saved. Each `number` has a text of another length."""
    prompt = TEMPLATES[template].prompt(Run(_TEXT + ", in fine detail" * number, number, is_short))
    request = {"prompt": prompt if is_ours else on_cudnn(prompt), "extra_data": {"octavo": {"accelerate": is_ours}}}
    start, prompt_id = time.time(), server.json("/prompt", request)["prompt_id"]
    server.wait(prompt_id)
    entry = server.json(f"/history/{prompt_id}")[prompt_id]
    if is_ours != any(node["class_type"] == "OctavoAccelerate" for node in entry["prompt"][2].values()):
        raise SystemExit("The setting did not add its nodes where it should.")
    if "runs without Octavo" in server.log():
        raise SystemExit(f"One of Octavo's nodes failed.\n{server.log()}")
    return dict(entry["status"]["messages"])["execution_success"]["timestamp"] / 1000 - start


def measure(folder: Path, template: str, is_ours: bool, machine: str, runs: int) -> float:
    with new_server(folder, is_ours, machine) as server, contextlib.ExitStack() as held:
        if machine == SMALL:
            held.enter_context(leaving_free(12))
        seconds(server, template, is_ours, 0, is_short=True)
        times = []
        for number in range(1, runs + 1):
            time.sleep(_PAUSE)
            times.append(seconds(server, template, is_ours, number))
    return round(statistics.median(times), 2)


def record(template: str, machine: str, stock: float, ours: float) -> None:
    results = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    row = results.setdefault(template, {"title": TEMPLATES[template].title, "files": TEMPLATES[template].files})
    row[machine] = {"gpu": torch.cuda.get_device_name(), "stock": stock, "octavo": ours}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("templates", nargs="*", metavar="TEMPLATE", help=f"{', '.join(TEMPLATES)} (default: all)")
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=MACHINES)
    parser.add_argument("--runs", type=int, default=3, help="timed runs, of which the median counts (default: 3)")
    args = parser.parse_args()
    if unknown := set(args.templates) - TEMPLATES.keys():
        parser.error(f"no such template: {', '.join(unknown)}")
    for template in args.templates or TEMPLATES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_files(template, folder / "models")
            for machine in args.machines:
                stock = measure(folder, template, False, WHOLE if machine == STAND_IN else machine, args.runs)
                ours = measure(folder, template, True, machine, args.runs)
                print(f"{template}, {machine}: ComfyUI {stock} s, Octavo {ours} s, {stock / ours:.2f}x", flush=True)
                record(template, machine, stock, ours)


if __name__ == "__main__":
    main()
