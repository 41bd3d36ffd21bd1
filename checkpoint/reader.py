"""Reading tensors one at a time from a safetensors file, or from the shards that an index lists."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import torch
from torch import Tensor

from ..errors import OctavoError, quoted
from .header import AGAIN, LARGEST_HEADER, Entry, json_object, read_header

CPU = torch.device("cpu")
_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(.*\.safetensors)")
_STAGING_BYTES = 16 << 20


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def _index_of(path: Path) -> Path | None:
    """The index that a path stands for: itself, a shard's, or a folder's only one."""
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json"))
        if len(found) != 1:
            raise OctavoError(f"{quoted(path)} is a folder with {len(found)} shard indexes. Name one file.")
        return found[0]
    if (shard := _SHARD.fullmatch(path.name)) and int(shard[2]) > 1 and path.exists():
        index = path.with_name(f"{shard[1]}{shard[3]}.index.json")
        if not index.exists():
            raise OctavoError(f"{quoted(path)} is one shard of a model. Put {quoted(index.name)} beside it.")
        return index
    return path if path.suffix == ".json" else None


class TensorFile:
    """It holds no handle and no map, so threads may share it, and it may outlive the load."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        self.shard_metadata: list[dict[str, str]] = []
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        if index := _index_of(self.path):
            self._add_shards(index)
        else:
            self._add(self.path)

    @property
    def paths(self) -> list[Path]:
        """Every file that it reads."""
        return list(self._stamps)

    @contextmanager
    def _open(self, path: Path) -> Iterator[BufferedReader]:
        try:
            if path.exists() and not path.is_file():  # opening a pipe would wait for ever
                raise OctavoError(f"{quoted(path)} is not a plain file. Name a safetensors file.")
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
                if self._stamps.setdefault(path, stamp) != stamp:
                    raise OctavoError(f"{quoted(path)} changed after it was opened. Load it again once it is complete.")
                yield file
        except OSError as error:
            raise OctavoError(f"Cannot read {quoted(path)}: {error.strerror}. Check the path and the disk.") from None

    def _add(self, path: Path) -> None:
        with self._open(path) as file:
            entries, metadata = read_header(path, file, os.fstat(file.fileno()).st_size)
        if twice := entries.keys() & self.entries.keys():
            raise OctavoError(f"Tensor {quoted(min(twice))} is in {quoted(path)} and in another shard. {AGAIN}")
        self.entries.update(entries)
        self.metadata.update(metadata)
        self.shard_metadata.append(metadata)

    def _add_shards(self, index: Path) -> None:
        with self._open(index) as file:
            text = file.read(LARGEST_HEADER + 1)
        try:
            if len(text) > LARGEST_HEADER:
                raise ValueError(f"it is over the limit of {LARGEST_HEADER} bytes")
            shards = json_object(text).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise ValueError('it has no "weight_map"')
            for name in shards.values():
                if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0\ud800-\udfff]+", name):
                    raise ValueError(f"{quoted(name)} is not the name of a file beside it")
        except ValueError as error:
            raise OctavoError(f"{quoted(index)} is not a shard index: {error}. {AGAIN}") from None
        for name in sorted(set(shards.values())):
            self._add(index.parent / name)
        if missing := shards.keys() - self.entries.keys():
            raise OctavoError(f"{quoted(index)} lists tensor {quoted(min(missing))}, which no shard holds. {AGAIN}")

    def read(self, name: str, device: torch.device = CPU, rows: int | None = None) -> Tensor:
        """A tensor in memory of its own, or only its first `rows`."""
        entry = self.entries[name]
        shape = entry.shape if rows is None else (min(rows, entry.shape[0]), *entry.shape[1:])
        tensor = torch.empty(shape, dtype=entry.dtype, device=device if device.type == "cuda" else CPU)
        with self._open(entry.path) as file:
            file.seek(entry.start)
            if tensor.is_cuda and tensor.numel():
                # Through a small pinned buffer, which torch reuses: no page faults, and no RAM for the whole tensor.
                staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
                for part in tensor.view(-1).view(torch.uint8).split(_STAGING_BYTES):
                    part.copy_(self._fill(staging[: len(part)], file, entry))
            else:
                self._fill(tensor, file, entry)
        return tensor.to(device)

    @staticmethod
    def _fill(tensor: Tensor, file: BufferedReader, entry: Entry) -> Tensor:
        if file.readinto(raw_bytes(tensor)) != tensor.nbytes:
            raise OctavoError(f"{quoted(entry.path)} was cut off while it was being read. {AGAIN}")
        return tensor

    def refusal(self, layer: str, cause: str, remedy: str = "") -> OctavoError:
        """The error for a layer that cannot be read."""
        remedy = remedy or "Download the file again, or quantize the float original."
        return OctavoError(f"Layer {quoted(layer)} of {quoted(self.path)} {cause}. {remedy}")
