"""The work that kernels fuse around a Linear (prologue, epilogue, Q/K norm and RoPE), and constants they share."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .gguf_types import BLOCK_TYPES

E4M3 = torch.uint8
"""The dtype that carries e4m3 codes."""

CODE_MAX = {torch.int8: 127.0, E4M3: 448.0, torch.float16: 1024.0, torch.bfloat16: 1024.0, torch.float32: 1024.0}
"""The code that a row's largest value takes. 16-bit codes are scaled too, so that fp16 cannot overflow."""

SMALLEST_AMAX = 1e-30
"""The floor under a row's largest value: a zero row gets zero codes and a finite scale."""

RANK_STEP = 32
"""A LoRA's 16-bit factors are zero-padded to a multiple of this rank."""

INT8_RANK_STEP = 128
"""The same for int8 factors. Each so many ranks of a token's projection share a scale."""

NVFP4_BLOCK = 16
NVFP4_HEADER = 16
"""The bytes before the scales of NVFP4's blocks."""

MOST_OPERANDS = 5
"""The most tensors that the operations of one prologue may read, besides its input and its head."""

WIDEST_GEMV = 1 << 15
"""The most input features that the GEMV takes."""

NORMS = ("layer_norm", "rms_norm")


ScaleKind = Literal["tensor", "row", "mx", "nvfp4"]


class WeightScale(NamedTuple):
    """The scales of a weight [N, K]. Its codes are one to a byte: int8, e4m3 as uint8, or e5m2.

    - "tensor": one float32.
    - "row": float32 [N] or [N, 1].
    - "mx": swizzled E8M0 bytes, one for each 32 values.
    - "nvfp4": bytes. A header starts with a float32 for the tensor, and e4m3 [N, K / 16] follows. The codes are then
      4-bit floats, two to a byte, with the first in the high nibble.
    """

    values: Tensor
    kind: ScaleKind

    def width(self, codes: Tensor) -> int:
        """K."""
        return codes.shape[1] * (2 if self.kind == "nvfp4" else 1)


class StoredWeight(NamedTuple):
    """A weight [N, K] in the bytes that it is kept in, for the GEMV. Its values are codes times both kinds of scale."""

    layout: str
    """It is "plain" for a code to an element: int8, e4m3 as uint8, e5m2 or a 16-bit float. Otherwise it is "mx",
    "nvfp4", "w4a8", "w6a8", or the name of a GGUF type."""
    codes: Tensor  # [N or more, a row's elements or more]
    shape: tuple[int, int]
    scale: Tensor | None = None  # float32: one, or one a row
    block_scales: Tensor | None = None  # swizzled for "mx"; [N, blocks] for "nvfp4", "w4a8" and "w6a8"
    codebook: Tensor | None = None  # float32 [16], for "w4a8"
    rotation: int = 0  # the group that its rows are rotated in, as the input then has to be

    @classmethod
    def of(cls, codes: Tensor, scale: WeightScale) -> "StoredWeight":
        """From what the weight-only GEMM takes."""
        shape = (len(codes), scale.width(codes))
        if scale.kind == "nvfp4":
            blocks = scale.values[NVFP4_HEADER:].view(len(codes), -1)
            return cls("nvfp4", codes, shape, scale.values[:4].view(torch.float32), blocks)
        if scale.kind == "mx":
            return cls("mx", codes, shape, None, scale.values)
        return cls("plain", codes, shape, scale.values)

    @property
    def bits(self) -> int:
        """The width of a code."""
        if self.layout in BLOCK_TYPES:
            return BLOCK_TYPES[self.layout].bits
        return {"nvfp4": 4, "w4a8": 4, "w6a8": 6}.get(self.layout, 8 * self.codes.element_size())

    @property
    def is_float(self) -> bool:
        """Whether its codes are floats of 8 or 16 bits."""
        return self.layout in ("plain", "mx") and self.codes.dtype != torch.int8

    @property
    def fits_gemv(self) -> bool:
        """Whether its rows are whole runs of columns, in whole blocks and words, and short enough for registers."""
        if self.layout in BLOCK_TYPES:
            is_whole = self.shape[1] % BLOCK_TYPES[self.layout].values == 0
        else:
            is_whole = self.shape[1] % 16 == 0 and self.codes.stride(0) % 4 == 0
        return is_whole and self.shape[1] <= WIDEST_GEMV


