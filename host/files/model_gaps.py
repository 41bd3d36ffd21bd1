"""Parameters outside the blocks that a diffusion model has and its file lacks.

A good file may lack a norm that never runs, or an optional embedding. So it loads, and any use of one is an error.
"""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...checkpoint.reader import TensorFile
from ...errors import OctavoError
from .completeness import REMEDY


class _MissingTensor(Tensor):
    """Models also read a weight without calling its module. Every operation on this one raises its error."""

    message: str

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise OctavoError(cls.message)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return self.message


class _MissingModule(nn.Module):
    """It has no parameters, so ComfyUI finds nothing in it to move, patch or save."""

    def __init__(self, module: nn.Module, message: str) -> None:
        super().__init__()
        self.message = message
        settings = {name: value for name, value in vars(module).items() if type(value) in (int, float, tuple)}
        vars(self).update(settings, weight=_missing_tensor(message), bias=_missing_tensor(message))

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise OctavoError(self.message)


def _missing_tensor(message: str) -> Tensor:
    return torch.empty(0).as_subclass(type("MissingTensor", (_MissingTensor,), {"message": message}))


def close_model_gaps(model: nn.Module, gaps: Collection[str], file: TensorFile) -> None:
    """Put something that fails by name in the place of each."""
    for name in sorted(gaps):
        path, _, part = name.rpartition(".")
        module = model.get_submodule(path)
        message = str(file.error_for(name, "is missing, and this run needs it", REMEDY))
        if part in ("weight", "bias"):  # the file has nothing of this module
            owner, _, child = path.rpartition(".")
            model.get_submodule(owner).add_module(child, _MissingModule(module, message))
        else:
            if hasattr(module, part):
                delattr(module, part)
            setattr(module, part, _missing_tensor(message))
