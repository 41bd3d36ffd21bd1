"""Tensors that something else has loaded, offered as a file, so that every dialect is read from them too."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor

from .header import Entry
from .reader import CPU, TensorFile


class InMemoryFile(TensorFile):
    """It keeps all the tensors in memory for as long as it lives."""

    def __init__(self, path: str | os.PathLike[str], tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        super().__init__(path)

    def _read_headers(self) -> None:
        for name, tensor in self._tensors.items():
            self.entries[name] = Entry(self.path, tensor.dtype, tuple(tensor.shape), start=0)

    def read(self, name: str, device: torch.device = CPU, rows: int | None = None) -> Tensor:
        tensor = self._tensors[name].detach()
        tensor = tensor if rows is None else tensor[:rows]
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)
