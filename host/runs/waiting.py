"""Waiting for prompts to leave ComfyUI's queue, which tells nobody when one does. One poll serves all who wait."""

import asyncio

from ..ui.screen import prompt_server

_POLL_SECONDS = 0.05
_awaited: dict[str, asyncio.Event] = {}  # by prompt id


def _queued_ids() -> set[str]:
    running, waiting = prompt_server().prompt_queue.get_current_queue_volatile()
    return {item[1] for item in (*running, *waiting)}


def _poll() -> None:
    for prompt_id in _awaited.keys() - _queued_ids():
        _awaited.pop(prompt_id).set()
    if _awaited:
        asyncio.get_running_loop().call_later(_POLL_SECONDS, _poll)


async def until_out_of_the_queue(prompt_id: str) -> None:
    """A run is then in the history. That is some time after ComfyUI has told clients of its end."""
    if prompt_id not in _queued_ids():
        return
    if not _awaited:
        asyncio.get_running_loop().call_later(_POLL_SECONDS, _poll)
    await _awaited.setdefault(prompt_id, asyncio.Event()).wait()
