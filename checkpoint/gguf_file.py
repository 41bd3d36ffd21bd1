"""A GGUF file, offered as a safetensors one is, and its layers, which stay in their blocks."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..errors import OctavoError, first_line, log, quoted, warn_once
from ..kernels.gguf_types import BLOCK_TYPES
from ..kernels.reference.gguf_torch import decode_gguf, has_finite_scales
from ..quant.formats import Weight
from ..quant.formats.gguf import Gguf
from .gguf_contents import Contents
from .gguf_encoders import PROJECTORS, add_vision_tower, encoder_contents, is_language_model, is_tower_of
from .gguf_header import MAGIC, GgufHeader, read_gguf_header
from .gguf_shapes import with_model_shapes
from .header import AGAIN, Entry
from .reader import CPU, DAMAGED, TensorFile
from .stored import Stored

GGUF_SUFFIX = ".gguf"
FROM_GGUF = "octavo_from_gguf"
"""A metadata key, which a converted file keeps: the float16 of such a file says nothing about the model's dtype."""

_CONTAINER_FIELDS = (
    "GGUF.",
    "general.",
    "tokenizer.",
    "quantize.",
)  # others, like LTX's config, are the model's
_QUANTIZATION_IN_A_NAME = re.compile(r"[-_.]?(ud-)?(i?q\d\w*|b?f(16|32))$")
_TOWER_NAME = re.compile(r"mmproj.*\.gguf$", re.IGNORECASE)


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """By its first bytes, whatever its name. A file that cannot be opened is not, and its reader then says why."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def towers_beside(path: Path) -> list[Path]:
    """The `mmproj` files in a GGUF encoder's folder, starting with those that have its name in theirs."""
    model = _QUANTIZATION_IN_A_NAME.sub("", path.stem.lower())
    found = (other for other in path.parent.iterdir() if _TOWER_NAME.search(other.name) and is_gguf(other))
    return sorted(found, key=lambda other: (model not in other.name.lower(), other.name))


