"""Sending text to the browser outside a node's own result. Without a server, as in a script, nothing is sent."""

import asyncio
import sys
from typing import Any

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

_NOTICE = "octavo.notice"  # web/notices.js shows it as a toast
_IDLE_SECONDS = 0.02


def prompt_server() -> Any:
    """The running server, or None."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def current_node() -> str | None:
    """The id of the node that is running."""
    context = get_executing_context()
    return context.node_id if context else None


def _send(event: str, data: dict[str, Any]) -> None:
    server, context = prompt_server(), get_executing_context()
    if server and context:
        server.send_sync(event, {**data, "prompt_id": context.prompt_id}, server.client_id)


def notify(severity: str, summary: str, detail: str) -> None:
    """Show a toast, once for each run of a workflow. `severity` is success, info or warn."""
    _send(_NOTICE, {"severity": severity, "summary": summary, "detail": detail})


def show_warning(message: str) -> None:
    starts_with_a_name = "_" in message.partition(" ")[0]  # of an input, such as keep_float
    notify("warn", "Octavo", message if starts_with_a_name else message[:1].upper() + message[1:])


def show_text(node: str, text: str) -> None:
    """Replace the text on a node that has already run. The browser keeps it with that node's workflow."""
    _send("executed", {"node": node, "display_node": node, "output": {"text": [text]}})


async def after_other_nodes() -> None:
    """Return once ComfyUI has run every node that does not wait for this one.

    While an async node sleeps, ComfyUI runs the others. It has run out of them when a sleep passes with no progress.
    """

    def progress() -> dict[str, object]:
        return {node: entry["state"] for node, entry in get_progress_state().nodes.items()}

    before = None
    while before != (before := progress()):
        await asyncio.sleep(_IDLE_SECONDS)
