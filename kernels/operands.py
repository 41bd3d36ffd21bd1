"""What a kernel may do on the way into a Linear, and on the way out."""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.uint8
"""The dtype that carries e4m3 codes."""

CODE_MAX = {torch.int8: 127.0, E4M3: 448.0, torch.float16: 1024.0, torch.bfloat16: 1024.0, torch.float32: 1024.0}
"""The code that a row's largest value takes. 16-bit codes are scaled too, so that fp16 cannot overflow."""

SMALLEST_AMAX = 1e-30
"""The floor under a row's largest value: a zero row gets zero codes and a finite scale."""

RANK_STEP = 32
"""A low-rank branch is padded to a multiple of this rank."""


class Prologue(NamedTuple):
    """Turns x into `cat(head, act(norm(x) * (gain_offset + gain) + shift) * up)`. Every part is optional."""

    norm: str | None = None  # "layer" or "rms"
    eps: float = 0.0
    gain: Tensor | None = None  # [K]
    gain_offset: float = 0.0
    shift: Tensor | None = None  # [K]
    act: str | None = None  # "gelu_tanh" or "silu"
    up: Tensor | None = None  # shaped like x
    head: Tensor | None = None  # [M, any]


class Epilogue(NamedTuple):
    """Turns a product y into `(y + bias + low @ up.T) * gate`, stored in `out` or added to it."""

    bias: Tensor | None = None  # [N]
    low: Tensor | None = None  # [M, rank]
    up: Tensor | None = None  # [N, rank]
    gate: Tensor | None = None  # [N]
    out: Tensor | None = None  # [M, N], with any row stride
    accumulate: bool = False


NO_PROLOGUE = Prologue()
NO_EPILOGUE = Epilogue()
