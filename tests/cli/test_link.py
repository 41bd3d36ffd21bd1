"""`octavo link` adds one entry to custom_nodes and never removes one."""

import pytest

from comfyui_octavo.cli import main
from comfyui_octavo.cli.support.linking import FOLDER_NAME, PACKAGE, link_folder


@pytest.fixture
def custom_nodes(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    return tmp_path / "custom_nodes"


def link(custom_nodes):
    return main(["link", str(custom_nodes.parent)])


def test_linking_twice_makes_one_link(custom_nodes):
    assert (link(custom_nodes), link(custom_nodes)) == (0, 0)
    assert [(entry.name, entry.resolve()) for entry in custom_nodes.iterdir()] == [(FOLDER_NAME, PACKAGE)]


def test_a_copy_that_is_there_under_another_name_is_not_linked_again(custom_nodes):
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
