"""Delays the executor's shutdown while its jobs are saved from a machine being reclaimed."""

import logging
import time
from collections.abc import Iterable, Mapping

import anyio
from anyio import to_thread

from decamp.events.model import MemberId
from decamp.events.notices import Notice
from decamp.events.reports import FailureKind, Phase
from decamp.executors.agent.offline_saver import OfflineSaver
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.agent.transport import Transport

log = logging.getLogger(__name__)

LONGEST = 25 * 60.0
"""The longest delay. systemd forces a shutdown at 30 minutes, and other units need time too."""

_LOOK_EVERY = 0.05
_QUIET = 5.0
"""How long to wait for a save to begin when this node expects none."""
_TO_REPORT = 3.0


class Departure:
    """Waits for saves before a shutdown, while the agent keeps handling commands and reports."""

    _offline_saver: OfflineSaver
    _transport: Transport

    def __init__(self) -> None:
        self._members: Mapping[MemberId, ShimHandle] | None = None

    def attach(
        self,
        members: Mapping[MemberId, ShimHandle],
        offline_saver: OfflineSaver,
        transport: Transport,
    ) -> None:
        self._members, self._offline_saver, self._transport = members, offline_saver, transport

    async def wait(self, last_notices: Iterable[Notice]) -> None:
        """Wait until no more jobs can be saved. Without a reclaim, return at once."""
        if (members := self._members) is None:
            return
        schedule = self._offline_saver.schedule
        for notice in last_notices:
            self._offline_saver.see(notice)
        if not schedule.threatened(time.time()):
            if not schedule.is_handled(time.time()):
                return
            self._offline_saver.trust_engine()  # The engine may be lost before the saves end.
        if live := _unsaved(members):
            log.warning(
                "the machine is going, so the executor stays until %s saved; "
                "another SIGTERM or SIGINT stops it at once",
                "its job is" if len(live) == 1 else f"its {len(live)} jobs are",
            )
        with anyio.move_on_after(LONGEST):
            await self._await_saves(members)
        for member in _unsaved(members):
            log.warning("leaving with %s not saved", member.id, extra={"uid": member.id.job})
        # If the reports cannot be delivered, the engine finds the final images in the store.
        with anyio.move_on_after(_TO_REPORT):
            while any(each in self._transport.waiting for each in members):  # noqa: ASYNC110
                await anyio.sleep(_LOOK_EVERY)

    async def _await_saves(self, members: Mapping[MemberId, ShimHandle]) -> None:
        schedule, last_hope = self._offline_saver.schedule, anyio.current_time()
        answered = {who: each.record.answered for who, each in members.items()}
        while (live := _unsaved(members)) and anyio.current_time() < last_hope + _QUIET:
            if not (schedule.threatened(now := time.time()) or schedule.is_handled(now)):
                return  # The reclaim was withdrawn.
            if any([await self._expects_save(each, answered.get(each.id)) for each in live]):
                last_hope = anyio.current_time()
            await anyio.sleep(_LOOK_EVERY)

    async def _expects_save(self, member: ShimHandle, answered_before: int | None) -> bool:
        record, schedule = member.record, self._offline_saver.schedule
        # Wait for one save only: a job that the rules leave here may checkpoint forever.
        checkpointed = record.image is not None and record.answered != answered_before
        if record.phase is Phase.SAVING and not checkpointed:
            return True
        if record.failure and record.failure.kind is not FailureKind.TRANSIENT:
            return False
        save, part = schedule.save_for(member.id), record.offline
        if save and not (save.only_joins or (part and part.failure)):
            return True
        # An engine can save a gang that has no offline save, or whose offline save has failed.
        spec = await to_thread.run_sync(lambda: member.spec)
        return spec is not None and spec.members > 1 and schedule.is_handled(time.time())


def _unsaved(members: Mapping[MemberId, ShimHandle]) -> list[ShimHandle]:
    """List the live members, but for those that only wait for the rest of an offline save."""
    live = (each for each in members.values() if not each.record.phase.gone)
    return [each for each in live if not (each.record.offline and each.record.offline.image)]
