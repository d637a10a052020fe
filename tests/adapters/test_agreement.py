"""Ranks agree through a store that holds the posts of a launcher's earlier attempts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from decamp.adapters import agreement
from decamp.adapters.agreement import Agreement
from support.fleet import wait_for


class Store(dict):
    lock = threading.Lock()

    def add(self, key, amount):
        with self.lock:
            self[key] = self.get(key, 0) + amount
            return self[key]

    def compare_set(self, key, _, value):
        return self.setdefault(key, value.encode())


def ask_all(ranks):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda each: each.all_posted("saves", 10), ranks))


@pytest.mark.parametrize("earlier", [[0], [1], [0, 1], [0, 1, 1], [0, 0]])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_ranks_agree_whichever_posted_in_earlier_attempts(earlier, order):
    store = Store()
    for rank in earlier:
        Agreement(store, rank, 2, ["saves"])
    assert ask_all([Agreement(store, rank, 2, ["saves"]) for rank in order]) == [True, True]


@pytest.mark.parametrize("facts", [["saves"], []])
def test_a_rank_waits_for_the_successor_of_a_dead_one(facts):
    store = Store()
    Agreement(store, 0, 2, ["saves"])
    with ThreadPoolExecutor() as pool:
        early = pool.submit(Agreement(store, 1, 2, ["saves"]).all_posted, "saves", 10)
        wait_for(lambda: store.get("decamp/2/0/saves/confirmed"))
        late = Agreement(store, 0, 2, facts).all_posted("saves", 10)
    assert early.result() == late == bool(facts)


def test_a_dead_ranks_post_never_makes_a_yes(monkeypatch):
    monkeypatch.setattr(agreement, "_TIME_TO_CONFIRM", 0)
    store = Store()
    Agreement(store, 0, 2, ["saves"])
    assert not Agreement(store, 1, 2, ["saves"]).all_posted("saves", 0)


def test_a_rank_that_comes_too_late_gets_the_same_no():
    store = Store()
    assert not Agreement(store, 0, 2, ["saves"]).all_posted("saves", 0)
    assert not Agreement(store, 1, 2, ["saves"]).all_posted("saves", 10)
