"""The table of slow tests names real tests, and divides their cases."""

from types import SimpleNamespace

from support.lanes import IN_THE_DEFAULT_LANE, TESTS, slow_tests


def test_every_entry_names_a_test():
    for file, names in IN_THE_DEFAULT_LANE.items():
        source = (TESTS / file).read_text(encoding="utf-8")
        assert not [name for name in names if f"def {name}(" not in source], file


def test_the_cases_that_are_not_listed_are_slow_unless_a_listed_one_has_gone(monkeypatch):
    def slow(*ids):
        items = [SimpleNamespace(path=TESTS / "a.py", originalname="test_a", name=f"test_a[{id}]") for id in ids]
        return [item.name for item in slow_tests(items)]

    assert slow("flux", "wan") == []
    monkeypatch.setitem(IN_THE_DEFAULT_LANE, "a.py", {"test_a": ["flux"]})
    assert slow("flux", "wan") == ["test_a[wan]"]
    assert slow("flux1", "wan") == []
