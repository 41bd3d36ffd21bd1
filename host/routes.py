"""What the menu commands and scripts ask the server about a workflow, and the handler that sees each queued prompt."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from aiohttp import web

from ..errors import OctavoError, first_line, log, quoted
from .runs.clock import clocks, time_the_next_runs
from .runs.comparison import comparison
from .runs.ledger import Ledger
from .runs.summary import summary
from .runs.waiting import until_out_of_the_queue
from .ui.screen import prompt_server
from .wiring.placement import place
from .wiring.removal import removal
from .wiring.setting import accelerated, note_user

Body = dict[str, Any]
Answer = Callable[[Body, web.Request], Awaitable[Body]]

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


def _summary_from_history(prompt_id: str, against: str | None) -> Body:
    queue = prompt_server().prompt_queue
    with _ledger_lock:
        if prompt_id in (known := dict(clocks)):
            _ledger.read(known, prompt_id, lambda key: queue.get_history(key).get(key))
        if prompt_id not in _ledger.runs:
            reasons = "it did not run, has left the history, or is too old"
            raise OctavoError(f"No times are kept for {quoted(prompt_id)}: {reasons}.")
        return summary(_ledger, prompt_id, against)


async def _summary(body: Body, _: web.Request) -> Body:
    prompt_id = body.get("prompt_id") if isinstance(body, dict) else None
    if not isinstance(prompt_id, str):
        raise OctavoError('Send {"prompt_id": ...}, with the id that /prompt answered.')
    await until_out_of_the_queue(prompt_id)
    return await asyncio.to_thread(_summary_from_history, prompt_id, body.get("against"))


def _client(body: Body, request: web.Request) -> Body:
    note_user(body["client_id"], Path(prompt_server().user_manager.get_request_user_filepath(request, None)))
    return {}


def _on_a_thread(answer: Callable[[Body, web.Request], Body]) -> Answer:
    """For those that read files."""
    return lambda body, request: asyncio.to_thread(answer, body, request)


_ANSWERS: dict[str, Answer] = {
    "placement": _on_a_thread(_placement),
    "removal": _on_a_thread(_removal),
    "comparison": _on_a_thread(_comparison),
    "summary": _summary,
    "client": _on_a_thread(_client),
}


async def _answer(answer: Answer, request: web.Request) -> web.Response:
    try:
        return web.json_response(await answer(await request.json(), request))
    except OctavoError as error:
        return web.json_response({"error": str(error)}, status=400)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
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
