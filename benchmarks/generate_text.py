"""Generate Text and CLIP Text Encode, with and without Accelerate Text Encoder, in real servers. Linux only.

    python benchmarks/generate_text.py qwen3_4b
    python benchmarks/generate_text.py gemma3_12b --formats nvfp4 --tokens 96
    python benchmarks/generate_text.py qwen3_4b --formats int8 --comfy-graphs    # ComfyUI 0.33 or later
    python benchmarks/generate_text.py qwen3_4b --formats int8 --evict 0.5

Stock and Octavo each have a server with default settings, and load the same file of random weights. The benchmark fails
if Octavo's text after a cancelled run is not what it was before. RAM is the server's, so it is a fair figure only for
the first format.
"""

import argparse
import contextlib
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

from generate_text_files import MODELS, write_model  # noqa: E402
from language_models import Agreement, summary  # noqa: E402
from servers import server_with  # noqa: E402

from comfyui_octavo.cli.support.server import Server  # noqa: E402
from comfyui_octavo.errors import OctavoError  # noqa: E402
from comfyui_octavo.runtime.accuracy import relative_error  # noqa: E402
from comfyui_octavo.units import decibels  # noqa: E402

FORMATS = ("nvfp4", "int8", "fp8", "bf16")
WORDS = "a red fox runs through deep snow at dusk".split()  # noqa: SIM905
_numbers = itertools.count()


def prompt_of(model: str, tokens: int) -> str:
    """About so many. A word is one of Qwen's tokens, and a letter one of the made-up Gemma's."""
    words = " ".join(itertools.islice(itertools.cycle(WORDS), tokens))
    return words if model.startswith("qwen") else words[:tokens]


class Side:
    """One server, and the nodes that come before each task."""

    def __init__(self, server: Server, nodes: list[str]) -> None:
        self.server, self.nodes, self.file = server, nodes, ""
        self.logits: list[torch.Tensor] = []  # of each greedy text

    def queue(self, task: str, **arguments: Any) -> str:
        chain: list[tuple[str, dict[str, Any]]]
        chain = [("CLIPLoader", {"clip_name": self.file, "type": "lumina2"}), *((kind, {}) for kind in self.nodes)]
        chain.append(("RunTextTask", {"task": task, "arguments": json.dumps(arguments), "number": next(_numbers)}))
        links = [{"clip": [str(index - 1), 0]} if index else {} for index in range(len(chain))]
        return self.server.queue({str(i): {"class_type": c, "inputs": s | links[i]} for i, (c, s) in enumerate(chain)})

    def run(self, task: str, **arguments: Any) -> dict[str, Any]:
        return json.loads(self.server.wait(self.queue(task, **arguments))[str(len(self.nodes) + 1)]["text"][0])

    def saved(self, name: str) -> Any:
        return torch.load(self.server.base / f"{name}.pt")

    def unload(self) -> None:
        """A busy server acts on this only after its next prompt, which must not be the next file's first."""
        self.server.read("/free", {"unload_models": True, "free_memory": True})
        self.server.run({"0": {"class_type": "DoNothing", "inputs": {}}})


@contextlib.contextmanager
def two_sides(folder: Path) -> Iterator[list[Side]]:
    """Stock's and Octavo's, which read the files in `folder / "files"`."""
    (folder / "files").mkdir(exist_ok=True)
    (folder / "paths.yaml").write_text(json.dumps({"files": {"text_encoders": str(folder / "files")}}), "utf-8")
    flags = ["--extra-model-paths-config", str(folder / "paths.yaml")]

    def start(name: str, nodes: list[str]) -> Side:
        server = server_with("generate_text_node.py", folder / name, has_octavo=bool(nodes), flags=flags)
        return Side(servers.enter_context(server), nodes)

    with contextlib.ExitStack() as servers, ThreadPoolExecutor() as pool:
        yield list(pool.map(start, ("stock", "octavo"), ([], ["OctavoAccelerateCLIP"])))


