"""What a file holds about one layer, before anything is made of it."""

from dataclasses import dataclass

import torch

from ..errors import OctavoError
from .header import Entry
from .reader import TensorFile
from .tags import E4M3, E5M2, INT8, MXFP8, RawTag

MATRIX = "quarot_hadamard"
CODE_DTYPES = {INT8: torch.int8, E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2, MXFP8: torch.float8_e4m3fn}
SHORT_NAMES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}


@dataclass
class Clues:
    file: TensorFile
    key: str
    parts: dict[str, Entry]  # its tensors other than the bias, by what follows `key`
    header_tag: RawTag | None
    header_key: str  # its name in the header, which may have another prefix
    legacy: Entry | None  # the file's `scaled_fp8` marker

    def refusal(self, cause: str, remedy: str = "") -> OctavoError:
        return self.file.refusal(self.key, cause, remedy)

    def one_of(self, names: tuple[str, ...]) -> str | None:
        found = [name for name in names if name in self.parts]
        if len(found) > 1:
            raise self.refusal(f"has both {found[0]} and {found[1]}, and nothing says which one applies")
        return found[0] if found else None

    def read(self, part: str) -> torch.Tensor:
        return self.file.read(f"{self.key}.{part}")
