"""The memory that deferred work will read: frames of pictures, each [B, C, T, H, W]."""

import weakref
from collections.abc import Collection

from torch import Tensor

from ...runtime.conv import empty_pixels


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Buffer:
    """A tensor whose values stay as they are while any of its frames is alive."""

    __slots__ = ("__weakref__", "frames", "most_to_copy", "tensor")
    frames: "weakref.WeakSet[Frame]"
    most_to_copy: int  # with so few frames alive, at least half of its memory is dead

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Frame:
    """One frame's values, wherever they have been moved to."""

    __slots__ = ("__weakref__", "buffer", "index")

    def __init__(self, buffer: Buffer, index: int) -> None:
        self.buffer, self.index = buffer, index


class Memory:
    """One call's buffers. Those that the network can also reach are copied before it writes to them."""

    def __init__(self) -> None:
        self._shared: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._divisible: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def own(self, tensor: Tensor) -> list[Frame]:
        """The frames of a tensor that nothing else refers to."""
        buffer, count = Buffer(tensor), tensor.shape[2]
        frames = [Frame(buffer, index) for index in range(count)]
        buffer.most_to_copy = tensor.untyped_storage().nbytes() * count // (2 * tensor.nbytes)
        if buffer.most_to_copy:
            buffer.frames = weakref.WeakSet(frames)
            self._divisible.add(buffer)
        return frames

    def borrow(self, tensor: Tensor) -> list[Frame]:
        """The frames of one of the network's tensors, as they are now."""
        frames = self.own(tensor)
        self.share(frames[0].buffer)
        return frames

    def share(self, buffer: Buffer) -> None:
        self._shared.add(buffer)

    def is_shared(self, buffer: Buffer) -> bool:
        return buffer in self._shared

    def before_write(self, tensor: Tensor) -> None:
        for buffer in list(self._shared):
            if _address(buffer.tensor) == _address(tensor):
                buffer.tensor = buffer.tensor.clone()
                self._shared.remove(buffer)

    def compact(self, in_use: Collection[Buffer]) -> None:
        """Free the buffers that are mostly dead, as one is when only a causal convolution's cache refers to it."""
        for buffer in list(self._divisible):
            if 0 < len(buffer.frames) <= buffer.most_to_copy and buffer not in in_use:
                self._move(sorted(buffer.frames, key=lambda frame: frame.index))

    def _move(self, frames: list[Frame]) -> None:
        source, first = frames[0].buffer.tensor, frames[0].index
        batch, channels, _, height, width = source.shape
        copy = empty_pixels((batch, channels, len(frames), height, width), source.dtype, source.device)
        if frames[-1].index - first < len(frames):
            copy.copy_(source.narrow(2, first, len(frames)))
        else:
            for index, frame in enumerate(frames):
                copy[:, :, index] = source[:, :, frame.index]
        buffer = Buffer(copy)
        for index, frame in enumerate(frames):
            frame.buffer, frame.index = buffer, index
