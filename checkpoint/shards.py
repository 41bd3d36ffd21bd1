"""Finding the files of a model that is split into shards."""

import os
import re
from pathlib import Path

from ..errors import OctavoError, quoted
from .header import AGAIN, LARGEST_HEADER, LimitError, check_tensor_count, json_object

_SHARD = re.compile(r"(.+)-(\d{5,6})(-of-(\d{5,6}).*\.safetensors)")
_INDEXES = "*.safetensors.index*.json"  # a variant's is named `.index.fp16.json`


def _lists(index: Path, shard: Path) -> bool:
    """Whether a file names this shard. One that cannot be read names none."""
    if not os.path.isfile(index):
        return False
    try:
        with open(index, "rb") as file:
            return b'"%s"' % os.fsencode(shard.name) in file.read(LARGEST_HEADER)
    except OSError:
        return False


def _index_beside(shard: Path) -> Path | None:
    """The index that lists a shard. Names alone cannot tell whether a set numbered from 0 is whole."""
    if not _SHARD.fullmatch(shard.name) or not os.path.exists(shard):
        return None
    return next((index for index in sorted(shard.parent.glob(_INDEXES)) if _lists(index, shard)), None)


def index_of(path: Path) -> Path | None:
    """The shard index that a path stands for: itself, a shard's, or a folder's only one."""
    if not os.path.isdir(path):
        return path if path.suffix.lower() == ".json" else _index_beside(path)
    found = sorted(path.glob(_INDEXES))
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
        sibling = path.with_name(f"{shard[1]}-{number:0{len(shard[2])}}{shard[3]}")
        if os.path.exists(sibling):
            found.append(sibling)
        elif number > 0 and len(found) < total:  # some sets are numbered from 0
            raise OctavoError(f"{quoted(path)} is one shard of a model. Put {quoted(sibling.name)} beside it.")
    return found


def parse_index(index: Path, text: bytes) -> dict[str, Path]:
    """The shard that holds each tensor."""
    try:
        if len(text) > LARGEST_HEADER:
            raise LimitError(f"it is longer than {LARGEST_HEADER} bytes")
        shards = json_object(text).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise ValueError('it has no "weight_map"')
        check_tensor_count(len(shards))
        for name in shards.values():
            if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0\ud800-\udfff]+", name):
                raise ValueError(f"{quoted(name)} is not the name of a file beside it")
    except LimitError as error:
        raise error.error_for(index) from None
    except ValueError as error:
        remedy = f"Name one of the .safetensors files instead. If this is the index: {AGAIN.lower()}"
        raise OctavoError(f"{quoted(index)} is not a shard index: {error}. {remedy}") from None
    paths = {name: index.parent / name for name in set(shards.values())}
    if missing := [name for name, path in paths.items() if not os.path.exists(path)]:
        raise OctavoError(f"{quoted(index)} lists the shard {quoted(min(missing))}. Put that file beside it.")
    return {tensor: paths[name] for tensor, name in shards.items()}
