"""Tells new commands from repeated, late and overtaken ones, so that each takes effect once."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from decamp.events.commands import MemberCommand, Stop
from decamp.events.model import MemberId

VERSION = 1
GRACE = 3600.0
"""How long a member is remembered past the last expiry seen for it.

A duplicate command that is still in transit may have been sent later, and so expire later.
"""


class Verdict(StrEnum):
    NEW = "new"
    REPEAT = "repeat"
    """The member's latest command again: answer with its result."""
    STALE = "stale"
    """Overtaken by a later command, a later run or a stop."""
    EXPIRED = "expired"
    """Too late to begin. A copy with a later expiry would be new."""
    MISDIRECTED = "misdirected"
    """Meant for another boot or state directory."""


@dataclass(slots=True)
class _Entry:
    serial: int
    stopped: bool
    expires: float


@dataclass(slots=True)
class _Job:
    epoch: int = 0
    members: dict[tuple[int, int], _Entry] = field(default_factory=dict)
    """By epoch and rank, which hash far faster than a `MemberId`."""


class CommandLog:
    """Each member's latest command. `judge` one, persist and `admit` it if new, then `dump`."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}

    def __len__(self) -> int:
        return sum(len(job.members) for job in self._jobs.values())

    def judge(self, command: MemberCommand, incarnation: str, now: float) -> Verdict:
        """Classify a command. The only side effect is to remember its member for longer."""
        if command.incarnation != incarnation:
            return Verdict.MISDIRECTED
        member = command.member
        job = self._jobs.get(member.job)
        entry = job.members.get((member.epoch, member.rank)) if job else None
        if entry:
            if command.expires > entry.expires:
                entry.expires = command.expires
            if command.serial <= entry.serial:
                return Verdict.REPEAT if command.serial == entry.serial else Verdict.STALE
        if type(command) is Stop:
            # The engine never retracts a stop, and a stale run is exactly what must be stopped.
            return Verdict.NEW
        if (entry and entry.stopped) or (job and member.epoch < job.epoch):
            return Verdict.STALE
        return Verdict.EXPIRED if now > command.expires else Verdict.NEW

    def admit(self, command: MemberCommand) -> None:
        member = command.member
        stops = type(command) is Stop
        self._note(member.job, member.epoch, member.rank, command.serial, stops, command.expires)

    def forget(self, now: float, present: Iterable[MemberId]) -> list[MemberId]:
        """Drop and return the members that are not `present` and that no command can still start.

        It looks at every entry, so call it now and then, not for each command.
        """
        kept = {(member.job, member.epoch, member.rank) for member in present}
        forgotten = []
        for uid, job in list(self._jobs.items()):
            for (epoch, rank), entry in list(job.members.items()):
                if now > entry.expires + GRACE and (uid, epoch, rank) not in kept:
                    del job.members[epoch, rank]
                    forgotten.append(MemberId(job=uid, epoch=epoch, rank=rank))
            if not job.members:
                del self._jobs[uid]
        return forgotten

    def dump(self) -> str:
        epochs = {uid: job.epoch for uid, job in self._jobs.items()}
        members = [
            (uid, epoch, rank, entry.serial, entry.stopped, entry.expires)
            for uid, job in self._jobs.items()
            for (epoch, rank), entry in job.members.items()
        ]
        return json.dumps({"v": VERSION, "epochs": epochs, "members": members})

    @classmethod
    def load(cls, dumped: str | bytes) -> Self:
        """Parse a `dump`, and raise ValueError if it is damaged or of a newer version."""
        command_log = cls()
        try:
            stored = json.loads(dumped)
            if (version := stored["v"]) <= VERSION:
                command_log._jobs = {uid: _Job(epoch) for uid, epoch in stored["epochs"].items()}
                for row in stored["members"]:
                    command_log._note(*row)
                return command_log
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"the command log is damaged: {error}") from None
        raise ValueError(
            f"the command log has version {version}, and this decamp reads up to version "
            f"{VERSION}; upgrade decamp on this node"
        )

    def _note(
        self, uid: str, epoch: int, rank: int, serial: int, stopped: bool, expires: float
    ) -> None:
        job = self._jobs.get(uid) or self._jobs.setdefault(uid, _Job())
        job.epoch = max(job.epoch, epoch)
        if entry := job.members.get((epoch, rank)):
            entry.serial = max(entry.serial, serial)
            entry.stopped |= stopped
            entry.expires = max(entry.expires, expires)
        else:
            job.members[epoch, rank] = _Entry(serial, stopped, expires)
