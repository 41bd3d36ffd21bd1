"""Which of a decoder's layers may run in int8, judged by the picture from a piece of the latent that is being decoded.

Nothing is kept from one decode to the next, so no earlier latent changes a picture.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.hardware import gpu_of
from ...units import counted, decibels

ENOUGH_DB = 43
"""The least PSNR from the float picture, which has rounding of its own in bf16."""

_SIDE = 256  # of the piece, in pixels
_FRAMES = 2  # of the latent: the first, and one with a past
_GROUPS = 6
_FEWEST_PIXELS = 12_000  # for each multiprocessor: 0.3 megapixels on an RTX 3060, and 1.5 on a 4090


class Verdict(NamedTuple):
    in_int8: list[str]
    in_float: list[str]
    psnr: float  # of the piece with those in int8; or with all, if none is

    def lines(self, noun: str) -> list[str]:
        """For the report."""
        total = counted(len(self.in_int8) + len(self.in_float), noun)
        if not self.in_int8:
            return [f"int8: none of {total}, because a piece of the picture was only {self.psnr:.0f} dB from float"]
        line = f"int8: {len(self.in_int8)} of {total}; a piece of the picture was {self.psnr:.0f} dB from float"
        return [line, f"Too far in int8, and in float: {', '.join(self.in_float)}"] if self.in_float else [line]


def repays_a_trial(pixels: int, device: torch.device) -> bool:
    """For convolutions. Python sets the pace of a trial, so it takes as long on a fast GPU as on a slow one."""
    return device.type != "cuda" or pixels >= _FEWEST_PIXELS * gpu_of(device).sms


def piece_of(latent: Tensor, compression: int) -> Tensor:
    """The most detailed square of the middle sample and frames. A plain sky would pass any trial."""
    piece = latent[len(latent) // 2][None]
    if piece.dim() == 5:
        start = max(0, (piece.shape[2] - _FRAMES) // 2)
        piece = piece[:, :, start : start + _FRAMES]
    height, width = (min(side, max(2, _SIDE // compression)) for side in piece.shape[-2:])
    planes = piece.flatten(0, -3).float().cpu()
    detail = (planes - F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False)).square().sum(0, keepdim=True)
    step = max(1, min(height, width) // 4)
    squares = F.avg_pool2d(detail, (height, width), step)[0]
    top, left = (step * index for index in divmod(int(squares.argmax()), squares.shape[1]))
    return piece[..., top : top + height, left : left + width].contiguous()


def judge(names: Sequence[str], decode: Callable[[Collection[str]], Tensor], device: torch.device) -> Verdict:
    """`decode` gives the piece's picture, from 0 to 1, with these layers in int8. `names` are in the model's order."""

    def picture(chosen: Collection[str]) -> Tensor:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            torch.default_generator.manual_seed(0)  # some decoders add noise
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(0)
            return decode(chosen)

    def error(chosen: Collection[str]) -> float:
        power = float((picture(chosen) - truth).square().mean())
        return math.inf if math.isnan(power) else power

    truth, allowed = picture(()), 10 ** (-ENOUGH_DB / 10)
    if (of_all := error(names)) <= allowed:
        return Verdict(list(names), [], decibels(of_all))
    size = -(-len(names) // _GROUPS)
    groups = [names[start : start + size] for start in range(0, len(names), size)]
    ranked = sorted((error(group), index) for index, group in enumerate(groups))
    for count in reversed(range(1, len(groups))):  # the most harmful groups go first
        if sum(power for power, _ in ranked[:count]) > allowed * count:  # each has float's own rounding in it
            continue
        chosen = {name for _, index in ranked[:count] for name in groups[index]}
        if (power := error(chosen)) <= allowed:
            in_int8 = [name for name in names if name in chosen]
            return Verdict(in_int8, [name for name in names if name not in chosen], decibels(power))
    return Verdict([], list(names), decibels(of_all))
