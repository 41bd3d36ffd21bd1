"""install.py fetches Python's headers. A server on loopback stands in for python.org, with files in its formats."""

import hashlib
import io
import json
import platform
import subprocess
import sys
import sysconfig
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata

import pytest

from comfyui_octavo import install

HEADERS = ["include/Python.h", "include/pyconfig.h", "include/cpython/object.h", "libs/python313.lib"]
OTHERS = ["python.exe", "Lib/os.py", "Lib/site-packages/other/include/other.h", "libs/_tkinter.lib"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """A string among the site's files is a redirect."""
        self.server.asked.append(self.path)
        body = self.server.files.get(self.path)
        self.send_response(404 if body is None else 302 if isinstance(body, str) else 200)
        if isinstance(body, str):
            self.send_header("Location", body)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else b"")

    def log_message(self, *_):
        pass


class Site(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.files, self.asked = f"http://127.0.0.1:{self.server_port}", {}, []

    def package(self, version, names=(*HEADERS, *OTHERS), kind="pythoncore-3.13-64", folder="/python"):
        """Serve a package whose every file holds its version, and return its entry for the index."""
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name in names:
                archive.writestr(name, version)
        path = f"{folder}/{version}/{kind}.zip"
        self.files[path] = data.getvalue()
        sha256 = hashlib.sha256(data.getvalue()).hexdigest()
        return {"id": kind, "sort-version": version, "url": self.url + path, "hash": {"sha256": sha256}}

    def index(self, *pages):
        for number, page in enumerate(pages):
            following = {"next": f"{number + 1}.json"} if number + 1 < len(pages) else {}
            self.files[f"/python/{number}.json"] = json.dumps({"versions": page, **following}).encode()


@pytest.fixture
def site(monkeypatch):
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(install, "PYTHON_INDEX", f"{server.url}/python/0.json")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "Comfy UI" / "python_embeded"
    folder.mkdir(parents=True)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("running", "taken"), [("3.13.9", "3.13.9"), ("3.13.5", "3.13.13")])
def test_it_takes_only_the_headers_of_the_running_release_or_else_the_newest(site, home, running, taken):
    other_builds = ("pythoncore-3.13t-64", "pythoncore-3.13-arm64", "pythonembed-3.13-64")
    older = [*(site.package("3.13.9", OTHERS, kind) for kind in other_builds), site.package("3.13.9")]
    site.index([site.package("3.14.4", kind="pythoncore-3.14-64"), site.package("3.13.13")], older)
    assert install.install_headers(home, running)
    assert contents(home) == dict.fromkeys(HEADERS, taken)
    site.asked.clear()
    assert install.install_headers(home, running) and not site.asked


def test_another_pythons_headers_are_replaced_and_other_files_kept(site, home):
    (home / "include").mkdir()
    for name in ("include/Python.h", "include/pyconfig.h", "include/greenlet.h"):
        (home / name).write_text("old")
    site.index([site.package("3.13.9")])
    assert install.install_headers(home, "3.13.9")
    assert contents(home) == dict.fromkeys(HEADERS, "3.13.9") | {"include/greenlet.h": "old"}


def test_no_name_in_a_package_leads_out_of_the_two_folders(site, home, tmp_path):
    stray = ["include/../../a.h", "include/..\\b.h", "../include/c.h", f"{tmp_path.as_posix()}/d.h", "include/e:f.h"]
    site.index([site.package("3.13.9", [*stray, *HEADERS])])
    assert install.install_headers(home, "3.13.9")
    assert contents(tmp_path).keys() == {f"Comfy UI/python_embeded/{name}" for name in HEADERS}


def changed_package(site):
    entry = site.package("3.13.9")
    site.package("3.13.9", HEADERS)
    site.index([entry])


def redirected_index(site):
    site.index([site.package("3.13.9")])
    site.files |= {"/elsewhere.json": site.files["/python/0.json"], "/python/0.json": "/elsewhere.json"}


FAULTS = {
    "404": lambda site: None,
    "Expecting value": lambda site: site.files.update({"/python/0.json": b"<html>Sign in to this Wi-Fi</html>"}),
    "'versions'": lambda site: site.files.update({"/python/0.json": b"{}"}),
    "lists no Python 3.13": lambda site: site.index([site.package("3.13.9") | {"hash": {}}]),
    "does not have the SHA-256": changed_package,
    "is not under": lambda site: site.index([site.package("3.13.9", folder="/elsewhere")]),
    "leads to": redirected_index,
    "has no libs/python313.lib": lambda site: site.index([site.package("3.13.9", HEADERS[:-1])]),
}


@pytest.mark.parametrize("said", FAULTS)
def test_a_fault_writes_nothing_and_gives_the_manual_steps(site, home, capsys, said):
    FAULTS[said](site)
    assert not install.install_headers(home, "3.13.9") and not list(home.iterdir())
    printed = capsys.readouterr().err
    assert said in printed and "Python 3.13 from python.org" in printed and f'"{home}"' in printed


def test_a_run_that_stops_part_way_is_not_taken_for_done(site, home):
    site.index([site.package("3.13.9", sorted(HEADERS, reverse=True))])
    (home / "include").mkdir()
    (home / "include" / "cpython").touch()  # in the way of the package's next to last header
    assert not install.install_headers(home, "3.13.9")
    assert install.missing_files(home, "3.13.9") == install.needed_files("3.13.9")


def test_the_script_fetches_them_for_the_running_python_and_fails_if_it_cannot(site, home, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
    monkeypatch.setattr(metadata, "version", lambda _: "2.11.0+cu130")
    monkeypatch.setattr(subprocess, "run", lambda words: subprocess.CompletedProcess(words, 0))
    monkeypatch.setattr(sys, "base_exec_prefix", str(home))
    monkeypatch.setattr(platform, "python_version", lambda: "3.13.9")
    assert install.main() == 1
    site.index([site.package("3.13.9")])
    assert install.main() == 0 and contents(home).keys() == set(HEADERS)
