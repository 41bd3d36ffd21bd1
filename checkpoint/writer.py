"""Writing a safetensors file a tensor at a time, so that it appears whole or not at all."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor

from ..errors import OctavoError, quoted
from .header import DTYPES
from .reader import raw_bytes

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_ENTRY_ROOM = 128  # a tensor's dtype, shape and offsets in the header
_ALIGNMENT = 8  # readers map the file, so each tensor starts at a multiple of its element size
_PARTIAL = ".partial"
_REMEDIES = {
    errno.ENOSPC: "Free some space, or write elsewhere.",
    errno.EDQUOT: "Free some space, or write elsewhere.",
    errno.EFBIG: "Write to a drive that takes files of this size: FAT32 stops at 4 GB.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ENOENT: "Choose a shorter name, on a drive that is connected.",  # on Windows, also a path that is too long
    errno.EINVAL: "Choose a shorter name, without special characters.",
    errno.ENOTDIR: "Choose a path with only folders before the file's name.",
    errno.EEXIST: "Choose a path with only folders before the file's name.",
    errno.EACCES: "Write to a folder that you may change, under a name that no program has open.",
}


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _exists(path: Path) -> OctavoError:
    return OctavoError(f"{quoted(path)} already exists. Choose another name, or pass --force to replace it.")


def checked_target(path: Path, overwrite: bool, sources: Iterable[Path] = ()) -> Path:
    """The path to write. A name that would cost the user a file is refused, before any work.

    Its folder is resolved first: `new/../a` does not exist until `new` is made, and is then `a`.
    """
    path = Path(os.path.realpath(path.parent), path.name)
    if os.path.exists(path) and any(path.samefile(source) for source in sources):
        raise OctavoError(f"{quoted(path)} is the source, which is never overwritten. Choose another name.")
    if os.path.exists(path) and not path.is_file():
        raise OctavoError(f"{quoted(path)} is not a plain file. Give the name of the file to write.")
    if os.path.lexists(path) and not overwrite:
        raise _exists(path)
    return path


def _write(file: BinaryIO, tensors: Iterable[tuple[str, Tensor]], header: dict[str, Any], room: int) -> None:
    """The header goes in last: until then the file starts with zeros, and no reader takes it for a model."""
    file.seek(8 + room)

    def append(name: str, tensor: Tensor) -> None:
        start = file.tell() - 8 - room
        file.write(raw_bytes(tensor.detach().cpu().contiguous()))
        offsets = [start, start + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}

    odd = []
    for name, tensor in tensors:
        if tensor.nbytes % _ALIGNMENT:
            odd.append((name, tensor))
        else:
            append(name, tensor)
    for name, tensor in sorted(odd, key=lambda item: -item[1].element_size()):
        append(name, tensor)
    text = _json(header)
    if len(text) > room:
        raise OctavoError(f"The header needs {len(text)} bytes, but {room} were kept for it. Please report this.")
    file.seek(0)
    file.write(room.to_bytes(8, "little") + text.ljust(room))
    file.flush()
    os.fsync(file.fileno())


def _rename(partial: Path, path: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            return os.link(partial, path)  # unlike a rename, it fails if the name was taken meanwhile
        except OSError:  # or if the file system has no links
            if os.path.lexists(path):
                raise _exists(path) from None
    os.replace(partial, path)


def write_file(
    path: Path,
    names: Iterable[str],
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
    overwrite: bool = False,
) -> None:
    """Write `tensors` as they come. `names` holds every name that may be among them, to size the header."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    room = len(_json(header)) + sum(len(_json(name)) + _ENTRY_ROOM for name in names)
    room += -(8 + room) % 64
    # As long as the final name, since Windows refuses a long one only when the file is made.
    partial = path.with_name(f".octavo-{uuid.uuid4().hex[:12]}".ljust(len(path.name) - len(_PARTIAL), "_") + _PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            path.lstat()  # a name that the file system refuses fails now, not after all the work
        file = open(partial, "xb")  # noqa: SIM115
        try:
            with file:
                _write(file, tensors, header, room)
            _rename(partial, path, overwrite)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Write elsewhere.")
        raise OctavoError(f"Cannot write {quoted(path)}: {error.strerror}. Nothing was changed. {remedy}") from None
