"""One layer's tensors and quantization metadata, before its format is detected."""

from dataclasses import dataclass

import torch

from ..errors import OctavoError
from .header import Entry
from .layer_metadata import E4M3_NAME, E5M2_NAME, INT8_NAME, MXFP8_NAME, RawMetadata
from .reader import TensorFile

MATRIX = "quarot_hadamard"
CODE_DTYPES = {
    INT8_NAME: torch.int8,
    E4M3_NAME: torch.float8_e4m3fn,
    E5M2_NAME: torch.float8_e5m2,
    MXFP8_NAME: torch.float8_e4m3fn,
}
SHORT_NAMES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}


@dataclass
class RawLayer:
    file: TensorFile
    key: str
    parts: dict[str, Entry]  # its tensors other than the bias, by what follows `key`
    header_metadata: RawMetadata | None
    header_key: str  # its name in the header, which may have another prefix
    legacy: Entry | None  # the file's `scaled_fp8` marker

    def error_for(self, cause: str, remedy: str = "") -> OctavoError:
        return self.file.error_for(self.key, cause, remedy)

    def one_of(self, names: tuple[str, ...]) -> str | None:
        found = [name for name in names if name in self.parts]
        if len(found) > 1:
            raise self.error_for(f"has both {found[0]} and {found[1]}, and nothing says which one applies")
        return found[0] if found else None

    def read(self, part: str) -> torch.Tensor:
        return self.file.read(f"{self.key}.{part}")
