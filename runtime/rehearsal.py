"""Queue the compiles that a Linear's call will need, without running it. See `kernels/precompile.py`."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..kernels.availability import triton_ops, triton_unsupported
from ..kernels.hardware import gpu_of
from ..kernels.operands import INT8_RANK_STEP, RANK_STEP, Epilogue
from ..kernels.precompile import placeholder, placeholder_like, rehearsal
from ..quant.formats import Weight
from .backends import BACKENDS, Backend
from .call import Activations, Call
from .check import tiles_for, variant
from .dispatch import FEW_ROWS, dispatcher_for
from .lora import Lora

_calls: dict[Hashable, dict[Hashable, tuple[Call, bool, int]]] = defaultdict(dict)
"""For each kind of weight, the calls that were rehearsed without a LoRA, by variant. They hold only placeholders."""
_repeated_with_lora: dict[torch.device, set[Hashable]] = defaultdict(set)  # of those variants

_at_one_length: list[tuple[Backend, Call, torch.dtype, int]] = []
"""Rehearsed calls that `rehearse_other_lengths` has yet to see, each with the dtype and number of its activations."""
_MORE_ROWS = (-256, -128, -64, 64, *range(128, 1025, 128))


def _matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return placeholder((rows, columns), (columns, 1), dtype, device)


def rehearse_first_launch(device: torch.device) -> None:
    """Import Triton and compile the kernel that `quantizer_ops` tries it with. Nothing runs on the GPU.

    A process's first compile takes a second even from the cache, because Triton hashes itself and builds its driver.
    """
    if device.type == "cuda" and not triton_unsupported(gpu_of(device)):
        with rehearsal():
            triton_ops().quantize_rows(_matrix(32, 256, torch.bfloat16, device), torch.int8, 256)


def _without_memory(operands: Any, device: torch.device) -> Any:
    """A weight or a LoRA, with placeholders for its tensors."""
    return operands._make(placeholder_like(part, device) if isinstance(part, Tensor) else part for part in operands)


def plain_call(weight: Weight, bias: Tensor | None, rows: int, dtype: torch.dtype, device: torch.device) -> Call:
    """An unfused Linear's call, on a placeholder."""
    epilogue = Epilogue(None if bias is None else placeholder(bias.shape, (1,), dtype, device))
    return Call(_matrix(rows, weight.shape[1], dtype, device), weight, dtype, epilogue=epilogue)


def rehearse_call(call: Call, weight_only: bool, rows: int, remember: bool = True) -> None:
    """The call is a part or all of a Linear's `rows` rows. Apart from its layer's tensors it must hold placeholders.

    With `remember`, `rehearse_lora` and `rehearse_other_lengths` will repeat it.
    """
    device = call.x.device
    with rehearsal():
        backend = BACKENDS[dispatcher_for(device).first_choice(call.weight.format, weight_only or rows <= FEW_ROWS)]
        if backend.kernel is None:
            return
        if backend.activations == "8-bit":
            dispatcher_for(device).rehearse_race(call.weight.format)
        call = call._replace(
            weight=_without_memory(call.weight, device),
            lora=call.lora and _without_memory(call.lora, device),
            epilogue=call.epilogue._replace(bias=placeholder_like(call.epilogue.bias, device)),
        )
        if remember and call.lora is None:
            _calls[device, call.weight.format, call.weight.shape][variant(backend, call)] = call, weight_only, rows
        values, _ = backend.prepare(call)
        count = rows if call.epilogue.out is None else len(call.epilogue.out)
        _rehearse_product(backend, call, values.dtype, count)
        if remember:
            _at_one_length.append((backend, call, values.dtype, count))


def _rehearse_product(backend: Backend, call: Call, code_dtype: torch.dtype, rows: int) -> None:
    def with_rows(matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else placeholder((rows, matrix.shape[1]), matrix.stride(), matrix.dtype, device)

    device, epilogue = call.x.device, call.epilogue
    codes = _matrix(rows, call.weight.shape[1], code_dtype, device)
    epilogue = epilogue._replace(out=with_rows(epilogue.out), residual=with_rows(epilogue.residual))
    backend.product(
        Activations(codes, placeholder((rows,), (1,), torch.float32, device)), call._replace(epilogue=epilogue)
    )


@rehearsal()  # so that no compile starts before all are queued
def rehearse_other_lengths() -> None:
    """Repeat the rehearsed products with the tiles that a prompt of another length would make them choose."""
    while _at_one_length:
        backend, call, code_dtype, rows = _at_one_length.pop()
        if rows <= FEW_ROWS:
            continue
        with rehearsal():
            counts = (rows + more for more in _MORE_ROWS if rows + more > FEW_ROWS)
            for count in {tiles_for(backend, call, count): count for count in counts}.values():
                _rehearse_product(backend, call, code_dtype, count)


def _placeholder_loras(weight: Weight, device: torch.device) -> list[Lora]:
    """One of each kind that a layer can get."""
    n, k = weight.shape
    loras = [Lora(_matrix(RANK_STEP, k, torch.float16, device), _matrix(n, RANK_STEP, torch.bfloat16, device))]
    if weight.format.code_dtype == torch.int8:
        down, up = _matrix(INT8_RANK_STEP, k, torch.int8, device), _matrix(n, INT8_RANK_STEP, torch.int8, device)
        loras.append(Lora(down, up, placeholder((n,), (1,), torch.float32, device)))
    return loras


def rehearse_lora(weight: Weight, device: torch.device) -> None:
    """Repeat with a LoRA the calls that were rehearsed for weights like this one."""
    calls = _calls[device, weight.format, weight.shape]
    for key in calls.keys() - _repeated_with_lora[device]:
        _repeated_with_lora[device].add(key)
        call, weight_only, rows = calls[key]
        for lora in _placeholder_loras(weight, device):
            rehearse_call(call._replace(lora=lora), weight_only, rows)
