"""Measuring each GEMM tile's speed on this GPU, once, for the tile choice to use from then on."""

import functools
from pathlib import Path

import torch

from ...errors import OctavoError
from ...kernels.availability import triton_ops, triton_unsupported
from ...kernels.gemm import tiles, tuning
from ...kernels.hardware import gpu_of
from ...kernels.operands import WeightScale
from .timing import device_microseconds

_WIDTHS = (3072, 12288)
_COLUMNS = 3072


def tune(device: torch.device) -> tuple[Path, dict[str, float]]:
    """Where the speeds were stored, and each tile's, in trillions of int8 operations a second."""
    gpu = gpu_of(device)
    if reason := triton_unsupported(gpu):
        raise OctavoError(f"There is nothing to tune: {reason}. `octavo doctor` gives the remedy.")
    ops, found = (
        triton_ops(),
        {tile: 0.0 for kernel in ("hopper", "tma", "pointer") for tile in tiles.candidates(gpu, kernel)},
    )
    rows = 128 * gpu.sms  # every tile then fills its last round
    for width in _WIDTHS:
        a, b = (ops.quantize_rows(torch.randn(count, width, device=device), torch.int8) for count in (rows, _COLUMNS))
        product = functools.partial(ops.gemm, *a, b[0], WeightScale(b[1], "row"), torch.bfloat16)
        calls = {tile: functools.partial(product, tile=tile) for tile in found}
        for tile, microseconds in device_microseconds(calls, repeats=4).items():
            found[tile] += 2 * rows * width * _COLUMNS / microseconds / 1e6 / len(_WIDTHS)
    speeds = {tile.name: round(speed, 1) for tile, speed in found.items()}
    return tuning.store(gpu, speeds), speeds
