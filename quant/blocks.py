"""What a block is: a numbered module with named parts, such as `double_blocks.3`, in a stack of its kind.

A file has only names, so `position` goes by those. `find_blocks` also counts the Linears of a model that is built.
An expert of a mixture of experts is a part of its block, although it has a number: its rows follow the data.
"""

import re
from typing import NamedTuple

from torch import nn

_IN_A_BLOCK = re.compile(r"(.+?)\.(\d+)\.(?:\d+\.)*[^\d.]")
_LISTS = (nn.ModuleList, nn.ModuleDict)
_FEWEST_LINEARS = 2


class Position(NamedTuple):
    """Where a block is."""

    stack: str
    number: int


def position(name: str) -> Position | None:
    """Of the outermost block that holds a layer or a tensor. None outside the blocks, as for the layer `time_in.0`."""
    match = _IN_A_BLOCK.match(name)
    return Position(match[1], int(match[2])) if match else None


def stack_of(name: str) -> str | None:
    return found.stack if (found := position(name)) else None


def _count_linears(module: nn.Module) -> int:
    leaves = (vars(each) for each in module.modules() if not each._modules)
    return sum("in_features" in state and "out_features" in state for state in leaves)


def find_blocks(module: nn.Module, path: str) -> list[str]:
    """The blocks that have several Linears, apart from those that mostly hold other such blocks, as a U-Net's do.

    `path` is the module's own, and starts each of theirs.
    """
    if path.endswith("experts"):
        return []
    inner = [block for name, child in module.named_children() for block in find_blocks(child, f"{path}.{name}")]
    if not path.rpartition(".")[2].isdigit() or isinstance(module, (*_LISTS, nn.Sequential)):
        return inner
    own = _count_linears(module)
    nested = sum(_count_linears(module.get_submodule(name[len(path) + 1 :])) for name in inner)
    return [path] if own >= _FEWEST_LINEARS and 2 * nested <= own else inner


def parts_of(block: nn.Module) -> list[str]:
    """The children that can be fused by themselves if the block cannot: those that are called, with several Linears."""
    called = ((name, child) for name, child in block.named_children() if type(child) not in _LISTS)
    return [name for name, child in called if _count_linears(child) >= _FEWEST_LINEARS]