def _as_bytes(entry: Entry) -> Entry:
    """An entry in blocks as int8: [rows, bytes a row] where rows are whole blocks, and otherwise one row."""
    rows = entry.shape[0] if entry.shape[-1] % BLOCK_TYPES[entry.block_type].values == 0 else 1
    return Entry(entry.path, torch.int8, (rows, entry.nbytes // max(rows, 1)), entry.start)


class GgufFile(TensorFile):
    """`read` decodes a tensor's blocks, and `blocks` gives them as they are. Only blocks are mapped."""

    def _header(self, path: Path) -> GgufHeader:
        with self._open(path):
            return read_gguf_header(path)

    def _read_headers(self) -> None:
        try:
            self._read_contents()
        except ImportError as error:  # they are imported only here, so an update without them loses only GGUF
            raise OctavoError(
                f"{quoted(self.path)} is a GGUF file, which needs the gguf and protobuf packages "
                f"({first_line(error)}). Install Octavo's requirements.txt again."
            ) from None

    def _read_contents(self) -> None:
        header = self._header(self.path)
        if "clip.projector_type" in header.fields:
            raise OctavoError(f"{quoted(self.path)} is a vision tower. Pick the text encoder that it goes with.")
        try:
            self._contents = self._encoder(header) if is_language_model(header) else Contents(header.entries)
        except OctavoError:
            raise
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise OctavoError(f"{quoted(self.path)} is not as llama.cpp writes it ({cause}). {AGAIN}") from None
        self.entries = with_model_shapes(self._contents.entries)
        texts = {key: value for key, value in header.fields.items() if isinstance(value, str)}
        self.metadata = {key: value for key, value in texts.items() if not key.startswith(_CONTAINER_FIELDS)}
        if any(entry.block_type for entry in self.entries.values()):
            self.metadata[FROM_GGUF] = "true"
        self.shard_metadata = [self.metadata]

    def _encoder(self, header: GgufHeader) -> Contents:
        contents, architecture = encoder_contents(header, self.path), header.fields["general.architecture"]
        if architecture not in PROJECTORS:
            return contents
        name, remedy = quoted(self.path.name), "Put its mmproj file, from the same download page, in the same folder."
        if found := self._find_tower(header):
            log.info("Octavo: %s takes its vision tower from %s.", name, quoted(found[1].name))
            add_vision_tower(contents, architecture, *found)
        elif architecture == "qwen3vl":
            raise OctavoError(f"{name} has no vision tower, and ComfyUI would run it as plain Qwen3. {remedy}")
        else:
            warn_once(f"{name} has no vision tower, which a prompt with a picture needs. {remedy}")
        return contents

    def _find_tower(self, encoder: GgufHeader) -> tuple[GgufHeader, Path] | None:
        for path in towers_beside(self.path):
            try:
                header = self._header(path)
            except OctavoError as error:  # it may be another model's
                warn_once(str(error))
                continue
            if is_tower_of(header, encoder):
                return header, path
        return None

    def _as_stored(self, name: str, entry: Entry, device: torch.device) -> Tensor:
        """An entry's values or, if it is in blocks, its bytes."""
        tensor = self._read_entry(_as_bytes(entry) if entry.block_type else entry, device)
        reorder = self._contents.reordered.get(name)
        return reorder(tensor) if reorder else tensor

    def _values(self, name: str, entry: Entry, device: torch.device) -> Tensor:
        tensor = self._as_stored(name, entry, device)
        if not entry.block_type:
            return tensor
        width = BLOCK_TYPES[entry.block_type].values
        return decode_gguf(tensor, entry.block_type, width, entry.dtype).view(entry.shape)

    def read(self, name: str, device: torch.device = CPU, rows: int | None = None) -> Tensor:
        if make := self._contents.made.get(name):
            tensor = make(lambda entry: self._values(name, entry, device)).to(device)
        else:
            tensor = self._values(name, self.entries[name], device)
        return tensor if rows is None else tensor[:rows]

    def share(self, name: str) -> Tensor:
        return self.read(name)

    def mappable(self) -> dict[str, Entry]:
        """The bytes of each tensor whose blocks are used in the file's own order."""
        changed = self._contents.reordered.keys() | self._contents.made.keys()
        entries = ((name, entry) for name, entry in self.entries.items() if name not in changed)
        return {name: _as_bytes(entry) for name, entry in entries if entry.block_type and entry.numel}

    def has_blocks(self, name: str) -> bool:
        """Whether `blocks` can give a tensor: not if its values have to be decoded to be put in order."""
        return name not in self._contents.made

    def blocks(self, name: str) -> Tensor:
        """The bytes of a tensor that is in blocks, as int8."""
        return self._as_stored(name, self.entries[name], CPU)


def open_file(path: str | os.PathLike[str]) -> TensorFile:
    """A GGUF or safetensors file, or a set of shards."""
    return GgufFile(path) if is_gguf(path) else TensorFile(path)


@dataclass(kw_only=True)
class GgufLayer(Stored):
    """A weight in GGUF blocks."""

    file: GgufFile

    @classmethod
    def of(cls, file: GgufFile, key: str) -> "GgufLayer":
        entry = file.entries[f"{key}.weight"]
        can_stay = len(entry.shape) == 2 and file.has_blocks(f"{key}.weight")
        format = Gguf(entry.block_type, entry.shape[1]) if can_stay else None
        return cls(
            file=file, key=key, shape=entry.shape, label=entry.block_type, rounded=True, plain=False, format=format
        )

    def weight(self, device: torch.device) -> Weight:
        assert self.format is not None, "only a layer with a format has a Weight"
        name = f"{self.key}.weight"
        blocks = self.file.blocks(name)  # not through the map, where each page that is touched would count against RAM
        if not has_finite_scales(blocks, self.label):
            raise self.file.error_for(self.key, "has scales that are not finite (NaN or infinity)", DAMAGED)
        blocks = self.file.mapped.get(name, blocks)
        return Weight(self.format, blocks, torch.ones(()), (self.shape[0], self.shape[1])).to(device)
