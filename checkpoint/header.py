"""The header of a safetensors file, checked before anything is believed.

The safetensors library reads through a memory map, which counts against RAM, and writes only whole dictionaries.
"""

import json
import math
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ..errors import OctavoError, quoted
from ..kernels.gguf_types import BLOCK_TYPES

LARGEST_HEADER = 64 << 20
MOST_TENSORS = 100_000  # diffusion checkpoints hold under 10,000
DEEPEST_JSON = 32
_MOST_JSON_VALUES = 4_000_000
_LONGEST_NAME = 512
MOST_DIMENSIONS = 16
_MOST_VALUES = 1 << 48

DTYPES = {
    code: getattr(torch, name)
    for code, name in {
        **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64"},
        **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "BOOL": "bool"},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
    if hasattr(torch, name)
}

AGAIN = "Download it again."
_PICKLE = (
    "a pickled checkpoint, which Octavo never unpickles. "
    "Open it with ComfyUI's own loader, then use OctavoQuantizeModel."
)
_OTHER_KINDS = {
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): _PICKLE,
    (b"<",): "a web page, perhaps a sign-in or error page. Download the model itself.",
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`, or download the model itself.",
    (b"{",): "JSON text, perhaps a server's error message. Download the model itself.",
}


class LimitError(ValueError):
    """A file is past one of the limits that bound the time to open it. It may be undamaged."""

    def error_for(self, path: Path) -> OctavoError:
        return OctavoError(
            f"{quoted(path)} is past a limit that no known model comes near: {self}. Check that it is the right file."
        )


class Header(NamedTuple):
    entries: dict[str, "Entry"]
    metadata: dict[str, str]
    quirks: list[str]  # what is odd about the file, and makes the safetensors library refuse it


class Entry(NamedTuple):
    """Where a tensor is."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # from the start of the file
    block_type: str = ""  # a key of BLOCK_TYPES, for GGUF blocks. `dtype` is then what they are decoded to.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if kind := BLOCK_TYPES.get(self.block_type):
            return self.numel // kind.values * kind.nbytes
        return self.numel * self.dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_tensor_count(count: int) -> None:
    if count > MOST_TENSORS:
        raise LimitError(f"it lists {count:,} tensors, and the limit is {MOST_TENSORS:,}")


def check_name(name: str) -> None:
    if len(name) > _LONGEST_NAME:
        raise LimitError(f"the name {quoted(name)} is longer than {_LONGEST_NAME} characters")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{quoted(key)} has two values")
        found[key] = value
    return found


def json_object(text: str | bytes) -> dict[str, Any]:
    """Parse a JSON object of bounded depth and size, or raise a ValueError that says why not."""
    too_deep = ValueError(f"it is nested more than {DEEPEST_JSON} deep")
    text = text if isinstance(text, str) else text.decode("utf-8-sig")
    if sum(map(text.count, "{[,")) > _MOST_JSON_VALUES:
        raise LimitError(f"its JSON has more than {_MOST_JSON_VALUES:,} values")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    if not isinstance(document, dict):
        raise ValueError(f"{quoted(document)} is not an object")
    level: list[Any] = [document]
    for _ in range(DEEPEST_JSON):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return document


def _header_length(path: Path, start: bytes, size: int) -> int:
    length = int.from_bytes(start[:8], "little")
    if not size:
        raise OctavoError(f"{quoted(path)} is empty. {AGAIN}")
    if start[8:].lstrip()[:1] != b"{" or b"\0" not in start[4:8]:
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
        kinds = (kind for marks, kind in _OTHER_KINDS.items() if text.startswith(marks))
        kind = next(kinds, f"something that starts with {start[:12]!r}. {AGAIN}")
        raise OctavoError(f"{quoted(path)} is not a safetensors file but {kind}")
    if 8 + length > size:
        raise OctavoError(f"{quoted(path)} is cut off inside its header, after {size} bytes. {AGAIN}")
    if length > LARGEST_HEADER:
        raise LimitError(f"its header has {length} bytes, and the limit is {LARGEST_HEADER}").error_for(path)
    return length


def _whole_numbers(value: Any, most: int) -> bool:
    return isinstance(value, list) and len(value) <= most and all(type(n) is int and n >= 0 for n in value)


def _entry(path: Path, name: str, info: Any, base: int) -> Entry:
    fields = info if isinstance(info, dict) else {}
    dtype, shape, offsets = (fields.get(key, "missing") for key in ("dtype", "shape", "data_offsets"))
    check_name(name)
    if not isinstance(dtype, str) or "dtype" not in fields:
        raise ValueError(f"tensor {quoted(name)} has no dtype")
    if dtype not in DTYPES:
        raise OctavoError(
            f"{quoted(path)} holds tensor {quoted(name)} as {quoted(dtype)}, an unknown dtype. "
            "Use the loader of the tool that made it, or quantize the float original."
        )
    if not _whole_numbers(shape, MOST_DIMENSIONS) or math.prod(side or 1 for side in shape) > _MOST_VALUES:
        raise ValueError(f"tensor {quoted(name)} has the impossible shape {quoted(shape)}")
    entry = Entry(path, DTYPES[dtype], tuple(shape), base)
    if not _whole_numbers(offsets, 2) or len(offsets) != 2 or offsets[1] - offsets[0] != entry.nbytes:
        raise ValueError(f"tensor {quoted(name)} needs {entry.nbytes} bytes but has the offsets {quoted(offsets)}")
    return entry._replace(start=base + offsets[0])


def end_of_data(entries: dict[str, Entry], end: int) -> int:
    """Where the last tensor ends, given where the header does. Tensors that overlap raise a ValueError."""
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if entry.start < end:
            raise ValueError(f"tensor {quoted(name)} starts before the one before it ends")
        end = entry.start + entry.nbytes
    return end


def read_header(path: Path, file: BinaryIO, size: int) -> Header:
    """The header of a file of `size` bytes."""
    length = _header_length(path, file.read(64), size)
    file.seek(8)
    text = file.read(length)
    try:
        check_tensor_count(text.count(b'"data_offsets"'))  # before parsing, which takes most of the time
        document = json_object(text.rstrip(b"\0"))
        metadata = document.pop("__metadata__", None)
        metadata = {} if metadata is None else metadata
        if not isinstance(metadata, dict):
            raise ValueError("its metadata is not an object")
        check_tensor_count(len(document))
        entries = {name: _entry(path, name, info, 8 + length) for name, info in document.items()}
        end = end_of_data(entries, 8 + length)
    except OctavoError:
        raise
    except LimitError as error:
        raise error.error_for(path) from None
    except ValueError as error:
        raise OctavoError(f"{quoted(path)} has a bad JSON header: {error}. {AGAIN}") from None
    if size < end:
        raise OctavoError(f"{quoted(path)} is cut off: it has {size} of its {end} bytes. {AGAIN}")
    unused = size - 8 - length - sum(entry.nbytes for entry in entries.values())
    as_text = {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
    quirks = {
        f"{unused} bytes that belong to no tensor": unused > 0,
        "a header padded with zero bytes": text.endswith(b"\0"),
        "metadata that is not text": as_text != metadata,
    }
    return Header(entries, as_text, [quirk for quirk, found in quirks.items() if found])
