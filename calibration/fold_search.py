"""Finding where smoothing can be folded, by experiment on each kind of block. It needs no list of families.

A site is a norm's output, or a slice of a Linear's. Each is scaled in turn while the block runs again. A fold is one
site (a norm, v before the attention's output, up before down) or two (an adaptive norm's scale and shift) that scale
a group's input by the same factors. It counts only if undoing the factors there restores everything in the block.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .error import relative_error
from .folding import Fold, FoldSite, applied
from .groups import blocks_of
from .subject import Run, Subject, wrapping_forward

_ROWS = 32  # tokens that are kept of each tensor
_MOST_SLICES = 12  # of one Linear's output; the widest modulations have 9 or 12
_TOLERANCE = 1e-3  # relative error power: above 16-bit rounding, and far below what a wrong site gives
_OUTPUT = ""  # the key of the block's own output, beside its Linears' names

Sample = dict[str, Tensor]


def _trial_factors(width: int) -> Tensor:
    """Powers of two, which add no rounding."""
    return torch.exp2(2.0 * torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) - 1)


def _some_rows(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows[:: max(1, len(rows) // _ROWS)].to("cpu", torch.float32, copy=True)


class _Block:
    """One call of a block, which can be repeated with folds applied."""

    def __init__(self, subject: Subject, name: str, linears: Sequence[str], call: Callable[[], Any]) -> None:
        self.subject, self.name, self.linears, self.call = subject, name, linears, call
        self.truth = self.sample([])

    def sample(self, folds: Sequence[Fold]) -> Sample:
        """Some tokens of each Linear's input, and of the block's output."""
        seen = defaultdict(list)

        def observe(name: str, x: Tensor, in_float: Run) -> Tensor:
            seen[name].append(_some_rows(x))
            return in_float()

        with self.subject.standing_in(self.linears, observe), applied(self.subject, folds):
            leaves = tree_leaves(self.call())
        outputs = [_some_rows(x).flatten() for x in leaves if isinstance(x, Tensor) and x.dim() and x.numel()]
        return {name: torch.cat(parts) for name, parts in {**seen, _OUTPUT: outputs}.items() if parts}

    def is_exact(self, folds: Sequence[Fold]) -> bool:
        sample = self.sample(folds)
        return all(relative_error(sample[name], truth) < _TOLERANCE for name, truth in self.truth.items())

    def sites(self, widths: Collection[int], fixed: Collection[str]) -> list[FoldSite]:
        found = []
        for name, module in self.subject.root.get_submodule(self.name).named_modules(prefix=self.name):
            if name in self.truth and name not in fixed:
                offsets = (0,) if module.bias is None else (0, 1)
                for width in widths:
                    count, rest = divmod(module.out_features, width)
                    if not rest and count <= _MOST_SLICES:
                        found += [FoldSite(name, n * width, width, offset) for n in range(count) for offset in offsets]
            elif _is_plain_norm(module) and len(module.weight) in widths:
                found.append(FoldSite(name, 0, len(module.weight)))
        return found

    def search(self, groups: Sequence[Sequence[str]], fixed: Collection[str]) -> list[Fold]:
        widths = {group[0]: self.truth[group[0]].shape[1] for group in groups if group[0] in self.truth}
        changes: dict[str, dict[FoldSite, Tensor]] = defaultdict(dict)
        for site in self.sites(sorted(set(widths.values())), fixed):
            sample = self.sample([Fold((site,), (), _trial_factors(site.width))])
            for name, width in widths.items():
                if width == site.width and (change := sample[name] - self.truth[name]).any():
                    changes[name][site] = change
        folds = []
        for group in groups:
            if effects := changes.get(group[0]):
                factors = _trial_factors(widths[group[0]])
                sites = _best_match(effects, self.truth[group[0]] * (factors - 1))
                if sites and self.is_exact([fold := Fold(sites, tuple(group), factors)]):
                    folds.append(fold)
        return folds


def _is_plain_norm(module: Any) -> bool:
    """Whether its output is proportional to its weight and bias. A model's own subclass may add 1 to the weight."""
    standard = type(module).__module__.startswith(("torch.nn.", "comfy.ops"))
    weight = getattr(module, "weight", None)
    return standard and isinstance(module, nn.LayerNorm | nn.RMSNorm) and weight is not None and weight.dim() == 1


def _best_match(effects: dict[FoldSite, Tensor], wanted: Tensor) -> tuple[FoldSite, ...]:
    """The one or two sites whose effects add up to `wanted`, or none."""
    pairs = (pair for pair in itertools.combinations(effects, 2) if pair[0][:2] != pair[1][:2])
    errors = {
        sites: relative_error(torch.stack([effects[site] for site in sites]).sum(0), wanted)
        for sites in (*itertools.combinations(effects, 1), *pairs)
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _TOLERANCE else ()


def _moved(fold: Fold, old: str, new: str) -> Fold:
    """The same fold in another block."""
    sites = tuple(site._replace(module=new + site.module.removeprefix(old)) for site in fold.sites)
    return Fold(sites, tuple(new + name.removeprefix(old) for name in fold.readers), fold.factors)


def find_folds(subject: Subject, run: Run, groups: Sequence[Sequence[str]], fixed: Collection[str]) -> list[Fold]:
    """The folds that are exact for these groups of readers, with trial factors. `fixed` Linears cannot be sites."""
    blocks, folds = blocks_of(subject), []
    searched: dict[object, tuple[str, list[Fold]]] = {}  # by kind of block

    def forward(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            fresh_args, fresh_kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # blocks write in place
            return original(*fresh_args, **fresh_kwargs)

        if linears := blocks.pop(name, None):
            inside = [group for group in groups if group[0] in linears]
            module = subject.root.get_submodule(name)
            kind = (
                type(module),
                tuple((key, value.shape) for key, value in module.named_parameters()),
                tuple(member in fixed for member in linears),
                tuple(tuple(member.removeprefix(name) for member in group) for group in inside),
            )
            block = _Block(subject, name, linears, call)
            if kind not in searched:
                searched[kind] = name, block.search(inside, fixed)
            first, found = searched[kind]
            found = [_moved(fold, first, name) for fold in found]
            if found and block.is_exact(found):
                folds.extend(found)
        return original(*args, **kwargs)

    wanted = [name for name, linears in blocks.items() if any(group[0] in linears for group in groups)]
    with wrapping_forward({subject.root.get_submodule(name): partial(forward, name) for name in wanted}):
        run()
    return folds
