"""Blocks of families that do not exist yet. `support.fusion` loads this file as one of ComfyUI's own modules."""

import comfy.ops
import comfy.quant_ops
import torch
import torch.nn.functional as F
from comfy.ldm.modules.attention import optimized_attention
from torch import nn

WIDTH, HEADS = 128, 2
KEPT = []


class Block(nn.Module):
    """Runs the method that `kind` names."""

    def __init__(self, kind, program=()):
        super().__init__()
        self.kind, self.program, self.calls = kind, program, 0
        self.a, self.b, self.c = (comfy.ops.manual_cast.Linear(WIDTH, WIDTH) for _ in range(3))
        self.wide = comfy.ops.manual_cast.Linear(WIDTH, 2 * WIDTH)
        self.narrow = comfy.ops.manual_cast.Linear(2 * WIDTH, WIDTH)
        self.norm = comfy.ops.manual_cast.LayerNorm(WIDTH)
        self.head_norm = comfy.ops.manual_cast.RMSNorm(WIDTH // HEADS, eps=1e-6)

    def forward(self, x, vec, rope, options, extra=None):
        return getattr(self, self.kind)(x, vec, rope, options, extra)

    # What is fused

    def post_norm(self, x, vec, *_):
        return self.b(self.norm(x + self.a(x)))

    def geglu(self, x, vec, *_):
        hidden, gate = self.wide(x).chunk(2, -1)
        return x + self.a(hidden * F.gelu(gate)) * vec

    def joined(self, x, vec, *_):
        return self.narrow(torch.cat((self.a(x), F.relu(self.b(x)) / 3), -1))

    def redone_prefix(self, x, vec, *_):
        """Qwen-Image 2.1's way with its two segments."""
        h = comfy.quant_ops.ck.adaln(x, vec, vec * 0, 1e-6)
        h[:, :5] = comfy.quant_ops.ck.adaln(x[:, :5], -vec, vec * 0, 1e-6)
        y = self.b(self.a(h))
        x[:, 5:].addcmul_(y[:, 5:], vec)
        x[:, :5].addcmul_(y[:, :5], vec.tanh())
        return x

    def by_frame(self, x, vec, *_):
        frames = (vec * torch.arange(4, device=x.device)[:, None]).repeat_interleave(x.shape[1] // 4, 1)
        return torch.addcmul(x, self.a(F.rms_norm(x, (WIDTH,)) * (1 + frames)), frames)

    def gated_norm(self, x, vec, *_):
        fused = getattr(comfy.quant_ops.ck, "rms_gated_residual", None)
        y, weight = self.a(x), vec[0, 0]
        return fused(y, weight, x, vec, 1e-5) if fused else x + vec * F.rms_norm(y, (WIDTH,), weight, 1e-5)

    def siblings(self, x, vec, *_):
        h = F.silu(x) * vec
        return self.a(h), self.b(h), self.c(h)

    def closure(self, x, vec, rope, options, attend):
        q, k, v = (layer(x).unflatten(2, (HEADS, -1)) for layer in (self.a, self.b, self.c))
        q, k = comfy.quant_ops.ck.apply_rope(self.head_norm(q), self.head_norm(k), rope)
        return attend(q, k, v)

    def grouped(self, x, vec, rope, options, _):
        q, kv = self.wide(x).unflatten(2, (4, -1)).transpose(1, 2), self.a(x).unflatten(2, (2, -1)).transpose(1, 2)
        k, v = (t.repeat_interleave(2, 1) for t in (self.head_norm(kv), kv))
        return optimized_attention(q, k, v, 4, skip_reshape=True)

    def interleaved(self, x, vec, rope, options, _, change=lambda q: None):
        q, k = self.wide(x).unflatten(2, (HEADS, -1)).chunk(2, -1)
        v, q, k = k, self.head_norm(q), self.head_norm(k)
        turned = comfy.quant_ops.ck.apply_rope_split_half(q[..., :48], k[..., :48], rope[:, :, :, :24])
        change(q)
        q[..., :48], k[..., :48] = turned
        return optimized_attention(*(t.transpose(1, 2) for t in (q, k, v)), HEADS, skip_reshape=True)

    # What must not be fused carelessly

    def changed_while_rotated(self, *args):
        return self.interleaved(*args, change=lambda q: q[..., 48:].mul_(3))

    def shifted(self, x, vec, *_):
        x[:, 1:] += x[:, :-1].clone() * vec
        return x

    def overwritten(self, x, vec, *_):
        h = F.silu(x) * vec
        x.mul_(3)
        return self.a(h) + x

    def used_twice(self, x, vec, *_):
        y = self.a(x)
        return x + y * vec, y.sum(-1)

    def norm_of_a_part(self, x, vec, *_):
        return self.a(F.rms_norm(self.wide(x), (2 * WIDTH,))[..., :WIDTH]) + self.b(
            self.head_norm(x.unflatten(2, (HEADS, -1))).flatten(2)
        )

    def other_heads(self, x, *_):
        y = self.a(x)
        q, k, v = F.layer_norm(y, (WIDTH,)), y.softmax(-1), F.rms_norm(y.unflatten(2, (-1, 8)), (8,)).flatten(2)
        return optimized_attention(q, k, v, HEADS)

    def complex_rope(self, x, vec, *_):
        turned = torch.view_as_complex(self.a(x).unflatten(2, (-1, 2))) * torch.polar(vec, vec)[..., ::2]
        return self.b(torch.view_as_real(turned).flatten(2) * vec)

    def transposed(self, x, vec, *_):
        return self.a((x * vec).mT.contiguous().mT.flip(1) + 1)

    def ragged(self, x, vec, *_):
        """As in the shifted scores of ACE-Step's lyrics, each group of rows starts at a place of its own."""
        return F.silu(x.unflatten(1, (4, -1))[:, :, 1:]) * 3

    def by_number(self, x, vec, rope, options, _):
        return self.a(x) * 2 if options["block_index"] in {1} else self.a(x)

    def by_table(self, x, vec, rope, options, _):
        table = options["table"]
        return self.a(x) * 2 if options["block_index"] in table else self.a(x)

    def by_attribute(self, x, *_):
        return self.a(x) * self.calls

    # What a replay cannot repeat

    def reads_a_value(self, x, *_):
        return self.a(x) if x.sum() > 0 else self.b(x)

    def reads_a_list(self, x, vec, *_):
        return self.a(x) * vec.tolist()[0][0][0]

    def catches_the_error(self, x, *_):
        try:
            return self.a(x) * x.max().item()
        except Exception:
            return self.a(x)

    def counts(self, x, *_):
        self.calls += 1
        return self.a(x) * self.calls

    def caches(self, x, vec, rope, options, _):
        options["cache"] = self.a(x)
        return self.b(options["cache"])

    def keeps(self, x, *_):
        KEPT.append(self.a(x))
        return self.b(x)

    def draws(self, x, *_):
        return self.a(x + torch.randn_like(x))

    def calls_a_patch(self, x, vec, rope, options, _):
        return options["patch"](self.a(x))

    def reads_the_weight(self, x, *_):
        return F.linear(x, self.a.weight)

    def interpret(self, x, vec, rope, options, _):
        """Each instruction makes a value from two earlier ones, or changes one in place."""
        values = [x, self.a(x)]
        for name, first, second, cut in self.program:
            p, q = values[first % len(values)], values[second % len(values)]
            result = INSTRUCTIONS[name](self, p, q, vec, rope, cut)
            values.append(p if result.shape != x.shape else result)
        return values[-1], self.c(values[-2])


def _attention(block, p, q, vec, rope, cut):
    heads = comfy.quant_ops.ck.apply_rope1(block.head_norm(p.unflatten(2, (HEADS, -1))), rope)
    return optimized_attention(heads.flatten(2), q.clone(), torch.cat((p[:, :cut], q[:, cut:]), 1), HEADS)


INSTRUCTIONS = {
    "linear": lambda block, p, q, vec, rope, cut: block.b(p),
    "residual": lambda block, p, q, vec, rope, cut: q + block.a(p) * vec,
    "residual in place": lambda block, p, q, vec, rope, cut: q.add_(block.b(p)),
    "residual of a segment": lambda block, p, q, vec, rope, cut: q[:, cut:].addcmul_(block.a(p)[:, cut:], vec),
    "norm": lambda block, p, q, vec, rope, cut: block.norm(p),
    "rms": lambda block, p, q, vec, rope, cut: F.rms_norm(p, (WIDTH,), eps=1e-6),
    "modulate": lambda block, p, q, vec, rope, cut: torch.addcmul(vec, p, 1 + vec),
    "modulate a segment": lambda block, p, q, vec, rope, cut: p[:, :cut].mul_(1 + vec).add_(vec),
    "scale some columns": lambda block, p, q, vec, rope, cut: p[..., cut:].mul_(0.5),
    "gate": lambda block, p, q, vec, rope, cut: F.silu(p).mul_(q.sigmoid()),
    "add": lambda block, p, q, vec, rope, cut: p + q,
    "tanh in place": lambda block, p, q, vec, rope, cut: p.tanh_(),
    "copy a segment": lambda block, p, q, vec, rope, cut: p[:, :cut].copy_(q[:, -cut:].clone()),
    "join tokens": lambda block, p, q, vec, rope, cut: torch.cat((p[:, cut:], q[:, :cut] * vec), 1),
    "join channels": lambda block, p, q, vec, rope, cut: block.narrow(torch.cat((p, F.gelu(q)), 2)),
    "half of a wide one": lambda block, p, q, vec, rope, cut: block.wide(p)[..., cut : cut + WIDTH],
    "attention": _attention,
}


def attention_with_prefix(prefix, options):
    def attend(q, k, v):
        keys, values = (torch.cat((prefix, t), 1).flatten(2) for t in (k, v))
        return optimized_attention(q.flatten(2), keys, values, HEADS, transformer_options=options)

    return attend
