"""Which training may load a save, when the output folder has a new name."""

import pytest

from decamp.adapters.origin import Origin


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_script_that_skips_an_unfinished_fold_does_not_get_its_save():
    saved = Origin.new("fold-1", {"dataset": "a"}).mark()
    assert saved.objection(Origin.new("fold-2", {"dataset": "b"})) == "dataset was a and not b"
    assert not saved.objection(Origin.new("fold-2", {"dataset": "a"}))


def test_a_new_time_and_a_new_seed_are_no_obstacle_on_a_node_that_has_no_marker():
    saved = Origin.new("run_2027-01-02_10-00", {"seed": 1})
    assert not saved.objection(Origin.new("run_2027-01-03_09-30", {"seed": 2}))