def copy_bandwidth() -> float:
    """Bytes a second that a plain copy reads and writes."""
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    target, (start, end) = source.clone(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(10):
        target.copy_(source)
    end.record()
    end.synchronize()
    return 20 * source.nbytes / (start.elapsed_time(end) / 1e3)


def seconds_to_cancel(side: Side, prompt: str) -> float:
    queued = side.queue("generate", prompt=prompt, tokens=4000)
    time.sleep(0.5)
    start = time.perf_counter()
    side.server.read("/interrupt", {})
    with contextlib.suppress(OctavoError):
        side.server.wait(queued)
        raise SystemExit("Cancel did not stop the run.")
    return time.perf_counter() - start


def measure(side: Side, args: argparse.Namespace) -> dict[str, Any]:
    prompt, others = prompt_of(args.model, 192), [prompt_of(args.model, 3 + 7 * n) for n in range(args.prompts)]
    figures: dict[str, Any] = {"RAM before GB": psutil.Process(side.server.process.pid).memory_info().rss / 1e9}
    if args.encode:
        lengths = [prompt_of(args.model, count) for count in range(187, 196)]  # a user's prompts differ too
        side.run("encode", prompts=lengths[:2])
        figures |= side.run("encode", prompts=lengths[2:])
    figures["first run s"] = side.run("generate", prompt=prompt, tokens=8)["s"]
    figures |= side.run("generate", prompt=prompt, tokens=args.tokens, evict=args.evict)
    if "OctavoAccelerateCLIP" in side.nodes and not args.evict:
        figures["cancel s"] = seconds_to_cancel(side, others[0])
        if side.run("generate", prompt=prompt, tokens=args.tokens)["text"] != figures["text"]:
            raise SystemExit("The text after a cancelled run differs.")
    side.logits = []
    for other in others:
        side.run("greedy", prompt=other, tokens=12)
        side.logits.append(side.saved("logits"))
    side.unload()
    return {name: value for name, value in figures.items() if name != "text"}


def compare(sides: list[Side], path: Path, size: int, bandwidth: float, args: argparse.Namespace) -> None:
    """`size` is the bytes that a token reads."""
    print(f"{path.stem}: a token reads {size / 1e9:.2f} GB", flush=True)
    results = []
    for title, side in zip(("stock", "Octavo"), sides, strict=True):
        side.file = path.name
        figures = measure(side, args)
        results.append(figures | {"share of bandwidth": size / (figures["token ms"] / 1e3) / bandwidth})
        print(f"  {title:<7}", ", ".join(f"{name} {value:.2f}" for name, value in results[-1].items()), flush=True)
    (stock, ours), agreements = results, map(Agreement.of, sides[1].logits, sides[0].logits)
    print(f"  Generate Text {ours['tokens/s'] / stock['tokens/s']:.2f}x: {summary(list(agreements))}", flush=True)
    if args.encode:
        snr = decibels(relative_error(sides[1].saved("conditioning"), sides[0].saved("conditioning")))
        print(f"  CLIP Text Encode {stock['encode ms'] / ours['encode ms']:.2f}x: {snr:.1f} dB", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", type=int, default=256, help="to generate (default: 256)")
    parser.add_argument("--prompts", type=int, default=10, help="whose greedy texts are compared (default: 10)")
    parser.add_argument("--no-encode", dest="encode", action="store_false", help="leave out CLIP Text Encode")
    parser.add_argument("--evict", type=float, default=0, help="the share of the weights to stream (default: none)")
    parser.add_argument("--comfy-graphs", action="store_true", help="switch on ComfyUI's CUDA graphs, on both sides")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch, two_sides(Path(scratch)) as sides:
        bandwidth = copy_bandwidth()
        print(f"a plain copy moves {bandwidth / 1e9:.0f} GB/s")
        for side in sides if args.comfy_graphs else ():
            side.nodes.insert(0, "WithComfyGraphs")
        for kind in args.formats:
            path = Path(scratch, "files", f"{args.model}_{kind}.safetensors")
            size = write_model(path, args.model, kind)
            torch.cuda.empty_cache()
            compare(sides, path, size, bandwidth, args)
            path.unlink()


if __name__ == "__main__":
    main()
