"""Compile kernels on other threads, before their first launch.

To precompile is to call the usual launchers on placeholder tensors. Each launch is then queued for compiling instead of
being run. A real launch waits for its own kernel, so it runs the same code whether or not a compile had finished.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, overload

import torch
from torch import Tensor

from ..errors import first_line, log
from ..kernels.launch_log import Compiles, launch_log, unfinished

_MOST_THREADS = 12  # Triton's front end holds the GIL, and is about a fifth of a compile


_queued: set[Hashable] = set()
_postponed: list[Compiles] = []
_starting = threading.RLock()


def is_precompiling() -> bool:
    """Whether this thread's tensors are placeholders, so that nothing may be timed, checked or remembered of them."""
    return launch_log.compiles is not None


@contextlib.contextmanager
def precompiling(postpone: bool = False) -> Iterator[None]:
    """Inside, this thread's launches only queue compiles. An error ends it quietly: the real call will meet it too.

    The compiles start when the outermost block ends. Started earlier, they would keep the GIL from it. With
    `postpone` they wait for `start_postponed`.
    """
    outer = launch_log.compiles
    wanted = launch_log.compiles = {} if outer is None else outer
    try:
        yield
    except Exception as error:
        log.debug("Octavo: a kernel will be compiled at its first launch (%s).", first_line(error))
    finally:
        launch_log.compiles = outer
    if outer is None and postpone:
        _postponed.append(wanted)
    elif outer is None:
        _start(wanted)


@functools.cache
def _placeholder_class(device: torch.device) -> type[Tensor]:
    class Placeholder(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            """Within an operator this is not called, so that torch sees the meta device there and allocates nothing."""
            is_device = getattr(func, "__self__", None) is Tensor.device
            return device if is_device else super().__torch_function__(func, types, args, kwargs)

    return Placeholder


def placeholder(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor without memory that names `device` as its own, as do its views and tensors made like it."""
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta").as_subclass(_placeholder_class(device))


@overload
def placeholder_like(tensor: Tensor, device: torch.device) -> Tensor: ...
@overload
def placeholder_like(tensor: None, device: torch.device) -> None: ...
def placeholder_like(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else placeholder(tensor.shape, tensor.stride(), tensor.dtype, device)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(_MOST_THREADS, cores), "octavo-compile")
    # At exit Python would first run the whole queue, and `atexit` comes after that.
    if register := getattr(threading, "_register_atexit", None):
        register(pool.shutdown, wait=False, cancel_futures=True)
    return pool


def _start(compiles: Compiles) -> None:
    with _starting:
        for variant, compile in compiles.items():
            if variant not in _queued:
                _queued.add(variant)
                future = unfinished[variant] = _pool().submit(compile)
                future.add_done_callback(functools.partial(_finish, variant))


def _finish(variant: Hashable, _: Future[None]) -> None:
    unfinished.pop(variant, None)


def start_postponed() -> None:
    """Any thread may call it."""
    with _starting:
        while _postponed:
            _start(_postponed.pop(0))
