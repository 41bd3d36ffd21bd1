"""The memory that deferred work will read: frames of pictures, each [B, C, T, H, W]."""

import weakref
from collections.abc import Collection

from torch import Tensor

from ...runtime.conv import empty_pixels


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Buffer:
    """A tensor whose values stay as they are while any of its frames is alive."""

    __slots__ = ("__weakref__", "alive", "frames", "is_shared", "most_to_copy", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.alive = tensor, tensor.shape[2]
        self.frames: list[weakref.ref[Frame]] = []
        self.most_to_copy = 0  # with so few frames alive, at least half of its memory is dead
        self.is_shared = False  # the network can write to it


class Frame:
    """One frame's values, wherever they have been moved to."""

    __slots__ = ("__weakref__", "buffer", "index")

    def __init__(self, buffer: Buffer, index: int) -> None:
        self.buffer, self.index = buffer, index

    def __del__(self) -> None:
        self.buffer.alive -= 1


class Memory:
    """One call's buffers. Those that the network can also reach are copied before it writes to them."""

    def __init__(self) -> None:
        self._shared: list[weakref.ref[Buffer]] = []
        self._divisible: list[weakref.ref[Buffer]] = []

    def own(self, tensor: Tensor) -> list[Frame]:
        """The frames of a tensor that nothing else refers to."""
        buffer = Buffer(tensor)
        frames = [Frame(buffer, index) for index in range(buffer.alive)]
        buffer.most_to_copy = tensor.untyped_storage().nbytes() * buffer.alive // (2 * tensor.nbytes)
        if buffer.most_to_copy:
            buffer.frames = list(map(weakref.ref, frames))
            self._divisible.append(weakref.ref(buffer))
        return frames

    def borrow(self, tensor: Tensor) -> list[Frame]:
        """The frames of one of the network's tensors, as they are now."""
        frames = self.own(tensor)
        self.share(frames[0].buffer)
        return frames

    def share(self, buffer: Buffer) -> None:
        buffer.is_shared = True
        self._shared.append(weakref.ref(buffer))

    def before_write(self, tensor: Tensor) -> None:
        self._shared, address = [ref for ref in self._shared if ref()], _address(tensor)
        for ref in self._shared:
            if (buffer := ref()) and buffer.is_shared and _address(buffer.tensor) == address:
                buffer.tensor, buffer.is_shared = buffer.tensor.clone(), False

    def compact(self, in_use: Collection[Buffer]) -> None:
        """Free the buffers that are mostly dead, as one is when only a causal convolution's cache refers to it."""
        self._divisible = [ref for ref in self._divisible if ref()]
        for ref in self._divisible:
            if (buffer := ref()) and 0 < buffer.alive <= buffer.most_to_copy and buffer not in in_use:
                _move(buffer)


def _move(buffer: Buffer) -> None:
    """Give the frames that are alive a buffer of their own."""
    frames = [frame for ref in buffer.frames if (frame := ref())]
    source, first, buffer.alive = buffer.tensor, frames[0].index, 0
    batch, channels, _, height, width = source.shape
    copy = empty_pixels((batch, channels, len(frames), height, width), source.dtype, source.device)
    if frames[-1].index - first < len(frames):
        copy.copy_(source.narrow(2, first, len(frames)))
    else:
        for index, frame in enumerate(frames):
            copy[:, :, index] = source[:, :, frame.index]
    smaller = Buffer(copy)
    for index, frame in enumerate(frames):
        frame.buffer, frame.index = smaller, index