class RowOp(NamedTuple):
    """One operation on each row of a matrix [M, K], done in float32.

    - "mul" and "add" take `operand` if there is one, and else the constant `value`.
    - "layer_norm" and "rms_norm" have no weights, and `value` is their epsilon.
    - "clamp" limits to +-`value`, and "finite" also turns NaN into 0.
    - The activations are "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" and "relu".
    """

    name: str
    value: float = 0.0
    operand: Tensor | None = None
    """[groups, K / n], with dense rows. Each value serves n adjacent columns. A single group serves every row."""
    period: int = 1
    """Row r takes group r // period: 1 for a whole matrix, or the tokens of a sample or of a frame."""
    through: tuple["RowOp", ...] = ()
    """Operations without operands that `operand` goes through first, as in `x * (1 + scale)`."""


class Prologue(NamedTuple):
    """Row operations fused before quantization: x [M, K] becomes `cat((head, ops(x)), dim=1)`.

    At most one of the operations is a norm. `head` is columns to put in front, and is not an attention head.
    """

    ops: tuple[RowOp, ...] = ()
    head: Tensor | None = None  # [M, any]

    def width(self, x: Tensor) -> int:
        """The number of columns in the result: x's and the head's."""
        return x.shape[1] + (0 if self.head is None else self.head.shape[1])


class Epilogue(NamedTuple):
    """Work fused after a GEMM: its result y [M, N] becomes `(y + bias + low @ up.T) * gate + residual`.

    Every part is optional. The result is stored in `out` if that is given. `low` and `up` are floats, or both int8
    with their scales.
    """

    bias: Tensor | None = None  # [N]
    low: Tensor | None = None  # [M, rank]: the input times a LoRA's down factor, from `project_down`
    up: Tensor | None = None  # [N, rank]: the LoRA's up factor
    gate: Tensor | None = None  # [N]
    out: Tensor | None = None  # [M, N], with any row stride
    residual: Tensor | None = None  # like `out`, and may be `out` itself
    low_scale: Tensor | None = None  # float32 [M, rank / INT8_RANK_STEP]
    up_scale: Tensor | None = None  # float32 [N], with no zero

    def rows(self, rows: slice) -> "Epilogue":
        """For some rows of the product."""
        by_row = {name: getattr(self, name) for name in ("low", "low_scale", "out", "residual")}
        return self._replace(**{name: part[rows] for name, part in by_row.items() if part is not None})

    def columns(self, columns: slice) -> "Epilogue":
        """For some columns of the product."""
        vectors = {name: getattr(self, name) for name in ("bias", "up", "up_scale", "gate")}
        matrices = {"out": self.out, "residual": self.residual}
        return self._replace(
            **{name: part[columns] for name, part in vectors.items() if part is not None},
            **{name: part[:, columns] for name, part in matrices.items() if part is not None},
        )


class HeadOps(NamedTuple):
    """What queries or keys [T, heads * dim] go through before attention: an RMS norm, a gain, then RoPE."""

    dim: int
    norm_width: int = 0  # 0 for no norm, `dim` for each head, or the whole row
    eps: float = 0.0
    gain: Tensor | None = None  # [dim] or [heads * dim]
    gain_offset: float = 0.0  # added to `gain`, as in `x * (1 + gain)`
    rope: Tensor | None = None  # [T, heads or 1, pairs, 2, 2]: matrices for a head's first 2 * pairs values
    split_half: bool = False  # pair i is values i and i + pairs, and not 2i and 2i + 1
    step: int = 0  # from head to head in the input, if q, k and v take turns there. It ends with its last head.


class KeyValueCache(NamedTuple):
    """The keys and values of the tokens so far, [key heads, capacity, dim] with dense last dimensions."""

    keys: Tensor
    values: Tensor
    position: Tensor  # int32 [2]: the new token's place in the cache, and its row of the RoPE matrices
    window: int = 0  # the most tokens that it attends to, itself among them; 0 for all


NO_PROLOGUE = Prologue()
NO_EPILOGUE = Epilogue()
