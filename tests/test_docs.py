"""Every link in the manual, the help pages and the templates' notes leads to a file and a heading that exist."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("web/docs/*.md")])

CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
PAGE_IN_SOURCE = re.compile(r"(?<![\w/])((?:docs/\w+|README|CHANGELOG)\.md(?:#[\w-]+)?)")


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in HEADING.findall(prose(page))}


def is_broken(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return not target.exists() or (bool(anchor) and anchor not in anchors(target))


def broken_links(page):
    return [link for link in RELATIVE_LINK.findall(prose(page)) if is_broken(link, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_pages_that_source_and_templates_name_exist():
    folders = [path for path in ROOT.iterdir() if path.is_dir() and not path.name.startswith((".", "tests"))]
    sources = [*ROOT.glob("*.py"), *(path for folder in folders for path in folder.rglob("*"))]
    named = {
        link
        for source in sources
        if source.suffix in (".py", ".js", ".json")
        for link in PAGE_IN_SOURCE.findall(source.read_text(encoding="utf-8", errors="replace"))
    }
    assert "docs/architecture.md" in named
    assert [link for link in named if is_broken(link, ROOT / "README.md")] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    links = "[1](#octavo-bench) [2](a.md#comment) [3](b.md) [4](https://example.org/c.md)"
    page.write_text(f"## `octavo bench`\n```sh\n# comment\n```\n{links}\n", encoding="utf-8")
    assert broken_links(page) == ["a.md#comment", "b.md"]


def test_the_readmes_table_has_the_benchmarks_results():
    done = subprocess.run([sys.executable, ROOT / "scripts" / "build_readme_table.py", "--check"], capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_readmes_table_says_which_gpu_gave_each_pair_of_times(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    table = importlib.import_module("build_readme_table").table
    times = {"stock": 3, "octavo": 2}
    row = {"title": "Toy", "files": "bf16", "whole GPU": times | {"gpu": "H200"}}
    assert "on an H200." in table({"toy": row}) and "†" not in table({"toy": row})
    mixed = table({"toy": row | {"stand-in": times | {"gpu": "H100"}}})
    assert "on an H100. † marks an H200." in mixed
    assert mixed.endswith("| 3.00 s to 2.00 s: **1.50x** † | not timed | 3.00 s to 2.00 s: **1.50x** |")


def test_the_readme_links_to_every_page_of_the_manual():
    linked = {link.partition("#")[0] for link in RELATIVE_LINK.findall(prose(ROOT / "README.md"))}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - linked == set()
