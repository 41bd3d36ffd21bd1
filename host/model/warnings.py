"""A model's one record of warnings. It is a wrapper of the patcher, so clones share it and it sees each run."""

from typing import Any

from comfy.patcher_extension import WrappersMP

from ...errors import collect_warnings, collected_warnings
from ..protocols import Executor, Patcher
from ..ui.screen import show_warning

_KEY = "octavo_warnings"


class _Record:
    def __init__(self, from_nodes: list[str]) -> None:
        self.from_nodes = from_nodes  # the one that made the model, and those before it
        self.from_latest_run: list[str] = []

    def __call__(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        for warning in self.from_nodes:  # ComfyUI does not run a cached node again
            show_warning(warning)
        with collect_warnings() as self.from_latest_run:
            return executor(*args, **kwargs)


def _record_of(patcher: Patcher) -> _Record:
    return next(iter(patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, _KEY)), _Record([]))


def keep_warnings(patcher: Patcher) -> Patcher:
    """Give a node's result a record of its own: the warnings that it inherited, and those of the node so far."""
    record = _Record(list(dict.fromkeys([*_record_of(patcher).from_nodes, *collected_warnings()])))
    others = patcher.wrappers.get(WrappersMP.OUTER_SAMPLE, {})
    others.pop(_KEY, None)
    patcher.wrappers[WrappersMP.OUTER_SAMPLE] = {_KEY: [record], **others}  # the first is the outermost
    return patcher


def warnings_of(patcher: Patcher) -> list[str]:
    """The warnings from making this model, and from its latest sampling run."""
    record = _record_of(patcher)
    return list(dict.fromkeys([*record.from_nodes, *record.from_latest_run]))
