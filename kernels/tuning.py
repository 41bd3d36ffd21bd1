"""Where `octavo bench --tune` keeps the tile speeds that it measured on this machine's cards."""

import functools
import json
import math
import os
from pathlib import Path

from ..errors import quoted, warn_once
from .hardware import Card

_VERSION = 1


def path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(cache, "octavo", "tiles.json")


@functools.cache
def _cards(file: Path) -> dict[str, dict[str, float]]:
    try:
        stored = json.loads(file.read_bytes())
        if stored["version"] != _VERSION:
            raise ValueError(f"it is version {stored['version']}, and this release reads {_VERSION}")
        if not all(0 < speed < math.inf for card in stored["cards"].values() for speed in card.values()):
            raise ValueError("a speed is not a positive number")
        return stored["cards"]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        warn_once(f"ignoring {quoted(file)} ({error}). Run `octavo bench --tune` again, or delete it.")
        return {}


def speeds(card: Card) -> dict[str, float]:
    """Each measured tile's speed on this model of card, by the tile's name."""
    return _cards(path()).get(card.name, {})


def store(card: Card, measured: dict[str, float]) -> Path:
    target = path()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_suffix(".tmp")
    draft.write_text(
        json.dumps({"version": _VERSION, "cards": {**_cards(target), card.name: measured}}, indent=2) + "\n"
    )
    _cards.cache_clear()
    return draft.replace(target)
