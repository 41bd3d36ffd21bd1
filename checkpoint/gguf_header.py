"""The header of a GGUF file, read by the gguf package: where its tensors are, and its key-value fields."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import OctavoError, first_line, quoted
from ..kernels.gguf_types import BLOCK_TYPES
from .header import (
    AGAIN,
    LARGEST_HEADER,
    MOST_DIMENSIONS,
    Entry,
    LimitError,
    check_name,
    check_tensor_count,
    end_of_data,
)

MAGIC = b"GGUF"
_MOST_VALUES = 2_000_000  # numbers and strings in a header; the largest vocabularies take about 1,000,000
_MOST_FIELDS = 20_000  # a file has a few dozen, and one for each tensor that was reshaped
_RESHAPED = "comfy.gguf.orig_shape."  # ComfyUI-GGUF stores some tensors as [n, 256], to make them whole blocks
_PLAIN_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}


class GgufHeader(NamedTuple):
    entries: dict[str, Entry]
    fields: dict[str, Any]
    """Numbers, text and lists of those. Text in a list stays bytes, since a vocabulary may hold parts of characters."""


def _check_end(end: int, size: int) -> None:
    """For where a value in the header ends, in a file of `size` bytes."""
    if end > size:
        raise EOFError
    if end > LARGEST_HEADER:
        raise LimitError(f"its header has at least {end:,} bytes, and the limit is {LARGEST_HEADER:,}")


def _strings(data: np.ndarray, offset: int, count: int) -> tuple[list[memoryview], int]:
    """Strings that each follow their 64-bit length, and where the last one ends."""
    view, strings = data.data, []
    for _ in range(count):
        start = offset + 8
        offset = start + int.from_bytes(view[offset:start], "little")
        _check_end(offset, len(view))
        strings.append(view[start:offset])
    return strings, offset


def _reader(path: Path) -> Any:
    import gguf

    class BoundedReader(gguf.GGUFReader):
        """The package's reader goes on past the end of a damaged file, and takes seconds over a vocabulary."""

        values = fields_and_lists = 0
        in_header = True

        def _count(self, values: int = 0, fields: int = 0) -> None:
            self.values += values
            self.fields_and_lists += fields
            if self.values > _MOST_VALUES:
                raise LimitError(f"its header has more than {_MOST_VALUES:,} values")
            if self.fields_and_lists > _MOST_FIELDS:
                raise LimitError(f"its header has more than {_MOST_FIELDS:,} fields")

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self._count(1)
            end = int(offset) + int(count) * np.dtype(dtype).itemsize
            if self.in_header or end > len(self.data):
                _check_end(end, len(self.data))
            return np.frombuffer(self.data, dtype, int(count), offset)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            """A field's size, its parts, which of those are its values, and its types. Flat lists are read here."""
            kinds = gguf.GGUFValueType
            if raw_type != kinds.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            kind, length = kinds(self._get(orig_offs, np.uint32)[0]), int(self._get(orig_offs + 4, np.uint64)[0])
            if length > len(self.data):
                raise EOFError
            self._count(length)
            if kind == kinds.ARRAY:
                self._count(fields=length)
                return super()._get_field_parts(orig_offs, raw_type)
            start = orig_offs + 12
            if kind == kinds.STRING:
                parts, end = _strings(self.data, start, length)
            else:
                parts = [self._get(start, self.gguf_scalar_to_np[kind], length)]
                end = start + parts[0].nbytes
            return end - orig_offs, parts, list(range(len(parts))), [kinds.ARRAY, kind]

        def _build_fields(self, offs: int, count: int) -> int:
            if self.byte_order != "I":
                raise ValueError("it is big-endian")
            check_tensor_count(self.fields["GGUF.tensor_count"].contents())
            self._count(fields=int(count))
            return super()._build_fields(offs, count)

        def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
            for field in fields:
                check_name(field.name)
                if (rank := int(field.parts[2][0])) > MOST_DIMENSIONS:
                    raise LimitError(
                        f"{quoted(field.name)} has {rank:,} dimensions, and the limit is {MOST_DIMENSIONS}"
                    )
            self.in_header = False
            super()._build_tensors(start_offs, fields)

    return BoundedReader(path)


def _contents(field: Any) -> Any:
    kinds = [kind.name for kind in field.types]
    parts = [field.parts[index] for index in field.data]
    if kinds[-1] == "STRING":
        texts = [part.tobytes() for part in parts]
        return texts if kinds[0] == "ARRAY" else texts[0].decode(errors="replace")
    numbers = [number for part in parts for number in part.tolist()]
    return numbers if kinds[0] == "ARRAY" else numbers[0]


def _entry(path: Path, tensor: Any, fields: dict[str, Any]) -> Entry:
    kind, shape = tensor.tensor_type.name, tensor.shape.tolist()[::-1]
    if kind not in _PLAIN_TYPES and kind not in BLOCK_TYPES:
        raise OctavoError(
            f"{quoted(path)} holds tensor {quoted(tensor.name)} as {kind}, a GGUF type that Octavo does not read. "
            f"Get a file in one of these: {', '.join(BLOCK_TYPES)}."
        )
    original = fields.get(_RESHAPED + tensor.name, shape)
    is_shape = isinstance(original, list) and all(type(side) is int and side >= 0 for side in original)
    if not is_shape or math.prod(original) != math.prod(shape):
        raise ValueError(f"tensor {quoted(tensor.name)} of shape {shape} cannot have been {quoted(original)}")
    dtype = _PLAIN_TYPES.get(kind, torch.float32)
    return Entry(path, dtype, tuple(original), tensor.data_offset, kind if kind in BLOCK_TYPES else "")


def read_gguf_header(path: Path) -> GgufHeader:
    """Nothing in the result refers to the file's map, which is closed with the reader."""
    try:
        reader = _reader(path)
        fields = {name: _contents(field) for name, field in reader.fields.items()}
        entries = {tensor.name: _entry(path, tensor, fields) for tensor in reader.tensors}
        end_of_data(entries, int(reader.data_offset))
    except OctavoError:
        raise
    except LimitError as error:
        raise error.error_for(path) from None
    except EOFError:
        raise OctavoError(f"{quoted(path)} is cut off: its {path.stat().st_size} bytes are too few. {AGAIN}") from None
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise OctavoError(
            f"{quoted(path)} has a GGUF header that cannot be read ({first_line(error)}). "
            "If it is a new kind of file, update the gguf package. Otherwise download it again."
        ) from None
    if fields.get("split.count", 1) not in (0, 1):
        raise OctavoError(f"{quoted(path)} is one part of a split GGUF. Join them with `llama-gguf-split --merge`.")
    return GgufHeader(entries, fields)
