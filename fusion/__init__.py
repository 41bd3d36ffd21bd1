"""Fusing a transformer block without knowing its family: record it, rewrite the recording, and replay that.

1. `trace` runs the block's own Python on stand-ins that hold no data, and gets a `graph`.
2. `passes` move the graph's operators onto our kernels.
3. `run` replays the resulting steps as a plan, and `check` compares each distinct plan once with the block itself.

`dump` prints a graph, its plan, and why each match failed. A block that cannot be fused raises `graph.Unsupported` with
the reason, which the report shows. `fuser` ties these together and keeps the plans, and `verdicts` the checks' results.
What is particular to ComfyUI comes in through `host.Host`.
"""
