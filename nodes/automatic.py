"""How an Accelerate node behaves when the setting has added it, and so is in nobody's graph."""

import functools
from collections.abc import Callable
from typing import Any

import comfy.model_management
from comfy_api.latest import io

from ..errors import collect_warnings, first_line, is_out_of_memory, log, warn_once
from ..host.ui.screen import current_node, show_text
from ..host.wiring.setting import is_automatic

_Execute = Callable[..., io.NodeOutput]


def may_be_automatic(input: str) -> Callable[[_Execute], _Execute]:
    """For `execute`. If it fails there, what came at `input` goes on unchanged, so that only the user's own nodes raise
    errors. Its text goes to the browser alone: programs that read the history expect only their own nodes.
    """

    def decorate(execute: _Execute) -> _Execute:
        @functools.wraps(execute)
        def guarded(cls: type, *args: Any, **inputs: Any) -> io.NodeOutput:
            if (node := current_node()) is None or not is_automatic(node):
                return execute(cls, *args, **inputs)
            if inputs[input] is None:  # a checkpoint lacks that part, as the node that needs it will say
                return io.NodeOutput(None)
            try:
                result = execute(cls, **inputs)
            except comfy.model_management.InterruptProcessingException:
                raise
            except Exception as error:
                log.debug("Octavo: %s failed.", node, exc_info=True)
                why = "memory ran out" if is_out_of_memory(error) else f"it failed ({first_line(error)})"
                warning = f"this workflow's {input} runs without Octavo, because {why}."
                with collect_warnings():
                    warn_once(warning)
                show_text(node, f"Warning: {warning}")
                return io.NodeOutput(inputs[input])
            if text := result.ui and result.ui.as_dict().get("text"):
                show_text(node, "\n".join(text))
            return io.NodeOutput(*result.args)

        return guarded

    return decorate
