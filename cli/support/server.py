"""A private ComfyUI server on loopback, with Octavo in it, for running workflows without a browser."""

import importlib.util
import io
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from ...errors import OctavoError
from ...host.locate import find_comfyui
from .linking import FOLDER_NAME, PACKAGE, link_or_copy

Prompt = dict[str, dict[str, Any]]  # a workflow in API format

_POLL_SECONDS = 0.05
_START_SECONDS = 600
_LOG_LINES = 20
_PORT_TRIES = 3  # another program can take a free port in the many seconds before ComfyUI binds it
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback, whatever HTTP_PROXY says


def api_workflow(name: str) -> Prompt:
    """The API-format reference of a shipped workflow."""
    return json.loads((PACKAGE / "workflows" / "api" / f"{name}.json").read_text(encoding="utf-8"))


class Server:
    """A running server. Its models, output and settings are under `base`, never in the ComfyUI that it runs."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, base: Path) -> None:
        self.process, self.url, self.base = process, f"http://127.0.0.1:{port}", base

    def log(self) -> str:
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def read(self, path: str, body: object = None) -> bytes:
        """GET `path`, or POST `body` to it as JSON."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with _DIRECT.open(request, timeout=_START_SECONDS) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise OctavoError(f"ComfyUI refused {path}: {error.read().decode(errors='replace')}") from None
        except OSError:
            raise self._failure("stopped answering") from None

    def json(self, path: str, body: object = None) -> Any:
        return json.loads(self.read(path, body))

    def queue(self, prompt: Prompt) -> str:
        """Validate and queue a workflow. ComfyUI alone would run the valid outputs and drop the rest."""
        answer = self.json("/prompt", {"prompt": prompt})
        if answer["node_errors"]:
            raise OctavoError(f"ComfyUI refused part of the workflow: {json.dumps(answer['node_errors'])}")
        return answer["prompt_id"]

    def wait(self, prompt_id: str) -> dict[str, Any]:
        """What each output node showed, by node id."""
        while not (history := self.json(f"/history/{prompt_id}")):
            time.sleep(_POLL_SECONDS)
        for event, details in history[prompt_id]["status"]["messages"]:
            if event in ("execution_error", "execution_interrupted"):
                raise OctavoError(f"{details['node_type']}: {details.get('exception_message', 'interrupted').strip()}")
        return history[prompt_id]["outputs"]

    def run(self, prompt: Prompt) -> dict[str, Any]:
        return self.wait(self.queue(prompt))

    def pictures(self, output: Mapping[str, Any]) -> list[Image.Image]:
        """The pictures in one node's output."""
        return [Image.open(io.BytesIO(self.read("/view?" + urllib.parse.urlencode(x)))) for x in output["images"]]

    def _failure(self, what: str) -> OctavoError:
        return OctavoError("\n".join([f"ComfyUI {what}. Its log ends:", *self.log().splitlines()[-_LOG_LINES:]]))

    def wait_until_ready(self, expects_octavo: bool) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.url not in self.log():  # printed once it has bound the port, so no other server is mistaken for it
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure(f"did not start with {sys.executable}, which must have ComfyUI's requirements")
            time.sleep(_POLL_SECONDS)
        if expects_octavo and not self.json("/object_info/OctavoQuantizeModel"):
            raise self._failure("could not load Octavo")


def _default_flags(base: Path, port: int) -> list[str]:
    import torch

    flags = ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(base)]
    flags += ["--database-url", "sqlite:///:memory:", "--disable-api-nodes", "--disable-auto-launch"]
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        flags.append("--cpu")
    if importlib.util.find_spec("comfyui_frontend_package") is None:
        (base / "no-front-end").mkdir(exist_ok=True)
        flags += ["--front-end-root", str(base / "no-front-end")]
    return flags


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _launched(base: Path, flags: Sequence[str], env: Mapping[str, str]) -> Iterator[Server]:
    main, port = find_comfyui() / "main.py", _free_port()
    with (base / "server.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, str(main), *_default_flags(base, port), *flags],
            cwd=base,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        yield Server(process, port, base)
    finally:
        process.kill()  # it holds nothing that outlives `base`
        process.wait()


@contextmanager
def serve(base: Path, flags: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Run ComfyUI's main.py with these extra flags and variables, on the GPU if there is one."""
    base = base.absolute()
    octavo = base / "custom_nodes" / FOLDER_NAME
    octavo.parent.mkdir(parents=True, exist_ok=True)
    if not octavo.exists():
        link_or_copy(octavo)
    for tries_left in reversed(range(_PORT_TRIES)):
        with _launched(base, flags, env or {}) as server:
            try:
                server.wait_until_ready(expects_octavo="--disable-all-custom-nodes" not in flags)
            except OctavoError:
                if tries_left and "is already in use" in server.log():
                    continue
                raise
            yield server
            return
