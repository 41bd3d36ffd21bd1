"""Folding smoothing factors into the layers that produce a Linear's input, so that no kernel has to apply them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quant.formats.narrow import ROW_SCALES
from .subject import Subject, wrapping_forward


class FoldSite(NamedTuple):
    """A run of output channels of a Linear or a norm."""

    module: str
    start: int
    width: int
    offset: int = 0  # 1 if the model uses `1 + output`, as adaptive norms do with their scale

    def scaled(self, values: Tensor, factors: Tensor, axis: int, with_offset: bool = True) -> Tensor:
        """A copy of an output, a weight or a bias, in which these channels count `factors` times as much."""
        values = values.clone()
        part = values.movedim(axis, -1)[..., self.start : self.start + self.width]
        offset = self.offset * with_offset
        part.copy_((part.float() + offset) * factors.to(values.device).float() - offset)
        return values


class Fold(NamedTuple):
    """Scaling the channels of `sites` by `factors` scales the input of `readers` alike, and changes nothing else."""

    sites: tuple[FoldSite, ...]
    readers: tuple[str, ...]
    factors: Tensor


@contextmanager
def applied(subject: Subject, folds: Sequence[Fold]) -> Iterator[None]:
    """Run the model as if folded: the sites' outputs are multiplied, and the readers' inputs divided."""
    divisors = {name: fold.factors for fold in folds for name in fold.readers}
    sites = [(site, fold.factors) for fold in folds for site in fold.sites]

    def forward(name: str, original: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if name in divisors:
            input = (input / divisors[name].to(input.device).float()).to(input.dtype)
        output = original(input, *args, **kwargs)
        for site, factors in sites:
            if site.module == name:
                output = site.scaled(output, factors, -1)
        return output

    names = {*divisors, *(site.module for site, _ in sites)}
    with wrapping_forward({subject.root.get_submodule(name): partial(forward, name) for name in names}):
        yield


def folded_tensors(folds: Sequence[Fold], module: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One module's on-disk tensors ("weight", "bias", ...) with the folds in them.

    A quantized reader's codes already hold weight / factors, and a quantized site takes the factors in its row scales.
    """
    result, row_scales = dict(tensors), next((part for part in ("weight_scale", ROW_SCALES) if part in tensors), None)
    for fold in folds:
        if module in fold.readers and not row_scales:
            weight = _widened(result["weight"])
            result["weight"] = (weight / fold.factors.to(weight.device).float()).to(weight.dtype)
        for site in fold.sites:
            if site.module == module:
                rows = row_scales or "weight"
                result[rows] = site.scaled(_widened(result[rows]), fold.factors, 0, with_offset=False)
                if "bias" in result:
                    result["bias"] = site.scaled(_widened(result["bias"]), fold.factors, 0)
    return result


def _widened(tensor: Tensor) -> Tensor:
    """float8 is too coarse to take a factor."""
    return tensor.detach() if tensor.element_size() > 1 else tensor.to(torch.bfloat16)
