"""ComfyUI's own front end in headless Chromium."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Workflow.Persist": False}


@contextmanager
def open_page(server):
    """A page that has finished loading ComfyUI, and can reach nothing but `server`."""
    server.read("/settings", _SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.set_default_timeout(180_000)
        page.route(lambda url: not url.startswith(server.url + "/"), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function("window.app?.vueAppReady && window.app.extensionManager?.workflow.activeWorkflow")
        page.wait_for_selector(".p-blockui-mask", state="detached")
        yield page
        browser.close()


def api_format(page):
    """The open graph, as the Run button would send it."""
    return json.loads(page.evaluate("async () => JSON.stringify((await app.graphToPrompt()).output)"))
