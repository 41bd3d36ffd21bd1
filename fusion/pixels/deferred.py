"""Tensors whose values have not been computed yet, and computing them."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...runtime import conv
from .frames import Buffer, Frame, Memory
from .recipe import PLAIN, Recipe

Lazy = TypeVar("Lazy", bound="Promise")


class Slot:
    """One frame of a deferred tensor. Its views have the same slots, so they see an in-place operator."""

    __slots__ = ("__weakref__", "frame", "recipe")

    def __init__(self, frame: Frame, recipe: Recipe = PLAIN) -> None:
        self.frame, self.recipe = frame, recipe


def copies(slots: Sequence[Slot]) -> list[Slot]:
    return [Slot(slot.frame, slot.recipe) for slot in slots]


class Run(NamedTuple):
    """Adjacent slots that one pixel pass can compute."""

    start: int
    x: Tensor
    recipe: Recipe
    buffer: Buffer


def _continues(before: Slot, slot: Slot) -> bool:
    last, frame = before.frame, slot.frame
    return slot.recipe is before.recipe and frame.buffer is last.buffer and frame.index == last.index + 1


def spans(*lists: Sequence[Slot]) -> Iterator[tuple[int, int]]:
    """The start and stop of each range that is one run in all of these lists."""
    count = len(lists[0])
    breaks = {index for slots in lists for index in range(1, count) if not _continues(slots[index - 1], slots[index])}
    return itertools.pairwise((0, *sorted(breaks), count))


def run_of(slots: Sequence[Slot], start: int, stop: int) -> Run:
    frame = slots[start].frame
    return Run(start, frames_of(frame.buffer.tensor, frame.index, stop - start), slots[start].recipe, frame.buffer)


def runs(slots: Sequence[Slot]) -> list[Run]:
    return [run_of(slots, start, stop) for start, stop in spans(slots)]


def frames_of(picture: Any, start: int, count: int) -> Any:
    return picture if count == picture.shape[2] else picture.narrow(2, start, count)


def video_shape(shape: Sequence[int], frames: int) -> tuple[int, ...]:
    return shape[0], shape[1], frames, shape[-2], shape[-1]


class Promise(Tensor):
    """A tensor without data. Any operator that has no rule gets `value()` in its place."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls: type[Lazy], other: Tensor, shape: Sequence[int]) -> Lazy:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=other.dtype, device=other.device)

    def value(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For one that has left the call, as another node's hook may keep it."""
        args, kwargs = tree_map_only(Promise, lambda promise: promise.value(), (args, kwargs or {}))
        return func(*args, **kwargs)


class Picture:
    """What a deferred tensor and its views have in common. Once it has a `tensor`, they are views of that."""

    __slots__ = ("__weakref__", "first", "slots", "tensor", "work")

    def __init__(self, work: "Work", slots: list[Slot]) -> None:
        self.work, self.slots = work, list(map(weakref.ref, slots))
        self.tensor: Tensor | None = None
        self.first = 0  # the slot at which `tensor` starts


class Deferred(Promise):
    """A picture, [B, C, H, W] or [B, C, T, H, W], as frames in memory and what is still to be done to each."""

    picture: Picture
    start: int  # among the picture's slots
    slots: list[Slot]

    def value(self) -> Tensor:
        picture = self.picture
        tensor = picture.work.place(self) if picture.tensor is None else picture.tensor
        tensor = tensor.narrow(2, self.start - picture.first, len(self.slots))
        return tensor if self.ndim == 5 else tensor.squeeze(2)

    def frames(self, start: int, stop: int) -> "Deferred":
        """A view of at least one frame."""
        view = Deferred.like(self, video_shape(self.shape, stop - start))
        view.picture, view.start, view.slots = self.picture, self.start + start, self.slots[start:stop]
        return view


def is_pending(x: object) -> bool:
    return type(x) is Deferred and x.picture.tensor is None


class Work:
    """One call's deferred tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.memory = device, Memory()
        self.int8_filter: Callable[[Tensor], conv.Int8Filter | None] = lambda weight: None
        self.counts: Counter[str] = Counter()
        self.left_to_torch: Counter[str] = Counter()
        """The operators that had no rule for a deferred tensor, and so made it be computed."""
        self.convolved = self.transposed = 0
        """Values in the convolutions' inputs, and in the pictures that came with their channels first."""

    def launch(self, kernel: Callable[..., Any], *args: Any) -> Any:
        """Every call that may run one of our kernels goes through here."""
        return kernel(*args)

    def is_picture(self, x: object) -> bool:
        if type(x) is Tensor:
            return x.ndim in (4, 5) and x.is_floating_point() and x.device == self.device and x.numel() > 0
        return type(x) is Deferred

    def defer(self, like: Tensor, shape: Sequence[int], slots: list[Slot]) -> Deferred:
        """A new tensor of the dtype of `like`. No other may have these slots."""
        x = Deferred.like(like, shape)
        x.picture, x.start, x.slots = Picture(self, slots), 0, slots
        return x

    def slots(self, x: Any) -> list[Slot]:
        """A picture's own slots, or new ones if it is in memory."""
        if is_pending(x):
            return x.slots
        x = x.value() if type(x) is Deferred else x
        if x.stride(1) != 1:
            self.transposed += x.numel()
        return [Slot(frame) for frame in self.memory.borrow(x.detach() if x.ndim == 5 else x.unsqueeze(2))]

    def snapshot(self, x: Tensor) -> list[Slot]:
        """Slots that no later operator on `x` changes."""
        return copies(self.slots(x))

    def fill(self, out: Any, parts: list[Run]) -> Any:
        """Compute runs into floats or int8, and return those."""
        for start, x, recipe, _ in parts:
            self.launch(conv.pixel_pass, x, recipe.ops, frames_of(out, start, x.shape[2]), recipe.border)
        self.counts["pixel passes"] += len(parts)
        return out

    def empty(self, like: Tensor, frames: int) -> Tensor:
        return conv.empty_pixels(video_shape(like.shape, frames), like.dtype, self.device)

    def point(self, slots: list[Slot], tensor: Tensor) -> None:
        """Make slots stand for a new tensor's frames."""
        for slot, frame in zip(slots, self.memory.own(tensor), strict=True):
            slot.frame, slot.recipe = frame, PLAIN

    def settle(self, x: Tensor, slots: list[Slot]) -> None:
        """Compute the slots of `x`, which leaves room in their recipes."""
        self.point(slots, self.fill(self.empty(x, len(slots)), runs(slots)))

    def place(self, x: Deferred) -> Tensor:
        """Compute all that is alive of a picture, into memory that the network may then read and write."""
        picture = x.picture
        alive = {index: slot for index, ref in enumerate(picture.slots) if (slot := ref()) is not None}
        first, last = min(alive), max(alive)
        parts = runs([alive.get(index, alive[first]) for index in range(first, last + 1)])  # any frame fills a gap
        if len(parts) == 1 and parts[0].recipe is PLAIN and not parts[0].buffer.is_shared:
            tensor = parts[0].x
            self.memory.share(parts[0].buffer)
        else:
            tensor = self.fill(self.empty(x, last + 1 - first), parts)
        picture.tensor, picture.first = tensor, first
        for slot in alive.values():
            del slot.frame, slot.recipe
        return tensor

    def apply(
        self, x: Any, change: Callable[[Recipe], Recipe | None], in_place: bool = False, shape: Sequence[int] = ()
    ) -> Deferred:
        """Defer one more operator, whose result has this shape or that of `x`. In place, `x` must be pending."""
        slots = self.slots(x)
        results, before, after = [], None, None
        for slot in slots:
            if slot.recipe is not before:  # adjacent slots keep one recipe, and so stay one run
                before, after = slot.recipe, change(slot.recipe)
            if after is None:
                self.settle(x, slots)
                return self.apply(x, change, in_place, shape)
            results.append(Slot(slot.frame, after))
        if not in_place:
            return self.defer(x, shape or x.shape, results)
        for slot, result in zip(slots, results, strict=True):
            slot.recipe = result.recipe
        return x

    def separable(self, x: Tensor) -> list[Slot]:
        """A picture's slots, each of which can be computed alone. Under a group norm they could not."""
        slots = self.slots(x)
        if len(slots) > 1 and any(slot.recipe.ops.norm == "group" for slot in slots):
            self.settle(x, slots)
        return slots
