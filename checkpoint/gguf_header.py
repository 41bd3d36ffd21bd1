"""The header of a GGUF file, read by the gguf package: where its tensors are, and its key-value fields."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import OctavoError, first_line, quoted
from ..kernels.gguf_types import BLOCK_TYPES
from .header import AGAIN, Entry, LimitError, check_tensor_count, end_of_data

MAGIC = b"GGUF"
_MOST_READS = 4_000_000  # of numbers and strings in a header; the largest vocabularies take 1,800,000
_RESHAPED = "comfy.gguf.orig_shape."  # ComfyUI-GGUF stores some tensors as [n, 256], to make them whole blocks
_PLAIN_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}


class GgufHeader(NamedTuple):
    entries: dict[str, Entry]
    fields: dict[str, Any]
    """Numbers, text and lists of those. Text in a list stays bytes, since a vocabulary may hold parts of characters."""


def _reader(path: Path) -> Any:
    try:
        import gguf
    except ImportError:
        raise OctavoError(
            f"{quoted(path)} is a GGUF file, which needs the gguf package. Install Octavo's requirements.txt again."
        ) from None

    class BoundedReader(gguf.GGUFReader):
        """The package's own reads go on past the end of the file, for as long as a damaged count says."""

        reads = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self.reads += 1
            if self.reads > _MOST_READS:
                raise LimitError(f"its header has more than {_MOST_READS:,} values")
            if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise EOFError
            return np.frombuffer(self.data, dtype, int(count), offset)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type == gguf.GGUFValueType.ARRAY:  # its items' type comes first, and then its length
                length = int(self._get(orig_offs + 4, np.uint64)[0])
                if length > len(self.data):
                    raise EOFError
                if length > _MOST_READS:
                    raise LimitError(f"its header has a list of more than {_MOST_READS:,} values")
            return super()._get_field_parts(orig_offs, raw_type)

        def _build_fields(self, offs: int, count: int) -> int:
            if self.byte_order != "I":
                raise ValueError("it is big-endian")
            check_tensor_count(self.fields["GGUF.tensor_count"].contents())
            return super()._build_fields(offs, count)

    return BoundedReader(path)


def _contents(field: Any) -> Any:
    kinds = [kind.name for kind in field.types]
    parts = [field.parts[index] for index in field.data]
    if kinds[-1] == "STRING":
        texts = [part.tobytes() for part in parts]
        return texts if kinds[0] == "ARRAY" else texts[0].decode(errors="replace")
    numbers = [part.item() for part in parts]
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
