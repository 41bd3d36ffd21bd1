"""Which layers to quantize, decided from names and shapes alone, so that a file and a model get one answer."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..errors import OctavoError, quoted, warn_once
from ..units import counted
from .blocks import stack_of
from .formats import AS_SAVED, Format, Int8, format_for

ACTIVATIONS = ("quantized", "float")
KEEP_FLOAT = "keep_float"
LEFT_IN_FLOAT = "left in float by whoever quantized the model"

_SMALLEST_SIDE = 128  # below it the scales eat into the saving, and the layer is too cheap to matter
_SIDE_STACK_SHARE = 1 / 8  # of the largest stack's weights; refiners and guidance networks come to 3-7%
_NOT_A_PROJECTION = re.compile(r"embed|(^|[._])(emb|router|relative_attention_bias)$")
# ComfyUI tells U-Nets, LTX, CogVideoX, Stable Cascade and Stable Audio by the width of these weights in the file.
_WIDTH_IS_READ = re.compile(
    r"(^|\.)(transformer_blocks\.0\.attn2\.to_k|blocks\.0\.norm1\.linear|down_blocks\.1\.0\.channelwise\.0"
    r"|transformer\.layers\.0\.(self_attn\.to_qkv|to_local_embed\.0))$"
)


@dataclass(frozen=True)
class Options:
    """What the user asked for."""

    precision: str = "int8"
    activations: str = "quantized"
    keep_float: str = ""  # glob patterns, separated by commas or white space

    def __post_init__(self) -> None:
        if self.precision != AS_SAVED:
            format_for(self.precision, 0)
        if self.activations not in ACTIVATIONS:
            raise OctavoError(f"Unknown activations {quoted(self.activations)}. Choose 'quantized' or 'float'.")

    @property
    def weight_only(self) -> bool:
        return self.activations == "float"

    @property
    def patterns(self) -> list[str]:
        return self.keep_float.replace(",", " ").split()


class Choice(NamedTuple):
    """What one layer becomes."""

    format: Format | None  # None: it is left as it is
    weight_only: bool = False
    reason: str = ""  # why it is left


def _matches(name: str, pattern: str) -> bool:
    """A pattern names a layer or anything that holds it, with or without the prefix that files and LoRAs use."""
    pattern = pattern.removeprefix("model.diffusion_model.").removeprefix("diffusion_model.").removesuffix(".weight")
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")


def why_not_packed(name: str, in_features: int, precision: str) -> str | None:
    """Why a layer gets int8 in place of a packed precision. None if it does not."""
    if not format_for(precision, 0).is_packed:
        return None
    if not format_for(precision, in_features).is_packed:
        return f"{precision} cannot pack a width of {in_features}"
    return f"{precision} would mislead ComfyUI's model detection" if _WIDTH_IS_READ.search(name) else None


def layer_format(name: str, in_features: int, precision: str) -> Format:
    """The format that a precision means for one layer."""
    if why_not_packed(name, in_features, precision):
        return Int8.rotated(in_features)
    return format_for(precision, in_features)


def plan_layers(shapes: Mapping[str, tuple[int, int]], options: Options) -> dict[str, Choice]:
    """A choice for each Linear, given its name inside the model and its (out_features, in_features).

    `as_saved` plans as int8 does: the caller keeps the stored format of the layers that have one.
    """
    stacks: Counter[str | None] = Counter()
    for name, (rows, columns) in shapes.items():
        stacks[stack_of(name)] += rows * columns
    largest = max((size for stack, size in stacks.items() if stack), default=0)
    patterns = options.patterns
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in shapes):
            example = quoted(max(shapes, key=lambda name: stack_of(name) is not None, default=""))
            warn_once(f"keep_float pattern {quoted(pattern)} matches no layer. Names look like {example}.")

    def choose(name: str, shape: tuple[int, int]) -> Choice:
        format = layer_format(name, shape[1], "int8" if options.precision == AS_SAVED else options.precision)
        stack = stack_of(name)
        if any(_matches(name, pattern) for pattern in patterns):
            return Choice(None, reason=KEEP_FLOAT)
        if stack is None or stacks[stack] < largest * _SIDE_STACK_SHARE:
            return Choice(None, reason="outside the repeated blocks")
        if _NOT_A_PROJECTION.search(name):
            return Choice(None, reason="an embedding or a router")
        if min(shape) < _SMALLEST_SIDE:
            return Choice(None, reason="too small to gain")
        if not format.fits(shape):
            return Choice(None, reason=f"{format.precision.upper()}'s padding would mislead ComfyUI's model detection")
        return Choice(format, options.weight_only)

    return {name: choose(name, shape) for name, shape in shapes.items()}


def leave_floats(
    plan: Mapping[str, Choice], quantized: Collection[str], asked: Collection[str] = (), calibrated: bool = False
) -> dict[str, Choice]:
    """Adjust the plan for a model that already has some `quantized` layers, so that the others stay in float.

    A publisher, a calibration or an earlier `keep_float` left them so on purpose. Only those that a recipe has `asked`
    for are quantized. A `calibrated` model is as its user wants it, and gets no warning.
    """
    planned = {name for name, choice in plan.items() if choice.format or choice.reason == KEEP_FLOAT}
    if planned.isdisjoint(quantized):
        return dict(plan)
    left = [name for name, choice in plan.items() if choice.format and name not in quantized and name not in asked]
    if left and not calibrated:
        warn_once(
            f"{counted(len(left), 'layer')}, such as {quoted(left[0])}, will stay in float, as when this model was "
            "first quantized. To quantize every layer, start from the float model."
        )
    return {**plan, **dict.fromkeys(left, Choice(None, reason=LEFT_IN_FLOAT))}


def count_reasons(reasons: Iterable[str]) -> str:
    """Why layers were left, with the number of layers for each reason."""
    return ", ".join(f"{count} {reason}" for reason, count in Counter(reasons).items())
