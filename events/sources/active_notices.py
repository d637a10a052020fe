"""The notices that a watcher has sent, kept to drop repeats and to withdraw those that end.

Providers repeat their current state, and most send nothing when an event ends.
"""

from collections.abc import Callable, Iterable
from typing import Literal

from pydantic import BaseModel, Field, PrivateAttr

from decamp.events.notices import Notice
from decamp.events.sources.decoding import is_withdrawal, withdrawal
from decamp.events.values import Instant

_SWALLOWED_FOR = 2 * 86400.0
"""Longer than the engine remembers a withdrawn id, during which it ignores that id."""
_FORGOTTEN_AFTER = 30 * 86400.0


class ActiveNotices(BaseModel):
    v: Literal[1] = 1
    topics: dict[str, dict[str, Notice]] = Field(default_factory=dict)
    """For each thing watched: its notices as they were sent, by the id that the decoder gave."""
    versions: dict[str, Instant] = Field(default_factory=dict)
    """When each topic's newest message was written, for sources that deliver out of order."""
    withdrawn: dict[str, Instant] = Field(default_factory=dict)
    owed: list[Notice] = Field(default_factory=list)
    """Withdrawals that are not yet stored. No later reply would recreate them."""
    _announced: set[str] = PrivateAttr(default_factory=set)

    def update(
        self, topic: str, notices: Iterable[Notice], now: Instant, *, complete: bool = True
    ) -> list[Notice]:
        """Record a topic's current notices, and return the new ones and the withdrawals to send.

        Withdrawals come last, so that a node does not open between one notice and its successor.
        """
        said = {notice.id or "": notice for notice in notices}
        active = self.topics.setdefault(topic, {})
        news = [
            fresh
            for key, notice in said.items()
            if not is_withdrawal(notice) and (fresh := self._take(active, key, notice, now))
        ]
        ended = {
            key: notice
            for key, notice in said.items()
            if is_withdrawal(notice) and key not in self.withdrawn
        }
        for key in list(active):
            if is_withdrawal(said[key]) if key in said else complete:
                ended[key] = withdrawal(active.pop(key))
        self.withdrawn |= dict.fromkeys(ended, now)
        self._announced -= ended.keys()
        self.owed += ended.values()
        if not active:
            del self.topics[topic]
        return [*news, *ended.values()]

    def is_newest(self, topic: str, written: Instant) -> bool:
        self.versions[topic] = max(written, self.versions.get(topic, written))
        return self.versions[topic] == written

    def holds(self, topic: str, notice: Notice) -> bool:
        return notice in self.topics.get(topic, {}).values()

    def forget(self, topic: str, which: Callable[[Notice], bool] = lambda _: True) -> None:
        """Drop a topic's notices, or some of them, without withdrawing them."""
        for key, notice in self.topics.pop(topic, {}).items():
            if which(notice):
                self._announced.discard(key)
            else:
                self.topics.setdefault(topic, {})[key] = notice

    def prune(self, now: Instant) -> None:
        self.withdrawn = {k: at for k, at in self.withdrawn.items() if now - at < _SWALLOWED_FOR}
        for topic, written in list(self.versions.items()):
            ahead = any(_due(each) > now for each in self.topics.get(topic, {}).values())
            if now - written > _FORGOTTEN_AFTER and not ahead:
                del self.versions[topic]
                self.forget(topic)

    def _take(
        self, active: dict[str, Notice], key: str, notice: Notice, now: Instant
    ) -> Notice | None:
        known, announced = active.get(key), key in self._announced
        self._announced.add(key)
        if known is None:
            if key in self.withdrawn:  # It has recurred, and the engine ignores a withdrawn id.
                notice = notice.model_copy(update={"id": f"{key}#{now:.3f}"})
            active[key] = notice
        elif _due(notice) < _due(known):
            active[key] = notice.model_copy(update={"id": known.id})
        elif announced or _due(known) < now:
            # Clouds go on listing a reboot after it is over. It must not empty the node again.
            return None
        return active[key]


def _due(notice: Notice) -> Instant:
    return notice.deadline.timestamp() if notice.deadline else float("inf")
