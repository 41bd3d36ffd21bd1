"""The files that Save Model has written since ComfyUI started, so that a cached run notices one that has gone."""

from pathlib import Path

from ..workflow import current_signature

_Stamp = tuple[int, int]

_written: dict[str, list[tuple[Path, _Stamp | None]]] = {}  # by the signature of the node that wrote them


def _stamp(path: Path) -> _Stamp | None:
    """It tells a file from a later one that has taken its name."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def remember(path: Path) -> None:
    """Note that the running node wrote this file."""
    _written.setdefault(current_signature(), []).append((path, _stamp(path)))


def lost_files() -> list[int]:
    """Which of the running node's files have been deleted, moved or changed. Writing another does not alter it."""
    written = _written.get(current_signature(), [])
    return [number for number, (path, stamp) in enumerate(written) if _stamp(path) != stamp]
