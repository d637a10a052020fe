"""How ranks agree with no collective call, which would hang the job if one had no adapter.

They post facts in the process group's key-value store. That store outlives a launcher's restart,
and no number of the attempt is the same on all nodes. So posts go in rounds, in which each rank has
one place, and a rank that finds its place taken opens the next round.

A round may still mix the posts of dead ranks and live ones. A yes therefore needs every rank to
confirm the round once it is full, which a rank that died before then cannot have done.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

_POLL = 0.01
_TIME_TO_CONFIRM = 300.0
"""Seconds to wait for ranks that are known to have the fact, and so will ask too."""
_TIME_AFTER_FAILED_ROUND = 120.0
"""A rank that has no question stays in that round, and waits in the job's next collective call."""


class Agreement:
    def __init__(self, store: Any, rank: int, size: int, facts: Iterable[str]) -> None:
        """Post what holds for this rank."""
        self._store, self._rank, self._size, self._facts = store, rank, size, tuple(facts)
        self._round = 0
        self._post()

    def all_posted(self, fact: str, timeout: float) -> bool:
        """Say whether every rank has posted `fact`. It is a yes for all ranks or for none."""
        while True:
            mine = "yes" if self._is_confirmed(fact, timeout) else "no"
            if mine == "no":
                self._add(f"{fact}/refused", 1)  # So that no rank waits for this one to confirm.
            if self._store.compare_set(self._key(f"{fact}/answer"), "", mine) == b"yes":
                self._add("agreed", 1)
                return True
            if not self._is_superseded():
                return False
            self._post()

    def _post(self) -> None:
        while self._is_superseded() or self._add(f"place/{self._rank}", 1) > 1:
            self._round += 1
        for name in ("opened", *self._facts, "posted"):
            self._add(name, 1)

    def _is_confirmed(self, fact: str, timeout: float) -> bool:
        if self._round and not self._add("agreed", 0, offset=-1):
            timeout = min(timeout, _TIME_AFTER_FAILED_ROUND)
        if not self._wait_for_all("posted", fact, timeout) or self._add(fact, 0) < self._size:
            return False
        self._add(f"{fact}/confirmed", 1)
        return self._wait_for_all(f"{fact}/confirmed", fact, _TIME_TO_CONFIRM)

    def _wait_for_all(self, name: str, fact: str, timeout: float) -> bool:
        give_up = time.monotonic() + timeout
        while self._add(name, 0) < self._size:
            if (
                self._add(f"{fact}/refused", 0)
                or self._is_superseded()
                or time.monotonic() >= give_up
            ):
                return False
            time.sleep(_POLL)
        return True

    def _is_superseded(self) -> bool:
        return bool(self._add("opened", 0, offset=1))

    def _add(self, name: str, amount: int, offset: int = 0) -> int:
        return int(self._store.add(self._key(name, offset), amount))

    def _key(self, name: str, offset: int = 0) -> str:
        return f"decamp/{self._size}/{self._round + offset}/{name}"
