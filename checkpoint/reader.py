"""Reading tensors one at a time from a safetensors file, or from the shards of one."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import torch
from torch import Tensor

from ..errors import OctavoError, quoted
from ..system.ram import STAGING_BYTES, empty_in_ram
from .header import AGAIN, LARGEST_HEADER, Entry, LimitError, check_tensor_count, read_header
from .shards import index_of, parse_index, with_other_shards

CPU = torch.device("cpu")
DAMAGED = "Download the file again. If that changes nothing, it was published so: use another."
_PIECE_BYTES = 1 << 20  # stays in the CPU's cache between being read and being looked at
_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.ENAMETOOLONG: "Check the path.",
    errno.EACCES: "Check the file's permissions, and that no other program holds it.",
}


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


class TensorFile:
    """It holds no handle, and a map only inside `mapping`, so threads may share it, and it may outlive the load."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        self.shard_metadata: list[dict[str, str]] = []
        self.quirks: list[str] = []
        self.mapped: dict[str, Tensor] = {}
        """Tensors over the file's own pages, which may be read-only."""
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._read_headers()

    def _read_headers(self) -> None:
        if index := index_of(self.path):
            self._add_shards(index)
        else:
            for shard in with_other_shards(self.path):
                self._add(shard)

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
            remedy = _REMEDIES.get(error.errno or 0, "Check the path and the disk.")
            raise OctavoError(f"Cannot read {quoted(path)}: {error.strerror}. {remedy}") from None

    def _add(self, path: Path) -> None:
        with self._open(path) as file:
            entries, metadata, quirks = read_header(path, file, os.fstat(file.fileno()).st_size)
        if twice := entries.keys() & self.entries.keys():
            raise OctavoError(
                f"Tensor {quoted(min(twice))} is in {quoted(path)} and in another shard. "
                "Check that all the shards come from one release of the model."
            )
        self.entries.update(entries)
        try:
            check_tensor_count(len(self.entries))
        except LimitError as error:
            raise error.error_for(self.path) from None
        self.quirks += quirks
        self.metadata.update(metadata)
        self.shard_metadata.append(metadata)

    def _add_shards(self, index: Path) -> None:
        with self._open(index) as file:
            shards = parse_index(index, file.read(LARGEST_HEADER + 1))
        for shard in sorted(set(shards.values())):
            self._add(shard)
        if missing := shards.keys() - self.entries.keys():
            raise OctavoError(
                f"{quoted(index)} lists tensor {quoted(min(missing))}, which no shard holds. "
                "Check that the index and the shards come from one release of the model."
            )

    def read(self, name: str, device: torch.device = CPU, rows: int | None = None) -> Tensor:
        """A tensor in memory of its own, or only its first `rows`."""
        entry = self.entries[name]
        if rows is not None:
            entry = entry._replace(shape=(min(rows, entry.shape[0]), *entry.shape[1:]))
        return self._read_entry(entry, device)

    def _read_entry(self, entry: Entry, device: torch.device) -> Tensor:
        if device.type == "cuda":
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device=device)
        else:
            tensor = empty_in_ram(entry.shape, entry.dtype)
        with self._open(entry.path) as file:
            file.seek(entry.start)
            if tensor.is_cuda and tensor.numel():
                # Through a small pinned buffer, which torch reuses: no page faults, and no RAM for the whole tensor.
                staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
                for part in tensor.view(-1).view(torch.uint8).split(STAGING_BYTES):
                    part.copy_(self._fill(staging[: len(part)], file, entry))
            else:
                self._fill(tensor, file, entry)
        return tensor.to(device)

    def pieces(self, name: str) -> Iterator[Tensor]:
        """A tensor's values, flat, a few at a time. Each piece is overwritten by the next."""
        entry = self.entries[name]
        count = _PIECE_BYTES // entry.dtype.itemsize
        buffer = torch.empty(min(count, entry.numel), dtype=entry.dtype)
        with self._open(entry.path) as file:
            file.seek(entry.start)
            for start in range(0, entry.numel, count):
                yield self._fill(buffer[: entry.numel - start], file, entry)

    def mappable(self) -> dict[str, Entry]:
        """The tensors that a map may serve, as they lie in the file."""
        return self.entries

    @contextmanager
    def mapping(self, map_file: Callable[[Path], Mapping[str, Tensor]]) -> Iterator[None]:
        """Fill `mapped` with what `map_file` gives for each shard. Afterwards only the tensors in use keep a map."""
        try:
            for path in self.paths:
                if any(entry.path == path for entry in self.entries.values()):  # an index has none
                    self._map(path, map_file(path))
            yield
        finally:
            self.mapped = {}

    def _map(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        with self._open(path):  # which refuses a file that was replaced after its header was read
            entries = self.mappable()
            for name, tensor in tensors.items():
                entry = entries.get(name)
                if entry is not None and (entry.dtype, entry.shape) == (tensor.dtype, tensor.shape):
                    self.mapped[name] = tensor

    def share(self, name: str) -> Tensor:
        """A tensor that will be kept as it is, and never written to: the mapped one if there is one."""
        return self.mapped[name] if name in self.mapped else self.read(name)

    @staticmethod
    def _fill(tensor: Tensor, file: BufferedReader, entry: Entry) -> Tensor:
        if file.readinto(raw_bytes(tensor)) != tensor.nbytes:
            raise OctavoError(f"{quoted(entry.path)} was cut off while it was being read. {AGAIN}")
        return tensor

    def error_for(self, layer: str, cause: str, remedy: str = "") -> OctavoError:
        """The error for a layer that cannot be read."""
        remedy = remedy or "Use the loader of the tool that made it, or quantize the float original."
        return OctavoError(f"Layer {quoted(layer)} of {quoted(self.path)} {cause}. {remedy}")
