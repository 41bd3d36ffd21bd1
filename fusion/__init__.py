"""Fusing a transformer block without knowing its family: record it, rewrite the recording, and replay that.

1. `record` runs the block's own Python on stand-ins that hold no data (`arguments`, `shadow`), and gets a `graph`.
2. `rewrite` moves the graph onto our kernels. It asks `patterns` what feeds each Linear, attention call and residual;
   `patterns` follows rows back through views and in-place writes with `dataflow`, and knows operators by `semantics`.
3. A `plan` replays the resulting `steps`, and `check` compares each distinct plan once with the block itself.

A block that cannot be fused raises `graph.Unsupported` with the reason, which the report shows.
`fuser` ties these together and keeps the caches. What is particular to ComfyUI comes in through `host.Host`.
"""
