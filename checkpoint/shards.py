"""Finding the files of a model that is split into shards."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import OctavoError, quoted, warn_once
from ..quant.blocks import stack_of
from .header import AGAIN, LARGEST_HEADER, LimitError, check_tensor_count, json_object

_SHARD = re.compile(r"(.+)-(\d{5,6})(-of-(\d{5,6}).*\.safetensors)", re.IGNORECASE)
_INDEX = re.compile(r"(.*)\.safetensors\.index(.*)\.json", re.IGNORECASE)  # a variant's is named `.index.fp16.json`


def _folded(name: str) -> str:
    """A file's name without what Windows and macOS ignore: letter case, and how accents are composed."""
    return unicodedata.normalize("NFC", name).casefold()


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:  # its files may still be readable by name
        return []


def _indexes_in(folder: Path) -> list[Path]:
    return [path for path in _files_in(folder) if _INDEX.fullmatch(path.name) and os.path.isfile(path)]


def _weight_map(text: bytes) -> dict[str, str]:
    """The name of the shard that holds each tensor, or a ValueError that says why this is no index."""
    if len(text) > LARGEST_HEADER:
        raise LimitError(f"it is longer than {LARGEST_HEADER} bytes")
    shards: Any = json_object(text.decode(json.detect_encoding(text))).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError('it has no "weight_map"')
    check_tensor_count(len(shards))
    for name in shards.values():
        if not isinstance(name, str) or not re.fullmatch(r"(\./)?[^/\\:\0\ud800-\udfff]+", name):
            raise ValueError(f"{quoted(name)} is not the name of a file beside it")
    return {tensor: name.removeprefix("./") for tensor, name in shards.items()}


def _numbered(path: Path, shard: re.Match[str], number: int) -> Path:
    return path.with_name(f"{shard[1]}-{number:0{len(shard[2])}}{shard[3]}")


def _may_lack_its_last(path: Path) -> bool:
    """A set that is numbered from 0 ends at its total or one before, and its names do not say which."""
    if (shard := _SHARD.fullmatch(path.name)) is None:
        return False
    first, last = (_numbered(path, shard, number) for number in (0, int(shard[4])))
    return os.path.exists(first) and not os.path.exists(last)


def _is_named_after(index: Path, path: Path) -> bool:
    """Whether an index has the stem of a shard, which may include the variant."""
    named, shard = _INDEX.fullmatch(_folded(index.name)), _SHARD.fullmatch(_folded(path.name))
    return named is not None and shard is not None and shard[1] in (named[1], named[1] + named[2])


def _found(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """The files that an index means by these names. Another spelling counts only if no file has the listed one."""
    beside = {_folded(path.name): path for path in _files_in(folder)}
    paths = {name: folder / name if os.path.exists(folder / name) else beside.get(_folded(name)) for name in names}
    return {name: path for name, path in paths.items() if path is not None and os.path.exists(path)}


def _index_beside(path: Path) -> Path | None:
    """The index that lists a file among others. A damaged one counts if only it could say that the set is whole."""
    damaged = None
    for index in _indexes_in(path.parent) if os.path.exists(path) else []:
        try:
            with open(index, "rb") as file:
                names = set(_weight_map(file.read(LARGEST_HEADER + 1)).values())
        except (OSError, ValueError):
            if _is_named_after(index, path):
                damaged = damaged or index
            continue
        alike = [name for name in names if _folded(name) == _folded(path.name)]
        if len(names) > 1 and any(map(path.samefile, _found(path.parent, alike).values())):
            return index
    return damaged if _may_lack_its_last(path) else None


def index_of(path: Path) -> Path | None:
    """The shard index that a path stands for: itself, a shard's, or a folder's only one."""
    if not os.path.isdir(path):
        return path if path.suffix.lower() == ".json" else _index_beside(path)
    found = _indexes_in(path)
    if len(found) != 1:
        raise OctavoError(f"{quoted(path)} is a folder with {len(found)} shard indexes. Name one file in it.")
    return found[0]


def with_other_shards(path: Path) -> list[Path]:
    """A file, or all the shards that its name says it belongs with. No index is needed."""
    shard = _SHARD.fullmatch(path.name)
    if shard is None or int(shard[4]) < 2 or not os.path.exists(path):
        return [path]
    found = []
    total = int(shard[4])
    for number in range(total + 1):
        sibling = _numbered(path, shard, number)
        if os.path.exists(sibling):
            found.append(sibling)
        elif number > 0 and len(found) < total:  # some sets are numbered from 0
            raise OctavoError(f"{quoted(path)} is one shard of a model. Put {quoted(sibling.name)} beside it.")
    return found


def _stacks(tensors: Iterable[str]) -> set[str]:
    return set(filter(None, map(stack_of, tensors)))


def _check_absent(index: Path, shards: dict[str, str], present: dict[str, Path]) -> None:
    """An index may list an optional extra, such as `mtp.safetensors`. The check against the model will judge that.

    It could not tell that a model has lost its last blocks, so a file with any of those is a shard by any name.
    """
    absent = sorted(set(shards.values()) - present.keys())
    if not absent:
        return
    stacks = _stacks(tensor for tensor, name in shards.items() if name in present)
    with_blocks = {name for tensor, name in shards.items() if _stacks([tensor]) & stacks}
    for name in absent:
        if not present or _SHARD.fullmatch(name) or name in with_blocks:
            raise OctavoError(f"{quoted(index)} lists the shard {quoted(name)}. Put that file beside it.")
    warn_once(f"{quoted(index.name)} also lists {quoted(absent[0])}, which is not beside it, so it is left out.")


def parse_index(index: Path, text: bytes) -> dict[str, Path]:
    """The shard that holds each tensor."""
    try:
        shards = _weight_map(text)
    except LimitError as error:
        raise error.error_for(index) from None
    except ValueError as error:
        remedy = f"If it is another kind of file, name a .safetensors file instead. Otherwise: {AGAIN.lower()}"
        raise OctavoError(f"{quoted(index)} is not a shard index: {error}. {remedy}") from None
    paths = _found(index.parent, set(shards.values()))
    _check_absent(index, shards, paths)
    return {tensor: paths[name] for tensor, name in shards.items() if name in paths}
