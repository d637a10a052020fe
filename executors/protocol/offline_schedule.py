"""Decides when an offline save is due: a reclaim was seen here, and no engine is handling it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from decamp.events.commands import OfflineSave, OfflineSaves, Save
from decamp.events.model import MemberId
from decamp.events.notices import Notice
from decamp.events.reports import OfflinePart, Phase
from decamp.events.values import Model
from decamp.executors.protocol.member import MemberStatus, may_join

POLL_EVERY = 2.0
"""How often a node looks in the store for a request to save each of its gangs' members."""

_ENDINGS = ("spot.reclaim", "job.preempt")
"""The notices that mean the node is being taken back, by a cloud or a scheduler."""
_FIRST_WORD = 3.0
"""How long to wait for the engine to acknowledge a reclaim, at most a tenth of the time left."""
_BEATS_UNHANDLED = 2.5
_RETRY = 5.0
_OUTLIVED = 600.0
"""How long after its deadline a reclaim is ignored, since the node has evidently survived."""


class GangSave(Model):
    """Tells a shim to make its member's part of an offline save."""

    command: Save
    part: OfflinePart


@dataclass
class _Reclaim:
    kind: str | None
    """None if only the engine knows. That is no reason to save a pod: it may be about another."""
    seen: float
    deadline: float
    members: frozenset[MemberId]
    """The members present when it was seen. The engine placed any later ones deliberately."""
    next_try: dict[MemberId, float] = field(default_factory=dict)

    @property
    def outlived(self) -> float:
        return max(self.deadline, self.seen) + _OUTLIVED

    def calls_for(self, save: OfflineSave, now: float) -> bool:
        first_word = min(_FIRST_WORD, max(self.deadline - self.seen, 5.0) / 10)
        lead = math.inf if save.before is None else save.before
        retry = self.next_try.get(save.member, 0.0)
        start = max(self.seen + max(save.after, first_word), self.deadline - lead, retry)
        is_about = save.member in self.members and _is_for(save, self.kind)
        return is_about and start <= now < self.outlived


class OfflineSchedule:
    def __init__(self, heartbeat: float, offline_saves: OfflineSaves | None = None) -> None:
        self.offline_saves = offline_saves
        self._patience = _BEATS_UNHANDLED * heartbeat
        self._handled = 0.0
        self._reclaims: dict[str | None, _Reclaim] = {}

    def take(self, offline_saves: OfflineSaves, now: float) -> None:
        if self.offline_saves and offline_saves.expires < self.offline_saves.expires:
            return
        self.offline_saves = offline_saves
        if offline_saves.handling:
            self._handled = now
        else:  # If the engine knew of a reclaim and no longer does, it has been withdrawn.
            known = [key for key, each in self._reclaims.items() if each.seen <= self._handled]
            for key in known:
                del self._reclaims[key]

    def see(self, notice: Notice, now: float, members: Iterable[MemberId]) -> None:
        if notice.kind == "notice.cancel":
            self._reclaims.pop(notice.id, None)
        elif notice.kind in _ENDINGS and notice.id not in self._reclaims:
            deadline = notice.deadline.timestamp() if notice.deadline else now
            self._reclaims[notice.id] = _Reclaim(notice.kind, now, deadline, frozenset(members))

    def threatened(self, now: float) -> bool:
        return any(now < each.outlived for each in self._reclaims.values())

    def is_handled(self, now: float) -> bool:
        """Whether an engine has lately said that it is dealing with a reclaim of this node."""
        return bool(self.offline_saves and self.offline_saves.handling) and self._lately_handled(
            now
        )

    def trust_engine(self, members: Iterable[MemberId]) -> None:
        """Count a reclaim that only the engine has heard of as seen, until the engine drops it."""
        self._reclaims[None] = _Reclaim(None, self._handled, self._handled, frozenset(members))

    def _lately_handled(self, now: float) -> bool:
        return now <= self._handled + self._patience

    def save_for(self, member: MemberId, kind: str | None = None) -> OfflineSave | None:
        """Return the member's save, if the rules would make it for this kind of notice."""
        save = next((each for each in self._saves if each.member == member), None)
        return save if save and (kind is None or _is_for(save, kind)) else None

    def number_for(self, member: MemberId) -> int | None:
        return save.checkpoint if (save := self.save_for(member)) else None

    def next_save(
        self, now: float, statuses: Mapping[MemberId, MemberStatus]
    ) -> OfflineSave | None:
        """Return the next due save, if any. Call it only after the last: saves go one at a time."""
        if self._lately_handled(now):
            return None
        for save in self._saves:
            if save.only_joins or not _may_begin(save, statuses):
                continue
            for reclaim in self._reclaims.values():
                if reclaim.calls_for(save, now):
                    reclaim.next_try[save.member] = now + _RETRY
                    return save
        return None

    def to_join(self, statuses: Mapping[MemberId, MemberStatus]) -> list[OfflineSave]:
        """List the gangs' saves that another node may ask for, whatever the engine is doing."""
        return [save for save in self._saves if save.gang and _may_begin(save, statuses)]

    def command_for(self, save: OfflineSave) -> Save:
        assert self.offline_saves
        return Save(
            node=self.offline_saves.node,
            incarnation=self.offline_saves.incarnation,
            expires=self.offline_saves.expires,
            member=save.member,
            serial=save.checkpoint,
            number=0,
            method=save.method,
            final=True,
            hold=1.0 if save.gang else None,  # After a final image, any hold lasts for ever.
        )

    def gang_save(self, save: OfflineSave, asked_by: int) -> GangSave:
        part = OfflinePart(checkpoint=save.checkpoint, asked_by=asked_by)
        return GangSave(command=self.command_for(save), part=part)

    @property
    def _saves(self) -> tuple[OfflineSave, ...]:
        return self.offline_saves.saves if self.offline_saves else ()


def _is_for(save: OfflineSave, kind: str | None) -> bool:
    return not save.kinds or kind in save.kinds


def _may_begin(save: OfflineSave, statuses: Mapping[MemberId, MemberStatus]) -> bool:
    if (status := statuses.get(save.member)) is None:
        return False
    if save.gang:
        return may_join(status, save.checkpoint)
    return status.phase in (Phase.RUNNING, Phase.SAVING)
