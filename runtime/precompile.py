"""Queue the compiles that a Linear's call will need: the dispatcher's own choice, run on placeholders."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.hardware import gpu_of
from ..kernels.operands import INT8_RANK_STEP, RANK_STEP, Epilogue
from ..quant.formats import Weight
from ..system.availability import triton_ops, triton_unsupported
from ..system.device import device_state
from .backends import DECODED, Backend
from .call import Activations, Call
from .check import product_rows, tiles_for, variant
from .compile_queue import placeholder, placeholder_like, precompiling
from .dispatch import FEW_ROWS, backend_for
from .lora import Lora
from .requirements import triton

_MORE_ROWS = (-256, -128, -64, 64, *range(128, 1025, 128))


@dataclass
class _Precompiled:
    """A call whose kernels have been queued, and the variations on it that have been too."""

    call: Call
    weight_only: bool
    rows: int
    with_loras: bool
    at_other_lengths: bool = False


def _matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return placeholder((rows, columns), (columns, 1), dtype, device)


def precompile_first_launch(device: torch.device) -> None:
    """Import Triton and compile the kernel that `quantizer_ops` tries it with. Nothing runs on the GPU.

    A process's first compile takes a second even from the cache, because Triton hashes itself and builds its driver.
    """
    if device.type == "cuda" and not triton_unsupported(gpu_of(device)):
        with precompiling():
            triton_ops().quantize_rows(_matrix(32, 256, torch.bfloat16, device), torch.int8, 256)


def _without_memory(operands: Any, device: torch.device) -> Any:
    """A weight or a LoRA, with placeholders for its tensors."""
    return operands._make(placeholder_like(part, device) if isinstance(part, Tensor) else part for part in operands)


def plain_call(weight: Weight, bias: Tensor | None, rows: int, dtype: torch.dtype, device: torch.device) -> Call:
    """An unfused Linear's call, on a placeholder."""
    epilogue = Epilogue(None if bias is None else placeholder(bias.shape, (1,), dtype, device))
    return Call(_matrix(rows, weight.shape[1], dtype, device), weight, dtype, epilogue=epilogue)


def _queue_product(backend: Backend, call: Call, rows: int) -> None:
    """Of a call with so many rows. A library's product has nothing to compile, and cannot take placeholders."""

    def with_rows(matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else placeholder((rows, matrix.shape[1]), matrix.stride(), matrix.dtype, device)

    device, weight, epilogue = call.x.device, call.weight, call.epilogue
    if backend.kernel is not None or backend is DECODED["triton_weight_only"]:
        values = _matrix(rows, weight.shape[1], backend.code_dtype(weight.format) or call.dtype, device)
        activations = Activations(values, placeholder((rows,), (1,), torch.float32, device))
        epilogue = epilogue._replace(out=with_rows(epilogue.out), residual=with_rows(epilogue.residual))
        backend.product(activations, call._replace(epilogue=epilogue))


@precompiling()
def precompile_call(call: Call, weight_only: bool, rows: int, remember: bool = True) -> None:
    """The call is a part or all of a Linear's `rows` rows. Apart from its layer's tensors it must hold placeholders.

    With `remember`, `precompile_lora` and `precompile_other_lengths` will repeat it.
    """
    device, weight = call.x.device, call.weight
    call = call._replace(
        weight=_without_memory(weight, device),
        lora=call.lora and _without_memory(call.lora, device),
        epilogue=call.epilogue._replace(bias=placeholder_like(call.epilogue.bias, device)),
    )
    _, backend = backend_for(call, weight_only, rows)
    if triton not in backend.needs:
        return
    if remember:
        calls = device_state(device).precompiled.setdefault((weight.format, weight.shape), {})
        known = _Precompiled(call, weight_only, rows, with_loras=call.lora is not None)
        calls.setdefault((variant(backend, call), weight_only, rows), known)
    if backend.fused is not None and len(call.x) == rows == product_rows(call):  # not a segment
        backend.run(call)
        return
    backend.prepare(call)
    _queue_product(backend, call, rows if call.epilogue.out is None else len(call.epilogue.out))


@precompiling()  # so that no compile starts before all are queued
def precompile_other_lengths(device: torch.device) -> None:
    """Repeat the precompiled calls with the kernels that a prompt of another length would make them choose."""
    for known in [known for calls in device_state(device).precompiled.values() for known in calls.values()]:
        if known.at_other_lengths or known.rows <= FEW_ROWS:
            continue
        known.at_other_lengths, call = True, known.call
        count = known.rows if call.epilogue.out is None else len(call.epilogue.out)
        with precompiling():
            kernels = {}
            for more in (more for more in _MORE_ROWS if count + more > FEW_ROWS):
                _, backend = backend_for(call, known.weight_only, known.rows + more)
                if triton in backend.needs:
                    kernels[backend, tiles_for(backend, call, count + more)] = count + more
            for (backend, _), rows in kernels.items():
                backend.prepare(call)
                _queue_product(backend, call, rows)


def _placeholder_loras(weight: Weight, device: torch.device) -> list[Lora]:
    """One of each kind that a layer can get."""
    n, k = weight.shape
    loras = [Lora(_matrix(RANK_STEP, k, torch.float16, device), _matrix(n, RANK_STEP, torch.bfloat16, device))]
    if weight.format.code_dtype == torch.int8:
        down, up = _matrix(INT8_RANK_STEP, k, torch.int8, device), _matrix(n, INT8_RANK_STEP, torch.int8, device)
        loras.append(Lora(down, up, placeholder((n,), (1,), torch.float32, device)))
    return loras


def precompile_lora(weight: Weight, device: torch.device) -> None:
    """Repeat with a LoRA the calls that were precompiled for weights like this one."""
    for known in list(device_state(device).precompiled.get((weight.format, weight.shape), {}).values()):
        if not known.with_loras:
            known.with_loras = True
            for lora in _placeholder_loras(weight, device):
                precompile_call(known.call._replace(lora=lora), known.weight_only, known.rows)
