"""`octavo link` adds one entry to custom_nodes and never removes one. A private server does without a link."""

import errno

import pytest

from comfyui_octavo.cli import main
from comfyui_octavo.cli.support import linking
from comfyui_octavo.cli.support.linking import FOLDER_NAME, PACKAGE, link_folder
from support import link_or_skip


@pytest.fixture
def custom_nodes(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    return tmp_path / "custom_nodes"


@pytest.fixture
def with_links(tmp_path):
    link_or_skip(tmp_path / "probe", PACKAGE)


@pytest.fixture
def without_links(monkeypatch):
    """As Windows fails to make a junction on exFAT: after it has made the folder."""

    def refuse(link, _):
        link.mkdir()
        raise OSError(errno.EINVAL, "Incorrect function")

    monkeypatch.setattr(linking, "_make_link", refuse)


def link(custom_nodes):
    return main(["link", str(custom_nodes.parent)])


def test_linking_twice_makes_one_link(custom_nodes, with_links):
    assert (link(custom_nodes), link(custom_nodes)) == (0, 0)
    assert [(entry.name, entry.resolve()) for entry in custom_nodes.iterdir()] == [(FOLDER_NAME, PACKAGE)]


def test_a_copy_that_is_there_under_another_name_is_not_linked_again(custom_nodes, with_links):
    link_folder(custom_nodes / "octavo", PACKAGE)
    assert link(custom_nodes) == 0
    assert [entry.name for entry in custom_nodes.iterdir()] == ["octavo"]


@pytest.mark.parametrize(
    ("theirs", "said"),
    [(f"{FOLDER_NAME}/notes.txt", "is in the way"), ("older/web/docs/OctavoQuantizeModel.md", "another copy")],
)
def test_what_is_in_the_way_is_named_and_kept(custom_nodes, capsys, theirs, said):
    (custom_nodes / theirs).parent.mkdir(parents=True)
    (custom_nodes / theirs).write_text("mine")
    assert link(custom_nodes) == 1
    assert said in capsys.readouterr().err
    assert (custom_nodes / theirs).read_text() == "mine"
    assert len(list(custom_nodes.iterdir())) == 1


def test_a_folder_with_no_custom_nodes_is_refused(tmp_path, capsys):
    assert link(tmp_path / "custom_nodes") == 1
    assert "custom_nodes" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_drive_without_links_gets_its_remedy_and_no_empty_folder(custom_nodes, without_links, capsys):
    assert link(custom_nodes) == 1
    assert "clone Octavo into that folder" in capsys.readouterr().err
    assert not list(custom_nodes.iterdir())


def test_a_link_that_cannot_be_followed_counts_as_none(tmp_path, with_links):
    with pytest.raises(OSError):
        link_folder(tmp_path / "link", tmp_path / "gone")
    assert [entry.name for entry in tmp_path.iterdir()] == ["probe"]


def test_without_links_the_package_is_copied_and_the_rest_of_a_clone_is_not(tmp_path, without_links, monkeypatch):
    package = {"__init__.py", "demo/__init__.py", "demo/toy.safetensors", "web/docs/A.md", "workflows/api/a.json"}
    rest = {".comfyui/main.py", "venv/Lib/os.py", "model.safetensors", "tests/conftest.py", "docs/a.md"}
    clone, copy = tmp_path / "clone", tmp_path / "copy"
    for name in package | rest:
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).touch()
    monkeypatch.setattr(linking, "PACKAGE", clone)
    linking.link_or_copy(copy)
    assert {path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()} == package
