"""Blocks that call other nodes' code. `support.fusion` loads this file as one of ComfyUI's own modules."""

import torch
import torch.nn.functional as F
from comfy.ldm.future_blocks import HEADS, INSTRUCTIONS
from comfy.ldm.future_blocks import Block as FutureBlock
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules.attention import optimized_attention


class Block(FutureBlock):
    def patched(self, x, vec, rope, options, _):
        """Each patch gets a value and a copy of the options, as in Flux. A view of that value outlives them."""
        extra, gate = {**options, "own": [1, 2]}, self.c(vec)
        h = self.a(self.norm(x) * (1 + vec))
        first_half = h[..., :64]
        for patch in options["patches"]:
            h = patch(h, extra)
        if "scale" in options:
            h *= options["scale"]
        y = self.b(optimized_attention(h, h, self.norm(h), HEADS, transformer_options=options))
        x += y[:, : x.shape[1]] * gate
        return x + self.narrow(F.gelu(self.wide(self.norm(x)))), first_half + extra.get("shift", 0)

    def interpret(self, x, vec, rope, options, _):
        """As a future block's, but an instruction may also name a patch, which gets two values."""
        values = [x, self.a(x)]
        for name, first, second, cut in self.program:
            p, q = values[first % len(values)], values[second % len(values)]
            if name in INSTRUCTIONS:
                result = INSTRUCTIONS[name](self, p, q, vec, rope, cut)
            else:
                result = options["patches"][name](p, q[:, cut:])
            values.append(p if result.shape != x.shape else result)
        return values[-1], self.c(values[-2])

    def may_be_declined(self, x, vec, rope, options, _):
        h = self.norm(x) * vec
        changes = options["patch"](x)
        if changes is None:
            return self.a(h)
        return self.b(changes if isinstance(changes, torch.Tensor) else changes.get("x", x) * changes.get("by", 1))

    def reads_a_value_after(self, x, vec, rope, options, _):
        h = options["patch"](self.a(x))
        return self.b(h) * h.max().item()

    def reads_a_value_if_declined(self, x, vec, rope, options, _):
        h = options["patch"](self.a(x))
        return self.b(x * x.max().item() if h is None else h)

    def unpacks_five(self, x, vec, rope, options, _):
        first, _, _, _, last = options["patch"](self.a(x))
        return self.b(first + last)

    def scaled_if_declined(self, x, vec, rope, options, _):
        h = options["patch"](self.a(x))
        return self.b(self._scaled(x) if h is None else h)

    def _scaled(self, x):
        return x * getattr(self, "gain", 1.0)

    def attends_through(self, x, vec, rope, options, attend):
        return x + self.b(attend(self.a(self.norm(x))))

    def forward_first(self, x):
        return self.forward_inner(x) + x

    def forward_inner(self, x):
        return self.b(F.silu(self.a(x)))


class Cache:
    def __init__(self):
        self.blocks = {}

    def put(self, index, tensor):
        self.blocks[index] = tensor.to("cpu", copy=True)


def attention_for(index, prefix, cache=None):
    """As Qwen-Image 2.1 hands each block: it holds the block's number, and may fill a cache."""

    def attend(h):
        if cache is not None:
            cache.put(index, h)
        return optimized_attention(h, h[:, :prefix], h[:, :prefix], HEADS)

    return attend


class H3Block(h3.DiTBlock):
    """After 0.33, H3's block can be handed a function to call in place of its attention."""

    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None, attention=None):
        modulation = self.adaln_proj(t_emb)
        h = h3._mod_scale_shift(self.norm1(x), *modulation[:2], mod_segments)
        attended = (self.attn if attention is None else attention)(
            h, rope_freqs=rope_freqs, transformer_options=transformer_options
        )
        x = h3._mod_gate(x, modulation[2], attended, mod_segments)
        h = h3._mod_scale_shift(self.norm2(x), *modulation[3:5], mod_segments)
        return h3._mod_gate(x, modulation[5], self.mlp(h), mod_segments)
