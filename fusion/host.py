"""What fusion needs to know about the application whose models it runs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..quant.formats import Weight
from ..runtime.lora import Lora
from ..runtime.trial import Trial
from .graph import Attention

RecordAttention = Callable[[Callable[[], Attention], tuple, dict[str, Any]], Tensor]
"""Takes a function that describes the call, and the call's arguments. Returns a stand-in for the result."""


class Borrowed(NamedTuple):
    """A quantized Linear's tensors on the device that computes. They may be overwritten after `give_back`."""

    weight: Weight
    format_key: str  # the format as text, which is quicker to compare
    weight_only: bool
    bias: Tensor | None
    lora: Lora | None
    give_back: Callable[[], None]
    is_resident: bool  # until `give_back`, fetching other layers leaves it as it is
    trial: Trial | None = None  # if this call is to be judged, after which the trial says whether it is weight-only


class Host(Protocol):
    package: str
    """The top-level package of the models' code."""
    libraries: frozenset[str]
    """The other packages that a block may call, besides torch and the standard library."""
    forwards: tuple[str, ...]
    """The methods that a call of a layer goes through."""
    patch_lists: tuple[str, ...]
    """The attributes of a Linear on which `is_quantized` depends. Each is a list."""

    def is_linear(self, module: nn.Module) -> bool: ...

    def is_quantized(self, module: nn.Module) -> bool:
        """Whether it is a Linear whose weight our kernels can take."""

    def stored_weight(self, module: nn.Module) -> Weight | None:
        """A Linear's quantized weight, wherever it is kept; None if it has none of ours."""

    def borrow(self, module: nn.Module, like: Tensor) -> Borrowed:
        """Fetch a quantized Linear's tensors for an input of the device and dtype of `like`."""

    def keep(self, module: nn.Module, like: Tensor) -> Borrowed:
        """As `borrow`, but the tensors are the caller's to keep, and need not be given back."""

    def manages(self, module: nn.Module) -> bool:
        """Whether the application streams and patches the module's weight and bias."""

    def stand_in_attributes(self, fetched: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
        """Attributes that make a managed module's stand-in pass its weight and bias through `fetched`."""

    def fetch(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """A managed module's weight and bias, patched in `dtype` on `device` if need be, for the caller to keep."""

    def intercept(self, frame: FrameType, record: RecordAttention) -> None:
        """Sees each call into the application's code while recording. If it is attention, divert it to `record`."""

    def attend(self, call: Attention, qkv: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Repeat a recorded attention call. It may empty `qkv`, to free the tensors early."""

    def with_heads(
        self, call: Attention, qkv: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any], heads: int
    ) -> tuple[Sequence[Any], dict[str, Any]] | None:
        """An attention call's `args` and `kwargs` for only `heads` of its heads, or None if it must stay one call."""

    def without_side_effects(self, modules: Sequence[nn.Module], values: Sequence[Any]) -> AbstractContextManager[None]:
        """Inside, running a block with these modules and argument values calls no third party's code."""
