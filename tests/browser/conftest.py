"""Fixtures for tests in a real browser, on the shared server."""

import importlib.util
import os

import pytest

if not os.environ.get("CI"):  # there, a missing browser is a failure
    pytest.importorskip("playwright")

from support.browser import CHROMIUM, clear_toasts, new_workflow, open_page
from support.server import shared_server


@pytest.fixture(scope="module")
def browser_page():
    if not (os.environ.get("CI") or (CHROMIUM and importlib.util.find_spec("comfyui_frontend_package"))):
        pytest.skip("needs Chromium on PATH, and ComfyUI's front end")
    with open_page(shared_server()) as page:
        yield page


@pytest.fixture
def page(browser_page, tmp_path):
    """An empty workflow. If the test fails, a screenshot of how it left it stays in pytest's temporary folder."""
    new_workflow(browser_page)
    clear_toasts(browser_page)
    browser_page.evaluate("document.querySelector('.octavo-card')?.remove()")
    yield browser_page
    browser_page.screenshot(path=tmp_path / "screen.png")
    browser_page.keyboard.press("Escape")
    browser_page.get_by_role("combobox", name="Add a node").wait_for(state="hidden")  # it fades out
