"""What the menu commands ask the server about a workflow, and the handler that sees each queued prompt."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiohttp import web

from ..errors import OctavoError, first_line, log
from .runs.clock import clocks, time_the_next_runs
from .runs.comparison import comparison
from .runs.ledger import Ledger
from .runs.summary import summary
from .ui.screen import prompt_server
from .wiring.placement import place
from .wiring.removal import removal
from .wiring.setting import accelerated, note_user

Body = dict[str, Any]

_POLL_SECONDS, _POLLS = 0.05, 600
_ledger, _ledger_lock = Ledger(), threading.Lock()


def on_prompt(request: Body) -> Body:
    """Whatever goes wrong here, the prompt runs as it came."""
    try:
        return accelerated(request)
    except Exception as error:
        log.warning("Octavo: this prompt runs as it came, because it could not be read (%s).", first_line(error))
        return request


def _placement(body: Body, _: web.Request) -> Body:
    insertions, lines = place(body["prompt"])
    listed = [
        {"type": part.kind, "values": choice.values, "source": source, "readers": readers, "followers": followers}
        for part, choice, source, readers, followers in insertions
    ]
    return {"insertions": listed, "lines": lines}


def _removal(body: Body, _: web.Request) -> Body:
    return {"steps": removal(body["prompt"])}


def _comparison(body: Body, _: web.Request) -> Body:
    return {"runs": [run._asdict() for run in comparison(body["prompt"], body.get("rerun"))]}


def _summary(body: Body, _: web.Request) -> Body:
    queue, prompt_id = prompt_server().prompt_queue, body["prompt_id"]
    for _poll in range(_POLLS):  # ComfyUI tells the browser that a run has ended, and only then files it
        if all(item[1] != prompt_id for item in queue.get_current_queue_volatile()[0]):
            break
        time.sleep(_POLL_SECONDS)
    with _ledger_lock:
        if prompt_id in (known := dict(clocks)):
            _ledger.read(known, prompt_id, lambda key: queue.get_history(key).get(key))
        if prompt_id not in _ledger.runs:
            raise OctavoError("That run was not timed, or is no longer in ComfyUI's history.")
        return summary(_ledger, prompt_id, body.get("against"))


def _client(body: Body, request: web.Request) -> Body:
    note_user(body["client_id"], Path(prompt_server().user_manager.get_request_user_filepath(request, None)))
    return {}


_ANSWERS = {
    "placement": _placement,
    "removal": _removal,
    "comparison": _comparison,
    "summary": _summary,
    "client": _client,
}


async def _answer(answer: Callable[[Body, web.Request], Body], request: web.Request) -> web.Response:
    """On another thread, since files are read."""
    try:
        return web.json_response(await asyncio.to_thread(answer, await request.json(), request))
    except OctavoError as error:
        return web.json_response({"error": str(error)}, status=400)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return web.json_response({"error": f"The request could not be read ({first_line(error)})."}, status=400)


def add_workflow_routes() -> None:
    if not (server := prompt_server()):
        return

    for name, answer in _ANSWERS.items():
        server.routes.post(f"/octavo/{name}")(functools.partial(_answer, answer))

    async def add_handler(_: object) -> None:
        server.add_on_prompt_handler(on_prompt)

    time_the_next_runs()
    server.app.on_startup.append(add_handler)  # after every other pack's, which thus see the user's own prompt
