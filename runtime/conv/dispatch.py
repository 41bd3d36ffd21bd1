"""Choosing the int8 convolution's kernel and tile: Hopper's, else the portable one, else the torch reference."""

import functools
from collections.abc import Callable

import torch

from ...kernels import hardware
from ...kernels.conv import tiles
from ...kernels.conv.operands import empty_pixels
from ...kernels.reference import conv_torch
from ...system.availability import triton_ops
from ...system.device import device_state
from .. import race
from ..compile_queue import is_precompiling
from .check import ConvCall, Probe, check_conv
from .kernel import run_kernel

_RACED_CHANNELS = {128: 384, 64: 320}  # by the tiles' width: what video VAEs and UNets have
_FEWEST_WAVES = 2  # of the largest tile. A smaller picture gets the default.
_RACED_SIDE = 126  # with its border, a frame then fills whole tiles


def _race(device: torch.device, name: str, contenders: list[tiles.Tile]) -> str:
    """At a fixed size, so that no result depends on the first picture."""
    width = _RACED_CHANNELS[contenders[0].n]

    @functools.cache
    def call() -> ConvCall:
        padded, shape = (1, width, 6, _RACED_SIDE + 2, _RACED_SIDE + 2), (1, width, 4, _RACED_SIDE, _RACED_SIDE)
        operands = Probe(device).int8_operands(padded, (3, 3, 3, width, width))
        out = empty_pixels(shape, torch.bfloat16, device)
        return ConvCall(*operands, out.new_zeros(width), out)

    def enter(tile: tiles.Tile) -> Callable[[], None]:
        check_conv(call(), tile)
        return functools.partial(triton_ops().conv_int8, *call(), tile)

    return race.winner_of(device, name, {tile.name: functools.partial(enter, tile) for tile in contenders})


def _tile(kernel: str, call: ConvCall) -> tiles.Tile:
    device, gpu = call.out.device, hardware.gpu_of(call.out.device)
    contenders = tiles.candidates(gpu, kernel, call.out.shape[1])
    is_small = call.out.numel() < _FEWEST_WAVES * gpu.sms * max(tile.m * tile.n for tile in contenders)
    if len(contenders) == 1 or is_small or not race.is_raced(device):
        return contenders[0]
    winners, name = device_state(device).winners, f"int8 convolution tiles, {contenders[0].n} wide"
    if (winner := winners.get((kernel, name))) is None:
        if hardware.is_capturing(device):
            return contenders[0]
        winner = _race(device, name, contenders)
        if not is_precompiling():
            winners[kernel, name] = winner
    return next(tile for tile in contenders if tile.name == winner)


def _run(kernels: list[str], call: ConvCall) -> None:
    if not kernels:
        return conv_torch.conv_int8(*call)
    kernel, *others = kernels

    def on_triton() -> None:
        tile = _tile(kernel, call)
        check_conv(call, tile)
        triton_ops().conv_int8(*call, tile)

    return run_kernel(call.out.device, f"{kernel} convolution", on_triton, lambda: _run(others, call))


def run_int8(call: ConvCall) -> None:
    """Fill `call.out`, with the best kernel that works."""
    fits_hopper = hardware.gpu_of(call.out.device).sm == 90 and call.out.element_size() == 2
    _run(["hopper"] * fits_hopper + ["portable"], call)
